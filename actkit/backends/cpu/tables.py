"""A costly formula of one 8-bit array has only 256 results for each combination of its other, small, inputs.

The same program computes those into a table, so the bits do not change, and a second loop looks each element up. For
`(x / 255) ** gamma` with a gamma for each of three channels, the table has the shape (3, 256).
"""

import math
from collections.abc import Sequence

from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.runtime.arrays import NumPyArrays
from actkit.ir import ops, types
from actkit.ir.node import Node, input_node, make, walk
from actkit.ir.program import Program, Shape, broadcast, varying
from actkit.schedule.arrays import Array, layouts_of, shapes_of
from actkit.schedule.layout import Layout
from actkit.schedule.recorder import Recorder

_ENTRIES = 256
_LEAST_COST = 48  # operations, for each result; a cheaper formula takes no longer than a gather
_LEAST_USES = 16  # of each entry, on average; this also pays for starting the further loops
_MOST_TABLES = 64  # as many of float32 about fill a first-level cache
_MOST_AXES = 64  # NumPy's limit; the tables have one more than the other inputs


def byte_input(program: Program, inputs: Sequence[Array]) -> int | None:
    """The position of the input to look up by, if that pays."""
    candidates = [at for at, node in enumerate(program.inputs) if node.type.bits == 8 and node.type != types.bool_]
    if not candidates or program.reductions:
        return None
    at = max(candidates, key=lambda at: inputs[at].layout.size)
    usual = walk(program.outputs, args=lambda node: node.args[2:] if node.op is ops.unlikely else node.args)
    cost = sum(node.op.cost for node in varying(usual, lambda node: node.index == at))
    # A formula that gathers already is never slower as one table.
    is_costly = cost >= _LEAST_COST * len(program.outputs) or any(node.op is ops.look_up for node in usual)
    if not is_costly or inputs[at].layout.size < _ENTRIES * _LEAST_USES:
        return None
    tables = math.prod(channels := _channels(inputs, at))
    fits = 0 < tables <= _MOST_TABLES and len(channels) < _MOST_AXES
    return at if fits and inputs[at].layout.size >= tables * _ENTRIES * _LEAST_USES else None


def run(recorder: Recorder[NumPyArrays], program: Program, inputs: list[Array], results: list[Array], at: int) -> None:
    """`at` is what `byte_input` gave. The results all have one shape."""
    layouts, channels = layouts_of(inputs), _channels(inputs, at)
    sources = [Array(x._replace(shape=(*x.shape, 1), strides=(*x.strides, 0)) if x.shape else x) for x in layouts]
    sources[at] = Array(Layout((_ENTRIES,), (1,), 1, types.EVERY_BYTE.ctypes.data))
    in_bytes = all(node.type in (types.uint8, types.int8) for node in program.outputs)
    shuffles = in_bytes and math.prod(channels) == 1 and host().register_bytes > 16  # AVX2 or AVX-512
    widened = program if shuffles else program.part(map(_widened, program.outputs))
    tables = [recorder.temporary((*channels, _ENTRIES), [], node.type.bits // 8) for node in widened.outputs]
    recorder.run_loop(widened, sources, tables)

    byte = input_node(0, types.uint8)
    reads, index = [inputs[at]], byte if shuffles else make(ops.convert, types.int32, byte)
    if math.prod(channels) > 1:
        reads.append(recorder.arrays.multiples(channels, _ENTRIES, types.int32))  # where each table starts
        index = index + input_node(1, types.int32)
    look_up, outputs = ops.look_up_byte if shuffles else ops.look_up, []
    for node, wide, table in zip(program.outputs, widened.outputs, tables):
        entry = make(look_up, wide.type, input_node(len(reads), types.int64), index)
        reads.append(Array(Layout((), (), 8, recorder.arrays.trace.words([table.layout.address]))))
        outputs.append(entry if wide is node else make(ops.convert, types.unsigned(node.type.bits), entry))
    recorder.run_loop(program.part(outputs), reads, results)


def _channels(inputs: Sequence[Array], at: int) -> Shape:
    """The shape of the other inputs together. There is a table for each of its elements."""
    return broadcast(shapes_of([*inputs[:at], *inputs[at + 1 :]]))


def _widened(node: Node) -> Node:
    """The same bits in at least 32, as the processor gathers no narrower elements."""
    if node.type.bits >= 32:
        return node
    bits = types.unsigned(node.type.bits)
    return make(ops.convert, types.uint32, node if node.type in (bits, types.bool_) else make(ops.bitcast, bits, node))
