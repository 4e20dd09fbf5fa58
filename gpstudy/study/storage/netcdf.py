"""A fast netCDF-4 writer and reader on h5py's low-level API, for thousands of small groups.

h5netcdf takes 4 ms per variable. The writer stores numbers, booleans and text in the layout of
`DataTree.to_netcdf(engine="h5netcdf")`, which follows the netCDF-4 specification: a dimension is a
dimension scale with an id, and each variable lists the ids of its dimensions.

The reader returns what `xarray.open_datatree` would. Content that the writer does not produce,
such as dates or packed numbers that a user added, raises `UnsupportedContentError`.
"""

import functools
import io
import itertools
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from h5py import h5a, h5d, h5ds, h5g, h5o, h5p, h5s, h5t

from gpstudy.core.validation import Array

# The name of a dimension that has no coordinate starts with this.
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable."
_TEXT_DTYPE = h5py.string_dtype()
# The netCDF library can append to a file only if creation order is tracked.
_CREATION_ORDER = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
_IGNORED_ATTRIBUTES = {b"CLASS", b"DIMENSION_LIST", b"REFERENCE_LIST", b"_NCProperties"}
# By the CF conventions, these attributes require decoding of a variable's values.
_CF_ATTRIBUTES = {"units", "scale_factor", "add_offset", "missing_value", "_Unsigned", "_Encoding"}


class UnsupportedContentError(ValueError):
    """The file holds content that `write_groups` does not write, so xarray must read it."""


def write_groups(groups: Mapping[str, xr.Dataset]) -> memoryview:
    """Return the netCDF file of `groups`, which are keyed by path and follow their parents."""
    content, id_counter = io.BytesIO(), itertools.count()
    with h5py.File(content, "w", track_order=True) as file:
        for path, data in groups.items():
            if path == "/":
                group = h5g.open(file.id, b"/")
            else:
                group = h5g.create(
                    file.id, path.encode(), _get_link_properties(), _get_group_properties()
                )
            _write_group(group, data, id_counter)
    return content.getbuffer()


def _write_group(group: h5g.GroupID, data: xr.Dataset, id_counter: Iterator[int]) -> None:
    variables = {name: _write_variable(group, name, v) for name, v in data.variables.items()}
    dimension_ids = {dim: next(id_counter) for dim in data.sizes}
    scales = {}
    for dim, size in data.sizes.items():
        if dim in variables:
            if data.variables[dim].dims != (dim,):
                raise ValueError(f"{dim} names both a dimension and a variable over others")
            scales[dim], label = variables[dim], str(dim).encode()
        else:
            scales[dim] = _create_dataset(group, dim, np.dtype(">f4"), (size,))
            label = _BARE_DIMENSION + b"%10d" % size
        h5ds.set_scale(scales[dim], label)
        _set_attribute(scales[dim], "_Netcdf4Dimid", np.array(dimension_ids[dim], np.int32))
    for name, variable in data.variables.items():
        if variable.dims:
            variable_ids = np.array([dimension_ids[dim] for dim in variable.dims], np.int32)
            _set_attribute(variables[name], "_Netcdf4Coordinates", variable_ids)
        if name not in scales:
            for axis, dim in enumerate(variable.dims):
                h5ds.attach_scale(variables[name], scales[dim], axis)
    attributes = dict(data.attrs)
    if auxiliary := [str(name) for name in data.coords if name not in scales]:
        attributes["coordinates"] = " ".join(auxiliary)
    _set_attributes(group, attributes)


def _write_variable(group: h5g.GroupID, name: Hashable, variable: Any) -> h5d.DatasetID:
    values, attributes = variable.values, dict(variable.attrs)
    if values.dtype.kind == "b":
        values, attributes["dtype"] = values.astype(np.int8), "bool"
    elif values.dtype.kind == "f":
        attributes["_FillValue"] = values.dtype.type(np.nan)
    values = _to_storable_array(values)
    dataset = _create_dataset(group, name, values.dtype, values.shape)
    dataset.write(h5s.ALL, h5s.ALL, values, _get_memory_type(values.dtype))
    _set_attributes(dataset, attributes)
    return dataset


