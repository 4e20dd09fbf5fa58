"""Bounds on the gap between a correct model's posterior and the exact one, in posterior sds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpstudy.comparison.checks import Test, TestOutcome
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.distributions import Marginals
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.solvers.dense import solve_ridge_system

JITTER_FREE_TOLERANCE = 1e-8


def compute_jitter_free_tolerance(problem: TextbookProblem, exact: Marginals) -> Array:
    """Return `JITTER_FREE_TOLERANCE` at each input, or the rounding error if that is larger."""
    relative, y_max = problem.spectrum.floor / problem.lam, np.abs(problem.require_y()).max()
    rounding = np.maximum(JITTER_FREE_TOLERANCE, relative * (y_max + problem.sigma) / exact.scale)
    # An eigenvalue that rounds to 0 affects a new input through its square root.
    if problem.spectrum.rank < problem.n:
        null_components = problem.require_y() @ problem.spectrum.vectors[:, problem.spectrum.rank :]
        rounding[problem.n :] += np.sqrt(relative) * (
            1 + np.linalg.norm(null_components) / problem.sigma
        )
    return np.asarray(rounding)


def bound_numerical_gap(problem: TextbookProblem, exact: Marginals, jitter: float) -> Array:
    """Bound the gap at each input from rounding, and from `jitter` on the prior and the noise.

    Adding δI to K moves a mean by at most δ‖(K + λI)⁻¹y‖(1 + ‖w‖), and a variance by
    ρ²δ(1 + ‖w‖²). The weights w of a prediction have σ‖w‖ ≤ its sd. The gap in a correlation is
    at most the sum of the results for its two inputs.
    """
    y, rho, sigma = problem.require_y(), problem.rho, problem.sigma
    shift = 2 * jitter / rho**2 + problem.spectrum.floor
    weights = solve_ridge_system(problem.K, problem.lam, y)
    mean_gap = shift * np.linalg.norm(weights) * (1 / exact.scale + 1 / sigma)
    sd_gap = rho**2 * shift * (1 / exact.scale**2 + 1 / sigma**2) / 2
    # A mean is y minus a residual, so it has at least the rounding error of y.
    return np.asarray(mean_gap + sd_gap + 100 * EPS * np.abs(y).max() / exact.scale)


def allow_numerical_gap(test_within: Callable[[Array], Test], tolerance: Array, gap: Array) -> Test:
    """Return the test at `tolerance`, made inconclusive where `gap` explains a rejection."""

    def run_test(level: float) -> TestOutcome:
        outcome = test_within(tolerance)(level)
        if outcome.inconclusive_reason or not outcome.rejected:
            return outcome
        if test_within(tolerance + gap)(level).rejected:
            return outcome
        reason = "At this σ/ρ, rounding or PyMC's jitter can explain a gap of this size."
        return replace(outcome, inconclusive_reason=reason)

    return run_test
