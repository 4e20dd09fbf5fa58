"""The Kalman filter, its smoothers, and the derivatives of its log determinant in the ridge.

Points are sorted. At each, `covariances` holds the covariance of the state with f given the earlier
points, and `precisions` holds 1/(the variance of f + the ridge). Their product is the Kalman gain.
The main smoother is Bryson and Frazier's, which inverts no covariance. A recursion that returns
nothing writes to its last arguments.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gpstudy.core.validation import Array
from gpstudy.maths.solvers.markov.compiling import (
    allocate_stack,
    carray,
    compile_inline,
    compile_recursion,
)
from gpstudy.maths.solvers.markov.root import factor_cholesky, rotate_into_root
from gpstudy.maths.solvers.markov.steps import (
    Process,
    apply_transition,
    apply_transposed,
    backpropagate_information,
    clear_matrix,
    mirror_lower_triangle,
    propagate_covariance,
    set_noise,
    set_transition,
    transpose_matrix,
)

# Each step has the latency of the previous one, so four rows take little longer than one.
_LANES = 4
# The ridge of a point with no observation.
UNOBSERVED_RIDGE = 1e200


@compile_inline
def _predict_covariance(process: Process, A: Array, Q: Array, P: Array, precision: float) -> None:
    """Propagate P, as `_update_covariance` left it, to the next point."""
    size = len(process.stationary)
    propagate_covariance(process, A, P)
    for i in range(size):
        for j in range(size):
            P[i, j] = P[i, j] * precision + Q[i, j]


@compile_inline
def _update_covariance(process: Process, P: Array, ridge: float) -> float:
    """Condition P on an observation, up to a factor, and return that factor: the precision.

    Deferring the factor lets the next step overlap with the division.
    """
    size = len(process.stationary)
    variance = P[0, 0] + ridge
    for i in range(1, size):
        for j in range(1, size):
            P[i, j] = P[i, j] * variance - P[i, 0] * P[j, 0]
    # The same subtraction would cancel in f's own column, if the ridge is small.
    for i in range(size):
        P[i, 0] *= ridge
    mirror_lower_triangle(process, P)
    return float(1 / variance)


@compile_recursion
def filter_covariances(
    process: Process,
    gaps: Array,
    decays: Array,
    ridges: Array,
    indices: NDArray[np.intp],
    covariances: Array,
    precisions: Array,
    state_covariances: Array,
) -> None:
    """Run the part of the filter that needs no targets. `ridges` holds one, or one per point.

    For each of the increasing `indices`, a row of `state_covariances` gets the lower triangle of
    the state's covariance given the earlier points.
    """
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    Q = carray(allocate_stack(), (size, size))
    P = carray(allocate_stack(), (size, size))
    clear_matrix(process, P)
    precision, stored_count = 0.0, 0
    for point in range(len(gaps)):
        set_transition(process, A, gaps[point], decays, point)
        set_noise(process, Q, gaps[point], decays, point)
        _predict_covariance(process, A, Q, P, precision)
        for i in range(size):
            covariances[point, i] = P[i, 0]
        if stored_count < len(indices) and point == indices[stored_count]:
            for i in range(size):
                for j in range(size):
                    if j <= i:
                        state_covariances[stored_count, i * (i + 1) // 2 + j] = P[i, j]
            stored_count += 1
        precision = _update_covariance(process, P, ridges[min(point, len(ridges) - 1)])
        precisions[point] = precision


@compile_recursion
def filter_evidence(
    process: Process, gaps: Array, decays: Array, ridges: Array, y: Array
) -> tuple[float, float]:
    """Return yᵀA⁻¹y and log det A, in one pass that stores nothing."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    Q = carray(allocate_stack(), (size, size))
    P = carray(allocate_stack(), (size, size))
    state = carray(allocate_stack(), size)
    covariance = carray(allocate_stack(), size)
    clear_matrix(process, P)
    precision = 0.0
    for i in range(size):
        state[i] = 0.0
    quadratic, log_determinant, product = 0.0, 0.0, 1.0
    for point in range(len(gaps)):
        set_transition(process, A, gaps[point], decays, point)
        set_noise(process, Q, gaps[point], decays, point)
        _predict_covariance(process, A, Q, P, precision)
        apply_transition(process, A, state)
        for i in range(size):
            covariance[i] = P[i, 0]
        precision = _update_covariance(process, P, ridges[min(point, len(ridges) - 1)])
        innovation = y[point] - state[0]
        for i in range(size):
            state[i] += covariance[i] * precision * innovation
        quadratic += innovation * innovation * precision
        # A logarithm at every point would take as long as all the rest.
        product *= precision
        if not 1e-25 < product < 1e25:
            log_determinant -= math.log(product)
            product = 1.0
    return quadratic, log_determinant - math.log(product)


