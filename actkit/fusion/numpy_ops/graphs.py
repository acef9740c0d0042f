"""NumPy's ops in the IR, in NumPy's own types: integers wrap, and float16 is rounded after each op.

The mathematics is that of kernels, traced with the op's type as the working type. Only what a kernel would compute
differently, with exact integers or with saturation, is written here.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from actkit.backends.array_api.evaluate import evaluate
from actkit.backends.float_mode import default_float_mode
from actkit.backends.task import evaluate_scalars
from actkit.functions.curves import logit
from actkit.functions.smooth import log_sigmoid
from actkit.fusion.lazy.metadata import Unfused
from actkit.fusion.lazy.passes import inlined
from actkit.ir import ops, types
from actkit.ir.formula import Formula
from actkit.ir.node import Node, Op, astype, constant, input_node, make, wrapped
from actkit.ir.ops import ELEMENTWISE
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.trace.context import CallTypes, Slot
from actkit.trace.namespace import xp
from actkit.trace.trace import trace

_HIGHEST_INTEGER_POWER = 16


def inputs_of(names: Sequence[DType]) -> list[Node]:
    return [input_node(at, name) for at, name in enumerate(names)]


def working_type(type: DType) -> DType:
    return types.float32 if type == types.float16 else type


def traced(function: Callable[..., Any], operands: Sequence[tuple[DType, int]], work: DType, result: DType) -> Formula:
    """The formula of a function of arrays with these types and ranks."""
    slots = [Slot("array", True, *operand) for operand in operands]
    with default_float_mode():
        call_types = CallTypes(work, result, result, (), None)
        return trace(lambda tracers: function(*tracers), slots, [None] * len(slots), call_types).formula


def output_of(formula: Formula, inputs: Sequence[Node], at: int = 0) -> Node:
    """One of a formula's results, given nodes for its scalars and then for its arrays."""
    return inlined(formula.program, [inputs[index] for index in formula.program_inputs])[at]


# Conversions


def cast(x: Node, type: DType, library: Any) -> Node:
    if x.type == type:
        return x
    if type == types.bool_:
        return ops.not_equal(astype(x, working_type(x.type)), 0)
    if type.is_float:
        return astype(x, type)
    if not x.type.is_float:
        return wrapped(x, type)
    if (convert := _conversion_of(library, x.type, type)) is None:
        raise Unfused(f"this library's conversion from {x.type} to {type} is unknown outside that type's range")
    return convert(astype(x, working_type(x.type)), type)


def _as_on_x86(x: Node, type: DType) -> Node:
    """The float becomes a signed machine integer, whose lowest value stands for all that it cannot hold."""
    via = types.int32 if types.holds(types.int32, *type.range) else types.int64
    return wrapped(ops.where(abs(x) < -float(via.range[0]), make(ops.convert, via, x), _lowest(via)), type)


def _as_on_x86_by_halves(x: Node, type: DType) -> Node:
    """The upper half of an unsigned type is reached by converting x less that half."""
    half, via = 2.0 ** (type.bits - 1), types.signed(max(32, type.bits))
    upper = _as_on_x86(x - half, via) ^ _lowest(via)
    return wrapped(ops.where(x >= half, upper, _as_on_x86(x, via)), type)


def _as_on_arm(x: Node, type: DType) -> Node:
    """The float becomes a machine integer by saturating."""
    return wrapped(astype(x, type if type.bits >= 32 else types.uint32 if type.is_unsigned else types.int32), type)


def _as_on_cuda(x: Node, type: DType) -> Node:
    """As on Arm, except that NaN gives the machine integer's top bit if either it or the float has 64 bits."""
    bits = max(32, type.bits)
    if bits == 32 and x.type != types.float64:
        return _as_on_arm(x, type)
    return ops.where(ops.not_equal(x, x), wrapped(_lowest(types.signed(bits)), type), _as_on_arm(x, type))


def _lowest(type: DType) -> Node:
    return constant(type.range[0], type)


