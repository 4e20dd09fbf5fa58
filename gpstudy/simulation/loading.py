"""Model files: reading one with the local modules that it imports, and building its model."""

import ast
import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from gpstudy.core.errors import InputError

if TYPE_CHECKING:
    from gpstudy.maths.problem import Problem

# Each file's path relative to the model's directory, and its content.
type LocalModules = tuple[tuple[str, bytes], ...]

_MODELS_PACKAGE = "gpstudy_models"
_NEVER_LOCAL = {"gpstudy", _MODELS_PACKAGE, *sys.stdlib_module_names}


def list_built_in_models() -> list[str]:
    """Return the names of the models that ship with gpstudy."""
    names = (entry.name for entry in resources.files(_MODELS_PACKAGE).iterdir())
    return sorted(name[:-3] for name in names if name.endswith(".py") and name[0] != "_")


@dataclass(frozen=True)
class ModelFile:
    """The source of a model. Workers receive the source, so they need no shared file system."""

    name: str
    source: str
    path: str
    local_modules: LocalModules = ()

    @classmethod
    def find(cls, model: "str | os.PathLike[str] | ModelFile") -> "ModelFile":
        """Read a built-in model by its name, or a user's by its path."""
        if isinstance(model, ModelFile):
            return model
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a name or a path, not a {type(model).__name__}")
        if model in list_built_in_models():
            entry = resources.files(_MODELS_PACKAGE) / f"{model}.py"
            return cls(str(model), entry.read_text("utf-8"), str(entry))
        path = Path(model)
        if not path.is_file():
            raise InputError(
                f"model {str(model)!r} is neither a file nor one of "
                f"{', '.join(list_built_in_models())}"
            )
        try:
            source, resolved_path = path.read_text("utf-8-sig"), path.resolve()
            local_modules = _read_local_modules(source, resolved_path.parent)
            return cls(path.stem, source, str(resolved_path), local_modules)
        except (OSError, UnicodeError) as error:
            raise InputError(f"model {path} cannot be read as Python source: {error}") from None

    @cached_property
    def is_built_in(self) -> bool:
        """Whether this is the code that ships with gpstudy, which reads no files."""
        if self.name not in list_built_in_models() or self.local_modules:
            return False
        return self.source == ModelFile.find(self.name).source

    @property
    def directory(self) -> Path:
        return Path(self.path).parent

    def copy_unloaded(self) -> "ModelFile":
        """Return a copy that executes the source again, and so shares no module state."""
        return replace(self)

    @cached_property
    def module(self) -> ModuleType:
        """The value of `script`, after a check that it defines `build`."""
        if not callable(getattr(self.script, "build", None)):
            raise InputError(f"{self._file_name} defines no function build(problem)")
        return self.script

    @cached_property
    def script(self) -> ModuleType:
        """The module that results from executing the source once."""
        if not self.is_built_in:
            _unload_local_modules()
        module = ModuleType(f"_gpstudy_model_{self.name}")
        module.__file__ = self.path
        # Dataclasses look their module up by name.
        sys.modules[module.__name__] = module
        with self.wrap_user_code():
            exec(compile(self.source, self.path, "exec"), module.__dict__)
        return module

    @property
    def accepts_test_inputs(self) -> bool:
        """Whether `build` takes X_test."""
        return "X_test" in inspect.signature(self.module.build).parameters

    def build(self, problem: "Problem", X_test: Any = None, **options: Any) -> Any:
        """Build the `pm.Model` for `problem`, with `f_test` at `X_test` if that is given."""
        import pymc as pm
        import pytensor

        if X_test is not None:
            if not self.accepts_test_inputs:
                raise InputError(
                    f"X_test was given, but build in {self._file_name} does not take it"
                )
            options["X_test"] = problem.validate_inputs(X_test)
        module = self.module
        # Without this, each .eval() inside build waits a second or more for Numba.
        with (
            self.wrap_user_code(),
            pytensor.config.change_flags(mode="FAST_COMPILE", floatX="float64"),
        ):
            model = module.build(problem, **options)
        if not isinstance(model, pm.Model):
            raise InputError(
                f"build in {self._file_name} must return a pm.Model, not {type(model).__name__}"
            )
        return model

    def get_definition(self, name: str) -> Any:
        """Return the file's global `name`. A function is wrapped in `wrap_user_code`."""
        if not hasattr(self.script, name):
            raise InputError(f"{self._file_name} does not define {name}")
        value = getattr(self.script, name)
        # Kernels of scikit-learn and PyMC have `diag`, and must keep their type.
        is_function = callable(value) and not hasattr(value, "diag")
        return self.wrap_user_code()(value) if is_function else value

    @property
    def _file_name(self) -> str:
        return Path(self.path).name

    @contextlib.contextmanager
    def wrap_user_code(self) -> Iterator[None]:
        """Enable the file's local imports, and raise its errors as `InputError` with a line."""
        try:
            with _enable_local_imports(self.local_modules, self.directory):
                yield
        except (Exception, SystemExit) as error:
            if self.is_built_in:
                raise  # Anything but an InputError is an internal error.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self.path]
            message = str(error).strip().split("\n")[0]
            if isinstance(error, SyntaxError) and error.filename == self.path:
                lines, message = [error.lineno], error.msg
            location = f"{self._file_name}, line {lines[-1]}" if lines else self._file_name
            prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"{location}: {prefix}{message}") from error


