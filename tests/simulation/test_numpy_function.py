"""`NumpyFunction` against `pm.compile`, with and without batch axes."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpstudy.simulation.graph.numpy_function import NumpyFunction

INDEX = np.array([2, 0, 0, 1])
MATRIX = np.arange(12.0).reshape(4, 3) / 10


def build_elementwise(A, v):
    return [
        pt.clip(A, -0.5, v[0] ** 2) + pt.softplus(40 * v) * pt.sigmoid(v),
        pt.switch(A > 0, A, v) + pt.switch(pt.ge(A**2, 0), v, 0) + pt.add(A, v, 1),
        pt.gammaln(1 + A**2) + pt.erf(v) + pt.ones_like(A) * (v > 0).astype("int8"),
    ]


def build_shapes(A, v):
    return [
        A.T.ravel()[:, None],
        pt.concatenate([A, v[None], MATRIX]),
        pt.stack([A[0, 1], v[2], 1.0]),
        pt.alloc(v, 2, A.shape[0]) + pt.specify_shape(A, (3, 3))[::2],
        pt.diag(v) + pt.diagonal(A) + pt.eye(A.shape[0]),
        pt.cumsum(A, axis=0) + A.sum(axis=1) + A.max() + v.prod(),
    ]


def build_indexing(A, v):
    return [
        v[INDEX] + A[INDEX, INDEX[::-1]] + A[1, INDEX],
        A[:, INDEX].T + A[np.array([True, False, True])].sum(),
        pt.set_subtensor(A[1:], v) + pt.inc_subtensor(A[:, 0], 2.0),
        pt.inc_subtensor(v[INDEX], A[0, 0] * MATRIX[:, 0]),
        A[pt.argmax(v)],
    ]


def build_linear_algebra(A, v):
    K = A @ A.T + pt.eye(3)
    root = pt.linalg.cholesky(K)
    return [
        pt.concatenate([A @ v, v @ A, MATRIX @ v, pt.outer(v, v) @ MATRIX[0]]),
        pt.linalg.solve_triangular(root, v, lower=True) + pt.linalg.solve(K, pt.outer(v, A[0])),
        pt.linalg.cho_solve((root, True), v) + pt.linalg.eigh(K)[0],
        pt.linalg.cholesky(K, lower=False) + pt.linalg.kron(A, A)[:3, :3],
        pt.linalg.cholesky(A + A.T + 3 * pt.eye(3)),
    ]


def build_densities(A, v):
    logp = pm.logp(pm.MvNormal.dist(A[0], A @ A.T + pt.eye(3)), v)
    return [logp, *pytensor.grad(logp, [A, v]), pm.logp(pm.Normal.dist(0, A[0, 0]), v)]


def build_control_flow(A, v):
    states = pytensor.scan(
        lambda row, state: row + state / 2, sequences=A, outputs_info=v, return_updates=False
    )
    return [states, pytensor.ifelse(v[0] > 0, A[0], v)]


@pytest.mark.parametrize(
    "build_outputs",
    [
        build_elementwise,
        build_shapes,
        build_indexing,
        build_linear_algebra,
        build_densities,
        build_control_flow,
    ],
)
def test_values_match_pymc_for_each_combination_of_batch_axes(build_outputs):
    A, v, rng = pt.dmatrix(), pt.dvector(), np.random.default_rng(0)
    outputs = build_outputs(A, v)
    with pytensor.config.change_flags(cxx=""):
        reference = pm.compile([A, v], outputs, mode="FAST_COMPILE")
    function = NumpyFunction([v], outputs, fixed=[A])
    for A_shape, v_shape in [((), ()), ((4,), ()), ((), (3,)), ((3,), (3,)), ((4, 1), (1, 3))]:
        matrices, vectors = rng.normal(size=(*A_shape, 3, 3)), rng.normal(size=(*v_shape, 3))
        results, shape = function(matrices, vectors), np.broadcast_shapes(A_shape, v_shape)
        for index in np.ndindex(shape):
            expected_values = reference(
                np.broadcast_to(matrices, (*shape, 3, 3))[index],
                np.broadcast_to(vectors, (*shape, 3))[index],
            )
            for result, expected in zip(results, expected_values, strict=True):
                actual = np.broadcast_to(result, shape + expected.shape)[index]
                assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)


def test_reused_buffers_leave_arguments_constants_and_outputs_intact():
    a, x = (pt.tensor(shape=(5000,)) for _ in range(2))
    constant, fixed = pt.exp(np.zeros(5000)) + 1, 2 * a + 1
    shifted = x + 1
    function = NumpyFunction([x], [shifted, (shifted * fixed + constant) * 2], fixed=[a])
    ones = np.ones(5000)
    call = function.bind(ones)
    for _ in range(2):
        assert_array_equal(call(ones), [2 * ones, 16 * ones])
    assert_array_equal(ones, 1)


def test_runtime_broadcasting_is_refused_as_in_pytensor():
    x, y = pt.dvector(), pt.dvector()
    with pytest.raises(ValueError, match="Runtime broadcasting"):
        NumpyFunction([x, y], [x + y])(np.ones(1), np.ones(3))


def test_reciprocal_of_an_integer_is_not_truncated():
    # The first use prepares the op, which all nodes share, for floats.
    for x, value in [(pt.dscalar(), 4.0), (pt.lscalar(), 4)]:
        assert NumpyFunction([x], [pt.reciprocal(x)])(value) == [0.25]
