"""The model specification: fixed parameters, tuned hyperparameters, and their validation."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core.defaults import TABLE_KERNEL
from gpstudy.core.errors import InputError
from gpstudy.core.name_lookup import resolve_name
from gpstudy.core.validation import Array, validate_positive, validate_positive_array
from gpstudy.fitting.data.design import Cycle, Design, TableKernel
from gpstudy.fitting.data.encoding import Encoding
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import KERNELS, RADIAL_KERNELS, TABLE_KERNELS
from gpstudy.maths.kernels.validation import validate_kernel
from gpstudy.maths.solvers import selection

CRITERIA = ("auto", "marginal", "loo")
# In standard deviations of the input. An input with this lengthscale has no effect.
MAX_LENGTH = 1e5
_MAX_INTERACTING_LEVELS = 30
_MAX_ROWS = 2_000_000
_MAX_COLUMNS = 1000

type Period = float | Mapping[Hashable, float]


class FixedParameters(NamedTuple):
    """The parameters that the user has fixed. `kernel` is a name or a kernel object.

    `kernel_params` holds a named kernel's parameters other than `lengthscale`. They are not tuned,
    and any that is missing has its default.
    """

    kernel: str | Kernel = TABLE_KERNEL
    lengthscale: Array | None = None
    rho: float | None = None
    sigma: float | None = None
    kernel_params: Mapping[str, Any] | None = None

    def build_kernel(self, lengths: Array | None) -> Kernel:
        """Return the kernel, at `lengths` if it is given by name and has a length."""
        if not isinstance(self.kernel, str):
            return self.kernel
        return KERNELS[self.kernel].instantiate(lengthscale=lengths, **self.kernel_params or {})

    def evaluate_profile(self, distances: Array) -> tuple[Array, Array]:
        """Return a radial kernel's k(r) and −k′(r)/r. `distances` may be overwritten."""
        definition = KERNELS[str(self.kernel)]
        assert definition.profile is not None
        values = definition.resolve_parameters(self.kernel_params or {})
        del values["lengthscale"]
        return definition.profile(distances, **values)

    @property
    def is_radial(self) -> bool:
        """Whether the kernel is given by name and has a lengthscale per input."""
        return isinstance(self.kernel, str) and self.kernel in RADIAL_KERNELS

    @property
    def tunes_lengths(self) -> bool:
        return self.is_radial and self.lengthscale is None

    @property
    def lam(self) -> float | None:
        return (self.sigma / self.rho) ** 2 if self.rho and self.sigma else None

    @property
    def is_complete(self) -> bool:
        return self.lam is not None and not self.tunes_lengths

    def resolve_rho(self, lam: float, quadratic: float, n: int) -> float:
        """Return ρ: fixed, or σ/√`lam`, or its ML estimate from `quadratic` = yᵀ(K + λI)⁻¹y."""
        if self.rho:
            return self.rho
        if self.sigma:
            return float(self.sigma / np.sqrt(lam))
        return float(max(np.sqrt(quadratic / n), 1e-60))


class Hyperparameters(NamedTuple):
    """The values of all tuned parameters. Variances are in units of ρ².

    Attributes
    ----------
    lengths : array or None
        The tuned lengthscales, in the inputs' units.
    weights : array
        The prior variance of each feature block.
    row_noise, shared_noise : float
        The noise variance that is independent between rows, and that shared within a unit.
    """

    mean: float
    rho: float
    lengths: Array | None
    weights: Array
    row_noise: float
    shared_noise: float = 0.0

    @property
    def lam(self) -> float:
        return self.row_noise + self.shared_noise


