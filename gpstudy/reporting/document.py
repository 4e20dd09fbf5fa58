"""A report as sections of blocks, and its HTML and Markdown renderings.

matplotlib is imported only while a figure is drawn, so a failed import loses only the figures.
"""

import base64
import contextlib
import html
import itertools
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

import jinja2
import pandas as pd
from latex2mathml.converter import convert_to_element
from markupsafe import Markup

from gpstudy.core.errors import InputError
from gpstudy.core.hashing import compute_checksum
from gpstudy.reporting.exhibits import Chart, Panel, Table
from gpstudy.reporting.files import validate_flag, validate_path
from gpstudy.reporting.invocation import FigureError, report_figure_errors
from gpstudy.reporting.outputs import (
    FIGURES_DIRECTORY,
    HTML_FILE,
    MARKDOWN_FILE,
    SWEEP_FILE,
    OutputDirectory,
    Page,
)
from gpstudy.reporting.redaction import redact_paths
from gpstudy.reporting.text import (
    escape_control_characters,
    escape_markdown,
    escape_spreadsheet_text,
    format_cell,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Drawing

# Maps an image's name to the content of its file, or to the error that prevented it.
type _Outcomes = Mapping[str, bytes | FigureError]


class Image(NamedTuple):
    """One image of a figure. `draw` creates it on demand, and `alt` is its alternative text."""

    alt: str
    draw: Callable[[], "Drawing"]

    def render_svg(self) -> bytes:
        from gpstudy.reporting import figures

        return figures.render_svg(self.draw())

    def render_pdf(self) -> bytes:
        from gpstudy.reporting import figures

        return figures.render_pdf(self.draw())


@dataclass(frozen=True)
class Figure:
    """Images under one caption. They are separate so that a narrow screen can stack them.

    `draw_combined` draws them all as one matplotlib figure.
    """

    caption: str
    images: list[Image]
    draw_combined: Callable[[], "Drawing"] | None = None
    kind: str = "figure"

    @classmethod
    def from_chart(cls, chart: Chart, columns: int = 2) -> "Figure":
        images = [Image(_format_alt_text(p), partial(_draw_panels, [p])) for p in chart.panels]
        return cls(chart.caption, images, partial(_draw_panels, chart.panels, columns))


@dataclass(frozen=True)
class Text:
    """A paragraph, which may open with a bold `lead` and be coloured by a verdict."""

    text: str
    lead: str = ""
    verdict: str = ""
    kind: str = "text"


@dataclass(frozen=True)
class Formula:
    latex: str
    kind: str = "formula"


@dataclass(frozen=True)
class Code:
    text: str
    kind: str = "code"


@dataclass(frozen=True)
class CollapsedTable:
    """A table that shows only its `summary` until the reader opens it."""

    summary: str
    table: Table
    kind: str = "folded"


type Block = Text | Formula | Code | Table | CollapsedTable | Figure


@dataclass(frozen=True)
class Section:
    """Adjacent sections with the same `part` share a heading. `summary` counts the checks."""

    name: str
    title: str
    blocks: list[Block]
    verdict: str = ""
    summary: str = ""
    part: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """A page of text, tables and figures. A notebook displays it inline."""

    title: str
    headline: str
    sections: list[Section]
    verdict: str = ""
    notes: list[str] = field(default_factory=list)
    # For a study, the identity of the run that it shows.
    run: str = ""
    # For a study, a function that returns its numbers as one table.
    numbers: Callable[[], pd.DataFrame] | None = None

    def __repr__(self) -> str:
        return f"{self.title}: {self.headline}"

    @property
    def parts(self) -> list[tuple[str, list[Section]]]:
        """The sections grouped by part. The opening sections have the part name ""."""
        grouped = itertools.groupby(self.sections, lambda section: section.part)
        return [(part, list(sections)) for part, sections in grouped]

    def figures(self) -> dict[str, "Drawing"]:
        """Return every figure as a matplotlib figure, keyed by its section's name and number.

        A figure that cannot be drawn is omitted, with a RuntimeWarning.
        """
        drawn: dict[str, Drawing | FigureError] = {}
        for section in self.sections:
            blocks = [block for block in section.blocks if isinstance(block, Figure)]
            draw_functions = []
            for block in blocks:
                if block.draw_combined:
                    draw_functions.append(block.draw_combined)
                else:
                    draw_functions += [image.draw for image in block.images]
            for number, draw in enumerate(draw_functions, 1):
                drawn[f"{section.name}-{number}"] = try_drawing(draw)
        report_figure_errors(_select_errors(drawn))
        return _select_results(drawn)

    def html(self) -> str:
        """Return a self-contained HTML page."""
        return self.start_rendering(map)().text

    def start_rendering(
        self, map_function: Callable[..., Iterator[bytes | FigureError]]
    ) -> Callable[[], Page]:
        """Start drawing through `map_function`. Return a function that completes the HTML page."""
        images = dict(self._iterate_images())
        pending = map_function(try_drawing, [image.render_svg for image in images.values()])

        def finish_page() -> Page:
            outcomes: list[bytes | FigureError] = []
            # If a worker is lost, this process draws the remaining figures.
            with contextlib.suppress(Exception):
                for outcome in pending:
                    outcomes.append(outcome)
            outcomes += [
                try_drawing(image.render_svg) for image in [*images.values()][len(outcomes) :]
            ]
            return self._render_html(dict(zip(images, outcomes, strict=True)), {})

        return finish_page

    def save(
        self,
        out: str | os.PathLike[str],
        markdown: bool = False,
        overwrite: bool = False,
        *,
        pdf: bool = False,
        csv: bool = False,
    ) -> Path:
        """Write the page to a directory, and remove gpstudy's outputs that it makes stale.

        Parameters
        ----------
        out : path
            The output directory, which is created if it does not exist.
        markdown : bool
            Write `report.md` with its `figures/`, in place of `report.html`.
        overwrite : bool
            Replace such files even if they were edited, or another command or program wrote them.
        pdf : bool
            Also write each panel of each figure as `figures/NAME.pdf`, for a paper.
        csv : bool
            Also write a study's `sweep_table` as `sweep.csv`.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     Report("A title", "A headline.", []).save(directory).name
        'report.html'
        """
        command = "report" if self.run else "Report.save"
        directory = OutputDirectory(
            validate_path("out", out), command, validate_flag("overwrite", overwrite)
        )
        directory.require_no_other_study(self.run)
        if validate_flag("markdown", markdown):
            directory.require_available_names()
        else:
            directory.require_available_names(HTML_FILE)
        companions = {}
        if validate_flag("csv", csv):
            if self.numbers is None:
                raise InputError("csv=True requires the report of a study")
            companions[SWEEP_FILE] = _serialize_csv(self.numbers())
        pdfs: _Outcomes = {}
        if validate_flag("pdf", pdf):
            pdfs = {name: try_drawing(image.render_pdf) for name, image in self._iterate_images()}
        companions |= _get_figure_files(pdfs, "pdf")
        svgs = {name: try_drawing(image.render_svg) for name, image in self._iterate_images()}
        if not markdown:
            return directory.write_page(
                HTML_FILE, self._render_html(svgs, pdfs), companions, self.run
            )
        links = {name: f"{FIGURES_DIRECTORY}/{name}.svg" for name in _select_results(svgs)}
        page = self._render("report.md.jinja", links, svgs, pdfs)
        companions |= _get_figure_files(svgs, "svg")
        return directory.write_page(MARKDOWN_FILE, page, companions, self.run)

    def write_html(self, directory: OutputDirectory, companions: Mapping[str, bytes]) -> Path:
        """Write the HTML page and `companions`, the files that are removed when it is replaced."""
        return directory.write_page(HTML_FILE, self.start_rendering(map)(), companions, self.run)

    @cached_property
    def _subject(self) -> str:
        """A checksum of the report's content, which is equal in every output format."""
        blocks = [block for section in self.sections for block in section.blocks]
        contents = [block.caption if isinstance(block, Figure) else block for block in blocks]
        return compute_checksum(self.title, self.headline, self.notes, contents)

    def _repr_html_(self) -> str:
        page = html.escape(self.html())
        style = "width:100%;height:44rem;border:0"
        return f'<iframe title="Report" srcdoc="{page}" style="{style}"></iframe>'

    def _iterate_images(self) -> Iterator[tuple[str, Image]]:
        for section in self.sections:
            images = [
                i for block in section.blocks if isinstance(block, Figure) for i in block.images
            ]
            stem = "".join(c for c in section.name if c.isalnum() or c == "-")
            yield from ((f"{stem}-{number}", image) for number, image in enumerate(images, 1))

    def _render_html(self, svgs: _Outcomes, pdfs: _Outcomes) -> Page:
        links = {
            name: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            for name, svg in _select_results(svgs).items()
        }
        return self._render("report.html.jinja", links, svgs, pdfs)

    def _render(
        self, template: str, links: Mapping[str, str], svgs: _Outcomes, pdfs: _Outcomes
    ) -> Page:
        """Render `template`, with a message in the position of each figure that failed."""
        names = {id(image): name for name, image in self._iterate_images()}
        errors = _select_errors(pdfs) | _select_errors(svgs)
        report_figure_errors(errors)

        def format_error(image: Image) -> str:
            name = names[id(image)]
            if name not in errors:
                return ""
            subject = "The PDF of this figure" if name in links else "This figure"
            return f"{subject} could not be drawn ({errors[name]}). {image.alt}"

        environment = _load_templates()
        text = environment.get_template(template).render(
            report=self,
            get_link=lambda image: links.get(names[id(image)]),
            format_error=format_error,
        )
        return Page(text + "\n", self._subject)


def try_drawing[Result](draw: Callable[[], Result]) -> Result | FigureError:
    """Return the result of `draw()`, or a FigureError that describes its exception."""
    try:
        return draw()
    except Exception as error:
        failure = FigureError(redact_paths(f"{type(error).__name__}: {error}"))
        failure.add_note(traceback.format_exc())
        return failure


def _draw_panels(panels: list[Panel], columns: int = 2) -> "Drawing":
    from gpstudy.reporting import figures

    return figures.draw_panels(panels, columns)


def _format_alt_text(panel: Panel) -> str:
    labels = [series.label for series in panel.series if series.label]
    shown = f" It shows {'; '.join(labels)}." if labels else ""
    return f"{panel.title}. {panel.y_label} against {panel.x_label}.{shown}"


def _select_results[Result](outcomes: Mapping[str, Result | FigureError]) -> dict[str, Result]:
    return {name: item for name, item in outcomes.items() if not isinstance(item, FigureError)}


def _select_errors(outcomes: Mapping[str, object]) -> dict[str, FigureError]:
    return {name: item for name, item in outcomes.items() if isinstance(item, FigureError)}


def _get_figure_files(outcomes: _Outcomes, extension: str) -> dict[str, bytes]:
    contents = _select_results(outcomes)
    return {
        f"{FIGURES_DIRECTORY}/{name}.{extension}": content for name, content in contents.items()
    }


def _to_mathml(latex: str) -> Markup:
    # Formulas come from a results file. Serializing the tree escapes any markup in their text.
    tree = convert_to_element(latex, display="block")
    for element in tree.iter():
        element.text = element.text and html.unescape(element.text)
        element.attrib.pop("href", None)
    return Markup(ElementTree.tostring(tree, encoding="unicode"))


def _find_numeric_columns(table: Table) -> list[bool]:
    """Return whether each column of `table` holds only numbers, and so is aligned right."""

    def is_number(text: str) -> bool:
        return len(text) < 28 and text[:1] in "0123456789-−–∞=≤≥" and not text[-1:].isalpha()

    columns = range(len(table.header))
    return [all(is_number(format_cell(row[column])) for row in table.rows) for column in columns]


def _serialize_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as CSV with a byte-order mark, which spreadsheets need to read UTF-8."""

    def escape_cell(cell: object) -> object:
        return escape_spreadsheet_text(cell) if isinstance(cell, str) else cell

    texts = {name: table[name].map(escape_cell) for name in table.select_dtypes(exclude="number")}
    text = (
        table.assign(**texts).rename(columns=escape_cell).to_csv(index=False, lineterminator="\n")
    )
    return str(text).encode("utf-8-sig")


@cache
def _load_templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpstudy.reporting"),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": format_cell,
        "text": escape_control_characters,
        "md": escape_markdown,
        "mathml": _to_mathml,
    }
    environment.globals["find_numeric_columns"] = _find_numeric_columns
    return environment
