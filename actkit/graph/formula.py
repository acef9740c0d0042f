"""A traced kernel, as the backends get it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any
from weakref import WeakValueDictionary

from actkit.graph.lock import LOCK
from actkit.graph.program import Program, Shape, broadcast

_formulas: WeakValueDictionary[tuple[Any, ...], Formula] = WeakValueDictionary()
# A worker process unpickles a formula for each task. Keeping the last few keeps their compiled code.
_unpickled: deque[Formula] = deque(maxlen=32)


@dataclass(eq=False, repr=False)
class Formula:
    """It takes the kernel's numbers, and its arrays laid out to broadcast. Make one with `Formula.of`.

    For `x * (a + 1) / x.size`, the *numbers* are a, the *counts* are x.size, and `scalars` computes from them the
    *scalars* a + 1 and x.size in the working type. `program` computes the result from those and x.
    """

    program: Program
    program_inputs: Sequence[int]  # each as an index into the scalars followed by the arrays
    scalars: Program
    scalar_inputs: Sequence[int]  # each as an index into the counts followed by the numbers
    counted_axes: Sequence[int | None]  # for each count, an axis counted from the end, or None for all
    measured: Program  # over the arrays alone, to read shapes from: its outputs are what is counted, then the results
    is_tuple: bool
    ndim: int = 0  # at least; a whole-array reduction keeps no axes in the graph
    launches: dict[Any, Any] = field(default_factory=dict, init=False)  # what the backends have prepared

    @staticmethod
    def of(*parts: Any) -> Formula:
        """Equal formulas are one object, so they share their launches."""
        key: tuple[Any, ...] = tuple(tuple(part) if isinstance(part, list) else part for part in parts)
        with LOCK:
            return _formulas.get(key) or _formulas.setdefault(key, Formula(*key))

    @staticmethod
    def of_program(program: Program, ndim: int) -> Formula:
        """One that takes the program's inputs as its arrays."""
        inputs = list(range(len(program.inputs)))
        return Formula.of(program, inputs, Program.of([]), [], [], program, len(program.outputs) > 1, ndim)

    def domain(self, arrays: Sequence[Shape]) -> Shape:
        """The shape that the last pass iterates over."""
        if not self.measured.reductions and not self.counted_axes:
            return broadcast(arrays)
        shapes = self.measured.shapes(arrays)
        results = self.measured.outputs[len(self.counted_axes) :]
        return broadcast([(1,) * self.ndim, *(shapes[node] for node in results)])

    def result_shapes(self, domain: Shape) -> list[Shape]:
        return [domain for _ in self.program.outputs]

    def counts(self, arrays: Sequence[Shape]) -> list[int]:
        shapes = self.measured.shapes(arrays) if self.counted_axes else {}
        counted = zip(self.measured.outputs, self.counted_axes)
        return [math.prod(shapes[node] if axis is None else shapes[node][axis:][:1]) for node, axis in counted]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, tuple(getattr(self, part.name) for part in fields(self) if part.init)


def _unpickle(*parts: Any) -> Formula:
    formula = Formula.of(*parts)
    with LOCK:
        if formula not in _unpickled:
            _unpickled.append(formula)
    return formula
