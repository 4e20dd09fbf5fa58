"""The exact check of a model, at several values of its hyperparameters."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pymc as pm
from scipy import linalg

from gpstudy.comparison.checks import Verdict
from gpstudy.comparison.gaps import (
    compute_gaps,
    compute_joint_gap,
    compute_max_correlation_gap,
    compute_max_gap,
)
from gpstudy.core.validation import Array
from gpstudy.inference.gaussian import DataDistribution, VariablesToFix, list_variables_to_fix
from gpstudy.inference.inputs import VariableSizeError
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import DensityEvaluationError, NotGaussianError
from gpstudy.inference.terms import get_function_variable, has_discrete_data, has_function_variable
from gpstudy.maths.distributions import (
    MAX_ALL_PAIRS_ROWS,
    JointNormal,
    Marginals,
    RowIndices,
    select_paired_rows,
)
from gpstudy.maths.problem import Problem
from gpstudy.maths.solvers.dense import Cholesky
from gpstudy.maths.solvers.selection import select_exact_path
from gpstudy.simulation.graph.batches import ModelEvaluationError
from gpstudy.simulation.graph.density import find_informed_variables
from gpstudy.verification.checks.function import FunctionView, list_predictor_views
from gpstudy.verification.checks.likelihood import LikelihoodChecker, LikelihoodEvidence
from gpstudy.verification.checks.model_moments import ModelMoments, ModelReader
from gpstudy.verification.checks.observed_data import (
    DataMatch,
    Units,
    describe_difference,
    match_model_data,
)
from gpstudy.verification.options import VariableValues, VerifyOptions
from gpstudy.verification.reference.log_posterior import LogPosterior, select_check_points
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.reference.stated_posterior import select_stated_check_points
from gpstudy.verification.result import Overlay, Part, Reason, decide_verdict

_MAX_CACHED_ROWS = 1000

# At a new input, the error grows as the square root of the rounding error of K.
_PREDICTION_ROUNDING = 1e-5
_PLOTTED_PAIR_COUNT = 600
# A smaller difference between priors is rounding error or jitter.
_NEGLIGIBLE_DISTANCE = 1e-4


class MomentCache:
    """Reads the model's and the reference's moments at each of the hyperparameter `points`."""

    def __init__(
        self,
        reader: ModelReader,
        log_posterior: LogPosterior,
        points: Array,
        values: Sequence[VariableValues],
    ) -> None:
        self._reader, self._log_posterior, self._points = reader, log_posterior, points
        self.values = values
        self._latest: tuple[int, ModelMoments] | None = None
        self._references: dict[int, ReferenceMoments] = {}

    def read_model(self, index: int) -> ModelMoments:
        """Return the moments at point `index`. They are large, so only the latest are cached."""
        if self._latest is None or self._latest[0] != index:
            self._latest = None
            fixed_values = self._log_posterior.priors.split_point(self._points[index])
            moments = ModelMoments(self._reader, fixed_values, self.get_reference(index))
            self._latest = index, moments
        return self._latest[1]

    def get_reference(self, index: int) -> ReferenceMoments:
        """Return the reference at point `index`, cached unless it holds large n × n matrices."""
        reference = self._references.get(index) or ReferenceMoments(
            self._log_posterior.problem_factory(self.values[index])
        )
        path = select_exact_path(reference.problem.gram_matrix)
        if path.count_affordable_rows(_MAX_CACHED_ROWS) == reference.problem.n:
            self._references[index] = reference
        return reference


@dataclass
class ModelCheck:
    """The outcome of `check_model`.

    Attributes
    ----------
    points : list of dict
        The hyperparameter values that were checked.
    not_gaussian : str or None
        Why the model must be sampled instead.
    unchecked_reason : Reason
        Applies to the parts that `parts` lacks.
    data : array or None
        The model's observations, flattened.
    cache, worst_indices
        The moments at the checked points, and the points' indices from worst to best agreement.
    error : Exception or None
        What evaluating the model raised.
    unstated_variables : VariablesToFix or None
        Set if the model has hyperparameters that the problem does not state.
    view : FunctionView or None
        What was compared in place of `var`.
    likelihood_evidence : list
        The values of a stated likelihood and of the model's, at each checked point.
    """

    problem: Problem
    parts: dict[str, Part] = field(default_factory=dict)
    points: list[VariableValues] = field(default_factory=list)
    not_gaussian: str | None = None
    unchecked_reason: Reason = Reason.MODEL_UNREADABLE
    data: Array | None = None
    cache: MomentCache | None = None
    worst_indices: list[int] = field(default_factory=list)
    error: Exception | None = None
    unstated_variables: VariablesToFix | None = None
    view: FunctionView | None = None
    likelihood_evidence: list[LikelihoodEvidence] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return decide_verdict(self.parts.values())


def check_model(model: pm.Model, options: VerifyOptions, log_posterior: LogPosterior) -> ModelCheck:
    """Compare `model` with the reference at several values of its hyperparameters."""
    problem = log_posterior.initial_problem
    has_noise = problem.sigma is not None
    prior_only = has_discrete_data(model) or not has_noise
    part_name = "prior" if prior_only else "likelihood"
    unfixed = set(find_informed_variables(model)) - set(log_posterior.priors.variables)
    # A transformed variable is nearly always a hyperparameter, so test for that before compiling.
    has_transform = any(model.rvs_to_transforms[rv] is not None for rv in unfixed)

    def check_unstated_variables() -> ModelCheck | None:
        fixed = [str(rv.name) for rv in log_posterior.priors.variables]
        f = get_function_variable(model, options.var, prior_only)
        latent_model = LatentGaussianModel(model, fixed, f, prior_only)
        try:
            unstated = list_variables_to_fix(latent_model, problem.X.shape[1])
        except NotGaussianError:
            return None
        if not unstated.hyperparameters:
            return None
        part = Part("inconclusive", Reason.UNSTATED_HYPERPARAMETERS, "model")
        return ModelCheck(problem, {part_name: part}, unstated_variables=unstated)

    try:
        if has_transform and (check := check_unstated_variables()):
            return check
        check = _check_best_view(model, options, log_posterior, prior_only)
    except (DensityEvaluationError, ModelEvaluationError, VariableSizeError) as error:
        part = Part("fail", Reason.EVALUATION_FAILED, str(error), np.inf)
        return ModelCheck(problem, {part_name: part}, error=error)
    except NotGaussianError as reason:
        if not has_transform and (check := check_unstated_variables()):
            return check
        if prior_only or not has_function_variable(model, options.var):
            part = Part("inconclusive", Reason.NOT_GAUSSIAN, str(reason))
            return ModelCheck(problem, {part_name: part})
        return _check_non_gaussian_model(model, options, log_posterior, str(reason))
    if options.likelihood:
        check.unchecked_reason = Reason.STATED_LIKELIHOOD
    elif prior_only:
        check.unchecked_reason = Reason.DISCRETE_DATA if has_noise else Reason.PRIOR_ONLY
    return check


def _check_non_gaussian_model(
    model: pm.Model, options: VerifyOptions, log_posterior: LogPosterior, reason: str
) -> ModelCheck:
    """Check the prior of f alone, if that is Gaussian."""
    try:
        check = _check_best_view(model, options, log_posterior, prior_only=True)
    except NotGaussianError:
        check = ModelCheck(log_posterior.initial_problem)
    check.not_gaussian, check.unchecked_reason = reason, Reason.MODEL_UNREADABLE
    return check


def _check_best_view(
    model: pm.Model, options: VerifyOptions, log_posterior: LogPosterior, prior_only: bool
) -> ModelCheck:
    """Check `var`, or the view of it whose prior is closest to the problem's."""
    if options.likelihood is not None:
        points = select_stated_check_points(log_posterior, options.likelihood, options.seed)
    elif has_discrete_data(model):  # They have no Gaussian evidence.
        points = select_check_points(log_posterior.drop_likelihood(), options.seed)
    else:
        points = select_check_points(log_posterior, options.seed)
    priors, problem = log_posterior.priors, log_posterior.initial_problem
    values = [priors.compute_values(point) for point in points]
    # An omitted mean shows best where the stated one is largest.
    means = [np.abs(options.problem_factory(x).prior_mean).max() for x in values]
    probe_index = int(np.argmax(means))
    distances: dict[_ModelChecker, float] = {}

    f_reader = ModelReader(model, priors.variables, options, problem, prior_only)

    def add_checker(reader: ModelReader) -> None:
        checker = _ModelChecker(options, reader, MomentCache(reader, log_posterior, points, values))
        distances[checker] = checker.compute_prior_distance(probe_index)

    size_error = None
    try:
        add_checker(f_reader)
    except VariableSizeError as error:
        size_error = error
    if min(distances.values(), default=np.inf) > _NEGLIGIBLE_DISTANCE:
        f = model[options.var]
        views = list_predictor_views(model, f, priors.variables, problem.n)
        # The predictor may also hold an offset that the stated likelihood has, such as an exposure.
        if options.likelihood and max(means):
            views.append(FunctionView(f, "plus the problem's mean", adds_mean=True))
        for view in views:
            if min(distances.values(), default=np.inf) > _NEGLIGIBLE_DISTANCE:
                with suppress(NotGaussianError, VariableSizeError):
                    arguments = options, problem, prior_only, view, f_reader.conditioner
                    add_checker(ModelReader(model, priors.variables, *arguments))
    if size_error and not distances:
        raise size_error
    return min(distances, key=distances.__getitem__).run()


