"""How many independent inputs make S* ≼ 2S + λₙI likely."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    SAME_INPUTS,
    Case,
    Check,
    Claim,
    Outcome,
    TaskNumbers,
    frequency,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.study.experiments.designs import (
    RANDOM_DESIGNS,
    FeatureDesigns,
    build_feature_designs,
    format_population_label,
    get_feature_design_keys,
)

LAM_N = np.array([0.1, 0.03, 0.01])
_MAX_SAMPLE_SIZE = 8192


def run_experiment(case: Case) -> Outcome:
    source = build_feature_designs(case)
    population, design_count = source.population, case.effort.designs
    dimension = [theory.effective_dimension(population.eigenvalues, lam_n) for lam_n in LAM_N]
    leverage = [population.leverage(lam_n) for lam_n in LAM_N]
    sufficient = list(map(theory.sufficient_n, dimension, leverage))
    size_grid = np.geomspace(1, min(2 * max(sufficient), _MAX_SAMPLE_SIZE), 18).round()
    sizes = np.unique([*size_grid, *(n for n in sufficient if n <= _MAX_SAMPLE_SIZE)]).astype(int)
    min_ridges = np.array(
        [_compute_min_ridges(source, sizes, case.rng) for _ in range(design_count)]
    )
    failures = (min_ridges[:, None, :] > LAM_N[:, None]).sum(axis=0)
    guarantee = np.array(
        [
            [theory.condition_failure_bound(n, N, L) if n >= 10 * L else np.nan for n in sizes]
            for N, L in zip(dimension, leverage, strict=True)
        ]
    )
    where = np.array([[f"λₙ = {lam_n:g}, n = {n:,}" for n in sizes] for lam_n in LAM_N])
    is_guaranteed, exceeds_dimension = (
        guarantee < 1,
        sizes >= np.minimum(dimension, sizes[-1])[:, None],
    )
    test = undecided(
        f"The guarantee starts beyond the {_MAX_SAMPLE_SIZE:,} inputs that are simulated."
    )
    if is_guaranteed.any():
        labels = where[is_guaranteed].tolist()
        test = frequency(
            failures[is_guaranteed], design_count, "≤", guarantee[is_guaranteed], labels
        )
    check = Check(
        "The condition fails no more often than guaranteed",
        test,
        {
            "n ≥ N* suffices for 95%": frequency(
                failures[exceeds_dimension],
                design_count,
                "≤",
                0.05,
                where[exceeds_dimension].tolist(),
            )
        },
        "≤",
        random=True,
    )
    is_sufficient = np.maximum.accumulate(failures[:, ::-1], axis=1)[:, ::-1] <= 0.05 * design_count
    data = xr.Dataset(
        {
            "least_lam_n": (("design", "size"), min_ridges),
            "frequency": (("lam_n", "size"), 1 - failures / design_count),
            "guarantee": (("lam_n", "size"), 1 - guarantee),
            "rank": len(population.eigenvalues),
            "pool_size": source.pool_size,
            "dimension": ("lam_n", dimension),
            "leverage": ("lam_n", leverage),
            "sufficient_n": ("lam_n", sufficient),
            "observed_n": (
                "lam_n",
                np.where(is_sufficient.any(axis=1), sizes[is_sufficient.argmax(axis=1)], np.nan),
            ),
        },
        {"lam_n": LAM_N, "size": sizes},
    )
    return Outcome(data, [check])


def _compute_min_ridges(
    source: FeatureDesigns, sizes: Array, rng: np.random.Generator
) -> list[float]:
    """Draw one design, and return the smallest λₙ that meets the condition at each size."""
    features = source.population.features(source.draw(int(sizes[-1]), rng))
    moments = np.cumsum(
        [rows.T @ rows for rows in np.split(features, sizes[:-1].astype(int))], axis=0
    )
    mu = source.population.eigenvalues
    return [theory.least_lam_n(moment / n, mu) for moment, n in zip(moments, sizes, strict=True)]


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    panels, rows = [], list[list[ex.Cell]]()
    for label, data in results:
        series = []
        for colour, lam_n in enumerate(data.lam_n.values):
            selected = data.sel(lam_n=lam_n)
            series.append(ex.line(data["size"], selected.frequency, f"λₙ = {lam_n:g}", colour))
            series.append(ex.dashed(data["size"], selected.guarantee, "", colour))
            numbers = [lam_n, selected.dimension, selected.leverage]
            observed = (
                "not reached"
                if selected.observed_n.isnull()
                else f"{float(selected.observed_n):,.0f}"
            )
            counts = [f"{float(selected.sufficient_n):,.0f}", observed]
            rows.append([format_population_label(label, data), *map(float, numbers), *counts])
        panels.append(
            ex.Panel(
                title=format_population_label(label, data),
                x_label="Sample size n",
                y_label="Share of designs where it holds",
                series=series,
                log="x",
            )
        )
    return [
        ex.Chart(
            caption="How often the condition held (solid), and the lower bound on its "
            "probability (dashed), at any simulated n ≥ 10L.",
            panels=panels,
        ),
        ex.Table(
            caption="The n that guarantees the condition with probability 95%, and the first "
            "simulated n from which it held that often. L is a bound on sup‖z‖².",
            header=["Problem", "λₙ", "N*", "L", "Sufficient n", "Observed n"],
            rows=rows,
        ),
    ]


CLAIM = Claim(
    position=16,
    part="From in-sample to test error",
    title="When the premise holds",
    statement="The lecture leaves open when S* ≼ 2S + λₙI. For independent inputs it fails with "
    "exponentially small probability once n ≥ 10L, where L bounds the squared norm of the "
    "whitened features z = (S* + λₙI)^(−1/2) φ(x).",
    formulas=[
        r"P(\text{fails}) \le N^* \exp\left(-\frac{(1 - \ln 2)\, n}{2 L}\right)",
        r"n \ge L \max(10, \; 6.52 \ln(N^* / \delta))",
    ],
    why="The data needed depend on the effective dimension, and not on the number of features.",
    run=run_experiment,
    reads=get_feature_design_keys,
    ignores=("rho", "sigma"),
    show=build_exhibits,
    supports_zero_noise=True,
    needs=RANDOM_DESIGNS,
    assumes=(SAME_INPUTS,),
    runs_by_default=lambda case: case.setting.has_population,
)
