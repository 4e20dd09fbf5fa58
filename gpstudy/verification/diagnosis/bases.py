"""The bases of `pm.gp.HSGP` and `pm.gp.HSGPPeriodic`, and their detection in a model's loadings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize
from sklearn.base import clone
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.kernels.evaluation import evaluate_kernel, list_leaf_kernels
from gpstudy.maths.kernels.hilbert import HilbertBasis, get_max_lengthscales
from gpstudy.maths.kernels.protocols import Kernel

MAX_BASIS_FUNCTIONS = 2048
MAX_INPUT_DIMENSIONS = 3
_BOUNDARIES = (1.2, 1.5, 2.0, 3.0, 5.0, 8.0)
_MAX_HARMONICS = 512

type Basis = SineBasis | FourierBasis


@dataclass(frozen=True)
class SineBasis:
    """HSGP's basis on some `columns` of X, whose range is `centre` ± `half_width`."""

    columns: list[int]
    centre: Array
    half_width: Array
    c: Array
    counts: tuple[int, ...]

    @classmethod
    def from_inputs(
        cls, X: Array, c: Array | float, m: int, columns: list[int] | None = None
    ) -> "SineBasis":
        columns = list(range(X.shape[1])) if columns is None else columns
        low, high = X[:, columns].min(axis=0), X[:, columns].max(axis=0)
        factors = np.broadcast_to(c, len(columns))
        return cls(columns, (low + high) / 2, (high - low) / 2, factors, (m,) * len(columns))

    @property
    def hilbert_basis(self) -> HilbertBasis:
        return HilbertBasis(self.centre, self.c * self.half_width, self.counts)

    @property
    def max_m(self) -> int:
        return int(MAX_BASIS_FUNCTIONS ** (1 / len(self.columns)))

    @property
    def sizes(self) -> RowIndices:
        """The function count at each m. A basis with a smaller m is a leading part."""
        return np.cumsum(np.bincount(self.hilbert_basis.orders.max(axis=1))[1:])

    @property
    def description(self) -> str:
        m = " × ".join(map(str, self.counts))
        c = " and ".join(dict.fromkeys(f"{c:.3g}" for c in self.c))
        return f"an HSGP with m = {m} and c = {c}"

    def evaluate_functions(self, X: Array) -> Array:
        return self.hilbert_basis.evaluate_functions(X[:, self.columns])

    def compute_weights(self, kernel: Kernel) -> Array:
        """Return each coefficient's prior sd. Raise `InputError` if `kernel` is unsupported."""
        return self.hilbert_basis.compute_weights(self._restrict_kernel(kernel))

    def list_boundaries(self, kernel: Kernel) -> list[float]:
        """Return the values of c to try, with wider ones if a length exceeds the inputs' range."""
        ratio = float((get_max_lengthscales(self._restrict_kernel(kernel)) / self.half_width).max())
        wide = [round(1 + factor * ratio, 1) for factor in (4, 8)]
        return [*_BOUNDARIES, *(c for c in wide if c > _BOUNDARIES[-1])]

    def resize(self, m: int, c: float) -> "SineBasis":
        return replace(self, c=np.full(len(self.columns), c), counts=(m,) * len(self.columns))

    def _restrict_kernel(self, kernel: Kernel) -> Kernel:
        """Return `kernel` as a function of `columns` alone."""
        if not isinstance(kernel, sk.Kernel):
            raise InputError(f"kernel must be RBF, Matérn 3/2 or Matérn 5/2 for HSGP, not {kernel}")
        restricted: Kernel = clone(kernel)
        for leaf in list_leaf_kernels(restricted):
            lengths = np.ravel(getattr(leaf, "length_scale", 1.0))
            if lengths.min() <= 0:
                raise InputError(f"length_scale must be positive for HSGP, got {lengths}")
            if len(lengths) > 1:
                if np.flatnonzero(np.isfinite(lengths)).tolist() != self.columns:
                    raise InputError(f"kernel must use the columns {self.columns}, got {kernel}")
                leaf.length_scale = lengths[self.columns]
        return restricted


@dataclass(frozen=True)
class FourierBasis:
    """HSGPPeriodic's basis: the harmonics 0 to m − 1 of `period`, on one of `width` columns."""

    column: int
    width: int
    period: float
    m: int

    max_m = _MAX_HARMONICS

    @property
    def columns(self) -> list[int]:
        return [self.column]

    @property
    def sizes(self) -> RowIndices:
        return 2 * np.arange(self.m) + 1

    @property
    def description(self) -> str:
        return f"an HSGPPeriodic with m = {self.m}"

    def evaluate_functions(self, X: Array) -> Array:
        """Return the constant, and then the cosine and sine of each harmonic."""
        angles = np.outer(X[:, self.column], 2 * np.pi * np.arange(self.m) / self.period)
        functions = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(len(X), -1)
        return np.delete(functions, 1, axis=1)

    def compute_weights(self, kernel: Kernel) -> Array:
        """Return the roots of `kernel`'s Fourier coefficients, or raise if it is not periodic."""
        count = 8 * max(self.m, 64)
        lags = np.zeros((count + 1, self.width))
        lags[:, self.column] = np.linspace(0, self.period, count + 1)
        values = evaluate_kernel(kernel, lags[:1], lags)[0]
        if not np.allclose(values, values[::-1], 0, 1e-6 * values[0]):
            raise InputError(f"kernel must have the period {self.period:g}, got {kernel}")
        variances = np.fft.rfft(values[:-1]).real[: self.m].clip(0) / count
        return np.sqrt(np.concatenate([variances[:1], np.repeat(2 * variances[1:], 2)]))

    def list_boundaries(self, kernel: Kernel) -> list[float]:
        """Return one placeholder, as this basis has no boundary."""
        return [np.inf]

    def resize(self, m: int, c: float) -> "FourierBasis":
        return replace(self, m=m)


