"""Failure rates of the `equivalence` claim for the correct ridge, and for ridges 25% off."""

from dataclasses import replace

import numpy as np

from benchmarks.harness import print_result
from gpstudy.comparison.checks import evaluate_checks
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.claim import find_claim
from gpstudy.study.settings.config import read_study

SEED_COUNT = 200


def scale_model_ridge(factor):
    """Return `spectral` with λ scaled through ρ, which changes the posterior sd less than σ."""
    model = ModelFile.find("spectral")
    source = model.source.replace("problem.rho", f"problem.rho / {factor} ** 0.5")
    assert source != model.source, "expected `problem.rho` in the source of `spectral`"
    return replace(model, source=source)


def find_failures(task, level):
    """Return whether a check on the draws fails, and whether any check fails."""
    checks = find_claim(task.claim).run(task.build_case()).checks
    decisions = zip(checks, evaluate_checks(checks, level), strict=True)
    failed = [check for check, decision in decisions if decision.verdict == "fail"]
    return any(check.random for check in failed), bool(failed)


def run_benchmark(options):
    plan = plan_tasks(read_study(None))
    task = next(task for task in plan.tasks if task.claim == "equivalence")
    for factor in (1, 1.25, 0.8):
        model = scale_model_ridge(factor)
        failures = [
            find_failures(replace(task, study_seed=seed, model=model), plan.level)
            for seed in range(SEED_COUNT)
        ]
        sampled_rate, total_rate = np.mean(failures, axis=0)
        target = {"at_most": 0} if factor == 1 else {"at_least": 0.95}
        name = f"failure rate of {SEED_COUNT} seeds at {factor:g}λ*, from the draws"
        print_result(name, sampled_rate, **target)
        print_result("  including the exact check", total_rate, **target)
