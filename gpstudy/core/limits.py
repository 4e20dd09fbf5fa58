"""Stated size limits. NumPy is not imported, so that study files are refused quickly."""

from gpstudy.core.errors import InputError

MAX_DENSE_ROWS = 12_000
MAX_ARRAY_CELLS = 500_000_000
MAX_STUDY_SERIES_ROWS = 10_000_000
# A Matérn term has ν + ½ states.
MAX_MARKOV_STATES = 12
MAX_MARKOV_FEATURES = 256
# Up to here, a dense solve takes less time than loading the state-space solver's compiled code.
QUICK_DENSE_ROWS = 2000
# Small enough for a kernel's temporaries to stay in the processor's cache.
KERNEL_BLOCK_CELLS = 2**15


def require_dense_size(row_count: int, name: str = "X") -> None:
    """Raise `InputError` if a Gram matrix of `row_count` rows exceeds the size limit."""
    if row_count > MAX_DENSE_ROWS:
        raise InputError(
            f"{name} has {row_count:,} rows, and work on the whole Gram matrix is limited to "
            f"{MAX_DENSE_ROWS:,}. Use fewer rows (--n), or a method that accepts more: fit, plan, "
            "expected_risk(..., rtol=0.01), and the posterior, evidence and in-sample error of "
            "Matérn 1/2, 3/2 or 5/2 on one input"
        )


def require_array_size(cell_count: int, name: str) -> None:
    """Raise `InputError` if an array of `cell_count` floats exceeds the size limit."""
    if cell_count > MAX_ARRAY_CELLS:
        raise InputError(
            f"{name} would need {cell_count * 8e-9:,.0f} GB, and a result is limited to "
            f"{MAX_ARRAY_CELLS * 8e-9:.0f} GB. Request fewer, or split the work over several seeds"
        )


def split_into_blocks(row_count: int, width: int, cell_count: int = 2**21) -> list[slice]:
    """Split `row_count` rows of `width` values into slices of about `cell_count` values."""
    step = max(1, cell_count // max(width, 1))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
