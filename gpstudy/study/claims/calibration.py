"""Simulation-based calibration of a study's models, on data drawn from the problem."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import Case, Check, Claim, Outcome, TaskNumbers, Test, frequency, undecided
from gpstudy.claims import exhibits as ex
from gpstudy.comparison.hypothesis_tests import MIN_REPLICATES
from gpstudy.core.validation import Array
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.calibration_ranks import (
    MAX_THINNING,
    QUANTITIES,
    SCHEDULE,
    ModelRanker,
    SpectralRanker,
)

_RANK_THRESHOLDS = np.array([5, 10, 25, 50, 75, 90, 95])
_BLOCK_SIZE = MIN_REPLICATES
# Far below the level of any check, so that early stopping adds nothing to it.
_EARLY_STOP_LEVEL = 1e-9
# The built-in models that are exact, from the fastest to sample to the slowest.
_MODELS_BY_SPEED = ("spectral", "marginal", "weights", "statespace", "latent")
# The stored label of the model under test.
_TESTED_VARIANT = "The right model"
_F_COLUMNS, _LIKELIHOOD_COLUMNS = slice(2), slice(2, 3)
_NOT_MIXED = undecided(
    f"NUTS needs more than {MAX_THINNING} steps per independent draw on this model, so its "
    "ranks were not computed. Reparameterise the model, or raise its TUNE."
)


def run_experiment(case: Case) -> Outcome:
    problem, fits, rng = case.problem, case.effort.fits, case.rng
    tested_ranks, is_mixed = _rank_tested_model(case)
    # Noise this large leaves the posterior equal to the prior.
    huge_sigma = 1e6 * (problem.sigma + problem.rho * np.sqrt(problem.gram_matrix.norm))
    ranks, checks = {_TESTED_VARIANT: tested_ranks}, []
    for name, columns, control, sigma in [
        ("The ranks of f are uniform", _F_COLUMNS, "σ divided by 3", problem.sigma / 3),
        (
            "The ranks of the log likelihood are uniform",
            _LIKELIHOOD_COLUMNS,
            "Ignores the data",
            huge_sigma,
        ),
    ]:
        ranks[control] = _collect_ranks(SpectralRanker(problem, sigma, rng), fits, columns)
        test = _test_uniformity(tested_ranks, columns) if is_mixed else _NOT_MIXED
        controls = {control: _test_uniformity(ranks[control], columns)}
        checks.append(Check(name, test, controls, random=True))
    stored = np.full((len(ranks), fits, len(QUANTITIES)), np.nan)
    for row, variant_ranks in zip(stored, ranks.values(), strict=True):
        row[: len(variant_ranks)] = variant_ranks
    data = xr.Dataset(
        {"ranks": (("variant", "fit", "quantity"), stored)},
        {"variant": list(ranks), "quantity": QUANTITIES},
    )
    return Outcome(data, checks)


def _rank_tested_model(case: Case) -> tuple[Array, bool]:
    """Return the ranks of the case's model, and whether NUTS mixes well enough to compute any."""
    problem, fits, file = case.problem, case.effort.fits, case.model
    if file is None or _is_spectral(file):
        return SpectralRanker(problem, problem.sigma, case.rng).compute_ranks(fits), True
    ranker = ModelRanker(file, problem, case.rng)
    if ranker.schedule.thin > MAX_THINNING:
        return np.empty((0, len(QUANTITIES))), False
    return _collect_ranks(ranker, fits, _F_COLUMNS, _LIKELIHOOD_COLUMNS), True


def _test_uniformity(ranks: Array, columns: slice) -> Test:
    below = (ranks[:, columns, None] < _RANK_THRESHOLDS).sum(axis=0)
    where = [
        f"{quantity}, rank < {threshold}"
        for quantity in QUANTITIES[columns]
        for threshold in _RANK_THRESHOLDS
    ]
    return frequency(below, len(ranks), "=", _RANK_THRESHOLDS / (SCHEDULE.draws + 1), where)


