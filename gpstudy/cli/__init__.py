"""The `gpstudy` command. Each subcommand imports what it needs when it runs."""

import os
import sys

import typer

from gpstudy.cli.app import app
from gpstudy.core.errors import format_user_error, print_traceback_if_enabled
from gpstudy.reporting.invocation import start_invocation

EXIT_BAD_INPUT = 2
EXIT_INTERNAL_ERROR = 4
EXIT_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and turn any error into one line on standard error."""
    os.environ.setdefault("MPLBACKEND", "Agg")
    arguments = sys.argv[1:] if arguments is None else arguments
    # No option before the subcommand takes a value.
    command = next((word for word in arguments if not word.startswith("-")), "")
    with start_invocation(command) as invocation:
        status = _run_command(arguments)
    for error in invocation.figure_errors:
        print_traceback_if_enabled(error)
        _print_error_line(str(error))
    if invocation.figure_errors and status not in (EXIT_BAD_INPUT, EXIT_INTERRUPTED):
        return EXIT_INTERNAL_ERROR
    return status


def _run_command(arguments: list[str]) -> int:
    try:
        status = app(arguments or ["--help"], "gpstudy", standalone_mode=False, obj=arguments)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        return _report_error(error)
    if status == EXIT_INTERRUPTED:
        print("gpstudy: interrupted. For a study, the same command carries on.", file=sys.stderr)
    return int(status or 0)


def _report_error(error: BaseException) -> int:
    """Print `error` as one line, and return the exit status for it."""
    print_traceback_if_enabled(error)
    if isinstance(error, typer.TyperException):
        _print_error_line(error.format_message())
        return EXIT_BAD_INPUT
    if (message := format_user_error(error)) is not None:
        _print_error_line(message)
        return EXIT_BAD_INPUT
    _print_error_line(
        f"internal error, which is a fault in gpstudy: {type(error).__name__}: {error}. "
        "Set GPSTUDY_TRACEBACK=1 to see where"
    )
    return EXIT_INTERNAL_ERROR


def _print_error_line(message: str) -> None:
    line = " ".join(message.split())
    print(
        "gpstudy: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in line),
        file=sys.stderr,
    )
