"""The named kernels and their parameters. Each is defined by one `NamedKernel` entry.

Study files and `--help` read this registry, so NumPy and scikit-learn are imported only by the
functions that compute.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_STUDY_SERIES_ROWS, require_dense_size
from gpstudy.core.name_lookup import resolve_name

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from gpstudy.core.validation import Array
    from gpstudy.maths.kernels.protocols import Kernel
    from gpstudy.maths.populations import Population

type ParameterValue = float | tuple[float, ...]


@dataclass(frozen=True)
class KernelParameter:
    """A finite number in the range `lower` < value ≤ `upper`.

    Attributes
    ----------
    name : str
        The key in a study file, and the keyword argument of the kernel's `build`.
    default : float or None
        What `build` receives if no value is given.
    label, symbol : str
        The title of a plot's axis, and the short form in a sentence. `symbol` defaults to `name`.
    per_input : bool
        Whether a sequence with one value per input is also valid.
    """

    name: str
    default: float | None
    label: str
    symbol: str = ""
    lower: float = 0.0
    upper: float = math.inf
    is_integer: bool = False
    per_input: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "symbol", self.symbol or self.name)

    def validate(self, value: Any) -> ParameterValue:
        """Return `value` as a number, or as a tuple of several. Raise `InputError` if invalid."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if self.per_input and isinstance(value, list | tuple) and value:
            numbers = tuple(map(self._validate_number, value))
            return numbers if len(numbers) > 1 else numbers[0]
        return self._validate_number(value)

    def _validate_number(self, value: Any) -> float:
        is_number = isinstance(value, Integral if self.is_integer else Real)
        in_range = is_number and self.lower < value <= self.upper and value < math.inf
        if isinstance(value, bool) or not in_range:
            kind = "an integer" if self.is_integer else "a finite number"
            limit = f" and at most {self.upper:g}" if self.upper < math.inf else ""
            raise InputError(
                f"{self.name} must be {kind} greater than {self.lower:g}{limit}, got {value!r}"
            )
        return int(value) if self.is_integer else float(value)


def index_parameters(*parameters: KernelParameter) -> dict[str, KernelParameter]:
    """Return `parameters` by name."""
    return {parameter.name: parameter for parameter in parameters}


def parse_assignments(assignments: list[str] | None) -> dict[str, float]:
    """Convert the NAME=VALUE arguments of `--kernel-param` to a dictionary."""
    values: dict[str, float] = {}
    for assignment in assignments or []:
        name, _, text = map(str.strip, assignment.partition("="))
        if name in values:
            raise InputError(f"--kernel-param expects each name once, got {name!r} twice")
        if name == LENGTHSCALE.name:
            raise InputError("--kernel-param does not take 'lengthscale'; use --lengthscale")
        try:
            values[name] = int(text) if text.isdecimal() else float(text)
        except ValueError:
            raise InputError(f"--kernel-param expects NAME=NUMBER, got {assignment!r}") from None
    return values


LENGTHSCALE = KernelParameter("lengthscale", 1.0, "Length scale ℓ", "ℓ", per_input=True)


class PyMCEquivalent(NamedTuple):
    """A class of `pm.gp.cov` that is the same kernel, given `length_factor` times the length."""

    name: str
    length_factor: float = 1.0


class StateSpaceForm(NamedTuple):
    """On one input, f is white noise passed through `states` filters 1/(d/dx + `rate`/length)."""

    states: int
    rate: float


class EigenvalueDecay(NamedTuple):
    """μ*ⱼ ∝ j^−`exponent`. It is infinite if they fall faster than any power of j."""

    exponent: float
    formula: str = "α"


