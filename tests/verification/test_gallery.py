import pytest
from gallery import MODELS

import gpstudy as gs

# The named kernel of some descriptions, and a phrase of their text.
DESCRIPTIONS = {
    "length_per_input": ("rbf", "length `ell`, ρ = 2, σ = 0.3"),
    "mean_function": ("matern32", "The mean is `slope`·X[:, 0] + `level`"),
    "error_bars": ("matern32", "σ = (0.2 to 0.8)"),
    "hsgp": ("matern52", "HSGP with m = 150 and c = 3"),
    "inducing_points": ("rbf", "σ = `sigma`, so"),
    "marginal_kronecker": ("rbf", "length [1, 3]"),
    "poisson": ("matern12", "prior alone"),
    "periodic": (None, "Periodic with length 0.5·`ell` and period 6.3"),
    "random_walk": (None, "(1) a constant, ρ = 0.5; (2) a random walk, ρ = 0.5"),
    "two_outputs": (None, "a covariance between outputs on X[:, 1] that is a function of `W`"),
}


@pytest.mark.parametrize("name", MODELS)
def test_correct_model_passes_and_gets_no_warning(name):
    model, intended, options = MODELS[name].build(False)
    result = gs.verify(model, intended, **options)
    expected = {
        part: "pass" if part in MODELS[name].checked else "not checked" for part in result.parts
    }
    assert result.verdict == "pass", result
    assert result.method == "exact", result
    assert result.parts == expected, result
    description = gs.describe(model, result.problem.X)
    assert description.warnings == []
    if name in DESCRIPTIONS:
        kernel, phrase = DESCRIPTIONS[name]
        assert description.kernel == kernel, description
        assert phrase in description.text
        assert ("The mean" in description.text) == (name == "mean_function")


@pytest.mark.parametrize("name", MODELS)
def test_faulty_model_fails_with_expected_cause(name):
    entry = MODELS[name]
    model, intended, options = entry.build(True)
    result = gs.verify(model, intended, **options)
    assert result.verdict == "fail", result
    assert result.differs == entry.differs, result
    assert result.cause == entry.cause, result
    assert entry.phrase in result.diagnosis
