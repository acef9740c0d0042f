"""The formulas of those element-wise operators that take more than a line."""

import functools
from typing import Any

from actkit.functions import arithmetic, curves, piecewise, smooth
from actkit.functions.define import xp
from actkit.ir import types
from actkit.ir.types import DType
from actkit.onnx.tensor_types import float_result, type_of

_ALL_EVEN = 2.0**53  # every float64 from here on is even, but int64 would saturate at an odd number
_INT64_LIMIT = 2.0**63


def _is_integer(x: Any) -> bool:
    return getattr(x.dtype, "kind", "") in ("i", "u")


def erf_9(x: Any, /) -> Any:
    # ONNX's reference evaluator truncates a float32 result, which is ±1 from |x| = 4 on.
    return xp.clip(x / 4, -1, 1).astype(x.dtype) if _is_integer(x) else curves.erf(x)


def shrink(input: Any, /, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    if not _is_integer(input):
        return xp.where(input < -lambd, input + bias, xp.where(input > lambd, input - bias, 0))
    below, above = _truncated_sum(input, bias), _truncated_sum(input, -bias)
    return xp.where(_exceeds(-input, lambd), below, xp.where(_exceeds(input, lambd), above, 0)).astype(input.dtype)


def _floor(number: Any) -> tuple[Any, Any]:
    """Whether int64 holds the floor of an attribute, and that floor."""
    return xp.abs(number) < _INT64_LIMIT, xp.floor(number).astype(types.int64)


def _exceeds(x: Any, number: Any) -> Any:
    """x > number, without rounding the integer x to a float."""
    fits, whole = _floor(number)
    return xp.where(fits, x > whole, x > number)


def _truncated_sum(x: Any, number: Any) -> Any:
    """x + number in the integer type of x, without rounding x to a float. It saturates."""
    fits, whole = _floor(number)
    total = x + whole
    total = total + ((total < 0) & (number != xp.floor(number)))
    return xp.where(fits, total.astype(x.dtype), (x + number).astype(x.dtype))


def selu(x: Any, /, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Any:
    return gamma * smooth.elu(x, alpha)


def swish(x: Any, /, *, alpha: float = 1.0) -> Any:
    return piecewise.times(x, xp.expit(piecewise.times(x, alpha)))


def gelu(x: Any, /, *, approximate: str | bytes = "none") -> Any:
    return smooth.gelu(x, approximate=approximate in ("tanh", b"tanh"))


def isinf(x: Any, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return arithmetic.isinf(x, positive=bool(detect_positive), negative=bool(detect_negative))


def sum(first: Any, *rest: Any) -> Any:
    return _sum_over(1, first, *rest) if rest[1:] else _total(1.0, first, *rest)


def mean(first: Any, *rest: Any) -> Any:
    return _sum_over(1 + len(rest), first, *rest)


def _total(scale: float, *terms: Any) -> Any:
    return functools.reduce(xp.add, [term * scale for term in terms])


def _sum_over(divisor: int, *terms: Any) -> Any:
    """If the sum overflows on the way, it is taken again of terms that are scaled down by a power of 2."""
    total, scale = _total(1.0, *terms), 2.0 ** -len(terms).bit_length()
    return xp.where(xp.isfinite(total), total / divisor, _total(scale, *terms) / (divisor * scale))


def pow(x: Any, y: Any, /) -> Any:
    """The result has the type of the base. A power of an integer is truncated, and saturates."""
    type = type_of(x)
    if type is None or not type.is_integer:
        power = xp.pow(x, y)
        if _is_integer(y):  # a large one would lose its parity as a float
            power = xp.where(y & 1, xp.copysign(power, x), xp.abs(power))
        return float_result(power, type)
    if _is_integer(y):
        return _integer_power(x, y, type)
    y = y.astype(types.float64)
    whole = xp.clip(y, -_ALL_EVEN, _ALL_EVEN).astype(types.int64)
    return xp.where(y == xp.trunc(y), _integer_power(x, whole, type), xp.pow(x, y).astype(type)).astype(type)


def _integer_power(x: Any, y: Any, type: DType) -> Any:
    """By repeated squaring, which is exact where a float has too few digits."""
    # From the type's width on, and below 0, the exponent changes the result only by its parity.
    width, parity = type.bits, y & 1
    exponent = xp.where(y < 0, parity, xp.minimum(y, width + parity)).astype(types.int32)
    power = xp.where(exponent & width, x, 1)
    for bit in reversed(range(width.bit_length() - 1)):
        power = (power * power * xp.where(exponent & (1 << bit), x, 1)).astype(type)
    return xp.where((y < 0) & (xp.abs(x) != 1), 0, power).astype(type)