@dataclass(frozen=True, eq=False)
class Model:
    """A model before tuning: the fixed parameters, the design and the tuning criterion.

    With `selects_kernel`, `fixed.kernel` is only a default, which model selection may replace.
    """

    fixed: FixedParameters
    design: Design
    criterion: str = "auto"
    ridges: Array | None = None
    selects_kernel: bool = False

    @classmethod
    def from_table(
        cls,
        X: Array,
        fixed: FixedParameters,
        criterion: str = "auto",
        ridges: Array | None = None,
        level_counts: dict[int, int] | None = None,
        cycle: Cycle | None = None,
    ) -> "Model":
        """Assign a role to each column of `X`. `level_counts` covers the categorical columns."""
        varies = np.ptp(X, axis=0) > 0
        level_counts = level_counts or {}
        numeric_columns = [j for j in range(X.shape[1]) if j not in level_counts]
        design = Design(
            column_means=X.mean(axis=0),
            column_sds=np.where(varies, X.std(axis=0), 1.0),
            numeric_columns=numeric_columns,
            level_counts=level_counts,
            interacting_columns=[],
            cycle=cycle,
        )
        if fixed.is_radial and criterion == "auto" and not fixed.is_complete:
            design = replace(design, trend=True)
        if fixed.tunes_lengths and criterion == "auto":
            design = replace(design, numeric_columns=[j for j in numeric_columns if varies[j]])
        # Only a kernel on one input has a linear-time solver, so a long series has no interactions.
        is_long_series = len(design.numeric_columns) == 1 and len(X) > selection.EXACT_PATH_ROWS
        if fixed.tunes_lengths and not is_long_series:
            interacting_columns = [
                j for j, count in level_counts.items() if 1 < count <= _MAX_INTERACTING_LEVELS
            ]
            design = replace(design, interacting_columns=interacting_columns)
        is_polynomial = isinstance(fixed.kernel, str) and not fixed.is_radial
        if is_polynomial and criterion != "marginal" and not fixed.rho:
            design = replace(design, standardised=True)
        return cls(fixed, design, criterion, ridges)

    def center_design(self, X: Array) -> "Model":
        means = self.design.transform(X).mean(axis=0)
        return replace(self, design=replace(self.design, column_means=means))

    @property
    def has_priors(self) -> bool:
        return self.criterion == "auto" and not self.fixed.is_complete

    @property
    def length_count(self) -> int:
        """The number of tuned lengthscales."""
        return len(self.design.length_units) if self.fixed.tunes_lengths else 0

    def build_base_kernel(self, lengths: Array | None = None) -> Kernel:
        """Return the kernel on the design's coordinates, without the feature blocks."""
        if lengths is None:
            return self.fixed.build_kernel(self.fixed.lengthscale)
        return self.fixed.build_kernel(lengths[self.design.length_indices])

    def get_lengthscale(self, params: Hyperparameters) -> Array | float | None:
        """Return one tuned lengthscale per numeric input, or else the fixed lengthscale."""
        design = self.design
        if not self.fixed.tunes_lengths:
            return getattr(self.build_base_kernel(), "length_scale", None)
        lengths = np.full(len(design.column_means), MAX_LENGTH)
        if params.lengths is not None:
            lengths[design.numeric_columns] = params.lengths[: len(design.numeric_columns)]
        return np.delete(lengths, list(design.level_counts))

    def build_kernel(self, params: Hyperparameters) -> Kernel:
        """Return the full kernel on X, including the feature blocks."""
        base = self.build_base_kernel(params.lengths)
        return base if self.design.is_plain else TableKernel(base, self.design, params.weights)


def validate_fixed_parameters(
    kernel: str | Kernel,
    lengthscale: ArrayLike | None,
    rho: float | None,
    sigma: float | None,
    X: Array,
    kernel_params: Mapping[str, Any] | None = None,
) -> FixedParameters:
    """Validate the user's fixed parameters against the numeric inputs `X`."""
    if len(X) > _MAX_ROWS or X.shape[1] > _MAX_COLUMNS:
        raise InputError(
            f"X has shape {X.shape}, past the limit of {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} "
            "columns. Use a random subset"
        )
    if isinstance(kernel, str):
        kernel = resolve_name("kernel", kernel, TABLE_KERNELS)
    else:
        kernel = validate_kernel(kernel, X)
    lengths = None
    if lengthscale is not None:
        if not FixedParameters(kernel).is_radial:
            raise InputError(f"lengthscale requires the name of a radial kernel, got {kernel!r}")
        lengths = validate_positive_array("lengthscale", lengthscale)
        if len(lengths) not in (1, X.shape[1]):
            raise InputError(
                f"lengthscale has {len(lengths)} values for {X.shape[1]} numeric inputs"
            )
    return FixedParameters(
        kernel,
        lengths,
        None if rho is None else validate_positive("rho", rho),
        None if sigma is None else validate_positive("sigma", sigma),
        _validate_kernel_params(kernel, kernel_params),
    )


def _validate_kernel_params(kernel: str | Kernel, kernel_params: object) -> dict[str, Any] | None:
    """Return `kernel_params` as a dictionary, or raise `InputError` if `kernel` rejects it."""
    if kernel_params is None:
        return None
    if not isinstance(kernel_params, Mapping):
        raise InputError(f"kernel_params must be a dictionary, got {kernel_params!r}")
    if "lengthscale" in kernel_params:
        raise InputError("kernel_params must not contain 'lengthscale', which is its own argument")
    if isinstance(kernel, str):
        KERNELS[kernel].resolve_parameters(kernel_params)
    elif kernel_params:
        raise InputError(f"kernel_params requires a kernel name, got the kernel {kernel!r}")
    return dict(kernel_params)


def validate_cycle(period: Period | None, encoding: Encoding, column_count: int) -> Cycle | None:
    """Return the cycle. A scalar `period` applies to the only date column, or only numeric one."""
    if period is None:
        return None
    numeric = [j for j in range(column_count) if j not in encoding.levels]
    if not isinstance(period, Mapping):
        candidates = encoding.dated or numeric
        if len(candidates) != 1:
            raise InputError(
                f"period needs one cyclic input, got {len(candidates)} candidates. Say which input "
                "cycles with --time, or in Python with period={column: length}"
            )
        return Cycle(candidates[0], validate_positive("period", period))
    if len(period) != 1:
        raise InputError(f"period must map one column to its period, got {len(period)} columns")
    names = encoding.columns or list(range(column_count))
    ((name, length),) = period.items()
    if name not in [names[j] for j in numeric]:
        raise InputError(f"period must name a numeric input, got {name!r}")
    return Cycle(names.index(name), validate_positive("period", length))
