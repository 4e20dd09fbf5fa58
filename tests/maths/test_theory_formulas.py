"""Every function of gs.theory against values computed another way.

A bound that is made looser stays true, so only equality with its formula can guard it.
"""

import doctest
import inspect

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy import theory
from gpstudy.maths.kernels.registry import build_named_kernel
from gpstudy.maths.theory.power_law import bound_correction_error

# No two numbers coincide, and the eigenvalues lie on both sides of λ and of λ/n.
MU, N, RHO, SIGMA, ALPHA, NORM2 = [0.3, 5.0, 0.004, 1.7, 0.0], 3, 1.3, 0.45, 1.6, 2.9
# λρ² is below σ² at the first ridge, and above it at the second.
RIDGES = [0.05, 0.8]
S, S_STAR = np.array([[0.5, 0.2], [0.2, 0.1]]), np.array([[1.1, -0.3], [-0.3, 0.7]])
X, F = np.array([[0.1], [0.5], [1.3]]), np.array([0.7, -0.2, 1.1])
PHI = np.array([[1.0, 0.2], [-0.5, 2.0], [0.3, 0.9]])
TARGET = np.array([0.4, -1.2, 0.9, 0.1, 0.6])
LAM_STAR = SIGMA**2 / RHO**2


def evaluate_kernel(A, B):
    return np.exp(-np.abs(A - B.T))


PROBLEM = gs.Problem(X, evaluate_kernel, RHO, SIGMA)


def compute_dimension(lam):
    return sum(mu / (mu + lam) for mu in MU)


def compute_cutoff(lam):
    return (N / lam) ** (1 / ALPHA)


def integrate_filter(start, end):
    """Integrate 1/(1 + (u/J)^α) at λ*, in log u, where its tail is light."""
    limits = [mp.log(start), mp.log(end)]
    return float(
        mp.quad(lambda s: mp.e**s / (1 + (mp.e**s / compute_cutoff(LAM_STAR)) ** ALPHA), limits)
    )


def compute_in_sample_risk(spectrum, lam):
    K, n = np.diag(spectrum), len(spectrum)
    smoother = K @ np.linalg.inv(K + lam * np.eye(n))
    residual = np.eye(n) - smoother
    bias2 = RHO**2 * np.trace(residual @ K @ residual.T) / n
    return [bias2, SIGMA**2 * np.trace(smoother @ smoother.T) / n]


def compute_parameter_risk(lam):
    inverse = np.linalg.inv(S + lam / N * np.eye(2))
    bias2 = (lam / N) ** 2 * RHO**2 * np.trace(inverse @ S_STAR @ inverse)
    return [bias2, SIGMA**2 / N * np.trace(inverse @ S @ inverse @ S_STAR)]


def compute_eigenlearning(lam, power=None):
    kappa = mp.findroot(lambda k: compute_dimension(k) + lam / k - N, (1e-3, 10), solver="illinois")
    learned = [mu / (mu + float(kappa)) for mu in MU]
    gamma = sum(fraction**2 for fraction in learned) / N
    bias2 = (RHO**2 * np.array(MU) if power is None else power) @ (1 - np.array(learned)) ** 2
    return (bias2 + SIGMA**2 * gamma) / (1 - gamma)


def iter_cosine_pairs(lam):
    population, weights = theory.cosine_population(ALPHA, 3), [1, 2**-ALPHA, 3**-ALPHA]
    cosines = np.hstack([X**0, 2**0.5 * np.cos(np.pi * X), 2**0.5 * np.cos(2 * np.pi * X)])
    Phi, kernel_max = cosines * np.sqrt(weights), 1 + 2 * weights[1] + 2 * weights[2]
    yield population.eigenvalues, weights
    yield population.features(X), Phi
    yield population.moment(X), Phi.T @ Phi / 3
    yield population.kernel_max, kernel_max
    yield population.leverage(lam), min(2 * sum(w / (w + lam) for w in weights), kernel_max / lam)


def iter_rbf_pairs(lam):
    population = theory.gaussian_rbf_population(0.8, 1.5)
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    root, x = np.sqrt(weights / weights.sum()), 1.5 * nodes[:, None]
    operator = root[:, None] * np.exp(-((x - x.T) ** 2) / (2 * 0.8**2)) * root
    yield population.eigenvalues[:5], np.linalg.eigvalsh(operator)[:-6:-1]
    yield population.eigenvalues.sum(), 1
    Phi = population.features(X)
    yield Phi @ Phi.T, np.exp(-((X - X.T) ** 2) / (2 * 0.8**2))
    yield [population.kernel_max, population.leverage(lam)], [1, 1 / lam]


