"""Woodbury's identity, (B + ΦΦᵀ)⁻¹ = B⁻¹ − B⁻¹Φ(I + ΦᵀB⁻¹Φ)⁻¹ΦᵀB⁻¹.

B is the noise covariance, and the columns of Φ are features with standard normal coefficients.
The `moment` is ΦᵀB⁻¹Φ, and the `projection` of targets y is ΦᵀB⁻¹y.
"""

from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import Marginals, RowIndices
from gpstudy.maths.solvers.dense import Cholesky
from gpstudy.maths.spectrum import compute_min_ridge

# Cholesky factorization loses digits if a squared pivot is below this fraction of its diagonal.
_MIN_RELATIVE_PIVOT = 1e-5
# Above this fraction of nonzero entries, dense products are faster than sparse ones.
_MAX_SPARSE_DENSITY = 0.1


def select_storage(features: sparse.csr_array) -> sparse.csr_array | Array:
    """Return `features` as a dense array, unless most of its entries are zero."""
    is_sparse = features.nnz < _MAX_SPARSE_DENSITY * np.prod(features.shape)
    return features if is_sparse else features.toarray()


def compute_moment(whitened: sparse.csr_array | Array) -> Array:
    """Return WᵀW as a dense array, for the whitened features W."""
    moment = whitened.T @ whitened
    return np.asarray(moment if isinstance(moment, np.ndarray) else moment.toarray())


class Capacitance(Cholesky):
    """I + ΦᵀB⁻¹Φ, the posterior precision of the coefficients.

    `solve(projection)` is their posterior mean. The columns of `whiten(features.T)` are posterior
    loadings: their inner products are the posterior covariance of f at those features' inputs.
    """

    @classmethod
    def from_moment(cls, moment: Array) -> Self:
        return cls.factorize(moment, 1.0)

    def truncate(self, feature_count: int) -> Self:
        """Return the capacitance matrix of the first `feature_count` features."""
        return type(self)(self.lower[:feature_count, :feature_count])

    def update_evidence_terms(
        self, quadratic: float, log_determinant: float, projection: Array
    ) -> tuple[float, float]:
        """Return yᵀA⁻¹y and log det A for A = B + ΦΦᵀ, given the same two terms for B."""
        explained = float(np.square(self.whiten(projection)).sum())
        return quadratic - explained, log_determinant + self.compute_log_determinant()

    def compute_nested_marginals(
        self, features: Array, projection: Array, feature_counts: RowIndices
    ) -> Marginals:
        """Return the posterior of f at each row of `features`, for each truncation of Φ.

        Both arrays have shape (len(feature_counts), len(features)).
        """
        loadings, ends = self.whiten(features.T), feature_counts - 1
        means = np.cumsum(loadings * self.whiten(projection)[:, None], axis=0)[ends]
        return Marginals(means, np.sqrt(np.cumsum(np.square(loadings), axis=0)[ends]))


class FeatureRegression(NamedTuple):
    """For (p, n) whitened features W of any scale: I + WWᵀ = CCᵀ, C⁻¹, and the `basis` C⁻¹W."""

    capacitance: Capacitance
    inverse_root: Array
    basis: Array

    @classmethod
    def from_whitened(cls, W: Array) -> "FeatureRegression":
        moment = W @ W.T
        diagonal = 1 + moment.diagonal()
        with suppress(linalg.LinAlgError):
            capacitance = Capacitance.from_moment(moment)
            if (capacitance.lower.diagonal() ** 2 > _MIN_RELATIVE_PIVOT * diagonal).all():
                inverse_root = capacitance.invert_factor()
                return cls(capacitance, inverse_root, inverse_root @ W)
        # A QR decomposition is slower, but does not square the condition number.
        Q, R = linalg.qr(np.hstack([W, np.eye(len(W))]).T, mode="economic", overwrite_a=True)
        if (np.abs(R.diagonal()) < compute_min_ridge(1) * np.sqrt(diagonal)).any():
            raise InputError(
                "the kernel's linear terms are too large and too alike for double precision: "
                "centre and rescale the inputs, or raise sigma"
            )
        capacitance = Capacitance(R.T)
        return cls(capacitance, capacitance.invert_factor(), Q[: W.shape[1]].T)

    def compute_coefficients(self, whitened: Array) -> Array:
        """Return the posterior mean of the coefficients, for each row of whitened targets."""
        return whitened @ self.basis.T @ self.inverse_root
