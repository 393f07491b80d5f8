"""Bad input gets an error that names the user's variable and the cause."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_allocations as pa
from tests.harness import QUIET


@pytest.fixture
def model():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.2, 0.3, 0.5], shape=4)
        mu = pm.Normal("mu", shape=3)
        fit = pm.Deterministic("fit", mu[z])
        pm.Normal("y", fit, observed=pm.Data("data", np.arange(4.0)))
        yield model


def sample(step, **options):
    pm.sample(2, tune=2, step=step, chains=1, **QUIET | options)


@pytest.mark.parametrize(
    ("name", "cause"), [("mu", "continuous"), ("y", "observed"), ("fit", "not a random variable")]
)
def test_wrong_kind_of_variable(model, name, cause):
    with pytest.raises(ValueError, match=f"'{name}' is {cause}"):
        pa.GibbsStep(model[name])


def test_variable_of_another_model(model):
    with pm.Model(model=None):
        pm.Bernoulli("z", 0.5)
        with pytest.raises(ValueError, match="'z' belongs to another model"):
            pa.GibbsStep(model["z"])


def test_unbounded_support(model):
    count = pm.Poisson("count", 3)
    for variable in (count, pm.Binomial("kept", count, 0.5)):
        with pytest.raises(ValueError, match=f"'{variable.name}' has unbounded support"):
            pa.GibbsStep(variable)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_data(model, bad):
    step = pa.AllocationSamplerStep(model["z"])
    model["data"].set_value(np.array([0, bad, 1, 2]))
    for attempt in (lambda: pa.GibbsStep(model["z"]), lambda: sample(step)):
        with pytest.raises(ValueError, match="data of 'y' hold NaN or infinite"):
            attempt()


def test_non_finite_covariate(model):
    pm.Normal("more", model["fit"] * np.array([1, np.nan, 2, 3]), observed=np.zeros(4))
    with pytest.raises(ValueError, match="that 'more' uses hold NaN"):
        pa.GibbsStep(model["z"])


@pytest.mark.parametrize("label", [7, -1])
def test_start_out_of_range(model, label):
    with pytest.raises(ValueError, match=rf"start of 'z' is out of range: z\[2\] is {label}"):
        sample(
            pa.GibbsStep(model["z"]), initvals={"z": np.array([0, 1, label, 0])}, var_names=["mu"]
        )


def test_label_indexes_past_the_end(model):
    pm.Normal("more", pm.Normal("short", shape=2)[model["z"]], observed=np.zeros(4))
    with pytest.raises(ValueError, match="'more', 'z' indexes an axis of length 2 and can reach 2"):
        pa.GibbsStep(model["z"])


@pytest.mark.parametrize(
    "impossible",
    [
        lambda z: pm.Potential("never", pt.switch(z.sum() > 100, 0, -np.inf)),
        lambda z: pm.Poisson("never", pm.Gamma("rate", 1, 1, shape=3)[z], observed=[1, -1, 2, 3]),
    ],
)
def test_no_feasible_state(model, impossible):
    impossible(model["z"])
    with pytest.raises(ValueError, match="no feasible state of 'z': the log density of 'never'"):
        sample(pa.GibbsStep(model["z"]))


def test_invalid_prior():
    with pm.Model():
        z = pm.Categorical("z", pm.Dirichlet("w", [1, 0, 1]), shape=3)
        with pytest.raises(ValueError, match="prior of 'w' has a parameter that is out of range"):
            pa.GibbsStep(z)


def test_bad_moves_and_options(model):
    z = model["z"]
    with pytest.raises(ValueError, match=r"Unknown move 'm4'.*'m3'"):
        pa.AllocationSamplerStep(z, moves=["m4"])
    with pytest.raises(
        ValueError, match=r"'coin' cannot have the move 'merge_and_split'.*3 labels"
    ):
        pa.AllocationSamplerStep(pm.Bernoulli("coin", 0.5), moves="merge_and_split")
    with pytest.raises(ValueError, match="weight of move 'm1'"):
        pa.moves.M1(weight=0)
    with pytest.raises(ValueError, match="sweeps"):
        pa.GibbsStep(z, sweeps=0)
    with pytest.raises(ValueError, match="support names 'q'"):
        pa.GibbsStep(z, support={"q": [0, 1]})
    with pytest.raises(TypeError, match="sweep"):
        pa.AllocationSamplerStep(z, sweep=2)


@pytest.mark.parametrize(("upper", "shape"), [(10**12, ()), (10**6, (10**4,))])
def test_table_too_large(upper, shape):
    with pm.Model(), pytest.raises(ValueError, match=r"'z' .* too large for memory"):
        pa.GibbsStep(pm.DiscreteUniform("z", 0, upper, shape=shape))


def test_label_indexes_past_the_end_beside_another_variable(model):
    other = pm.Categorical("other", np.ones(3) / 3, shape=4)
    pm.Normal("more", pt.as_tensor([0.0, 1.0])[model["z"]] + other, observed=np.zeros(4))
    with pytest.raises(ValueError, match="indexes an axis of length 2 and can reach 2"):
        pa.GibbsStep([model["z"], other])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": 0}, "radius of 0 could change nothing"),
        ({"radius": (3, 2)}, "radius must be"),
        (
            {"radius": 4, "block_size": 3},
            "radius of 4 is above the block size of 'grid', which is 3",
        ),
        ({"radius": 11, "blocks": 0}, "above the block size of 'grid', which is 10"),
        ({"block_size": 0}, "block_size must be"),
        ({"blocks": 2}, "not an axis or a dim of the labels of 'grid'"),
        ({"blocks": [range(30), []]}, "Block 1 must name distinct sites of 'grid'"),
        ({"blocks": [range(31)]}, "from 0 to 29"),
        ({"blocks": [range(29)]}, r"miss 1 of the 30 sites, such as grid\[2, 9\]"),
        ({"radius": 15, "block_size": 30}, "holds 614,429,672 states.*Lower radius or block_size"),
    ],
)
def test_bad_balls(options, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pa.HammingBallStep(pm.Bernoulli("grid", 0.5, shape=(3, 10)), **options)
