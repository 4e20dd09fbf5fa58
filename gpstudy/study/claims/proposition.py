"""Where the sample covers the population, the population's spectrum bounds the test error."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    MATCHED_TRUTH,
    SAME_INPUTS,
    Case,
    Check,
    Claim,
    Outcome,
    TaskNumbers,
    at_each,
    at_most,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.maths import theory
from gpstudy.study.experiments.designs import (
    RANDOM_DESIGNS,
    build_feature_designs,
    format_population_label,
    get_feature_design_keys,
)
from gpstudy.study.experiments.risk_exhibits import TEST_ERROR, build_size_panel, format_error_label

_PILOT_DESIGN_COUNT = 5
_NEVER_HELD = undecided("The premise never held, so nothing was tested. Raise n.")


def run_experiment(case: Case) -> Outcome:
    population, draw, pool_size = build_feature_designs(case)
    mu, rho, sigma = population.eigenvalues, case.setting.rho, case.setting.sigma
    lam, sizes, design_count = case.problem.lam, case.sizes(7, least=2), case.effort.designs
    error, min_lam_n = np.empty((2, len(sizes), design_count))
    for index, design in np.ndindex(error.shape):
        n = sizes[index]
        S = population.moment(draw(n, case.rng))
        error[index, design] = sum(theory.parameter_risk(S, mu, n, lam, rho, sigma))
        min_lam_n[index, design] = theory.least_lam_n(S, mu)
    premise_held = min_lam_n <= lam / np.array(sizes)[:, None]
    bounds = np.array(
        [
            [theory.proposition_bound(mu, n, lam, rho, sigma, sharp=sharp) for n in sizes]
            for sharp in (False, True)
        ]
    )
    where = np.repeat(at_each("n", sizes), design_count)[premise_held.ravel()].tolist()
    checks = []
    for name, bound in zip(["The lecture's bound", "The sharper bound"], bounds, strict=True):
        bound_by_design = np.broadcast_to(bound[:, None], error.shape)
        controls = {"The bound without its premise": at_most(error, bound_by_design)}
        if premise_held.any():
            halved = np.broadcast_to(bounds[1, :, None] / 2, error.shape)
            controls["σ²N*/n for the bound"] = at_most(error[premise_held], halved[premise_held])
        test = (
            at_most(error[premise_held], bound_by_design[premise_held], where=where)
            if premise_held.any()
            else _NEVER_HELD
        )
        share = f"{premise_held.sum()} of {premise_held.size}"
        title = f"{name}, on the {share} designs that met the premise"
        checks.append(Check(title, test, controls, "≤"))
    data = xr.Dataset(
        {
            "error": (("size", "design"), error),
            "premise_held": (("size", "design"), premise_held),
            "bound": (("form", "size"), bounds),
            "rank": len(mu),
            "pool_size": pool_size,
        },
        {"size": sizes, "form": ["lecture", "sharp"]},
    )
    return Outcome(data, checks)


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    def build_panel(label: str, data: xr.Dataset) -> ex.Panel:
        n, premise_held = data["size"].broadcast_like(data.error).values, data.premise_held.values
        return build_size_panel(
            format_population_label(label, data),
            format_error_label(TEST_ERROR),
            [
                ex.points(
                    n[~premise_held] / 1.05,
                    data.error.values[~premise_held],
                    f"Premise failed ({(~premise_held).sum()})",
                    1,
                ),
                ex.points(
                    n[premise_held] * 1.05,
                    data.error.values[premise_held],
                    f"Premise held ({premise_held.sum()})",
                    0,
                ),
                ex.dashed(
                    data["size"], data.bound.sel(form="lecture"), "The lecture's bound", None
                ),
                ex.line(data["size"], data.bound.sel(form="sharp"), "The sharper bound", None),
            ],
        )

    caption = (
        "One point per design, at λ*, exact over the population of test inputs. The bounds apply "
        "only to designs that meet the premise."
    )
    return [ex.Chart(caption=caption, panels=[build_panel(*result) for result in results])]


def _is_premise_likely(case: Case) -> bool:
    """Return whether the features are known, and S* ≼ 2S + λₙI holds on a few pilot designs."""
    if not case.setting.has_population:
        return False
    (population, draw, _), n, rng = build_feature_designs(case), case.setting.n, case.create_rng(5)
    moments = (population.moment(draw(n, rng)) for _ in range(_PILOT_DESIGN_COUNT))
    return all(
        theory.least_lam_n(S, population.eigenvalues) <= case.problem.lam / n for S in moments
    )


CLAIM = Claim(
    position=15,
    part="From in-sample to test error",
    title="From the population's spectrum to the test error",
    statement="If a design's second moment S and the population's S* meet the premise below, the "
    "population's eigenvalues bound its test error.",
    formulas=[
        r"S^* \preceq 2 S + \lambda_n I",
        r"\text{error} \le 4 \left(\lambda_n \rho^2 + \frac{\sigma^2}{n}\right)"
        r" \sum_j \min(1, \mu_j^* / \lambda_n)",
        r"\text{error} \le 2 \max(\lambda_n \rho^2, \sigma^2 / n) \, N^*",
    ],
    why="It extends the rates for the in-sample error against f to new inputs.",
    run=run_experiment,
    reads=get_feature_design_keys,
    show=build_exhibits,
    needs=RANDOM_DESIGNS,
    assumes=(MATCHED_TRUTH, SAME_INPUTS),
    runs_by_default=_is_premise_likely,
)
