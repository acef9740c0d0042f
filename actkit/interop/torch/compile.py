"""What `torch.compile` makes of a call. It is imported only once that is tracing one.

Dynamo cannot follow a kernel's own code, so it is told to put `_call_in_graph` in its graph unread. That is later run
on fake tensors, and autograd.py decides what the call becomes. A graph holds only tensors and constants,
so the kernel, and a method's object, go by their ids.
"""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from actkit.interop.torch.guards import add_guards, outline
from actkit.interop.torch.internals import as_handle, from_handle

if torch.__version__ < "2.7":  # its Dynamo cannot read a method kernel, nor the types of the custom operator
    raise RuntimeError("actkit needs torch 2.7 or later under torch.compile, and 2.11 for a strict export")

_by_id: WeakValueDictionary[int, Any] = WeakValueDictionary()
_kept: dict[int, Any] = {}  # the objects that can have no weak reference


def traced_call(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo reads this function, and so learns what the call depends on."""
    values = [*args, *keywords.values(), *(args[0] if args and isinstance(args[0], tuple) else ())]
    if not any(isinstance(value, torch.Tensor) for value in values) or any(_is_lost(kernel, each) for each in values):
        return _call_outside_graph(kernel, args, keywords)
    objects = [kernel, args[0]] if kernel._is_method else [kernel]
    for each in objects:
        _remember(as_handle(each))
    ids, rest = [id(each) for each in objects], args[len(objects) - 1 :]
    outlines = tuple([outline(each) for each in rest]), tuple([(name, outline(x)) for name, x in keywords.items()])
    if not kernel._definition.built_in and not _is_guarded(ids, *outlines):
        return _call_outside_graph(kernel, args, keywords)
    args = rest
    scalars = [at for at, value in [*enumerate(args), *keywords.items()] if _is_numpy_scalar(value)]
    return _call_in_graph(ids, args, keywords, scalars)


def _is_numpy_scalar(value: Any) -> bool:
    """Dynamo takes one for a 0-d array, and its graph holds that as a tensor."""
    return isinstance(value, np.ndarray) and value.ndim == 0


def _is_lost(kernel: Any, value: Any) -> bool:
    """Whether a tensor cannot stand for a NumPy scalar: in a list, as an axis, or where a formula may test its type."""
    if isinstance(value, (list, tuple)):  # an older Dynamo cannot read a union
        return any(_is_numpy_scalar(item) or _is_lost(kernel, item) for item in value)
    return _is_numpy_scalar(value) and not (kernel._definition.built_in and torch.as_tensor(value).is_floating_point())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(handle: Any) -> None:
    """Dynamo calls this at once, on the real object."""
    value = from_handle(handle)
    (_by_id if type(value).__weakrefoffset__ else _kept)[id(value)] = value


def _objects(ids: list[int]) -> list[Any]:
    return [_kept[each] if each in _kept else _by_id[each] for each in ids]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_guarded(ids: list[int], args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> bool:
    kernel, *instance = _objects(ids)
    return add_guards(kernel, instance, args, keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_in_graph(ids: list[int], args: tuple[Any, ...], keywords: dict[str, Any], scalars: list[int | str]) -> Any:
    """`scalars` has the positions and names of the tensors that stand for NumPy's floats."""
    kernel, *instance = _objects(ids)

    def restored(place: int | str, value: Any) -> Any:
        return _as_number(value) if place in scalars else _plain(value)

    args = tuple(restored(at, value) for at, value in enumerate(args))
    return kernel(*instance, *args, **{name: restored(name, value) for name, value in keywords.items()})


def _as_number(tensor: Any) -> Any:
    """A number must not widen the result, as a tensor would. A fake one has no value, so it is marked instead."""
    if type(tensor) is torch.Tensor:
        return tensor.numpy()[()]
    marked = tensor.detach()
    marked.weak_type = True  # as JAX marks a number that it traces
    return marked


def _plain(value: Any) -> Any:
    """A graph has a list class of its own."""
    return [*map(_plain, value)] if isinstance(value, list) else value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside_graph(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return kernel(*args, **keywords)
