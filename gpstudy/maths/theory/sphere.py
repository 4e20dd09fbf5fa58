"""The spectrum of a kernel g(x·x′) with uniform inputs on the unit sphere, by Funk–Hecke."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import interpolate, special

from gpstudy.core.errors import InputError
from gpstudy.core.validation import EPS, Array, validate_integer
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.validation import validate_kernel

_MAX_DEGREE = 400
_MAX_DIMENSIONS = 10_000
# With more harmonics in a degree, its eigenvalue is below the quadrature's rounding error.
_MAX_HARMONICS = 1e14
_PANEL_COUNT, _NODE_COUNT = 96, 24
_SPLINE_INTERVAL_COUNT = 2**14


@dataclass(frozen=True)
class SphereSpectrum:
    """The eigenvalues by degree l = 0, 1, 2, …

    Attributes
    ----------
    eigenvalues, multiplicity : arrays
        Each degree's eigenvalue, and its number of harmonics.
    trace : float
        k(x, x). The part that the listed degrees do not account for is `tail_trace`.
    """

    eigenvalues: Array
    multiplicity: Array
    trace: float
    dimensions: int

    @property
    def tail_trace(self) -> float:
        return max(self.trace - float(self.eigenvalues @ self.multiplicity), 0.0)

    @property
    def tail_eigenvalue(self) -> float:
        """An estimate of the unlisted eigenvalues. Alternate degrees may be zero."""
        next_count = _count_harmonics(self.dimensions, len(self.eigenvalues))
        last = max(self.eigenvalues[-2:].max(), EPS * self.trace)
        return float(min(last, max(self.tail_trace / next_count, EPS**2 * self.trace)))

    def append_tail(self) -> tuple[Array, Array]:
        """Return eigenvalues and multiplicities, with a last entry for `tail_trace`."""
        count = self.tail_trace / self.tail_eigenvalue
        eigenvalues = np.append(self.eigenvalues, self.tail_eigenvalue)
        return eigenvalues, np.append(self.multiplicity, count)

    @property
    def squared_error(self) -> float:
        """The error of `squared_kernel`, from the omitted tail and from its spline."""
        degrees = np.arange(len(self.eigenvalues))
        fourth_derivative = self.eigenvalues**2 * self.multiplicity @ degrees**4.0
        spline = (np.pi / _SPLINE_INTERVAL_COUNT) ** 4 * fourth_derivative
        return float(self.tail_eigenvalue * self.tail_trace + spline)

    def build_squared_kernel(self) -> Callable[[Array], Array]:
        """Return a function from inputs to E k_z k_zᵀ, the kernel with squared eigenvalues."""
        angles = np.linspace(0, np.pi, _SPLINE_INTERVAL_COUNT + 1)
        weights = self.eigenvalues**2 * self.multiplicity
        polynomials = _generate_gegenbauer_polynomials(self.dimensions, np.cos(angles))
        values = sum(weight * P for weight, P in zip(weights, polynomials, strict=False))
        spline = interpolate.CubicSpline(angles, values, bc_type="clamped")
        return lambda X: spline(np.arccos((X @ X.T).clip(-1, 1)))


def sphere_spectrum(kernel: Kernel, dimensions: int) -> SphereSpectrum:
    """Return μ*ₗ = E g(t)Pₗ(t), for t = x·x′ and the Gegenbauer polynomial with Pₗ(1) = 1.

    Parameters
    ----------
    kernel : kernel or function k(A, B)
        One that depends only on x·x′ on the sphere, as any kernel of the distance does.
    dimensions : int
        The number of input columns d, at least 2.

    Examples
    --------
    >>> import gpstudy as gs
    >>> spectrum = sphere_spectrum(gs.NeuralTangentKernel(), dimensions=3)
    >>> spectrum.eigenvalues[:4].round(4), spectrum.multiplicity[:4]
    (array([0.25  , 0.1667, 0.0391, 0.    ]), array([1., 3., 5., 7.]))
    """
    d = validate_integer("dimensions", dimensions, 2)
    if d > _MAX_DIMENSIONS:
        raise InputError(f"dimensions is limited to {_MAX_DIMENSIONS:,}, but is {d:,}")
    angles, weights = _build_quadrature()
    weights = weights * np.sin(angles) ** (d - 2)
    weights /= weights.sum()
    meridian = np.zeros((len(angles) + 1, d))
    meridian[0, 0] = 1
    meridian[1:, 0], meridian[1:, 1] = np.cos(angles), np.sin(angles)
    validated_kernel = validate_kernel(kernel, meridian[::100])
    _require_isotropic(validated_kernel, meridian[::100])
    profile = evaluate_kernel(validated_kernel, meridian[:1], meridian)[0]
    eigenvalues, counts = [], []
    for degree, P in enumerate(_generate_gegenbauer_polynomials(d, np.cos(angles))):
        count = _count_harmonics(d, degree)
        if degree > _MAX_DEGREE or count > _MAX_HARMONICS:
            break
        terms = weights * profile[1:] * P
        rounding = (10 + degree) * EPS * np.abs(terms).sum()
        eigenvalues.append(terms.sum() if terms.sum() > rounding else 0.0)
        counts.append(count)
    return SphereSpectrum(np.array(eigenvalues), np.array(counts), float(profile[0]), d)


def _require_isotropic(kernel: Kernel, X: Array) -> None:
    """Raise `InputError` if a generic reflection, which preserves every x·x′, changes K."""
    normal = np.sqrt(np.arange(1.0, X.shape[1] + 1))
    reflected = X - 2 * np.outer(X @ normal, normal) / (normal @ normal)
    K = evaluate_kernel(kernel, X)
    if np.abs(evaluate_kernel(kernel, reflected) - K).max() > 1e-6 * np.abs(K).max():
        raise InputError("kernel must depend only on x·x′ on the sphere; use pool_population")


@functools.cache
def _build_quadrature() -> tuple[Array, Array]:
    """Return Gauss–Legendre nodes and weights in the angle, where a cusp at t = 1 is smooth.

    The panels shrink towards angle zero, so that any lengthscale is resolved.
    """
    edges = np.linspace(0, np.pi, _PANEL_COUNT + 1)
    edges = np.concatenate([[0], edges[1] * 4.0 ** np.arange(-12, 0), edges[1:]])
    nodes, weights = special.roots_legendre(_NODE_COUNT)
    widths = np.diff(edges)[:, None]
    return (edges[:-1, None] + widths * (nodes + 1) / 2).ravel(), (widths * weights).ravel()


def _generate_gegenbauer_polynomials(d: int, t: Array) -> Iterator[Array]:
    previous, current, degree = np.ones_like(t), t, 1
    yield previous
    while True:
        yield current
        following = ((2 * degree + d - 2) * t * current - degree * previous) / (degree + d - 2)
        previous, current, degree = current, following, degree + 1


def _count_harmonics(d: int, degree: int) -> float:
    if degree == 0:
        return 1.0
    return float(
        (2 * degree + d - 2) * special.comb(degree + d - 3, degree - 1, exact=True) / degree
    )
