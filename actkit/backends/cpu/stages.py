"""Which reductions the CPU's loops can fuse, and how the stages of the other programs are run."""

import math
from collections.abc import Sequence

from actkit.backends import layout, scheduler
from actkit.backends.cpu.arrays import Array, NumPyArrays
from actkit.backends.cpu.running import Jobs
from actkit.backends.scheduler import Placement, Stage
from actkit.graph import types
from actkit.graph.node import Node, astype, make
from actkit.graph.program import Program, Shape, broadcast

# Storing a value and loading it again takes about as long as one exp while it stays in cache, and two from memory.
_PRICE_IN_CACHE, _PRICE_IN_MEMORY = 16, 32
_MOST_ELEMENTS_IN_CACHE = 1 << 21  # 8 MB of float32, a core's share of a last-level cache
_LONG_ENOUGH_TO_REDUCE = 64  # four vectors; along a shorter axis, the partial results would be too many


def run_stages(
    program: Program, domain: Shape, inputs: list[Array], results: Sequence[Array], library: NumPyArrays, jobs: Jobs
) -> None:
    shapes = program.shapes([array.layout.shape for array in inputs]) if program.reductions else {}
    is_new = results[0].example is None
    stages, stores_in_result = _schedule(program, domain, shapes, is_new)

    def run_stage(stage: Stage, inputs: list[Array]) -> Sequence[Array]:
        if stage.reduces:
            return _reduce(stage.program, inputs, library, jobs)
        shape = broadcast(array.layout.shape for array in inputs)
        stored = Array(results[0].layout) if stores_in_result else _new(library, shape, inputs, stage.makes[0])
        jobs.run(stage.program, shape, [*inputs, stored])
        return [stored]

    def release(array: Array) -> None:
        if array.layout is not results[0].layout:
            jobs.script.release(array.reference)

    inputs = scheduler.run_all_but_last(stages, inputs, run_stage, release)
    may_stream = not is_new and not any(
        array.example is not None and layout.coincide(array.layout, results[0].layout) for array in inputs
    )
    jobs.run(stages[-1].program, domain, [*inputs, *results], may_stream)


def _schedule(program: Program, domain: Shape, shapes: dict[Node, Shape], is_new: bool) -> tuple[list[Stage], bool]:
    placements = _placements(program, domain, shapes)
    if len(stages := scheduler.schedule(program, placements)) == 1:
        return stages, False

    def fits(node: Node) -> bool:
        return is_new and node.type == program.outputs[0].type and _same(shapes[node], domain)

    size = math.prod(domain)
    price = _PRICE_IN_CACHE if size <= _MOST_ELEMENTS_IN_CACHE else _PRICE_IN_MEMORY
    return scheduler.schedule_in_bounded_memory(program, placements, price, size, fits)


def _placements(program: Program, domain: Shape, shapes: dict[Node, Shape]) -> dict[Node, Placement]:
    """A loop can fuse reductions over one axis. Those of a stage before the last must have operands of one shape."""
    placements, seen = {}, list[Shape]()
    for node in program.reductions:
        shape, axis = shapes[node.args[0]], node.attr
        if not any(_same(shape, other) for other in seen):
            seen.append(shape)
        group = axis, next(at for at, other in enumerate(seen) if _same(shape, other))
        spans_domain = axis is not None and _same(shape[axis:][:1], domain[axis:][:1])
        placements[node] = Placement(group, nests=axis is not None, joins_last=spans_domain)
    return placements


def _same(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and a == b  # tuples of unlike lengths would be compared item by item first, making guards


def _reduce(program: Program, inputs: list[Array], library: NumPyArrays, jobs: Jobs) -> list[Array]:
    """The outputs of a program that are all reductions over one axis, or all over the whole array."""
    axis = program.outputs[0].attr
    domain = broadcast([(1,) * -(axis or -1), *(array.layout.shape for array in inputs)])
    if 0 in (domain if axis is None else [domain[axis]]):
        shape = () if axis is None else _without(domain, axis)
        return [_of_nothing(library, shape, node) for node in program.outputs]
    if axis is not None:
        return _reduce_along(program, domain, axis, inputs, library, jobs)

    # Reduce one axis, and then the far fewer numbers that are left.
    axis = layout.axis_order(domain, "K", [array.layout for array in inputs])[-1]
    if domain[axis] < _LONG_ENOUGH_TO_REDUCE:
        axis = max(range(len(domain)), key=domain.__getitem__)
    axis -= len(domain)
    first = program.part(make(node.op, node.type, *node.args, attr=axis) for node in program.outputs)
    results = []
    for node, partial in zip(program.outputs, _reduce_along(first, domain, axis, inputs, library, jobs)):
        size, itemsize = partial.layout.size, partial.layout.itemsize
        flat = Array(partial.layout._replace(shape=(size,), strides=(itemsize,)))
        wide = "float64" if node.type in types.FLOATS else node.type
        total = make(node.op, wide, astype(make("input", node.type, attr=0), wide), attr=-1)
        second = program.part([astype(total, node.type)])
        (result,) = _reduce_along(second, (size,), -1, [flat], library, jobs)
        jobs.script.release(partial.reference)
        results.append(result._replace(layout=result.layout._replace(shape=(), strides=())))
    return results


def _reduce_along(
    program: Program, domain: Shape, axis: int, inputs: list[Array], library: NumPyArrays, jobs: Jobs
) -> list[Array]:
    outputs = [_new(library, _without(domain, axis), inputs, node) for node in program.outputs]
    jobs.run(program, domain, [*inputs, *outputs])
    return outputs


def _of_nothing(library: NumPyArrays, shape: Shape, reduction: Node) -> Array:
    if reduction.op != "sum":
        raise ValueError(f"an empty array has no {reduction.op}; pass one with elements")
    zeros = _new(library, shape, [], reduction)
    library.script.call_python(lambda array: array.fill(0), zeros.reference)
    return zeros


def _without(domain: Shape, axis: int) -> Shape:
    """The shape of a reduction over this axis, which it keeps with a length of 1."""
    return (*domain[:axis], 1, *domain[axis:][1:])


def _new(library: NumPyArrays, shape: Shape, like: Sequence[Array], value: Node) -> Array:
    axes = layout.axis_order(shape, "K", [array.layout for array in like])
    return library.new_temporary(
        shape, axes, types.numpy_dtype(f"uint{types.BITS[value.type]}")
    )  # only the size counts
