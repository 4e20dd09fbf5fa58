"""Assembly of the results of all tasks into one tree. docs/results.md specifies the groups."""

import json
from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gpstudy.comparison.checks import FALSE_ALARM_RATE, Decision, combine_verdicts
from gpstudy.reporting.exhibits import Chapter
from gpstudy.reporting.outputs import RESULTS_FORMAT
from gpstudy.reporting.redaction import redact_source_paths
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.execution.planning import TaskPlan
from gpstudy.study.execution.rates import compute_rate_rows
from gpstudy.study.execution.task import Task, TaskFailure, get_versions
from gpstudy.study.experiments.claim import TaskNumbers
from gpstudy.study.experiments.incorrect_formulas import build_incorrect_formulas_chapter
from gpstudy.study.storage.results import FORMAT_VERSION
from gpstudy.study.storage.schema import compute_names_checksum
from gpstudy.study.storage.text_encoding import to_text_array
from gpstudy.study.storage.trees import build_tree

_CASE_DIMENSION = "_case"
# More curves than this cannot be told apart in one figure.
_MAX_SHOWN_SETTINGS = 6

type _TaskResults = list[tuple[Task, xr.DataTree]]


def assemble_results(
    plan: TaskPlan, results: dict[str, xr.DataTree | TaskFailure], command: str
) -> xr.DataTree:
    """Return the study's tree from the tasks' `results`, which are keyed by task identity."""
    groups: dict[str, xr.Dataset] = {}
    check_rows, task_rows = [], []
    finished = defaultdict[str, _TaskResults](list)
    failures: list[tuple[Task, TaskFailure]] = []
    group_names = _assign_group_names({_get_key(task): task.label for task in plan.tasks})
    for task in plan.tasks:
        result, name = results[task.identity], group_names[_get_key(task)]
        model = task.model.name if task.model else ""
        row = {"claim": task.claim, "problem": task.point.label, "model": model}
        setting = json.dumps(asdict(task.point.setting))
        task_rows.append(row | {"setting": setting, "seed": task.seed})
        check_rows += [row | decision for decision in _get_decisions(task, result)]
        if isinstance(result, TaskFailure):
            failures.append((task, result))
            continue
        finished[task.claim].append((task, result))
        task_path = f"/claims/{task.claim}/{name}"
        groups[task_path] = _get_numbers(result)
        if "trace" in result.children:
            groups |= _build_trace_groups(result.children["trace"], task_path, groups)

    task_by_claim = {task.claim: task for task in plan.tasks}
    for claim in task_by_claim:
        for name, data in _build_sweeps(finished[claim]).items():
            groups[f"/sweeps/{claim}/{name}"] = data
    if rates := compute_rate_rows([task for pairs in finished.values() for task, _ in pairs]):
        groups["/rates"] = _build_table(rates, "row")
    chapters = [_build_chapter(task, finished[claim]) for claim, task in task_by_claim.items()]
    chapters.append(build_incorrect_formulas_chapter())
    chapter_texts = {chapter.name: _serialize_chapter(chapter) for chapter in chapters}
    verdict = combine_verdicts(row["verdict"] for row in check_rows)
    groups["/"] = xr.Dataset(attrs=_build_root_attributes(plan, command, verdict, failures))
    groups["/checks"] = _build_table(check_rows, "check")
    groups["/tasks"] = _build_table(task_rows, "task")
    groups["/chapters"] = _build_text_table("json", "chapter", chapter_texts)
    tree = build_tree(groups | _build_source_groups(plan.tasks))
    tree.attrs["names_checksum"] = compute_names_checksum(tree)
    return tree


def _build_trace_groups(
    trace: xr.DataTree, task_path: str, taken_paths: Container[str]
) -> dict[str, xr.Dataset]:
    """Return the groups of `trace`, named as its task, and by its claim too if that is taken."""
    _, _, claim, name = task_path.split("/")
    path = f"/traces/{name}"
    if path in taken_paths:
        path += f" ({claim})"
    groups = {f"{path}/{group}": node.to_dataset() for group, node in trace.children.items()}
    return {path: xr.Dataset(attrs={"task": task_path})} | groups


def _build_source_groups(tasks: list[Task]) -> dict[str, xr.Dataset]:
    """Return `/models` and, if `tasks` run other user files, `/sources`, with paths redacted."""

    def redact_source(file: ModelFile) -> str:
        return redact_source_paths(file.source, [file.directory])

    models = dict.fromkeys(task.model for task in tasks if task.model)
    sources = {"spectral": ModelFile.find("spectral").source}
    sources |= {model.name: redact_source(model) for model in models}
    groups = {"/models": _build_text_table("source", "model", sources)}
    if files := dict.fromkeys(code.file for task in tasks for code in task.code if code.file):
        rows = [{"name": Path(file.path).name, "source": redact_source(file)} for file in files]
        groups["/sources"] = _build_table(rows, "file")
    return groups


