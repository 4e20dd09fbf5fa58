"""The output directory, through which all outputs are written. docs/command-line.md has the rules.

Its manifest records each file's checksum and the command that wrote it. A file whose checksum
matches no entry belongs to the user. The manifest holds relative paths and no timestamp, so equal
outputs have equal manifests and a copied directory stays valid.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from gpstudy.core.errors import InputError
from gpstudy.core.hashing import compute_checksum, compute_sha256
from gpstudy.reporting import files

MANIFEST_FILE = ".gpstudy-manifest.json"

HTML_FILE = "report.html"
MARKDOWN_FILE = "report.md"
PREDICTIONS_FILE = "predictions.csv"
SWEEP_FILE = "sweep.csv"
RESULTS_FILE = "results.nc"
RESULTS_FORMAT = "gpstudy-results"
FIGURES_DIRECTORY = "figures"
# These are written on request only, and are kept while the page has the same subject.
_EXPORTS = [SWEEP_FILE, f"{FIGURES_DIRECTORY}/*.pdf"]
# The files that may be written with each page.
_COMPANIONS = {
    HTML_FILE: [PREDICTIONS_FILE, *_EXPORTS],
    MARKDOWN_FILE: [f"{FIGURES_DIRECTORY}/*.svg", *_EXPORTS],
}
# Both render a study's results, so each may replace the outputs of the other.
_STUDY_COMMANDS = {"run", "report"}

type _Entries = dict[str, ManifestEntry]


class ManifestEntry(BaseModel, frozen=True):
    """One version of a file. `subject` is equal for all renderings and exports of one report."""

    path: str
    sha256: str
    command: str
    subject: str


class _Manifest(BaseModel):
    format_version: Literal[1]
    files: list[ManifestEntry]


class Page(NamedTuple):
    """A rendered report. `subject` hashes its content, and is the same in every format."""

    text: str
    subject: str


def get_default_directory(name: str, fingerprint: str) -> Path:
    """Return a directory named by `fingerprint`, so that different inputs never collide."""
    return Path("gpstudy-results") / f"{name}-{fingerprint[:8]}"


def compute_run_id(attributes: Mapping[Any, Any]) -> str:
    """Return a checksum that identifies a study run, from the `attributes` of its results."""
    return compute_checksum(str(attributes.get("fingerprint")), str(attributes.get("created")))


@dataclass(frozen=True)
class OutputDirectory:
    """A directory that `command` writes to. `inputs` are files that it reads and never replaces."""

    path: Path
    command: str
    overwrite: bool = False
    inputs: Iterable[Path | None] = ()
    # A page that is removed before its replacement is ready still passes on its permissions.
    _permissions: dict[str, os.stat_result | None] = field(default_factory=dict, init=False)

    def require_available_names(self, *names: str) -> None:
        """Refuse, before the work starts, if the files `names` could not be written."""
        self._require_writable()
        tracked = self._read_tracked_files()
        affected = [
            *names,
            *self._list_page_files(tracked, HTML_FILE if HTML_FILE in names else None),
        ]
        self._require_no_input(affected)
        self._require_same_command(affected, tracked)
        self._require_replaceable(dict.fromkeys(names), tracked)

    def require_no_other_study(self, run: str = "") -> bool:
        """Refuse results other than those of `run`. Return whether those of `run` are here."""
        stored = _read_run_identity(self.path / RESULTS_FILE)
        if stored not in (None, run):
            raise InputError(
                f"{self.path} holds the results of a study that this report does not show; "
                "choose another directory (--out)"
            )
        return stored is not None

    def write_page(
        self, name: str, page: Page, companions: Mapping[str, bytes], run: str = ""
    ) -> Path:
        """Write `page` and `companions`, and remove the files that they make stale.

        For a study, `run` is the `compute_run_id` of the results that the page shows.
        """
        has_own_results = self.require_no_other_study(run)
        tracked = self._read_tracked_files()

        def is_stale(file: str) -> bool:
            entry = tracked[file]
            shows_own_results = has_own_results and entry.command in _STUDY_COMMANDS
            if entry.subject != page.subject and not shows_own_results:
                return True
            return _matches_any(file, _COMPANIONS[name]) and not _matches_any(file, _EXPORTS)

        contents = {name: page.text.encode(), **companions}
        stale = list(filter(is_stale, self._list_page_files(tracked, name)))
        self._require_replaceable(contents, tracked)
        written = [
            ManifestEntry(
                path=file, sha256=compute_sha256(data), command=self.command, subject=page.subject
            )
            for file, data in contents.items()
        ]
        self._commit(contents, stale, tracked, written)
        return self.path / name

    def write_results(self, content: files.Content) -> None:
        """Write a study's results, and remove every earlier page, which is then stale."""
        tracked = self._read_tracked_files()
        self._commit({RESULTS_FILE: content}, self._list_page_files(tracked), tracked, [])

    def _commit(
        self,
        contents: Mapping[str, files.Content],
        stale: list[str],
        tracked: _Entries,
        written: list[ManifestEntry],
    ) -> None:
        """Remove `stale` and write `contents`, once every new file is on the disk.

        While files change, the manifest lists both their old and new versions. So after a crash
        at any step, every file is still tracked.
        """
        affected = [*contents, *stale]
        self._require_no_input(affected)
        self._require_same_command(affected, tracked)
        for name in [*affected, MANIFEST_FILE]:
            if permissions := files.get_permissions(self.path / name):
                self._permissions[name] = permissions
        kept = [entry for name, entry in tracked.items() if name not in affected]
        with contextlib.ExitStack() as stack:

            def stage_file(name: str, content: files.Content) -> Path:
                staged = files.stage_content(self.path / name, content, self._permissions.get(name))
                return stack.enter_context(staged)

            partials = {name: stage_file(name, content) for name, content in contents.items()}
            interim = stage_file(MANIFEST_FILE, _serialize_manifest([*tracked.values(), *written]))
            final = stage_file(MANIFEST_FILE, _serialize_manifest([*kept, *written]))
            interim.replace(self.path / MANIFEST_FILE)
            # Stale files are removed first, so a crash leaves none beside a new page or results.
            first = next(iter(contents))
            for name in stale:
                if name != first:
                    (self.path / name).unlink(missing_ok=True)
            for name, partial in partials.items():
                partial.replace(self.path / name)
            final.replace(self.path / MANIFEST_FILE)
        for directory in {Path(name).parent for name in stale} - {Path()}:
            files.remove_if_empty(self.path / directory)

    def _read_tracked_files(self) -> _Entries:
        """Return the entries of the files that gpstudy wrote and that have not changed since.

        Candidates come from listing the directory, so no path in a manifest is ever followed.
        A companion whose page was deleted belongs to the user.
        """
        entries = {(entry.path, entry.sha256): entry for entry in self._read_entries()}
        listed_names = {name for name, _ in entries}
        patterns = {
            pattern
            for page, companions in _COMPANIONS.items()
            if os.path.lexists(self.path / page)
            for pattern in [page, *companions]
            if not (
                pattern.startswith(FIGURES_DIRECTORY)
                and (self.path / FIGURES_DIRECTORY).is_symlink()
            )
        }
        tracked = {}
        for path in sorted(path for pattern in patterns for path in self.path.glob(pattern)):
            name = path.relative_to(self.path).as_posix()
            is_candidate = name in listed_names and files.is_regular_file(path)
            if is_candidate and (entry := entries.get((name, compute_sha256(path.read_bytes())))):
                tracked[name] = entry
        return tracked

    def _read_entries(self) -> list[ManifestEntry]:
        path = self.path / MANIFEST_FILE
        if files.is_regular_file(path):
            with contextlib.suppress(ValueError):
                return _Manifest.model_validate_json(path.read_bytes()).files
        if path.is_dir() and not path.is_symlink():
            raise InputError(f"{path} is a directory; move it, or choose another --out")
        if os.path.lexists(path) and not self.overwrite:
            raise InputError(
                f"{path} is not a valid manifest. "
                "Pass --overwrite to replace it, or choose another --out"
            )
        return []

    @staticmethod
    def _list_page_files(tracked: _Entries, replaced_page: str | None = None) -> list[str]:
        """Return the tracked companions and then pages.

        An edited page keeps its companions, unless it is `replaced_page`.
        """
        pages = [page for page in _COMPANIONS if page in tracked or page == replaced_page]
        patterns = [pattern for page in pages for pattern in _COMPANIONS[page]]
        companions = [name for name in tracked if _matches_any(name, patterns)]
        return companions + [page for page in pages if page in tracked]

    def _require_writable(self) -> None:
        nearest = next(p for p in [self.path, *self.path.parents] if os.path.lexists(p))
        if not nearest.is_dir():
            raise InputError(f"--out must be a directory, but {nearest} is not one")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"there is no permission to write in {nearest}")

    def _require_same_command(self, names: Iterable[str], tracked: _Entries) -> None:
        """Refuse to replace or remove another command's files, unless `overwrite` is set."""
        own_commands = _STUDY_COMMANDS if self.command in _STUDY_COMMANDS else {self.command}
        entries = [tracked[name] for name in dict.fromkeys(names) if name in tracked]
        foreign = [entry for entry in entries if entry.command not in own_commands]
        if foreign and not self.overwrite:
            listed = dict.fromkeys(Path(entry.path).parts[0] for entry in foreign)
            raise InputError(
                f"{self.path} holds outputs of `{foreign[0].command}` ({', '.join(listed)}), which "
                f"`{self.command}` would replace or remove. "
                "Pass --overwrite to allow that, or choose another --out"
            )

    def _require_replaceable(self, contents: Mapping[str, bytes | None], tracked: _Entries) -> None:
        """Refuse to replace a user's file. A content of None is not known yet."""
        self._require_no_input(contents)
        for name, content in contents.items():
            path = self.path / name
            if path.parent != self.path:
                files.require_real_directory(path.parent)
            if path.is_dir() and not path.is_symlink():
                raise InputError(f"{path} is a directory; move it, or choose another --out")
            if self.overwrite or name in tracked or not os.path.lexists(path):
                continue
            if not _has_equal_content(path, content):
                raise InputError(
                    f"{path} has no matching entry in gpstudy's manifest: it was not written by "
                    "gpstudy, was edited, or is from version 0.2.0 or earlier. "
                    "Pass --overwrite to replace it, or choose another --out"
                )

    def _require_no_input(self, names: Iterable[str]) -> None:
        inputs = [path for path in self.inputs if path and path.exists()]
        for path in (self.path / name for name in names):
            if path.exists() and any(path.samefile(file) for file in inputs):
                raise InputError(f"{path} is an input, and would be lost; choose another --out")


def _serialize_manifest(entries: Iterable[ManifestEntry]) -> bytes:
    """Return the manifest as JSON, with one line per entry, sorted by path."""
    lines = ",\n".join(sorted({json.dumps(entry.model_dump()) for entry in entries}))
    return f'{{"format_version": 1, "files": [\n{lines}\n]}}\n'.encode()


def _matches_any(name: str, patterns: list[str]) -> bool:
    return any(map(Path(name).match, patterns))


def _has_equal_content(path: Path, content: bytes | None) -> bool:
    return content is not None and files.is_regular_file(path) and path.read_bytes() == content


def _read_run_identity(path: Path) -> str | None:
    """Return the `compute_run_id` of the results file at `path`, or None if it is not one."""
    if not path.is_file():
        return None
    import h5netcdf
    import h5py

    if not h5py.is_hdf5(path):
        return None
    try:
        with h5netcdf.File(path, "r") as file:
            attributes = dict(file.attrs)
    except OSError:
        return "unreadable"
    return compute_run_id(attributes) if str(attributes.get("format")) == RESULTS_FORMAT else None
