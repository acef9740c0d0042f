"""A traced kernel, as the backends get it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from actkit.ir import ops
from actkit.ir.node import Axes, walk
from actkit.ir.program import Program, Shape, broadcast, last_axes, length_at
from actkit.support.lock import LOCK

_formulas: WeakValueDictionary[tuple[Any, ...], Formula] = WeakValueDictionary()
# A worker process unpickles a formula for each task. Keeping the last few keeps their compiled code.
_unpickled: deque[Formula] = deque(maxlen=32)


class Result(NamedTuple):
    axes: Axes  # the positions of its axes in the graph, which has a length of 1 at any other
    is_reduced: bool  # if so, an operand that the formula ignores has no say in its shape


def without_dropped_axes(value: Any, result: Result) -> Any:
    """A view of a result that has its shape in the graph."""
    if value.ndim <= len(result.axes):
        return value
    return value[(*(slice(None) if axis in result.axes else 0 for axis in range(-value.ndim, 0)), ...)]


class Shapes(NamedTuple):
    domain: Shape  # that of the first result which is not reduced
    in_graph: list[Shape]  # each result's, with the axes that reductions have left
    results: list[Shape]


NO_ELEMENTS = "an empty array has no {}; pass one with elements"


class EmptyReduction(ValueError):
    """A reduction that has no value for no elements was given none."""


@dataclass(eq=False, repr=False)
class Formula:
    """It takes the kernel's numbers, and its arrays laid out to broadcast.

    For `x * (a + 1) / x.size`, the *numbers* are a, the *counts* are x.size, and `scalars` computes from them the
    *scalars* a + 1 and x.size in the working type. `program` computes the result from those and x.
    """

    program: Program
    program_inputs: Sequence[int]  # each as an index into the scalars followed by the arrays
    scalars: Program
    scalar_inputs: Sequence[int]  # each as an index into the counts followed by the numbers
    counted_axes: Sequence[Axes]  # for each count, those whose lengths it multiplies
    # Over the arrays alone, to read shapes from. Its outputs are what is counted, the results, and ignored operands.
    measured: Program
    results: Sequence[Result]
    is_tuple: bool
    is_elementwise: bool  # it reduces, counts and adds no axis
    needing_elements: Sequence[tuple[int, str]] = ()  # a count that must not be 0, and the reduction that needs that
    source: Program | None = None  # the whole graph as it was traced, to differentiate: see `partition.Graph`
    shapes_may_differ: bool = False  # among the results that are not reduced; otherwise each fills the domain
    is_fast: bool = False  # it was traced under `precision="fast"`, so a compiled backend may rearrange its arithmetic
    is_fused: bool = False  # it is a pass of `fuse`, so a row's last bits may depend on how many rows there are
    launches: dict[Any, Any] = field(default_factory=dict, init=False)  # what the backends have prepared
    derivatives: dict[Any, Any] = field(default_factory=dict, init=False)  # what has been derived from `source`

    def interned(self) -> Formula:
        """The one object for all formulas that equal this, so that they share their launches."""
        with LOCK:
            return _formulas.setdefault(self._parts(), self)

    def _parts(self) -> tuple[Any, ...]:
        return tuple(getattr(self, part.name) for part in fields(self) if part.init)

    @staticmethod
    def of_program(program: Program, ndim: int) -> Formula:
        """One that takes the program's inputs as its arrays, and whose results have one shape."""
        return Formula(
            program=program,
            program_inputs=tuple(range(len(program.inputs))),
            scalars=Program.of([]),
            scalar_inputs=(),
            counted_axes=(),
            measured=program,
            results=(Result(last_axes(ndim), False),) * len(program.outputs),
            is_tuple=len(program.outputs) > 1,
            is_elementwise=False,
        ).interned()

    @property
    def returns_reductions(self) -> bool:
        return any(result.is_reduced for result in self.results)

    @property
    def fills_domain(self) -> bool:
        """Whether every result has the domain's shape, whatever the lengths."""
        return not (self.returns_reductions or self.shapes_may_differ)

    @property
    def spanned_axes(self) -> list[Axes]:
        """Those of each reduction and of each count."""
        return [*(node.axes for node in self.program.reductions), *self.counted_axes]

    def arrays_of(self, result: int) -> list[int]:
        """The places of the arrays that a result is computed from."""
        nodes = walk([self.measured.outputs[len(self.counted_axes) + result]])
        return [node.index for node in nodes if node.op is ops.input]

    def shapes(self, arrays: Sequence[Shape]) -> Shapes:
        if self.is_elementwise:  # then it serves arrays of any rank, such as the stored values of a sparse one
            if self.shapes_may_differ:
                each = [broadcast(arrays[place] for place in self.arrays_of(at)) for at in range(len(self.results))]
                return Shapes(each[0], each, each)
            domain = broadcast(arrays)
            return Shapes(domain, [domain] * len(self.results), [domain] * len(self.results))
        of_nodes = self.measured.shapes(arrays)
        measured = [of_nodes[node] for node in self.measured.outputs[len(self.counted_axes) :]]
        reduced = {at for at, result in enumerate(self.results) if result.is_reduced}
        own = range(len(self.results)) if self.shapes_may_differ else reduced
        common = broadcast(shape for at, shape in enumerate(measured) if at not in own)
        in_graph = [
            broadcast([(1,) * -min(axes, default=0), shape if at in own else common])
            for at, (shape, (axes, _)) in enumerate(zip(measured, self.results))
        ]
        results = [tuple(shape[axis] for axis in result.axes) for shape, result in zip(in_graph, self.results)]
        if self.needing_elements and not all(0 in shape for shape in results):
            counts = self.counts(arrays)
            for op in (op for at, op in self.needing_elements if counts[at] == 0):
                raise EmptyReduction(NO_ELEMENTS.format(op))
        return Shapes(next((shape for at, shape in enumerate(results) if at not in reduced), ()), in_graph, results)

    def counts(self, arrays: Sequence[Shape]) -> list[int]:
        shapes = self.measured.shapes(arrays) if self.counted_axes else {}
        counted = zip(self.measured.outputs, self.counted_axes)
        return [math.prod(length_at(shapes[node], axis) for axis in axes) for node, axes in counted]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, self._parts()


def _unpickle(*parts: Any) -> Formula:
    formula = Formula(*parts).interned()
    with LOCK:
        if formula not in _unpickled:
            _unpickled.append(formula)
    return formula
