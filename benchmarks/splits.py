"""The two sets of tables that `fit` and `plan` are measured on, and their random splits."""

import numpy as np

import gpstudy as gs
from benchmarks import public_tables
from benchmarks.public_tables import TableSource, load_table, shuffle_units
from benchmarks.simulated_tables import simulate_tables

SPLIT_COUNT = 6
MAX_ROW_COUNT = 800
_FURTHER_DEVELOPMENT_SOURCES = [
    TableSource("modeldata/concrete", "compressive_strength"),
    TableSource("MASS/mcycle", "accel"),
]


def load_table_set(name):
    """Return the "development" tables, or the "test" tables, on which nothing may be tuned."""
    if name == "test":
        sources_by_kind = public_tables.TEST_SOURCES_BY_KIND
        return [
            load_table(source, kind)
            for kind, sources in sources_by_kind.items()
            for source in sources
        ]
    return [
        *(table for half in public_tables.HALVES for table in public_tables.load_tables(half)),
        *(load_table(source, "plain") for source in _FURTHER_DEVELOPMENT_SOURCES),
        *simulate_tables(),
    ]


def list_splits(tables):
    return [Split(table, seed) for table in tables for seed in range(SPLIT_COUNT)]


class Split:
    """A table in random order. Training rows are a prefix, and the last fifth is for testing."""

    def __init__(self, table, seed):
        self.table = table
        self.order, self.round_size = shuffle_units(table, np.random.default_rng(seed))
        self.max_size = self.round_size(min(int(0.8 * len(self.order)), MAX_ROW_COUNT))
        max_pilot_size = min(self.max_size // 4, 150)
        self.pilot_size = self.round_size(
            max_pilot_size if seed % 2 or max_pilot_size < 80 else max_pilot_size // 2
        )
        if table.groups is not None:  # A plan needs a few units.
            starts = np.sort(np.unique(table.groups[self.order], return_index=True)[1])
            self.pilot_size = max(self.pilot_size, int(starts[5]))
        self.forecast_size = min(
            self.round_size(min(4 * self.pilot_size, self.max_size)), self.max_size
        )

    def get_training_data(self, size):
        rows, groups = self.order[: self.round_size(size)], self.table.groups
        return {
            "X": self.table.X.iloc[rows],
            "y": self.table.y[rows],
            "groups": None if groups is None else groups[rows],
        }

    def measure_rmse(self, size):
        test_rows = self.order[self.max_size :][:1000]
        fit = gs.KernelRidge().fit(**self.get_training_data(size))
        predicted = fit.predict(self.table.X.iloc[test_rows])
        return np.sqrt(np.mean((predicted - self.table.y[test_rows]) ** 2))
