"""Sampling under unusual models, settings and releases of the libraries."""

import dataclasses
import sys

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytest
from gaussian_posterior import compute_gaussian_posterior
from pytensor.raise_op import Assert
from scipy import stats

import gpstudy as gs
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.simulation.draws import native, nuts
from gpstudy.simulation.draws.nuts import SamplingSchedule
from gpstudy.simulation.draws.posterior import Sampler, sample_model


def build_normal_mean_model(prediction=None):
    """Build a model whose posterior of f is N(1, ½)."""
    with pm.Model() as model:
        f = pm.Normal("f", 0, 1)
        pm.Normal("y", f, 1, observed=np.array([2.0]))
        if prediction:
            prediction(f)
    return model


def sample_trace(model, names=("f",), seed=0):
    return sample_model(model, names, SamplingSchedule(500), np.random.default_rng(seed))


def assert_mean(trace, name, exact):
    assert abs(trace["posterior"][name].mean() - exact) < 5 * az.mcse(trace, var_names=name)[name]


def test_censored_prediction_is_drawn_forward():
    trace = sample_trace(
        build_normal_mean_model(lambda f: pm.Censored("next", pm.Normal.dist(f), 1, None)),
        ["f", "next"],
    )
    assert_mean(trace, "f", 1)
    # Before censoring at its mean, the prediction is N(1, 3/2).
    assert_mean(trace, "next", 1 + np.sqrt(1.5) * stats.norm.pdf(0))


def test_density_that_raises_gives_divergences():
    with pm.Model() as model:
        f = pm.Normal("f")
        pm.Normal("y", Assert("too large")(f, f < 1), 1, observed=2.0)
    trace = sample_trace(model)
    assert trace["sample_stats"]["diverging"].any()
    assert trace["posterior"]["f"].max() < 1
    with pytest.raises(NotGaussianError, match="raises an error"):
        compute_gaussian_posterior(model, ["f"])


def test_initialisation_failure_raises_input_error():
    sampler = Sampler(build_normal_mean_model(), ["f"])
    with pytest.raises(gs.InputError, match="cannot be sampled"):
        next(
            sampler.sample_each(
                SamplingSchedule(5), np.random.default_rng(0), [[np.array([np.inf])]]
            )
        )


def test_other_nutpie_errors_propagate_unchanged():
    class FailingSampler:
        def wait(self):
            raise RuntimeError("could not start a thread")

    with pytest.raises(RuntimeError, match="thread"):
        nuts.wait_for_trace(FailingSampler())


@pytest.mark.parametrize("flags", [{"floatX": "float32"}, {"numba__cache": False}], ids=str)
def test_native_sampler_is_correct_under_pytensor_flags(flags, monkeypatch):
    monkeypatch.setattr(native, "_callback_cache", [])
    monkeypatch.delattr(nuts.PlainNuts, "start")
    native._compile_copy_callback.cache_clear()
    with pytensor.config.change_flags(**flags):
        assert_mean(sample_trace(build_normal_mean_model()), "f", 1)


def test_plain_sampler_agrees_with_the_native_one(monkeypatch):
    def sample_datasets(sampler):
        datasets = [[np.array([2.0])], [np.array([-8.0])]]
        return list(
            sampler.sample_each(SamplingSchedule(400, thin=2), np.random.default_rng(0), datasets)
        )

    model = build_normal_mean_model(lambda f: pm.Normal("next", f))
    fast = sample_datasets(Sampler(model, ["f", "next"]))
    monkeypatch.setitem(sys.modules, "gpstudy.simulation.draws.native", None)
    sampler = Sampler(model, ["f", "next"])
    plain = sample_datasets(sampler)
    assert isinstance(sampler._backend, nuts.PlainNuts)
    assert np.array_equal(plain[0].posterior["next"], sample_datasets(sampler)[0].posterior["next"])
    for native_draws, plain_draws, mean in zip(fast, plain, [1, -4], strict=True):
        assert {k: v.shape for k, v in native_draws.statistics.items()} == {
            k: v.shape for k, v in plain_draws.statistics.items()
        }
        for result in (native_draws, plain_draws):
            trace = az.from_dict({"posterior": result.posterior})
            assert_mean(trace, "next", mean)
            error = az.mcse(trace, method="sd")["f"]
            assert abs(result.posterior["f"].std() - np.sqrt(0.5)) < 5 * error


def remove_name(patch):
    patch.delitem(sys.modules, "gpstudy.simulation.draws.native")
    patch.setattr(gs.simulation.draws, "native", native)
    patch.delattr("nutpie.compile_pymc.address_as_void_pointer")


def add_field(patch):
    fields = [("novel", int, dataclasses.field(kw_only=True))]
    changed = dataclasses.make_dataclass(
        "Changed", fields, bases=(native.CompiledPyMCModel,), frozen=True
    )
    patch.setattr(native, "CompiledPyMCModel", changed)


def change_signature(patch):
    patch.setattr(native, "compile_numba_function_src", lambda source: None)
    native._compile_copy_callback.cache_clear()


def set_untested_version(patch):
    patch.setattr(nutpie, "__version__", "0.99.0")


@pytest.mark.parametrize("change", [remove_name, add_field, change_signature, set_untested_version])
def test_upstream_api_change_falls_back_to_plain_sampler(change, monkeypatch, caplog):
    class PlainSamplerCalled(Exception):
        pass

    def compile_pymc_model(model):
        raise PlainSamplerCalled

    monkeypatch.setattr(nutpie, "compile_pymc_model", compile_pymc_model)
    # Each failure would otherwise scan the user's whole compilation cache.
    monkeypatch.setattr(nuts, "remove_corrupt_files", lambda directory: 0)
    change(monkeypatch)
    with pytest.raises(PlainSamplerCalled):
        sample_trace(build_normal_mean_model())
    assert "slower" in caplog.text


def test_only_nuts_imports_native_module(reference, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpstudy.simulation.draws.native", None)
    monkeypatch.setitem(sys.modules, "nutpie", None)
    assert gs.verify("latent", reference).verdict == "pass"
    assert gs.sample_posterior(reference, "marginal", draws=2)["posterior"]["f"].shape == (4, 2, 6)


def test_cache_of_callbacks_is_bounded(monkeypatch):
    class UniqueTemplate:
        def matches(self, other):
            return False

    monkeypatch.setattr(native, "_callback_cache", native._callback_cache.copy())
    native._callback_cache.clear()
    monkeypatch.setattr(native, "_compile_logp_callback", lambda form: object())
    for _ in range(100):
        native.get_logp_callback(UniqueTemplate())
    assert len(native._callback_cache) == 16
