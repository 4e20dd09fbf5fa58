"""Comparing a model's log p(y | f), and its predictions given f, with a stated likelihood."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from scipy import linalg, optimize

from gpstudy.core.validation import EPS, Array
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import BatchFunction, CompiledGraph, GaussianFit, NotGaussianError
from gpstudy.inference.terms import find_free_ancestors, list_likelihood_variables
from gpstudy.simulation.graph.density import build_flat_gradient, flatten_arrays
from gpstudy.verification.checks.model_moments import ModelMoments, ModelReader
from gpstudy.verification.checks.observed_data import describe_difference, is_equal
from gpstudy.verification.options import LikelihoodFactory, VariableValues
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.reference.stated_likelihood import (
    StatedDistributions,
    evaluate_likelihood,
    expand_log_likelihood,
)
from gpstudy.verification.result import Part, Reason

# Distances from the posterior mode in prior sds. Posterior sds are smaller by an unknown factor.
_PROBE_DISTANCES = np.array([0, 0.01, -0.01, 0.1, -0.1, 1, -1, 2.5, -2.5])[:, None]
# A term is compared within this drop from its maximum, which is 4 sds of a normal likelihood.
_MAX_DROP = 8.0
# If the posterior is so narrow that fewer values of f are within it, the nearest are compared.
_MIN_COMPARED_COUNT = 4
# Below this, a probability computed as 1 − p may have underflowed to 0.
_MIN_RESOLVED_LOGP = -30.0
_MAX_ITERATIONS = 25


class LikelihoodEvidence(NamedTuple):
    """The model's terms of log p(y | f), `actual`, and the `stated` distributions at each `f`."""

    values: VariableValues
    f: Array
    prior_mean: Array
    actual: Array
    stated: StatedDistributions


def compute_logp_gap(actual: Array, expected: Array, row_count: int) -> float:
    """Return the largest difference in log p(y | f), as a shift in sds that all rows share.

    Both have shape (values of f, terms). A relative error g in a location or a scale changes a
    term by about g(1 + drop), where drop is from the term's maximum, and `row_count` rows can
    resolve g to 1/√`row_count`. The terms are summed if their numbers differ.
    """
    if actual.shape != expected.shape:
        actual, expected = actual.sum(axis=1, keepdims=True), expected.sum(axis=1, keepdims=True)
    logp = np.nan_to_num([actual, expected], nan=-np.inf, posinf=np.inf, neginf=-np.inf)
    with np.errstate(all="ignore"):
        drop = np.fmin(*(logp.max(axis=1, keepdims=True) - logp))
        larger = logp.max(axis=0)
        rounding = 1e-6 * np.abs(larger)
        if actual.shape[1] == row_count:  # A row's probability may have been computed as 1 − p.
            rounding += np.minimum(8 * EPS * np.exp(-larger), 1)
        gaps = (np.abs(logp[0] - logp[1]) - rounding).clip(0) / (1 + drop)
    is_compared = drop <= np.fmax(_MAX_DROP, np.sort(drop, axis=0)[_MIN_COMPARED_COUNT - 1])
    is_underflow = np.isneginf(logp.min(axis=0)) & (larger < _MIN_RESOLVED_LOGP)
    has_support = np.isfinite(logp).any(axis=(1, 2)).all()
    gap = np.nan_to_num(gaps[is_compared & ~is_underflow], nan=np.inf, posinf=np.inf).max(initial=0)
    return float(gap * np.sqrt(row_count)) if has_support else np.inf


