"""The verifier refuses each kind of malformed graph, and the rewrite driver keeps its promises."""

import pytest

from actkit.ir import ops, types
from actkit.ir.node import input_node, make
from actkit.ir.program import Program
from actkit.ir.rewrite import expand, rewrite, substitute
from actkit.ir.verify import InvalidGraph, verify

X, Y = input_node(0, types.float32), input_node(1, types.float32)
WIDE, HALF, WHOLE = (input_node(2, type) for type in (types.float64, types.float16, types.int32))
MALFORMED = {
    "two types": (make(ops.add, types.float32, X, WIDE), "signature is nn->n"),
    "another result": (make(ops.add, types.float64, X, Y), "signature is nn->n"),
    "an integer": (make(ops.exp, types.int32, WHOLE), "signature is f->f"),
    "16 bits": (make(ops.exp, types.float16, HALF), "signature is f->f"),
    "too few operands": (make(ops.pow, types.float32, X), "signature is ff->f"),
    "no condition": (make(ops.where, types.float32, X, X, Y), "signature is btt->t"),
    "an attribute": (make(ops.add, types.float32, X, Y, attr=1), "attribute is 1"),
    "no axes": (make(ops.sum, types.float32, X), "attribute is None"),
    "unsorted axes": (make(ops.sum, types.float32, X, attr=(-1, -2)), "not negative and in order"),
    "axes from the front": (make(ops.sum, types.float32, X, attr=(0,)), "not negative and in order"),
}


@pytest.mark.parametrize(("node", "fault"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_program_is_refused_in_the_tests(node, fault):
    with pytest.raises(InvalidGraph, match=fault):
        Program.of([node])


def test_a_stage_may_hold_only_its_own_operations():
    verify([X + Y], "this stage", ops.PRIMITIVES)
    with pytest.raises(InvalidGraph, match=r"this stage has exp\(float32\) -> float32, but it is not allowed here"):
        verify([ops.exp(X + Y)], "this stage", ops.PRIMITIVES)


def test_a_rule_sees_each_node_once_before_and_after_its_operands_change():
    seen = []
    (root,) = rewrite([ops.exp(X) * ops.exp(X)], lambda old, new: seen.append((old, new)), {X: Y})
    assert seen == [(ops.exp(X), ops.exp(Y)), (ops.exp(X) * ops.exp(X), root)]
    assert root is ops.exp(Y) * ops.exp(Y)


def test_a_substitution_can_swap_two_nodes():
    assert substitute([X - Y], {X: Y, Y: X}) == (Y - X,)


def test_an_expansion_is_expanded_in_turn():
    forms = {ops.cosh: lambda x: ops.sinh(x) + ops.exp(-x), ops.sinh: lambda x: (ops.exp(x) - ops.exp(-x)) * 0.5}
    (root,) = expand([ops.cosh(X)], lambda node: forms[node.op](*node.args) if node.op in forms else None)
    assert root is (ops.exp(X) - ops.exp(-X)) * 0.5 + ops.exp(-X)
