"""Whether torch is watching the operations on a tensor, which decides how a call on it may run."""

from typing import Any

import torch

from actkit.interop.torch import internals
from actkit.interop.torch.internals import dispatch_modes, forward_mode, has_func_transforms, is_jit_tracing

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(x: Any, despite_gradient: bool = False, on: str = "is_cpu") -> bool:
    """Whether compiled code may read a tensor: it is no more than its memory, and nothing records its operations.

    `on` names the tensor's attribute that says whether it is on the wanted kind of device.
    """
    try:
        return bool(
            type(x) in PLAIN_TYPES
            and getattr(x, on)
            and not (x.is_nested or x.is_neg())
            and (despite_gradient or not (x.requires_grad and torch.is_grad_enabled()))
            and x.data_ptr()
            and not (is_jit_tracing() or dispatch_modes() or has_func_transforms())
            and (forward_mode._current_level < 0 or not internals.has_tangent(x))
        )
    except RuntimeError:  # it has no memory of its own
        return False


def is_unobserved(x: Any) -> bool:
    """Whether torch's functions on a tensor only compute, so that nothing differentiates or records them."""
    return bool(
        type(x) in PLAIN_TYPES
        and x.layout is torch.strided
        and not (x.is_meta or x.is_nested or (x.requires_grad and torch.is_grad_enabled()))
        and not (torch.compiler.is_compiling() or is_jit_tracing() or dispatch_modes() or has_func_transforms())
        and not internals.may_be_legacy_batched(x)
        and forward_mode._current_level < 0
    )


def has_values(x: Any) -> bool:
    """Whether its values can be read now. They cannot while a graph is recorded, by torch or by CUDA."""
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (x.is_meta or is_captured or dispatch_modes() or internals.is_recording())
