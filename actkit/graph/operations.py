"""The one table of operations that a traced graph may hold, beside `input`, `constant`, `astype` and `count`.

Steps on integers also use `convert`, which wraps, and the operations on bits that `Node`'s operators make. An integer
`floor_divide` is never given a divisor of 0, and its `attr` may bound the bits of its operands' magnitudes.
"""

from typing import NamedTuple


class Operation(NamedTuple):
    takes: str  # a letter an argument: "f" for a number, "b" for a bool
    gives: str
    cost: int  # about how many vector instructions it takes


def _rows(takes: str, gives: str, cost: int, names: str) -> dict[str, Operation]:
    return dict.fromkeys(names.split(), Operation(takes, gives, cost))


# Named and defined as in the array API standard.
STANDARD = {
    **_rows("f", "f", 1, "abs negative sign ceil floor round trunc"),
    **_rows("f", "f", 16, "sqrt exp expm1 log log1p log2 log10 tanh"),
    **_rows("f", "f", 32, "sin cos tan asin acos atan sinh cosh asinh acosh atanh"),
    **_rows("f", "b", 1, "isnan isinf isfinite signbit"),
    **_rows("ff", "f", 1, "add subtract multiply maximum minimum copysign"),
    **_rows("ff", "f", 16, "divide nextafter"),
    **_rows("ff", "f", 48, "pow atan2 hypot remainder floor_divide"),
    **_rows("ff", "f", 160, "logaddexp"),
    **_rows("ff", "b", 1, "less less_equal equal not_equal"),
    **_rows("b", "b", 1, "logical_not"),
    **_rows("bb", "b", 1, "logical_and logical_or logical_xor"),
    **_rows("bff", "f", 1, "where"),
}
BEYOND_STANDARD = {
    **_rows("f", "f", 32, "expit exp2 cbrt erf erfc ndtr"),
    **_rows("f", "f", 1, "flush"),  # its argument, or 0 if that is subnormal and a backend is faster so
    **_rows("fff", "f", 1, "fma"),  # a * b + c, rounded once where the hardware can
}
ELEMENTWISE = STANDARD | BEYOND_STANDARD

# The `attr` of one of these operations when 18 bits of it are enough, because the result has 11 at most.
COARSE, HAS_COARSE_FORM = "coarse", ("exp", "expit", "expm1", "log", "log1p", "tanh", "ndtr", "sqrt")

# A reduction's `attr` is an axis counted from the end, or None for the whole array. It keeps that axis.
REDUCTIONS = ("sum", "max", "min")


def cost(op: str) -> int:
    return ELEMENTWISE[op].cost if op in ELEMENTWISE else 1