def iter_pool_pairs(lam):
    population, K = theory.pool_population(PROBLEM), evaluate_kernel(X, X)
    Phi = population.features(np.array([[2], [0], [2]]))
    yield population.eigenvalues, np.linalg.eigvalsh(K / 3)[::-1]
    yield Phi @ Phi.T, K[np.ix_([2, 0, 2], [2, 0, 2])]
    yield population.moment(np.arange(3)) + 1, np.diag(population.eigenvalues) + 1
    leverages = np.diag(K @ np.linalg.inv(K / 3 + lam * np.eye(3)))
    yield [population.kernel_max, population.leverage(lam)], [1, leverages.max()]


def iter_sphere_pairs(lam):
    ntk = theory.sphere_spectrum(gs.NeuralTangentKernel(), 3)
    yield ntk.eigenvalues[:5], [1 / 4, 1 / 6, 5 / 128, 0, 1 / 384]
    yield ntk.multiplicity[:5], [1, 3, 5, 7, 9]
    yield np.dot(*ntk.append_tail()), 1
    for d in (2, 7, 300):
        # The RBF kernel is e^(c(t − 1)), whose eigenvalues are Bessel functions.
        rbf, c = theory.sphere_spectrum(build_named_kernel("rbf", 0.8), d), 1 / 0.8**2
        scale = mp.gamma(d / 2) * mp.mpf(2 / c) ** (d / 2 - 1) * mp.exp(-c)
        yield rbf.eigenvalues[:3], [float(scale * mp.besseli(k + d / 2 - 1, c)) for k in range(3)]
        yield rbf.multiplicity[:3], [1, d, (d + 2) * (d - 1) / 2]
    # E (1 + x·z)(1 + z·x′) = 1 + x·x′/d.
    points = np.array([[0.6, 0.8, 0], [0, 1, 0]])
    squared = theory.sphere_spectrum(build_named_kernel("linear"), 3).build_squared_kernel()
    yield squared(points), 1 + points @ points.T / 3


def list_matern_cases(nu, length):
    a, alpha = mp.sqrt(2 * nu) / length, 2 * nu + 1
    c = 2 * mp.sqrt(mp.pi) * RHO**2 * a ** (2 * nu) * mp.gamma(nu + 0.5) / mp.gamma(nu)
    spectral_integral = mp.quad(
        lambda w: 1 / ((a**2 + w**2) ** (alpha / 2) / c + N / SIGMA**2), [0, a, 10 * a, mp.inf]
    )
    limit = SIGMA**2 / N * (N * c / SIGMA**2) ** (1 / alpha) / (alpha * mp.sin(mp.pi / alpha))
    given = (N, nu, length, RHO, SIGMA)
    return [
        make_case("matern_risk", *given, expected=float(spectral_integral / mp.pi)),
        make_case("matern_asymptote", *given, expected=float(limit)),
    ]


def list_extension_cases(lam):
    fit_fractions = np.array([N * j**-ALPHA / (N * j**-ALPHA + lam) for j in (1, 2, 3)])
    parts = [
        RHO**2 * (1 - fit_fractions) ** 2 @ np.array([1, 2, 3]) ** -2.7,
        SIGMA**2 * fit_fractions @ fit_fractions / N,
    ]
    t = mp.sqrt(2) * mp.erfinv(0.8)
    off_centre = mp.ncdf(0.7 * t, 0.3, 1.1) - mp.ncdf(-0.7 * t, 0.3, 1.1)
    return [
        *list_matern_cases(1.5, 0.3),
        *list_matern_cases(0.5, 0.01),
        make_case("source_capacity_risk", N, ALPHA, 2.7, lam, RHO, SIGMA, expected=parts),
        make_case("source_capacity_rates", ALPHA, 2.7, expected=[-1.7 / 2.7, -1.7 / 1.6, -0.375]),
        make_case("source_capacity_rates", ALPHA, 9, expected=[-3.2 / 4.2, -2, -0.375]),
        make_case("double_descent_risk", 9, 4, RHO, SIGMA, expected=[0, SIGMA**2 * 4 / 4]),
        make_case(
            "double_descent_risk", 3, 11, RHO, SIGMA, expected=[RHO**2 * 8 / 11, SIGMA**2 * 3 / 7]
        ),
        make_case("double_descent_risk", 5, 4, RHO, SIGMA, expected=[0, np.inf]),
        make_case(
            "interval_coverage",
            0.7,
            1.1,
            expected=float(2 * mp.ncdf(1.64485362695147 / 1.1 * 0.7) - 1),
        ),
        make_case("interval_coverage", 0.7, 1.1, 0.8, 0.3, expected=float(off_centre)),
    ]


def make_case(name, *arguments, expected, **options):
    return name, arguments, options, expected


