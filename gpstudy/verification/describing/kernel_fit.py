"""Identifying one covariance matrix as a kernel of the inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.spatial.distance import cdist

from gpstudy.core.errors import InputError
from gpstudy.core.limits import QUICK_DENSE_ROWS
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices, sample_row_indices
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import (
    KERNELS,
    RADIAL_KERNELS,
    TABLE_KERNELS,
    build_named_kernel,
)
from gpstudy.verification.describing.covariance_graph import MAX_MISFIT
from gpstudy.verification.diagnosis.evidence import (
    CovarianceFunction,
    ProblemVariant,
    compute_exact_covariances,
    select_compared_rows,
)

_MAX_FITTED_ROWS = 60
_MAX_OUTPUTS = 20
# A random walk takes one step per distinct value, and Brownian motion one per unit of the input.
WALK_KERNELS = ("random-walk", "brownian")
# The kernels of `pm.gp.cov` that have no name in gpstudy, with their parameter besides the length.
SHAPE_PARAMETERS = {
    "periodic": "period",
    "cosine": "period",
    "shifted-linear": "offset",
    "rational-quadratic": "alpha",
}


class KernelFit(NamedTuple):
    """A matrix as `variance` times the kernel `name`, which is None if no kernel fits.

    Attributes
    ----------
    lengths : (d,) array
        Infinite for an unused column, and 1 for a used one if the kernel has no length.
    shape : float
        The value of the kernel's entry in `SHAPE_PARAMETERS`.
    misfit : float
        The largest difference off the diagonal, relative to the largest covariance.
    excess : array
        The matrix's diagonal minus the kernel's.
    inputs : str
        "X"; "distances" for a function of the entries of a distance matrix X; "distance-rows"
        if the rows of a distance matrix are used as coordinates; or "warped".
    warp_index : int
        For warped inputs, their index among the candidates.
    group_column : int or None
        If set, the kernel applies within each level of this column, and is zero between levels.
    """

    name: str | None
    lengths: Array
    variance: float = 1.0
    shape: float = 1.0
    misfit: float = 0.0
    excess: Array = np.zeros(1)
    inputs: str = "X"
    group_column: int | None = None
    warp_index: int = 0

    @property
    def columns(self) -> list[int]:
        return (
            [int(j) for j in np.flatnonzero(np.isfinite(self.lengths))]
            if self.inputs == "X"
            else []
        )

    @property
    def has_length(self) -> bool:
        is_named = self.name in KERNELS and KERNELS[str(self.name)].has_lengthscale
        return is_named or self.name in ("periodic", "rational-quadratic")

    def build_kernel(self) -> Kernel:
        if self.name in KERNELS:
            return build_named_kernel(str(self.name), self.lengths)
        return partial(_evaluate_unnamed_kernel, self)


def _evaluate_unnamed_kernel(fit: KernelFit, A: Array, B: Array) -> Array:
    if fit.name == "rational-quadratic":
        squared = cdist(A / fit.lengths, B / fit.lengths, "sqeuclidean")
        return np.asarray(np.exp(-fit.shape * np.log1p(squared / (2 * fit.shape))))
    A, B = A[:, fit.columns], B[:, fit.columns]
    if fit.name == "shifted-linear":
        return (A - fit.shape) @ (B - fit.shape).T
    angles = np.pi * (A - B.T) / fit.shape
    if fit.name == "cosine":
        return np.cos(2 * angles)
    return np.asarray(np.exp(-0.5 * np.square(np.sin(angles) / fit.lengths[fit.columns])))


def _restrict_to_groups(fit: KernelFit, column: int | None) -> KernelFit:
    """Return `fit` as an independent function per level of `column`, if it uses another column."""
    if column is None or not fit.has_length or not set(fit.columns) - {column}:
        return fit
    lengths = np.where(np.arange(len(fit.lengths)) == column, np.inf, fit.lengths)
    return fit._replace(lengths=lengths, group_column=column)


def has_correlations(matrix: Array) -> bool:
    return bool(np.abs(np.triu(matrix, 1)).max() > 1e-9 * matrix.diagonal().max())


def is_distance_matrix(X: Array) -> bool:
    is_square = X.shape[0] == X.shape[1] > 2
    return bool(is_square and X.min() >= 0 and not X.diagonal().any() and np.allclose(X, X.T))


class KernelFitter:
    """Least squares on `matrix` off the diagonal, where neither noise nor jitter enters.

    `matrix` covers the compared rows of X. `covariances` applies the model's approximation, and
    `scalars` holds the candidates for a period or an offset. `list_inputs` returns those for warped
    inputs, and is called only if they are needed.
    """

    def __init__(
        self,
        X: Array,
        matrix: Array,
        scalars: Array,
        covariances: CovarianceFunction | None = None,
        list_inputs: Callable[[], Sequence[Array]] = tuple,
    ) -> None:
        self._list_inputs = cache(list_inputs)
        self._X, self._matrix, self._covariances = X, matrix, covariances
        self._scalars = scalars[np.isfinite(scalars)]
        self._rows = select_compared_rows(len(X))
        self._max_covariance = float(np.abs(np.triu(matrix, 1)).max())
        self._has_correlations = has_correlations(matrix)

    def identify(self, columns: list[int] | None = None) -> KernelFit:
        """Return the only kernel on `columns`, or on any, that matches. Simple kinds come first."""
        if self._has_correlations:
            group_column = self._find_group_column()
            for candidates in self._iter_candidates(columns):
                fits = [self._fit(_restrict_to_groups(x, group_column)) for x in candidates]
                best = min((fit.misfit for fit in fits), default=0)
                fits = [fit for fit in fits if fit.misfit <= min(MAX_MISFIT, 100 * best + 1e-12)]
                if len({fit.name for fit in fits}) > 1:  # With very few inputs, several match.
                    break
                if fits:
                    return fits[0]
        return self._build_unnamed_fit()

    def refit(self, previous: KernelFit) -> KernelFit:
        """Fit the kernel of `previous`, which was identified at other hyperparameters."""
        if previous.name is None or not self._has_correlations:
            return self._build_unnamed_fit()
        for searches_scale in (False, True):  # The previous lengths are usually a good start.
            starts = self._vary_shape(previous, searches_scale)
            fit = min((self._fit(x, searches_scale) for x in starts), key=lambda x: x.misfit)
            if fit.misfit <= (MAX_MISFIT if searches_scale else 10 * previous.misfit + 1e-12):
                return fit
        return self._build_unnamed_fit()

    def _find_group_column(self) -> int | None:
        """Return a column with repeated levels between which `matrix` is zero."""
        for column, x in enumerate(self._X[self._rows].T):
            between = np.abs(self._matrix[x[:, None] != x])
            is_repeated = 1 < len(np.unique(x)) <= len(x) / 2
            if (
                self._X.shape[1] > 1
                and is_repeated
                and between.max() <= 1e-12 * self._max_covariance
            ):
                return column
        return None

    def _build_unnamed_fit(self) -> KernelFit:
        return KernelFit(
            None, np.full(self._X.shape[1], np.inf), float(self._matrix.diagonal().mean())
        )

    def _iter_candidates(self, columns: list[int] | None) -> Iterator[list[KernelFit]]:
        """Yield the starting values for each kind of kernel."""
        X, sd = self._X, np.where(np.ptp(self._X, axis=0) > 0, self._X.std(axis=0), np.inf)
        if columns is not None:
            sd[np.setdiff1d(np.arange(len(sd)), columns)] = np.inf
        if is_distance_matrix(X):
            yield [KernelFit(name, sd[:1], inputs="distances") for name in RADIAL_KERNELS]
        else:
            singles = list(np.where(np.eye(len(sd)), 1.0, np.inf))
            for name in ("groups", "zero-sum-groups"):
                yield [KernelFit(name, singles[j]) for j in np.flatnonzero(np.ptp(X, axis=0))]
            if self._matrix.min() < self._max_covariance / 2:
                yield [KernelFit("groups", np.inf * singles[0])]
            yield [
                KernelFit(name, sd if KERNELS[name].has_lengthscale else np.ones(len(sd)))
                for name in TABLE_KERNELS
            ]
            yield [KernelFit("rational-quadratic", sd)]
            for name in ("shifted-linear", "cosine", "periodic"):
                masks = [*singles, np.ones(len(sd))] if name == "shifted-linear" else singles
                yield [x for mask in masks for x in self._vary_shape(KernelFit(name, mask))]
            for name in WALK_KERNELS:
                yield [KernelFit(name, mask) for mask in singles]
            yield [KernelFit("random-walk", np.inf * singles[0])]
        if len(X) <= QUICK_DENSE_ROWS and self._covariances is None:
            # PyMC takes the first `input_dim` columns of a distance matrix.
            for width in dict.fromkeys([len(X), 1, 2, X.shape[1]]):
                lengths = np.full(width, np.linalg.norm(X.std(axis=0)))
                yield [KernelFit(name, lengths, inputs="distance-rows") for name in RADIAL_KERNELS]
        if not is_distance_matrix(X):
            yield [KernelFit("coregion", lengths) for lengths in singles]
        for index, inputs in enumerate(self._list_inputs()):
            lengths = np.full(inputs.shape[1], np.linalg.norm(inputs.std(axis=0)))
            if lengths[0] and not any(
                np.array_equal(inputs, x) for x in self._list_inputs()[:index]
            ):
                yield [
                    KernelFit(name, lengths, inputs="warped", warp_index=index)
                    for name in RADIAL_KERNELS
                ]

    def _vary_shape(self, fit: KernelFit, searches_scale: bool = True) -> list[KernelFit]:
        """Return `fit` with the scalars that match best as its period or offset."""
        parameter = SHAPE_PARAMETERS.get(str(fit.name))
        if parameter not in ("period", "offset"):
            return [fit]
        shapes = (
            np.append(self._scalars, 0.0)
            if parameter == "offset"
            else self._scalars[self._scalars > 0]
        )
        fits = [fit._replace(shape=float(shape)) for shape in shapes]
        fits = list(map(self._select_scale, fits)) if searches_scale else fits
        return sorted(fits, key=self._compute_squared_error)[:2] or [fit]

    def _select_scale(self, fit: KernelFit) -> KernelFit:
        """Return `fit` with the best of several multiples of its lengths."""
        factors = np.logspace(-2, 2, 13) if fit.has_length else [1.0]
        return min(
            (fit._replace(lengths=fit.lengths * x) for x in factors),
            key=self._compute_squared_error,
        )

    def _fit(self, fit: KernelFit, searches_scale: bool = True) -> KernelFit:
        if fit.has_length:
            fit = self._optimize_lengths(self._select_scale(fit) if searches_scale else fit)
        variance, differences = self._compute_differences(fit, np.arange(len(self._rows)))
        misfit = np.abs(np.triu(differences[0], 1)).max() / self._max_covariance
        excess = min((difference.diagonal() for difference in differences), key=np.ptp)
        return fit._replace(variance=variance, misfit=float(misfit), excess=excess)

    def _optimize_lengths(self, start: KernelFit) -> KernelFit:
        used = np.isfinite(start.lengths)
        has_alpha = start.name == "rational-quadratic"

        def build_fit(parameters: Array) -> KernelFit:
            lengths = start.lengths.copy()
            with np.errstate(all="ignore"):
                lengths[used] /= np.abs(parameters[: len(parameters) - has_alpha])
                return start._replace(
                    lengths=lengths,
                    shape=start.shape * (np.exp(parameters[-1] - 1) if has_alpha else 1),
                )

        # The parameters are factors on the inverse lengths: one for all distances, or one each.
        initial = np.ones((used.sum() if start.inputs == "X" else 1) + has_alpha)
        # Only a kernel that does not match stops at `ftol`, which is relative to its error.
        tolerances = {"xtol": 1e-14, "gtol": 1e-14, "ftol": 1e-5}
        parameters = optimize.least_squares(
            lambda x: self._compute_residuals(build_fit(x)), initial, max_nfev=60, **tolerances
        ).x
        fit = build_fit(parameters)
        if fit.inputs == "X":
            relevance = self._X.std(axis=0) / fit.lengths
            fit.lengths[relevance < 1e-4 * relevance.max()] = np.inf
        return fit

    def _compute_squared_error(self, fit: KernelFit) -> float:
        return float(np.square(self._compute_residuals(fit)).sum())

    def _compute_residuals(self, fit: KernelFit) -> Array:
        indices = sample_row_indices(len(self._rows), _MAX_FITTED_ROWS)
        return (
            np.triu(self._compute_differences(fit, indices)[1][0], 1).ravel() / self._max_covariance
        )

    def _compute_differences(
        self, fit: KernelFit, indices: RowIndices
    ) -> tuple[float, list[Array]]:
        """Return the best variance, and `matrix` minus each candidate covariance at `indices`."""
        actual, variance = self._matrix[np.ix_(indices, indices)], self._max_covariance
        differences = [np.full_like(actual, self._max_covariance)]
        # An approximation's jitter makes its covariance not quite proportional to the variance.
        for _ in range(1 if self._covariances is None else 2):
            try:
                covariances = self._compute_covariances(fit._replace(variance=variance), indices)
            except (InputError, np.linalg.LinAlgError):
                break
            upper = np.triu(covariances[0], 1)
            norm, overlap = np.vdot(upper, upper), np.vdot(upper, actual)
            if not 0 < norm < np.inf or overlap <= 0:
                break
            variance *= float(overlap / norm)
            differences = [actual - overlap / norm * covariance for covariance in covariances]
        return variance, differences

    def _compute_covariances(self, fit: KernelFit, indices: RowIndices) -> list[Array]:
        X, rows = self._X, self._rows[indices]
        if fit.name in ("groups", "zero-sum-groups", "coregion"):
            return [fit.variance * self._compute_group_kernel(fit)[np.ix_(indices, indices)]]
        if fit.name in WALK_KERNELS:
            times = X[:, fit.columns[0]] if fit.columns else np.arange(len(X))
            if fit.name == "random-walk":
                times = np.unique(times, return_inverse=True)[1]
            elapsed = (times[rows] - times.min()).astype(float)
            return [fit.variance * np.minimum.outer(elapsed, elapsed)]
        if fit.inputs == "warped":
            X = self._list_inputs()[fit.warp_index]
        if fit.inputs == "distances":
            values = evaluate_kernel(
                fit.build_kernel(), np.zeros((1, 1)), X[np.ix_(rows, rows)].reshape(-1, 1)
            )
            return [fit.variance * values.reshape(len(rows), -1)]
        if fit.inputs == "distance-rows":
            width = len(fit.lengths)
            X = X[rows, :width] if is_distance_matrix(X) else cdist(X[rows], X[:width])
            rows = np.arange(len(rows))
        zeros = np.zeros(len(X))
        variant = ProblemVariant(X, fit.build_kernel(), np.sqrt(fit.variance), 0.0, zeros, zeros)
        covariances = (self._covariances or compute_exact_covariances)(variant, rows)
        if fit.group_column is None:
            return list(covariances)
        groups = X[rows, fit.group_column]
        return [covariance * (groups[:, None] == groups) for covariance in covariances]

    def _compute_group_kernel(self, fit: KernelFit) -> Array:
        """Return a kernel that depends only on the groups of two rows, among the compared rows."""
        matrix = self._matrix
        if not fit.columns:  # X does not hold the groups.
            return (matrix > self._max_covariance / 2).astype(float)
        levels, groups = np.unique(self._X[:, fit.columns[0]], return_inverse=True)
        groups = groups[self._rows]
        if fit.name != "coregion":
            return np.asarray(
                (groups[:, None] == groups) - (fit.name == "zero-sum-groups") / len(levels)
            )
        if len(levels) > min(_MAX_OUTPUTS, len(groups) / 3):
            raise InputError(f"expected at most {_MAX_OUTPUTS} repeated levels, got {len(levels)}")
        first = (groups[:, None] == groups).argmax(axis=1)
        return np.asarray(matrix[np.ix_(first, first)])