class _ModelChecker:
    def __init__(self, options: VerifyOptions, reader: ModelReader, cache: MomentCache) -> None:
        self._options, self._reader, self._cache = options, reader, cache
        if not reader.prior_only and len(reader.data) == cache.get_reference(0).problem.n ** 2 > 1:
            raise DensityEvaluationError("it observes y once for every value of f")
        self._offset: float | None = None

    @cached_property
    def _likelihood(self) -> LikelihoodChecker | None:
        stated = self._options.likelihood
        return None if stated is None else LikelihoodChecker(self._reader, stated)

    def compute_prior_distance(self, index: int) -> float:
        """Return the prior's gap at point `index`, plus its gap in the mean, which it can hide."""
        try:
            moments = self._cache.read_model(index)
        except DensityEvaluationError:
            moments = self._cache.read_model(0)
        if moments.prior is None:
            return 0.0
        exact = moments.reference.prior
        mean_gap = compute_gaps(exact.marginals, moments.prior.marginals)[0].max()
        return float(mean_gap + compute_joint_gap(exact, moments.prior))

    def run(self) -> ModelCheck:
        """Compare every part at every point, and keep each part's worst outcome."""
        by_point: dict[int, dict[str, Part]] = {}
        for index in range(len(self._cache.values)):
            try:
                by_point[index] = self._compare_parts(index)
            except DensityEvaluationError:
                if index == 0:  # Away from the mode, a sampler would only report a divergence.
                    raise
        outcomes: dict[str, list[Part]] = {}
        for parts in by_point.values():
            for name, part in parts.items():
                outcomes.setdefault(name, []).append(part)
        severity = {
            index: max(map(_get_severity, parts.values()), default=())
            for index, parts in by_point.items()
        }
        return ModelCheck(
            problem=self._options.problem_factory(self._cache.values[0]),
            parts={name: max(parts, key=_get_severity) for name, parts in outcomes.items()},
            points=[self._cache.values[index] for index in by_point],
            unchecked_reason=self._find_unchecked_reason(),
            data=self._likelihood.data if self._likelihood else self._reader.data,
            cache=self._cache,
            worst_indices=sorted(by_point, key=lambda index: severity[index], reverse=True),
            view=self._reader.view,
            likelihood_evidence=self._likelihood.evidence if self._likelihood else [],
        )

    def _find_unchecked_reason(self) -> Reason:
        if self._reader.f is None:
            return Reason.NO_FUNCTION_VARIABLE
        if self._reader.f_is_conditional:
            return Reason.CONDITIONAL_FUNCTION
        return Reason.IMPROPER_PRIOR

    def _compare_parts(self, index: int) -> dict[str, Part]:
        moments, values = self._cache.read_model(index), self._cache.values[index]
        parts = _compare_function(moments, self._reader.view, self._options.tolerance)
        likelihood_part = self._likelihood.check(moments, values) if self._likelihood else None
        if self._reader.f_test is not None:
            parts["predictions"] = self._check_predictions(moments, values)
        if likelihood_part is not None:
            parts["likelihood"] = likelihood_part
        elif not self._reader.prior_only:
            parts["likelihood"] = self._check_likelihood(moments, parts)
        return parts

    def _check_predictions(self, moments: ModelMoments, values: VariableValues) -> Part:
        reference, X_test = moments.reference, self._options.X_test
        assert X_test is not None
        note = f"The mean, sd and correlations of f at {len(X_test):,} new inputs"
        try:
            if self._likelihood:
                reference, fit = self._likelihood.condition_on_pseudo_data(moments, values)
                actual: JointNormal | None = moments.compute_predictions(reference, fit)
                note += ", given f"
            else:
                actual = moments.predictions
        except NotGaussianError as reason:
            return Part("inconclusive", Reason.NOT_GAUSSIAN, str(reason))
        except ModelEvaluationError as failure:
            return Part("fail", Reason.EVALUATION_FAILED, str(failure), np.inf)
        assert actual is not None
        max_gap = max(self._options.tolerance, _PREDICTION_ROUNDING)
        exact = reference.compute_predictions(X_test)
        return _compare_joint(X_test, exact, actual, max_gap, f"{note}.")

    def _check_likelihood(self, moments: ModelMoments, others: dict[str, Part]) -> Part:
        """Compare the observed data with y, and then their density with p(y)."""
        if not self._reader.conditioner.has_likelihood:
            return Part("fail", Reason.NO_OBSERVATIONS, gap=np.inf)
        passed = {name for name, part in others.items() if part.status == "pass"}
        # The posterior mean at X determines y, in whatever form the model observes it.
        match = DataMatch.SAME if "posterior" in passed else self._match_data(moments)
        if match is DataMatch.DIFFERENT:
            difference = describe_difference(
                self._reader.data, moments.reference.problem.require_y()
            )
            return Part("fail", Reason.DATA_DIFFER, difference, np.inf)
        part = self._compare_density(moments, others)
        if match is DataMatch.UNKNOWN and part.status == "pass" and "predictions" not in passed:
            return Part("inconclusive", Reason.DATA_UNCONFIRMED)
        return part

    def _match_data(self, moments: ModelMoments) -> DataMatch:
        reference, reader = moments.reference, self._reader

        def has_intended_distribution(units: Units, order: RowIndices) -> bool:
            distribution = moments.read_data_distribution(units, order)
            tolerance = self._options.tolerance
            return (
                distribution is not None
                and compute_y_distribution_gap(reference, distribution, tolerance)[0] <= tolerance
            )

        y = reference.problem.require_y()
        return match_model_data(
            reader.data, y, moments.data_tolerance, reader.input_order, has_intended_distribution
        )

    def _compare_density(self, moments: ModelMoments, others: dict[str, Part]) -> Part:
        tolerance = self._options.tolerance
        reference = moments.reference
        value = moments.log_evidence
        if value is None:
            return Part("not checked", Reason.IMPROPER_PRIOR)
        posterior_passes = "prior" in others and others["posterior"].status == "pass"
        is_normalized = not self._reader.conditioner.model.data_potentials
        gap, overlay = 0.0, None
        needs_distribution = not posterior_passes or any(
            part.status == "fail" for part in others.values()
        )
        if needs_distribution and (distribution := moments.y_distribution) is not None:
            gap, overlay = compute_y_distribution_gap(reference, distribution, tolerance)

        # A Potential may leave out constants, and other data, such as log y, add a Jacobian.
        up_to_constant = not is_normalized or (moments.units is None and posterior_passes)
        if self._offset is None:
            differs = up_to_constant and reference.compute_evidence_gap(value) > tolerance
            self._offset = value - reference.log_evidence if differs else 0.0
        if self._offset and overlay is None and len(self._cache.values) == 1:
            return Part("not checked", Reason.UNKNOWN_NORMALISATION)
        constant = " up to a constant" if self._offset else ""
        suffix = "" if overlay is None else ", and the mean and covariance of y"
        note = f"log p(y){constant}, with f integrated out{suffix}."
        gap = max(gap, reference.compute_evidence_gap(value - self._offset))
        return _build_part(gap, tolerance, note, overlay)


