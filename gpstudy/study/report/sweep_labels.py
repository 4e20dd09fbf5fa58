"""The selection and labelling of a sweep's settings, for its plots and tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from gpstudy.study.experiments.claim import Claim
from gpstudy.study.settings.sweeps import format_setting_value

MAX_LINE_COUNT = 6

type Settings = list[dict[str, Any]]


def select_settings(settings: Mapping[str, dict[str, Any]], problem: str) -> Settings:
    """Return the settings of the swept `problem`, from all settings by label."""
    return [setting for label, setting in settings.items() if label.startswith(f"{problem}: ")]


def select_leading_claims(
    claims: Mapping[str, xr.Dataset], definitions: Mapping[str, Claim]
) -> dict[str, xr.Dataset]:
    """Return those of one sweep's `claims` that are shown before its rate in n."""
    metrics = {name: definitions[name].sweep_metric for name in claims if name in definitions}
    return {
        name: claims[name]
        for name, metric in metrics.items()
        if metric and metric.leads_size_sweep and "n" in claims[name].verdict.dims
    }


def format_setting_label(values: Mapping[Any, Any]) -> str:
    """Return a label such as "rbf, σ = 0.3"."""
    return ", ".join(_format_value_label(key, value) for key, value in values.items())


def _format_value_label(key: str, value: Any) -> str:
    if key == "lam":
        return f"λ = {value:g}"
    return str(value) if key == "model" else format_setting_value(key, value)


def select_spaced_indices(count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `count`, including both ends."""
    return sorted({round(i) for i in np.linspace(0, count - 1, min(count, max_count))})
