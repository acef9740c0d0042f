"""NumPy's own ufuncs, on one block of the arrays. Each writes over a temporary, and the last to the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from actkit.backends.array_api.standard import NumPyLike
from actkit.ir.node import Node, apply, constant, make
from actkit.ir.patterns import rebuilt
from actkit.ir.program import Program

_NAMES = "add subtract multiply divide maximum minimum abs negative sqrt exp expm1 log log1p tanh"
_UFUNCS: dict[str, Any] = {name: getattr(np, name) for name in _NAMES.split()} | {
    "clip": lambda x, low, high, out: x.clip(low, high, out)
}
_EXP_DWARFS_ONE = 40.0  # from here on, expit rounds to 1 in float64 too


def _expit(x: Node) -> Node:
    """`np.where` would take longer than all of this. In 1/(1 + exp(-x)), an overflow would cut off the tail."""
    e = apply("exp", apply("minimum", x, _EXP_DWARFS_ONE))
    return e / (1 + e)


class Blockwise(NumPyLike):
    forms: ClassVar[Mapping[str, Callable[..., Node] | None]] = {"expit": _expit}

    def lower(self, program: Program) -> Program:
        return Program.of(rebuilt(super().lower(program).outputs, _as_clip))

    def makes_temporaries(self, program: Program, outs: Sequence[Any]) -> bool:
        """False if one ufunc does it all."""
        program = self.lowered(program)
        return not _writes_directly(program, outs) or any(arg.args for arg in program.outputs[0].args)

    def write(self, program: Program, inputs: Sequence[Any], targets: Sequence[Any]) -> None:
        """An input may be the very elements of a target, but must not overlap it in any other way.

        The caller turns NumPy's warnings off.
        """
        program = self.lowered(program)
        last, *others = program.outputs
        if _writes_directly(program, targets):
            if "operands" not in program.cache:
                program.cache["operands"] = Program.of(last.args)
            _UFUNCS[last.op](*self.run(program.cache["operands"], inputs), out=targets[0])
            return
        # An input that is returned as it is must be read before another result replaces it.
        values = [
            np.copy(y) if others and node.op == "input" else y
            for y, node in zip(self.run(program, inputs), program.outputs)
        ]
        for target, value in zip(targets, values):
            target[...] = value

    def step(self, node: Node, args: Sequence[Any], spare: Sequence[int]) -> Any:
        if not _has_ufunc(node):
            return super().step(node, args, spare)
        # Only a ufunc's result is sure to be a view of nothing.
        for x in (args[at] for at in spare if _has_ufunc(node.args[at])):
            if x.ndim and all(not other.ndim or other.shape == x.shape for other in args):
                return _UFUNCS[node.op](*args, out=x)
        return _UFUNCS[node.op](*args, out=None)


def _writes_directly(program: Program, outs: Sequence[Any]) -> bool:
    """Whether its last step is one ufunc that can take the result as `out`."""
    last, *others = program.outputs
    return not others and _has_ufunc(last) and all(out.dtype == last.type for out in outs)


def _has_ufunc(node: Node) -> bool:
    return node.op in _UFUNCS and node.type in ("float32", "float64")


def _as_clip(node: Node) -> Node | None:
    """Beside a number, `np.maximum` and `np.minimum` each take three times as long as `clip` does for both."""
    if node.op not in ("maximum", "minimum") or not _has_ufunc(node):
        return None
    x, bound = node.args[::-1] if node.args[0].op == "constant" else node.args
    if bound.op != "constant" or math.isnan(bound.attr):
        return None
    low, high = (constant(end, node.type) for end in (-math.inf, math.inf))
    if node.op == "maximum":
        return make("clip", node.type, x, bound, high)
    x, low = x.args[:2] if x.op == "clip" and x.args[2] is high else (x, low)
    return make("clip", node.type, x, low, bound)
