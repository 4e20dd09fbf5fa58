"""A Matérn process on one input as a PyTensor function of its innovations, in O(n) time.

`LongNormal` draws the innovations, and `build_markov_process` maps them to the process.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph import Apply, Op, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import NormalRV

from gpstudy.core.validation import Array
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.markov import root
from gpstudy.maths.solvers.markov.chain import to_numba_input
from gpstudy.maths.solvers.markov.compiling import SOURCE_DIGEST, compile_recursion
from gpstudy.maths.solvers.markov.steps import Process


def build_markov_process(gram: GramMatrix, z: TensorVariable, scale: float) -> TensorVariable:
    """Return scale·Lz, where LLᵀ is the Matérn part of K. `z` is in the inputs' sorted order."""
    process, gaps, decays = chain = gram.chain
    product = RootProduct(process.sizes, transposed=False)
    arrays = (np.array(process.rates), gaps, decays, scale * chain.compute_loadings())
    values = cast(TensorVariable, product(z, *arrays))
    return values if gram.ordering.ranks is None else values[gram.ordering.ranks]


class RootProduct(Op):
    """The op Lv, or Lᵀv if `transposed`, for Matérn terms with the state dimensions `sizes`.

    All other numbers are inputs, so that one compiled model serves any data and lengthscales.
    """

    __props__ = ("sizes", "transposed")
    gufunc_signature = "(n),(t),(n),(t,n),(n,d)->(n)"

    def __init__(self, sizes: tuple[int, ...], transposed: bool) -> None:
        self.sizes = sizes
        self.transposed = transposed

    @property
    def recursion(self) -> Callable[..., None]:
        return root.multiply_transposed if self.transposed else root.multiply_root

    @property
    def unused_covariance(self) -> tuple[tuple[float, ...], ...]:
        """A placeholder for the process's Σ, of which the recursions read only the shape."""
        return tuple(map(tuple, np.eye(sum(self.sizes)).tolist()))

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(value).astype("float64") for value in inputs]
        return Apply(self, tensors, [tensors[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        vector, rates, gaps, decays, loadings = map(to_numba_input, inputs)
        process = Process(tuple(rates.tolist()), self.sizes, self.unused_covariance)
        output_storage[0][0] = product = np.empty(len(vector))
        self.recursion(process, gaps, decays, loadings, vector, product)

    def infer_shape(self, node: Apply, input_shapes: Sequence[Any]) -> list[Any]:
        return [input_shapes[0]]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        vector_gradient = RootProduct(self.sizes, not self.transposed)(cotangents[0], *inputs[1:])
        undefined_gradients = [
            grad_not_implemented(self, i, inputs[i]) for i in range(1, len(inputs))
        ]
        return [cast(Variable, vector_gradient), *undefined_gradients]


def _register_numba_implementation() -> None:
    """Register a compiled `RootProduct`. Without it, PyTensor calls `perform` in object mode."""
    from numba.np.unsafe.ndarray import to_fixed_tuple
    from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

    def compile_product(op: RootProduct, **_: Any) -> tuple[Callable[..., Array], int]:
        recursion, sizes, covariance = op.recursion, op.sizes, op.unused_covariance
        term_count = len(sizes)
        as_tuple: Any = to_fixed_tuple

        def multiply(
            vector: Array, rates: Array, gaps: Array, decays: Array, loadings: Array
        ) -> Array:
            process = Process(as_tuple(rates, term_count), sizes, covariance)
            result = np.empty(len(vector))
            recursion(process, gaps, decays, loadings, vector, result)
            return result

        return numba.njit(multiply), SOURCE_DIGEST

    register_funcify_default_op_cache_key(RootProduct)(compile_product)


with contextlib.suppress(ImportError):
    _register_numba_implementation()


@compile_recursion
def _fill_standard_normal(rng: np.random.Generator, values: Array) -> None:
    for index in range(len(values)):
        values[index] = rng.standard_normal()


class _LongNormalRV(NormalRV):
    """Draws with Numba's copy of NumPy's algorithm, without compiling the rest of the graph."""

    is_stackable = True

    def rng_fn(self, rng: np.random.Generator, *arguments: Any, **_: Any) -> Array:
        mean, sd, size = arguments
        values = np.empty(np.broadcast_shapes(np.shape(mean), np.shape(sd), size or ()))
        _fill_standard_normal(rng, values.reshape(-1))
        values *= sd
        values += mean
        return values


class LongNormal(pm.Normal):
    """`pm.Normal` for long vectors. It gives the same draws, several times as fast."""

    rv_op = _LongNormalRV()
