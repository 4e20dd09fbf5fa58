"""One step of a Matérn process, for any order, and the small matrix products that use it.

A term with d states is white noise passed through d equal first-order filters, and its first
state is its value. Over s = rate × distance, its transition is Aᵢⱼ = e⁻ˢ sʲ⁻ⁱ/(j − i)!. It gains
the noise Qᵢⱼ = Σᵢⱼ P(2d − 1 − i − j, 2s), where Σ is the stationary covariance and P is the
regularised incomplete gamma function. Unlike Σ − AΣAᵀ, that does not cancel over a tiny step.

A sum joins its terms' states, with the first replaced by f, the sum of their values. So the
recursions see only an upper triangular A, and a state whose first entry is observed.
Every step takes the `process`, whose type tells Numba the size of the matrices.
"""

import math
from typing import NamedTuple

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.solvers.markov.compiling import allocate_stack, carray, compile_inline

# Beyond this s, the transition is negligible. Clipping s avoids overflow and subnormals.
MAX_STEP = 150.0
_INVERSE_FACTORIALS = np.array([1 / math.factorial(k) for k in range(32)])


class Process(NamedTuple):
    """Each term's rate and number of states, and their block diagonal Σ.

    The length of a tuple is part of its type, so Numba unrolls the loops for each size.
    """

    rates: tuple[float, ...]
    sizes: tuple[int, ...]
    stationary: tuple[tuple[float, ...], ...]


@compile_inline
def clear_matrix(process: Process, M: Array) -> None:
    for i in range(len(process.stationary)):
        for j in range(len(process.stationary)):
            M[i, j] = 0.0


@compile_inline
def _sum_exponential_tail(start: int, x: float) -> float:
    """Return Σ xᵏ/(start + k)! for x < 1, in groups of four terms that evaluate in parallel."""
    c, square, total = _INVERSE_FACTORIALS, x * x, 0.0
    for group in range(4):
        k = start + 12 - 4 * group
        total = total * (square * square) + (
            c[k] + c[k + 1] * x + (c[k + 2] + c[k + 3] * x) * square
        )
    return total


@compile_inline
def set_transition(process: Process, A: Array, gap: float, decays: Array, point: int) -> None:
    """Set A to the transition into `point`. `decays` holds e⁻ˢ for each term and point."""
    clear_matrix(process, A)
    term_count, first = len(process.rates), 0
    for term in range(term_count):
        size = len(process.stationary) if term_count == 1 else process.sizes[term]
        s = min(process.rates[term] * gap, MAX_STEP)
        power = decays[term, point]
        for lag in range(size):
            for i in range(first, first + size - lag):
                A[i, i + lag] = power * _INVERSE_FACTORIALS[lag]
            if term > 0:
                A[0, first + lag] = A[first, first + lag]
            power *= s
        if term > 0:
            A[0, first] -= A[0, 0]
        first += size


@compile_inline
def set_noise(process: Process, Q: Array, gap: float, decays: Array, point: int) -> None:
    """Set Q to the process noise of the step into `point`."""
    clear_matrix(process, Q)
    powers = carray(allocate_stack(), 8)
    term_count, first = len(process.rates), 0
    for term in range(term_count):
        size = len(process.stationary) if term_count == 1 else process.sizes[term]
        x, max_order = 2 * min(process.rates[term] * gap, MAX_STEP), 2 * size - 1
        powers[0] = decays[term, point] * decays[term, point]
        for k in range(max_order):
            powers[k + 1] = powers[k] * x
        # P(a, x) is the sum of e⁻ˣxᵏ/k! over k ≥ a.
        if x < 1:
            gamma_ratio = powers[max_order] * _sum_exponential_tail(max_order, x)
        else:
            gamma_ratio = 1.0
            for k in range(max_order):
                gamma_ratio -= powers[k] * _INVERSE_FACTORIALS[k]
        for total in range(max_order):
            for i in range(size):
                if 0 <= total - i < size:
                    row, column = first + i, first + total - i
                    Q[row, column] = gamma_ratio * process.stationary[row][column]
            gamma_ratio += (
                powers[max_order - 1 - total] * _INVERSE_FACTORIALS[max_order - 1 - total]
            )
        if term > 0:
            Q[0, 0] += Q[first, first]
            for i in range(first, first + size):
                Q[0, i] = Q[i, 0] = Q[first, i]
        first += size


@compile_inline
def apply_transition(process: Process, A: Array, v: Array) -> None:
    """v ← Av."""
    for i in range(len(process.stationary)):
        v[i] *= A[i, i]
        for k in range(len(process.stationary)):
            if k > i:
                v[i] += A[i, k] * v[k]


@compile_inline
def apply_transposed(process: Process, A: Array, v: Array) -> None:
    """v ← Aᵀv."""
    for i in range(len(process.stationary) - 1, -1, -1):
        v[i] *= A[i, i]
        for k in range(len(process.stationary)):
            if k < i:
                v[i] += A[k, i] * v[k]


@compile_inline
def transpose_matrix(process: Process, M: Array) -> None:
    for i in range(len(process.stationary)):
        for j in range(len(process.stationary)):
            if j < i:
                M[i, j], M[j, i] = M[j, i], M[i, j]


@compile_inline
def mirror_lower_triangle(process: Process, M: Array) -> None:
    """Copy the lower triangle to the upper, so that rounding cannot undo the symmetry."""
    for i in range(len(process.stationary)):
        for j in range(len(process.stationary)):
            if j < i:
                M[j, i] = M[i, j]


@compile_inline
def propagate_covariance(process: Process, A: Array, P: Array) -> None:
    """P ← APAᵀ."""
    for i in range(len(process.stationary)):
        apply_transition(process, A, P[i])
    transpose_matrix(process, P)
    for i in range(len(process.stationary)):
        apply_transition(process, A, P[i])
    mirror_lower_triangle(process, P)


@compile_inline
def backpropagate_information(process: Process, A: Array, N: Array) -> None:
    """N ← AᵀNA."""
    for i in range(len(process.stationary)):
        apply_transposed(process, A, N[i])
    transpose_matrix(process, N)
    for i in range(len(process.stationary)):
        apply_transposed(process, A, N[i])
    mirror_lower_triangle(process, N)
