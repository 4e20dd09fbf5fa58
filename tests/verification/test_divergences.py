"""Draws are compared whatever the sampler reports."""

import numpy as np
import pytest
import xarray as xr
from test_traces import FIXED, sample_posterior_f

import gpstudy as gs
from gpstudy.verification.result import Reason


def build_trace(shift, divergence_count):
    f = sample_posterior_f(FIXED, np.random.default_rng(0), (4, 500)) + shift
    diverging = np.arange(2000).reshape(4, 500) < divergence_count
    groups = {
        "posterior": xr.Dataset({"f": (("chain", "draw", "row"), f)}),
        "sample_stats": xr.Dataset({"diverging": (("chain", "draw"), diverging)}),
    }
    return xr.DataTree.from_dict(groups)


@pytest.mark.parametrize(
    ("shift", "divergence_count", "verdict"),
    [(0, 1, "pass"), (0, 200, "pass"), (0, 201, "inconclusive"), (5, 1, "fail"), (1, 900, "fail")],
)
def test_divergences_are_counted_and_block_only_a_pass(shift, divergence_count, verdict):
    result = gs.verify(build_trace(shift, divergence_count), FIXED)
    assert result.verdict == verdict
    assert result.divergences == divergence_count
    assert f"{divergence_count} divergence" in result.diagnosis


def test_many_divergences_leave_draws_needed_unset():
    result = gs.verify(build_trace(0, 900), FIXED)
    assert result.details["trace"].reason is Reason.TOO_MANY_DIVERGENCES
    assert result.draws_needed is None


@pytest.mark.parametrize(
    ("chain_shifts", "verdict"),
    [
        ([0, 0, 0, 5], "inconclusive"),
        ([0.3, 0.3, 0.3, 0.6], "inconclusive"),
        ([5, 5, 5, 6], "fail"),
    ],
)
def test_unmixed_chains_fail_only_if_all_are_far(chain_shifts, verdict):
    trace = build_trace(np.reshape(chain_shifts, (4, 1, 1)), 0)
    assert gs.verify(trace, FIXED).verdict == verdict
