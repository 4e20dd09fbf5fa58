"""Conversion between a DataTree and its groups. xarray's own copies a group once per ancestor."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping

import xarray as xr


def flatten_tree(tree: xr.DataTree) -> dict[str, xr.Dataset]:
    """Return the groups of `tree` by path, each after its parent."""
    return {node.path: node.to_dataset(inherit=False) for node in tree.subtree}


def build_tree(groups: Mapping[str, xr.Dataset]) -> xr.DataTree:
    """Return the equivalent of `DataTree.from_dict(groups)`, for absolute paths."""
    children = defaultdict[str, dict[str, xr.DataTree]](dict)
    for path in groups:
        while path != "/":
            parent, name = posixpath.split(path)
            if name in children[parent]:
                break
            children[parent][name] = xr.DataTree(groups.get(path))
            path = parent

    def attach_children(path: str, node: xr.DataTree) -> xr.DataTree:
        # Attaching from the root down aligns each group with its ancestors only once.
        if path in children:
            node.children = children[path]
            for name, child in children[path].items():
                attach_children(posixpath.join(path, name), child)
        return node

    return attach_children("/", xr.DataTree(groups.get("/")))