def _get_severity(part: Part) -> tuple[bool, bool, float]:
    return part.status == "fail", part.status != "pass", float(np.nan_to_num(part.gap))


def _build_part(
    gap: float,
    tolerance: float,
    note: str,
    overlay: Overlay | None = None,
    pairs: Array | None = None,
) -> Part:
    return Part("pass" if gap <= tolerance else "fail", Reason.COMPARED, note, gap, overlay, pairs)


def _compare_function(
    moments: ModelMoments, view: FunctionView | None, tolerance: float
) -> dict[str, Part]:
    """Compare those of prior, posterior and correlations that the model has."""
    reference, parts = moments.reference, {}
    X, y = reference.problem.X, reference.problem.y
    if moments.prior is not None:
        note = f"The mean and covariance of f{f', {view.note}' if view else ''}."
        parts["prior"] = _compare_joint(X, reference.prior, moments.prior, tolerance, note)
    if moments.posterior is not None:
        exact, actual = reference.posterior, moments.posterior
        overlay = Overlay(X, exact.marginals, actual.marginals, tolerance, y)
        gap = compute_max_gap(exact.marginals, actual.marginals)
        note = "The mean and sd of f at each input."
        parts["posterior"] = _build_part(gap, tolerance, note, overlay)
        note = "The posterior correlation of any two inputs."
        if len(X) > MAX_ALL_PAIRS_ROWS:
            note = f"Posterior correlations among {len(select_paired_rows(len(X)))} sampled inputs."
        gap = compute_max_correlation_gap(exact, actual)
        pairs = _sample_correlation_pairs(exact, actual)
        parts["correlations"] = _build_part(gap, tolerance, note, pairs=pairs)
    return parts


