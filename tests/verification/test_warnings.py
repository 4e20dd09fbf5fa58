"""Each warning of `describe` appears for its fault, and not for the corrected model."""

import numpy as np
import pymc as pm
import pytest
from gallery import MODELS, X3, Y3, X, Y, cov
from scipy.spatial.distance import cdist

import gpstudy as gs

DISTANCES = cdist(X3, X3)


def list_codes(model, inputs=X):
    return [warning.code for warning in gs.describe(model, inputs).warnings]


@pytest.mark.parametrize("uses_other_gp", [False, True])
def test_function_that_likelihood_ignores_is_reported(uses_other_gp):
    with pm.Model() as model:
        pm.gp.Latent(cov_func=cov.Matern52(1, 2.0)).prior("f", X)
        mean = pm.gp.Latent(cov_func=cov.Matern32(1, 1.0)).prior("g", X) if uses_other_gp else 0
        pm.Normal("y", pm.Normal("a") + mean, 0.4, observed=Y)
    assert list_codes(model) == ["latent-unused"]


@pytest.mark.parametrize("inputs", [X3, DISTANCES], ids=["coordinates", "distances"])
def test_distance_matrix_as_inputs_is_reported(inputs):
    assert list_codes(MODELS["bernoulli"].build(True)[0], inputs) == ["distances-as-inputs"]


def test_kernel_of_distances_has_no_warning():
    with pm.Model() as model:
        pm.MvNormal("y", 0, np.exp(-(DISTANCES**2) / 8) + 0.1 * np.eye(len(Y3)), observed=Y3)
    description = gs.describe(model, DISTANCES)
    assert description.warnings == []


@pytest.mark.parametrize(("scale", "expected"), [(1e-3, ["jitter"]), (1.0, [])])
def test_jitter_is_compared_with_posterior_noise(scale, expected):
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=4 * scale**2 * cov.Matern52(1, 2.0))
        gp.marginal_likelihood("y", X, scale * Y, pm.HalfNormal("sigma"))
    assert list_codes(model) == expected


@pytest.mark.parametrize(("frequency", "expected"), [(4.0, ["hsgp"]), (0.5, [])])
def test_hsgp_is_assessed_at_posterior_lengths(frequency, expected):
    inputs = np.linspace(0, 10, 60)[:, None]
    with pm.Model() as model:
        kernel = cov.ExpQuad(1, pm.LogNormal("ell", 0.7, 0.4))
        f = pm.gp.HSGP([40], c=3.5, cov_func=kernel).prior("f", inputs)
        pm.Normal("y", f, 0.2, observed=np.sin(frequency * 0.8 * inputs[:, 0]))
    assert list_codes(model, inputs) == expected


def test_basis_that_set_data_recentres_is_reported():
    assert list_codes(MODELS["linearized_with_new_data"].build(True)[0]) == ["basis-recentred"]


@pytest.mark.parametrize(
    ("rate", "phrase"), [(4e4, "below the inputs' spacing"), (4e-4, "beyond the inputs' range")]
)
def test_length_prior_in_other_units_is_reported(rate, phrase):
    with pm.Model() as model:
        kernel = cov.ExpQuad(1, pm.Gamma("ell", 4, rate))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X, Y, 0.4)
    (warning,) = gs.describe(model, X).warnings
    assert warning.code == "lengthscale-prior"
    assert phrase in warning.message
