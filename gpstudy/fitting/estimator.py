"""`gs.KernelRidge`: a scikit-learn regressor with built-in tuning and cross-validation."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gpstudy.core.conversion import convert_values
from gpstudy.core.defaults import TABLE_KERNEL
from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array, validate_positive, validate_positive_array
from gpstudy.fitting.data.encoding import Encoding
from gpstudy.fitting.data.rows import Indices, build_rows, validate_noise
from gpstudy.fitting.model.specification import (
    CRITERIA,
    Model,
    Period,
    validate_cycle,
    validate_fixed_parameters,
)
from gpstudy.fitting.scopes import ScopeAssessments
from gpstudy.fitting.tuning.fit import Fit
from gpstudy.fitting.tuning.outliers import Outliers, fit_without_outliers
from gpstudy.fitting.validation import LEVEL, Assessment, Mask
from gpstudy.maths.kernels.protocols import Kernel


class KernelRidge(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """KRR at λ = σ²/ρ² around the target's mean, with unspecified parameters tuned on the data.

    Parameters
    ----------
    kernel : str, scikit-learn kernel or function, optional
        "rbf", "matern12", "matern32", "matern52", "linear" or "quadratic". The first four get one
        length scale per input. A kernel object is used as it is, on the raw numeric inputs.
        The default is "matern52", unless the evidence favours a rougher or smoother kernel.
    lengthscale : float or array, optional
        One for all numeric inputs or one for each, in their own units.
    rho, sigma : float, optional
        The standard deviations of the prior and of the noise, in the target's units.
    criterion : "auto", "marginal" or "loo"
        "auto" adds a linear trend, puts priors on what it tunes and, unless `lengthscale` is given,
        selects log scales for inputs and a period. "marginal" maximises the plain marginal
        likelihood. "loo" then chooses λ among `ridges` by leave-one-out error.
    ridges : sequence of float, optional
        The ridges at which to compute the leave-one-out error. The default is 40 ridges.
    period : float or {column: float}, optional
        The length of a cycle, in its input's units, which for dates are days.
    log_y : bool
        Fit the target's logarithm. ρ and σ are then on that scale, and predictions are medians.
    kernel_params : dict, optional
        The parameters of a named kernel other than `lengthscale`. They are not tuned.

    Attributes
    ----------
    cv_rmse_, cv_coverage_ : float
        The cross-validated error, and the fraction of held-out rows inside their 90% intervals.
        They are computed when first read, and are NaN for fewer than five rows.
    outlier_rows_ : array of int
        The indices in `y` of gross outliers, which have zero weight in the tuning and the fit.
    cv_rmse_without_outliers_ : float
        The cross-validated error on the other rows. `cv_rmse_` and `cv_coverage_` count all rows.
    cv_scope_ : str
        The population of the error: "more rows like these", "new units", "later rows" or
        "later rows of new units".
    cv_rmse_by_scope_ : dict
        The error for "measured settings" and "new settings" if the inputs are replicated, and for
        "later rows" if the residuals depend on the row order. It omits outliers.
    importances_ : (d,) array
        The standard deviation of the predictions due to each input, normalised to sum to 1.
    input_transforms_ : dict
        "log" for each input that is on a log scale, by column name, or by index for an array.
        The lengthscale of such an input is in units of its natural logarithm.
    period_, period_input_
        The period that was given or found, and the name or index of its input. Else None.
    kernel_, lengthscale_, rho_, sigma_, lam_, mean_, log_marginal_likelihood_
        The model in use. `kernel_` includes the trend, the cycle and the categories.
    loo_rmse_, loo_residuals_, loo_std_, ridges_, loo_path_
        Leave-one-out errors with the tuning held fixed, which is optimistic for a small table:
        their RMSE, each row's residual and predicted sd, and the RMSE at each ridge.
    eigenvalues_, effective_dimension_
        The spectrum of K, which is empty for a long series, and N = Σ μⱼ/(μⱼ + λ).
    notes_, approximations_ : lists of str
        How the table was interpreted, and which approximations its size required.

    Examples
    --------
    >>> import numpy as np, gpstudy as gs
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(size=(80, 2))
    >>> y = np.sin(6 * X[:, 0]) + 0.1 * rng.normal(size=80)
    >>> fit = gs.KernelRidge().fit(X, y)
    >>> round(fit.cv_rmse_, 1), fit.importances_.round(1).tolist()
    (0.1, [1.0, 0.0])
    >>> np.round(fit.predict_interval([[0.25, 0.5]]), 1).ravel().tolist()
    [0.8, 1.2]
    """

    def __init__(
        self,
        kernel: str | Kernel | None = None,
        lengthscale: ArrayLike | None = None,
        rho: float | None = None,
        sigma: float | None = None,
        criterion: str = "auto",
        ridges: ArrayLike | None = None,
        period: Period | None = None,
        log_y: bool = False,
        kernel_params: Mapping[str, Any] | None = None,
    ) -> None:
        self.kernel = kernel
        self.lengthscale = lengthscale
        self.rho = rho
        self.sigma = sigma
        self.criterion = criterion
        self.ridges = ridges
        self.period = period
        self.log_y = log_y
        self.kernel_params = kernel_params

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        time: ArrayLike | None = None,
    ) -> Self:
        """Tune the unspecified parameters, and fit the model to `X` and `y`.

        Parameters
        ----------
        X : (n, d) array or DataFrame
            In a DataFrame, a column of text is a category or an identifier. Dates and durations
            count days.
        y : (n,) array
        groups : (n,) labels, optional
            The unit of each row. The error is then estimated for new units.
        noise : (n,) array, optional
            Each row's known error bar, as a standard deviation. σ is then the additional noise.
        time : (n,) numbers or dates, optional
            The error is then estimated for later rows. To be an input, time must be in X too.
        """
        with _convert_validation_errors():
            encoding = Encoding.from_table(X)
            encoded, y = encoding.encode(X), convert_values("y", y)
            inputs, targets = validate_data(
                self, encoded, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2, copy=True
            )
            targets = targets.astype(np.float64)
        if self.criterion == "loo" and noise is not None:
            raise InputError("criterion 'loo' chooses one ridge for all rows, so it takes no noise")
        model = self._build_model(inputs, encoding)
        rows, row_indices, notes = build_rows(
            inputs, targets, self.log_y, groups, noise, time, merge_copies=model.has_priors
        )
        fit, outliers = fit_without_outliers(model, rows)
        self.X_fit_, self.y_fit_, self.encoding_ = inputs, targets, encoding
        self.assessment_ = Assessment(fit)
        self.scopes_ = ScopeAssessments(self.assessment_)
        self._outliers = outliers
        self.outlier_rows_ = np.flatnonzero(np.isin(row_indices, outliers.indices))
        self.cv_scope_ = rows.scope
        self.notes_ = encoding.notes + notes
        self._set_fitted_attributes(fit, outliers, row_indices)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the posterior mean of f at `X` and, with `return_std`, its standard deviation.

        The standard deviation excludes noise. Use `predict_interval` for a new observation.
        """
        inputs = self.encode_inputs(X)
        posterior, scale = self.assessment_.fit.posterior, self.assessment_.scale
        mean = posterior.predict_mean(inputs)
        if not return_std:
            return scale.inverse_transform(mean)
        sd = self.rho_ * np.sqrt(posterior.predict_variance(inputs))
        return scale.inverse_transform(mean), scale.compute_slope(mean) * sd

    def predict_interval(
        self, X: ArrayLike, level: float = LEVEL, noise: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Return the bounds for new observations at `X`, calibrated by cross-validation.

        Parameters
        ----------
        X : (m, d) array or DataFrame
        level : float
            The probability that an interval contains its observation.
        noise : (m,) array, optional
            The new rows' error bars, if the fit had any. The default is the training rows' RMS.
        """
        inputs = self.encode_inputs(X)
        if noise is not None and self.assessment_.fit.rows.noise is None:
            raise InputError("noise must be None, because the model was fitted without noise")
        error_bars = None if noise is None else validate_noise(noise, len(inputs))
        return self.scopes_.predict_interval(inputs, _validate_level(level), error_bars)

    def outside_range(self, X: ArrayLike) -> Mask:
        """Return whether each row of `X` is outside the training range, or has an unseen level."""
        inputs = self.encode_inputs(X)
        return self.assessment_.find_outside_range(inputs)

    def encode_inputs(self, X: ArrayLike) -> Array:
        """Return `X` as the numeric array that `kernel_` takes."""
        check_is_fitted(self)
        with _convert_validation_errors():
            encoded = self.encoding_.encode(X)
            return np.asarray(validate_data(self, encoded, dtype=np.float64, reset=False))

    @property
    def cv_rmse_(self) -> float:
        return float(
            np.sqrt(self._pool_with_outliers(self.assessment_.rmse**2, self._outliers.errors**2))
        )

    @property
    def cv_rmse_without_outliers_(self) -> float:
        return self.assessment_.rmse

    @property
    def cv_rmse_by_scope_(self) -> dict[str, float]:
        return self.scopes_.rmse_by_scope

    @property
    def cv_coverage_(self) -> float:
        return self._pool_with_outliers(
            self.assessment_.coverage, np.zeros(len(self._outliers.rows))
        )

    @property
    def importances_(self) -> Array:
        effects = self.assessment_.effects
        return np.asarray(effects / (effects.sum() or 1.0))

    @property
    def ridges_(self) -> Array:
        return self.assessment_.fit.curve.ridges

    @property
    def loo_path_(self) -> Array:
        return self.assessment_.fit.curve.rmse

    @property
    def eigenvalues_(self) -> Array:
        return self.assessment_.fit.curve.eigenvalues

    @property
    def effective_dimension_(self) -> float:
        return self.assessment_.fit.curve.effective_dimension

    def _pool_with_outliers(self, mean: float, outlier_values: Array) -> float:
        """Return the mean over all rows, from its value `mean` over the rows that were fitted."""
        row_count = len(self.assessment_.fit.rows)
        return float((row_count * mean + outlier_values.sum()) / (row_count + len(outlier_values)))

    def _build_model(self, X: Array, encoding: Encoding) -> Model:
        if not isinstance(self.criterion, str) or self.criterion not in CRITERIA:
            raise InputError(f"criterion must be one of {CRITERIA}, got {self.criterion!r}")
        if not isinstance(self.log_y, bool | np.bool_):
            raise InputError(f"log_y must be True or False, got {self.log_y!r}")
        numeric = np.delete(X, list(encoding.levels), axis=1)
        kernel = TABLE_KERNEL if self.kernel is None else self.kernel
        model = Model.from_table(
            X,
            validate_fixed_parameters(
                kernel, self.lengthscale, self.rho, self.sigma, numeric, self.kernel_params
            ),
            self.criterion,
            None if self.ridges is None else validate_positive_array("ridges", self.ridges),
            {column: len(levels) for column, levels in encoding.levels.items()},
            validate_cycle(self.period, encoding, X.shape[1]),
        )
        return replace(model, selects_kernel=self.kernel is None)

    def _set_fitted_attributes(self, fit: Fit, outliers: Outliers, row_indices: Indices) -> None:
        params, design = fit.params, fit.model.design
        names: list[Hashable] = self.encoding_.columns or list(range(self.n_features_in_))
        self.input_transforms_ = {names[column]: "log" for column in design.log_floors}
        self.period_ = design.cycle.period if design.cycle else None
        self.period_input_ = names[design.cycle.column] if design.cycle else None
        self.kernel_ = fit.posterior.kernel
        self.lengthscale_ = fit.model.get_lengthscale(params)
        self.mean_, self.rho_, self.lam_ = (params.mean, params.rho, fit.posterior.lam)
        self.sigma_ = fit.model.fixed.sigma or params.rho * float(np.sqrt(params.lam))
        self.log_marginal_likelihood_ = fit.log_evidence
        positions = outliers.indices - np.arange(len(outliers.indices))
        sds = params.rho * np.sqrt(fit.loo.variance)
        self.loo_residuals_ = np.insert(fit.loo.residual, positions, outliers.residual)[row_indices]
        self.loo_std_ = np.insert(sds, positions, outliers.sd)[row_indices]
        errors = fit.rows.scale.convert_residuals(fit.rows.y, fit.loo.residual)
        self.loo_rmse_ = float(np.sqrt(np.mean(np.append(errors, outliers.errors) ** 2)))
        self.approximations_ = fit.approximations


def _validate_level(level: float) -> float:
    probability = validate_positive("level", level)
    if probability >= 1:
        raise InputError(f"level must be a probability below 1, such as 0.9, got {probability:g}")
    return probability


class _InputTypeError(InputError, TypeError):
    """A cell that is not a number, for which scikit-learn's conventions require a TypeError."""


@contextmanager
def _convert_validation_errors() -> Iterator[None]:
    """Convert the errors of scikit-learn's validation of X and y to a one-line `InputError`."""
    try:
        yield
    except InputError:
        raise
    except TypeError as error:
        raise _InputTypeError(_format_validation_error(error)) from None
    except (ValueError, OverflowError) as error:
        raise InputError(_format_validation_error(error)) from None


def _format_validation_error(error: Exception) -> str:
    text = str(error)
    if "Reshape your data" in text:
        return "X must have one column per input. Reshape your data, as with X.reshape(-1, 1)"
    if text.startswith("The feature names"):  # The remaining lines name the columns.
        return text.strip()
    return text.partition("\n")[0]
