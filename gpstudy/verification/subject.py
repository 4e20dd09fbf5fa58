"""Loading the model, trace and test inputs that the arguments of `verify` name."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.inputs import get_data_containers, is_equal_to_inputs
from gpstudy.inference.terms import has_function_variable
from gpstudy.maths.problem import Problem
from gpstudy.simulation.loading import ModelFile
from gpstudy.verification.checks.draws import is_trace
from gpstudy.verification.options import ProblemSpecification, VerifyOptions

type NewData = Mapping[str, ArrayLike] | str

_TEST_INPUT_COUNT = 20


@dataclass(frozen=True)
class VerifyInputs:
    """The model or trace to verify and its specification. A script can supply every field."""

    model: pm.Model | None
    trace: Any
    specification: ProblemSpecification | None
    X_test: ArrayLike | None
    set_data: NewData | None
    likelihood: Callable[..., Any] | None


def load_subject(inputs: VerifyInputs, subject: Any) -> VerifyInputs:
    """Return `inputs` with the model or trace that `subject` is or names."""
    if isinstance(subject, pm.Model):
        return replace(inputs, model=subject)
    if is_trace(subject):
        if inputs.trace is not None:
            raise InputError("subject is a trace already; with trace=, it must be the model")
        return replace(inputs, trace=subject)
    if not isinstance(subject, str | os.PathLike | ModelFile):
        raise InputError(
            "subject must be a pm.Model, a trace, or a model's name or path, "
            f"not a {type(subject).__name__}"
        )
    file = ModelFile.find(subject)
    namespace = vars(file.script)
    if is_script(file):
        return VerifyInputs(
            namespace["model"],
            inputs.trace,
            get_script_specification(file)
            if inputs.specification is None
            else inputs.specification,
            namespace.get("X_test")
            if inputs.X_test is None and _has_predictions(namespace)
            else inputs.X_test,
            namespace.get("set_data")
            if inputs.set_data is None and _has_set_data(namespace)
            else inputs.set_data,
            _get_script_likelihood(namespace) if inputs.likelihood is None else inputs.likelihood,
        )
    if not callable(namespace.get("build")):
        raise InputError(
            f"{file.name}.py defines no function build(problem), and no pm.Model named model"
        )
    if not isinstance(inputs.specification, Problem):
        raise InputError(f"problem must be one gs.Problem, for build in {file.name}.py to take")
    X_test = inputs.X_test
    if X_test is None and file.accepts_test_inputs and inputs.specification.sigma is not None:
        X_test = _sample_test_inputs(inputs.specification.X)
    model = file.build(inputs.specification, X_test if inputs.set_data is None else None)
    return replace(inputs, model=model, X_test=X_test)


def is_script(file: ModelFile) -> bool:
    """Return whether `file` builds its model on import instead of in `build`."""
    namespace = vars(file.script)
    is_self_contained = get_script_specification(file) is not None or not callable(
        namespace.get("build")
    )
    return isinstance(namespace.get("model"), pm.Model) and is_self_contained


def get_script_specification(file: ModelFile) -> ProblemSpecification | None:
    namespace = vars(file.script)
    specification: ProblemSpecification | None = namespace.get("problem", namespace.get("intended"))
    return specification


def add_prediction_options(
    options: VerifyOptions, subject: VerifyInputs, problem: Problem, test_var: str
) -> VerifyOptions:
    """Return `options` with the test inputs and the variable that holds the predictions."""
    X_test, set_data, model = subject.X_test, subject.set_data, subject.model
    if X_test is None and set_data is None:
        return options
    if set_data is not None and model is None:
        raise InputError("set_data needs a model")
    if isinstance(set_data, str):
        set_data = None if X_test is None else {set_data: problem.validate_inputs(X_test)}
    elif set_data is not None and not isinstance(set_data, Mapping):
        raise InputError(
            "set_data must be a dictionary, as pm.set_data takes, or one name, "
            f"not a {type(set_data).__name__}"
        )
    if X_test is None and model is not None and set_data is not None:
        names = [
            name
            for name, value in get_data_containers(model).items()
            if is_equal_to_inputs(value, problem.X)
        ]
        X_test = next((set_data[name] for name in names if name in set_data), None)
    if X_test is None:
        raise InputError("set_data needs X_test, the new inputs as the problem has them")
    if set_data and model is not None and not has_function_variable(model, test_var):
        test_var = options.var
    return replace(
        options, X_test=problem.validate_inputs(X_test), test_var=test_var, set_data=set_data
    )


def _get_script_likelihood(namespace: dict[str, Any]) -> Callable[..., Any] | None:
    """Return the script's `likelihood`, unless that names its observed variable."""
    likelihood = namespace.get("likelihood")
    return likelihood if callable(likelihood) else None


def _has_set_data(namespace: dict[str, Any]) -> bool:
    return isinstance(namespace.get("set_data"), Mapping | str)


def _has_predictions(namespace: dict[str, Any]) -> bool:
    """Return whether a script's model predicts. Otherwise its `X_test` is unrelated."""
    return _has_set_data(namespace) or has_function_variable(namespace["model"], "f_test")


def _sample_test_inputs(X: Array) -> Array:
    """Return points between random pairs of rows, off-center so that recentering shows."""
    rng = np.random.default_rng(0)
    lower = X[X[:, 0] <= np.quantile(X[:, 0], 0.7)]
    start, end = lower[rng.integers(len(lower), size=(2, _TEST_INPUT_COUNT))]
    between = start + rng.random((_TEST_INPUT_COUNT, 1)) * (end - start)
    # A column of a few integers may be an index, which cannot be interpolated.
    is_index = [len(np.unique(x)) <= len(x) / 3 and (x == x.round()).all() for x in X.T]
    return np.asarray(np.where(is_index, start, between))
