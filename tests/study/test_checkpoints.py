import io
import os

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from gpstudy.study.storage.checkpoints import load_checkpoint, save_checkpoint

NUMBERS = xr.Dataset(
    {
        "loss": (("replicate", "λ"), [[0.1, np.nan], [np.inf, 1e-320]], {"unit": None}),
        "held": ("λ", [True, False]),
        "count": np.int32(3),
    },
    {"λ": [0.1, 1], "name": ("λ", np.array(["σ²", ""], dtype=object))},
    {"seed": 2**60 + 1, "label": "s2/r2", "bound": float("inf")},
)
TREE = xr.DataTree.from_dict({"/": xr.Dataset(attrs={"decisions": "[]"}), "a/b": NUMBERS})


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "task.npz"
    save_checkpoint(TREE, path)
    return path


def test_checkpoint_round_trips_exactly(checkpoint_path):
    tree = load_checkpoint(checkpoint_path)
    assert tree.identical(TREE)
    assert [tree["a/b"][name].dtype for name in NUMBERS] == [float, bool, np.int32]


@given(position=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_corrupt_checkpoint_never_loads_with_changed_values(checkpoint_path, position, bit):
    content, corrupt_path = (
        bytearray(checkpoint_path.read_bytes()),
        checkpoint_path.with_name("damaged.npz"),
    )
    index = int(position * len(content))
    corrupt_path.write_bytes(content[:index])
    assert load_checkpoint(corrupt_path) is None
    content[index] ^= 1 << bit
    corrupt_path.write_bytes(content)
    assert (tree := load_checkpoint(corrupt_path)) is None or tree.identical(TREE)


def test_checkpoint_with_corrupt_shape_is_rejected(tmp_path):
    path = tmp_path / "task.npz"
    save_checkpoint(xr.DataTree(xr.Dataset({"loss": ("replicate", np.ones(3000))})), path)
    path.write_bytes(path.read_bytes().replace(b"(3000,)", b"(1000,)"))
    assert load_checkpoint(path) is None


def test_pickle_in_checkpoint_is_not_executed(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(archive := io.BytesIO(), layout=np.array(MakesDirectory()))
    (tmp_path / "task.npz").write_bytes(archive.getvalue())
    assert load_checkpoint(tmp_path / "task.npz") is None
    assert not (tmp_path / "ran").exists()
