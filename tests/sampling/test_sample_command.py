"""`gpstudy sample` writes a trace and a page, and its exit status reflects any warning."""

from pathlib import Path

import pytest
import xarray as xr

from gpstudy.sampling import commands

SCRIPT = """
import pymc as pm

with pm.Model() as model:
    pm.Normal("y", pm.Normal("f"), observed=1.0)
"""


@pytest.fixture(autouse=True)
def _write_script(tmp_path, monkeypatch, stub_svg_rendering):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)


def test_command_writes_the_trace_and_the_page(cli):
    result = cli("sample", "script.py", "--draws", "100", "--chains", "2", "--out", "output")
    assert result.status == 0, result.err
    with xr.open_datatree("output/trace.nc") as trace:
        assert trace.attrs["method"] == "collapsed"
        assert trace["posterior"]["f"].shape == (2, 100)
    assert "integrated out exactly: f" in Path("output/report.html").read_text("utf-8")


def test_warning_gives_exit_status_3(cli, monkeypatch):
    sample_model = commands.sample_model

    def sample_with_warning(*arguments):
        trace = sample_model(*arguments)
        trace.attrs["warning"] = "3 transitions diverged"
        return trace

    monkeypatch.setattr(commands, "sample_model", sample_with_warning)
    result = cli("sample", "script.py", "--draws", "100")
    assert result.status == 3
    assert "3 transitions diverged" in result.out


def test_script_without_a_model_is_refused(cli):
    Path("script.py").write_text("model = 1")
    assert "must define a pm.Model named model" in cli("sample", "script.py").err
