"""A study's checks and settings as tables, and its verdicts as short text."""

import json
from typing import Any

import pandas as pd
import xarray as xr

from gpstudy.comparison.checks import combine_verdicts, get_verdict_rank
from gpstudy.reporting.text import format_count


def read_checks(results: xr.DataTree) -> pd.DataFrame:
    """Return one row per check. The column `location` names its problem and model."""
    checks = results["checks"].to_dataset().to_dataframe()
    return checks.assign(
        location=checks.problem + (", " + checks.model).where(checks.model != "", "")
    )


def read_settings(results: xr.DataTree) -> dict[str, dict[str, Any]]:
    """Return each problem's stored setting, by its label."""
    tasks = results["tasks"].dataset
    texts = dict(zip(tasks.problem.values.tolist(), tasks.setting.values.tolist(), strict=True))
    return {label: json.loads(text) for label, text in texts.items()}


def summarize_claims(checks: pd.DataFrame) -> pd.DataFrame:
    """Return one row per claim, failures first."""
    rows = [
        {
            "claim": claim,
            "verdict": combine_verdicts(group.verdict),
            "checks": format_verdict_counts(group),
        }
        for claim, group in checks.groupby("claim", sort=False)
    ]
    return sort_failures_first(pd.DataFrame(rows))


def sort_failures_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values(
        "verdict", key=lambda column: column.map(get_verdict_rank), kind="stable"
    )


def format_verdict_counts(checks: pd.DataFrame) -> str:
    words = {"fail": "failed", "inconclusive": "inconclusive", "pass": "passed"}
    counts = checks.verdict.value_counts()
    return ", ".join(f"{counts[key]} {word}" for key, word in words.items() if key in counts)


def format_headline(checks: pd.DataFrame) -> str:
    scope = (
        f"{format_count(len(checks), 'check')} of {format_count(checks.claim.nunique(), 'claim')}"
    )
    if combine_verdicts(checks.verdict) == "pass":
        return f"All {scope} passed, and each rejected a wrong variant of its claim."
    return f"Of {scope}: {format_verdict_counts(checks)}."
