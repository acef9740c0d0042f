"""The custom operator that a call on CPU tensors becomes under `torch.compile`. It runs the compiled loops.

Any other graph, such as an exported one, may be saved and run without actkit, or on a GPU, so it gets torch's own
functions instead.
"""

import hashlib
import pickle
from functools import cache
from typing import Any

import numpy as np
import torch

from actkit.backends import overflow, registry
from actkit.backends.task import Closure, Task
from actkit.interop.torch import internals
from actkit.interop.torch.lowering import is_symbol
from actkit.schedule.launches import LaunchCache
from actkit.support.lock import LOCK

# By the operator's `key`. torch does not say when it drops a graph, so none can be forgotten.
_calls: dict[str, tuple[Closure, Any]] = {}
_launches: dict[str, LaunchCache] = {}


def can_be_one_operator(task: Task) -> bool:
    """The operator has no rules for `torch.func` or for subclasses, and holds its numbers as constants."""
    return (
        internals.is_compiling()
        and not (internals.is_exporting() or internals.has_func_transforms())
        and not any(map(is_symbol, task.numbers))
        and all(isinstance(x, np.ndarray) or (x.is_cpu and internals.is_stand_in(x)) for x in task.arrays)
    )


def as_one_operator(task: Task, backend: Any) -> Any:
    closure, tensors = task.closure(), [x for x in task.arrays if not isinstance(x, np.ndarray)]
    # torch keeps compiled graphs on disk, so the key must mean the same in every process.
    content = closure._replace(library=None), [(str(x.dtype), x.ndim) for x in tensors]  # type: ignore[arg-type]
    key = f"{task.name} {hashlib.sha256(pickle.dumps(content)).hexdigest()[:32]}"
    with LOCK:
        _calls.setdefault(key, (closure, backend))
        operator = _operator()
    return task.packed(operator(tensors, key))


@cache
def _operator() -> Any:
    operator = torch.library.custom_op("actkit::kernel", _run, mutates_args=(), device_types="cpu")
    operator.register_fake(lambda tensors, key: _empty_results(_calls[key][0].task(tensors)))
    return operator


def _empty_results(task: Task) -> list[Any]:
    """The graph is told each result's strides beforehand, so torch chooses them, on real and on fake tensors alike."""
    results = []
    for shape, type in zip(task.shapes, task.dtypes):
        dtype, order = getattr(torch, type), tuple(range(len(shape)))[:: -1 if task.order == "F" else 1]
        # Tuples compare their items before their lengths, and each comparison of a symbol becomes a guard.
        tensors = [x for x in task.arrays if isinstance(x, torch.Tensor) and x.ndim == len(shape)]
        if like := [x for x in tensors if x.shape == shape and task.order == "K"]:
            results.append(torch.empty_like(like[0], dtype=dtype))
        else:
            results.append(torch.empty_permuted(shape, order, dtype=dtype, device="cpu"))
    return results


def _run(tensors: list[torch.Tensor], key: str) -> list[torch.Tensor]:
    closure, backend = _calls[key]
    task = closure.task([x.detach() for x in tensors])
    task.outs = tuple(_empty_results(task))
    if key not in _launches or _launches[key].run(task.operands) is NotImplemented:
        if backend.takes([*task.arrays, *task.outs]):
            backend.run_task(task)
            _launches[key] = backend.launch_cache(task)
        else:  # an empty tensor has no memory, and a dispatch mode must see each operation
            for out, value in zip(task.outs, registry.evaluate(task, task.library.xp, task.arrays)):
                out.copy_(value)
    # The graph asserts this too, but a failed assertion in one of Inductor's parallel regions would end the process.
    for at in task.may_overflow:
        overflow.check_values(task.name, task.outs[at])
    return list(task.outs)
