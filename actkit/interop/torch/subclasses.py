"""Calls on subclasses of torch's tensor that only carry metadata, which run as compiled code.

The whole call goes to the subclass's `__torch_function__` as one function, as `torch.nn.functional.gelu` would. That
wraps the result, and may do whatever else it does for every function. This is right only for a class that treats all
functions alike. One that can single out `torch.exp`, say, or has an `exp` of its own, must see each operation of the
formula, so it gets torch's own functions.
"""

import ast
import inspect
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.overrides import handle_torch_function, has_torch_function

from actkit.backends.task import Task
from actkit.interop.torch import autograd, internals
from actkit.interop.torch.plain_tensors import PLAIN_TYPES
from actkit.schedule.launches import Launch
from actkit.support import dynamo

# These do look at the function, but only to choose the metadata for indexing, copying and the like.
_KNOWN = {("monai.data.meta_tensor", "MetaTensor"), ("torchvision.tv_tensors._tv_tensor", "TVTensor")}
_LIFE_CYCLE = ("new", "init", "init_subclass", "copy", "deepcopy", "reduce", "reduce_ex", "getstate", "setstate")
_DESCRIPTIONS = ("module", "doc", "dict", "weakref", "slots", "annotations", "firstlineno", "static_attributes")
_HARMLESS = {f"__{name}__" for name in (*_LIFE_CYCLE, *_DESCRIPTIONS, "repr", "str", "format", "torch_function")}
_OPERATIONS = frozenset(dir(torch.Tensor)) - _HARMLESS


class SubclassBackend(autograd.AutogradBackend):
    def takes(self, arrays: Sequence[Any]) -> bool:
        kinds = {type(x) for x in arrays if not isinstance(x, np.ndarray)}.difference(PLAIN_TYPES)
        if not kinds or _is_watched() or not all(map(_treats_functions_alike, kinds)):
            return False
        with internals.without_subclasses():
            return bool(self._compiled.takes([*map(_unwrapped, arrays)], despite_gradient=True))

    def run_task(self, task: Task) -> Any:
        """The registry copies the result into an `out`, by the subclass's own assignment."""
        return _as_one_function(self._op(task), *task.numbers, *task.arrays)

    def launches(self, task: Task) -> tuple[Launch, ...]:
        return () if task.outs else (partial(self._launch, self._op(task)),)

    def explain(self, task: Task) -> list[str]:
        with internals.without_subclasses():
            return super().explain(replace(task, arrays=[*map(_unwrapped, task.arrays)], outs=()))

    @dynamo.opaque
    def _launch(self, op: Any, *operands: Any) -> Any:
        try:
            return _as_one_function(op, *operands) if self.takes(operands[op.numbers :]) else NotImplemented
        except ValueError:  # the shapes do not fit, and the checks will say how
            return NotImplemented


backend = cache(SubclassBackend)


def _as_one_function(op: Any, *operands: Any) -> Any:
    def kernel(*given: Any) -> Any:
        if has_torch_function(given):
            return handle_torch_function(kernel, given, *given)
        return op.run(*map(_unwrapped, given))

    return kernel(*operands)


def _unwrapped(x: Any) -> Any:
    return x.as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) and type(x) not in PLAIN_TYPES else x


def _is_watched() -> bool:
    return bool(internals.is_recording() or internals.dispatch_modes() or internals.has_func_transforms())


def _treats_functions_alike(kind: type) -> bool:
    for base in kind.__mro__:
        if base in torch.nn.Parameter.__mro__ or (base.__module__, base.__name__) in _KNOWN:
            continue
        if not _OPERATIONS.isdisjoint(own := vars(base)):
            return False
        if (override := own.get("__torch_function__", internals.NO_OVERRIDE)) is not internals.NO_OVERRIDE:
            code = getattr(getattr(override, "__func__", None), "__code__", None)
            if not isinstance(override, classmethod) or code is None or not _only_calls_function(code):
                return False
    return True


@lru_cache(256)
def _only_calls_function(code: CodeType) -> bool:
    """Whether a `__torch_function__` does nothing with its `func` but call it, or hand it to its base class's."""
    try:
        nodes = [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code))))]
    except (OSError, SyntaxError):
        return False
    if code.co_argcount < 2 or getattr(nodes[1], "name", None) != code.co_name:
        return False
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    allowed = {call.func for call in calls}
    allowed.update(arg for call in calls if ast.unparse(call.func) == "super().__torch_function__" for arg in call.args)
    return all(node in allowed for node in nodes if isinstance(node, ast.Name) and node.id == code.co_varnames[1])
