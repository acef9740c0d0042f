"""Means, variances and norms of rows that are right over the whole finite range, in one pass on ordinary data.

That pass sums the squares. If they are far from overflow and underflow, and do not cancel against the mean, it is all
that is needed. Otherwise the row is scaled by a power of two, which is exact, and summed again. `xp.fast_path` lets a
row loop skip those further passes.

Exponents here are float32's. In float64 they are eight times as large, as its range is.
"""

import math
from collections.abc import Callable

from actkit.functions.define import Array, Axis, xp
from actkit.ir import types

_STEP = 32  # a scaled row's greatest magnitude is within 2**±32, so the square of even its last digit is normal
_LARGEST_SCALE = 126  # 2**-126 is the smallest normal number
_VARIANCE_SCALE = 40  # enough for any variance in range; a second derivative passes through the square of the scale
_LARGEST_SQUARES = 100  # a sum below 2**100 has not overflowed, and eps can be added to it
_SMALLEST_SQUARES = -90  # beside 2**-90, squares that have underflowed are lost in the rounding
_MOST_MEAN_SHARE = 0.25  # of the mean square; taking that away makes the variance's error a third larger at most
_MOST_REDUCED_MEAN_SHARE = 0.75  # four times as large, which a 16-bit result hides; few short rows then exceed it
# The variance's least share of the mean square at which one pass still tells it from 0: 256 roundings' worth.
_LEAST_VARIANCE_SHARE = {types.float32: 2.0**-16, types.float64: 2.0**-45}


def _powers(x: Array) -> Callable[[int], float]:
    return lambda exponent: 2.0 ** (exponent * (8 if xp.compute_type(x) == types.float64 else 1))


def _magnitude(x: Array, axis: Axis) -> Array:
    return xp.max_of_numbers(xp.abs(x), axis, True)


def _scale(greatest: Array) -> Array:
    """The power of two that brings a row of this magnitude near 1. Chosen among constants, it has no gradient.

    A small row stays below 1, so that a factor on it underflows only if the result does.
    """
    power, one = _powers(greatest), xp.full_like(greatest, 1)
    shrinking = xp.where(greatest > power(3 * _STEP), power(-_LARGEST_SCALE) * one, power(-2 * _STEP) * one)
    scale = xp.where(greatest > power(_STEP), shrinking, one)
    for exponent in (_STEP, 2 * _STEP, 3 * _STEP, _LARGEST_SCALE):
        scale = xp.where(greatest < power(-exponent), power(exponent) * one, scale)
    return scale


def _root(x: Array) -> Array:
    """A square root whose gradient at 0 is 0."""
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


def _dominates(scaled_eps: Array, measure: Array) -> Array:
    """Whether eps is all that counts beside a scaled row's measure. Scaled too, it may then have overflowed."""
    return (scaled_eps > _powers(measure)(_LARGEST_SQUARES)) & ~xp.isnan(measure)


def _inverse_root(variance: Array, eps: Array, scale: Array, at_zero: Array) -> Array:
    """1/sqrt(variance + eps), for a scaled row. `at_zero` is the value if both are 0."""
    scaled_eps = eps * scale * scale
    dominates = _dominates(scaled_eps, variance)
    total = xp.where(dominates, eps, variance + scaled_eps)
    inverse = xp.where(total == 0, at_zero, 1 / xp.sqrt(xp.where(total == 0, 1, total)))
    return inverse / xp.where(dominates, scale, 1)


