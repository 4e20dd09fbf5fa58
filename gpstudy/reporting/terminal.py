"""Terminal output. Results go to standard output, and progress to standard error."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from gpstudy.reporting.exhibits import Table
from gpstudy.reporting.invocation import get_command_name
from gpstudy.reporting.outputs import HTML_FILE, OutputDirectory
from gpstudy.reporting.text import escape_control_characters, format_cell

if TYPE_CHECKING:
    from gpstudy.reporting.document import Report

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}


def print_message(text: str, verdict: str = "", stderr: bool = False) -> None:
    """Print `text` without markup or line breaks of its own, so that paths can be copied."""
    lead = (f"{verdict.upper()}: ", _COLOURS[verdict]) if verdict else ""
    _create_console(stderr).print(
        Text.assemble(lead, escape_control_characters(text)), soft_wrap=True
    )


def print_table(table: Table) -> None:
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in table.header:
        grid.add_column(Text(name), overflow="fold")
    for row in table.rows:
        texts = [format_cell(cell) for cell in row]
        styles = [
            _COLOURS.get(text, "") if heading in ("Verdict", "Result") else ""
            for heading, text in zip(table.header, texts, strict=True)
        ]
        grid.add_row(*map(Text, texts, styles))
    _create_console().print(grid)


def print_summary(
    notes: list[str], table: Table | None, headline: str, verdict: str, report: Path | None
) -> None:
    """Print a command's `notes`, `table`, `headline` and the path of its `report`."""
    for note in notes:
        print_message(note)
    if table is not None:
        print_table(table)
    print_message(headline, verdict)
    if report is not None:
        print_message(f"Report: {report}")


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(_to_json_value(result), indent=2))


def prepare_output_directory(
    out: Path, overwrite: bool, inputs: list[Path | None], *companions: str
) -> OutputDirectory:
    """Return the output directory of a command other than `run`, after checking it is usable."""
    directory = OutputDirectory(out, get_command_name(), overwrite, inputs)
    directory.require_no_other_study()
    directory.require_available_names(HTML_FILE, *companions)
    return directory


def write_page(
    report: "Report",
    directory: OutputDirectory,
    notes: list[str],
    companions: dict[str, bytes] | None = None,
) -> Path:
    """Write `report` to `directory`, with `notes` before its own notes."""
    return replace(report, notes=notes + report.notes).write_html(directory, companions or {})


@contextlib.contextmanager
def show_spinner(message: str) -> Iterator[None]:
    """Show a spinner, and keep whatever a user's model prints out of standard output."""
    console = _create_console(stderr=True)
    spinner = console.status(Text(message)) if console.is_terminal else contextlib.nullcontext()
    with spinner, contextlib.redirect_stdout(sys.stderr):
        yield


@contextlib.contextmanager
def show_progress(message: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar, which is shown on a terminal or in a notebook."""
    console = _create_console(stderr=True)
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with progress.Progress(console=console, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(message, total=total)
        yield lambda count: bar.advance(task, count)


@contextlib.contextmanager
def show_task_progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a progress callback that updates a bar on a terminal, or else prints a line."""
    console = _create_console(stderr=True)
    columns = [
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    ]
    bar = progress.Progress(*columns, console=console, transient=True)
    task = bar.add_task("starting", total=total)

    def update_progress(completed_count: int, name: str) -> None:
        bar.update(
            task,
            completed=completed_count,
            description="writing the report"
            if completed_count == total
            else escape_control_characters(name),
        )
        if not console.is_terminal:
            print_message(f"[{completed_count}/{total}] {name}", stderr=True)

    with (
        bar if console.is_terminal else contextlib.nullcontext(),
        contextlib.redirect_stdout(sys.stderr),
    ):
        yield update_progress


def _create_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")  # A legacy code page has no ρ or σ.
    return Console(file=stream, markup=False, highlight=False, emoji=False)


def _to_json_value(value: Any) -> Any:
    """Convert arrays in `value` to lists, and NaN and infinity, which JSON lacks, to None."""
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist())
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
