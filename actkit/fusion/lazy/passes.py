"""A pass computes values of one shape in one launch. Its compiled code is found again by the structure of their ops."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from actkit.backends import registry
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.fusion.lazy.values import LazyValue, structure, walk
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, input_node
from actkit.ir.program import Program, extract, last_axes
from actkit.ir.rewrite import substitute
from actkit.schedule.launches import LaunchCache
from actkit.support.caches import BoundedDict
from actkit.support.libraries import Library, library_of

_compiled = BoundedDict[tuple[Any, ...], tuple[Formula, LaunchCache]](512)
_type_and_rank = attrgetter("dtype", "ndim")


def compiles(xp: Any) -> bool:
    """Whether a pass on this library's arrays would be compiled code here. Nothing else is worth deferring for."""
    try:
        backend = registry.choose(Library(xp.__name__, xp), ())
    except TypeError:  # another library's backend is forced
        return False
    return getattr(backend, "reuses_launches", False) is True


def run(roots: Sequence[LazyValue], outs: Sequence[Any]) -> bool:
    """Write each value to its array, reading every input as it was before. Returns whether the pass was a new one."""
    values = list(walk(roots))
    arrays = [value.array for value in values if value.op is None]
    key = type(outs[0]), *map(values.index, roots), *structure(values, _type_and_rank)
    if (known := _compiled.get(key)) and known[1].run((*arrays, *outs)) is not NotImplemented:
        return False
    formula, library = known[0] if known else _formula(values, roots), library_of(outs[0])
    assert library is not None
    task, backend = Task("fuse", formula, (), arrays, library, tuple(outs)), registry.choose(library, outs)
    assert isinstance(backend, BuiltInBackend) and task.dtypes == tuple(out.dtype.name for out in outs)
    backend.run_task(task)
    _compiled.add(key, (formula, backend.launch_cache(task)))
    return known is None


def _formula(values: Sequence[LazyValue], roots: Sequence[LazyValue]) -> Formula:
    leaves = [value for value in values if value.op is None]
    nodes = {value: input_node(at, value.type) for at, value in enumerate(leaves)}
    for value in values:
        if value.op:
            (nodes[value],) = inlined(value.op, [nodes[arg] for arg in value.args])
    outputs = [nodes[root] for root in roots]
    program, used = extract(outputs, [nodes[value] for value in leaves])
    results = (Result(last_axes(len(roots[0].shape)), bool(program.reductions)),) * len(roots)
    formula = Formula.of_program(Program.of(outputs), 0)
    return replace(formula, program=program, program_inputs=tuple(used), results=results, is_tuple=True).interned()


def inlined(program: Program, inputs: Sequence[Node]) -> tuple[Node, ...]:
    """The program's outputs, with these nodes in place of its inputs."""
    assert all(inputs[node.index].type == node.type for node in program.inputs)
    return substitute(program.outputs, {node: inputs[node.index] for node in program.inputs})
