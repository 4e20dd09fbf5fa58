"""Whether the collapsed sampler applies to a model, and its draws of the model's variables."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorVariable

from gpstudy.core.validation import Array
from gpstudy.inference.collapsed_density import CollapsedDensity, ProgressCallback, SamplingError
from gpstudy.inference.collapsed_model import CollapsedModel, compute_array_sizes
from gpstudy.inference.collapsed_sampler import sample_collapsed
from gpstudy.inference.importance_sampling import MAX_VARIABLES
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.modes import LaplaceApproximation, find_modes
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.structure import compute_degrees
from gpstudy.simulation.graph.density import Density, find_informed_variables, split_rows
from gpstudy.simulation.graph.numpy_function import NumpyFunction

# The likelihoods in which a GP is already integrated out.
_MARGINAL_FAMILIES = ("MvNormal", "KroneckerNormal", "MvStudentT", "Potential")
_MAX_STARTS = 8
# If the starts reach more modes than this, there are probably others.
_MAX_MODES = 3
# Relative to the main mode. A mode with less mass gets no component of the proposal.
_MIN_MODE_MASS = 1e-5
# An error in a log weight is a relative error in the posterior density.
_MAX_LOG_DENSITY_ERROR = 0.01
_CHECKED_DRAW_COUNT = 10
# An effective draw of NUTS takes some hundred passes over the cells of the model's arrays. In that
# time BLAS does this many multiplications per cell. NUTS's overhead counts as further cells.
_MULTIPLICATIONS_PER_CELL, _OVERHEAD_CELLS = 3000, 20_000


class ModelDraws(NamedTuple):
    """The distinct draws of each of `density.values`, and each returned draw's row among them."""

    density: Density
    stacks: list[Array]
    indices: NDArray[np.intp]
    attributes: dict[str, str | float]


