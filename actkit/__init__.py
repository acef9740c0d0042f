"""Fast and accurate element-wise and activation kernels for Python arrays. Only the names here are public."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

# It notes the state of the source files, so it must come before any other module is read.
from actkit.support import own_source as _own_source  # noqa: F401

# isort: split
from actkit.backends.plug_ins import Backend, Call
from actkit.backends.registry import backend_for, register_backend, use_backend
from actkit.call.backward import vjp
from actkit.call.kernel import Kernel, kernel
from actkit.functions.arithmetic import (
    abs,
    add,
    clamp_max,
    clamp_min,
    clip,
    divide,
    isinf,
    isnan,
    maximum,
    minimum,
    multiply,
    negative,
    sign,
    sqrt,
    subtract,
)
from actkit.functions.curves import erf, exp, expm1, fast_tanh, log, log1p, logit, sigmoid, softsign, tanh
from actkit.functions.piecewise import (
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    prelu,
    relu,
    relu6,
    softshrink,
    threshold,
)
from actkit.functions.preprocessing import dequantize, nan_to_num, normalize, quantize
from actkit.functions.rows import (
    l2_normalize,
    layer_norm,
    log_softmax,
    logsumexp,
    minmax,
    moments,
    rms_norm,
    softmax,
    standardize,
)
from actkit.functions.smooth import celu, elu, geglu, gelu, log_sigmoid, mish, quick_gelu, selu, silu, softplus, swiglu
from actkit.fusion.decorator import fuse
from actkit.support import thread_limits as _thread_limits
from actkit.support.threads import get_num_threads, set_num_threads
from actkit.trace.errors import TraceError, TraceWarning

_thread_limits.register()

for _function in (backend_for, register_backend, use_backend, get_num_threads, set_num_threads):
    _function.__module__ = __name__  # so that pickles hold the public names

neg = negative
sub = subtract
mul = multiply
clamp = clip

__all__ = [
    "Backend",
    "Call",
    "Kernel",
    "TraceError",
    "TraceWarning",
    "abs",
    "add",
    "backend_for",
    "celu",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "dequantize",
    "divide",
    "elu",
    "erf",
    "exp",
    "expm1",
    "fast_tanh",
    "fuse",
    "geglu",
    "gelu",
    "get_num_threads",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "image",
    "isinf",
    "isnan",
    "kernel",
    "l2_normalize",
    "layer_norm",
    "leaky_relu",
    "log",
    "log1p",
    "log_sigmoid",
    "log_softmax",
    "logit",
    "logsumexp",
    "maximum",
    "minimum",
    "minmax",
    "mish",
    "moments",
    "mul",
    "multiply",
    "nan_to_num",
    "neg",
    "negative",
    "normalize",
    "onnx",
    "prelu",
    "quantize",
    "quick_gelu",
    "register_backend",
    "relu",
    "relu6",
    "rms_norm",
    "selu",
    "set_num_threads",
    "sigmoid",
    "sign",
    "silu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "sqrt",
    "standardize",
    "sub",
    "subtract",
    "swiglu",
    "tanh",
    "threshold",
    "use_backend",
    "vjp",
]


if not _TYPE_CHECKING:  # a type checker would take every misspelt name for one of this function's

    def __getattr__(name: str) -> object:
        """These wait for their first use, as they are slow to import."""
        late = {"torch": "actkit.torch", "onnx": "actkit.onnx", "image": "actkit.image", "sklearn": "actkit.sklearn"}
        if name not in late:
            raise AttributeError(f"module 'actkit' has no attribute {name!r}")
        return _import_module(late[name])

else:
    from actkit import image, onnx
    from actkit import sklearn as sklearn
    from actkit import torch as torch


def __dir__() -> list[str]:
    return __all__
