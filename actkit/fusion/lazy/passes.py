"""A pass computes values of one shape in one launch. Its compiled code is found again by the structure of their ops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from actkit.backends import registry
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.fusion.lazy.values import LazyValue, walk
from actkit.ir import types
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, Precision, input_node
from actkit.ir.program import Program, extract, last_axes
from actkit.ir.rewrite import substitute
from actkit.lower.math.tools import bits, from_bits
from actkit.lower.relax import with_fast_functions
from actkit.lower.simplify import has_short_form
from actkit.schedule.launches import LaunchCache
from actkit.support.caches import BoundedDict
from actkit.support.libraries import Library, library_of


class Pass:
    """What all passes with one structure, types and ranks have in common."""

    def __init__(self, roots: Sequence[LazyValue], arrays: Sequence[Any], is_fast: bool) -> None:
        """The arrays are its inputs, in order."""
        self.launches, self.formula, values = LaunchCache(), None, walk(roots)
        if not any(value.op and value.op.expand for value in values):
            self.formula = _formula(roots, arrays, is_fast)
        self.functions = {value.op.function for value in values if value.op} - {None}  # the inexact ones

    def launch(self, arrays: Sequence[Any], outs: Sequence[Any]) -> None:
        """Write each value to its array, reading every input as it was before."""
        if self.launches.run((*arrays, *outs)) is NotImplemented:
            library = library_of(outs[0])
            assert library is not None and self.formula is not None
            task, backend = Task("fuse", self.formula, (), arrays, library, (*outs,)), registry.choose(library, outs)
            assert isinstance(backend, BuiltInBackend) and task.dtypes == tuple(out.dtype.name for out in outs)
            backend.run_task(task)
            self.launches = backend.launch_cache(task)


_passes = BoundedDict[tuple[Any, ...], Pass](512)


def find(roots: Sequence[LazyValue], kind: type, is_fast: bool) -> tuple[Pass, list[Any]]:
    """The pass that writes these values to arrays of this class, and the arrays that it reads.

    The key lists the values breadth first, which needs no recursion: an op, a leaf's type and rank, or the number
    of a value that has been listed before. That is unambiguous, as each op has a fixed number of arguments.

    All the leaves of one array are one input, so that it is loaded once, and `x - x.max()` is known not to be positive.
    """
    key: list[Any] = [kind, is_fast, len(roots)]
    numbers: dict[Any, int] = {}
    arrays, mentions = [], [*roots]
    for value in mentions:
        count, op = len(numbers), value.op
        if (number := numbers.setdefault(value if op else id(value.array), count)) < count:
            key.append(number)
        elif op:
            key.append(op)
            mentions += value.args
        else:
            arrays.append(value.array)
            key.append((value.array.dtype, len(value.shape)))
    whole = tuple(key)
    return _passes.get(whole) or _passes.add(whole, Pass(roots, arrays, is_fast)), arrays


def compiles(xp: Any) -> bool:
    """Whether a pass on this library's arrays would be compiled code here. Nothing else is worth deferring for."""
    return _compiles(xp, registry.forced.get(), registry.generation.value)


@cache
def _compiles(xp: Any, *_choice_depends_on: Any) -> bool:
    try:
        backend = registry.choose(Library(xp.__name__, xp), ())
    except TypeError:  # another library's backend is forced
        return False
    return getattr(backend, "reuses_launches", False) is True


def _formula(roots: Sequence[LazyValue], arrays: Sequence[Any], is_fast: bool) -> Formula:
    """Only functions become fast. Arithmetic may run either here or in NumPy, so it must keep NumPy's bits."""
    inputs = {id(array): input_node(at, types.of(array.dtype)) for at, array in enumerate(arrays)}
    nodes: dict[LazyValue, Node] = {}
    for value in walk(roots):
        if value.op is None:
            nodes[value] = inputs[id(value.array)]
        else:
            program, args = value.op.program, [nodes[arg] for arg in value.args]
            if is_fast and value.op.function:
                program = Program.of(with_fast_functions(program.outputs))
            if any(has_short_form(node) or node.precision is Precision.FAST for node in program.nodes):
                # An op's bits must not depend on what came before it in the pass, so its operands' ranges are hidden.
                args = [from_bits(bits(x)) if x.type.is_float and not x.type.is_half else x for x in args]
            (nodes[value],) = inlined(program, args)
    outputs = tuple(nodes[root] for root in roots)
    program, used = extract(outputs, [*inputs.values()])
    results = (Result(last_axes(len(roots[0].shape)), bool(program.reductions)),) * len(roots)
    formula = Formula.of_program(Program.of(outputs), 0)
    return replace(
        formula, program=program, program_inputs=tuple(used), results=results, is_tuple=True, is_fused=True
    ).interned()


def inlined(program: Program, inputs: Sequence[Node]) -> tuple[Node, ...]:
    """The program's outputs, with these nodes in place of its inputs."""
    assert all(inputs[node.index].type == node.type for node in program.inputs)
    return substitute(program.outputs, {node: inputs[node.index] for node in program.inputs})