def _get_key(task: Task) -> tuple[str, str, str]:
    """Return what identifies a task within a claim. Tasks of two problems can share a label."""
    return task.point.problem, task.point.label, task.label


def _assign_group_names[Key](labels: dict[Key, str]) -> dict[Key, str]:
    """Return a distinct DataTree name for each key: its label, numbered if that is taken."""
    keys_by_name: dict[str, Key] = {}
    for key, label in labels.items():
        stem = f"_{label}" if label in (".", "..") else _escape_surrogates(label).replace("/", "∕")
        name, number = stem, 1
        while name in keys_by_name:
            number += 1
            name = f"{stem} ({number})"
        keys_by_name[name] = key
    return {key: name for name, key in keys_by_name.items()}


def _get_decisions(task: Task, result: xr.DataTree | TaskFailure) -> list[dict[str, Any]]:
    if not isinstance(result, TaskFailure):
        return list(json.loads(result.attrs["decisions"]))
    values = asdict(task.point.setting)
    settings = ", ".join(f"{key} = {value}" for key, value in values.items() if value is not None)
    seeds = f"Study seed {task.study_seed}, task seed {task.seed}"
    note = f"{result.message}. Settings: {settings}. {seeds}."
    return [asdict(Decision("The task raised an error", "inconclusive", note=note))]


def _build_root_attributes(
    plan: TaskPlan, command: str, verdict: str, failures: list[tuple[Task, TaskFailure]]
) -> dict[str, Any]:
    attributes = {
        "format": RESULTS_FORMAT,
        "format_version": FORMAT_VERSION,
        "verdict": verdict,
        "seed": plan.study.seed,
        "study": json.dumps(plan.study.to_stored_dict(), ensure_ascii=False),
        "command": command,
        "notes": "\n".join(plan.notes),
        "false_alarm_rate": FALSE_ALARM_RATE,
        "crashed_tasks": len(failures),
        "versions": json.dumps(get_versions()),
        "fingerprint": plan.fingerprint,
        "created": datetime.now(UTC).isoformat(timespec="microseconds"),
    }
    for task, failure in failures:
        if failure.internal:
            message = f"{task.claim} on {task.label} raised {failure.message}"
            return attributes | {"internal_error": message}
    return attributes


def _build_chapter(claim_task: Task, finished: _TaskResults) -> Chapter:
    labels = list(dict.fromkeys(task.point.label for task, _ in finished))
    shown_labels = {
        labels[round(i)]
        for i in np.linspace(0, len(labels) - 1, min(_MAX_SHOWN_SETTINGS, len(labels)))
    }
    shown = [
        TaskNumbers(task.point.label, _get_numbers(tree))
        for task, tree in finished
        if task.point.label in shown_labels
    ]
    chapter = claim_task.load_definition().build_chapter(claim_task.claim, shown)
    if len(shown_labels) == len(labels):
        return chapter
    note = f" Shown for {len(shown_labels)} of the {len(labels)} settings."
    exhibits = [
        exhibit.model_copy(update={"caption": exhibit.caption + note})
        for exhibit in chapter.exhibits
    ]
    return chapter.model_copy(update={"exhibits": exhibits})


def _serialize_chapter(chapter: Chapter) -> str:
    return Chapter.model_validate(_escape_surrogates(chapter.model_dump())).model_dump_json()


def _build_sweeps(finished: _TaskResults) -> dict[str, xr.Dataset]:
    """Return one dataset per swept problem, by group name. Raw draws are omitted."""
    parts = defaultdict[str, _TaskResults](list)
    for task, tree in finished:
        if task.point.swept:
            parts[task.point.problem].append((task, tree))
    names = _assign_group_names({problem: problem for problem in parts})
    return {
        names[problem]: _build_sweep(pairs).assign_attrs(problem=_escape_surrogates(problem))
        for problem, pairs in parts.items()
    }


