"""The default study over 20 seeds, and a long study on two workers.

To time the default study alone: python -m benchmarks.study SEED_COUNT.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import gpstudy as gs
from benchmarks.harness import print_result, time_command

LONG_STUDY = """
claims = ["equivalence", "calibration", "expected-risk", "test-risk"]
models = ["spectral", "weights"]
fits = 1000
[[problems]]
kernel = ["matern12", "matern32", "matern52"]
n = [40, 60, 80, 100]
"""


def measure_default_study(seed_count):
    with tempfile.TemporaryDirectory() as directory:
        # The first run fills the compile cache.
        _, *runs = (
            time_command("run", "--seed", seed, "--out", Path(directory, str(seed)), "--json")
            for seed in range(seed_count + 1)
        )
    seconds = [duration for duration, _ in runs]
    verdicts = Counter(json.loads(process.stdout)["verdict"] for _, process in runs)
    print_result(
        f"default study, slowest of {seed_count} seeds, s",
        max(seconds),
        f"median {np.median(seconds):.1f} s",
        at_most=60,
    )
    print_result("  seeds that failed", verdicts["fail"], str(dict(verdicts)), at_most=0)


def measure_worker_speedup(name, study, at_least=None):
    with tempfile.TemporaryDirectory() as temporary_path:
        directory, core = Path(temporary_path), min(os.sched_getaffinity(0))
        (directory / "study.toml").write_text(study)
        arguments = ["run", directory / "study.toml", "--out"]
        serial_seconds, _ = time_command(
            *arguments, directory / "one", preexec_fn=lambda: os.sched_setaffinity(0, {core})
        )
        parallel_seconds, _ = time_command(*arguments, directory / "two", "--workers", 2)
        assert gs.load(directory / "one")["claims"].equals(gs.load(directory / "two")["claims"])
    detail = f"{parallel_seconds:.0f} s against {serial_seconds:.0f} s"
    print_result(
        f"{name} on two workers, speed-up over one core",
        serial_seconds / parallel_seconds,
        detail,
        at_least,
    )


def run_benchmark(options):
    # This runs first to fill the compile cache for both sides of the comparison.
    measure_default_study(seed_count=20)
    measure_worker_speedup("a long study", LONG_STUDY, at_least=1.6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("seed_count", type=int)
    measure_default_study(parser.parse_args().seed_count)
