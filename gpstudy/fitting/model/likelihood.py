"""The marginal likelihood of the hyperparameters, with its gradient and curvature."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from gpstudy.core.limits import KERNEL_BLOCK_CELLS, split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, Rows
from gpstudy.fitting.model.specification import Hyperparameters, Model
from gpstudy.maths.solvers.dense import Cholesky
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import compute_normal_log_density

# Above this size, the search starts near a mode, and the curvature costs little beside A⁻¹.
MAX_SEARCH_ROWS = 600


class LogParameters(NamedTuple):
    """The logarithms of the tuned hyperparameters. A field that is not tuned is empty.

    Lengthscales are in units of each input's sd, variances in units of the kernel's variance, and
    ρ in units of the target's sd. Only the prior uses `common_length`.
    """

    lengths: Array
    common_length: Array
    weights: Array
    row_noise: Array
    shared_noise: Array
    rho: Array


class Evaluation(NamedTuple):
    """The log likelihood. `curvature` is a positive semi-definite estimate of minus its Hessian."""

    value: float
    rho: float
    gradient: LogParameters | None = None
    curvature: Array | None = None


class Likelihood:
    """log N(y; mean, ρ²A), where A is the sum of the kernel, the feature blocks and the noise.

    ρ is profiled out, unless error bars fix the scale of the noise.
    """

    def __init__(self, model: Model, rows: Rows) -> None:
        self.model = model
        self.rows = rows
        self.mean = float(rows.y.mean())
        self._y = rows.y - self.mean
        fixed = model.fixed
        has_repeats = rows.unit_count < len(rows)
        shares_noise = model.has_priors and has_repeats and not fixed.sigma
        self.sizes = {
            "lengths": model.length_count,
            "common_length": int(model.has_priors and model.length_count > 1),
            "weights": model.design.feature_block_count,
            "row_noise": int(not fixed.lam),
            "shared_noise": int(shares_noise),
            "rho": int(rows.noise is not None and not fixed.rho and not fixed.sigma),
        }

    @property
    def has_curvature(self) -> bool:
        """Whether an evaluation with the gradient includes the curvature, for Fisher scoring."""
        return len(self.rows) > MAX_SEARCH_ROWS

    def fill_parameters(self, **values: float) -> LogParameters:
        """Return parameters with each field filled with its entry of `values`, or with 0."""
        return LogParameters(
            *(np.full(self.sizes[name], values.get(name, 0.0)) for name in LogParameters._fields)
        )

    def split(self, theta: Array) -> LogParameters:
        """Split the optimiser's vector `theta` into named views."""
        ends = np.cumsum([self.sizes[name] for name in LogParameters._fields])
        return LogParameters(*np.split(theta, ends[:-1]))

    @cached_property
    def kernel_variance(self) -> float:
        """The mean of k(x, x), which sets the scale of the other variances."""
        return 1.0 if self.model.fixed.is_radial else float(self._fixed_gram.diagonal.mean()) or 1.0

    def to_hyperparameters(self, log_params: LogParameters, rho: float) -> Hyperparameters:
        lengths = None
        if log_params.lengths.size:
            lengths = np.exp(log_params.lengths) * self.model.design.length_units
        weights = self.kernel_variance * np.exp(log_params.weights)
        tuned_noise = self.kernel_variance * float(np.exp(log_params.row_noise).sum())
        row_noise = self.model.fixed.lam or tuned_noise
        shared_noise = self.kernel_variance * float(np.exp(log_params.shared_noise).sum())
        return Hyperparameters(self.mean, rho, lengths, weights, row_noise, shared_noise)

    def __call__(self, log_params: LogParameters, gradient: bool = True) -> Evaluation:
        fixed, n = self.model.fixed, len(self._y)
        params = self.to_hyperparameters(log_params, np.nan)
        error_bars = np.zeros(n)
        if self.rows.noise is not None:
            rho = self._resolve_rho_with_error_bars(log_params, params)
            error_bars = (self.rows.noise / rho) ** 2
        if params.lengths is None:
            A = self._fixed_gram.matrix.copy()
        else:
            scaled = self._coordinates / params.lengths[self.model.design.length_indices]
            A, slope = self._evaluate_profile(scaled)
        cholesky = self._factorize(A.T, params, error_bars)
        alpha = cholesky.solve(self._y)
        quadratic = float(alpha @ self._y)
        if self.rows.noise is None:
            rho = fixed.resolve_rho(params.row_noise, quadratic, n)
        value = compute_normal_log_density(quadratic, cholesky.compute_log_determinant(), rho, n)
        if not gradient:
            return Evaluation(value, rho)

        curvature = None
        if self.has_curvature:
            products = self._multiply_variance_derivatives(params, alpha)
            if params.lengths is not None:
                products.lengths[:] = self._multiply_length_derivatives(slope, scaled, alpha)
            rho_product = 2 * (self._y - error_bars * alpha)
            curvature = self._compute_information(products, rho_product, cholesky) / rho**2

        # The lower triangle of W = A⁻¹ − ααᵀ/ρ². Each derivative is −½ tr(W ∂A).
        W = cholesky.invert_matrix(overwrite=True)
        W = linalg.blas.dsyr(-1 / rho**2, alpha, lower=1, a=W, overwrite_a=1)
        rho_gradient = quadratic / rho**2 - n + W.diagonal() @ error_bars
        row_gradient = -params.row_noise * W.trace() / 2
        if fixed.sigma and not fixed.rho:
            row_gradient -= rho_gradient / 2  # ρ = σ/√λ depends on the ridge.
        shared_gradient = 0.0
        if params.shared_noise:
            unit_sum = W.trace() / 2 + W[self._unit_pairs].sum()
            shared_gradient = -params.shared_noise * unit_sum
        traces = [
            np.sum(block * linalg.blas.dsymm(1, W, block, lower=1))
            for block in self._feature_blocks
        ]
        derivatives = self.fill_parameters(
            row_noise=row_gradient, shared_noise=shared_gradient, rho=rho_gradient
        )
        derivatives.weights[:] = -params.weights * traces / 2
        if params.lengths is not None:
            derivatives.lengths[:] = self._compute_length_gradient(W, slope, scaled)
        return Evaluation(value, rho, derivatives, curvature)

    def _evaluate_profile(self, scaled: Array) -> tuple[Array, Array]:
        """Return k(r) and −k′(r)/r between rows of `scaled`. Only the upper triangles are valid."""
        n = len(scaled)
        K, slope = np.zeros((n, n)), np.zeros((n, n))
        for rows in split_into_blocks(n, n, KERNEL_BLOCK_CELLS):
            block = rows, slice(rows.start, None)
            distances = cdist(scaled[rows], scaled[rows.start :])
            K[block], slope[block] = self.model.fixed.evaluate_profile(distances)
        return K, slope

    def _resolve_rho_with_error_bars(
        self, log_params: LogParameters, params: Hyperparameters
    ) -> float:
        """Return ρ for rows with error bars, where it cannot be profiled out."""
        if not log_params.rho.size:
            return self.model.fixed.resolve_rho(params.row_noise, np.nan, len(self._y))
        unit = (self._y.std() or 1.0) / np.sqrt(self.kernel_variance)
        return float(unit * np.exp(log_params.rho.item()))

    def _factorize(self, A: Array, params: Hyperparameters, error_bars: Array) -> Cholesky:
        """Add the features and the noise to the lower triangle of A, and factorize it in place."""
        for weight, block in zip(params.weights, self._feature_blocks, strict=True):
            A = linalg.blas.dsyrk(weight, block, beta=1, c=A, lower=1, overwrite_c=1)
        if params.shared_noise:
            A[self._unit_pairs] += params.shared_noise
        return Cholesky.factorize(A.T, params.lam + error_bars, overwrite=True)

    def _compute_length_gradient(self, W: Array, slope: Array, scaled: Array) -> Array:
        """Return the gradient in log ℓ, from ∂K/∂log ℓ = slope·(x − x′)². `W` is overwritten."""
        W *= slope.T
        np.fill_diagonal(W, 0)
        # Expanding the square avoids an n × n × d array.
        cross_terms = np.einsum("id,id->d", scaled, linalg.blas.dgemm(1.0, W, scaled))
        square_terms = (W.sum(axis=0) + W.sum(axis=1)) @ np.square(scaled)
        return np.bincount(self.model.design.length_indices, 2 * cross_terms - square_terms)

    def _multiply_variance_derivatives(
        self, params: Hyperparameters, alpha: Array
    ) -> LogParameters:
        """Return (∂A/∂θ)α with one row per parameter, which is zero except for the variances."""
        products = LogParameters(
            *(np.zeros((self.sizes[name], len(alpha))) for name in LogParameters._fields)
        )
        for index, block in enumerate(self._feature_blocks):
            products.weights[index] = params.weights[index] * (block @ (alpha @ block))
        products.row_noise[:] = params.row_noise * alpha
        unit_sums = np.bincount(self.rows.units, alpha)[self.rows.units]
        products.shared_noise[:] = params.shared_noise * unit_sums
        return products

    def _multiply_length_derivatives(self, slope: Array, scaled: Array, alpha: Array) -> Array:
        """Return (∂K/∂log ℓ)α with one row per lengthscale. `slope` loses its diagonal."""
        np.fill_diagonal(slope, 0)
        powers = np.column_stack([np.ones(len(scaled)), scaled, scaled**2])
        sums = linalg.blas.dsymm(1, slope.T, powers * alpha[:, None], lower=1)
        total, first, second = np.split(sums, [1, 1 + scaled.shape[1]], axis=1)
        products = np.zeros((self.sizes["lengths"], len(alpha)))
        by_coordinate = scaled**2 * total - 2 * scaled * first + second
        np.add.at(products, self.model.design.length_indices, by_coordinate.T)
        return products

    def _compute_information(
        self, products: LogParameters, rho_product: Array, cholesky: Cholesky
    ) -> Array:
        """Return ρ² times the average information: vᵢᵀA⁻¹vⱼ/2, for the `products` v = (∂A/∂θ)α.

        Its expectation is the Fisher information, which would take a matrix product per parameter.
        """
        fixed = self.model.fixed
        products.rho[:] = rho_product
        if fixed.sigma and not fixed.rho:
            products.row_noise[:] -= rho_product / 2  # ρ = σ/√λ depends on the ridge.
        whitened = cholesky.whiten(np.vstack([*products, rho_product]).T)
        information = linalg.blas.dgemm(0.5, whitened, whitened, trans_a=1)
        others, coupling = information[:-1, :-1], information[-1, :-1]
        rho_information = information[-1, -1]
        if fixed.rho or fixed.sigma or products.rho.size or not rho_information:
            return np.asarray(others)
        # ρ is profiled out, so it follows the other parameters.
        return np.asarray(others - np.outer(coupling, coupling) / rho_information)

    @cached_property
    def _feature_blocks(self) -> list[Array]:
        return self.model.design.build_feature_blocks(self.rows.X)

    @cached_property
    def _unit_pairs(self) -> tuple[Indices, ...]:
        """The indices below the diagonal at which two rows belong to the same unit."""
        return np.nonzero(np.tril(self.rows.units[:, None] == self.rows.units, -1))

    @cached_property
    def _coordinates(self) -> Array:
        coordinates = self.model.design.compute_coordinates(self.rows.X)
        return np.ascontiguousarray(coordinates - coordinates.mean(axis=0))

    @cached_property
    def _fixed_gram(self) -> GramMatrix:
        return GramMatrix(
            self.model.build_base_kernel(), self.model.design.compute_coordinates(self.rows.X)
        )
