"""`gs.describe`: the components, mean, noise and likelihood that a PyMC model defines."""

import html
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_DENSE_ROWS
from gpstudy.core.validation import Array, validate_inputs
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.terms import has_function_variable
from gpstudy.maths.kernels.registry import KERNELS, build_named_kernel
from gpstudy.maths.problem import Problem
from gpstudy.verification.describing.analysis import FactorLaws, ModelAnalysis, analyze_model
from gpstudy.verification.describing.components import Component, build_components, format_mean
from gpstudy.verification.describing.intended_code import IntendedCodeWriter, UnsupportedModelError
from gpstudy.verification.describing.kernel_fit import has_correlations
from gpstudy.verification.describing.lookup_table import LookupTable, build_mean_function
from gpstudy.verification.describing.model_warnings import ModelWarning, WarningDetector
from gpstudy.verification.describing.prior_reading import (
    DensityReader,
    PredictorReader,
    identify_link,
)
from gpstudy.verification.options import VariableValues, format_values


@dataclass(frozen=True, repr=False)
class Description:
    """The Gaussian process that a model is. The numbers hold at the hyperparameters `at`.

    Attributes
    ----------
    text : str
        The same in words, with how each part depends on the model's variables.
    kernel : str or None
        Its name, as in a study file, or None if no named kernel fits.
    lengthscale : float, (d,) array or None
    rho : float
        With no named kernel, the root of the mean prior variance.
    sigma, lam : float, (n,) array or None
        None if the model shows no Gaussian noise.
    problem : Problem or None
        With no named kernel, it holds the model's own matrix, and so covers only these inputs. It
        is None if the model's noise cannot be told from its kernel.
    variables : dict
        For "lengthscale", "rho", "sigma" and "mean", and for the "shape" of a kernel with no
        name, the variables that each depends on.
    components : list of Component
        One per term of a sum, each with its `factors` and `variables`.
    mean : str
        The mean in terms of the model's variables, such as "`a` + `b`·X[:, 1]".
    likelihood : str or None
        PyMC's class, such as "Poisson", or None if the model has no data.
    link : str or None
        "identity", "log", "logit", "probit", "cloglog" or "softplus", or None if none fits.
    warnings : list of ModelWarning
        Likely faults, each with a `code` and a `message`.
    """

    text: str
    kernel: str | None
    lengthscale: float | Array | None
    rho: float
    sigma: float | Array | None
    lam: float | Array | None
    problem: Problem | None
    at: VariableValues = field(compare=False)
    variables: dict[str, list[str]] = field(compare=False)
    components: list[Component]
    mean: str
    likelihood: str | None
    link: str | None
    warnings: list[ModelWarning]

    def __repr__(self) -> str:
        return "\n".join([self.text, *(f"Warning, {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(line)}</p>" for line in repr(self).splitlines())


def describe(
    model: pm.Model, X: ArrayLike, var: str = "f", at: Mapping[str, ArrayLike] | None = None
) -> Description:
    """Identify the Gaussian process that a PyMC model defines, without an intended problem.

    Parameters
    ----------
    model : pm.Model
    X : (n,) or (n, d) array, or DataFrame
        The inputs that the model was built on.
    var : str
        The variable that holds the function's values. `pm.gp.Marginal` needs none.
    at : dict, optional
        Values of its hyperparameters, by name. The others take PyMC's initial values.

    Examples
    --------
    >>> import gpstudy as gs, numpy as np, pymc as pm
    >>> X = np.linspace(0, 1, 20)[:, None]
    >>> with pm.Model() as model:
    ...     eta = pm.HalfNormal("eta")
    ...     gp = pm.gp.Marginal(cov_func=eta * pm.gp.cov.Matern52(1, ls=0.3))
    ...     _ = gp.marginal_likelihood("y", X, np.sin(X[:, 0]), sigma=0.5)
    >>> description = gs.describe(model, X, at={"eta": 4})
    >>> description.kernel, round(description.rho, 4), round(description.lam, 4)
    ('matern52', 2.0, 0.0625)
    """
    return ModelDescriber(model, X, var, at).build_description()


def find_variable_roles(model: pm.Model, X: ArrayLike, var: str) -> dict[str, list[str]]:
    """Return `Description.variables`, without the checks behind the warnings."""
    return ModelDescriber(model, X, var, None).list_variables()


class ModelDescriber:
    """One analysis of `model`, which gives its description and its intended function."""

    def __init__(
        self, model: pm.Model, X: ArrayLike, var: str, at: Mapping[str, ArrayLike] | None
    ) -> None:
        if not isinstance(model, pm.Model):
            raise InputError(f"model must be a pm.Model, not a {type(model).__name__}")
        if not isinstance(var, str) or not isinstance(at, Mapping | None):
            raise InputError(
                "var must be a variable's name, and at a dictionary of values by name, "
                f"not a {type(var).__name__} and a {type(at).__name__}"
            )
        self._model, self._given_X, self._var, self._at = model, X, var, at or {}
        with _convert_errors():
            self._latent_model = LatentGaussianModel(model)
            self._link = identify_link(self._latent_model)
            self._analysis = analyze_model(
                model, self._latent_model, self._link, validate_inputs("X", X), var, self._at
            )
        factors = [factor for term in self._analysis.terms for factor in term.factors]
        is_single = len(factors) == len(self._analysis.terms) == 1
        is_named = is_single and factors[0].fit.name in KERNELS and factors[0].fit.inputs == "X"
        self._named_factor: FactorLaws | None = factors[0] if is_named else None

    def build_description(self) -> Description:
        analysis, factor = self._analysis, self._named_factor
        noise, rho = analysis.base.noise_variance, self._compute_rho()
        sigma = None if noise is None else _to_scalar_if_constant(np.sqrt(noise))
        lengths = _to_scalar_if_constant(factor.fit.lengths) if factor and factor.lengths else None
        families = dict.fromkeys(x.family for x in self._latent_model.likelihoods)
        likelihood, link = " and ".join(families) or None, self._link.name
        with _convert_errors():
            warnings = WarningDetector(analysis, self._latent_model).list_warnings()
        components = build_components(analysis)
        return Description(
            text=self._format_text(components, likelihood, link),
            kernel=factor.fit.name if factor else None,
            lengthscale=lengths,
            rho=rho,
            sigma=sigma,
            lam=None if sigma is None or not rho else (sigma / rho) ** 2,
            problem=self._build_problem(lengths, rho, sigma),
            at=analysis.values,
            variables=self.list_variables(),
            components=components,
            mean=format_mean(analysis),
            likelihood=likelihood,
            link=link,
            warnings=warnings,
        )

    def list_variables(self) -> dict[str, list[str]]:
        analysis, factor = self._analysis, self._named_factor
        roles = {"lengthscale": factor.variables} if factor and factor.lengths else {}
        roles["rho"] = analysis.rho.variables
        if analysis.sigma is not None:
            roles["sigma"] = analysis.sigma.variables
        roles["mean"] = analysis.mean.variables
        if factor is None:
            names = {name for term in analysis.terms for x in term.factors for name in x.variables}
            if len(analysis.terms) > 1:
                names.update(name for term in analysis.terms for name in term.rho.variables)
            roles["shape"] = [name for name in analysis.values if name in names]
        return roles

    def write_intended_function(self, namespace: Mapping[str, Any]) -> str:
        """Return source that uses the arrays in `namespace`, or raise `UnsupportedModelError`."""
        model, analysis, var = self._model, self._analysis, self._var
        has_function = has_function_variable(model, var)
        if analysis.base.reading.y is None and isinstance(analysis.reader, PredictorReader):
            if not has_function:
                raise UnsupportedModelError(
                    f"it has no variable {var!r} for the GP's values: pass --var"
                )
            with _convert_errors():
                reader = DensityReader(model, analysis.X, var, prior_only=True)
                analysis = ModelAnalysis(model, analysis.X, reader, self._at)
        return IntendedCodeWriter(analysis, namespace).write()

    def _compute_rho(self) -> float:
        """Return the named kernel's ρ, or else the root of the mean prior variance."""
        terms = self._analysis.base.terms
        if self._named_factor or any(term.basis for term in terms):
            return float(np.linalg.norm([term.rho for term in terms]))
        variances = [
            x.product.scale * np.prod([m.diagonal() for m in x.product.matrices], axis=0)
            for x in terms
        ]
        return float(np.sqrt(sum(map(np.mean, variances))))

    def _build_problem(
        self, lengths: float | Array | None, rho: float, sigma: float | Array | None
    ) -> Problem | None:
        X, reading = self._analysis.X, self._analysis.base.reading
        if not rho > 0:
            return None
        mean = build_mean_function(X, reading.mean, rho)
        if self._named_factor is not None:
            kernel = build_named_kernel(
                str(self._named_factor.fit.name), 1.0 if lengths is None else lengths
            )
            return Problem(self._given_X, kernel, rho, sigma, reading.y, mean)
        if (reading.noisy_block and sigma is None) or len(X) > MAX_DENSE_ROWS:
            return None
        covariance = reading.compute_covariance()
        if reading.noisy_block and sigma is not None:
            covariance[np.diag_indices(len(X))] -= sigma**2
        return Problem(
            self._given_X, LookupTable(X, covariance / rho**2), rho, sigma, reading.y, mean
        )

    def _format_text(
        self, components: list[Component], likelihood: str | None, link: str | None
    ) -> str:
        analysis = self._analysis
        terms = [x for x in components if x.kind != "covariate"]
        matrices = [x for term in analysis.base.terms for x in term.product.matrices]
        if not terms or (matrices and not any(map(has_correlations, matrices))):
            terms, text = [], "No two inputs are correlated, so try other values in at="
        elif len(terms) == 1:
            text = terms[0].text[0].upper() + terms[0].text[1:]
        else:
            listed = "; ".join(f"({number}) {x}" for number, x in enumerate(terms, 1))
            text = f"A sum of {len(terms)} components: {listed}"
        if analysis.sigma is None:
            is_mixed = analysis.base.reading.noisy_block is not None
            text += ". Its noise cannot be separated." if is_mixed else ". This is its prior alone."
        elif len(terms) == 1:
            lam = analysis.sigma.compute_squared_ratio(analysis.rho)
            text += f", σ = {analysis.sigma}, so the posterior mean is KRR at λ = {lam}."
        else:
            text += f". The noise has σ = {analysis.sigma}."
        if (mean := format_mean(analysis)) != "0":
            text += f" The mean is {mean}."
        if likelihood and analysis.base.reading.y is None:
            text += f" The likelihood is {likelihood}" + (
                f", with the {link} link." if link else "."
            )
        for x in terms:
            if x.approximation:
                subject = "The model" if len(terms) == 1 else f"`{x.name}`"
                text += (
                    f" {subject} is {x.approximation}, and is described by what it approximates."
                )
        if analysis.values:
            text += f" The numbers are for {format_values(analysis.values)}."
        return text


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except NotGaussianError as reason:
        raise InputError(f"the model is not a Gaussian process: {reason}") from None


def _to_scalar_if_constant(values: Array) -> float | Array:
    return float(values.mean()) if np.allclose(values, values[0], 1e-6, 0) else values
