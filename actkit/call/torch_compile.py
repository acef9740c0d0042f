"""What `torch.compile` makes of a call. It is imported only once that is tracing one.

Dynamo cannot follow a kernel's own code, so it is told to put `_call_in_graph` in its graph unread. That is later run
on fake tensors, and backends/torch_graphs.py decides what the call becomes. A graph holds only tensors and constants,
so the kernel, and a method's object, go by their ids.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch

_by_id: WeakValueDictionary[int, Any] = WeakValueDictionary()
_kept: dict[int, Any] = {}  # the objects that can have no weak reference


def traced_call(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo reads this function, and so learns what the call depends on."""
    values = [*args, *keywords.values(), *(args[0] if args and isinstance(args[0], tuple) else ())]
    if not any(isinstance(value, torch.Tensor) for value in values):
        return _call_outside_graph(kernel, args, keywords)
    objects = [kernel, args[0]] if kernel._is_method else [kernel]
    for each in objects:
        _remember(each)
    return _call_in_graph([id(each) for each in objects], args[len(objects) - 1 :], keywords)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(value: Any) -> None:
    """Dynamo calls this at once, on the real object."""
    (_by_id if type(value).__weakrefoffset__ else _kept)[id(value)] = value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_in_graph(ids: list[int], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    kernel, *instance = (_kept[each] if each in _kept else _by_id[each] for each in ids)
    return kernel(*instance, *map(_plain, args), **{name: _plain(value) for name, value in keywords.items()})


def _plain(value: Any) -> Any:
    """A graph has a list class of its own."""
    return [*map(_plain, value)] if isinstance(value, list) else value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside_graph(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kernel(*args, **keywords)
