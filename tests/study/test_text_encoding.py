"""Labels and file names of any length and characters are stored without loss."""

import json
import os
from importlib import resources

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import gpstudy as gs
from gpstudy.reporting.document import Image
from gpstudy.study.storage.results import load_tree, serialize_tree
from gpstudy.study.storage.text_encoding import to_text_array

NAMES = [
    *("λ" * 200 + "a", "λ" * 200 + "b", "a\tb", "a b", "a\0b", "a\0c", "z\0", "z"),
    *("x/y", "x∕y", "e\u0301", "\u00e9", "<b> ", "x" * 255, "x" * 256, ".", "_."),
    "z: n = 5",  # Also the label of a task of the problem "z".
]
LATIN_1_STEM = os.fsdecode(b"caf\xe9")
TEXTS = st.text(st.sampled_from("aλ \t\0\udce9\u0301😀"), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The results of one problem per name, of which eight are swept, and their file."""
    output_directory = tmp_path_factory.mktemp("names")
    problems = [{"name": name, "n": [5, 6] if index < 8 else 5} for index, name in enumerate(NAMES)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "render_svg", lambda image: b"<svg/>")
        results = gs.run({"claims": "views", "designs": 2, "problems": problems}, output_directory)
    return results, output_directory / "results.nc"


def test_results_load_back_identical(study):
    results, path = study
    xr.testing.assert_identical(gs.load(path), results)


def test_every_task_has_its_own_group(study):
    results = gs.load(study[1])
    stored = [node.attrs["problem"] for node in results["claims/views"].children.values()]
    assert stored == [*np.repeat(np.array(NAMES[:8], object), 2), *NAMES[8:]]


def test_sweep_table_has_every_full_name(study):
    assert set(gs.sweep_table(gs.load(study[1])).problem.tolist()) == set(NAMES)


def test_stored_names_are_within_the_netcdf_limit(study):
    paths = []
    with h5py.File(study[1]) as file:
        file.visit(paths.append)
    assert max(len(name.encode()) for path in paths for name in path.split("/")) == 255


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf_c_reads_every_group(study):
    pytest.importorskip("netCDF4")
    results, path = study
    assert len(xr.load_datatree(path, engine="netcdf4").groups) == len(results.groups)


@given(st.lists(st.builds(str.__mul__, TEXTS, st.sampled_from([1, 300])), min_size=1, unique=True))
def test_any_text_survives_as_a_name_attribute_or_value(tmp_path_factory, texts):
    variables = {f"v{texts[0]}": (f"d{texts[0]}", to_text_array(texts))}
    groups = {f"{text}/{text}": xr.Dataset(variables, attrs={"label": text}) for text in texts}
    path = tmp_path_factory.mktemp("text") / "tree.nc"
    path.write_bytes(serialize_tree(xr.DataTree.from_dict(groups)))
    loaded = load_tree(path)
    assert list(loaded.children) == texts
    for text in texts:
        group = loaded.children[text].children[text]
        assert group.attrs == {"label": text}
        assert group.variables[f"v{texts[0]}"].dims == (f"d{texts[0]}",)
        assert group.variables[f"v{texts[0]}"].values.tolist() == texts


def test_study_of_files_with_latin_1_names_is_stored_and_reported(tmp_path):
    table, model = tmp_path / f"{LATIN_1_STEM}.csv", tmp_path / f"{LATIN_1_STEM}.py"
    try:
        table.write_text("x,y\n" + "".join(f"{row},{row % 3}\n" for row in range(20)))
    except OSError:
        pytest.skip("this file system accepts only UTF-8 names")
    model.write_text((resources.files("gpstudy_models") / "spectral.py").read_text())
    problem = {"data": str(table), "y": "y", "n": [8, 10], "lengthscale": 3, "rho": 1, "sigma": 1}
    settings = {"claims": "equivalence", "models": str(model), "designs": 2, "problems": [problem]}
    results = gs.run(settings, tmp_path / "out")
    loaded = gs.load(tmp_path / "out")
    xr.testing.assert_identical(loaded, results)
    assert json.loads(loaded.attrs["study"])["problems"][0]["data"] == table.name
    assert set(gs.sweep_table(loaded).problem) == {r"caf\udce9"}
    assert r"caf\udce9.csv" in (tmp_path / "out/report.html").read_text()
