"""Case-insensitive lookup of a name, with a suggestion for a misspelling."""

import difflib
from collections.abc import Iterable

from gpstudy.core.errors import InputError


def resolve_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the lowercase `name` if it is in `valid_names`, or raise with the closest match."""
    options, normalised = list(valid_names), name.strip().lower()
    if normalised in options:
        return normalised
    nearest = difflib.get_close_matches(normalised, options, 1, cutoff=0)[0]
    raise InputError(f"unknown {kind} {name!r}; the nearest valid one is {nearest!r}")
