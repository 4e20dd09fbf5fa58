"""The statement of a Gaussian-process model. Solvers compute with it."""

import copy
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core import validation
from gpstudy.core.conversion import ColumnKind, get_time_kinds
from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_dense_size
from gpstudy.core.validation import Array, make_read_only
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel, PyMCCovariance
from gpstudy.maths.kernels.validation import validate_kernel
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.row_scaling import Eigenbasis
from gpstudy.maths.solvers.selection import select_exact_path
from gpstudy.maths.spectrum import Spectrum

type Mean = float | Callable[[Array], ArrayLike]

_ARGUMENTS = ("X", "kernel", "rho", "sigma", "y", "mean")


class Problem:
    """f ~ N(mean, ρ²K) at the inputs X, observed as y = f + ε with ε ~ N(0, σ²).

    A problem cannot be changed; `replace` makes another. K and its spectrum are computed on
    first use, so a problem may have more rows than would fit in a Gram matrix.

    Parameters
    ----------
    X : (n,) or (n, d) array, or DataFrame
        Dates become days since 1970-01-01 UTC and durations days, so a length scale is in days.
    kernel : scikit-learn kernel, PyMC covariance, or function k(A, B) of two 2-D arrays
        A PyMC covariance must have numbers for its parameters.
    rho : float
        ρ, the standard deviation that multiplies the kernel.
    sigma : float, (n,) array or None
        σ, the standard deviation of the noise: one for all rows, which may be 0, or a positive one
        per row. None states the prior alone.
    y : (n,) array, optional
    mean : float, or function of an (n, d) array
        The prior mean of f.

    Attributes
    ----------
    lam : float, (n,) array or None
        λ* = σ²/ρ², the ridge at which KRR is the posterior mean.
    prior_mean : (n,) array
        The mean at X.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> gs.Problem([0, 0.5, 1], RBF(0.3), rho=2, sigma=[1, 1, 4], mean=10).lam
    array([0.25, 0.25, 4.  ])
    """

    X: Array
    kernel: Any  # A Kernel, whose own attributes, such as length_scale, model files read.
    rho: float
    sigma: float | Array | None
    y: Array | None
    mean: Mean
    lam: float | Array | None
    prior_mean: Array
    columns: list[Hashable] | None
    time_kinds: dict[int, ColumnKind]
    gram_matrix: GramMatrix

    def __init__(
        self,
        X: ArrayLike,
        kernel: Kernel | PyMCCovariance,
        rho: float,
        sigma: ArrayLike | None,
        y: ArrayLike | None = None,
        mean: Mean = 0.0,
    ) -> None:
        self._set_inputs(X, kernel)
        self._set_parameters(rho, sigma, y, mean)

    def _set_inputs(self, X: ArrayLike, kernel: Kernel | PyMCCovariance) -> None:
        inputs = make_read_only(validation.validate_inputs("X", X))
        validated_kernel = validate_kernel(kernel, inputs)
        vars(self).update(
            X=inputs,
            columns=validation.get_column_names(X),
            time_kinds=get_time_kinds(X),
            kernel=validated_kernel,
            gram_matrix=GramMatrix(validated_kernel, inputs),
        )

    def _set_parameters(
        self, rho: float, sigma: ArrayLike | None, y: ArrayLike | None, mean: Mean
    ) -> None:
        rho = validation.validate_positive("rho", rho)
        noise = None if sigma is None else _validate_sigma(sigma, self.n)
        vars(self).update(
            rho=rho,
            sigma=noise,
            lam=None if noise is None else (noise / rho) ** 2,
            y=None if y is None else make_read_only(validation.validate_vector("y", y, self.n)),
            mean=mean if callable(mean) else _validate_constant_mean(mean),
        )
        vars(self)["prior_mean"] = make_read_only(self.evaluate_mean(self.X))
        vars(self).pop("eigenbasis", None)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Problem cannot be changed; use problem.replace({name}=...)")

    def __repr__(self) -> str:
        sigma = "one per row" if isinstance(self.sigma, np.ndarray) else self.sigma
        mean = "a function" if callable(self.mean) else self.mean
        return (
            f"Problem(n={self.n}, d={self.X.shape[1]}, kernel={self.kernel!r}, rho={self.rho:g}, "
            f"sigma={sigma}, y={'None' if self.y is None else 'given'}, mean={mean})"
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, which shares the cached results that remain valid."""
        if unknown := changes.keys() - _ARGUMENTS:
            raise InputError(f"replace takes {', '.join(_ARGUMENTS)}, got {min(unknown)!r}")
        new = {name: getattr(self, name) for name in _ARGUMENTS} | changes
        result = copy.copy(self)
        if "X" in changes:
            result._set_inputs(new["X"], new["kernel"])
            result.gram_matrix.spectra = self.gram_matrix.spectra
        elif "kernel" in changes:
            kernel = validate_kernel(new["kernel"], self.X)
            vars(result).update(kernel=kernel, gram_matrix=self.gram_matrix.with_kernel(kernel))
        result._set_parameters(new["rho"], new["sigma"], new["y"], new["mean"])
        return result

    @property
    def n(self) -> int:
        """The number of inputs."""
        return len(self.X)

    @property
    def has_mean(self) -> bool:
        return callable(self.mean) or self.mean != 0

    @property
    def is_noiseless(self) -> bool:
        return isinstance(self.sigma, float) and self.sigma == 0

    @property
    def K(self) -> Array:
        """The Gram matrix, shape (n, n)."""
        return self.gram_matrix.matrix

    @property
    def spectrum(self) -> Spectrum:
        """The eigendecomposition of K."""
        return self.gram_matrix.spectrum

    @cached_property
    def eigenbasis(self) -> Eigenbasis:
        """Coordinates in which both the prior and the noise are diagonal."""
        return Eigenbasis.from_gram(self.gram_matrix, self.sigma)

    def gram(self, A: ArrayLike, B: ArrayLike | None = None) -> Array:
        """Return the kernel matrix k(A, B), or k(A, A) if B is None."""
        if B is not None:
            return evaluate_kernel(self.kernel, self.validate_inputs(A), self.validate_inputs(B))
        inputs = self.validate_inputs(A)
        require_dense_size(len(inputs), "X with X_test")
        return self.gram_matrix.for_inputs(inputs).matrix

    def features(self, X: ArrayLike) -> Array:
        """Return Φ at X: the kernel's features, or else a square root of its Gram matrix."""
        return self.gram_matrix.for_inputs(
            self.X if X is self.X else self.validate_inputs(X)
        ).features()

    def evaluate_mean(self, X: ArrayLike) -> Array:
        """Return the prior mean at each row of X."""
        inputs = self.X if X is self.X else self.validate_inputs(X)
        if callable(self.mean):
            return validation.evaluate_function("mean", self.mean, inputs)
        return np.broadcast_to(self.mean, len(inputs))

    def validate_inputs(self, X_test: ArrayLike) -> Array:
        """Convert `X_test` to an (m, d) array. DataFrame columns are matched by name."""
        return validation.validate_new_inputs(
            "X_test", X_test, self.X.shape[1], self.columns, self.time_kinds
        )

    def with_inputs(self, X_test: ArrayLike | None) -> Array:
        """Return X followed by `X_test`, or X alone if `X_test` is None."""
        return self.X if X_test is None else np.vstack([self.X, self.validate_inputs(X_test)])

    def validate_ridges(self, lam: ArrayLike | None = None) -> Array:
        """Return `lam` or λ* as a 1-D array. Raise `InputError` if one is below rounding error."""
        if lam is None:
            ridges = np.array([self.to_textbook("one ridge λ*").lam])
        else:
            ridges = validation.validate_nonnegative_array("lam", lam)
        name = "sigma²/rho²" if lam is None else "lam"
        if ridges.min() == 0:
            select_exact_path(self.gram_matrix).require_least_norm(name)
        if ridges.max() > 0:
            select_exact_path(self.gram_matrix).require_solvable(ridges[ridges > 0].min(), name)
        return ridges

    def can_solve(self, lam: float) -> bool:
        """Return whether `validate_ridges` accepts `lam`."""
        try:
            self.validate_ridges(lam)
        except InputError:
            return False
        return True

    def validate_single_ridge(self, lam: ArrayLike) -> float:
        """Validate `lam` as one ridge for a dense solve, and return it."""
        ridges = self.validate_ridges(lam)
        if ridges.size != 1:
            raise InputError(f"lam must be one number, got {ridges.size} values")
        if ridges[0] > 0:
            self.gram_matrix.require_resolvable(ridges[0])
        return float(ridges[0])

    def require_y(self) -> Array:
        """Return y, or raise `InputError` if it is None."""
        if self.y is None:
            raise InputError("y is needed: give it to Problem(..., y=y)")
        return self.y

    def centre_y(self) -> Array:
        """Return y minus the prior mean."""
        return self.require_y() - self.prior_mean if self.has_mean else self.require_y()

    def require_sigma(self, allow_zero: bool = False) -> float | Array:
        """Return σ. Raise `InputError` if it is None, or if it is 0 without `allow_zero`."""
        if self.sigma is None:
            raise InputError("sigma is needed: with sigma=None, a Problem states the prior alone")
        if self.is_noiseless and not allow_zero:
            raise InputError(
                "sigma must be positive to sample or verify a posterior, got 0: without noise, y "
                "has no density given f"
            )
        return self.sigma

    def require_bayes_ridge(self) -> float | Array:
        """Return λ*, or raise `InputError` if it is below the rounding error of K."""
        ridge = (self.require_sigma() / self.rho) ** 2
        self.gram_matrix.require_resolvable(float(np.min(ridge)), "sigma²/rho²")
        return ridge

    def to_textbook(self, purpose: str) -> "TextbookProblem":
        """Return the problem of f minus its mean. The error for several σ names `purpose`."""
        if not isinstance(self.sigma, float):
            actual = "none" if self.sigma is None else "one per row"
            raise InputError(
                f"sigma must be one number for {purpose}, but the problem has {actual}"
            )
        if not self.has_mean:
            return cast(TextbookProblem, self)
        centred = self.replace(mean=0.0, y=None if self.y is None else self.centre_y())
        return cast(TextbookProblem, centred)


class TextbookProblem(Problem):
    """A problem with zero mean and one σ, as the theory assumes.

    This is only a type. It lets mypy prove that no formula gets a problem that it does not cover.
    """

    sigma: float
    lam: float


def require_problem(problem: object, name: str = "problem") -> None:
    if not isinstance(problem, Problem):
        raise InputError(f"{name} must be a gs.Problem, not a {type(problem).__name__}")


def _validate_sigma(sigma: ArrayLike, row_count: int) -> float | Array:
    values = validation.validate_finite_array("sigma", sigma)
    if values.size > 1:
        values = validation.validate_vector("sigma", values, row_count)
    if not validation.validate_nonnegative_array("sigma", values.ravel()).any():
        return 0.0
    if values.min() == 0:
        raise InputError(
            f"sigma must be positive in every row or 0 in all, got 0 at index {values.argmin()}"
        )
    return validation.validate_positive_per_row("sigma", values, row_count)


def _validate_constant_mean(mean: float) -> float:
    value = validation.validate_finite_array("mean", mean)
    if value.size != 1:
        raise InputError(
            f"mean must be one number, or a function of the inputs, got {value.size} values"
        )
    return float(value.item())
