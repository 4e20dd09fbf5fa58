"""State of the running command that output code needs: its name, and the figures that failed."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

_MAX_LISTED_FIGURES = 3


class FigureError(Exception):
    """A figure could not be drawn. The original traceback is a note, so that it pickles."""


@dataclass(frozen=True)
class Invocation:
    command: str
    figure_errors: list[FigureError] = field(default_factory=list)


_current: ContextVar[Invocation | None] = ContextVar("invocation", default=None)


@contextlib.contextmanager
def start_invocation(command: str) -> Iterator[Invocation]:
    """Attribute the outputs and figure errors inside this context to `command`."""
    invocation = Invocation(command)
    token = _current.set(invocation)
    try:
        yield invocation
    finally:
        _current.reset(token)


def get_command_name() -> str:
    invocation = _current.get()
    return invocation.command if invocation else "gpstudy"


def report_figure_errors(errors: Mapping[str, FigureError]) -> None:
    """Report `errors`, keyed by figure name, once per cause.

    A command collects them, because a user's script may have disabled warnings. A library call
    gets a RuntimeWarning.
    """
    names_by_cause = defaultdict[str, list[str]](list)
    for name, error in errors.items():
        names_by_cause[str(error)].append(name)
    for cause, names in names_by_cause.items():
        listed = ", ".join(names[:_MAX_LISTED_FIGURES])
        if len(names) > _MAX_LISTED_FIGURES:
            listed += f" and {len(names) - _MAX_LISTED_FIGURES} more"
        noun = "figure" if len(names) == 1 else "figures"
        summary = FigureError(f"{noun} {listed} could not be drawn: {cause}")
        summary.__cause__ = errors[names[0]]
        if invocation := _current.get():
            invocation.figure_errors.append(summary)
        else:
            warnings.warn(str(summary), RuntimeWarning, stacklevel=2)
