"""Monte Carlo losses of KRR or another spectral filter on replicates drawn through a PyMC model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from gpstudy.core.limits import require_array_size, split_into_blocks
from gpstudy.core.threads import create_block_executor, limit_blas_threads
from gpstudy.core.validation import EPS, Array, validate_integer
from gpstudy.maths.filters import RIDGE, Estimator, SpectralFilter, validate_estimator
from gpstudy.maths.problem import Problem, TextbookProblem, require_problem
from gpstudy.maths.risk import (
    DataSource,
    Truth,
    centre_truth,
    compute_exact_risk,
    compute_misspecified_risk,
)
from gpstudy.maths.solvers.dense import compute_conditioning_ridge, solve_least_norm
from gpstudy.maths.solvers.interface import Solver
from gpstudy.maths.solvers.selection import select_exact_path, select_risk_path
from gpstudy.maths.spectrum import FilterFactors
from gpstudy.simulation.draws.prior import draw_prior
from gpstudy.simulation.graph.batches import Batch
from gpstudy.simulation.loading import ModelFile

_VERIFIED_REPLICATE_COUNT = 3
_VERIFIED_ROW_COUNT = 5
# Kalman filters are cached up to this many ridges times rows. The rest are rerun for each block.
_MAX_CACHED_FILTER_ROWS = 2**24


class Replicates(NamedTuple):
    """One row per replicate of f, of y, and of f at the test inputs, which may be empty."""

    f: Array
    y: Array
    f_test: Array


class Losses(NamedTuple):
    """`loss` has shape (replicate, lam). `of_mean` is the loss of the mean error, per ridge."""

    loss: Array
    of_mean: Array


class LossSimulator(ABC):
    """Draws replicates from a model's prior, or its likelihood given `f`, and computes losses."""

    model_name: str
    # The names of f and y in the model, in the coordinates that `compute_losses` works in.
    variables: tuple[str, str]
    # Replicates times inputs in one block of draws.
    block_cell_count = 2**18

    def __init__(
        self,
        problem: TextbookProblem,
        lam: Array,
        X_test: Array | None,
        f: Array | None,
        estimator: SpectralFilter,
    ) -> None:
        self.problem = problem
        self.lam = lam
        self.X_test = X_test
        self.estimator = estimator
        self.verified_ridge_index = int(
            np.argmin(np.abs(np.log(lam.clip(1e-300)) - np.log(max(problem.lam, 1e-300))))
        )
        has_random_test_values = X_test is not None and f is None
        model = ModelFile.find(self.model_name).build(
            problem, X_test if has_random_test_values else None
        )
        outputs = [model[name] for name in self.variables]
        if has_random_test_values:
            outputs.append(model["f_test"])
        self._batch = Batch(outputs, fixed=[] if f is None else outputs[:1])
        self._fixed_values = [] if f is None else [self.to_model_coordinates(f[: problem.n])]
        self._f_test = np.empty(0) if f is None else f[problem.n :]

    def draw_replicates(self, count: int, rng: np.random.Generator) -> Replicates:
        f, y, *f_test = self._batch(count, fixed=self._fixed_values, rng=rng)
        return Replicates(f, y, f_test[0] if f_test else np.tile(self._f_test, (count, 1)))

    def to_model_coordinates(self, values: Array) -> Array:
        return values

    @abstractmethod
    def compute_losses(self, sample: Replicates) -> Array:
        """Return the loss of each replicate in `sample` at every ridge."""

    @abstractmethod
    def verify_losses(self, sample: Replicates, loss: Array) -> None:
        """Raise `ArithmeticError` if an independent computation disagrees with the solver.

        The simulation and the formula share the solver, so comparing them cannot detect its errors.
        """


