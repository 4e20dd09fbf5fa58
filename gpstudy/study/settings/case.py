"""The inputs, problem and truth of one setting, built on demand for a claim's experiment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.filters import FILTERS, SpectralFilter
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.maths.problem import Problem, TextbookProblem
from gpstudy.maths.risk import DataSource
from gpstudy.maths.spectrum import SpectrumCache
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.settings.setting import Setting, draw_inputs, draw_stratified_inputs
from gpstudy.study.settings.user_code import UserCode
from gpstudy.study.settings.values import Effort

# Defaults of `test_input_count`: for comparisons at each input, and for a mean over inputs.
POINTWISE_INPUT_COUNT = 25
RISK_INPUT_COUNT = 256
_CENTRE_COUNT = 5

type DrawInputs = Callable[[str, int, int, np.random.Generator], Array]


class TableRows(NamedTuple):
    """The inputs of a table, and its targets if it has any."""

    X: Array
    y: Array | None


class RKHSFunction(NamedTuple):
    """f = Σ aᵢ k(·, cᵢ), whose squared RKHS norm aᵀK_c a is known to within `rounding`."""

    values: Callable[[Array], Array]
    centres: Array
    norm2: float
    rounding: float


@dataclass(frozen=True)
class Case:
    """The argument of a claim's `run`.

    `seed` fixes the inputs, y and the truth, which every claim on this setting shares.
    `rng` is specific to the task.
    """

    setting: Setting
    seed: int
    rng: np.random.Generator
    effort: Effort = field(default_factory=Effort)
    rows: TableRows | None = None
    model: ModelFile | None = None
    spectra: SpectrumCache | None = None
    test_rows: Array | None = None
    code: Mapping[str, UserCode] = field(default_factory=dict)

    @cached_property
    def kernel(self) -> Kernel:
        setting = self.setting
        if "kernel" in self.code:
            user_kernel: Kernel = self.code["kernel"].load()
            return user_kernel
        return self._build_kernel(setting.kernel, setting.kernel_values)

    def _build_kernel(self, name: str, values: dict[str, Any]) -> Kernel:
        return KERNELS[name].instantiate(**values | {"features": self.setting.term_count})

    @property
    def estimator(self) -> SpectralFilter:
        return FILTERS[self.setting.estimator]

    @cached_property
    def problem(self) -> TextbookProblem:
        """The model that is fitted, without y."""
        return self.problem_of(self.setting.n)

    def problem_of(self, n: int) -> TextbookProblem:
        """Return the problem on the first `n` inputs, or on a grid of `n` inputs."""
        X = self.design(n, self.create_rng(0))
        problem = Problem(X, self.kernel, self.setting.rho, self.setting.sigma)
        problem.gram_matrix.spectra = self.spectra
        return problem.to_textbook("a study")

    @cached_property
    def truth(self) -> TextbookProblem:
        """The model that generates the data. With a fixed `f`, only its σ is used."""
        setting = self.setting
        sigma = setting.sigma if setting.truth_sigma is None else setting.truth_sigma
        truth = self.problem.replace(rho=setting.truth_rho or setting.rho, sigma=sigma)
        if "truth_kernel" in self.code:
            return truth.replace(kernel=self.code["truth_kernel"].load())
        name, values = setting.truth_kernel or setting.kernel, setting.truth_kernel_values
        if (name, values) == (setting.kernel, setting.kernel_values):
            return truth
        return truth.replace(kernel=self._build_kernel(name, values))

    @cached_property
    def f(self) -> Callable[[Array], Array] | None:
        """The user's fixed truth, or None if the truth is drawn from a prior."""
        if "truth_f" not in self.code:
            return None
        if not callable(function := self.code["truth_f"].load()):
            raise InputError(f"f in {self.setting.truth_f} must be a function of the inputs")
        return function  # type: ignore[no-any-return]

    def build_data_source(self, X_test: Array | None) -> DataSource:
        return DataSource.from_problems(self.problem, self.truth, X_test, self.f)

    def design(self, n: int, rng: np.random.Generator) -> Array:
        """Return `n` inputs from the setting's distribution, or the table's first `n` rows."""
        if self.rows is not None:
            return self.rows.X[:n]
        return draw_inputs(self.setting.inputs, n, self.setting.dimensions, rng)

    def draw_shifted_inputs(self, count: int, rng: np.random.Generator) -> Array | None:
        """Return the table of `test_inputs` or `count` draws, or None without that key."""
        if self.test_rows is not None:
            return self._validate_test_rows(self.test_rows)
        if self.setting.test_inputs is None:
            return None
        return draw_inputs(self.setting.test_inputs, count, self.problem.X.shape[1], rng)

    def _validate_test_rows(self, test_rows: Array) -> Array:
        column_count = self.problem.X.shape[1]
        if test_rows.shape[1] != column_count:
            raise InputError(
                f"{self.setting.test_inputs} has {test_rows.shape[1]} columns, "
                f"but the inputs have {column_count}"
            )
        return test_rows

    @cached_property
    def observed(self) -> TextbookProblem:
        """The problem with the table's y, or with a y from the truth if one is given or needed."""
        from gpstudy.simulation.draws.losses import draw_data

        if self.rows is not None and self.rows.y is not None and not self.setting.has_truth:
            return self.problem.replace(y=self.rows.y[: self.setting.n])
        y, _ = draw_data(self.build_data_source(None), None, 1, self.create_rng(1))
        return self.problem.replace(y=y[0])

    @cached_property
    def X_test(self) -> Array:
        """Test inputs for comparisons at each input. Every n of a sweep has the same ones."""
        return self._draw_test_inputs(POINTWISE_INPUT_COUNT, draw_inputs)

    @cached_property
    def X_risk(self) -> Array:
        """Test inputs for an error that is averaged over them: a Latin hypercube, or table rows.

        The standard error of that average is at most sd / √(count − 1).
        """
        return self._draw_test_inputs(RISK_INPUT_COUNT, draw_stratified_inputs)

    def _draw_test_inputs(self, default_count: int, draw: DrawInputs) -> Array:
        """Return the table of `test_inputs`, or else `test_input_count` inputs."""
        setting, rng = self.setting, self.create_rng(2)
        if self.test_rows is not None:
            return self._validate_test_rows(self.test_rows)
        count = setting.test_input_count or default_count
        if self.rows is not None and setting.test_inputs is None:
            return self._select_table_inputs(self.rows.X, count, rng)
        distribution = "uniform" if setting.inputs == "grid" else setting.inputs
        column_count = setting.dimensions if self.rows is None else self.rows.X.shape[1]
        return draw(setting.test_inputs or distribution, count, column_count, rng)

    def _select_table_inputs(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return unused rows of X or, if too few remain, points between pairs of training rows."""
        n = self.setting.largest_n or self.setting.n
        unused_count = len(X) - n
        if unused_count < min(count, POINTWISE_INPUT_COUNT):
            start, end = X[rng.integers(n, size=(2, count))]
            return np.asarray(start + rng.random((count, 1)) * (end - start))
        if count > unused_count and count != RISK_INPUT_COUNT:
            raise InputError(
                f"test_input_count: expected at most the {unused_count:,} rows after n = {n:,}, "
                f"got {count:,}"
            )
        return X[n : n + count]

    @cached_property
    def lam(self) -> Array:
        """The setting's ridges, which may hold 0, or four decades around λ*. Includes λ*.

        At σ = 0, λ* = 0 is added only if K is nonsingular in double precision.
        """
        problem = self.problem
        if problem.is_noiseless:
            default_ridges = problem.gram_matrix.diagonal.mean() * 10 ** np.linspace(-3, 1, 12)
            ridges = problem.validate_ridges(self.setting.lam or default_ridges)
            is_nonsingular = problem.can_solve(0) and problem.spectrum.rank == problem.n
            return np.union1d(ridges, [0.0] if is_nonsingular else [])
        if self.setting.lam is not None:
            others = [lam for lam in self.setting.lam if abs(lam / problem.lam - 1) > 1e-9]
            return problem.validate_ridges(np.union1d(others, [problem.lam]))
        ridges = problem.validate_ridges()[0] * 10 ** np.linspace(-2, 2, 13)
        return np.array([ridge for ridge in ridges if problem.gram_matrix.can_resolve(ridge)])

    @cached_property
    def rkhs_function(self) -> RKHSFunction:
        """A fixed function in the RKHS, of norm ρ."""
        # The keys that choose test inputs must not change the truth.
        setting = replace(self.setting, test_inputs=None, test_input_count=None)
        centres = replace(self, setting=setting, test_rows=None).X_test[:_CENTRE_COUNT]
        problem = self.problem
        weights = self.create_rng(3).normal(size=len(centres))
        weights *= problem.rho / np.sqrt(weights @ problem.gram(centres) @ weights)
        # The terms of aᵀK_c a can cancel, so its rounding error scales with their magnitudes.
        terms = np.abs(weights) @ np.abs(problem.gram(centres)) @ np.abs(weights)
        rounding = float(100 * EPS * terms)
        return RKHSFunction(
            lambda X: problem.gram(X, centres) @ weights, centres, problem.rho**2, rounding
        )

    def sizes(self, count: int, least: int = 1) -> list[int]:
        """Return up to `count` sample sizes from `least` to n, evenly spaced on a log scale."""
        n = self.setting.n
        return sorted({round(size) for size in np.geomspace(min(least, n), n, count)})

    def create_rng(self, stream_index: int) -> np.random.Generator:
        """Return a generator that is seeded identically for every claim on this setting."""
        return np.random.default_rng([self.seed, stream_index])
