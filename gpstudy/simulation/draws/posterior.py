"""Posterior draws by NUTS, as a DataTree for ArviZ."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Generator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_array_size
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array, validate_integer
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.simulation.draws import recording
from gpstudy.simulation.draws.nuts import NutsBackend, NutsOutput, PlainNuts, SamplingSchedule
from gpstudy.simulation.draws.prior import require_one_per_input
from gpstudy.simulation.draws.traces import build_data_groups, escape_node_name
from gpstudy.simulation.graph.batches import Batch, get_error_summary
from gpstudy.simulation.graph.density import Density, find_informed_variables, get_variable
from gpstudy.simulation.loading import ModelFile

type Datasets = Sequence[Sequence[Array]]

_DIMENSIONS = {"f": "point", "f_test": "test_point"}
_log = logging.getLogger(__name__)


class PosteriorDraws(NamedTuple):
    """Arrays of shape (chain, draw, ...), by name. Forward draws have no statistics.

    `positions` holds the unconstrained values of the variables that NUTS sampled.
    """

    posterior: dict[str, Array]
    statistics: dict[str, Array]
    positions: Array

    def to_groups(self) -> dict[str, xr.Dataset]:
        groups = {"posterior": self.posterior, "sample_stats": self.statistics}
        return {name: build_draw_dataset(arrays) for name, arrays in groups.items() if arrays}


class Sampler:
    """Draws the variables `names` from the posterior of a model.

    NUTS samples the variables that the data inform, from PyMC's default jittered start. Everything
    else is then computed or drawn forward from each of its draws.
    """

    def __init__(self, model: pm.Model, names: Sequence[str]) -> None:
        self._names = list(names)
        outputs = [get_variable(model, name) for name in names]
        self.density = density = Density(model, find_informed_variables(model))
        if not density.is_continuous:
            raise InputError(
                "the model has discrete variables, which NUTS cannot sample: "
                "sample it yourself and verify the trace"
            )
        self._outputs = Batch(density.replace_variables(outputs), density.values, density.observed)
        self._backend: NutsBackend | None = None

    def sample(self, schedule: SamplingSchedule, rng: np.random.Generator) -> PosteriorDraws:
        """Sample the posterior given the model's observed data."""
        data = self.density.data
        (run,) = self._run_nuts(schedule, rng, [data])
        return self._compute_draws(schedule, run, data, rng)

    def sample_each(
        self, schedule: SamplingSchedule, rng: np.random.Generator, datasets: Datasets
    ) -> Generator[PosteriorDraws]:
        """Sample given each of `datasets` in order, while idle cores start the next ones.

        A data set is one array per observed variable.
        """
        with contextlib.closing(self._run_nuts(schedule, rng, datasets)) as runs:
            for run, data in zip(runs, datasets, strict=True):
                yield self._compute_draws(schedule, run, data, rng)

    def _compute_draws(
        self,
        schedule: SamplingSchedule,
        run: NutsOutput,
        data: Sequence[Array],
        rng: np.random.Generator,
    ) -> PosteriorDraws:
        values = self._outputs(len(run.positions), self.density.split(run.positions), data, rng)
        posterior = {
            name: value.reshape(schedule.chains, schedule.draws, *value.shape[1:])
            for name, value in zip(self._names, values, strict=True)
        }
        shape = (schedule.chains, schedule.draws, run.positions.shape[1])
        return PosteriorDraws(posterior, run.statistics, run.positions.reshape(shape))

    def _run_nuts(
        self, schedule: SamplingSchedule, rng: np.random.Generator, datasets: Datasets
    ) -> Generator[NutsOutput]:
        """Yield the output for each of `datasets`, from `NativeNuts` or else `PlainNuts`."""
        if not self.density.values:
            yield from (
                NutsOutput(np.empty((schedule.chains * schedule.draws, 0)), {}) for _ in datasets
            )
            return
        # Seeds are drawn first, so that they do not depend on how many runs overlap.
        seeds = rng.integers(2**62, size=len(datasets)).tolist()
        if not isinstance(self._backend, PlainNuts):
            completed_count = 0
            try:
                # This imports the private parts of nutpie and PyTensor.
                from gpstudy.simulation.draws.native import NativeNuts

                self._backend = self._backend or NativeNuts(self.density)
                runs = _run_concurrently(self._backend, schedule, seeds, datasets)
                with contextlib.closing(runs):
                    for run in runs:
                        yield run
                        completed_count += 1
                return
            except (InputError, MemoryError):
                raise
            except Exception as error:
                _log.warning(
                    "Sampling through nutpie.compile_pymc_model, which is slower, because "
                    "gpstudy's own compilation failed (%s: %s)",
                    type(error).__name__,
                    get_error_summary(error),
                )
            self._backend = PlainNuts(self.density)
            seeds, datasets = seeds[completed_count:], datasets[completed_count:]
        yield from _run_concurrently(self._backend, schedule, seeds, datasets)


