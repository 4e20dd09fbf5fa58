import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

from gpstudy.inference.hyperparameters import HyperparameterPrior


@pytest.fixture
def model():
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        pm.Normal("dependent", scale)
        pm.Normal("initialised", initval=7.0)
    return model


def test_override_propagates_and_other_initial_values_are_kept(model):
    priors = HyperparameterPrior(model, ["dependent", "initialised"])
    assert_allclose(priors.build_point({"scale": 3.0}), [np.log(3), 3, 7])


def test_override_leaves_the_model_unchanged(model):
    expected = model.initial_point(0)
    HyperparameterPrior(model, ["scale"]).build_point({"scale": 3.0})
    assert model.initial_point(0) == expected
