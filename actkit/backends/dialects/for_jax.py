"""JAX's own functions, always under `jax.jit`, which makes one loop of them. Outside it, each would be a pass."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax

from actkit.approx.portable import ndtr_from_erfc
from actkit.backends.dialects.standard import Dialect, portable_copy
from actkit.graph import types
from actkit.graph.formula import Formula
from actkit.graph.node import Node
from actkit.graph.program import Program, Shape
from actkit.graph.shortcuts import branches_of

# JAX's `logistic` is not here, as its gradient cancels far to the right. In `fma`, XLA is free to round once.
_OWN = {"erf": lax.erf, "erfc": lax.erfc, "cbrt": lax.cbrt, "fma": lambda a, b, c: a * b + c}
# XLA merges these with the next step: it fuses a * b + c, regroups (x + 1e8) - 1e8, and drops log(exp(x)).
_MERGED = frozenset({"add", "subtract", "multiply", "divide", "sqrt", "exp", "pow", "fma"})


def dialect_for(xp: Any, arrays: Sequence[Any]) -> Dialect:
    return Jitted(xp)


class Jitted(Dialect):
    """It places nothing: JAX runs a jitted function where its arrays are, and takes NumPy's there.

    With `is_linear`, JAX can transpose the result, and XLA may merge its steps.
    """

    def __init__(self, xp: Any, is_linear: bool = False) -> None:
        super().__init__(xp)
        self._tracing = _Tracing if is_linear else _KeepingRoundings

    def results(self, formula: Formula, inputs: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        if (jitted := formula.launches.get(self._tracing)) is None:
            # JAX keeps the function alive, which must not keep a dropped kernel's formula.
            function = partial(_traced, self._tracing(self.xp), weakref.proxy(formula))
            jitted = formula.launches.setdefault(self._tracing, jax.jit(function, static_argnums=0))
        return list(jitted(tuple(shapes), *[portable_copy(x) if isinstance(x, np.ndarray) else x for x in inputs]))


def _traced(dialect: Dialect, formula: Formula, shapes: Sequence[Shape], *inputs: Any) -> list[Any]:
    return dialect.results(formula, inputs, shapes)


class _Tracing(Dialect):
    forms: ClassVar[Mapping[str, Callable[..., Node] | None]] = {**dict.fromkeys(_OWN), "ndtr": ndtr_from_erfc}

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        if not (branches := branches_of(program, len(inputs))):
            return self._run(program, *inputs), inputs
        ok, *sums = self._run(branches.test, *inputs)
        shapes = program.shapes([x.shape for x in inputs])

        def branch(part: Program, *given: Any) -> list[Any]:
            return [self.xp.broadcast_to(y, shapes[node]) for y, node in zip(self._run(part, *given), program.outputs)]

        # Without the checkpoints, a gradient would fill an array with zeros for each step of the branch not taken.
        fast, mixed = (jax.checkpoint(partial(branch, part)) for part in (branches.fast, branches.mixed))
        return lax.cond(ok.all(), fast, mixed, *inputs, *sums), inputs

    def _run(self, program: Program, *inputs: Any) -> list[Any]:
        return self.run(self.lowered(program), inputs)

    def number(self, value: float, type: str) -> Any:
        """None is kept, as it would belong to one trace."""
        return self.xp.asarray(np.array(value, types.numpy_dtype(type)))

    def operation(self, node: Node, args: Sequence[Any]) -> Any:
        if node.op == "pick":
            return _pick(*self.xp.broadcast_arrays(*args))
        return _OWN[node.op](*args) if node.op in _OWN else super().operation(node, args)


class _KeepingRoundings(_Tracing):
    """Each step rounds as it would alone. XLA has no switch for that, but it cannot see through a test for NaN."""

    def operation(self, node: Node, args: Sequence[Any]) -> Any:
        if node.type not in types.FLOATS:
            return super().operation(node, args)
        if node.op == "divide":  # XLA would multiply by the reciprocal of a divisor that is constant or broadcast
            args = [args[0], self.xp.where(args[0] != args[0], *args)]
        value = super().operation(node, args)
        is_merged = node.op in _MERGED or node.type in types.HALVES
        return self.xp.where(value != value, self.number(np.nan, node.type), value) if is_merged else value


@jax.custom_jvp  # type: ignore[untyped-decorator]
def _pick(ok: Any, fast: Any, general: Any) -> Any:
    """Where `fast` is not picked it may be infinite, which must not reach a gradient."""
    return lax.select(ok, fast, general)


_pick.defjvp(lambda values, tangents: (_pick(*values), tangents[2]))
