"""Solver selection. A new solver is added here, and callers use only the interface."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_DENSE_ROWS, QUICK_DENSE_ROWS
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array
from gpstudy.maths.filters import RIDGE, SpectralFilter
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import ExactPath, RidgePath, Solver
from gpstudy.maths.solvers.low_rank import LowRankPath, select_landmarks
from gpstudy.maths.solvers.row_scaling import RowScaledGram, RowScaledPath
from gpstudy.maths.solvers.spectral import SpectralPath

EXACT_PATH_ROWS = 5000
_MAX_REPEATED_DENSE_ROWS = 300
# The largest prior variance that a low-rank path may omit, as a fraction of the noise variance.
_MAX_OMITTED_VARIANCE = 0.02
_PROBE_ROWS = 500
# A low rank alone must span the added features too, and would miss a level with few rows.
_MAX_LOW_RANK_FEATURES = 100
_MIN_LOW_RANK_FREQUENCY = 0.005
# Neighbours alone suffice if four times as many would lower the error variance by less than this.
_MAX_TRUNCATION_LOSS = 0.01
# Beside neighbours, the low-rank features of all locations are held in memory, twice.
_MAX_STORED_RANK = 1000
_MAX_STORED_CELLS = 60_000_000


def select_exact_path(gram: GramMatrix, repeated: bool = False) -> ExactPath:
    """Return the fastest path for `gram` that makes no approximation.

    `repeated` states that hundreds of similar solves follow, which amortises loading compiled code.
    """
    is_amortised = repeated and gram.n > _MAX_REPEATED_DENSE_ROWS and gram.markov_form is not None
    return _create_series_path(gram) if gram.is_long_series or is_amortised else SpectralPath(gram)


def select_risk_path(gram: GramMatrix, estimator: SpectralFilter) -> ExactPath:
    """Return the path that computes the risk of `estimator`, or raise `InputError` if none can."""
    if estimator is RIDGE:
        return select_exact_path(gram)
    if gram.n > MAX_DENSE_ROWS:
        raise InputError(
            f"estimator = {estimator.name} needs the eigenvalues of K: expected at most "
            f"{MAX_DENSE_ROWS:,} rows, got {gram.n:,}. Use fewer rows, or the estimator ridge"
        )
    return SpectralPath(gram, estimator)


def build_exact_solver(
    gram: GramMatrix, ridge: float | Array, name: str = "sigma²/rho²", repeated: bool = False
) -> Solver:
    """Return an exact solver, or raise `InputError` naming `name` if `ridge` is too small."""
    select_exact_path(gram).require_solvable(float(np.min(ridge)), name)
    return select_exact_path(gram, repeated).factorize(ridge)


def select_ridge_path(
    gram: GramMatrix,
    y: Array,
    lam: float,
    ridge_factors: Array | None = None,
    prefers_exact: bool = True,
) -> RidgePath:
    """Return a path for the ridges near `lam`. The ridge of row i is times `ridge_factors[i]`.

    The path may be approximate above `count_spectral_rows(prefers_exact)` rows.
    """
    if gram.n <= count_spectral_rows(prefers_exact):
        return _scale_rows(gram, y, ridge_factors, lambda scaled, _: SpectralPath(scaled))
    if gram.is_long_series:
        return _create_series_path(gram, 1.0 if ridge_factors is None else ridge_factors)
    return _select_approximate_path(gram, y, lam, ridge_factors)


def count_spectral_rows(prefers_exact: bool) -> int:
    """Return the number of rows up to which `select_ridge_path` computes all eigenvectors."""
    return EXACT_PATH_ROWS if prefers_exact else min(EXACT_PATH_ROWS, QUICK_DENSE_ROWS)


def compute_solved_trace(gram: GramMatrix) -> float:
    """Return an upper bound on the `norm` of `select_ridge_path`, without building that path."""
    return (SpectralPath(gram) if gram.n <= EXACT_PATH_ROWS else select_exact_path(gram)).trace


def _select_approximate_path(
    gram: GramMatrix, y: Array, lam: float, ridge_factors: Array | None
) -> RidgePath:
    """Return nearest neighbours alone or a low rank alone if either suffices, or else both."""
    # These imports load Numba.
    from gpstudy.maths.solvers.vecchia.conditionals import find_radial_form
    from gpstudy.maths.solvers.vecchia.locations import Locations
    from gpstudy.maths.solvers.vecchia.solver import NEIGHBOUR_COUNT, VecchiaPath

    locations, factors = Locations(gram), 1.0 if ridge_factors is None else ridge_factors
    # Under any other kernel, such as a periodic one, distant rows can matter more than near ones.
    if find_radial_form(locations.kernel):
        loss = locations.estimate_truncation_loss(lam * factors, NEIGHBOUR_COUNT)
        if loss < _MAX_TRUNCATION_LOSS:
            return VecchiaPath(locations, None, lam, factors)
    harmonic_ridge = lam / float(np.mean(1 / factors))
    max_omitted = _MAX_OMITTED_VARIANCE * harmonic_ridge
    probes = gram.X[np.random.default_rng(1).integers(gram.n, size=_PROBE_ROWS)]
    with limit_blas_threads():
        nystrom = select_landmarks(locations.kernel, locations.inputs, harmonic_ridge / gram.n)
        omitted = nystrom.compute_omitted_variances(locations.get_inputs(probes)).mean()
    if omitted <= max_omitted and _can_span_features(locations.compute_added_features(gram.X)):
        return _scale_rows(gram, y, ridge_factors, partial(LowRankPath, lam=lam))
    rank = min(_MAX_STORED_RANK, _MAX_STORED_CELLS // len(locations))
    return VecchiaPath(locations, nystrom.truncate(rank), lam, factors)


def _can_span_features(features: sparse.csr_array) -> bool:
    """Return whether landmarks from a sample of rows would span all columns of `features`."""
    frequencies = np.bincount(features.indices) / features.shape[0]
    is_rare = (frequencies > 0) & (frequencies < _MIN_LOW_RANK_FREQUENCY)
    return features.shape[1] <= _MAX_LOW_RANK_FEATURES and not is_rare.any()


def _scale_rows(
    gram: GramMatrix,
    y: Array,
    ridge_factors: Array | None,
    create_path: Callable[[GramMatrix, Array], RidgePath],
) -> RidgePath:
    """Apply `ridge_factors` to a kind of path that has one ridge for all rows."""
    if ridge_factors is None:
        return create_path(gram, y)
    scaled = RowScaledGram(gram, np.sqrt(ridge_factors))
    return RowScaledPath(scaled, create_path(scaled, y / scaled.row_scale))


def _create_series_path(gram: GramMatrix, ridge_factors: float | Array = 1.0) -> ExactPath:
    from gpstudy.maths.solvers.state_space import SeriesPath  # This import loads Numba.

    return SeriesPath(gram, ridge_factors)
