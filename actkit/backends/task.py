"""A task is a checked call, as the built-in backends see it: a formula, its operands, and where to write."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from actkit.ir.formula import Formula
from actkit.ir.program import Program, Shape
from actkit.ir.types import DType
from actkit.support.imports import late_import
from actkit.support.libraries import Library

T = TypeVar("T")


def evaluate_scalars(formula: Formula, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
    """The formula's scalars as 0-d arrays, for the backends that have no compiler on the host."""
    return list(late_import("actkit.backends.array_api.lowering").ON_HOST.scalars(formula, counts, numbers))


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
    skips_missing: bool = False  # it is a built-in's under `skipna=True`, which leaves out what its first array masks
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

    def packed(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.formula.is_tuple else results[0]

    def unpacked(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.formula.is_tuple else (result,)

    def stored(self, result: Any) -> Any:
        """The outs, once the result is in them; or the result, if there are none."""
        for out, value in zip(self.outs, result if isinstance(result, tuple) else [result]):
            if value is not out:
                out[...] = value
        return self.packed(self.outs) if self.outs else result

    @cached_property
    def scalars(self) -> list[Any]:
        return evaluate_scalars(self.formula, self.formula.counts([x.shape for x in self.arrays]), self.numbers)

    def program_inputs(self, arrays: Sequence[Any]) -> list[Any]:
        known = [*self.scalars, *arrays]
        return [known[index] for index in self.formula.program_inputs]

    def closure(self) -> "Closure":
        parameters = [x.copy() if isinstance(x, np.ndarray) else None for x in self.arrays]
        return Closure(self.name, self.formula, self.numbers, parameters, self.library, self.order, self.may_overflow)


class Closure(NamedTuple):
    """A task without its library's arrays, for a framework that runs it later, on others like them.

    It keeps no tracer or symbolic length alive, and it has copies of the NumPy parameters, which may change meanwhile.
    """

    name: str
    formula: Formula
    numbers: Sequence[Any]
    parameters: list[Any]  # with None for each of the library's arrays
    library: Library
    order: str
    may_overflow: tuple[int, ...]

    def task(self, arrays: Iterable[Any]) -> Task:
        rest = iter(arrays)
        filled = [next(rest) if x is None else x for x in self.parameters]
        return Task(self.name, self.formula, self.numbers, filled, self.library, (), self.order, self.may_overflow)
