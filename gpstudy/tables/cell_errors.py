"""Errors that name a cell by its column, row and value."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError


def reject_invalid_cells(
    column: pd.Series, is_invalid: ArrayLike, reason: str, error: type[InputError] = InputError
) -> None:
    """Raise `error` for the first cell of `column` where `is_invalid` is true, if there is one."""
    mask = np.asarray(is_invalid, dtype=bool)
    if not mask.any():
        return
    index = int(mask.argmax())
    value = column.iloc[index]
    text = f"{value:.15g}" if isinstance(value, float) else str(value)
    excerpt = text if len(text) <= 40 else text[:40] + "…"
    raise error(f"column {column.name!r}, row {column.index[index]}: {excerpt!r} {reason}")