def _run_concurrently(
    backend: NutsBackend, schedule: SamplingSchedule, seeds: list[int], datasets: Datasets
) -> Generator[NutsOutput]:
    """Yield the output for each of `datasets` in order, with concurrent runs on idle cores."""
    pending = (
        backend.start(schedule, seed, data) for seed, data in zip(seeds, datasets, strict=True)
    )
    running: deque[Any] = deque()
    with limit_blas_threads() as core_count:
        try:
            running.extend(islice(pending, max(core_count // schedule.chains, 1)))
            while running:
                run = backend.collect_output(running[0], schedule)
                running.popleft()
                running.extend(islice(pending, 1))
                yield run
        finally:
            for unfinished in running:
                unfinished.cancel()


def sample_posterior(
    problem: Problem,
    model: str | os.PathLike[str] | ModelFile = "spectral",
    X_test: ArrayLike | None = None,
    draws: int = 1000,
    chains: int = 4,
    seed: int = 0,
) -> xr.DataTree:
    """Sample f given the problem's y, through a PyMC model and nutpie's NUTS.

    Parameters
    ----------
    problem : Problem
        The inputs, kernel, scales and y that the model is built for.
    model : str or path
        A built-in model's name, or a file that defines `build(problem)`.
    X_test : array or DataFrame, optional
        Also sample f at these inputs.
    draws : int
        The number of draws that each chain keeps.
    chains : int
        The number of independent chains.
    seed : int
        The same seed gives the same draws.

    Returns
    -------
    DataTree
        `posterior` holds `f` over (chain, draw, point), `f_test` over (chain, draw, test_point),
        and the model's hyperparameters. `sample_stats` is there if NUTS had anything to sample.
        `observed_data` holds y, and `constant_data` the inputs. See also `to_arviz`.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0.0, 0.5, 1.0], RBF(0.3), rho=1.0, sigma=0.1, y=[0.2, 1.1, 0.4])
    >>> gs.sample_posterior(problem, draws=50, chains=2)["posterior"]["f"].shape
    (2, 50, 3)
    """
    require_problem(problem)
    file = ModelFile.find(model)
    draws, chains = validate_integer("draws", draws), validate_integer("chains", chains)
    schedule = build_schedule(file, draws, chains)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    problem.require_y()
    require_array_size(2 * chains * draws * len(problem.with_inputs(X_test)), "draws")
    problem.require_bayes_ridge()
    test_inputs = None if X_test is None else problem.validate_inputs(X_test)
    return sample_trace(file, file.build(problem, X_test), problem, test_inputs, schedule, rng)


def sample_trace(
    file: ModelFile,
    model: pm.Model,
    problem: Problem,
    X_test: Array | None,
    schedule: SamplingSchedule,
    rng: np.random.Generator,
) -> xr.DataTree:
    """Return the trace of `sample_posterior` for the `model` that `file` built for `problem`."""
    names = ["f"] if X_test is None else ["f", "f_test"]
    sampler = Sampler(model, names + [rv.name for rv in model.unobserved_RVs if rv.ndim == 0])
    draws = sampler.sample(schedule, rng)
    for name in names:
        require_one_per_input(name, draws.posterior[name].shape[2:], problem, X_test)
    density, (posterior, _, positions), y = sampler.density, draws, problem.require_y()
    groups = build_data_groups(problem.X, y, X_test)
    noise: xr.Dataset | None
    if file.is_built_in:
        noise = recording.list_noise_models(problem, posterior)[0]
    else:
        for rv in recording.find_hyperparameters(model, density, problem.X):
            if rv.name not in posterior:
                (graph,) = density.replace_variables([rv])
                posterior[str(rv.name)] = recording.evaluate_at_draws(
                    graph, density, positions, rng
                )
        noise = recording.find_normal_noise(model, density, problem, posterior, positions, rng)
    if noise is not None:
        groups["constant_data"].update(noise)
    else:
        # These are as large as f, so they are stored only if `to_arviz` cannot compute them.
        arrays = recording.evaluate_row_likelihood(model, density, y, positions, rng)
        groups |= {name: build_draw_dataset({"f": v}).rename(f="y") for name, v in arrays.items()}
    return xr.DataTree.from_dict(draws.to_groups() | groups)


def build_schedule(file: ModelFile, draws: int, chains: int) -> SamplingSchedule:
    """Return a `SamplingSchedule` that tunes for the `TUNE` steps of `file`, if it defines them."""
    tune = validate_integer("TUNE", getattr(file.module, "TUNE", SamplingSchedule().tune))
    return SamplingSchedule(draws, chains, tune)


def sample_model(
    model: pm.Model, names: Sequence[str], schedule: SamplingSchedule, rng: np.random.Generator
) -> xr.DataTree:
    """Sample the posterior of the variables `names` of `model`."""
    return xr.DataTree.from_dict(Sampler(model, names).sample(schedule, rng).to_groups())


def build_draw_dataset(arrays: dict[str, Array]) -> xr.Dataset:
    """Label `arrays` of shape (chain, draw, ...) with the dimensions that ArviZ expects."""

    def get_dimensions(name: str, axis_count: int) -> list[str]:
        is_named = axis_count == 1 and name in _DIMENSIONS
        return (
            [_DIMENSIONS[name]]
            if is_named
            else [f"{name}_dim_{axis}" for axis in range(axis_count)]
        )

    dataset = xr.Dataset(
        {
            name: (["chain", "draw", *get_dimensions(name, array.ndim - 2)], array)
            for name, array in zip(map(escape_node_name, arrays), arrays.values(), strict=True)
        }
    )
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})
