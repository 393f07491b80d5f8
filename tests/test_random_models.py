"""A few of the random models; `python -m benchmarks.random_models` checks thousands."""

import pytest

from tests.random_models import check_random_model


@pytest.mark.parametrize("seed", [8, 9, 21, 98, 254])
def test_every_target_changes_as_the_models_density_does(seed):
    assert check_random_model(seed)
