"""A loop for inputs whose fastest axis is not the outputs', as in `relu(x.T, order="C")`.

A block takes a square tile of those two axes: *across* is the outputs' fastest, and *down* the inputs'. Its threads
copy each such input into shared memory, running down, and then compute the tile, running across. So all accesses to
global memory are coalesced.
"""

from dataclasses import dataclass

from actkit.backends.cuda.codegen import printer
from actkit.backends.cuda.codegen.grid import CudaC, FlatAxes, KernelLoop, Parameters
from actkit.backends.cuda.codegen.operands import Access, Operand
from actkit.backends.cuda.codegen.printer import block, unrolled
from actkit.ir.program import Program

BLOCK_SIZE = 256
_BANK_BYTES = 4  # padding a tile's lines by one bank spreads each of its columns over all the banks


def pitch(side: int, itemsize: int) -> int:
    """The elements from one line of a tile to the next."""
    return side + max(1, _BANK_BYTES // itemsize)


@dataclass(frozen=True)
class TileLoop(KernelLoop):
    outer: FlatAxes
    side: int
    lanes: int

    def describe(self) -> str:
        return f"tiles of {self.side} by {self.side}, in chunks of {self.lanes} elements"

    def write(self, program: Program, inputs: list[Operand], outputs: list[Operand], parameters: Parameters) -> CudaC:
        graph = printer.lowered(program.outputs)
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
        preamble = f"{printer.preamble(graph, self.index_type)}\n{printer.function(program.inputs, graph)}"
        return CudaC(parameters, preamble, body)

    @property
    def _chunks(self) -> int:
        return self.side * self.side // (BLOCK_SIZE * self.lanes)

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
        plane = f" + {self.outer.offset(operand.number, 'plane')}" if self.outer.ndim else ""
        address = f"{operand.name} + ((left + x) * {across} + (top + y) * {down}{plane})"
        return address, f"{address} + lane * {across}"

    def _copy_in(self, operand: Operand) -> list[str]:
        tile, values, lanes = f"{operand.name}_tile", f"{operand.name}_values[chunk]", operand.lanes_type(self.lanes)
        to_tile = unrolled("lane", self.lanes, [f"{tile}[x][y + lane] = {values}.at[lane];"])
        return [
            f"__shared__ {operand.c_type} {tile}[{self.side}][{pitch(self.side, operand.type.bits // 8)}];",
            f"{lanes} {operand.name}_values[{self._chunks}];",
            *self._each_chunk(self._line, "start", [operand.move_wide(values, self._addresses(operand)[0])]),
            *self._each_chunk(self._line, "start", to_tile),
        ]

    def _compute(self, inputs: list[Operand], outputs: list[Operand]) -> list[str]:
        direct = [each for each in inputs + outputs if each.access not in (Access.VALUE, Access.TRANSPOSED)]
        moves = {each: each.move_lanes(f"{each.name}_chunk", self.lanes, *self._addresses(each)) for each in direct}
        elements = {each: f"{each.name}_chunk.at[lane]" for each in direct}
        elements |= {each: f"{each.name}_tile[x + lane][y]" for each in inputs if each.access is Access.TRANSPOSED}
        arguments = (elements.get(each) or each.load() for each in inputs + outputs)
        return [
            *(f"{each.lanes_type(self.lanes)} {each.name}_chunk;" for each in direct),
            *(line for each in inputs for line in moves.get(each, ())),
            *unrolled("lane", self.lanes, [f"formula({', '.join(arguments)});"]),
            *(line for each in outputs for line in moves[each]),
        ]
