"""Calls on JAX's tracers. They run with JAX's functions, but are differentiated by actkit's own rules.

JAX's would cancel in the tails, and spread a NaN from a branch that was not selected. JAX transposes the forward mode
that is given here, so it serves the reverse mode too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from actkit.autodiff.adjoint import tangents_of
from actkit.backends.array_api import backend as array_api
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.interop.jax.lowering import Jitted
from actkit.schedule.launches import Launch
from actkit.trace.context import unit_axes


def takes(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


class JaxGradients(BuiltInBackend):
    name = "array-api"

    def prepare(self, task: Task) -> Launch:
        return lambda *operands: _with_rule(task.with_operands(operands))


def _with_rule(task: Task) -> Any:
    # The rule may be traced much later, and must then hold no tracer of this call, nor see a write to a parameter.
    name, formula, numbers, library = task.name, task.formula, task.numbers, task.library
    parameters = [x.copy() if isinstance(x, np.ndarray) else None for x in task.arrays]
    places = [at for at, x in enumerate(parameters) if x is None]

    def task_on(traced: Sequence[Any]) -> Task:
        rest = map(jax.numpy.asarray, traced)  # a traced number comes back as a Python one
        return Task(name, formula, numbers, [next(rest) if x is None else x for x in parameters], library)

    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def values(*traced: Any) -> tuple[Any, ...]:
        own = task_on(traced)
        return own.unpacked(array_api.BACKEND.run_task(own))

    def rule(traced: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        own, results = task_on(traced), values(*traced)
        seeds = {
            at: jax.numpy.asarray(each) for at, each in zip(places, tangents) if not isinstance(each, SymbolicZero)
        }
        derivative = tangents_of(formula, tuple(map(unit_axes, own.arrays)), tuple(seeds))
        linear = replace(own, formula=derivative.formula, arrays=[*own.arrays, *seeds.values()])
        made = dict(zip(derivative.makes, linear.evaluate_in(Jitted(library.xp, is_linear=True), linear.arrays)))
        return results, tuple(
            jax.numpy.broadcast_to(made[at], y.shape) if at in made else _zero(y) for at, y in enumerate(results)
        )

    values.defjvp(rule, symbolic_zeros=True)
    return task.packed(values(*(task.arrays[at] for at in places)))


def _zero(y: Any) -> Any:
    is_float = jax.numpy.issubdtype(y.dtype, jax.numpy.floating)
    return jax.numpy.zeros_like(y) if is_float else np.zeros(y.shape, jax.dtypes.float0)


BACKEND = JaxGradients()
