"""The one table of operations that a traced graph may hold, beside `input`, `constant`, `astype` and `count`.

Steps on integers also use `convert`, which wraps, and the operations on bits that `Node`'s operators make. An integer
`floor_divide` is never given a divisor of 0, and its `attr` may bound the bits of its operands' magnitudes. Until a
graph becomes a formula, it may also hold the `with_differential` and `tangent` that reverse.py describes.
"""

import math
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
    **_rows("f", "f", 16, "bell"),  # exp(-x²/2), from the exact square
    **_rows("f", "f", 1, "flush"),  # its argument, or 0 if that is subnormal and a backend is faster so
    **_rows("fff", "f", 1, "fma"),  # a * b + c, rounded once where the hardware can
    # shortcut(ok, fast, general) is `general`, for which `fast` may stand where `ok`. All three are constant in a
    # slice, so a row loop can skip the passes that only `general` needs.
    **_rows("bff", "f", 1, "shortcut"),
}
ELEMENTWISE = STANDARD | BEYOND_STANDARD

# The `attr` of one of these operations when 18 bits of it are enough, because the result has 11 at most.
COARSE, HAS_COARSE_FORM = "coarse", ("exp", "expit", "expm1", "log", "log1p", "tanh", "ndtr", "sqrt")
# That of `exp` in a 16-bit row function. The errors of its terms add up, so it needs 20 bits, as a GPU's `ex2` gives.
COARSE_TERM = "coarse term"
APPROXIMATE = "approximate"  # that of an operation which a GPU computes with its approximate instructions


class Reduction(NamedTuple):
    step: str  # the operation that takes in one more term
    identity: float  # its value for no terms; for integers, an infinity stands for that end of the type
    of_partials: str  # the reduction that combines partial results


# A reduction's `attr` is a sorted tuple of axes, counted from the end. It keeps them, with a length of 1.
REDUCTIONS = {
    "sum": Reduction("add", 0, "sum"),
    "prod": Reduction("multiply", 1, "prod"),
    "max": Reduction("maximum", -math.inf, "max"),
    "min": Reduction("minimum", math.inf, "min"),
    # The position of the first extreme or NaN, in C order. The step and the identity are those of the extreme.
    "argmax": Reduction("maximum", -math.inf, ""),
    "argmin": Reduction("minimum", math.inf, ""),
    "sum_of_squares": Reduction("add", 0, "sum"),  # each square may be fused with its addition
    "sum_of_sums": Reduction("add", 0, "sum_of_sums"),  # its terms have errors already, so it adds as few as it can
    "max_of_numbers": Reduction("maximum", -math.inf, "max"),  # it may skip a NaN, which saves two instructions
}
POSITIONS = ("argmax", "argmin")
HINTS = ("shortcut", "sum_of_squares", "max_of_numbers")  # only for built-ins, whose bits need not be NumPy's


def cost(op: str) -> int:
    return ELEMENTWISE[op].cost if op in ELEMENTWISE else 1
