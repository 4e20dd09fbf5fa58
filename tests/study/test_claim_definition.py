"""A claim is one definition: a new module in `claims/` needs no change to any other file."""

import sys

import pytest

import gpstudy as gs
from gpstudy.study import claims
from gpstudy.study.experiments.claim import find_claim

SOURCE = """
import numpy as np
import xarray as xr

from gpstudy.claims import Claim, Outcome, exhibits, identity
from gpstudy.study.experiments.claim import Finding, FindingBuilder, SweepMetric, Topic


def run_experiment(case):
    trace, total = np.trace(case.problem.K), case.problem.spectrum.values.sum()
    check = identity("The trace is the sum", trace, total, 1e-9, {"Twice the sum": 2 * total})
    return Outcome(xr.Dataset({"estimate": 0.0, "trace": trace}), [check])


def build_finding(tasks):
    traces = [float(data["trace"]) for data in tasks]
    series = [exhibits.points(range(len(traces)), traces)]
    panel = exhibits.Panel(title="Traces", x_label="Task", y_label="Trace", series=series)
    return Finding("Traces add up", f"The largest is {max(traces):.0f}.", panel, "Each trace.")


CLAIM = Claim(
    title="The trace",
    statement="The trace of K is the sum of its eigenvalues.",
    run=run_experiment,
    position=0,
    part="Linear algebra",
    finding=FindingBuilder(Topic(0, "trace"), {"trace"}, build_finding),
    sweep_metric=SweepMetric("trace", "Trace of K", priority=0, is_error=False),
    describe_methods=lambda study: f"Traces ignore the seed {study['seed']}.",
)
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("claims")
    (directory / "gram_trace.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(claims, "__path__", [*claims.__path__, str(directory)])
        problem = {"n": [5, 12]}
        yield gs.run(
            {"claims": ["spectral-bound", "gram-trace"], "designs": 2, "problems": [problem]}
        )
    del sys.modules[f"{claims.__name__}.gram_trace"]


def build_sections(results):
    return {section.name: section for section in gs.report(results).sections}


def test_new_claim_runs_and_passes(results):
    checks = results["checks"].to_dataset().to_dataframe()
    assert checks.verdict[checks.claim == "gram-trace"].tolist() == ["pass", "pass"]


def test_new_claim_appears_in_its_own_part(results):
    sections = build_sections(results)
    parts = [section.part for section in sections.values() if section.verdict]
    assert parts == ["Linear algebra", find_claim("spectral-bound").part]


def test_new_claim_gives_a_finding(results):
    assert build_sections(results)["findings"].blocks[0].text == "The largest is 12."


def test_new_claim_gives_a_sweep_plot_of_its_metric(results):
    figure = build_sections(results)["sweep-1"].blocks[-2]
    assert figure.caption == "The quantity “trace” of gram-trace."
    assert "Trace of K" in figure.images[0].alt


def test_new_claim_adds_to_the_methods(results):
    texts = [getattr(block, "text", "") for block in build_sections(results)["methods"].blocks]
    assert "Traces ignore the seed" in " ".join(texts)


def test_finding_is_omitted_if_its_variable_was_not_stored(results):
    stripped = results.map_over_datasets(lambda data: data.drop_vars("trace", errors="ignore"))
    assert "The largest" not in build_sections(stripped)["findings"].blocks[0].text


@pytest.mark.parametrize(
    ("other_claims", "expected"),
    [
        ([], "The error follows its formula."),
        (["optimal-ridge"], "The error follows its formula, and is least at λ*."),
    ],
)
def test_clause_extends_a_finding_only_if_its_claim_ran(other_claims, expected):
    results = gs.run({"claims": ["expected-risk", *other_claims], "problems": [{"n": 10}]})
    assert build_sections(results)["findings"].blocks[0].lead == expected


def test_every_built_in_claim_names_its_part():
    assert [name for name in claims.list_claim_names() if not find_claim(name).part] == []
