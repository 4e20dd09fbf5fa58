"""Forecast the error from a pilot of 100 patients, then measure it with 350."""

from pathlib import Path

import numpy as np

import gpstudy as gs

table = gs.read_table(Path(__file__).parent / "data" / "diabetes.csv", y="progression")
X, y = table.X, table.y

plan = gs.plan(X[:100], y[:100], at=[100, 350], target_rmse=65)
print(plan.forecast.to_pandas().round(1))
print(f"Reach for an RMSE of 65: {plan.reach}. Rows to budget for: {plan.n_needed_band[1]}")
print(f"With unlimited rows, the RMSE is at most {plan.supported_rmse:.1f}")

errors = gs.KernelRidge().fit(X[:350], y[:350]).predict(X[350:]) - y[350:]
print(f"Measured with 350 rows: {np.sqrt(np.mean(errors**2)):.1f}")
