"""A problem's kernel and mean as the functions that `pm.gp` takes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorLike, TensorVariable
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_DENSE_ROWS, require_array_size
from gpstudy.core.validation import evaluate_if_symbolic
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.kernels.from_pymc import PyMCKernel
from gpstudy.maths.kernels.registry import find_kernel_entry
from gpstudy.maths.problem import Problem, require_problem


class Covariance(pm.gp.cov.Covariance):
    """ρ²k for `pm.gp`, evaluated by the problem's own kernel on inputs with known values.

    Parameters
    ----------
    problem : Problem

    Attributes
    ----------
    jitter : float
        A replacement for PyMC's absolute 1e-6: 1e-12 times the mean prior variance. Above
        100 inputs it grows with n, as the rounding error of K does.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 1], RBF(), rho=2, sigma=0.5)
    >>> gs.Covariance(problem)(problem.X).eval(mode="FAST_COMPILE").round(2)
    array([[4.  , 2.43],
           [2.43, 4.  ]])
    """

    def __init__(self, problem: Problem) -> None:
        require_problem(problem)
        super().__init__(input_dim=problem.X.shape[1])
        self.problem = problem
        variance = problem.rho**2 * (float(problem.gram_matrix.diagonal.mean()) or 1.0)
        self.jitter = 1e-14 * max(problem.n, 100) * variance

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        rows, columns = evaluate_if_symbolic(X), evaluate_if_symbolic(Xs)
        if columns is not None:
            require_array_size(len(rows) * len(columns), "The cross-covariance")
        return pt.as_tensor(self.problem.rho**2 * self.problem.gram(rows, columns))

    def diag(self, X: TensorLike) -> TensorVariable:
        inputs = self.problem.validate_inputs(evaluate_if_symbolic(X))
        return pt.as_tensor(self.problem.rho**2 * evaluate_diagonal(self.problem.kernel, inputs))

    def to_pymc(self) -> pm.gp.cov.Covariance:
        """Return ρ²k built from PyMC's kernels, which have the spectral densities for HSGP."""
        return self.problem.rho**2 * _convert_to_pymc(self.problem.kernel, self.input_dim)  # type: ignore[return-value]


class Mean(pm.gp.mean.Mean):
    """A problem's prior mean for `pm.gp`, on inputs with known values.

    Parameters
    ----------
    problem : Problem

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 1], RBF(), rho=2, sigma=0.5, mean=lambda X: 3 * X[:, 0])
    >>> gs.Mean(problem)(problem.X).eval(mode="FAST_COMPILE")
    array([0., 3.])
    """

    def __init__(self, problem: Problem) -> None:
        require_problem(problem)
        self.problem = problem

    def __call__(self, X: TensorLike) -> TensorVariable:
        return pt.as_tensor(np.array(self.problem.evaluate_mean(evaluate_if_symbolic(X))))


def require_joint_covariance(problem: Problem, X_test: ArrayLike | None) -> None:
    """Refuse `X_test` if the covariance of f at X and `X_test` exceeds the dense limit."""
    row_count = len(problem.with_inputs(X_test))
    if X_test is not None and row_count > MAX_DENSE_ROWS:
        raise InputError(
            f"X with X_test has {row_count:,} rows, and a joint draw from a dense covariance is "
            f"limited to {MAX_DENSE_ROWS:,}. Use fewer test inputs, or the statespace, hsgp or "
            "weights model if the kernel allows it"
        )


def _convert_to_pymc(kernel: sk.Kernel, dimensions: int) -> pm.gp.cov.Covariance | float:
    if isinstance(kernel, PyMCKernel):
        return kernel.covariance  # type: ignore[return-value]
    if type(kernel) is sk.Sum:
        return _convert_to_pymc(kernel.k1, dimensions) + _convert_to_pymc(kernel.k2, dimensions)
    if type(kernel) is sk.Product:
        return _convert_to_pymc(kernel.k1, dimensions) * _convert_to_pymc(kernel.k2, dimensions)
    if type(kernel) is sk.ConstantKernel:
        return float(kernel.constant_value)
    if type(kernel) is sk.ExpSineSquared and dimensions == 1:
        return pm.gp.cov.Periodic(1, kernel.periodicity, kernel.length_scale / 2)
    if type(kernel) is sk.RationalQuadratic and dimensions == 1:
        return pm.gp.cov.RatQuad(1, kernel.alpha, kernel.length_scale)
    entry = find_kernel_entry(kernel)
    if entry is None or not entry.pymc_equivalents:
        raise InputError(f"kernel {kernel} has no equivalent among PyMC's covariances")
    equivalent = entry.pymc_equivalents[0]
    lengthscales = equivalent.length_factor * np.broadcast_to(kernel.length_scale, dimensions)
    covariance: pm.gp.cov.Covariance = getattr(pm.gp.cov, equivalent.name)(
        dimensions, ls=lengthscales
    )
    return covariance
