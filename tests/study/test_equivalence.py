"""`equivalence` checks the posterior covariance, and not only its diagonal."""

from dataclasses import replace

import numpy as np
import pytest

from gpstudy.comparison.checks import evaluate_checks
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.claim import find_claim
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.setting import Setting

SETTING = Setting("matern32", "uniform", 20, 1.3, 0.3, 0.2)
SOURCE = """
import pymc as pm
import gpstudy as gs

def build(problem, X_test=None):
    covariance = gs.Covariance(problem)
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=covariance)
        gp.marginal_likelihood("y", problem.X, problem.y, problem.sigma)
        for name, inputs in dict(f=problem.X, f_test=X_test).items():
            if name == {independent!r}:
                mean, variance = gp.predict(inputs, diag=True)
                pm.Normal(name, mean, variance**0.5)
            else:
                gp.conditional(name, inputs)
    return model
"""


def decide_checks(setting, model):
    case = Case(setting, 0, np.random.default_rng(0), model=model)
    return evaluate_checks(find_claim("equivalence").run(case).checks, 1e-4)


@pytest.mark.parametrize(
    ("independent", "verdict"), [("f", "fail"), ("f_test", "fail"), ("", "pass")]
)
def test_independent_draws_fail_only_in_the_correlations(tmp_path, independent, verdict):
    path = tmp_path / "model.py"
    path.write_text(SOURCE.format(independent=independent))
    decisions = decide_checks(SETTING, ModelFile.find(path))
    assert [d.verdict for d in decisions if "correlations" in d.name] == [verdict] * 2
    assert [d.verdict for d in decisions if "correlations" not in d.name] == ["pass"] * 3


def test_uncorrelated_posterior_passes_with_another_control():
    decisions = decide_checks(replace(SETTING, lengthscale=1e-6), ModelFile.find("spectral"))
    assert {d.verdict for d in decisions} == {"pass"}
    assert {d.control for d in decisions if "correlations" in d.name} == {"A correlation of 0.9"}


def test_random_checks_share_the_false_alarm_level():
    decisions = decide_checks(SETTING, ModelFile.find("spectral"))
    assert sum(d.level for d in decisions) == pytest.approx(1e-4)