def _collect_ranks(ranker: SpectralRanker | ModelRanker, fits: int, *checked: slice) -> Array:
    """Return the ranks of `fits` fits, or of fewer if all `checked` columns are far from uniform.

    So a check never passes on fewer than `fits`.
    """

    def are_all_rejected(ranks: Array) -> bool:
        tests = (_test_uniformity(ranks, columns) for columns in checked)
        return all(test(_EARLY_STOP_LEVEL).rejected for test in tests)

    ranks = ranker.compute_ranks(min(fits, _BLOCK_SIZE))
    while len(ranks) < fits and not are_all_rejected(ranks):
        ranks = np.vstack([ranks, ranker.compute_ranks(min(fits - len(ranks), _BLOCK_SIZE))])
    return ranks


def _is_spectral(model: ModelFile) -> bool:
    return model.is_built_in and model.name == "spectral"


def _select_models(models: list[ModelFile]) -> Sequence[ModelFile | None]:
    """Return the fastest of the built-in `models`, and all of the user's."""
    speeds = {name: index for index, name in enumerate(_MODELS_BY_SPEED)}
    built_in = [model for model in models if model.is_built_in]
    built_in.sort(key=lambda model: speeds.get(model.name, len(speeds)))
    selected = [*built_in[:1], *(model for model in models if not model.is_built_in)]
    # The results of `spectral` alone are stored under the problem's label, with no model name.
    return [None] if all(map(_is_spectral, selected)) else selected


def _get_rank_fractions(data: xr.Dataset, variant: str, quantity: str) -> list[float]:
    ranks = data.ranks.sel(variant=variant, quantity=quantity).dropna("fit")
    return [(rank + 0.5) / (SCHEDULE.draws + 1) for rank in ranks.values.tolist()]


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    plotted_labels = list(dict.fromkeys(label for label, _ in results))[:2]
    rows: list[list[ex.Cell]] = []
    curves: dict[str, dict[str, tuple[xr.Dataset, str]]] = {label: {} for label in plotted_labels}
    for label, data in results:
        model = data.attrs["model"] or "spectral"
        fit_count = int(data.ranks.sel(variant=_TESTED_VARIANT, quantity=QUANTITIES[0]).count())
        rows.append([label, model, fit_count])
        if label in curves and fit_count:
            curves[label][f"Model {model}"] = data, _TESTED_VARIANT
    # Every model of a problem has the same two controls, so those of the first are plotted.
    for label in plotted_labels:
        data = next(data for other, data in results if other == label)
        curves[label] |= {f"Control, {name}": (data, name) for name in data.variant.values[1:]}
    table = ex.Table(
        caption="The models that were tested: every model file of the study, and the fastest of "
        "its built-in models. f and y come from the problem, and a model only fits them. Fitting "
        "stops early once the ranks are far from uniform.",
        header=["Problem", "Model", "Fits"],
        rows=rows,
    )
    plots = [
        ex.RankPlot(
            caption=f"{label}: the ranks, as the difference from the uniform ECDF, with a 99% "
            "simultaneous band. The controls are the spectral model with a wrong σ. A model that "
            "ignores the data is calibrated for f, and only the likelihood exposes it.",
            ranks={
                f"{title}: {quantity}": _get_rank_fractions(data, variant, quantity)
                for title, (data, variant) in variants.items()
                for quantity in QUANTITIES[1:]
            },
        )
        for label, variants in curves.items()
    ]
    return [*plots, table]


CLAIM = Claim(
    position=9,
    part="A truth drawn from the prior",
    title="The sampler is calibrated",
    statement="The rank of a prior draw among the posterior draws given its own y is uniform, "
    "for any quantity q, including one that depends on y.",
    formulas=[r"\#\{\, i \le m : q(f_i, y) < q(f, y) \,\} \sim \text{Uniform}\{0, \dots, m\}"],
    why="It tests the whole posterior and its sampler, with no formula for the answer.",
    run=run_experiment,
    show=build_exhibits,
    reads=("fits",),
    per_model=True,
    select_models=_select_models,
    is_slow=True,
)
