"""The interpolant keeps its norm on every larger point set."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import Case, Check, Claim, Outcome, TaskNumbers, at_each, equal
from gpstudy.claims import exhibits as ex
from gpstudy.maths import theory
from gpstudy.maths.theory.norms import compute_subset_norms
from gpstudy.study.experiments.claim import TEST_INPUT_KEYS


def run_experiment(case: Case) -> Outcome:
    problem, truth = case.problem, case.rkhs_function
    subproblem = problem.replace(X=problem.X[: min(6, problem.n)])
    values = truth.values(subproblem.X)
    g = theory.interpolant(subproblem, values)
    all_inputs = problem.with_inputs(case.X_test)
    sizes = np.unique(np.geomspace(subproblem.n, len(all_inputs), 6).round().astype(int))
    point_sets = [all_inputs[:size] for size in sizes]
    norm2, rounding = compute_subset_norms(problem, point_sets, g)
    truth_norm2 = compute_subset_norms(problem, point_sets, truth.values)[0]
    zero_padded_norm2, _ = compute_subset_norms(
        problem, point_sets, lambda T: np.pad(values, (0, len(T) - subproblem.n))
    )
    slack = rounding + rounding[0]
    unchanged = Check(
        "Adding points leaves the interpolant's norm unchanged",
        equal(norm2, norm2[0], slack, at_each("|T|", sizes.tolist())),
        {
            "Any function through the values keeps its norm": equal(truth_norm2, norm2[0], slack),
            "Extending by zeros keeps the norm": equal(zero_padded_norm2, norm2[0], slack),
        },
    )
    data = xr.Dataset(
        {"interpolant_norm2": ("size", norm2), "truth_norm2": ("size", truth_norm2)},
        {"size": sizes},
    )
    return Outcome(data, [unchanged])


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    rows: list[list[ex.Cell]] = [
        [
            label,
            *map(int, data["size"][[0, -1]]),
            *map(float, data.interpolant_norm2[[0, -1]]),
            float(data.truth_norm2[-1]),
        ]
        for label, data in results
    ]
    return [
        ex.Table(
            caption="Squared norms on T and on the larger set T′. f is a simulated function in the "
            "RKHS, and g interpolates its values on T.",
            header=["Problem", "|T|", "|T′|", "g on T", "g on T′", "f on T′"],
            rows=rows,
        )
    ]


CLAIM = Claim(
    position=3,
    part="Kernels and norms",
    title="Interpolation adds no norm",
    statement="The kernel interpolant of values on T has the norm of those values, on every "
    "larger point set and in the RKHS.",
    formulas=[r"g(x) = k_x^\top K^{+} f[T]", r"\|g\|_{\mathcal{H}} = \|f[T]\|_{K[T]}"],
    why="KRR can therefore search a whole function space by solving for n numbers.",
    run=run_experiment,
    reads=TEST_INPUT_KEYS,
    ignores=("sigma",),
    show=build_exhibits,
    supports_zero_noise=True,
    assumes=(),
)
