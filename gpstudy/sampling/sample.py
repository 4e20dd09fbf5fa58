"""`gs.sample_model`: the collapsed sampler, with `pm.sample` as its fallback."""

import logging
import warnings
from typing import cast

import numpy as np
import pymc as pm
import pytensor
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import validate_integer
from gpstudy.inference.collapsed_density import SamplingError
from gpstudy.inference.collapsed_sampler import count_proposals
from gpstudy.reporting.terminal import show_progress
from gpstudy.sampling.collapse import ModelSampler
from gpstudy.sampling.trace import build_trace, list_chain_problems
from gpstudy.simulation.graph.batches import get_error_summary

_log = logging.getLogger(__name__)


def sample_model(
    model: pm.Model | None = None, draws: int = 1000, chains: int = 4, seed: int = 0
) -> xr.DataTree:
    """Sample the posterior of a PyMC model, with its Gaussian latent variables integrated out.

    If that does not apply or fails a diagnostic, `pm.sample` samples the whole model, and a
    `UserWarning` reports any problem with its chains.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model of the enclosing `with` block. It is not modified.
    draws, chains, seed : int
        The length and number of the chains, and the random seed.

    Returns
    -------
    DataTree
        As from `pm.sample`. `attrs["method"]` is "collapsed", "collapsed-laplace", "nuts" or
        "compound", `attrs["reason"]` says why, and `attrs["warning"]` is any warning, or "".

    Examples
    --------
    >>> import gpstudy as gs, numpy as np, pymc as pm
    >>> with pm.Model():
    ...     gp = pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, ls=0.5))
    ...     f = gp.prior("f", np.array([[0.0], [0.5], [1.0]]))
    ...     y = pm.Normal("y", f, 0.3, observed=[1.0, 2.0, 0.0])
    ...     trace = gs.sample_model(draws=100)
    >>> trace.attrs["method"], trace["posterior"]["f"].shape
    ('collapsed', (4, 100, 3))
    """
    if model is None:
        model = cast(pm.Model | None, pm.Model.get_context(error_if_none=False))
    if not isinstance(model, pm.Model):
        raise InputError(
            "model must be a pm.Model, or be omitted inside `with pm.Model()`, "
            f"got {type(model).__name__}"
        )
    draws, chains = validate_integer("draws", draws), validate_integer("chains", chains)
    seed = validate_integer("seed", seed, 0)
    if not model.free_RVs:
        raise InputError("model must have a free variable to sample, got none")

    rng = np.random.default_rng(seed)
    sampler = ModelSampler(model, rng)
    try:
        with (
            show_progress("Sampling", count_proposals(draws * chains)) as report_progress,
            limit_blas_threads(),
            np.errstate(all="ignore"),
            # PyTensor otherwise records a stack trace for each node of the graphs that are built.
            pytensor.config.change_flags(traceback__limit=0),
        ):
            sampled = sampler.sample_draws(draws * chains, report_progress)
            trace = build_trace(model, sampled, chains, rng)
    except SamplingError as error:
        reason = str(error)
    except Exception as error:
        # PyMC may sample a graph that the analysis cannot process, or else reports the cause.
        _log.debug("The collapsed sampler failed", exc_info=True)
        reason = f"the collapsed sampler raised {type(error).__name__}: {get_error_summary(error)}"
    else:
        trace.attrs.update(sampled.attributes, warning="")
        return trace
    return _sample_whole_model(model, draws, chains, seed, reason, sampler.mode_count)


def _sample_whole_model(
    model: pm.Model, draws: int, chains: int, seed: int, reason: str, mode_count: int
) -> xr.DataTree:
    """Run `pm.sample`, and record `reason` and any problem with the chains."""
    is_continuous = not model.discrete_value_vars
    _log.warning("Sampling the whole model with pm.sample, because %s.", reason)
    trace: xr.DataTree = pm.sample(
        draws,
        chains=chains,
        random_seed=seed,
        model=model,
        nuts_sampler="nutpie" if is_continuous else "pymc",
        compute_convergence_checks=False,
    )
    problems = list_chain_problems(trace, [str(rv.name) for rv in model.free_RVs])
    if mode_count > 1:
        problems.append("the posterior has several modes, which the chains may not all visit")
    warning = (
        f"The draws may not represent the posterior: {'; '.join(problems)}." if problems else ""
    )
    method = "nuts" if is_continuous else "compound"
    trace.attrs.update(method=method, reason=reason, warning=warning)
    if warning:
        warnings.warn(warning, UserWarning, stacklevel=3)
    return trace
