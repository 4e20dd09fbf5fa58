"""Model files that import the modules in their directory."""

import pickle
import shutil

import pytest

import gpstudy as gs
from gpstudy.simulation.loading import ModelFile

MODEL = """
import json, numpy
from parts import scale

def build(problem):
    import late
    raise RuntimeError(f"{scale.VALUE} {late.VALUE}")
"""


def write_model(directory, value):
    files = {
        "model.py": MODEL,
        "parts/scale.py": "from . import inner\nVALUE = inner.VALUE",
        "parts/inner.py": "from base import VALUE",
        "base.py": f"VALUE = {value}",
        "late.py": f"VALUE = {value + 1}",
        "unused.py": "",
        "json.py": "raise SystemExit",
        "numpy/notes.py": "",
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return ModelFile.find(directory / "model.py")


def test_only_imported_local_modules_are_read(tmp_path):
    names = [name for name, _ in write_model(tmp_path, 1).local_modules]
    assert names == ["base.py", "late.py", "parts/inner.py", "parts/scale.py"]


def test_local_modules_are_pickled_with_model(tmp_path, problem):
    pickled = pickle.dumps(write_model(tmp_path / "home", 1))
    shutil.rmtree(tmp_path / "home")
    with pytest.raises(ValueError, match=r"RuntimeError: 1 2$"):
        pickle.loads(pickled).build(problem)


def test_local_modules_are_reloaded_after_edit_or_directory_change(tmp_path, problem):
    for directory, value in [("a", 1), ("b", 3), ("a", 5)]:
        with pytest.raises(ValueError, match=f"RuntimeError: {value} {value + 1}$"):
            write_model(tmp_path / directory, value).build(problem)


def test_syntax_error_in_local_module_names_file_and_line(tmp_path, problem):
    write_model(tmp_path, 1)
    (tmp_path / "base.py").write_text("VALUE = = 1")
    with pytest.raises(ValueError, match=r"^model.py, line 3: SyntaxError: .*base.py, line 1"):
        gs.verify(tmp_path / "model.py", problem)


def test_dynamically_imported_module_is_reloaded_after_edit(tmp_path):
    (tmp_path / "model.py").write_text("VALUE = __import__('com' + 'puted').VALUE\nbuild = print")
    for value in (1, 2):
        (tmp_path / "computed.py").write_text(f"VALUE = {value}")
        assert value == ModelFile.find(tmp_path / "model.py").module.VALUE
