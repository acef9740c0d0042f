"""JAX's own functions, always under `jax.jit`, which makes one loop of them. Outside it, each would be a pass."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax

from actkit.backends.array_api.evaluate import round_to_half
from actkit.backends.array_api.lowering import Dialect, portable_copy
from actkit.ir import ops, types
from actkit.ir.formula import Formula
from actkit.ir.node import Node, Op, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.program import Program, Shape, extract
from actkit.ir.types import DType
from actkit.lower.fast_paths import branches_of
from actkit.lower.math.gaussian import ndtr_from_erfc

_NUMPY = Dialect(np)
# For each step, those before it that XLA would merge with it. It fuses a * b + c, regroups (x + 1e8) - 1e8 and
# a / b / c, takes 1 / sqrt(x) for one function, and drops log(exp(x)). It sees through a negation too.
_SUMS_AND_PRODUCTS = (ops.add, ops.subtract, ops.multiply)
_MERGES: dict[Op, tuple[Op, ...]] = {
    **dict.fromkeys((ops.add, ops.subtract), _SUMS_AND_PRODUCTS),
    ops.negative: (*_SUMS_AND_PRODUCTS, ops.divide),
    ops.multiply: (ops.multiply, ops.divide, ops.exp),
    ops.divide: (ops.multiply, ops.divide, ops.sqrt, ops.exp, ops.pow),
    ops.sqrt: (ops.multiply,),
    **dict.fromkeys((ops.log, ops.pow), (ops.sqrt, ops.exp, ops.pow)),
}


def dialect_for(xp: Any, arrays: Sequence[Any]) -> Dialect:
    return Jitted(xp, arrays)


class Jitted(Dialect):
    """For one call on these arrays. With `is_linear`, JAX can transpose the result, and XLA may merge its steps."""

    def __init__(self, xp: Any, arrays: Sequence[Any] = (), is_linear: bool = False) -> None:
        super().__init__(xp)
        self._tracing = _Tracing if is_linear else _KeepingRoundings
        self._anchor = arrays[0] if arrays else None  # it puts the result on its device, even if it is not read

    def results(self, formula: Formula, inputs: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        if (is_numpys := tuple([isinstance(x, np.ndarray) for x in inputs])) not in formula.launches:
            formula.launches[is_numpys] = _split(formula, is_numpys)
        if (parts := formula.launches[is_numpys]) and not jax.config.jax_enable_x64:
            formula, inputs = parts.rest, parts.inputs_of_rest(inputs)
        if (jitted := formula.launches.get(self._tracing)) is None:
            function = partial(_traced, self._tracing(self.xp), weakref.proxy(formula))  # the formula owns it
            jitted = formula.launches.setdefault(self._tracing, jax.jit(function, static_argnums=0, keep_unused=True))
        inputs = [portable_copy(x) if isinstance(x, np.ndarray) else x for x in inputs]
        return list(jitted(tuple(shapes), self._anchor, *inputs))


class _Split(NamedTuple):
    """Without `jax_enable_x64`, JAX would narrow a NumPy parameter t before `t - t0`. So NumPy computes that first."""

    first: Program
    rest: Formula  # its inputs are among the formula's, followed by the outputs of `first`
    reads: list[int]

    def inputs_of_rest(self, inputs: Sequence[Any]) -> list[Any]:
        values = _NUMPY.run(_NUMPY.lowered(self.first), [x if isinstance(x, np.ndarray) else None for x in inputs])
        known = [*inputs, *map(np.asarray, values)]
        return [known[at] for at in self.reads]


def _split(formula: Formula, is_numpys: Sequence[bool]) -> _Split | None:
    program, on_host, wide = formula.program, set[Node](), set[Node]()
    for node in program.nodes:
        if is_numpys[node.index] if node.op is ops.input else on_host.issuperset(node.args):
            on_host.add(node)
            if any(x in wide or (x.type == types.float64 and node.op is not ops.astype) for x in node.args):
                wide.add(node)
    edge = [*program.outputs, *(arg for node in walk(program.outputs, on_host) for arg in node.args)]
    if not (first := [node for node in dict.fromkeys(edge) if node in wide]):
        return None
    rest, reads = extract(program.outputs, [*program.inputs, *first])
    return _Split(Program.of(first), replace(formula, program=rest), reads)


def _traced(dialect: Dialect, formula: Formula, shapes: Sequence[Shape], _: Any, *inputs: Any) -> list[Any]:
    return dialect.results(formula, inputs, shapes)


def _with_jvp(rule: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        made = jax.custom_jvp(function)
        made.defjvp(lambda values, tangents: (made(*values), rule(*values, *tangents)))
        return made

    return define


def _expit_tangent(x: Any, dx: Any) -> Any:
    return dx * (_expit(x) * _expit(-x))


@_with_jvp(_expit_tangent)
def _expit(x: Any) -> Any:
    """JAX's own derivative, y (1 - y), cancels far to the right."""
    return lax.logistic(x)


