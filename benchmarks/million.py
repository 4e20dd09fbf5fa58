"""Time and peak memory for a million inputs, and for a million replicates."""

import numpy as np
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from benchmarks.harness import call_in_subprocess, print_result, read_memory_bytes, time_call


def measure_bracket(n, distribution):
    X = getattr(np.random.default_rng(0), distribution)(size=n)
    X = X / 8 if distribution == "normal" else X
    seconds, risk = time_call(
        gs.expected_risk, gs.Problem(X, Matern(0.2, nu=1.5), 1, 0.3), rtol=0.01
    )
    return (
        seconds,
        read_memory_bytes() / 1e9,
        (risk.upper / risk.lower).item() - 1,
        risk.attrs["rank"],
    )


def measure_replicates(replicate_count):
    problem = gs.Problem(np.linspace(0, 1, 200), Matern(0.2, nu=1.5), 1, 0.3)
    seconds, risk = time_call(
        gs.simulate_risk, problem, np.logspace(-3, 1, 10), replicates=replicate_count
    )
    assert (abs(risk.estimate - risk.exact) < 5 * risk.mcse).all()
    return seconds, read_memory_bytes() / 1e9


def run_benchmark(options):
    for distribution in ("uniform", "normal"):
        seconds, memory, width, rank = call_in_subprocess(measure_bracket, 10**6, distribution)
        print_result(
            f"bracket for 10⁶ {distribution} inputs, s",
            seconds,
            f"width {width:.2%}, rank {rank}",
            at_most=30,
        )
        print_result("  its peak memory, GB", memory, at_most=1)
    (_, base_memory), (seconds, peak_memory) = (
        call_in_subprocess(measure_replicates, replicate_count)
        for replicate_count in (10**4, 10**6)
    )
    print_result(
        "10⁶ replicates: added GB, of which the losses take 0.08",
        peak_memory - base_memory,
        f"{seconds:.1f} s at n = 200",
    )
