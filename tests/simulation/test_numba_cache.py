"""A corrupt file in Numba's or PyTensor's disk cache causes a recompile."""

import os
import subprocess

import numba
import pytest

from gpstudy.maths.solvers.markov.compiling import compile_recursion

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "last byte missing": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "text": lambda content: b"not a cache file\n",
}
# For each line of its input, this samples in a new fork, which has compiled nothing.
SAMPLING_PROGRAM = """
import logging, multiprocessing, sys
import numpy as np, gpstudy as gs, gpstudy.simulation.draws.native
from sklearn.gaussian_process.kernels import RBF

def print_sum_of_draws():
    problem = gs.Problem(np.arange(30), RBF(3), 1.3, 0.3, np.sin(np.arange(30)))
    print(gs.sample_posterior(problem, draws=50)["posterior"]["f"].values.sum().hex(), end="")

logging.basicConfig()
while sys.stdin.readline():
    child = multiprocessing.get_context("fork").Process(target=print_sum_of_draws)
    child.start()
    child.join()
    print(flush=True)
"""


def compile_double():
    def double(x):
        return 2 * x

    return compile_recursion(double)


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_file_is_rebuilt(suffix, corruption, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_double()(4)
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert compile_double()(4) == 8
    reloaded = compile_double()
    reloaded(4)
    assert reloaded.stats.cache_hits.total() == 1


def test_sampler_gives_equal_draws_with_an_empty_a_full_and_a_truncated_cache(spawn, tmp_path):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    process = spawn("-c", SAMPLING_PROGRAM, stdin=subprocess.PIPE, env=environment)

    def sample_in_new_process():
        print(file=process.stdin, flush=True)
        return process.stdout.readline()

    expected = sample_in_new_process()
    assert "0x" in expected, process.communicate()[1]
    assert sample_in_new_process() == expected
    # A cached function contains those that it calls, so these are the files that are read first.
    for function_name in ("callback", "numba_funcified_fgraph"):
        paths = list(tmp_path.glob(f"numba/*.{function_name}-*.nb?"))
        assert paths
        for path in paths:
            path.write_bytes(CORRUPTIONS["truncated"](path.read_bytes()))
    assert sample_in_new_process() == expected
    assert "Error" not in process.communicate()[1]
