"""A claim of your own. Check it with: gpstudy run examples/mallows.toml"""

import numpy as np
import xarray as xr

import gpstudy as gs
from gpstudy.claims import Check, Claim, Outcome, at_each, exhibits, mean_compared


def run(case):
    problem, lam, seed = case.problem, case.lam[case.lam > 0], case.rng.integers(2**32)
    y = gs.sample_prior(problem, draws=case.effort.replicates, seed=seed).y.values
    hats = [np.linalg.solve(problem.K + ridge * np.eye(problem.n), problem.K) for ridge in lam]
    naive = np.transpose([np.mean((y - y @ hat) ** 2, axis=1) for hat in hats]) - problem.sigma**2
    cp = naive + [2 * problem.sigma**2 * np.trace(hat) / problem.n for hat in hats]
    risk, where = gs.expected_risk(problem, lam).risk.values, at_each("λ", lam)
    control = {"No penalty": mean_compared(naive, "=", risk, where)}
    check = Check("Cp is unbiased", mean_compared(cp, "=", risk, where), control, random=True)
    data = xr.Dataset({"cp": ("lam", cp.mean(axis=0)), "risk": ("lam", risk)}, {"lam": lam})
    return Outcome(data, [check])


def build_charts(results):
    series = []
    for color_index, (label, data) in enumerate(results):
        series.append(exhibits.line(data.lam, data.risk, label, color_index))
        series.append(exhibits.points(data.lam, data.cp, "", color_index))
    panel = exhibits.Panel(title="Cp", x_label="Ridge λ", y_label="Error", series=series, log="xy")
    return [exhibits.Chart(caption="The mean of Cp (points) on the error (lines).", panels=[panel])]


CLAIM = Claim(
    title="Mallows' Cp estimates the error",
    statement="The residuals, with a penalty for the effective dimension N, estimate the error.",
    formulas=[r"C_p = \|y - \hat f\|^2 / n - \sigma^2 + 2 \sigma^2 N / n"],
    run=run,
    show=build_charts,
)
