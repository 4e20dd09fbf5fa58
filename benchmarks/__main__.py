"""Run the benchmarks, and print each result beside its target."""

import argparse
import os
import platform
from importlib import import_module
from pathlib import Path

import gpstudy as gs

BENCHMARK_NAMES = [
    "startup",
    "sampling",
    "sample_model",
    "risk",
    "million",
    "linear_time",
    "calibration",
    "verify",
    "reference",
    "diagnoses",
    "example_models",
    "tables",
    "fit",
    "large_tables",
    "accuracy",
    "laboratory",
    "forecast",
    "forecast_calibration",
    "held_out",
    "power",
    "study",
    "sweep",
    "survey",
    "extremes",
]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(BENCHMARK_NAMES)}; the default is all"
    )
    parser.add_argument(
        "--table",
        action="append",
        default=[],
        metavar="FILE:TARGET",
        help="a real table for fit; repeat it for more",
    )
    parser.add_argument("--co2", metavar="FILE", help="the monthly Mauna Loa table: time, value")
    parser.add_argument(
        "--half",
        choices=["tuning", "held-out"],
        default="tuning",
        help="the half of the public tables for held_out; never tune on the held-out half",
    )
    parser.add_argument(
        "--table-set",
        choices=["development", "test"],
        default="development",
        help="the tables for accuracy and forecast; never tune on the test tables",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARK_NAMES):
        parser.error(f"unknown benchmark {unknown.pop()}")
    tables = [gs.read_table(*entry.rsplit(":", 1)) for entry in options.table]
    options.tables = {Path(table.name).stem: (table.X, table.y) for table in tables}
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in options.names or BENCHMARK_NAMES:
        print(f"\n{name}", flush=True)
        import_module(f"benchmarks.{name}").run_benchmark(options)


if __name__ == "__main__":
    main()
