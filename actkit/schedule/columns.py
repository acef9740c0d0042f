"""Split a program that gives full-size results and, beside them, totals down the columns, as a backward pass does.

One loop would walk down each column. It could take none of the rows' fast paths, and on a CPU it would miss the cache
at every step. So the full-size results come first, in the order of memory, and a second program then sweeps the rows
for the totals. For the gradients of a layer norm:

    first     each row's mean and deviation, in one loop that may take its fast paths;  the gradient of x
    second    sum(g * (x - mean) / deviation, axis=0);  sum(g, axis=0)

The second reads what the first has stored: its full-size results, and the values that it has for each row.
"""

from typing import Any

from actkit.ir.node import Node, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.program import Program, Shape, extract, reduced_shape, varying
from actkit.schedule import layout
from actkit.schedule.arrays import Array, shapes_of
from actkit.schedule.recorder import Recorder
from actkit.schedule.stages import by_shape, same_shape


def run_in_two_parts(recorder: Recorder[Any], program: Program, inputs: list[Array], results: list[Array]) -> bool:
    """False, with nothing done, for a program of any other kind."""
    finals = by_shape(shapes_of(results))
    if len(finals) < 2:
        return False
    full, totals = finals[-1], sorted(at for final in finals[:-1] for at in final)
    main, early = results[full[0]].layout, [program.outputs[at] for at in full]
    along_rows = [node for node in walk(early) if node.op in REDUCTIONS]
    down_columns = [node for node in program.reductions if node not in along_rows]
    row_axes, shapes = {node.axes for node in along_rows}, program.shapes(shapes_of(inputs))
    late = [program.outputs[at] for at in totals]
    if (
        len(row_axes) > 1
        or not all(any(node in down_columns for node in walk([output])) for output in late)
        or any(node.axes in row_axes for node in down_columns)
        or not all(same_shape(shapes[node], main.shape) for node in (*early, *(n.args[0] for n in down_columns)))
        or not (row_axes or all(recorder.is_slow_to_walk(main, node.axes[0]) for node in down_columns))
        or any(is_overwritten(array, results[at]) for at in full for array in inputs)
    ):
        return False
    row_shape = reduced_shape(main.shape, next(iter(row_axes), ()))
    stored = tuple(node for node in _row_values(late, along_rows, shapes) if node not in early)
    if not all(same_shape(shapes[node], row_shape) for node in stored):
        return False

    outputs = [results[at] for at in full]
    outputs += [recorder.temporary(row_shape, outputs[:1], node.type.bits // 8) for node in stored]
    known = dict(zip([*program.inputs, *early, *stored], [*inputs, *outputs]))
    if (key := ("two parts", full, stored)) not in program.cache:
        program.cache[key] = extract([*early, *stored], program.inputs), extract(late, [*known])
    (first, first_reads), (second, second_reads) = program.cache[key]
    recorder.run_program(first, [inputs[at] for at in first_reads], outputs)
    recorder.run_program(second, [[*known.values()][at] for at in second_reads], [results[at] for at in totals])
    return True


def is_overwritten(array: Array, result: Array) -> bool:
    return array.example is not None and result.example is not None and layout.coincide(array.layout, result.layout)


def _row_values(roots: list[Node], along_rows: list[Node], shapes: dict[Node, Shape]) -> list[Node]:
    """The topmost values beneath the roots that are computed from these reductions and from numbers alone."""
    nodes = walk(roots)
    full = varying(nodes, lambda node: bool(shapes[node]))
    per_row = {
        node
        for node in nodes
        if shapes[node] and node not in full and not any(each.op in REDUCTIONS for each in walk([node], along_rows))
    }
    return [*dict.fromkeys(arg for node in walk(roots, per_row) for arg in node.args if arg in per_row)]
