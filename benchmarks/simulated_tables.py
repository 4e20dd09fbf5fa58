"""Simulated tables of kinds that the public tuning tables lack."""

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

from benchmarks.public_tables import PublicTable, TableSource

ROW_COUNT = 1000


def simulate_dose_response(rng):
    """Return replicates of three Hill curves at eight doses, with noise that grows with them."""
    dose, compound = 3.0 ** rng.integers(8, size=ROW_COUNT), rng.integers(3, size=ROW_COUNT)
    mean = 5 + 100 / (1 + (10 * 4.0**compound / dose) ** 1.5)
    X = pd.DataFrame({"dose": dose, "compound": np.array(["a", "b", "c"])[compound]})
    return X, mean + (2 + 0.08 * mean) * rng.normal(size=ROW_COUNT)


def simulate_factorial_counts(rng):
    X = pd.DataFrame(rng.integers(4, size=(ROW_COUNT, 4))).add_prefix("factor")
    return X, rng.poisson(np.exp(X @ [0.5, -0.4, 0.3, 0])).astype(float)


def simulate_heavy_tails(rng):
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3))).add_prefix("x")
    return X, (np.tanh(2 * X.x0) + 0.5 * X.x1).to_numpy() + 0.3 * rng.standard_t(3, ROW_COUNT)


def simulate_friedman(rng):
    X, y = make_friedman1(ROW_COUNT, noise=1, random_state=rng.integers(2**31))
    return pd.DataFrame(X).add_prefix("x"), y


def simulate_low_noise(rng):
    X = pd.DataFrame(rng.uniform(size=(ROW_COUNT, 4))).add_prefix("x")
    mean = np.exp(2 * X.x0) * np.sin(3 * X.x1) + X.x2 / (0.3 + X.x3)
    return X, mean.to_numpy() + 0.01 * rng.normal(size=ROW_COUNT)


def simulate_curve(rng):
    x = rng.uniform(size=ROW_COUNT // 2)
    return pd.DataFrame({"x": x}), np.sin(6 * x) + 0.1 * rng.normal(size=len(x))


def simulate_surface(rng):
    X = pd.DataFrame(rng.uniform(size=(ROW_COUNT // 2, 2))).add_prefix("x")
    return X, (np.sin(5 * X.x0) * np.abs(X.x1 - 0.3)).to_numpy() + 0.05 * rng.normal(size=len(X))


SIMULATORS = {
    "dose-response": simulate_dose_response,
    "factorial counts": simulate_factorial_counts,
    "heavy tails": simulate_heavy_tails,
    "friedman": simulate_friedman,
    "low noise": simulate_low_noise,
    "curve": simulate_curve,
    "surface": simulate_surface,
}


def simulate_tables():
    return [
        PublicTable(TableSource(name, "y"), "simulated", *simulate(np.random.default_rng(0)), None)
        for name, simulate in SIMULATORS.items()
    ]
