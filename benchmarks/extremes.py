"""Correct studies at extreme settings, where rounding must not cause a failure or a crash."""

import warnings
from collections import Counter

import numpy as np

import gpstudy as gs
from benchmarks.harness import print_result
from gpstudy.comparison.checks import combine_verdicts, evaluate_checks
from gpstudy.maths.kernels.registry import KERNELS, TABLE_KERNELS
from gpstudy.study.claims import list_claim_names
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.claim import Claim, find_claim
from gpstudy.study.settings.config import read_study
from gpstudy.study.settings.values import INPUT_NAMES

# These compile a sampler for each setting, so they run on every tenth setting only.
SAMPLED_CLAIMS = ("equivalence", "calibration")
SPECIAL_PAIRS = [
    ("power-law", "uniform"),
    ("power-law", "grid"),
    ("rbf", "gaussian"),
    ("dot", "gaussian"),
    ("ntk", "sphere"),
]
SAMPLE_SIZES = {"replicates": 400, "designs": 30, "draws": 300, "chains": 2, "fits": 30}
# The significance level per task, for a false-alarm rate of 1% over 10,000 tasks.
LEVEL = 1e-6
# Never run. With it, a study accepts the keys that the claim under test does not read.
READS_EVERY_KEY = Claim(title="Reads every key", statement="", run=None, assumes=())


def sample_extreme_problem(seed):
    """Return a [[problems]] table whose values span many orders of magnitude."""
    rng = np.random.default_rng(seed)

    def sample_log_uniform(low, high, size=None):
        return np.asarray(10 ** rng.uniform(low, high, size)).tolist()

    kernel, inputs = str(rng.choice(list(KERNELS))), str(rng.choice(INPUT_NAMES))
    if rng.random() < 0.3:
        kernel, inputs = SPECIAL_PAIRS[rng.integers(len(SPECIAL_PAIRS))]
    rho = sample_log_uniform(-8, 8)
    noise_ratio = sample_log_uniform(-6, 7)
    problem = {
        "kernel": kernel,
        "inputs": inputs,
        "n": int(rng.choice([1, 2, 3, 5, 8, 20, 50])),
        "lengthscale": sample_log_uniform(-4, 6),
        "rho": rho,
        "sigma": rho * noise_ratio,
        "alpha": 1 + sample_log_uniform(-3, 1.69),
    }
    if (kernel, inputs) == ("rbf", "gaussian") and 0.01 < problem["lengthscale"] < 0.3:
        problem["lengthscale"] *= 30  # Shorter ones take minutes, with hundreds of features.
    if rng.random() < 0.5:
        problem["lam"] = sample_log_uniform(-10, 16, rng.integers(1, 4))
    if rng.random() < 0.6:
        problem["features"] = int(rng.choice([1, 2, 3, 10, 80]))
    if seed % 4 == 2:  # A ridge near the minimum, or a very large one.
        problem["rho"] = sample_log_uniform(-25, 25)
        noise_ratio = (
            sample_log_uniform(-5.9, -4) if rng.random() < 0.5 else sample_log_uniform(6, 20)
        )
        problem["sigma"] = problem["rho"] * noise_ratio
        if "lam" in problem:
            problem["lam"] = [sample_log_uniform(10, 50)]
    return problem | sample_optional_keys(problem, rng)


def sample_optional_keys(problem, rng):
    """Return random values for `pool`, `dimensions`, `test_inputs`, `lam` and `truth`."""
    keys, is_power_law = {"pool": int(rng.choice([2, 10, 60]))}, problem["kernel"] == "power-law"
    if problem["inputs"] not in ("grid", "diabetes") and not is_power_law and rng.random() < 0.7:
        keys["dimensions"] = int(rng.choice([2, 3, 12, 40]))
    if rng.random() < 0.15:
        keys["test_inputs"] = str(rng.choice(["uniform", "gaussian"]))
    if rng.random() < 0.2:
        keys["lam"] = [0, *problem.get("lam", [])]
    if rng.random() < 0.35:
        keys["truth"] = {key: problem[key] * 10 ** rng.uniform(-3, 3) for key in ("rho", "sigma")}
        if is_power_law:
            keys["truth"]["alpha"] = 1 + 10 ** rng.uniform(-2, 1.6)
        elif rng.random() < 0.7:
            keys["truth"]["kernel"] = str(rng.choice(TABLE_KERNELS))
    return keys


def run_claims(seed, claims):
    """Yield each claim's name, verdict and failure reason on the extreme problem of `seed`."""
    problem = sample_extreme_problem(seed)
    # Some claims run only where they are named, and a named one is refused if it does not apply.
    for claim in sorted(claims):
        try:
            study = read_study(
                {"seed": seed, "claims": [claim, READS_EVERY_KEY], "problems": [problem]}
                | SAMPLE_SIZES
            )
            tasks = [task for task in plan_tasks(study).tasks if task.claim == claim]
        except gs.InputError as error:
            if not str(error).startswith("no problem checks"):
                yield "", "refused", str(error)
                return
            continue
        for task in tasks:
            yield claim, *run_task(task)


def run_task(task):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            decisions = evaluate_checks(find_claim(task.claim).run(task.build_case()).checks, LEVEL)
    except Exception as error:
        return "crash", f"{type(error).__name__}: {error}"
    failed = [
        f"{d.name} ({d.where}): {d.estimate:.6g} against {d.exact:.6g} ± {d.detectable:.2g}"
        for d in decisions
        if d.verdict == "fail"
    ]
    return combine_verdicts(d.verdict for d in decisions), "; ".join(failed)


def count_verdicts(seeds, sampling_interval=10):
    """Count the verdicts, and print each failure and crash."""
    counts = Counter()
    for seed in seeds:
        sampled = seed % sampling_interval == 0
        claims = [name for name in list_claim_names() if sampled or name not in SAMPLED_CLAIMS]
        for claim, verdict, reason in run_claims(seed, claims):
            counts[verdict] += 1
            if verdict in ("fail", "crash"):
                print(f"  {claim}, seed {seed}: {verdict}: {reason}", flush=True)
    return counts


def run_benchmark(options):
    seeds = range(3000, 3200)
    counts = count_verdicts(seeds)
    detail = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    failure_count = counts["fail"] + counts["crash"]
    print_result(
        f"failures and crashes on {len(seeds)} extreme settings", failure_count, detail, at_most=0
    )
