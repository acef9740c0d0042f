"""Which of torch's tensors a kernel may read as raw memory. This is imported only once a tensor has been seen."""

from typing import Any

import torch

from actkit.interop.torch.internals import (
    dispatch_modes,
    forward_mode,
    has_func_transforms,
    has_tangent,
    is_jit_tracing,
)

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(x: Any, despite_gradient: bool = False, on: str = "is_cpu") -> bool:
    """Whether a tensor is no more than its memory, and nothing is recording the operations on it.

    `on` names the tensor's attribute that says whether it is on the wanted kind of device.
    """
    try:
        return bool(
            type(x) in _PLAIN_TYPES
            and getattr(x, on)
            and not (x.is_nested or x.is_neg())
            and (despite_gradient or not (x.requires_grad and torch.is_grad_enabled()))
            and x.data_ptr()
            and not (is_jit_tracing() or dispatch_modes() or has_func_transforms())
            and (forward_mode._current_level < 0 or not has_tangent(x))
        )
    except RuntimeError:  # it has no memory of its own
        return False
