"""`gs.verify`: load the subject, run the checks, diagnose them and combine the results."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from numpy.typing import ArrayLike

from gpstudy.core.defaults import TOLERANCE
from gpstudy.core.errors import InputError
from gpstudy.core.validation import validate_integer, validate_positive
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.inference.terms import find_free_ancestors, has_function_variable
from gpstudy.maths.problem import Problem
from gpstudy.simulation.draws.nuts import SamplingSchedule
from gpstudy.simulation.draws.posterior import sample_model
from gpstudy.verification.checks.draws import Draws, read_draws, replace_function_draws
from gpstudy.verification.checks.function import FunctionView
from gpstudy.verification.checks.model import ModelCheck, check_model
from gpstudy.verification.checks.trace import TraceCheck, check_trace
from gpstudy.verification.describing.describe import find_variable_roles
from gpstudy.verification.diagnosis.model import diagnose_model, suggest_intended_function
from gpstudy.verification.diagnosis.trace import diagnose_trace
from gpstudy.verification.options import (
    LikelihoodFactory,
    ProblemFactory,
    ProblemSpecification,
    VerifyOptions,
    build_model_factory,
)
from gpstudy.verification.reference.log_posterior import LogPosterior
from gpstudy.verification.result import PARTS, Diagnosis, Part, Reason, Verification, decide_verdict
from gpstudy.verification.subject import NewData, VerifyInputs, add_prediction_options, load_subject
from gpstudy.verification.verdict_text import format_verdict


def verify(
    subject: Any,
    problem: ProblemSpecification | None = None,
    var: str = "f",
    tolerance: float = TOLERANCE,
    draws: int = 1000,
    seed: int = 0,
    trace: Any = None,
    X_test: ArrayLike | None = None,
    test_var: str = "f_test",
    set_data: NewData | None = None,
    *,
    likelihood: Callable[..., Any] | None = None,
) -> Verification:
    """Check that a PyMC model, or its trace, is the Gaussian process that you intend.

    A model that is Gaussian given its hyperparameters is checked exactly, from its own gradient
    and Hessian, at several values of them. A live model is left unchanged.

    Parameters
    ----------
    subject : pm.Model, trace, str or path
        A model, a trace, a built-in model's name, or a model file or script, which gets run.
    problem : Problem or function
        What you intend: one Problem, or a function that takes some of the model's variables by
        name and returns one. With `**values`, it gets every free variable but the Gaussian ones
        that make up `var`. A script may define it instead.
    var : str
        The variable that holds the function's values. `pm.gp.Marginal` needs none. It may omit
        terms that the likelihood adds to it, such as an intercept.
    tolerance : float
        The gap to allow, in standard deviations.
    draws, seed : int
        For each of four chains, if the model has to be sampled.
    trace : optional
        The model's draws: a DataTree, a Dataset, a point, a variational fit or a `.nc` file.
    X_test : array or DataFrame, optional
        Also check the predictions at these inputs.
    test_var : str
        The variable that holds those predictions.
    set_data : dict or str, optional
        Predict by changing the model's `pm.Data`: what you give `pm.set_data`, or the name of the
        container that takes X_test. The predictions are `var`, if there is no `test_var`.
    likelihood : function, optional
        The distribution of the problem's y, as a frozen SciPy distribution or a PyMC `.dist`. Its
        first argument is the values of f, and the others are the model's variables by name. The
        problem must have `sigma=None`. A script may define it instead.

    Examples
    --------
    >>> import gpstudy as gs, numpy as np, pymc as pm
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> X, y = np.array([[0], [0.3], [0.6], [1]]), np.array([1, 2, 0, 1.0])
    >>> with pm.Model() as model:
    ...     eta = pm.HalfNormal("eta", 2)
    ...     gp = pm.gp.Marginal(cov_func=eta * pm.gp.cov.ExpQuad(1, ls=0.3))
    ...     _ = gp.marginal_likelihood("y", X, y, sigma=0.5)
    >>> result = gs.verify(model, lambda eta: gs.Problem(X, RBF(0.3), eta, 0.5, y))
    >>> result.verdict, result.cause
    ('fail', 'rho-not-squared')

    This count model omits its exposure.

    >>> from scipy import stats
    >>> with pm.Model() as model:
    ...     f = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, ls=0.3)).prior("f", X)
    ...     _ = pm.Poisson("y", pm.math.exp(f), observed=y)
    >>> problem = gs.Problem(X, RBF(0.3), 1, None, y)
    >>> gs.verify(model, problem, likelihood=lambda f: stats.poisson(2.5 * np.exp(f))).cause
    'exposure'
    """
    tolerance, seed = validate_positive("tolerance", tolerance), validate_integer("seed", seed, 0)
    schedule = SamplingSchedule(validate_integer("draws", draws))
    for name, value in {"var": var, "test_var": test_var}.items():
        if not isinstance(value, str):
            raise InputError(f"{name} must be a variable's name, not a {type(value).__name__}")
    inputs = load_subject(VerifyInputs(None, trace, problem, X_test, set_data, likelihood), subject)
    if inputs.specification is None:
        raise InputError("problem is needed: a gs.Problem, or a function that returns one")
    if (model := inputs.model) is not None:
        # A named model prefixes its variables, also in its traces.
        var, test_var = (
            str(model[name].name) if has_function_variable(model, name) else name
            for name in (var, test_var)
        )
    trace_draws = None if inputs.trace is None else read_draws(inputs.trace, var, seed)
    if model is not None:
        factory = build_model_factory(inputs.specification, model, var)
        stated = None
        if inputs.likelihood is not None:
            stated = LikelihoodFactory(inputs.likelihood, model, var)
        options = VerifyOptions(factory, var, tolerance, seed, likelihood=stated)
        # PyTensor otherwise records a stack trace for each node of the graphs that are built.
        with pytensor.config.change_flags(traceback__limit=0):
            return _verify_model(model, trace_draws, inputs, options, test_var, schedule)
    if likelihood is not None:
        raise InputError("likelihood is compared with a model's, but subject is a trace")
    assert trace_draws is not None
    names = list(trace_draws.variables)
    # PyMC names a GP's coefficients after it, as in f_rotated_.
    free_names = [x for x in names if x not in (var, test_var) and not x.startswith(f"{var}_")]
    factory = ProblemFactory(inputs.specification, names, "the trace", lambda: free_names)
    return _verify_trace(
        trace_draws, inputs, VerifyOptions(factory, var, tolerance, seed), test_var
    )


def _verify_model(
    model: pm.Model,
    draws: Draws | None,
    inputs: VerifyInputs,
    options: VerifyOptions,
    test_var: str,
    schedule: SamplingSchedule,
) -> Verification:
    """Check `model` exactly, then its `draws`. A non-Gaussian model without draws is sampled."""
    priors = HyperparameterPrior(model, options.hyperparameter_names)
    log_posterior = LogPosterior(priors, options.problem_factory)
    if options.likelihood is not None:
        log_posterior.require_no_noise()
        log_posterior.initial_problem.require_y()
    options = add_prediction_options(options, inputs, log_posterior.initial_problem, test_var)
    requested = _list_requested_parts(options, log_posterior.initial_problem, model, draws)

    model_check = check_model(model, options, log_posterior)
    if model_check.unstated_variables:
        roles = _find_variable_roles(model, model_check.problem, options.var)
        model_diagnosis = suggest_intended_function(
            options, model_check.problem, model_check.unstated_variables, roles
        )
    else:
        model_diagnosis = diagnose_model(model, options, model_check)

    if draws is None and model_check.not_gaussian and model_check.verdict != "fail":
        draws = _sample_draws(model, options, model_check.view, schedule)
    trace_check, trace_diagnosis = None, Diagnosis()
    if draws is not None:
        if model_check.view is not None:
            draws = replace_function_draws(draws, model, options.var, model_check.view.graph)
        trace_check = check_trace(draws, options, log_posterior, model_check.data)
        is_model_correct = model_check.verdict == "pass" and not model_check.not_gaussian
        trace_diagnosis = diagnose_trace(trace_check, draws, options, is_model_correct)
    return _build_verification(
        options, requested, model_check, trace_check, model_diagnosis, trace_diagnosis
    )


def _verify_trace(
    draws: Draws, inputs: VerifyInputs, options: VerifyOptions, test_var: str
) -> Verification:
    """Check `draws` that come without their model."""
    factory = options.problem_factory
    problem = factory({name: draws[name][0, 0] for name in factory.names})
    options = add_prediction_options(options, inputs, problem, test_var)
    if options.test_var:
        draws[options.test_var]  # Raises InputError if the trace lacks it.
    requested = _list_requested_parts(options, problem, None, draws)
    trace_check = check_trace(draws, options, None, None)
    diagnosis = diagnose_trace(trace_check, draws, options, is_model_correct=False)
    return _build_verification(options, requested, None, trace_check, Diagnosis(), diagnosis)


def _find_variable_roles(model: pm.Model, problem: Problem, var: str) -> dict[str, list[str]]:
    try:
        return find_variable_roles(model, problem.X, var)
    except InputError:
        return {}


def _sample_draws(
    model: pm.Model, options: VerifyOptions, view: FunctionView | None, schedule: SamplingSchedule
) -> Draws:
    names = [options.var, *options.problem_factory.names]
    if view is not None:
        ancestors = find_free_ancestors(model, [view.graph])
        names += [str(rv.name) for rv in ancestors if rv.name not in names]
    if options.test_var and not options.set_data:
        names.append(options.test_var)
    trace = sample_model(model, names, schedule, np.random.default_rng(options.seed))
    return read_draws(trace, options.var, options.seed)


def _list_requested_parts(
    options: VerifyOptions, problem: Problem, model: pm.Model | None, draws: Draws | None
) -> set[str]:
    """Return the parts that the arguments of `verify` ask for."""
    has_noise = problem.sigma is not None
    has_function = (
        options.var in (draws or ()) if model is None else has_function_variable(model, options.var)
    )
    # y is checked through the posterior of f if there is one, and else through its density.
    has_posterior = has_noise and has_function
    is_requested = {
        "prior": model is not None and not has_noise,
        "likelihood": model is not None and problem.y is not None and not has_posterior,
        "posterior": has_posterior,
        "predictions": options.test_var is not None,
        "trace": draws is not None,
    }
    return {name for name, requested in is_requested.items() if requested}


def _find_unchecked_reason(
    name: str, options: VerifyOptions, model_check: ModelCheck | None
) -> Reason:
    if name == "trace":
        return Reason.NO_TRACE
    if name == "predictions" and options.test_var is None:
        return Reason.NO_TEST_INPUTS
    return Reason.NOT_IN_TRACE if model_check is None else model_check.unchecked_reason


def _build_verification(
    options: VerifyOptions,
    requested: set[str],
    model_check: ModelCheck | None,
    trace_check: TraceCheck | None,
    model_diagnosis: Diagnosis,
    trace_diagnosis: Diagnosis,
) -> Verification:
    checks = [check for check in (model_check, trace_check) if check is not None]
    # An exact result takes precedence over a sampled one.
    checked_parts = dict(trace_check.parts) if trace_check else {}
    for name, part in model_check.parts.items() if model_check else []:
        if name not in checked_parts or part.status != "not checked":
            checked_parts[name] = part
    parts = {}
    for name in PARTS:
        unchecked = Part(
            "not checked", _find_unchecked_reason(name, options, model_check), options.var
        )
        parts[name] = checked_parts.get(name, unchecked)._replace(requested=name in requested)
    verdict = decide_verdict(parts.values())
    only_trace_fails = bool(
        trace_check
        and trace_check.verdict == "fail"
        and model_check
        and model_check.verdict != "fail"
    )
    diagnosis = trace_diagnosis if model_check is None or only_trace_fails else model_diagnosis
    is_exact = model_check is not None and not (model_check.not_gaussian and trace_check)
    return Verification(
        verdict=verdict,
        summary=format_verdict(
            verdict, parts, options, model_check, trace_check, model_diagnosis, trace_diagnosis
        ),
        method="exact" if is_exact else "sampled",
        tolerance=options.tolerance,
        detectable=trace_check.detectable if trace_check else options.tolerance,
        problem=checks[0].problem,
        details=parts,
        differs=diagnosis.differs,
        cause=diagnosis.cause,
        implied_lam=diagnosis.implied_lam,
        ridge_explains=diagnosis.ridge_explains,
        setting=diagnosis.setting,
        suggested_code=diagnosis.suggested_code,
        divergences=trace_check.divergences if trace_check else 0,
        draws_needed=trace_check.draws_needed if trace_check else None,
        points=model_check.points if model_check and options.problem_factory.names else [],
        hyperparameters=trace_check.hyperparameters if trace_check else {},
    )
