"""The NumPy backend, on the memory of torch's CPU tensors. It is imported only once a tensor has been seen."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from actkit.backends import cpu, memory
from actkit.backends.libraries import LAYOUTS, NUMPY
from actkit.backends.protocol import Call, Task, task_of
from actkit.graph import types

# Compiled code takes its types from the graph, so bfloat16 can pass as 16-bit words, with no need for ml_dtypes.
_STORAGE = {
    getattr(torch, name): np.dtype(name.replace("bfloat", "uint")).str for name in types.BITS if hasattr(torch, name)
}


def is_plain(x: Any) -> bool:
    """Whether a tensor is no more than its memory, and nothing is recording the operations on it."""
    try:
        return bool(
            type(x) in LAYOUTS
            and x.is_cpu
            and not (x.is_nested or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()))
            and x.data_ptr()
            and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())
            and not torch._C._are_functorch_transforms_active()
            and (torch.autograd.forward_ad._current_level < 0 or torch.autograd.forward_ad.unpack_dual(x)[1] is None)
        )
    except (RuntimeError, AttributeError):  # it has no memory of its own, or this torch cannot be asked
        return False


def _layout(x: Any) -> Any:
    return (type(x), x.shape, x.stride(), x.dtype) if is_plain(x) else object()


LAYOUTS.update({torch.Tensor: _layout, torch.nn.Parameter: _layout})


def _view(x: Any) -> Any:
    """Unlike `x.numpy()`, this leaves the tensor free to be resized."""
    if isinstance(x, np.ndarray):
        return x
    size = x.element_size()
    interface = {
        "data": (x.data_ptr(), False),
        "shape": x.shape,
        "strides": tuple([step * size for step in x.stride()]),
        "typestr": _STORAGE[x.dtype],
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))


class TensorBackend:
    name = "numpy"

    def takes(self, arrays: Any) -> bool:
        return all(isinstance(x, np.ndarray) or is_plain(x) for x in arrays) and cpu.BACKEND.name == self.name

    def run(self, call: Call) -> Any:
        task = task_of(call)
        allocators = _allocators(task)
        outs = task.outs or [new() for new in allocators]
        viewed = _viewed(task, outs)
        if any(memory.may_overlap(a, b) for a, b in combinations(viewed.outs, 2)):
            raise ValueError(memory.OUTS_OVERLAP)
        _mark_changed(task.outs)
        cpu.BACKEND.run(Call(viewed))
        if viewed.replay:
            task.replay = partial(_replay, viewed.replay, allocators, len(outs), task.formula.is_tuple)
        return task.packed(outs)

    def explain(self, call: Call) -> str:
        task = task_of(call)
        viewed = _viewed(task, task.outs or [new() for new in _allocators(task)])
        return str(cpu.BACKEND.explain(Call(viewed)))  # type: ignore[attr-defined]


def _viewed(task: Task, outs: Any) -> Task:
    return replace(task, library=NUMPY, arrays=[*map(_view, task.arrays)], outs=(*map(_view, outs),))


def _allocators(task: Task) -> list[Callable[[], Any]]:
    if task.outs:
        return []
    strides, step = [0] * len(task.shape), 1
    for axis in memory.axis_order(task.shape, task.order, [*map(_view, task.arrays)])[::-1]:
        strides[axis], step = step, step * task.shape[axis]
    dtypes = [getattr(torch, node.type) for node in task.program.outputs]
    return [partial(torch.empty_strided, task.shape, strides, dtype=dtype, device="cpu") for dtype in dtypes]


def _mark_changed(tensors: Any) -> None:
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


def _replay(launch: Any, allocators: list[Callable[[], Any]], count: int, is_tuple: bool, *arrays: Any) -> Any:
    if allocators:
        arrays += (*[new() for new in allocators],)
    else:
        _mark_changed(arrays[-count:])
    if launch(*map(_view, arrays)) is NotImplemented:
        return NotImplemented
    return arrays[-count:] if is_tuple else arrays[-1]


BACKEND = TensorBackend()
