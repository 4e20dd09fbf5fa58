"""Distances of a normal distribution from the exact one, in exact standard deviations."""

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.distributions import JointNormal, Marginals, select_paired_rows


def compute_gaps(exact: Marginals, other: Marginals) -> Array:
    """Return the absolute differences in mean and in sd at each input, shape (2, n)."""
    return np.asarray(np.abs(np.subtract(other, exact)) / exact.scale)


def compute_max_gap(exact: Marginals, other: Marginals) -> float:
    """Return the maximum of `compute_gaps`. A NaN counts as infinity."""
    return float(np.nan_to_num(compute_gaps(exact, other).max(), nan=np.inf, posinf=np.inf))


def compute_correlation_gaps(exact: JointNormal, other: JointNormal) -> Array:
    """Return half the difference in each correlation, since variances move twice as far as sds.

    The gap is 0 for a pair with an input of zero variance, which has no correlation.
    """
    is_random = ~exact.marginals.is_fixed[select_paired_rows(len(exact.marginals.mean))]
    return np.where(
        np.outer(is_random, is_random), np.abs(other.correlation - exact.correlation) / 2, 0
    )


def compute_max_correlation_gap(exact: JointNormal, other: JointNormal) -> float:
    """Return the maximum of `compute_correlation_gaps`. A NaN counts as infinity."""
    max_gap = compute_correlation_gaps(exact, other).max(initial=0)
    return float(np.nan_to_num(max_gap, nan=np.inf, posinf=np.inf))


def compute_joint_gap(exact: JointNormal, other: JointNormal) -> float:
    """Return the largest gap in a mean, an sd or a correlation."""
    return max(
        compute_max_gap(exact.marginals, other.marginals), compute_max_correlation_gap(exact, other)
    )
