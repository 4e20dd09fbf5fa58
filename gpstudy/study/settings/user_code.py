"""A user's kernel, truth or claim: a file stored as source text, or an object given to `gs.run`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpstudy.core.errors import InputError
from gpstudy.reporting.redaction import redact_paths
from gpstudy.simulation.loading import ModelFile

_MAX_LABEL_LENGTH = 60


class PythonObject:
    """An object in a study's dictionary. It is never copied, and is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PythonObject) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    @property
    def label(self) -> str:
        """A label that is equal in every run, since task seeds depend on it."""
        if hasattr(self.value, "get_params"):
            text = re.sub(r" at 0x\w+", "", repr(self.value))
            return redact_paths(text)[:_MAX_LABEL_LENGTH]
        if isinstance(title := getattr(self.value, "title", None), str):
            return title
        name = getattr(self.value, "__name__", type(self.value).__name__)
        return f"{name.strip('<>')}()"


def is_python_file(value: object) -> bool:
    return isinstance(value, str) and value.lower().endswith(".py")


def is_user_code(value: object) -> bool:
    """Return whether `value` is a Python file or object, and not a built-in name."""
    return isinstance(value, PythonObject) or is_python_file(value)


def get_label(value: str | PythonObject) -> str:
    return value.label if isinstance(value, PythonObject) else Path(value).name


def assign_labels(values: Sequence[str | PythonObject]) -> list[str]:
    """Return a distinct label for each of `values`, numbering the duplicates."""
    # A file name that is not UTF-8 holds lone surrogates, which pandas rejects.
    labels = [get_label(value).encode(errors="backslashreplace").decode() for value in values]
    return [
        f"{label} {labels[: index + 1].count(label)}" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]


@dataclass(frozen=True, eq=False)
class UserCode:
    """The attribute `name` of the module in `file` or, without a file, the object `value`."""

    name: str
    file: ModelFile | None = None
    value: Any = None

    @classmethod
    def from_source(cls, source: str | PythonObject, name: str) -> "UserCode":
        if isinstance(source, PythonObject):
            return cls(name, value=source.value)
        if not Path(source).is_file():
            raise InputError(f"{source}: there is no such file")
        return cls(name, ModelFile.find(source))

    def load(self) -> Any:
        """Return the object. The file is executed on each call, so tasks share no state."""
        return (
            self.value if self.file is None else self.file.copy_unloaded().get_definition(self.name)
        )
