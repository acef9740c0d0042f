"""The backend for torch's tensors: compiled code where that can run, and otherwise torch's own functions."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from actkit.backends import overflow, registry
from actkit.backends.array_api.backend import ArrayApiBackend
from actkit.backends.array_api.lowering import Lowering
from actkit.backends.protocol import BuiltInBackend
from actkit.interop.torch import autograd, internals, subclasses
from actkit.interop.torch.lowering import Observed, Unobserved
from actkit.interop.torch.plain_tensors import has_values, is_unobserved
from actkit.support.imports import late_import


class TorchBackend(ArrayApiBackend):
    def choose(self, arrays: Sequence[Any], forced: str | None) -> BuiltInBackend | None:
        compiled = compiled_backend(arrays, forced)
        if compiled and compiled.takes(arrays):
            return compiled  # type: ignore[no-any-return]
        if compiled and compiled.takes(arrays, despite_gradient=True):
            return autograd.backend(compiled.name, compiled)
        if compiled and (wrapping := subclasses.backend(compiled.name, compiled)).takes(arrays):
            return wrapping
        # Under torch.compile and torch.func, a CUDA tensor takes torch's functions even though "cupy" is forced.
        if forced == "numpy" or (forced == "cupy" and not any(getattr(x, "is_cuda", False) for x in arrays)):
            return None
        if autograd.needs_gradient(arrays) or autograd.is_transformed(arrays) or internals.is_recording():
            return autograd.backend(self.name, compiled)
        return self

    def lowering(self, xp: Any, arrays: Sequence[Any]) -> Lowering:
        device = arrays[0].device if arrays else None
        return Unobserved.shared(xp, device) if arrays and all(map(is_unobserved, arrays)) else Observed(xp, device)


def compiled_backend(arrays: Sequence[Any], forced: str | None) -> Any:
    """The backend for tensors that are no more than their memory, or None if they too must take torch's functions."""
    if forced == "array-api" or not registry.has_llvm():
        return None
    if forced == "cupy":
        return late_import("actkit.interop.torch.cuda").BACKEND
    if not forced and any(getattr(x, "is_cuda", False) for x in arrays):
        return backend if (backend := _for_cuda()) and backend.works else None
    return late_import("actkit.interop.torch.cpu").BACKEND


@cache
def _for_cuda() -> Any:
    try:
        return None if torch.version.hip or not find_spec("cupy") else late_import("actkit.interop.torch.cuda").BACKEND
    except ImportError as error:
        registry.warn_of_slower_path("CuPy", error, "CUDA tensors")
        return None


def _check_overflow(name: str, y: Any) -> Any:
    """Where the result has no values yet, the check becomes a part of torch's graph."""
    whole = internals.unwrapped(y)  # under `vmap`, the whole batch
    if has_values(whole):
        overflow.check_values(name, whole)
    elif internals.assert_in_graph and not (internals.is_jit_tracing() or internals.is_for_onnx()):
        internals.assert_in_graph(~overflow.at_limit(whole).any(), overflow.message(name, y))
    else:  # These graphs drop assertions, but they do refuse an index that is out of range.
        index = overflow.at_limit(y).any().long().reshape(1)
        return y + y.new_zeros(1).index_select(0, index).reshape(())
    return y


BACKEND = TorchBackend()
overflow.CHECKS["torch"] = _check_overflow
