"""Writing the intended function of a recognised model as Python source."""

import itertools
import keyword
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.verification.describing.analysis import FactorLaws, ModelAnalysis
from gpstudy.verification.describing.expressions import (
    PowerLaw,
    Symbol,
    find_column,
    find_vector_variable,
)

_IMPORTS = {
    "np.": "import numpy as np",
    "pm.": "import pymc as pm",
    "kernels.": "from sklearn.gaussian_process import kernels",
    "gs.": "import gpstudy as gs",
}
_RESERVED_NAMES = {"np", "pm", "kernels", "gs", "kernel", "inputs", "values"}
# What the index column of each of these kernels holds.
_INDEXED_KERNELS = {
    "groups": "groups",
    "zero-sum-groups": "groups",
    "coregion": "outputs",
    "random-walk": "steps",
}


class UnsupportedModelError(Exception):
    """The model has a part that cannot be written as code. The message names it."""


class IntendedCodeWriter:
    """Writes the function for `analysis`, with the arrays that a script has in `namespace`."""

    def __init__(self, analysis: ModelAnalysis, namespace: Mapping[str, Any]) -> None:
        self._analysis, self._namespace = analysis, namespace
        self._used_names: set[str] = set()
        self._uses_keywords = not all(self._is_valid_argument(name) for name in analysis.values)

    def write(self) -> str:
        """Return the source, or raise `UnsupportedModelError`."""
        analysis, y = self._analysis, self._analysis.base.reading.y
        if not any(term.factors for term in analysis.terms):
            raise UnsupportedModelError("it has no kernel")
        kernel, rho = self._format_kernel()
        arguments = [self._find_array(analysis.X, "X"), "kernel", f"rho={rho}"]
        if analysis.sigma is not None and y is not None:
            arguments += [
                f"sigma={self._format_law(analysis.sigma)}",
                f"y={self._find_array(y, 'y')}",
            ]
        elif analysis.base.reading.noisy_block:
            raise UnsupportedModelError("its noise cannot be separated from its kernel")
        else:
            arguments.append("sigma=None")
        if not analysis.mean.is_known:
            raise UnsupportedModelError("its mean is not linear in its variables")
        if (
            mean := analysis.mean.format_sum(self._format_symbol, self._format_column, " * ")
        ) != "0":
            is_constant = all(
                _is_constant(x) for x in [analysis.mean.offset, *analysis.mean.columns.values()]
            )
            arguments.append(f"mean={mean}" if is_constant else f"mean=lambda inputs: {mean}")
        names = [name for name in analysis.values if name in self._used_names]
        function = (
            f"def intended({'**values' if self._uses_keywords else ', '.join(names)}):\n"
            f"    kernel = {kernel}\n"
            f"    return gs.Problem({', '.join(arguments)})\n"
        )
        imports = [line for prefix, line in _IMPORTS.items() if prefix in function]
        return "\n".join([*imports, "", function])

    def _is_valid_argument(self, name: str) -> bool:
        is_identifier = name.isidentifier() and unicodedata.normalize("NFKC", name) == name
        shadows = name in _RESERVED_NAMES or _to_array(self._namespace.get(name)) is not None
        return is_identifier and not keyword.iskeyword(name) and not shadows

    def _format_kernel(self) -> tuple[str, str]:
        """Return the kernel and ρ, with scikit-learn's faster kernels where they suffice."""
        terms = self._analysis.terms
        is_sklearn = all(self._format_sklearn_factor(x) for term in terms for x in term.factors)
        format_factor = self._format_sklearn_factor if is_sklearn else self._format_pymc_factor
        if len(terms) == 1:
            return " * ".join(map(format_factor, terms[0].factors)), self._format_law(terms[0].rho)
        constant, lines = "kernels.ConstantKernel" if is_sklearn else "pm.gp.cov.Constant", []
        for term in terms:
            rho = self._format_law(term.rho)
            variance = f"({rho})**2" if "*" in rho else "1" if rho == "1" else f"{rho}**2"
            product = " * ".join([variance, *map(format_factor, term.factors)])
            lines.append(product if term.factors else f"{constant}({variance})")
        return "(\n        " + "\n        + ".join(lines) + "\n    )", "1"

    def _format_sklearn_factor(self, factor: FactorLaws) -> str:
        """Return the factor's code, or an empty string if scikit-learn has no such kernel."""
        fit, width = factor.fit, self._analysis.X.shape[1]
        nu = KERNELS[fit.name].smoothness if fit.name in KERNELS else None
        if fit.inputs != "X":
            return ""
        if nu:
            lengths = self._format_lengths(factor.lengths)
            if len(fit.columns) < width:
                by_column = dict(
                    zip(fit.columns, map(self._format_law, factor.lengths), strict=True)
                )
                lengths = f"[{', '.join(by_column.get(j, 'np.inf') for j in range(width))}]"
            return (
                f"kernels.RBF({lengths})" if nu == np.inf else f"kernels.Matern({lengths}, nu={nu})"
            )
        if fit.name in ("linear", "quadratic"):
            return "kernels.DotProduct(1)" + ("**2" if fit.name == "quadratic" else "")
        if width > 1 or factor.shape is None or not factor.lengths:
            return ""
        shape = self._format_law(factor.shape, digits=12 if fit.name == "periodic" else 6)
        length = self._format_law(factor.lengths[0])
        if fit.name == "periodic":  # PyMC's length is half of scikit-learn's.
            return f"kernels.ExpSineSquared(2 * {length}, {shape})"
        return f"kernels.RationalQuadratic({length}, {shape})"

    def _format_pymc_factor(self, factor: FactorLaws) -> str:
        fit, X = factor.fit, self._analysis.X
        shape = self._format_law(factor.shape, digits=12) if factor.shape else ""
        lengths = f"ls={self._format_lengths(factor.lengths)}" if factor.lengths else ""
        calls = {
            name: (entry.pymc_equivalents[0].name, lengths)
            for name, entry in KERNELS.items()
            if entry.pymc_equivalents
        } | {
            "periodic": ("Periodic", f"period={shape}, {lengths}"),
            "rational-quadratic": ("RatQuad", f"alpha={shape}, {lengths}"),
            "cosine": ("Cosine", f"ls={shape}"),
            "shifted-linear": ("Linear", f"c={shape}"),
            "dot": ("Linear", "c=0"),
        }
        levels = np.unique(X[:, fit.columns])
        if fit.columns and np.array_equal(levels, np.arange(count := len(levels))):
            calls["groups"] = ("Coregion", f"B=np.eye({count})")
            calls["zero-sum-groups"] = ("Coregion", f"B=np.eye({count}) - 1 / {count}")
            calls["random-walk"] = ("Coregion", f"B=np.minimum(*np.indices(({count}, {count})))")
            if fit.name == "coregion" and len(factor.output_covariances[0]) == count:
                calls["coregion"] = ("Coregion", f"B={self._format_output_covariance(factor)}")
        if fit.name in _INDEXED_KERNELS and fit.name not in calls:
            role = _INDEXED_KERNELS[fit.name]
            raise UnsupportedModelError(f"its {role} are not a column of X that holds 0, 1, 2, ...")
        if fit.name not in calls or fit.inputs != "X":
            raise UnsupportedModelError("one of its kernels has no recognised formula")
        name, parameters = calls[fit.name]
        active = f", active_dims={fit.columns}" if len(fit.columns) < X.shape[1] else ""
        return f"pm.gp.cov.{name}({X.shape[1]}, {parameters}{active})"

    def _format_output_covariance(self, factor: FactorLaws) -> str:
        """Return the matrix as a sum of some of W Wᵀ, a diagonal and a constant."""
        matrices, points = np.array(factor.output_covariances), self._analysis.perturbations.values
        count = matrices.shape[1]
        # From a variable and a template for its code to the term at each point.
        terms: dict[tuple[str, str], Array] = {}
        for name in factor.variables:
            values = np.array([point[name] for point in points])
            if values.shape[1:-1] == (count,):
                terms[name, "{0} @ {0}.T"] = values @ values.swapaxes(1, 2)
            elif values.shape[1:] in [(), (count,)]:
                diagonals = values.reshape(len(points), -1, 1) * np.eye(count)
                terms[name, f"{{0}} * np.eye({count})"] = diagonals
                terms[name, f"{{0}}**2 * np.eye({count})"] = diagonals**2
        precision = 1e-9 * np.abs(matrices).max()
        for size in range(3):
            for keys in itertools.combinations(terms, size):
                constant = matrices - sum(terms[key] for key in keys)
                if np.ptp(constant, axis=0).max() <= precision:
                    parts = [code.format(self._format_symbol(Symbol(name))) for name, code in keys]
                    if np.abs(constant).max() > precision:
                        rounded = constant[0].round(-int(np.log10(precision)))
                        parts.append(f"np.array({rounded.tolist()})")
                    return " + ".join(parts)
        raise UnsupportedModelError("its covariance between outputs is not W Wᵀ plus a diagonal")

    def _format_lengths(self, laws: list[PowerLaw]) -> str:
        common = find_vector_variable(laws)
        is_whole = common is not None and all(
            np.size(self._analysis.values[x.name]) in (1, len(laws)) or x.entry
            for x in common.powers
        )
        return (
            self._format_law(common)
            if common and is_whole
            else f"[{', '.join(map(self._format_law, laws))}]"
        )

    def _format_law(self, law: PowerLaw, digits: int = 6) -> str:
        if not law.is_known:
            raise UnsupportedModelError(f"one of its parameters is {law}, and no product of powers")
        factors = [
            self._format_symbol(x) + ("" if power == 1 else f"**{power:g}")
            for x, power in law.powers.items()
        ]
        factors += [
            f"np.exp({'' if rate == 1 else f'{rate:g} * '}{self._format_symbol(x)})"
            for x, rate in law.rates.items()
        ]
        if not _is_constant(law.constant):
            return " * ".join([self._find_array(law.constant, "the noise per row"), *factors])
        constant = f"{law.constant.mean():.{digits}g}"
        return " * ".join(factors if factors and constant == "1" else [constant, *factors])

    def _format_symbol(self, symbol: Symbol) -> str:
        self._used_names.add(symbol.name)
        return (
            f"values[{symbol.name!r}]" if self._uses_keywords else symbol.name
        ) + symbol.subscript

    def _format_column(self, values: Array) -> str:
        if _is_constant(values):
            return f"{values.mean():.8g}"
        column = find_column(values, self._analysis.X)
        return (
            self._find_array(values, "a covariate or offset")
            if column is None
            else f"inputs[:, {column}]"
        )

    def _find_array(self, values: Array, role: str) -> str:
        """Return the name of the script's array that equals `values`, by preference `role`."""
        for name in sorted(self._namespace, key=lambda name: name != role):
            array = _to_array(self._namespace[name])
            shapes = (values.shape, values.squeeze().shape)
            if array is None or name in _RESERVED_NAMES:
                continue
            if array.shape in shapes and find_column(values.ravel(), array.reshape(-1, 1)) == 0:
                return name
            is_table = isinstance(self._namespace[name], np.ndarray) and array.ndim == 2
            if is_table and array.shape[:1] == values.shape:
                column = find_column(values, array)
                if column is not None:
                    return f"{name}[:, {column}]"
        raise UnsupportedModelError(f"the script has no top-level array that holds {role}")


def _is_constant(values: Array) -> bool:
    return bool(np.ptp(values) <= 1e-6 * np.abs(values).max())


def _to_array(value: Any) -> Array | None:
    """Return `value` as an array if it is a numeric array, Series or DataFrame."""
    if not isinstance(value, np.ndarray) and not hasattr(type(value), "to_numpy"):
        return None
    array = np.asarray(value)
    return array.astype(float) if array.dtype.kind in "biuf" else None
