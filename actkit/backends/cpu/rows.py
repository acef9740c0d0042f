"""Tile functions for programs that reduce one axis. Every pass over a row runs while that row is in cache.

- *Along*: a vector holds neighbours on the reduced axis, which is the tile's columns.
- *Abreast*: the same, on several rows at once, which hides the long wait for each one's reductions.
- *Across*: the reduced axis is the tile's rows, and each lane has a reduction of its own. This suits very short axes,
  and those that are not contiguous.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from actkit.backends.cpu.access import Span
from actkit.backends.cpu.ir import Value
from actkit.backends.cpu.machine import Machine
from actkit.backends.cpu.tile import COLUMNS, ROWS, Loop, Tile
from actkit.backends.cpu.vector import Parts, Values
from actkit.backends.stages import worth_keeping
from actkit.graph import types
from actkit.graph.node import Node, apply, walk
from actkit.graph.program import Program

_COMBINE = {"sum": ("add", 0.0), "max": ("maximum", -math.inf), "min": ("minimum", math.inf)}
_BLOCK = 16  # plain additions in a row, as in NumPy's pairwise sum; the blocks are then added with compensation

# (each array's row, the columns, the place in scratch memory, accumulators) -> accumulators
Visit = Callable[[list[str], Span, Value, list[str]], list[str]]


def passes(program: Program) -> list[list[Node]]:
    """The reductions, grouped so that each needs only earlier groups."""
    depth: dict[Node, int] = {}
    for node in program.nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in _COMBINE)
    levels = sorted({depth[node] for node in program.reductions})
    return [[node for node in program.reductions if depth[node] == level] for level in levels]


def kept_values(program: Program, loop: Loop) -> list[Node]:
    """What goes to scratch memory: costly values, and inputs that are gathered an element at a time."""
    if not loop.keep:
        return []
    gathered = [
        node for node, access in zip(program.inputs, loop.accesses) if access.step is None and not access.turned
    ]
    needs = [[node.args[0] for node in group] for group in passes(program)] + [list(program.outputs)]
    kept = worth_keeping(needs, program.reductions, gathered)
    return [node for node in kept if node.type != "bool"]


class _Rows:
    def __init__(self, program: Program, loop: Loop, machine: Machine) -> None:
        self.tile = Tile(program, loop, machine)
        self.writer, self.vectors, self.along = self.tile.writer, self.tile.vectors, loop.kind != "across"
        self.reduced_result = program.outputs[0].op in _COMBINE
        groups = [*passes(program), list(program.outputs), kept_values(program, loop)]
        expanded = iter(self.tile.lowered([node for group in groups for node in group]))
        *self.passes, self.outputs, self.kept = ([next(expanded) for _ in group] for group in groups)
        self.turn = self.tile.lanes * self.tile.groups

    def write(self) -> str:
        tile, writer = self.tile, self.writer

        def each_row(index: str, _: list[str]) -> list[str]:
            row, following = tile.row(index), tile.row(writer.binary("add", index, tile.abreast))
            if tile.abreast > 1:
                last = writer.binary("sub", writer.binary("sub", ROWS, index), 1)  # it stands in for rows past the end
                further = [writer.least(at, last) for at in range(1, tile.abreast)]
                for memory in tile.memories:
                    memory.take_abreast(further)
            passes = itertools.count()

            def traverse(start: Value, stop: Value, carried: list[str], visit: Visit) -> list[str]:
                number = next(passes)

                def step(span: Span, now: list[str]) -> list[str]:
                    # Later passes find the row in cache, so memory would stand idle during them.
                    tile.prefetch(following, span, inputs=number == 1, outputs=False)
                    tile.prefetch(row, span, inputs=False, outputs=number == len(self.passes) - 1)
                    return visit(row, span, writer.binary("mul", span.column, tile.abreast), now)

                return tile.sweep(start, stop, carried, step)

            return self._run(traverse, tile.uniform(row), row, Span(0, tile.groups))

        def each_span(span: Span, _: list[str]) -> list[str]:
            def traverse(start: Value, stop: Value, carried: list[str], visit: Visit) -> list[str]:
                def step(index: str, now: list[str]) -> list[str]:
                    return visit(tile.row(index), span, writer.binary("mul", index, self.turn), now)

                return writer.count(start, stop, 1, carried, step)[1:]

            return self._run(traverse, {}, tile.origins, span)

        if self.along:
            writer.count(0, ROWS, tile.abreast, [], each_row)
        else:
            tile.sweep(0, COLUMNS, [], each_span)
        return tile.text()

    def _run(self, traverse: Callable[..., list[str]], known: Values, first: list[str], span: Span) -> list[str]:
        tile, stored = self.tile, list[Node]()
        for reductions in self.passes:
            known.update(self._reduce(traverse, reductions, known, stored, span.groups))
        if self.reduced_result:
            return tile.store(self.outputs, known, first, Span(0, tile.abreast, "i64 1") if self.along else span)
        self.vectors.hoist(self.outputs, known)

        def visit(row: list[str], span: Span, place: Value, _: list[str]) -> list[str]:
            return tile.store(self.outputs, self._recall(self.outputs, stored, known, place, span), row, span)

        return traverse(0, COLUMNS if self.along else ROWS, [], visit)

    def _reduce(
        self,
        traverse: Callable[..., list[str]],
        reductions: Sequence[Node],
        known: Values,
        stored: list[Node],
        parts: int,
    ) -> Values:
        writer, vectors, type = self.writer, self.vectors, reductions[0].type
        operands = [node.args[0] for node in reductions]
        vectors.hoist(operands, known)
        needed = set(walk(operands, {*known, *stored}))
        fresh = [node for node in self.kept if node in needed]
        identities = [vectors.constant(_COMBINE[node.op][1], type) for node in reductions]

        def combine(node: Node, a: Parts, b: Parts) -> Parts:
            return vectors.call(partial(apply, _COMBINE[node.op][0]), type, a, b)

        def visit(row: list[str], span: Span, place: Value, flat: list[str]) -> list[str]:
            values = self.tile.compute(
                [*operands, *fresh], self._recall(operands, stored, known, place, span), row, span
            )
            for node in fresh:
                for at, pointer in enumerate(self._scratch(node, place, span)):
                    writer.do(f"store {values[node][at % len(values[node])]}, {pointer}, align 1")
            following = []
            for node, identity, sums in zip(reductions, identities, _chunks(flat, parts)):
                value = values[node.args[0]]
                if self.along and span.limit:
                    mask = self.tile.memories[0].mask(list(range(vectors.lanes)), span.limit)
                    value = [writer.select(mask, part, identity) for part in value]
                following += combine(node, sums[: span.groups], value) + sums[span.groups :]
            return following

        length, block, width = (
            (COLUMNS, _BLOCK * self.turn // self.tile.abreast, self.tile.abreast)
            if self.along
            else (ROWS, _BLOCK, parts)
        )

        def each_block(start: str, flat: list[str]) -> list[str]:
            stop = writer.least(writer.binary("add", start, block), length)
            sums = traverse(start, stop, [identity for identity in identities for _ in range(parts)], visit)
            following = []
            for node, new, (total, lost) in zip(reductions, _chunks(sums, parts), _pairs(flat, width)):
                while len(new) > width:
                    new = combine(node, new[::2], new[1::2])
                if node.op == "sum":  # Kahan's: what one addition loses joins the next
                    new = combine(node, new, lost)
                    lost = vectors.call(_lost_in_adding, type, total, new)
                following += combine(node, total, new) + lost
            return following

        start = [value for identity in identities for value in [identity] * width + [vectors.constant(0, type)] * width]
        flat = writer.count(0, length, block, start, each_block)[1:]
        stored += fresh
        results: Values = {}
        for node, (total, _) in zip(reductions, _pairs(flat, width)):
            results[node] = self._over_lanes(partial(combine, node), total) if self.along else total
        return results

    def _over_lanes(self, combine: Callable[[Parts, Parts], Parts], value: Parts) -> Parts:
        """Every lane ends up with the whole reduction."""
        lanes = self.vectors.lanes

        def fold(value: Parts, bit: int) -> Parts:
            partners = [lane ^ (1 << bit) for lane in range(lanes)]
            return combine(value, [self.writer.shuffle(part, partners) for part in value])

        return reduce(fold, range(lanes.bit_length() - 1), value)

    def _scratch(self, node: Node, place: Value, span: Span) -> list[str]:
        """The kept values of one place lie together, so that no address depends on a row's length."""
        sizes = [types.BITS[kept.type] // 8 for kept in self.kept]
        lanes, before = self.vectors.lanes, sum(sizes[: self.kept.index(node)])
        first = self.writer.offset(self.tile.scratch, place, sum(sizes))
        return [self.writer.offset(first, (group * sum(sizes) + before) * lanes) for group in range(span.groups)]

    def _recall(self, roots: Sequence[Node], stored: list[Node], known: Values, place: Value, span: Span) -> Values:
        def load(node: Node) -> Parts:
            return [self.writer.load(self.vectors.type(node.type), at) for at in self._scratch(node, place, span)]

        read = {*roots, *(arg for node in walk(roots, {*known, *stored}) for arg in node.args)}
        return {**known, **{node: load(node) for node in stored if node in read}}


def _lost_in_adding(total: Node, new: Node) -> Node:
    lost = new - ((total + new) - total)
    return apply("where", apply("isfinite", lost), lost, 0)


def _chunks(flat: list[str], size: int) -> list[Parts]:
    return [flat[at : at + size] for at in range(0, len(flat), size)]


def _pairs(flat: list[str], size: int) -> list[tuple[Parts, Parts]]:
    chunks = _chunks(flat, size)
    return list(zip(chunks[::2], chunks[1::2]))


def reducing(program: Program, loop: Loop, machine: Machine) -> str:
    return _Rows(program, loop, machine).write()
