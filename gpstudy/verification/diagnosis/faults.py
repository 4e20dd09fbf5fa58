"""The known faults. Each is one entry of `FAULTS`, and a row in docs/verify.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.validation import EPS, Array
from gpstudy.maths.kernels.evaluation import evaluate_kernel, list_leaf_kernels
from gpstudy.maths.kernels.registry import KERNELS, RADIAL_KERNELS, find_kernel_entry
from gpstudy.verification.diagnosis.evidence import (
    PYMC_JITTER,
    ObservedParameters,
    ProblemVariant,
    get_min_length,
)
from gpstudy.verification.result import Aspect

_MAX_DISTANCE_ROWS = 2500
_MAX_CONDITIONAL_ROWS = 1000


class ModelFacts(NamedTuple):
    """What is known of a failing model without trying any variant of the problem `stated`.

    `observed_shapes` and `has_changed_inputs` are read only if `evaluation_failed`.
    """

    stated: ProblemVariant
    has_likelihood: bool = True
    fits_with_default_jitter: bool = False
    evaluation_failed: bool = False
    is_non_finite: bool = False
    observed_shapes: frozenset[tuple[int, ...]] = frozenset()
    has_changed_inputs: bool = False


@dataclass(frozen=True)
class Fault:
    """A known modelling error, and how to detect it.

    Attributes
    ----------
    variants : function
        The problems that a model with this fault would state, or none if it cannot have it. The
        fault is named if one of them reproduces the model.
    factor : function, optional
        The variant for one unknown positive number, which is fitted. `advice` may show it as
        {factor}.
    is_evident : function
        Whether the facts alone prove the fault.
    is_suspected : function
        Whether to offer `advice` as a hint when no cause is found.
    changes_y : bool
        Whether the variants have another y. Only the posterior shows that, and not the moments.
    affects_predictions : bool
        Whether it can make the reported f wrong while the likelihood is right.
    competes_with_fitted_faults : bool
        Whether it stays a candidate for a trace beside a fitted fault of the same aspect. If
        not, it counts as a special case of that fault.
    """

    name: str
    aspect: Aspect
    advice: str
    variants: Callable[[ProblemVariant, ObservedParameters], Sequence[ProblemVariant]] = (
        lambda stated, observed: []
    )
    factor: Callable[[ProblemVariant, float], ProblemVariant | None] | None = None
    is_evident: Callable[[ModelFacts], bool] = lambda facts: False
    is_suspected: Callable[[ModelFacts], bool] = lambda facts: False
    changes_y: bool = False
    affects_predictions: bool = False
    competes_with_fitted_faults: bool = False


def transform_lengths(
    stated: ProblemVariant, change: Callable[[Array], Array], kernel_type: type | None = None
) -> list[ProblemVariant]:
    """Apply `change` to the lengths of leaves of `kernel_type`, or of all non-periodic leaves."""
    if not isinstance(stated.kernel, sk.Kernel):
        return []
    kernel = clone(stated.kernel)
    parts = [part for part in list_leaf_kernels(kernel) if hasattr(part, "length_scale")]
    parts = [
        part
        for part in parts
        if (isinstance(part, kernel_type) if kernel_type else type(part) is not sk.ExpSineSquared)
    ]
    for part in parts:
        lengths = np.asarray(part.length_scale, dtype=float)
        with np.errstate(all="ignore"):
            part.length_scale = np.where(np.isinf(lengths), lengths, change(lengths)).tolist()
    return [stated.replace_fields(kernel=kernel)] if parts else []


def scale_lengths(stated: ProblemVariant, factor: float) -> ProblemVariant | None:
    return next(iter(transform_lengths(stated, lambda length: factor * length, sk.Kernel)), None)


def swap_kernel(stated: ProblemVariant, name: str) -> list[ProblemVariant]:
    """Swap each radial part in turn for the named kernel at the same lengths."""

    def list_replacements(kernel: sk.Kernel) -> list[sk.Kernel]:
        if type(kernel) in (sk.Sum, sk.Product):
            left = [type(kernel)(part, kernel.k2) for part in list_replacements(kernel.k1)]
            return left + [type(kernel)(kernel.k1, part) for part in list_replacements(kernel.k2)]
        entry = find_kernel_entry(kernel)
        is_other = entry is not None and entry.profile is not None and entry.name != name
        return [KERNELS[name].instantiate(lengthscale=kernel.length_scale)] if is_other else []

    return [stated.replace_fields(kernel=kernel) for kernel in list_replacements(stated.kernel)]


def add_jitter(stated: ProblemVariant, observed: ObservedParameters) -> list[ProblemVariant]:
    sizes = [10.0**-power for power in range(2, 9)]
    if observed.white_variance and observed.white_variance > 0:
        sizes.append(observed.white_variance)
    # A white variance equal to the noise variance is the fault "noise-in-f".
    noise = stated.typical_noise_variance
    return [
        stated.replace_fields(white_variance=size)
        for size in sizes
        if abs(size - noise) > noise / 100
    ]


def add_conditional_jitter(
    stated: ProblemVariant, observed: ObservedParameters
) -> list[ProblemVariant]:
    """Return the jitters of `gp.Marginal`'s conditional, and of `gp.Latent`'s with its prior's."""
    if stated.new_inputs is None:
        return []
    variants = add_jitter(stated, observed)
    if stated.n > _MAX_CONDITIONAL_ROWS:
        return variants
    return variants + [
        stated.replace_fields(white_variance=prior, conditional_jitter=variant.white_variance)
        for variant in variants
        for prior in (0.0, PYMC_JITTER)
    ]


