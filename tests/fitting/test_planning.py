"""`gs.plan`: its forecast, its noise bounds and its backtest."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.gaussian_process.kernels import DotProduct, Matern

import gpstudy as gs
from gpstudy.fitting.planning import forecast
from gpstudy.fitting.planning.curve_shape import CurveShape, estimate_exponents, estimate_shape
from gpstudy.fitting.planning.pilot import Pilot, estimate_aliasing

FIXED_MODEL = gs.KernelRidge("matern32", 0.3, rho=1, sigma=0.1)
# A given kernel and lengthscale skip model selection in every fold of every half.
SMOOTH_MODEL = gs.KernelRidge("matern52", 0.5)


def build_backtest(measured):
    edges = {"lower": 0.9, "rmse": 1.0, "upper": 1.1}
    bands = xr.Dataset({name: ("split", [edge] * 4) for name, edge in edges.items()})
    return bands.assign(measured=measured, n_from=20, n_to=40)


@pytest.fixture
def passing_backtest(monkeypatch):
    """Replace the backtest, which takes two thirds of a plan's time."""
    monkeypatch.setattr(forecast, "run_backtest", lambda *_: build_backtest(1))


@pytest.fixture(scope="module")
def gp_sample():
    """A GP's draw on 1,000 inputs, and the true expected RMSE at each size."""
    rng = np.random.default_rng(0)
    problem = gs.Problem(rng.uniform(size=(1000, 2)), Matern(0.3, nu=1.5), 1, 0.1)
    truth = np.sqrt(0.01 + gs.learning_curve(problem, rng.uniform(size=(2000, 2))).risk)
    return problem.X, gs.sample_prior(problem).y.values[0], truth


@pytest.fixture(scope="module")
def gp_plan(gp_sample):
    X, y, _ = gp_sample
    return gs.plan(X[:100], y[:100], at=[400], target_rmse=0.25, model=gs.KernelRidge("matern32"))


def test_band_contains_the_true_curve(gp_sample, gp_plan):
    band = gp_plan.forecast
    assert band.lower < gp_sample[2].sel(n=400) < band.upper
    assert band.upper < 3 * band.lower
    assert gp_plan.noise_band[0] < 0.1 < gp_plan.noise_band[1]
    assert gp_plan.backtest.sizes["split"] == 4


def test_budget_meets_its_target_when_the_rows_are_added(gp_sample, gp_plan):
    X, y, _ = gp_sample
    min_size, budget = gp_plan.n_needed_band
    assert gp_plan.reach == "reached"
    assert min_size <= gp_plan.n_needed <= budget <= 700
    fit = gs.KernelRidge("matern32").fit(X[:budget], y[:budget])
    assert np.sqrt(np.mean((fit.predict(X[700:]) - y[700:]) ** 2)) < 0.25


def test_headline_starts_with_the_required_size_and_its_range(gp_plan):
    min_size, budget = gp_plan.n_needed_band
    expected = f"needs about {gp_plan.n_needed} rows (90% range: {min_size} to {budget})."
    assert gs.report(gp_plan).headline == f"An RMSE of 0.25 {expected}"


@pytest.mark.parametrize(
    ("relative_target", "expected_text"),
    [(0.99, "is unknown"), (1.01, "40 rows probably reach it")],
)
def test_target_near_the_present_error_has_a_size_and_a_next_step(
    relative_target, expected_text, passing_backtest
):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=40)
    y = np.sin(4 * x) + 0.3 * rng.normal(size=40)
    present_rmse = SMOOTH_MODEL.fit(x[:, None], y).cv_rmse_
    plan = gs.plan(x, y, target_rmse=relative_target * present_rmse, model=SMOOTH_MODEL)
    report = gs.report(plan)
    assert plan.forecast.rmse.sel(n=40).item() == pytest.approx(present_rmse)
    assert f"needs about {plan.n_needed} rows" in report.headline
    assert expected_text in report.headline
    assert "plan again with" in report.headline
    assert "That limit exceeds the present" in " ".join(report.notes)


@pytest.mark.parametrize("beta", [2, 5])
def test_exponents_of_a_power_law_problem_are_recovered(beta):
    n, alpha, rng = 300, 3, np.random.default_rng(0)
    ranks = np.arange(1.0, n + 1)
    vectors = np.linalg.qr(rng.normal(size=(n, n)))[0]
    y = vectors @ (ranks ** (-beta / 2) + 100 ** (-beta / 2) * rng.normal(size=n))
    problem = gs.Problem(vectors * ranks ** (-alpha / 2), DotProduct(0), 1, None, y)
    estimated_alpha, estimated_beta = estimate_exponents(problem, 100.0**-alpha)
    assert estimated_alpha == pytest.approx(alpha)
    # The grid of β/α has steps of 15%.
    assert estimated_beta == pytest.approx(beta, rel=0.15)


