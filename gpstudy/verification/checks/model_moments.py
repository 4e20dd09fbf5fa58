"""A model's distributions at one set of hyperparameters, aligned with the problem."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm

from gpstudy.comparison.gaps import compute_joint_gap, compute_max_gap
from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.gaussian import AffineMap, DataDistribution, ExactConditioner, OutputReader
from gpstudy.inference.inputs import build_data_replacements, list_row_mappings
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import DensityEvaluationError, GaussianFit, NotGaussianError
from gpstudy.inference.terms import (
    find_free_ancestors,
    get_function_variable,
    is_normal,
    iter_data_arrays,
    list_likelihood_variables,
)
from gpstudy.maths.distributions import JointNormal, RowIndices
from gpstudy.maths.problem import Problem
from gpstudy.simulation.graph.batches import Graphs, ModelEvaluationError
from gpstudy.simulation.graph.density import flatten_arrays, get_variable
from gpstudy.verification.checks.function import FunctionView
from gpstudy.verification.checks.observed_data import Units, find_row_order, find_units
from gpstudy.verification.options import VerifyOptions
from gpstudy.verification.reference.moments import ReferenceMoments


class ModelReader:
    """The graphs that `options` require, compiled once. `problem` supplies X and y.

    A `view` is read in place of `options.var`. `conditioner` is that of another reader of `model`,
    and is reused if it has the variables that are read.
    """

    def __init__(
        self,
        model: pm.Model,
        fixed_vars: Graphs,
        options: VerifyOptions,
        problem: Problem,
        prior_only: bool,
        view: FunctionView | None = None,
        conditioner: ExactConditioner | None = None,
    ) -> None:
        self.model, self.fixed = model, [str(rv.name) for rv in fixed_vars]
        self.var, self.prior_only, self.view = options.var, prior_only, view
        f = get_function_variable(model, options.var, required=prior_only)
        f = [view.graph] if view else f
        has_predictions = options.test_var is not None and bool(
            options.likelihood or not prior_only
        )
        f_test = [get_variable(model, str(options.test_var))] if has_predictions else []
        # `OutputReader` draws a normal conditional, which must not join the prior's variables.
        ancestors = [rv for rv in find_free_ancestors(model, f_test) if not is_normal(rv)]
        outputs = [*f, *(ancestors if prior_only else f_test)]
        required = {rv.name for rv in find_free_ancestors(model, outputs)}
        if conditioner is None or (prior_only and not required <= conditioner.model.values.keys()):
            latent_model = LatentGaussianModel(model, self.fixed, outputs, prior_only)
            conditioner = ExactConditioner(latent_model, self.fixed, problem.X, problem.y)
        self.conditioner = conditioner
        self.f = OutputReader(self.conditioner, f) if f else None
        self.f_test = self.intercept = None
        if f_test:
            new_data = build_data_replacements(model, options.set_data or {})
            self.f_test = OutputReader(self.conditioner, f_test, new_data)
            if view and view.first_rows is not None:
                self.intercept = OutputReader(self.conditioner, [view.first_rows])
        self.test_var, self.X_test = options.test_var, options.X_test
        self.row_index: RowIndices | None = None
        self.tolerance = options.tolerance
        self.data = flatten_arrays(list(self.conditioner.data.values()))
        self.input_order: RowIndices | None = None
        if problem.y is not None and not prior_only:
            arrays = [array for _, array in iter_data_arrays(list_likelihood_variables(model))]
            self.input_order = find_row_order(arrays, problem.X, self.data, problem.y)

    @property
    def f_is_conditional(self) -> bool:
        """Whether f is drawn after the data have been seen, and so shows no prior."""
        return self.f is not None and self.f.draws_noise and self.conditioner.has_likelihood


class ModelMoments:
    """The model's distributions at `fixed_values`, in the problem's units and row order.

    Raises `NotGaussianError` if the model is not Gaussian at those values.
    """

    def __init__(
        self, reader: ModelReader, fixed_values: Sequence[Array], reference: ReferenceMoments
    ) -> None:
        self._reader, self.reference, self.fixed_values = reader, reference, fixed_values
        self.conditioned = reader.conditioner.bind(fixed_values)
        self._f: AffineMap | None = None
        if reader.f is not None:
            try:
                self._f = reader.f.read(fixed_values, self.conditioned.posterior)
            except ModelEvaluationError as failure:
                raise DensityEvaluationError(str(failure)) from failure
            self._f = self._expand_to_rows(self._f)
            if reader.view and reader.view.adds_mean:
                self._f = self._f._replace(value=self._f.value + reference.problem.prior_mean)

    def _expand_to_rows(self, f: AffineMap) -> AffineMap:
        reader, X = self._reader, self.reference.problem.X
        if len(f.value) == len(X):
            return f

        def compute_gap(index: RowIndices) -> float:
            actual = JointNormal.from_loadings(
                *f.select_rows(index).compute_moments(self.conditioned.posterior)
            )
            if reader.prior_only:
                return compute_joint_gap(self.reference.prior, actual)
            return compute_max_gap(self.reference.posterior.marginals, actual.marginals)

        if reader.row_index is None:
            reader.row_index = min(list_row_mappings(reader.var, len(f.value), X), key=compute_gap)
        return f.select_rows(reader.row_index)

    def compute_function(self, points: Array) -> Array:
        """Return f at each row of `points`, which are values of the latent variables."""
        assert self._f is not None
        return np.asarray(self._f.value + (points - self._f.origin) @ self._f.jacobian.T)

    @property
    def latent_blocks(self) -> dict[str, slice]:
        """The columns of the loadings of f and of y that belong to each latent variable."""
        return self._reader.conditioner.latent_slices

    def compute_prior_loadings(self) -> tuple[Array, Array] | None:
        """Return the prior mean of f and its loadings on standard normals."""
        if self._f is None or self._reader.f_is_conditional or self.conditioned.prior is None:
            return None
        return self._f.compute_moments(self.conditioned.prior)

    @cached_property
    def prior(self) -> JointNormal | None:
        moments = self.compute_prior_loadings()
        return None if moments is None else JointNormal.from_loadings(*moments)

    @cached_property
    def posterior(self) -> JointNormal | None:
        if self._f is None or self._reader.prior_only:
            return None
        return JointNormal.from_loadings(*self._f.compute_moments(self.conditioned.posterior))

    @cached_property
    def predictions(self) -> JointNormal | None:
        """Raises `NotGaussianError` or `ModelEvaluationError` if they cannot be read."""
        if self._reader.f_test is None or self._reader.prior_only:
            return None
        return self.compute_predictions(self.reference, self.conditioned.posterior)

    def compute_predictions(self, reference: ReferenceMoments, fit: GaussianFit) -> JointNormal:
        """Return the predictions, for latent variables distributed as `fit`.

        If `var` omits the mean, they may too. The form closest to `reference` is returned.
        """
        reader, X_test = self._reader, self._reader.X_test
        assert reader.f_test is not None
        assert X_test is not None
        linear = reader.f_test.read(self.fixed_values, fit)
        if len(linear.value) != len(X_test):
            raise InputError(
                f"{reader.test_var} has {len(linear.value)} values, but X_test has "
                f"{len(X_test)} inputs"
            )
        candidates = [linear]
        if reader.view is not None:
            mean = reference.problem.evaluate_mean(X_test)
            candidates.append(linear._replace(value=linear.value + mean))
        if reader.intercept is not None:
            rows = reader.intercept.read(self.fixed_values, fit)
            value = linear.value + rows.value[0] - rows.value[1]
            jacobian = linear.jacobian + rows.jacobian[0] - rows.jacobian[1]
            candidates.append(linear._replace(value=value, jacobian=jacobian))
        joints = [JointNormal.from_loadings(*x.compute_moments(fit)) for x in candidates]
        if len(joints) == 1:
            return joints[0]
        exact = reference.compute_posterior_marginals(X_test)
        return min(joints, key=lambda joint: compute_max_gap(exact, joint.marginals))

    @property
    def data_tolerance(self) -> Array | float:
        """The difference from y that is within the tolerance, such as rounding in a file."""
        sigma = self.reference.problem.sigma
        return 0.0 if sigma is None else self._reader.tolerance * sigma

    @cached_property
    def _alignment(self) -> tuple[Units, RowIndices | None] | None:
        """The units and the row order that turn the model's data into y, if there are any."""
        y, data = self.reference.problem.y, self.conditioned.data
        if y is None or data.shape != y.shape:
            return None
        orders = [None] if self._reader.input_order is None else [self._reader.input_order, None]
        for order in orders:
            units = find_units(data if order is None else data[order], y, self.data_tolerance)
            if units is not None:
                return units, order
        return None

    @property
    def units(self) -> Units | None:
        """None unless the model's data are y, perhaps shifted, scaled or reordered along with X."""
        return None if self._alignment is None else self._alignment[0]

    @cached_property
    def y_distribution(self) -> DataDistribution | None:
        return None if self._alignment is None else self.read_data_distribution(*self._alignment)

    def read_data_distribution(
        self, units: Units, order: RowIndices | None
    ) -> DataDistribution | None:
        """Return the distribution of shift + scale × data[order], or None if it is not normal."""
        try:
            distribution = self.conditioned.read_data_distribution()
        except (NotGaussianError, ModelEvaluationError):
            return None
        if distribution is None:
            return None
        (shift, scale), rows = units, slice(None) if order is None else order
        noise = None if distribution.noise is None else scale**2 * distribution.noise[rows]
        loadings = np.multiply(distribution.loadings, scale, out=distribution.loadings)
        return DataDistribution(shift + scale * distribution.mean[rows], loadings[rows], noise)

    @property
    def log_evidence(self) -> float | None:
        """log p(y) if the model's data are y in some units, and else the density of its own."""
        log_density = self.conditioned.log_evidence
        if log_density is None or self.units is None:
            return log_density
        return log_density - len(self.conditioned.data) * float(np.log(abs(self.units.scale)))
