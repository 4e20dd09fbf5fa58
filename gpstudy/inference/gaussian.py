"""The exact posterior of a `LatentGaussianModel` whose likelihood is normal, and its outputs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable

from gpstudy.core.limits import require_array_size, require_dense_size
from gpstudy.core.validation import EPS, Array
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import (
    DIFFERENCE_STEP,
    NOT_QUADRATIC,
    PROBE_DISTANCES,
    CompiledGraph,
    DensityEvaluationError,
    GaussianFit,
    NonFiniteDensityError,
    NotGaussianError,
    compute_covariance_root,
    compute_jacobians,
    fit_gaussian,
    is_collinear,
)
from gpstudy.inference.terms import build_slices, replace_potential_data
from gpstudy.maths.distributions import RowIndices
from gpstudy.simulation.graph.batches import Batch, ModelEvaluationError
from gpstudy.simulation.graph.density import build_flat_gradient, flatten_arrays, sum_terms


class DataDistribution(NamedTuple):
    """The model's data are mean + loadings @ z + noise, for standard normal z.

    `noise` is a variance per row, or None if the model integrates f out and the loadings hold all.
    """

    mean: Array
    loadings: Array
    noise: Array | None


class VariablesToFix(NamedTuple):
    """Variable names. A `linear` one, such as an intercept, can be fixed or integrated out."""

    hyperparameters: list[str]
    linear: list[str]


def list_variables_to_fix(model: LatentGaussianModel, dimension_count: int) -> VariablesToFix:
    """Return the variables besides `model.fixed` that a problem on X of this width must state.

    The largest variable holds the values of f, unless the likelihood integrates f out. It is
    never listed: if it is not Gaussian, `ExactConditioner` gives the reason.
    """
    arrays = {name: model.start[x] for name, x in model.values.items() if name not in model.fixed}
    has_own_f = model.outputs or any(
        getattr(rv.owner.op, "ndim_supp", 1) == 0 for rv in model.model.observed_RVs
    )
    sizes = {name: x.size for name, x in arrays.items() if x.dtype.kind == "f"}
    largest = max(sizes, key=sizes.__getitem__, default="")
    has_largest = has_own_f and sizes.get(largest, 0) > dimension_count
    names = [name for name in arrays if name != largest or not has_largest]
    linear = [x for x in names if x in model.latent and sizes[x] <= dimension_count + 1]
    return VariablesToFix(
        [name for name in names if name in model.hyperparameters],
        linear if has_largest or not has_own_f else [],
    )


class ExactConditioner:
    """The log density of `model` and its gradients, compiled once for all values of `fixed`.

    Every other variable is `latent`, and `bind` confirms that they are jointly Gaussian. `X` and
    `y` serve only to locate the data of a likelihood that is written as a Potential.

    Attributes
    ----------
    fixed, latent : lists of graphs
        The inputs, on PyMC's unconstrained scale.
    start : list of arrays
        The initial values of `latent`.
    latent_slices : dict
        The entries of z that belong to each variable, by name.
    data : dict
        The inputs for the observations, with the model's own values.
    """

    def __init__(
        self,
        model: LatentGaussianModel,
        fixed: Sequence[str] = (),
        X: Array | None = None,
        y: Array | None = None,
    ) -> None:
        names = [name for name in model.values if name not in fixed]
        self.model, self.fixed = model, [model.values[name] for name in fixed]
        self.latent = [model.values[name] for name in names]
        self.start = [model.start[value] for value in self.latent]
        self.latent_slices = build_slices(names, self.start)
        if any(value.dtype != "float64" for value in self.latent):
            raise NotGaussianError("it has discrete variables")
        require_dense_size(len(flatten_arrays(self.start)) // 2, "the model")
        terms, self.data = model.likelihood_terms
        if model.data_potentials and X is not None:
            terms, self.data = replace_potential_data(terms, X, y)
        self.has_likelihood = bool(terms)
        self.reads_data = all(x.dtype == "float64" for x in self.data)
        data, fixed_data = ([*self.data], []) if self.reads_data else ([], [*self.data])
        prior = sum_terms([*(model.prior_terms[name] for name in names), *model.potentials])
        likelihood = sum_terms(terms)
        try:
            gradients = [
                build_flat_gradient(prior, self.latent),
                build_flat_gradient(likelihood, self.latent),
                build_flat_gradient(likelihood, data),
            ]
        except (NullTypeGradError, NotImplementedError):
            raise NotGaussianError("its log density has no gradient") from None
        self.graph = CompiledGraph(
            [prior, likelihood, *gradients], [*self.latent, *data], [*self.fixed, *fixed_data]
        )

    def bind(self, fixed_values: Sequence[Array] = ()) -> "ExactConditional":
        try:
            return ExactConditional(self, fixed_values)
        except ModelEvaluationError as failure:
            raise NotGaussianError("its log density raises an error at some points") from failure


class ExactConditional:
    """The distribution of the latent variables z at `fixed_values`.

    Raises `NotGaussianError` if it is not normal.

    Attributes
    ----------
    posterior : GaussianFit
    data : array
        The model's own observations, flattened.
    """

    def __init__(self, model: ExactConditioner, fixed_values: Sequence[Array]) -> None:
        self._model, arrays = model, list(model.data.values())
        data, fixed_data = (arrays, []) if model.reads_data else ([], arrays)
        self._start, self.data = flatten_arrays(model.start), flatten_arrays(data)
        size, center = len(self._start), flatten_arrays([self._start, self.data])
        require_array_size(size * len(center), "the model")
        try:
            self._evaluate = model.graph.bind([*fixed_values, *fixed_data], [*model.start, *data])
            if not np.isfinite(self._compute_log_posterior(self._start[None])[0]).all():
                raise NonFiniteDensityError("its log density is not finite at its initial point")
        except ModelEvaluationError as failure:
            raise DensityEvaluationError(str(failure)) from failure

        # Rejects most non-Gaussian models after three gradients, instead of one per variable.
        offsets = np.array([[0.0], [0.25], [0.5]]) * np.random.default_rng(0).standard_normal(size)
        if not is_collinear(self._compute_log_posterior(self._start + offsets)[1]):
            raise NotGaussianError(NOT_QUADRATIC)
        *_, self._prior_hessian, hessian, self._cross_hessian = compute_jacobians(
            self._evaluate, center, range(size)
        )
        hessian += self._prior_hessian
        self.posterior = fit_gaussian(self._compute_log_posterior, self._start, -hessian)

    @cached_property
    def prior(self) -> GaussianFit | None:
        """None if the prior is improper, and only the data make it a distribution."""
        if not self._model.has_likelihood:
            return self.posterior
        try:
            return fit_gaussian(self._compute_log_prior, self._start, -self._prior_hessian)
        except (NotGaussianError, ModelEvaluationError):
            return None

    @property
    def log_evidence(self) -> float | None:
        """The log density of the model's data, with z integrated out."""
        return None if self.prior is None else self.posterior.log_mass - self.prior.log_mass

    def read_data_distribution(self) -> DataDistribution | None:
        """Return the marginal distribution of the model's data, or None if it is not normal."""
        if self.prior is None or not len(self.data):
            return None
        size, n = len(self._start), len(self.data)
        center = flatten_arrays([self.prior.mode, self.data])
        signs = np.random.default_rng(0).choice([-1.0, 1.0], n)
        scale = self.data.std() or 1.0
        offsets = np.outer([0, scale, 2 * scale, DIFFERENCE_STEP], signs)
        offsets = np.pad(np.vstack([offsets, np.full(n, DIFFERENCE_STEP)]), [(0, 0), (size, 0)])
        gradients = self._evaluate(center + offsets)[-1]
        if not (np.isfinite(gradients).all() and is_collinear(gradients[:3])):
            return None
        signed, curvature = (gradients[0] - gradients[3:]) / DIFFERENCE_STEP
        is_diagonal = (curvature > 0).all() and np.allclose(signed * signs, curvature, 1e-10, 0)
        if size and is_diagonal:
            noise = 1 / curvature
            loadings = self.prior.compute_loadings(self._cross_hessian.T)
            loadings *= noise[:, None]
            return DataDistribution(self.data + noise * gradients[0], loadings, noise)
        require_dense_size(n, "the model's data")
        try:
            axes = range(size, size + n)
            root = compute_covariance_root(-compute_jacobians(self._evaluate, center, axes)[-1])[0]
        except NotGaussianError:
            return None
        root = np.diag(root) if root.ndim == 1 else root
        signal = root @ (root.T @ self.prior.compute_loadings(self._cross_hessian.T))
        return DataDistribution(
            self.data + root @ (gradients[0] @ root), np.hstack([signal, root]), None
        )

    def _evaluate_with_data(self, points: Array) -> list[Array]:
        return self._evaluate(np.hstack([points, np.tile(self.data, (len(points), 1))]))

    def _compute_log_prior(self, points: Array) -> tuple[Array, Array]:
        prior, _, gradient, _, _ = self._evaluate_with_data(points)
        return prior[:, 0], gradient

    def _compute_log_posterior(self, points: Array) -> tuple[Array, Array]:
        prior, likelihood, prior_gradient, likelihood_gradient, _ = self._evaluate_with_data(points)
        return (prior + likelihood)[:, 0], prior_gradient + likelihood_gradient


