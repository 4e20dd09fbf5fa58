"""The test error of KRR on the first n rows, for every n, from one Cholesky factor.

The leading block of the factor L of K + λI is the factor for the first n rows. So KRR on those
rows predicts Σ_{i≤n} (L⁻¹k_z)ᵢ (L⁻¹y)ᵢ, and each part of its error is a cumulative sum.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.solvers.dense import Cholesky, DenseSolver
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import RiskTerms
from gpstudy.maths.spectrum import clip_variance


class TrueProcess(NamedTuple):
    """The data: f ~ N(offset, ρ² gram), or f = offset if `gram` is None, plus independent noise.

    `offset` is relative to the fitted prior mean, at X followed by X_test.
    """

    gram: GramMatrix | None
    rho: float
    offset: Array
    noise_variances: Array


def compute_prefix_variances(gram: GramMatrix, ridge: float | Array, X_test: Array) -> Array:
    """Return the mean posterior variance at `X_test` given the first n rows, for every n."""
    parts = DenseSolver(gram, ridge).whiten_cross(X_test)
    explained = sum((np.einsum("ij,ij->i", part, part) for part in parts), np.zeros(gram.n))
    prior = evaluate_diagonal(gram.kernel, X_test).sum()
    return clip_variance(prior - explained.cumsum(), prior) / len(X_test)


def compute_prefix_errors(
    gram: GramMatrix, ridge: float | Array, X_test: Array, truth: TrueProcess
) -> tuple[Array, Array]:
    """Return the squared bias and the variance at `X_test` of KRR on the first n rows."""
    n, noise = gram.n, truth.noise_variances
    inverse = Cholesky.factorize(gram.matrix, ridge).invert_factor(overwrite=True)
    ridge_per_noise = ridge / np.where(noise > 0, noise, np.nan)  # NaN fails `allclose` below.
    # If the truth has the fitted kernel, wᵀKw follows from wᵀk_z and the variance directly.
    is_matched = (
        truth.gram is not None
        and truth.gram.kernel is gram.kernel
        and np.allclose(ridge_per_noise, ridge_per_noise[0], rtol=1e-14, atol=0)
    )
    offset = inverse @ truth.offset[:n]
    cross_moment, overlap, bias2 = np.zeros((n, n), order="F"), np.zeros(n), np.zeros(n)
    for rows in split_into_blocks(len(X_test), n, 2**23):
        whitened = linalg.blas.dtrmm(1, inverse, gram.evaluate_cross(X_test[rows]).T, lower=1)
        cross_moment = linalg.blas.dsyrk(
            1, whitened, beta=1, c=cross_moment, lower=1, overwrite_c=1
        )
        if truth.offset.any():
            fitted = (whitened * offset[:, None]).cumsum(axis=0)
            bias2 += np.square(fitted - truth.offset[n:][rows]).sum(axis=1)
        if truth.gram is not None:
            true_whitened = (
                whitened if is_matched else inverse @ truth.gram.evaluate_cross(X_test[rows]).T
            )
            overlap += np.einsum("ij,ij->i", whitened, true_whitened)
    variance = _sum_leading_blocks(cross_moment, _multiply_scaled_factor(inverse, noise)).clip(0)
    if truth.gram is not None:
        prior = evaluate_diagonal(truth.gram.kernel, X_test).sum()
        if is_matched:
            fitted = overlap.cumsum() - ridge_per_noise[0] * variance
        else:
            fitted = _sum_leading_blocks(cross_moment, inverse @ truth.gram.matrix @ inverse.T)
        unexplained = prior - 2 * overlap.cumsum() + fitted
        bias2 += truth.rho**2 * clip_variance(unexplained, prior + fitted.max())
    return bias2 / len(X_test), variance / len(X_test)


def compute_prior_prefix_terms(gram: GramMatrix, lam: float, X_test: Array) -> RiskTerms:
    """Return `compute_prefix_errors` for data from the prior of `gram`, at ρ = σ = 1."""
    truth = TrueProcess(gram, 1.0, np.zeros(gram.n + len(X_test)), np.ones(gram.n))
    return RiskTerms(*compute_prefix_errors(gram, lam, X_test, truth))


def _multiply_scaled_factor(L: Array, variances: Array) -> Array:
    """Return the lower triangle of L diag(variances) Lᵀ. LAPACK only has the reversed order."""
    upper = np.multiply(L[::-1, ::-1], np.sqrt(variances[::-1]), order="F")
    return np.asarray(linalg.lapack.dlauum(upper, overwrite_c=1)[0][::-1, ::-1])


def _sum_leading_blocks(lower: Array, B: Array) -> Array:
    """Return Σ_{i,j≤n} AᵢⱼBᵢⱼ for every n, for symmetric A and B. `lower` is A's lower triangle."""
    rows = np.einsum("ij,ij->i", lower, B)
    return np.asarray((2 * rows - lower.diagonal() * B.diagonal()).cumsum())
