"""Detection of gross outliers by leave-one-out residuals, and the fit that gives them no weight."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, Rows
from gpstudy.fitting.model.specification import Model
from gpstudy.fitting.tuning.fit import Fit, fit_rows
from gpstudy.fitting.tuning.model_selection import MAX_COMPARED_ROWS

_MIN_ROWS = 10
_MAX_FRACTION = 0.1
_MIN_SUSPECT_LIMIT = 3
_MAX_SUSPECTS = 100
# A suspect's residual exceeds this many robust sds, and this multiple of every other row's.
_SUSPECT_SDS = 5
_SUSPECT_RATIO = 1.5
# The same limits for an outlier, against a fit without the suspects.
_OUTLIER_SDS = 8
_OUTLIER_RATIO = 3
# A residual below this fraction of the target's sd does no harm.
_MIN_RELATIVE_RESIDUAL = 0.25
# Noise is Student-t with one of these degrees of freedom, which are equally likely a priori. An
# outlier's residual is expected in at most this fraction of tables.
_DEGREES_OF_FREEDOM = np.array([3.0, 5, 10, 100])
_FALSE_ALARM_RATE = 0.002
_SCALE_ITERATIONS = 10
_NEIGHBOUR_COUNT = 2
# A neighbour supports a suspect if it deviates in the same direction by this many sds.
_SUPPORT_SDS = 4
_SD_PER_MEDIAN_DEVIATION = 1.4826


class Outliers(NamedTuple):
    """Rows and their predictions from a fit without them, on the fitted scale.

    `indices` refers to the table that included them. `sd` is that of the residual.
    """

    indices: Indices
    rows: Rows
    prediction: Array
    sd: Array

    @property
    def residual(self) -> Array:
        return self.rows.y - self.prediction

    @property
    def errors(self) -> Array:
        """The residuals in the target's units."""
        return self.rows.scale.convert_residuals(self.rows.y, self.residual)


def fit_without_outliers(specification: Model, rows: Rows) -> tuple[Fit, Outliers]:
    """Fit `specification` to `rows`, except for gross outliers, which are returned separately."""
    fit = fit_rows(specification, rows)
    indices = _find_suspects(fit)
    if indices.size:
        # A few rows hardly change the tuning of a large table, so testing them reuses it.
        tuning = fit.tuning if len(rows) > MAX_COMPARED_ROWS else None
        clean_fit = fit_rows(specification, _remove_rows(rows, indices), tuning)
        confirmed = _confirm_suspects(clean_fit, rows, indices)
        if confirmed.all() and tuning is None:
            fit = clean_fit
        elif confirmed.any():
            fit = fit_rows(specification, _remove_rows(rows, indices[confirmed]))
        indices = indices[confirmed]
    return fit, _predict_rows(fit, rows, indices)


def _remove_rows(rows: Rows, indices: Indices) -> Rows:
    return rows.take(np.delete(np.arange(len(rows)), indices))


def _predict_rows(fit: Fit, rows: Rows, indices: Indices) -> Outliers:
    selected = rows.take(indices)
    if not indices.size:
        return Outliers(indices, selected, np.empty(0), np.empty(0))
    variance = fit.params.rho**2 * (fit.posterior.predict_variance(selected.X) + fit.params.lam)
    if selected.noise is not None:
        variance += selected.noise**2
    return Outliers(indices, selected, fit.posterior.predict_mean(selected.X), np.sqrt(variance))


def _compute_scores(fit: Fit) -> Array:
    """Return the standardised leave-one-out residuals."""
    return np.asarray(fit.loo.residual / (fit.params.rho * np.sqrt(fit.loo.variance)))