@compile_inline
def _clear_lanes(process: Process, states: Array) -> None:
    for lane in range(_LANES):
        for i in range(len(process.stationary)):
            states[lane, i] = 0.0


@compile_recursion
def filter_innovations(
    process: Process,
    gaps: Array,
    decays: Array,
    covariances: Array,
    precisions: Array,
    targets: Array,
    innovations: Array,
) -> None:
    """Set `innovations` to each target minus its prediction from the earlier points."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    states = carray(allocate_stack(), (_LANES, size))
    for start in range(0, len(targets), _LANES):
        _clear_lanes(process, states)
        for point in range(len(gaps)):
            set_transition(process, A, gaps[point], decays, point)
            precision = precisions[point]
            for lane in range(_LANES):
                row, state = start + lane, states[lane]
                if row < len(targets):
                    apply_transition(process, A, state)
                    innovation = targets[row, point] - state[0]
                    for i in range(size):
                        state[i] += covariances[point, i] * precision * innovation
                    innovations[row, point] = innovation


@compile_recursion
def smooth_innovations(
    process: Process,
    gaps: Array,
    decays: Array,
    covariances: Array,
    precisions: Array,
    values: Array,
) -> None:
    """Turn each row of `values` from the innovations of b into (K + diag(ridge))⁻¹b."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    adjoints = carray(allocate_stack(), (_LANES, size))
    for start in range(0, len(values), _LANES):
        _clear_lanes(process, adjoints)
        for point in range(len(gaps) - 1, -1, -1):
            set_transition(process, A, gaps[point], decays, point)
            precision = precisions[point]
            for lane in range(_LANES):
                row, adjoint = start + lane, adjoints[lane]
                if row < len(values):
                    weight = values[row, point] * precision
                    for i in range(size - 1, -1, -1):
                        weight -= covariances[point, i] * precision * adjoint[i]
                    values[row, point] = weight
                    adjoint[0] += weight
                    apply_transposed(process, A, adjoint)


@compile_recursion
def smooth_variances(
    process: Process,
    gaps: Array,
    decays: Array,
    covariances: Array,
    precisions: Array,
    information: Array,
) -> None:
    """Set `information` to cᵀNc, for a point's covariances c and later points' information N."""
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    N = carray(allocate_stack(), (size, size))
    product = carray(allocate_stack(), size)
    clear_matrix(process, N)
    for point in range(len(gaps) - 1, -1, -1):
        precision, total = precisions[point], 0.0
        for i in range(size):
            product[i] = 0.0
            for j in range(size):
                product[i] += N[i, j] * covariances[point, j]
            total += product[i] * covariances[point, i]
        information[point] = total
        N[0, 0] += precision * (1 + precision * total - 2 * product[0])
        for i in range(1, size):
            N[i, 0] -= precision * product[i]
        mirror_lower_triangle(process, N)
        set_transition(process, A, gaps[point], decays, point)
        backpropagate_information(process, A, N)


@compile_inline
def _subtract_gain(process: Process, M: Array, gain: Array) -> None:
    for j in range(len(process.stationary)):
        top = M[0, j]
        for i in range(len(process.stationary)):
            M[i, j] -= gain[i] * top


@compile_inline
def _apply_gain(process: Process, M: Array, gain: Array, vector: Array, weight: float) -> None:
    """M ← (I − ge₀ᵀ)M(I − ge₀ᵀ)ᵀ + weight·vvᵀ, for the gain g and a vector v."""
    _subtract_gain(process, M, gain)
    transpose_matrix(process, M)
    _subtract_gain(process, M, gain)
    for i in range(len(process.stationary)):
        for j in range(len(process.stationary)):
            M[i, j] += weight * vector[i] * vector[j]


