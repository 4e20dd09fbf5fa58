"""Evaluating the SciPy or PyMC distributions that the `likelihood` of `verify` returns."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from scipy import stats

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.latent_model import read_family
from gpstudy.simulation.graph.batches import evaluate_graphs, get_error_summary
from gpstudy.simulation.graph.numpy_function import NumpyFunction
from gpstudy.verification.options import LikelihoodFactory, VariableValues

type Parameters = Mapping[str, Array]


class StatedDistributions(NamedTuple):
    """The distribution of y at each of several values of f.

    Attributes
    ----------
    family : str
        Its name in SciPy or PyMC.
    parameters : dict
        Arrays of shape (values of f, rows). Empty for a multivariate or composite distribution.
    evaluate : function
        From `parameters`, or changed ones, to the terms of log p(y | f), one row per value of f.
    """

    family: str
    parameters: Parameters
    evaluate: Callable[[Parameters], Array]

    def compute_logp(self, changes: Parameters | None = None) -> Array:
        """Return the terms of log p(y | f), with `changes` to the parameters."""
        with np.errstate(all="ignore"):
            return self.evaluate({**self.parameters, **(changes or {})})


def evaluate_likelihood(
    likelihood: LikelihoodFactory, f: Array, values: VariableValues, y: Array
) -> StatedDistributions:
    """Return the distribution of `y` at each row of `f`, for the model's variables `values`."""
    return stack_distributions([likelihood(row, values) for row in f], y)


def expand_log_likelihood(
    likelihood: LikelihoodFactory, f: Array, values: VariableValues, y: Array, step: float
) -> Array:
    """Return the terms of log p(y | f), and their first and negative second derivatives in f.

    The total of a multivariate likelihood is one term, with derivatives along (1, 1, …).
    """
    points = np.array([f - step, f, f + step])
    below, logp, above = evaluate_likelihood(likelihood, points, values, y).compute_logp()
    with np.errstate(all="ignore"):
        return np.array([logp, (above - below) / (2 * step), (2 * logp - above - below) / step**2])


def stack_distributions(distributions: Sequence[Any], y: Array) -> StatedDistributions:
    """Combine results of the `likelihood` function, which are of one family, for the data `y`."""
    first = distributions[0]
    try:
        if isinstance(first, stats.distributions.rv_frozen):
            return _stack_frozen(distributions, y)
        if isinstance(first, TensorVariable) and hasattr(
            getattr(first.owner, "op", None), "ndim_supp"
        ):
            return _stack_pymc(distributions, y)
        if hasattr(first, "logpdf") and not isinstance(
            first, stats.rv_continuous | stats.rv_discrete
        ):
            return _wrap_terms(type(first).__name__, [x.logpdf(y) for x in distributions], y)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"likelihood must return a distribution of y, which has shape {y.shape}: "
            f"{get_error_summary(error)}"
        ) from error
    raise InputError(
        "likelihood must return a frozen SciPy distribution or a PyMC .dist, "
        f"got a {type(first).__name__}"
    )


def _stack_parameters(values: Sequence[Parameters], y: Array) -> Parameters:
    return {
        name: np.array([np.broadcast_to(item[name], y.shape) for item in values], dtype=float)
        for name in values[0]
    }


def _wrap_terms(family: str, terms: Sequence[Array], y: Array) -> StatedDistributions:
    if np.size(terms[0]) not in (1, len(y)):
        raise ValueError(f"its log density has shape {np.shape(terms[0])}")
    return StatedDistributions(family, {}, lambda _: np.reshape(terms, (len(terms), -1)))


def _stack_frozen(distributions: Sequence[Any], y: Array) -> StatedDistributions:
    family = distributions[0].dist
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    values = [dict(zip(names, x.args, strict=False)) | x.kwds for x in distributions]
    logp = family.logpmf if isinstance(family, stats.rv_discrete) else family.logpdf
    return StatedDistributions(
        family.name, _stack_parameters(values, y), lambda parameters: logp(y, **parameters)
    )


def _stack_pymc(distributions: Sequence[TensorVariable], y: Array) -> StatedDistributions:
    op, (family, graphs) = distributions[0].owner.op, read_family(distributions[0])
    for x in ancestors(distributions[:1]):
        if x.name and x.owner and hasattr(x.owner.op, "ndim_supp"):
            raise InputError(
                f"likelihood uses the model's variable {x.name!r}: expected it as an argument"
            )
    if not (isinstance(op, RandomVariable) and graphs) or any([op.ndim_supp, *op.ndims_params]):
        terms = [cast(TensorVariable, pm.logp(x, y)) for x in distributions]
        return _wrap_terms(family, evaluate_graphs(terms), y)
    inputs = [parameter for x in distributions for parameter in op.dist_params(x.owner)]
    arrays = iter(evaluate_graphs(cast(list[TensorVariable], inputs)))
    values = [{name: next(arrays) for name in graphs} for _ in distributions]
    logp = _compile_logp(op, len(graphs))
    return StatedDistributions(
        family, _stack_parameters(values, y), lambda parameters: logp(y, *parameters.values())[0]
    )


@cache
def _compile_logp(op: RandomVariable, parameter_count: int) -> NumpyFunction:
    y, parameters = pt.dvector(), [pt.dvector() for _ in range(parameter_count)]
    rv = op.make_node(pytensor.shared(np.random.default_rng(0)), None, *parameters).outputs[1]
    return NumpyFunction([y, *parameters], [cast(TensorVariable, pm.logp(rv, y))])
