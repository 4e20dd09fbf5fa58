"""The solver interface, and the formulas that all solvers share.

A `Solver` computes with A = K + diag(ridge) at one ridge. A `RidgePath` creates the solvers of one
Gram matrix, and an `ExactPath` also computes the risk. A `DifferentiableSolver` gives the gradient
for tuning. Targets are centred on the prior mean, and variances are in units of ρ².
"""

from typing import NamedTuple, Protocol, Self

import numpy as np

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import MeanDistribution, RowIndices
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.solvers.gram import GramMatrix


class LeaveOneOut(NamedTuple):
    """Each y minus its prediction from the other rows, and the variance of that residual."""

    residual: Array
    variance: Array

    @classmethod
    def from_weights(cls, weights: Array, inverse_diagonal: Array) -> "LeaveOneOut":
        """Compute the errors from `weights` = A⁻¹y and the diagonal of A⁻¹."""
        return cls(weights / inverse_diagonal, 1 / inverse_diagonal)


class Solver(Protocol):
    """A solver inherits from this protocol, and implements the first four methods.

    `ridge` is one number, or one per row.
    """

    gram: GramMatrix
    ridge: float | Array

    def solve(self, b: Array) -> Array:
        """Return A⁻¹b, for a vector or for the columns of a matrix."""

    def compute_log_determinant(self) -> float:
        """Return log det A."""

    def compute_inverse_diagonal(self) -> Array:
        """Return the diagonal of A⁻¹."""

    def compute_explained_variance(self, X_new: Array) -> Array:
        """Return kₓᵀA⁻¹kₓ, the reduction of the prior variance, at each row of `X_new`."""

    def compute_quadratic_form(self, y: Array) -> float:
        """Return yᵀA⁻¹y."""
        return float(y @ self.solve(y))

    def compute_posterior_mean(self, y: Array, X_new: Array | None = None) -> Array:
        """Return kₓᵀA⁻¹y, which is KRR, at `X_new` or else at the training inputs."""
        weights = self.solve(y)
        if X_new is None:
            mean = y - (self.ridge * weights.T).T
            # That form needs no kₓ, but cancels where the ridge is much larger than k(x, x).
            noisy_rows = self.ridge > 1e4 * self.gram.diagonal
            if noisy_rows.any():
                mean[noisy_rows] = self.compute_posterior_mean(y, self.gram.X[noisy_rows])
            return mean
        return self.gram.multiply_cross(X_new, weights)

    def compute_posterior_variance(self, X_new: Array | None = None) -> Array:
        """Return k(x, x) − kₓᵀA⁻¹kₓ, at `X_new` or else at the training inputs."""
        if X_new is not None:
            prior = evaluate_diagonal(self.gram.kernel, X_new)
            return (prior - self.compute_explained_variance(X_new)).clip(0)
        # This equivalent form needs no kₓ, but cancels where the ridge exceeds k(x, x).
        variance = self.ridge * (1 - self.ridge * self.compute_inverse_diagonal())
        noisy_rows = self.ridge >= self.gram.diagonal
        if noisy_rows.any():
            variance[noisy_rows] = self.compute_posterior_variance(self.gram.X[noisy_rows])
        return variance.clip(0)

    def compute_posterior_covariance(self, X_new: Array) -> Array:
        """Return k(x, x′) − kₓᵀA⁻¹kₓ′ among the rows of `X_new`."""
        cross = self.gram.evaluate_cross(X_new)
        return self.gram.for_inputs(X_new).matrix - cross @ self.solve(cross.T)

    def compute_inverse_block(self, rows: RowIndices) -> Array:
        """Return the entries of A⁻¹ among `rows`."""
        inverse = np.empty((len(rows), len(rows)))
        for block in split_into_blocks(len(rows), self.gram.n, 2**23):
            columns = np.zeros((self.gram.n, block.stop - block.start))
            columns[rows[block], np.arange(columns.shape[1])] = 1
            inverse[:, block] = self.solve(columns)[rows]
        return inverse

    def compute_training_covariance(self, rows: RowIndices) -> Array:
        """Return the posterior covariance among the training inputs `rows`, without kₓ."""
        inverse = self.compute_inverse_block(rows)
        ridge = np.broadcast_to(self.ridge, self.gram.n)[rows]
        return np.asarray(np.diag(ridge) - ridge * inverse * ridge[:, None])

    def compute_leave_one_out(self, y: Array) -> LeaveOneOut:
        return LeaveOneOut.from_weights(self.solve(y), self.compute_inverse_diagonal())

    def compute_evidence_terms(self, y: Array) -> tuple[float, float]:
        """Return yᵀA⁻¹y and log det A."""
        return self.compute_quadratic_form(y), self.compute_log_determinant()

    def log_evidence(self, y: Array, rho: float) -> float:
        """Return log N(y; 0, ρ²A)."""
        return compute_normal_log_density(*self.compute_evidence_terms(y), rho, len(y))

    def compute_effective_dimension(self) -> float:
        """Return tr KA⁻¹."""
        return float(np.sum(1 - self.ridge * self.compute_inverse_diagonal()))


class Variances(NamedTuple):
    """The variances that are added to a kernel, in units of ρ².

    Attributes
    ----------
    row_noise, shared_noise : float
        The noise that is independent between rows, and that shared within a unit.
    error_bars : (n,) array
        The further noise of each row.
    features : array
        The prior variance of each block of features.
    """

    row_noise: float
    shared_noise: float
    error_bars: Array
    features: Array


