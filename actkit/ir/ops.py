"""The definition of every operation. A node is made by calling one, as in `ops.exp(x)`.

To add one that formulas can use, write an `Elementwise` line here. That puts it in the tracer's namespace, and its
`portable` form lets every backend run it. A faster or more accurate form for the compiled backends is a
`@decomposition` in lower/math/. Then add its row to tests/lower/test_math.py, which checks its values
on every backend. Its derivative and its range rule are tested with no row of their own.

Unless a comment says otherwise, an operation means what it does in the array API standard. Integers wrap. The names
here hide Python's `abs`, `max`, `min`, `pow`, `round` and `sum`.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from actkit.ir import ranges
from actkit.ir.node import Node, Op, Precision, View, make
from actkit.ir.types import bool_

# A derivative takes the cotangent g of a node y, then y and its operands. It gives a cotangent for each operand, or
# None for one that has none. A cotangent can be scaled, negated and added, and `g.where(condition)` is 0 elsewhere:
# see autodiff/cotangent.py. Write each derivative in a form that does not cancel in a tail, as 1 - tanh(x)² would.
Cotangent = Any
Derivative = Callable[..., Sequence[Cotangent | None]]


class Portable(Enum):
    STANDARD = "The array API standard has it, under this name."
    DECOMPOSED = "Its decomposition uses only the standard's operations when the target `is_array_api`."


STANDARD, DECOMPOSED = Portable.STANDARD, Portable.DECOMPOSED
PortableForm = Callable[..., Node] | Portable


class Traced(Op):
    """An operation that tracing may record, so that it can be differentiated, and every backend must run it.

    `derivative` is None only if the result is no float, or is constant in pieces, as that of `floor` is. `portable` is
    a function of the operands that gives the same value by other operations, which end in those of the standard.
    """

    def __init__(self, *args: Any, derivative: Derivative | None, portable: PortableForm, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.derivative, self.portable = derivative, portable
        TRACED.append(self)


class Elementwise(Traced):
    """One that is a function of the tracer's namespace. Its operands are broadcast and promoted, as a ufunc's are."""

    def __init__(self, name: str, signature: str, cost: int = 1, **keywords: Any) -> None:
        super().__init__(name, signature, cost, **keywords)
        ELEMENTWISE[name] = self


class Reduction(Traced):
    """Its attribute is the axes that it reduces. It keeps them, with a length of 1.

    `combine` takes in one more term. `identity` is the value for no terms; on integers, an infinity stands for that
    end of the type. `of_partials` is the reduction that combines partial results, if that is another one.
    """

    def __init__(
        self, name: str, signature: str, combine: Op, identity: float, of_partials: Op | None = None, **keywords: Any
    ) -> None:
        super().__init__(name, signature, attr=tuple, **keywords)
        self.combine, self.identity, self.of_partials = combine, identity, of_partials or self
        REDUCTIONS[self] = self


TRACED: list[Traced] = []
ELEMENTWISE: dict[str, Elementwise] = {}
REDUCTIONS: dict[Op, Reduction] = {}
_LN2, _LN10 = math.log(2), math.log(10)
_EXP_VANISHES = 800  # a round number past 1075 ln 2 = 745.1, from which exp(-x) is 0 even in float64


def _standard(name: str, signature: str, cost: int, derivative: Derivative | None, **keywords: Any) -> Elementwise:
    return Elementwise(name, signature, cost, derivative=derivative, portable=STANDARD, **keywords)


def _passed_on(g: Cotangent, y: Node, x: Node) -> Sequence[Cotangent]:
    return [g]


def _is(node: Node, value: float) -> bool:
    return node.op is constant and node.value == value


# Leaves, and conversions

constant = Op("constant", "->?", attr=float | int)
input = Op("input", "->?", attr=int)  # the attribute is its place among the program's inputs
# The functions `astype` and `wrapped` of node.py make these two. The second is C's cast, which may give anything for a
# float outside an integer type's range.
astype = Traced("astype", "?->?", derivative=_passed_on, portable=STANDARD, range=ranges.of_first)
convert = Traced("convert", "?->?", derivative=None, portable=STANDARD)
# broadcast(x, like) is x, in the shape to which both broadcast.
broadcast = Traced(
    "broadcast",
    "t?->t",
    derivative=lambda g, y, x, like: (g, None),
    portable=lambda x, like: make(where, x.type, like if like.type is bool_ else equal(like, like), x, x),
    range=ranges.of_first,
)

# These are gone by the time a trace has become a formula's programs.

argument = Op("argument", "->?", attr=View)  # an array of the call, which becomes an `input`
number = Op("number", "->?", attr=int)  # a number of the call, with its place
count = Op("count", "?->?", attr=tuple)  # the product of its operand's lengths along these axes, as a float64
# with_differential(value, differential) is `value`, with a derivative that a built-in states: see autodiff/reverse.py.
with_differential = Traced(
    "with_differential",
    "f?->f",
    derivative=lambda g, y, a, b: (None, g),
    portable=lambda a, b: a,
    range=ranges.of_first,
)
tangent = Traced("tangent", "f->f", derivative=_passed_on, portable=lambda x: x)

# Arithmetic. At a tie, `abs`, `maximum` and `minimum` are all differentiated as if their first operand were slightly
# greater. Their kinks then cancel wherever the whole formula is smooth.


def _simpler_product(a: Node, b: Node) -> Node | None:
    return b if _is(a, 1) else a if _is(b, 1) and b.type.is_float else None


def _simpler_quotient(a: Node, b: Node) -> Node | None:
    is_power_of_two = b.op is constant and b.type.is_float and math.frexp(b.value)[0] in (0.5, -0.5)
    return a * (1 / b.value) if is_power_of_two and 2.0**-126 <= math.fabs(b.value) <= 2.0**126 else None


def _range_of_difference(a: ranges.Bounded, b: ranges.Bounded) -> ranges.Ends:
    is_below_maximum = isinstance(b, Node) and b.op in (max, max_of_numbers) and b.args[0] is a
    return (-math.inf, 0.0) if is_below_maximum else ranges.subtract(a, b)


def _to_either(g: Cotangent, takes_b: Node, b: Node) -> Sequence[Cotangent]:
    if b.op is not constant or math.isnan(b.value):
        takes_b = logical_or(takes_b, isnan(b))
    return g.unless(takes_b), g.where(takes_b)


def _derivative_of_copysign(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent | None]:
    flips = logical_xor(a < 0, signbit(b))
    return -g.where(flips) + g.unless(flips), None


add = _standard("add", "nn->n", 1, lambda g, y, a, b: (g, g), range=ranges.add)
subtract = _standard("subtract", "nn->n", 1, lambda g, y, a, b: (g, -g), range=_range_of_difference)
multiply = _standard(
    "multiply", "nn->n", 1, lambda g, y, a, b: (g * b, g * a), range=ranges.multiply, simplify=_simpler_product
)
# On integers it truncates, and a divisor of 0 gives 0.
divide = _standard(
    "divide", "nn->n", 16, lambda g, y, a, b: (g / b, -(g / b) * y), attr=Precision | None, simplify=_simpler_quotient
)
# On integers it is never given a divisor of 0, and its attribute may bound the bits of its operands' magnitudes.
floor_divide = _standard("floor_divide", "nn->n", 48, None, attr=int | None, range=ranges.floor_divide)
remainder = _standard("remainder", "nn->n", 48, lambda g, y, a, b: (g, -g * floor_divide(a, b)))
positive = _standard("positive", "n->n", 0, _passed_on, simplify=lambda x: x)  # it only promotes, and leaves no node
negative: Elementwise = _standard(
    "negative",
    "n->n",
    1,
    lambda g, y, x: [-g],
    range=ranges.negative,
    simplify=lambda x: x.args[0] if x.op is negative else None,
)
abs = _standard("abs", "n->n", 1, lambda g, y, x: [-g.where(x < 0) + g.unless(x < 0)], range=ranges.absolute)
maximum = _standard(
    "maximum",
    "nn->n",
    1,
    lambda g, y, a, b: _to_either(g, a < b, b),
    range=ranges.maximum,
    simplify=lambda a, b: a if b.op is constant and b.type.is_float and a.low >= b.value else None,
)
minimum = _standard(
    "minimum",
    "nn->n",
    1,
    lambda g, y, a, b: _to_either(g, a >= b, b),
    range=ranges.minimum,
    simplify=lambda a, b: a if b.op is constant and b.type.is_float and a.high <= b.value else None,
)
copysign = _standard("copysign", "ff->f", 1, _derivative_of_copysign)
nextafter = _standard("nextafter", "ff->f", 16, lambda g, y, a, b: (g, None))
sign = _standard("sign", "n->n", 1, None)
ceil, floor, round, trunc = (_standard(name, "f->f", 1, None) for name in ("ceil", "floor", "round", "trunc"))
# fma(a, b, c) is a * b + c, rounded once where the hardware can.
fma = Elementwise(
    "fma", "fff->f", derivative=lambda g, y, a, b, c: (g * b, g * a, g), portable=lambda a, b, c: a * b + c
)
# flush(x) is x, or 0 if x is subnormal and a backend is faster so.
flush = Elementwise(
    "flush", "f->f", derivative=_passed_on, portable=lambda x: x, attr=Precision | None, range=ranges.or_zero
)

# Tests, logic and selection


def _simpler_choice(condition: Node, a: Node, b: Node) -> Node | None:
    if condition.op is constant:
        return a if condition.value else b
    return broadcast(a, condition) if a is b else None


def _range_of_choice(condition: ranges.Bounded, a: ranges.Bounded, b: ranges.Bounded) -> ranges.Ends:
    is_clamp = isinstance(condition, Node) and condition.op is less and condition.args == (b, a) and a.low == a.high
    return ranges.maximum(a, b) if is_clamp else ranges.either(condition, a, b)


isnan = _standard("isnan", "n->b", 1, None)
isinf, isfinite, signbit = (_standard(name, "f->b", 1, None) for name in ("isinf", "isfinite", "signbit"))
equal: Elementwise
less, less_equal, equal, not_equal = COMPARISONS = [
    _standard(name, "tt->b", 1, None) for name in ("less", "less_equal", "equal", "not_equal")
]
logical_not = _standard("logical_not", "b->b", 1, None)
logical_and, logical_or, logical_xor = (_standard(f"logical_{x}", "bb->b", 1, None) for x in ("and", "or", "xor"))
where: Elementwise = _standard(
    "where",
    "btt->t",
    1,
    lambda g, y, condition, a, b: (None, g.where(condition), g.unless(condition)),
    range=_range_of_choice,
    simplify=_simpler_choice,
)
# fast_path(ok, fast, general) is `general`, for which `fast` may stand where `ok`. All three are constant in a row, so
# a row loop can skip the passes that only `general` needs.
fast_path = Elementwise(
    "fast_path", "bff->f", derivative=lambda g, y, *_: (None, None, g), portable=lambda ok, fast, general: general
)

# Bits. A shift's count is from 0 to one less than the width, and a right shift keeps a signed type's sign.

bitwise_and, bitwise_or, bitwise_xor = (
    Traced(f"bitwise_{name}", "ii->i", derivative=None, portable=STANDARD, range=ranges.bitwise)
    for name in ("and", "or", "xor")
)
bitwise_left_shift = Traced("bitwise_left_shift", "ii->i", derivative=None, portable=STANDARD)
bitwise_right_shift = Traced(
    "bitwise_right_shift", "ii->i", derivative=None, portable=STANDARD, range=ranges.right_shift
)

# Powers, exponentials and logarithms


def _derivative_of_pow(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    """x**0 is constant in x, and 0**b in b, although the usual forms are 0 times infinity there."""
    is_one, is_zero = equal(b, 0), equal(a, 0)
    base = where(logical_and(is_one, is_zero), 1, a)
    return g * (b * pow(base, b - 1)), g.unless(logical_and(is_zero, b >= 0)) * (y * log(a))


def _derivative_of_hypot(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    g = g.unless(equal(y, 0))
    return g * (a / y), g * (b / y)


def _derivative_of_logaddexp(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    lead = where(logical_and(equal(a, b), isinf(a)), 0, a - b)
    return g * expit(lead), g * expit(-lead)


def _logistic_density(x: Node) -> Node:
    e = exp(-abs(x))
    return e / ((1 + e) * (1 + e))


def _portable_expit(x: Node) -> Node:
    """A form that a library differentiates well.

    The gradient of exp(x)/(1 + exp(x)) cancels for a large x, so this takes exp(-|x|). The clamp changes no value,
    but keeps an infinite x from making infinity times 0 in a gradient.
    """
    e = exp(-minimum(abs(x), _EXP_VANISHES))
    return where(x < 0, e, 1) / (1 + e)


def _portable_cbrt(x: Node) -> Node:
    root = pow(abs(x), 1 / 3)
    return where(x < 0, -root, where(x > 0, root, x))


_REDUCIBLE = Precision | None
pow = _standard("pow", "ff->f", 48, _derivative_of_pow)
sqrt = _standard("sqrt", "f->f", 16, lambda g, y, x: [g / (y + y)], attr=_REDUCIBLE)
cbrt = Elementwise("cbrt", "f->f", 32, derivative=lambda g, y, x: [g / (3 * y * y)], portable=_portable_cbrt)
hypot = _standard("hypot", "ff->f", 48, _derivative_of_hypot)
exp = _standard("exp", "f->f", 16, lambda g, y, x: [g * y], attr=_REDUCIBLE, range=ranges.exp)
exp2 = Elementwise("exp2", "f->f", 32, derivative=lambda g, y, x: [g * (y * _LN2)], portable=lambda x: pow(2, x))
expm1 = _standard("expm1", "f->f", 16, lambda g, y, x: [g * exp(x)], attr=_REDUCIBLE)
log = _standard("log", "f->f", 16, lambda g, y, x: [g / x], attr=_REDUCIBLE)
log1p = _standard("log1p", "f->f", 16, lambda g, y, x: [g / (1 + x)], attr=_REDUCIBLE)
log2 = _standard("log2", "f->f", 16, lambda g, y, x: [g / x * (1 / _LN2)])
log10 = _standard("log10", "f->f", 16, lambda g, y, x: [g / x * (1 / _LN10)])
logaddexp = _standard("logaddexp", "ff->f", 160, _derivative_of_logaddexp)
# expit(x) is 1 / (1 + exp(-x)).
expit = Elementwise(
    "expit",
    "f->f",
    32,
    derivative=lambda g, y, x: [g * _logistic_density(x)],
    portable=_portable_expit,
    attr=_REDUCIBLE,
)

# Circular and hyperbolic functions


def _derivative_of_atan2(g: Cotangent, y: Node, a: Node, b: Node) -> Sequence[Cotangent]:
    radius = hypot(a, b)
    g = g.unless(equal(radius, 0))
    return g * (b / radius / radius), -g * (a / radius / radius)


sin = _standard("sin", "f->f", 32, lambda g, y, x: [g * cos(x)])
cos: Elementwise = _standard("cos", "f->f", 32, lambda g, y, x: [-g * sin(x)])
tan = _standard("tan", "f->f", 32, lambda g, y, x: [g * fma(y, y, 1)])
asin = _standard("asin", "f->f", 32, lambda g, y, x: [g / sqrt((1 - x) * (1 + x))])
acos = _standard("acos", "f->f", 32, lambda g, y, x: [-g / sqrt((1 - x) * (1 + x))])
atan = _standard("atan", "f->f", 32, lambda g, y, x: [g / fma(x, x, 1)])
atan2 = _standard("atan2", "ff->f", 48, _derivative_of_atan2)
sinh = _standard("sinh", "f->f", 32, lambda g, y, x: [g * cosh(x)])
cosh: Elementwise = _standard("cosh", "f->f", 32, lambda g, y, x: [g * sinh(x)])
tanh = _standard("tanh", "f->f", 16, lambda g, y, x: [g * (4 * _logistic_density(x + x))], attr=_REDUCIBLE)
asinh = _standard("asinh", "f->f", 32, lambda g, y, x: [g / hypot(x, 1)])
acosh = _standard("acosh", "f->f", 32, lambda g, y, x: [g / (sqrt(x - 1) * sqrt(x + 1))])
atanh = _standard("atanh", "f->f", 32, lambda g, y, x: [g / ((1 - x) * (1 + x))])

# The Gaussian functions. `ndtr` is the normal distribution function, and `bell` is exp(-x²/2), from the exact square.


def _erf_density(x: Node) -> Node:
    return bell(x) * (2 / math.sqrt(math.pi)) * bell(x)


erf = Elementwise(
    "erf", "f->f", 32, derivative=lambda g, y, x: [g * _erf_density(x)], portable=DECOMPOSED, attr=_REDUCIBLE
)
erfc = Elementwise("erfc", "f->f", 32, derivative=lambda g, y, x: [-g * _erf_density(x)], portable=DECOMPOSED)
ndtr = Elementwise(
    "ndtr",
    "f->f",
    32,
    derivative=lambda g, y, x: [g * (bell(x) * (1 / math.sqrt(2 * math.pi)))],
    portable=DECOMPOSED,
    attr=_REDUCIBLE,
)
bell: Elementwise = Elementwise(
    "bell",
    "f->f",
    16,
    derivative=lambda g, y, x: [-g.unless(isinf(x)) * (x * y)],
    portable=lambda x: exp(x * x * -0.5),
)

# Reductions


def _ones_where(condition: Node, like: Node) -> Node:
    return where(condition, make(constant, like.type, attr=1.0), 0)


def _derivative_of_extreme(g: Cotangent, y: Node, x: Node) -> Sequence[Cotangent]:
    """Equal elements share it."""
    is_extreme = equal(x, y)
    share = g / sum(_ones_where(is_extreme, y), attr=y.axes)
    return [share.where(logical_or(is_extreme, isnan(y)))]


def _derivative_of_prod(g: Cotangent, y: Node, x: Node) -> Sequence[Cotangent]:
    """The product of the other elements. The zeros' own sum stands for one of them, to keep a second derivative."""
    is_zero = equal(x, 0)
    factors, zeros = where(is_zero, 1, x), where(is_zero, x, 0)
    other_zeros = sum(_ones_where(is_zero, y), attr=y.axes) - _ones_where(is_zero, y)
    other_zero = where(other_zeros < 2, sum(zeros, attr=y.axes) - zeros, 0)
    product = prod(factors, attr=y.axes)
    others = product / factors
    if x.stored_type == x.type:  # the product may be out of range where that of the others is not, but its root is not
        root = prod(copysign(sqrt(abs(factors)), factors), attr=y.axes)
        is_normal = (abs(product) >= y.type.finfo.smallest) & (abs(product) < math.inf)
        others = where(is_normal, others, root / factors * abs(root))
    has_overflowed = isinf(others) & isfinite(y)  # another zero still makes it 0
    return [g * where(other_zeros < 1, others, where(has_overflowed, 0, others) * other_zero)]