@_with_jvp(lambda ok, fast, general, d_ok, d_fast, d_general: d_general)
def _pick(ok: Any, fast: Any, general: Any) -> Any:
    """It has the derivative of `general`. Where `fast` is not picked it may be infinite, which must not reach that."""
    return lax.select(ok, fast, general)


@jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
def _in_every_row(ok: Any) -> Any:
    """Of a whole batch too. A `cond` on a batched test would run both branches, and JAX could not transpose it."""
    return ok.all()


_in_every_row.def_vmap(lambda size, is_batched, ok: (_in_every_row(ok), False))


# Not `cbrt`, which gives a subnormal number's root the wrong sign.
_OWN: dict[Op, Any] = {
    ops.abs: jax.numpy.abs,  # its slope at 0 is 1, as ours is
    ops.expit: _expit,
    ops.erf: lambda x: jax.numpy.clip(lax.erf(x), -1, 1),  # it overshoots near 3.75
    ops.erfc: lax.erfc,
    ops.fma: lambda a, b, c: a * b + c,
}


class _Tracing(Dialect):
    forms: ClassVar[Mapping[Op, Callable[..., Node] | None]] = {**dict.fromkeys(_OWN), ops.ndtr: ndtr_from_erfc}

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        if not (branches := branches_of(program, len(inputs))):
            return self._run(program, *inputs), inputs
        ok, *sums = self._run(branches.test, *inputs)
        shapes = program.shapes([x.shape for x in inputs])

        def branch(part: Program, *given: Any) -> list[Any]:
            return [self.xp.broadcast_to(y, shapes[node]) for y, node in zip(self._run(part, *given), program.outputs)]

        # Without the checkpoints, a gradient would fill an array with zeros for each step of the branch not taken.
        fast, mixed = (jax.checkpoint(partial(branch, part)) for part in (branches.fast, branches.mixed))
        return lax.cond(_in_every_row(ok), fast, mixed, *inputs, *sums), inputs

    def _run(self, program: Program, *inputs: Any) -> list[Any]:
        return self.run(self.lowered(program), inputs)

    def number(self, value: float, type: DType) -> Any:
        """None is kept, as it would belong to one trace."""
        return self.xp.asarray(np.array(value, types.numpy_dtype(type)))

    def operation(self, node: Node, args: Sequence[Any]) -> Any:
        if node.op in (ops.remainder, ops.floor_divide) and node.type.is_float:  # a zero has the sign of NumPy's
            y, like = super().operation(node, args), args[1] if node.op is ops.remainder else args[0] / args[1]
            return self.xp.where(y == 0, self.xp.copysign(y, like), y)
        if node.op is ops.by_row:
            return _pick(*self.xp.broadcast_arrays(*args))
        return _OWN[node.op](*args) if node.op in _OWN else super().operation(node, args)


class _KeepingRoundings(_Tracing):
    """Each step rounds as it would alone. XLA has no switch for that, but it cannot see through a test for NaN."""

    def __init__(self, xp: Any) -> None:
        super().__init__(xp)
        self._compared = set[Node]()

    def _run(self, program: Program, *inputs: Any) -> list[Any]:
        self._compared.update(node.args[0] for node in self.lowered(program).nodes if node.op is ops.equal)
        return super()._run(program, *inputs)

    def operation(self, node: Node, args: Sequence[Any]) -> Any:
        if not node.type.is_float:
            return super().operation(node, args)
        merged = _MERGES.get(node.op, ())
        if node.op in (ops.add, ops.subtract) and any(each.op in REDUCTIONS for each in walk(node.args[1:])):
            merged = (
                ops.multiply,
            )  # XLA regroups only constants, and a needless test would cost a row function a pass
            if node in self._compared:  # x - max(x) must be 0 somewhere, though x is a product in the caller's `jit`
                merged += (ops.input,)
        args = [self._hidden(x, arg) if arg.op in merged else x for arg, x in zip(node.args, args)]
        if node.op is ops.divide:  # XLA would multiply by the reciprocal of a divisor that is constant or broadcast
            args[1] = self.xp.where(args[0] != args[0], *args)
        if node.op is ops.astype and node.args[0].op is ops.astype and node.args[0].type.is_half:
            args[0] = self._hidden(args[0], node.args[0])  # XLA may skip a rounding to a narrower type and back
        if node.op is ops.astype and node.type.is_half and node.args[0].type == types.float64:
            rounded = round_to_half(self.xp, self.number, args[0], node.type)  # XLA would round to float32 on the way
            args[0] = _pick(True, rounded, args[0])
        return super().operation(node, args)

    def _hidden(self, value: Any, node: Node) -> Any:
        return self.xp.where(value != value, self.number(np.nan, node.type), value)
