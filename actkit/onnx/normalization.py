"""The formulas of ONNX's normalisations."""

from actkit.functions import rows, statistics
from actkit.functions.define import Array, xp
from actkit.ir import types
from actkit.onnx.tensor_types import FLOAT_CODES, float_result, type_named_by, type_of
from actkit.trace.reductions import axis_number

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32, which is what an attribute holds
_MEAN_VARIANCE_EPSILON = 9.999999717180685e-10  # likewise 1e-9
_SHRINK = 2.0**-64  # no row is long enough for a sum of such multiples of finite numbers to overflow
_HUGE_MEAN = 2.0**100  # x - mean cannot overflow for a smaller one


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(axis_number(axis, x.ndim), x.ndim))


def _in_stash_type(x: Array, stash_type: int) -> Array:
    """The stash type is the least precision to compute in, and no kernel computes in less than float32."""
    return x.astype(types.float64) if type_named_by("stash_type", stash_type, FLOAT_CODES) == types.float64 else x


def _per_channel(x: Array, *parameters: Array) -> list[Array]:
    """A 1-D x is a batch with a single channel."""
    return [xp.along(parameter, x, 1) if x.ndim > 1 else parameter for parameter in parameters]


def layer_normalization(
    x: Array,
    /,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    outputs: int = 1,
) -> Array:
    """It gives Y alone, or with `outputs=2` or `outputs=3` that many of (Y, Mean, InvStdDev)."""
    moments = statistics.Moments(_in_stash_type(x, stash_type), _axes_from(axis, x))
    y = rows.affine(moments.standardized(epsilon), scale, bias)
    if outputs == 1:
        return y
    stashed = moments.mean(), moments.inverse_deviation(epsilon)
    return (y, *(each.astype(FLOAT_CODES[stash_type]) for each in stashed))[:outputs]


def rms_normalization(
    x: Array, /, scale: Array, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Array:
    type = type_of(scale)
    weight = scale.astype(type) if type == types.float64 else scale  # else it would be rounded to the working type
    y = rows.rms_norm(_in_stash_type(x, stash_type), weight=weight, eps=epsilon, axis=_axes_from(axis, x))
    return float_result(y, type)


def lp_normalization(x: Array, /, *, axis: int = -1, p: int = 2) -> Array:
    """A row of zeros gives zeros."""
    x, axis = x * 1.0, axis_number(axis, x.ndim)
    if p == 2:
        return statistics.over_norm(x, axis, xp.where(xp.any(x, axis, keepdims=True), 0.0, 1.0))
    norm, shrunk_norm = (xp.sum(xp.abs(terms), axis, keepdims=True) for terms in (x, x * _SHRINK))
    fits, norm = ~xp.isinf(norm), xp.where(norm == 0, 1, norm)
    return x * xp.where(fits, 1.0, _SHRINK) / xp.fast_path(fits, norm, xp.where(fits, norm, shrunk_norm))


def instance_normalization(x: Array, /, scale: Array, bias: Array, *, epsilon: float = _EPSILON) -> Array:
    if x.ndim < 3:
        raise ValueError(f"the input has {x.ndim} dimensions; pass one of shape (N, C, D1, ...)")
    scale, bias = _per_channel(x, scale, bias)
    return rows.layer_norm(x, weight=scale, bias=bias, eps=epsilon, axis=_axes_from(2, x))


def batch_normalization(
    x: Array,
    /,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.8999999761581421,
    training_mode: int = 0,
) -> Array:
    """For inference only, in which `momentum` has no effect."""
    scale, bias, mean, variance = _per_channel(x, scale, bias, mean, variance)
    shrink = xp.where(xp.abs(mean) > _HUGE_MEAN, 0.5, 1.0)
    deviation = xp.sqrt(variance + epsilon)
    # If scale/deviation is out of range, x - mean takes a power of two from it. Then neither leaves the range unless
    # their product does. The addend matters only to a scale of 0, whose divisor must not underflow to 0 too.
    exponent = deviation.node.type.finfo.bias
    size, limit, step = xp.abs(scale), 2.0 ** (exponent - 1), 2.0 ** round(0.7 * exponent)
    is_huge, is_tiny = size > deviation * limit, xp.fma(size, limit, 2.0 ** (-exponent // 4)) < deviation
    power = xp.where(is_huge, step, xp.where(is_tiny, 1 / step, 1.0))
    return rows.affine(xp.fma(x, shrink, -mean * shrink) * power, scale / (deviation * shrink * power), bias)


def mean_variance_normalization(
    x: Array, /, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = _MEAN_VARIANCE_EPSILON
) -> Array:
    """Its `epsilon` is added to the standard deviation, not to the variance. Empty `axes` mean all."""
    moments = statistics.Moments(x, None if axes == () else axes)
    return moments.standardized(0, constant_is_zero=True) * (1 / (1 + epsilon * moments.inverse_deviation(0)))
