"""The backend for JAX. A call runs with JAX's functions, but is differentiated by actkit's own rules.

JAX's rules would cancel in the tails, and spread a NaN from a branch that was not selected. JAX transposes the forward
mode that is given here, so that serves the reverse mode too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from actkit.autodiff.adjoint import tangents_of
from actkit.backends import overflow
from actkit.backends.array_api.backend import ArrayApiBackend
from actkit.backends.array_api.lowering import Lowering
from actkit.backends.task import Task
from actkit.interop.jax.lowering import Jitted
from actkit.schedule.launches import Launch
from actkit.trace.context import unit_axes


class JaxBackend(ArrayApiBackend):
    def lowering(self, xp: Any, arrays: Sequence[Any]) -> Lowering:
        return Jitted(xp, arrays)

    def run_task(self, task: Task) -> Any:
        return _with_jvp_rule(task) if _has_tracers(task.arrays) else super().run_task(task)

    def launches(self, task: Task) -> tuple[Launch, ...]:
        return () if _has_tracers(task.arrays) else super().launches(task)


def _has_tracers(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _with_jvp_rule(task: Task) -> Any:
    closure, xp = task.closure(), task.library.xp  # JAX may trace the rule long after this call
    places = [at for at, x in enumerate(closure.parameters) if x is None]

    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def values(*traced: Any) -> tuple[Any, ...]:
        own = [*map(jnp.asarray, traced)]  # a traced number comes back as a Python one
        return tuple(Jitted(xp, own).evaluate(closure.formula, closure.numbers, closure.task(own).arrays))

    def rule(traced: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        arrays, results = closure.task(map(jnp.asarray, traced)).arrays, values(*traced)
        seeds = {at: jnp.asarray(each) for at, each in zip(places, tangents) if not isinstance(each, SymbolicZero)}
        kept, key = closure.formula.derivatives, (tuple(map(unit_axes, arrays)), tuple(seeds))
        derivative = kept.get(key) or kept.setdefault(key, tangents_of(closure.formula, *key))
        found = Jitted(xp, is_linear=True).evaluate(derivative.formula, closure.numbers, [*arrays, *seeds.values()])
        made = dict(zip(derivative.makes, found))
        return results, tuple(
            jnp.broadcast_to(made[at], y.shape) if at in made else _zero_tangent(y) for at, y in enumerate(results)
        )

    values.defjvp(rule, symbolic_zeros=True)
    return task.packed(values(*(task.arrays[at] for at in places)))


def _zero_tangent(y: Any) -> Any:
    return jnp.zeros_like(y) if jnp.issubdtype(y.dtype, jnp.floating) else np.zeros(y.shape, jax.dtypes.float0)


def _check_overflow(name: str, y: Any) -> Any:
    if not _has_tracers([y]):
        return overflow.check_values(name, y)
    refuse = partial(jax.debug.callback, partial(overflow.check_values, name), y)
    jax.lax.cond(overflow.at_limit(y).any(), refuse, lambda: None)
    return y


BACKEND = JaxBackend()
overflow.CHECKS["jax.numpy"] = _check_overflow