class SpectralSimulator(LossSimulator):
    """Works in the eigenbasis of K, where all ridges cost about as much as one."""

    model_name = "spectral"
    variables = ("f_rotated", "y_rotated")

    def __init__(
        self,
        problem: TextbookProblem,
        lam: Array,
        X_test: Array | None,
        f: Array | None,
        estimator: SpectralFilter,
    ) -> None:
        if X_test is not None:
            require_array_size(problem.n * len(X_test), "X_test")
        super().__init__(problem, lam, X_test, f, estimator)
        mu, U = problem.spectrum.values, problem.spectrum.vectors
        self._factors = estimator.compute_factors(mu, lam)
        self._cross = None if X_test is None else U.T @ problem.gram(problem.X, X_test)

    def to_model_coordinates(self, values: Array) -> Array:
        return values @ self.problem.spectrum.vectors

    def compute_losses(self, sample: Replicates) -> Array:
        return self._compute_filter_losses(sample, self._factors)

    def _compute_filter_losses(self, sample: Replicates, factors: FilterFactors) -> Array:
        if self._cross is not None:
            errors = ((sample.y * w) @ self._cross - sample.f_test for w in factors.inverse)
            return np.column_stack([np.square(error).mean(axis=1) for error in errors])
        # The error is shrinkage·noise − complement·f, so all ridges need three matrix products.
        f, noise = sample.f, sample.y - sample.f
        shrinkage, complement = factors.fit_fraction.T, factors.residual_fraction.T
        total = (
            (f * f) @ complement**2
            - (f * noise) @ (2 * shrinkage * complement)
            + (noise * noise) @ shrinkage**2
        )
        return np.asarray(total.clip(0) / f.shape[1])

    def verify_losses(self, sample: Replicates, loss: Array) -> None:
        """Recompute some losses by direct solve, without the eigendecomposition."""
        problem, verified = self.problem, slice(_VERIFIED_REPLICATE_COUNT)
        mu, U = problem.spectrum.values, problem.spectrum.vectors
        if self.estimator is not RIDGE:  # Only ridge has a direct solve.
            first_replicates = Replicates(*(part[verified] for part in sample))
            loss = self._compute_filter_losses(
                first_replicates, RIDGE.compute_factors(mu, self.lam)
            )
        # NumPy's threads would still be spinning when SciPy's need the cores.
        with limit_blas_threads():
            rotated = np.vstack([sample.f[verified], sample.y[verified], mu * sample.y[verified]])
            f, y, Ky = np.split(rotated @ U.T, 3)
        lam = self.lam[self.verified_ridge_index]
        weights = solve_least_norm(problem.gram_matrix, lam, y.T).T
        if self.X_test is None:
            error = (y - lam * weights if lam > 0 else weights @ problem.K) - f
        else:
            error = weights @ problem.gram(problem.X, self.X_test) - sample.f_test[verified]
        direct = np.sqrt(np.square(error).mean(axis=1))
        scale = np.abs(y).max() + np.abs(error).max()
        # Cancellation in the fast path's squares leaves an error of about √EPS.
        ridge = compute_conditioning_ridge(problem.gram_matrix, self.lam)[self.verified_ridge_index]
        tolerance = (problem.gram_matrix.estimate_solve_rounding(ridge) + 1e-7) * scale
        has_equal_loss = (
            np.abs(direct - np.sqrt(loss[: len(y), self.verified_ridge_index])).max() <= tolerance
        )
        has_equal_product = (
            np.abs(y @ problem.K - Ky).max() <= 1e-9 * problem.gram_matrix.norm * scale
        )
        if not (has_equal_loss and has_equal_product):
            raise ArithmeticError("the eigendecomposition of K disagrees with a direct solve")