@dataclass(frozen=True)
class NamedKernel:
    """The definition of one named kernel.

    Attributes
    ----------
    build : function
        From the values of all `parameters`, as keyword arguments, to the kernel.
    matches : function
        Whether a kernel object is this kernel, at any parameters.
    parameters : mapping
        By name. Each name is a key of a study's problem, and of `kernel_params` in a fit.
    smoothness : float, optional
        Matérn's ν.
    state_space : StateSpaceForm, optional
        A kernel that has one is solved in linear time on one input.
    profile : function, optional
        From distances r, in lengths, to k(r) and −k′(r)/r. It may overwrite r, and takes the other
        parameters as keyword arguments. The fitter tunes the lengths of a kernel that has one.
    features : function, optional
        From the kernel and the inputs to Φ, with K = ΦΦᵀ, or to None if there are infinitely many.
    isotropic : bool
        Whether a rotation of all inputs leaves it unchanged, given one length for all of them.
    populations : mapping
        By the inputs' distribution, a function from the kernel to its population spectrum.
    has_finite_rank : function
        From the parameter values, to whether the kernel has finitely many nonzero eigenvalues.
    decay : function, optional
        From the parameter values, the inputs' distribution and the dimension of its support, to
        an `EigenvalueDecay`, or to None if it is unknown. The default follows from `smoothness`.
    fits_tables : bool
        Whether `fit`, `plan` and `describe` take it, which requires any real inputs to be valid.
    """

    name: str
    title: str
    build: Callable[..., Kernel]
    matches: Callable[[Any], bool]
    parameters: Mapping[str, KernelParameter] = field(default_factory=dict)
    smoothness: float | None = None
    state_space: StateSpaceForm | None = None
    profile: Callable[..., tuple[Array, Array]] | None = None
    features: Callable[[Any, Array], Array | None] | None = None
    pymc_equivalents: tuple[PyMCEquivalent, ...] = ()
    isotropic: bool = True
    populations: Mapping[str, Callable[[Any], Population]] = field(default_factory=dict)
    has_finite_rank: Callable[[Mapping[str, Any]], bool] = lambda _: False
    decay: Callable[[Mapping[str, Any], str, int], EigenvalueDecay | None] | None = None
    fits_tables: bool = True

    def select_parameters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `values` that this kernel takes and that are not None."""
        return {key: values[key] for key in self.parameters if values.get(key) is not None}

    def resolve_parameters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `values`, and return them with a default for each missing parameter."""
        for key in values:
            if key not in self.parameters:
                expected = ", ".join(self.parameters) or "no parameters"
                raise InputError(f"kernel {self.name} takes {expected}, got {key!r}")
        return {
            key: parameter.default if values.get(key) is None else parameter.validate(values[key])
            for key, parameter in self.parameters.items()
        }

    def instantiate(self, **values: Any) -> Kernel:
        """Build the kernel with no validation, from those of `values` that it takes.

        The others get their defaults. An infinite `lengthscale` excludes an input.
        """
        defaults = {key: parameter.default for key, parameter in self.parameters.items()}
        return self.build(**defaults | self.select_parameters(values))

    def predict_decay(
        self, values: Mapping[str, Any], inputs: str, dimensions: int
    ) -> EigenvalueDecay | None:
        """Return the decay for the distribution `inputs` in that many columns, or None."""
        # A sphere has one dimension fewer than the space around it.
        support_dimensions = dimensions - 1 if inputs == "sphere" else dimensions
        if self.decay is not None:
            return self.decay(values, inputs, support_dimensions)
        if self.smoothness is None:
            return None
        return _compute_matern_decay(self.smoothness, support_dimensions)

    def require_solvable(self, rows: int, columns: int, name: str) -> None:
        """Raise `InputError` if no exact solver accepts inputs of this shape."""
        if columns > 1 or self.state_space is None or rows > MAX_STUDY_SERIES_ROWS:
            require_dense_size(rows, name)

    @property
    def has_lengthscale(self) -> bool:
        return "lengthscale" in self.parameters


def _compute_matern_decay(nu: float, dimensions: int) -> EigenvalueDecay | None:
    return EigenvalueDecay(1 + 2 * nu / dimensions, "α = 1 + 2ν/d") if dimensions else None