def list_lecture_cases(lam):
    """Return calls of each function, with the value that the formula in docs/theory.md gives."""
    n, trace, lam_n, scales = len(MU), sum(MU), lam / N, [lam * RHO**2, SIGMA**2]
    loose = np.array([lam * NORM2 / n, SIGMA**2 * trace / (n * lam)])
    naive = 2 * SIGMA * NORM2**0.5 * (trace / n) ** 0.5 / n**0.5
    naive_lam = SIGMA * (trace / NORM2) ** 0.5
    spectral = sum(scales) / n * (sum(mu >= lam for mu in MU) + sum(m / lam for m in MU if m < lam))
    proposition = 4 * (lam_n * RHO**2 + SIGMA**2 / N) * sum(min(1, mu / lam_n) for mu in MU)
    sharp_proposition = 2 * max(lam_n * RHO**2, SIGMA**2 / N) * compute_dimension(lam_n)
    curve_lower = SIGMA**2 * compute_dimension(LAM_STAR / N) / N
    curve_upper = (1 + 7.5 / lam) * max(scales) * compute_dimension(lam_n) / N
    (a, b), (_, d) = S_STAR - 2 * S
    power_spectrum, power = [N * j**-ALPHA for j in range(1, N + 1)], (N, ALPHA, RHO, SIGMA)
    ratio, head = ALPHA / (ALPHA - 1), integrate_filter(0, N)
    best_bound = ratio * N ** (1 / ALPHA - 1) * SIGMA ** (2 - 2 / ALPHA) * RHO ** (2 / ALPHA)
    correction = SIGMA**2 * (0.5 + integrate_filter(N + 0.5, mp.inf)) / N
    sample, population = (MU, lam, RHO, SIGMA), (MU, N, lam, RHO, SIGMA)
    return [
        make_case("effective_dimension", MU, lam, expected=compute_dimension(lam)),
        make_case("training_risk", *sample, expected=compute_in_sample_risk(MU, lam)),
        make_case("loose_bounds", MU, lam, SIGMA, NORM2, expected=loose),
        make_case("loose_bounds", MU, lam, SIGMA, NORM2, sharp=True, expected=loose / 4),
        make_case("naive_bound", MU, SIGMA, NORM2, expected=[naive, naive_lam]),
        make_case("naive_bound", MU, SIGMA, NORM2, sharp=True, expected=[naive / 4, naive_lam]),
        make_case("spectral_bound", *sample, expected=spectral),
        make_case(
            "spectral_bracket", *sample, expected=np.sort(scales) * compute_dimension(lam) / n
        ),
        make_case("least_lam_n", S, S_STAR, expected=(a + d) / 2 + np.hypot((a - d) / 2, b)),
        make_case("least_lam_n", S_STAR, S, expected=0),
        make_case("condition_failure_bound", 90, 2.5, 4.0, expected=2.5 * (2 / np.e) ** (90 / 8)),
        make_case("condition_failure_bound", 40, 9.0, 4.0, expected=1),
        make_case("sufficient_n", 2.5, 4.0, 0.01, expected=144),  # 4 × 6.5178 × ln 250 = 143.95
        make_case("sufficient_n", 2.5, 4.0, expected=102),  # 4 × 6.5178 × ln 50 = 101.99
        make_case("sufficient_n", 0.1, 4.25, expected=43),
        make_case(
            "gaussian_leverage", MU, lam, expected=compute_dimension(lam) + 2 * 5 / (5 + lam)
        ),
        make_case(
            "feature_ridge",
            PHI,
            F,
            lam,
            expected=PHI.T @ np.linalg.solve(PHI @ PHI.T + lam * np.eye(3), F),
        ),
        make_case(
            "parameter_risk", S, S_STAR, N, lam, RHO, SIGMA, expected=compute_parameter_risk(lam)
        ),
        make_case("proposition_bound", *population, expected=proposition),
        make_case("proposition_bound", *population, sharp=True, expected=sharp_proposition),
        make_case("learning_curve_bounds", *population, 7.5, expected=[curve_lower, curve_upper]),
        make_case("risk_floor", MU, 2, RHO, expected=RHO**2 * 0.304),
        make_case(
            "eigenlearning",
            *population,
            coefficients=TARGET,
            expected=compute_eigenlearning(lam, TARGET**2),
        ),
        make_case(
            "eigenlearning", MU, [N, N], lam, RHO, SIGMA, expected=[compute_eigenlearning(lam)] * 2
        ),
        # Without a ridge, eight equal eigenvalues give the limit of double descent.
        make_case(
            "eigenlearning", [1 / 8] * 8, [2, 8, 12], 0, 2, 1, expected=[3 + 1 / 3, np.inf, 2]
        ),
        make_case("eigenlearning", *population, expected=compute_eigenlearning(lam)),
        make_case(
            "squared_norm", PROBLEM, F, expected=F @ np.linalg.solve(evaluate_kernel(X, X), F)
        ),
        make_case(
            "power_law_risk", *power, lam, expected=sum(compute_in_sample_risk(power_spectrum, lam))
        ),
        make_case(
            "power_law_risk", *power, expected=sum(compute_in_sample_risk(power_spectrum, LAM_STAR))
        ),
        make_case(
            "power_law_bound", *power, lam, expected=sum(scales) / N * compute_cutoff(lam) * ratio
        ),
        make_case("power_law_bound", *power, expected=best_bound),
        make_case("power_law_bracket", *power, expected=SIGMA**2 / N * np.array([head - 1, head])),
        make_case("power_law_correction", *power, expected=correction),
    ]


