"""Diagnose faulty_model.py, then write a corrected copy to fixed_model.py and verify it."""

from pathlib import Path

import numpy as np
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs

X = np.linspace(0, 1, 50)
y = np.sin(6 * X) + 0.3 * np.random.default_rng(0).normal(size=50)
problem = gs.Problem(X, Matern(0.2, nu=1.5), rho=1.3, sigma=0.3, y=y)

faulty_path = Path(__file__).with_name("faulty_model.py")
print(gs.verify(faulty_path, problem))

# The diagnosis says to pass σ, and not σ².
fixed_path = Path("fixed_model.py")
fixed_path.write_text(faulty_path.read_text().replace("problem.sigma**2", "problem.sigma"))
print(gs.testing.assert_equivalent(fixed_path, problem))
