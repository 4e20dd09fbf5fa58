"""Reading the mean, the covariance of each latent variable, the noise and the link of a model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import special

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.gaussian import ExactConditioner, OutputReader, list_variables_to_fix
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.inference.inputs import list_row_mappings
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.terms import get_function_variable, list_likelihood_variables

_INVERSE_LINKS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "softplus": lambda eta: np.logaddexp(0, eta),
}
# The mean of each family whose parameters in PyMC do not include it.
_FAMILY_MEANS: dict[str, Callable[..., Array]] = {
    "NegativeBinomial": lambda n, p: n * (1 - p) / p,
    "Gamma": lambda alpha, scale: alpha * scale,
    "Beta": lambda alpha, beta: alpha / (alpha + beta),
}


class Link(NamedTuple):
    """The link `name` maps the likelihood's parameter to `scale` times the graph's predictor."""

    name: str | None
    scale: float = 1.0


# The last affine step of these formulas is inside them, as in 1/(1 + exp(−η)) and erfc(−η/√2)/2.
_SCALED_LINKS = [Link("logit", -1.0), Link("probit", -(2**0.5)), Link("probit", 2**0.5)]


class PriorReading(NamedTuple):
    """A function's values are `mean` plus the sum of `blocks[name]` @ z, for standard normal z.

    Attributes
    ----------
    noise_variance : (n,) array or None
        The variance of a normal likelihood.
    y : (n,) array or None
        None unless the likelihood is normal.
    noisy_block : str or None
        The name of the block that includes the noise, as the covariance of `gp.Marginal` does.
    """

    mean: Array
    blocks: dict[str, Array]
    noise_variance: Array | None = None
    y: Array | None = None
    noisy_block: str | None = None

    def compute_covariance(self) -> Array:
        loadings = np.hstack(list(self.blocks.values()))
        return loadings @ loadings.T


class PredictorReader:
    """Reads the linear predictor of a model with one likelihood, times `scale`."""

    def __init__(self, latent_model: LatentGaussianModel, scale: float) -> None:
        self._scale = scale
        self.latent_model, self.priors = latent_model, latent_model.prior
        (self._likelihood,) = latent_model.likelihoods

    def read(self, point: Array) -> PriorReading:
        conditional, likelihood = self.latent_model.condition(point), self._likelihood
        mean, blocks, y = conditional.offset, conditional.jacobians, likelihood.data
        if y is None or likelihood.family not in ("Normal", "MvNormal") or self._scale != 1:
            scaled = {name: self._scale * loadings for name, loadings in blocks.items()}
            return PriorReading(self._scale * mean, scaled)
        y = y.ravel()
        # The shift distinguishes the identity link from others that agree with it at the mean.
        parameters = conditional.compute_parameters(mean + 1)[likelihood.name]
        if len(mean) and not np.array_equal(parameters["mu"], mean + 1):
            return PriorReading(mean, blocks)
        if likelihood.family == "Normal":
            return PriorReading(mean, blocks, np.broadcast_to(parameters["sigma"] ** 2, len(y)), y)
        if parameters["cov"].size != len(y) ** 2:
            return PriorReading(mean, blocks)
        try:
            root = np.linalg.cholesky(parameters["cov"].reshape(len(y), len(y)))
        except np.linalg.LinAlgError:
            raise NotGaussianError("its covariance is not positive definite") from None
        mean = mean if len(mean) else np.broadcast_to(parameters["mu"], len(y))
        return PriorReading(mean, blocks | {likelihood.name: root}, None, y, likelihood.name)


class DensityReader:
    """Reads the distribution of y from the log density, or with `prior_only` the prior of `var`.

    It serves the models that have no predictor with one value per input.
    """

    def __init__(self, model: pm.Model, X: Array, var: str, prior_only: bool) -> None:
        f = get_function_variable(model, var, required=True) if prior_only else []
        latent_model = LatentGaussianModel(model, outputs=f, prior_only=prior_only)
        hyperparameters, linear = list_variables_to_fix(latent_model, X.shape[1])
        self.priors = HyperparameterPrior(model, [*hyperparameters, *linear], latent_model.density)
        fixed = [str(rv.name) for rv in self.priors.variables]
        self._conditioner = ExactConditioner(latent_model, fixed, X)
        self._f = OutputReader(self._conditioner, f) if f else None
        self._X, self._var = X, var
        self._name = var if f else str(list_likelihood_variables(model)[0].name)

    def read(self, point: Array) -> PriorReading:
        fixed_values, slices = self.priors.split_point(point), self._conditioner.latent_slices
        conditioned, n = self._conditioner.bind(fixed_values), len(self._X)
        if self._f is not None:
            f = self._f.read(fixed_values, conditioned.posterior)
            mean, loadings = f.compute_moments(conditioned.posterior)
            index = list_row_mappings(self._var, len(mean), self._X)[0]
            return PriorReading(
                mean[index], {name: loadings[index, x] for name, x in slices.items()}
            )
        distribution = conditioned.read_data_distribution() if len(conditioned.data) == n else None
        if distribution is None:
            raise InputError(
                f"the model has neither f nor normal observations for the {n:,} inputs in X"
            )
        mean, loadings, noise = distribution
        if noise is None:
            return PriorReading(mean, {self._name: loadings}, None, conditioned.data, self._name)
        blocks = {name: loadings[:, columns] for name, columns in slices.items()}
        return PriorReading(mean, blocks, noise, conditioned.data)


def identify_link(latent_model: LatentGaussianModel) -> Link:
    """Return the link between the likelihood's parameter and the predictor, if one fits."""
    if len(latent_model.likelihoods) != 1:
        return Link(None)
    (likelihood,) = latent_model.likelihoods
    if likelihood.predictor is None or not likelihood.parameters:
        return Link("identity" if likelihood.family in ("MvNormal", "KroneckerNormal") else None)
    conditional, levels = latent_model.condition(), np.array([-1.3, 0.4, 1.1, 2.0])
    readings = [
        conditional.compute_parameters(np.full(len(conditional.offset), level))[likelihood.name]
        for level in levels
    ]
    if compute_mean := _FAMILY_MEANS.get(likelihood.family):
        candidates = [np.array([compute_mean(*reading.values()) for reading in readings])]
    else:
        candidates = [np.array([reading[name] for reading in readings]) for name in readings[0]]
    links: list[Link] = [*map(Link, _INVERSE_LINKS), *_SCALED_LINKS]
    for link in links:
        expected = _INVERSE_LINKS[str(link.name)](link.scale * levels)[:, None]
        for ratios in (values / expected for values in candidates):
            # A log link may have an exposure, which is a factor for each row.
            factors = ratios[0] if link.name == "log" else 1
            if np.allclose(ratios, factors, 1e-6, 0) and ratios.any():
                return link
    return Link(None)