def _read_local_modules(source: str, directory: Path) -> LocalModules:
    """Read the files in `directory` that `source` imports transitively, with whole packages."""
    PathFinder.invalidate_caches()  # A file may be newer than the cached directory listing.
    contents, visited = dict[str, bytes](), set(_NEVER_LOCAL)
    pending: list[str | bytes] = [source]
    while pending:
        for name in _list_imported_names(pending.pop()) - visited:
            visited.add(name)
            for file in _find_source_files(name, directory):
                contents[file.relative_to(directory).as_posix()] = content = file.read_bytes()
                pending.append(content)
    return tuple(sorted(contents.items()))


@contextlib.contextmanager
def _enable_local_imports(local_modules: LocalModules, directory: Path) -> Iterator[None]:
    """Serve imports from `local_modules`, regardless of the current content of `directory`."""
    importer = _LocalImporter(dict(local_modules), directory)
    sys.meta_path.insert(0, importer)
    sys.path.append(str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        sys.meta_path.remove(importer)


def _unload_local_modules() -> None:
    """Unload earlier models' local modules, which may be stale or have conflicting names."""
    for name in _LocalImporter.imported_names:
        sys.modules.pop(name, None)
    _LocalImporter.imported_names.clear()


def _list_imported_names(source: str | bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()  # Executing the source reports the error, with its line number.
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return {name.partition(".")[0] for name in names}


def _find_source_files(name: str, directory: Path) -> list[Path]:
    """Return the files of the module `name` in `directory`, unless `sys.path` shadows it."""
    spec = PathFinder.find_spec(name, [*sys.path, str(directory)])
    locations = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    for candidate in (directory / name, directory / f"{name}.py"):
        if any(Path(location).resolve() == candidate.resolve() for location in locations):
            return [file for file in [candidate, *candidate.rglob("*.py")] if file.is_file()]
    return []


class _LocalImporter(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports modules from the in-memory `files`, as if they were in `directory`."""

    imported_names: ClassVar[set[str]] = set()

    def __init__(self, files: dict[str, bytes], directory: Path) -> None:
        self._contents, self._directory = files, directory

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        stem = fullname.replace(".", "/")
        if path is None and not self._contains_module(stem) and stem not in _NEVER_LOCAL:
            # A dynamic import, which `_read_local_modules` cannot find. Read its files now.
            for file in _find_source_files(stem, self._directory):
                self._contents[file.relative_to(self._directory).as_posix()] = file.read_bytes()
        if not self._contains_module(stem):
            return None
        self.imported_names.add(fullname)
        return spec_from_loader(fullname, self)

    def _contains_module(self, stem: str) -> bool:
        return any(file.startswith((f"{stem}/", f"{stem}.py")) for file in self._contents)

    def get_filename(self, fullname: str) -> str:
        stem = fullname.replace(".", "/")
        is_module = f"{stem}.py" in self._contents
        return str(self._directory / (f"{stem}.py" if is_module else f"{stem}/__init__.py"))

    def get_data(self, path: str) -> bytes:
        # A package need not have an __init__.py.
        return self._contents.get(Path(path).relative_to(self._directory).as_posix(), b"")
