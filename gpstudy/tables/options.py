"""Validating the options of `read_table`."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from gpstudy.core.errors import InputError

type DecimalMark = Literal[".", ","]

MISSING_WORDS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat"]
_MARKS: dict[str, DecimalMark] = {".": ".", "point": ".", "dot": ".", ",": ",", "comma": ","}


@dataclass(frozen=True)
class ReadOptions:
    """`--no-header`, `--missing` and `--decimal`. The codes are in lower case."""

    header: bool = True
    codes: tuple[str, ...] = ()
    decimal: DecimalMark | None = None

    @property
    def missing_words(self) -> list[str]:
        return [*MISSING_WORDS, *self.codes]


def validate_options(header: object, missing: object, decimal: object) -> ReadOptions:
    if not isinstance(header, bool):
        raise InputError(f"Invalid `header`: expected True or False, got {header!r}")
    if decimal is not None and not (isinstance(decimal, str) and decimal in _MARKS):
        raise InputError(f"Invalid --decimal: expected '.' or ',', got {decimal!r}")
    codes = []
    for code in to_list(missing):
        if isinstance(code, bool) or not isinstance(code, str | Real):
            raise InputError(f"Invalid --missing: expected words or numbers, got {code!r}")
        codes.append(str(code).strip().lower())
    return ReadOptions(header, tuple(codes), None if decimal is None else _MARKS[decimal])


def validate_column_name(argument: str, name: object) -> str:
    """Return the column name `name` as text. An integer stands for its digits."""
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise InputError(f"Invalid `{argument}`: expected a column name, got {type(name).__name__}")
    return str(name)


def to_list(value: object) -> list[object]:
    """Convert None, a single item or an iterable to a list."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(value)
    return [value]
