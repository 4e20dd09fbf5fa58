"""Finding how a quantity depends on the hyperparameters, from its values at perturbed points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.verification.options import VariableValues

_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
# A quantity is read to about this relative precision.
_PRECISION = 1e-4
# On PyMC's unconstrained scale.
_STEP = 0.1
# A larger variable is perturbed as a whole, which shows only whether a quantity depends on it.
_MAX_PERTURBED_SIZE = 12


class Symbol(NamedTuple):
    """The variable `name`, or its element at the index `entry`."""

    name: str
    entry: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"`{self.name}{self.subscript}`"

    @property
    def subscript(self) -> str:
        return str(list(self.entry)) if self.entry else ""

    def get_value(self, values: VariableValues) -> float:
        return float(np.mean(np.asarray(values[self.name])[self.entry]))


class Perturbations:
    """The `points` at which quantities are read: `point`, a step in each symbol, and in all.

    The last is a generic point, at which no two variables coincide. It confirms each fitted law.
    """

    def __init__(self, priors: HyperparameterPrior, point: Array) -> None:
        self.symbols, steps = list[Symbol](), list[Array]()
        start = 0
        for rv, array in zip(priors.variables, priors.split_point(point), strict=True):
            indices = np.arange(start, start := start + array.size)
            if array.size > _MAX_PERTURBED_SIZE:
                self.symbols.append(Symbol(str(rv.name)))
                steps.append(np.where(np.isin(np.arange(len(point)), indices), _STEP, 0.0))
            else:
                self.symbols += [Symbol(str(rv.name), index) for index in np.ndindex(array.shape)]
                steps += list(_STEP * np.eye(len(point))[indices])
        generic = [_STEP * np.random.default_rng(0).uniform(1.5, 3, len(point))] if steps else []
        self.points = [point, *(point + step for step in [*steps, *generic])]
        self.values = [priors.compute_values(other) for other in self.points]

    def list_changes(
        self, quantities: Sequence[Array], rounding: float = 0.0
    ) -> list[tuple[Symbol, float, float, Array]]:
        """Return each symbol that changes a quantity, its two values, and the changed quantity."""
        return [
            (symbol, symbol.get_value(self.values[0]), symbol.get_value(values), quantity)
            for symbol, values, quantity in zip(
                self.symbols, self.values[1:], quantities[1:], strict=False
            )
            if quantity.shape != quantities[0].shape
            or not np.allclose(quantity, quantities[0], 1e-6, rounding)
        ]

    def list_variables(self, quantities: Sequence[Array], rounding: float = 0.0) -> list[str]:
        return list(dict.fromkeys(x[0].name for x in self.list_changes(quantities, rounding)))


@dataclass(frozen=True)
class PowerLaw:
    """`constant` × Π symbol^power × Π exp(rate × symbol), if `is_known`.

    Otherwise it is another function of `variables`.
    """

    constant: Array
    variables: list[str] = field(default_factory=list)
    powers: dict[Symbol, float] = field(default_factory=dict)
    rates: dict[Symbol, float] = field(default_factory=dict)
    is_known: bool = True

    def __str__(self) -> str:
        if not self.is_known:
            return format_unknown_function(self.variables)
        numerator = [_format_power(x, power) for x, power in self.powers.items() if power > 0]
        numerator += [
            f"exp({'' if rate == 1 else f'{rate:g}·'}{x})" for x, rate in self.rates.items() if rate
        ]
        denominator = [_format_power(x, -power) for x, power in self.powers.items() if power < 0]
        if not numerator or not np.allclose(self.constant, 1, rtol=_PRECISION):
            numerator.insert(0, format_numbers(self.constant))
        divisor = denominator[0] if len(denominator) == 1 else f"({'·'.join(denominator)})"
        return "·".join(numerator) + (f"/{divisor}" if denominator else "")

    def evaluate(self, values: VariableValues) -> Array:
        powers = [np.power(x.get_value(values), power) for x, power in self.powers.items()]
        exponent = sum(rate * x.get_value(values) for x, rate in self.rates.items())
        return np.asarray(self.constant * np.prod(powers) * np.exp(exponent))

    def compute_squared_ratio(self, other: "PowerLaw") -> "PowerLaw":
        """Return (self/other)², which is λ for σ and ρ."""
        powers, rates = (
            {x: 2 * (first.get(x, 0) - second.get(x, 0)) for x in first | second}
            for first, second in [(self.powers, other.powers), (self.rates, other.rates)]
        )
        variables = list(dict.fromkeys([*self.variables, *other.variables]))
        return PowerLaw(
            (self.constant / other.constant) ** 2,
            variables,
            powers,
            rates,
            self.is_known and other.is_known,
        )


def fit_power_law(perturbations: Perturbations, quantities: Sequence[Array]) -> PowerLaw:
    """Fit a law to the `quantities` at `perturbations.points`, and confirm it at all of them."""
    base, powers, rates = quantities[0], {}, {}
    variables = perturbations.list_variables(quantities)
    unknown = PowerLaw(base, variables, is_known=False)
    if any(quantity.shape != base.shape for quantity in quantities):
        return unknown
    with np.errstate(all="ignore"):
        for symbol, before, after, quantity in perturbations.list_changes(quantities):
            change = np.median(np.log(quantity / base))
            power, rate = (
                2 * change / np.log(np.divide(after, before)),
                2 * change / (after - before),
            )
            if np.round(power) and abs(power - np.round(power)) < 20 * _PRECISION:
                powers[symbol] = float(np.round(power) / 2)
            else:
                rates[symbol] = float(np.round(rate) / 2)
        factor = PowerLaw(np.ones(()), variables, powers, rates).evaluate(perturbations.values[0])
        law = PowerLaw(base / factor, variables, powers, rates)
        expected = [law.evaluate(values) for values in perturbations.values]
    return law if np.allclose(expected, quantities, _PRECISION, 0) else unknown


@dataclass(frozen=True)
class LinearMean:
    """`offset` + Σ symbol × column, if `is_known`. Otherwise another function of `variables`."""

    offset: Array
    columns: dict[Symbol, Array]
    variables: list[str]
    is_known: bool

    def format_sum(
        self,
        format_symbol: Callable[[Symbol], str],
        format_column: Callable[[Array], str],
        times: str,
    ) -> str:
        terms = [format_column(self.offset)] if self.offset.any() else []
        for symbol, column in self.columns.items():
            factor = "" if np.allclose(column, 1) else times + format_column(column)
            terms.append(format_symbol(symbol) + factor)
        return " + ".join(terms) or "0"


def fit_linear_mean(
    perturbations: Perturbations, means: Sequence[Array], scale: float
) -> LinearMean:
    """Fit the `means` at `perturbations.points`, for a function whose prior sd is `scale`."""
    rounding = 1e-7 * (scale + np.abs(means).max())
    changes = perturbations.list_changes(means, rounding)
    with np.errstate(all="ignore"):
        columns = {x: (mean - means[0]) / (after - before) for x, before, after, mean in changes}
        offsets = [
            mean - sum(x.get_value(values) * column for x, column in columns.items())
            for mean, values in zip(means, perturbations.values, strict=True)
        ]
    is_known = bool(np.abs(np.subtract(offsets, offsets[0])).max() <= 100 * rounding)
    offset = offsets[0] * (np.abs(offsets[0]).max() > rounding)
    return LinearMean(offset, columns, perturbations.list_variables(means, rounding), is_known)


def find_column(values: Array, X: Array) -> int | None:
    """Return the index of the column of `X` that equals `values`, to rounding."""
    errors = np.nan_to_num(np.abs(X - values[:, None]).max(axis=0), nan=np.inf)
    return int(errors.argmin()) if errors.min() <= 1e-6 * np.ptp(values) else None


def find_vector_variable(laws: Sequence[PowerLaw]) -> PowerLaw | None:
    """Return one law for all `laws`, if they are equal or each uses its entry of one vector."""
    first = laws[0]
    if all(
        law.is_known and np.allclose(law.constant, first.constant, _PRECISION, 0) for law in laws
    ):
        if all((law.powers, law.rates) == (first.powers, first.rates) for law in laws):
            return first
        if len(first.powers) == 1:
            ((symbol, power),) = first.powers.items()
            entries = [{Symbol(symbol.name, (index,)): power} for index in range(len(laws))]
            if entries == [law.powers for law in laws] and not any(law.rates for law in laws):
                return PowerLaw(first.constant, first.variables, {Symbol(symbol.name): power})
    return None


def format_unknown_function(variables: list[str]) -> str:
    return f"a function of {', '.join(f'`{name}`' for name in variables) or 'its variables'}"


def _format_power(symbol: Symbol, power: float) -> str:
    if power == 0.5:
        return f"√{symbol}"
    if power.is_integer():
        return str(symbol) + (f"{power:g}".translate(_SUPERSCRIPTS) if power != 1 else "")
    return f"{symbol}^{power:g}"


def format_numbers(values: Array) -> str:
    values = np.ravel(values)
    if np.allclose(values, values[0], _PRECISION, 0):
        return f"{values[0]:.4g}"
    if len(values) > 6:
        return f"({values.min():.3g} to {values.max():.3g})"
    return f"[{', '.join(f'{value:.4g}' for value in values)}]"
