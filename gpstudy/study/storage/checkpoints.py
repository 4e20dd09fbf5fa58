"""Checkpoints: the results of finished tasks, kept until the study ends. Loading runs no code.

These are NumPy archives, since netCDF takes as long to write as a small task takes to run.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from gpstudy.study.storage.trees import build_tree, flatten_tree


def save_checkpoint(tree: xr.DataTree, path: Path) -> None:
    arrays: dict[str, Any] = {}

    def extract_array(array: Any) -> dict[str, str]:
        arrays[name := str(len(arrays))] = array.astype(str) if array.dtype == object else array
        return {"_array": name}

    groups = {name: data.to_dict(data="array") for name, data in flatten_tree(tree).items()}
    layout, archive = json.dumps(groups, default=extract_array).encode(), io.BytesIO()
    np.savez(archive, layout=layout, **arrays)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    # No fsync is needed: a file that a crash truncates fails its ZIP checksums.
    try:
        with path.open("xb") as file:
            file.write(archive.getbuffer())
    except OSError as error:
        path.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def load_checkpoint(path: Path) -> xr.DataTree | None:
    """Return the tree at `path`, or None if the file is missing or corrupt."""
    try:
        # np.load alone skips an array's checksum if a damaged header makes it stop early.
        with zipfile.ZipFile(path) as file:
            arrays = {name: np.load(io.BytesIO(file.read(name))) for name in file.namelist()}
        groups = json.loads(
            arrays["layout.npy"].item(),
            object_hook=lambda part: arrays[f"{part['_array']}.npy"] if "_array" in part else part,
        )
    except Exception:  # Corruption raises many exception types, and the task can be rerun.
        return None
    return build_tree({name: xr.Dataset.from_dict(group) for name, group in groups.items()})
