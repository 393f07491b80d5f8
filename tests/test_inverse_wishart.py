import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from scipy import stats

from pymc_allocations.distributions import InverseWishart
from pymc_allocations.distributions.inverse_wishart import InverseWishartRV, LogCholeskyTransform

SCALE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
SCALES = np.stack([SCALE, 3 * SCALE[::-1, ::-1]])
NUS = np.array([2.5, 9.0])
INDEFINITE = np.diag([1.0, -1.0, 1.0])
ASYMMETRIC = np.tril(SCALE)


@pytest.fixture(autouse=True)
def uncompiled():
    """Compiling these small graphs takes far longer than running them in Python."""
    with pytensor.config.change_flags(mode=pytensor.compile.Mode("py", "fast_compile"), cxx=""):
        yield


@pytest.mark.parametrize(
    ("nu", "scale"), [(4, SCALE), (NUS, SCALE), (4, SCALES), (NUS, SCALES), (0.5, [[2]])]
)
def test_logp_matches_scipy(nu, scale):
    d = np.shape(scale)[-1]
    values = stats.invwishart(5, np.eye(d)).rvs(2, random_state=0).reshape(2, d, d)
    cases = zip(values, np.broadcast_to(nu, 2), np.broadcast_to(scale, values.shape), strict=True)
    expected = [stats.invwishart.logpdf(*case) for case in cases]
    np.testing.assert_allclose(pm.logp(InverseWishart.dist(nu, scale), values).eval(), expected)


def test_only_the_matrices_outside_the_support_have_no_density():
    values = np.stack([SCALE, INDEFINITE, ASYMMETRIC, np.zeros((3, 3))])
    logp = pm.logp(InverseWishart.dist(4, SCALE), values).eval()
    np.testing.assert_allclose(logp, [stats.invwishart.logpdf(SCALE, 4, SCALE), *[-np.inf] * 3])


@pytest.mark.parametrize(("nu", "scale"), [(2, SCALE), (4, INDEFINITE), (4, ASYMMETRIC)])
def test_invalid_parameters_are_refused(nu, scale):
    rv = InverseWishart.dist(nu, scale)
    with pytest.raises(ParameterValueError, match="positive definite"):
        pm.logp(rv, SCALE).eval()
    with pytest.raises(ValueError, match="InverseWishart needs"):
        pm.draw(rv)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_scale_must_be_square(shape):
    with pytest.raises(ValueError, match="scale shaped"):
        InverseWishart.dist(4, np.ones(shape))


def test_draws_match_scipy():
    draws = pm.draw(InverseWishart.dist(NUS, SCALES, shape=(3000, 2, 3, 3)), random_seed=0)
    for ours, nu, scale in zip(draws.swapaxes(0, 1), NUS, SCALES, strict=True):
        theirs = stats.invwishart(nu, scale).rvs(3000, random_state=1)
        for i, j in zip(*np.tril_indices(3), strict=True):
            assert stats.ks_2samp(ours[:, i, j], theirs[:, i, j]).pvalue > 1e-4


def test_draws_differ_along_an_implied_batch_and_between_calls():
    draws = pm.draw(InverseWishart.dist([5, 5], SCALE), draws=2, random_seed=0)
    assert draws.shape == (2, 2, 3, 3)
    assert len(np.unique(draws[..., 0, 0])) == 4


@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.parametrize("static", [True, False])
def test_transform_layout_inverse_and_jacobian(d, static):
    transform, lower = LogCholeskyTransform(), np.tril_indices(d)
    root = np.linalg.cholesky(SCALE[:d, :d])
    np.fill_diagonal(root, np.log(root.diagonal()))
    packed = root[lower]
    x = pt.vector(shape=(len(packed) if static else None,))
    matrix = transform.backward(x)
    f = pytensor.function([x], [matrix, transform.forward(matrix), transform.log_jac_det(x)])

    back, forth, log_jac_det = f(packed)
    np.testing.assert_allclose(back, SCALE[:d, :d])
    np.testing.assert_allclose(forth, packed, atol=1e-12)
    steps = 1e-6 * np.eye(len(packed))
    jacobian = [(f(packed + h)[0] - f(packed - h)[0])[lower] / 2e-6 for h in steps]
    np.testing.assert_allclose(log_jac_det, np.linalg.slogdet(jacobian)[1], atol=1e-7)


@pytest.mark.parametrize(
    ("spelling", "k"), [("shape", 1), ("implied", 2), ("dims", 2), ("data", 2)]
)
def test_in_a_model(spelling, k):
    with pm.Model(coords={"k": range(k), "i": range(3), "j": range(3)}) as model:
        scale = pm.Data("scale", SCALE) if spelling == "data" else SCALE
        size = {"shape": {"shape": (k, 3, 3)}, "dims": {"dims": ("k", "i", "j")}}.get(spelling, {})
        cov = InverseWishart("cov", NUS[:k], scale, **size)
    assert isinstance(cov.owner.op, InverseWishartRV)
    assert isinstance(model.rvs_to_transforms[cov], LogCholeskyTransform)
    nu, scale = cov.owner.op.dist_params(cov.owner)
    np.testing.assert_array_equal(nu.eval(), NUS[:k])
    np.testing.assert_array_equal(scale.eval().squeeze(), SCALE)

    point = model.initial_point()
    assert point["cov_logcholesky__"].shape == (k, 6)
    at_mode = sum(stats.invwishart.logpdf(SCALE / (nu + 4), nu, SCALE) for nu in NUS[:k])
    np.testing.assert_allclose(model.compile_logp(jacobian=False)(point), at_mode)


def test_nuts_finds_the_conjugate_posterior():
    nu, scale = 6.0, SCALE[:2, :2]
    y = np.random.default_rng(0).normal(size=(5, 2))
    with pm.Model():
        cov = InverseWishart("cov", nu, scale)
        pm.MvNormal("y", np.zeros(2), cov, observed=y)
        idata = pm.sample(
            400,
            tune=100,
            chains=1,
            step=pm.NUTS(),
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )
    # The precision is Wishart, whose light tails make its Monte Carlo error dependable.
    precision = np.linalg.inv(idata["posterior"]["cov"].values)
    expected = (nu + len(y)) * np.linalg.inv(scale + y.T @ y)
    for i, j in zip(*np.tril_indices(2), strict=True):
        draws = precision[..., i, j]
        assert az.ess(draws) > 100
        assert abs(draws.mean() - expected[i, j]) < 4 * az.mcse(draws)
