import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import gpstudy as gs


@pytest.mark.parametrize("X_test", [None, [0.25, 0.8, 1.4]])
@pytest.mark.parametrize("f", [None, np.sin])
def test_simulated_risk_matches_exact_risk(reference, X_test, f):
    risk = gs.simulate_risk(reference, [0.01, 0.1, 1], X_test, f, replicates=20_000)
    assert risk.loss.dims == ("replicate", "lam")
    assert (risk.mcse < 0.02 * risk.exact).all()
    assert (abs(risk.estimate - risk.exact) < 5 * risk.mcse).all()


def test_replicates_depend_on_seed_and_not_on_ridges(problem):
    one, two = gs.simulate_risk(problem, 0.1, seed=3), gs.simulate_risk(problem, [0.1, 1], seed=3)
    np.testing.assert_allclose(one.loss[:, 0], two.loss[:, 0], 1e-12)
    assert not np.allclose(one.loss, gs.simulate_risk(problem, 0.1, seed=4).loss)


def test_incorrect_eigendecomposition_raises_arithmetic_error(problem):
    vars(problem.gram_matrix)["spectrum"] = replace(
        problem.spectrum, values=problem.spectrum.values * 1.001
    )
    with pytest.raises(ArithmeticError, match="disagrees with a direct solve"):
        gs.simulate_risk(problem)


def test_memory_does_not_grow_with_the_draws(problem):
    tracemalloc.start()
    gs.simulate_risk(problem, replicates=400_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * problem.n * 8 / 2


@pytest.mark.parametrize(
    "options", [{"replicates": 1}, {"replicates": 2.5}, {"replicates": 10**10}, {"seed": -1}]
)
def test_invalid_argument_is_named_in_error(problem, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        gs.simulate_risk(problem, **options)