@cache
def _conversion_of(library: Any, source: DType, type: DType) -> Callable[[Node, DType], Node] | None:
    """C leaves a float outside an integer type's range to the processor. Find the rule that this library follows."""
    sizes = [0.5, 1.5, 200.7, 300, 4e4, 7e4, 2.0**31, 3e9, 5e9, 2.0**63, 1e19, 1e30, math.inf, math.nan]
    with np.errstate(all="ignore"):
        x = np.array([*sizes, *(-size for size in sizes)] * 8, source)
        # Contiguous data takes NumPy's vector code, and strided data its scalar code, which may differ.
        answers = [library.asarray(x).astype(type), library.asarray(np.repeat(x, 2))[::2].astype(type)]
    for rule in (_as_on_x86, _as_on_x86_by_halves, _as_on_arm, _as_on_cuda, astype):
        (found,) = evaluate(Program.of([rule(astype(inputs_of([source])[0], working_type(source)), type)]), np, [x])
        if all(answer.tolist() == found.tolist() for answer in answers):
            return rule
    return None


# Ufuncs


def _floor_divide(a: Node, b: Node) -> Node:
    """The IR's own takes no divisor of 0, nor one of -1, by which the lowest integer overflows."""
    if a.type.is_unsigned:
        return a / b
    is_special = ops.equal(b, 0) | ops.equal(b, -1)
    return ops.where(is_special, a * b, ops.floor_divide(a, ops.where(is_special, 1, b)))


def _fmod(a: Node, b: Node) -> Node:
    return ops.where(ops.equal(b, 0), 0, a - a / b * b)


def _remainder(a: Node, b: Node) -> Node:
    return ops.where(ops.equal(b, 0), 0, a - _floor_divide(a, b) * b)


def _shift(a: Node, count: Node, op: Op) -> Node:
    """By a negative count, or by the width or more, every bit is shifted out."""
    last = a.type.bits - 1
    beyond = a >> last if op is ops.bitwise_right_shift and a.low < 0 else constant(0, a.type)
    return ops.where(ops.equal(count & last, count), op(a, count & last), beyond)


_ON_INTEGERS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: constant(False, types.bool_)),
    "isfinite": lambda x: constant(True, types.bool_),
    **{op.name: op for op in (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor)},
    "left_shift": partial(_shift, op=ops.bitwise_left_shift),
    "right_shift": partial(_shift, op=ops.bitwise_right_shift),
    **{"floor_divide": _floor_divide, "remainder": _remainder, "fmod": _fmod},
    "invert": lambda x: x ^ int(-1 if x.low < 0 else x.high),
}
_SAME_ON_INTEGERS = frozenset(
    "add subtract multiply negative positive conjugate absolute square sign minimum maximum fmin fmax "  # noqa: SIM905
    "less less_equal greater greater_equal equal not_equal".split()
)
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "floor_divide": lambda a, b: xp.where(xp.isinf(a) & (b != 0), math.nan, a // b),
    "sign": lambda x: xp.sign(x) + 0.0,  # NumPy's sign of -0 is +0
    # An exponent that is a Python number has code of its own for these, and any other must have the same bits.
    "power": lambda x, y: xp.where(y == 3, x * x * x, xp.where(y == -1, 1 / x, xp.power(x, y))),
    "logit": logit.__wrapped__,
    "log_expit": lambda x: -xp.abs(log_sigmoid.__wrapped__(x)),  # SciPy's tends to -0
    "entr": lambda x: xp.where(x < 0, -math.inf, xp.where(x == 0, 0, -x * xp.log(x))),
    "xlogy": lambda x, y: xp.where((x == 0) & ~xp.isnan(y), 0, x * xp.log(y)),
}
ROUNDING = frozenset({"floor", "ceil", "trunc", "rint", "floor_divide", "remainder", "fmod", "equal", "not_equal"})
# On floats, the ufuncs with these names have NumPy's very bits. `INEXACT` gets each other one that is fused.
EXACT = {*_SAME_ON_INTEGERS, *_ON_INTEGERS, *ROUNDING, "divide", "reciprocal", "sqrt", "fabs", "copysign", "nextafter"}
EXACT |= {"heaviside", "signbit", *(f"logical_{name}" for name in ("and", "or", "xor", "not"))}
INEXACT: set[Any] = set()


def is_known(name: str) -> bool:
    """A kernel's logaddexp2 has no bound, so it is not used."""
    return name in _ON_FLOATS or (name in vars(xp) and name != "logaddexp2")


