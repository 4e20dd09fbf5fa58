import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process.kernels import RBF, DotProduct, ExpSineSquared, Matern, WhiteKernel

import gpstudy as gs

VALID_ARGUMENTS = {
    "X": [0.0, 1.0, 2.0],
    "kernel": RBF(1.0),
    "rho": 1.5,
    "sigma": 0.3,
    "y": [1.0, 2.0, 3.0],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("X", [0, np.nan, 1]),
        ("X", [0, np.inf, 1]),
        ("X", []),
        ("X", ["a", "b", "c"]),
        ("X", np.zeros((3, 1, 1))),
        ("y", [1, 2]),
        ("y", [1, np.nan, 2]),
        ("rho", 0),
        ("rho", None),
        ("sigma", -1),
        ("sigma", [1, 2]),
        ("kernel", "rbf"),
        ("kernel", RBF),
        ("kernel", RBF([1.0, 2.0])),
        ("kernel", lambda A, B: np.ones(3)),
    ],
)
def test_error_for_invalid_argument_names_it(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        gs.Problem(**VALID_ARGUMENTS | {name: value})


@pytest.mark.parametrize("kernel", [WhiteKernel(), 2 * (RBF() + WhiteKernel()) ** 2])
def test_noise_in_the_kernel_is_refused(kernel):
    with pytest.raises(ValueError, match="noise belongs in sigma"):
        gs.Problem(**VALID_ARGUMENTS | {"kernel": kernel})


def test_asymmetric_kernel_is_refused():
    with pytest.raises(ValueError, match="not symmetric"):
        gs.Problem(**VALID_ARGUMENTS | {"kernel": lambda A, B: np.exp(A - 2 * B.T)})


def test_indefinite_kernel_is_refused_with_its_eigenvalue():
    with pytest.raises(ValueError, match=r"eigenvalue -1$"):
        gs.Problem([0, 1], lambda A, B: np.where(A == B.T, 1.0, 2.0), 1, 1)


def test_indefiniteness_beyond_the_probed_rows_is_found_when_K_is_formed():
    X = np.append(np.zeros(300), 1)
    problem = gs.Problem(X, lambda A, B: np.where(A == B.T, 1.0, 1.0001), 1, 1)
    with pytest.raises(ValueError, match="positive semi-definite"):
        gs.learning_curve(problem, [0.0])


def test_indefinite_periodic_kernel_in_two_dimensions_is_refused():
    with pytest.raises(ValueError, match="positive semi-definite"):
        gs.Problem(np.random.default_rng(0).uniform(size=(50, 2)), ExpSineSquared(1, 0.3), 1, 1)


@pytest.mark.parametrize("offset", [1.7e9, 1.7e12])
def test_offset_leaves_a_stationary_kernel_unchanged(offset):
    X, kernel = np.arange(5.0), 2 * Matern(3, nu=1.5)
    np.testing.assert_allclose(gs.Problem(X + offset, kernel, 1, 1).K, kernel(X[:, None]), 1e-15)


def test_inputs_of_dot_product_kernel_are_not_centred():
    X, kernel = np.arange(3.0, 400.0)[:, None], RBF(5) + DotProduct()
    np.testing.assert_allclose(gs.Problem(X, kernel, 1, 1).K, kernel(X), 1e-14)


def test_frame_of_test_inputs_is_matched_by_name():
    frame = pd.DataFrame({"a": [0.0, 1, 2], "b": [5.0, 3, 1]})
    problem = gs.Problem(frame, RBF([1, 2]), 1, 0.3, [1, 2, 3])
    np.testing.assert_allclose(gs.krr(problem, X_test=frame[["b", "a"]]), gs.krr(problem))
    with pytest.raises(ValueError, match="X_test lacks the column 'b'"):
        gs.krr(problem, X_test=frame[["a"]])


def test_problem_copies_its_arguments_and_is_immutable():
    X, kernel = np.arange(3.0), RBF(1.0)
    problem = gs.Problem(X, kernel, 1, 1)
    X[0], kernel.length_scale = 9, 5
    assert problem.K[0, 1] == pytest.approx(np.exp(-0.5))
    with pytest.raises(AttributeError, match="replace"):
        problem.sigma = 2


def test_error_above_dense_limit_suggests_rtol():
    problem = gs.Problem(np.linspace(0, 1, 200_000), RBF(), 1, 1)
    for call in (gs.expected_risk, gs.simulate_risk, lambda p: gs.learning_curve(p, [0.5])):
        with pytest.raises(ValueError, match=r"limited to 12,000.*rtol"):
            call(problem)


@pytest.mark.parametrize("n", [30, 200])
def test_spectrum_reconstructs_gram_matrix_without_overwriting_it(n, monkeypatch):
    monkeypatch.setattr("gpstudy.maths.spectrum._MIN_IN_PLACE_ROWS", 100)
    X, kernel = np.linspace(0, 1, n)[:, None], Matern(0.2, nu=0.5)
    problem = gs.Problem(X, kernel, 1, 1)
    mu, U = problem.spectrum.values, problem.spectrum.vectors
    rounding = n * np.finfo(float).eps * mu[0]
    assert (np.diff(mu) <= 0).all()
    np.testing.assert_allclose((U * mu) @ U.T, kernel(X), rtol=0, atol=rounding)
    np.testing.assert_allclose(problem.K, kernel(X), rtol=0, atol=rounding)
