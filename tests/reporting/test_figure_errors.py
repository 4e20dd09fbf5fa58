"""A figure that cannot be drawn loses only that figure."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure as Drawing

import gpstudy as gs
from gpstudy.reporting import figures
from gpstudy.reporting.document import Figure, Image, Report, Section, Text
from gpstudy.verification.diagnosis import bases

PARAMETERS = ["--kernel", "rbf", "--lengthscale", 0.2, "--rho", 1.3, "--sigma", 0.3]
TABLE = ["--data", "data.csv", "--y", "y", *PARAMETERS]
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.nc"


def raise_error(*arguments):
    raise ValueError("<b> in /home/ann/data.csv")


@pytest.fixture
def report():
    images = [Image("Broken.", raise_error), Image("Valid.", lambda: Drawing((1, 1)))]
    return Report("", "", [Section("a", "", [Figure("A caption.", images), Text("Last text.")])])


@pytest.mark.parametrize(
    "command",
    [
        ["fit", "data.csv", "--y", "y", *PARAMETERS],
        ["plan", "data.csv", "--x", "x", *PARAMETERS],
        ["hsgp", *TABLE],
        ["verify", "spectral", *TABLE],
        ["run", "study.toml"],
        ["report", FORMAT_1],
    ],
)
def test_command_writes_its_page_and_exits_with_status_4(cli, problem, monkeypatch, command):
    pd.DataFrame({"x": problem.X[:, 0], "y": problem.y}).to_csv("data.csv", index=False)
    Path("study.toml").write_text('claims = "spectral-bound"\n[[problems]]\nn = [6, 9]')
    monkeypatch.setattr(figures, "apply_style", raise_error)
    monkeypatch.setattr(bases, "MAX_BASIS_FUNCTIONS", 64)
    warnings.simplefilter("ignore")  # As users' scripts often do.
    result = cli(*command, "--out", "out")
    assert result.status == 4
    assert result.err.count("could not be drawn: ValueError") == 1
    assert "Report: out/report.html" in result.out
    assert "This figure could not be drawn" in Path("out/report.html").read_text()


def test_html_keeps_the_other_figure_and_escapes_the_message(report):
    with pytest.warns(RuntimeWarning, match="figure a-1 could not be drawn"):
        page = report.html()
    assert "could not be drawn (ValueError: &lt;b&gt; in …/data.csv). Broken." in page
    assert page.count("<img ") == 1
    assert "Last text." in page


def test_markdown_and_pdf_keep_the_other_figure(report, tmp_path):
    with pytest.warns(RuntimeWarning, match="figure a-1 could not be drawn"):
        page = report.save(tmp_path, markdown=True, pdf=True).read_text()
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {"a-2.svg", "a-2.pdf"}
    assert "> This figure could not be drawn" in page
    assert "a-1.svg" not in page


def test_failed_pdf_keeps_the_figure_on_the_page(report, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "render_pdf", raise_error)
    with pytest.warns(RuntimeWarning, match="figures a-1, a-2 could not be drawn"):
        page = report.save(tmp_path, pdf=True).read_text()
    assert page.count("<img ") == 1
    assert page.count("The PDF of this figure could not be drawn") == 1


def test_figures_omits_the_failed_figure(report):
    with pytest.warns(RuntimeWarning, match="a-1"):
        assert report.figures().keys() == {"a-2"}


def test_figures_of_a_lost_worker_are_drawn_locally(report):
    def map_until_lost(function, arguments):
        yield function(arguments[0])
        raise ConnectionError

    with pytest.warns(RuntimeWarning, match="figure a-1 could"):
        assert report.start_rendering(map_until_lost)().text.count("<img ") == 1


def test_run_stores_results_and_page_when_matplotlib_cannot_be_imported(spawn, tmp_path):
    (tmp_path / "study.toml").write_text(
        'claims = ["equivalence", "spectral-bound"]\nmodels = "spectral"\n[[problems]]\nn = 6'
    )
    program = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from gpstudy.cli import main\n"
        "sys.exit(main(['run', 'study.toml', '--out', 'out']))"
    )
    process = spawn("-c", program)
    stderr = process.communicate()[1]
    assert process.returncode == 4
    assert "could not be drawn: ModuleNotFoundError" in stderr
    assert gs.load(tmp_path / "out").attrs["verdict"] == "pass"
    assert "Bulk ESS" in (tmp_path / "out/report.html").read_text()