def _compare_joint(
    X: Array, exact: JointNormal, actual: JointNormal, tolerance: float, note: str
) -> Part:
    overlay = Overlay(X, exact.marginals, actual.marginals, tolerance)
    pairs = _sample_correlation_pairs(exact, actual)
    return _build_part(compute_joint_gap(exact, actual), tolerance, note, overlay, pairs)


def compute_y_distribution_gap(
    reference: ReferenceMoments, distribution: DataDistribution, tolerance: float
) -> tuple[float, Overlay]:
    """Return the gap in the joint and leave-one-out distributions of y, and its overlay.

    A single value of log p(y) can agree by coincidence.
    """
    problem = reference.problem
    joint = JointNormal.from_loadings(distribution.mean, distribution.loadings)
    if distribution.noise is not None:
        sd = np.sqrt(joint.marginals.sd**2 + distribution.noise)
        noise = np.diag(distribution.noise[select_paired_rows(problem.n)])
        joint = JointNormal(Marginals(distribution.mean, sd), joint.covariance + noise)
    gap = compute_joint_gap(reference.y_distribution, joint)
    exact, actual = reference.y_distribution.marginals, joint.marginals
    if problem.n <= MAX_ALL_PAIRS_ROWS:
        exact = reference.leave_one_out
        actual = _compute_leave_one_out(joint, problem.require_y())
    overlay = Overlay(problem.X, exact, actual, tolerance, problem.y)
    return max(gap, compute_max_gap(exact, actual)), overlay


def _sample_correlation_pairs(exact: JointNormal, actual: JointNormal) -> Array:
    """Return both correlations for a sample of pairs, including the largest difference."""
    correlations = np.array([exact.correlation.ravel(), actual.correlation.ravel()])
    sample = np.random.default_rng(0).integers(correlations.shape[1], size=_PLOTTED_PAIR_COUNT)
    worst = np.argmax(np.abs(correlations[0] - correlations[1]))
    return np.asarray(correlations[:, [*sample, worst]])


def _compute_leave_one_out(joint: JointNormal, y: Array) -> Marginals:
    try:
        residual, variance = Cholesky.factorize(joint.covariance).compute_leave_one_out(
            y - joint.marginals.mean
        )
    except linalg.LinAlgError:
        return Marginals(np.full(len(y), np.nan), np.full(len(y), np.nan))
    return Marginals(y - residual, np.sqrt(variance))
