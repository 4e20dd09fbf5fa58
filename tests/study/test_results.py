import json
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr

import gpstudy as gs
from gpstudy.reporting.document import Image
from gpstudy.simulation.draws.traces import escape_node_name
from gpstudy.study.storage.results import load_tree, serialize_tree

SWEEP = {
    "claims": ["expected-risk", "equivalence"],
    "models": "spectral",
    "designs": 2,
    "problems": [
        {
            "name": "s2/r2",
            "kernel": ["rbf", "matern12"],
            "n": [8, 12],
            "lam": [0.1, 1],
            "claims": ["expected-risk"],
        },
        {"name": "a/b", "kernel": "rbf", "n": [8, 12], "claims": ["equivalence"]},
    ],
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("results")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "render_svg", lambda image: b"<svg/>")
        gs.run(SWEEP, output_directory)
    return output_directory


def test_plain_xarray_and_arviz_read_the_file(output_directory):
    with xr.open_datatree(output_directory / "results.nc") as results:
        assert results.attrs["format_version"] == 1
        assert results.attrs["verdict"] == "pass"
        assert "pymc" in json.loads(results.attrs["versions"])
        assert "def build" in results["models"]["source"].sel(model="spectral").item()
        assert results["claims/expected-risk/s2∕r2: rbf, n = 8"]["loss"].dims == (
            "replicate",
            "lam",
        )
        assert az.rhat(results["traces/a∕b: n = 8, spectral"])["f"].max() < 1.05
        assert results["checks"]["level"].sum() <= 1e-3


def test_sweep_has_labelled_dimensions(output_directory):
    results = gs.load(output_directory)
    sweep = results["sweeps/expected-risk/s2∕r2"].to_dataset()
    assert sweep.estimate.dims == ("kernel", "n", "lam")
    task_numbers = results["claims/expected-risk/s2∕r2: matern12, n = 12"]
    assert sweep.estimate.sel(kernel="matern12", n=12, lam=1) == task_numbers["estimate"].sel(lam=1)
    assert (sweep.verdict == "pass").all()


def test_stored_study_reproduces_its_draws_when_tasks_are_added(output_directory):
    results = gs.load(output_directory)
    study = json.loads(results.attrs["study"])
    for problem in study["problems"]:
        problem["n"].insert(0, 5)
        problem["claims"].insert(0, "views")
    larger = gs.run(study | {"claims": ["views", *study["claims"]]})
    for node in [*results["claims"].leaves, *results["traces"].leaves]:
        assert node.to_dataset().equals(larger[node.path].to_dataset())


def test_special_names_and_attributes_round_trip(tmp_path):
    attributes = {"none": None, "flag": True, "table": {"a": [1]}, "text": "json:1"}
    tree = xr.DataTree(
        xr.Dataset({escape_node_name("s2/r2"): ("i", [1.0], {"unit": None})}, attrs=attributes)
    )
    (tmp_path / "tree.nc").write_bytes(serialize_tree(tree))
    assert load_tree(tmp_path / "tree.nc").identical(tree)


def test_corrupt_foreign_or_newer_file_is_refused(output_directory, tmp_path):
    valid_content = (output_directory / "results.nc").read_bytes()
    # xarray takes seconds to write the other groups.
    newer = load_tree(output_directory / "results.nc").to_dataset()
    newer.attrs["format_version"] = 2
    for content, message in [
        (valid_content[: len(valid_content) // 2], "cut short"),
        (b"x,y\n1,2\n", "not netCDF"),
        (xr.Dataset({"a": 1}).to_netcdf(engine="h5netcdf"), "does not hold gpstudy results"),
        (newer.to_netcdf(engine="h5netcdf"), "format 2.*upgrade"),
    ]:
        (tmp_path / "bad.nc").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            gs.load(tmp_path / "bad.nc")


def test_format_1_file_loads_completely():
    # Never regenerate this file: it stands for the results that users have stored.
    results = gs.load(Path(__file__).parents[1] / "data" / "format-1.nc")
    assert results.attrs["format_version"] == 1
    risk = results["claims/expected-risk/Tiny"]
    np.testing.assert_allclose(risk["loss"].mean("replicate"), risk["estimate"])
    assert results["traces/Tiny, spectral/posterior"]["f"].shape == (2, 200, 4)
    assert {"equivalence-1", "expected-risk-1", "calibration-1", "sampling-1"} <= gs.report(
        results
    ).figures().keys()
