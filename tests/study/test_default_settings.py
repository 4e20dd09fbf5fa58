"""Defaults that depend on the problem."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import gpstudy as gs
from gpstudy.maths.kernels import registry
from gpstudy.maths.kernels.registry import KernelParameter, index_parameters
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.settings.config import read_study


def build_plan(claims="views", **problem):
    return plan_tasks(read_study({"claims": claims, "problems": [problem]}))


@pytest.mark.parametrize("inputs", ["uniform", "gaussian", "sphere", "diabetes"])
def test_default_length_is_the_rms_distance_between_ten_dimensional_inputs(inputs):
    shape = {} if inputs == "diabetes" else {"dimensions": 10}
    case = build_plan(inputs=inputs, n=442, **shape).tasks[0].build_case()
    distance = np.sqrt(pdist(case.problem.X, "sqeuclidean").mean())
    # Rounding to two digits is at most 5%, and the sampling error of the distance about 1%.
    assert case.setting.lengthscale == pytest.approx(distance, rel=0.07)


@pytest.mark.parametrize(
    "problem",
    [{}, {"inputs": "gaussian"}, {"dimensions": 3}, {"dimensions": 9, "lengthscale": 0.2}],
)
def test_default_length_is_kept_in_few_dimensions_and_a_stated_length_always(problem):
    assert build_plan(**problem).tasks[0].point.setting.lengthscale == 0.2


def test_diabetes_defaults_predict_better_than_the_mean_and_are_stated():
    plan = build_plan(inputs="diabetes", n=100)
    case, y = plan.tasks[0].build_case(), load_diabetes().target
    held_out = (y - y.mean())[100:]
    prediction = gs.krr(case.observed, X_test=case.rows.X[100:])
    # Linear regression explains about half of the variance, and ℓ = 0.2 none of it.
    assert np.mean((prediction - held_out) ** 2) < 0.75 * held_out.var()
    assert "ℓ = 4.5, ρ = 54, σ = 54" in plan.notes[0]


@pytest.mark.parametrize(("n", "expected"), [(40, False), (4096, True)])
def test_proposition_runs_by_default_only_where_its_premise_holds(n, expected):
    claims = {task.claim for task in build_plan(None, kernel="power-law", n=n).tasks}
    assert ("proposition" in claims) == expected


def test_power_law_defaults_pass():
    study = {"models": "spectral", "fits": 50, "designs": 30, "problems": [{"kernel": "power-law"}]}
    assert gs.run(study).attrs["verdict"] == "pass"


def test_scales_are_fitted_to_a_table_at_each_value_of_a_kernel_parameter(tmp_path, monkeypatch):
    scaled = registry.NamedKernel(
        "scaled",
        "scaled RBF",
        build=lambda gain: ConstantKernel(gain**2) * RBF(0.3),
        matches=lambda kernel: False,
        parameters=index_parameters(KernelParameter("gain", 1.0, "Gain")),
    )
    monkeypatch.setitem(registry.KERNELS, "scaled", scaled)
    registry.TABLE_KERNELS.append("scaled")
    x = np.linspace(0, 1, 30)
    y = np.sin(9 * x) + 0.2 * np.random.default_rng(0).normal(size=30)
    np.savetxt(tmp_path / "t.csv", np.transpose([x, y]), "%.5f", ",", header="x,y", comments="")
    try:
        tasks = build_plan(data=tmp_path / "t.csv", y="y", kernel="scaled", gain=[1, 4]).tasks
    finally:
        registry.TABLE_KERNELS.remove("scaled")
    rho, scaled_rho = (task.point.setting.rho for task in tasks)
    # The likelihood depends on ρ × gain alone, and each ρ is rounded to four digits.
    assert 4 * scaled_rho == pytest.approx(rho, rel=2e-3)


@pytest.fixture
def power_law_problem(tmp_path):
    rows = np.random.default_rng(0).random((12, 2))
    np.savetxt(tmp_path / "t.csv", rows, "%.5f", ",", header="x,y", comments="")
    return {"data": tmp_path / "t.csv", "y": "y", "kernel": "power-law"}


@pytest.mark.parametrize(("scales", "missing"), [({}, "rho and sigma"), ({"rho": 1}, "sigma")])
def test_power_law_on_a_table_names_the_scales_to_give(power_law_problem, scales, missing):
    with pytest.raises(gs.InputError, match=f"'power-law' cannot be fitted.*give {missing},"):
        build_plan(**power_law_problem, **scales)


def test_power_law_on_a_table_is_accepted_with_stated_scales(power_law_problem):
    (task,) = build_plan(**power_law_problem, rho=1, sigma=0.5).tasks
    assert task.point.setting.kernel == "power-law"
