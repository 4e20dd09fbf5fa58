"""Errors for further populations: measured and new settings of the inputs, and later rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import label_distinct_rows, subsample_indices
from gpstudy.fitting.new_settings import NewSettings, assess_new_settings
from gpstudy.fitting.tuning.fit import fit_rows
from gpstudy.fitting.validation import Assessment

_MIN_ROWS_PER_SETTING = 1.5
_MIN_SETTINGS = 5

_MAX_ORDERED_ROWS = 400
_MIN_ORDERED_UNITS = 30
# The correlation of consecutive residuals must exceed this value, and this many standard
# errors, which is a false alarm rate of 0.1%.
_MIN_AUTOCORRELATION = 0.2
_MIN_STANDARD_ERRORS = 3.1
# The error for later rows is reported from this multiple of the error for random rows.
_MIN_ERROR_RATIO = 1.2


class ScopeAssessments:
    """The validation of a fit for the populations that `assessment` does not cover."""

    def __init__(self, assessment: Assessment) -> None:
        self._assessment = assessment
        self._fit = assessment.fit

    @cached_property
    def rmse_by_scope(self) -> dict[str, float]:
        """The RMSE for "measured settings", "new settings" and "later rows", where they apply."""
        errors = {}
        if self.new_settings:
            errors["measured settings"] = self._compute_replicate_rmse()
            errors["new settings"] = self.new_settings.rmse
        if self.later_rows:
            errors["later rows"] = self.later_rows.rmse
        return errors

    def predict_interval(
        self, X: Array, level: float, noise: Array | None = None
    ) -> tuple[Array, Array]:
        """Return intervals that also hold at new settings and in later rows, where those apply."""
        main, variance_factor, drift = self._assessment, np.ones(len(X)), 0.0
        if main.is_calibrated and self.new_settings and self.new_settings.variance_factor > 1:
            labels = label_distinct_rows(np.vstack([self._fit.rows.X, X]))
            is_new = labels[-len(X) :] > labels[: -len(X)].max()
            variance_factor[is_new] = self.new_settings.variance_factor
        if main.is_calibrated and self.later_rows:
            # The drift is no function of the inputs, so it does not scale with the model's sd.
            drift = self.later_rows.compute_error_quantile(level)
        return main.predict_interval(X, level, noise, variance_factor, drift)

    @cached_property
    def new_settings(self) -> NewSettings | None:
        """The error at inputs that were not measured, or None if there are too few replicates."""
        rows = self._fit.rows
        if rows.time is not None or self._assessment.held_out is None:
            return None
        settings = label_distinct_rows(rows.X)
        count = int(settings.max()) + 1
        if not _MIN_SETTINGS <= count <= len(rows) / _MIN_ROWS_PER_SETTING:
            return None
        if rows.scope == "new units":
            are_units_settings = np.array_equal(pd.factorize(rows.units)[0], settings)
            return NewSettings(self._assessment.rmse, 1.0) if are_units_settings else None
        if not self._fit.model.design.numeric_columns:
            return None
        result = assess_new_settings(self._fit, settings)
        return result._replace(rmse=max(result.rmse, self._assessment.rmse))

    @cached_property
    def later_rows(self) -> Assessment | None:
        """The validation on later rows, or None unless the row order matters."""
        rows = self._fit.rows
        if self._assessment.held_out is None or rows.time is not None or not self._is_ordered():
            return None
        indices = np.sort(subsample_indices(len(rows), _MAX_ORDERED_ROWS))
        timed = replace(rows.take(indices), time=indices.astype(float), scope="later rows")
        sample = fit_rows(self._fit.specification, timed, self._fit.tuning)
        later = Assessment(sample)
        if later.held_out is None:
            return None
        sample_errors = rows.scale.convert_residuals(sample.rows.y, sample.loo.residual)
        random_rmse = max(self._assessment.rmse, np.sqrt(np.mean(sample_errors**2)))
        return later if later.rmse > _MIN_ERROR_RATIO * random_rmse else None

    def _is_ordered(self) -> bool:
        """Return whether the residuals of consecutive units correlate, in an unsorted table."""
        rows, held_out = self._fit.rows, self._assessment.held_out
        assert held_out is not None
        order = np.argsort(held_out.indices)
        first_rows = np.sort(np.unique(rows.units[held_out.indices[order]], return_index=True)[1])
        residual = held_out.residual[order[first_rows]]
        residual = residual - residual.mean()
        if len(residual) < _MIN_ORDERED_UNITS:
            return False
        threshold = max(_MIN_AUTOCORRELATION, _MIN_STANDARD_ERRORS / np.sqrt(len(residual)))
        if residual[1:] @ residual[:-1] <= threshold * (residual @ residual):
            return False
        # In a table that is sorted by the target or an input, later rows are only larger values.
        steps = np.diff(
            np.column_stack([rows.y, rows.X[:, self._fit.model.design.numeric_columns]]), axis=0
        )
        is_sorted = (steps >= 0).all(axis=0) != (steps <= 0).all(axis=0)
        return not is_sorted.any()

    def _compute_replicate_rmse(self) -> float:
        """Return the RMSE of a row that is predicted from all others, including its replicates."""
        rows = self._fit.rows
        if rows.scope != "new units":
            return self._assessment.rmse
        residual = self._fit.posterior.remove_unit_effects(self._fit.loo.residual)
        is_replicated = np.bincount(rows.units)[rows.units] > 1
        errors = rows.scale.convert_residuals(rows.y, residual)[is_replicated]
        return float(np.sqrt(np.mean(errors**2)))
