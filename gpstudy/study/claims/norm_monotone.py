"""A function's norm on a point set never falls as the set grows."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import Case, Check, Claim, Outcome, TaskNumbers, at_each, at_most, identity
from gpstudy.claims import exhibits as ex
from gpstudy.maths.theory.norms import compute_subset_norms


def run_experiment(case: Case) -> Outcome:
    truth, X, sizes = case.rkhs_function, case.problem.X, case.sizes(8)
    point_sets = [X[:size] for size in sizes] + [np.vstack([X, truth.centres])]
    norm2, rounding = compute_subset_norms(case.problem, point_sets, truth.values)
    point_counts = np.array([len(T) for T in point_sets])
    where, per_point = at_each("|T|", point_counts.tolist()), norm2 / point_counts
    step_slack = rounding[:-1] + rounding[1:]
    monotonicity = Check(
        "The norm never falls as points are added",
        at_most(norm2[:-1], norm2[1:], step_slack, where),
        {
            "The norm per point never falls": at_most(per_point[:-1], per_point[1:], step_slack),
            "The norm never rises": at_most(norm2[1:], norm2[:-1], step_slack),
        },
        "≤",
    )
    supremum = identity(
        "With the function's centres it reaches the RKHS norm",
        norm2[-1],
        truth.norm2,
        rounding[-1] + truth.rounding,
        {"The Euclidean norm of the values": np.square(truth.values(point_sets[-1])).sum()},
    )
    data = xr.Dataset({"norm2": ("size", norm2), "rkhs_norm2": truth.norm2}, {"size": point_counts})
    return Outcome(data, [monotonicity, supremum])


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    series = [
        ex.line(data["size"], data.norm2 / data.rkhs_norm2, label, colour)
        for colour, (label, data) in enumerate(results)
    ]
    panel = ex.Panel(
        title="Norm on a growing point set",
        x_label="Points in T",
        y_label="‖f[T]‖² / squared RKHS norm",
        series=[*series, ex.horizontal(1, "RKHS norm")],
        log="x",
    )
    caption = (
        "A simulated f, a fixed sum of kernel functions, on nested point sets. The last set "
        "includes the centres of those functions."
    )
    return [ex.Chart(caption=caption, panels=[panel])]


CLAIM = Claim(
    position=2,
    part="Kernels and norms",
    title="The norm grows with the point set",
    statement="For a fixed function, the norm of its values never falls as the point set grows. "
    "Its supremum is the RKHS norm.",
    formulas=[r"T \subseteq T' \;\Rightarrow\; \|f[T]\|_{K[T]}^2 \le \|f[T']\|_{K[T']}^2"],
    why="It defines the RKHS norm by finite matrices, and lets one norm bound the error at any n.",
    run=run_experiment,
    reads=(),
    ignores=("sigma",),
    show=build_exhibits,
    supports_zero_noise=True,
    assumes=(),
)