sum = Reduction("sum", "n->n", add, 0, derivative=_passed_on, portable=STANDARD)
prod = Reduction("prod", "n->n", multiply, 1, derivative=_derivative_of_prod, portable=STANDARD)
max = Reduction("max", "n->n", maximum, -math.inf, derivative=_derivative_of_extreme, portable=STANDARD)
min = Reduction("min", "n->n", minimum, math.inf, derivative=_derivative_of_extreme, portable=STANDARD)
# These give the index of the first extreme or NaN, in C order. They combine values as their extremes do.
argmax = Reduction("argmax", "n->?", maximum, -math.inf, derivative=None, portable=STANDARD)
argmin = Reduction("argmin", "n->?", minimum, math.inf, derivative=None, portable=STANDARD)
ARG_REDUCTIONS: dict[Op, Reduction] = {argmax: max, argmin: min}
# The next three are only for built-ins, whose bits need not be NumPy's. A portable form is also given the axes.
# Each square may be fused with its addition.
sum_of_squares = Reduction(
    "sum_of_squares",
    "f->f",
    add,
    0,
    sum,
    derivative=lambda g, y, x: [g * (x + x)],
    portable=lambda x, axes: sum(x * x, attr=axes),
)
# Its terms have rounding errors already, so it adds as few more as it can.
sum_of_sums = Reduction(
    "sum_of_sums", "n->n", add, 0, derivative=_passed_on, portable=lambda x, axes: sum(x, attr=axes)
)
# It may skip a NaN, which saves two instructions.
max_of_numbers = Reduction(
    "max_of_numbers",
    "f->f",
    maximum,
    -math.inf,
    max,
    derivative=_derivative_of_extreme,
    portable=lambda x, axes: max(x, attr=axes),
)
PER_ROW = frozenset({*REDUCTIONS, fast_path})  # each has one value for a whole row


