"""Part a program that gives full-size results and, beside them, totals down the columns, as a backward pass does.

One loop would walk down each column, with a cache miss at every step. So the full-size results come first, in the
order of memory, and a second program then sweeps the rows for the totals. For the gradients of a layer norm:

    first     each row's mean and deviation, in one loop that may take its shortcuts;  the gradient of x
    second    sum(g * (x - mean) / deviation, axis=0);  sum(g, axis=0)

The second reads what the first has stored: its full-size results, and the values that it has for each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from actkit.backends.cpu.plan import SHORT_AXIS
from actkit.backends.cpu.runtime.arrays import Array
from actkit.backends.cpu.split_reductions import has_batch_inside
from actkit.ir.node import Node, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.program import Program, Shape, extract, length_at, reduced_shape
from actkit.schedule import layout
from actkit.schedule.stages import by_shape, same_shape


class Parted(NamedTuple):
    first: Program  # its outputs are the results `full`, and then the values for each row
    first_reads: list[int]
    full: tuple[int, ...]
    second: Program
    second_reads: list[int]  # places among the inputs, followed by the outputs of the first
    totals: list[int]
    row_shape: Shape


def parted(program: Program, inputs: Sequence[Array], results: Sequence[Array]) -> Parted | None:
    """None for a program of any other kind."""
    finals = by_shape([array.layout.shape for array in results])
    if len(finals) < 2:
        return None
    full, totals = finals[-1], sorted(at for final in finals[:-1] for at in final)
    main, early = results[full[0]].layout, [program.outputs[at] for at in full]
    along_rows = [node for node in walk(early) if node.op in REDUCTIONS]
    down_columns = [node for node in program.reductions if node not in along_rows]
    row_axes, shapes = {node.axes for node in along_rows}, program.shapes([array.layout.shape for array in inputs])
    late = [program.outputs[at] for at in totals]
    if (
        len(row_axes) > 1
        or not all(any(node in down_columns for node in walk([output])) for output in late)
        or any(node.axes in row_axes for node in down_columns)
        or not all(same_shape(shapes[node], main.shape) for node in (*early, *(n.args[0] for n in down_columns)))
        or not (row_axes or all(_is_slow_to_walk(main, node.axes[0]) for node in down_columns))
        or any(_is_overwritten(array, results[at]) for at in full for array in inputs)
    ):
        return None
    row_shape = reduced_shape(main.shape, next(iter(row_axes), ()))
    stored = tuple(node for node in _for_each_row(program, late, along_rows, shapes) if node not in early)
    if not all(same_shape(shapes[node], row_shape) for node in stored):
        return None
    if (key := ("parted", full, stored)) not in program.cache:
        made = [*early, *stored]
        places = {node: at for at, node in enumerate([*program.inputs, *made])}
        second, reads = extract(late, [*places])
        program.cache[key] = *extract(made, program.inputs), second, [[*places.values()][at] for at in reads]
    first, first_reads, second, second_reads = program.cache[key]
    return Parted(first, first_reads, full, second, second_reads, totals, row_shape)


def _is_slow_to_walk(array: layout.Layout, axis: int) -> bool:
    return length_at(array.shape, axis) > SHORT_AXIS and has_batch_inside(array, axis)


def _is_overwritten(array: Array, result: Array) -> bool:
    return array.example is not None and result.example is not None and layout.coincide(array.layout, result.layout)


def _for_each_row(program: Program, roots: list[Node], reductions: list[Node], shapes: dict[Node, Shape]) -> list[Node]:
    """The topmost values beneath the roots that follow from these reductions and from numbers alone."""
    follows, numbers = set(reductions), {node for node in program.nodes if not shapes[node]}
    for node in program.nodes:
        is_step = node.op not in REDUCTIONS
        if is_step and follows.intersection(node.args) and all(arg in follows or arg in numbers for arg in node.args):
            follows.add(node)
    return [*dict.fromkeys(arg for node in walk(roots, follows) for arg in node.args if arg in follows)]