def _compute_ntk_decay(
    values: Mapping[str, Any], inputs: str, dimensions: int
) -> EigenvalueDecay | None:
    """Return the decay of Matérn 1/2, whose cusp the kernel shares on a sphere, or else None."""
    return _compute_matern_decay(0.5, dimensions) if inputs == "sphere" else None


def _import_sklearn() -> Any:
    from sklearn.gaussian_process import kernels

    return kernels


def _evaluate_rbf_profile(r: Array) -> tuple[Array, Array]:
    import numpy as np

    r *= r
    r /= -2
    K = np.exp(r, out=r)
    return K, K


def _evaluate_matern_profile(nu: float, r: Array) -> tuple[Array, Array]:
    """Return k(r) and −k′(r)/r, overwriting the n × n array r.

    With s = √(2ν) r, k is e⁻ˢ times 1, 1 + s or 1 + s + s²/3.
    """
    import numpy as np

    s = np.multiply(r, np.sqrt(2 * nu), out=r)
    decay = np.exp(-s)
    if nu == 0.5:
        return decay, np.divide(decay, s, out=s, where=s > 0)
    linear = decay * s
    if nu == 1.5:
        linear += decay
        return linear, np.multiply(decay, 3, out=decay)
    K = np.multiply(s, linear, out=s)
    K /= 3
    linear += decay
    K += linear
    return K, np.multiply(linear, 5 / 3, out=linear)


def _is_matern(nu: float, kernel: Any) -> bool:
    is_radial = type(kernel) in (_import_sklearn().RBF, _import_sklearn().Matern)
    return is_radial and getattr(kernel, "nu", math.inf) == nu


