"""ONNX's operators, with its own input order, attribute names, defaults and types, plus the call keywords.

>>> actkit.onnx.lookup("HardSigmoid")(np.float32([-1, 1]))
array([0.3, 0.7], dtype=float32)
>>> actkit.onnx.lookup("Conv") is None
True
"""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from actkit.call.kernel import Kernel
from actkit.functions import arithmetic, curves, piecewise, rows, smooth
from actkit.functions.define import NONZERO, Requirement, built_in, xp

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


def _operator(name: str, opsets: str, formula: Callable[..., Any], **traits: Any) -> Kernel[...]:
    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = f"ONNX's {name}, {opsets}."
    return built_in(made_by=_Operator, **traits)(formula)


def _define(name: str, opset: int, formula: Callable[..., Any], **traits: Any) -> None:
    _operators[name], _first_opset[name] = _operator(name, f"from opset {opset} on", formula, **traits), opset


def _is_integer(x: Any) -> bool:
    return getattr(x.dtype, "kind", "") in ("i", "u")


def _erf_9(x: Any, /) -> Any:
    # ONNX's reference evaluator truncates a float32 result, which is ±1 from |x| = 4 on.
    return xp.clip(x / 4, -1, 1).astype(x.dtype) if _is_integer(x) else curves.erf(x)


def _shrink(input: Any, /, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    shrunk = xp.where(input < -lambd, input + bias, xp.where(input > lambd, input - bias, 0))
    return shrunk.astype(input.dtype) if _is_integer(input) else shrunk


def _selu(x: Any, /, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Any:
    return gamma * smooth.elu(x, alpha)


def _swish(x: Any, /, *, alpha: float = 1.0) -> Any:
    return piecewise.times(x, xp.expit(piecewise.times(x, alpha)))


def _gelu(x: Any, /, *, approximate: str | bytes = "none") -> Any:
    return smooth.gelu(x, approximate=approximate in ("tanh", b"tanh"))


def _isinf(x: Any, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return arithmetic.isinf(x, positive=bool(detect_positive), negative=bool(detect_negative))


_GELU_FORM = Requirement(lambda value: value in ("none", "tanh", b"none", b"tanh"), "pass 'none' or 'tanh'")

_define("Abs", 6, lambda x, /: arithmetic.abs(x), integer=True)
_define("Add", 7, lambda a, b, /: a + b, integer=True)
_define("Celu", 12, lambda x, /, *, alpha=1.0: smooth.celu(x, alpha), alpha=NONZERO)
_define("Clip", 11, lambda x, /, min=None, max=None: arithmetic.clip(x, min, max), integer=True)
_define("Div", 7, lambda a, b, /: a / b, integer=True)  # on integers it truncates, and gives 0 for a divisor of 0
_define("Elu", 6, lambda x, /, *, alpha=1.0: smooth.elu(x, alpha))
_define("Erf", 9, lambda x, /: curves.erf(x))
_define("Exp", 6, lambda x, /: curves.exp(x))
_define("Gelu", 20, _gelu, static=("approximate",), approximate=_GELU_FORM)
_define("HardSigmoid", 6, lambda x, /, *, alpha=0.2, beta=0.5: piecewise.hardsigmoid(x, alpha=alpha, beta=beta))
_define("HardSwish", 14, lambda x, /: piecewise.hardswish(x))
_define("IsInf", 10, _isinf, static=("detect_negative", "detect_positive"))
_define("IsNaN", 9, lambda x, /: arithmetic.isnan(x))
_define("LeakyRelu", 6, lambda x, /, *, alpha=0.01: piecewise.leaky_relu(x, alpha))
_define("Log", 6, lambda x, /: curves.log(x))
_define("LogSoftmax", 13, lambda x, /, *, axis=-1: rows.log_softmax(x, axis), static=("axis",))
_define("Max", 6, lambda first, *rest: functools.reduce(xp.maximum, rest, +first), integer=True)
_define("Min", 6, lambda first, *rest: functools.reduce(xp.minimum, rest, +first), integer=True)
_define("Mish", 18, lambda x, /: smooth.mish(x))
_define("Mul", 7, lambda a, b, /: a * b, integer=True)
_define("Neg", 6, lambda x, /: -x, integer=True)
_define("PRelu", 7, lambda x, /, slope: piecewise.leaky_relu(x, slope), integer=True)
_define("Relu", 6, lambda x, /: piecewise.relu(x), integer=True)
_define("Selu", 6, _selu)
_define("Shrink", 9, _shrink)
_define("Sigmoid", 6, lambda x, /: curves.sigmoid(x))
_define("Sign", 9, lambda x, /: arithmetic.sign(x), integer=True)
_define("Softmax", 13, lambda x, /, *, axis=-1: rows.softmax(x, axis), static=("axis",))
_define("Softplus", 1, lambda x, /: smooth.softplus(x))
_define("Softsign", 1, lambda x, /: curves.softsign(x))
_define("Sqrt", 6, lambda x, /: arithmetic.sqrt(x))
_define("Sub", 7, lambda a, b, /: a - b, integer=True)
_define("Swish", 24, _swish)
_define("Tanh", 6, lambda x, /: curves.tanh(x))
_define("ThresholdedRelu", 10, lambda x, /, *, alpha=1.0: xp.where(x > alpha, x, 0))

_ERF_9 = _operator("Erf", "in opsets 9 to 12, which allow integers", _erf_9)


def __dir__() -> list[str]:
    return __all__
