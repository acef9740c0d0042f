"""A costly formula of one 8-bit array has only 256 results for each combination of its other, small, inputs.

The same program computes those into a table, so the bits do not change, and a second loop looks each element up. For
`(x / 255) ** gamma` with a gamma for each of three channels, the table has the shape (3, 256).
"""

import math
from collections.abc import Sequence

import numpy as np

from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.runtime.arrays import Array
from actkit.backends.cpu.runtime.running import Jobs
from actkit.backends.cpu.split_reductions import Levels
from actkit.ir import ops, types
from actkit.ir.node import Node, input_node, make
from actkit.ir.program import Program, broadcast
from actkit.schedule.layout import Layout, dense_strides

_ENTRIES = 256
_LEAST_COST = 48  # operations, for each result; a cheaper formula takes no longer than a gather
_LEAST_USES = 16  # of each entry, on average; this also pays for starting the further loops
_MOST_TABLES = 64  # as many of float32 about fill a first-level cache
_EVERY_BYTE = np.arange(_ENTRIES, dtype=np.uint8)


def byte_input(program: Program, inputs: Sequence[Array]) -> int | None:
    """The position of the input to look up by, if that pays."""
    candidates = [at for at, node in enumerate(program.inputs) if node.type in (types.uint8, types.int8)]
    if not candidates or program.reductions or program.cost < _LEAST_COST * len(program.outputs):
        return None
    at = max(candidates, key=lambda at: inputs[at].layout.size)
    if inputs[at].layout.size < _ENTRIES * _LEAST_USES:
        return None
    tables = math.prod(broadcast(array.layout.shape for array in (*inputs[:at], *inputs[at + 1 :])))
    return at if 0 < tables <= _MOST_TABLES and inputs[at].layout.size >= tables * _ENTRIES * _LEAST_USES else None


def run(
    jobs: Jobs, levels: Levels, program: Program, inputs: Sequence[Array], results: Sequence[Array], at: int
) -> None:
    """`at` is what `byte_input` gave. The results all have one shape."""
    layouts = [array.layout for array in inputs]
    channels = broadcast(each.shape for each in (*layouts[:at], *layouts[at + 1 :]))
    sources = [Array(x._replace(shape=(*x.shape, 1), strides=(*x.strides, 0)) if x.shape else x) for x in layouts]
    sources[at] = Array(Layout((_ENTRIES,), (1,), 1, _EVERY_BYTE.ctypes.data))
    in_bytes = all(node.type in (types.uint8, types.int8) for node in program.outputs)
    shuffles = in_bytes and math.prod(channels) == 1 and host().register_bytes > 16  # AVX2 or AVX-512
    widened = program if shuffles else program.part(map(_as_word, program.outputs))
    tables = [levels.new((*channels, _ENTRIES), [], node.type) for node in widened.outputs]
    jobs.run(widened, (*channels, _ENTRIES), [*sources, *tables])

    byte = input_node(0, types.uint8)
    reads, index = [inputs[at]], byte if shuffles else make(ops.convert, types.int32, byte)
    if math.prod(channels) > 1:
        starts = levels.multiples((math.prod(channels),), _ENTRIES, types.int32).layout
        strides = dense_strides(channels, range(len(channels)), starts.itemsize)
        reads.append(Array(starts._replace(shape=channels, strides=strides)))
        index = index + input_node(1, types.int32)
    outputs = []
    for node, word, table in zip(program.outputs, widened.outputs, tables):
        entry = make(
            ops.look_up_byte if shuffles else ops.look_up, word.type, input_node(len(reads), types.int64), index
        )
        reads.append(Array(Layout((), (), 8, jobs.script.words([table.layout.address]))))
        outputs.append(entry if word is node else make(ops.convert, types.unsigned(node.type.bits), entry))
    jobs.run(program.part(outputs), results[0].layout.shape, [*reads, *results])


def _as_word(node: Node) -> Node:
    """The same bits in at least 32, as the processor gathers no narrower elements."""
    if node.type.bits >= 32:
        return node
    bits = types.unsigned(node.type.bits)
    return make(ops.convert, types.uint32, node if node.type in (bits, types.bool_) else make(ops.bitcast, bits, node))
