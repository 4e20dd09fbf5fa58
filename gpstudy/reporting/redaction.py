"""Removing directory names from text that is stored in results, which users share."""

import re
from collections.abc import Iterable
from pathlib import Path

_ELIDED = "…/"
_ROOT = r"(?:file://)?(?:/|[A-Za-z]:[/\\]|\\\\\\\\|\\\\(?=\w+\\\w))"
# An opening quote with any prefix, then an absolute path up to its last separator.
_QUOTED = re.compile(rf"""(?<![\w"')\]])([rRbBfF]{{0,2}}(["'])){_ROOT}(?:(?!\2).)+[/\\]""")
# A directory name may contain spaces between words, if another separator follows.
_DIRECTORY = r"""[^\s/\\"]+(?: [\w(][^\s/\\"]*){0,3}?[/\\]+"""
_BARE = re.compile(rf"(?<![^\s=(\[<,'\"`]){_ROOT}(?:{_DIRECTORY})+")


def redact_source_paths(source: str, directories: Iterable[Path] = ()) -> str:
    """Replace with "…" the directories of quoted absolute paths in `source`, and `directories`."""
    source = _QUOTED.sub(rf"\1{_ELIDED}", source)
    known = [directory for directory in [*directories, Path.cwd(), Path.home()] if directory.name]
    for directory in sorted(map(str, known), key=len, reverse=True):
        subdirectories = r"(?:[/\\][^\s/\\'\"]+(?=[/\\]))*"
        source = re.sub(
            rf"(?<![\w…)\]]){re.escape(directory)}(?![\w.-]){subdirectories}", "…", source
        )
    return source


def redact_paths(message: str, directories: Iterable[Path] = ()) -> str:
    """Redact `message` as `redact_source_paths` does, and its unquoted absolute paths too."""
    return _BARE.sub(_ELIDED, redact_source_paths(message, directories))


def redact_argument_paths(arguments: list[str], paths: Iterable[Path | None]) -> list[str]:
    """Return `arguments`, with each of `paths` reduced to its last component."""
    known_paths = {path for path in paths if path and path.name}
    redacted = []
    for argument in arguments:
        option, equals, value = argument.partition("=")
        if Path(argument) in known_paths:
            redacted.append(Path(argument).name)
        elif equals and Path(value) in known_paths:
            redacted.append(f"{option}={Path(value).name}")
        else:
            redacted.append(argument)
    return redacted
