"""Time and peak memory of `read_table`, against those of `pandas.read_csv`."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import gpstudy as gs
from benchmarks.harness import call_in_subprocess, print_result, read_memory_bytes

READERS = ["gpstudy", "pandas"]


def measure_reader(reader, path, pandas_options):
    """Return the seconds and the added peak memory in MB, excluding imports."""
    read_table = gs.read_table
    initial_bytes, start = read_memory_bytes("VmRSS"), time.perf_counter()
    if reader == "pandas":
        pd.read_csv(path, **pandas_options)
    else:
        read_table(path, "y", categories=True)
    return time.perf_counter() - start, (read_memory_bytes() - initial_bytes) / 2**20


def format_csv(frame):
    buffer = pa.BufferOutputStream()
    csv.write_csv(pa.table(frame), buffer, csv.WriteOptions(quoting_style="none"))
    return buffer.getvalue().to_pybytes()


def generate_files(row_count):
    """Yield the name and the bytes of each table, and the options that pandas needs for it."""
    rng = np.random.default_rng(0)
    floats = pd.DataFrame(rng.normal(size=(row_count, 10)), columns=[*"abcdefghiy"])
    short = floats.round(4)
    mixed = short.assign(a=rng.integers(0, 500, row_count), b=short.b.mask(short.c > 2))
    times = pd.date_range("2020-01-01", periods=row_count, freq="min", unit="s")
    labels = rng.choice([f"site {index}" for index in range(20)], row_count)
    yield "floats", format_csv(floats), {}
    yield "integers and NA", format_csv(mixed).replace(b",,", b",NA,"), {}
    with_commas = format_csv(short).translate(bytes.maketrans(b",.", b";,"))
    yield "decimal commas", with_commas, {"sep": ";", "decimal": ","}
    yield "times", format_csv(short.assign(a=times)), {"parse_dates": ["a"]}
    yield "a category", format_csv(short.assign(a=labels)), {}


def run_benchmark(options, row_count=10**6):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for name, content, pandas_options in generate_files(row_count):
            path.write_bytes(content)
            runs = [
                [
                    call_in_subprocess(measure_reader, reader, str(path), pandas_options)
                    for reader in READERS
                ]
                for _ in range(3)
            ]
            actual, baseline = np.median(runs, axis=0)
            labels = [(f"{row_count:,} × 10, {name}: time over pandas'", "s"), ("  memory", "MB")]
            for (label, unit), value, baseline_value in zip(labels, actual, baseline, strict=True):
                print_result(
                    label,
                    value / baseline_value,
                    f"{value:.3g} against {baseline_value:.3g} {unit}",
                    at_most=2,
                )
