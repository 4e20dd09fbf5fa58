"""Panels that more than one claim or page draws."""

import numpy as np
import xarray as xr

from gpstudy.core.validation import Array
from gpstudy.maths.distributions import Marginals
from gpstudy.reporting import exhibits as ex


def build_risk_panel(title: str, data: xr.Dataset, y_label: str, *extra: ex.Series) -> ex.Panel:
    """Build a panel of the exact and the simulated error against the ridge."""
    error = 2 * data.mcse
    series = [
        ex.line(data.lam, data.exact, "Formula", 0),
        ex.band(data.lam, data.estimate - error, data.estimate + error, "", 1),
        ex.points(data.lam, data.estimate, "Simulated", 1),
        *extra,
        ex.vertical(data.attrs["lam_star"], "λ*"),
    ]
    return ex.Panel(title=title, x_label="Ridge λ", y_label=y_label, series=series, log="xy")


def build_posterior_panel(
    title: str,
    X: Array,
    y: Array | None,
    exact: Marginals,
    other: Marginals,
    name: str,
    exact_name: str = "KRR at λ*",
) -> ex.Panel:
    """Build a panel of `other` over `exact`, against the input in 1-D or else by exact mean."""
    if X.shape[1] == 1:
        order = np.argsort(X[:, 0])
        x, x_label = X[order, 0], "Input x"
    else:
        order = np.argsort(exact.mean)
        x, x_label = np.arange(1.0, len(X) + 1), "Inputs, in order of their exact mean"
    mean, sd = exact.mean[order], exact.sd[order]
    other_mean, other_sd = other.mean[order], other.sd[order]
    series = [
        *([] if y is None else [ex.points(x, y[order], "y", None)]),
        ex.band(x, mean - 2 * sd, mean + 2 * sd, "", 0),
        ex.line(x, mean, f"{exact_name}, ±2 sd", 0),
        ex.dashed(x, other_mean, f"{name}, ±2 sd", 1),
        ex.dotted(x, other_mean - 2 * other_sd, "", 1),
        ex.dotted(x, other_mean + 2 * other_sd, "", 1),
    ]
    return ex.Panel(title=title, x_label=x_label, y_label="f", series=series)
