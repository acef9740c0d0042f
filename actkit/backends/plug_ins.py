"""What a plug-in must offer, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from actkit.backends.task import Task
from actkit.ir import types
from actkit.ir.formula import Formula
from actkit.ir.program import Shape
from actkit.support.libraries import NUMPY, library_of


@runtime_checkable
class Backend(Protocol):
    """Runs kernels on one library's arrays. Any object with these two members is one."""

    name: str

    def run(self, call: Call) -> Any:
        """Return the result, or a tuple if the kernel returns one; or `NotImplemented`, to get the array API path.

        A result other than `call.out` is copied into it.
        """


Backend.__module__ = "actkit"


class Call:
    """One checked call of a kernel, as a backend sees it."""

    __module__ = "actkit"

    def __init__(self, task: Task, run: Callable[[Task], Any], evaluate: Callable[..., list[Any]]) -> None:
        self._task, self._run, self._evaluate = task, run, evaluate

    @property
    def name(self) -> str:
        """The kernel's name."""
        return self._task.name

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The arrays, laid out to broadcast. Parameters, lists and captured arrays may be NumPy's."""
        return tuple(self._task.arrays)

    @property
    def out(self) -> Any:
        """Where to write: an array, a tuple of them, or None."""
        return self._task.packed(self._task.outs) if self._task.outs else None

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        return self._task.shapes[0]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shape of each result."""
        return tuple(self._task.shapes)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The name of each result's type."""
        return tuple(map(str, self._task.dtypes))

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """The axes that the kernel reduces or measures. Cutting the inputs along one would change the result."""
        return self._task.whole_axes

    def evaluate(self, xp: Any, *inputs: Any) -> Any:
        """Compute the result with the functions of the namespace `xp`, from `inputs` or else the call's own."""
        return self._task.packed(self._evaluate(self._task, xp, inputs or self._task.arrays))

    @property
    def apply(self) -> Callable[..., Any]:
        """A picklable function that runs the kernel on other arrays, like `inputs` in number, types and layout."""
        task = self._task
        return Apply(self._run, task.name, task.formula, task.numbers, len(task.arrays), task.order, task.may_overflow)


def task_of(call: Call) -> Task:
    return call._task


@dataclass(eq=False, repr=False)
class Apply:
    """A formula with its numbers, as a function of its arrays."""

    run: Callable[[Task], Any]
    name: str
    formula: Formula
    numbers: Sequence[Any]
    count: int  # of arrays
    order: str
    may_overflow: tuple[int, ...] = ()

    def __call__(self, *inputs: Any) -> Any:
        arrays = [np.asarray(array) if isinstance(array, np.generic) else array for array in inputs]
        libraries = {found and found.name: found for found in map(library_of, arrays) if found is not NUMPY}
        if None in libraries or len(libraries) > 1 or len(arrays) != self.count:
            given = ", ".join(type(array).__name__ for array in arrays)
            raise TypeError(f"{self.name}: the inputs are ({given}); pass {self.count} dense arrays of one library")
        for node in self.formula.measured.inputs:
            if (held := types.name_of(arrays[node.index].dtype)) != node.type:
                raise TypeError(f"{self.name}: input {node.index} is {held}; convert it to {node.type}, as in the call")
        library = next(iter(libraries.values()), None) or NUMPY
        return self.run(Task(self.name, self.formula, self.numbers, arrays, library, (), self.order, self.may_overflow))
