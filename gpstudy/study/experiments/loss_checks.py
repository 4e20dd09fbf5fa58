"""Conditions, checks and rounding bounds on losses that several claims share."""

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.comparison.checks import Check
from gpstudy.comparison.hypothesis_tests import SUM_ROUNDING, identity, mean_loss
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.filters import SpectralFilter
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.problem import Problem
from gpstudy.maths.risk import DataSource, ErrorDistribution, build_training_loss_distribution
from gpstudy.study.experiments.claim import Need, at_each
from gpstudy.study.settings.case import Case

POSITIVE_RIDGE = Need(lambda case: bool(case.lam.any()), "a positive sigma or a positive lam")


def check_zero_loss(name: str, estimate: ArrayLike, scale: float, rounding: float = 0.0) -> Check:
    """Check a loss whose exact value is 0. `scale` is the mean square of f."""
    slack = rounding + SUM_ROUNDING * scale
    return identity(name, estimate, 0.0, slack, {"The mean square of f": scale})


def check_training_loss(
    name: str,
    case: Case,
    estimator: SpectralFilter,
    estimate: ArrayLike,
    exact: Array,
    wrong: dict[str, Array],
) -> Check:
    """Check the mean in-sample loss under the prior at each of `case.lam`."""
    problem, replicate_count = case.problem, case.effort.replicates
    if not exact.any():
        return check_zero_loss(name, estimate, problem.rho**2 * problem.gram_matrix.diagonal.mean())
    distributions = [
        build_training_loss_distribution(problem, lam, replicate_count, estimator)
        for lam in case.lam
    ]
    return mean_loss(name, estimate, distributions, exact, wrong, at_each("λ", case.lam))


def bound_error_rounding(
    fitted: Problem, ridge: float, X_test: Array, source: DataSource, errors: ErrorDistribution
) -> Array:
    """Bound the rounding error of the mean square of each of `errors`."""
    truth, size = source.model, np.square(source.offset).sum()
    if source.random:
        size += truth.rho**2 * (
            truth.gram_matrix.norm + evaluate_diagonal(truth.kernel, X_test).max()
        )
    weights2 = np.square(errors.weights).sum(axis=1)
    # Rounding in the fitted K perturbs the weights, which multiply data of squared norm `size`.
    shift = fitted.gram_matrix.estimate_solve_rounding(ridge) * np.sqrt(
        weights2 * (size + source.noise_variances.max())
    )
    error = np.abs(errors.covariance.diagonal()) + errors.mean**2
    # Rounding in the true K enters the error linearly.
    direct = 100 * EPS * size * (1 + weights2) + SUM_ROUNDING * error
    return np.asarray(direct + 2 * np.sqrt(error) * shift + shift**2)