class EvidenceDerivatives(NamedTuple):
    """The gradient of the log evidence, and the Fisher information.

    The parameters are the logarithms of, in this order: each input's length; the row noise; the
    shared noise; a factor on the error bars; a factor on the kernel and all that noise; and the
    variance of each block of features.
    """

    gradient: Array
    information: Array


class DifferentiableSolver(Protocol):
    """A solver for tuning, which needs only the evidence and its derivatives."""

    def compute_evidence_terms(self, y: Array) -> tuple[float, float]:
        """Return yᵀA⁻¹y and log det A."""

    def differentiate_evidence(self, y: Array, rho: float) -> EvidenceDerivatives:
        """Return the derivatives of log N(y; 0, ρ²A)."""


class RiskTerms(NamedTuple):
    """The squared bias at ρ = 1 and the variance at σ = 1, one value per ridge or per size."""

    bias2: Array
    variance: Array


class RidgePath(Protocol):
    """The solvers of one Gram matrix at every ridge. A path implements at least `get_solver`.

    Attributes
    ----------
    curve_ridge_count : int
        The default number of ridges in a leave-one-out error curve.
    """

    gram: GramMatrix
    curve_ridge_count: int = 40

    def get_solver(self, lam: float) -> Solver:
        """Return the solver at `lam`, which reuses the work that all ridges share."""

    @property
    def eigenvalues(self) -> Array:
        """The eigenvalues that the path computes, largest first. There may be none."""
        return np.empty(0)

    @property
    def norm(self) -> float:
        """The norm of the matrix that the ridge is added to. It limits the smallest ridge."""
        return float(self.eigenvalues[0]) or 1.0

    @property
    def approximation_notes(self) -> list[str]:
        """Sentences for a report on how K is approximated. An exact path has none."""
        return []

    def compute_leave_one_out(self, y: Array, ridges: Array) -> LeaveOneOut:
        """Return the errors at all `ridges`, as arrays of shape (n, len(ridges))."""
        errors = np.empty((2, len(ridges), len(y)))
        for index, lam in enumerate(ridges):
            errors[:, index] = self.get_solver(lam).compute_leave_one_out(y)
        return LeaveOneOut(errors[0].T, errors[1].T)


class ExactPath(RidgePath, Protocol):
    """A path without approximation. Creating one computes nothing.

    Attributes
    ----------
    representation : str
        The name of the parameterisation of the prior that the path computes in. The built-in
        PyMC model of that name draws from the prior at the same order of cost.
    """

    representation: str

    def with_gram(self, gram: GramMatrix) -> Self:
        """Return the same algorithm for `gram`, which has other rows or kernel parameters."""

    def factorize(self, ridge: float | Array) -> Solver:
        """Return the cheapest solver for a single ridge, which may have one value per row."""

    @property
    def trace(self) -> float:
        """The trace of the matrix that the ridge is added to: a cheap upper bound on `norm`."""

    def require_solvable(self, lam: float, name: str = "lam") -> None:
        """Raise `InputError`, naming the parameter `name`, if `lam` is below rounding error."""

    def require_least_norm(self, name: str = "lam") -> None:
        """Raise `InputError`, naming `name`, unless the least-norm fit, λ = 0, can be computed."""

    def require_size(self, row_count: int, name: str) -> None:
        """Raise `InputError` if `row_count` training and test inputs exceed the size limit."""

    def count_affordable_rows(self, dense_row_limit: int) -> int:
        """Return how many rows can be solved with no dense matrix of above `dense_row_limit`."""

    def get_row_order(self) -> RowIndices:
        """Return the row indices in the order in which the solver processes them."""

    def compute_posterior_means(self, y: Array, ridges: Array, X_new: Array | None) -> Array:
        """Return the posterior mean at each ridge, with shape (len(ridges), points)."""

    def compute_risk(self, ridges: Array, X_test: Array | None, f: Array | None) -> RiskTerms:
        """Return the expected squared error of KRR at `X_test`, or else at the training inputs.

        `f` is a fixed truth at X followed by `X_test`. For None, it is drawn from the prior.
        """

    def compute_prefix_terms(self, lam: float, X_test: Array) -> RiskTerms:
        """Return the risk under the prior at `X_test` of KRR on the first n rows, for every n."""

    def compute_prefix_risks(
        self, lam: float, rho: float, sigma: float, X_test: Array, sizes: list[int]
    ) -> Array:
        """Return the risk under the prior at `X_test` of KRR on the first n rows, for each size."""

    def build_training_loss_distribution(
        self, lam: float, rho: float, sigma: float, replicates: int
    ) -> MeanDistribution:
        """Return the distribution of the mean in-sample loss, or a bound on its tails."""

    def estimate_risk_rounding(self, lam: float) -> float:
        """Return the relative rounding error of the risk against the effective dimension.

        The rounding error of summation is excluded.
        """


def compute_normal_log_density(
    quadratic: float, log_determinant: float, rho: float, n: int
) -> float:
    """Return log N(y; 0, ρ²A), from `quadratic` = yᵀA⁻¹y and log det A."""
    return float(-(quadratic / rho**2 + log_determinant + n * np.log(2 * np.pi * rho**2)) / 2)