class ModelSampler:
    """`mode_count` is the number of modes that were found, even if sampling then failed."""

    def __init__(self, model: pm.Model, rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng
        self.mode_count = 1

    def sample_draws(self, count: int, report_progress: ProgressCallback) -> ModelDraws:
        """Return `count` draws. Raises `SamplingError` if that is impossible or inaccurate."""
        try:
            structure = _read_structure(self._model)
            collapsed = CollapsedModel(structure.graphs)
        except NotGaussianError as error:
            raise SamplingError(f"the model cannot be collapsed: {error}") from error
        # PyMC's own derivation of the whole log density, which the result is checked against.
        joint = Density(self._model, [self._model.named_vars[name] for name in structure.values])
        if structure.hyperparameters:
            _require_speedup(collapsed, joint)
        density = collapsed.build_density()
        modes = self._find_modes(structure, density, joint) if structure.hyperparameters else []
        draws = sample_collapsed(density, modes, count, self._rng, report_progress)

        start = structure.graphs.hyperparameters | structure.graphs.latent
        flat = np.hstack([draws.points, collapsed.origin + draws.latent])
        by_value = dict(zip(start, split_rows(flat, list(start.values())), strict=True))
        stacks = [by_value[value] for value in structure.values.values()]
        _confirm_log_density(joint, stacks, draws.points, draws.log_density)
        names = ", ".join(structure.latent) or "the GP of the likelihood"
        attributes: dict[str, str | float] = {
            "method": "collapsed" if density.is_exact else "collapsed-laplace",
            "reason": f"integrated out {'exactly' if density.is_exact else 'by weights'}: {names}",
            "mode_count": self.mode_count,
        }
        return ModelDraws(joint, stacks, draws.indices, attributes | draws.diagnostics)

    def _find_modes(
        self, structure: LatentGaussianModel, density: CollapsedDensity, joint: Density
    ) -> list[LaplaceApproximation]:
        density.require_log_concavity(structure.prior.start)
        modes = find_modes(density, structure.prior, self._rng, _MAX_STARTS)
        if not modes:
            raise SamplingError("the collapsed density is not finite at any trial point")
        # The modes of a period are many and narrow, so a second one implies others.
        if len(modes) > (1 if has_periodic_dependence(joint) else _MAX_MODES):
            self.mode_count = len(modes)
            raise SamplingError(f"the search found {len(modes)} modes, and may have missed others")
        modes = [x for x in modes if x.log_mass - modes[0].log_mass > np.log(_MIN_MODE_MASS)]
        self.mode_count = len(modes)
        return modes


def has_periodic_dependence(density: Density) -> bool:
    """Return whether a free variable enters a sine or a cosine, as an unknown period does."""
    outputs = [density.logp]
    varying = compute_degrees(outputs, dict.fromkeys(density.values, 1))
    return any(x.op in (pt.sin, pt.cos) and x.inputs[0] in varying for x in toposort(outputs))


def _read_structure(model: pm.Model) -> LatentGaussianModel:
    """Return the structure of `model`. Raises `SamplingError` if it is not supported."""
    informed = find_informed_variables(model)
    if discrete := [rv.name for rv in informed if not rv.dtype.startswith("float")]:
        raise SamplingError(f"the free variable {discrete[0]!r} is discrete")
    parents = [x for rv in model.basic_RVs for x in rv.owner.inputs]
    if not set(ancestors([*parents, *model.potentials])).isdisjoint(model.observed_RVs):
        raise SamplingError("a distribution or a Potential depends on an observed variable")
    observed_nodes = {rv.owner for rv in model.observed_RVs}
    if any(rv.owner in observed_nodes for rv in model.free_RVs):
        raise SamplingError("a multivariate observed variable has missing entries")

    def is_constrained(rv: TensorVariable) -> bool:
        # A forward draw would ignore a transform that constrains a variable, such as `ordered`.
        return rv not in informed and model.rvs_to_transforms[rv] is not None

    structure = LatentGaussianModel(model, [x.name for x in filter(is_constrained, model.free_RVs)])
    if not structure.latent and not (
        structure.hyperparameters
        and any(x.family in _MARGINAL_FAMILIES for x in structure.likelihoods)
    ):
        raise SamplingError("the model has no latent Gaussian structure")
    size = sum(x.size for x in structure.graphs.hyperparameters.values())
    if size > MAX_VARIABLES:
        raise SamplingError(
            f"the model has {size:,} hyperparameter values, and the limit is {MAX_VARIABLES}"
        )
    return structure


def _require_speedup(collapsed: CollapsedModel, density: Density) -> None:
    """Raise `SamplingError` if NUTS is likely to be faster, as it is for many group effects."""
    size = len(collapsed.origin)
    max_cells = size**2 * (size + collapsed.row_count) / _MULTIPLICATIONS_PER_CELL - _OVERHEAD_CELLS
    if max_cells <= 0:
        return
    start = dict(zip(density.values + density.observed, density.start + density.data, strict=True))
    if sum(compute_array_sizes(ancestors([density.logp]), start)) < max_cells:
        raise SamplingError(
            f"the model's gradient is cheap beside a dense solve for its {size:,} latent values"
        )


def _confirm_log_density(
    density: Density, stacks: list[Array], points: Array, log_densities: Array
) -> None:
    """Compare `log_densities` with PyMC's own graph, at the extremes of θ and at other draws."""
    spaced = np.linspace(0, len(points) - 1, _CHECKED_DRAW_COUNT).astype(int)
    rows = np.unique([*spaced, *points.argmin(axis=0), *points.argmax(axis=0)])
    function = NumpyFunction(density.values, [density.logp], density.observed).bind(*density.data)
    expected = [function(*(stack[row] for stack in stacks))[0] for row in rows]
    error = np.abs(log_densities[rows] - expected).max()
    if not error <= _MAX_LOG_DENSITY_ERROR:
        raise SamplingError(
            f"the collapsed log density differs from PyMC's by {error:.2g}, and the limit is "
            f"{_MAX_LOG_DENSITY_ERROR}"
        )
