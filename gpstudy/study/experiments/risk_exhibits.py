"""Labels, sentences, tables and findings that present an error against f.

A `setting` is a task's stored setting: the `attrs` of its data, or its JSON in `/tasks`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from gpstudy.maths.filters import FILTERS, RIDGE
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.panels import build_risk_panel
from gpstudy.reporting.text import format_cell, format_number, format_to_precision
from gpstudy.study.experiments.claim import RIDGE_TOPIC, Finding, FindingBuilder, TaskNumbers
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.values import DISTRIBUTIONS

type StoredSetting = Mapping[Any, Any]

IN_SAMPLE_ERROR = "In-sample error"
TEST_ERROR = "Test error"


def format_error_label(quantity: str, *settings: StoredSetting) -> str:
    """Return an axis label such as "Test error against f (f simulated)"."""
    # The no-break space keeps the parenthesis on one line when the label wraps.
    return f"{quantity} against f (f\u00a0{get_f_source(*settings)})"


def describe_f(*settings: StoredSetting) -> str:
    """Return sentences on where f comes from, and on the role of any table."""
    text = "Here f is simulated."
    if get_f_source(*settings) == "given":
        text = "Here f is the function given as truth, and the noise is simulated."
    if any(map(has_table_inputs, settings)):
        text += " The table supplies the inputs, not f: this is not the error on its targets."
    return text


def describe_y(case: Case) -> str:
    """Return where the y of `case.observed` comes from."""
    has_targets = case.rows is not None and case.rows.y is not None
    return "from the table" if has_targets and not case.setting.has_truth else "simulated"


def has_table_inputs(setting: StoredSetting) -> bool:
    return setting["inputs"] not in DISTRIBUTIONS


def get_f_source(*settings: StoredSetting) -> str:
    """Return "given" if f is a user's function, and otherwise "simulated"."""
    return "given" if any(setting.get("truth_f") for setting in settings) else "simulated"


def format_estimator_label(label: str, data: xr.Dataset) -> str:
    """Return `label` with the estimator of `data`, unless that is ridge or is already named."""
    name = data.attrs.get("estimator", RIDGE.name)
    return label if name == RIDGE.name or name in label else f"{label}, {FILTERS[name].label}"


def _lacks_lam_star(data: xr.Dataset) -> bool:
    return bool(data.attrs["lam_star"] == 0 and data.lam.min() > 0)


def select_lam_star(data: xr.Dataset) -> xr.Dataset:
    """Return `data` at λ*, or at the smallest ridge if λ* = 0 is not among them."""
    return data.sel(lam=data.attrs["lam_star"], method="nearest")


def build_test_error_table(results: Sequence[TaskNumbers]) -> ex.Table:
    """Return each task's test error at λ*, with its MCSE and its test-input SE."""
    rows: list[list[ex.Cell]] = []
    for label, data in results:
        at_lam_star = select_lam_star(data)
        estimate = ex.Estimate(value=float(at_lam_star.estimate), mcse=float(at_lam_star.mcse))
        standard_error = format_number(float(at_lam_star.test_input_se), 2)
        name = format_estimator_label(label, data)
        if _lacks_lam_star(data):
            name += f" (at λ = {format_number(float(at_lam_star.lam))})"
        rows.append(
            [name, data.attrs["tested_on"], float(at_lam_star.exact), estimate, standard_error]
        )
    return ex.Table(
        caption="The test error against f at λ*, for each problem's one set of training inputs. "
        "The MCSE covers the replicates only. The test-input SE is a conservative standard error "
        "from sampling the test inputs; test_input_count sets their number. Neither covers the "
        "choice of training inputs, which a sweep over n averages over.",
        header=["Problem", "Test inputs", "Formula", "Simulated ± MCSE", "Test-input SE"],
        rows=rows,
    )


def describe_simulated_error(quantity: str, data: xr.Dataset) -> str:
    """Return a clause on the simulated and exact errors at λ*, with their standard errors."""
    at_lam_star = select_lam_star(data)
    estimate = ex.Estimate(value=float(at_lam_star.estimate), mcse=float(at_lam_star.mcse))
    text = (
        f"the {quantity.lower()} against f was {format_cell(estimate)} (MCSE), and the formula "
        f"gives {format_to_precision(float(at_lam_star.exact), estimate.mcse)}."
    )
    if "test_input_se" in data:
        standard_error = format_number(float(at_lam_star.test_input_se), 2)
        text += f" Both are means over {data.attrs['tested_on']}"
        is_sampled = at_lam_star.test_input_se > 0
        text += f", which adds a standard error of up to {standard_error}." if is_sampled else "."
    return text


def create_ridge_finding_builder(quantity: str) -> FindingBuilder:
    """Return `Claim.finding` for a claim that simulates the error `quantity` at each ridge."""

    def build_finding(tasks: list[xr.Dataset]) -> Finding:
        data = tasks[0]
        label, title = data.attrs["label"], format_estimator_label(data.attrs["label"], data)
        ridge = f"λ* = σ²/ρ² = {format_number(data.attrs['lam_star'])}"
        if _lacks_lam_star(data):
            ridge = f"λ = {format_number(float(data.lam.min()))}"
        error = describe_simulated_error(quantity, data)
        return Finding(
            "The error follows its formula",
            f"On “{title}”, at {ridge}, {error} {describe_f(data.attrs)}",
            build_risk_panel(f"The ridge ({title})", data, format_error_label(quantity)),
            "The mean squared error at each ridge λ, which penalises a rough fit; σ and ρ are the "
            "standard deviations of the noise and of the prior.",
            problem=label,
        )

    return FindingBuilder(RIDGE_TOPIC, {"exact", "estimate", "mcse"}, build_finding)


def build_size_panel(title: str, y_label: str, series: list[ex.Series]) -> ex.Panel:
    """Return a log-log panel of `series` against the sample size."""
    return ex.Panel(title=title, x_label="Sample size n", y_label=y_label, series=series, log="xy")
