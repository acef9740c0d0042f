"""An interpreter that runs a program with the functions of the array API standard.

The library may differentiate these functions itself. At a tie, `abs`, `maximum` and `minimum` are therefore written to
act as if their first argument were slightly greater, so that their kinks cancel wherever the whole formula is smooth.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Node
from actkit.ir.ops import ARG_REDUCTIONS, REDUCTIONS, identity_of
from actkit.ir.program import Program, reduced_shape
from actkit.ir.types import DType
from actkit.support.caches import BoundedDict

_MOST_NUMBERS = 1024  # a built-in has some tens


def evaluate(program: Program, xp: Any, inputs: Sequence[Any]) -> list[Any]:
    return Evaluator(xp).run(program, inputs)


class Evaluator:
    """Runs programs on one device of one library, and keeps the constants that it has made there."""

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp, self.device = xp, device
        self._numbers = BoundedDict[tuple[str, str], Any](_MOST_NUMBERS)

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """`program` holds only operations that `operation` knows. Each value is dropped after its last use."""
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node, dead in _last_uses(program).items():
                if node.op is ops.input:
                    values[node] = inputs[node.index]
                elif node.op is ops.constant:
                    values[node] = self.number(node.value, node.type)
                else:
                    values[node] = self.operation(node, [values[arg] for arg in node.args], dead)
                for at in dead:
                    values.pop(node.args[at], None)
        return [values[node] for node in program.outputs]

    def operation(self, node: Node, args: Sequence[Any], dead: Sequence[int] = ()) -> Any:
        """`dead` has the places of the arguments that no later operation reads, which a subclass may overwrite."""
        xp, a, b = self.xp, args[0], args[-1]
        match node.op:
            case ops.abs if node.type.is_float:
                return xp.where(a < 0, -a, a + 0.0)
            case ops.maximum | ops.minimum:
                take_b = a < b if node.op is ops.maximum else a >= b
                if node.type.is_float and (node.args[1].op is not ops.constant or math.isnan(node.args[1].value)):
                    take_b = take_b | (b != b)
                return xp.where(take_b, b, a)
            case ops.sign if node.type.is_float:
                return xp.where(a != a, a, xp.sign(a))
            case ops.divide if node.type.is_integer:
                divisor = xp.where(b == 0, self.number(1, node.type), b)
                floor = a // divisor
                rounded_down = (floor * divisor != a) & ((a < 0) != (divisor < 0))
                return xp.where(b == 0, b, floor + xp.astype(rounded_down, b.dtype))
            case ops.floor_divide if node.type.is_float:  # for inf // 2, libraries give NaN and the standard inf
                return xp.where(xp.isinf(a), a / b, a // b)
            case ops.by_row:
                return xp.where(*args)
            case ops.convert:
                return xp.astype(as_array(a), self.dtype(node.type))
            case ops.astype:
                return self._astype(as_array(a), node.args[0].type, node.type)
            # These two are on NumPy's arrays, in a pass that `fuse` had deferred before LLVM failed to load.
            case ops.bitcast:
                return a.view(node.type)
            case ops.look_up:
                table = ctypes.string_at(int(a), (int(b.max()) + 1) * node.type.bits // 8)
                return np.frombuffer(table, node.type)[b]
            case op if op in REDUCTIONS:
                return self._reduction(node, as_array(a))
        return getattr(xp, node.op.name)(*args)

    def number(self, value: float, type: DType) -> Any:
        """A 0-d array, which must not be written to."""
        if (found := self._numbers.get(key := (repr(value), type))) is None:
            found = self.xp.asarray(value, dtype=self.dtype(type), device=self.device)
            # A subnormal number is not kept, as a setting that later calls do not have may just have flushed it to 0.
            if not 0 < abs(value) < types.float32.finfo.smallest:
                self._numbers.add(key, found)
        return found

    def dtype(self, type: DType) -> Any:
        if hasattr(self.xp, type):
            return getattr(self.xp, type)
        if self.xp.float32 is np.float32:
            return types.numpy_dtype(type)
        raise TypeError(f"{self.xp.__name__} has no {type}; choose another dtype")

    def round_to(self, x: Any, type: DType) -> Any:
        """The values of an 8- or 16-bit float type, which the library may lack, kept in the wider type of x."""
        xp, number, format, wide = self.xp, self.number, type.finfo, types.of(x.dtype)
        highest = types.float32.finfo.bias  # keeps the spacing finite where x is infinite
        exponent = xp.maximum(xp.floor(xp.log2(xp.abs(x))), number(format.min_exponent, wide))
        spacing = xp.pow(number(2, wide), xp.minimum(exponent, number(highest, wide)) - format.fraction)
        rounded = xp.round(x / spacing) * spacing
        return xp.where(xp.abs(rounded) > format.largest, x * math.inf, rounded)

    def _reduction(self, node: Node, x: Any) -> Any:
        xp, op, axes = self.xp, node.op, node.axes
        if 0 in [x.shape[axis] for axis in axes]:  # most libraries refuse the maximum of nothing
            return xp.full_like(xp.sum(x, axis=axes, keepdims=True), identity_of(node), dtype=self.dtype(node.type))
        if op in ARG_REDUCTIONS:
            shape, others = reduced_shape(tuple(x.shape), axes), [at for at in range(-x.ndim, 0) if at not in axes]
            x = xp.permute_dims(x, tuple(at + x.ndim for at in (*others, *axes)))
            flat = xp.reshape(x, (*x.shape[: len(others)], math.prod(x.shape[len(others) :])))
            return xp.reshape(getattr(xp, op.name)(flat, axis=-1, keepdims=True), shape)
        if op is ops.sum and xp is np and node.type.is_float and not (axes == (-1,) and x.flags.c_contiguous):
            return np.sum(x, axes, np.float64, keepdims=True).astype(x.dtype)  # NumPy would not add these pairwise
        keywords = {"dtype": x.dtype} if op in (ops.sum, ops.prod) else {}
        return getattr(xp, op.name)(x, axis=axes if len(axes) > 1 else axes[0], keepdims=True, **keywords)

    def _astype(self, x: Any, source: DType, type: DType) -> Any:
        """Unlike the standard's `astype`, it saturates, and turns NaN into 0."""
        xp, number = self.xp, self.number
        if type.is_float and type.is_storage and not hasattr(xp, type):
            return self.round_to(x if source in (types.float32, types.float64) else xp.astype(x, xp.float32), type)
        dtype = self.dtype(types.widened(type) if type.is_integer else type)  # only a result need have 4 bits
        if type.is_float or source == types.bool_:
            return xp.astype(x, dtype)
        if source.is_half:
            x = xp.astype(x, xp.float32)
        low, high = type.range
        if source.is_integer:
            source_low, source_high = source.range
            x = xp.where(x < low, number(low, source), x) if source_low < low else x
            return xp.astype(xp.where(x > high, number(high, source), x) if source_high > high else x, dtype)
        above, below = x >= float(high + 1), x <= float(low)
        inside = xp.astype(xp.where(above | below | (x != x), number(0, types.of(x.dtype)), x), dtype)
        return xp.where(above, number(high, type), xp.where(below, number(low, type), inside))


def as_array(value: Any) -> Any:
    """NumPy's functions give a scalar for 0-d arrays."""
    return np.asarray(value) if isinstance(value, np.generic) else value


def _last_uses(program: Program) -> dict[Node, tuple[int, ...]]:
    """For each node in order, the places of the arguments that it is the last to read."""
    found: dict[Node, tuple[int, ...]] | None = program.cache.get("last uses")
    if found is None:
        last = {arg: node for node in program.nodes for arg in node.args} | dict.fromkeys(program.outputs)
        found = {node: tuple(at for at, arg in enumerate(node.args) if last[arg] is node) for node in program.nodes}
        program.cache["last uses"] = found
    return found
