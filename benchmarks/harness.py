"""Measure time and memory, and print results beside their targets.

This module must not import PyMC, which would inflate the memory of a measured subprocess.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def time_call(function, *arguments, **options):
    """Return the duration of the call in seconds, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def time_median(function, repeats=3):
    """Return the median duration of `repeats` calls in seconds, and the last result."""
    runs = [time_call(function) for _ in range(repeats)]
    return np.median([seconds for seconds, _ in runs]), runs[-1][1]


def time_command(*arguments, **options):
    """Return the duration of `gpstudy *arguments` in seconds, and the completed process."""
    command = [sys.executable, "-m", "gpstudy", *map(str, arguments)]
    return time_call(subprocess.run, command, capture_output=True, text=True, **options)


def read_memory_bytes(field="VmHWM"):
    """Return `field` of /proc/self/status: VmHWM is the peak RSS, and VmRSS the current one."""
    # getrusage would inherit the peak of the parent process.
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def call_in_subprocess(function, *arguments, **environment):
    """Call `function` in a new interpreter, and return its result through JSON."""
    code = (
        f"import json; from {function.__module__} import {function.__name__} as f;"
        f"print(json.dumps(f(*{arguments!r})))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def print_result(name, value, detail="", at_least=None, at_most=None):
    """Print `value`, and whether it meets the target `at_least` or `at_most`."""
    target = ""
    if at_least is not None:
        target = f"target ≥ {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"target ≤ {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"  {name:<62}{value:>10.4g}  {target:<24}{detail}", flush=True)
