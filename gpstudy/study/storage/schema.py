"""Validation of results against format 1, so that a later error is not caused by a corrupt file."""

import json
from collections.abc import Iterator

import xarray as xr
from pydantic import ValidationError

from gpstudy.comparison.checks import VERDICT_ORDER
from gpstudy.core.errors import InputError
from gpstudy.core.hashing import compute_checksum
from gpstudy.reporting.exhibits import Chapter

_ATTRIBUTES = ["verdict", "command", "notes", "false_alarm_rate", "crashed_tasks", "fingerprint"]
_COLUMNS = {
    "checks": [
        *("claim", "problem", "model", "name", "verdict", "note", "estimate", "relation"),
        *("exact", "where", "mcse", "detectable", "control", "control_rejected"),
    ],
    "chapters": ["json"],
    "tasks": ["problem", "setting"],
}
_STUDY_KEYS = ["seed", "replicates", "draws", "chains", "designs"]
_SETTING_KEYS = ["kernel", "inputs", "n", "rho", "sigma", "lengthscale", "alpha"]


def validate_results(results: xr.DataTree, name: str) -> None:
    """Raise InputError if `results`, called `name` in the message, violate format 1."""
    if missing := _COLUMNS.keys() - results.children.keys():
        raise InputError(f"{name} is incomplete: it lacks the group {min(missing)}")
    if defect := next(_find_defects(results), None):
        raise InputError(f"{name} is damaged: {defect}")


def compute_names_checksum(results: xr.DataTree) -> str:
    """Return a hash of the group, variable and root attribute names, to detect edits."""
    groups = {node.path: node.data_vars for node in results.subtree}
    variables = [f"{path}/{name}" for path, names in groups.items() for name in names]
    attributes = results.attrs.keys() - {"names_checksum"}
    return compute_checksum(sorted(groups), sorted(variables), sorted(map(str, attributes)))


def _find_defects(results: xr.DataTree) -> Iterator[str]:
    """Yield the defects of `results`. Consume only the first: later checks assume it is absent."""
    for key in _ATTRIBUTES:
        if key not in results.attrs:
            yield f"it lacks the attribute {key}"
    for key, required_keys in {"study": _STUDY_KEYS, "versions": []}.items():
        if not _has_json_keys(results.attrs.get(key), required_keys):
            yield f"its attribute {key} cannot be read"
    for group, columns in _COLUMNS.items():
        for column in columns:
            if column not in results[group].variables:
                yield f"/{group} lacks {column}"
    if not set(results["checks"].dataset.verdict.values.flat) <= set(VERDICT_ORDER):
        yield "/checks holds an unknown verdict"
    settings = results["tasks"].dataset.setting.values.flat
    if not all(_has_json_keys(text, _SETTING_KEYS) for text in settings):
        yield "a setting in /tasks cannot be read"
    for text in results["chapters"].dataset.json.values.flat:
        try:
            Chapter.model_validate_json(text)
        except ValidationError:
            yield "a chapter cannot be read"
    if "traces" in results.children:
        for label, trace in results["traces"].children.items():
            if "posterior" not in trace.children or "f" not in trace["posterior"].variables:
                yield f"the trace {label} lacks the draws of f"


def _has_json_keys(text: object, keys: list[str]) -> bool:
    try:
        value = json.loads(str(text))
    except json.JSONDecodeError:
        return False
    return isinstance(value, dict) and all(key in value for key in keys)
