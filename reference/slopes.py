"""The true derivatives of the built-in element-wise functions, and the bounds that `vjp` keeps.

A derivative is a central difference of the catalog's formula, so it shares nothing with the product's rules.
"""

import ml_dtypes
import numpy as np

from reference.formulas import EXACT
from reference.ulp import exactly, mp

# A slope of 2**-1074 beside a value of 1 must survive the difference, over a step of 2**-100, with 53 bits to spare.
_PRECISION, _STEP = 1300, 2.0**-100
# x times a gate. Their slopes cross zero, so an error there is judged beside the gate, the larger of the two terms.
GATED = ("hardswish", "silu", "mish", "gelu", "gelu_tanh", "quick_gelu", "swiglu", "geglu")
BOUNDS = {
    0: "relu abs negative sign clip clamp_min clamp_max relu6 hardtanh threshold hardshrink softshrink"
    " add subtract multiply minimum maximum",
    4: "leaky_relu prelu hardsigmoid hardswish sqrt exp expm1 log log1p logit elu celu selu divide"
    " softplus log_sigmoid",
    6: "sigmoid tanh softsign",
    10: "erf fast_tanh fast_tanh_bare silu quick_gelu gelu_tanh swiglu mish gelu geglu",
}
ULP = {name: ulp for ulp, names in BOUNDS.items() for name in names.split()}


def derivative(formula, which, *operands):
    """Of a function of mpmath's numbers, by its operand number `which`, for each element."""

    def slope(*row):
        step = _STEP * (abs(row[which]) or 1)
        below, above = (formula(*row[:which], row[which] + h, *row[which + 1 :]) for h in (-step, step))
        return (above - below) / (2 * step)

    with mp.workprec(_PRECISION):
        return exactly(slope, *operands)


def true_slope(function, which, *operands):
    return derivative(lambda *row: function.evaluate(EXACT, *row), which, *operands)


@np.errstate(all="ignore")
def errors(slope, true, beside=0.0):
    """In ULP of the true value, or of `beside` if that is larger. One under the smallest normal number is 0."""
    info = ml_dtypes.finfo(slope.dtype)
    rounded = np.array(true, np.float64)
    distance = np.array([abs(mp.mpf(float(found)) - wanted) for found, wanted in zip(slope, true)], np.float64)
    size = np.clip(np.fmax(abs(rounded), beside), float(info.smallest_normal), float(info.max))
    found = np.where(
        distance < float(info.smallest_normal), 0, distance / np.ldexp(float(info.eps), np.frexp(size)[1] - 1)
    )
    return np.where(slope == rounded.astype(slope.dtype), 0, np.nan_to_num(found, nan=np.inf, posinf=np.inf))


@np.errstate(all="ignore")
def excess(function, which, slope, *operands):
    """How many ULP each element of a built-in's slope lies beyond its bound."""
    x = operands[0].astype(np.float64)
    gate = np.nan_to_num(abs(function.reference(*operands) / x)) if function.name in GATED and not which else 0.0
    growth = function.bound.at(x) - function.bound.ulp
    return errors(slope, true_slope(function, which, *operands), gate) - growth - ULP[function.name]
