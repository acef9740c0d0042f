"""The table of built-in row functions, with their true values and bounds. It drives the tests and the accuracy page.

The formulas work along the last axis in `longdouble`, which holds the square of any float64 and 11 bits more.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import actkit

WIDE = np.longdouble
IS_WIDE_ENOUGH = np.finfo(WIDE).nmant >= 63  # not on Windows, nor on Apple's processors


def _sum(x):
    return np.ascontiguousarray(x).sum(-1, keepdims=True)  # NumPy adds pairwise only along a contiguous axis


def _mean(x, skipna=False):
    counted = ~np.isnan(x) if skipna else np.ones(x.shape, bool)
    return _sum(np.where(counted, x, 0)) / _sum(counted)


def _max(x):
    return x.max(-1, keepdims=True, initial=-np.inf)


def _only(where, x, otherwise=-np.inf):
    return np.where(where, x, otherwise)


def _log_of_sum(shifted):
    return np.log1p(_sum(np.exp(np.sort(shifted)[..., :-1])))  # the greatest term is 1


def softmax(x, where=True):
    return np.exp(log_softmax(x, where))


def log_softmax(x, where=True):
    shifted = _only(where, x) - _max(_only(where, x))
    return _only(where, np.where(np.isnan(_sum(shifted)), np.nan, shifted - _log_of_sum(shifted)))


def logsumexp(x, where=True):
    greatest = _max(x := _only(where, x))
    return np.where(np.isfinite(greatest), greatest + _log_of_sum(x - greatest), greatest)


def _deviations(x, skipna):
    """Taking the middle value away first is exact wherever the spread is small, and harmless elsewhere."""
    middle = np.take_along_axis(np.sort(x), _sum(~np.isnan(x)) // 2, -1) if x.shape[-1] else 0  # NaN sorts last
    return (x - middle) - _mean(x - middle, skipna)


def variance(x, skipna=False):
    counted = ~np.isnan(x) if skipna else np.ones(x.shape, bool)
    return _sum(np.where(counted, _deviations(x, skipna) ** 2, 0)) / _sum(counted)


def layer_norm(x, eps=1e-5, skipna=False):
    return _deviations(x, skipna) / np.sqrt(variance(x, skipna) + eps)


def standardize(x, eps=0, skipna=False):
    return np.where((variance(x, skipna) == 0) & ~np.isnan(x), 0, layer_norm(x, eps, skipna))


def rms_norm(x, eps=1e-6):
    return x / np.sqrt(_mean(x * x) + eps)


def l2_normalize(x, eps=1e-12):
    return x / np.maximum(np.sqrt(_sum(x * x)), eps)


def _extreme(strict, skipping):
    return lambda x, skipna=False: (skipping if skipna else strict).reduce(x, -1, keepdims=True)


@dataclass(frozen=True)
class Term:
    """A quantity that a bound mentions."""

    text: str
    of: Callable  # of(x, true), where x has -inf at the positions that `where=` leaves out


def _distance_from_max(x, true):
    return _max(x) - x


def _lead(x, true):
    return np.where(x == _max(x), -_max(np.sort(x - _max(x))[..., :-1]), 0)


@dataclass(frozen=True)
class RowFunction:
    """One result of a function. Its bound is for float32 and float64, on a CPU with FMA."""

    name: str
    formula: Callable  # formula(x, **keywords), with the reduced axis kept
    ulp: float
    plus: Term | None = None  # a further ULP for each unit of this
    unit: Term | None = None  # the ULP is this one's, where that is larger than the true value's
    floored: bool = False  # an absolute error under the smallest normal number is not counted
    part_of: tuple[str, int] | None = None  # the function that returns it in a tuple, and its place there
    reduces: bool = False

    @property
    def kernel(self):
        return getattr(actkit, self.part_of[0] if self.part_of else self.name)

    @property
    def bound(self):
        """In the words of the docstring and of the accuracy page."""
        if not self.ulp:
            return "exact"
        count = f"{self.ulp:g}" + (f" + {self.plus.text}" if self.plus else "")
        return f"{count} ULP" + (f" of {self.unit.text}" if self.unit else "")

    def pick(self, result):
        return result[self.part_of[1]] if self.part_of else result

    @np.errstate(all="ignore")
    def true(self, x, **keywords):
        return self.formula(np.asarray(x, np.float64).astype(WIDE), **keywords)

    @np.errstate(all="ignore")
    def errors(self, result, x, floor=0.0, **keywords):
        """Each element's error in the bound's unit, less the `plus` term, so that it is to be at most `ulp`.

        A stray NaN or infinity, and a missing one, are infinite errors. An absolute error under `floor` is not counted.
        """
        info, true = ml_dtypes.finfo(result.dtype), self.true(x, **keywords)
        x = _only(keywords.get("where", True), np.asarray(x, np.float64).astype(WIDE))
        size = np.fmax(abs(true), self.unit.of(x, true) if self.unit else 0)
        beyond = np.ldexp(WIDE(1), info.maxexp)  # infinity counts as the step after the largest finite number
        unit = np.ldexp(WIDE(1), np.frexp(size.clip(float(info.smallest_normal), float(info.max)))[1] - 1 - info.nmant)
        found = np.asarray(result, np.float64).astype(WIDE).reshape(true.shape)
        distance = abs(found.clip(-beyond, beyond) - true.clip(-beyond, beyond))
        errors = np.where(distance < max(floor, self.floored * float(info.smallest_normal)), 0, distance / unit)
        errors = np.where(np.isnan(errors) | (np.isinf(true) & (found != true)), np.inf, errors)
        if self.plus and result.itemsize > 2:
            errors = errors - np.nan_to_num(self.plus.of(x, true)).clip(0, -info.minexp)  # past that, exp gives 0
        return np.where(np.isnan(found) & np.isnan(true), 0, errors).astype(np.float64)


_DISTANCE, _LEAD = Term("|x - max|", _distance_from_max), Term("lead", _lead)
_RESULT_OR_MAX = Term("max(|y|, |max|)", lambda x, true: abs(_max(x)))
_RESULT_OR_RMS = Term("max(|y|, rms(y))", lambda x, true: np.sqrt(_mean(true * true, skipna=True)))
_MEAN_SIZE = Term("mean(|x|)", lambda x, true: _mean(abs(x), skipna=True))

# A sum takes up to 16 terms in sequence, and each may lose half a digit. That is most of every bound, and a square root
# halves it. Rows that are not built for it, such as normally distributed ones, stay within TYPICAL_ULP.
TYPICAL_ULP = 5
ROW_FUNCTIONS = [
    RowFunction("softmax", softmax, 21, plus=_DISTANCE, floored=True),
    RowFunction("log_softmax", log_softmax, 21, plus=_LEAD, floored=True),
    RowFunction("logsumexp", logsumexp, 21, unit=_RESULT_OR_MAX, floored=True, reduces=True),
    RowFunction("layer_norm", layer_norm, 11, unit=_RESULT_OR_RMS),
    RowFunction("standardize", standardize, 11, unit=_RESULT_OR_RMS),
    RowFunction("rms_norm", rms_norm, 11),
    RowFunction("l2_normalize", l2_normalize, 12),
    RowFunction("mean", _mean, 21, unit=_MEAN_SIZE, part_of=("moments", 0), reduces=True),
    RowFunction("variance", variance, 21, part_of=("moments", 1), reduces=True),
    RowFunction("min", _extreme(np.minimum, np.fmin), 0, part_of=("minmax", 0), reduces=True),
    RowFunction("max", _extreme(np.maximum, np.fmax), 0, part_of=("minmax", 1), reduces=True),
]
BY_NAME = {function.name: function for function in ROW_FUNCTIONS}


def bounds_table():
    """For the accuracy page."""
    lines = ["| function | bound |", "| --- | --- |"]
    for function in ROW_FUNCTIONS:
        label = f"`{function.part_of[0]}`: {function.name}" if function.part_of else f"`{function.name}`"
        lines.append(f"| {label} | " + function.bound.replace("|", r"\|") + "°" * function.floored + " |")
    return "\n".join(lines)
