"""Serialising and loading `results.nc`. docs/results.md specifies the format."""

import json
import os
from pathlib import Path

import numpy as np
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.reporting.outputs import RESULTS_FILE, RESULTS_FORMAT
from gpstudy.simulation.draws.traces import open_netcdf
from gpstudy.study.storage.netcdf import read_groups, write_groups
from gpstudy.study.storage.schema import validate_results
from gpstudy.study.storage.text_encoding import decode_groups, encode_groups
from gpstudy.study.storage.trees import build_tree, flatten_tree

FORMAT_VERSION = 1


def serialize_tree(tree: xr.DataTree) -> memoryview:
    """Return `tree` as netCDF bytes. They are built in memory, as HDF5 crashes on a full disk."""
    return write_groups(encode_groups(flatten_tree(tree)))


def load_tree(path: str | os.PathLike[str]) -> xr.DataTree:
    """Return the tree in the netCDF file at `path`, with its text encoding reversed."""
    try:
        return build_tree(decode_groups(read_groups(Path(path))))
    except (OSError, ValueError, KeyError, RuntimeError):
        # The file is corrupt, or another program modified it. xarray reads it or reports why not.
        groups = flatten_tree(open_netcdf(path))
    try:
        return build_tree(decode_groups(groups))
    except json.JSONDecodeError:
        raise InputError(f"{path} is damaged: an attribute cannot be read") from None


def load_results(path: str | os.PathLike[str]) -> xr.DataTree:
    """Return the validated results in the file or output directory `path`."""
    file = Path(path) / RESULTS_FILE if Path(path).is_dir() else Path(path)
    tree = load_tree(file)
    version = tree.attrs.get("format_version")
    if tree.attrs.get("format") != RESULTS_FORMAT or not isinstance(version, int | np.integer):
        raise InputError(f"{file} is a netCDF file, but does not hold gpstudy results")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format {version}, newer than the {FORMAT_VERSION} of this gpstudy: upgrade"
        )
    validate_results(tree, str(file))
    return tree
