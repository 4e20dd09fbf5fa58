"""`gs.expected_risk`: exact, or bracketed where the Gram matrix is too large.

The bracket uses a Nyström approximation K̃ ≼ K. Each eigenvalue of K is at least that of K̃, and
the differences sum to tr(K − K̃). The risk is a sum over eigenvalues, so it changes by at most that
trace times its extreme slopes. Sampling only selects the landmarks: the bounds use every row.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import linalg

from gpstudy.core.errors import InputError
from gpstudy.core.validation import EPS, Array, validate_positive, validate_positive_array
from gpstudy.maths.filters import RIDGE, Estimator, validate_estimator
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.problem import Problem, TextbookProblem, require_problem
from gpstudy.maths.risk import (
    DataSource,
    Risk,
    Truth,
    centre_truth,
    compute_exact_risk,
    compute_misspecified_risk,
    compute_prior_risk,
)
from gpstudy.maths.solvers.low_rank import Nystrom
from gpstudy.maths.solvers.selection import select_risk_path
from gpstudy.maths.spectrum import require_resolvable

MAX_RANK = 2000
# Two low-rank passes locate the sparse regions of X before the expensive passes.
_FIRST_PASS_RANK, _SECOND_PASS_RANK = 32, 128
_SAMPLE_ROWS = 4000
_MAX_PASSES = 5
# `rtol` is unreachable if the omitted trace at the rank limit is this many times the allowed one.
_UNREACHABLE_TRACE_RATIO = 3
# The n·rank² to spend on the final pass in that case.
_UNREACHABLE_MAX_WORK = 3e11


class BracketTooWide(InputError):
    """The rank limit was reached before `rtol`. `result` holds the valid but wider bracket."""

    def __init__(self, message: str, result: xr.Dataset | None = None) -> None:
        super().__init__(message)
        self.result = result


def _bracket_risk(problem: TextbookProblem, lam: Array, rtol: float) -> xr.Dataset:
    """Bound the in-sample risk, increasing the rank until upper − lower ≤ `rtol` × lower."""
    rng = np.random.default_rng(0)
    initial_rows = rng.choice(problem.n, min(problem.n, 10 * _FIRST_PASS_RANK), replace=False)
    approximation = Nystrom.from_candidates(
        problem.kernel, problem.X[initial_rows], _FIRST_PASS_RANK
    )
    last_pass = _MAX_PASSES
    for pass_index in range(_MAX_PASSES + 1):
        moment, residual, _ = approximation.compute_moments(problem.X)
        result = _compute_bounds(problem, lam, moment, residual)
        if (result.upper - result.lower <= rtol * result.lower).all():
            return result
        if pass_index == last_pass:
            break
        is_first_pass = pass_index == 0
        ranks = [_SECOND_PASS_RANK] if is_first_pass else [MAX_RANK // 8, MAX_RANK // 2, MAX_RANK]
        # A sample underestimates the omitted trace, so the target is below rtol and decreases.
        target_rtol = 0.85 * rtol * 0.7 ** max(pass_index - 1, 0)
        search = _LandmarkSearch(problem, lam, target_rtol, residual.clip(0), rng)
        for max_rank in ranks:
            approximation, trace_ratio = search.find_approximation(
                approximation.landmarks, min(max_rank, MAX_RANK)
            )
            if trace_ratio <= 1:
                break
        if not is_first_pass and trace_ratio > _UNREACHABLE_TRACE_RATIO:
            approximation = approximation.truncate(int(np.sqrt(_UNREACHABLE_MAX_WORK / problem.n)))
            last_pass = pass_index + 1
    worst = result.isel(lam=int(np.argmax((result.upper / result.lower).values)))
    raise BracketTooWide(
        f"rtol = {rtol:g} is unreachable: the spectrum decays too slowly for the rank limit of "
        f"{MAX_RANK}. At lam = {float(worst.lam):.3g}, rank {approximation.rank} puts the risk "
        f"between {float(worst.lower):.6g} and {float(worst.upper):.6g}",
        result,
    )


def _compute_slope_range(problem: TextbookProblem, lam: Array) -> tuple[Array, Array]:
    """Return the minimum and maximum slope of (λ²ρ²μ + σ²μ²)/(μ + λ)² over μ ≥ 0."""
    # With t = μ/λ, a = ρ² and b = 2σ²/λ − ρ², the slope is (a + bt)/(1 + t)³.
    # It starts at a, tends to 0, and has at most one stationary point.
    a = problem.rho**2
    b = 2 * problem.sigma**2 / lam - a
    stationary_point = np.divide(b - 3 * a, 2 * b, out=np.zeros_like(b), where=b != 0).clip(0)
    extreme = (a + b * stationary_point) / (1 + stationary_point) ** 3
    return np.minimum(extreme, 0), np.maximum(extreme, a)


def _compute_bounds(
    problem: TextbookProblem, lam: Array, moment: Array, residual: Array
) -> xr.Dataset:
    mu, n = linalg.eigvalsh(moment).clip(0), problem.n
    require_resolvable(lam.min(), mu.max())
    if residual.min() < -1e-6 * mu.sum() / n:
        raise InputError(
            f"kernel is not positive semi-definite: it gives the variance {residual.min():.3g}"
        )
    omitted_trace = residual.clip(0).sum()
    rounding = 4 * len(mu) * EPS * mu.sum()
    low_rank_risk = compute_prior_risk(mu, lam, problem.rho, problem.sigma, n)
    min_slope, max_slope = _compute_slope_range(problem, lam)
    rounding_margin = (max_slope - min_slope) * rounding / n
    # The omitted trace consists of eigenvalues far below λ, which contribute only bias.
    result = Risk(
        low_rank_risk.bias2 + problem.rho**2 * omitted_trace / n, low_rank_risk.variance
    ).to_dataset(lam)
    result["lower"] = (
        "lam",
        (low_rank_risk.total + min_slope * omitted_trace / n - rounding_margin).clip(0),
    )
    result["upper"] = "lam", low_rank_risk.total + max_slope * omitted_trace / n + rounding_margin
    return result.assign_attrs(rank=len(mu))


@dataclass(frozen=True)
class _LandmarkSearch:
    """The selection of landmarks from row samples, given each row's `residual` in the last pass."""

    problem: TextbookProblem
    lam: Array
    rtol: float
    residual: Array
    rng: np.random.Generator

    def find_approximation(self, landmarks: Array, max_rank: int) -> tuple[Nystrom, float]:
        """Return the lowest-rank approximation that meets `rtol` on a held-out sample.

        If none does, it has `max_rank`. The second value is the trace that is omitted at
        `max_rank`, divided by the allowed trace.
        """
        problem = self.problem
        candidates = np.vstack([landmarks, self._sample_rows(min(4 * max_rank, _SAMPLE_ROWS))[0]])
        approximation = Nystrom.from_candidates(problem.kernel, candidates, max_rank)
        held_out, weights = self._sample_rows(_SAMPLE_ROWS)
        features = approximation.features(held_out) * np.sqrt(weights)[:, None]
        mu = linalg.eigvalsh(features.T @ features).clip(0)
        risk = compute_prior_risk(mu, self.lam, problem.rho, problem.sigma, problem.n).total
        min_slope, max_slope = _compute_slope_range(problem, self.lam)
        allowed_trace = (self.rtol * problem.n * risk / (max_slope - min_slope)).min()
        omitted_trace = (
            weights @ evaluate_diagonal(problem.kernel, held_out)
            - np.square(features).sum(0).cumsum()
        )
        if omitted_trace[-1] <= allowed_trace:
            approximation = approximation.truncate(
                int(np.argmax(omitted_trace <= allowed_trace)) + 1
            )
        return approximation, float(omitted_trace[-1] / max(allowed_trace, 1e-300))

    def _sample_rows(self, size: int) -> tuple[Array, Array]:
        """Return about `size` rows and their inverse sampling probabilities.

        The probability increases with the residual, since a uniform sample misses sparse regions.
        """
        n = self.problem.n
        root = np.sqrt(self.residual) + 1e-150
        # Poisson sampling, from a mixture that is proportional to 1, √residual and residual.
        mixture = (1 / n + root / root.sum() + root**2 / (root @ root)) / 3
        probabilities = np.minimum(size * mixture, 1) if n > size else np.ones(n)
        rows = self.rng.random(n) < probabilities
        return self.problem.X[rows], 1 / probabilities[rows]


