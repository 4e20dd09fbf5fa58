import pytensor.tensor as pt
from pytensor.raise_op import Assert

from gpstudy.simulation.graph.hoisting import find_invariants

x, data = pt.dvectors("x", "data")


def test_only_maximal_invariant_is_returned_once():
    invariant = pt.exp(pt.sin(data))
    assert find_invariants([x * invariant + invariant], [x]) == [invariant]


def test_invariant_output_is_returned():
    invariant = pt.exp(data)
    assert find_invariants([pt.sin(x), invariant], [x]) == [invariant]


def test_inputs_of_a_computed_variable_are_not_visited():
    variable = pt.exp(data)
    assert find_invariants([pt.sin(variable)], [variable]) == []


def test_scalar_condition_is_replaced_by_its_tensor():
    condition = pt.all(data > 0)
    assert find_invariants([Assert()(x, condition)], [x]) == [condition]
