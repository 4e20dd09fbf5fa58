"""A study's report states only what follows from its numbers, and says whether f is simulated."""

import numpy as np
import pytest

import gpstudy as gs
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import CollapsedTable, Figure, Text
from gpstudy.study.experiments.claim import TaskNumbers, find_claim
from gpstudy.study.report.rate_exhibits import build_rate_finding


def evaluate_step(X):
    return 1.0 * (X[:, 0] > 0.5)


def run_study(claims, problem, **keys):
    return gs.run({"claims": claims, "problems": [{"name": "P"} | problem]} | keys)


def extract_text(block):
    """Return a block's text, including each figure's axis labels from its alt text."""
    match block:
        case Text():
            return block.text
        case Figure():
            return " ".join([block.caption, *(image.alt for image in block.images)])
        case CollapsedTable():
            return extract_text(block.table)
        case ex.Table():
            return " ".join(map(str, [block.caption, *block.header, *block.rows]))
    return ""


def read_sections(results):
    sections = gs.report(results).sections
    texts = {section.name: " ".join(map(extract_text, section.blocks)) for section in sections}
    return {name: text.replace("\u00a0", " ") for name, text in texts.items()}


@pytest.fixture(scope="module")
def table_sections():
    problem = {"inputs": "diabetes", "lengthscale": 5, "rho": 60, "sigma": 54, "n": [10, 20]}
    return read_sections(run_study(["test-risk", "expected-risk"], problem, designs=5))


@pytest.fixture(scope="module")
def step_results():
    return run_study("misspecified", {"kernel": "rbf", "n": 100, "truth": evaluate_step})


@pytest.mark.parametrize("name", ["findings", "sweep-1", "test-risk", "expected-risk"])
@pytest.mark.parametrize("expected", ["against f (f simulated)", "supplies the inputs, not f"])
def test_section_on_a_table_states_that_f_is_simulated(table_sections, name, expected):
    assert expected in table_sections[name]


def test_report_omits_the_term_training_error(table_sections):
    assert "training error" not in " ".join(table_sections.values()).lower()


def test_sweep_of_test_errors_states_the_test_input_error(table_sections):
    assert "standard error from the test inputs is at most" in table_sections["sweep-1"]


def test_methods_omit_nuts_if_no_posterior_was_sampled(table_sections):
    assert "NUTS" not in table_sections["methods"]


def test_given_f_is_not_called_simulated(step_results):
    text = read_sections(step_results)["misspecified"]
    assert "against f (f given)" in text
    assert "f simulated" not in text


def test_findings_state_the_test_input_error_and_lowest_coverage(step_results):
    data, text = step_results["claims/misspecified/P"].dataset, read_sections(step_results)
    at = data.sel(inputs_at="new").sel(lam=data.attrs["lam_star"], method="nearest")
    assert f"standard error of up to {float(at.test_input_se):.2g}" in text["findings"]
    x = float(data.test_x[np.argmin(data.test_coverage.values)])
    assert x == pytest.approx(0.5, abs=0.02)
    assert f"lowest at x = {x:.3f}: 0.0%" in text["findings"]


def test_sweep_predicts_the_same_exponent_as_source_capacity():
    problem = {"kernel": "power-law", "inputs": "grid", "n": [10, 20], "truth": {"alpha": 4.0}}
    results = run_study("source-capacity", problem, designs=3)
    assert results["claims/source-capacity"].leaves[0]["fixed_exponent"] == -0.5
    assert "predicted limit for large n is −0.500" in build_rate_finding(results).text
    assert "3 draws of test inputs" in build_rate_finding(results).text


@pytest.mark.parametrize(
    ("problem", "is_imprecise"),
    [
        ({"kernel": "matern12", "n": [20, 40]}, False),
        ({"kernel": "dot", "inputs": "gaussian", "dimensions": 8, "n": [4, 8]}, True),
    ],
)
def test_ridgeless_mean_is_called_imprecise_only_if_its_mcse_is_large(problem, is_imprecise):
    results = run_study("expected-risk", problem | {"lam": [0]}, designs=30)
    assert ("imprecise" in read_sections(results)["sweep-1"]) == is_imprecise


def test_unreached_sample_size_is_named_in_the_table():
    results = run_study("covariance-condition", {"kernel": "power-law", "features": 2}, designs=2)
    data = results["claims/covariance-condition/P"].to_dataset()
    data["observed_n"] = data.observed_n * np.nan
    _, table = find_claim("covariance-condition").show([TaskNumbers("P", data)])
    assert table.rows[0][-1] == "not reached"
