"""Calls on torch tensors that are being differentiated or recorded. It is imported only once a tensor has been seen.

A call is one node of autograd's graph. That node saves the inputs, and its backward pass is another formula, which
runs as the first did: compiled for plain CPU tensors, and with torch's functions for the rest. It is recorded in turn
if need be, which gives derivatives of any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from actkit.backends import array_api, dynamo, torch_graphs
from actkit.backends.libraries import Library
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Launch, Task
from actkit.graph import types
from actkit.graph.adjoint import Derivative, backward_of, tangents_of
from actkit.graph.formula import Formula
from actkit.graph.program import laid_out
from actkit.graph.recording import unit_axes

_functorch, _forward_ad = torch._C._functorch, torch.autograd.forward_ad


def choose(arrays: Sequence[Any], compiled: Any) -> BuiltInBackend:
    """`compiled` is the backend for plain CPU tensors, or None if it is not to be used."""
    if compiled and compiled.takes(arrays):
        return compiled  # type: ignore[no-any-return]
    if compiled and compiled.takes(arrays, despite_gradient=True):
        return _Recording.of("numpy", compiled)
    if _needs_gradient(arrays) or _is_transformed(arrays) or torch_graphs.is_recording():
        return _Recording.of("array-api", compiled)
    return array_api.BACKEND


def _needs_gradient(arrays: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in arrays])


def _is_transformed(arrays: Sequence[Any]) -> bool:
    """By `torch.func` or forward-mode AD. torch has no public way to ask about the first."""
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    return bool(_functorch.get_interpreter_stack()) or any(_forward_ad.unpack_dual(x)[1] is not None for x in tensors)


def _takes_no_functions() -> bool:
    """Whether the graph that is being made cannot hold an `autograd.Function`."""
    transforms = [each.key() for each in _functorch.get_interpreter_stack() or ()]
    return (
        torch.jit.is_tracing() or torch.compiler.is_exporting() or _functorch.TransformType.Functionalize in transforms
    )


class _Recording(BuiltInBackend):
    _made: dict[tuple[str, Any], _Recording] = {}  # noqa: RUF012

    def __init__(self, name: str, compiled: Any) -> None:
        self.name, self.reuses_launches, self._compiled = name, name == "numpy", compiled

    @classmethod
    def of(cls, name: str, compiled: Any) -> _Recording:
        return cls._made.get((name, compiled)) or cls._made.setdefault((name, compiled), cls(name, compiled))

    def prepare(self, task: Task) -> Launch:
        if task.outs:  # the checks have made sure that no gradient is needed
            return lambda *operands: torch_graphs.evaluate(task.with_operands(operands))
        return self._step(task).run

    def run_task(self, task: Task) -> Any:
        return self.prepare(task)(*task.operands)

    def launches(self, task: Task) -> tuple[Launch, ...]:
        """The plain ones too, so that calls with and without gradients share a binding."""
        return (*self._compiled.launches(task), self._step(task).launch) if self.reuses_launches else ()

    def explain(self, task: Task) -> list[str]:
        with torch.no_grad():
            return self._compiled.explain(task) if self.reuses_launches else []

    def _step(self, task: Task) -> _Step:
        steps, key = task.formula.derivatives, (task.name, *self._key(task))
        if key not in steps:
            steps[key] = _Step(task.name, task.formula, len(task.numbers), task.library, task.order, self._compiled)
        step: _Step = steps[key]
        return step


class _Step:
    """One formula, on operands of fixed types and ranks."""

    def __init__(self, name: str, formula: Formula, numbers: int, library: Library, order: str, compiled: Any) -> None:
        self.name, self.formula, self.numbers, self.library, self.order = name, formula, numbers, library, order
        self.differentiable = tuple(at for at, node in enumerate(formula.program.outputs) if node.type in types.FLOATS)
        self._compiled, self._launches, self._derived = compiled, tuple[Launch, ...](), dict[Any, _Derived]()

    @dynamo.opaque
    def launch(self, *operands: Any) -> Any:
        """For a binding, once the plain launches have declined."""
        arrays = operands[self.numbers :]
        if _needs_gradient(arrays) and self._compiled.takes(arrays, True):
            try:
                return _Reversible.apply(self, *operands)
            except ValueError:  # the shapes do not fit, and the checks will say how
                pass
        return NotImplemented

    def run(self, *operands: Any) -> Any:
        """Compute the result, and record that wherever torch is listening."""
        for launch in self._launches:
            if (result := launch(*operands)) is not NotImplemented:
                return result
        if not _takes_no_functions():
            if _is_transformed(operands):
                return _Transformable.apply(self, *operands)
            if _needs_gradient(operands):
                return _Reversible.apply(self, *operands)
        return self.compute(operands)

    def compute(self, operands: Sequence[Any]) -> Any:
        for launch in self._launches:
            if (result := launch(*operands)) is not NotImplemented:
                return result
        numbers, arrays = operands[: self.numbers], operands[self.numbers :]
        task = Task(self.name, self.formula, numbers, arrays, self.library, order=self.order)
        if self._compiled and self._compiled.takes(arrays):
            result = self._compiled.run_task(task)
            self._launches = self._compiled.launches(task)
            return result
        if self._compiled and torch_graphs.can_hold_compiled(task):
            return torch_graphs.as_one_operator(task, self._compiled)
        # autograd would forbid writing to a result that is a view.
        return task.packed([y if y._base is None else y.clone() for y in task.unpacked(torch_graphs.evaluate(task))])

    def backward(self, units: Any, needs: tuple[bool, ...], seeded: tuple[int, ...], reads_all: bool) -> _Derived:
        """`needs` is autograd's, whose first item is for the step itself."""
        if (found := self._derived.get(key := (units, needs, seeded, reads_all))) is None:
            wanted = tuple(at for at, is_needed in enumerate(needs[1 + self.numbers :]) if is_needed)
            found = self._derive(key, backward_of(self.formula, units, wanted, seeded, reads_all))
        return found

    def tangents(self, units: Any, seeded: tuple[int, ...]) -> _Derived:
        return self._derived.get((units, seeded)) or self._derive(
            (units, seeded), tangents_of(self.formula, units, seeded)
        )

    def _derive(self, key: Any, derivative: Derivative) -> _Derived:
        step = _Step(f"vjp({self.name})", derivative.formula, self.numbers, self.library, "K", self._compiled)
        return self._derived.setdefault(key, _Derived(step, derivative.reads, derivative.makes))