def test_shape_follows_the_labels_and_not_only_the_prior(gp_sample):
    X, y, truth = gp_sample

    def estimate_remaining_error(targets):
        fit = FIXED_MODEL.fit(X[:200], targets).assessment_.fit
        mse = np.mean(fit.loo.residual**2)
        shape = estimate_shape(fit.posterior, X[:200], np.arange(200), np.array([800]), mse)
        return np.sqrt(1 - shape.reducible_fraction * (1 - shape.decay.item()))

    # The RMSE of 200 rows, which sets the slope, has a standard error of 5%.
    expected = (truth.sel(n=800) / truth.sel(n=200)).item()
    assert estimate_remaining_error(y[:200]) == pytest.approx(expected, rel=0.1)

    def compute_noise_rmse(n):
        kernel = Matern(0.3, nu=1.5)
        weights = np.linalg.solve(kernel(X[:n]) + 0.01 * np.eye(n), kernel(X[:n], X[800:]))
        return np.sqrt(1 + np.square(weights).sum(axis=0).mean())

    noise = np.random.default_rng(0).normal(size=200)
    expected = compute_noise_rmse(800) / compute_noise_rmse(200)
    assert estimate_remaining_error(noise) == pytest.approx(expected, rel=0.1)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    fraction=st.floats(0, 1),
    tuning_fraction=st.floats(0, 0.99),
    aliasing=st.floats(0, 1),
    dof=st.floats(2, 50),
    variance=st.floats(0.1, 1e6),
    known_noise=st.none() | st.floats(0.01, 2),
)
def test_edges_are_ordered_at_every_size(
    fraction, tuning_fraction, aliasing, dof, variance, known_noise
):
    sizes = np.array([1, 25, 50, 200, 800, 10**6])
    shape = CurveShape(fraction, (sizes / 50) ** -0.7)
    pilot = Pilot(50, sizes, 1.0, variance, 50, dof, tuning_fraction, shape, aliasing)
    band = forecast.forecast_pilot(pilot, known_noise).band
    assert (band.lower <= band.rmse).all()
    assert (band.rmse <= band.upper).all()


def test_upper_edge_is_not_extrapolated_past_sixteen_times_the_pilot(gp_plan):
    assert gp_plan.supported_rmse == gp_plan.curve.upper.sel(n=1600)
    assert gp_plan.supported_rmse < gp_plan.curve.upper.sel(n=400)


def test_given_sigma_is_the_limit_of_every_edge(gp_sample, passing_backtest):
    X, y, truth = gp_sample
    plan = gs.plan(X[:100], y[:100], at=[400], model=FIXED_MODEL)
    assert plan.forecast.lower < truth.sel(n=400) < plan.forecast.upper
    assert plan.supported_rmse == pytest.approx(0.1, rel=0.01)
    assert plan.noise_band == (0.1, 0.1)


def test_without_targets_more_inputs_narrow_the_band(gp_sample):
    X, _, truth = gp_sample
    few = gs.plan(X[:200], at=[800], model=FIXED_MODEL).forecast
    many = gs.plan(X[:200], at=[800], model=FIXED_MODEL, inputs=X[200:]).forecast
    assert few.lower < truth.sel(n=800) < few.upper
    assert many.upper - many.lower < (few.upper - few.lower) / 10
    # Two designs of 800 random inputs differ by about a percent.
    assert many.rmse.item() == pytest.approx(truth.sel(n=800).item(), rel=0.03)


def test_the_size_needed_is_where_the_forecast_meets_the_target(gp_sample):
    X = gp_sample[0][:200]
    needed = gs.plan(X, model=FIXED_MODEL, target_rmse=0.12).n_needed
    assert gs.plan(X, model=FIXED_MODEL, at=[needed]).forecast.rmse.item() == pytest.approx(
        0.12, rel=1e-3
    )
    below_floor = gs.plan(X, model=FIXED_MODEL, target_rmse=0.099)
    assert below_floor.n_needed is None
    assert below_floor.noise_floor == 0.1
    assert below_floor.reach == "impossible"


def test_pilot_that_undersamples_a_chirp_reports_unknown(passing_backtest):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 40, (1200, 1))
    y = 2 * np.sin(2 * np.pi * (0.75 * x[:, 0] + x[:, 0] ** 2 / 160)) + 0.3 * rng.normal(size=1200)
    plan = gs.plan(x[:30], y[:30], target_rmse=1)
    assert plan.reach == "unknown"
    assert plan.noise_band[0] == 0
    assert plan.noise_evidence is None
    assert plan.supported_rmse > 1
    assert "unknown" in gs.report(plan).headline
    errors = gs.KernelRidge().fit(x[:160], y[:160]).predict(x[160:]) - y[160:]
    assert np.sqrt(np.mean(errors**2)) < 1


@pytest.mark.parametrize(
    ("X", "low", "high"),
    [
        (np.arange(200.0)[:, None], 0.2, 1),
        # The first decile of an exponential distribution is 0.15 times its median.
        (np.random.default_rng(0).uniform(size=(200, 1)), 0.05, 0.2),
        (np.random.default_rng(0).uniform(size=(200, 10)), 0, 0.05),
        (np.repeat(np.arange(10.0), 20)[:, None], 0, 0),
    ],
    ids=["grid", "close pairs", "ten inputs", "replicates"],
)
def test_aliasing_needs_few_inputs_and_no_close_pairs(X, low, high):
    y = np.random.default_rng(0).normal(size=len(X))
    assert low <= estimate_aliasing(FIXED_MODEL.fit(X, y).assessment_.fit) <= high


