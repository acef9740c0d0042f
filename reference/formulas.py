"""What each function means, written apart from the product's formulas.

A formula takes its mathematics `m` first: `FLOAT64` works on NumPy arrays (and can be traced), `EXACT` on mpmath
numbers. Each form is free of cancellation, so in float64 it is good to far under one float32 ULP.
"""

from types import SimpleNamespace

import numpy as np
from scipy import special

from reference.ulp import mp


def _real_only(function, lowest):
    return lambda x: function(x) if x >= lowest else mp.nan


def _saturated(function, limit):
    """mpmath is slow on huge arguments, and past `limit` no float format can tell the difference."""
    return lambda x: function(max(-limit, min(x, limit))) if mp.isfinite(x) else function(x)


FLOAT64 = SimpleNamespace(
    where=np.where,
    minimum=np.minimum,
    maximum=np.maximum,
    divide=np.divide,
    sqrt=np.sqrt,
    exp=np.exp,
    expm1=np.expm1,
    log=np.log,
    log1p=np.log1p,
    tanh=np.tanh,
    erf=special.erf,
    erfc=special.erfc,
    expit=special.expit,
    ndtr=special.ndtr,
    pi=np.pi,
    decimal=float,
)
EXACT = SimpleNamespace(
    where=lambda condition, a, b: a if condition else b,
    minimum=min,
    maximum=max,
    divide=lambda a, b: a / b if b else a * mp.inf,
    sqrt=_real_only(mp.sqrt, 0),
    exp=_saturated(mp.exp, 4000),
    expm1=_saturated(mp.expm1, 4000),
    log=_real_only(mp.log, 0),
    log1p=_real_only(mp.log1p, -1),
    tanh=_saturated(mp.tanh, 4000),
    erf=_saturated(mp.erf, 60),
    erfc=_saturated(mp.erfc, 60),
    expit=_saturated(lambda x: 1 / (1 + mp.exp(-x)), 4000),
    ndtr=_saturated(mp.ncdf, 80),
    pi=+mp.pi,
    decimal=mp.mpf,
)


def _gated(m, x, gate):
    """x * gate, where a closed gate wins over an infinite x."""
    return m.where(gate == 0, 0.0, x * gate)


def clip(m, x, min=-np.inf, max=np.inf):
    return m.minimum(m.maximum(x, min), max)


def sign(m, x):
    return m.where(x > 0, 1.0, m.where(x < 0, -1.0, 0.0))


def isinf(m, x, positive=True, negative=True):
    return ((x == np.inf) & positive) | ((x == -np.inf) & negative)


def fast_tanh(m, x, saturate=True):
    x = clip(m, x, -3.0, 3.0) if saturate else x
    return x * (27 + x * x) / (27 + 9 * x * x)


def hardswish(m, x):
    return _gated(m, x, clip(m, x + 3, 0.0, 6.0) / 6)


def hardtanh(m, x, min_val=-1.0, max_val=1.0):
    return clip(m, x, min_val, max_val)


def threshold(m, x, threshold, value):
    return m.where(x > threshold, x, value)


def hardshrink(m, x, lambd=0.5):
    return m.where(abs(x) > lambd, x, 0.0)


def leaky_relu(m, x, negative_slope="0.01"):
    return m.where(x < 0, x * m.decimal(negative_slope), x)


def prelu(m, x, weight):
    return leaky_relu(m, x, weight)


def softshrink(m, x, lambd=0.5):
    return m.where(x > lambd, x - lambd, m.where(x < -lambd, x + lambd, 0.0))


def softsign(m, x):
    x = clip(m, x, -1e300, 1e300)
    return x / (1 + abs(x))


def hardsigmoid(m, x, alpha=None, beta=0.5):
    return clip(m, (x / 6 if alpha is None else x * alpha) + beta, 0.0, 1.0)


def logit(m, x):
    return m.where(x < 0.25, m.log(m.divide(x, 1 - x)), m.log1p(m.divide(2 * x - 1, 1 - x)))


def elu(m, x, alpha=1.0):
    return m.where(x > 0, x, alpha * m.expm1(m.minimum(x, 0.0)))


def celu(m, x, alpha=1.0):
    return m.where(x > 0, x, alpha * m.expm1(m.minimum(x, 0.0) / alpha))


def selu(m, x):
    scale, alpha = m.decimal("1.0507009873554804934193349852946"), m.decimal("1.6732632423543772848170429916717")
    return scale * elu(m, x, alpha)


def silu(m, x):
    return _gated(m, x, m.expit(x))


def softplus(m, x, beta=1.0):
    return (m.maximum(beta * x, 0.0) + m.log1p(m.exp(-abs(beta * x)))) / beta


def mish(m, x):
    return _gated(m, x, m.tanh(softplus(m, x)))


def gelu_tanh_argument(m, x):
    return 2 * m.sqrt(2 / m.pi) * (x + m.decimal("0.044715") * x * x * x)


def quick_gelu_argument(m, x):
    return m.decimal("1.702") * x


def gelu(m, x, approximate="none"):
    return _gated(m, x, m.expit(gelu_tanh_argument(m, x)) if approximate == "tanh" else m.ndtr(x))


def quick_gelu(m, x):
    return _gated(m, x, m.expit(quick_gelu_argument(m, x)))
