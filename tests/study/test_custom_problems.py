"""Studies with the user's own inputs, kernels and truths."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.designs import build_random_designs, compute_design_errors
from gpstudy.study.settings.config import read_study

LAPLACE = """from scipy.spatial.distance import cdist
from numpy import exp

from research_scales import LENGTH


def kernel(A, B):
    return exp(-cdist(A, B) / LENGTH)
"""


def plan_problem(claims=None, **problem):
    return plan_tasks(read_study({"claims": claims, "problems": [problem]}))


def run_problem(claims, designs=100, **problem):
    return gs.run({"claims": claims, "designs": designs, "problems": [{"name": "P"} | problem]})


def read_task_data(results, claim):
    return [node.to_dataset() for node in results["claims"][claim].children.values()]


@pytest.fixture
def study_directory(tmp_path):
    (tmp_path / "laplace.py").write_text(LAPLACE)
    (tmp_path / "research_scales.py").write_text("LENGTH = 0.3\n")
    (tmp_path / "step.py").write_text("def f(X):\n    return 1.0 * (X[:, 0] > 0.5)\n")
    (tmp_path / "far.csv").write_text("a,b\n1.5,0.2\n2.5,0.4\n-1,0.9\n")
    return tmp_path


def test_inputs_have_their_distribution_and_dimensions():
    tasks = plan_problem(
        "views", inputs=["uniform", "gaussian", "sphere"], dimensions=4, n=500
    ).tasks
    uniform, gaussian, sphere = (task.build_case().problem.X for task in tasks)
    assert {X.shape for X in (uniform, gaussian, sphere)} == {(500, 4)}
    assert uniform.min() > 0
    assert np.ptp(uniform) > 0
    assert uniform.max() < 1
    assert gaussian.max() > 1
    assert_allclose(np.linalg.norm(sphere, axis=1), 1)
    assert plan_problem("views", inputs="sphere").tasks[0].build_case().X_test.shape == (25, 3)


def test_user_files_match_library_results_and_store_no_directory_name(study_directory):
    (study_directory / "study.toml").write_text(
        'claims = ["misspecified", "bias-variance"]\n[[problems]]\nkernel = "laplace.py"\n'
        'dimensions = 2\ntruth = "step.py"\ntest_inputs = "far.csv"\nlam = [0, 0.1]'
    )
    results = gs.run(study_directory / "study.toml", study_directory / "out")
    assert results.attrs["verdict"] == "pass"
    X = plan_tasks(read_study(study_directory / "study.toml")).tasks[0].build_case().problem.X
    equivalent, (data,) = (
        gs.Problem(X, Matern(0.3, nu=0.5), 1.3, 0.3),
        read_task_data(results, "misspecified"),
    )
    far = [[1.5, 0.2], [2.5, 0.4], [-1, 0.9]]
    expected = gs.expected_risk(equivalent, data.lam, far, lambda X: X[:, 0] > 0.5).risk
    assert_allclose(data.exact.sel(inputs_at="new"), expected, rtol=1e-9)
    assert gs.load(study_directory / "out")["sources"]["source"].values[0] == LAPLACE
    for name in ("results.nc", "report.html"):
        assert study_directory.name.encode() not in (study_directory / "out" / name).read_bytes()


@pytest.mark.usefixtures("stub_figures")
def test_user_kernel_is_stored_as_source_and_never_cached(study_directory):
    study = {
        "claims": "expected-risk",
        "problems": [{"kernel": study_directory / "laplace.py", "n": 9}],
    }
    before = plan_tasks(read_study(study))
    (study_directory / "research_scales.py").write_text("LENGTH = 0.6\n")
    assert plan_tasks(read_study(study)).fingerprint != before.fingerprint
    (study_directory / "laplace.py").unlink()
    problem = before.tasks[0].build_case().problem
    assert_allclose(problem.K, Matern(0.3, nu=0.5)(problem.X))

    length = [0.3]
    study["problems"][0]["kernel"] = lambda A, B: RBF(length[0])(A, B)
    first = read_task_data(gs.run(study, study_directory / "out"), "expected-risk")[0].exact
    length[0] = 0.03
    assert (
        read_task_data(gs.run(study, study_directory / "out"), "expected-risk")[0].exact > first
    ).all()


@pytest.mark.usefixtures("stub_figures")
def test_kernel_option_stores_no_directory_name(cli, study_directory):
    (study_directory / "s.toml").write_text('claims = "views"')
    assert (
        cli("run", "s.toml", "--kernel", study_directory / "laplace.py", "--out", "out").status == 0
    )
    assert (
        study_directory.name.encode() not in (study_directory / "out" / "results.nc").read_bytes()
    )


def test_objects_are_swept_under_distinct_labels():
    kernels = [RBF(0.3), lambda A, B: 1 + A @ B.T, lambda A, B: 2 + A @ B.T, "ntk"]
    results = run_problem(
        "misspecified", kernel=kernels, truth={"f": np.sin, "sigma": [0.2, 0.5]}, n=8
    )
    sweep = results["sweeps/misspecified/P"]
    assert set(sweep.kernel.values) == {"RBF(length_scale=0.3)", "lambda() 1", "lambda() 2", "ntk"}
    assert_allclose(
        sweep["variance"].isel(truth_sigma=1), 6.25 * sweep["variance"].isel(truth_sigma=0)
    )
    assert json.loads(results.attrs["study"])["problems"][0]["truth"]["f"] == ["sin()"]


def test_features_and_dimensions_are_swept():
    sweep = run_problem("views", kernel="power-law", features=[2, 5])["sweeps/views/P"]
    assert_array_equal(sweep["rank"], [2, 5])
    assert_array_equal(
        run_problem("views", kernel="dot", dimensions=[3, 4])["sweeps/views/P"]["rank"], [3, 4]
    )


@pytest.mark.parametrize("problem", [{"kernel": "matern12"}, {"kernel": "dot", "dimensions": 5}])
def test_claims_pass_at_zero_ridge(problem):
    claims = ["bias-variance", "expected-risk", "test-risk", "optimal-ridge", "spectral-bound"]
    results = run_problem(claims, lam=0, n=20, **problem)
    assert results.attrs["verdict"] == "pass"
    rank = problem.get("dimensions", 20)
    assert read_task_data(results, "expected-risk")[0].exact[0] == pytest.approx(0.09 * rank / 20)


def test_claim_with_violated_premise_is_skipped_with_a_note():
    plan = plan_problem(truth={"sigma": [0.3, 0.6]})
    claims = {task.claim for task in plan.tasks if task.point.swept["truth_sigma"] == 0.6}
    assert {"misspecified", "equivalence", "bias-variance"} <= claims
    assert not claims & {"expected-risk", "optimal-ridge", "calibration", "test-risk"}
    (note,) = plan.notes
    assert note.startswith("Not checked on some settings of Problem 1: ")
    assert note.endswith("as they need data from the fitted model, and not another truth.")
    assert "learning-curve" in plan_problem(kernel="power-law", test_inputs="gaussian").notes[0]
    assert plan_problem().notes == []


@pytest.mark.parametrize(
    ("claim", "problem", "message"),
    [
        ("optimal-ridge", {"truth": {"rho": 2}}, "needs data from the fitted model"),
        ("proposition", {"test_inputs": "gaussian"}, "needs test inputs from the distribution"),
        ("learning-curve", {"inputs": "grid"}, "needs random inputs"),
        ("misspecified", {}, "needs a truth"),
        (None, {"truth": {"sigam": 1}}, "truth: unknown key 'sigam'"),
        (None, {"truth": {"alpha": 3}}, "alpha, which matern32 does not take"),
        (None, {"truth": {"f": np.sin, "rho": 1}}, "only sigma"),
        (None, {"truth": "rough"}, "must be a .py file or a function"),
        (None, {"truth": lambda X: X[:3]}, "f must hold"),
        (None, {"kernel": "missing.py"}, "no such file"),
        (None, {"kernel": "step.py"}, "step.py does not define kernel"),
        (None, {"kernel": "broken.py"}, "broken.py, line 2: NameError"),
        (None, {"kernel": 3}, "must be a name, a .py file or an object"),
        (None, {"kernel": "rbf", "lam": 0}, "beyond double precision"),
        (None, {"test_inputs": "far.csv"}, "far.csv has 2 columns, but the inputs have 1"),
        (None, {"test_inputs": "gausian"}, "nearest valid one is 'gaussian'"),
        (None, {"inputs": "grid", "dimensions": 2}, "a grid has one dimension"),
        (None, {"inputs": "diabetes", "dimensions": 2}, "takes no dimensions"),
    ],
)
def test_invalid_problem_is_refused_in_planning(
    study_directory, monkeypatch, claim, problem, message
):
    monkeypatch.chdir(study_directory)
    (study_directory / "broken.py").write_text("def kernel(A, B):\n    return missing\n")
    with pytest.raises(gs.InputError, match=message):
        plan_problem(claim, **problem)


def test_sweep_rate_uses_truth_test_inputs_and_dimensions(study_directory):
    def read_last_rate(**problem):
        results = run_problem("views", designs=3, n=[5, 10], dimensions=2, **problem)
        return results["rates"].to_dataset().isel(row=-1)

    assert read_last_rate().predicted_exponent == pytest.approx(1 / (1 + 3 / 2) - 1)
    # Far from all inputs, nothing of the truth's variance is explained.
    (study_directory / "far.csv").write_text("a,b\n50,60\n70,80\n")
    far = read_last_rate(truth={"rho": 3}, test_inputs=study_directory / "far.csv")
    assert far.test_error == pytest.approx(9)
    assert np.isnan(far.predicted_exponent)


def test_rho_and_sigma_are_fitted_to_a_table_under_a_users_kernel(study_directory):
    x = np.linspace(0, 1, 30)
    y = np.sin(6 * x) + 0.2 * np.random.default_rng(0).normal(size=30)
    np.savetxt(
        study_directory / "t.csv", np.transpose([x, y]), "%.5f", ",", header="x,y", comments=""
    )
    table = {"data": study_directory / "t.csv", "y": "y", "lengthscale": 0.3}
    tasks = plan_problem("views", kernel=[RBF(0.3), "rbf"], **table).tasks
    own, named = ([task.point.setting.rho, task.point.setting.sigma] for task in tasks)
    assert_allclose(own, named, rtol=2e-3)


@pytest.mark.parametrize(
    "problem", [{"kernel": "ntk", "inputs": "sphere"}, {"dimensions": 2, "pool": 80}]
)
def test_exact_test_error_of_a_design_matches_mean_over_test_inputs(problem):
    case, rng = (
        plan_problem("learning-curve", n=15, **problem).tasks[0].build_case(),
        np.random.default_rng(0),
    )
    designs = build_random_designs(case)
    design = case.problem.replace(X=designs.draw(15, rng), kernel=designs.kernel, y=np.zeros(15))
    exact = compute_design_errors(designs, design, [15], design.validate_ridges()).test.item()
    sampled = gs.exact_posterior(design, designs.draw(20_000, rng)).sd[15:] ** 2
    assert abs(sampled.mean() - exact) < 4.5 * sampled.std() / np.sqrt(len(sampled))


def test_claims_about_designs_apply_to_a_table_through_a_pool():
    table = {"inputs": "diabetes", "kernel": "linear", "rho": 0.1, "sigma": 1.0, "n": 150}
    claims = ["learning-curve", "proposition", "covariance-condition"]
    results = run_problem(claims, designs=30, **table)
    assert results.attrs["verdict"] == "pass"
    assert [read_task_data(results, claim)[0].pool_size for claim in claims] == [442, 300, 300]
    assert not {task.claim for task in plan_problem(**table).tasks} & set(claims)