def scale_conditional_jitter(stated: ProblemVariant, factor: float) -> ProblemVariant | None:
    if stated.new_inputs is None or stated.n > _MAX_CONDITIONAL_ROWS:
        return None
    # The search for `factor` covers 0.01 to 100, so the jitter covers 1e-6 to 0.01.
    return stated.replace_fields(white_variance=PYMC_JITTER, conditional_jitter=1e-4 * factor)


def add_observed_mean(stated: ProblemVariant, observed: ObservedParameters) -> list[ProblemVariant]:
    if (
        observed.mean is None
        or stated.mean.any()
        or np.allclose(observed.mean, stated.y.mean(), atol=0)
    ):
        return []
    return [stated.replace_fields(mean=observed.mean)]


def add_error_bars(stated: ProblemVariant, observed: ObservedParameters) -> list[ProblemVariant]:
    actual = observed.noise_variance
    if (
        actual is None
        or np.ndim(stated.sigma)
        or actual.min() <= 0
        or actual.max() < 1.02 * actual.min()
    ):
        return []
    return [stated.replace_fields(sigma=np.sqrt(actual))]


def remove_error_bars(stated: ProblemVariant, observed: ObservedParameters) -> list[ProblemVariant]:
    if observed.noise_variance is None or not np.ndim(stated.sigma):
        return []
    return [stated.replace_fields(sigma=np.sqrt(abs(observed.noise_variance.mean())))]


def rescale_y(stated: ProblemVariant, observed: ObservedParameters) -> list[ProblemVariant]:
    size = abs(observed.scale)
    mean = observed.shift + observed.scale * stated.mean
    variant = stated.replace_fields(rho=size * stated.rho, sigma=size * stated.sigma, mean=mean)
    return [variant] if abs(size - 1) > 1e-3 else []


def _is_stock_kernel(stated: ProblemVariant) -> bool:
    """Return whether it has only scikit-learn's own classes. A subclass may need its columns."""
    return all(type(leaf).__module__ == sk.__name__ for leaf in list_leaf_kernels(stated.kernel))


