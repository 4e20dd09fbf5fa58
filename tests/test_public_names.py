"""Every public function documents its parameters, and has an example that runs."""

import doctest
import inspect
import re

import pytest

import gpstudy as gs

PUBLIC_CALLABLES = {name: getattr(gs, name) for name in gs.__all__ if callable(getattr(gs, name))}
PUBLIC_CALLABLES["testing.assert_equivalent"] = gs.testing.assert_equivalent
# Result and exception types, which users receive and never construct.
RESULT_TYPES = {
    "BiasVariance",
    "Bracket",
    "BracketTooWide",
    "Description",
    "InputError",
    "Marginals",
    "NoReference",
    "Part",
    "Plan",
    "Population",
    "RateExponents",
    "Reason",
    "Report",
    "SphereSpectrum",
    "Table",
    "TunedBound",
    "Verification",
}


@pytest.mark.parametrize("name", sorted(PUBLIC_CALLABLES.keys() - RESULT_TYPES))
def test_docstring_describes_every_parameter(name):
    function = PUBLIC_CALLABLES[name]
    section = inspect.getdoc(function).partition("Parameters\n---")[2].partition("Examples\n")[0]
    parameters = inspect.signature(function).parameters
    assert [p for p in parameters if not re.search(rf"^(\S+, )*\**{p}\b", section, re.M)] == []


@pytest.mark.parametrize("name", sorted(PUBLIC_CALLABLES.keys() - RESULT_TYPES))
def test_docstring_example_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = PUBLIC_CALLABLES[name]
    namespace = dict(vars(inspect.getmodule(function)))
    (example,) = doctest.DocTestFinder(recurse=False).find(function, globs=namespace)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0
