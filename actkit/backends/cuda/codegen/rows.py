"""Print a loop with reductions, as the body of a `cupy.RawKernel`. `row_plan` explains its terms.

A team makes a pass over its row for each round of reductions, and a last one that stores. For softmax:

    load x; take its max                 combine the team's
    e = exp(x - max); take its sum       combine the team's
    store e * (1/sum)

If the team *holds* the row, each pass is unrolled, and x and then e stay in registers. A longer row is read again in
each pass, from the cache. So is any row in the passes that a shortcut usually skips.

A few long rows would leave most of the GPU idle, so they are *split* into pieces, each with a block. The kernel is
then launched once for each pass. In such a *phase* it combines the partial results of the earlier passes, makes its
own pass, and stores that one's partial results. They are combined in a fixed order, so every run gives the same bits.
"""

from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from actkit.backends.cuda.codegen import printer as formula
from actkit.backends.cuda.codegen.accumulators import Accumulator
from actkit.backends.cuda.codegen.grid import Source
from actkit.backends.cuda.codegen.operands import (
    Access,
    FlatAxes,
    Operand,
    hides_a_division,
    operands_of,
    parameter_types,
)
from actkit.backends.cuda.codegen.printer import C_TYPES, Names, block, unrolled
from actkit.ir import ops, types
from actkit.ir.node import Node, walk
from actkit.ir.ops import PER_ROW
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.schedule import row_passes as passes

RESIDENT_THREADS = 1024  # on a multiprocessor, of a kernel that reads its rows in each pass; each has 64 registers
_PARTIAL_BYTES = 16  # the largest partial result is a double with its position


class Teams(NamedTuple):
    columns: int  # how many teams have their threads interleaved
    size: int
    block_size: int
    lanes: int
    chunks: int  # that a thread loads together; if it holds the row, its whole share
    holds: bool


class RowLoop(NamedTuple):
    accesses: tuple[Access, ...]
    varying: tuple[int, ...]  # the operands that have more than one element in a row
    teams: Teams
    splits: bool
    along_ndim: int
    batch_ndim: int
    index_type: DType

    @property
    def block_size(self) -> int:
        return self.teams.block_size

    @property
    def along(self) -> FlatAxes:
        return FlatAxes("along", self.along_ndim)

    @property
    def batch(self) -> FlatAxes:
        return FlatAxes("batch", self.batch_ndim)

    def summary(self) -> str:
        teams, accesses = self.teams, "; ".join(access.value for access in self.accesses)
        rows = "rows in registers" if teams.holds else "rows in pieces" if self.splits else "rows read in each pass"
        beside = f", {teams.columns} side by side" * (teams.columns > 1)
        return f"{rows}{beside}, {teams.size} threads a row, in chunks of {teams.lanes} elements ({accesses})"

    def source(self, program: Program, geometry: Iterable[str]) -> Source:
        writer = _Writer(self, program)
        body = writer.body()
        parameters = parameter_types(writer.inputs + writer.outputs, geometry, self.index_type)
        preamble = formula.preamble(writer.graph, self.index_type, "rows.cuh")
        resident = 0 if self.teams.holds else RESIDENT_THREADS // self.block_size
        if not self.splits:
            return Source(parameters, preamble, body, resident)
        parameters |= {"phase": types.int32, "partials_address": types.int64}
        return Source(parameters, preamble, body, resident, next(writer.phases), next(writer.slots) * _PARTIAL_BYTES)


def varying_values(outputs: Sequence[Node], varying_inputs: Collection[Node]) -> set[Node]:
    """Those that differ within a row."""
    varying = set(varying_inputs)
    for node in walk(outputs):
        if node.op not in PER_ROW and not varying.isdisjoint(node.args):
            varying.add(node)
    return varying


def carried_values(outputs: Sequence[Node], varying_inputs: Collection[Node]) -> list[list[Node]]:
    """For each pass outside the shortcuts but the last, the values so far that later ones need."""
    varying = varying_values(outputs, varying_inputs)
    rounds = [each.reductions for each in passes.in_order(outputs) if isinstance(each, passes.Pass)]
    roots = [*([node.args[0] for node in reductions] for reductions in rounds), list(outputs)]
    per_row, computed, carried = set(walk(outputs)) - varying, set[Node](), []
    for at in range(len(rounds)):
        computed.update(walk(roots[at], per_row, formula.outside_branches))
        later = [node for nodes in roots[at + 1 :] for node in nodes]
        needed = [*later, *(arg for node in walk(later, per_row | computed) for arg in node.args)]
        carried.append([node for node in dict.fromkeys(needed) if node in computed])
    return carried or [[]]