@compile_recursion
def compute_ridge_derivatives(
    process: Process, gaps: Array, decays: Array, covariances: Array, precisions: Array, lam: float
) -> tuple[float, float]:
    """Return D″ and −D′ − D″, for D = log det(I + K/λ) = Σ log(1 + P₀₀/λ), and ′ in log λ.

    The filter is differentiated exactly: `slope` is λ ∂P/∂λ, and `curvature` is λ² ∂²P/∂λ².
    """
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    slope = carray(allocate_stack(), (size, size))
    curvature = carray(allocate_stack(), (size, size))
    gain = carray(allocate_stack(), size)
    gain_slope = carray(allocate_stack(), size)
    clear_matrix(process, slope)
    clear_matrix(process, curvature)
    second, remainder = 0.0, 0.0
    for point in range(len(gaps)):
        set_transition(process, A, gaps[point], decays, point)
        propagate_covariance(process, A, slope)
        propagate_covariance(process, A, curvature)
        precision = precisions[point]
        growth = (lam + slope[0, 0]) * precision
        first = (covariances[point, 0] - slope[0, 0]) * precision
        second += first * growth + curvature[0, 0] * precision
        # Summed apart from D′ and D″, whose difference would cancel at a large ridge.
        remainder += first * first - curvature[0, 0] * precision
        for i in range(size):
            gain[i] = covariances[point, i] * precision
            gain_slope[i] = slope[i, 0] * precision - gain[i] * growth
        _apply_gain(process, slope, gain, gain, lam)
        _apply_gain(process, curvature, gain, gain_slope, -2 / precision)
    return second, remainder


@compile_inline
def _subtract_symmetric_product(
    process: Process, M: Array, u: Array, v: Array, weight: float
) -> None:
    """M ← M − weight·(uvᵀ + vuᵀ)."""
    for i in range(len(process.stationary)):
        for j in range(len(process.stationary)):
            M[i, j] -= weight * (u[i] * v[j] + v[i] * u[j])


@compile_recursion
def sum_prefix_variances(
    process: Process,
    gaps: Array,
    decays: Array,
    row_indices: NDArray[np.intp],
    lam: float,
    sizes: NDArray[np.intp],
    totals: Array,
) -> None:
    """Sum the posterior variance over the test points, given the first n rows for n in `sizes`.

    `row_indices` holds each point's training row, or −1 for a test point. `totals[0]` gets the
    sums, and `totals[1]` their derivatives in λ.

    With a precision τ at each test point, the sum is ∂/∂τ of log det(I + K diag(precisions)) at
    τ = 0. So one forward pass suffices, which propagates the derivatives of the covariance P.
    """
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    Q = carray(allocate_stack(), (size, size))
    P = carray(allocate_stack(), (size, size))
    P_lam = carray(allocate_stack(), (size, size))
    P_tau = carray(allocate_stack(), (size, size))
    P_mixed = carray(allocate_stack(), (size, size))
    gain = carray(allocate_stack(), size)
    gain_lam = carray(allocate_stack(), size)
    gain_tau = carray(allocate_stack(), size)
    for index in range(len(sizes)):
        clear_matrix(process, P)
        clear_matrix(process, P_lam)
        clear_matrix(process, P_tau)
        clear_matrix(process, P_mixed)
        precision, total, derivative = 0.0, 0.0, 0.0
        for point in range(len(gaps)):
            set_transition(process, A, gaps[point], decays, point)
            set_noise(process, Q, gaps[point], decays, point)
            _predict_covariance(process, A, Q, P, precision)
            propagate_covariance(process, A, P_lam)
            propagate_covariance(process, A, P_tau)
            propagate_covariance(process, A, P_mixed)
            precision = 1.0
            if row_indices[point] < 0:
                total += P[0, 0]
                derivative += P_lam[0, 0]
                _subtract_symmetric_product(process, P_tau, P[0], P[0], 0.5)
                _subtract_symmetric_product(process, P_mixed, P[0], P_lam[0], 1.0)
            elif row_indices[point] < sizes[index]:
                variance = P[0, 0] + lam
                for i in range(size):
                    gain[i] = P[i, 0]
                precision = _update_covariance(process, P, lam)
                growth = (1 + P_lam[0, 0]) * precision
                total += P_tau[0, 0] * precision
                derivative += (P_mixed[0, 0] - P_tau[0, 0] * growth) * precision
                for i in range(size):
                    gain[i] *= precision
                    gain_lam[i] = P_lam[i, 0] * precision - gain[i] * growth
                    gain_tau[i] = (P_tau[i, 0] - gain[i] * P_tau[0, 0]) * precision
                _apply_gain(process, P_lam, gain, gain, 1.0)
                _apply_gain(process, P_tau, gain, gain, 0.0)
                _apply_gain(process, P_mixed, gain, gain, 0.0)
                _subtract_symmetric_product(process, P_mixed, gain_lam, gain_tau, variance)
        totals[0, index], totals[1, index] = total, derivative


