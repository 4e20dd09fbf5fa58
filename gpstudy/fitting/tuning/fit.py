"""A tuned model conditioned on all its rows, with its leave-one-out errors and spectrum."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model.posterior import Posterior
from gpstudy.fitting.model.specification import Hyperparameters, Model
from gpstudy.fitting.tuning import tuner
from gpstudy.fitting.tuning.model_selection import Tuning, select_model
from gpstudy.maths.solvers import selection
from gpstudy.maths.solvers.interface import LeaveOneOut, compute_normal_log_density
from gpstudy.maths.spectrum import compute_min_ridge, require_resolvable


class RidgeCurve:
    """The spectrum of a `posterior` with i.i.d. noise, and its leave-one-out error by ridge.

    Each is computed on first use, since on a large table it takes longer than the fit. The default
    `ridges` surround `lam`, or span the spectrum if it is None.
    """

    def __init__(self, posterior: Posterior, ridges: Array | None, lam: float | None) -> None:
        self._posterior, self._ridges, self._lam = posterior, ridges, lam

    @cached_property
    def ridges(self) -> Array:
        if self._ridges is not None:
            return self._ridges
        path = self._posterior.path
        return _build_ridge_grid(self._lam, path.norm, path.curve_ridge_count)

    @cached_property
    def rmse(self) -> Array:
        targets = self._posterior.targets
        residual = self._posterior.path.compute_leave_one_out(targets, self.ridges).residual
        return np.asarray(np.sqrt(np.einsum("il,il->l", residual, residual) / len(targets)))

    @cached_property
    def eigenvalues(self) -> Array:
        return self._posterior.path.eigenvalues

    @cached_property
    def effective_dimension(self) -> float:
        return self._posterior.solver.compute_effective_dimension()


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of `fit_rows`, on the fitted scale. The variances of `loo` are in units of ρ².

    `specification` is the model as the user gave it, and `model` is the one that was selected.
    """

    specification: Model
    model: Model
    posterior: Posterior
    loo: LeaveOneOut
    curve: RidgeCurve
    log_evidence: float
    approximations: list[str]

    @property
    def rows(self) -> Rows:
        return self.posterior.rows

    @property
    def params(self) -> Hyperparameters:
        return self.posterior.params

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.model, self.params)


def fit_rows(specification: Model, rows: Rows, tuning: Tuning | None = None) -> Fit:
    """Select and tune a model, unless `tuning` gives one, and condition it on `rows`."""
    model, fixed = specification, specification.fixed
    notes = []
    selects_by_loo = model.criterion == "loo" and not fixed.lam
    tunes_only_ridge = not (fixed.tunes_lengths or model.design.feature_block_count)
    skips_optimizer = selects_by_loo and tunes_only_ridge and len(rows) <= selection.EXACT_PATH_ROWS
    if tuning is not None:
        model, params = tuning.model, tuning.params._replace(mean=float(rows.y.mean()))
    elif skips_optimizer:
        params = Hyperparameters(float(rows.y.mean()), 1.0, None, np.empty(0), row_noise=1.0)
    else:
        model, params = select_model(specification, rows)
        if not (fixed.lam and tunes_only_ridge):
            notes = tuner.describe_tuning_subsample(model, rows)
    posterior = Posterior(model, rows, params)
    # The spectrum and the ridge path describe K alone, so they assume i.i.d. noise.
    iid_posterior = posterior
    if posterior.is_small and (rows.noise is not None or posterior.params.shared_noise):
        iid_values = posterior.params._replace(row_noise=posterior.lam, shared_noise=0.0)
        iid_posterior = Posterior(model, replace(rows, noise=None), iid_values)
    curve = RidgeCurve(
        iid_posterior, model.ridges, None if skips_optimizer else iid_posterior.ridge
    )
    solves_by_path = iid_posterior.solves_by_path
    if solves_by_path:
        path = iid_posterior.path
        require_resolvable(iid_posterior.ridge, path.norm, "sigma²/rho²")
        if model.ridges is not None:
            require_resolvable(model.ridges.min(), path.norm, "ridges")
        if selects_by_loo:
            posterior.ridge = float(curve.ridges[np.argmin(curve.rmse)])
            posterior.params = posterior.params._replace(row_noise=posterior.ridge)
        iid_posterior.solver = path.get_solver(iid_posterior.ridge)
        notes += path.approximation_notes
    else:
        notes.append(
            "The fit is exact, but its eigenvalues and its error by ridge are approximate."
        )
    solver = posterior.solver
    if solves_by_path and iid_posterior is posterior:
        errors = path.compute_leave_one_out(posterior.targets, np.array([posterior.ridge]))
        loo = LeaveOneOut(errors.residual[:, 0], errors.variance[:, 0])
    else:
        loo = solver.compute_leave_one_out(posterior.targets)

    quadratic, log_determinant = solver.compute_evidence_terms(posterior.targets)
    if rows.noise is None:
        rho = fixed.resolve_rho(posterior.lam, quadratic, len(rows))
        posterior.params = posterior.params._replace(rho=rho)
    log_evidence = compute_normal_log_density(
        quadratic, log_determinant, posterior.params.rho, len(rows)
    )
    return Fit(specification, model, posterior, loo, curve, log_evidence, notes)


def _build_ridge_grid(lam: float | None, norm: float, count: int) -> Array:
    """Return `count` log-spaced ridges around `lam`, or across the spectrum if it is None."""
    if lam is not None and count == 1:
        return np.array([lam])
    low = 1e-10 * norm if lam is None else 1e-3 * lam
    high = 10 * norm if lam is None else 1e3 * lam
    return np.geomspace(max(low, compute_min_ridge(norm)), max(high, 1e-6 * norm), count)
