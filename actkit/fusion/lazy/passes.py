"""Compute values of one shape in one launch, which is found by the structure of their steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.fusion.lazy.values import Value, type_of, walk
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, input_node
from actkit.ir.program import Program, extract, last_axes
from actkit.ir.rewrite import substitute
from actkit.schedule.launches import LaunchCache
from actkit.support.caches import BoundedDict
from actkit.support.libraries import Library, library_of

MOST_PASSES = 512  # that keep their compiled code; the oldest goes first


class _Pass:
    def __init__(self, values: Sequence[Value], roots: Sequence[Value]) -> None:
        leaves = [value for value in values if value.step is None]
        nodes = {value: input_node(at, type_of(value)) for at, value in enumerate(leaves)}
        inputs = list(nodes.values())
        for value in values:
            if value.step:
                (nodes[value],) = spliced(value.step.program, [nodes[arg] for arg in value.args])
        program, used = extract([nodes[root] for root in roots], inputs)
        measured = Program.of(nodes[root] for root in roots)
        results = [Result(last_axes(len(roots[0].shape)), bool(program.reductions))] * len(roots)
        self.formula = replace(
            Formula.of_program(measured, 0),
            program=program,
            program_inputs=tuple(used),
            results=tuple(results),
            is_tuple=True,
        ).interned()
        self.cache = LaunchCache()  # the backend's takes its place after the first run


_passes = BoundedDict[tuple[Any, ...], _Pass](MOST_PASSES)


def spliced(program: Program, inputs: Sequence[Node]) -> tuple[Node, ...]:
    """Its outputs, with these nodes for its inputs."""
    assert all(inputs[node.index].type == node.type for node in program.inputs)
    return substitute(program.outputs, {node: inputs[node.index] for node in program.inputs})


def compiles(xp: Any) -> bool:
    """Whether a pass on this library's arrays would be compiled code here. Nothing else is worth deferring for."""
    try:
        backend = registry.choose(Library(xp.__name__, xp), ())
    except TypeError:  # another library's backend is forced
        return False
    return getattr(backend, "reuses_launches", False) is True


def run(roots: Sequence[Value], outs: Sequence[Any]) -> bool:
    """Write each value to its array. Every input is read as it was before. True if that took a new pass."""
    values = list(walk(roots))
    if len(roots) == 1 and _run_in_numpy(roots[0], outs[0], len(values)):
        return False
    numbers, arrays = {value: number for number, value in enumerate(values)}, []
    key: list[Any] = [type(outs[0]), *(out.dtype for out in outs), *map(numbers.__getitem__, roots)]
    for value in values:
        if value.step:
            key += value.step.program, *map(numbers.__getitem__, value.args)
        else:
            key += value.array.dtype, value.array.ndim
            arrays.append(value.array)
    found = known = _passes.get(tuple(key))
    if found is None:
        found = _passes.add(tuple(key), _Pass(values, roots))
    if found.cache.run((*arrays, *outs)) is not NotImplemented:
        return False
    library = library_of(outs[0])
    assert library is not None
    task, backend = Task("fuse", found.formula, (), arrays, library, tuple(outs)), registry.choose(library, outs)
    assert isinstance(backend, BuiltInBackend) and task.dtypes == tuple(out.dtype.name for out in outs)
    backend.run_task(task)
    found.cache = backend.launch_cache(task)
    return known is None


def _run_in_numpy(root: Value, out: Any, count: int) -> bool:
    """A copy or one simple step on contiguous arrays is left to the library, which needs no compiling."""
    step, arrays = root.step, [value.array for value in root.args or [root]]
    if step and (step.plain_ufunc is None or count > 1 + len(arrays) or any(array is None for array in arrays)):
        return False
    if not out.flags.forc or any(array.ndim and array.strides != out.strides for array in arrays):
        return False
    if any(array.ndim and array.shape != out.shape for array in arrays):
        return False
    if type(out) is not np.ndarray:
        return False
    if step and step.plain_ufunc:
        with np.errstate(all="ignore"):
            step.plain_ufunc(*arrays, out=out)
    else:
        np.copyto(out, *arrays)
    return True
