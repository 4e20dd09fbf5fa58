"""Convergence diagnostics of MCMC draws, and their test against the exact posterior."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from scipy import special, stats

from gpstudy.comparison.checks import Test, TestOutcome
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import Marginals

MAX_RHAT = 1.05
# In posterior standard deviations.
MAX_MCSE = 0.15
MIN_DRAWS = 50
# Row indices of the mean and the sd in arrays of shape (2, points).
MEAN_INDEX, SD_INDEX = 0, 1


def compute_mcse(draws: Array) -> Array:
    """Return the MCSEs of the mean and the sd, shape (2, quantity).

    `draws` has shape (quantity, chain, draw). The sd's MCSE is the variance's, by the delta method.
    It equals ArviZ's `method="sd"`, which spends much of its time on a fourth power.
    """
    sample_size = draws[0].size
    with np.errstate(all="ignore"):
        squares = (draws - draws.mean(axis=(1, 2), keepdims=True)) ** 2
        variance_mcse = array_stats.mcse(squares, method="mean") * np.sqrt(1 - 1 / sample_size)
        sd_mcse = variance_mcse / (2 * np.sqrt(squares.mean(axis=(1, 2))))
        return np.array([array_stats.mcse(draws, method="mean"), sd_mcse])


def compute_rhat(draws: Array) -> Array:
    """Return `array_stats.rhat(draws)` for finite `draws` of shape (quantity, chain, draw).

    The rank normalisation takes most of ArviZ's time, so it is done here, with one table of normal
    scores and one full sort per quantity. A single chain is treated as two half chains.
    """
    quantity_count, chain_count, draw_count = draws.shape
    if chain_count == 1:
        return compute_rhat(draws[..., draw_count % 2 :].reshape(quantity_count, 2, -1))
    if draw_count % 2:
        # Split R-hat omits the middle draw, so it must not affect the ranks.
        draws = np.delete(draws, draw_count // 2, axis=2)
    sample_size = draws[0].size
    # Blom's scores, indexed by twice the rank: tied values have half-integer ranks.
    scores = special.ndtri((np.arange(2 * sample_size + 1) / 2 - 3 / 8) / (sample_size + 1 / 4))
    rhat = np.empty(quantity_count)
    for block in split_into_blocks(quantity_count, sample_size, 2**17):
        normalised = np.array([_normalise_ranks(values, scores) for values in draws[block]])
        with np.errstate(all="ignore"):
            bulk, tail = array_stats.rhat(normalised, method="split").T
        rhat[block] = np.where(tail > bulk, tail, bulk)
    return rhat


def _normalise_ranks(values: Array, scores: Array) -> Array:
    """Return the normal scores of `values` and of |values − median|, stacked on a new axis."""
    order = values.argsort(axis=None)
    ascending = values.take(order)
    median = (ascending[(values.size - 1) // 2] + ascending[values.size // 2]) / 2
    folded = np.abs(ascending - median)
    # `folded` is two monotone runs, which a stable sort merges in linear time.
    folded_order = folded.argsort(kind="stable")
    normalised = np.empty((2, values.size))
    normalised[0][order] = _get_scores(ascending, scores)
    normalised[1][order[folded_order]] = _get_scores(folded[folded_order], scores)
    return normalised.reshape(2, *values.shape)


def _get_scores(ascending: Array, scores: Array) -> Array:
    """Return the score of each of the sorted values `ascending`. Ties get their mean rank."""
    result = scores[2::2].copy()
    ties = np.flatnonzero(ascending[1:] == ascending[:-1])
    start, stop = (ascending.searchsorted(ascending[ties], side) for side in ("left", "right"))
    result[ties] = result[ties + 1] = scores[start + stop + 1]
    return result


@dataclass(frozen=True)
class ChainSummary:
    """The marginal moments and convergence diagnostics of posterior draws.

    `mcse` and `ess` have shape (2, points): a row for the mean, and one for the sd.
    """

    marginals: Marginals
    mcse: Array
    ess: Array
    rhat: float
    divergence_count: int
    chain_count: int
    draw_count: int

    @classmethod
    def from_draws(cls, f: Array, trace: xr.DataTree, exact: Marginals) -> "ChainSummary":
        """Summarise draws `f` of shape (chain, draw, point), with the divergences of `trace`."""
        chains, draws, point_count = f.shape
        mean, sd = f.mean(axis=(0, 1)), f.std(axis=(0, 1))
        # Where the exact sd is zero, constant draws are correct and need no diagnostics.
        is_random = ~exact.is_fixed
        relative_mcse, rhat = np.zeros((2, point_count)), math.inf
        if draws >= 8 and (np.ptp(f, axis=(0, 1))[is_random] > 0).all() and is_random.any():
            # Standardise, because ArviZ treats draws with a tiny relative range as constant.
            scaled = np.ascontiguousarray(np.moveaxis(f, -1, 0)[is_random], dtype=float)
            scaled -= mean[is_random, None, None]
            scaled /= sd[is_random, None, None]
            relative_mcse[:, is_random] = compute_mcse(scaled)
            rhat = float(np.nan_to_num(compute_rhat(scaled), nan=np.inf, posinf=np.inf).max())
        ess = np.array([[1.0], [0.5]]) / relative_mcse.clip(1e-9) ** 2
        mcse = relative_mcse * [sd, np.maximum(sd, exact.sd)]
        statistics: Any = trace["sample_stats"] if "sample_stats" in trace.children else {}
        divergences = int(statistics["diverging"].sum()) if "diverging" in statistics else 0
        return cls(Marginals(mean, sd), mcse, ess, rhat, divergences, chains, draws)

    @property
    def relative_mcse(self) -> float:
        """The largest MCSE of a mean, in the draws' own standard deviations."""
        return float(self.ess[MEAN_INDEX].min() ** -0.5)

    @property
    def has_mixed(self) -> bool:
        """Whether the draw count, R-hat and MCSE are all within their limits."""
        return (
            self.draw_count >= MIN_DRAWS
            and self.rhat <= MAX_RHAT
            and self.relative_mcse <= MAX_MCSE
        )

    @property
    def draws_needed(self) -> int | None:
        """The draws per chain that meet the limits, or None if more draws would not help."""
        if self.draw_count < MIN_DRAWS:
            return 1000
        if math.isinf(self.rhat) or self.has_mixed:
            return None
        # Both MCSE² and R-hat² − 1 fall as 1/draws. Aim at half of each limit.
        mcse_factor = (2 * self.relative_mcse / MAX_MCSE) ** 2
        rhat_factor = 2 * (self.rhat**2 - 1) / (MAX_RHAT**2 - 1)
        return 100 * math.ceil(self.draw_count * max(mcse_factor, rhat_factor) / 100)

    @property
    def inconclusive_reason(self) -> str:
        """Why the chains allow no verdict and how to fix it, or "" if they allow one."""
        if not self.draws_needed:
            return self.failure_reason
        caveat = ", unless they are in different modes" if 1.5 < self.rhat < math.inf else ""
        advice = f"About {self.draws_needed:,} draws per chain would settle it{caveat}."
        return f"{self.failure_reason} {advice}"

    @property
    def failure_reason(self) -> str:
        """The convergence diagnostic that fails, as a sentence, or "" if none does."""
        if self.draw_count < MIN_DRAWS:
            return f"There are only {self.draw_count} draws per chain."
        if math.isinf(self.rhat):
            return "The chains are stuck, and more draws will not help."
        if self.rhat > MAX_RHAT:
            return f"The chains disagree: R-hat is {self.rhat:.3f}, above {MAX_RHAT}."
        if self.relative_mcse > MAX_MCSE:
            return f"The MCSE is {self.relative_mcse:.2f} posterior sds, above {MAX_MCSE}."
        return ""

    def compute_margins(self, level: float) -> Array:
        """Return the Monte Carlo margins of the means and sds, at `level` for each row."""
        # An MCSE is an estimate, with about one degree of freedom per ten effective draws.
        degrees_of_freedom = np.minimum(self.ess, self.chain_count * self.draw_count).clip(10) / 10
        return np.asarray(
            stats.t.isf(level / (2 * self.mcse.shape[1]), degrees_of_freedom) * self.mcse
        )

    def build_test(self, moment: int, exact: Marginals, tolerance: Array | float) -> Test:
        """Build a test that rejects if row `moment` is over `tolerance` sds from `exact`."""
        estimate, max_difference = self.marginals[moment], tolerance * exact.scale

        def run_test(level: float) -> TestOutcome:
            margin = max_difference + self.compute_margins(level)[moment]
            score = np.abs(estimate - exact[moment]) / margin
            worst_index = int(np.argmax(score))
            return TestOutcome(
                not score[worst_index] <= 1,
                float(estimate[worst_index]),
                float(exact[moment][worst_index]),
                float(self.mcse[moment, worst_index]),
                float(margin[worst_index]),
                f"point {worst_index}",
                self.inconclusive_reason,
            )

        return run_test
