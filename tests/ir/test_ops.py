"""Every operation's definition is true, and every backend implements what the definitions ask of it."""

import inspect
import pickle
import sys

import numpy as np
import pytest
from array_api_compat import array_namespace

import actkit
from actkit.backends.array_api.evaluate import evaluate
from actkit.backends.cpu.codegen.builder import Value, Writer
from actkit.backends.cpu.codegen.machine import LEVELS, describe
from actkit.backends.cpu.codegen.vector import Vectors
from actkit.backends.cuda.codegen import printer
from actkit.ir import ops, types
from actkit.ir.node import OPS, Op, constant, extremes, input_node, make, walk
from actkit.ir.program import Program
from actkit.ir.ranges import Range
from actkit.lower import pipeline
from tests.lower.test_math import BINARY, UNARY

ON_FLOATS = [op for op in ops.ELEMENTWISE.values() if "b" not in op.takes + op.gives]
MACHINES = {level: describe("x86_64", level, set(features)) for level, features in LEVELS.items()}
TARGETS = {"cuda": printer.TARGET} | {level: machine.target for level, machine in MACHINES.items()}


def applied(op, type):
    return op(*(input_node(at, types.bool_ if letter == "b" else type) for at, letter in enumerate(op.takes)))


def test_every_function_has_a_row_that_checks_its_values():
    tested_elsewhere = {"nextafter", "fma", "flush", "bell"}  # the last three are only for built-ins
    assert {op.name for op in ON_FLOATS} - tested_elsewhere <= {row.name for row in (*UNARY, *BINARY)}


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("op", ON_FLOATS, ids=str)
def test_a_derivative_agrees_with_central_differences(op):
    kernel = actkit.kernel(lambda *args: getattr(array_namespace(*args), op.name)(*args))
    points = np.array([[-2.6, -0.7, 0.3, 0.8, 1.7], [1.1, 0.45, -1.3, 2.3, 0.6], [0.2, -0.4, 1.9, 0.7, -1.2]])
    points, step = points[: len(op.takes)], 1e-6
    with actkit.use_backend("array-api"):  # which compiles nothing
        for at, nudge in enumerate(np.eye(len(points))[:, :, None] * step):
            expected = (kernel(*(points + nudge)) - kernel(*(points - nudge))) / (2 * step)
            defined = np.isfinite(expected)
            assert defined.any()
            found = actkit.vjp(kernel, at)(1.0, *points)
            np.testing.assert_allclose(found[defined], expected[defined], rtol=1e-6, atol=1e-8)


def test_a_derivative_cannot_be_left_out():
    with pytest.raises(TypeError, match="derivative"):
        ops.Elementwise("rsqrt_without_a_derivative", "f->f", portable=lambda x: 1 / ops.sqrt(x))
    assert inspect.signature(ops.Traced).parameters["portable"].default is inspect.Parameter.empty


@pytest.mark.parametrize("op", [op for op in ops.TRACED if op.range and not set(op.takes) & set("b?")], ids=str)
def test_a_range_rule_holds(op):
    rng, checked = np.random.default_rng(0), 0
    for type in {"f": [types.float64], "i": [types.int64], "n": [types.float64, types.int64]}[op.gives]:
        node = applied(op, type)
        program = pipeline.for_array_api(Program.of([node]), {})
        for _ in range(200):
            bounds = np.sort(rng.integers(-9, 10, (len(node.args), 2))).astype(type).tolist()
            bounds[1:] = [[high, high] if rng.random() < 0.3 else [low, high] for low, high in bounds[1:]]
            if ends := extremes(node, [Range(*each) for each in bounds]):
                operands = np.meshgrid(*(np.arange(low, high + 1).astype(type) for low, high in bounds))
                (values,) = evaluate(program, np, operands)
                assert min(ends) <= values.min() and values.max() <= max(ends), bounds
                checked += 1
    assert checked


@pytest.mark.parametrize("target", TARGETS)
def test_every_function_lowers_to_what_a_target_implements(target):
    allowed = ops.PRIMITIVES | ops.PER_ROW | TARGETS[target].native
    for op in ops.ELEMENTWISE.values():
        for type in (types.float32, types.float64):
            assert {node.op for node in walk(pipeline.for_loop([applied(op, type)], TARGETS[target]))} <= allowed, op


def test_every_function_has_a_form_in_the_array_api_standard():
    strict = pytest.importorskip("array_api_strict")
    for op in ops.ELEMENTWISE.values():
        program = pipeline.for_array_api(Program.of([applied(op, types.float32)]), {})
        assert all(hasattr(strict, node.op.name) for node in program.nodes if node.args), op


def test_both_printers_implement_every_primitive():
    x, n, flag = input_node(0, types.float32), input_node(1, types.int64), input_node(2, types.bool_)
    nodes = [make(ops.convert, types.float32, n), make(ops.bitcast, types.int32, x), make(ops.look_up, x.type, n, n)]
    nodes += [ops.broadcast(x, n), ops.bounded(x, attr=Range(0, 1)), ops.libm(x, attr="sin"), constant(1, x.type)]
    others = ops.PRIMITIVES - {node.op for node in walk(nodes)}
    nodes += [op(*({"b": flag, "i": n}.get(letter, x) for letter in op.takes)) for op in others - {ops.where}]
    nodes += [ops.where(flag, x, -x)]
    assert {node.op for node in walk(nodes)} == ops.PRIMITIVES

    assert f"y{len(nodes) - 1} = " in printer.function([x, n, flag], tuple(nodes))
    vectors, values = Vectors(Writer(), MACHINES["x86-64"], 4), {}
    vectors.evaluate(nodes, values, lambda node: [Value(vectors.type(node.type), f"%x{node.index}")])
    assert values.keys() >= set(nodes)
    assert all(name.startswith("llvm.") for name in vectors.writer.others)  # none is a call to a decomposition


def test_a_program_unpickles_to_itself():
    program = Program.of([ops.sum(ops.exp(input_node(0, types.float32)) * 2, attr=(-1,))])
    assert pickle.loads(pickle.dumps(program)) is program


def test_a_constant_nan_keeps_its_sign():
    kernel = actkit.kernel(lambda x: (np.copysign(x, np.nan), np.copysign(x, -np.nan)))
    assert [each.item() for each in kernel(np.float32([2]))] == [2, -2]


def test_no_two_operations_have_one_name():
    modules = [module for name, module in [*sys.modules.items()] if name.startswith("actkit.")]
    defined = [each for module in modules for each in vars(module).values() if isinstance(each, Op)]
    assert ops.add in defined and [op for op in defined if OPS[op.name] is not op] == []