def use_distances_as_inputs(stated: ProblemVariant) -> list[ProblemVariant]:
    """Use the distance matrix as X. PyMC takes its first columns, or all if input_dim is n."""
    X = stated.X
    takes_any_width = _is_stock_kernel(stated)
    if stated.new_inputs is not None or stated.n > _MAX_DISTANCE_ROWS or not takes_any_width:
        return []
    distances = cdist(X, X)
    return [
        stated.replace_fields(X=x)
        for x in (distances[:, :1], distances[:, : X.shape[1]], distances)
    ]


def swap_input_columns(stated: ProblemVariant) -> list[ProblemVariant]:
    X = stated.X
    if X.shape[1] < 2 or stated.new_inputs is not None:
        return []
    # Another kernel may take a column for an index.
    orders = [slice(None, None, -1)] if _is_stock_kernel(stated) else []
    variants = [stated.replace_fields(X=X[:, order]) for order in orders]
    if np.prod([float(len(np.unique(column))) for column in X.T]) == len(X):
        other_order = X[np.lexsort(X.T)]
        variants += [
            stated.replace_fields(X=other_order[:, order]) for order in [slice(None), *orders]
        ]
    return variants


def recenter_new_inputs(stated: ProblemVariant) -> list[ProblemVariant]:
    X, new = stated.X, stated.new_inputs
    if new is None:
        return []
    midranges = [(x.min(axis=0) + x.max(axis=0)) / 2 for x in (X, new)]
    shifts = [midranges[0] - midranges[1], X.mean(axis=0) - new.mean(axis=0)]
    return [stated.replace_fields(new_inputs=new + shift) for shift in shifts]


def estimate_distance_rounding(stated: ProblemVariant) -> float:
    """Return the rounding error of PyMC's x² − 2xx′ + x′², in squared lengths."""
    shortest = get_min_length(stated.kernel)
    return float(EPS * (np.abs(stated.X).min(axis=0).max() / shortest) ** 2)


def has_distance_rounding(facts: ModelFacts) -> bool:
    """Return whether that rounding can break a Cholesky factorisation, or matters beside σ²."""
    stated = facts.stated
    error = estimate_distance_rounding(stated) * stated.rho**2
    if facts.evaluation_failed:
        return error > 1e-8
    return error > 1e-3 * stated.typical_noise_variance > 0


def has_column_observations(facts: ModelFacts) -> bool:
    n = facts.stated.n
    return n > 1 and not facts.observed_shapes.isdisjoint({(n, 1), (n, n)})


def use_pymc_distances(stated: ProblemVariant) -> list[ProblemVariant]:
    entry = find_kernel_entry(stated.kernel)
    if entry is None or not entry.pymc_equivalents or estimate_distance_rounding(stated) < 1e-12:
        return []
    inverse_length, unit_kernel = 1 / np.asarray(stated.kernel.length_scale), entry.instantiate()

    def kernel(A: Array, B: Array) -> Array:
        A, B = A * inverse_length, B * inverse_length
        compute_squared_error = np.square(A).sum(axis=1)[:, None] + np.square(B).sum(axis=1)
        distances = np.sqrt((-2 * (A @ B.T) + compute_squared_error).clip(0) + 1e-12)
        return evaluate_kernel(unit_kernel, np.zeros((1, 1)), distances.reshape(-1, 1)).reshape(
            len(A), -1
        )

    return [stated.replace_fields(kernel=kernel)]


def _build_length_fault(name: str, advice: str, change: Callable[[Array], Array]) -> Fault:
    return Fault(name, "kernel", advice, lambda stated, _: transform_lengths(stated, change))


def _build_kernel_fault(name: str) -> Fault:
    advice = f"The model's kernel is {KERNELS[name].title}."
    return Fault(
        f"kernel-is-{name}",
        "kernel",
        advice,
        lambda stated, _: swap_kernel(stated, name),
        competes_with_fitted_faults=True,
    )


_NO_FACTOR_N = "Neither the kernel nor the noise should be scaled by n."