class AffineMap(NamedTuple):
    """A variable as `value` + `jacobian` @ (z − `origin`) + `noise` @ e, for standard normal e."""

    origin: Array
    value: Array
    jacobian: Array
    noise: Array

    def select_rows(self, index: RowIndices | slice) -> "AffineMap":
        return AffineMap(self.origin, self.value[index], self.jacobian[index], self.noise[index])

    def compute_moments(self, fit: GaussianFit) -> tuple[Array, Array]:
        """Return the mean and the loadings on standard normals, for z distributed as `fit`."""
        mean = self.value + self.jacobian @ (fit.mode - self.origin)
        loadings = fit.compute_loadings(self.jacobian)
        return mean, np.hstack([loadings, self.noise]) if self.noise.size else loadings


class OutputReader:
    """A model's variables, flattened and joined, with some `pm.Data` replaced by `new_data`.

    A normal variable that no data inform, such as a conditional, is read as PyMC draws it.
    """

    def __init__(
        self,
        conditioner: ExactConditioner,
        variables: Sequence[TensorVariable],
        new_data: Mapping[Variable, Variable] | None = None,
    ) -> None:
        self._name, self._conditioner = variables[0].name, conditioner
        graph = pt.concatenate(
            [part.ravel() for part in conditioner.model.density.replace_variables(variables)]
        )
        if new_data:
            (graph,) = clone_replace([graph], list(new_data.items()))
        graph, noises = _replace_draws_with_inputs(graph)
        self.draws_noise = bool(noises)
        known = [*conditioner.fixed, *conditioner.data]
        self._shapes = Batch(noises, fixed=[*known, *conditioner.latent])
        self._graph = CompiledGraph([graph], [*conditioner.latent, *noises], known)

    def read(self, fixed_values: Sequence[Array], fit: GaussianFit) -> AffineMap:
        """Linearize the variables. Raises `NotGaussianError` unless they are affine."""
        known, start = [*fixed_values, *self._conditioner.data.values()], self._conditioner.start
        rng, noises = np.random.default_rng(0), list[Array]()
        if self.draws_noise:
            noises = [stack[0] for stack in self._shapes(1, fixed=[*known, *start], rng=rng)]
        evaluate = self._graph.bind(known, [*start, *noises])
        center = flatten_arrays([fit.mode, *noises])
        value, latent = evaluate(center[None])[0][0], len(fit.mode)
        require_array_size(len(center) * len(value), str(self._name))
        derivative = compute_jacobians(evaluate, center, range(len(center)))[0].T
        linear = AffineMap(fit.mode, value, derivative[:, :latent], derivative[:, latent:])

        steps = PROBE_DISTANCES * rng.standard_normal((len(PROBE_DISTANCES), len(center)))
        steps[:, :latent] = fit.compute_displacements(steps[:, :latent])
        probed = evaluate(center + steps)[0]
        with np.errstate(all="ignore"):
            expected = steps @ derivative.T
            size = np.abs(expected).max(axis=1, keepdims=True)
            max_error = max(fit.rounding, 1e-6) * size + 1e3 * EPS * np.abs(probed).max()
            is_linear = (np.abs(probed - value - expected) <= max_error).all()
        if not is_linear:
            requirement = (
                "an affine function of its free variables" if np.isfinite(value).all() else "finite"
            )
            raise NotGaussianError(f"{self._name} is not {requirement}")
        return linear


