"""Calls on tensors that torch is differentiating, transforming or recording.

A call is one node of autograd's graph. That node saves the inputs, and its backward pass is another formula, which
runs as the first did: compiled for plain tensors, and with torch's functions for the rest. The backward pass is
recorded in turn if need be, which gives derivatives of any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from actkit.autodiff.adjoint import Derivative, UnitAxes, backward_of, tangents_of
from actkit.backends import registry
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.interop.torch import graphs, internals
from actkit.ir.formula import Formula
from actkit.ir.program import laid_out
from actkit.schedule.launches import Launch, LaunchCache
from actkit.support import dynamo
from actkit.support.libraries import Library
from actkit.trace.context import unit_axes


def needs_gradient(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in operands])


def is_transformed(operands: Sequence[Any]) -> bool:
    """By `torch.func` or forward-mode AD."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    return internals.has_func_transforms() or any(map(internals.has_tangent, tensors))


class AutogradBackend(BuiltInBackend):
    """`compiled` is the backend for plain tensors, or None. `name` is that backend's if it takes this call's."""

    def __init__(self, name: str, compiled: Any) -> None:
        self.name, self.reuses_launches, self._compiled = name, name != "array-api", compiled

    def run_task(self, task: Task) -> Any:
        if task.outs:  # the checks have made sure that no gradient is needed
            return task.packed(registry.evaluate(task, task.library.xp, task.arrays))
        return self._op(task).run(*task.operands)

    def launches(self, task: Task) -> tuple[Launch, ...]:
        """The plain ones too, so that calls with and without gradients share an entry of the dispatch cache."""
        return (*self._compiled.launches(task), self._op(task).launch) if self.reuses_launches else ()

    def explain(self, task: Task) -> list[str]:
        with torch.no_grad():
            return self._compiled.explain(task) if self.reuses_launches else []

    def _op(self, task: Task) -> _AutogradOp:
        ops: dict[Any, _AutogradOp] = task.formula.derivatives
        if (key := (task.name, task.may_overflow, *self._key(task))) not in ops:
            settings = task.library, task.order, task.may_overflow, self._compiled
            ops[key] = _AutogradOp(task.name, task.formula, len(task.numbers), *settings)
        return ops[key]


backend = cache(AutogradBackend)


@dataclass(eq=False, repr=False)
class _AutogradOp:
    """One formula, on operands of fixed types and ranks. Its loops are written out, as a small call feels a frame."""

    name: str
    formula: Formula
    numbers: int  # how many of the operands are numbers; the arrays follow them
    library: Library
    order: str
    may_overflow: tuple[int, ...]
    compiled: Any
    # If it is a derivative: the places of the original's operands that it reads, and those that it has results for.
    reads: Sequence[int] = ()
    makes: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.differentiable = tuple(at for at, node in enumerate(self.formula.program.outputs) if node.type.is_float)
        self.plain = LaunchCache()  # The compiled backend's, after a first run. They decline what torch must record.
        self._derivatives: dict[Any, _AutogradOp] = {}

    @dynamo.opaque
    def launch(self, *operands: Any) -> Any:
        """For the dispatch cache, once the plain launches have declined."""
        is_needed = False
        for x in operands:
            if isinstance(x, torch.Tensor):
                if not self.compiled.is_plain(x, True):
                    return NotImplemented
                is_needed = is_needed or x.requires_grad
        try:
            return _record_plain(self, *operands) if is_needed and torch.is_grad_enabled() else NotImplemented
        except ValueError:  # the shapes do not fit, and the checks will say how
            return NotImplemented

    def run(self, *operands: Any) -> Any:
        """Compute the result, and record that wherever torch is listening."""
        if (result := self.plain.run(operands)) is not NotImplemented:
            return result
        # None of these three graphs can hold an `autograd.Function`.
        if not (internals.is_jit_tracing() or internals.is_exporting() or internals.is_functionalizing()):
            if is_transformed(operands):
                return _Transformable.apply(self, *operands)
            if needs_gradient(operands):
                return _Reversible.apply(self, *operands)
        return self.compute(operands)

    def compute(self, operands: Sequence[Any]) -> Any:
        numbers, arrays = operands[: self.numbers], self._converted(operands[self.numbers :])
        task = Task(self.name, self.formula, numbers, arrays, self.library, (), self.order, self.may_overflow)
        if self.compiled and self.compiled.takes(arrays):
            self.plain = self.compiled.launch_cache(task)
            return self.compiled.run_task(task)
        if self.compiled and graphs.can_be_one_operator(task):
            return graphs.as_one_operator(task, self.compiled)
        results = registry.evaluate(task, self.library.xp, arrays)
        # autograd would forbid writing to a result that is a view.
        return task.packed([y.clone() if internals.may_be_view(y) else y for y in results])

    def _converted(self, arrays: Sequence[Any]) -> list[Any]:
        """To the formula's types. A tangent need not have those, nor a tensor that a hook or a subclass has handled."""
        formula, converted = self.formula, [*arrays]
        for node in formula.program.inputs:
            at = formula.program_inputs[node.index] - len(formula.scalars.outputs)
            if at >= 0 and isinstance(x := arrays[at], torch.Tensor) and x.dtype != getattr(torch, node.type):
                converted[at] = x.to(getattr(torch, node.type))
        return converted

    def backward(
        self, operands: Sequence[Any], needs: tuple[bool, ...], seeded: tuple[int, ...], reads_all: bool
    ) -> _AutogradOp:
        """`needs` is autograd's `needs_input_grad`, whose first item is for this object itself."""
        units = None  # for the usual call, in which no axis has a length of 1
        for x in operands[self.numbers :]:
            if 1 in x.shape:
                units = self._units(operands)
                break
        if (found := self._derivatives.get(key := (units, needs, seeded, reads_all))) is None:
            wanted = tuple(at for at, is_needed in enumerate(needs[1 + self.numbers :]) if is_needed)
            derivative = backward_of(self.formula, self._units(operands), wanted, seeded, reads_all)
            found = self._derivatives.setdefault(key, self._op_of(derivative))
        return found

    def tangents(self, operands: Sequence[Any], seeded: tuple[int, ...]) -> _AutogradOp:
        if (key := (self._units(operands), seeded)) not in self._derivatives:
            self._derivatives[key] = self._op_of(tangents_of(self.formula, *key))
        return self._derivatives[key]

    def _units(self, operands: Sequence[Any]) -> tuple[UnitAxes, ...]:
        return tuple([unit_axes(x) for x in operands[self.numbers :]])

    def _op_of(self, derivative: Derivative) -> _AutogradOp:
        name, (formula, arrays, makes) = f"vjp({self.name})", derivative
        reads = [*range(self.numbers), *(self.numbers + at for at in arrays)]
        return replace(self, name=name, formula=formula, order="K", may_overflow=(), reads=reads, makes=makes)


