"""A lossless encoding of the names and values that netCDF cannot hold. See docs/results.md."""

import json
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from gpstudy.core.hashing import compute_checksum

# netCDF-C's limit of 256 includes the terminating NUL in some of its buffers.
MAX_NAME_BYTES = 255
_JSON_PREFIX = "json:"
# A group's attribute: the full names of its shortened subgroups, variables and dimensions.
_FULL_NAMES = "full_names"
# A variable's attribute, set if each of its values is a JSON string.
_TEXT_ENCODING = "text_encoding"
# HDF5 strings are NUL-terminated UTF-8. A file name that is not UTF-8 has lone surrogates.
_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")

type Groups = dict[str, xr.Dataset]
type _Variable = xr.Variable[Any, Any, Any]


def encode_groups(groups: Mapping[str, xr.Dataset]) -> Groups:
    """Return a copy of `groups` that netCDF can hold. Each group must follow its parent."""
    full_names = defaultdict[str, dict[str, str]](dict)
    for path, data in groups.items():
        members = [(path, str(name)) for name in [*data.variables, *data.sizes]]
        for owner, name in members if path == "/" else [*members, posixpath.split(path)]:
            if (stored_name := _encode_name(name)) != name:
                full_names[owner][stored_name] = name
    encoded = {}
    for path, original in groups.items():
        data = original.copy()
        if renamed := full_names.get(path):
            data = _rename_members(data, {name: stored for stored, name in renamed.items()})
            data.attrs[_FULL_NAMES] = renamed
        texts = {
            name: _encode_text(v) for name, v in data.variables.items() if _has_unstorable_text(v)
        }
        data = _replace_variables(data, texts)
        _convert_attributes(data, _encode_attribute)
        encoded["/".join(map(_encode_name, path.split("/")))] = data
    return encoded


def decode_groups(groups: Groups) -> Groups:
    """Invert `encode_groups`, reusing the datasets of `groups`."""
    decoded, paths, full_names = {}, {"/": "/"}, {}
    for stored_path, data in groups.items():
        _convert_attributes(data, _decode_attribute)
        full_names[stored_path] = data.attrs.pop(_FULL_NAMES, {})
        if stored_path != "/":
            parent, name = posixpath.split(stored_path)
            paths[stored_path] = posixpath.join(paths[parent], full_names[parent].get(name, name))
        texts = {
            name: _decode_text(variable)
            for name, variable in data.variables.items()
            if variable.attrs.get(_TEXT_ENCODING) == "json"
        }
        restored = _replace_variables(data, texts)
        decoded[paths[stored_path]] = _rename_members(restored, full_names[stored_path])
    return decoded


def to_text_array(texts: list[str]) -> np.ndarray:
    """Return `texts` as an array. NumPy's own string type would drop a trailing NUL."""
    return np.array(texts, object if any(text.endswith("\0") for text in texts) else str)


def _encode_name(name: str) -> str:
    """Return `name` if netCDF-C can look it up, and otherwise a valid prefix and a hash of it."""
    is_valid = name.isprintable() and unicodedata.is_normalized("NFC", name)
    if is_valid and len(name.encode()) <= MAX_NAME_BYTES:
        return name
    suffix = f"~{compute_checksum(name)}"
    printable = "".join(c if c.isprintable() else "_" for c in name)
    prefix = unicodedata.normalize("NFC", printable).encode()[: MAX_NAME_BYTES - len(suffix)]
    return prefix.decode(errors="ignore") + suffix


def _rename_members(data: xr.Dataset, names: Mapping[str, str]) -> xr.Dataset:
    members = {old: new for old, new in names.items() if old in data.variables or old in data.sizes}
    return data.rename(members) if members else data


def _replace_variables(data: xr.Dataset, variables: dict[Any, _Variable]) -> xr.Dataset:
    return data.assign(variables) if variables else data


def _has_unstorable_text(variable: _Variable) -> bool:
    return variable.dtype.kind in "UO" and any(
        map(_UNSTORABLE_CHARACTER.search, variable.values.flat)
    )


def _encode_text(variable: _Variable) -> _Variable:
    values = np.reshape([json.dumps(text) for text in variable.values.flat], variable.shape)
    return xr.Variable(variable.dims, values, variable.attrs | {_TEXT_ENCODING: "json"})


def _decode_text(variable: _Variable) -> _Variable:
    values = to_text_array([json.loads(text) for text in variable.values.flat])
    attributes = {key: value for key, value in variable.attrs.items() if key != _TEXT_ENCODING}
    return xr.Variable(variable.dims, values.reshape(variable.shape), attributes)


def _convert_attributes(data: xr.Dataset, convert: Callable[[Any], Any]) -> None:
    owners: list[Any] = [data, *data.variables.values()]
    for owner in owners:
        owner.attrs = {key: convert(value) for key, value in owner.attrs.items()}
        owner.encoding = {}


def _encode_attribute(value: Any) -> Any:
    if isinstance(value, str):
        needs_json = value.startswith(_JSON_PREFIX) or bool(_UNSTORABLE_CHARACTER.search(value))
    else:
        needs_json = isinstance(value, bool | dict | None)
    return _JSON_PREFIX + json.dumps(value) if needs_json else value


def _decode_attribute(value: Any) -> Any:
    is_json = isinstance(value, str) and value.startswith(_JSON_PREFIX)
    return json.loads(value.removeprefix(_JSON_PREFIX)) if is_json else value