def _replace_draws_with_inputs(
    graph: TensorVariable,
) -> tuple[TensorVariable, list[TensorVariable]]:
    """Write each normal draw as its mean plus a root of its covariance times an array of zeros."""
    noises: list[TensorVariable] = []
    while nodes := [n for n in toposort([graph], noises) if isinstance(n.op, RandomVariable)]:
        draw = cast(TensorVariable, nodes[0].outputs[1])
        noise = pt.specify_shape(pt.zeros(draw.shape, "float64"), draw.type.shape)
        noises.append(noise)
        # Rebuilding from the inputs on would copy the earlier noises, so only the outputs change.
        graph = _replace_variable(
            graph, draw, _reparameterize_draw(nodes[0], noise).astype(draw.dtype), noises
        )
    return graph, noises


def _reparameterize_draw(node: Apply, noise: TensorVariable) -> TensorVariable:
    mean, scale = node.op.dist_params(node)
    if isinstance(node.op, NormalRV):
        return cast(TensorVariable, mean + scale * noise)
    if all(scale.type.broadcastable[:-2]):
        scale = scale[(0,) * (scale.ndim - 2)]
    if node.op.method == "cholesky":
        root = pt.linalg.cholesky(scale)
    else:
        values, vectors = pt.linalg.eigh(scale)
        root = vectors * pt.sqrt(pt.abs(values))[..., None, :]
    return cast(
        TensorVariable, mean + (noise @ root.T if root.ndim == 2 else pt.matvec(root, noise))
    )


def _replace_variable(
    graph: TensorVariable, old: Variable, new: Variable, blockers: list[TensorVariable]
) -> TensorVariable:
    copies = {old: new}
    for node in toposort([graph], [old, *blockers]):
        if any(x in copies for x in node.inputs):
            copy = node.clone_with_new_inputs([copies.get(x, x) for x in node.inputs], strict=False)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
    return cast(TensorVariable, copies[graph])
