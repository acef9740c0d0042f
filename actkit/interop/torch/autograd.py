"""Calls on torch tensors that are being differentiated or recorded. It is imported only once a tensor has been seen.

A call is one node of autograd's graph. That node saves the inputs, and its backward pass is another formula, which
runs as the first did: compiled for plain tensors, and with torch's functions for the rest. It is recorded in turn
if need be, which gives derivatives of any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from actkit.autodiff.adjoint import Derivative, UnitAxes, backward_of, tangents_of
from actkit.backends.array_api import backend as array_api
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.interop.torch import graphs as torch_graphs
from actkit.interop.torch import internals as torch_internals
from actkit.ir.formula import Formula
from actkit.ir.program import laid_out
from actkit.schedule.launches import Launch
from actkit.support import dynamo
from actkit.support.libraries import Library
from actkit.trace.context import unit_axes


def choose(arrays: Sequence[Any], compiled: Any) -> BuiltInBackend:
    """`compiled` is the backend for plain tensors on their device, or None if it is not to be used."""
    if compiled and compiled.takes(arrays):
        return compiled  # type: ignore[no-any-return]
    if compiled and compiled.takes(arrays, despite_gradient=True):
        return _Recording.of(compiled.name, compiled)
    if _needs_gradient(arrays) or _is_transformed(arrays) or torch_graphs.is_recording():
        return _Recording.of("array-api", compiled)
    return array_api.BACKEND


def _needs_gradient(arrays: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in arrays])


def _is_transformed(arrays: Sequence[Any]) -> bool:
    """By `torch.func` or forward-mode AD."""
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    return torch_internals.has_func_transforms() or any(map(torch_internals.has_tangent, tensors))


def _takes_no_functions() -> bool:
    """Whether the graph that is being made cannot hold an `autograd.Function`."""
    return torch.jit.is_tracing() or torch_internals.is_exporting() or torch_internals.is_functionalizing()


class _Recording(BuiltInBackend):
    _made: dict[tuple[str, Any], _Recording] = {}  # noqa: RUF012

    def __init__(self, name: str, compiled: Any) -> None:
        self.name, self.reuses_launches, self._compiled = name, name != "array-api", compiled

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
    """One formula, on operands of fixed types and ranks. Its loops are written out: a small call feels each frame."""

    def __init__(self, name: str, formula: Formula, numbers: int, library: Library, order: str, compiled: Any) -> None:
        self.name, self.formula, self.numbers, self.library, self.order = name, formula, numbers, library, order
        self.differentiable = tuple(at for at, node in enumerate(formula.program.outputs) if node.type.is_float)
        self.launches: tuple[Launch, ...] = ()  # the compiled ones, which decline whatever torch must record
        self._compiled, self._derived = compiled, dict[Any, _Derived]()

    @dynamo.opaque
    def launch(self, *operands: Any) -> Any:
        """For a binding, once the plain launches have declined."""
        is_needed = False
        for x in operands:
            if isinstance(x, torch.Tensor):
                if not self._compiled.is_plain(x, True):
                    return NotImplemented
                is_needed = is_needed or x.requires_grad
        try:
            return _record_plain(self, *operands) if is_needed and torch.is_grad_enabled() else NotImplemented
        except ValueError:  # the shapes do not fit, and the checks will say how
            return NotImplemented

    def run(self, *operands: Any) -> Any:
        """Compute the result, and record that wherever torch is listening."""
        for launch in self.launches:
            if (result := launch(*operands)) is not NotImplemented:
                return result
        if not _takes_no_functions():
            if _is_transformed(operands):
                return _Transformable.apply(self, *operands)
            if _needs_gradient(operands):
                return _Reversible.apply(self, *operands)
        return self.compute(operands)

    def compute(self, operands: Sequence[Any]) -> Any:
        numbers, arrays = operands[: self.numbers], operands[self.numbers :]
        task = Task(self.name, self.formula, numbers, arrays, self.library, order=self.order)
        if self._compiled and self._compiled.takes(arrays):
            result = self._compiled.run_task(task)
            self.launches = self._compiled.launches(task)
            return result
        if self._compiled and torch_graphs.can_hold_compiled(task):
            return torch_graphs.as_one_operator(task, self._compiled)
        results = task.unpacked(torch_graphs.evaluate(task))
        # autograd would forbid writing to a result that is a view.
        return task.packed([y.clone() if torch_internals.may_be_view(y) else y for y in results])

    def units(self, operands: Sequence[Any]) -> tuple[UnitAxes, ...]:
        return tuple([unit_axes(x) for x in operands[self.numbers :]])

    def backward(
        self, operands: Sequence[Any], needs: tuple[bool, ...], seeded: tuple[int, ...], reads_all: bool
    ) -> _Derived:
        """`needs` is autograd's, whose first item is for the step itself."""
        units = None  # for the usual call, in which no axis has a length of 1
        for x in operands[self.numbers :]:
            if 1 in x.shape:
                units = self.units(operands)
                break
        if (found := self._derived.get(key := (units, needs, seeded, reads_all))) is None:
            wanted = tuple(at for at, is_needed in enumerate(needs[1 + self.numbers :]) if is_needed)
            derivative = backward_of(self.formula, self.units(operands), wanted, seeded, reads_all)
            found = self._derived.setdefault(key, self._derive(derivative, operands))
        return found

    def tangents(self, operands: Sequence[Any], seeded: tuple[int, ...]) -> _Derived:
        if (key := (self.units(operands), seeded)) not in self._derived:
            self._derived[key] = self._derive(tangents_of(self.formula, *key), operands)
        return self._derived[key]

    def _derive(self, derivative: Derivative, operands: Sequence[Any]) -> _Derived:
        step = _Step(f"vjp({self.name})", derivative.formula, self.numbers, self.library, "K", self._compiled)
        reads = [*range(self.numbers), *(self.numbers + at for at in derivative.reads)]
        return _Derived(step, _Saver(operands, reads), derivative.makes)


