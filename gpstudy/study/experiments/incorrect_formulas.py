"""Common incorrect forms of the formulas, and examples on which they differ."""

import numpy as np

from gpstudy.maths import theory
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.spectrum import compute_min_ridge
from gpstudy.reporting.exhibits import Cell, Chapter, Table

# `krr` rejects a larger ridge.
_MAX_RIDGE = 1e70


def compute_incorrect_ridges(problem: TextbookProblem) -> dict[str, float]:
    """Return incorrect forms of λ* = σ²/ρ² by label. The last two never equal λ*."""
    rho, sigma, lam = problem.rho, problem.sigma, problem.lam
    ridges = {
        "λ = σ/ρ": sigma / rho,
        "λ = σ²/ρ": sigma**2 / rho,
        "λ = σ⁴/ρ²": sigma**4 / rho**2,
        "λ = nσ²/ρ²": lam * problem.n,
        "λ = 100σ²/ρ²": lam * 100,
        "λ = σ²/ρ² + ‖K‖": lam + problem.gram_matrix.norm,
    }
    min_ridge = compute_min_ridge(problem.gram_matrix.norm)
    return {label: lam for label, lam in ridges.items() if min_ridge <= lam <= _MAX_RIDGE}


def build_incorrect_formulas_chapter() -> Chapter:
    """Return the chapter that compares incorrect formulas with correct ones."""
    n, rho, sigma = 100, 1.3, 0.3
    mu, lam = n * np.arange(1.0, n + 1) ** -2, (sigma / rho) ** 2
    example = "μⱼ = 100j⁻², ρ = 1.3, σ = 0.3"

    def compute_risk(ridge: float) -> float:
        return sum(theory.training_risk(mu, ridge, rho, sigma))

    ones = np.ones(n)
    incorrect_ridges = [sigma / rho, sigma**2 / rho, sigma**4 / rho**2, lam * n]
    rows: list[list[Cell]] = [
        [
            "Prior N(0, σ²K), and σ² in the bias",
            "ρ² in both",
            f"{example}: bias² at λ* would be "
            f"{theory.training_risk(mu, lam, sigma, sigma).bias2:.3g}, "
            f"and is {theory.training_risk(mu, lam, rho, sigma).bias2:.3g}",
        ],
        [
            "Best ridge λ ≫ σ²/ρ²",
            "λ = σ²/ρ²",
            f"{example}: the error is {compute_risk(100 * lam):.3g} at 100λ*, "
            f"and {compute_risk(lam):.3g} at λ*",
        ],
        [
            "Exponent −α on σ²/(nρ²)",
            "−1/α",
            f"n = 100, α = 2, ρ = σ = 1: the bound would be {2 / n * (1 / n) ** -2:.3g}, and is "
            f"{theory.power_law_bound(n, 2, 1, 1):.3g}, for an error of "
            f"{theory.power_law_risk(n, 2, 1, 1):.3g}",
        ],
        [
            "β̂ without 1/n on Φᵀy",
            "β̂ = (S + λₙI)⁻¹Φᵀy/n",
            f"n = 100, φ = y = λ = 1: β̂ would be {n * theory.feature_ridge(ones, ones, 1)[0]:.3g}, "
            f"and is {theory.feature_ridge(ones, ones, 1)[0]:.3g}",
        ],
        [
            "Premise (λₙI + S*)⁻¹ ≼ 2(λₙI + S)⁻¹",
            "S and S* swapped",
            "S = 0, S* = 100, λₙ = ρ² = σ²/n = 1 meets it: the error is "
            f"{sum(theory.parameter_risk(0, 100, 1, 1, 1, 1)):.3g}, and the bound "
            f"{theory.proposition_bound(100, 1, 1, 1, 1):.3g}",
        ],
        [
            "Test error ≤ C × in-sample error against f",
            "≤ C × the bound on the population spectrum",
            "S = 0, S* = λₙ = ρ² = 1: the test error is "
            f"{sum(theory.parameter_risk(0, 1, 1, 1, 1, 1)):.3g}, and the in-sample error "
            f"{sum(theory.training_risk(0, 1, 1, 1)):.3g}",
        ],
        [
            "λ = σ/ρ, σ²/ρ, σ⁴/ρ² or nσ²/ρ²",
            "λ = σ²/ρ²",
            f"{example}: the error is "
            + ", ".join(
                f"{compute_risk(ridge) / compute_risk(lam):.3g}" for ridge in incorrect_ridges
            )
            + " times the least",
        ],
    ]
    return Chapter(
        name="slips",
        title="Incorrect formulas",
        statement="Each row gives an incorrect formula, the correct one, and an example on which "
        "they differ.",
        exhibits=[
            Table(
                caption="The examples are fixed, and do not depend on this study.",
                header=["Incorrect", "Correct", "Example"],
                rows=rows,
            )
        ],
    )
