"""The expected error at new inputs, in parameter form and in kernel form."""

from collections.abc import Sequence

import numpy as np

from gpstudy.claims import (
    SUM_ROUNDING,
    Case,
    Claim,
    Outcome,
    TaskNumbers,
    at_each,
    identity,
    mean_loss,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.filters import RIDGE
from gpstudy.maths.risk import compute_exact_risk, compute_test_loss_distributions
from gpstudy.maths.solvers.dense import compute_conditioning_ridge
from gpstudy.maths.theory.generalisation import compute_parameter_risks
from gpstudy.reporting.panels import build_risk_panel
from gpstudy.simulation.draws.losses import build_loss_dataset, simulate_losses
from gpstudy.study.experiments import input_sampling
from gpstudy.study.experiments.claim import TEST_INPUT_KEYS, SweepMetric
from gpstudy.study.experiments.risk_exhibits import (
    TEST_ERROR,
    build_test_error_table,
    create_ridge_finding_builder,
    format_error_label,
    format_estimator_label,
)


def run_experiment(case: Case) -> Outcome:
    problem, lam, X_test, replicate_count = (
        case.problem,
        case.lam,
        case.X_risk,
        case.effort.replicates,
    )
    n, rho, sigma, estimator = problem.n, problem.rho, problem.sigma, case.estimator
    by_kernel = compute_exact_risk(problem, lam, X_test, None, estimator)
    training = compute_exact_risk(problem, lam, None, None, estimator)
    Phi, Phi_test = np.split(problem.features(problem.with_inputs(X_test)), [n])
    S, S_star = Phi.T @ Phi / n, Phi_test.T @ Phi_test / len(Phi_test)
    by_features = compute_parameter_risks(S, S_star, n, lam, rho, sigma, estimator)
    # Rounding E in the Gram matrix moves the bias at z by up to ρ²‖E‖(1 + ‖w‖²).
    rounding = 100 * EPS * (problem.gram_matrix.norm + np.square(Phi_test).sum())
    ridge = _compute_conditioning_scale(case)
    if problem.is_noiseless:
        weights2 = compute_exact_risk(
            problem.replace(sigma=1.0), lam, X_test, None, estimator
        ).variance
    else:
        weights2 = by_kernel.variance / sigma**2
    slack = rounding * (rho**2 * (1 + weights2) + by_kernel.total / ridge)
    # E also moves w by up to ‖E‖/λ, and summation adds rounding error.
    slack += sigma**2 * np.sqrt(weights2) * rounding / ridge + SUM_ROUNDING * by_kernel.total
    # Rounding in S* itself reaches the variance through (σ²/n) tr(A⁻¹SA⁻¹).
    mu = problem.spectrum.values
    gain = sigma**2 * (mu * estimator.compute_factors(mu, lam).inverse ** 2).sum(axis=1)
    moment_slack = 100 * EPS * np.trace(S_star) * gain
    loss = simulate_losses(problem, lam, X_test, None, replicate_count, case.rng, estimator).loss
    data = build_loss_dataset(loss, lam, by_kernel.total).assign(
        parameter_form=("lam", by_features.total), training=("lam", training.total)
    )
    pointwise_risk = input_sampling.compute_pointwise_risk(case)
    data["test_input_se"] = "lam", input_sampling.estimate_sampling_error(case, pointwise_risk)
    data.attrs["tested_on"] = input_sampling.describe_test_inputs(case)
    where = at_each("λ", lam)
    checks = [
        identity(
            "The parameter form is the kernel form",
            by_features,
            by_kernel,
            [slack, slack + moment_slack],
            {"S for S*": training, "Bias and variance swapped": by_kernel[::-1]},
            [f"{part}, {ridge_label}" for part in ("bias²", "variance") for ridge_label in where],
        ),
        mean_loss(
            "The simulated error at new inputs",
            data.estimate,
            compute_test_loss_distributions(problem, lam, X_test, replicate_count, estimator),
            by_kernel.total,
            {
                "The training error": training.total,
                "No bias term": by_kernel.variance,
                "No variance term": by_kernel.bias2,
            },
            where,
            slack,
        ),
    ]
    return Outcome(data, checks)


def _compute_conditioning_scale(case: Case) -> Array:
    """Return s for each ridge, such that an error E in K moves g(K) by about ‖E‖/s."""
    ridge = compute_conditioning_ridge(case.problem.gram_matrix, case.lam)
    if case.estimator is RIDGE:
        return ridge
    # Where g is discontinuous, s is the gap between the eigenvalues on its two sides.
    mu = np.unique(case.problem.spectrum.values)
    slopes = np.diff(case.estimator.compute_factors(mu, case.lam).fit_fraction) / np.diff(mu)
    return np.asarray(1 / np.maximum(1 / ridge, slopes.max(axis=1, initial=0)))


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    panels = []
    for label, data in results:
        in_sample = ex.dashed(data.lam, data.training, "In-sample error against f", None)
        panels.append(
            build_risk_panel(
                format_estimator_label(label, data), data, format_error_label("Error"), in_sample
            )
        )
    caption = (
        "The formula for the error at new inputs, against the simulated mean with a band of two "
        "Monte Carlo errors."
    )
    return [
        ex.Chart(caption=caption, panels=panels),
        build_test_error_table(results),
    ]


CLAIM = Claim(
    position=14,
    part="From in-sample to test error",
    title="The error at new inputs",
    statement="Given the inputs, the test error depends on the sample's second moment S and the "
    "population's S*, with A = S + λₙI. The same error can be written with the kernel alone. "
    "For another estimator g(K)y, g(S)S⁺ replaces A⁻¹, and I − g(S) replaces λₙA⁻¹.",
    formulas=[
        r"\text{bias}^2 = \lambda_n^2 \rho^2 \operatorname{tr}(A^{-1} S^* A^{-1})",
        r"\text{variance} = \frac{\sigma^2}{n} \operatorname{tr}(A^{-1} S A^{-1} S^*)",
    ],
    why="It measures prediction, and differs from the in-sample error against f only through S*.",
    run=run_experiment,
    reads=("replicates", "lam", *TEST_INPUT_KEYS),
    show=build_exhibits,
    supports_estimators=True,
    supports_zero_noise=True,
    finding=create_ridge_finding_builder(TEST_ERROR),
    sweep_metric=SweepMetric("estimate", TEST_ERROR, priority=1),
)