def expected_risk(
    problem: Problem,
    lam: ArrayLike | None = None,
    X_test: ArrayLike | None = None,
    f: Truth | None = None,
    rtol: float | None = None,
    truth: Problem | None = None,
    estimator: Estimator = "ridge",
) -> xr.Dataset:
    """Compute E‖f̂ − f‖²/m for a fit to the problem's inputs, excluding new observation noise.

    Parameters
    ----------
    problem : Problem
        With one σ for all rows, which may be 0. The fit is taken around its mean.
    lam : float or sequence, optional
        The ridges. The default is λ* = σ²/ρ², and 0 is the least-norm fit.
    X_test : array or DataFrame, optional
        Measure the error at these m inputs, and not at the training inputs.
    f : array or function, optional
        A fixed truth: a function of an (n, d) array, or its values at X followed by those at
        X_test. Without it the truth is drawn from the prior.
    rtol : float, optional
        Bracket the in-sample error against f under the prior to this relative width, without
        forming K.
    truth : Problem, optional
        The model that generates the data, on the same inputs. With `f`, only its σ is used.
    estimator : str or function
        The spectral filter g of f̂ = g(K)y: "ridge", "iterated-ridge", "gradient-flow",
        "principal-components", or a function g(mu, lam) of an array of eigenvalues and one ridge.
        All but "ridge" need the dense Gram matrix.

    Returns
    -------
    Dataset
        `bias2`, `variance` and `risk` over `lam`. With `rtol`, also `lower` and `upper`.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> gs.expected_risk(problem, lam=[0.05, 0.25, 1]).risk.values.round(3)
    array([0.212, 0.176, 0.262])
    >>> gs.expected_risk(problem, estimator="gradient-flow").risk.values.round(3)
    array([0.201])
    """
    require_problem(problem)
    centred = problem.to_textbook("expected_risk")
    spectral_filter = validate_estimator(estimator)
    if rtol is not None:
        if spectral_filter is not RIDGE:
            raise InputError(
                f"rtol brackets the error of ridge only, got estimator = {spectral_filter.name}"
            )
        if lam is None and centred.sigma == 0:
            raise InputError("rtol needs a positive lam, but sigma = 0 makes its default 0")
        if X_test is not None or f is not None or truth is not None:
            raise InputError(
                "rtol brackets the in-sample error against f under the prior: "
                "omit X_test, f and truth"
            )
        ridges = validate_positive_array("lam", centred.lam if lam is None else lam)
        return _bracket_risk(centred, ridges, validate_positive("rtol", rtol))
    select_risk_path(problem.gram_matrix, spectral_filter)  # Checks the size limit.
    test_inputs = None if X_test is None else problem.validate_inputs(X_test)
    ridges = problem.validate_ridges(lam)
    if truth is not None:
        source = DataSource.from_problems(problem, truth, test_inputs, f)
        risk = compute_misspecified_risk(centred, ridges, test_inputs, source, spectral_filter)
    else:
        centred_f = centre_truth(problem, test_inputs, f)
        risk = compute_exact_risk(centred, ridges, test_inputs, centred_f, spectral_filter)
    return risk.to_dataset(ridges)
