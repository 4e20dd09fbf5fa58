"""The accuracy of `predict_learning_curve` on public tables, and its speed against scikit-learn.

To run one part: python -m benchmarks.held_out accuracy --half held-out, or ... speed.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import ShuffleSplit, learning_curve

import gpstudy as gs
from benchmarks.harness import print_result, time_call, time_median
from benchmarks.public_tables import HALVES, load_tables
from gpstudy.core.defaults import TABLE_KERNEL
from gpstudy.core.threads import limit_blas_threads
from gpstudy.fitting.tuning.table_problem import tune_stationary
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.study.claims.held_out_curve import TOLERANCE, list_checked_sizes
from gpstudy.study.experiments.table_splits import measure_held_out_errors

MAX_ROWS = 1000
MAX_TUNING_ROWS = 300
# Sizes below the checked range, which are reported but not scored.
SMALL_SIZES = [10, 25]


def build_problem(table, rng):
    """Return a problem on a sample of `table`, with the default kernel tuned on its first rows."""
    rows = rng.permutation(len(table.y))[:MAX_ROWS]
    X, y = pd.get_dummies(table.X, drop_first=True).to_numpy(float)[rows], table.y[rows]
    fit = tune_stationary(X[:MAX_TUNING_ROWS], y[:MAX_TUNING_ROWS])
    kernel = KERNELS[TABLE_KERNEL].instantiate(lengthscale=tuple(fit.lengthscale))
    return gs.Problem(X, kernel, fit.rho, fit.sigma, y, fit.mean)


def compute_ratios(problem, sizes, rng):
    """Return the predicted over the measured error at `sizes`, and each relative MCSE."""
    samples = [
        measure_held_out_errors(
            problem.K, problem.centre_y(), problem.lam, n, max(10, 10_000 // n), rng
        )
        for n in sizes
    ]
    measured = np.array([errors.mean() for errors in samples])
    mcse = np.array([errors.std(ddof=1) / np.sqrt(len(errors)) for errors in samples])
    return gs.predict_learning_curve(problem, sizes).risk.values / measured, mcse / measured


def measure_accuracy(half):
    misses = []
    for table in load_tables(half):
        rng = np.random.default_rng(0)
        with limit_blas_threads():
            problem = build_problem(table, rng)
            sizes = [*SMALL_SIZES, *list_checked_sizes(problem.n)]
            ratios, mcse = compute_ratios(problem, sizes, rng)
        small, checked = np.split(ratios, [len(SMALL_SIZES)])
        misses.append(np.abs(checked - 1))
        detail = (
            f"{problem.n} rows; ratios {checked.min():.2f} to {checked.max():.2f}; "
            f"MCSE ≤ {mcse[len(SMALL_SIZES) :].max():.1%}; at n = {SMALL_SIZES}: {small.round(2)}"
        )
        print_result(
            f"{table.source.name}: largest miss", misses[-1].max(), detail, at_most=TOLERANCE
        )
    print_result("Median miss over tables and sizes", np.median(np.hstack(misses)), at_most=0.05)
    print_result("Median of the tables' largest misses", np.median([m.max() for m in misses]))


def measure_speed(row_count=2000, size_count=20, split_count=50):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 5))
    y = np.sin(X).sum(axis=1) + 0.3 * rng.normal(size=row_count)
    sizes = np.geomspace(50, 0.8 * row_count, size_count).round().astype(int)
    lengthscale, lam = 2.0, 0.09

    def predict_curve():
        problem = gs.Problem(X, RBF(lengthscale), 1, None, y)
        return gs.predict_learning_curve(problem, sizes, lam).risk.values

    seconds, predicted = time_median(predict_curve)
    reference_seconds, (_, _, scores) = time_call(
        learning_curve,
        KernelRidge(alpha=lam, kernel="rbf", gamma=0.5 / lengthscale**2),
        X,
        y,
        train_sizes=sizes,
        cv=ShuffleSplit(split_count, test_size=0.2, random_state=0),
        scoring="neg_mean_squared_error",
    )
    max_miss = np.abs(predicted / -scores.mean(axis=1) - 1).max()
    detail = f"{seconds:.2f} s against {reference_seconds:.1f} s; largest miss {max_miss:.1%}"
    print_result("Speed-up over learning_curve", reference_seconds / seconds, detail, at_least=20)


def run_benchmark(options):
    measure_accuracy(options.half)
    measure_speed()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.held_out", description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("--half", choices=HALVES, default="tuning")
    arguments = parser.parse_args()
    if arguments.part == "speed":
        measure_speed()
    else:
        measure_accuracy(arguments.half)
