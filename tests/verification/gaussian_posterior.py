"""The exact posterior of a Gaussian PyMC model, for tests of models and samplers."""

from gpstudy.inference.gaussian import ExactConditioner, OutputReader
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.maths.distributions import JointNormal
from gpstudy.simulation.graph.density import get_variable


def compute_gaussian_posterior(model, names):
    """Return the posterior mean and sd of the variables `names`, flattened and concatenated.

    Raises `NotGaussianError` unless the log density is quadratic and the variables are affine.
    """
    outputs = [get_variable(model, name) for name in names]
    conditioner = ExactConditioner(LatentGaussianModel(model, outputs=outputs))
    fit = conditioner.bind().posterior
    linear = OutputReader(conditioner, outputs).read((), fit)
    return JointNormal.from_loadings(*linear.compute_moments(fit)).marginals
