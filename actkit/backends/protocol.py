"""What a backend is, and what it is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from actkit.backends import memory
from actkit.backends.libraries import NUMPY, Library, device_of, library_of
from actkit.graph import types
from actkit.graph.evaluate import dtype_in, evaluate
from actkit.graph.lock import LOCK
from actkit.graph.operations import BEYOND_STANDARD
from actkit.graph.program import Program, Shape
from actkit.graph.trace import Formula


@runtime_checkable
class Backend(Protocol):
    """Runs kernels on one library's arrays. Any object with these two members is one."""

    name: str

    def run(self, call: Call) -> Any:
        """Return the result, or a tuple if the kernel returns one; or `NotImplemented`, to get the array API path.

        A result other than `call.out` is copied into it.
        """


Backend.__module__ = "actkit"


@dataclass(eq=False, repr=False)
class Task:
    """The private side of a call, for the built-in backends."""

    name: str
    formula: Formula
    numbers: Sequence[Any]
    arrays: Sequence[Any]  # laid out to broadcast; parameters and captured arrays may be NumPy's
    library: Library
    shape: Shape
    outs: tuple[Any, ...] = ()
    order: str = "K"
    # A backend may set this to a function of (*operands, *outs) that does what `run` did. It then gets later calls
    # with the same numbers, shapes, strides and types. It returns `NotImplemented` to send one back through the
    # checks, as it must if an `out` is read-only or overlaps another array, or a device or alignment has changed.
    replay: Callable[..., Any] | None = None
    scalars: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        formula, self.scalars = self.formula, []
        if formula.scalars.outputs:
            counts = [float(math.prod(lengths)) for lengths in formula.lengths([array.shape for array in self.arrays])]
            known = [*counts, *self.numbers]
            inputs = [
                np.array(known[at], node.type) for at, node in zip(formula.scalar_operands, formula.scalars.inputs)
            ]
            values = evaluate(_standard(formula.scalars), np, inputs)
            self.scalars = [np.asarray(v, types.numpy_dtype(n.type)) for v, n in zip(values, formula.scalars.outputs)]

    @property
    def program(self) -> Program:
        return self.formula.program

    @property
    def operands(self) -> list[Any]:
        """The program's inputs: first the scalars, as 0-d NumPy arrays, then the arrays."""
        return self.operands_for(self.arrays)

    def operands_for(self, arrays: Sequence[Any]) -> list[Any]:
        known = [*self.scalars, *arrays]
        return [known[index] for index in self.formula.operands]

    def allocators(self, empty: Any) -> list[Callable[[], Any]]:
        """For each result, unless there are `outs`, a function that makes its array with one like `np.empty`."""
        if self.outs:
            return []
        axes = memory.axis_order(self.shape, self.order, self.arrays)
        return [memory.allocator(empty, self.shape, axes, types.numpy_dtype(n.type)) for n in self.program.outputs]

    def packed(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.formula.is_tuple else results[0]

    def unpacked(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.formula.is_tuple else (result,)

    def evaluate(self, xp: Any, arrays: Sequence[Any], shape: Shape) -> list[Any]:
        """New arrays of the full shape and the results' types."""
        theirs = [array for array in arrays if not isinstance(array, np.ndarray)]
        device = device_of(theirs[0]) if theirs else None
        operands = [_moved(xp, operand, device) for operand in self.operands_for(arrays)]
        results: list[Any] = []
        for value, node in zip(evaluate(_standard(self.program), xp, operands, device), self.program.outputs):
            value = xp.asarray(value) if isinstance(value, np.generic) else value
            shared = any(value is other for other in (*operands, *results))
            if tuple(value.shape) != shape and not any(map(_unknown, shape)):
                value, shared = xp.broadcast_to(value, shape), True
            if shared or types.name_of(value.dtype) != node.type:
                value = xp.astype(value, dtype_in(xp, node.type), copy=True)
            results.append(value)
        return results


def _standard(program: Program) -> Program:
    if not any(node.op in BEYOND_STANDARD for node in program.nodes):
        return program
    with LOCK:  # the approximations are a fifth of the package, which `import actkit` need not wait for
        from actkit.approx.portable import standard_form
    return standard_form(program)


def _unknown(length: Any) -> bool:
    return length is None or length != length


def _moved(xp: Any, array: Any, device: Any) -> Any:
    if not isinstance(array, np.ndarray) or xp is np:
        return array
    if types.name_of(array.dtype) in types.HALVES:  # not every library takes these from NumPy
        array = array.astype(np.float32)
    return xp.asarray(np.array(array, array.dtype.newbyteorder("="), order="C"), device=device)


class Call:
    """One checked call of a kernel, as a backend sees it."""

    __module__ = "actkit"

    def __init__(self, task: Task) -> None:
        self._task = task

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
        """The shape of every result."""
        return self._task.shape

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The name of each result's type."""
        return tuple(node.type for node in self._task.program.outputs)

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """The axes that the kernel reduces or measures. Cutting the inputs along one would change the result."""
        formula, ndim = self._task.formula, len(self.shape)
        axes = {node.attr for node in formula.program.reductions} | {axis for _, axis in formula.counts}
        return tuple(axis for axis in range(ndim) if None in axes or axis - ndim in axes)

    def evaluate(self, xp: Any, *inputs: Any) -> Any:
        """Compute the result with the functions of the namespace `xp`, from `inputs` or else the call's own."""
        task = self._task
        shape = task.formula.shape([array.shape for array in inputs]) if inputs else task.shape
        return task.packed(task.evaluate(xp, inputs or task.arrays, shape))

    @property
    def apply(self) -> Callable[..., Any]:
        """A picklable function that runs the kernel on other arrays, like `inputs` in number, types and layout."""
        task = self._task
        return _Apply(task.name, task.formula, tuple(task.numbers), len(task.arrays), task.order)


def task_of(call: Call) -> Task:
    return call._task


@dataclass(eq=False, repr=False)
class _Apply:
    name: str
    formula: Formula
    numbers: tuple[Any, ...]
    count: int
    order: str

    def __call__(self, *inputs: Any) -> Any:
        from actkit.backends.registry import run

        arrays = [np.asarray(array) if isinstance(array, np.generic) else array for array in inputs]
        libraries = {found and found.name: found for found in map(library_of, arrays) if found is not NUMPY}
        if None in libraries or len(libraries) > 1 or len(arrays) != self.count:
            given = ", ".join(type(array).__name__ for array in arrays)
            raise TypeError(f"{self.name}: the inputs are ({given}); pass {self.count} dense arrays of one library")
        for node in self.formula.measured.inputs:
            if (held := types.name_of(arrays[node.attr].dtype)) != node.type:
                raise TypeError(f"{self.name}: input {node.attr} is {held}; convert it to {node.type}, as in the call")
        library = next(iter(libraries.values()), None) or NUMPY
        shape = self.formula.shape([tuple(array.shape) for array in arrays])
        return run(Task(self.name, self.formula, self.numbers, arrays, library, shape, order=self.order))