def ufunc(name: str, args: Sequence[Node], result: DType) -> Node:
    """The arguments have the types of the ufunc's loop."""
    type = args[0].type
    if any(arg.type != type for arg in args):
        raise Unfused("NumPy has a special loop for these types")
    if name.startswith("logical_") or (name, type) == ("invert", types.bool_):
        return ELEMENTWISE[name.replace("invert", "logical_not")](*(cast(arg, types.bool_, np) for arg in args))
    if type == types.bool_:
        return cast(ufunc(name, [astype(arg, types.uint8) for arg in args], types.uint8), result, np)
    if type.is_integer and name in _ON_INTEGERS:
        return _ON_INTEGERS[name](*args)
    if (type.is_integer and name not in _SAME_ON_INTEGERS) or (name, type) == ("nextafter", types.float16):
        raise Unfused(f"{name} is not fused for {type}")
    return _traced_elementwise((type.is_float and _ON_FLOATS.get(name)) or getattr(xp, name), args, result)


def _traced_elementwise(function: Callable[..., Any], args: Sequence[Node], result: DType) -> Node:
    formula = traced(function, [(arg.type, 0) for arg in args], working_type(args[0].type), result)
    scalars = [constant(scalar.item(), types.of(scalar.dtype)) for scalar in evaluate_scalars(formula, [], [])]
    return output_of(formula, [*scalars, *args])


def power(x: Node, exponent: float) -> Node:
    """The exponent is a constant of the graph."""
    if x.type.is_float:
        return _traced_elementwise(lambda x: xp.power(x, exponent), [x], x.type)
    if x.type == types.bool_ or not 0 <= exponent <= _HIGHEST_INTEGER_POWER:
        raise Unfused(f"a power of {x.type} is fused only for exponents from 0 to {_HIGHEST_INTEGER_POWER}")
    return reduce(lambda product, _: product * x, range(int(exponent)), constant(1, x.type))


def power_or_root(x: Node, y: Node) -> Node:
    """A square root differs from a power of 0.5 at -0 and -inf."""
    is_half = ops.equal(astype(y, working_type(y.type)), 0.5)
    return where(is_half, ufunc("sqrt", [x], x.type), ufunc("power", [x, y], x.type))


# Other functions. Their operands have been converted to the result's type, and their conditions to bool.


def where(condition: Node, a: Node, b: Node) -> Node:
    return make(ops.where, a.type, condition, a, b)


def select(*args: Node) -> Node:
    """The arguments are the conditions, a choice for each, and the default."""
    count = len(args) // 2
    return reduce(lambda y, at: where(args[at], args[count + at], y), reversed(range(count)), args[-1])


def clip(x: Node, low: Node | None, high: Node | None, order: int) -> Node:
    """With an `order` of -1, a limit that equals x is taken in its place."""
    x = ufunc("maximum", (x, low)[::order], x.type) if low else x
    return ufunc("minimum", (x, high)[::order], x.type) if high else x


def clip_as_cupy(x: Node, low: Node | None, high: Node | None) -> Node:
    """CuPy ignores a limit that is NaN, and gives the upper one if they cross, even where x is NaN."""
    y = x
    for a, b, limit in [(high, x, high), (x, low, low), (high, low, high)]:
        y = where(ufunc("less", (a, b), types.bool_), limit, y) if a and b and limit else y
    return y


def round_(decimals: int, x: Node, scale: Node) -> Node:
    if not decimals:
        return ufunc("rint", [x], x.type)
    first, second = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    return ufunc(second, (ufunc("rint", [ufunc(first, (x, scale), x.type)], x.type), scale), x.type)


def nan_to_num(x: Node, nan: Node, posinf: Node, neginf: Node) -> Node:
    wide, y = astype(x, working_type(x.type)), where(ufunc("isnan", [x], types.bool_), nan, x)
    return where(ops.equal(wide, -math.inf), neginf, where(ops.equal(wide, math.inf), posinf, y))


def dot(*args: Node) -> Node:
    """The arguments are one vector's elements and then the other's. Like BLAS, it adds each product unrounded to +0."""
    type, count = args[0].type, len(args) // 2
    wide, total = [astype(x, working_type(type)) for x in args], constant(0, working_type(type))
    for x, y in zip(wide[:count], wide[count:]):
        total = ops.fma(x, y, total) if type.is_float else total + x * y
    return astype(total, type)
