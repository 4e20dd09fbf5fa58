"""`gs.reference_posterior`: draws of the intended posterior, by the collapsed sampler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from scipy import linalg

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_array_size, require_dense_size
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array, validate_integer
from gpstudy.inference.collapsed_density import SamplingError
from gpstudy.inference.collapsed_model import MAX_LATENT_SIZE
from gpstudy.inference.collapsed_sampler import CollapsedDraws, sample_collapsed
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.inference.importance_sampling import MAX_VARIABLES
from gpstudy.inference.modes import LaplaceApproximation
from gpstudy.maths.krr import build_posterior_solver
from gpstudy.maths.problem import Problem
from gpstudy.simulation.draws.posterior import build_draw_dataset
from gpstudy.verification.options import (
    LikelihoodFactory,
    ProblemSpecification,
    build_model_factory,
    format_values,
)
from gpstudy.verification.reference.log_posterior import LogPosterior
from gpstudy.verification.reference.stated_posterior import StatedPosterior

_MAX_STARTS = 4
_MAX_SECOND_MODE_MASS = 0.005


def reference_posterior(
    model: pm.Model,
    intended: ProblemSpecification,
    X_test: ArrayLike | None = None,
    draws: int = 1000,
    chains: int = 4,
    seed: int = 0,
    *,
    likelihood: Callable[..., Any] | None = None,
) -> xr.DataTree:
    """Sample the posterior that the intended Gaussian process has under the model's priors.

    f is integrated out by gpstudy's own solver, so the result does not depend on how the model
    writes its GP. It raises `gs.NoReference` if its accuracy checks fail.

    Parameters
    ----------
    model : pm.Model
        Gives only the priors.
    intended : function
        From the model's variables, by name, to a `Problem` with y, and with σ unless there is a
        `likelihood`.
    X_test : array or DataFrame, optional
        Also draw f at these inputs.
    draws, chains, seed : int
        The length and number of the chains, and the random seed.
    likelihood : function, optional
        The distribution of y given f, as for `gs.verify`. It must be log-concave in f, with one
        term per row.

    Returns
    -------
    DataTree
        `posterior` holds the functions' arguments, `f` with a likelihood, and `f_test` with X_test.
        Its attributes `efficiency` and `pareto_k` describe the importance weights.

    Examples
    --------
    >>> import gpstudy as gs, pymc as pm
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> with pm.Model() as model:
    ...     sigma = pm.LogNormal("sigma", -1, 0.5)
    >>> def intended(sigma):
    ...     return gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=sigma, y=[1, 2, 0])
    >>> gs.reference_posterior(model, intended, draws=100)["posterior"]["sigma"].shape
    (4, 100)
    """
    if not isinstance(model, pm.Model):
        raise InputError(f"model must be a pm.Model, not a {type(model).__name__}")
    draws, chains = validate_integer("draws", draws), validate_integer("chains", chains)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    stated = None if likelihood is None else LikelihoodFactory(likelihood, model, "f")
    problem_factory = build_model_factory(intended, model)
    names = list(dict.fromkeys([*problem_factory.names, *(stated.names if stated else [])]))
    log_posterior = LogPosterior(HyperparameterPrior(model, names), problem_factory)
    problem = log_posterior.initial_problem
    if stated is not None:
        log_posterior = build_stated_posterior(log_posterior, stated)
    elif not len(log_posterior.priors.start):
        raise InputError("intended must be a function of some of the model's random variables")
    else:
        problem.require_sigma()
    test_inputs = None if X_test is None else problem.validate_inputs(X_test)
    test_count = 0 if test_inputs is None else len(test_inputs)
    require_array_size(draws * chains * max(10, test_count, problem.n if stated else 0), "draws")
    require_dense_size(test_count, "X_test")
    return sample_reference(log_posterior, test_inputs, draws, chains, rng)


class NoReference(InputError):
    """`reference_posterior` cannot sample this posterior accurately, and returns no draws.

    The message gives the cause: several modes, too many variables, or poor importance weights.
    """


def build_stated_posterior(log_prior: LogPosterior, likelihood: LikelihoodFactory) -> LogPosterior:
    """Return the posterior under `likelihood` on all rows. Raises `NoReference` for too many."""
    log_prior.require_no_noise()
    problem = log_prior.initial_problem
    if problem.n > MAX_LATENT_SIZE:
        raise NoReference(
            f"the problem has {problem.n:,} rows, and the reference posterior under a stated "
            f"likelihood is limited to {MAX_LATENT_SIZE:,}"
        )
    try:
        return StatedPosterior(log_prior.priors, log_prior.problem_factory, likelihood, problem.n)
    except SamplingError as error:
        raise NoReference(str(error)) from None


def sample_reference(
    log_posterior: LogPosterior,
    test_inputs: Array | None,
    draws: int,
    chains: int,
    rng: np.random.Generator,
) -> xr.DataTree:
    """Run `reference_posterior` on validated arguments."""
    try:
        modes = _find_single_mode(log_posterior, rng)
        with np.errstate(all="ignore"):
            sampled = sample_collapsed(log_posterior.density, modes, chains * draws, rng)
    except SamplingError as error:
        raise NoReference(f"the intended posterior cannot be sampled: {error}") from None
    distinct = log_posterior.priors(sampled.points)[1]
    values = {name: stack[sampled.indices] for name, stack in distinct.items()}
    if sampled.latent.size or test_inputs is not None:
        values |= _sample_functions(log_posterior, sampled, distinct, test_inputs, rng)
    posterior = build_draw_dataset(
        {name: np.reshape(v, (chains, draws, *v.shape[1:])) for name, v in values.items()}
    )
    return xr.DataTree.from_dict({"posterior": posterior.assign_attrs(sampled.diagnostics)})


def _sample_functions(
    log_posterior: LogPosterior,
    sampled: CollapsedDraws,
    values: dict[str, Array],
    X_test: Array | None,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Return f under a stated likelihood, and `f_test`, with one solve per distinct draw."""
    functions, predictions = [], []
    with limit_blas_threads():
        for row, copy_count in enumerate(np.bincount(sampled.indices)):
            problem = log_posterior.problem_factory({name: x[row] for name, x in values.items()})
            whitened = sampled.latent[row]
            if isinstance(log_posterior, StatedPosterior):
                root = log_posterior.factorize_prior(problem)
                functions += [problem.prior_mean + root @ whitened] * copy_count
            if X_test is None:
                continue
            mean, covariance = (
                _condition_on_function(problem, X_test, root, whitened)
                if whitened.size
                else _condition_on_data(problem, X_test)
            )
            variances, directions = np.linalg.eigh(covariance)
            steps = rng.standard_normal((copy_count, len(X_test))) * np.sqrt(variances.clip(0))
            predictions += list(problem.evaluate_mean(X_test) + mean + steps @ directions.T)
    results = {"f": functions, "f_test": predictions}
    return {name: np.array(rows) for name, rows in results.items() if rows}