@compile_inline
def _factor_plus_identity(process: Process, M: Array) -> None:
    """Overwrite the upper triangle of M with I + M = UDUᵀ: 1/D on the diagonal, and U above it."""
    for j in range(len(process.stationary) - 1, -1, -1):
        M[j, j] = 1 / (1 + max(M[j, j], 0.0))
        for i in range(len(process.stationary) - 1, -1, -1):
            if i < j:
                multiplier = M[i, j] * M[j, j]
                for k in range(len(process.stationary)):
                    if k <= i:
                        M[k, i] -= M[k, j] * multiplier
                M[i, j] = multiplier


@compile_inline
def _add_observation(process: Process, R: Array, ridge: float) -> None:
    """RᵀR ← RᵀR + e₀e₀ᵀ/ridge."""
    row = carray(allocate_stack(), len(process.stationary))
    for i in range(len(process.stationary)):
        row[i] = 0.0
    row[0] = 1 / math.sqrt(ridge)
    transpose_matrix(process, R)
    rotate_into_root(process, R, row)
    transpose_matrix(process, R)


@compile_inline
def _propagate_information(process: Process, A: Array, Q: Array, R: Array) -> None:
    """RᵀR ← AᵀRᵀ(I + RQRᵀ)⁻¹RA, the information on the previous point. Q is overwritten."""
    size = len(process.stationary)
    propagate_covariance(process, R, Q)
    _factor_plus_identity(process, Q)
    for j in range(size - 1, -1, -1):
        scale = math.sqrt(Q[j, j])
        for k in range(size):
            for i in range(size):
                if i < j <= k:
                    R[i, k] -= Q[i, j] * R[j, k]
            R[j, k] = R[j, k] * scale if k >= j else 0.0
        apply_transposed(process, A, R[j])


@compile_inline
def _combine_filters(process: Process, packed_covariance: Array, R: Array) -> float:
    """Return the posterior variance of f, P₀₀ times the first entry of (I + SᵀRᵀRS)⁻¹."""
    size = len(process.stationary)
    S = carray(allocate_stack(), (size, size))
    M = carray(allocate_stack(), (size, size))
    row = carray(allocate_stack(), size)
    clear_matrix(process, S)
    clear_matrix(process, M)
    for i in range(size):
        for j in range(size):
            if j <= i:
                S[i, j] = packed_covariance[i * (i + 1) // 2 + j]
    factor_cholesky(process, S)
    transpose_matrix(process, S)
    for k in range(size):
        for i in range(size):
            row[i] = R[k, i]
        apply_transition(process, S, row)
        for i in range(size):
            for j in range(size):
                M[i, j] += row[i] * row[j]
    _factor_plus_identity(process, M)
    return float(max(packed_covariance[0], 0.0) * M[0, 0])


@compile_recursion
def compute_two_filter_variances(
    process: Process,
    gaps: Array,
    decays: Array,
    ridges: Array,
    indices: NDArray[np.intp],
    state_covariances: Array,
    variances: Array,
) -> None:
    """Set `variances[indices]` to the posterior variance of f, with a backward information filter.

    `smooth_variances` cancels at a point that has no precise observation and is close to later
    ones. Here the earlier points give the state's covariance P = SSᵀ, the others give its
    information RᵀR, and the posterior covariance is S(I + SᵀRᵀRS)⁻¹Sᵀ. S is lower triangular, and
    R is upper triangular.

    `indices` must increase. `state_covariances` is what `filter_covariances` stored for them.
    """
    size = len(process.stationary)
    A = carray(allocate_stack(), (size, size))
    Q = carray(allocate_stack(), (size, size))
    R = carray(allocate_stack(), (size, size))
    clear_matrix(process, R)
    remaining, point = len(indices), len(gaps) - 1
    while remaining:
        ridge = ridges[min(point, len(ridges) - 1)]
        if ridge < UNOBSERVED_RIDGE:
            _add_observation(process, R, ridge)
        if point == indices[remaining - 1]:
            remaining -= 1
            variances[point] = _combine_filters(process, state_covariances[remaining], R)
        set_transition(process, A, gaps[point], decays, point)
        set_noise(process, Q, gaps[point], decays, point)
        _propagate_information(process, A, Q, R)
        point -= 1
