"""Validation of a study's claim names and sizes. It imports no NumPy, and so fails quickly."""

from collections.abc import Collection, Mapping
from typing import Any

from gpstudy.core import defaults
from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_DENSE_ROWS
from gpstudy.core.name_lookup import resolve_name
from gpstudy.maths.kernels.registry import list_state_space_kernels
from gpstudy.study.claims import list_claim_names
from gpstudy.study.settings.config import ProblemSweep, Study, StudySource, read_study
from gpstudy.study.settings.user_code import is_user_code


def load_study(source: StudySource, changes: Mapping[str, Any]) -> Study:
    """Read the study in `source`, resolve its claim names, and replace the keys in `changes`."""
    origin = "study" if isinstance(source, Mapping | Study | None) else str(source)
    study = resolve_claim_names(read_study(source), origin)
    study = study.replace(**changes) if changes else study
    require_row_limit(study)
    return study


def resolve_claim_names(study: Study, origin: str = "study") -> Study:
    """Return `study` with canonical claim names. An error message starts with `origin`."""
    study = _resolve_section(study, origin)
    problems = [
        _resolve_section(sweep, f"{origin}: problem {number}")
        for number, sweep in enumerate(study.problems, 1)
    ]
    return study.model_copy(update={"problems": problems})


def _resolve_section[S: (Study, ProblemSweep)](section: S, location: str) -> S:
    if section.claims is None:
        return section
    names = list_claim_names()
    try:
        claims = [
            claim if is_user_code(claim) else resolve_name("claim", claim, names)
            for claim in section.claims
        ]
    except InputError as error:
        raise InputError(f"{location}: claims: {error}") from None
    return section.model_copy(update={"claims": list(dict.fromkeys(claims))})


def get_requested_claims(study: Study, sweep: ProblemSweep) -> list[Any]:
    """Return the names, files and objects of the claims that `study` requests on `sweep`."""
    if sweep.claims and study.claims:
        return [claim for claim in sweep.claims if claim in study.claims]
    return sweep.claims or study.claims or list_claim_names()


def require_row_limit(study: Study, dense_claims: Collection[Any] = ()) -> None:
    """Reject an `n` above `MAX_DENSE_ROWS`, unless its claims and kernels take linear time.

    `dense_claims` are those that are known to need the Gram matrix. The default selection does.
    """
    linear_time_kernels = list_state_space_kernels()
    for number, sweep in enumerate(study.problems, 1):
        n, claims = max(sweep.n or [0]), get_requested_claims(study, sweep)
        needs_gram_matrix = (
            not (sweep.claims or study.claims)
            or any(claim in dense_claims for claim in claims)
            or any(name not in linear_time_kernels for name in sweep.kernel or [defaults.KERNEL])
        )
        if n > MAX_DENSE_ROWS and claims and needs_gram_matrix:
            raise InputError(
                f"problem {number} has {n:,} rows, and work on the whole Gram matrix is limited "
                f"to {MAX_DENSE_ROWS:,}. Use fewer rows (--n), or check only expected-risk or "
                "other linear-time claims, on one input, with the kernel "
                f"{' or '.join(linear_time_kernels)}"
            )
