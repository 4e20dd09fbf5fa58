"""The result of `read_table`."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from gpstudy.core.conversion import KINDS_ATTRIBUTE, ColumnKind
from gpstudy.core.validation import Array
from gpstudy.tables.categories import compute_label_keys


@dataclass(frozen=True)
class Table:
    """The complete rows of a file's chosen columns.

    Attributes
    ----------
    inputs, target : names, as the file spells them
    X : (n, d) array
        Dates count days since 1970-01-01, and `dated` names their columns. Durations count days.
    time_kinds : dict
        "dates" or "durations", by name, for each input of those kinds.
    y : (n,) array or None
    cells : DataFrame
        The inputs as written, by row number, including the rows that have a missing value.
        Plain numbers are floats if they come from Parquet or from a text file above 1 MB.
    complete : (len(cells),) boolean array
        Which of those rows had no missing value.
    skipped_rows : list of int
        The numbers of the rows that `cells` omits: totals, and rows in which every cell is empty.
    notes : list of str
        Other decisions of the reader, such as a total that was left out.
    levels : dict
        The labels of each input that is a category. In X, its values are indices in that list.
    groups, noise, time : (n,) arrays or None
        The columns that were named for these roles. Groups are numbered from 0.
    time_name : str or None
        The name of the column that `time` came from.
    """

    name: str
    inputs: list[str]
    target: str | None
    X: Array
    y: Array | None
    time_kinds: dict[str, ColumnKind]
    cells: pd.DataFrame
    complete: np.typing.NDArray[np.bool_]
    skipped_rows: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    levels: dict[str, list[str]] = field(default_factory=dict)
    groups: Array | None = None
    noise: Array | None = None
    time: Array | None = None
    time_name: str | None = None

    @property
    def dated(self) -> list[str]:
        return [name for name, kind in self.time_kinds.items() if kind == "dates"]

    @property
    def frame(self) -> pd.DataFrame:
        """X under its names and with its categories' labels, as `KernelRidge` takes it."""
        frame = pd.DataFrame(self.X, columns=self.inputs)
        frame.attrs[KINDS_ATTRIBUTE] = dict(self.time_kinds)
        for name, levels in self.levels.items():
            frame[name] = pd.Categorical.from_codes(frame[name].astype(int), levels)
        return frame

    def align_frame(self, other: "Table") -> pd.DataFrame:
        """Return `frame` with names and levels spelled as in `other`, which has the same inputs."""
        frame = self.frame.set_axis(other.inputs, axis=1)
        frame.attrs[KINDS_ATTRIBUTE] = dict(other.time_kinds)
        for name, other_levels in other.levels.items():
            own_levels = list(frame[name].cat.categories)
            keys = compute_label_keys(pd.Index(other_levels + own_levels))
            known = dict(zip(keys[: len(other_levels)], other_levels, strict=True))
            pairs = zip(own_levels, keys[len(other_levels) :], strict=True)
            frame[name] = frame[name].map({level: known.get(key, level) for level, key in pairs})
        return frame

    @property
    def left_out(self) -> int:
        return len(self.complete) - len(self.X)

    def describe(self) -> str:
        """Summarize the columns and rows that were used, followed by the notes."""
        kinds = dict.fromkeys(self.time_kinds, " (in days)")
        kinds |= dict.fromkeys(self.levels, " (a category)")
        inputs = [name + kinds.get(name, "") for name in self.inputs]
        target = f"; target {self.target}" if self.target else ""
        summary = (
            f"{self.name}: inputs {', '.join(inputs)}{target}; {len(self.X):,} rows used, "
            f"{self.left_out:,} left out for missing values."
        )
        return " ".join([summary, *self.notes])
