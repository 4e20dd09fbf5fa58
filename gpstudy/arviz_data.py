"""`gs.to_arviz`, which converts losses and traces to the groups and dimensions of ArviZ."""

import json
import warnings

import numpy as np
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.core.validation import validate_integer
from gpstudy.simulation.draws.traces import (
    build_data_groups,
    compute_normal_log_likelihood,
    get_noise_sd,
    split_replicates,
)
from gpstudy.simulation.loading import list_built_in_models


def to_arviz(result: xr.Dataset | xr.DataTree, seed: int = 0) -> xr.DataTree:
    """Convert Monte Carlo losses or a trace to a DataTree that suits ArviZ's defaults.

    Parameters
    ----------
    result : Dataset or DataTree
        What `simulate_risk` or `sample_posterior` returned, or one task of a study's results:
        `results["claims/CLAIM/LABEL"]` or `results["traces/LABEL"]`. It is not modified.
    seed : int
        Fixes the noise in the posterior predictive draws.

    Returns
    -------
    DataTree
        Losses are `posterior/loss` over (chain, draw, lam), with `exact` and the other summaries
        in `constant_data`. A trace gains `y` over (chain, draw, point) in `log_likelihood` and
        in `posterior_predictive`.

    Warns
    -----
    UserWarning
        If a trace does not determine the likelihood of each row. It then lacks those two groups.

    Examples
    --------
    >>> import arviz as az, gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> list(az.summary(gs.to_arviz(gs.simulate_risk(problem, [0.1, 1]))).index)
    ['loss[0.1]', 'loss[1.0]']
    >>> gs.to_arviz(gs.sample_posterior(problem, draws=100))["log_likelihood"]["y"].shape
    (4, 100, 3)
    """
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    if not isinstance(result, xr.Dataset | xr.DataTree):
        raise InputError(
            "result: expected the result of simulate_risk or sample_posterior, or a task of "
            f"gs.load, got a {type(result).__name__}"
        )
    if isinstance(result, xr.DataTree) and (trace := _find_trace(result)) is not None:
        return _convert_trace(trace, rng)
    if "replicate" not in result.dims:
        raise InputError(_describe_missing_draws(result))
    data = result.to_dataset() if isinstance(result, xr.DataTree) else result
    groups = {"posterior": split_replicates(data), "constant_data": data.drop_dims("replicate")}
    return xr.DataTree.from_dict(groups)


def _find_trace(node: xr.DataTree) -> xr.DataTree | None:
    """Return `node` if it is a trace, or else the stored trace of the task `node`, if any."""
    if "posterior" in node.children:
        return node
    traces = node.root["traces"].children.values() if "traces" in node.root.children else ()
    return next((trace for trace in traces if _get_task_path(trace) == node.path), None)


def _get_task_path(trace: xr.DataTree) -> str:
    """Return the path of the task that sampled `trace`. Older files lack the attribute."""
    return str(trace.attrs.get("task", f"/claims/equivalence/{trace.name}"))


def _convert_trace(trace: xr.DataTree, rng: np.random.Generator) -> xr.DataTree:
    groups = {name: node.to_dataset() for name, node in trace.children.items()}
    if "observed_data" not in groups:
        groups |= _recover_data_groups(trace)
    if "log_likelihood" in groups or "f" not in groups["posterior"]:
        return xr.DataTree.from_dict(groups)
    posterior = groups["posterior"]
    noise_sd = get_noise_sd(posterior, groups.get("constant_data", xr.Dataset()))
    if noise_sd is None:
        warnings.warn(
            "The trace does not record its model's noise, so the result has no log_likelihood or "
            "posterior_predictive. Sample it again with this version of gpstudy, from a model that "
            "observes y row by row or names the standard deviation of its normal noise `sigma`.",
            stacklevel=3,
        )
        return xr.DataTree.from_dict(groups)
    f, y = posterior["f"], groups["observed_data"]["y"]
    predictive = f + noise_sd * f.copy(data=rng.standard_normal(f.shape))
    groups["log_likelihood"] = xr.Dataset({"y": compute_normal_log_likelihood(y, f, noise_sd)})
    groups.setdefault("posterior_predictive", xr.Dataset({"y": predictive}))
    return xr.DataTree.from_dict(groups)


def _recover_data_groups(trace: xr.DataTree) -> dict[str, xr.Dataset]:
    """Return the data of a trace that was stored without them, from its `equivalence` task."""
    results, path = trace.root, f"/claims/equivalence/{trace.name}"
    if _get_task_path(trace) != path or path not in results.groups:
        return {}
    task = results[path].to_dataset()
    n, X, model = trace["posterior"].sizes["point"], task["X"].values, task.attrs["model"]
    groups = build_data_groups(X[:n], task["y"].values[:n], X[n:] if len(X) > n else None)
    # The study lists a user's model with its suffix, so it cannot pass for a built-in one.
    listed_models = json.loads(results.attrs["study"]).get("models", [model])
    is_built_in = model in list_built_in_models() and model in listed_models
    # These traces have no draws of the σ of `hierarchical`.
    if is_built_in and model != "hierarchical":
        groups["constant_data"]["noise_sd"] = ("point", np.full(n, task.attrs["sigma"]))
    return groups


def _describe_missing_draws(result: xr.Dataset | xr.DataTree) -> str:
    """Return the error message for `result`, with a task of the same study that has draws."""
    expected = "result: expected losses over `replicate` or a `posterior` group"
    if not isinstance(result, xr.DataTree):
        return f"{expected}, got a Dataset over {list(result.dims)}"
    message = f"{expected}, got the group {result.path!r}, which has neither"
    for node in [*result.subtree, *result.root.subtree]:
        if "replicate" in node.dims or "posterior" in node.children:
            return f"{message}. Pass one task, such as results[{node.path[1:]!r}]"
    return message
