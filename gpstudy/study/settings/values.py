"""The types of the values in a study file. This module imports no NumPy."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from gpstudy.core.errors import InputError
from gpstudy.core.name_lookup import resolve_name
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.study.settings.user_code import PythonObject, is_python_file

DISTRIBUTIONS = ("uniform", "gaussian", "sphere", "grid")
INPUT_NAMES = (*DISTRIBUTIONS, "diabetes")


class Effort(NamedTuple):
    """The Monte Carlo sample sizes, with the defaults of a study file."""

    replicates: int = 2000
    draws: int = 1000
    chains: int = 4
    designs: int = 100
    fits: int = 200


def to_list(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


def _drop_duplicates(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _build_source_validator(
    kind: str, is_object: Callable[[Any], bool], resolve: Callable[[str], str] | None = None
) -> Any:
    """Return a validator that accepts a name, a .py file or an object."""
    forms = "a name, a .py file or an object" if resolve else "a .py file or a function"

    def validate(value: Any) -> str | PythonObject:
        value = _convert_path(value)
        if isinstance(value, PythonObject):
            return value
        if is_python_file(value):
            return str(Path(value))
        if isinstance(value, str) and resolve:
            return resolve(value)
        if not is_object(value):
            raise InputError(f"a {kind} must be {forms}, got {value!r}")
        return PythonObject(value)

    return BeforeValidator(validate)


def _resolve_estimator(name: str) -> str:
    from gpstudy.maths.filters import find_filter  # This import loads NumPy.

    return find_filter(name).name


def _resolve_test_inputs(name: str) -> str:
    return name if Path(name).suffix else resolve_name("test_inputs", name, DISTRIBUTIONS)


type OneOrMore[T] = Annotated[
    list[T], BeforeValidator(to_list), Field(min_length=1), AfterValidator(_drop_duplicates)
]
type FileName = Annotated[str, BeforeValidator(_convert_path)]
# A code such as -999, or the name of a column without a header, may be written as a number.
type Text = Annotated[str, BeforeValidator(lambda x: str(x) if type(x) in (int, float) else x)]
type Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
type NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
type Exponent = Annotated[float, Field(gt=1, le=50)]
# A nested list holds one lengthscale per input column.
type Lengths = Annotated[
    list[Positive],
    BeforeValidator(to_list),
    Field(min_length=1),
    PlainSerializer(lambda x: x),
    AfterValidator(lambda x: tuple(x) if x[1:] else x[0]),
]
# The names of claims are resolved later, by `execution.validation`.
type ClaimSource = Annotated[
    Any, _build_source_validator("claim", lambda value: hasattr(value, "statement"), str)
]
type KernelSource = Annotated[
    Any,
    _build_source_validator("kernel", callable, lambda name: resolve_name("kernel", name, KERNELS)),
]
type FunctionSource = Annotated[Any, _build_source_validator("fixed truth", callable)]
type InputsName = Annotated[
    str, AfterValidator(lambda name: resolve_name("inputs", name, INPUT_NAMES))
]
type EstimatorName = Annotated[str, AfterValidator(_resolve_estimator)]
type TestInputs = Annotated[FileName, AfterValidator(_resolve_test_inputs)]
