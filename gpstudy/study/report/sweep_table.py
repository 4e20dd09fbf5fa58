"""A study's numbers as one tidy table."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gpstudy.comparison.checks import combine_verdicts
from gpstudy.core.errors import InputError
from gpstudy.simulation.draws.traces import escape_node_name
from gpstudy.study.storage.schema import validate_results

# In the column `claim`, this marks the averages over designs, which get no verdict.
_RATE_CLAIM = "rate"
_LAST_COLUMNS = ["quantity", "value", "verdict"]
_PER_SIZE_COLUMNS = ["test_error", "test_error_mcse"]
_PER_CURVE_COLUMNS = [
    *("exponent", "exponent_low", "exponent_high"),
    *("early_exponent", "late_exponent", "predicted_exponent", "designs"),
]


def sweep_table(results: xr.DataTree) -> pd.DataFrame:
    """Return a study's summary values, one per row, without single replicates or draws.

    Parameters
    ----------
    results : DataTree
        What `run` or `load` returned.

    Returns
    -------
    DataFrame
        `problem`, `claim`, a column for each swept key and for each of the claims' own
        dimensions such as `lam`, and then `quantity`, `value` and the task's `verdict`. A column
        that does not apply to a row is missing there. Rows whose claim is "rate" hold a sweep
        over n averaged over designs, with its fitted and predicted exponents.

    Examples
    --------
    >>> import gpstudy as gs
    >>> results = gs.run({"claims": "spectral-bound", "problems": [{"n": [10, 20]}]})
    >>> table = gs.sweep_table(results)
    >>> table.query("quantity == 'predicted_exponent'").value.item()
    -0.75
    """
    if not isinstance(results, xr.DataTree):
        raise InputError(
            f"results: expected the DataTree from run or load, got {type(results).__name__}"
        )
    validate_results(results, "results")
    frames = [
        frame.assign(problem=problem, claim=claim)
        for problem, claim, data in _iterate_summaries(results)
        for frame in _melt_summary(data)
    ]
    frames += _melt_rates(read_rates(results))
    if not frames:
        return pd.DataFrame(columns=["problem", "claim", *_LAST_COLUMNS])
    table = pd.concat(frames, ignore_index=True)
    keys = [name for name in table if name not in ("problem", "claim", *_LAST_COLUMNS)]
    # Integer keys such as n get a nullable dtype, so that missing values do not make them floats.
    integer_keys = [
        key for key in keys if all(f[key].dtype.kind == "i" for f in frames if key in f)
    ]
    return table[["problem", "claim", *keys, *_LAST_COLUMNS]].astype(
        dict.fromkeys(integer_keys, "Int64")
    )


def read_sweeps(results: xr.DataTree) -> dict[str, dict[str, xr.Dataset]]:
    """Return the groups of `/sweeps`, by problem and then by claim."""
    sweeps: dict[str, dict[str, xr.Dataset]] = {}
    groups = results["sweeps"].children if "sweeps" in results.children else {}
    for claim, group in groups.items():
        for name, node in group.children.items():
            sweeps.setdefault(node.attrs.get("problem", name), {})[claim] = node.to_dataset()
    # Groups of 0.1.0 lack that attribute, and their name may be an escaped form of the problem's.
    tasks = results["claims"].leaves if groups and "claims" in results.children else ()
    problems = dict.fromkeys(str(node.attrs.get("problem")) for node in tasks)
    names = {escape_node_name(problem): problem for problem in problems if problem not in sweeps}
    return {names.get(name, name): claims for name, claims in sweeps.items()}


def read_rates(results: xr.DataTree) -> pd.DataFrame:
    """Return the rows of `/rates`. Results of 0.1.0, or with no sweep over n, have none."""
    if "rates" not in results.children:
        return pd.DataFrame(
            columns=["problem", "swept", "n", *_PER_SIZE_COLUMNS, *_PER_CURVE_COLUMNS]
        )
    return results["rates"].to_dataset().to_dataframe()


def _iterate_summaries(results: xr.DataTree) -> Iterator[tuple[str, str, xr.Dataset]]:
    """Yield each problem, claim and data, with a `verdict` over any swept keys."""
    swept = read_sweeps(results)
    for problem, claims in swept.items():
        yield from ((problem, claim, data) for claim, data in claims.items())
    checks = results["checks"].to_dataset().to_dataframe()
    verdicts = checks.groupby(["claim", "problem", "model"]).verdict
    for claim, group in results["claims"].children.items() if "claims" in results.children else []:
        for node in group.children.values():
            problem, model = node.attrs["problem"], node.attrs["model"]
            if problem not in swept:
                verdict = combine_verdicts(verdicts.get_group((claim, node.attrs["label"], model)))
                data = node.to_dataset().assign(verdict=verdict)
                yield problem, claim, data.assign_coords({"model": model} if model else {})


def _melt_summary(data: xr.Dataset) -> list[pd.DataFrame]:
    """Return a long frame per summary variable, or one of verdicts if there is none."""
    variables = {
        str(name): variable
        for name, variable in data.data_vars.items()
        if variable.dtype.kind in "fiub" and set(variable.dims) <= data.coords.keys()
    }
    has_run = data.verdict != ""
    if not variables:
        return [_melt_variable(xr.full_like(has_run, np.nan, float), has_run, data.verdict)]
    return [
        _melt_variable(variable, variable.notnull() & has_run, data.verdict).assign(quantity=name)
        for name, variable in variables.items()
    ]


def _melt_variable(
    variable: xr.DataArray, mask: xr.DataArray, verdict: xr.DataArray
) -> pd.DataFrame:
    """Return a row per true entry of `mask`, without expanding a sweep's NaN padding."""
    indices = np.argwhere(mask.transpose(*variable.dims).values)
    index = dict(zip(variable.dims, indices.T, strict=True))

    def select_values(array: xr.DataArray) -> np.ndarray:
        return np.broadcast_to(array.values[tuple(index[dim] for dim in array.dims)], len(indices))

    labels = {name: select_values(coordinate) for name, coordinate in variable.coords.items()}
    values = {
        "quantity": None,
        "value": select_values(variable).astype(float),
        "verdict": select_values(verdict),
    }
    return pd.DataFrame(labels | values)


def _melt_rates(rates: pd.DataFrame) -> list[pd.DataFrame]:
    frames = []
    for problem, rows in rates.groupby("problem", sort=False):
        swept_values: list[dict[str, Any]] = [json.loads(text) for text in rows.swept]
        keys = list(swept_values[0])
        wide = pd.concat([pd.DataFrame(swept_values), rows.reset_index(drop=True)], axis=1)
        per_size = wide.melt([*keys, "n"], _PER_SIZE_COLUMNS, "quantity")
        per_curve = wide.drop_duplicates("swept").melt(keys, _PER_CURVE_COLUMNS, "quantity")
        for frame in (per_size, per_curve):
            kept = frame.dropna(subset="value")
            frames.append(kept.assign(problem=problem, claim=_RATE_CLAIM, verdict=None))
    return frames
