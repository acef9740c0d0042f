"""Programs whose reductions do not share one loop: over the whole array, over several axes, or over a parameter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actkit.backends import memory
from actkit.backends.cpu.launch import prepare
from actkit.backends.stages import Stage, split
from actkit.graph import types
from actkit.graph.node import make
from actkit.graph.program import Program, Shape, broadcast

_MOST_KEPT = 1 << 21  # elements; a larger costly value is computed again, as memory is slower than that

Step = Callable[..., Any]


def fuses(program: Program, shape: Shape, inputs: Sequence[Any]) -> bool:
    """Whether every reduction runs over the whole of one and the same axis."""
    axes = {node.attr for node in program.reductions}
    if len(axes) != 1 or None in axes:
        return not axes
    (axis,), shapes = axes, program.shapes([array.shape for array in inputs])
    return all(shapes[node.args[0]][axis:][:1] == shape[axis:][:1] for node in program.reductions)


def stages_of(program: Program, shape: Shape) -> list[Stage]:
    return split(program, program.reductions, keep=math.prod(shape) <= _MOST_KEPT)


def staged(program: Program, shape: Shape) -> Step:
    """A function of the inputs and the outputs, of one layout. It plans each stage when that first runs."""
    *stages, last = stages_of(program, shape)
    steps: dict[int, Step] = {}

    def run(*arrays: Any) -> Any:
        values, outs = list(arrays[: len(program.inputs)]), arrays[len(program.inputs) :]
        for at, stage in enumerate(stages):
            inputs = [values[index] for index in stage.reads]
            values.append((steps.get(at) or steps.setdefault(at, _step(stage, inputs)))(*inputs))
        arrays = (*(values[index] for index in last.reads), *outs)
        return (steps.get(-1) or steps.setdefault(-1, prepare(last.program, shape, arrays).trusting))(*arrays)

    return run


def _step(stage: Stage, inputs: list[Any]) -> Step:
    (value,), reduction = stage.program.outputs, stage.reduction
    shape, dtype = broadcast(array.shape for array in inputs), types.numpy_dtype(value.type)
    if reduction is None:
        return _allocating(stage.program, shape, inputs, shape, dtype)
    shape = (1,) * (-(reduction.attr or -1) - len(shape)) + shape
    axis = reduction.attr
    if axis is None:  # reduce one axis here, and NumPy the far fewer numbers that are left
        fastest = memory.axis_order(shape, "K", inputs)[-1]
        axis = (fastest if shape[fastest] >= 64 else shape.index(max(shape))) - len(shape)
    kept = (*shape[:axis], 1, *shape[axis:][1:])
    if 0 in shape:
        if reduction.op != "sum":
            raise ValueError(f"an empty array has no {reduction.op}; pass one with elements")
        return lambda *_: np.zeros(() if reduction.attr is None else kept, dtype)
    partly = _allocating(Program.of([make(reduction.op, value.type, value, attr=axis)]), shape, inputs, kept, dtype)
    if reduction.attr is not None:
        return partly
    finish = {"sum": np.add, "max": np.maximum, "min": np.minimum}[reduction.op].reduce

    def wholly(*inputs: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.array(finish(partly(*inputs), None, np.float64), dtype)

    return wholly


def _allocating(program: Program, shape: Shape, inputs: list[Any], result: Shape, dtype: Any) -> Step:
    new = memory.allocator(np.empty, result, memory.axis_order(result, "K", inputs), dtype)
    launch = prepare(program, shape, [*inputs, new()]).trusting
    return lambda *inputs: launch(*inputs, new())
