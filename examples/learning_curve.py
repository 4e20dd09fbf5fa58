"""Plot the test error at every sample size, for three kernels, into learning_curve.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs

X, X_test = np.random.default_rng(0).uniform(size=(2, 1000))
for kernel in [Matern(0.2, nu=0.5), Matern(0.2, nu=1.5), RBF(0.2)]:
    curve = gs.learning_curve(gs.Problem(X, kernel, rho=1.3, sigma=0.3), X_test)
    curve.risk.plot(xscale="log", yscale="log", label=str(kernel))
    print(f"{kernel}: error {curve.risk[-1].item():.5f} at n = 1,000")
plt.legend()
plt.savefig("learning_curve.png")