def format_component_name(variable_name: str) -> str:
    """Return the name that was passed to a GP's `prior`, from its coefficients' name."""
    return re.sub(r"(?<=.)_(hsgp_coeffs_?|rotated_)$", "", variable_name)


def detect_basis(X: Array, rows: RowIndices, loadings: Array) -> Basis | None:
    """Return the basis whose functions at `X[rows]` are the columns of `loadings`, up to scale."""
    if not loadings.size or not (loadings[:, 0] * loadings[0, 0] > 0).all():
        return None
    if np.ptp(loadings[:, 0]) <= 1e-10 * abs(loadings[0, 0]):
        candidates: Iterator[Basis] = _iter_fourier_bases(X[rows], loadings)
    else:
        candidates = _iter_sine_bases(X, rows, loadings)
    actual = _normalize_columns(loadings[:, np.abs(loadings).max(axis=0) > 1e-100])
    for basis in candidates:
        # PyMC centres the inputs, which sets the phase of each harmonic.
        offset = (X.min(axis=0) + X.max(axis=0)) / 2 if isinstance(basis, FourierBasis) else 0
        functions = basis.evaluate_functions(X[rows] - offset)
        is_nonzero = np.abs(functions).max(axis=0) > 1e-9 * np.abs(functions).max()
        cosines = np.abs(_normalize_columns(functions[:, is_nonzero]).T @ actual).max(axis=0)
        # On a regular grid, a function that vanishes at every input holds only rounding error.
        if np.sum(cosines <= 1 - 1e-6) <= np.sum(~is_nonzero):
            return basis
    return None


def _iter_sine_bases(X: Array, rows: RowIndices, loadings: Array) -> Iterator[SineBasis]:
    """Yield the bases whose lowest function is the first column of `loadings`."""
    varying = [j for j, column in enumerate(X[rows].T) if len(np.unique(column)) > 2]
    lowest = np.abs(_normalize_columns(loadings[:, 0]))
    for columns in [*([j] for j in varying), *([varying] if len(varying) > 1 else [])]:
        if len(rows) < len(columns) + 3:
            continue
        basis = SineBasis.from_inputs(X, 1.0, 1, columns)
        angles = np.pi / 2 * (X[rows][:, columns] - basis.centre) / basis.half_width
        inverse_c = _fit_inverse_boundaries(angles, lowest)
        active = np.flatnonzero(inverse_c > 1e-4)
        if not 0 < len(active) <= MAX_INPUT_DIMENSIONS:
            continue
        basis = SineBasis.from_inputs(X, 1 / inverse_c[active], 1, [columns[j] for j in active])
        for counts in _iter_factorizations(loadings.shape[1], len(active)):
            yield replace(basis, counts=counts)


def _fit_inverse_boundaries(angles: Array, lowest: Array) -> Array:
    """Return the 1/c for which `lowest` ∝ Π cos(`angles`/c), or zeros if there is none."""

    # The gradient in 1/c² does not vanish at zero, which is the value for an unused column.
    def compute_residuals(squares: Array) -> Array:
        product = np.cos(np.emath.sqrt(squares) * angles).real.prod(axis=1)
        return np.asarray(_normalize_columns(product) - lowest)

    tolerances = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    start = np.full(angles.shape[1], 0.25)
    solution = optimize.least_squares(compute_residuals, start, max_nfev=50, **tolerances)
    if not np.abs(solution.fun).max() <= 1e-7:
        return np.zeros_like(start)
    return np.asarray(np.sqrt(solution.x.clip(0)))


def _iter_fourier_bases(X: Array, loadings: Array) -> Iterator[FourierBasis]:
    """Yield a basis for each column of X that the phase of the first harmonic is linear in."""
    m, remainder = divmod(loadings.shape[1] + 1, 2)
    if remainder or m < 2:
        return
    for column in range(X.shape[1]):
        x, indices = np.unique(X[:, column], return_index=True)
        phasors = loadings[indices, 1] + 1j * loadings[indices, m]
        if len(x) < 3 or not phasors.all():
            continue
        nearest = np.argmin(np.diff(x))
        frequency = np.angle(phasors[nearest + 1] / phasors[nearest]) / np.diff(x)[nearest]
        drift = np.angle(phasors / phasors[0] * np.exp(-1j * frequency * (x - x[0])))
        if frequency and np.abs(drift).max() < 1e-3:
            frequency += drift[-1] / (x[-1] - x[0])
            yield FourierBasis(column, X.shape[1], float(2 * np.pi / abs(frequency)), m)


def _normalize_columns(columns: Array) -> Array:
    scaled = columns / np.abs(columns).max(axis=0).clip(1e-300)
    return np.asarray(scaled / np.linalg.norm(scaled, axis=0).clip(1e-300))


def _iter_factorizations(count: int, factors: int) -> Iterator[tuple[int, ...]]:
    if factors == 1:
        yield (count,)
        return
    for first in range(1, count + 1):
        if count % first == 0:
            yield from (
                (first, *rest) for rest in _iter_factorizations(count // first, factors - 1)
            )
