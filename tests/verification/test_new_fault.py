"""One entry in `FAULTS` is enough for a fault to be diagnosed."""

import numpy as np
import pymc as pm
import pytest
from gallery import X_NEW, X, Y, cov
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.verification.diagnosis.faults import FAULTS, Fault

PROBLEM = gs.Problem(X, Matern(2), 2, 0.4, Y)


@pytest.fixture
def register_fault():
    count = len(FAULTS)
    yield FAULTS.append
    del FAULTS[count:]


def build_model(sigma=0.4, X_test=X_NEW, y=Y):
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=4 * cov.Matern32(1, 2))
        gp.marginal_likelihood("y", X, y, sigma)
        gp.conditional("f_test", X_test)
    return model


def test_new_fault_in_the_likelihood_is_diagnosed(register_fault):
    model = build_model(sigma=0.4**-2)
    assert gs.verify(model, PROBLEM).cause is None
    register_fault(
        Fault("precision", "noise", "Pass σ.", lambda v, _: [v.replace_fields(sigma=v.sigma**-2)])
    )
    result = gs.verify(model, PROBLEM)
    assert result.cause == "precision"
    assert "Pass σ." in result.diagnosis


def test_new_fault_in_the_predictions_is_diagnosed(register_fault):
    def list_variants(stated, observed):
        return (
            []
            if stated.new_inputs is None
            else [stated.replace_fields(new_inputs=stated.new_inputs / 2)]
        )

    register_fault(Fault("halved", "predictions", "", list_variants, affects_predictions=True))
    assert gs.verify(build_model(X_test=X_NEW / 2), PROBLEM, X_test=X_NEW).cause == "halved"


def test_new_fault_in_a_model_that_cannot_be_evaluated_is_diagnosed(register_fault):
    register_fault(Fault("non-finite", "noise", "", is_evident=lambda facts: facts.is_non_finite))
    assert gs.verify(build_model(sigma=np.nan), PROBLEM).cause == "non-finite"


def test_new_hint_is_offered_when_no_cause_fits(register_fault):
    register_fault(Fault("units", "noise", "Check the units.", is_suspected=lambda facts: True))
    assert "Check the units." in gs.verify(build_model(sigma=0.57), PROBLEM).diagnosis
