"""The schema of a study file. This module imports no NumPy, so an invalid file fails quickly."""

import os
import tomllib
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_DENSE_ROWS, MAX_STUDY_SERIES_ROWS
from gpstudy.core.name_lookup import resolve_name
from gpstudy.maths.kernels.registry import get_kernel_parameters
from gpstudy.reporting.files import validate_path
from gpstudy.study.settings import values
from gpstudy.study.settings.user_code import get_label, is_user_code
from gpstudy.study.settings.values import Effort, FileName, Lengths, OneOrMore, Positive, Text

_SWEEP_KEYS = (
    *("kernel", "inputs", "dimensions", "n", "lengthscale", "alpha", "features", "rho", "sigma"),
    *("test_inputs", "test_input_count", "pool", "estimator"),
)
_DEFAULT_EFFORT = Effort()


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _resolve_keys(cls, raw: Any) -> Any:
        """Normalise the letter case of the keys of `raw`, and reject unknown keys."""
        if not isinstance(raw, Mapping):
            return raw
        other_section = Study if cls is ProblemSweep else ProblemSweep
        # The parameters of registered kernels are keys of a problem and of its truth.
        parameters = {
            key: parameter
            for key, parameter in get_kernel_parameters().items()
            if cls is not Study and key not in ProblemSweep.model_fields
        }
        for key in raw.keys() - cls.model_fields.keys():
            if key in other_section.model_fields and cls is TruthSweep:
                raise InputError(f"the key {key!r} belongs to the problem, above its truth")
            if key in other_section.model_fields:
                location = "above the first" if other_section is Study else "in a"
                raise InputError(f"the key {key!r} belongs {location} [[problems]] table")
        valid_keys = [*cls.model_fields, *parameters]
        section = {resolve_name("key", str(key), valid_keys): value for key, value in raw.items()}
        if len(section) < len(raw):
            raise InputError(f"a key is given twice, in different letter case, among {list(raw)}")
        for key in section.keys() & parameters.keys():
            axis = dict.fromkeys(map(parameters[key].validate, values.to_list(section[key])))
            if not axis:
                raise InputError(f"{key}: expected at least one value, got an empty list")
            section[key] = list(axis)
        return section


class TruthSweep(_Section):
    """The model that generates the data. An omitted key takes the fitted model's value."""

    kernel: OneOrMore[values.KernelSource] | None = None
    lengthscale: OneOrMore[Lengths] | None = None
    alpha: OneOrMore[values.Exponent] | None = None
    rho: OneOrMore[Positive] | None = None
    sigma: OneOrMore[values.NonNegative] | None = None
    f: OneOrMore[values.FunctionSource] | None = None

    @model_validator(mode="after")
    def _validate_fixed_f(self) -> Self:
        if self.f and (self.kernel or self.lengthscale or self.alpha or self.rho):
            raise InputError("a fixed f has no prior, so only sigma can be given with it")
        return self