class _Pass(NamedTuple):
    roots: list[Node]
    reads: list[Node]  # the values that an earlier pass has left in registers
    saves: list[Node]
    accumulators: Sequence[Accumulator] = ()  # one for each root,
    stores: Sequence[Operand] = ()  # or else one of these


class _Writer:
    def __init__(self, loop: RowLoop, program: Program) -> None:
        self.loop, self.teams, self.phases, self.slots = loop, loop.teams, count(), count()
        self.inputs, self.outputs = operands_of(program, loop.accesses)
        self.operands = dict(zip(program.inputs, self.inputs))
        varying = [node for node, each in self.operands.items() if each.number in loop.varying]
        moving = [each for each in self.inputs + self.outputs if each.number in loop.varying]
        self.graph = formula.lowered(program.outputs, set(program.inputs) - set(varying), hides_a_division(moving))
        self.numbers, self.varying = formula.numbered(self.graph), varying_values(self.graph, varying)
        self.carried = iter(carried_values(self.graph, varying) if self.teams.holds else ())
        self.held: list[Node] = []

    def body(self) -> list[str]:
        per_row = {node: each for node, each in self.operands.items() if node not in self.varying}
        names = ChainMap({node: f"{each.name}_value" for node, each in per_row.items()})
        return [
            *self._find_row(),
            *(f"const {each.c_type} {each.name}_value = {each.load(f'{each.name}_row')};" for each in per_row.values()),
            *self._reduce(self.graph, names, in_branch=False),
            *self._store(names),
        ]

    def _find_row(self) -> list[str]:
        """A thread beyond the last row repeats it, since all must take part in shuffles and barriers."""
        loop, (columns, size, block_size, *_) = self.loop, self.teams
        group = "(Index)blockIdx.x % groups" if loop.splits else "(Index)blockIdx.x"
        groups = block_size // (columns * size)
        wanted = f"{group} * {groups} + (int)(threadIdx.x / {columns * size})"
        is_alive = "wanted < rows"
        if columns > 1:
            wanted = f"({wanted}) * columns + (int)(threadIdx.x % {columns})"
            is_alive += f" && threadIdx.x % {columns} < columns"
        lines = [
            f"const int member = threadIdx.x / {columns} % {size};",
            f"const Index wanted = {wanted};",
            f"const bool is_alive = {is_alive if groups * columns > 1 else 'true'};",
            "const Index row = is_alive ? wanted : rows - 1;",
        ]
        if loop.splits:
            lines.append("const Index piece = (Index)blockIdx.x / groups, begin = piece * piece_length;")
            lines.append("const Index end = length - begin < piece_length ? length : begin + piece_length;")
        else:
            lines.append(f"const Index begin = 0, end = {self.teams.lanes if self._staged() else 'length'};")
        for each in self.inputs + self.outputs:
            if each.access not in (Access.VALUE, Access.STAGED):
                lines.append(
                    f"const long long {each.name}_row = {each.name} + {loop.batch.offset(each.number, 'row')};"
                )
        return lines + self._stage_in()

    def _staged(self) -> list[Operand]:
        return [each for each in self.inputs + self.outputs if each.access is Access.STAGED]

    def _stage_in(self) -> list[str]:
        if not self._staged():
            return []
        rows, length = self.teams.block_size, self.teams.lanes
        return [
            f"const Index first_row = (Index)blockIdx.x * {rows};",
            *(f"__shared__ Tile<{each.c_type}, {length}, {rows}> {each.name}_tile;" for each in self._staged()),
            *(f"{x.name}_tile.load({x.name}, first_row, rows);" for x in self._staged() if x in self.inputs),
            "__syncthreads();",
        ]

    def _reduce(self, roots: Sequence[Node], names: Names, in_branch: bool) -> list[str]:
        """Compute all the reductions and shortcuts that the roots need."""
        lines = []
        for each in [*passes.in_order(roots, names)]:
            if isinstance(each, passes.Pass):
                lines += self._reducing_pass(each.reductions, names, in_branch)
            else:
                lines += self._branch(*each, names)
        return lines

    def _branch(self, ok: Node, shortcuts: list[Node], names: Names) -> list[str]:
        """A row for which the shortcuts hold takes their fast sides, whatever the rows beside it need."""
        fast, general = ([node.args[side] for node in shortcuts] for side in (1, 2))
        lines = formula.statements([ok, *fast], names, self.numbers)
        results = [f"v{self.numbers[x]}" for x in shortcuts]
        lines += [f"{C_TYPES[node.type]} {name} = {names[node]};" for name, node in zip(results, fast)]
        inside = names.new_child()
        slow = [*self._reduce(general, inside, in_branch=True), *formula.statements(general, inside, self.numbers)]
        slow += block(f"if (!{names[ok]})", [f"{name} = {inside[node]};" for name, node in zip(results, general)])
        names.update(zip(shortcuts, results))
        return lines + block(f"if (in_any<{self.teams.columns}, {self.teams.size}>(!{names[ok]}))", slow)

    def _reducing_pass(self, reductions: list[Node], names: Names, in_branch: bool) -> list[str]:
        holds, roots = self.teams.holds and not in_branch, [node.args[0] for node in reductions]
        chunks = 1 if in_branch and self.teams.holds else self.teams.chunks
        accumulators = [Accumulator(node, f"v{self.numbers[node]}") for node in reductions]
        reads = self.held if holds else []
        self.held = next(self.carried) if holds else self.held
        saves = [node for node in self.held if holds and node not in reads]
        lines = [
            *self._row_values(roots, names),
            *(f"{C_TYPES[node.type]} {self._saved(node, chunks, self.teams.lanes)};" for node in saves),
            *(each.declaration(chunks * self.teams.lanes, is_long=not holds) for each in accumulators),
        ]
        loop = self._loop(_Pass(roots, reads, saves, accumulators), names, holds, chunks)
        totals = [each.total(self.teams.columns, self.teams.size) for each in accumulators]
        names.update((each.reduction, each.name) for each in accumulators)
        lines += self._in_phase(loop, totals, accumulators) if self.loop.splits else loop + totals
        return [*lines, *(each.result() for each in accumulators)]

    def _in_phase(self, loop: list[str], totals: list[str], accumulators: list[Accumulator]) -> list[str]:
        phase, slots = next(self.phases), [next(self.slots) for _ in accumulators]

        def partial(accumulator: Accumulator, slot: int, piece: str) -> str:
            # Neighbouring threads read neighbouring rows' results, or else neighbouring pieces'.
            within = f"{piece} * rows + row" if self.teams.columns > 1 else f"row * pieces + {piece}"
            number = f"({slot}ll * rows * pieces + {within})"
            return f"global<{accumulator.partial_type}>(partials_address + {number} * {_PARTIAL_BYTES})"

        takes = [each.take_partial(partial(each, slot, "other")) for each, slot in zip(accumulators, slots)]
        stores = [f"{partial(each, slot, 'piece')} = {each.name}_total;" for each, slot in zip(accumulators, slots)]
        return [
            f"if (phase < {phase}) return;",
            *block(f"if (phase == {phase})", loop),
            *block(f"else for (Index other = member; other < pieces; other += {self.teams.size})", takes),
            *totals,
            *block(f"if (phase == {phase})", [*block("if (is_alive && member == 0)", stores), "return;"]),
        ]

    def _store(self, names: Names) -> list[str]:
        full = {each: node for each, node in zip(self.outputs, self.graph) if each.number in self.loop.varying}
        per_row = {each: node for each, node in zip(self.outputs, self.graph) if each not in full}
        lines = [f"if (phase < {next(self.phases)}) return;"] if self.loop.splits else []
        if full:
            roots, teams = list(full.values()), self.teams
            lines += self._row_values(roots, names)
            last = _Pass(roots, self.held, [], stores=list(full))
            lines += block("if (is_alive)", self._loop(last, names, teams.holds, teams.chunks))
        if per_row:
            stores = formula.statements(per_row.values(), names, self.numbers)
            stores += [each.store(f"{each.name}_row", names[node]) for each, node in per_row.items()]
            lines += block("if (is_alive && member == 0 && begin == 0)", stores)
        staged = [f"{x.name}_tile.store({x.name}, first_row, rows);" for x in self._staged() if x in self.outputs]
        return [*lines, "__syncthreads();", *staged] if staged else lines

    def _row_values(self, roots: Sequence[Node], names: Names) -> list[str]:
        """Compute, before a pass, those of its values that are the same throughout the row."""
        inside = walk(roots, args=lambda node: node.args if node in self.varying else ())
        return formula.statements([node for node in inside if node not in self.varying], names, self.numbers)

    def _loop(self, work: _Pass, names: Names, holds: bool, chunks: int) -> list[str]:
        span, first = self.teams.size * self.teams.lanes, f"Index first = begin + member * {self.teams.lanes};"
        end_step = [each.end_step() for each in work.accumulators]
        if holds:  # the row fills more than half of the chunks
            condition = f"if (chunk < {chunks // 2} || first + chunk * {span} < end)"
            return block("", [first, *self._step(work, names, chunks, condition), *end_step])
        if work.stores and self.teams.lanes == self.teams.columns == 1:
            # The threads trade places, so that each warp stores whole sectors wherever the row starts. A reduction
            # keeps them in place, or its rounding would depend on the row's address.
            out = work.stores[0]
            start = f"(unsigned){out.name}_row / sizeof({out.c_type})"
            first = f"Index first = begin + (member - {start}) % {self.teams.size};"
        lines = [first]
        loads = sum(node.op is ops.input for node in walk(work.roots, names))
        chunks = max(1, chunks >> max(loads - 1, 0).bit_length())  # the arrays share the registers
        defers = chunks > 1 and self.teams.lanes == 1  # the last few elements are too few to need a step each
        for each in dict.fromkeys((chunks, max(1, chunks // 4), 1)):
            opening = f"for (; first + {(each - 1) * span} < end; first += {each * span})"

            step = self._step(work, names, each, "") + ([] if each == 1 and defers else end_step)
            lines += ["#pragma unroll 1", *block(opening, step)]
        return block("", lines + end_step * defers)

    def _step(self, work: _Pass, names: Names, chunks: int, condition: str) -> list[str]:
        """A thread's work on a few chunks, of which it leaves out those that fail the condition."""
        lanes, names = self.teams.lanes, names.new_child({node: self._saved(node) for node in work.reads})
        loaded = {node: self.operands[node] for node in walk(work.roots, names) if node.op is ops.input}
        names.update({node: f"{each.name}_values[chunk].at[lane]" for node, each in loaded.items()})
        element = formula.statements(work.roots, names, self.numbers)
        element += [f"{self._saved(node)} = {names[node]};" for node in work.saves]
        element += [f"{x.name}_values[chunk].at[lane] = {names[node]};" for x, node in zip(work.stores, work.roots)]
        for accumulator, node in zip(work.accumulators, work.roots):
            position = self._offset(len(self.loop.accesses), "lane")
            element.append(accumulator.take(f"chunk * {lanes} + lane", names[node], position))
        loads = [line for each in loaded.values() for line in self._transfer(each)]
        compute = [*unrolled("lane", lanes, element), *(line for each in work.stores for line in self._transfer(each))]
        # Loads come first, so that they overlap; but not while the row takes up the registers that they would need.
        loops = [loads + compute] if work.reads else [loads, compute]
        return [
            *(f"{each.lanes_type(lanes)} {each.name}_values[{chunks}];" for each in (*loaded.values(), *work.stores)),
            *(line for lines in loops for line in unrolled("chunk", chunks, block(condition, lines))),
        ]

    def _transfer(self, operand: Operand) -> list[str]:
        """Load an input's chunk, or store an output's."""
        values, is_input = f"{operand.name}_values[chunk]", operand in self.inputs
        if operand.access is Access.STAGED:
            in_tile = f"{operand.name}_tile.at[threadIdx.x]"
            return [f"{values} = {in_tile};" if is_input else f"{in_tile} = {values};"]
        address, lane_address = (f"{operand.name}_row + {self._offset(operand.number, lane)}" for lane in ("0", "lane"))
        if operand.access.is_wide and self.loop.along_ndim == 1:  # the chunks then differ by constants
            element = f"(long long)first + chunk * {self.teams.size * self.teams.lanes}"
            address = f"{operand.name}_row + ({element}) * sizeof({operand.c_type})"
        return (operand.load_lanes if is_input else operand.store_lanes)(
            values, self.teams.lanes, address, lane_address
        )

    def _offset(self, operand: int, lane: str) -> str:
        along, position = self.loop.along, f"first + chunk * {self.teams.size * self.teams.lanes}"
        return f"({along.offset(operand, position)} + {lane} * {along.stride(operand, 0)})"

    def _saved(self, node: Node, chunk: int | str = "chunk", lane: int | str = "lane") -> str:
        return f"saved{self.numbers[node]}[{chunk}][{lane}]"
