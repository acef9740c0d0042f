"""A formula's results from the functions of the array API standard."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from actkit.backends.array_api.evaluate import Evaluator, dtype_in
from actkit.ir import ops, types
from actkit.ir.formula import Formula, without_dropped_axes
from actkit.ir.node import Node, Op
from actkit.ir.program import Program, Shape
from actkit.support.lock import LOCK

D = TypeVar("D", bound="Dialect")

_MOST_KEPT = 64  # a few for each device; a plug-in could bring a new namespace to every call
_kept: dict[tuple[Any, ...], Any] = {}


def kept(kind: type[D], xp: Any, device: Any) -> D:
    """The one dialect of this class for a namespace and a device, with the constants that it has made."""
    key = kind, id(xp), str(device)  # neither need be hashable; the dialect keeps the namespace, and so its id, alive
    if (found := _kept.get(key)) is None:
        with LOCK:
            if len(_kept) >= _MOST_KEPT:
                _kept.clear()
            found = _kept[key] = kind(xp, device)
    dialect: D = found
    return dialect


class Dialect(Evaluator):
    # For operations beyond the standard: None if the library has one, or a better form for it than the portable one.
    forms: ClassVar[Mapping[Op, Callable[..., Node] | None]] = {}

    def results(self, formula: Formula, inputs: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        """`inputs` are those of the formula's program, and `shapes` those of its results in the graph."""
        xp, results = self.xp, list[Any]()
        values, inputs = self.outputs(formula.program, inputs)
        for value, node, shape in zip(values, formula.program.outputs, shapes):
            value = xp.asarray(value) if isinstance(value, np.generic) else value
            # A 0-d value may be a constant that is kept.
            shared = not value.ndim or any(value is other for other in (*inputs, *results))
            if tuple(value.shape) != shape and not any(map(_unknown, shape)):
                value, shared = xp.broadcast_to(value, shape), True
            if shared or types.name_of(value.dtype) != node.type:
                value = xp.astype(value, dtype_in(xp, node.type), copy=True)
            results.append(value)
        return [*map(without_dropped_axes, results, formula.results)]

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """The program's outputs, and the inputs as it read them, which may be among those."""
        inputs = [*map(self.moved, inputs)]
        return self.run(self.lowered(program), inputs), inputs

    def lowered(self, program: Program) -> Program:
        """The program in operations that `operation` knows."""
        if (key := ("lowered", type(self))) not in program.cache:
            program.cache[key] = None if (found := self.lower(program)) is program else found
        return program.cache[key] or program

    def lower(self, program: Program) -> Program:
        if all(not isinstance(node.op, ops.Traced) or node.op.portable is ops.STANDARD for node in program.nodes):
            return program
        with LOCK:  # the decompositions are a tenth of the package, which `import actkit` need not wait for
            from actkit.lower import pipeline

        return pipeline.for_array_api(program, self.forms)

    def moved(self, array: Any) -> Any:
        """A scalar, parameter or captured array, which may be NumPy's, as one of the library's."""
        if not isinstance(array, np.ndarray) or self.xp is np:
            return array
        if not array.ndim:  # such as eps or a row's length, which seldom change, and on a GPU would each be a transfer
            array = portable_copy(array)
            return self.number(array.item(), types.of(array.dtype))
        return self.xp.asarray(portable_copy(array), device=self.device)


def portable_copy(array: Any) -> Any:
    """A NumPy array in a type, byte order and layout that every library takes."""
    is_half = types.name_of(array.dtype) in types.HALVES
    return np.array(array, np.float32 if is_half else array.dtype.newbyteorder("="), order="C")


def _unknown(length: Any) -> bool:
    return length is None or length != length


class NumPyLike(Dialect):
    """For a library that cannot differentiate, so that the slopes at kinks do not matter. Its functions keep NaN."""

    def operation(self, node: Node, args: Sequence[Any]) -> Any:
        if node.op in (ops.abs, ops.maximum, ops.minimum) and node.type.is_float:
            return getattr(self.xp, node.op.name)(*args)
        return super().operation(node, args)