class ProblemSweep(_Section):
    """A problem, or a sweep over problems. With `data`, omitted scales are fitted."""

    name: str | None = Field(None, min_length=1)
    kernel: OneOrMore[values.KernelSource] | None = None
    inputs: OneOrMore[values.InputsName] | None = None
    dimensions: OneOrMore[Annotated[int, Field(ge=1, le=10_000)]] | None = None
    n: OneOrMore[Annotated[int, Field(ge=1, le=MAX_STUDY_SERIES_ROWS)]] | None = None
    lengthscale: OneOrMore[Lengths] | None = None
    alpha: OneOrMore[values.Exponent] = [2.0]
    rho: OneOrMore[Positive] | None = None
    sigma: OneOrMore[values.NonNegative] | None = None
    lam: OneOrMore[values.NonNegative] | None = None
    features: OneOrMore[Annotated[int, Field(ge=1, le=2000)]] | None = None
    truth: TruthSweep | None = None
    test_inputs: OneOrMore[values.TestInputs] | None = None
    test_input_count: OneOrMore[Annotated[int, Field(ge=2, le=MAX_DENSE_ROWS)]] | None = None
    pool: OneOrMore[Annotated[int, Field(ge=2, le=MAX_DENSE_ROWS)]] | None = None
    estimator: OneOrMore[values.EstimatorName] | None = None
    claims: OneOrMore[values.ClaimSource] | None = None
    data: FileName | None = None
    x: OneOrMore[Text] | None = None
    y: Text | None = None
    header: bool | None = None
    missing: OneOrMore[Text] | None = None
    decimal: str | None = None

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The values of each sweepable key that is given, by its name in a setting."""
        axes = {key: getattr(self, key) for key in _SWEEP_KEYS} | (self.model_extra or {})
        axes |= {f"truth_{key}": axis for key, axis in self.truth or ()}
        return {key: axis for key, axis in axes.items() if axis}

    @property
    def tables(self) -> list[str]:
        """The paths of the tables in `data` and `test_inputs`."""
        test_tables = [name for name in self.test_inputs or () if name not in values.DISTRIBUTIONS]
        return [self.data, *test_tables] if self.data else test_tables

    @field_validator("truth", mode="before")
    @classmethod
    def _wrap_function(cls, truth: Any) -> Any:
        return truth if isinstance(truth, Mapping | TruthSweep | None) else {"f": truth}

    @model_validator(mode="after")
    def _validate_input_source(self) -> Self:
        if self.data and self.inputs not in (None, ["uniform"]):
            raise InputError("give either data or inputs, not both")
        if not self.data and (self.x or self.y):
            raise InputError("x and y name columns, so they need data")
        if self.dimensions not in (None, [1]) and (self.data or self.inputs == ["diabetes"]):
            raise InputError("a table has its own columns, so it takes no dimensions")
        if not self.tables and (self.header is False or self.missing or self.decimal):
            raise InputError("header, missing and decimal describe a table, so they need data")
        return self


class Study(_Section):
    """The claims to check, the problems to check them on, and the simulation sizes."""

    seed: int = Field(0, ge=0, lt=2**63)
    claims: OneOrMore[values.ClaimSource] | None = None
    models: OneOrMore[FileName] = ["spectral", "latent", "marginal", "weights"]
    replicates: int = Field(_DEFAULT_EFFORT.replicates, ge=2, le=10**7)
    draws: int = Field(_DEFAULT_EFFORT.draws, ge=1, le=10**6)
    chains: int = Field(_DEFAULT_EFFORT.chains, ge=1, le=64)
    designs: int = Field(_DEFAULT_EFFORT.designs, ge=2, le=10**5)
    fits: int = Field(_DEFAULT_EFFORT.fits, ge=2, le=10**5)
    problems: Annotated[
        list[ProblemSweep], BeforeValidator(values.to_list), Field(min_length=1)
    ] = Field(default_factory=lambda: read_study(None).problems)

    def to_stored_dict(self) -> dict[str, Any]:
        """Return the study as results store it: with file names, and no directories."""
        stored = _map_sources(self, get_label).model_dump(exclude_none=True)
        return stored | {"models": [get_label(model) for model in self.models]}

    def replace(self, **changes: Any) -> "Study":
        """Return a validated copy with the keys in `changes` replaced."""
        return _validate_study(self.model_dump(exclude_none=True) | changes, "the options")


type StudySource = str | os.PathLike[str] | Mapping[str, Any] | Study | None


def read_default_text() -> str:
    """Return the text of the default study file, which `gpstudy init` writes."""
    return (resources.files(__package__) / "default.toml").read_text("utf-8")


def read_study(source: StudySource) -> Study:
    """Return the study in a TOML file or a dictionary, or the default study for None."""
    if isinstance(source, Study):
        return source
    if source is None or isinstance(source, Mapping):
        return _validate_study(
            tomllib.loads(read_default_text()) if source is None else source, "study"
        )
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"study must be a path or a dictionary, not a {type(source).__name__}")
    path = validate_path("study", source)
    try:
        study = _validate_study(tomllib.loads(path.read_text("utf-8-sig")), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: a study file must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    return _map_sources(study, lambda file: str(path.parent / file))


def _validate_study(raw: Mapping[str, Any], origin: str) -> Study:
    """Return the study in `raw`. An error message starts with `origin`."""
    try:
        study = Study.model_validate(dict(raw))
    except ValidationError as errors:
        error = errors.errors()[0]
        keys = list(error["loc"])
        if keys[:1] == ["problems"] and len(keys) > 1:
            keys[:2] = [f"problem {int(keys[1]) + 1}"]
        location = "".join(f"{key}: " for key in keys if isinstance(key, str))
        text = error["msg"].removeprefix("Value error, ")
        actual = "" if error["type"] == "value_error" else f", not {error['input']!r}"
        raise InputError(f"{origin}: {location}{text}{actual}") from None
    user_claims = [claim for claim in study.claims or [] if is_user_code(claim)]
    if user_claims and "problems" not in study.model_fields_set:
        # The default problems list their claims, so none of them would run `user_claims`.
        first, *others = study.problems
        first = first.model_copy(update={"claims": [*(first.claims or []), *user_claims]})
        return study.model_copy(update={"problems": [first, *others]})
    return study


def _map_sources[S: _Section](section: S, convert: Callable[[Any], str]) -> S:
    """Return a copy of `section` with `convert` applied to each file and Python object."""

    def convert_value(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [convert_value(key, item) for item in value]
        if isinstance(value, _Section):
            return _map_sources(value, convert)
        is_table = key in ("data", "test_inputs") and value is not None
        is_code = key in ("models", "claims", "kernel", "f") and is_user_code(value)
        is_named = key == "test_inputs" and value in values.DISTRIBUTIONS
        return convert(value) if (is_table and not is_named) or is_code else value

    return section.model_copy(update={key: convert_value(key, value) for key, value in section})
