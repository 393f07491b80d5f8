"""Similarity, point partitions and conversions, against brute force."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_allocations as pa
from tests.results import result


def labels_only(z, count=4):
    with pm.Model(coords={"row": range(100, 100 + z.shape[-1])}) as model:
        pm.Categorical("z", np.ones(count) / count, dims="row")
    return result(model, z=z), "z", model


def noisy_draws(seed, noise):
    rng, shape = np.random.default_rng(seed), (2, 15, 6)
    return np.where(rng.random(shape) < noise, rng.integers(4, size=shape), [0, 0, 0, 1, 1, 2])


def all_partitions(count):
    found = [[0]]
    for _ in range(count - 1):
        found = [[*x, label] for x in found for label in range(max(x) + 2)]
    return np.array(found)


def binder(first, second):
    return np.mean((first[:, None] == first) != (second[:, None] == second))


def vi(first, second):
    def entropy(labels):
        shares = np.unique(labels, return_counts=True)[1] / len(labels)
        return -(shares * np.log2(shares)).sum()

    return 2 * entropy(10 * first + second) - entropy(first) - entropy(second)


@pytest.mark.parametrize("loss", [vi, binder])
@pytest.mark.parametrize(("seed", "noise"), [(0, 0.3), (1, 0.6), (2, 1.0)])
def test_the_point_partition_is_the_best_of_all(loss, seed, noise):
    z = noisy_draws(seed, noise)
    found, draws = pa.point_partition(*labels_only(z), loss=loss.__name__), z.reshape(30, 6)
    least = min(np.mean([loss(x, draw) for draw in draws]) for x in all_partitions(6))
    distances = np.array([loss(found.labels.values, draw) for draw in draws])
    assert distances.mean() == pytest.approx(least)
    assert float(found.expected_loss) == pytest.approx(least)
    assert list(found.labels.row) == list(range(100, 106))

    radius = np.sort(distances)[28]  # The 29th of 30 is the first to cover 95%.
    assert float(found.radius) == pytest.approx(radius)
    inside, counts = distances < radius + 1e-9, np.array([len(set(x)) for x in draws])
    for name, among in {
        "horizontal": inside,
        "upper": inside & (counts == counts[inside].min()),
        "lower": inside & (counts == counts[inside].max()),
    }.items():
        bound = found[name].values
        assert pa.labels_to_partition(bound) in map(pa.labels_to_partition, draws[among])
        assert loss(found.labels.values, bound) == pytest.approx(distances[among].max())


def test_similarity_and_occupancy_count_the_draws():
    z = noisy_draws(0, 0.5)
    fit, expected = labels_only(z), (z[..., None] == z[..., None, :])
    np.testing.assert_allclose(pa.similarity(*fit), expected.mean((0, 1)))
    some = pa.similarity(*fit, rows=[4, 1], thin=2)
    assert some.sel(row=104, row_other=101) == pytest.approx(expected[:, ::2, 4, 1].mean())
    occupied = pa.n_occupied(*fit, thin=4)
    assert occupied.values.tolist() == [[len(set(x)) for x in chain[::4]] for chain in z]
    assert list(occupied.draw) == [0, 4, 8, 12]


def test_what_cannot_fit_is_refused_with_its_size():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5], shape=10**6)
        pm.Normal("y", pm.Normal("mu", shape=2)[z], observed=np.zeros(10**6))
        idata = result(model, mu=np.zeros((4, 1000, 2)))
        with pytest.raises(ValueError, match=r"1,000,000 rows of 'z'.*11,175.9 GiB.*rows="):
            pa.similarity(idata)
        with pytest.raises(ValueError, match=r"29.8 GiB.*thin=60"):
            pa.compute_log_likelihood(idata)
        with pytest.raises(ValueError, match=r"GiB.*thin="):
            pa.point_partition(idata, thin=1)


def test_conversions_are_inverses():
    labels = xr.DataArray(
        stats.randint.rvs(0, 3, size=(2, 9), random_state=0), dims=["draw", "row"]
    )
    selection = pa.labels_to_selection(labels, 4)
    assert selection.dims == ("draw", "row", "component")
    np.testing.assert_array_equal(selection, np.eye(4)[labels])
    xr.testing.assert_equal(pa.selection_to_labels(selection), labels)
    assert pa.labels_to_partition([2, 0, 2, 5]) == [[0, 2], [1], [3]]
    assert pa.partition_to_labels([{3}, {0, 2}, {1}]).tolist() == [1, 2, 1, 0]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: pa.labels_to_selection([0, -1]), "from 0 up"),
        (lambda: pa.labels_to_selection([0, 3], 3), "label 3 needs more"),
        (lambda: pa.selection_to_labels([[0.5, 0.5]]), "a single 1"),
        (lambda: pa.labels_to_partition([[0], [1]]), "one vector"),
        (lambda: pa.partition_to_labels([[0, 1], [1]]), "rows 0 to 2 once"),
    ],
)
def test_conversions_refuse_other_input(convert, message):
    with pytest.raises(ValueError, match=message):
        convert()
