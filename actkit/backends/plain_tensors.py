"""Which of torch's tensors a kernel may read as raw memory. This is imported only once a tensor has been seen."""

from typing import Any

import torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_C, _forward_ad = torch._C, torch.autograd.forward_ad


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
            and not (_C._is_tracing() or _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active())
            and (_forward_ad._current_level < 0 or _forward_ad.unpack_dual(x)[1] is None)
        )
    except (RuntimeError, AttributeError):  # it has no memory of its own, or this torch cannot be asked
        return False
