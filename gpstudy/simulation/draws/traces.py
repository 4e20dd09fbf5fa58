"""The layout of draws in a DataTree, and reading one from netCDF, which executes no code."""

import os
from pathlib import Path

import numpy as np
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array

# In order of preference. R-hat needs two chains, each of a few draws.
_CHAIN_COUNTS = (4, 2, 3, 5)
_MIN_CHAIN_LENGTH = 5


def open_netcdf(path: str | os.PathLike[str]) -> xr.DataTree:
    """Load the file at `path` into memory, or raise an `InputError` that names the cause."""
    if not Path(path).is_file():
        raise InputError(f"there is no file {path}")
    try:
        with xr.open_datatree(Path(path), engine="h5netcdf", phony_dims="sort") as tree:
            return tree.load()
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        cause = "is cut short" if "truncated" in str(error) else "is damaged, or is not netCDF-4"
        raise InputError(f"{path} cannot be read: the file {cause}") from error


def escape_node_name(name: str) -> str:
    """Return `name` as a valid DataTree and netCDF name. The separator "/" becomes "∕"."""
    escaped = "".join(c if c.isprintable() else " " for c in name).replace("/", "∕")
    return f"_{escaped}" if escaped in ("", ".", "..") else escaped


def split_replicates(data: xr.Dataset) -> xr.Dataset:
    """Return the variables of `data` over `replicate`, with that dimension as (chain, draw).

    Replicates are independent, so any split is valid. The chain count divides their number, so
    that none is dropped.
    """
    count = data.sizes["replicate"]
    divisors = (c for c in _CHAIN_COUNTS if count % c == 0 and count >= c * _MIN_CHAIN_LENGTH)
    chain_count = next(divisors, 1)
    names = [name for name, variable in data.data_vars.items() if "replicate" in variable.dims]
    blocks = data[names].drop_vars("replicate", errors="ignore")
    chains = blocks.coarsen(replicate=count // chain_count).construct(replicate=("chain", "draw"))
    labels = {dim: np.arange(chains.sizes[dim]) for dim in ("chain", "draw")}
    return chains.assign_coords(labels).transpose("chain", "draw", ...)


def build_data_groups(X: Array, y: Array, X_test: Array | None) -> dict[str, xr.Dataset]:
    """Return the groups `observed_data` and `constant_data` of a trace."""
    points = {"point": np.arange(len(y))}
    inputs = xr.Dataset({"X": (("point", "column"), X)}, points)
    if X_test is not None:
        inputs["X_test"] = (("test_point", "column"), X_test)
        inputs.coords["test_point"] = np.arange(len(X_test))
    return {"observed_data": xr.Dataset({"y": ("point", y)}, points), "constant_data": inputs}


def get_noise_sd(posterior: xr.Dataset, constant_data: xr.Dataset) -> xr.DataArray | None:
    """Return the sd of y given f, or None if `constant_data` does not record normal noise."""
    if "noise_ratio" in constant_data:
        return posterior["sigma"] * constant_data["noise_ratio"]
    return constant_data.get("noise_sd")


def compute_normal_log_likelihood(
    y: xr.DataArray, f: xr.DataArray, noise_sd: xr.DataArray
) -> xr.DataArray:
    """Return log N(y | f, noise_sd²), with the dimensions of `f`."""
    scores = (f - y) / noise_sd
    return -(scores**2 + xr.DataArray(np.log(2 * np.pi * noise_sd**2))) / 2
