"""`verify` and `describe` on an ordinary script."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

SOURCE = (Path(__file__).parents[2] / "examples" / "marginal_script.py").read_text()


def test_verify_uses_problem_defined_in_script(cli):
    Path("right.py").write_text(SOURCE.replace("eta * pm", "eta**2 * pm"))
    Path("wrong.py").write_text(SOURCE)
    output = json.loads(cli("verify", "right.py", "--json").out)
    assert output["verdict"] == "pass"
    assert output["parts"]["likelihood"] == "pass"
    assert output["parts"]["posterior"] == "not checked"
    assert output["requested"] == ["likelihood"]
    assert output["reasons"]["posterior"] == "no-function-variable"
    result = cli("verify", "wrong.py", "--out", "page")
    assert result.status == 1
    assert "`eta` enters unsquared" in result.out
    assert "The likelihood: fail" in Path("page/report.html").read_text()


def test_script_without_problem_is_refused(cli):
    Path("script.py").write_text(SOURCE.replace("def problem", "def other"))
    Path("data.csv").write_text("x,y\n1,2\n2,3\n3,5\n")
    for options in ([], ["--data", "data.csv", "--y", "y"]):
        result = cli("verify", "script.py", *options)
        assert result.status == 2
        assert "define problem" in result.err
    assert "a trace needs" in cli("verify", "latent", "--trace", "trace.nc").err


def test_verify_checks_script_and_trace_separately(cli):
    source = SOURCE.replace("eta * pm", "eta**2 * pm").replace("pm.Gamma", "2.0 or pm.Gamma")
    source = source.replace('pm.HalfNormal("eta", 5)', "3.0").replace("ell, eta, sigma)", "sigma)")
    Path("script.py").write_text(source)
    draws = xr.Dataset(
        {"sigma": (("chain", "draw"), np.random.default_rng(0).gamma(9, size=(2, 200)))}
    )
    xr.DataTree.from_dict({"posterior": draws}).to_netcdf("trace.nc")
    output = json.loads(cli("verify", "script.py", "--trace", "trace.nc", "--json").out)
    assert output["parts"]["likelihood"] == "pass"
    assert output["parts"]["trace"] == "fail"


def test_describe_prints_kernel_of_script_or_built_in_model(cli):
    Path("script.py").write_text(SOURCE)
    output = json.loads(cli("describe", "script.py", "--at", "eta=4", "--json").out)
    assert output["kernel"] == "matern52"
    assert output["rho"] == pytest.approx(2)
    assert "Matérn 3/2 with length 0.2, ρ = 1.3, σ = 0.3" in cli("describe", "latent").out
    assert cli("describe", "script.py", "--at", "eta").status == 2


@pytest.mark.parametrize(
    "options", [["--kernel", "linear", "--lengthscale", "2"], ["--kernel-param", "alpha=3"]]
)
def test_parameter_that_the_kernel_lacks_is_refused(cli, options):
    assert cli("verify", "spectral", *options).status == 2
