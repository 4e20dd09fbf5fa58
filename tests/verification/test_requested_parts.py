"""A part that was requested and not checked makes the verdict inconclusive."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from gallery import X_NEW, N, X, Y, cov
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.verification.result import NOTES, Reason

LABELS = (Y > 0).astype(int)
PRIOR = gs.Problem(X, Matern(2), 1, None)


@pytest.fixture(scope="module")
def classifier():
    with pm.Model() as model:
        gp = pm.gp.Latent(cov_func=cov.Matern32(1, 2))
        pm.Bernoulli("y", logit_p=gp.prior("f", X), observed=LABELS)
        gp.conditional("f_test", X_NEW)
    return model


def list_requested_parts(result):
    return [name for name, part in result.details.items() if part.requested]


def test_prior_alone_passes(classifier):
    result = gs.verify(classifier, PRIOR)
    assert result.verdict == "pass"
    assert list_requested_parts(result) == ["prior"]


@pytest.mark.parametrize(
    ("name", "problem", "options"),
    [
        ("likelihood", PRIOR.replace(y=LABELS), {}),
        ("predictions", PRIOR, {"X_test": X_NEW}),
        (
            "trace",
            PRIOR,
            {"trace": xr.Dataset({"f": (("chain", "draw", "i"), np.ones((2, 9, N)))})},
        ),
    ],
)
def test_unchecked_argument_is_inconclusive(classifier, name, problem, options):
    result = gs.verify(classifier, problem, **options)
    assert result.verdict == "inconclusive"
    assert list_requested_parts(result) == ["prior", name]
    assert result.details[name].status == "not checked"
    assert result.details[name].reason is Reason.PRIOR_ONLY
    with pytest.raises(AssertionError, match=f"Requested but not checked: {name}"):
        gs.testing.assert_equivalent(classifier, problem, **options)


def test_failed_prior_outranks_unchecked_parts(classifier):
    assert gs.verify(classifier, PRIOR.replace(rho=2, y=LABELS)).verdict == "fail"


def test_counts_with_gaussian_noise_have_their_own_reason(classifier):
    result = gs.verify(classifier, PRIOR.replace(sigma=0.4, y=LABELS))
    assert result.verdict == "inconclusive"
    assert result.details["posterior"].reason is Reason.DISCRETE_DATA


def test_verdict_does_not_depend_on_message_text(classifier, monkeypatch):
    for reason in Reason:
        monkeypatch.setitem(NOTES, reason, "")
    assert gs.verify(classifier, PRIOR.replace(y=LABELS)).verdict == "inconclusive"


def test_every_reason_has_a_note():
    assert NOTES.keys() == set(Reason)
