"""The expected squared norm of a prior draw is ρ² times the rank."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import Case, Check, Claim, Outcome, SquaredNorm, TaskNumbers, at_each, mean_loss
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths.theory.norms import compute_squared_norms
from gpstudy.simulation.draws.prior import draw_prior
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.risk_exhibits import build_size_panel


def run_experiment(case: Case) -> Outcome:
    replicate_count, rho2, sigma2 = (
        case.effort.replicates,
        case.setting.rho**2,
        case.setting.sigma**2,
    )
    sizes, ranks, norms = case.sizes(4, least=4), [], []
    for size in sizes:
        problem = case.problem_of(size)
        model = ModelFile.find("spectral").build(problem)
        norms.append(
            compute_squared_norms(
                problem.spectrum, draw_prior(model, ["f"], replicate_count, case.rng)[0]
            )
        )
        ranks.append(problem.spectrum.rank)
    beta = draw_prior(
        ModelFile.find("weights").build(case.problem), ["beta"], replicate_count, case.rng
    )[0]

    def check_mean_norm(name: str, estimate: Array, counts: Array, where: list[str]) -> Check:
        distributions = [
            SquaredNorm.from_weights(np.full(count, rho2), replicate_count) for count in counts
        ]
        wrong = {"σ² for ρ²": sigma2 * counts, "Twice ρ": 4 * rho2 * counts}
        return mean_loss(name, estimate, distributions, rho2 * counts, wrong, where)

    estimate, rank, p = np.mean(norms, axis=1), np.array(ranks), np.array(beta.shape[1:])
    checks = [
        check_mean_norm("E‖f‖ₖ² = ρ² rank K", estimate, rank, at_each("n", sizes)),
        check_mean_norm(
            "E‖β‖² = ρ²p", np.square(beta).sum(axis=1).mean(), p, at_each("p", p.tolist())
        ),
    ]
    data = xr.Dataset(
        {
            "norm2": (("size", "replicate"), norms),
            "estimate": ("size", estimate),
            "mcse": ("size", rho2 * np.sqrt(2 * rank / replicate_count)),
            "exact": ("size", rho2 * rank),
        },
        {"size": sizes},
    )
    return Outcome(data, checks)


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    series = []
    for colour, (label, data) in enumerate(results):
        scaled = data / data.attrs["rho"] ** 2
        series.append(ex.line(data["size"], scaled.exact, label, colour))
        series.append(ex.points(data["size"], scaled.estimate, "", colour, 2 * scaled.mcse))
    panel = build_size_panel("Squared norm of prior draws", "E‖f‖ₖ² / ρ²", series)
    caption = (
        "Lines are the rank of K, as far as double precision resolves it. Points are means over "
        "PyMC's prior draws, with bars of two Monte Carlo errors."
    )
    return [ex.Chart(caption=caption, panels=[panel])]


CLAIM = Claim(
    position=7,
    part="A truth drawn from the prior",
    title="The RKHS norm of prior draws",
    statement="Each direction in which the prior varies adds ρ² to a draw's expected squared norm.",
    formulas=[r"E \|f\|_K^2 = \rho^2 \operatorname{rank} K", r"E \|\beta\|^2 = \rho^2 p"],
    why="Where rank K grows with n, so does the norm, which the naive bound assumes is fixed.",
    run=run_experiment,
    reads=("replicates",),
    show=build_exhibits,
    supports_zero_noise=True,
    sweep_metric=SweepMetric(
        "estimate", "Squared norm of f (f simulated)", priority=15, is_error=False
    ),
)