@pytest.mark.parametrize(
    ("evidence", "repeats", "options"),
    [
        ("replicates", 8, {}),
        ("the given σ", 1, {"model": gs.KernelRidge("matern52", 0.5, sigma=0.3)}),
        ("the error bars", 1, {"noise": np.full(40, 0.3)}),
        (None, 1, {}),
    ],
)
def test_only_evidence_makes_a_target_impossible(evidence, repeats, options, passing_backtest):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.uniform(size=40 // repeats), repeats)
    y = np.sin(4 * x) + 0.3 * rng.normal(size=40)
    plan = gs.plan(x, y, target_rmse=0.1, **({"model": SMOOTH_MODEL} | options))
    assert plan.reach == ("impossible" if evidence else "unknown")
    assert plan.noise_evidence == evidence
    assert plan.noise_band[0] <= 0.3 + 1e-12
    assert plan.n_needed_band[1] is None


def test_duplicate_rows_add_neither_size_nor_noise_evidence(gp_sample, passing_backtest):
    X, y = gp_sample[0][:30], gp_sample[1][:30]
    plan = gs.plan(np.vstack([X, X]), np.append(y, y), target_rmse=1e-3, model=SMOOTH_MODEL)
    assert plan.n == 30
    assert plan.reach == "unknown"
    assert plan.noise_evidence is None


def test_units_are_forecast_as_new_units():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(20), 3)
    x = rng.uniform(size=20)[units] + 1e-3 * rng.normal(size=60)
    y = x + 0.3 * rng.normal(size=20)[units] + 0.02 * rng.normal(size=60)
    plan = gs.plan(x, y, groups=units, at=[240], model=SMOOTH_MODEL)
    assert plan.scope == "new units"
    assert plan.reach is None
    assert plan.forecast.lower < 0.3 < plan.forecast.upper


@pytest.mark.parametrize(
    ("measured", "status", "lower", "upper"),
    [(1, "passed", 2, 4), (2.2, "widened", 2, 8), (0.45, "widened", 1, 4)],
)
def test_failed_backtest_moves_only_the_edge_that_missed(measured, status, lower, upper):
    band = xr.Dataset({"lower": ("n", [2, 2]), "upper": ("n", [4, 4])}, {"n": [40, 160]})
    result, result_status = forecast.apply_backtest(band, build_backtest(measured), 40)
    assert result_status == status
    np.testing.assert_allclose(result.lower, [2, lower])
    np.testing.assert_allclose(result.upper, [4, upper])


def test_tenfold_backtest_error_withholds_the_forecast(gp_sample, monkeypatch):
    monkeypatch.setattr(forecast, "run_backtest", lambda *_: build_backtest(12))
    plan = gs.plan(gp_sample[0][:40], gp_sample[1][:40], target_rmse=10, model=SMOOTH_MODEL)
    assert plan.status == "withheld"
    assert plan.forecast.rmse.isnull().all()
    assert plan.n_needed is None


def test_backtest_fails_if_halves_cannot_interpolate_a_polynomial():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 6))
    y = (X @ rng.normal(size=6)) ** 2 + 1e-3 * rng.normal(size=40)
    assert gs.plan(X, y, model=gs.KernelRidge("quadratic")).status == "widened"


def test_a_wrong_model_is_corrected_by_the_measured_error(gp_sample):
    X, y, _ = gp_sample
    model = gs.KernelRidge("rbf", 3, rho=0.1, sigma=0.01)
    band = gs.plan(X[:60], y[:60], at=[60], model=model).forecast
    assert band.lower < model.fit(X[:60], y[:60]).loo_rmse_ < band.upper


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.arange(5), "y": np.arange(5)}, "at least 16"),
        ({"X": np.arange(20), "y": np.ones(20)}, "y is constant"),
        ({"X": np.arange(20)}, "without y"),
        ({"X": np.arange(20), "model": FIXED_MODEL, "at": [0]}, "^at "),
        ({"X": np.arange(20), "model": FIXED_MODEL, "target_rmse": -1}, "^target_rmse "),
        ({"X": np.arange(20), "model": FIXED_MODEL, "at": 40}, "^at "),
        ({"X": np.arange(20), "model": "rbf"}, "^model "),
        ({"X": "pilot.csv", "y": np.arange(20)}, "^X "),
        ({"X": np.arange(20), "y": np.arange(19)}, "inconsistent"),
        ({"X": np.arange(20), "y": np.arange(20), "groups": np.arange(20) % 3}, "3 units"),
        ({"X": np.arange(20), "model": FIXED_MODEL, "groups": np.arange(20)}, "need y"),
    ],
)
def test_plan_rejects_invalid_arguments(arguments, message):
    with pytest.raises(gs.InputError, match=message):
        gs.plan(**arguments)
