"""Prior and predictive draws against `pm.draw`, over PyMC's families of distributions."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal
from pytensor.tensor.blockwise import Blockwise
from scipy import stats

import gpstudy as gs
from gpstudy.simulation.draws.prior import draw_prior
from gpstudy.simulation.graph import batches, numpy_ops, stacking
from gpstudy.simulation.graph.batches import Batch
from gpstudy.simulation.graph.density import Density, find_informed_variables
from gpstudy.simulation.loading import ModelFile, list_built_in_models

COV = np.array([[1.0, 0.8], [0.8, 2.0]])
PAIR = np.array([1.0, 3.0])
normal = pm.Normal.dist


def build_shifted_exponential(s, size):
    return s + pm.Exponential.dist(1, size=size)


def draw_shifted_uniform(s, rng, size):
    return s + rng.uniform(size=size)


# Each takes a name, a positive random parameter, and perhaps a size.
STACKED = {
    "Normal": lambda x, s, **k: pm.Normal(x, s * PAIR, s, **k),
    "LogNormal": lambda x, s, **k: pm.LogNormal(x, 0, s * PAIR, **k),
    "HalfNormal": lambda x, s, **k: pm.HalfNormal(x, s * PAIR, **k),
    "Exponential": lambda x, s, **k: pm.Exponential(x, s * PAIR, **k),
    "Gamma": lambda x, s, **k: pm.Gamma(x, PAIR, s, **k),
    "Uniform": lambda x, s, **k: pm.Uniform(x, -PAIR, s, **k),
    "Poisson": lambda x, s, **k: pm.Poisson(x, s * PAIR, **k),
    "MvNormal": lambda x, s, **k: pm.MvNormal(x, s * PAIR, COV, **k),
    "MvNormal, random covariance": lambda x, s, **k: pm.MvNormal(x, PAIR, s * COV, **k),
}
SEQUENTIAL = {
    "HalfCauchy": lambda x, s, **k: pm.HalfCauchy(x, s, **k),
    "StudentT": lambda x, s, **k: pm.StudentT(x, 3, mu=s, **k),
    "Beta": lambda x, s, **k: pm.Beta(x, s, 2, **k),
    "Weibull": lambda x, s, **k: pm.Weibull(x, 2, s, **k),
    "TruncatedNormal": lambda x, s, **k: pm.TruncatedNormal(x, s, lower=0, **k),
    "Bernoulli": lambda x, s, **k: pm.Bernoulli(x, s / (1 + s), **k),
    "Categorical": lambda x, s, **k: pm.Categorical(x, logit_p=s * PAIR, **k),
    "ZeroInflatedPoisson": lambda x, s, **k: pm.ZeroInflatedPoisson(x, 0.7, 4 * s, **k),
    "MvStudentT": lambda x, s, **k: pm.MvStudentT(x, 4, mu=s * PAIR, scale=COV, **k),
    "Dirichlet": lambda x, s, **k: pm.Dirichlet(x, s * PAIR, **k),
    "Multinomial": lambda x, s, **k: pm.Multinomial(x, 9, pt.special.softmax(s * PAIR), **k),
    "ZeroSumNormal": lambda x, s, **k: pm.ZeroSumNormal(x, s, support_shape=(3,), **k),
    "AR": lambda x, s, **k: pm.AR(x, [0.8], s, init_dist=normal(), steps=2, **k),
    "RandomWalk": lambda x, s, **k: pm.GaussianRandomWalk(x, s, init_dist=normal(), steps=2, **k),
    "Mixture": lambda x, s, **k: pm.Mixture(x, [0.3, 0.7], [normal(-3), normal(s)], **k),
    "Truncated": lambda x, s, **k: pm.Truncated(x, pm.Logistic.dist(s), lower=0, **k),
    "Censored": lambda x, s, **k: pm.Censored(x, normal(s), 0, 2, **k),
    "CustomDist, graph": lambda x, s, **k: pm.CustomDist(x, s, dist=build_shifted_exponential, **k),
    "CustomDist, function": lambda x, s, **k: pm.CustomDist(x, s, random=draw_shifted_uniform, **k),
    "random index": lambda x, s, **k: pm.Normal(x, pt.as_tensor(PAIR)[pt.cast(s > 1, int)], **k),
}


def compute_summaries(s, *variables):
    """Return columns that reflect the marginals of `variables` and their dependence."""
    x = np.hstack([value.reshape(len(s), -1) for value in variables])
    return np.column_stack([x, np.diff(x), x[:, :2] / s[:, None]])


@pytest.mark.parametrize("family", STACKED | SEQUENTIAL)
@pytensor.config.change_flags(cxx="")
def test_prior_and_predictive_draws_match_pm_draw_in_distribution(family):
    draw_count = 2000 if family in STACKED else 200
    with pm.Model() as model:
        s = pm.LogNormal("s", 0, 0.7)
        pm.Normal("y", s, observed=1.0)
        add_variable = (STACKED | SEQUENTIAL)[family]
        outputs = [
            s,
            add_variable("bare", s),
            add_variable("sized", s, size=(2, 2) if family in STACKED else 2),
        ]
    expected = pm.draw(outputs, draw_count, random_seed=0, mode="FAST_COMPILE")
    rng = np.random.default_rng(1)
    prior = Batch(outputs)
    drawn = prior(draw_count, rng=rng)
    assert find_informed_variables(model) == [s]
    density = Density(model, [s])
    predictive = Batch(density.replace_variables(outputs), density.values, density.observed)
    predicted = predictive(draw_count, [np.log(drawn[0])], density.data, rng)
    assert np.allclose(predicted[0], drawn[0])
    if family in STACKED:
        assert prior.is_stacked
        assert predictive.is_stacked
    for values in (drawn, predicted):
        assert [(v.shape, v.dtype) for v in values] == [(v.shape, v.dtype) for v in expected]
        # Under 2,000 comparisons in all, so a false alarm has a chance of under 0.2%.
        test = stats.ks_2samp(
            compute_summaries(*values), compute_summaries(*expected), method="asymp"
        )
        assert test.pvalue.min() > 1e-6


@pytest.fixture(autouse=True)
def fail_on_stacking_fallback(monkeypatch):
    monkeypatch.setattr(batches._log, "debug", lambda message, **_: pytest.fail(message))


def test_deterministic_is_not_copied_row_by_row(monkeypatch):
    with pm.Model():
        z = pm.Normal("z", shape=3)
        doubled = pm.Deterministic("doubled", 2 * z)
    batch, rows = Batch([doubled], [z]), np.arange(30.0).reshape(10, 3)
    copied = []
    monkeypatch.setattr(Blockwise, "perform", lambda *arguments: copied.append(arguments))
    np.testing.assert_array_equal(batch(10, [rows])[0], 2 * rows)
    assert not copied


def test_variables_with_named_dimensions_are_drawn_correctly():
    with pm.Model(coords={"point": range(3)}) as model:
        f = pmd.Normal("f", 0, 1, dims="point")
        pmd.Normal("next", f, 2)
    rng = np.random.default_rng(0)
    truth, drawn = draw_prior(model, ["f", "next"], 300, rng)
    density = Density(model, [f])
    (predicted,) = Batch(density.replace_variables([model["next"]]), density.values)(
        300, [truth], rng=rng
    )
    for noise in (truth, (drawn - truth) / 2, (predicted - truth) / 2):
        assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-6


def test_sequential_draws_depend_only_on_seed_and_keep_model_state():
    with pm.Model() as model:
        x = pm.ZeroSumNormal("x", pm.HalfCauchy("s", 1), shape=3)
    generator = model["s"].owner.inputs[0]
    state = generator.get_value().bit_generator.state
    first, repeated, other = (
        draw_prior(model, [x.name], 5, np.random.default_rng(seed))[0] for seed in (1, 1, 2)
    )
    assert_array_equal(first, repeated)
    assert len(np.unique([first, other])) == 30
    assert generator.get_value().bit_generator.state == state


@pytest.mark.parametrize("name", list_built_in_models())
def test_built_in_models_use_stacked_batch(reference, name, monkeypatch):
    monkeypatch.delattr(batches.SequentialBatch, "__call__")
    assert gs.sample_prior(reference, name, [0.2, 1.5], draws=3)["f_test"].shape == (3, 2)
    model = ModelFile.find(name).build(reference, [0.2, 1.5])
    density = Density(model, find_informed_variables(model))
    batch = Batch(density.replace_variables([model["f_test"]]), density.values, density.observed)
    positions = density.split(np.zeros((3, len(density.flat_start))))
    assert batch(3, positions, density.data, np.random.default_rng(0))[0].shape == (3, 2)


@pytest.mark.parametrize("change", ["ops", "stacking"])
def test_draws_and_verdicts_are_correct_after_pytensor_api_change(reference, change, monkeypatch):
    if change == "ops":
        monkeypatch.setattr(numpy_ops, "_RULES", {})
    else:
        monkeypatch.delattr(stacking, "vectorize_graph")
        monkeypatch.setattr(batches._log, "debug", lambda *_, **__: None)
    draws = gs.sample_prior(reference, "latent", draws=400)
    noise = (draws.y - draws.f).values
    assert abs(noise.std() / 0.4 - 1) < 5 / np.sqrt(2 * noise.size)
    result = gs.verify("latent", reference)
    assert result.verdict == "pass"
    assert result.method == "exact"


@pytest.mark.parametrize(
    ("add_variable", "message"),
    [
        (lambda: pm.Potential("tilt", pm.Normal("x")), "Potential 'tilt'"),
        (lambda: pm.Flat("x"), "Cannot sample from flat"),
        (lambda: pm.Normal("x", 0, pm.Normal("s"), shape=2), "sigma is negative"),
        (lambda: pm.Normal("x", shape=pm.Poisson("n", 5)), "shape of x in the model changes"),
    ],
)
def test_prior_that_cannot_be_drawn_is_refused_in_one_line(add_variable, message):
    with pm.Model() as model:
        add_variable()
    with pytest.raises(gs.InputError, match=message) as error_info:
        draw_prior(model, ["x"], 50, np.random.default_rng(0))
    assert "\n" not in str(error_info.value)


def test_potential_on_unrelated_variable_allows_prior_draws():
    with pm.Model() as model:
        pm.Potential("tilt", pm.Normal("other"))
        pm.Normal("x")
    assert draw_prior(model, ["x"], 5, np.random.default_rng(0))[0].shape == (5,)


def test_invalid_batch_argument_raises_type_error():
    s = pt.dvector("s")
    with pytest.raises(TypeError):
        batches.SequentialBatch([2 * s], [s])(3, [np.zeros(3)])


@pytest.mark.parametrize("sample", [gs.sample_prior, gs.sample_posterior])
@pytest.mark.parametrize(
    "argument",
    [{"model": 3}, {"X_test": "far"}, {"X_test": {}}, {"draws": "9"}, {"seed": None}],
    ids=str,
)
def test_argument_of_invalid_type_is_named_in_error(reference, sample, argument):
    with pytest.raises(gs.InputError, match=f"^{next(iter(argument))} "):
        sample(reference, **argument)


@pytest.mark.parametrize("sample", [gs.sample_prior, gs.sample_posterior])
def test_f_with_invalid_shape_is_refused(reference, sample, tmp_path):
    path = tmp_path / "column.py"
    path.write_text(
        "import pymc as pm\n"
        "def build(problem):\n"
        "    with pm.Model() as model:\n"
        "        pm.Normal('y', pm.Normal('f', shape=(problem.n, 1)))\n"
        "    return model\n"
    )
    with pytest.raises(gs.InputError, match=r"f must hold 6 values.*\(6, 1\)"):
        sample(reference, path, draws=2)


def test_float32_prior_draws_have_correct_noise_sd(reference):
    with pytensor.config.change_flags(floatX="float32"):
        draws = gs.sample_prior(reference, draws=2000)
    noise = (draws.y - draws.f).values
    assert abs(noise.std() / 0.4 - 1) < 5 / np.sqrt(2 * noise.size)
