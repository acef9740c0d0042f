"""Functions of whole rows. `axis` is an integer, a tuple of them, or None for the whole array."""

import math
from typing import Unpack

from actkit.functions import statistics
from actkit.functions.define import FLAG, NOT_NEGATIVE, Array, Axis, CallKeywords, built_in, xp


def _masked(where: Array | None, x: Array, otherwise: float) -> Array:
    return x if where is None else xp.where(where, x, otherwise)


def _log_of_sum(shifted: Array, axis: Axis) -> Array:
    """log(sum(exp(shifted))), where the greatest is 0. Its 1 stays out of the sum, or the rest would round away."""
    is_greatest = xp.where(shifted == 0, 1.0, 0.0)
    rest = xp.sum(xp.exp(shifted) - is_greatest, axis, keepdims=True) + (xp.sum(is_greatest, axis, keepdims=True) - 1)
    # It is -1 in an empty row. In any other, only a compiler that fuses the shift with a product can make it negative.
    return xp.where(rest < -0.5, -math.inf, xp.log1p(xp.where(rest < 0, 0, rest)))


def _with_differential(y: Array, x: Array, axis: Axis, is_log: bool) -> Array:
    """y is softmax(x) or its logarithm. The latter changes by dx - sum(softmax(x) * dx).

    The gradient of an element that leads by far would then be 1 - (1 - tiny), and cancel. So it is subtracted twice.
    In exact arithmetic the second changes nothing; in floats it puts back what the first has rounded away.
    """
    e = xp.softmax_exp(x - xp.max_of_numbers(x, axis, True))
    inverse = 1 / xp.sum(e, axis, keepdims=True)

    def differential(dx: Array) -> Array:
        d = dx if is_log else dx * inverse * e
        for _ in range(2):
            total = xp.sum(d * e if is_log else d, axis, keepdims=True) * inverse
            d = d - (total if is_log else total * e)
        return d

    return xp.with_differential(y, differential, x)


@built_in(static=("axis",))
def softmax(x: Array, /, axis: Axis = -1, *, where: Array | None = None, **call: Unpack[CallKeywords]) -> Array:
    """exp(x) over its sum along `axis`, within 21 + |x - max| ULP.

    A position where `where` is false counts for nothing, and gives 0. Otherwise a row that is all -inf, or holds +inf
    or NaN, gives NaN.

    >>> actkit.softmax(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[0.09003057, 0.24472848, 0.66524094],
           [0.01766842, 0.01766842, 0.9646632 ]], dtype=float32)
    """
    x = _masked(where, x * 1.0, -math.inf)
    e = xp.softmax_exp(x - xp.max_of_numbers(x, axis, True))
    return _masked(where, _with_differential(e * (1 / xp.sum(e, axis, keepdims=True)), x, axis, is_log=False), 0)


@built_in(static=("axis",))
def log_softmax(x: Array, /, axis: Axis = -1, *, where: Array | None = None, **call: Unpack[CallKeywords]) -> Array:
    """log(softmax(x)), within 21 + lead ULP, near 0 too. Where `where` is false it is -inf.

    `lead` is how far a row's greatest element lies above the next, and 0 for the other elements.

    >>> actkit.log_softmax(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[-2.407606  , -1.407606  , -0.40760598],
           [-4.0359764 , -4.0359764 , -0.0359763 ]], dtype=float32)
    """
    x = _masked(where, x * 1.0, -math.inf)
    shifted = x - xp.max_of_numbers(x, axis, True)
    return _masked(where, _with_differential(shifted - _log_of_sum(shifted, axis), x, axis, is_log=True), -math.inf)


@built_in(static=("axis", "keepdims"), keepdims=FLAG)
def logsumexp(
    x: Array, /, axis: Axis = -1, *, keepdims: bool = False, where: Array | None = None, **call: Unpack[CallKeywords]
) -> Array:
    """log(sum(exp(x))) along `axis`, within 21 ULP of max(|y|, |max|), where y is the result.

    It is -inf for a row that is empty or all -inf, and +inf if it holds +inf.

    >>> actkit.logsumexp(np.float32([[1, 2, 3], [0, 0, 400]]))
    array([  3.407606, 400.      ], dtype=float32)
    """
    x = _masked(where, x * 1.0, -math.inf)
    greatest = xp.max_of_numbers(x, axis, True)
    shifted = x - xp.where(xp.isinf(greatest), 0, greatest)
    terms = xp.sum(xp.exp(shifted), axis, keepdims=True)
    weights = xp.exp(shifted) * xp.where(terms == 0, 0, 1 / terms)
    total = greatest + _log_of_sum(xp.minimum(shifted, 0), axis)  # the clamp spares exp its care for overflow
    total = xp.with_differential(total, lambda dx: xp.sum(dx * weights, axis, keepdims=True), x)
    return total if keepdims else xp.dropping(total, axis)


