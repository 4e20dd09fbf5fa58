"""The formulas and bounds of docs/theory.md, to call on your own spectrum or kernel.

Use them as `gs.theory.<name>`. `mu` is the spectrum of a Gram matrix, `mu_star` that of the
population, `lam` is λ and `lam_n` is λ/n.
"""

from gpstudy.maths.populations import cosine_population, gaussian_rbf_population
from gpstudy.maths.theory.bounds import (
    effective_dimension,
    loose_bounds,
    naive_bound,
    spectral_bound,
    spectral_bracket,
    training_risk,
)
from gpstudy.maths.theory.coverage import interval_coverage
from gpstudy.maths.theory.curves import (
    double_descent_risk,
    eigenlearning,
    learning_curve_bounds,
    risk_floor,
)
from gpstudy.maths.theory.generalisation import (
    condition_failure_bound,
    feature_ridge,
    gaussian_leverage,
    least_lam_n,
    parameter_risk,
    proposition_bound,
    sufficient_n,
)
from gpstudy.maths.theory.norms import interpolant, squared_norm
from gpstudy.maths.theory.populations import pool_population
from gpstudy.maths.theory.power_law import (
    matern_asymptote,
    matern_risk,
    power_law_bound,
    power_law_bracket,
    power_law_correction,
    power_law_risk,
)
from gpstudy.maths.theory.source_capacity import source_capacity_rates, source_capacity_risk
from gpstudy.maths.theory.sphere import sphere_spectrum

__all__ = [
    "condition_failure_bound",
    "cosine_population",
    "double_descent_risk",
    "effective_dimension",
    "eigenlearning",
    "feature_ridge",
    "gaussian_leverage",
    "gaussian_rbf_population",
    "interpolant",
    "interval_coverage",
    "learning_curve_bounds",
    "least_lam_n",
    "loose_bounds",
    "matern_asymptote",
    "matern_risk",
    "naive_bound",
    "parameter_risk",
    "pool_population",
    "power_law_bound",
    "power_law_bracket",
    "power_law_correction",
    "power_law_risk",
    "proposition_bound",
    "risk_floor",
    "source_capacity_rates",
    "source_capacity_risk",
    "spectral_bound",
    "spectral_bracket",
    "sphere_spectrum",
    "squared_norm",
    "sufficient_n",
    "training_risk",
]
