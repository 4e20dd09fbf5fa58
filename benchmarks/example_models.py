"""The verdicts of `verify` on ten models after PyMC's examples, each correct and with a bug.

They were written after the method was final, with simulated data. Each function takes `is_faulty`,
adds its variables to the current model, and returns the intended function and other arguments.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, Matern

import gpstudy as gs
from benchmarks.harness import print_result

cov = pm.gp.cov
rng = np.random.default_rng(0)
N = 48
X = np.linspace(0, 10, N)[:, None]
Y = np.sin(X[:, 0]) + 0.5 * rng.normal(size=N)
AXES = [np.linspace(0, 5, 8)[:, None], np.linspace(0, 3, 6)[:, None]]
GRID = pm.math.cartesian(*AXES)
Y_GRID = np.sin(GRID[:, 0]) * np.cos(6 * GRID[:, 1]) + 0.5 * rng.normal(size=N)
OUTPUTS = pm.math.cartesian(X[::3], np.arange(3))
Y_OUTPUTS = np.sin(OUTPUTS[:, 0] / 2 + OUTPUTS[:, 1] / 2) + 0.3 * rng.normal(size=N)
SITES = rng.uniform(0, 1, (N, 2))
COVARIATE = rng.normal(size=N)
TRIALS = rng.integers(20, 60, N)
POSITIVES = rng.binomial(TRIALS, special.expit(np.sin(3 * SITES[:, 0]) - 0.3 * COVARIATE - 1))


def build_prevalence(is_faulty):
    """malaria_prevalence. The bug passes the probability as logit_p."""
    kernel = cov.Matern32(2, pm.Gamma("ls", mu=0.5, sigma=0.15))
    s = pm.gp.HSGP([40, 40], c=2.5, cov_func=kernel).prior("s", pm.Data("X", SITES))
    logit = pm.Normal("b0") + pm.Normal("b1") * pm.Data("elevation", COVARIATE) + s
    p = pm.Deterministic("p", pm.math.invlogit(logit))
    pm.Binomial("positives", TRIALS, logit_p=p if is_faulty else logit, observed=POSITIVES)

    def likelihood(s, b0, b1):
        return stats.binom(TRIALS, special.expit(b0 + b1 * COVARIATE + s))

    options = {"var": "s", "likelihood": likelihood}
    return lambda ls: gs.Problem(SITES, Matern(ls), 1, None, POSITIVES), options


def build_rough_hsgp(is_faulty):
    """malaria_prevalence, its comparison of kernels. The bug passes σ as a precision."""
    eta, error = pm.Exponential("eta", scale=4), pm.HalfNormal("error")
    gp = pm.gp.HSGP([400], c=10, cov_func=eta**2 * cov.Matern32(1, pm.Gamma("ls", 0.5, 1)))
    scale = {"tau" if is_faulty else "sigma": error}
    pm.Normal("y", gp.prior("s", pm.Data("X", X)), **scale, observed=Y)
    return lambda ls, eta, error: gs.Problem(X, Matern(ls), eta, error, Y), {"var": "s"}


def build_areal_counts(is_faulty):
    """nyc_bym, an ICAR prior mixed with independent effects. The bug omits the square roots."""
    adjacency = (cdist(*[np.indices((8, 6)).reshape(2, -1).T] * 2) == 1).astype(int)
    share, power = pm.Beta("share", 0.5, 0.5), 1 if is_faulty else 0.5
    mixture = (1 - share) ** power * pm.Normal("theta", shape=N)
    mixture += share**power * pm.ICAR("phi", adjacency)
    f = pm.Deterministic("f", pm.HalfNormal("sigma") * mixture)
    pm.Poisson("y", pt.exp(np.log(TRIALS) + pm.Normal("b0") + f), observed=POSITIVES)
    # PyMC's ICAR constrains the sum softly, with an sd of 0.001 N.
    spatial = np.linalg.inv(np.diag(adjacency.sum(axis=1)) - adjacency + (0.001 * N) ** -2)

    def intended(share, sigma):
        kernel = cov.Coregion(1, B=(1 - share) * np.eye(N) + share * spatial)
        return gs.Problem(np.arange(N), kernel, sigma, None, POSITIVES)

    return intended, {"likelihood": lambda f, b0: stats.poisson(TRIALS * np.exp(b0 + f))}


def add_output_covariance(rank):
    W = pm.Normal("W", 0, 3, shape=(3, rank), initval=np.arange(3 * rank).reshape(3, -1) / 5 - 0.3)
    return W, pm.Gamma("kappa", 1.5, 1, shape=3)


def build_intrinsic_coregionalization(is_faulty):
    """MOGP-Coregion-Hadamard, one kernel, with predictions. The bug omits kappa."""
    W, kappa = add_output_covariance(2)
    B = pm.Deterministic("B", W @ W.T + (0 if is_faulty else pt.diag(kappa)))
    kernel = cov.ExpQuad(2, pm.Gamma("ell", 2, 0.5), active_dims=[0])
    gp = pm.gp.Marginal(cov_func=kernel * cov.Coregion(2, B=B, active_dims=[1]))
    gp.marginal_likelihood("f", OUTPUTS, Y_OUTPUTS, pm.HalfNormal("sigma", 3))
    X_test = OUTPUTS[::5] + np.array([0.3, 0])
    gp.conditional("preds", X_test)

    def intended(ell, W, kappa, sigma):
        outputs = cov.Coregion(2, B=W @ W.T + np.diag(kappa), active_dims=[1])
        kernel = cov.ExpQuad(2, ell, active_dims=[0]) * outputs
        return gs.Problem(OUTPUTS, kernel, 1, sigma, Y_OUTPUTS)

    return intended, {"X_test": X_test, "test_var": "preds"}


def build_linear_coregionalization(is_faulty):
    """MOGP-Coregion-Hadamard, two kernels. The bug gives both the first length."""

    def build_kernel(ell, eta, B):
        smooth = eta[0] ** 2 * cov.ExpQuad(2, ell[0], active_dims=[0])
        rough = eta[1] ** 2 * cov.Matern32(2, ell[1], active_dims=[0])
        return (smooth + rough) * cov.Coregion(2, B=B, active_dims=[1])

    W, kappa = add_output_covariance(1)
    ell, eta = pm.Gamma("ell", 2, 0.5, shape=2), pm.Gamma("eta", 3, 1, shape=2)
    kernel = build_kernel(ell[[0, 0]] if is_faulty else ell, eta, W @ W.T + pt.diag(kappa))
    gp = pm.gp.Marginal(cov_func=kernel)
    gp.marginal_likelihood("f", OUTPUTS, Y_OUTPUTS, pm.HalfNormal("sigma", 3))

    def intended(ell, eta, W, kappa, sigma):
        kernel = build_kernel(ell, eta, W @ W.T + np.diag(kappa))
        return gs.Problem(OUTPUTS, kernel, 1, sigma, Y_OUTPUTS)

    return intended, {}


def build_grid_problem(ls1, ls2, eta, sigma):
    def evaluate_product(A, B):
        cosine = np.cos(2 * np.pi * (A[:, 1:] - B[:, 1]) / ls2)
        return Matern(ls1, nu=2.5)(A[:, :1], B[:, :1]) * cosine

    return gs.Problem(GRID, evaluate_product, eta, sigma, Y_GRID)


def build_marginal_kronecker(is_faulty):
    """GP-Kron, marginal. The bug scales both factors."""
    variance = pm.HalfNormal("eta", 2) ** 2
    first = (variance if is_faulty else 1) * cov.Matern52(1, pm.Gamma("ls1", 2, 2))
    gp = pm.gp.MarginalKron(cov_funcs=[first, variance * cov.Cosine(1, pm.Gamma("ls2", 2, 2))])
    gp.marginal_likelihood("y", AXES, Y_GRID, pm.HalfNormal("sigma", 2))
    return build_grid_problem, {}


def build_latent_kronecker(is_faulty):
    """GP-Kron, latent, with predictions. The bug swaps the two lengths."""
    lengths = [pm.TruncatedNormal(name, 1, 0.5, lower=0.5, upper=1.5) for name in ("ls1", "ls2")]
    ls1, ls2 = lengths[::-1] if is_faulty else lengths
    second = pm.HalfNormal("eta", 0.5) ** 2 * cov.Cosine(1, ls2)
    gp = pm.gp.LatentKron(cov_funcs=[cov.Matern52(1, ls1), second])
    pm.Normal("y", gp.prior("f", AXES), pm.HalfNormal("sigma", 0.5), observed=Y_GRID)
    gp.conditional("f_test", GRID[::5] + 0.3)
    return build_grid_problem, {"X_test": GRID[::5] + 0.3}


def build_hierarchical_hsgp(is_faulty):
    """HSGP-Advanced, curves around a shared mean. The bug omits the offsets' amplitude."""
    ell = pm.Deterministic("ell", pt.softplus(pm.Normal("raw_ell")))
    eta_mean, eta_offset = pm.Gamma("eta_mean", 2, 2), pm.Gamma("eta_offset", 2, 2)
    basis, weights = pm.gp.HSGP([100], c=4, cov_func=cov.Matern52(1, ell)).prior_linearized(X[::3])
    coefficients = eta_mean * pm.Normal("mean", shape=(100, 1))
    coefficients += (1 if is_faulty else eta_offset) * pm.Normal("offsets", shape=(100, 3))
    f = pm.Deterministic("f", (basis * weights) @ coefficients)
    pm.Normal("y", f, pm.Exponential("sigma", 1), observed=Y_OUTPUTS.reshape(-1, 3))

    def intended(ell, eta_mean, eta_offset, sigma):
        curves = cov.Coregion(2, B=eta_mean**2 + eta_offset**2 * np.eye(3), active_dims=[1])
        kernel = cov.Matern52(2, ell, active_dims=[0]) * curves
        return gs.Problem(OUTPUTS, kernel, 1, sigma, Y_OUTPUTS)

    return intended, {}


