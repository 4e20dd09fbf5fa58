"""The simulated error follows the formula, and is smallest at λ* = σ²/ρ²."""

import numpy as np
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs

X = np.random.default_rng(0).uniform(size=100)
problem = gs.Problem(X, RBF(0.1), rho=1.3, sigma=0.3)

risk = gs.simulate_risk(problem, lam=problem.lam * np.logspace(-2, 2, 9))
print(risk[["estimate", "mcse", "exact"]].to_pandas().round(5))
print(f"Best ridge {risk.estimate.idxmin().item():.4f}; σ²/ρ² is {problem.lam:.4f}")
