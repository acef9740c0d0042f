"""Print a loop with reductions, as the body of a `cupy.RawKernel`. `row_plan` explains its terms.

A thread group makes a pass over its row for each set of reductions, and a last one that stores. For softmax:

    load x; take its max                 combine those of the group
    e = exp(x - max); take its sum       combine those of the group
    store e * (1/sum)

If the group *holds* the row, each pass is unrolled, and x and then e stay in registers. A longer row is read again in
each pass, from the cache. So is any row in the passes that a fast path usually skips.

A few long rows would leave most of the GPU idle, so they are *split* into pieces, each with a block. The kernel is
then launched once for each pass. In such a *phase* it combines the partial results of the earlier passes, makes its
own pass, and stores that one's partial results. They are combined in a fixed order, so every run gives the same bits.
"""

from collections import ChainMap
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from actkit.backends.cuda.codegen import printer
from actkit.backends.cuda.codegen.accumulators import ThreadAccumulator
from actkit.backends.cuda.codegen.grid import CudaC, FlatAxes, KernelLoop, Parameters
from actkit.backends.cuda.codegen.operands import Access, Operand, hides_a_division
from actkit.backends.cuda.codegen.printer import C_TYPES, Names, block, statements, unrolled
from actkit.ir import ops, types
from actkit.ir.node import Node, walk
from actkit.ir.program import Program, varying
from actkit.schedule.row_passes import RowBranch, RowPass, carried_values, count_passes, in_order

RESIDENT_THREADS = 1024  # on a multiprocessor, of a kernel that reads its rows in each pass; each has 64 registers
_PARTIAL_BYTES = 16  # the largest partial result is a double with its position


class ThreadGroups(NamedTuple):
    columns: int  # how many groups have their threads interleaved
    size: int
    block_size: int
    lanes: int
    chunks: int  # that a thread loads together; if it holds the row, its whole share
    holds: bool


@dataclass(frozen=True)
class RowLoop(KernelLoop):
    along: FlatAxes
    batch: FlatAxes
    varying: tuple[int, ...]  # the operands that have more than one element in a row
    groups: ThreadGroups
    splits: bool

    def describe(self) -> str:
        groups = self.groups
        rows = "rows in registers" if groups.holds else "rows in pieces" if self.splits else "rows read in each pass"
        beside = f", {groups.columns} side by side" if groups.columns > 1 else ""
        return f"{rows}{beside}, {groups.size} threads a row, in chunks of {groups.lanes} elements"

    def write(self, program: Program, inputs: list[Operand], outputs: list[Operand], parameters: Parameters) -> CudaC:
        kernel = _RowKernel(self, program, inputs, outputs)
        preamble, body = printer.preamble(kernel.graph, self.index_type, "rows.cuh"), kernel.body()
        resident = 0 if self.groups.holds else RESIDENT_THREADS // self.groups.block_size
        if not self.splits:
            return CudaC(parameters, preamble, body, resident)
        parameters |= {"phase": types.int32, "partials_address": types.int64}
        return CudaC(parameters, preamble, body, resident, kernel.phase + 1, kernel.partials * _PARTIAL_BYTES)


def held_values(outputs: Sequence[Node], varying_operands: Container[int]) -> list[list[Node]]:
    """For each reducing pass outside the branches, the values that stay in registers after it if the row is held."""
    candidates = varying(walk(outputs), lambda node: node.index in varying_operands)
    carried = carried_values(outputs, candidates, computes=printer.outside_branches)
    return [[node for node, passes in carried.items() if at in passes] for at in range(count_passes(outputs))]


class _PassBody(NamedTuple):
    """What a pass does with each element."""

    roots: list[Node]
    reads: list[Node]  # the values that an earlier pass has left in registers
    saves: list[Node]
    accumulators: Sequence[ThreadAccumulator] = ()  # one for each root,
    stores: Sequence[Operand] = ()  # or else one of these


