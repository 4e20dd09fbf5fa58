"""The RKHS norm ‖f‖²_K = fᵀK⁺f, and the minimum-norm interpolant."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.threads import multiply_in_threads
from gpstudy.core.validation import Array, validate_vector
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.maths.spectrum import Spectrum


def squared_norm(problem: Problem, f: ArrayLike) -> float:
    """Return ‖f‖²_K = fᵀK⁺f for values f at the problem's inputs, or ∞ outside the range of K.

    Parameters
    ----------
    problem : Problem
        Gives the kernel and the inputs. Norms are those of f minus its mean.
    f : (n,) array
        A function's values at those inputs.

    Examples
    --------
    >>> problem = Problem([1.0, 2.0], lambda A, B: A @ B.T, rho=1, sigma=1)
    >>> round(squared_norm(problem, [3, 6]), 6)
    9.0
    >>> squared_norm(problem, [3, 7])
    inf
    """
    require_problem(problem)
    centred = validate_vector("f", f, problem.n) - problem.prior_mean
    return float(compute_squared_norms(problem.spectrum, centred))


def compute_squared_norms(spectrum: Spectrum, f: Array) -> Array:
    """Return `squared_norm` of each row of `f`."""
    energy, rank = np.square(multiply_in_threads(f, spectrum.vectors)), spectrum.rank
    norm2 = energy[..., :rank] @ (1 / spectrum.values[:rank])
    # In the range of K, this bounds the energy along eigenvalues below the rounding floor.
    is_in_range = energy[..., rank:].sum(axis=-1) <= 4 * spectrum.floor * norm2
    return np.where(is_in_range, norm2, np.inf)


def _compute_min_norm_weights(spectrum: Spectrum, f: Array) -> Array:
    """Return K⁺f."""
    range_basis = spectrum.vectors[:, : spectrum.rank]
    return range_basis @ (f @ range_basis / spectrum.values[: spectrum.rank])


def compute_subset_norms(
    problem: Problem, point_sets: list[Array], f: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Return ‖f[T]‖²_K[T] for each T in `point_sets`, and a bound on its rounding error.

    A perturbation E of K changes the norm by about (K⁺f)ᵀE(K⁺f).
    """
    norm2, rounding = [], []
    for T in point_sets:
        spectrum, values = problem.gram_matrix.for_inputs(T).spectrum, f(T)
        norm2.append(compute_squared_norms(spectrum, values))
        rounding.append(
            10 * spectrum.floor * np.square(_compute_min_norm_weights(spectrum, values)).sum()
        )
    return np.array(norm2), np.array(rounding)


def interpolant(problem: Problem, f: ArrayLike) -> Callable[[ArrayLike], Array]:
    """Return g(x) = kₓᵀK⁺f, the minimum-norm function with values f at the problem's inputs.

    Parameters
    ----------
    problem : Problem
        Gives the kernel and the inputs. Norms are those of f minus its mean.
    f : (n,) array
        A function's values at those inputs.

    Examples
    --------
    >>> problem = Problem([1.0, 2.0], lambda A, B: A @ B.T, rho=1, sigma=1)
    >>> interpolant(problem, [3, 6])([4.0])
    array([12.])
    """
    if squared_norm(problem, f) == np.inf:
        raise InputError(
            "f lies outside the range of K, so no function in the RKHS has these values"
        )
    centred = validate_vector("f", f, problem.n) - problem.prior_mean
    weights = _compute_min_norm_weights(problem.spectrum, centred)
    return partial(_evaluate_interpolant, problem, weights)


def _evaluate_interpolant(problem: Problem, weights: Array, X: ArrayLike) -> Array:
    return problem.evaluate_mean(X) + problem.gram(X, problem.X) @ weights