def _build_sweep(finished: _TaskResults) -> xr.Dataset:
    """Return the numbers and verdicts of one problem's tasks, on the grid of its swept values."""
    numbers, verdicts, swept_rows = [], [], []
    for task, tree in finished:
        numbers.append(_get_numbers(tree))
        verdicts.append(combine_verdicts(row["verdict"] for row in _get_decisions(task, tree)))
        swept_rows.append(task.point.swept | ({"model": task.model.name} if task.model else {}))
    swept = _build_table(swept_rows, _CASE_DIMENSION).variables
    cases = stack_numbers(numbers).assign(verdict=(_CASE_DIMENSION, verdicts)).assign_coords(swept)
    cases = cases.set_xindex(list(swept), xr.indexes.PandasMultiIndex)
    grid = cases.unstack(_CASE_DIMENSION, fill_value={"verdict": ""})
    return grid.assign(verdict=grid.verdict.astype(str)).transpose(*swept, ...)


def stack_numbers(numbers: list[xr.Dataset]) -> xr.Dataset:
    """Return the outer join of `xr.concat`, for the variables whose dimensions all have labels.

    xarray takes longer to align a small task's numbers than to store them.
    """
    task_labels = [
        {dim: data.variables[dim].values for dim in data.sizes if dim in data.variables}
        for data in numbers
    ]
    dims = dict.fromkeys(dim for labels_by_dim in task_labels for dim in labels_by_dim)
    labels = {
        dim: _merge_labels(
            [labels_by_dim[dim] for labels_by_dim in task_labels if dim in labels_by_dim]
        )
        for dim in dims
    }
    indexes = {dim: pd.Index(values) for dim, values in labels.items()}
    parts: dict[Hashable, list[tuple[tuple[np.ndarray, ...], Any]]] = {}
    for case_index, (data, labels_by_dim) in enumerate(zip(numbers, task_labels, strict=True)):
        positions = {
            dim: _find_positions(indexes[dim], values) for dim, values in labels_by_dim.items()
        }
        for name, variable in data.variables.items():
            if name not in labels_by_dim and labels_by_dim.keys() >= set(variable.dims):
                index = np.ix_([case_index], *(positions[dim] for dim in variable.dims))
                parts.setdefault(name, []).append((index, variable))
    variables = {}
    for name, pieces in parts.items():
        variable_dims = pieces[0][1].dims
        shape = (len(numbers), *(len(labels[dim]) for dim in variable_dims))
        dtype = np.result_type(*{variable.dtype for _, variable in pieces})
        if dtype.kind == "U" or sum(variable.size for _, variable in pieces) == np.prod(shape):
            values = np.zeros(shape, dtype)
        else:
            values = np.full(shape, np.nan, np.result_type(dtype, float))
        for index, variable in pieces:
            values[index] = variable.values
        variables[name] = ((_CASE_DIMENSION, *variable_dims), values)
    return xr.Dataset(variables, labels)


def _find_positions(index: pd.Index, labels: np.ndarray) -> np.ndarray:
    """Return the position of each of `labels` in `index`. Shared labels may have duplicates."""
    shared = np.array_equal(index, labels)
    return np.arange(len(labels)) if shared else np.asarray(index.get_indexer(labels))


def _merge_labels(labels: list[np.ndarray]) -> np.ndarray:
    """Return the union of `labels`: in their own order if all are equal, and otherwise sorted."""
    if all(np.array_equal(other, labels[0]) for other in labels):
        return labels[0]
    return np.unique(np.concatenate(labels))


def _get_numbers(result: xr.DataTree) -> xr.Dataset:
    numbers = result.children["numbers"].to_dataset(inherit=False)
    numbers.attrs = _escape_surrogates(numbers.attrs)
    return numbers


def _build_table(rows: list[dict[str, Any]], dimension: str) -> xr.Dataset:
    """Return one variable per key of `rows`. A row that lacks a key has NaN there."""
    variables = {}
    for name in dict.fromkeys(key for row in rows for key in row):
        values = _escape_surrogates([row.get(name, np.nan) for row in rows])
        is_text = all(isinstance(value, str) for value in values)
        variables[name] = (dimension, to_text_array(values) if is_text else np.array(values))
    return xr.Dataset(variables)


def _build_text_table(name: str, dimension: str, texts: dict[str, str]) -> xr.Dataset:
    texts = _escape_surrogates(texts)
    return xr.Dataset(
        {name: (dimension, np.array(list(texts.values()), dtype=object))}, {dimension: list(texts)}
    )


def _escape_surrogates(value: Any) -> Any:
    """Return JSON-like `value` with each lone surrogate in its text as a backslash escape.

    They come from file names that are not UTF-8, and pandas and pydantic reject them.
    """
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case list():
            return [_escape_surrogates(item) for item in value]
        case dict():
            return {_escape_surrogates(key): _escape_surrogates(v) for key, v in value.items()}
    return value