@built_in(integer=True, static=("axis", "keepdims", "skipna"), keepdims=FLAG, skipna=FLAG)
def minmax(
    x: Array, /, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False, **call: Unpack[CallKeywords]
) -> tuple[Array, Array]:
    """(min, max) from one pass, exact and in x's own type. `skipna` leaves NaN out, unless there is nothing else.

    >>> actkit.minmax(np.int16([[1, 2, 3], [0, 0, 4]]), axis=0)
    (array([0, 0, 3], dtype=int16), array([1, 2, 4], dtype=int16))
    """
    least, greatest = (getattr(xp, "nan" * skipna + name)(x, axis, keepdims=keepdims) for name in ("min", "max"))
    return (least > 0, greatest > 0) if x.dtype == bool else (least, greatest)


@built_in(static=("axis", "keepdims", "skipna"), keepdims=FLAG, skipna=FLAG)
def moments(
    x: Array, /, axis: Axis = None, *, keepdims: bool = False, skipna: bool = False, **call: Unpack[CallKeywords]
) -> tuple[Array, Array]:
    """(mean, biased variance), within 21 ULP of mean(|x|) and 21 ULP. With `skipna`, NaN is left out.

    >>> actkit.moments(np.float32([[1, 2, 3], [0, 0, 6]]), axis=1)
    (array([2., 2.], dtype=float32), array([0.6666667, 8.       ], dtype=float32))
    """
    found = statistics.Moments(x, axis, skipna, for_variance=True, reduced_precision=xp.is_reduced_precision())
    mean, variance = found.mean(), found.variance()
    return (mean, variance) if keepdims else (xp.dropping(mean, axis), xp.dropping(variance, axis))


@built_in(static=("axis", "skipna"), tables_need_axis=True, eps=NOT_NEGATIVE, skipna=FLAG)
def standardize(
    x: Array, /, axis: Axis = -1, *, eps: Array = 0, skipna: bool = False, **call: Unpack[CallKeywords]
) -> Array:
    """y = (x - mean)/sqrt(variance + eps), with the biased variance, within 11 ULP of max(|y|, rms(y)).

    A constant row gives 0. With `skipna`, a NaN is left out of its row's moments, and stays NaN. A table, such as a
    DataFrame, needs an explicit `axis`.

    >>> actkit.standardize(np.float32([[1, 3], [5, 5]]))
    array([[-1.,  1.],
           [ 0.,  0.]], dtype=float32)
    """
    found = statistics.Moments(x, axis, skipna, reduced_precision=xp.is_reduced_precision())
    return found.standardized(eps, constant_is_zero=True)


@built_in(static=("axis",), eps=NOT_NEGATIVE)
def layer_norm(
    x: Array,
    /,
    *,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Array = 1e-5,
    axis: Axis = -1,
    **call: Unpack[CallKeywords],
) -> Array:
    """(x - mean)/sqrt(variance + eps) * weight + bias, with the biased variance. Weight and bias broadcast.

    Before they are applied, the result y is within 11 ULP of max(|y|, rms(y)).

    >>> actkit.layer_norm(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[-1.2247356 ,  0.        ,  1.2247356 ],
           [-0.70710576, -0.70710576,  1.4142115 ]], dtype=float32)
    """
    found = statistics.Moments(x, axis, reduced_precision=xp.is_reduced_precision())
    return affine(found.standardized(eps), weight, bias)


def affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    if weight is None or bias is None:
        return y * weight if weight is not None else y if bias is None else y + bias
    return xp.fma(y, weight, bias)


@built_in(static=("axis",), eps=NOT_NEGATIVE)
def rms_norm(
    x: Array, /, *, weight: Array | None = None, eps: Array = 1e-6, axis: Axis = -1, **call: Unpack[CallKeywords]
) -> Array:
    """x/sqrt(mean(x²) + eps) * weight. The weight broadcasts. Before it is applied, the result is within 11 ULP.

    >>> actkit.rms_norm(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[0.46291  , 0.92582  , 1.38873  ],
           [0.       , 0.       , 1.7320507]], dtype=float32)
    """
    return affine(statistics.over_root_mean_square(x, axis, eps), weight, None)


@built_in(static=("axis",), eps=NOT_NEGATIVE)
def l2_normalize(x: Array, /, axis: Axis = -1, *, eps: Array = 1e-12, **call: Unpack[CallKeywords]) -> Array:
    """x/max(‖x‖, eps) along `axis`, within 12 ULP.

    >>> actkit.l2_normalize(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[0.26726124, 0.5345225 , 0.8017837 ],
           [0.        , 0.        , 1.        ]], dtype=float32)
    """
    return statistics.over_norm(x, axis, eps)
