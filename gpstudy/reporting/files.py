"""Atomic file writes: a crash or a full disk leaves the previous file intact."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from gpstudy.core.errors import InputError

type Content = bytes | memoryview

_PARTIAL = ".gpstudy-{}.partial"


def validate_path(name: str, value: object) -> Path:
    """Return the argument `name` as a Path, or raise InputError."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, got {type(value).__name__}")
    if "\0" in str(value):
        raise InputError(f"{name} must be a path, but contains a null character")
    return Path(value)


def validate_flag(name: str, value: object) -> bool:
    """Return the argument `name` as a bool. Reject text, because "no" is truthy."""
    if not isinstance(value, int) and type(value).__name__ != "bool":  # np.bool is not an int.
        raise InputError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a file and not a symlink. gpstudy creates no symlinks."""
    return path.is_file() and not path.is_symlink()


def require_real_directory(path: Path) -> None:
    """Refuse a subdirectory of the outputs that is a symlink or a file. It may be absent."""
    if path.is_symlink() or (path.exists() and not path.is_dir()):
        kind = "a symbolic link" if path.is_symlink() else "a file"
        raise InputError(
            f"{path} must be a directory, but is {kind}; move it, or choose another --out"
        )


def get_permissions(path: Path) -> os.stat_result | None:
    """Return the `stat` result of the file at `path`, or None if there is no file."""
    return path.stat() if path.is_file() else None


def write_atomically(path: Path, content: Content) -> None:
    """Replace `path` in one step, once all of `content` is on the disk."""
    with stage_content(path, content, get_permissions(path)) as partial:
        partial.replace(path)


@contextlib.contextmanager
def stage_content(
    path: Path, content: Content, permissions: os.stat_result | None
) -> Iterator[Path]:
    """Yield a hidden file beside `path` that holds `content`. Remove it unless it was renamed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(_PARTIAL.format(secrets.token_hex(8)))
    try:
        try:
            _create_file(partial, content, permissions)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Remove the staged files that a killed process left in `directory`."""
    for partial_file in directory.glob(_PARTIAL.format("[0-9a-f]" * 16)):
        partial_file.unlink()


def remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


def _create_file(path: Path, content: Content, permissions: os.stat_result | None) -> None:
    # A replacement is created private, because the file that it replaces may be private.
    mode = 0o600 if permissions else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if permissions is None:
        return
    mode = stat.S_IMODE(permissions.st_mode)
    if path.stat().st_gid != permissions.st_gid:
        try:
            os.chown(path, -1, permissions.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # These permissions applied to another group.
    path.chmod(mode)
