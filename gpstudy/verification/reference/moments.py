"""The exact prior, posterior and evidence of a problem."""

from functools import cached_property

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.distributions import JointNormal, Marginals, select_paired_rows
from gpstudy.maths.krr import build_posterior_solver, compute_marginals
from gpstudy.maths.problem import Problem
from gpstudy.maths.solvers.interface import Solver


class ReferenceMoments:
    """The distributions that `problem` implies, computed lazily from one solver."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._rows = select_paired_rows(problem.n)

    @cached_property
    def _solver(self) -> Solver:
        return build_posterior_solver(self.problem)

    @cached_property
    def prior(self) -> JointNormal:
        problem, gram = self.problem, self.problem.gram_matrix
        paired = gram if len(self._rows) == problem.n else gram.for_inputs(problem.X[self._rows])
        sd = problem.rho * np.sqrt(gram.diagonal)
        return JointNormal(Marginals(problem.prior_mean, sd), problem.rho**2 * paired.matrix)

    @cached_property
    def y_distribution(self) -> JointNormal:
        (mean, sd), covariance = self.prior
        noise = np.broadcast_to(self.problem.require_sigma(), self.problem.n)
        return JointNormal(
            Marginals(mean, np.hypot(sd, noise)), covariance + np.diag(noise[self._rows] ** 2)
        )

    def compute_posterior_marginals(self, X_test: Array | None = None) -> Marginals:
        """Return the posterior of f at `X_test`, or at the training inputs if it is None."""
        return compute_marginals(self.problem, self._solver, X_test)

    @cached_property
    def posterior(self) -> JointNormal:
        covariance = self._solver.compute_training_covariance(self._rows)
        return JointNormal(self.compute_posterior_marginals(), self.problem.rho**2 * covariance)

    def compute_predictions(self, X_test: Array) -> JointNormal:
        covariance = self._solver.compute_posterior_covariance(
            X_test[select_paired_rows(len(X_test))]
        )
        return JointNormal(
            self.compute_posterior_marginals(X_test), self.problem.rho**2 * covariance
        )

    @cached_property
    def leave_one_out(self) -> Marginals:
        """The distribution of each y given all the others."""
        residual, variance = self._solver.compute_leave_one_out(self.problem.centre_y())
        return Marginals(self.problem.require_y() - residual, self.problem.rho * np.sqrt(variance))

    @cached_property
    def log_evidence(self) -> float:
        return self._solver.log_evidence(self.problem.centre_y(), self.problem.rho)

    def compute_evidence_gap(self, log_evidence: float) -> float:
        """Return the error of `log_evidence` as an equivalent relative change in the scale of y.

        Scaling by 1 + g moves log p(y) by g(q − n), where q is χ² with n degrees of freedom.
        """
        return abs(log_evidence - self.log_evidence) / self._evidence_unit

    @cached_property
    def _evidence_unit(self) -> float:
        problem = self.problem
        q = self._solver.compute_quadratic_form(problem.centre_y()) / problem.rho**2
        return float(np.sqrt(2 * problem.n) + abs(q - problem.n))