def _condition_on_data(problem: Problem, X_test: Array) -> tuple[Array, Array]:
    """Return the mean of f at `X_test` given y, less its prior mean, and its covariance."""
    solver = build_posterior_solver(problem)
    mean = solver.compute_posterior_mean(problem.centre_y(), X_test)
    return mean, problem.rho**2 * solver.compute_posterior_covariance(X_test)


def _condition_on_function(
    problem: Problem, X_test: Array, root: Array, whitened: Array
) -> tuple[Array, Array]:
    """Return the same, given that f is its prior mean plus `root` @ `whitened`."""
    gram, variance = problem.gram_matrix, problem.rho**2
    loadings = linalg.solve_triangular(root, variance * gram.evaluate_cross(X_test).T, lower=True)
    return whitened @ loadings, variance * gram.for_inputs(X_test).matrix - loadings.T @ loadings


def _find_single_mode(
    log_posterior: LogPosterior, rng: np.random.Generator
) -> list[LaplaceApproximation]:
    """Return the posterior's mode, or none if it has no hyperparameters."""
    size = len(log_posterior.priors.start)
    if size > MAX_VARIABLES:
        raise NoReference(
            f"the intended function depends on {size} free numbers, and the reference posterior "
            f"is limited to {MAX_VARIABLES}"
        )
    modes = log_posterior.find_modes(rng, _MAX_STARTS) if size else []
    if modes[1:] and modes[1].log_mass - modes[0].log_mass > np.log(_MAX_SECOND_MODE_MASS):
        first, second = (
            format_values(log_posterior.priors.compute_values(x.mode)) for x in modes[:2]
        )
        raise NoReference(
            f"the intended posterior has several modes, one at {first} and one at {second}. "
            "Tighter priors would leave one"
        )
    return modes[:1]
