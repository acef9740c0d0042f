"""The private names of torch, each with a fallback. Those that the lower layers need are in support/dynamo.py.

Where torch has no public way to ask whether something is watching the operations, the fallback answers that something
is. Calls then run on torch's own functions, which is slower and always right.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from actkit.support import dynamo


def _find(path: str, fallback: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


def _allocator(device: str) -> Any:
    """That of torch.compile's own kernels. The public one takes longer than a small call runs."""

    def public(shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return _find(f"_C._dynamo.guards._empty_strided_{device}", public)


empty_strided, empty_strided_cuda = _allocator("cpu"), _allocator("cuda")
cuda_stream = _find("_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
has_func_transforms: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
# Whether a tensor is a cotangent under `is_grads_batched=True`, or a tangent under `vectorize=True`.
may_be_legacy_batched: Callable[[Any], bool] = _find("_C._functorch.is_legacy_batchedtensor", lambda x: True)
# Before torch 2.7, only an export set the flag that `is_compiling` reads.
is_exporting: Callable[[], bool] = _find("compiler.is_exporting", torch.compiler.is_compiling)
# Its `_current_level` is negative outside forward-mode AD. A function to read that would slow each small call.
forward_mode: Any = forward_ad if hasattr(forward_ad, "_current_level") else SimpleNamespace(_current_level=0)
without_subclasses = _find("_C.DisableTorchFunctionSubclass", nullcontext)  # it only saves the time of their overrides
NO_OVERRIDE = torch.nn.Parameter.__torch_function__
assert_in_graph = _find("_assert_async", None)
_is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor", lambda x: False)
_transforms = _find("_C._functorch.get_interpreter_stack", lambda: None)
_SINCE_2_12 = bool(torch.__version__ >= "2.12")
is_compiling: Callable[[], bool] = torch.compiler.is_compiling if _SINCE_2_12 else dynamo.torch_is_compiling


def is_recording() -> bool:
    """Whether `torch.compile`, `torch.export` or `torch.jit.trace` is making a graph."""
    return is_compiling() or is_jit_tracing()


def is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_stand_in(x: Any) -> bool:
    """Whether it is one of the fake or functional tensors that `torch.compile` traces with, and no user's subclass."""
    return bool(type(x).__module__.startswith("torch._subclasses"))


def unwrapped(x: Any) -> Any:
    """The tensor beneath the wrappers of `torch.func`."""
    return unwrapped(_find("_C._functorch.get_unwrapped", None)(x)) if _is_wrapped(x) else x


def as_handle(value: Any) -> Any:
    """An object as an argument of an `assume_constant_result` function. Before torch 2.12, it takes only constants."""
    return value if _SINCE_2_12 else id(value)


def from_handle(handle: Any) -> Any:
    """Dynamo's `id` is that of an object which it holds while it reads the code."""
    return handle if _SINCE_2_12 else ctypes.cast(handle, ctypes.py_object).value


def is_functionalizing() -> bool:
    """The fallback is False, and torch then raises its own error for an `autograd.Function`."""
    try:
        return any(each.key().name == "Functionalize" for each in _transforms() or ())
    except AttributeError:
        return False


def has_tangent(x: Any) -> bool:
    try:
        return forward_ad.unpack_dual(x)[1] is not None
    except RuntimeError:  # it is legacy batched, and so is itself a tangent
        return False


def may_be_view(x: Any) -> bool:
    return getattr(x, "_base", x) is not None


def apply_without_transforms(function: Any) -> Any:
    """`Function.apply` first sees to `torch.func`, which takes longer than a small call runs."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def add_dynamo_guard(holds: Callable[[Any], bool], description: str) -> None:
    """Add a guard to the graph that Dynamo is making. This and `may_have_changed` raise where their names differ."""
    from torch._C._dynamo.guards import RootGuardManager
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    add = RootGuardManager.add_lambda_guard

    def install(builder: Any, _: Any) -> None:
        try:
            add(builder.guard_manager.root, holds, [description], None)
        except TypeError:  # an older torch takes no stack
            add(builder.guard_manager.root, holds, [description])

    install_guard(GlobalStateSource().make_guard(install))


def may_have_changed(objects: list[Any], keys: list[Any]) -> bool:
    """Whether the code that Dynamo has read changes these containers or attributes. It does so only after the graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    assigned = {name for names in effects.store_attr_mutations.values() for name in names}
    containers = [effects[each] for each in objects if type(each) in (list, dict, set) and each in effects]
    return any(type(key) is str and key in assigned for key in keys) or any(map(effects.is_modified, containers))
