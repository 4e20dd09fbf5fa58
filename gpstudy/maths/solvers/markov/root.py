"""A lower triangular root of K, K = LLᵀ, that is never formed: Lᵢⱼ = (Aᵢ ⋯ Aⱼ₊₁ cⱼ)₀.

`loadings` holds cⱼ, which is what the j-th innovation adds to the state. Points are in order along
the line, and each function fills its last argument.
"""

import math

from gpstudy.core.validation import Array
from gpstudy.maths.solvers.markov.compiling import (
    allocate_stack,
    carray,
    compile_inline,
    compile_recursion,
)
from gpstudy.maths.solvers.markov.steps import (
    Process,
    apply_transition,
    apply_transposed,
    clear_matrix,
    set_noise,
    set_transition,
)


@compile_inline
def factor_cholesky(process: Process, Q: Array) -> None:
    """Overwrite Q with its lower Cholesky factor. A pivot below rounding gives a zero column."""
    for j in range(len(process.stationary)):
        diagonal = Q[j, j]
        for i in range(j, len(process.stationary)):
            for k in range(j):
                Q[i, j] -= Q[i, k] * Q[j, k]
        scale = 1 / math.sqrt(Q[j, j]) if Q[j, j] > max(1e-15 * diagonal, 1e-290) else 0.0
        for i in range(len(process.stationary)):
            Q[i, j] = Q[i, j] * scale if i >= j else 0.0


@compile_inline
def rotate_into_root(process: Process, L: Array, v: Array) -> None:
    """Update the lower triangular L to a root of LLᵀ + vvᵀ by Givens rotations, overwriting v."""
    for j in range(len(process.stationary)):
        length = math.sqrt(L[j, j] * L[j, j] + v[j] * v[j])
        if length > 1e-145:
            cosine, sine = L[j, j] / length, v[j] / length
            L[j, j] = length
            for i in range(j + 1, len(process.stationary)):
                previous = L[i, j]
                L[i, j] = cosine * previous + sine * v[i]
                v[i] = cosine * v[i] - sine * previous


@compile_recursion
def run_square_root_filter(process: Process, gaps: Array, decays: Array, loadings: Array) -> None:
    """Run the noise-free filter in square-root form, which needs no jitter for equal inputs."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    root = carray(allocate_stack(), (size, size))
    residual_root = carray(allocate_stack(), (size, size))
    clear_matrix(process, residual_root)
    for point in range(len(gaps)):
        set_transition(process, A, gaps[point], decays, point)
        for column in range(size):
            apply_transition(process, A, residual_root[column])
        set_noise(process, root, gaps[point], decays, point)
        factor_cholesky(process, root)
        for column in range(size):
            rotate_into_root(process, root, residual_root[column])
        # Only the first column affects f. The others are the root of the covariance given f.
        for i in range(size):
            loadings[point, i] = root[i, 0]
            for j in range(size):
                residual_root[j, i] = root[i, j] if j > 0 else 0.0


@compile_recursion
def multiply_root(
    process: Process, gaps: Array, decays: Array, loadings: Array, vector: Array, product: Array
) -> None:
    """Set `product` to L @ `vector`."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    state = carray(allocate_stack(), size)
    for i in range(size):
        state[i] = 0.0
    for point in range(len(gaps)):
        set_transition(process, A, gaps[point], decays, point)
        apply_transition(process, A, state)
        for i in range(size):
            state[i] += loadings[point, i] * vector[point]
        product[point] = state[0]


@compile_recursion
def multiply_transposed(
    process: Process, gaps: Array, decays: Array, loadings: Array, vector: Array, product: Array
) -> None:
    """Set `product` to Lᵀ @ `vector`."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    adjoint = carray(allocate_stack(), size)
    for i in range(size):
        adjoint[i] = 0.0
    for point in range(len(gaps) - 1, -1, -1):
        adjoint[0] += vector[point]
        total = 0.0
        for i in range(size):
            total += loadings[point, i] * adjoint[i]
        product[point] = total
        set_transition(process, A, gaps[point], decays, point)
        apply_transposed(process, A, adjoint)