class Moments:
    """The mean and the variance of each row, with its axes kept.

    With `for_variance` a row is scaled less, which serves `mean` and `variance` but not the inverse of the deviation.
    `reduced_precision` says that all results will be rounded to 16 bits.
    """

    def __init__(
        self, x: Array, axis: Axis, skipna: bool = False, for_variance: bool = False, reduced_precision: bool = False
    ) -> None:
        self._x = x = x * 1.0
        power, is_number = _powers(x), ~xp.isnan(x)
        count = xp.sum(is_number, axis, keepdims=True) * 1.0 if skipna else xp.length(x, axis)

        def terms(values: Array, otherwise: float = 0) -> Array:
            return xp.where(is_number, values, otherwise) if skipna else values

        def mean_of(values: Array) -> Array:
            return xp.sum(terms(values), axis, keepdims=True) / count

        self._terms, self._mean_of = terms, mean_of
        mean, mean_square = mean_of(x), xp.sum_of_squares(terms(x), axis, True) / count
        in_range = (mean_square > power(-2 * _STEP)) & (mean_square < power(2 * _STEP))
        most_share = _MOST_REDUCED_MEAN_SHARE if reduced_precision else _MOST_MEAN_SHARE
        # For such a row, this first pass gives both moments.
        self._is_easy = in_range & (mean * mean <= most_share * mean_square)
        self._easy_mean, self._easy_variance = mean, xp.fma(-mean, mean, mean_square)

        greatest = xp.max_of_numbers(terms(x, -math.inf), axis, True)
        least = -xp.max_of_numbers(terms(-x, -math.inf), axis, True)
        # A constant row is not scaled: eps is all that its gradient depends on, and must not underflow.
        scale = xp.where(greatest == least, 1, _scale(xp.maximum(greatest, -least)))
        if for_variance:
            scale = xp.clip(scale, power(-_VARIANCE_SCALE), power(_VARIANCE_SCALE))

        # A plain mean may lie many spreads off a row that is nearly constant. Taken from the greatest value, it cannot.
        mean_serves = in_range & (self._easy_variance > _LEAST_VARIANCE_SHARE[xp.compute_type(x)] * mean_square)
        origin = xp.where(xp.isinf(greatest), 0, greatest) * scale
        self._scale = xp.fast_path(mean_serves, 1, scale)
        self._mean = xp.fast_path(mean_serves, mean, origin + mean_of(x * scale - origin))

        self._deviation = xp.fma(x, self._scale, -self._mean)
        self._drift = mean_of(self._deviation)  # the mean's rounding error, which matters beside a small spread
        squares = xp.sum_of_squares(terms(self._deviation), axis, True) / count
        self._variance = xp.where(xp.isinf(squares), squares, xp.maximum(squares - self._drift * self._drift, 0))

    def mean(self) -> Array:
        corrected = xp.where(xp.isinf(self._mean), self._mean, (self._mean + self._drift) / self._scale)
        return xp.with_differential(xp.fast_path(self._is_easy, self._easy_mean, corrected), self._mean_of, self._x)

    def variance(self) -> Array:
        variance = xp.fast_path(self._is_easy, self._easy_variance, self._variance / self._scale / self._scale)
        return xp.with_differential(variance, lambda dx: 2 * self._mean_of(dx / self._scale * self._centred()), self._x)

    def inverse_deviation(self, eps: Array) -> Array:
        """1/sqrt(variance + eps)."""
        is_negligible = self._variance <= eps * self._scale * self._scale * 2.0**-60  # even in float64's rounding
        general = xp.where(is_negligible, 1 / _root(eps * 1.0), self._factor(eps, 0) * self._scale)
        general = xp.where(xp.isnan(self._variance), math.nan, general)
        return xp.fast_path(self._is_easy, 1 / xp.sqrt(self._easy_variance + eps), general)

    def standardized(self, eps: Array, constant_is_zero: bool = False) -> Array:
        # A scaled eps may underflow, but then the variance is either far larger, or 0 with every deviation.
        factor = self._factor(eps, 0 if constant_is_zero else xp.where(eps * 1.0 > 0, 0.0, math.inf))
        # A skipped NaN stays NaN, but does not reach the factor's derivatives.
        y, inverse = self._centred() * self._terms(factor), factor * self._scale

        def differential(dx: Array, deps: Array) -> Array:
            d = dx * inverse
            return self._terms(d - self._mean_of(d) - y * (self._mean_of(y * d) + deps * inverse * inverse / 2))

        return xp.with_differential(y, differential, self._x, eps)

    def _centred(self) -> Array:
        """x - mean, for a scaled row."""
        return self._deviation - xp.fast_path(self._is_easy, 0, self._drift)

    def _factor(self, eps: Array, at_zero: Array) -> Array:
        general = _inverse_root(self._variance, eps, self._scale, at_zero)
        return xp.fast_path(self._is_easy, 1 / xp.sqrt(self._easy_variance + eps), general)


def over_root_mean_square(x: Array, axis: Axis, eps: Array) -> Array:
    """x/sqrt(mean(x²) + eps)."""
    x, count = x * 1.0, xp.length(x, axis)
    squares, scale = xp.sum_of_squares(x, axis, True), _scale(_magnitude(x, axis))
    general = _inverse_root(xp.sum_of_squares(x * scale, axis, True) / count, eps, scale, math.inf)
    y, inverse = _times(x, _is_safe(squares, squares / count + eps), 1 / xp.sqrt(squares / count + eps), scale, general)

    def differential(dx: Array, deps: Array) -> Array:
        d = dx * inverse
        return d - y * (xp.sum(y * d, axis, keepdims=True) / count + deps * inverse * inverse / 2)

    return xp.with_differential(y, differential, x, eps)


def over_norm(x: Array, axis: Axis, eps: Array) -> Array:
    """x/max(‖x‖, eps)."""
    x, eps = x * 1.0, eps * 1.0
    squares, scale = xp.sum_of_squares(x, axis, True), _scale(_magnitude(x, axis))
    norm = _root(xp.sum_of_squares(x * scale, axis, True))
    dominates = _dominates(eps * scale, norm)
    general = 1 / xp.where(dominates, eps, xp.maximum(norm, eps * scale)) / xp.where(dominates, scale, 1)
    is_safe = _is_safe(squares, squares + eps * eps)
    y, inverse = _times(x, is_safe, 1 / xp.maximum(xp.sqrt(squares), eps), scale, general)
    by_eps = xp.fast_path(is_safe, (xp.sqrt(squares) < eps) * 1.0, (dominates | (norm < eps * scale)) * 1.0) != 0

    def differential(dx: Array, deps: Array) -> Array:
        d = dx * inverse
        return d - y * xp.where(by_eps, deps * inverse, xp.sum(y * d, axis, keepdims=True))

    return xp.with_differential(y, differential, x, eps)


def _is_safe(squares: Array, with_eps: Array) -> Array:
    power = _powers(squares)
    return (squares < power(_LARGEST_SQUARES)) & (with_eps > power(_SMALLEST_SQUARES))


def _times(x: Array, is_safe: Array, fast: Array, scale: Array, factor: Array) -> tuple[Array, Array]:
    """x * fast where that is safe, else x * scale * factor, in an order that underflows only if the result does.

    It also gives all that x was multiplied by.
    """
    step = _powers(x)(-2 * _STEP)
    first = xp.where(scale > 1, scale, xp.where(scale < step, step, xp.ones_like(scale)))
    first, second = xp.fast_path(is_safe, 1, first), xp.fast_path(is_safe, fast, factor * (scale / first))
    return x * first * second, first * second