class _RowKernel:
    def __init__(self, loop: RowLoop, program: Program, inputs: list[Operand], outputs: list[Operand]) -> None:
        self.loop, self.groups, self.operands, self.outputs = loop, loop.groups, inputs + outputs, outputs
        self.staged = [each for each in self.operands if each.access is Access.STAGED]
        self.invariant = {node: each for node, each in zip(program.inputs, inputs) if each.number not in loop.varying}
        moving = (self.operands[number] for number in loop.varying)
        self.graph = printer.lowered(program.outputs, self.invariant, hides_a_division(moving))
        self.numbers = printer.numbered(self.graph)
        self.varying = varying(self.numbers, lambda node: node not in self.invariant)
        self.to_hold = iter(held_values(self.graph, loop.varying) if self.groups.holds else ())
        self.held: list[Node] = []
        self.phase = self.partials = 0  # of a split row: the passes printed so far, and their reductions

    def body(self) -> list[str]:
        names = ChainMap({node: f"{each.name}_value" for node, each in self.invariant.items()})
        return [
            *self._find_row(),
            *self._stage_in(),
            *(f"const {x.c_type} {x.name}_value = {x.load(f'{x.name}_row')};" for x in self.invariant.values()),
            *self._reduce(self.graph, names, in_branch=False),
            *self._store(names),
        ]

    def _find_row(self) -> list[str]:
        """A thread beyond the last row repeats it, since all must take part in shuffles and barriers."""
        loop, (columns, size, block_size, *_) = self.loop, self.groups
        number = "(Index)blockIdx.x % row_blocks" if loop.splits else "(Index)blockIdx.x"
        rows = block_size // size  # of a block
        wanted, is_alive = f"{number} * {rows // columns} + (int)(threadIdx.x / {columns * size})", "wanted < rows"
        if columns > 1:
            wanted = f"({wanted}) * columns + (int)(threadIdx.x % {columns})"
            is_alive += f" && threadIdx.x % {columns} < columns"
        lines = [
            f"const int member = threadIdx.x / {columns} % {size};",
            f"const Index wanted = {wanted};",
            f"const bool is_alive = {is_alive if rows > 1 else 'true'};",
            "const Index row = is_alive ? wanted : rows - 1;",
        ]
        if loop.splits:
            lines.append("const Index piece = (Index)blockIdx.x / row_blocks, begin = piece * piece_length;")
            lines.append("const Index end = length - begin < piece_length ? length : begin + piece_length;")
        else:
            lines.append(f"const Index begin = 0, end = {self.groups.lanes if self.staged else 'length'};")
        for each in self.operands:
            if each.access not in (Access.VALUE, Access.STAGED):
                offset = loop.batch.offset(each.number, "row")
                lines.append(f"const long long {each.name}_row = {each.name} + {offset};")
        return lines

    def _stage_in(self) -> list[str]:
        rows, length = self.groups.block_size, self.groups.lanes
        lines = [
            f"const Index first_row = (Index)blockIdx.x * {rows};",
            *(f"__shared__ Tile<{each.c_type}, {length}, {rows}> {each.name}_tile;" for each in self.staged),
            *(f"{each.name}_tile.load({each.name}, first_row, rows);" for each in self.staged if each.is_input),
        ]
        return [*lines, "__syncthreads();"] if self.staged else []

    def _reduce(self, roots: Sequence[Node], names: Names, in_branch: bool) -> list[str]:
        """Compute all the reductions and fast paths that the roots need."""
        lines = []
        for each in in_order(roots, names):
            results = [f"v{self.numbers[node]}" for node in each.results]
            if isinstance(each, RowPass):
                lines += self._reducing_pass(each, results, names, in_branch)
            else:
                lines += self._branch(each, results, names)
            names.update(zip(each.results, results))
        return lines

    def _branch(self, branch: RowBranch, results: list[str], names: Names) -> list[str]:
        """A row for which the condition holds takes the fast sides, whatever the rows beside it need."""
        _, ok, fast, general = branch
        lines = statements([ok, *fast], names, self.numbers)
        lines += [f"{C_TYPES[node.type]} {name} = {names[node]};" for name, node in zip(results, fast)]
        inside = names.new_child()
        slow = [*self._reduce(general, inside, in_branch=True), *statements(general, inside, self.numbers)]
        slow += block(f"if (!{names[ok]})", [f"{name} = {inside[node]};" for name, node in zip(results, general)])
        return lines + block(f"if (in_any<{self.groups.columns}, {self.groups.size}>(!{names[ok]}))", slow)

    def _reducing_pass(self, work: RowPass, results: list[str], names: Names, in_branch: bool) -> list[str]:
        groups, accumulators = self.groups, [*map(ThreadAccumulator, work.results, results)]
        holds, reads, saves = groups.holds and not in_branch, [], []
        chunks = 1 if groups.holds and in_branch else groups.chunks  # the held row leaves a branch few registers
        if holds:
            reads, self.held = self.held, next(self.to_hold)
            saves = [node for node in self.held if node not in reads]
        lines = [
            *self._row_values(work.terms, names),
            *(f"{C_TYPES[node.type]} {self._saved(node, chunks, groups.lanes)};" for node in saves),
            *(each.declaration(chunks * groups.lanes, is_long=not holds) for each in accumulators),
        ]
        loop = self._loop(_PassBody(work.terms, reads, saves, accumulators), names, holds, chunks)
        totals = [each.total(groups.columns, groups.size) for each in accumulators]
        lines += self._in_phase(loop, totals, accumulators) if self.loop.splits else loop + totals
        return [*lines, *(each.result() for each in accumulators)]

    def _in_phase(self, loop: list[str], totals: list[str], accumulators: list[ThreadAccumulator]) -> list[str]:
        phase, slots = self.phase, [*enumerate(accumulators, self.partials)]
        self.phase, self.partials = phase + 1, self.partials + len(accumulators)

        def partial(accumulator: ThreadAccumulator, slot: int, piece: str) -> str:
            # Neighbouring threads read neighbouring rows' results, or else neighbouring pieces'.
            within = f"{piece} * rows + row" if self.groups.columns > 1 else f"row * pieces + {piece}"
            number = f"({slot}ll * rows * pieces + {within})"
            return f"global<{accumulator.partial_type}>(partials_address + {number} * {_PARTIAL_BYTES})"

        takes = [each.take_partial(partial(each, slot, "other")) for slot, each in slots]
        stores = [f"{partial(each, slot, 'piece')} = {each.name}_total;" for slot, each in slots]
        return [
            f"if (phase < {phase}) return;",
            *block(f"if (phase == {phase})", loop),
            *block(f"else for (Index other = member; other < pieces; other += {self.groups.size})", takes),
            *totals,
            *block(f"if (phase == {phase})", [*block("if (is_alive && member == 0)", stores), "return;"]),
        ]

    def _store(self, names: Names) -> list[str]:
        full = {each: node for each, node in zip(self.outputs, self.graph) if each.number in self.loop.varying}
        per_row = {each: node for each, node in zip(self.outputs, self.graph) if each not in full}
        lines = [f"if (phase < {self.phase}) return;"] if self.loop.splits else []
        if full:
            last = _PassBody(list(full.values()), self.held, [], stores=list(full))
            lines += self._row_values(last.roots, names)
            lines += block("if (is_alive)", self._loop(last, names, self.groups.holds, self.groups.chunks))
        if per_row:
            stores = statements(per_row.values(), names, self.numbers)
            stores += [each.store(f"{each.name}_row", names[node]) for each, node in per_row.items()]
            lines += block("if (is_alive && member == 0 && begin == 0)", stores)
        staged = [f"{x.name}_tile.store({x.name}, first_row, rows);" for x in self.staged if not x.is_input]
        return [*lines, "__syncthreads();", *staged] if staged else lines

    def _row_values(self, roots: Sequence[Node], names: Names) -> list[str]:
        """Compute, before a pass, those of its values that are the same throughout the row."""
        inside = walk(roots, args=lambda node: node.args if node in self.varying else ())
        return statements([node for node in inside if node not in self.varying], names, self.numbers)

    def _loop(self, work: _PassBody, names: Names, holds: bool, chunks: int) -> list[str]:
        span, first = self.groups.size * self.groups.lanes, f"Index first = begin + member * {self.groups.lanes};"
        ending = [each.end_iteration() for each in work.accumulators]
        if holds:  # the row fills more than half of the chunks
            condition = f"if (chunk < {chunks // 2} || first + chunk * {span} < end)"
            return block("", [first, *self._iteration(work, names, chunks, condition), *ending])
        if work.stores and self.groups.lanes == self.groups.columns == 1:
            # The threads trade places, so that each warp stores whole sectors wherever the row starts. A reduction
            # keeps them in place, or its rounding would depend on the row's address.
            out = work.stores[0]
            start = f"(unsigned){out.name}_row / sizeof({out.c_type})"
            first = f"Index first = begin + (member - {start}) % {self.groups.size};"
        lines = [first]
        loads = sum(node.op is ops.input for node in walk(work.roots, names))
        chunks = max(1, chunks >> max(loads - 1, 0).bit_length())  # the arrays share the registers
        defers = chunks > 1 and self.groups.lanes == 1  # the last few elements are too few to need an ending each
        for each in dict.fromkeys((chunks, max(1, chunks // 4), 1)):
            opening = f"for (; first + {(each - 1) * span} < end; first += {each * span})"
            body = self._iteration(work, names, each, "") + ([] if each == 1 and defers else ending)
            lines += ["#pragma unroll 1", *block(opening, body)]
        return block("", lines + ending if defers else lines)

    def _iteration(self, work: _PassBody, names: Names, chunks: int, condition: str) -> list[str]:
        """A thread's work on a few chunks, of which it leaves out those that fail the condition."""
        lanes, names = self.groups.lanes, names.new_child({node: self._saved(node) for node in work.reads})
        loaded = {node: self.operands[node.index] for node in walk(work.roots, names) if node.op is ops.input}
        names.update({node: f"{each.name}_values[chunk].at[lane]" for node, each in loaded.items()})
        element = statements(work.roots, names, self.numbers)
        element += [f"{self._saved(node)} = {names[node]};" for node in work.saves]
        element += [f"{x.name}_values[chunk].at[lane] = {names[node]};" for x, node in zip(work.stores, work.roots)]
        for accumulator, node in zip(work.accumulators, work.roots):
            position = self._offset(len(self.loop.accesses), "lane")
            element.append(accumulator.take(f"chunk * {lanes} + lane", names[node], position))
        loads = [line for each in loaded.values() for line in self._move(each)]
        compute = [*unrolled("lane", lanes, element), *(line for each in work.stores for line in self._move(each))]
        # Loads come first, so that they overlap; but not while the row takes up the registers that they would need.
        loops = [loads + compute] if work.reads else [loads, compute]
        return [
            *(f"{each.lanes_type(lanes)} {each.name}_values[{chunks}];" for each in (*loaded.values(), *work.stores)),
            *(line for lines in loops for line in unrolled("chunk", chunks, block(condition, lines))),
        ]

    def _move(self, operand: Operand) -> list[str]:
        """Load an input's chunk, or store an output's."""
        values = f"{operand.name}_values[chunk]"
        if operand.access is Access.STAGED:
            in_tile = f"{operand.name}_tile.at[threadIdx.x]"
            return [f"{values} = {in_tile};" if operand.is_input else f"{in_tile} = {values};"]
        address, lane_address = (f"{operand.name}_row + {self._offset(operand.number, lane)}" for lane in ("0", "lane"))
        if operand.access.is_wide and self.loop.along.ndim == 1:  # the chunks then differ by constants
            element = f"(long long)first + chunk * {self.groups.size * self.groups.lanes}"
            address = f"{operand.name}_row + ({element}) * sizeof({operand.c_type})"
        return operand.move_lanes(values, self.groups.lanes, address, lane_address)

    def _offset(self, operand: int, lane: str) -> str:
        along, position = self.loop.along, f"first + chunk * {self.groups.size * self.groups.lanes}"
        return f"({along.offset(operand, position)} + {lane} * {along.stride(operand, 0)})"

    def _saved(self, node: Node, chunk: int | str = "chunk", lane: int | str = "lane") -> str:
        return f"saved{self.numbers[node]}[{chunk}][{lane}]"
