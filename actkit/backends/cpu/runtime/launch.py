"""Record the script of a task: read its arrays, check them, make the results, and run a job for each stage."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from actkit.backends.cpu.recorder import Stages
from actkit.backends.cpu.runtime.arrays import Array, NumPyArrays
from actkit.backends.cpu.runtime.running import Jobs
from actkit.backends.task import Task
from actkit.ir.formula import Formula
from actkit.schedule import checks as geometry
from actkit.schedule import layout, memory
from actkit.schedule import stages as scheduler
from actkit.schedule.layout import Layout


def record(task: Task, library: NumPyArrays, jobs: Jobs) -> int:
    """Gives the script's result."""
    script, formula = library.script, task.formula
    numbers, input_references, out_references = task.split(script.arguments)
    given = _read(library, [*input_references, *out_references], [*task.arrays, *task.outs])
    inputs, outs = given[: len(task.arrays)], given[len(task.arrays) :]

    # The example has passed most of these checks already. They are made again so that they become guards.
    layouts = [array.layout for array in inputs]
    shapes = geometry.checked_shapes(formula, layouts, [out.layout for out in outs])
    for at, out in enumerate(outs):
        geometry.require(library.is_writable(out))
        if any(_overlap(library, out, other) for other in outs[:at]):
            raise ValueError(memory.OUTS_OVERLAP)
        library.note_write(out)

    results = outs or [
        library.new_result(shape, layout.result_order(in_graph, result.axes, task.order, layouts), type)
        for shape, in_graph, result, type in zip(shapes.results, shapes.in_graph, formula.results, task.dtypes)
    ]
    if not all(0 in shape for shape in shapes.results):
        targets = [
            array._replace(layout=layout.placed(array.layout, result.axes, len(in_graph)))
            for array, result, in_graph in zip(results, formula.results, shapes.in_graph)
        ]
        known = [*_scalars(formula, jobs, formula.counts([each.shape for each in layouts]), numbers), *inputs]
        # Results of different shapes may be written by different stages, of which only the last may be in place.
        last = scheduler.by_shape(shapes.in_graph)[-1]
        written = [(out, target.layout if at in last else None) for at, (out, target) in enumerate(zip(outs, targets))]
        reads = [_unaliased(library, known[index], written) for index in formula.program_inputs]
        Stages(library, jobs).run(formula.program, reads, targets)
    references = [result.reference for result in results]
    return script.new_tuple(references) if formula.is_tuple else references[0]


def _read(library: NumPyArrays, references: Sequence[int], examples: Sequence[Any]) -> list[Array]:
    """An array that the example has twice, as a call in place does, is read once."""
    found: dict[int, Array] = {}
    for reference, example in zip(references, examples):
        if id(example) in found:
            library.script.guard("equal", reference, found[id(example)].reference)
        else:
            found[id(example)] = library.read(reference, example)
            layout.fix_unit_strides(found[id(example)].layout)
    return [found[id(example)] for example in examples]


def _scalars(formula: Formula, jobs: Jobs, counts: Sequence[int], numbers: Sequence[int]) -> list[Array]:
    """The formula's scalars, as 0-d arrays in the script's frame."""
    program, script, known = formula.scalars, jobs.script, [*counts, *numbers]
    if not program.outputs:
        return []
    function = jobs.scalars_function(program, sum(index < len(counts) for index in formula.scalar_inputs))
    words = script.words([0] * len(program.outputs))
    script.call(function, script.words([known[index] for index in formula.scalar_inputs]), words)
    return [Array(Layout((), (), node.type.bits // 8, words + 8 * at)) for at, node in enumerate(program.outputs)]


def _overlap(library: NumPyArrays, a: Array, b: Array) -> bool:
    """Views whose extents meet may only interleave, as the two halves of each row do. NumPy can tell."""
    if layout.lie_apart(a.layout, b.layout):
        return False
    question = _on_views(memory.may_overlap, library.view)
    return library.script.ask(question, a.reference, b.reference, answer=question(a.example, b.example))


def _unaliased(library: NumPyArrays, array: Array, outs: Sequence[tuple[Array, Layout | None]]) -> Array:
    """An input, or a copy of it if writing to `outs` could change an element before that is read.

    Each out comes with the layout that an input may have to be overwritten in place, if there is one.
    """
    if array.example is None or all(
        (in_place and layout.coincide(array.layout, in_place)) or not _overlap(library, array, out)
        for out, in_place in outs
    ):
        return array
    shape = array.layout.shape
    copy = library.new_temporary(
        shape, layout.axis_order(shape, "K", [array.layout]), library.view(array.example).dtype
    )
    library.script.call_python(_on_views(np.copyto, library.view), copy.reference, array.reference)
    return copy


def _on_views(function: Callable[[Any, Any], Any], view: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(view(a), view(b))