class SeriesSimulator(LossSimulator):
    """Uses the state-space solver, in O(n) time for each replicate and ridge."""

    model_name = "statespace"
    variables = ("f", "y")
    # The filter runs several replicates at once, and NumPy maps arrays of this size to huge pages.
    block_cell_count = 2**20

    def __init__(
        self,
        problem: TextbookProblem,
        lam: Array,
        X_test: Array | None,
        f: Array | None,
        estimator: SpectralFilter,
    ) -> None:
        super().__init__(problem, lam, X_test, f, estimator)
        # A filter's memory grows with the added features and with test inputs.
        array_count = 1 + len(problem.gram_matrix.added_features) + (0 if X_test is None else 2)
        cached_ridges = lam[: _MAX_CACHED_FILTER_ROWS // (array_count * problem.n)]
        self._path = select_exact_path(problem.gram_matrix)
        self._solvers = {ridge: self._path.factorize(ridge) for ridge in cached_ridges}

    def draw_replicates(self, count: int, rng: np.random.Generator) -> Replicates:
        # Normal draws are the largest cost, and SFC64 makes them a fifth faster than PCG64.
        fast_rng = np.random.Generator(np.random.SFC64(rng.integers(2**63, size=2)))
        return super().draw_replicates(count, fast_rng)

    def _get_solver(self, lam: float) -> Solver:
        return self._solvers.get(lam) or self._path.factorize(lam)

    def compute_losses(self, sample: Replicates) -> Array:
        loss = np.empty((len(sample.y), len(self.lam)))
        for index, lam in enumerate(self.lam):
            error = self._get_solver(lam).compute_posterior_mean(sample.y.T, self.X_test).T
            error -= sample.f if self.X_test is None else sample.f_test
            loss[:, index] = np.einsum("ij,ij->i", error, error) / error.shape[1]
        return loss

    def verify_losses(self, sample: Replicates, loss: Array) -> None:
        """Check some rows of (K + λI)w = y with the kernel function, not its state-space form."""
        gram, y, lam = self.problem.gram_matrix, sample.y[0], self.lam[self.verified_ridge_index]
        solver = self._get_solver(lam)
        weights = solver.solve(y)
        inputs = gram.X if self.X_test is None else self.X_test
        rows = np.linspace(0, len(inputs) - 1, _VERIFIED_ROW_COUNT).astype(int)
        cross = gram.evaluate_cross(inputs[rows])
        residual = cross @ weights - solver.compute_posterior_mean(y, self.X_test)[rows]
        sizes = np.abs(cross)
        rounding = 100 * EPS * (1 + sizes.sum(axis=1) / lam) * np.abs(y).max()
        if not (np.abs(residual) <= rounding + 1e-9 * sizes @ np.abs(weights)).all():
            raise ArithmeticError("the state-space form of the kernel disagrees with its formula")


_SIMULATORS = {cls.model_name: cls for cls in (SpectralSimulator, SeriesSimulator)}


def simulate_losses(
    problem: TextbookProblem,
    lam: Array,
    X_test: Array | None,
    f: Array | None,
    replicates: int,
    rng: np.random.Generator,
    estimator: SpectralFilter = RIDGE,
) -> Losses:
    """Return the losses of `simulate_risk`, for validated arguments and a centred `problem`."""
    require_array_size(replicates * len(lam), "replicates")
    simulator_type = _SIMULATORS[select_risk_path(problem.gram_matrix, estimator).representation]
    simulator = simulator_type(problem, lam, X_test, f, estimator)
    loss = np.empty((replicates, len(lam)))
    width = max(len(problem.with_inputs(X_test)), 64)
    blocks = split_into_blocks(replicates, width, max(simulator.block_cell_count, 2 * width))
    streams = rng.spawn(len(blocks))
    first_replicates: list[Replicates] = []

    def simulate_block(block: int) -> Array:
        rows = blocks[block]
        sample = simulator.draw_replicates(rows.stop - rows.start, streams[block])
        loss[rows] = simulator.compute_losses(sample)
        if block == 0:
            first_replicates.append(sample)
        return np.concatenate([part.sum(axis=0) for part in sample])

    with create_block_executor() as pool:
        total = functools.reduce(np.add, pool.map(simulate_block, range(len(blocks))))
    simulator.verify_losses(first_replicates[0], loss)
    mean = np.split(total[None] / replicates, [problem.n, 2 * problem.n], axis=1)
    return Losses(loss, simulator.compute_losses(Replicates(*mean))[0])


def simulate_errors(
    problem: Problem,
    lam: Array,
    X_test: Array | None,
    source: DataSource,
    replicates: int,
    rng: np.random.Generator,
    estimator: SpectralFilter = RIDGE,
) -> Iterator[Array]:
    """Yield f̂ − f at each ridge in `lam`, shape (replicates, inputs), for the same data.

    The fit of ridge is a direct solve, so it shares no eigendecomposition with the formulas.
    """
    require_array_size(4 * replicates * len(source.offset), "replicates")
    require_array_size(problem.n * len(problem.X if X_test is None else X_test), "X_test")
    y, f = draw_data(source, X_test, replicates, rng)
    cross = problem.K if X_test is None else problem.gram(problem.X, X_test)
    if estimator is RIDGE:
        yield from (y @ solve_least_norm(problem.gram_matrix, ridge, cross) - f for ridge in lam)
        return
    U, factors = problem.spectrum.vectors, estimator.compute_factors(problem.spectrum.values, lam)
    gains, basis = (factors.fit_fraction, U.T) if X_test is None else (factors.inverse, U.T @ cross)
    rotated = y @ U
    yield from ((rotated * gain) @ basis - f for gain in gains)


def draw_data(
    source: DataSource, X_test: Array | None, replicates: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw y, and f at `X_test`, or at the training inputs if `X_test` is None."""
    n, file = source.model.n, ModelFile.find("spectral")
    target_offset = source.offset if X_test is None else source.offset[n:]
    if not source.random:
        model = file.build(source.model)
        likelihood = Batch([model["y"]], fixed=[model["f_rotated"]])
        (noise,) = likelihood(replicates, fixed=[np.zeros(n)], rng=rng)
        return source.offset[:n] + noise, target_offset
    names = ["y", "f" if X_test is None else "f_test"]
    y, f = draw_prior(file.build(source.model, X_test), names, replicates, rng)
    return source.offset[:n] + y, target_offset + f


def build_loss_dataset(loss: Array, lam: Array, exact: Array) -> xr.Dataset:
    """Return `loss` with its mean and standard error over independent replicates."""
    sd = np.array([column.std(ddof=1) for column in loss.T])  # Column-wise needs no copy.
    return xr.Dataset(
        {
            "loss": (("replicate", "lam"), loss),
            "estimate": ("lam", loss.mean(axis=0)),
            "mcse": ("lam", sd / np.sqrt(len(loss))),
            "exact": ("lam", exact),
        },
        {"lam": lam},
    )


def simulate_risk(
    problem: Problem,
    lam: ArrayLike | None = None,
    X_test: ArrayLike | None = None,
    f: Truth | None = None,
    replicates: int = 2000,
    seed: int = 0,
    truth: Problem | None = None,
    estimator: Estimator = "ridge",
) -> xr.Dataset:
    """Estimate `expected_risk` from replicates drawn through PyMC.

    The model is `statespace` for ridge on a long series with a Matérn kernel, or else `spectral`.

    Parameters
    ----------
    problem, lam, X_test, f
        As in `expected_risk`.
    replicates : int
        How many data sets to draw. All ridges use the same ones.
    seed : int
        Fixes the draws.
    truth : Problem, optional
        As in `expected_risk`. The replicates are drawn through its `spectral` model.
    estimator : str or function
        As in `expected_risk`. With one `seed`, all estimators get the same data sets, unless the
        model differs.

    Returns
    -------
    Dataset
        `loss` over (replicate, lam), and its `estimate`, `mcse` and `exact` value over `lam`.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> risk = gs.simulate_risk(problem)
    >>> bool(abs(risk.estimate - risk.exact) < 4 * risk.mcse)
    True
    """
    require_problem(problem)
    centred = problem.to_textbook("simulate_risk")
    spectral_filter = validate_estimator(estimator)
    select_risk_path(problem.gram_matrix, spectral_filter)  # Checks the size limit.
    test_inputs = None if X_test is None else problem.validate_inputs(X_test)
    ridges, count = problem.validate_ridges(lam), validate_integer("replicates", replicates, 2)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    if truth is None:
        fixed = centre_truth(problem, test_inputs, f)
        loss = simulate_losses(
            centred, ridges, test_inputs, fixed, count, rng, spectral_filter
        ).loss
        exact = compute_exact_risk(centred, ridges, test_inputs, fixed, spectral_filter)
        return build_loss_dataset(loss, ridges, exact.total)
    source = DataSource.from_problems(problem, truth, test_inputs, f)
    require_array_size(count * len(ridges), "replicates")
    errors = simulate_errors(centred, ridges, test_inputs, source, count, rng, spectral_filter)
    loss = np.column_stack([np.square(error).mean(axis=1) for error in errors])
    exact = compute_misspecified_risk(centred, ridges, test_inputs, source, spectral_filter)
    return build_loss_dataset(loss, ridges, exact.total)
