"""`calibration` fits a study's own models to data from the problem."""

import numpy as np
import pytest

import gpstudy as gs
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.claims import calibration
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments import calibration_ranks
from gpstudy.study.experiments.calibration_ranks import ModelRanker
from gpstudy.study.settings.config import read_study

MODEL = """
import pymc as pm

def build(problem):
    with pm.Model() as model:
        z = pm.Normal("z", shape=problem.n)
        root = problem.spectrum.compute_root()
        f = pm.Deterministic("f", {mean} + {scale} * problem.rho * root @ z)
        pm.Normal("y", f, {scale} * problem.sigma, observed=problem.y)
    return model
"""


@pytest.fixture
def write_model(tmp_path):
    def write(name, scale=1.0, mean=0.0):
        (tmp_path / f"{name}.py").write_text(MODEL.format(scale=scale, mean=mean))
        return tmp_path / f"{name}.py"

    return write


def build_study(models, claims="calibration", **keys):
    return {"claims": claims, "models": models, "problems": [{"n": 5, "sigma": 1.0}]} | keys


def test_wrong_model_file_fails_and_the_page_names_each_model(write_model):
    # The wrong model is calibrated on its own prior draws, so only the problem's data expose it.
    models = [write_model("correct"), write_model("too_wide", scale=4.0)]
    results = gs.run(build_study(models, fits=100))
    checks = results["checks"].to_dataset().to_dataframe()
    assert set(checks.verdict[checks.model == "correct"]) == {"pass"}
    assert set(checks.verdict[checks.model == "too_wide"]) == {"fail"}
    chapter = results["chapters"]["json"].sel(chapter="calibration").item()
    assert "Model correct" in chapter
    assert "Model too_wide" in chapter


@pytest.mark.parametrize(
    ("built_in", "expected"),
    [(["latent", "spectral"], ["spectral"]), (["latent", "weights"], ["weights"]), ([], [])],
)
def test_only_the_fastest_built_in_model_is_tested(write_model, built_in, expected):
    tasks = plan_tasks(read_study(build_study([*built_in, write_model("own")]))).tasks
    assert [task.model.name for task in tasks] == [*expected, "own"]


def test_default_models_keep_the_stored_label():
    (task,) = plan_tasks(read_study({"claims": "calibration"})).tasks
    assert task.label == "Matérn"


def test_model_file_that_no_claim_runs_is_refused(write_model):
    with pytest.raises(gs.InputError, match=r"models = \['own.py'\] has no effect"):
        gs.run(build_study([write_model("own")], claims="expected-risk"))


def test_model_that_uses_y_in_its_prior_is_rebuilt_for_each_fit(write_model, monkeypatch):
    monkeypatch.setattr(calibration_ranks, "_PILOT_DRAW_COUNT", 100)
    problem = plan_tasks(read_study(build_study("spectral"))).tasks[0].build_case().problem
    file = ModelFile.find(write_model("centred", scale=1e-3, mean="problem.y"))
    ranks = ModelRanker(file, problem, np.random.default_rng(0)).compute_ranks(3)
    # Each posterior sits on its own y, so the truth has the lowest likelihood.
    assert ranks[:, 2].tolist() == [0, 0, 0]


def test_model_that_mixes_too_slowly_is_inconclusive(write_model, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_THINNING", 2)
    results = gs.run(build_study([write_model("own")], fits=50))
    assert results.attrs["verdict"] == "inconclusive"
    assert "NUTS needs more than" in results["checks"].note.values[0]
