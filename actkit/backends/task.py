"""A checked call, as the built-in backends see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from actkit.backends.array_api.dialects import dialect_for
from actkit.backends.array_api.lowering import Dialect
from actkit.ir import types
from actkit.ir.formula import Formula
from actkit.ir.program import Program, Shape
from actkit.ir.types import DType
from actkit.support.libraries import Library

T = TypeVar("T")
_ON_HOST = Dialect(np)


@dataclass(eq=False, repr=False)
class Task:
    name: str
    formula: Formula
    numbers: Sequence[Any]  # Python floats, or ints in an integer call
    arrays: Sequence[Any]  # laid out to broadcast; parameters and captured arrays may be NumPy's
    library: Library
    outs: tuple[Any, ...] = ()
    order: str = "K"
    may_overflow: tuple[int, ...] = ()  # the results that overflow.py must check
    domain: Shape = field(init=False)  # the shape of the first result that is not reduced
    shapes: list[Shape] = field(init=False)  # each result's

    def __post_init__(self) -> None:
        self.domain, _, self.shapes = self.formula.shapes([tuple(array.shape) for array in self.arrays])

    @property
    def program(self) -> Program:
        return self.formula.program

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(node.type for node in self.program.outputs)

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """The axes that the formula reduces or counts: of the domain, or if a result is smaller, of the inputs."""
        axes = set(chain(*self.formula.spanned_axes))
        ndim = len(self.domain) if self.formula.fills_domain else max((x.ndim for x in self.arrays), default=0)
        return tuple(axis for axis in range(ndim) if axis - ndim in axes)

    @property
    def operands(self) -> tuple[Any, ...]:
        """What a launch is given."""
        return *self.numbers, *self.arrays, *self.outs

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The numbers, the arrays and the outs among operands like this task's."""
        first_array, first_out = len(self.numbers), len(self.numbers) + len(self.arrays)
        return operands[:first_array], operands[first_array:first_out], operands[first_out:]

    def with_operands(self, operands: Sequence[Any]) -> "Task":
        numbers, arrays, outs = self.split(operands)
        return replace(self, numbers=numbers, arrays=arrays, outs=tuple(outs))

    def packed(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.formula.is_tuple else results[0]

    def unpacked(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.formula.is_tuple else (result,)

    @cached_property
    def scalars(self) -> list[Any]:
        return evaluate_scalars(self.formula, self.formula.counts([x.shape for x in self.arrays]), self.numbers)

    def program_inputs(self, arrays: Sequence[Any]) -> list[Any]:
        known = [*self.scalars, *arrays]
        return [known[index] for index in self.formula.program_inputs]

    def evaluate(self, xp: Any, arrays: Sequence[Any]) -> list[Any]:
        """The results for these arrays, computed with the functions of the namespace `xp`."""
        dialect = dialect_for(xp, [array for array in arrays if not isinstance(array, np.ndarray)])
        return self.evaluate_in(dialect, arrays)

    def evaluate_in(self, dialect: Dialect, arrays: Sequence[Any]) -> list[Any]:
        shapes = self.formula.shapes([tuple(array.shape) for array in arrays]).in_graph
        return dialect.results(self.formula, self.program_inputs(arrays), shapes)


def evaluate_scalars(formula: Formula, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
    """The formula's scalars as 0-d NumPy arrays, for the backends that have no compiler on the host."""
    program, known = formula.scalars, [*counts, *numbers]
    if not program.outputs:
        return []
    inputs = [np.array(known[index], node.type) for index, node in zip(formula.scalar_inputs, program.inputs)]
    values = _ON_HOST.run(_ON_HOST.lowered(program), inputs)
    return [np.asarray(value, types.numpy_dtype(node.type)) for value, node in zip(values, program.outputs)]
