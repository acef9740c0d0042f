"""Print a loop whose threads are independent, as the body of a kernel in which `i` counts threads.

A thread takes a few *chunks* of neighbouring elements, its *lanes*. With 2 chunks of 4 lanes, thread 1 takes elements 4
to 7 and 132 to 135, so that each load of a warp covers 128 elements with no gap. It loads them all, computes, and then
stores, so an output may be an input. At the end of the arrays, or if it meets an unlikely case such as a huge angle,
it goes through its elements one by one instead.
"""

from dataclasses import dataclass

from actkit.backends.cuda.codegen import printer
from actkit.backends.cuda.codegen.grid import CudaC, FlatAxes, KernelLoop, Parameters
from actkit.backends.cuda.codegen.operands import WARP, Access, Operand, hides_a_division
from actkit.backends.cuda.codegen.printer import block, unrolled
from actkit.ir.program import Program

_SHARED_BY_LANES = (Access.VALUE, Access.CYCLIC, Access.REPEATED)


@dataclass(frozen=True)
class ThreadLoop(KernelLoop):
    axes: FlatAxes
    lanes: int
    chunks: int
    channels: int
    in_pixels: bool = False  # if so, positions count pixels, and the chunks are the channels of the same ones
    straddles: bool = False  # whether a chunk can run past the end of the innermost axis

    def describe(self) -> str:
        chunks = f"{self.chunks} chunks of " if self.chunks > 1 else ""
        return f"{self.axes.ndim}-d, {chunks}{self.lanes} elements a thread"

    def write(self, program: Program, inputs: list[Operand], outputs: list[Operand], parameters: Parameters) -> CudaC:
        graph = printer.lowered(program.outputs)
        preamble = f"{printer.preamble(graph, self.index_type)}\n{printer.function(program.inputs, graph)}"
        if self.lanes * self.chunks == 1:
            return CudaC(parameters, preamble, [*self._one_element(inputs, outputs, "(Index)i"), "return;"])

        shared = [node for node, each in zip(program.inputs, inputs) if each.access in _SHARED_BY_LANES]
        moving = [each for each in inputs + outputs if each.access not in _SHARED_BY_LANES]
        graph = printer.lowered(program.outputs, shared, hides_a_division(moving))
        preamble += "\n" + printer.unbranched_function(program.inputs, graph)
        warp_share = f"(Index)i / {WARP} * {WARP * self.chunks * self.lanes} + (unsigned)i % {WARP} * {self.lanes}"
        one_by_one = [
            f"const int chunk = at / {self.lanes};",
            f"const Index position = {self._position} + at % {self.lanes};",
            *block("if (position < count)", self._one_element(inputs, outputs, "position")),
        ]
        reach = (self.chunks - 1) * self._chunk_distance + self.lanes
        body = [
            f"const Index first = {f'(Index)i * {self.lanes}' if self.in_pixels else warp_share};",
            *block(f"if (first + {reach} <= count)", self._whole(inputs, outputs)),
            "#pragma unroll 1",
            *block(f"for (int at = 0; at < {self.chunks * self.lanes}; ++at)", one_by_one),
            "return;",  # the grid has a thread for each `i`, so CuPy's loop over it would only cost time
        ]
        return CudaC(parameters, preamble, body)

    @property
    def _chunk_distance(self) -> int:
        return 0 if self.in_pixels else WARP * self.lanes

    @property
    def _position(self) -> str:
        return f"first + chunk * {self._chunk_distance}"

    def _address(self, operand: Operand, position: str) -> str:
        if operand.access is Access.DENSE:
            return f"{operand.name} + (long long)({position}) * sizeof({operand.c_type})"
        channel = f" + chunk * channel_stride_of{operand.number}" if self.in_pixels else ""
        return f"{operand.name} + ({self.axes.offset(operand.number, position)}{channel})"

    def _one_element(self, inputs: list[Operand], outputs: list[Operand], position: str) -> list[str]:
        arguments = [each.load(self._address(each, position)) for each in inputs]
        return [
            *(f"{each.c_type} {each.name}_value;" for each in outputs),
            f"formula({', '.join([*arguments, *(f'{each.name}_value' for each in outputs)])});",
            *(each.store(self._address(each, position), f"{each.name}_value") for each in outputs),
        ]

    def _whole(self, inputs: list[Operand], outputs: list[Operand]) -> list[str]:
        call = f"is_unlikely |= unbranched({', '.join(map(self._element, inputs + outputs))});"
        return [
            *(self._declaration(each) for each in inputs + outputs if each.access is not Access.VALUE),
            *(line for each in inputs for line in self._move(each)),
            "bool is_unlikely = false;",
            *unrolled("chunk", self.chunks, unrolled("lane", self.lanes, [call])),
            *block("if (!is_unlikely)", [*(line for each in outputs for line in self._move(each)), "return;"]),
        ]

    def _declaration(self, operand: Operand) -> str:
        if operand.access is Access.PIXELS:
            return f"{operand.lanes_type(self.lanes * self.channels)} {operand.name}_values;"
        if operand.access in _SHARED_BY_LANES:
            count = self.channels if operand.access is Access.CYCLIC else self.chunks
            return f"{operand.c_type} {operand.name}_values[{count}];"
        return f"{operand.lanes_type(self.lanes)} {operand.name}_values[{self.chunks}];"

    def _element(self, operand: Operand) -> str:
        """The operand's value for a `chunk` and a `lane`."""
        index = {
            Access.PIXELS: f".at[lane * {self.channels} + chunk]",
            Access.CYCLIC: f"[(chunk * {self._chunk_distance} + lane) % {self.channels}]",
            Access.REPEATED: "[chunk]",
        }.get(operand.access, "[chunk].at[lane]")
        return operand.load() if operand.access is Access.VALUE else f"{operand.name}_values{index}"

    def _move(self, operand: Operand) -> list[str]:
        """Load all of a thread's elements of an input, or store those of an output."""
        values, address = f"{operand.name}_values", self._address(operand, self._position)
        match operand.access:
            case Access.VALUE:
                return []
            case Access.PIXELS:
                return [operand.move_wide(values, f"{operand.name} + {self.axes.offset(operand.number, 'first')}")]
            case Access.CYCLIC:
                # They are rotated to start at the thread's first channel, so that indices are constants.
                channel = f"(Index)(((unsigned)i % {WARP} * {self.lanes} + at) % {self.channels})"
                address = f"{operand.name} + {channel} * {self.axes.stride(operand.number, 0)}"
                return unrolled("at", self.channels, [f"{values}[at] = {operand.load(address)};"])
            case Access.REPEATED:
                return unrolled("chunk", self.chunks, [f"{values}[chunk] = {operand.load(address)};"])
        of_lane = f"{address} + lane * {self.axes.stride(operand.number, 0)}"
        if self.straddles:
            of_lane = self._address(operand, f"{self._position} + lane")
        return unrolled("chunk", self.chunks, operand.move_lanes(f"{values}[chunk]", self.lanes, address, of_lane))
