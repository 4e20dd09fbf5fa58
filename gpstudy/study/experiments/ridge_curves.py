"""Learning curves over random designs at any ridge, for the prior or a fixed truth."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from gpstudy.comparison.checks import Check
from gpstudy.comparison.hypothesis_tests import MAX_RELATIVE_ERROR, mean_loss
from gpstudy.core.validation import Array, evaluate_function
from gpstudy.maths import theory
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import DataSource, ErrorDistribution, compute_exact_risk
from gpstudy.maths.solvers.dense import compute_conditioning_ridge
from gpstudy.maths.spectrum import compute_ridge_filter
from gpstudy.maths.theory.curves import solve_effective_ridge
from gpstudy.simulation.draws.losses import simulate_errors
from gpstudy.study.experiments.designs import RandomDesigns
from gpstudy.study.experiments.loss_checks import bound_error_rounding
from gpstudy.study.settings.case import POINTWISE_INPUT_COUNT, Case

_SIMULATED_SIZE_COUNT = 3


@dataclass(frozen=True)
class RidgeCurves:
    """The learning curves of `case` over `designs`, which must use a pool for a fixed truth."""

    case: Case
    designs: RandomDesigns

    @cached_property
    def lam(self) -> Array:
        """The listed ridges with λ*. At σ = 0, λ* is included only if no ridge is listed."""
        problem, listed = self.case.problem, self.case.setting.lam
        if listed is None:
            return np.array([problem.lam])
        others = [lam for lam in listed if abs(lam - problem.lam) > 1e-9 * problem.lam]
        return np.unique(listed if problem.is_noiseless else [*others, problem.lam])

    @cached_property
    def _pool_values(self) -> Array | None:
        """The fixed truth at each input of the pool, or None if f is drawn from the prior."""
        f, pool = self.case.f, self.designs.pool
        return None if f is None or pool is None else evaluate_function("f", f, pool.X)

    def _build_problem(self, X: Array, X_test: Array) -> tuple[TextbookProblem, Array | None]:
        """Return the problem on the design X with the true σ, and any fixed f at X and X_test."""
        case, values = self.case, self._pool_values
        problem = case.problem.replace(X=X, kernel=self.designs.kernel, sigma=case.truth.sigma)
        if values is None:
            return problem, None
        return problem, values[problem.with_inputs(X_test).ravel().astype(int)]

    def _find_solvable_ridges(self, problem: TextbookProblem) -> np.typing.NDArray[np.intp]:
        return np.flatnonzero([problem.can_solve(lam) for lam in self.lam])

    def compute_errors(self, sizes: list[int], test_input_count: int) -> tuple[Array, Array]:
        """Return the test errors by design, ridge and size, and their relative rounding error.

        An error is NaN where double precision cannot resolve the fit.
        """
        case, shape = self.case, (len(self.lam), len(sizes))
        errors, rounding = np.full((case.effort.designs, *shape), np.nan), np.zeros(shape)
        for design_errors in errors:
            X = self.designs.draw(sizes[-1], case.rng)
            X_test = self.designs.draw(test_input_count, case.rng)
            for size_index, n in enumerate(sizes):
                problem, f = self._build_problem(X[:n], X_test)
                if not len(indices := self._find_solvable_ridges(problem)):
                    continue
                lam, gram = self.lam[indices], problem.gram_matrix
                design_errors[indices, size_index] = compute_exact_risk(
                    problem, lam, X_test, f
                ).total
                ridges = compute_conditioning_ridge(gram, lam)
                rounding[indices, size_index] = np.maximum(
                    rounding[indices, size_index], [*map(gram.estimate_solve_rounding, ridges)]
                )
        return errors, rounding

    def check_simulation(self) -> Check:
        """Check the errors of one design against direct solves on data drawn through PyMC."""
        case, replicate_count = self.case, self.case.effort.replicates
        X = self.designs.draw(case.setting.n, case.rng)
        X_test = self.designs.draw(POINTWISE_INPUT_COUNT, case.rng)
        rows, distributions, where = [], [], []
        for n in case.sizes(_SIMULATED_SIZE_COUNT):
            problem, f = self._build_problem(X[:n], X_test)
            source = DataSource.from_problems(problem, problem, X_test, f)
            for lam in self.lam[self._find_solvable_ridges(problem), None]:
                (simulated,) = simulate_errors(
                    problem, lam, X_test, source, replicate_count, case.rng
                )
                errors = ErrorDistribution.from_problem(problem, lam[0], X_test, source)
                (ridge,) = compute_conditioning_ridge(problem.gram_matrix, lam)
                rounding = bound_error_rounding(problem, ridge, X_test, source, errors).mean()
                (exact,) = compute_exact_risk(problem, lam, X_test, f).total
                rows.append((np.square(simulated).mean(), exact, rounding))
                distributions.append(errors.build_loss_distribution(replicate_count))
                where.append(f"n = {n:,}, λ = {lam[0]:.3g}")
        estimates, exacts, roundings = np.transpose(rows)
        # Without noise, the least-norm fit can be exact, and then has no relative error to test.
        is_resolved = roundings <= MAX_RELATIVE_ERROR * exacts
        indices = np.flatnonzero(is_resolved | ~is_resolved.any())
        return mean_loss(
            "The simulated error of one design, at each ridge",
            estimates[indices],
            [distributions[index] for index in indices],
            exacts[indices],
            {"Twice the error": 2 * exacts[indices]},
            [where[index] for index in indices],
            roundings[indices],
        )

    def predict_errors(self, sizes: list[int]) -> Array:
        """Return the eigenlearning prediction by ridge and size."""
        designs, pool, truth = self.designs, self.designs.pool, self.case.truth
        mu, coefficients = designs.eigenvalues, None
        if self._pool_values is not None and pool is not None:
            # The modes with eigenvalue 0 carry the part of f that cannot be learned.
            mu = pool.spectrum.values / pool.n
            coefficients = self._pool_values @ pool.spectrum.vectors / np.sqrt(pool.n)
        options = {"multiplicity": designs.multiplicity, "coefficients": coefficients}
        return np.array(
            [
                theory.eigenlearning(mu, sizes, x, truth.rho, truth.sigma, **options)
                for x in self.lam
            ]
        )

    def compute_learnability(self, sizes: list[int], checked_sizes: list[int]) -> xr.Dataset:
        """Return κ at `sizes`, and each mode's learnability μ*/(μ* + κ) at `checked_sizes`."""
        mu, counts = self.designs.eigenvalues, self.designs.multiplicity
        counts = np.ones(len(mu)) if counts is None else counts

        def solve_kappa(lam: float, sizes: list[int]) -> Array:
            return np.array([solve_effective_ridge(mu, counts, n, lam) for n in sizes])

        learnability = [
            compute_ridge_filter(mu, solve_kappa(lam, checked_sizes)).fit_fraction
            for lam in self.lam
        ]
        return xr.Dataset(
            {
                "kappa": (("lam", "size"), [solve_kappa(lam, sizes) for lam in self.lam]),
                "learnability": (("lam", "checked_size", "mode"), learnability),
                "eigenvalue": ("mode", mu),
                "multiplicity": ("mode", counts),
            },
            {"lam": self.lam, "size": sizes, "checked_size": checked_sizes},
        )
