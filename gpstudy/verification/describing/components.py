"""The components of a description, with their text."""

from dataclasses import dataclass

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.verification.describing.analysis import FactorLaws, ModelAnalysis, TermLaws
from gpstudy.verification.describing.expressions import (
    PowerLaw,
    find_column,
    find_vector_variable,
    format_numbers,
    format_unknown_function,
)
from gpstudy.verification.describing.kernel_fit import SHAPE_PARAMETERS
from gpstudy.verification.diagnosis.bases import format_component_name

_TITLES = {
    None: "an unnamed kernel",
    "groups": "group effects",
    "zero-sum-groups": "zero-sum group effects",
    "coregion": "a covariance between outputs",
    "shifted-linear": "linear",
    "rational-quadratic": "rational quadratic",
    "white-noise": "white noise",
    "random-walk": "a random walk",
    "brownian": "Brownian motion",
}
_INPUT_NAMES = {
    "distances": "the distances in X",
    "distance-rows": "rows of distances",
    "warped": "transformed inputs",
}


@dataclass(frozen=True, repr=False)
class Factor:
    """One kernel in a product.

    Attributes
    ----------
    kernel : str or None
        Its name, or None if no kernel fits.
    columns : list of int
        The columns of X that it depends on.
    parameters : dict
        The values of those of "lengthscale", "period", "alpha" and "offset" that it has.
    variables : list of str
        The model's variables that it depends on.
    """

    text: str
    kernel: str | None
    columns: list[int]
    parameters: dict[str, float | list[float]]
    variables: list[str]

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Component:
    """One term of a sum: ρ² times the product of `factors`, or a covariate.

    Attributes
    ----------
    name : str
        The name of the GP, the group effects or the coefficient in the model.
    kind : "gp", "groups", "white-noise" or "covariate"
    rho : float or None
        None for a covariate, whose coefficient is part of the mean.
    variables : list of str
        The model's variables that ρ or a factor depends on.
    approximation : str or None
        Such as "an HSGP with m = 20 and c = 1.5".
    """

    text: str
    name: str
    kind: str
    factors: list[Factor]
    rho: float | None
    variables: list[str]
    approximation: str | None = None

    def __repr__(self) -> str:
        return self.text


def build_components(analysis: ModelAnalysis) -> list[Component]:
    components = [_build_component(analysis, laws) for laws in analysis.terms]
    covariates = analysis.mean.columns if analysis.mean.is_known else {}
    for symbol, values in covariates.items():
        if np.ptp(values) > 1e-6 * np.abs(values).max():
            column = find_column(values, analysis.X)
            text = f"{symbol}·{format_column(values, analysis.X)}"
            factor = Factor(text, "dot", [] if column is None else [column], {}, [symbol.name])
            name = symbol.name + symbol.subscript
            components.append(
                Component(f"covariate, {text}", name, "covariate", [factor], None, [symbol.name])
            )
    return components


def format_mean(analysis: ModelAnalysis) -> str:
    mean = analysis.mean
    if not mean.is_known:
        return format_unknown_function(mean.variables)
    return mean.format_sum(str, lambda values: format_column(values, analysis.X), "·")


def format_column(values: Array, X: Array) -> str:
    column = find_column(values, X)
    return format_numbers(values) if column is None else f"X[:, {column}]"


def _build_component(analysis: ModelAnalysis, laws: TermLaws) -> Component:
    term, names = laws.term, {factor.fit.name for factor in laws.factors}
    factors = [_build_factor(factor, analysis.X.shape[1]) for factor in laws.factors]
    kind = "groups" if names in ({"groups"}, {"zero-sum-groups"}) else "gp"
    kind = "white-noise" if names == {"white-noise"} else kind
    approximation = term.basis or analysis.sparse
    description = approximation.description if approximation else None
    text = f"{' × '.join(map(str, factors)) or 'a constant'}, ρ = {laws.rho}"
    variables = [*laws.rho.variables, *(name for factor in factors for name in factor.variables)]
    name = format_component_name(term.block)
    return Component(
        text, name, kind, factors, term.rho, list(dict.fromkeys(variables)), description
    )


def _build_factor(laws: FactorLaws, column_count: int) -> Factor:
    fit, parameters, phrases = laws.fit, dict[str, float | list[float]](), []
    text = KERNELS[fit.name].title if fit.name in KERNELS else _TITLES.get(fit.name, str(fit.name))
    if fit.inputs != "X":
        text += f" on {_INPUT_NAMES[fit.inputs]}"
    elif 0 < len(fit.columns) < column_count:
        text += f" on X[:, {fit.columns[0] if len(fit.columns) == 1 else fit.columns}]"
    if laws.lengths:
        lengths = fit.lengths[fit.columns or [0]]
        is_scalar = np.allclose(lengths, lengths[0], 1e-6, 0)
        parameters["lengthscale"] = float(lengths[0]) if is_scalar else lengths.tolist()
        phrases.append(f"length {_format_lengths(laws.lengths)}")
    if laws.shape is not None:
        parameters[SHAPE_PARAMETERS[str(fit.name)]] = float(fit.shape)
        phrases.append(f"{SHAPE_PARAMETERS[str(fit.name)]} {laws.shape}")
    if phrases:
        text += f" with {' and '.join(phrases)}"
    elif laws.variables:
        text += f" that is {format_unknown_function(laws.variables)}"
    return Factor(text, fit.name, fit.columns, parameters, laws.variables)


def _format_lengths(laws: list[PowerLaw]) -> str:
    common = laws[0] if len(laws) == 1 else find_vector_variable(laws)
    return f"[{', '.join(map(str, laws))}]" if common is None else str(common)