def _find_suspects(fit: Fit) -> Indices:
    """Return the rows whose leave-one-out residuals are large and separated from the rest."""
    y = fit.rows.y
    # If most targets are equal, the others are the signal.
    has_dominant_value = np.mean(y == np.median(y)) > 0.5
    if not fit.model.has_priors or len(y) < _MIN_ROWS or has_dominant_value:
        return np.empty(0, dtype=np.intp)
    scores = _compute_scores(fit)
    deviations = np.abs(scores - np.median(scores))  # An outlier also shifts the mean.
    max_count = int(np.clip(_MAX_FRACTION * len(y), _MIN_SUSPECT_LIMIT, _MAX_SUSPECTS))
    threshold = _SUSPECT_SDS * _SD_PER_MEDIAN_DEVIATION * float(np.median(deviations))
    return _find_separated(deviations, threshold, _SUSPECT_RATIO, max_count)


def _find_separated(values: Array, threshold: float, ratio: float, max_count: int) -> Indices:
    """Return the largest set of `values` above `threshold` and `ratio` times all the others."""
    order = np.argsort(-values)[: max_count + 1]
    upper, lower = values[order[:-1]], values[order[1:]]
    boundaries = np.flatnonzero((upper > threshold) & (upper > ratio * lower))
    return np.sort(order[: boundaries.max(initial=-1) + 1])


def _compute_tail_probability(values: Array, sample: Array) -> Array:
    """Return P(|T| > |value|) for each of `values`, averaged over Student-t fits to `sample`."""
    dof = _DEGREES_OF_FREEDOM[:, None]
    scale = np.full(dof.shape, np.sqrt(np.mean(sample**2)))
    if not scale.all():
        return np.zeros(len(values))
    for _ in range(_SCALE_ITERATIONS):  # The EM algorithm for the maximum likelihood scale.
        weights = (dof + 1) / (dof + (sample / scale) ** 2)
        scale = np.sqrt(np.mean(weights * sample**2, axis=1, keepdims=True))
    posterior = special.softmax(stats.t.logpdf(sample, dof, scale=scale).sum(axis=1))
    return np.asarray(posterior @ (2 * stats.t.sf(np.abs(values), dof, scale=scale)))


def _confirm_suspects(clean_fit: Fit, rows: Rows, indices: Indices) -> np.typing.NDArray[np.bool_]:
    """Return whether each of the rows `indices`, which `clean_fit` omits, is a gross outlier."""
    suspects, count = _predict_rows(clean_fit, rows, indices), len(indices)
    clean_scores = _compute_scores(clean_fit)
    scores = np.append(suspects.residual / suspects.sd, clean_scores)
    sd = float(np.sqrt(np.mean(clean_scores**2)))
    separated = _find_separated(np.abs(scores), _OUTLIER_SDS * sd, _OUTLIER_RATIO, count)
    is_gross = np.isin(np.arange(count), separated)
    is_gross &= (
        len(rows) * _compute_tail_probability(scores[:count], clean_scores) < _FALSE_ALARM_RATE
    )
    is_gross &= np.abs(suspects.residual) > _MIN_RELATIVE_RESIDUAL * clean_fit.rows.y.std()

    # At a step or a narrow peak, a neighbouring row has a similar value or residual.
    design, lengths = clean_fit.model.design, clean_fit.params.lengths
    coordinates = design.compute_coordinates(np.vstack([suspects.rows.X, clean_fit.rows.X]))
    coordinates = coordinates / (1.0 if lengths is None else lengths[design.length_indices])
    y = np.append(suspects.rows.y, clean_fit.rows.y)
    for index in np.flatnonzero(is_gross):
        distances = cdist(coordinates[[index]], coordinates)[0]
        distances[index] = np.inf
        neighbours = np.argpartition(distances, _NEIGHBOUR_COUNT)[:_NEIGHBOUR_COUNT]
        has_similar_value = np.abs(y[neighbours] - y[index]) < abs(suspects.residual[index]) / 4
        has_similar_residual = np.sign(scores[index]) * scores[neighbours] > _SUPPORT_SDS * sd
        is_gross[index] = not (has_similar_value | has_similar_residual).any()
    return is_gross
