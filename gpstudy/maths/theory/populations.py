"""Population spectra of a pool of inputs, and of the untruncated power-law kernel."""

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.kernels.power_law import PowerLawKernel
from gpstudy.maths.populations import Population
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.maths.risk import Risk
from gpstudy.maths.spectrum import Spectrum

_MIN_EXPLICIT_COUNT = 1024
# Gauss–Legendre panels in −log μ. They span 40 decades, far past any ridge that can be resolved.
_PANEL_COUNT, _PANEL_WIDTH, _NODE_COUNT = 46, 2.0, 10


class PoolPopulation(Population):
    """The uniform distribution on a pool of inputs. An input is a row index of the pool."""

    def __init__(self, problem: Problem) -> None:
        self._feature_matrix = problem.spectrum.compute_root()
        eigenvalues = problem.spectrum.values[: self._feature_matrix.shape[1]] / problem.n
        super().__init__(eigenvalues, self._get_features, float(problem.gram_matrix.diagonal.max()))

    def _get_features(self, row_indices: Array) -> Array:
        return self._feature_matrix.take(np.ravel(row_indices).astype(int), axis=0)

    def leverage(self, lam_n: float) -> float:
        """Return the exact supremum of ‖z‖² over the pool."""
        return float((np.square(self._feature_matrix) @ (1 / (self.eigenvalues + lam_n))).max())


def pool_population(problem: Problem) -> Population:
    """Return the problem's M inputs as a population, with μ*ⱼ = μⱼ(K)/M.

    It is exact for designs drawn from them with replacement. It approximates the distribution of
    the inputs only if M is much larger than n. Its `features` takes row indices.

    Parameters
    ----------
    problem : Problem
        Gives the kernel and the pool of inputs.

    Examples
    --------
    >>> pool_population(Problem([1.0, 3.0], lambda A, B: A @ B.T, rho=1, sigma=1)).eigenvalues
    array([5.])
    """
    require_problem(problem)
    return PoolPopulation(problem)


def compute_untruncated_spectrum(alpha: float, n: int) -> tuple[Array, Array]:
    """Return eigenvalues and multiplicities that give Σ h(j^−α) over all j, for smooth h.

    At least the first 2n are listed explicitly. The others become the nodes and weights of an
    integral over j, with the Euler–Maclaurin correction at its start.
    """
    explicit_count = max(_MIN_EXPLICIT_COUNT, 2 * n)
    head, head_counts = np.arange(1.0, explicit_count + 2) ** -alpha, np.ones(explicit_count + 1)
    head_counts[-2:] = 23 / 24, 1 / 24
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    start = alpha * np.log(explicit_count + 0.5)
    log_nodes = start + _PANEL_WIDTH * (np.arange(_PANEL_COUNT)[:, None] + (nodes + 1) / 2)
    counts = np.exp(log_nodes / alpha) / alpha * weights * _PANEL_WIDTH / 2
    # Beyond the last panel h is linear, so one node can carry all the remaining trace.
    end = start + _PANEL_WIDTH * _PANEL_COUNT
    return (
        np.concatenate([head, np.exp(-log_nodes).ravel(), [np.exp(-end)]]),
        np.concatenate([head_counts, counts.ravel(), [np.exp(end / alpha) / (alpha - 1)]]),
    )


def build_squared_power_law_kernel(alpha: float) -> PowerLawKernel:
    """Return the kernel E k(x, z)k(z, x′) for uniform z. Its eigenvalues are k's, squared."""
    return PowerLawKernel(2 * alpha, None)


def compute_population_risks(
    spectrum: Spectrum, squared: Array, trace: float, lam: Array, rho: float, sigma: float
) -> Risk:
    """Return the test error in its kernel form, averaged exactly over the test input z.

    `spectrum` is that of K, `squared` is E k_z k_zᵀ, and `trace` is E k(z, z).
    """
    mu, U = spectrum.values, spectrum.vectors
    weighted = np.einsum("ij,ij->j", U, squared @ U) / (mu + lam[:, None]) ** 2
    explained = (weighted * (mu + 2 * lam[:, None])).sum(axis=1)
    return Risk(rho**2 * (trace - explained), sigma**2 * weighted.sum(axis=1))
