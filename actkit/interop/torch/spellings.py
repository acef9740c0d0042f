"""torch's own names for the built-ins that ONNX has operators for.

A runtime fuses and quantises a `Gelu` node, but not the dozens that its formula comes to. Only an export to ONNX uses
this table, since these functions have neither actkit's accuracy in the tails nor its limits at infinity.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from actkit.call.arguments import Argument, Definition, invoke


def _gelu(x: Any, *, approximate: Any = "none") -> Any:
    return F.gelu(x, approximate="none" if approximate in ("none", False) else "tanh")


def _along_one_axis(function: Callable[[Any, int], Any]) -> Callable[..., Any]:
    def spelled(x: Any, axis: Any = -1, *, where: Any = None) -> Any:
        return function(x, axis) if isinstance(axis, int) and where is None and x.ndim else NotImplemented

    return spelled


def _last_axes(x: Any, axis: Any, eps: Any, *parameters: Any) -> list[int]:
    """The axes of a norm, counted from the end; none unless they are the last ones, and torch takes the rest too."""
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = sorted(each % x.ndim - x.ndim for each in given) if x.ndim else []
    fit = all(each is None or each.shape == x.shape[-len(axes) :] for each in parameters)
    return axes if axes == [*range(-len(axes), 0)] and fit and not torch.is_tensor(eps) else []


def _layer_norm(x: Any, *, weight: Any = None, bias: Any = None, eps: Any = 1e-5, axis: Any = -1) -> Any:
    if not (axes := _last_axes(x, axis, eps, weight, bias)) or (torch.jit.is_tracing() and weight is None):
        return NotImplemented  # the older exporter needs a fixed length, which only a weight makes sure of
    shape = x.shape[axes[0] :]
    return F.layer_norm(x, [*map(int, shape)] if torch.jit.is_tracing() else shape, weight, bias, eps)


def _rms_norm(x: Any, *, weight: Any = None, eps: Any = 1e-6, axis: Any = -1) -> Any:
    if not (axes := _last_axes(x, axis, eps, weight)):
        return NotImplemented
    if not torch.jit.is_tracing():
        return F.rms_norm(x, x.shape[axes[0] :], weight, eps)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # the older exporter lacks that function
    y = (wide / torch.sqrt((wide * wide).mean(axes, keepdim=True) + eps)).to(x.dtype)
    return y if weight is None else y * weight


def _l2_normalize(x: Any, axis: Any = -1, *, eps: Any = 1e-12) -> Any:
    return F.normalize(x, dim=axis, eps=eps) if isinstance(axis, int) and x.ndim else NotImplemented


def _logsumexp(x: Any, axis: Any = -1, *, keepdims: bool = False, where: Any = None) -> Any:
    return torch.logsumexp(x, axis, bool(keepdims)) if axis not in (None, ()) and where is None else NotImplemented


def _prelu(x: Any, weight: Any, *, axis: int = 1) -> Any:
    is_shared, is_per_channel = weight.shape == (1,), axis == 1 and weight.shape == x.shape[1:2]
    return F.prelu(x, weight) if x.ndim > 1 and (is_shared or is_per_channel) else NotImplemented


def _hardsigmoid(x: Any, *, alpha: float = 1 / 6, beta: float = 0.5) -> Any:
    return F.hardsigmoid(x) if (alpha, beta) == (1 / 6, 0.5) else torch.clamp(x * alpha + beta, 0, 1)


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    return NotImplemented if min is None and max is None else torch.clamp(x, min, max)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("abs", "erf", "minimum", "maximum", "relu", "sigmoid", "sign", "tanh")},
    **{name: getattr(F, name) for name in ("hardswish", "mish", "relu6", "selu", "silu", "softsign")},
    **{name: getattr(F, name) for name in ("celu", "elu", "hardshrink", "leaky_relu", "softshrink")},
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "clip": _clip,
    "hardtanh": lambda x, min_val=-1, max_val=1: torch.clamp(x, min_val, max_val),
    "hardsigmoid": _hardsigmoid,
    "prelu": _prelu,
    "logit": torch.logit,
    "softplus": lambda x, beta=1: F.softplus(x, beta),
    "log_sigmoid": lambda x: -F.softplus(-x),  # torch's own becomes log(sigmoid(x)), which is -inf in the tail
    "gelu": _gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(x * 1.702),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up, **keywords: _gelu(gate, **keywords) * up,
    "softmax": _along_one_axis(torch.softmax),
    "log_softmax": _along_one_axis(torch.log_softmax),
    "logsumexp": _logsumexp,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "l2_normalize": _l2_normalize,
}
_TENSORS = ("x", "x1", "x2", "gate", "up", "weight", "bias")  # torch takes the other arguments only as numbers


def spelled_in_torch(definition: Definition, arguments: list[Argument], dtypes: Sequence[str]) -> Any:
    """The result of a checked call, or NotImplemented if torch has no function with the same meaning."""
    dtype = getattr(torch, dtypes[0])

    def suits(argument: Argument) -> bool:
        if argument.kind == "static":
            return True
        if argument.name in _TENSORS:
            return isinstance(argument.value, torch.Tensor) and argument.value.dtype == dtype
        return type(argument.value) in (int, float)

    if definition.name not in _SPELLINGS or not dtype.is_floating_point or not all(map(suits, arguments)):
        return NotImplemented
    spelled = Definition(definition.name, _SPELLINGS[definition.name], definition.signature)
    return invoke(spelled, arguments, [argument.value for argument in arguments])