def _create_dataset(
    group: h5g.GroupID, name: Hashable, dtype: np.dtype, shape: tuple[int, ...]
) -> h5d.DatasetID:
    properties = {"dcpl": _get_dataset_properties(dtype), "lcpl": _get_link_properties()}
    return h5d.create(
        group, str(name).encode(), _get_file_type(dtype), _get_dataspace(shape), **properties
    )


def _set_attributes(owner: h5g.GroupID | h5d.DatasetID, attributes: dict[Any, Any]) -> None:
    for name, value in attributes.items():
        # netCDF has no scalar attributes but text.
        if isinstance(value, str):
            _set_attribute(owner, name, np.array(str(value), _TEXT_DTYPE))
        else:
            _set_attribute(owner, name, _to_storable_array(np.atleast_1d(value)))


def _set_attribute(owner: h5g.GroupID | h5d.DatasetID, name: str, values: np.ndarray) -> None:
    attribute = h5a.create(
        owner, name.encode(), _get_file_type(values.dtype), _get_dataspace(values.shape)
    )
    attribute.write(values, _get_memory_type(values.dtype))


def _to_storable_array(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "fiuUO":
        raise TypeError(f"values of type {values.dtype} cannot be stored")
    return np.asarray(values, _TEXT_DTYPE if values.dtype.kind in "UO" else None, order="C")


@functools.cache
def _get_file_type(dtype: np.dtype) -> h5t.TypeID:
    return h5t.py_create(dtype, logical=True)


@functools.cache
def _get_memory_type(dtype: np.dtype) -> h5t.TypeID:
    return h5t.py_create(dtype)


@functools.lru_cache(maxsize=256)
def _get_dataspace(shape: tuple[int, ...]) -> h5s.SpaceID:
    return h5s.create_simple(shape)


@functools.cache
def _get_link_properties() -> h5p.PropLCID:
    properties = h5p.create(h5p.LINK_CREATE)
    properties.set_char_encoding(h5t.CSET_UTF8)
    return properties


@functools.cache
def _get_group_properties() -> h5p.PropGCID:
    properties = h5p.create(h5p.GROUP_CREATE)
    properties.set_link_creation_order(_CREATION_ORDER)
    properties.set_attr_creation_order(_CREATION_ORDER)
    properties.set_obj_track_times(False)
    return properties


@functools.cache
def _get_dataset_properties(dtype: np.dtype) -> h5p.PropDCID:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_attr_creation_order(_CREATION_ORDER)
    properties.set_obj_track_times(False)
    if dtype.kind == "f":
        properties.set_fill_value(np.array(np.nan, dtype))
    return properties


def read_groups(path: Path) -> dict[str, xr.Dataset]:
    """Return the groups of the file at `path`, keyed by path, each after its parent."""
    groups: dict[str, xr.Dataset] = {}

    def read_group(group_path: str, group: h5g.GroupID) -> None:
        members = {name.decode(): h5o.open(group, name) for name in _list_members(group)}
        children = {
            name: member for name, member in members.items() if isinstance(member, h5g.GroupID)
        }
        stored = {
            name: member for name, member in members.items() if isinstance(member, h5d.DatasetID)
        }
        groups[group_path or "/"] = _read_variables(stored, _read_attributes(group))
        for name, child in children.items():
            read_group(f"{group_path}/{name}", child)

    with h5py.File(path, "r") as file:
        read_group("", h5g.open(file.id, b"/"))
    return groups


def _list_members(group: h5g.GroupID) -> list[bytes]:
    names: list[bytes] = []
    if not group.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED:
        raise UnsupportedContentError("the order of a group's members is not kept")
    group.links.iterate(names.append, idx_type=h5py.h5.INDEX_CRT_ORDER)
    return names


def _read_variables(stored: dict[str, h5d.DatasetID], attributes: dict[str, Any]) -> xr.Dataset:
    attributes_by_name = {name: _read_attributes(dataset) for name, dataset in stored.items()}
    dimensions = {
        int(metadata.pop("_Netcdf4Dimid")): name
        for name, metadata in attributes_by_name.items()
        if "NAME" in metadata
    }
    coordinates = attributes.pop("coordinates", "").split()
    variables = {}
    for name, metadata in attributes_by_name.items():
        if metadata.pop("NAME", b"").startswith(_BARE_DIMENSION):
            continue
        metadata.pop("_Netcdf4Dimid", None)
        dimension_ids = np.atleast_1d(metadata.pop("_Netcdf4Coordinates", [])).tolist()
        if name.startswith("_nc4_") or not dimensions.keys() >= set(dimension_ids):
            raise UnsupportedContentError(f"{name} is over dimensions that are not its group's")
        coordinates += metadata.pop("coordinates", "").split()
        values = _read_values(stored[name], metadata)
        variables[name] = xr.Variable(
            [dimensions[dimension_id] for dimension_id in dimension_ids], values, metadata
        )
    data = xr.Dataset(variables, attrs=attributes)
    return data.set_coords(coordinates) if coordinates else data


def _read_values(dataset: h5d.DatasetID, attributes: dict[str, Any]) -> Array:
    """Return the values of `dataset`, and remove the storage attributes from `attributes`."""
    dtype, memory_type = _decode_type(dataset.get_type().encode())
    fill, kind = attributes.pop("_FillValue", np.nan), attributes.pop("dtype", None)
    is_unmasked = isinstance(fill, float | np.floating) and np.isnan(fill)
    if (
        dtype.kind == "S"
        or not is_unmasked
        or kind not in (None, "bool")
        or _CF_ATTRIBUTES & {*attributes}
    ):
        raise UnsupportedContentError("a variable needs decoding")
    values = np.zeros(dataset.shape, dtype)
    dataset.read(h5s.ALL, h5s.ALL, values, memory_type)
    if dtype.kind == "O":
        return np.array([text.decode() for text in values.flat], str).reshape(values.shape)
    return values.astype(bool) if kind == "bool" else values


def _read_attributes(owner: h5g.GroupID | h5d.DatasetID) -> dict[str, Any]:
    names: list[bytes] = []
    h5a.iterate(owner, names.append, index_type=h5py.h5.INDEX_CRT_ORDER)
    return {
        name.decode(): _read_attribute(owner, name)
        for name in names
        if name not in _IGNORED_ATTRIBUTES
    }


def _read_attribute(owner: h5g.GroupID | h5d.DatasetID, name: bytes) -> Any:
    attribute = h5a.open(owner, name)
    dtype, memory_type = _decode_type(attribute.get_type().encode())
    shape = attribute.shape
    if shape is None or (dtype.kind == "S" and name != b"NAME"):
        raise UnsupportedContentError("an attribute is empty, or is not UTF-8 text")
    values = np.zeros(shape, dtype)
    attribute.read(values, memory_type)
    items = [text.decode() for text in values.flat] if dtype.kind == "O" else values.ravel()
    return items[0] if len(items) == 1 else items


@functools.lru_cache(maxsize=256)
def _decode_type(encoded: bytes) -> tuple[np.dtype, h5t.TypeID]:
    """Return the NumPy and HDF5 memory types of `encoded`. This is slower than most reads."""
    dtype = h5t.decode(encoded).dtype
    if not (h5py.check_string_dtype(dtype) or (dtype.kind in "fiu" and not dtype.metadata)):
        raise UnsupportedContentError(f"values have the type {dtype}")
    native = dtype if dtype.isnative else dtype.newbyteorder()
    return native, h5t.py_create(native)
