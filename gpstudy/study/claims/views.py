"""Ridge on features and kernel ridge regression are one estimator."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import SUM_ROUNDING, Case, Claim, Outcome, TaskNumbers, identity
from gpstudy.claims import exhibits as ex
from gpstudy.core.threads import call_concurrently
from gpstudy.maths import theory
from gpstudy.maths.krr import krr
from gpstudy.study.experiments.claim import TEST_INPUT_KEYS
from gpstudy.study.experiments.risk_exhibits import describe_y


def run_experiment(case: Case) -> Outcome:
    problem = case.observed
    n, lam, inputs = problem.n, problem.lam, problem.with_inputs(case.X_test)
    K = problem.K  # Evaluated first, so that only one thread calls the kernel.
    all_features, spectrum = call_concurrently(
        lambda: problem.features(inputs), lambda: problem.spectrum
    )
    Phi, y = all_features[:n], problem.require_y()
    S, rounding = Phi.T @ Phi / n, problem.gram_matrix.estimate_solve_rounding(lam)

    beta = theory.feature_ridge(Phi, y, lam)
    by_features, by_kernel = all_features @ beta, krr(problem, X_test=inputs)
    # A square root of K drops eigenvalues below rounding error, which affects new inputs.
    truncation_error = 10 * np.sqrt(spectrum.floor / lam) * (np.arange(len(inputs)) >= n)
    predictions = identity(
        "Ridge on features predicts what KRR predicts",
        by_kernel,
        by_features,
        (rounding + truncation_error) * np.abs(y).max(),
        {"β̂ without 1/n": n * by_features, "λ doubled": krr(problem, 2 * lam, inputs)},
    )

    offset = case.rng.normal(size=Phi.shape[1])
    in_parameters, in_values = offset @ S @ offset, np.square(Phi @ offset).mean()
    errors = identity(
        "(β − β*)ᵀS(β − β*) is the mean squared error",
        in_parameters,
        in_values,
        SUM_ROUNDING * np.trace(S) * offset @ offset,
        {"No 1/n": n * in_values, "Twice the error": 2 * in_values},
    )

    eigenvalue_count = min(Phi.shape)
    moment_eigenvalues, mu = (
        np.linalg.eigvalsh(S)[::-1][:eigenvalue_count],
        problem.gram_matrix.eigenvalues[:eigenvalue_count],
    )
    spectra = identity(
        "The eigenvalues of S are μ/n",
        moment_eigenvalues,
        mu / n,
        SUM_ROUNDING * np.square(all_features).sum() / n,
        {"μ without 1/n": mu, "2μ/n": 2 * mu / n},
    )

    f = K @ case.rng.normal(size=n)
    # The singular values of Φ are the roots of K's eigenvalues, and so is their rounding error.
    min_norm_beta = np.linalg.lstsq(
        Phi, f, rcond=np.sqrt(spectrum.floor / problem.gram_matrix.norm)
    )[0]
    norm2 = theory.squared_norm(problem, f)
    norms = identity(
        "The least-norm β has ‖β‖² = ‖f‖ₖ²",
        min_norm_beta @ min_norm_beta,
        norm2,
        SUM_ROUNDING * norm2 + 10 * n * spectrum.floor,
        {"‖f‖² without K⁺": f @ f, "Twice the norm": 2 * norm2},
    )
    data = xr.Dataset(
        {
            "by_features": ("point", by_features),
            "by_kernel": ("point", by_kernel),
            "features": Phi.shape[1],
            "rank": spectrum.rank,
            "least_norm2": min_norm_beta @ min_norm_beta,
            "norm2": norm2,
        },
        attrs={"y_source": describe_y(case)},
    )
    return Outcome(data, [predictions, errors, spectra, norms])


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    rows: list[list[ex.Cell]] = [
        [
            label,
            data.attrs["y_source"],
            data.attrs["n"],
            int(data["rank"]),
            int(data.features),
            float(abs(data.by_features - data.by_kernel).max()),
            float(data.least_norm2),
            float(data.norm2),
        ]
        for label, data in results
    ]
    return [
        ex.Table(
            caption="The two views, at the training inputs and at new ones. K is singular where "
            "its rank is below n. The norms are those of a simulated f.",
            header=["Problem", "y", "n", "Rank", "Features", "Largest difference", "‖β‖²", "‖f‖ₖ²"],
            rows=rows,
        )
    ]


CLAIM = Claim(
    position=1,
    part="Kernels and norms",
    title="Features and kernels are two views of one estimator",
    statement="Ridge on features predicts what KRR predicts, at new points too. Errors, "
    "eigenvalues and norms carry over between the two views.",
    formulas=[
        r"\hat\beta = (S + \lambda_n I)^{-1} \Phi^\top y / n",
        r"(\beta - \beta^*)^\top S (\beta - \beta^*) = \|f - f^*\|^2 / n",
        r"\min_{\Phi\beta = f} \|\beta\|^2 = \|f\|_K^2",
    ],
    why="A result about linear regression then holds for every kernel.",
    run=run_experiment,
    reads=("y", "truth", *TEST_INPUT_KEYS),
    show=build_exhibits,
    assumes=(),
    uses_targets=True,
)
