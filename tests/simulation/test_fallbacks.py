"""Results when an undocumented name that a fast path imports is missing from its library."""

import importlib
import sys

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy.simulation.graph.batches import Batch, evaluate_graphs


@pytest.fixture
def remove_name(monkeypatch):
    """Delete a library's name, and unload our modules so that their imports run again."""

    def delete_and_unload(name, *module_names):
        modules = [importlib.import_module(f"gpstudy.simulation.{x}") for x in module_names]
        for module in modules:
            monkeypatch.delitem(sys.modules, module.__name__)
            package, _, attribute = module.__name__.rpartition(".")
            monkeypatch.delattr(sys.modules[package], attribute)
        monkeypatch.delattr(name)

    return delete_and_unload


def test_batch_gives_equal_values_without_stacking(remove_name):
    z, rows = pt.dvector("z"), np.arange(12.0).reshape(4, 3)
    outputs = [pt.exp(z / 10) @ np.tri(3) + 0 * pm.Normal.dist()]
    stacked = Batch(outputs, [z])
    remove_name("pytensor.compile.ops.ViewOp", "graph.stacking")
    plain = Batch(outputs, [z])
    assert stacked.is_stacked
    assert not plain.is_stacked
    rng = np.random.default_rng(0)
    assert_allclose(plain(4, [rows], rng=rng), stacked(4, [rows], rng=rng), rtol=1e-14)


def test_verify_passes_without_stacking(reference, remove_name):
    remove_name("pytensor.compile.ops.ViewOp", "graph.stacking")
    assert gs.verify("spectral", reference, tolerance=1e-8).verdict == "pass"


def test_posterior_is_exact_without_native_sampler(reference, remove_name, caplog):
    remove_name(
        "pytensor.tensor.rewriting.basic.local_useless_alloc",
        "graph.density_template",
        "draws.native",
    )
    trace = gs.sample_posterior(reference)
    assert "ImportError" in caplog.text
    f = trace["posterior"]["f"]
    mean, sd = gs.exact_posterior(reference)
    assert (abs(f.mean(["chain", "draw"]) - mean) / az.mcse(trace)["f"]).max() < 5
    assert (abs(f.std(["chain", "draw"]) - sd) / az.mcse(trace, method="sd")["f"]).max() < 5


def test_markov_process_runs_in_object_mode_without_numba_dispatch(reference, remove_name):
    def build_outputs(z):
        innovations = importlib.import_module("gpstudy.simulation.graph.innovations")
        f = innovations.build_markov_process(reference.gram_matrix, z, 1.5)
        return [f, pytensor.grad(f[3], z)]

    values = np.linspace(-1, 2, reference.n)
    expected = evaluate_graphs(build_outputs(pt.as_tensor(values)))
    remove_name(
        "pytensor.link.numba.dispatch.basic.register_funcify_default_op_cache_key",
        "graph.innovations",
    )
    z = pt.dvector("z")
    with pytest.warns(UserWarning, match="object mode"):
        function = pm.compile([z], build_outputs(z), mode="NUMBA")
    assert_allclose(function(values), expected, rtol=1e-12)
