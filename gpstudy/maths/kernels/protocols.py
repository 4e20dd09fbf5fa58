"""The types of kernel that gpstudy accepts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from gpstudy.core.validation import Array

if TYPE_CHECKING:
    from scipy import sparse

# k(A, B) for two 2-D arrays of inputs. Every scikit-learn kernel is one.
type Kernel = Callable[[Array, Array], Array]


@runtime_checkable
class WithAddedFeatures(Protocol):
    """A kernel that is `base` on `get_base_inputs`, plus ΦΦᵀ for Φ = `compute_added_features`."""

    base: Kernel

    def get_base_inputs(self, X: Array) -> Array: ...

    def compute_added_features(self, X: Array) -> Array: ...

    def compute_sparse_features(self, X: Array) -> "sparse.csr_array": ...


@runtime_checkable
class PyMCCovariance(Protocol):
    """A covariance function of `pm.gp.cov`, as seen without importing PyMC."""

    def __call__(self, X: Any, Xs: Any = None, diag: bool = False) -> Any: ...

    def full(self, X: Any, Xs: Any = None) -> Any: ...

    def diag(self, X: Any) -> Any: ...