def identity_of(reduction: Node) -> float:
    """Its value for no terms. That of an arg-reduction is 0."""
    type, identity = reduction.args[0].type, REDUCTIONS[reduction.op].identity
    if reduction.op in ARG_REDUCTIONS:
        return 0
    return identity if type.is_float or math.isfinite(identity) else type.range[identity > 0]


# Operations that lowering introduces, and that every compiled backend implements

bitcast = Op("bitcast", "?->?")
# bounded(x) is x, with a range that its maker knows and its operations do not show.
bounded = Op("bounded", "f->f", 0, attr=ranges.Range)
# unlikely(condition, slow, fast) is a `where` whose `slow` side is worth skipping when no element needs it. The
# attribute is True if some calls always take that side, which is then worth registers.
unlikely = Op("unlikely", "btt->t", attr=bool | None)
# look_up(address, index) is an entry of a table, which has one for every index that can occur.
look_up = Op("look_up", "??->?")
libm = Op("libm", "f*->f", attr=str)  # the function of the C math library with this name, without its "f" suffix

# After lowering, a graph holds only these, the reductions, `fast_path`, and what its target has as native. Here
# `divide` and `abs` are on floats only, and `convert` is never given a float outside an integer type's range.
PRIMITIVES = frozenset(
    {constant, input, convert, bitcast, broadcast, bounded, unlikely, look_up, libm, where, *COMPARISONS}
    | {add, subtract, multiply, divide, negative, abs, sqrt}
    | {bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift, bitwise_right_shift}
)

