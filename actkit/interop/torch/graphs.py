"""Calls that `torch.compile`, `torch.export` or `torch.jit.trace` is recording, where a length may be a symbol.

For `torch.compile`, a call on CPU tensors is one custom operator, which runs the compiled loops. Any other graph may
be saved and run without actkit, or on a GPU, so it gets torch's own functions.
"""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from actkit.backends.array_api import backend as array_api
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.interop.torch import internals as torch_internals
from actkit.ir.formula import Formula
from actkit.schedule.launches import Launch
from actkit.support.lock import LOCK


def is_recording() -> bool:
    return torch_internals.is_compiling() or torch_internals.is_jit_tracing()


def _is_symbol(number: Any) -> bool:
    """`torch.jit.trace` gives a length as a tensor."""
    return isinstance(number, torch.SymInt | torch.Tensor)


def evaluate(task: Task) -> Any:
    """The result from torch's own functions."""
    if not is_recording():
        return array_api.BACKEND.run_task(task)
    recorded = _WithSymbols(task.name, task.formula, task.numbers, task.arrays, task.library)
    return task.packed(recorded.evaluate(task.library.xp, task.arrays))


class _WithSymbols(Task):
    @cached_property
    def scalars(self) -> list[Any]:
        """NumPy would need each length's value, and so fix the graph to it. These steps become a part of the graph."""
        formula = self.formula
        known = [*formula.counts([x.shape for x in self.arrays]), *self.numbers]
        values: list[Any] = [known[index] for index in formula.scalar_inputs]
        if not any(map(_is_symbol, values)):
            return super().scalars
        device = next(x.device for x in self.arrays if isinstance(x, torch.Tensor))
        inputs = [
            value.to(device, dtype)
            if torch.is_tensor(value)
            else torch.scalar_tensor(value, dtype=dtype, device=device)
            for value, dtype in zip(values, (getattr(torch, node.type) for node in formula.scalars.inputs))
        ]
        steps = Task(self.name, Formula.of_program(formula.scalars, 0), (), inputs, self.library)
        return steps.evaluate(self.library.xp, inputs)


def can_hold_compiled(task: Task) -> bool:
    """The operator has no rules for `torch.func` or for subclasses, and holds its numbers as constants."""
    tensors = [x for x in task.arrays if not isinstance(x, np.ndarray)]
    return (
        torch_internals.is_compiling()
        and not (torch_internals.is_exporting() or torch_internals.has_func_transforms())
        and not any(map(_is_symbol, task.numbers))
        and all(x.is_cpu and type(x).__module__.startswith("torch._subclasses") for x in tensors)
    )


class _Held(NamedTuple):
    """All of a call but its tensors."""

    task: Task  # with None for each of those
    backend: BuiltInBackend
    launches: list[Launch]

    def task_with(self, tensors: Sequence[Any]) -> Task:
        return replace(self.task, arrays=self.arrays(tensors))

    def arrays(self, tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        return [next(rest) if x is None else x for x in self.task.arrays]


_held: dict[str, _Held] = {}


def as_one_operator(task: Task, backend: BuiltInBackend) -> Any:
    template = replace(task)
    template.arrays = [x.copy() if isinstance(x, np.ndarray) else None for x in task.arrays]
    template.domain, template.shapes = (), []  # symbols, which would keep their graph alive
    tensors = [x for x in task.arrays if not isinstance(x, np.ndarray)]
    # torch keeps compiled graphs on disk, so the key must mean the same in every process.
    content = task.formula, task.numbers, template.arrays, task.order, [(str(x.dtype), x.ndim) for x in tensors]
    key = f"{task.name} {hashlib.sha256(pickle.dumps(content)).hexdigest()[:32]}"
    with LOCK:
        _held.setdefault(key, _Held(template, backend, []))
        operator = _operator()
    return task.packed(operator(tensors, key))


@cache
def _operator() -> Any:
    operator = torch.library.custom_op("actkit::kernel", _run, mutates_args=(), device_types="cpu")
    operator.register_fake(lambda tensors, key: _empty_results(_held[key].task_with(tensors)))
    return operator


def _empty_results(task: Task) -> list[Any]:
    """The graph is told each result's strides beforehand, so torch chooses them, on real and on fake tensors alike."""
    results = []
    for shape, type in zip(task.shapes, task.dtypes):
        dtype, order = getattr(torch, type), tuple(range(len(shape)))
        # Tuples compare their items before their lengths, and each comparison of a symbol becomes a guard.
        tensors = [x for x in task.arrays if isinstance(x, torch.Tensor) and x.ndim == len(shape)]
        like = [x for x in tensors if x.shape == shape and task.order == "K"]
        if like:
            results.append(torch.empty_like(like[0], dtype=dtype))
        else:
            results.append(
                torch.empty_permuted(shape, order[:: -1 if task.order == "F" else 1], dtype=dtype, device="cpu")
            )
    return results


def _run(tensors: list[torch.Tensor], key: str) -> list[torch.Tensor]:
    held = _held[key]
    task = held.task_with([x.detach() for x in tensors])
    task.outs = tuple(_empty_results(task))
    for launch in held.launches:
        if launch(*task.operands) is not NotImplemented:
            return list(task.outs)
    if held.backend.takes([*task.arrays, *task.outs]):  # type: ignore[attr-defined]
        held.backend.run_task(task)
        held.launches[:] = held.backend.launches(task)
    else:  # an empty tensor has no memory, and a dispatch mode must see each step
        for out, value in zip(task.outs, task.evaluate(task.library.xp, task.arrays)):
            out.copy_(value)
    return list(task.outs)
