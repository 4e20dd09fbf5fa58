"""The fast netCDF writer, reader and join, each compared with xarray's."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from gpstudy.study.execution.assembly import stack_numbers
from gpstudy.study.storage.netcdf import UnsupportedContentError, read_groups, write_groups
from gpstudy.study.storage.results import load_tree
from gpstudy.study.storage.trees import build_tree, flatten_tree

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.nc"
EDGE_CASES = xr.Dataset(
    {
        "loss": (("replicate", "λ"), np.array([[0.1, np.nan, 1], [np.inf, 1e-320, 2]]).T),
        "held": ("λ", [True, False], {"about": "σ²"}),
        "count": np.int32(3),
        "steps": ("replicate", np.array([0, 1, 2**63], np.uint64)),
        "single": ("moment", np.array([1.5, np.nan], np.float32)),
        "word": "∕",
        "same": ("λ", np.broadcast_to(2.0, 2)),
    },
    {"λ": [0.1, 1], "moment": ["sd", "mean"], "name": ("λ", np.array(["σ²", ""], object))},
    {"seed": 2**60 + 1, "empty": "", "bound": np.inf, "lam": (0.1, 1.0), "one": (0.5,)},
)


def load_with_xarray(path, engine="h5netcdf"):
    return xr.load_datatree(path, engine=engine)


def assert_identical_trees(actual, expected):
    def list_metadata(tree):
        return [
            (node.path, repr(node.attrs), {name: v.dtype for name, v in node.variables.items()})
            for node in tree.subtree
        ]

    xr.testing.assert_identical(actual, expected)
    assert list_metadata(actual) == list_metadata(expected)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The same tree, written by gpstudy and by xarray."""
    gpstudy_path, xarray_path = (
        tmp_path_factory.mktemp("netcdf") / name for name in ("ours.nc", "theirs.nc")
    )
    tree = load_with_xarray(FORMAT_1)
    tree["z/n = 2, σ = 1"] = EDGE_CASES
    for node in tree.subtree:
        for variable in node.variables.values():
            variable.encoding = {}
    gpstudy_path.write_bytes(write_groups(flatten_tree(tree)))
    tree.to_netcdf(xarray_path, engine="h5netcdf")
    return gpstudy_path, xarray_path


def test_writer_and_reader_agree_with_xarray(files):
    gpstudy_path, xarray_path = files
    expected = load_with_xarray(xarray_path)
    assert_identical_trees(load_with_xarray(gpstudy_path), expected)
    assert_identical_trees(build_tree(read_groups(gpstudy_path)), expected)
    assert_identical_trees(build_tree(read_groups(xarray_path)), expected)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf_c_reads_and_extends_the_file(files, tmp_path):
    pytest.importorskip("netCDF4")
    gpstudy_path, xarray_path = files
    assert_identical_trees(
        load_with_xarray(gpstudy_path, "netcdf4"), load_with_xarray(xarray_path, "netcdf4")
    )
    (copy := tmp_path / "copy.nc").write_bytes(gpstudy_path.read_bytes())
    added = xr.Dataset({"mine": ("i", [1.0, 2.0])})
    added.to_netcdf(copy, mode="a", group="mine", engine="netcdf4")
    assert_identical_trees(load_tree(copy), load_with_xarray(copy))


@pytest.mark.parametrize(
    ("values", "encoding"),
    [
        (np.array(["2020-01-01", "2021-06-01"], "datetime64[ns]"), {}),
        ([0.5, np.nan], {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}),
        ([0.5, np.nan], {"_FillValue": -999.0}),
        (np.array([b"ab", b"c"]), {}),
    ],
)
def test_variable_added_by_a_user_is_decoded_as_in_xarray(tmp_path, values, encoding):
    (file := tmp_path / "file.nc").write_bytes(write_groups({"/": xr.Dataset(), "/a": EDGE_CASES}))
    added = xr.Dataset({"mine": ("i", values, {}, encoding)})
    added.to_netcdf(file, mode="a", group="mine", engine="h5netcdf")
    with pytest.raises(UnsupportedContentError):
        read_groups(file)
    xr.testing.assert_identical(load_tree(file)["mine"].to_dataset(), added)


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, unique=True), min_size=1, max_size=4))
def test_stack_numbers_equals_xarray_concat(ridges):
    rng, numbers = np.random.default_rng(0), []
    for lam in ridges:
        variables = {
            "loss": (("replicate", "lam"), rng.random((3, len(lam)))),
            "estimate": (("moment", "lam"), rng.random((3, len(lam)))),
            "count": ("lam", rng.integers(9, size=len(lam))),
            "rank": len(lam),
        }
        if len(lam) > 2:
            variables["sometimes"] = 1.5
        numbers.append(xr.Dataset(variables, {"lam": lam, "moment": ["sd", "mean", "sd"]}))
    summaries = [data.drop_dims("replicate") for data in numbers]
    expected = xr.concat(summaries, "_case", data_vars="all", join="outer")
    xr.testing.assert_identical(stack_numbers(numbers), expected)
    assert stack_numbers(numbers).dtypes == expected.dtypes