# Operations that lowering introduces, and that a target may have as native. Unless it has a decomposition, one is used
# only on such a target.

quotient = Op("quotient", "ii->i", attr=int | None)  # truncated, and with an attribute as `floor_divide` has
unsigned_divide = Op("unsigned_divide", "ii->i")
divide_in_range = Op("divide_in_range", "ff->f")  # its decomposition says what the operands may be
scale = Op("scale", "ff->f")  # p * 2**n, rounded once, for any whole float n
exponent = Op("exponent", "f->f")  # floor(log2|x|)
# x over the power of two that brings it between 3/4 and 3/2. It is 1 for 0 and infinity, and NaN for a negative x.
mantissa = Op("mantissa", "f->f")
mantissa_from_one = Op("mantissa_from_one", "f->f")  # the same, from 1 to 2
permute = Op("permute", "i->?", attr=tuple)  # the one of 32 float32 numbers that an int32's lowest five bits choose
is_subnormal = Op("is_subnormal", "f->b")
normal_to_bfloat16 = Op("normal_to_bfloat16", "f->?")  # the int16 bits of the rounded value, unless x is subnormal
# A float32 under 2**31, rounded and saturated to an 8-bit integer. NaN gives the type's lowest value.
round_to_byte = Op("round_to_byte", "f->?")
# An int32 where a second one, which is not negative, is not 0; and else 0.
unless_zero = Op("unless_zero", "ii->i")
ex2, lg2, rcp = (Op(name, "f->f") for name in ("ex2", "lg2", "rcp"))  # a GPU's approximate 2**x, log2(x) and 1/x
look_up_byte = Op("look_up_byte", "??->?")  # `look_up` in a table of 256 bytes
# by_size(general, ordinary, x, ...) is `ordinary` if no |x| in a loop's iteration is above the attribute, and else
# `general`. The further operands are values that both sides share.
by_size = Op("by_size", "ffff*->f", attr=float | int)
# by_row(ok, fast, general) is a `fast_path` whose rows have been tested: it has the value of `where`, and the
# derivative of `general`.
by_row = Op("by_row", "bff->f")
is_flushing = Op("is_flushing", "->b")  # whether the thread has set its processor to give 0 for subnormal numbers