def _define_matern(order: int, *other_equivalents: PyMCEquivalent) -> NamedKernel:
    nu = order / 2
    return NamedKernel(
        f"matern{order}2",
        f"Matérn {order}/2",
        build=lambda lengthscale: _import_sklearn().Matern(lengthscale, nu=nu),
        matches=partial(_is_matern, nu),
        parameters=index_parameters(LENGTHSCALE),
        smoothness=nu,
        state_space=StateSpaceForm(states=(order + 1) // 2, rate=math.sqrt(order)),
        profile=partial(_evaluate_matern_profile, nu),
        pymc_equivalents=(PyMCEquivalent(f"Matern{order}2"), *other_equivalents),
    )


def _is_linear(kernel: Any) -> bool:
    return type(kernel) is _import_sklearn().DotProduct


def _is_quadratic(kernel: Any) -> bool:
    is_power = type(kernel) is _import_sklearn().Exponentiation
    return is_power and kernel.exponent == 2 and _is_linear(kernel.kernel)


def _compute_linear_features(kernel: Any, X: Array) -> Array:
    import numpy as np

    return np.column_stack([np.full(len(X), kernel.sigma_0), X]) if kernel.sigma_0 else X


def _import_power_law() -> Any:
    from gpstudy.maths.kernels.power_law import PowerLawKernel

    return PowerLawKernel


def _import_dot_products() -> Any:
    from gpstudy.maths.kernels import dot_products

    return dot_products


def _build_rbf_population(kernel: Any) -> Population:
    from gpstudy.maths.populations import gaussian_rbf_population

    return gaussian_rbf_population(kernel.length_scale)


_BUILT_IN_KERNELS = [
    NamedKernel(
        "rbf",
        "RBF",
        build=lambda lengthscale: _import_sklearn().RBF(lengthscale),
        matches=partial(_is_matern, math.inf),
        parameters=index_parameters(LENGTHSCALE),
        smoothness=math.inf,
        profile=_evaluate_rbf_profile,
        pymc_equivalents=(PyMCEquivalent("ExpQuad"),),
        populations={"gaussian": _build_rbf_population},
    ),
    _define_matern(1, PyMCEquivalent("Exponential", 0.5)),
    _define_matern(3),
    _define_matern(5),
    NamedKernel(
        "linear",
        "linear",
        build=lambda: _import_sklearn().DotProduct(1.0),
        matches=_is_linear,
        features=_compute_linear_features,
        has_finite_rank=lambda _: True,
    ),
    NamedKernel(
        "quadratic",
        "quadratic",
        build=lambda: _import_sklearn().DotProduct(1.0) ** 2,
        matches=_is_quadratic,
        has_finite_rank=lambda _: True,
    ),
    NamedKernel(
        "dot",
        "dot product",
        build=lambda: _import_dot_products().DotKernel(),
        matches=lambda kernel: type(kernel) is _import_dot_products().DotKernel,
        features=lambda kernel, X: kernel.features(X),
        has_finite_rank=lambda _: True,
    ),
    NamedKernel(
        "ntk",
        "neural tangent",
        build=lambda: _import_dot_products().NeuralTangentKernel(),
        matches=lambda kernel: type(kernel) is _import_dot_products().NeuralTangentKernel,
        decay=_compute_ntk_decay,
    ),
    NamedKernel(
        "power-law",
        "power law",
        build=lambda alpha, features: _import_power_law()(alpha, features),
        matches=lambda kernel: type(kernel) is _import_power_law(),
        parameters=index_parameters(
            KernelParameter("alpha", 2.0, "Exponent α", "α", lower=1, upper=50),
            KernelParameter("features", None, "Features", upper=2000, is_integer=True),
        ),
        features=lambda kernel, X: None if kernel.p is None else kernel.features(X),
        isotropic=False,
        populations={"uniform": lambda kernel: kernel.build_population()},
        has_finite_rank=lambda values: values.get("features") is not None,
        decay=lambda values, inputs, dimensions: EigenvalueDecay(values["alpha"]),
        fits_tables=False,
    ),
]
KERNELS: dict[str, NamedKernel] = {}
RADIAL_KERNELS: list[str] = []
TABLE_KERNELS: list[str] = []


def register_kernel(kernel: NamedKernel) -> None:
    """Add an entry to `KERNELS`, and its name to the lists of kernels that it belongs in."""
    if kernel.name in KERNELS:
        raise ValueError(f"expected a new kernel name, got {kernel.name!r}")
    KERNELS[kernel.name] = kernel
    if kernel.profile:
        RADIAL_KERNELS.append(kernel.name)
    if kernel.fits_tables:
        TABLE_KERNELS.append(kernel.name)


for _kernel in _BUILT_IN_KERNELS:
    register_kernel(_kernel)


def list_state_space_kernels() -> list[str]:
    """Return the names of the kernels that are solved in linear time on one input."""
    return [name for name, kernel in KERNELS.items() if kernel.state_space]


def get_kernel_parameters() -> dict[str, KernelParameter]:
    """Return the parameters of all kernels by name. The first entry to declare a name gives it."""
    parameters: dict[str, KernelParameter] = {}
    for kernel in KERNELS.values():
        for key, parameter in kernel.parameters.items():
            parameters.setdefault(key, parameter)
    return parameters


def build_kernel(name: str, values: Mapping[str, Any]) -> Kernel:
    """Build the kernel `name`. Raise `InputError` for an invalid value or an unknown parameter."""
    kernel = KERNELS[resolve_name("kernel", name, KERNELS)]
    return kernel.build(**kernel.resolve_parameters(values))


def build_named_kernel(
    name: str,
    lengthscale: ArrayLike | None = None,
    alpha: float | None = None,
    features: int | None = None,
) -> Kernel:
    """Build the kernel `name` from those of the parameters that it takes, without validation."""
    kernel = KERNELS[resolve_name("kernel", name, KERNELS)]
    return kernel.instantiate(lengthscale=lengthscale, alpha=alpha, features=features)


def find_kernel_entry(kernel: Kernel) -> NamedKernel | None:
    """Return the registry entry that matches `kernel`, or None."""
    return next((entry for entry in KERNELS.values() if entry.matches(kernel)), None)
