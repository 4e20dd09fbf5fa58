"""The error for invalid input, and how it is distinguished from an internal error."""

import errno
import os
import traceback


class InputError(ValueError):
    """An invalid argument, file or model. The message names it and the expected value.

    Any other exception is a bug in gpstudy, or in a library that it calls.

    Examples
    --------
    >>> import gpstudy as gs
    >>> try:
    ...     gs.theory.effective_dimension([1.0, 0.5], lam=-1)
    ... except gs.InputError as error:
    ...     print(error)
    lam must be positive, not -1
    """


class TaskError(Exception):
    """A study finished and was stored, but one of its tasks raised an internal error."""


def format_user_error(error: BaseException) -> str | None:
    """Return the message for an `error` in the user's input or machine, or None for any other."""
    match error:
        case InputError() | ConnectionError():
            return str(error)
        case MemoryError():
            return "there is not enough memory; use fewer rows, draws or replicates"
        case OSError() if error.errno and error.filename:
            return f"{error.filename}: {error.strerror}"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return str(error)
    return None


def print_traceback_if_enabled(error: BaseException) -> None:
    if os.environ.get("GPSTUDY_TRACEBACK"):
        traceback.print_exception(error)
