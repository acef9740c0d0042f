"""A loop for inputs whose fastest axis is not the outputs', as in `relu(x.T, order="C")`.

A block takes a square tile of those two axes: *across* is the outputs' fastest, and *down* the inputs'. Its threads
copy each such input into shared memory, running down, and then compute the tile, running across. So all accesses to
global memory are coalesced.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from actkit.backends.cuda.codegen import printer as formula
from actkit.backends.cuda.codegen.grid import Grid, Source
from actkit.backends.cuda.codegen.operands import (
    MOST_SHARED_BYTES,
    WIDE_BYTES,
    Access,
    FlatAxes,
    Operand,
    index_type_for,
    inverse_of,
    is_aligned,
    operands_of,
    parameter_types,
)
from actkit.backends.cuda.codegen.printer import block, unrolled
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.schedule.layout import Axis, Layout
from actkit.schedule.symbolic import ceil_divide

_BLOCK_SIZE = 256
_SIDES = (64, 32)  # the first that fits in shared memory
_SHORTEST_SIDE = 16  # of the arrays; with less, most of a tile would be empty
_BANK_BYTES = 4  # padding a tile's lines by one bank spreads each of its columns over all the banks


def plan(arrays: Mapping[int, Layout], starts: Sequence[int], axes: list[Axis], lanes: int, lead: int) -> Grid | None:
    """None if no input is transposed. The axes are sorted by the lead's strides."""
    sizes, across = {at: array.itemsize for at, array in arrays.items()}, axes[0]
    if len(axes) < 2 or across.length < _SHORTEST_SIDE or across.strides[lead] != sizes[lead]:
        return None
    aligned = [at for at in arrays if is_aligned(sizes[at], starts[at], (axis.strides[at] for axis in axes))]
    for number, down in enumerate(axes[1:], 1):  # noqa: B007
        transposed = [at for at in aligned if at < lead and down.strides[at] == sizes[at] < abs(across.strides[at])]
        if transposed and down.length >= _SHORTEST_SIDE:
            break
    else:
        return None
    fitting = (
        side
        for side in _SIDES
        if sum(side * _pitch(side, sizes[at]) * sizes[at] for at in transposed) <= MOST_SHARED_BYTES
    )
    if (side := next(fitting, None)) is None:
        return None
    lanes = min(lanes, side * side // _BLOCK_SIZE)

    def is_wide(at: int, along: Axis) -> bool:
        others = (axis.strides[at] for axis in axes if axis is not along)
        return along.strides[at] == sizes[at] and is_aligned(min(WIDE_BYTES, lanes * sizes[at]), starts[at], others)

    if across.length % lanes or down.length % lanes or not all(is_wide(at, down) for at in transposed):
        lanes = 1

    def access(at: int) -> Access:
        if at not in aligned:
            return Access.UNALIGNED if at in arrays else Access.VALUE
        return Access.TRANSPOSED if at in transposed else Access.ROWS if is_wide(at, across) else Access.STRIDED

    outer = [axis for at, axis in enumerate(axes) if at not in (0, number)]
    loop = TileLoop(tuple(map(access, range(len(starts)))), side, lanes, len(outer), index_type_for(axes))
    geometry = {"width": across.length, "height": down.length} | loop.outer.geometry(outer, arrays)
    for name, axis in (("across", across), ("down", down)):
        geometry[f"tiles_{name}"] = tiles = ceil_divide(axis.length, side)
        geometry[f"tiles_{name}_inverse"] = inverse_of(tiles)
        geometry |= {f"{name}_stride_of{at}": axis.strides[at] for at in arrays}
    blocks = geometry["tiles_across"] * geometry["tiles_down"] * math.prod(axis.length for axis in outer)
    return Grid(loop, starts, geometry, blocks)


def _pitch(side: int, itemsize: int) -> int:
    return side + ceil_divide(_BANK_BYTES, itemsize)


class TileLoop(NamedTuple):
    accesses: tuple[Access, ...]
    side: int
    lanes: int
    outer_ndim: int
    index_type: DType

    @property
    def block_size(self) -> int:
        return _BLOCK_SIZE

    @property
    def outer(self) -> FlatAxes:
        return FlatAxes("outer", self.outer_ndim)

    def summary(self) -> str:
        accesses = "; ".join(access.value for access in self.accesses)
        return f"tiles of {self.side} by {self.side}, in chunks of {self.lanes} elements ({accesses})"

    def source(self, program: Program, geometry: Iterable[str]) -> Source:
        inputs, outputs = operands_of(program, self.accesses)
        graph = formula.lowered(program.outputs)
        body = [
            "const Index strip = quotient(blockIdx.x, tiles_across, tiles_across_inverse);",
            "const Index plane = quotient(strip, tiles_down, tiles_down_inverse);",
            f"const Index left = ((Index)blockIdx.x - strip * tiles_across) * {self.side};",
            f"const Index top = (strip - plane * tiles_down) * {self.side};",
            f"const int line = threadIdx.x / {self.side // self.lanes};",
            f"const int start = threadIdx.x % {self.side // self.lanes} * {self.lanes};",
            *(line for each in inputs if each.access is Access.TRANSPOSED for line in self._copy_in(each)),
            "__syncthreads();",
            *self._each_chunk("start", self._line, self._compute(inputs, outputs)),
        ]
        preamble = f"{formula.preamble(graph, self.index_type)}\n{formula.function(program.inputs, graph)}"
        return Source(parameter_types(inputs + outputs, geometry, self.index_type), preamble, body)

    @property
    def _chunks(self) -> int:
        return self.side * self.side // (_BLOCK_SIZE * self.lanes)

    @property
    def _line(self) -> str:
        return f"line + chunk * {self.side // self._chunks}"

    def _each_chunk(self, x: str, y: str, lines: list[str]) -> list[str]:
        """The lines, for each of a thread's chunks that lies in the arrays. It starts at `x` and `y` in the tile."""
        inside = block("if (left + x < width && top + y < height)", lines)
        return unrolled("chunk", self._chunks, [f"const int x = {x}, y = {y};", *inside])

    def _addresses(self, operand: Operand) -> tuple[str, str]:
        """That of a chunk, and that of its `lane` if it runs across."""
        across, down = (f"{name}_stride_of{operand.number}" for name in ("across", "down"))
        plane = f" + {self.outer.offset(operand.number, 'plane')}" if self.outer_ndim else ""
        address = f"{operand.name} + ((left + x) * {across} + (top + y) * {down}{plane})"
        return address, f"{address} + lane * {across}"

    def _copy_in(self, operand: Operand) -> list[str]:
        tile, values, lanes = f"{operand.name}_tile", f"{operand.name}_values[chunk]", operand.lanes_type(self.lanes)
        to_tile = unrolled("lane", self.lanes, [f"{tile}[x][y + lane] = {values}.at[lane];"])
        return [
            f"__shared__ {operand.c_type} {tile}[{self.side}][{_pitch(self.side, operand.type.bits // 8)}];",
            f"{lanes} {operand.name}_values[{self._chunks}];",
            *self._each_chunk(self._line, "start", [f"load_wide({values}, {self._addresses(operand)[0]});"]),
            *self._each_chunk(self._line, "start", to_tile),
        ]

    def _compute(self, inputs: list[Operand], outputs: list[Operand]) -> list[str]:
        direct = [each for each in inputs + outputs if each.access not in (Access.VALUE, Access.TRANSPOSED)]
        lines = [f"{each.lanes_type(self.lanes)} {each.name}_chunk;" for each in direct]
        for each in (each for each in inputs if each in direct):
            lines += each.load_lanes(f"{each.name}_chunk", self.lanes, *self._addresses(each))
        suffixes = {Access.VALUE: "", Access.TRANSPOSED: "_tile[x + lane][y]"}
        arguments = (each.name + suffixes.get(each.access, "_chunk.at[lane]") for each in inputs + outputs)
        lines += unrolled("lane", self.lanes, [f"formula({', '.join(arguments)});"])
        for each in outputs:
            lines += each.store_lanes(f"{each.name}_chunk", self.lanes, *self._addresses(each))
        return lines
