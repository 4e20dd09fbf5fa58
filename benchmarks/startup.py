"""The start-up time of the command, for help and for refusals."""

import tempfile
from pathlib import Path

from benchmarks.harness import print_result, time_command, time_median


def run_benchmark(options):
    with tempfile.TemporaryDirectory() as directory:
        invalid_study, large_study = Path(directory, "bad.toml"), Path(directory, "large.toml")
        invalid_study.write_text("replicats = 5")
        large_study.write_text("[[problems]]\nn = 100000")
        for name, arguments, expected_status, limit in [
            ("gpstudy --help", ["--help"], 0, 0.5),
            ("refusing an invalid study file", ["run", invalid_study], 2, 0.5),
            ("refusing a study above the dense limit", ["run", large_study], 2, 2),
        ]:
            seconds, (_, process) = time_median(
                lambda arguments=arguments: time_command(*arguments), 5
            )
            assert process.returncode == expected_status
            print_result(f"{name}, s", seconds, at_most=limit)