class LikelihoodChecker:
    """Checks a model's likelihood at each set of hyperparameters, and collects `evidence`.

    `reader` reads the prior of f. `data` are the model's, flattened.
    """

    def __init__(self, reader: ModelReader, stated: LikelihoodFactory) -> None:
        self._stated, self._tolerance = stated, reader.tolerance
        self.evidence: list[LikelihoodEvidence] = []
        self.data = np.empty(0)
        self._offset: float | None = None
        model, fixed, names = reader.model, reader.fixed, list(reader.conditioner.latent_slices)
        self.structural_part = _check_structure(model, fixed, names, reader.var)
        if self.structural_part is not None:
            return
        latent_model = LatentGaussianModel(model, [*fixed, *names])
        terms, data = latent_model.likelihood_terms
        self._arrays, self._start = list(data.values()), reader.conditioner.start
        self.data = flatten_arrays(self._arrays)
        logp = pt.concatenate([term.ravel() for term in terms])
        latent = [latent_model.values[name] for name in names]
        try:
            gradient = build_flat_gradient(logp.sum(), latent)
        except (NullTypeGradError, NotImplementedError):
            raise NotGaussianError("its log density has no gradient") from None
        known = [*(latent_model.values[name] for name in fixed), *data]
        self._graph = CompiledGraph([logp, gradient], latent, known)

    def check(self, moments: ModelMoments, values: VariableValues) -> Part:
        """Compare log p(y | f) around the posterior mode of f, at the hyperparameters `values`."""
        if self.structural_part is not None:
            return self.structural_part
        problem, prior = moments.reference.problem, moments.conditioned.posterior
        evaluate = self._graph.bind([*moments.fixed_values, *self._arrays], self._start)
        rng = np.random.default_rng(len(self.evidence))
        directions = rng.standard_normal((len(_PROBE_DISTANCES) // 2 + 1, len(prior.mode)))
        steps = _PROBE_DISTANCES * np.repeat(directions, 2, axis=0)[1:]
        points = prior.mode + prior.compute_displacements(_find_mode(evaluate, prior) + steps)
        f, actual = moments.compute_function(points), evaluate(points)[0]
        stated = evaluate_likelihood(self._stated, f, values, problem.require_y())
        self.evidence.append(LikelihoodEvidence(values, f, problem.prior_mean, actual, stated))
        return self._compare_terms(actual, stated.compute_logp(), problem.require_y())

    def _compare_terms(self, actual: Array, expected: Array, y: Array) -> Part:
        has_same_data = is_equal(self.data, y)
        note = "log p(y | f)" + (", row by row," if actual.shape == expected.shape else "")
        if not has_same_data:
            # Reordered, aggregated or transformed data are valid if the posterior is unchanged.
            actual, expected = (x.sum(axis=1, keepdims=True) for x in (actual, expected))
            with np.errstate(all="ignore"):
                if self._offset is None:
                    self._offset = float(actual[0, 0] - expected[0, 0])
                actual = actual - self._offset
            note = "The total log p(y | f), up to a constant,"
        gap = compute_logp_gap(actual, expected, len(y))
        if gap > self._tolerance and len(self.data) and not has_same_data:
            return Part("fail", Reason.DATA_DIFFER, describe_difference(self.data, y), np.inf)
        note += " at values of f around the posterior mode."
        return Part("pass" if gap <= self._tolerance else "fail", Reason.COMPARED, note, gap)

    def condition_on_pseudo_data(
        self, moments: ModelMoments, values: VariableValues
    ) -> tuple[ReferenceMoments, GaussianFit]:
        """Return the reference and the model's latent variables, given the same normal data on f.

        The data have the stated likelihood's curvature. Predictions then agree if their
        distribution given f does, and differences are in sds of about the posterior's size.
        """
        problem, prior = moments.reference.problem, moments.conditioned.posterior
        mean, loadings = moments.compute_prior_loadings() or (np.empty(0), np.empty(0))
        f = self.evidence[-1].f[0] if self.evidence else mean
        prior_sd = moments.reference.prior.marginals.scale
        y, step = problem.require_y(), 1e-3 * prior_sd.mean()
        curvature = expand_log_likelihood(self._stated, f, values, y, step)[2]
        curvature *= len(curvature) / problem.n
        sigma = (
            np.nan_to_num(curvature, posinf=0).clip(0.1 / prior_sd**2, 1e6 / prior_sd**2) ** -0.5
        )
        y = f + sigma * np.random.default_rng(0).standard_normal(problem.n)
        scaled = loadings / sigma[:, None]
        factor = linalg.cholesky(np.eye(len(prior.mode)) + scaled.T @ scaled)
        root = linalg.lapack.dtrtri(factor)[0]
        mode = root @ (((y - mean) / sigma) @ scaled @ root)
        posterior = prior._replace(
            mode=prior.mode + prior.compute_displacements(mode),
            root=prior.compute_displacements(root.T).T,
        )
        return ReferenceMoments(problem.replace(sigma=sigma, y=y)), posterior


def _check_structure(model: pm.Model, fixed: list[str], latent: list[str], var: str) -> Part | None:
    """Return the outcome, if the variables that the likelihood depends on decide it."""
    if not list_likelihood_variables(model):
        return Part("fail", Reason.NO_OBSERVATIONS, gap=np.inf)
    informed = [rv.name for rv in find_free_ancestors(model, list_likelihood_variables(model))]
    if set(latent).isdisjoint(informed):
        return Part("fail", Reason.LATENT_UNUSED, var, np.inf)
    if unstated := [f"`{name}`" for name in informed if name not in {*fixed, *latent}]:
        return Part("inconclusive", Reason.UNSTATED_LIKELIHOOD_VARIABLES, ", ".join(unstated))
    return None


def _find_mode(evaluate: BatchFunction, prior: GaussianFit) -> Array:
    """Return a point near the posterior mode, in the coordinates that whiten `prior`."""
    visited: list[tuple[float, Array]] = [(np.inf, np.zeros(len(prior.mode)))]

    def compute_cost(point: Array) -> tuple[float, Array]:
        logp, gradient = evaluate(prior.mode + prior.compute_displacements(point[None]))
        with np.errstate(all="ignore"):
            cost = float(point @ point / 2 - logp.sum())
            gradient = prior.compute_loadings(gradient)[0]
        if not np.isfinite([cost, *gradient]).all():  # The line search needs a finite cost.
            return 1e3 + 2 * abs(visited[-1][0]) if len(visited) > 1 else 0.0, 0 * point
        visited.append((cost, point.copy()))
        return cost, point - gradient

    options = {"maxiter": _MAX_ITERATIONS, "maxfun": 2 * _MAX_ITERATIONS, "gtol": 0.1}
    optimize.minimize(compute_cost, visited[0][1], jac=True, method="L-BFGS-B", options=options)
    return min(visited, key=lambda visit: visit[0])[1]