class _Derived(NamedTuple):
    step: _Step
    reads: list[int]
    makes: list[int]


def _units(arrays: Sequence[Any]) -> tuple[tuple[bool, ...], ...]:
    return tuple([unit_axes(x) if 1 in x.shape else (False,) * x.ndim for x in arrays])


def _save(ctx: Any, arrays: Sequence[Any]) -> list[Any]:
    """Gives the tensors among them. A NumPy parameter is copied, as autograd would not notice a write to it."""
    tensors = [x for x in arrays if not isinstance(x, np.ndarray)]
    has_others = len(tensors) < len(arrays)
    ctx.others = [(at, x.copy()) for at, x in enumerate(arrays) if isinstance(x, np.ndarray)] if has_others else ()
    ctx.save_for_backward(*tensors)
    return tensors


def _saved(ctx: Any) -> list[Any]:
    arrays = list(ctx.saved_tensors)
    for at, array in ctx.others:
        arrays.insert(at, array)
    return arrays


def _gradients(ctx: Any, derived: _Derived | None, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """`derived` is None if it depends on which of the cotangents are given."""
    step: _Step = ctx.step
    gradients = [None] * len(ctx.needs_input_grad)
    seeded = tuple([at for at in step.differentiable if cotangents[at] is not None])
    derived = derived or step.backward(ctx.units, ctx.needs_input_grad, seeded, True)
    if seeded and derived.makes:
        if step.formula.is_elementwise:
            seeds = [cotangents[at] for at in seeded]
        else:
            seeds = [laid_out(cotangents[at], step.formula.results[at].axes) for at in seeded]
        for at, gradient in zip(derived.makes, derived.step.run(*ctx.numbers, *_saved(ctx), *seeds)):
            gradients[1 + step.numbers + at] = gradient
    return tuple(gradients)


class _Reversible(torch.autograd.Function):  # type: ignore[misc]
    """For autograd alone. It saves only what the wanted gradients read, and is much quicker to call than the other."""

    @staticmethod
    def forward(ctx: Any, step: _Step, *operands: Any) -> Any:
        result, arrays = step.compute(operands), operands[step.numbers :]
        ctx.step, ctx.numbers, ctx.units, ctx.derived = step, operands[: step.numbers], _units(arrays), None
        if step.formula.is_tuple:
            ctx.set_materialize_grads(False)
        else:
            ctx.derived = step.backward(ctx.units, ctx.needs_input_grad, step.differentiable, False)
            arrays = tuple([arrays[at] for at in ctx.derived.reads])
        _save(ctx, arrays)
        return result

    @staticmethod
    @dynamo.opaque
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return _gradients(ctx, ctx.derived, cotangents)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """For `torch.func` and forward-mode AD."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: _Step, *operands: Any) -> Any:
        return step.compute(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        step, *operands = inputs
        arrays = operands[step.numbers :]
        ctx.step, ctx.numbers, ctx.units = step, operands[: step.numbers], _units(arrays)
        ctx.forms = [(y.shape, y.dtype, y.device) for y in (output if step.formula.is_tuple else [output])]
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*_save(ctx, arrays))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return _gradients(ctx, None, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        step: _Step = ctx.step
        seeds = {at: each for at, each in enumerate(tangents[step.numbers :]) if each is not None}
        derived = step.tangents(ctx.units, tuple(seeds))
        found = derived.step.run(*ctx.numbers, *_saved(ctx), *seeds.values()) if derived.makes else ()
        made, results = dict(zip(derived.makes, found)), list[Any]()
        for at, (shape, dtype, device) in enumerate(ctx.forms):
            zero = torch.zeros(shape, dtype=dtype, device=device) if dtype.is_floating_point else None
            results.append(made[at].expand(shape).contiguous() if at in made else zero)
        return tuple(results) if step.formula.is_tuple else results[0]