def iter_interpolant_pairs(lam):
    new = np.array([[0.0], [0.8]])
    yield (
        theory.interpolant(PROBLEM, F)(new),
        evaluate_kernel(new, X) @ np.linalg.solve(evaluate_kernel(X, X), F),
    )


# These return objects, so each has a call and pairs of (actual, expected) from its result.
OBJECTS = {
    "cosine_population": ((ALPHA, 3), iter_cosine_pairs),
    "gaussian_rbf_population": ((0.8, 1.5), iter_rbf_pairs),
    "pool_population": ((PROBLEM,), iter_pool_pairs),
    "sphere_spectrum": ((gs.NeuralTangentKernel(), 3), iter_sphere_pairs),
    "interpolant": ((PROBLEM, F), iter_interpolant_pairs),
}
CASES = [row for lam in RIDGES for row in list_lecture_cases(lam) + list_extension_cases(lam)]
CALLS = {name: (arguments, options) for name, arguments, options, _ in CASES}
CALLS |= {name: (arguments, {}) for name, (arguments, _) in OBJECTS.items()}


def test_every_function_has_a_reference_case():
    assert sorted(CALLS) == sorted(theory.__all__)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "expected"), CASES, ids=[p[0] for p in CASES]
)
def test_function_equals_its_formula(name, arguments, options, expected):
    assert_allclose(getattr(theory, name)(*arguments, **options), expected, rtol=1e-10)


@pytest.mark.parametrize("name", OBJECTS)
def test_returned_object_equals_its_formulas(name):
    for lam in [0.05, 40.0]:  # Each side of the least leverage.
        for actual, expected in OBJECTS[name][1](lam):
            assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize(
    "name", ["effective_dimension", "learning_curve_bounds", "risk_floor", "eigenlearning"]
)
def test_multiplicity_equals_repeated_eigenvalues(name):
    function, (_, *others), counts = getattr(theory, name), CALLS[name][0], [2, 1, 4, 3, 1]
    assert_allclose(
        function(MU, *others, multiplicity=counts), function(np.repeat(MU, counts), *others), 1e-10
    )


@pytest.mark.parametrize("name", theory.__all__)
def test_argument_of_wrong_type_raises_input_error(name):
    function, (arguments, options) = getattr(theory, name), CALLS[name]
    signature = inspect.signature(function)
    for parameter in signature.parameters.values():
        for invalid_value in ["text", {"a": 1}, len, 1j, [[[1.0, 2.0]]], [], None]:
            if invalid_value is not parameter.default:
                call = signature.bind(*arguments, **options).arguments | {
                    parameter.name: invalid_value
                }
                with pytest.raises(gs.InputError):
                    function(**call)


@pytest.mark.parametrize("name", theory.__all__)
def test_docstring_lists_parameters_and_has_passing_example(name):
    function = getattr(theory, name)
    lines = inspect.getdoc(function).splitlines()
    listed = [word for line in lines if " : " in line for word in line.split(" : ")[0].split(", ")]
    assert listed == list(inspect.signature(function).parameters)
    (example,) = doctest.DocTestFinder().find(function, globs=dict(function.__globals__))
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def test_correction_error_is_half_the_maximum_slope_over_the_integral():
    alpha, compute_cutoff = 2.5, (100 / 0.25) ** (1 / 2.5)

    def g(u):
        return 1 / (1 + (u / compute_cutoff) ** alpha)

    steepest = -mp.diff(g, mp.findroot(lambda u: mp.diff(g, u, 2), 0.7 * compute_cutoff))
    exact = steepest / 2 / mp.quad(g, [0, compute_cutoff, mp.inf])
    assert bound_correction_error(100, alpha, 1, 0.5) == pytest.approx(float(exact), rel=1e-9)


def test_function_outside_range_of_gram_matrix_has_infinite_norm(reference):
    f = reference.K @ reference.y
    f[1] += 1e-5  # The second and third inputs are equal, and rounding explains about 1e-7.
    assert theory.squared_norm(reference, f) == np.inf
