"""The default study and every kind of page, in headless Chromium."""

import base64
import html
import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from dask.base import tokenize
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import gpstudy as gs
from gpstudy.reporting import document
from gpstudy.reporting.exhibits import Estimate, Table
from gpstudy.reporting.text import format_cell
from gpstudy.study.claims import list_claim_names

MARKUP_NAME = "<b>$a_^$[/red]"
FAULTY_MODEL = Path(__file__).parents[2] / "examples" / "faulty_model.py"


@pytest.fixture(scope="module")
def render_svg_once():
    """Return `Image.render_svg` with a cache, whose key is the drawing function and its data."""
    svgs, render_svg = {}, document.Image.render_svg

    def render_cached_svg(image):
        key = tokenize(image.draw)
        if key not in svgs:
            svgs[key] = render_svg(image)
        return svgs[key]

    return render_cached_svg


@pytest.fixture(scope="module")
def default_study(tmp_path_factory, render_svg_once):
    directory = tmp_path_factory.mktemp("default")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document.Image, "render_svg", render_svg_once)
        return gs.run(out=directory), directory


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if path is None and not os.environ.get("CI"):
        pytest.skip("the page tests need Chromium on the PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


def check_page(browser, path):
    """Check the page at desktop and phone width, and return its text."""
    page, events = browser.new_page(), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("request", lambda request: events.append(request.url))
    page.goto(path.resolve().as_uri())
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert events == [path.resolve().as_uri()]
    assert page.evaluate("[...document.images].every(i => i.naturalWidth > 0 && i.alt)")
    assert page.evaluate("[...document.links].every(a => document.querySelector(a.hash))")
    figure_count = page.locator("figure").count()
    assert figure_count > 0
    assert page.locator("figure > figcaption").count() == figure_count
    assert page.locator("b").count() == 0
    text = page.inner_text("body")
    page.close()
    return text


def read_svgs(path):
    return list(map(base64.b64decode, re.findall(r"svg\+xml;base64,([^\"]+)", path.read_text())))


def read_figure_text(path):
    return html.unescape(b"".join(read_svgs(path)).decode())


def test_default_study_passes_every_claim(default_study):
    checks = default_study[0]["checks"].to_dataset().to_dataframe()
    assert set(checks.claim) == set(list_claim_names())
    assert (checks.verdict == "pass").all()
    assert checks.control_rejected.all()


def test_default_report_has_a_complete_section_per_claim(default_study, browser):
    page = default_study[1] / "report.html"
    assert page.stat().st_size < 6e6
    assert "checks of 24 claims passed" in check_page(browser, page)
    source = page.read_text()
    for name in list_claim_names():
        section = re.search(f'<section id="{name}">.*?</section>', source, re.DOTALL)[0]
        for part in ("<math", "Why it matters", "<figure>", ": rejected"):
            assert part in section


def test_default_report_opens_with_its_findings(default_study, browser):
    results, directory = default_study
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto((directory / "report.html").as_uri())
    boxes = [image.bounding_box() for image in page.locator("#findings img").all()]
    assert [box["y"] + box["height"] < 800 for box in boxes] == [True, True, True]
    findings = page.inner_text("#findings")
    risk = results["claims/expected-risk/Matérn"].to_dataset()
    assert f"{risk.exact.min().item():.5f}" in findings
    assert page.locator("table.checks:visible").count() == 0
    assert page.locator("script").count() == 0
    page.locator("#methods").scroll_into_view_if_needed()
    assert 0 <= page.locator("nav a").first.bounding_box()["y"] < 800
    page.close()


def test_report_is_rebuilt_from_the_results_alone(default_study, cli, monkeypatch, render_svg_once):
    monkeypatch.setattr(document.Image, "render_svg", render_svg_once)
    shutil.copy(default_study[1] / "results.nc", "copy.nc")
    assert cli("report", "copy.nc", "--out", "again").status == 0
    assert Path("again/report.html").read_text() == (default_study[1] / "report.html").read_text()
    assert cli("report", "copy.nc", "--out", "md", "--markdown").status == 0
    linked = re.findall(r"\]\((figures/.*?)\)", Path("md/report.md").read_text())
    assert sorted(Path("md", name) for name in linked) == sorted(Path("md/figures").iterdir())
    assert sum(file.stat().st_size for file in Path("md").rglob("*")) < 2e6


def test_failed_study_shows_its_failure_first(cli, browser):
    study = f'claims = ["views", "equivalence"]\nmodels = "{FAULTY_MODEL}"\n'
    study += f'[[problems]]\nn = 6\nname = "{MARKUP_NAME}"'
    Path("study.toml").write_text(study)
    result = cli("run", "study.toml", "--out", "out")
    assert result.status == 1
    assert MARKUP_NAME in result.out
    text = check_page(browser, Path("out/report.html"))
    assert text.index("The posterior mean is") < text.index("Features and kernels")
    findings = text[text.index("Findings") : text.index("Failed or inconclusive")]
    assert "regression” failed" in findings
    assert "never more than" not in text
    assert "Estimate ± MCSE" in text  # Folded tables are not in the visible text.
    assert MARKUP_NAME in text
    assert MARKUP_NAME in read_figure_text(Path("out/report.html"))


def test_inconclusive_study_states_the_reason(tmp_path, browser):
    gs.run({"claims": "equivalence", "models": "spectral", "draws": 5, "problems": [{}]}, tmp_path)
    assert "There are only 5 draws per chain" in check_page(browser, tmp_path / "report.html")


@pytest.mark.parametrize("command", ["fit", "plan", "verify", "hsgp"])
def test_pages_show_column_names_literally(cli, browser, problem, command):
    pd.DataFrame({"x": problem.X[:, 0], MARKUP_NAME: problem.y}).to_csv("data.csv", index=False)
    start = {"verify": [FAULTY_MODEL, "--data"], "hsgp": ["--data"]}.get(command, [])
    assert MARKUP_NAME in cli(command, *start, "data.csv", "--y", MARKUP_NAME, "--out", "out").out
    assert MARKUP_NAME in check_page(browser, Path("out/report.html"))
    assert (MARKUP_NAME in read_figure_text(Path("out/report.html"))) == (
        command in ("fit", "plan")
    )


def test_results_render_in_a_notebook(default_study, problem):
    assert "<td>learning-curve</td>" in default_study[0]._repr_html_()
    verification = gs.verify(FAULTY_MODEL, problem)
    assert "<strong>Fail.</strong>" in verification._repr_html_()
    figure = gs.report(verification).figures()["posterior-1"]
    assert isinstance(figure, Figure)
    np.testing.assert_allclose(figure.axes[0].lines[1].get_ydata(), gs.krr(problem))


@pytest.mark.parametrize(
    ("value", "mcse", "text"),
    [(1.23456, 0.0123, "1.235 ± 0.012"), (-1234.56, 56.7, "−1,235 ± 57"), (2e-9, 0, "2.000×10⁻⁹")],
)
def test_digits_follow_the_monte_carlo_error(value, mcse, text):
    assert format_cell(Estimate(value=value, mcse=mcse)) == text


def test_column_alignment_takes_time_linear_in_the_row_count(monkeypatch):
    formatter = Mock(wraps=format_cell)
    monkeypatch.setattr(document, "format_cell", formatter)
    table = Table(caption="", header=["Name", "n"], rows=[["a", n] for n in range(200)])
    page = document.Report("", "", [document.Section("s", "", [table])]).html()
    assert page.count('<td class="number">') == 200
    assert formatter.call_count <= 2 * 400