FAULTS = [
    Fault(
        "variance-for-sd",
        "noise",
        "It has σ² for σ: a variance was given for a standard deviation. Pass σ as the "
        "likelihood's sigma.",
        lambda stated, _: [stated.replace_fields(sigma=stated.sigma**2)],
    ),
    Fault(
        "sd-for-variance",
        "noise",
        "The standard deviation σ is used as the noise variance. Square it.",
        lambda stated, _: [stated.replace_fields(sigma=np.sqrt(stated.sigma))],
    ),
    Fault(
        "rho-not-squared",
        "amplitude",
        "The kernel is multiplied by ρ. Multiply it by ρ².",
        lambda stated, _: [stated.replace_fields(rho=np.sqrt(stated.rho))],
    ),
    Fault(
        "rho-squared-twice",
        "amplitude",
        "ρ² was given for the standard deviation ρ, and squared again.",
        lambda stated, _: [stated.replace_fields(rho=stated.rho**2)],
    ),
    Fault(
        "rho-missing",
        "amplitude",
        "The kernel is not multiplied by ρ².",
        lambda stated, _: [stated.replace_fields(rho=1.0)],
    ),
    Fault(
        "rho-sigma-swapped",
        "amplitude",
        "ρ and σ are swapped.",
        lambda stated, _: (
            [stated.replace_fields(rho=stated.sigma, sigma=stated.rho)]
            if np.ndim(stated.sigma) == 0
            else []
        ),
    ),
    Fault(
        "ridge-times-n",
        "amplitude",
        f"The ridge is too large by the factor n, as when λ is taken for λ/n. {_NO_FACTOR_N}",
        lambda stated, _: [
            stated.replace_fields(rho=stated.rho / stated.n**0.5),
            stated.replace_fields(sigma=stated.sigma * stated.n**0.5),
        ],
    ),
    Fault(
        "ridge-over-n",
        "amplitude",
        f"The ridge is too small by the factor n, as when λ/n is taken for λ. {_NO_FACTOR_N}",
        lambda stated, _: [
            stated.replace_fields(rho=stated.rho * stated.n**0.5),
            stated.replace_fields(sigma=stated.sigma / stated.n**0.5),
        ],
    ),
    Fault(
        "jitter",
        "noise",
        "A jitter or white noise on the diagonal of the covariance is not small beside σ². Pass "
        "a far smaller jitter=, or rescale y.",
        lambda stated, observed: add_jitter(stated, observed) if stated.new_inputs is None else [],
        is_evident=lambda facts: facts.fits_with_default_jitter,
    ),
    Fault(
        "noise-in-f",
        "noise",
        "f includes the noise: its variance is too large by σ². Take WhiteNoise out of the "
        "covariance, or pass pred_noise=False.",
        lambda stated, _: [
            stated.replace_fields(white_variance=stated.typical_noise_variance),
            stated.replace_fields(reported_noise=stated.typical_noise_variance),
        ],
        affects_predictions=True,
    ),
    Fault(
        "error-bars-not-stated",
        "noise",
        "The model has an error bar per row, and the problem one σ. If that is meant, state it "
        "with one sigma per row.",
        add_error_bars,
    ),
    Fault(
        "error-bars-ignored",
        "noise",
        "The problem has an error bar per row, and the model one σ for all rows.",
        remove_error_bars,
    ),
    Fault(
        "mean-not-stated",
        "mean",
        "The model has a mean function, and the problem none. If that is meant, state it with "
        "Problem(..., mean=...).",
        add_observed_mean,
    ),
    Fault(
        "mean-missing",
        "mean",
        "The problem has a mean, and the model none. Pass it as mean_func.",
        lambda stated, _: [stated.replace_fields(mean=0 * stated.mean, new_mean=0.0)],
    ),
    Fault(
        "centred-y",
        "mean",
        "The model subtracts the mean of y, and the problem does not. Centre y in both or neither.",
        lambda stated, _: [
            stated.replace_fields(mean=stated.mean + stated.y.mean()),
            stated.replace_fields(y=stated.y - stated.y.mean()),
        ],
    ),
    Fault(
        "scaled-y",
        "data",
        "The model observes y in other units, but keeps the problem's ρ and σ. Rescale y in both "
        "or neither.",
        rescale_y,
    ),
    Fault(
        "no-data",
        "data",
        "Its posterior is its prior, so the data never reach it. Pass y as observed=.",
        lambda stated, _: [stated.replace_fields(sigma=1e6 * stated.rho + stated.sigma)],
        is_evident=lambda facts: not facts.has_likelihood,
    ),
    Fault(
        "broadcast",
        "data",
        "Every value of f is compared with every y: a column was broadcast against a row. Give "
        "both the shape (n,).",
        lambda stated, _: [
            stated.replace_fields(
                y=np.full(stated.n, stated.y.mean()), sigma=stated.sigma / stated.n**0.5
            )
        ],
        is_evident=has_column_observations,
        changes_y=True,
    ),
    Fault(
        "inputs-changed",
        "data",
        "Its pm.Data holds other inputs than X, as it does after pm.set_data. Set the training "
        "data back, and pass the new inputs as set_data=.",
        lambda stated, observed: (
            [] if observed.inputs is None else [stated.replace_fields(X=observed.inputs)]
        ),
        is_evident=lambda facts: facts.has_changed_inputs and not facts.is_non_finite,
    ),
    Fault(
        "distances-as-inputs",
        "data",
        "The covariance was given a matrix of distances as X. Give it the inputs themselves.",
        lambda stated, _: use_distances_as_inputs(stated),
    ),
    Fault(
        "inputs-swapped",
        "kernel",
        "The inputs' columns, or the factors of a Kronecker product, are in the other order.",
        lambda stated, _: swap_input_columns(stated),
    ),
    Fault(
        "timestamps",
        "kernel",
        "The inputs lie far from zero, like timestamps, and PyMC's kernels lose their distances "
        "to rounding. Subtract the first input, or any common offset, from X.",
        lambda stated, _: use_pymc_distances(stated),
        is_suspected=has_distance_rounding,
    ),
    _build_length_fault(
        "length-doubled",
        "The length is twice what was meant, as it is if pm.gp.cov.Exponential, which is "
        "exp(−r/(2ℓ)), stands for Matern12.",
        lambda length: 2 * length,
    ),
    Fault(
        "periodic-length",
        "kernel",
        "PyMC's Periodic acts as the textbook periodic kernel with twice the length. Pass it "
        "half the length.",
        lambda stated, _: transform_lengths(stated, lambda length: 2 * length, sk.ExpSineSquared),
    ),
    _build_length_fault(
        "gamma-as-length",
        "gamma = 1/(2ℓ²) was given as the length. Pass ℓ = 1/√(2·gamma).",
        lambda length: 0.5 / length**2,
    ),
    _build_length_fault(
        "length-as-gamma",
        "The length was given as gamma. Use gamma = 1/(2ℓ²).",
        lambda length: (2 * length) ** -0.5,
    ),
    _build_length_fault(
        "length-inverted", "The length is inverted: ls and ls_inv are mixed up.", np.reciprocal
    ),
    *map(_build_kernel_fault, RADIAL_KERNELS),
    Fault(
        "length",
        "kernel",
        "Its length scale is {factor:.3g} times the problem's.",
        factor=scale_lengths,
    ),
    Fault(
        "jitter",
        "predictions",
        "The conditional's jitter changes them. Pass it the jitter= of the prior or the marginal "
        "likelihood, which is 1e-6 by default.",
        add_conditional_jitter,
        factor=scale_conditional_jitter,
        affects_predictions=True,
    ),
    Fault(
        "basis-recentred",
        "predictions",
        "The new inputs are centred on their own middle. Keep the centre of the training inputs.",
        lambda stated, _: recenter_new_inputs(stated),
        affects_predictions=True,
    ),
]