def _save(ctx: Any, op: _AutogradOp, operands: Sequence[Any], backward: _AutogradOp | None = None) -> None:
    """Keep what `backward` reads. It is None where it depends on which cotangents will be given, and so reads all."""
    tensors, others = [], []
    for place, at in enumerate(backward.reads if backward else range(len(operands))):
        if isinstance(x := operands[at], torch.Tensor):
            tensors.append(x)
        else:  # a NumPy parameter is copied, as autograd would not notice a write to it
            others.append((place, x.copy() if isinstance(x, np.ndarray) else x))
    ctx.plan = op, backward, others
    ctx.save_for_backward(*tensors)
    if backward is None:
        ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> tuple[_AutogradOp, _AutogradOp | None, list[Any]]:
    op, backward, others = ctx.plan
    operands = [*ctx.saved_tensors]
    for place, value in others:
        operands.insert(place, value)
    return op, backward, operands


@dynamo.opaque
def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    for cotangent in cotangents:
        if cotangent is not None and cotangent.is_sparse:
            return _sparse_backward(ctx, cotangents)
    op, backward, operands = _restore(ctx)
    needs, seeded = ctx.needs_input_grad, op.differentiable
    gradients = [None] * len(needs)
    if backward is None:
        seeded = tuple(at for at in seeded if cotangents[at] is not None)
        backward = op.backward(operands, needs, seeded, True)
    if seeded and backward.makes:
        if op.formula.is_tuple or op.formula.results[0].is_reduced:
            cotangents = tuple(laid_out(cotangents[at], op.formula.results[at].axes) for at in seeded)
        for at, gradient in zip(backward.makes, backward.run(*operands, *cotangents)):
            gradients[1 + op.numbers + at] = gradient
    return tuple(gradients)


def _sparse_backward(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """Few of torch's functions take sparse tensors. An element-wise gradient is sparse again, as SparseAdam needs."""
    gradients = _backward(ctx, *[None if each is None else each.to_dense() for each in cotangents])
    first, *others = [each for each in cotangents if each is not None]
    if others or not ctx.plan[0].formula.is_elementwise:
        return gradients
    return tuple(g.sparse_mask(first.coalesce()) if g is not None and g.shape == first.shape else g for g in gradients)


class _Reversible(torch.autograd.Function):  # type: ignore[misc]
    """For autograd alone. It saves only what the wanted gradients read, and is much quicker to call than the other."""

    @staticmethod
    def forward(ctx: Any, op: _AutogradOp, *operands: Any) -> Any:
        if (result := op.plain.run(operands)) is NotImplemented:
            result = op.compute(operands)
        if op.formula.is_tuple:
            _save(ctx, op, operands)
        else:
            _save(ctx, op, operands, op.backward(operands, ctx.needs_input_grad, op.differentiable, False))
        return result

    backward = staticmethod(_backward)


_record_plain = internals.apply_without_transforms(_Reversible)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """For `torch.func` and forward-mode AD."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: _AutogradOp, *operands: Any) -> Any:
        return op.compute(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op, *operands = inputs
        _save(ctx, op, operands)
        ctx.save_for_forward(*(x for x in operands if isinstance(x, torch.Tensor)))
        ctx.metadata_of_results = [(y.shape, y.dtype, y.device) for y in (output if op.formula.is_tuple else [output])]

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        op, _unused, operands = _restore(ctx)
        seeds = {at: each for at, each in enumerate(tangents[op.numbers :]) if each is not None}
        derivative = op.tangents(operands, tuple(seeds))
        found = derivative.run(*operands, *seeds.values()) if derivative.makes else ()
        made, results = dict(zip(derivative.makes, found)), list[Any]()
        for at, (shape, dtype, device) in enumerate(ctx.metadata_of_results):
            zero = torch.zeros(shape, dtype=dtype, device=device) if dtype.is_floating_point else None
            results.append(made[at].expand(shape).contiguous() if at in made else zero)
        return tuple(results) if op.formula.is_tuple else results[0]
