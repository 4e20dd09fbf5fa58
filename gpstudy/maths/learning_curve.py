"""`gs.learning_curve`: the expected test error at every training size."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_dense_size
from gpstudy.core.validation import Array
from gpstudy.maths.filters import RIDGE, SpectralFilter
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.maths.risk import DataSource, Risk, Truth, compute_misspecified_risk
from gpstudy.maths.solvers.prefix import (
    TrueProcess,
    compute_prefix_errors,
    compute_prefix_variances,
)
from gpstudy.maths.solvers.selection import select_exact_path, select_risk_path
from gpstudy.maths.spectrum import compute_min_ridge, compute_spectrum

# The limit on rows × rank³ at λ = 0 with a singular K, which takes about a minute.
_MAX_SINGULAR_WORK = 10**11


def _compute_singular_curve(problem: Problem, X_test: Array, source: DataSource) -> Risk:
    """Compute the curve at λ = 0 by least squares on Φ, with K = ΦΦᵀ, adding one row at a time."""
    spectrum, model, n, m = problem.spectrum, source.model, problem.n, len(X_test)
    rank, noise = spectrum.rank, source.noise_variances
    if n * rank**3 > _MAX_SINGULAR_WORK:
        raise InputError(
            f"lam = 0 with a singular K requires rows × rank³ ≤ {_MAX_SINGULAR_WORK:.0e}, got "
            f"{n:,} rows of rank {rank:,}. Drop repeated inputs, or give a positive ridge"
        )
    Phi = spectrum.compute_root()
    Phi_test = problem.gram(X_test, problem.X) @ Phi / spectrum.values[:rank]
    test_moment = Phi_test.T @ Phi_test
    true_cross = model.gram(model.X, X_test) @ Phi_test
    prior = evaluate_diagonal(model.kernel, X_test).sum()
    # ΦᵀΦ, the covariances of Φᵀε and of Φᵀf, and that of Φᵀf with the test values.
    moment, noise_covariance, truth_covariance, test_covariance = np.zeros((4, rank, rank))
    offset, (bias2, variance) = np.zeros(rank), np.full((2, n), np.nan)
    for i, row in enumerate(Phi):
        outer = np.outer(row, row)
        moment += outer
        noise_covariance += noise[i] * outer
        offset += source.offset[i] * row
        if source.random:
            cross_term = np.outer(row, model.K[i, :i] @ Phi[:i])
            truth_covariance += cross_term + cross_term.T + model.K[i, i] * outer
            test_covariance += np.outer(row, true_cross[i])
        moment_spectrum = compute_spectrum(moment)
        values, vectors = (
            moment_spectrum.values[: moment_spectrum.rank],
            moment_spectrum.vectors[:, : moment_spectrum.rank],
        )
        if moment_spectrum.rank and values[-1] <= compute_min_ridge(values[0]):
            continue
        inverse = (vectors / values) @ vectors.T
        gain = inverse @ test_moment @ inverse
        variance[i] = np.vdot(gain, noise_covariance)
        bias2[i] = np.square(Phi_test @ (inverse @ offset) - source.offset[n:]).sum()
        if source.random:
            unexplained = (
                prior - 2 * np.vdot(inverse, test_covariance) + np.vdot(gain, truth_covariance)
            )
            bias2[i] += model.rho**2 * max(unexplained, 0)
    return Risk(bias2 / m, variance / m)


def learning_curve(
    problem: Problem,
    X_test: ArrayLike,
    lam: float | None = None,
    f: Truth | None = None,
    truth: Problem | None = None,
) -> xr.Dataset:
    """Compute the expected error at X_test of KRR on the first n rows of X, for every n.

    Parameters
    ----------
    problem : Problem
        σ may be 0, or differ by row. KRR is taken around its mean.
    X_test : array or DataFrame
        Where the error is measured.
    lam : float, optional
        One ridge. The default is λ*, and 0 is the least-norm fit. That gives NaN at an n whose
        rows are too nearly dependent for double precision.
    f, truth : optional
        As in `expected_risk`.

    Returns
    -------
    Dataset
        `bias2`, `variance` and `risk` over `n` = 1…len(X).

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> gs.learning_curve(problem, X_test=[0.7]).risk.values.round(2)
    array([0.89, 0.31, 0.16])
    """
    require_problem(problem)
    require_dense_size(problem.n)
    test_inputs = problem.validate_inputs(X_test)
    if lam is None and problem.is_noiseless:
        lam = problem.validate_ridges().item()
    ridge = problem.require_bayes_ridge() if lam is None else problem.validate_single_ridge(lam)
    if truth is None:
        problem.require_sigma(allow_zero=True)
    source = DataSource.from_problems(problem, problem if truth is None else truth, test_inputs, f)
    if not np.any(ridge) and problem.spectrum.rank < problem.n:
        risk = _compute_singular_curve(problem, test_inputs, source)
    elif f is None and truth is None and isinstance(problem.sigma, float) and np.all(ridge):
        terms = select_exact_path(problem.gram_matrix).compute_prefix_terms(
            float(ridge), test_inputs
        )
        risk = Risk(problem.rho**2 * terms.bias2, source.noise_variances[0] * terms.variance)
    else:
        true_gram = source.model.gram_matrix if source.random else None
        process = TrueProcess(true_gram, source.model.rho, source.offset, source.noise_variances)
        risk = Risk(*compute_prefix_errors(problem.gram_matrix, ridge, test_inputs, process))
    return risk.to_dataset(np.arange(1, problem.n + 1), "n")


def compute_bayes_risk_curve(problem: Problem, X_test: Array) -> Array:
    """Return the `risk` of `learning_curve` at λ* under the prior, at a third of its cost."""
    variances = compute_prefix_variances(problem.gram_matrix, problem.require_bayes_ridge(), X_test)
    return problem.rho**2 * variances


def select_first_rows(problem: Problem, source: DataSource, n: int) -> tuple[Problem, DataSource]:
    """Return `problem` and `source` on their first `n` training inputs, for one σ and no y."""
    X = problem.X[:n]
    offset = np.delete(source.offset, slice(n, problem.n))
    return problem.replace(X=X), DataSource(source.model.replace(X=X), offset, source.random)


def _compute_prefix_risk(
    problem: Problem,
    n: int,
    lam: float | None,
    X_test: Array,
    source: DataSource,
    estimator: SpectralFilter,
) -> float:
    prefix, prefix_source = select_first_rows(problem, source, n)
    ridges = prefix.validate_ridges(lam)
    return float(
        compute_misspecified_risk(prefix, ridges, X_test, prefix_source, estimator).total[0]
    )


def compute_risk_at_sizes(
    problem: Problem,
    X_test: Array,
    sizes: list[int],
    lam: float | None = None,
    f: Truth | None = None,
    truth: Problem | None = None,
    estimator: SpectralFilter = RIDGE,
) -> Array:
    """Return the `risk` of `learning_curve` at `sizes` only, for a problem with one σ.

    Under the problem's own prior, the size limit is that of its solver.
    """
    if estimator is not RIDGE:
        select_risk_path(problem.gram_matrix, estimator)  # Checks the size limit.
        source = DataSource.from_problems(problem, problem if truth is None else truth, X_test, f)
        return np.array(
            [_compute_prefix_risk(problem, n, lam, X_test, source, estimator) for n in sizes]
        )
    if f is not None or truth is not None or (problem.lam if lam is None else lam) == 0:
        risks = learning_curve(problem, X_test, lam, f, truth).risk.values
        return np.asarray(risks[np.array(sizes) - 1])
    sigma, ridge = (
        problem.to_textbook("a learning curve").sigma,
        problem.validate_ridges(lam).item(),
    )
    path = select_exact_path(problem.gram_matrix)
    return path.compute_prefix_risks(
        ridge, problem.rho, sigma, problem.validate_inputs(X_test), sizes
    )
