"""The ranks of prior draws of a problem among the posterior draws of a model fitted to their y."""

import math
from collections.abc import Iterator

import numpy as np
import pymc as pm

from gpstudy.comparison.chains import compute_mcse
from gpstudy.core.validation import Array
from gpstudy.maths.problem import TextbookProblem
from gpstudy.simulation.draws.nuts import SamplingSchedule
from gpstudy.simulation.draws.posterior import PosteriorDraws, Sampler, build_schedule
from gpstudy.simulation.draws.prior import draw_prior, require_one_per_input
from gpstudy.simulation.graph.batches import evaluate_graphs
from gpstudy.simulation.loading import ModelFile

# A prior draw has one of 100 ranks among 99 nearly independent posterior draws.
SCHEDULE = SamplingSchedule(draws=99, chains=1, tune=100, thin=3)
QUANTITIES = ["f at the first input", "mean of f", "log likelihood"]
MAX_THINNING = 100
_PILOT_FIT_COUNT, _PILOT_DRAW_COUNT = 3, 2000
_PROBE_SCHEDULE = SamplingSchedule(draws=10, chains=1, tune=20)


class SpectralRanker:
    """Fits `spectral`, with the noise sd `sigma`, to data that are drawn from `problem`.

    It works in the eigenbasis of K, where a draw costs O(n) and not O(n²).
    """

    def __init__(self, problem: TextbookProblem, sigma: float, rng: np.random.Generator) -> None:
        file, U = ModelFile.find("spectral"), problem.spectrum.vectors
        self._prior, self._rng = file.build(problem), rng
        model = file.build(problem.replace(sigma=sigma, y=np.zeros(problem.n)))
        self._sampler = Sampler(model, ["f_rotated"])
        # The rotation preserves distances, so the likelihood is computed in the eigenbasis.
        self._readout = np.column_stack([U[0], U.mean(axis=0)])

    def compute_ranks(self, fits: int) -> Array:
        """Return the ranks for new data sets, of shape (fits, quantities)."""
        truths, observations = draw_prior(self._prior, ["f_rotated", "y_rotated"], fits, self._rng)
        fitted = self._sampler.sample_each(SCHEDULE, self._rng, [[y] for y in observations])
        ranks = []
        for draws, truth, y in zip(fitted, truths, observations, strict=True):
            f = draws.posterior["f_rotated"][0]
            ranks.append(_rank_truth(truth, f, y, self._readout, self._rng))
        return np.array(ranks)


class ModelRanker:
    """Fits any model file to data that are drawn from `problem`, and not from the model.

    Attributes
    ----------
    schedule : Schedule
        Its thinning is twice the autocorrelation time of the ranked quantities in pilot fits.
    """

    def __init__(self, file: ModelFile, problem: TextbookProblem, rng: np.random.Generator) -> None:
        self._file, self._problem, self._rng = file, problem, rng
        self._prior = ModelFile.find("spectral").build(problem)
        self._readout = np.column_stack([np.eye(problem.n, 1), np.full(problem.n, 1 / problem.n)])
        (observations,) = draw_prior(self._prior, ["y"], _PILOT_FIT_COUNT, rng)
        self._shared_sampler = self._build_shared_sampler(observations[0], observations[1])
        self.schedule = self._select_schedule(observations)

    def compute_ranks(self, fits: int) -> Array:
        """Return the ranks for new data sets, of shape (fits, quantities)."""
        truths, observations = draw_prior(self._prior, ["f", "y"], fits, self._rng)
        fitted = zip(
            self._sample_each(self.schedule, observations), truths, observations, strict=True
        )
        return np.array(
            [_rank_truth(truth, f, y, self._readout, self._rng) for f, truth, y in fitted]
        )

    def _build_model(self, y: Array) -> pm.Model:
        model: pm.Model = self._file.build(self._problem.replace(y=y))
        return model

    def _build_shared_sampler(self, y: Array, other_y: Array) -> Sampler | None:
        """Return one sampler for all data sets, or None if the model has to be rebuilt for each.

        Replacing the observed values misses any other use of y, such as a prior centred on its
        mean. So the replacement has to reproduce the draws of a model that is built for `other_y`.
        """
        model, other_model = self._build_model(y), self._build_model(other_y)
        data, other_data = _get_observed_values(model), _get_observed_values(other_model)
        if [array.shape for array in data] != [array.shape for array in other_data]:
            return None
        sampler, seed = Sampler(model, ["f"]), self._rng.integers(2**62)
        (replaced,) = sampler.sample_each(
            _PROBE_SCHEDULE, np.random.default_rng(seed), [other_data]
        )
        rebuilt = Sampler(other_model, ["f"]).sample(_PROBE_SCHEDULE, np.random.default_rng(seed))
        return sampler if np.array_equal(replaced.posterior["f"], rebuilt.posterior["f"]) else None

    def _select_schedule(self, observations: Array) -> SamplingSchedule:
        pilot = build_schedule(self._file, _PILOT_DRAW_COUNT, 1)
        fitted = zip(self._sample_each(pilot, observations), observations, strict=True)
        values = np.hstack([_compute_quantities(f, y, self._readout) for f, y in fitted]).T
        thinning = math.ceil(2 * _estimate_autocorrelation_time(values))
        return SCHEDULE._replace(tune=pilot.tune, thin=max(thinning, SCHEDULE.thin))

    def _sample_each(self, schedule: SamplingSchedule, observations: Array) -> Iterator[Array]:
        """Yield the draws of f, of shape (draws, n), given each row of `observations`."""
        models = map(self._build_model, observations)
        fitted: Iterator[PosteriorDraws]
        if self._shared_sampler is None:
            fitted = (Sampler(model, ["f"]).sample(schedule, self._rng) for model in models)
        else:
            datasets = list(map(_get_observed_values, models))
            fitted = self._shared_sampler.sample_each(schedule, self._rng, datasets)
        for draws in fitted:
            require_one_per_input("f", draws.posterior["f"].shape[2:], self._problem, None)
            yield draws.posterior["f"][0]


def _get_observed_values(model: pm.Model) -> list[Array]:
    arrays = evaluate_graphs([model.rvs_to_values[rv] for rv in model.observed_RVs])
    # The sampler computes a float32 model in float64.
    return [array.astype(float) if array.dtype.kind == "f" else array for array in arrays]


def _estimate_autocorrelation_time(values: Array) -> float:
    """Return the maximum draws per effective draw, over the mean and sd of each row."""
    values = values[values.std(axis=1) > 0]
    if not len(values):
        return 1.0
    mcse = compute_mcse(values[:, None])
    # With N independent normal draws, MCSE² / variance is 1/N for a mean and 1/(2N) for an sd.
    return float((values.shape[1] * mcse**2 / values.var(axis=1) * [[1], [2]]).max())


def _compute_quantities(f: Array, y: Array, readout: Array) -> Array:
    """Return `QUANTITIES` for each row of f. The log likelihood is up to an affine map."""
    return np.column_stack([f @ readout, -np.square(y - f).sum(axis=1)])


def _rank_truth(
    truth: Array, draws: Array, y: Array, readout: Array, rng: np.random.Generator
) -> Array:
    """Return the rank of `truth` among `draws` for each quantity, with ties broken at random."""
    values = _compute_quantities(np.vstack([truth, draws]), y, readout)
    ties = (values[1:] == values[0]).sum(axis=0)
    return np.asarray((values[1:] < values[0]).sum(axis=0) + rng.integers(ties + 1))
