"""PyMC's posterior mean is kernel ridge regression at λ = σ²/ρ², in each built-in model."""

import numpy as np
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs

X = np.linspace(0, 1, 30)
problem = gs.Problem(X, Matern(0.2, nu=1.5), rho=1.3, sigma=0.3)
problem = problem.replace(y=gs.sample_prior(problem, seed=1).y[0])

sampled_mean = gs.sample_posterior(problem).posterior["f"].mean(["chain", "draw"])
print(f"Maximum difference from KRR: {np.abs(sampled_mean - gs.krr(problem)).max():.3f}")

for model in ["spectral", "latent", "marginal", "weights"]:
    result = gs.testing.assert_equivalent(model, problem)
    print(f"{model:9} {result.verdict}, gap {result.gap:.1e} posterior sds")
