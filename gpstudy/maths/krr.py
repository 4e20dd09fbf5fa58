"""Kernel ridge regression, the exact posterior and the marginal likelihood."""

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_array_size
from gpstudy.core.validation import Array, validate_nonnegative_array, validate_positive
from gpstudy.maths.distributions import Marginals
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.maths.solvers.dense import compute_conditioning_ridge
from gpstudy.maths.solvers.interface import Solver
from gpstudy.maths.solvers.selection import build_exact_solver, select_exact_path


def krr(problem: Problem, lam: float | None = None, X_test: ArrayLike | None = None) -> Array:
    """Compute kernel ridge regression around the prior mean m: m(x) + kₓᵀ(K + λI)⁻¹(y − m).

    Parameters
    ----------
    problem : Problem
        With y.
    lam : float, optional
        The ridge. The default is λ* = σ²/ρ², with a ridge per row if σ differs by row.
        0 is the least-norm fit.
    X_test : array or DataFrame, optional
        Predict at these inputs, and not at the training inputs.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> gs.krr(problem).round(2)
    array([1.04, 1.46, 0.26])
    """
    require_problem(problem)
    y = problem.centre_y()
    if lam is None and problem.is_noiseless:
        return np.asarray(krr_path(problem, problem.validate_ridges(), X_test)[0])
    if lam is None:
        solver = build_posterior_solver(problem)
    elif validate_nonnegative_array("lam", lam).tolist() == [0]:
        return np.asarray(krr_path(problem, 0, X_test)[0])
    else:
        solver = build_exact_solver(problem.gram_matrix, validate_positive("lam", lam), "lam")
    test_inputs = None if X_test is None else problem.validate_inputs(X_test)
    return _get_prior_mean(problem, test_inputs) + solver.compute_posterior_mean(y, test_inputs)


def krr_path(problem: Problem, lam: ArrayLike, X_test: ArrayLike | None = None) -> Array:
    """Compute `krr` at many ridges, from one eigendecomposition or in linear time for each.

    Parameters
    ----------
    problem : Problem
        With y.
    lam : sequence of float
        The ridges, each of which applies to all rows.
    X_test : array or DataFrame, optional
        Predict at these inputs, and not at the training inputs.

    Returns
    -------
    array of shape (len(lam), points)

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> gs.krr_path(problem, [0.01, 1], X_test=[0.25]).round(2)
    array([[1.82],
           [0.99]])
    """
    require_problem(problem)
    ridges = problem.validate_ridges(lam)
    test_inputs = None if X_test is None else problem.validate_inputs(X_test)
    require_array_size(
        len(ridges) * max(problem.n, 0 if test_inputs is None else len(test_inputs)), "lam"
    )
    path = select_exact_path(problem.gram_matrix)
    means = path.compute_posterior_means(problem.centre_y(), ridges, test_inputs)
    return _get_prior_mean(problem, test_inputs) + means


def exact_posterior(problem: Problem, X_test: ArrayLike | None = None) -> Marginals:
    """Compute the posterior of f by a direct solve. Its mean is `krr` at λ*.

    Parameters
    ----------
    problem : Problem
        With y and σ. At σ = 0, y minus the mean must lie in the range of K.
    X_test : array or DataFrame, optional
        Further inputs.

    Returns
    -------
    Marginals
        `mean` and `sd`, at the training inputs followed by X_test.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> gs.exact_posterior(problem, X_test=[3]).sd.round(2)
    array([0.43, 0.4 , 0.43, 1.  ])
    """
    require_problem(problem)
    problem.require_y()  # A missing y is reported before K is factorized.
    solver = build_posterior_solver(problem)
    if problem.is_noiseless:
        _require_y_in_range(problem)
    training = compute_marginals(problem, solver)
    if X_test is None:
        return training
    test = compute_marginals(problem, solver, problem.validate_inputs(X_test))
    return Marginals(np.append(training.mean, test.mean), np.append(training.sd, test.sd))


def log_evidence(problem: Problem) -> float:
    """Compute log p(y), the log marginal likelihood, with f integrated out.

    Parameters
    ----------
    problem : Problem
        With y and σ. At σ = 0, K must be nonsingular.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> round(gs.log_evidence(problem), 3)
    -4.911
    """
    require_problem(problem)
    y = problem.centre_y()
    solver = build_posterior_solver(problem)
    if problem.is_noiseless and problem.spectrum.rank < problem.n:
        raise InputError(
            f"log_evidence with sigma = 0 needs a nonsingular K, got rank {problem.spectrum.rank} "
            f"for {problem.n} rows: y has no density"
        )
    return solver.log_evidence(y, problem.rho)


def build_posterior_solver(problem: Problem) -> Solver:
    """Return the exact solver at λ*."""
    if problem.is_noiseless:
        return select_exact_path(problem.gram_matrix).get_solver(problem.validate_ridges()[0])
    return build_exact_solver(problem.gram_matrix, (problem.require_sigma() / problem.rho) ** 2)


def compute_marginals(problem: Problem, solver: Solver, X_test: Array | None = None) -> Marginals:
    """Return the posterior of f at `X_test` or the training inputs. `solver` must be at λ*."""
    mean = solver.compute_posterior_mean(problem.centre_y(), X_test)
    mean += _get_prior_mean(problem, X_test)
    sd = solver.compute_posterior_variance(X_test)
    np.sqrt(sd, out=sd)
    sd *= problem.rho
    return Marginals(mean, sd)


def _require_y_in_range(problem: Problem) -> None:
    """Raise `InputError` unless a draw from the prior can equal y, up to rounding."""
    gram, spectrum = problem.gram_matrix, problem.spectrum
    distance = np.linalg.norm(problem.centre_y() @ spectrum.vectors[:, spectrum.rank :])
    rounding = gram.estimate_solve_rounding(compute_conditioning_ridge(gram, np.zeros(1))[0])
    if distance > rounding * np.linalg.norm([problem.require_y(), problem.prior_mean]):
        raise InputError(
            f"with sigma = 0, y minus the mean must lie in the range of K, but its distance is "
            f"{distance:.3g}. Give a positive sigma"
        )


def _get_prior_mean(problem: Problem, X_test: Array | None) -> Array:
    return problem.prior_mean if X_test is None else problem.evaluate_mean(X_test)
