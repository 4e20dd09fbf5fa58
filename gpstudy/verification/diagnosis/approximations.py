"""Detecting a model's approximation, and finding inducing points that pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pymc as pm

from gpstudy.core.validation import Array
from gpstudy.inference.gaussian import DataDistribution
from gpstudy.inference.terms import iter_data_arrays, list_likelihood_potentials
from gpstudy.maths.distributions import (
    RowIndices,
    sample_row_indices,
)
from gpstudy.maths.kernels.evaluation import evaluate_diagonal, evaluate_kernel
from gpstudy.maths.solvers.dense import Cholesky
from gpstudy.maths.solvers.interface import compute_normal_log_density
from gpstudy.maths.solvers.low_rank import Nystrom
from gpstudy.maths.solvers.woodbury import Capacitance
from gpstudy.verification.checks.model import compute_y_distribution_gap
from gpstudy.verification.diagnosis.evidence import (
    PYMC_JITTER,
    PriorMoments,
    ProblemVariant,
)
from gpstudy.verification.diagnosis.hsgp import HsgpApproximation, format_gap_range
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.result import Diagnosis

_MAX_INDUCING_POINTS = 2000
# The advice holds for FITC, VFE and DTC, and is not confirmed on the model.
_SPARSE_TOLERANCE_FACTOR = 0.5


class Approximation(Protocol):
    def compute_covariances(self, variant: ProblemVariant, rows: RowIndices) -> Sequence[Array]:
        """Return the candidate approximations of `variant`'s covariance among `rows`."""

    def diagnose_resolution(
        self, references: list[ReferenceMoments], tolerance: float
    ) -> Diagnosis | None:
        """Advise a setting, or return None if the approximation is too accurate to be the cause."""


def detect_approximation(
    model: pm.Model, stated: ProblemVariant, actual: PriorMoments
) -> Approximation | None:
    return SparseApproximation.find(model, stated.X) or HsgpApproximation.find(stated, actual)


@dataclass(frozen=True)
class SparseApproximation:
    Xu: Array

    @classmethod
    def find(cls, model: pm.Model, X: Array) -> "SparseApproximation | None":
        """Return the approximation if the likelihood holds exactly one other array of inputs."""
        candidates = {
            value.tobytes(): value
            for _, value in iter_data_arrays(list_likelihood_potentials(model))
            if value.shape[1:] == X.shape[1:] and len(value) != len(X)
        }
        return cls(*candidates.values()) if len(candidates) == 1 else None

    @property
    def description(self) -> str:
        return f"a sparse approximation on {len(self.Xu):,} inducing points"

    def compute_covariances(self, variant: ProblemVariant, rows: RowIndices) -> list[Array]:
        """Return Nyström's covariance (VFE, DTC), and the same with the exact diagonal (FITC)."""
        if variant.X.shape[1] != self.Xu.shape[1]:
            return []
        loadings, residual_variance = self._compute_loadings(variant, rows)
        return [loadings @ loadings.T, loadings @ loadings.T + np.diag(residual_variance)]

    def diagnose_resolution(
        self, references: list[ReferenceMoments], tolerance: float
    ) -> Diagnosis:
        text = f"In this model the kernel differs: it is {self.description}, which are too few."
        if len(references) > 1:
            gaps = [self._compute_likelihood_gap(reference) for reference in references]
            text += f" {format_gap_range(references, gaps)}"
        X, count = references[0].problem.X, len(self.Xu)
        while count < min(2 * len(X), _MAX_INDUCING_POINTS):
            count += count // 4 + 1
            denser = SparseApproximation(_select_inducing_points(references[0], count))
            if all(
                denser._compute_likelihood_gap(reference) <= _SPARSE_TOLERANCE_FACTOR * tolerance
                for reference in references
            ):
                placement = "evenly spaced" if X.shape[1] == 1 else "well-chosen"
                text += f" It would pass with {len(denser.Xu):,} {placement} ones,"
                text += " which `setting` holds."
                return Diagnosis(text, ("kernel",), "sparse", setting={"Xu": denser.Xu})
        return Diagnosis(
            f"{text} No number of them would pass: use the exact model.", ("kernel",), "sparse"
        )

    def _compute_loadings(
        self, variant: ProblemVariant, rows: RowIndices | slice
    ) -> tuple[Array, Array]:
        """Return R such that RRᵀ is Nyström's covariance, and the residual variance."""
        X, variance = variant.X[rows], variant.rho**2
        cholesky = Cholesky.factorize(
            variance * evaluate_kernel(variant.kernel, self.Xu), PYMC_JITTER
        )
        cross = variance * evaluate_kernel(variant.kernel, self.Xu, X)
        loadings = cholesky.whiten(cross).T
        explained = np.square(loadings).sum(axis=1)
        residual_variance = variance * evaluate_diagonal(variant.kernel, X) - explained
        return loadings, residual_variance.clip(0)

    def _compute_likelihood_gap(self, reference: ReferenceMoments) -> float:
        """Return the gap in the likelihood under VFE."""
        problem, stated = reference.problem, ProblemVariant.from_problem(reference.problem)
        loadings, residual_variance = self._compute_loadings(stated, slice(None))
        sigma = np.sqrt(stated.noise_variance)
        scaled, y = loadings / sigma[:, None], problem.centre_y() / sigma
        capacitance = Capacitance.from_moment(scaled.T @ scaled)
        terms = capacitance.update_evidence_terms(float(y @ y), 2 * np.log(sigma).sum(), y @ scaled)
        bound = (
            compute_normal_log_density(*terms, 1.0, len(y))
            - (residual_variance / sigma**2).sum() / 2
        )
        distribution = DataDistribution(stated.mean, loadings, stated.noise_variance)
        return max(
            reference.compute_evidence_gap(bound),
            compute_y_distribution_gap(reference, distribution, 0)[0],
        )


def _select_inducing_points(reference: ReferenceMoments, count: int) -> Array:
    """Return evenly spaced points in 1-D, and otherwise the pivots of a Cholesky factor."""
    problem = reference.problem
    if problem.X.shape[1] == 1:
        return np.linspace(problem.X.min(), problem.X.max(), count)[:, None]
    candidates = problem.X[sample_row_indices(problem.n, 2 * _MAX_INDUCING_POINTS)]
    return Nystrom.from_candidates(problem.kernel, candidates, count).landmarks
