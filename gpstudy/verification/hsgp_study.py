"""`gs.hsgp_study`: HSGP's error over its number of basis functions and its boundary."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.core.defaults import TOLERANCE
from gpstudy.core.errors import InputError
from gpstudy.core.validation import validate_positive, validate_positive_array
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.simulation.loading import ModelFile
from gpstudy.verification.diagnosis.bases import SineBasis
from gpstudy.verification.diagnosis.nested_bases import NestedBases
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.verify import verify

# Above this, a basis of an eighth of the maximum size is tried first.
_LARGE_ROW_COUNT = 10_000


def hsgp_study(
    problem: Problem, tolerance: float = TOLERANCE, c: Sequence[float] | None = None
) -> xr.Dataset:
    """Map the gap of PyMC's HSGP on a problem, and find the fewest basis functions that suffice.

    Parameters
    ----------
    problem : Problem
        With y and σ, on up to three inputs.
    tolerance : float
        The gap to allow, as in `verify`.
    c : sequence of float, optional
        The boundaries to try, as multiples of the inputs' half-width. Each is at least 1.2.

    Returns
    -------
    Dataset
        The posterior's `gap` over (c, m), where m counts basis functions per input, and over c the
        `least_m` at which every part of `verify` passes. The attributes `m`, `c` and `gap` give
        the smallest such setting, as confirmed on the PyMC model. They are absent if there is none.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.3, 0.6, 1], RBF(0.3), rho=1, sigma=0.5, y=[1, 2, 0, 1])
    >>> gs.hsgp_study(problem, c=[3]).attrs["m"]
    10
    """
    require_problem(problem)
    tolerance, file = validate_positive("tolerance", tolerance), ModelFile.find("hsgp")
    problem.require_sigma()
    problem.require_y()
    file.module.build_hsgp(problem, 1, 2.0)  # Refuses a kernel or inputs that HSGP cannot take.
    basis = SineBasis.from_inputs(problem.X, 2.0, 1)
    boundaries = np.unique(
        validate_positive_array("c", basis.list_boundaries(problem.kernel) if c is None else c)
    )
    if boundaries[0] < 1.2:
        raise InputError(f"c must be at least 1.2, not {boundaries[0]:g}")

    reference, max_m = ReferenceMoments(problem), basis.max_m
    sizes = [max(max_m // 8, 2), max_m] if problem.n > _LARGE_ROW_COUNT else [max_m]
    for size in sizes:
        result = _compute_gap_grid(reference, boundaries.tolist(), size, tolerance)
        if result.least_m.notnull().any():
            break
    else:
        return result
    best = float(result.least_m.idxmin())
    # The map has correlations only on a sample of inputs, so the model may need a few more.
    for m in range(int(result.least_m.min()), max_m + 1)[:5]:
        confirmed = verify(file.build(problem, m=m, c=best), problem, tolerance=tolerance)
        if confirmed.verdict == "pass":
            result.least_m.loc[best] = m
            return result.assign_attrs(m=m, c=best, gap=confirmed.gap)
    return result


def _compute_gap_grid(
    reference: ReferenceMoments, boundaries: list[float], max_m: int, tolerance: float
) -> xr.Dataset:
    m_values = np.unique(np.geomspace(2, max_m, 11).round().astype(int))
    gaps, min_m_values = [], []
    for boundary in boundaries:
        bases = NestedBases(
            reference, SineBasis.from_inputs(reference.problem.X, boundary, max_m), {}
        )
        gaps.append(bases.posterior_gaps[m_values - 1])
        min_m_values.append(float(bases.find_min_m(tolerance) or np.nan))
    return xr.Dataset(
        {"gap": (("c", "m"), gaps), "least_m": ("c", min_m_values)},
        {"c": boundaries, "m": m_values},
        {"tolerance": tolerance, "dimensions": reference.problem.X.shape[1]},
    )
