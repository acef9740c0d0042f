"""Lower a formula to the functions of the array API standard, and run it. torch and JAX each have a subclass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from actkit.backends.array_api.evaluate import Evaluator, as_array
from actkit.ir import ops, types
from actkit.ir.formula import Formula, Result, without_dropped_axes
from actkit.ir.node import Node, Op
from actkit.ir.program import Program, Shape
from actkit.support.caches import BoundedDict
from actkit.support.imports import late_import

Sizes = tuple[list[Shape], list[int]]  # the shapes of a formula's results in the graph, and its counts

_MOST_SHARED = 64  # There are a few for each device, but a plug-in could bring a new namespace to every call.
_shared = BoundedDict[tuple[Any, ...], "Lowering"](_MOST_SHARED)


def sizes_of(formula: Formula, *shapes: Shape) -> Sizes:
    return formula.shapes([*map(tuple, shapes)]).in_graph, formula.counts(shapes)


class Lowering(Evaluator):
    # For operations beyond the standard: None if the library has one, or a better form for it than the portable one.
    forms: ClassVar[Mapping[Op, Callable[..., Node] | None]] = {}

    @classmethod
    def shared(cls, xp: Any, device: Any) -> "Lowering":
        """The one instance for a namespace and a device, so that its constants are made once."""
        key = cls, id(xp), str(device)  # Neither need be hashable. The instance keeps the namespace, and its id, alive.
        return _shared.get(key) or _shared.add(key, cls(xp, device))

    def evaluate(
        self, formula: Formula, numbers: Sequence[Any], arrays: Sequence[Any], sizes: Sizes | None = None
    ) -> list[Any]:
        """The formula's results, each a new array. A caller that has cached the `sizes` may pass them."""
        shapes, counts = sizes or sizes_of(formula, *[array.shape for array in arrays])
        known = [*self.scalars(formula, counts, numbers), *arrays]
        return self.results(formula.program, formula.results, [known[at] for at in formula.program_inputs], shapes)

    def scalars(self, formula: Formula, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
        """The formula's scalars, as 0-d NumPy arrays."""
        program, known = formula.scalars, [*counts, *numbers]
        if not program.outputs:
            return []
        inputs = [np.array(known[at], node.type) for at, node in zip(formula.scalar_inputs, program.inputs)]
        values = ON_HOST.run(ON_HOST.lowered(program), inputs)
        return [np.asarray(value, types.numpy_dtype(node.type)) for value, node in zip(values, program.outputs)]

    def results(
        self, program: Program, results: Sequence[Result], inputs: Sequence[Any], shapes: Sequence[Shape]
    ) -> list[Any]:
        """The program's outputs, in the shapes and types of a formula's results and with memory of their own."""
        values, inputs = self.outputs(program, inputs)
        arrays = list[Any]()
        for value, node, shape in zip(map(as_array, values), program.outputs, shapes):
            # A 0-d value may be one of the constants that are kept.
            is_shared = not value.ndim or any(value is other for other in (*inputs, *arrays))
            # A lazy array's unknown length is None or NaN.
            if tuple(value.shape) != shape and not any(length is None or length != length for length in shape):
                value, is_shared = self.xp.broadcast_to(value, shape), True
            if is_shared or types.name_of(value.dtype) != node.type:
                value = self.xp.astype(value, self.dtype(node.type), copy=True)
            arrays.append(value)
        return [*map(without_dropped_axes, arrays, results)]

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """The program's outputs, and the inputs as it read them, which may be among those."""
        inputs = [*map(self.moved, inputs)]
        return self.run(self.lowered(program), inputs), inputs

    def lowered(self, program: Program) -> Program:
        """The program in operations that `operation` knows."""
        if (key := ("lowered", type(self))) not in program.cache:
            program.cache[key] = None if (found := self.lower(program)) is program else found  # None avoids a cycle
        return program.cache[key] or program

    def lower(self, program: Program) -> Program:
        if any(isinstance(node.op, ops.Traced) and node.op.portable is not ops.STANDARD for node in program.nodes):
            # The decompositions are a tenth of the package, which `import actkit` need not wait for.
            program = late_import("actkit.lower.pipeline").for_array_api(program, self.forms)
        return program

    def moved(self, array: Any) -> Any:
        """A scalar, parameter or captured array, which may be NumPy's, as one of the library's."""
        if not isinstance(array, np.ndarray) or self.xp is np:
            return array
        array = portable_copy(array)
        if not array.ndim:  # such as eps or a row's length, which seldom change, and on a GPU would each be a transfer
            return self.number(array.item(), types.of(array.dtype))
        return self.xp.asarray(array, device=self.device)


ON_HOST = Lowering(np)


def portable_copy(array: Any) -> Any:
    """A NumPy array in a type, byte order and layout that every library takes."""
    return np.array(array, types.widened(types.of(array.dtype)), order="C")
