"""Fits per second of simulation-based calibration, against simuk on `gp.Latent` at n = 50."""

import numpy as np
import simuk
from scipy import stats

from benchmarks.harness import call_in_subprocess, print_result, time_call
from benchmarks.problems import build_latent_model, make_matern_problem
from gpstudy.study.experiments.calibration_ranks import SCHEDULE, SpectralRanker

UNTHINNED_DRAW_COUNT = SCHEDULE.draws * SCHEDULE.thin


def compute_uniformity_p_value(ranks, draw_count):
    return stats.kstest((ranks + 0.5) / (draw_count + 1), "uniform").pvalue


def measure_gpstudy(fit_count):
    """Return the fits per second, and the p-value of the ranks' uniformity."""
    problem, rng = make_matern_problem(50), np.random.default_rng(0)
    seconds, ranks = time_call(
        lambda: SpectralRanker(problem, problem.sigma, rng).compute_ranks(fit_count)
    )
    return fit_count / seconds, compute_uniformity_p_value(ranks[:, 0], SCHEDULE.draws)


def measure_simuk(fit_count):
    """Return the same for simuk, with equal numbers of chains, tuning steps and draws."""
    schedule = {"draws": UNTHINNED_DRAW_COUNT, "tune": SCHEDULE.tune, "chains": 1}
    sbc = simuk.SBC(
        build_latent_model(make_matern_problem(50)),
        num_simulations=fit_count,
        sample_kwargs=schedule | {"nuts_sampler": "nutpie"},
        seed=0,
        progress_bar=False,
    )
    seconds, _ = time_call(sbc.run_simulations)
    ranks = sbc.simulations["prior_sbc"]["f_rotated_"].values.reshape(fit_count, -1)[:, 0]
    return fit_count / seconds, compute_uniformity_p_value(ranks, UNTHINNED_DRAW_COUNT)


def run_benchmark(options):
    rate, p_value = call_in_subprocess(measure_gpstudy, 200)
    baseline_rate, baseline_p_value = call_in_subprocess(measure_simuk, 20)
    assert p_value > 1e-3, f"expected uniform ranks from gpstudy, got p = {p_value}"
    assert baseline_p_value > 1e-3, f"expected uniform ranks from simuk, got p = {baseline_p_value}"
    detail = f"{rate:.0f} against {baseline_rate:.2f}"
    print_result("fits per second, ratio to simuk", rate / baseline_rate, detail, at_least=50)
