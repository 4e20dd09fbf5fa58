"""The arguments of `verify`, with the intended problem as a function of the model's variables."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.gaussian import list_variables_to_fix
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.terms import get_function_variable
from gpstudy.maths.problem import Problem, require_problem

type ProblemSpecification = Problem | Callable[..., Problem]
# The model's variables by name, on their own scale.
type VariableValues = Mapping[str, Array]
# Returns the names that a function with **values receives. It is called only for such a function.
type NameLister = Callable[[], Sequence[str]]


class _UserFunction:
    """A `function` whose parameters, after `positional_count`, are variables of a model or trace.

    `label` names it in errors. `ProblemFactory` documents the other arguments.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        label: str,
        positional_count: int,
        available: Collection[str],
        owner: str,
        list_free_names: NameLister,
    ) -> None:
        self._function, self._label = function, label
        self._names_by_keyword: dict[str, str] = {}
        parameters = inspect.signature(function).parameters
        for keyword, parameter in list(parameters.items())[positional_count:]:
            if parameter.kind is parameter.VAR_KEYWORD:
                taken = {*parameters.keys() - {keyword}, *self.names}
                self._names_by_keyword |= {x: x for x in list_free_names() if x not in taken}
            elif parameter.kind is parameter.VAR_POSITIONAL:
                continue
            elif name := _match_variable(keyword, available):
                self._names_by_keyword[keyword] = name
            elif parameter.default is parameter.empty:
                raise InputError(
                    f"{label} takes {keyword!r}, but {owner} has no such variable; it "
                    f"has {', '.join(available) or 'none'}"
                )

    @property
    def names(self) -> list[str]:
        return list(self._names_by_keyword.values())

    def __call__(self, values: VariableValues, *arguments: Array) -> Any:
        keywords = {key: _to_argument(values[x]) for key, x in self._names_by_keyword.items()}
        try:
            with np.errstate(all="ignore"):
                return self._function(*arguments, **keywords)
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            location = f" at {format_values(values)}" if keywords else ""
            raise InputError(f"{self._label} fails{location}: {kind}{error}") from error


def _match_variable(keyword: str, available: Collection[str]) -> str | None:
    """Return the only variable that the parameter `keyword` can mean, or None.

    Python normalizes identifiers, so ℓ becomes l, and a named model prefixes its variables.
    """
    if keyword in available:
        return keyword
    matches = [x for x in available if normalize("NFKC", x.rpartition("::")[2]) == keyword]
    return matches[0] if len(matches) == 1 else None


class ProblemFactory:
    """A `specification` as a function of the variables `names`, which a Problem has none of.

    `available` lists the variables of `owner`, which is "the model" or "the trace".
    """

    def __init__(
        self,
        specification: ProblemSpecification,
        available: Collection[str],
        owner: str,
        list_free_names: NameLister = tuple,
    ) -> None:
        self._specification: Problem | _UserFunction
        self.names: list[str] = []
        if isinstance(specification, Problem):
            self._specification = specification
            return
        if not callable(specification) or isinstance(specification, type):
            raise InputError(
                "problem must be a gs.Problem, or a function of the model's variables that returns "
                f"one, not a {type(specification).__name__}"
            )
        self._specification = _UserFunction(
            specification, "the intended function", 0, available, owner, list_free_names
        )
        self.names = self._specification.names

    def __call__(self, values: VariableValues) -> Problem:
        specification = self._specification
        problem = specification if isinstance(specification, Problem) else specification(values)
        require_problem(problem, "the intended function's result")
        if problem.is_noiseless:
            problem.require_sigma()  # Raises, since sigma=0 has no density to compare.
        return problem


def build_model_factory(
    specification: ProblemSpecification, model: pm.Model, var: str = "f"
) -> ProblemFactory:
    """Return `specification` as a function of the variables of `model`."""
    return ProblemFactory(
        specification, list(model.named_vars), "the model", lambda: _list_free_names(model, var)
    )


class LikelihoodFactory:
    """The `likelihood` of `verify`, as a function of f and of the model's variables `names`."""

    def __init__(self, likelihood: Callable[..., Any], model: pm.Model, var: str) -> None:
        if not callable(likelihood) or hasattr(likelihood, "rvs") or isinstance(likelihood, type):
            raise InputError(
                "likelihood must be a function of f that returns the distribution of y, "
                f"got a {type(likelihood).__name__}"
            )
        self._function = _UserFunction(
            likelihood,
            "the likelihood function",
            1,
            list(model.named_vars),
            "the model",
            lambda: _list_free_names(model, var),
        )
        self.names = self._function.names

    def __call__(self, f: Array, values: VariableValues) -> Any:
        return self._function(values, f.copy())


def _list_free_names(model: pm.Model, var: str) -> list[str]:
    """Return the free variables, except predictions and the Gaussian ones that make up `var`."""
    f = get_function_variable(model, var, required=False)
    excluded = set(LatentGaussianModel(model).predictions)
    if f:
        prior = LatentGaussianModel(model, outputs=f, prior_only=True)
        excluded |= prior.values.keys() - list_variables_to_fix(prior, 0).hyperparameters
    return [str(rv.name) for rv in model.free_RVs if rv.name not in excluded]


@dataclass(frozen=True)
class VerifyOptions:
    """The validated arguments of `verify`. `test_var` is None if no predictions are checked."""

    problem_factory: ProblemFactory
    var: str
    tolerance: float
    seed: int
    X_test: Array | None = None
    test_var: str | None = None
    set_data: Mapping[str, ArrayLike] | None = None
    likelihood: LikelihoodFactory | None = None

    @property
    def hyperparameter_names(self) -> list[str]:
        """The variables that the intended function or the likelihood function takes."""
        names = [*self.problem_factory.names, *(self.likelihood.names if self.likelihood else [])]
        return list(dict.fromkeys(names))


def format_values(values: VariableValues) -> str:
    """Format `values` as in "ell = 0.2, eta = 1.3"."""
    return ", ".join(f"{name} = {format_value(value)}" for name, value in values.items())


def format_value(value: Array) -> str:
    text = ", ".join(f"{x:.3g}" for x in np.ravel(value)[:6])
    return text if np.ndim(value) == 0 else f"[{text}{', …' if np.size(value) > 6 else ''}]"


def _to_argument(value: Array) -> float | Array:
    return float(value) if np.ndim(value) == 0 else np.array(value)