def build_births(is_faulty):
    """GP-Births, a trend, a season and weekdays. The bug leaves the period in unscaled units."""
    trend_kernel = pm.HalfNormal("eta") ** 2 * cov.ExpQuad(1, pm.LogNormal("ell", 1, 0.3))
    season_kernel = cov.Periodic(1, 365.25 if is_faulty else 2.5, pm.LogNormal("smooth", 0, 0.3))
    f = pm.gp.HSGP([30], c=4, cov_func=trend_kernel).prior("trend", X)
    f += pm.gp.HSGPPeriodic(20, cov_func=season_kernel).prior("season", X)
    effects, weekday = pt.concatenate([[0], pm.Normal("days", shape=6)]), np.arange(N) % 7
    mean = pm.Deterministic("f", f + effects[weekday])
    pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=Y)

    def intended(eta, ell, smooth, days, sigma):
        kernel = eta**2 * RBF(ell) + ExpSineSquared(2 * smooth, 2.5)
        return gs.Problem(X, kernel, 1, sigma, Y, lambda _: np.append(0, days)[weekday])

    return intended, {}


def build_sparse(is_faulty):
    """GP-SparseApprox, FITC with predictions. The bug takes the Matérn 3/2 kernel."""
    kernel = (cov.Matern32 if is_faulty else cov.Matern52)(1, pm.Gamma("ell", 2, 1))
    gp = pm.gp.MarginalApprox("FITC", cov_func=pm.HalfCauchy("eta", 5) ** 2 * kernel)
    gp.marginal_likelihood("y", X, np.linspace(0, 10, 20)[:, None], Y, pm.HalfCauchy("sigma", 5))
    gp.conditional("f_test", X[::6] + 0.1)
    options = {"X_test": X[::6] + 0.1}
    return lambda ell, eta, sigma: gs.Problem(X, Matern(ell, nu=2.5), eta, sigma, Y), options


BUILDERS = [
    *(build_prevalence, build_rough_hsgp, build_areal_counts),
    *(build_intrinsic_coregionalization, build_linear_coregionalization),
    *(build_marginal_kronecker, build_latent_kronecker),
    *(build_hierarchical_hsgp, build_births, build_sparse),
]


def verify_example(build, is_faulty):
    """Return the verdict, or "refused", and the text that goes with it."""
    with pm.Model() as model:
        intended, options = build(is_faulty)
    try:
        result = gs.verify(model, intended, **options)
    except gs.InputError as error:
        return "refused", str(error)
    return result.verdict, f"cause {result.cause}. {result.summary}"


def run_benchmark(options):
    for is_faulty, label, expected in [(False, "correct", "pass"), (True, "faulty", "fail")]:
        verdicts = []
        for build in BUILDERS:
            verdict, text = verify_example(build, is_faulty)
            verdicts.append(verdict)
            print(f"  {label} {build.__name__.removeprefix('build_')}: {verdict}, {text}")
        print_result(f"{label} models that {expected}", verdicts.count(expected), at_least=10)