class _Saver:
    """Keeps some of a call's operands for its derivatives."""

    def __init__(self, example: Sequence[Any], reads: Sequence[int]) -> None:
        self._tensors = [at for at in reads if isinstance(example[at], torch.Tensor)]
        self._others = [(place, at) for place, at in enumerate(reads) if at not in self._tensors]

    def save(self, ctx: Any, operands: Sequence[Any]) -> None:
        ctx.save_for_backward(*map(operands.__getitem__, self._tensors))
        if self._others:  # a NumPy parameter is copied, as autograd would not notice a write to it
            values = [(place, operands[at]) for place, at in self._others]
            ctx.others = [(place, x.copy() if isinstance(x, np.ndarray) else x) for place, x in values]

    def saved(self, ctx: Any) -> Sequence[Any]:
        operands: Sequence[Any] = ctx.saved_tensors
        if self._others:
            operands = list(operands)
            for place, value in ctx.others:
                operands.insert(place, value)
        return operands


class _Derived(NamedTuple):
    step: _Step
    saver: _Saver
    makes: list[int]


def _save_all(ctx: Any, step: _Step, operands: Sequence[Any]) -> None:
    """Where the derivative is not known yet, since it depends on which of the seeds will be given."""
    ctx.plan = step, None, (saver := _Saver(operands, range(len(operands))))
    ctx.set_materialize_grads(False)
    saver.save(ctx, operands)


@dynamo.opaque
def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    step, derived, saver = ctx.plan
    operands, needs, seeded = saver.saved(ctx), ctx.needs_input_grad, step.differentiable
    gradients = [None] * len(needs)
    if derived is None:
        seeded = tuple(at for at in seeded if cotangents[at] is not None)
        derived = step.backward(operands, needs, seeded, True)
    if seeded and derived.makes:
        if step.formula.is_tuple or step.formula.results[0].is_reduced:
            cotangents = tuple(laid_out(cotangents[at], step.formula.results[at].axes) for at in seeded)
        for at, gradient in zip(derived.makes, derived.step.run(*operands, *cotangents)):
            gradients[1 + step.numbers + at] = gradient
    return tuple(gradients)


class _Reversible(torch.autograd.Function):  # type: ignore[misc]
    """For autograd alone. It saves only what the wanted gradients read, and is much quicker to call than the other."""

    @staticmethod
    def forward(ctx: Any, step: _Step, *operands: Any) -> Any:
        for launch in step.launches:
            if (result := launch(*operands)) is not NotImplemented:
                break
        else:
            result = step.compute(operands)
        if step.formula.is_tuple:
            _save_all(ctx, step, operands)
        else:
            derived = step.backward(operands, ctx.needs_input_grad, step.differentiable, False)
            ctx.plan = step, derived, derived.saver
            derived.saver.save(ctx, operands)
        return result

    backward = staticmethod(_backward)


_record_plain = torch_internals.apply_without_transforms(_Reversible)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """For `torch.func` and forward-mode AD."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: _Step, *operands: Any) -> Any:
        return step.compute(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        step, *operands = inputs
        _save_all(ctx, step, operands)
        ctx.save_for_forward(*(x for x in operands if isinstance(x, torch.Tensor)))
        ctx.forms = [(y.shape, y.dtype, y.device) for y in (output if step.formula.is_tuple else [output])]

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        step, _, saver = ctx.plan
        seeds = {at: each for at, each in enumerate(tangents[step.numbers :]) if each is not None}
        derived = step.tangents(operands := saver.saved(ctx), tuple(seeds))
        found = derived.step.run(*operands, *seeds.values()) if derived.makes else ()
        made, results = dict(zip(derived.makes, found)), list[Any]()
        for at, (shape, dtype, device) in enumerate(ctx.forms):
            zero = torch.zeros(shape, dtype=dtype, device=device) if dtype.is_floating_point else None
            results.append(made[at].expand(shape).contiguous() if at in made else zero)
        return tuple(results) if step.formula.is_tuple else results[0]
