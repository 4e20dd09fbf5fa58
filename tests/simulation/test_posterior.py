import arviz as az
import numpy as np
import pymc as pm
import pytest
from threadpoolctl import threadpool_limits

import gpstudy as gs
from gpstudy.simulation.draws import native
from gpstudy.simulation.draws.nuts import SamplingSchedule
from gpstudy.simulation.draws.posterior import Sampler, sample_model
from gpstudy.simulation.draws.prior import draw_prior


def test_one_compilation_serves_other_data_and_sizes(problem, monkeypatch):
    gs.sample_posterior(problem, draws=10)
    monkeypatch.setattr(
        native, "_compile_logp_callback", lambda form: pytest.fail("compiled again")
    )
    other = problem.replace(X=problem.X[:17], y=-problem.y[:17], sigma=0.11, rho=0.7)
    trace = gs.sample_posterior(other)
    assert gs.verify(trace, other).verdict == "pass"


def test_seed_determines_draws(problem):
    first, repeated, other = (
        gs.sample_posterior(problem, draws=20, seed=s)["posterior"] for s in (1, 1, 2)
    )
    assert first.equals(repeated)
    assert not first.equals(other)


def test_posterior_includes_transforms_data_containers_and_potentials():
    # The potential adds one more count of zero, so the posterior is Gamma(2 + 9, 1.5 + 4).
    with pm.Model(coords={"day": range(3)}) as model:
        rate = pm.Gamma("rate", 2, 1.5)
        pm.Poisson("counts", rate, observed=pm.Data("data", [2, 4, 3], dims="day"), dims="day")
        pm.Potential("unseen", -rate)
        pm.Normal("next", rate, 1, dims="day")
    trace = sample_model(model, ["rate", "next"], SamplingSchedule(), np.random.default_rng(0))
    errors = az.mcse(trace)
    for name in ("rate", "next"):
        assert (abs(trace["posterior"][name].mean(["chain", "draw"]) - 2) < 5 * errors[name]).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"y": None}, {}, "^y "),
        ({}, {"draws": 0}, "^draws "),
        ({}, {"model": "spectrl"}, "spectral"),
    ],
)
def test_invalid_argument_is_named_in_error(problem, changes, options, message):
    with pytest.raises(ValueError, match=message):
        gs.sample_posterior(problem.replace(**changes), **options)


def test_multivariate_normals_are_drawn_with_their_covariance():
    covariance, rng = np.array([[1.0, 0.8], [0.8, 4.0]]), np.random.default_rng(0)
    with pm.Model() as model:
        shift = pm.Normal("shift", 0, 3, shape=2)
        pm.MvNormal("x", shift + 5, covariance)
        pm.MvNormal("broken", np.zeros(2), covariance - 2 * np.eye(2))
    shift, x = draw_prior(model, ["shift", "x"], 40_000, rng)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (x - shift - 5).T)
    # A second moment of standard normals has a variance of at most 2.
    assert np.abs(whitened @ whitened.T / 40_000 - np.eye(2)).max() < 5 * np.sqrt(2 / 40_000)
    with pytest.raises(ValueError, match="not positive definite"):
        draw_prior(model, ["broken"], 1, rng)


def test_each_data_set_gets_its_own_posterior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, 100), 1, observed=np.zeros(1))
    means, schedule = [-30, 0, 30, 60], SamplingSchedule(50, 1, 100)
    with threadpool_limits(3):
        fits = Sampler(model, ["mean"]).sample_each(
            schedule, np.random.default_rng(0), [[np.array([mean], float)] for mean in means]
        )
        draws = np.array([fit.posterior["mean"][0] for fit in fits])
    assert np.abs(draws.T - means).max() < 6  # The posterior sd is 1.
