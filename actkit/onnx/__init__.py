"""ONNX's operators, with its own input order, attribute names, defaults and types, plus the call keywords.

>>> actkit.onnx.lookup("HardSigmoid")(np.float32([-1, 1]))
array([0.3, 0.7], dtype=float32)
>>> actkit.onnx.lookup("Conv") is None
True
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from actkit.call.kernel import Kernel, MethodOfEachInstance
from actkit.functions import arithmetic, curves, piecewise, rows, smooth
from actkit.functions.define import NONZERO, NOT_NEGATIVE, Requirement, built_in, xp
from actkit.onnx import elementwise, normalization, quantization
from actkit.support import dynamo

__all__ = ["OPERATORS", "lookup"]

_operators: dict[str, Kernel[...]] = {}
_first_opset: dict[str, int] = {}  # from which on the operator has the meaning that it has here

OPERATORS: Mapping[str, Kernel[...]] = MappingProxyType(_operators)


def lookup(op_type: str, *, opset: int | None = None) -> Kernel[...] | None:
    """The kernel for an operator, or None if it, or its meaning in that opset, is not implemented."""
    if not isinstance(op_type, str):
        raise TypeError(f"lookup: op_type is {op_type!r}; pass an operator's name, such as 'Relu'")
    if opset is not None and not hasattr(opset, "__index__"):
        raise TypeError(f"lookup: opset is {opset!r}; pass an integer or None")
    if op_type == "Erf" and opset is not None and 9 <= opset < 13:
        return _ERF_9
    return None if opset is not None and opset < _first_opset.get(op_type, 0) else _operators.get(op_type)


class _Operator(Kernel[...]):
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(lookup, opset=9) if self is _ERF_9 else lookup, (self.__name__,)


class _TranslatingOperator(_Operator):
    """One with an attribute that a kernel cannot take as ONNX gives it. The others are spared this Python frame."""

    __call__ = MethodOfEachInstance(attrgetter("_call_translated"))

    @dynamo.opaque
    def _call_translated(self, /, *args: Any, **keywords: Any) -> Any:
        return self._call(*args, **_translated(keywords))

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        return super().explain(*args, **_translated(keywords))


def _translated(keywords: dict[str, Any]) -> dict[str, Any]:
    if isinstance(keywords.get("axes"), Iterable):  # a static value must be hashable
        keywords["axes"] = tuple(keywords["axes"])
    if isinstance(keywords.get("precision"), Integral):  # a type's code; the call keyword takes a type or its name
        keywords["_precision"] = keywords.pop("precision")
    return keywords


# An attribute of one name has the same constraint in every operator.
_REQUIREMENTS = {
    "approximate": Requirement(lambda value: value in ("none", "tanh", b"none", b"tanh"), "pass 'none' or 'tanh'"),
    "epsilon": NOT_NEGATIVE,
    "outputs": Requirement(lambda value: isinstance(value, Integral) and value in (1, 2, 3), "pass 1, 2 or 3"),
    "p": Requirement(lambda value: value in (1, 2), "pass 1 or 2"),
    "training_mode": Requirement(lambda value: value == 0, "training is not implemented, so pass 0"),
}


def _operator(name: str, opsets: str, formula: Callable[..., Any], **traits: Any) -> Kernel[...]:
    """The formula's keyword-only parameters are the operator's attributes. All but the floats are static."""
    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = f"ONNX's {name}, {opsets}. {formula.__doc__ or ''}".rstrip()
    attributes = formula.__kwdefaults__ or {}
    static = tuple(each for each, default in attributes.items() if not isinstance(default, float))
    traits |= {each: _REQUIREMENTS[each] for each in attributes if each in _REQUIREMENTS}
    kind = _TranslatingOperator if "axes" in attributes or "_precision" in attributes else _Operator
    return built_in(static=static, takes_blocks="block_size" in attributes, made_by=kind, **traits)(formula)


def _define(name: str, opset: int, formula: Callable[..., Any], **traits: Any) -> None:
    _operators[name], _first_opset[name] = _operator(name, f"from opset {opset} on", formula, **traits), opset


_define("Abs", 6, lambda x, /: arithmetic.abs(x), integer=True)
_define("Add", 7, lambda a, b, /: a + b, integer=True)
_define("Ceil", 6, lambda x, /: xp.ceil(x))
_define("Celu", 12, lambda x, /, *, alpha=1.0: smooth.celu(x, alpha), alpha=NONZERO)
_define("Clip", 11, lambda x, /, min=None, max=None: arithmetic.clip(x, min, max), integer=True)
_define("Div", 7, lambda a, b, /: a / b, integer=True, truncates=True)  # an integer divisor of 0 gives 0
_define("Elu", 6, lambda x, /, *, alpha=1.0: smooth.elu(x, alpha))
_define("Erf", 9, lambda x, /: curves.erf(x))
_define("Exp", 6, lambda x, /: curves.exp(x))
_define("Floor", 6, lambda x, /: xp.floor(x))
_define("Gelu", 20, elementwise.gelu)
_define("HardSigmoid", 6, lambda x, /, *, alpha=0.2, beta=0.5: piecewise.hardsigmoid(x, alpha=alpha, beta=beta))
_define("HardSwish", 14, lambda x, /: piecewise.hardswish(x))
_define("IsInf", 10, elementwise.isinf)
_define("IsNaN", 9, lambda x, /: arithmetic.isnan(x))
_define("LeakyRelu", 6, lambda x, /, *, alpha=0.01: piecewise.leaky_relu(x, alpha))
_define("Log", 6, lambda x, /: curves.log(x))
_define("LogSoftmax", 13, lambda x, /, *, axis=-1: rows.log_softmax(x, axis))
_define("Max", 6, lambda first, *rest: functools.reduce(xp.maximum, rest, +first), integer=True)
_define("Mean", 6, elementwise.mean)
_define("Min", 6, lambda first, *rest: functools.reduce(xp.minimum, rest, +first), integer=True)
_define("Mish", 18, lambda x, /: smooth.mish(x))
_define("Mul", 7, lambda a, b, /: a * b, integer=True)
_define("Neg", 6, lambda x, /: -x, integer=True)
_define("PRelu", 7, lambda x, /, slope: piecewise.leaky_relu(x, slope), integer=True)
_define("Pow", 7, elementwise.pow)
_define("Reciprocal", 6, lambda x, /: 1 / x)
_define("Relu", 6, lambda x, /: piecewise.relu(x), integer=True)
_define("Round", 11, lambda x, /: xp.round(x))
_define("Selu", 6, elementwise.selu)
_define("Shrink", 9, elementwise.shrink)
_define("Sigmoid", 6, lambda x, /: curves.sigmoid(x))
_define("Sign", 9, lambda x, /: arithmetic.sign(x), integer=True)
_define("Softmax", 13, lambda x, /, *, axis=-1: rows.softmax(x, axis))
_define("Softplus", 1, lambda x, /: smooth.softplus(x))
_define("Softsign", 1, lambda x, /: curves.softsign(x))
_define("Sqrt", 6, lambda x, /: arithmetic.sqrt(x))
_define("Sub", 7, lambda a, b, /: a - b, integer=True)
_define("Sum", 6, elementwise.sum)
_define("Swish", 24, elementwise.swish)
_define("Tanh", 6, lambda x, /: curves.tanh(x))
_define("ThresholdedRelu", 10, lambda x, /, *, alpha=1.0: xp.where(x > alpha, x, 0))
_define("Where", 9, lambda condition, x, y, /: xp.where(condition, x, y), integer=True)

_define("BatchNormalization", 9, normalization.batch_normalization)
_define("InstanceNormalization", 6, normalization.instance_normalization)
_define("LayerNormalization", 17, normalization.layer_normalization)
_define("LpNormalization", 1, normalization.lp_normalization)
_define("MeanVarianceNormalization", 9, normalization.mean_variance_normalization)
_define("RMSNormalization", 23, normalization.rms_normalization)

_define("DequantizeLinear", 10, quantization.dequantize_linear)
_define("DynamicQuantizeLinear", 11, quantization.dynamic_quantize_linear)
_define("QuantizeLinear", 10, quantization.quantize_linear)

_ERF_9 = _operator("Erf", "in opsets 9 to 12, which allow integers", elementwise.erf_9)


def __dir__() -> list[str]:
    return __all__
