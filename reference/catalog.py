"""The one table of built-in element-wise functions. It drives the tests, the sweep and the accuracy page."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf

import numpy as np

import actkit
from reference import formulas
from reference.formulas import EXACT, FLOAT64
from reference.ulp import exactly, mp, ulp_error

__all__ = ["BINARY", "BY_NAME", "FUNCTIONS", "UNARY", "Bound", "Function", "ulp_error"]

RISING = ((-inf, inf, 1),)
FAST_ABSOLUTE, FAST_RELATIVE = 1e-5, 1.3e-6  # the bound under `precision="fast"` is the first plus |y| times the second


@dataclass(frozen=True)
class Bound:
    """The promised error in float32 and float64 on a CPU with FMA; `tests.promises` derives the other cases."""

    ulp: float
    floored: bool = False  # an absolute error under the smallest normal number is not counted
    absolute: bool = False  # the unit is the ULP of 1
    argument: Callable | None = None  # t(m, x): the bound grows by 3 ULP for each unit that t lies below zero

    def at(self, x):
        if self.argument is None:
            return self.ulp
        return self.ulp + 3 * np.clip(-self.argument(FLOAT64, x), 0.0, 1000.0)

    def __str__(self):
        if self.ulp == 0:
            return "exact"
        text = f"({self.ulp:g} + 3·max(0, −t))" if self.argument else f"{self.ulp:g}"
        return text + "°" * self.floored + " ULP of 1" * self.absolute


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    formula: Callable  # formula(m, *operands, **keywords); see reference.formulas
    bound: Bound
    method: str
    public_name: str = ""  # the name in actkit, for a row that is a variant
    keywords: dict = field(default_factory=dict)
    arity: int = 1
    domain: tuple = (-8.0, 8.0)  # ordinary inputs
    range: tuple = (-inf, inf)  # no result lies outside
    monotone: tuple = RISING  # (low, high, direction) intervals
    landmarks: tuple = ()  # kinks, seams and zero crossings, besides 0
    reach: float = inf  # the bound is promised for |x| up to here
    boolean: bool = False
    gate: str = ""  # the row whose result this one multiplies by its second operand

    @property
    def kernel(self):
        return getattr(actkit, self.public_name or self.name)

    def reference(self, *operands):
        """The true value in float64: enough to judge every narrower type."""
        with np.errstate(all="ignore"):
            return self.evaluate(FLOAT64, *(np.asarray(operand, np.float64) for operand in operands))

    def exact(self, *operands):
        """The true value of 1-D operands in mpmath."""
        values, rough = exactly(partial(self.evaluate, EXACT), *operands), self.reference(*operands)
        poles = (np.asarray(operands[-1]) == 0) & np.isinf(rough)  # mpmath has no -0 to give these their sign
        values[poles] = [mp.mpf(value) for value in rough[poles]]
        return values

    def fast_share(self, x, y, true):
        """The error of results under `precision="fast"`, as a share of its bound. It can be traced too.

        The share is infinite for a result outside the range, a NaN that is lost or stray, or a limit that is not met.
        """
        allowed = FAST_ABSOLUTE + FAST_RELATIVE * abs(true)
        if self.name in ("exp", "sqrt"):
            allowed = np.where(true >= 2.0**-126, np.minimum(allowed, 1e-5 * true), allowed)
        is_rounded = (y == true.astype(np.float32)) | (np.isnan(y) & np.isnan(true)) | (abs(x) > self.reach)
        held = np.clip(y.astype(np.float64), -(2.0**128), 2.0**128)  # infinity lies one step past the greatest float
        share = np.where(is_rounded, 0.0, abs(held - true) / allowed)
        is_wrong = np.isnan(share) | (y < self.range[0]) | (y > self.range[1]) | (np.isinf(x) & ~is_rounded)
        return np.where(is_wrong, inf, share)

    def evaluate(self, m, *operands):
        value = self.formula(m, *operands, **self.keywords)
        if self.boolean:
            return m.where(value, 1.0, 0.0)
        for operand in operands:
            value = m.where(operand != operand, np.nan, value)
        return value


def _valley(bottom):
    return ((-inf, bottom, -1), (bottom, inf, 1))


def _binary(name, formula, bound, method, **fields):
    return Function(name, formula, bound, method, arity=2, monotone=(), **fields)


def _gated_unit(name, gate, **fields):
    # The same relative error can be twice as many ULP in the product's binade; the product rounds once more.
    bound = Bound(2 * gate.bound.ulp + 0.5, floored=True)
    method = f"{gate.name}, then one product"
    return _binary(name, lambda m, x, up, **kw: gate.formula(m, x, **kw) * up, bound, method, gate=gate.name, **fields)


EXACTLY = Bound(0)
ROUNDED = Bound(0.5)
POSITIVE = (0.0, inf)
UNIT = (0.0, 1.0)
SIGNED_UNIT = (-1.0, 1.0)
SELECT = "compare and select"
IEEE = "one IEEE operation"

# Where exp's range reduction first steps, and where exp meets 1 ULP, overflow and underflow in float32 and float64.
EXP_SEAMS = (0.34657359, 1.03972077, 16.635532, 17.32868, 36.7368, 87.336545, 88.722839, 103.97208)
EXP_SEAMS += (708.39641853, 709.78271289, 745.1332191)
EXP_SEAMS += tuple(-seam for seam in EXP_SEAMS)
HALF_EXP_SEAMS = tuple(seam / 2 for seam in EXP_SEAMS)
LOG_SEAMS = (0.5, 2 / 3, 0.5**0.5, 1.0, 4 / 3, 2**0.5, 2.0)

UNARY = (
    Function("relu", lambda m, x: m.maximum(x, 0.0), EXACTLY, SELECT, range=POSITIVE),
    Function("abs", lambda m, x: abs(x), EXACTLY, "clear the sign bit", range=POSITIVE, monotone=_valley(0.0)),
    Function("negative", lambda m, x: -x, EXACTLY, "flip the sign bit", monotone=((-inf, inf, -1),)),
    Function("sign", formulas.sign, EXACTLY, SELECT, range=SIGNED_UNIT),
    Function(
        "clip",
        formulas.clip,
        EXACTLY,
        SELECT,
        keywords={"min": -1.5, "max": 2.5},
        range=(-1.5, 2.5),
        landmarks=(-1.5, 2.5),
    ),
    Function("clamp_min", formulas.clip, EXACTLY, SELECT, keywords={"min": -1.5}, range=(-1.5, inf), landmarks=(-1.5,)),
    Function("clamp_max", formulas.clip, EXACTLY, SELECT, keywords={"max": 2.5}, range=(-inf, 2.5), landmarks=(2.5,)),
    Function("isnan", lambda m, x: x != x, EXACTLY, "compare", range=UNIT, monotone=(), boolean=True),
    Function("isinf", formulas.isinf, EXACTLY, "compare", range=UNIT, monotone=(), boolean=True),
    Function(
        "sqrt",
        lambda m, x: m.sqrt(x),
        ROUNDED,
        IEEE,
        domain=(0.0, 16.0),
        range=POSITIVE,
        monotone=((0.0, inf, 1),),
        landmarks=(1.0, 2.0, 4.0),
    ),
    Function(
        "exp",
        lambda m, x: m.exp(x),
        Bound(1),
        "x = n ln 2 + r; a polynomial in r, scaled by 2ⁿ",
        range=POSITIVE,
        landmarks=EXP_SEAMS,
    ),
    Function(
        "sigmoid",
        lambda m, x: m.expit(x),
        Bound(3),
        "e/(1 + e), with e = exp(min(x, 40))",
        range=UNIT,
        landmarks=EXP_SEAMS,
    ),
    Function(
        "tanh",
        lambda m, x: m.tanh(x),
        Bound(3),
        "q/(q + 2), with q = expm1(2|x|)",
        range=SIGNED_UNIT,
        landmarks=HALF_EXP_SEAMS,
    ),
    Function(
        "fast_tanh",
        formulas.fast_tanh,
        Bound(4, floored=True),
        "the formula on x clipped to [−3, 3]",
        range=SIGNED_UNIT,
        landmarks=(-3.0, 3.0),
    ),
    # The bare formula is IEEE arithmetic step by step, so in float32 its cube overflows soon after 1e12.
    Function(
        "fast_tanh_bare",
        formulas.fast_tanh,
        Bound(4, floored=True),
        "the formula, step by step",
        "fast_tanh",
        keywords={"saturate": False},
        monotone=((-1e12, 1e12, 1),),
        landmarks=(-3.0, 3.0),
        reach=1e12,
    ),
    Function(
        "hardswish",
        formulas.hardswish,
        Bound(3, floored=True),
        "the definition, on x held at −3",
        range=(-0.3751, inf),
        monotone=_valley(-1.5),
        landmarks=(-3.0, -1.5, 3.0),
    ),
    Function("relu6", lambda m, x: formulas.clip(m, x, 0.0, 6.0), EXACTLY, SELECT, range=(0.0, 6.0), landmarks=(6.0,)),
    Function("hardtanh", formulas.hardtanh, EXACTLY, SELECT, range=SIGNED_UNIT, landmarks=SIGNED_UNIT),
    Function(
        "threshold",
        formulas.threshold,
        EXACTLY,
        SELECT,
        keywords={"threshold": 0.75, "value": -2.0},
        range=(-2.0, inf),
        landmarks=(0.75,),
    ),
    Function("hardshrink", formulas.hardshrink, EXACTLY, SELECT, landmarks=(-0.5, 0.5)),
    Function("leaky_relu", formulas.leaky_relu, Bound(2), "multiply and select"),
    Function("prelu", formulas.prelu, Bound(2), "multiply and select", keywords={"weight": 0.25}),
    Function("softshrink", formulas.softshrink, Bound(2), "x − clip(x, −λ, λ)", landmarks=(-0.5, 0.5)),
    Function(
        "softsign",
        formulas.softsign,
        Bound(2),
        "the definition, on x clipped to ±2⁶⁰",
        range=SIGNED_UNIT,
        landmarks=(-1.0, 1.0, 2.0**24, 2.0**53),
    ),
    Function(
        "hardsigmoid",
        formulas.hardsigmoid,
        Bound(1, absolute=True),
        "one FMA, then clip",
        range=UNIT,
        landmarks=(-3.0, 3.0),
    ),
    Function(
        "log",
        lambda m, x: m.log(x),
        Bound(2),
        "x = 2ᵏ(1 + f); a polynomial in f",
        domain=(0.001, 16.0),
        monotone=((0.0, inf, 1),),
        landmarks=LOG_SEAMS,
    ),
    Function(
        "log1p",
        lambda m, x: m.log1p(x),
        Bound(2),
        "as log, without rounding 1 + x",
        domain=(-0.99, 16.0),
        monotone=((-1.0, inf, 1),),
        landmarks=(-1.0, *(seam - 1 for seam in LOG_SEAMS)),
    ),
    Function(
        "expm1",
        lambda m, x: m.expm1(x),
        Bound(2),
        "as exp, with the 1 taken from 2ⁿ",
        range=(-1.0, inf),
        landmarks=EXP_SEAMS,
    ),
    Function(
        "erf",
        lambda m, x: m.erf(x),
        Bound(4),
        "32 polynomials in register tables; without AVX-512, −expm1 of a polynomial in |x|",
        domain=(-4.0, 4.0),
        range=SIGNED_UNIT,
        landmarks=(-1.0, 0.47693628, 1.0, 3.92, 5.92),
    ),
    Function(
        "logit",
        formulas.logit,
        Bound(4),
        "log(x/(1 − x)), with the quotient’s rounding corrected near 1/2",
        domain=(0.001, 0.999),
        monotone=((0.0, 1.0, 1),),
        landmarks=(0.25, 0.26894142, 0.5, 0.73105858, 1.0),
    ),
    Function("elu", formulas.elu, Bound(4), "expm1 below 0", range=(-1.0, inf), landmarks=EXP_SEAMS),
    Function("celu", formulas.celu, Bound(4), "expm1 below 0", range=(-1.0, inf), landmarks=EXP_SEAMS),
    Function("selu", formulas.selu, Bound(4), "expm1 below 0", range=(-1.7581, inf), landmarks=EXP_SEAMS),
    SILU := Function(
        "silu",
        formulas.silu,
        Bound(4, floored=True),
        "x times sigmoid",
        range=(-0.2785, inf),
        monotone=_valley(-1.2784645),
        landmarks=(*EXP_SEAMS, -91.857, -714.97),
    ),
    Function(
        "softplus",
        formulas.softplus,
        Bound(4, floored=True),
        "max(x, 0) + log1p(exp(−|x|))",
        range=POSITIVE,
        landmarks=(*EXP_SEAMS, 20.0),
    ),
    Function(
        "log_sigmoid",
        lambda m, x: -formulas.softplus(m, -x),
        Bound(4, floored=True),
        "min(x, 0) − log1p(exp(−|x|))",
        range=(-inf, 0.0),
        landmarks=EXP_SEAMS,
    ),
    Function(
        "mish",
        formulas.mish,
        Bound(5, floored=True),
        "x·n/(n + 2), with n = e(e + 2) and e = exp(x)",
        range=(-0.3089, inf),
        monotone=_valley(-1.1924312),
        landmarks=(*EXP_SEAMS, -91.857, -714.97, 44.3614),
    ),
    GELU := Function(
        "gelu",
        formulas.gelu,
        Bound(8, floored=True),
        "Φ(−|x|) is exp(−x²/2) times a rational function",
        range=(-0.17, inf),
        monotone=_valley(-0.7517915),
        landmarks=(-37.62, -13.15, -5.5, -1.0, 1.0, 5.4, 8.3),
    ),
    Function(
        "gelu_tanh",
        formulas.gelu,
        Bound(4, floored=True, argument=formulas.gelu_tanh_argument),
        "as silu, on t",
        "gelu",
        keywords={"approximate": "tanh"},
        range=(-0.1701, inf),
        monotone=_valley(-0.7524614),
        landmarks=(-21.18, -10.1, 5.0, 7.1),
    ),
    Function(
        "quick_gelu",
        formulas.quick_gelu,
        Bound(4, floored=True, argument=formulas.quick_gelu_argument),
        "as silu, on t",
        range=(-0.1637, inf),
        monotone=_valley(-0.7511543),
        landmarks=(-419.8, -53.7, 10.2, 21.6),
    ),
)

BINARY = (
    _binary("add", lambda m, a, b: a + b, ROUNDED, IEEE),
    _binary("subtract", lambda m, a, b: a - b, ROUNDED, IEEE),
    _binary("multiply", lambda m, a, b: a * b, ROUNDED, IEEE),
    _binary("divide", lambda m, a, b: m.divide(a, b), ROUNDED, IEEE, domain=(0.25, 8.0)),
    _binary("minimum", lambda m, a, b: m.minimum(a, b), EXACTLY, SELECT),
    _binary("maximum", lambda m, a, b: m.maximum(a, b), EXACTLY, SELECT),
    _gated_unit("swiglu", SILU),
    _gated_unit("geglu", GELU),
)

FUNCTIONS = UNARY + BINARY
BY_NAME = {function.name: function for function in FUNCTIONS}
