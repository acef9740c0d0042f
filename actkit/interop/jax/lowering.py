"""Lower a formula to JAX's own functions, always under `jax.jit`, which makes one loop of what would be many passes.

A formula's fast paths become one `lax.cond` for the whole array.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax

from actkit.backends.array_api.lowering import ON_HOST, Lowering, portable_copy
from actkit.ir import ops, types
from actkit.ir.formula import Formula, Result
from actkit.ir.node import Node, Op, walk
from actkit.ir.ops import REDUCTIONS
from actkit.ir.program import Program, Shape, extract
from actkit.ir.types import DType
from actkit.lower.fast_paths import branches_of
from actkit.lower.math.gaussian import ndtr_from_erfc

# For each operation, those before it that XLA would merge with it. It fuses a * b + c, regroups (x + 1e8) - 1e8 and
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


class Jitted(Lowering):
    """For one call on these arrays. With `is_linear`, JAX can transpose the result, and XLA may merge its ops."""

    def __init__(self, xp: Any, arrays: Sequence[Any] = (), is_linear: bool = False) -> None:
        super().__init__(xp)
        self._tracing = _Tracing if is_linear else _KeepingRoundings
        self._anchor = arrays[0] if arrays else None  # it puts the result on its device, even if it is not read

    def scalars(self, formula: Formula, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
        if any(jax.export.is_symbolic_dim(counts[at]) for at in formula.scalar_inputs if at < len(counts)):
            raise TypeError("the kernel computes with a length that is symbolic; export it with a fixed one there")
        return super().scalars(formula, counts, numbers)

    def results(
        self, program: Program, results: Sequence[Result], inputs: Sequence[Any], shapes: Sequence[Shape]
    ) -> list[Any]:
        is_numpys = tuple([isinstance(x, np.ndarray) for x in inputs])
        if (split_key := (_Split, is_numpys)) not in program.cache:
            program.cache[split_key] = _split(program, is_numpys)
        if (parts := program.cache[split_key]) and not jax.config.jax_enable_x64:
            program, inputs = parts.rest, parts.inputs_of_rest(inputs)
        if (jitted := program.cache.get(key := (self._tracing, results))) is None:
            # JAX's own caches hold the function, and must not keep the program alive.
            function = partial(_traced, self._tracing(self.xp), weakref.ref(program), results)
            jitted = program.cache.setdefault(key, jax.jit(function, static_argnums=0, keep_unused=True))
        inputs = [portable_copy(x) if isinstance(x, np.ndarray) else x for x in inputs]
        return list(jitted(tuple(shapes), self._anchor, *inputs))


class _Split(NamedTuple):
    """Without `jax_enable_x64`, JAX would narrow a NumPy parameter t before `t - t0`. So NumPy computes that first."""

    first: Program
    rest: Program  # its inputs are among the whole program's, followed by the outputs of `first`
    reads: list[int]

    def inputs_of_rest(self, inputs: Sequence[Any]) -> list[Any]:
        values = ON_HOST.run(ON_HOST.lowered(self.first), [x if isinstance(x, np.ndarray) else None for x in inputs])
        known = [*inputs, *map(np.asarray, values)]
        return [known[at] for at in self.reads]


def _split(program: Program, is_numpys: Sequence[bool]) -> _Split | None:
    on_host, wide = set[Node](), set[Node]()
    for node in program.nodes:
        if is_numpys[node.index] if node.op is ops.input else on_host.issuperset(node.args):
            on_host.add(node)
            if any(x in wide or (x.type == types.float64 and node.op is not ops.astype) for x in node.args):
                wide.add(node)
    edge = [*program.outputs, *(arg for node in walk(program.outputs, on_host) for arg in node.args)]
    if not (first := [node for node in dict.fromkeys(edge) if node in wide]):
        return None
    return _Split(Program.of(first), *extract(program.outputs, [*program.inputs, *first]))


def _traced(lowering: Lowering, program: Any, results: Any, shapes: Sequence[Shape], _anchor: Any, *inputs: Any) -> Any:
    return lowering.results(program(), results, inputs, shapes)


# JAX differentiates these two itself for a second derivative. Its rule for the first, y (1 - y), cancels for a large x.
_expit = jax.custom_jvp(lambda x: lax.logistic(x))
_expit.defjvps(lambda dx, y, x: dx * (y * _expit(-x)))
# This one has the derivative of `general` alone, since `fast` may be infinite where it is not selected.
_by_row = jax.custom_jvp(lambda ok, fast, general: lax.select(ok, fast, general))
_by_row.defjvp(lambda values, tangents: (_by_row(*values), tangents[2]))


@jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
def _in_every_row(ok: Any) -> Any:
    """Of a whole batch too. A `cond` on a batched test would run both branches, and JAX could not transpose it."""
    return ok.all()


_in_every_row.def_vmap(lambda size, is_batched, ok: (_in_every_row(ok), False))


# Not `cbrt`, which gives a subnormal number's root the wrong sign.
_OWN: dict[Op, Any] = {
    ops.abs: jax.numpy.abs,  # its derivative at 0 is 1, as ours is
    ops.expit: _expit,
    ops.erf: lambda x: jax.numpy.clip(lax.erf(x), -1, 1),  # it overshoots near 3.75
    ops.erfc: lax.erfc,
    ops.fma: lambda a, b, c: a * b + c,
}


class _Tracing(Lowering):
    forms: ClassVar[Mapping[Op, Callable[..., Node] | None]] = {
        **dict.fromkeys([*_OWN, ops.max_of_numbers]),
        ops.ndtr: ndtr_from_erfc,
    }

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        if not (branches := branches_of(program, len(inputs))):
            return self._run(program, *inputs), inputs
        ok, *sums = self._run(branches.test, *inputs)
        shapes = program.shapes([x.shape for x in inputs])

        def branch(part: Program, *given: Any) -> list[Any]:
            return [self.xp.broadcast_to(y, shapes[node]) for y, node in zip(self._run(part, *given), program.outputs)]

        # Without the checkpoints, a gradient would fill an array with zeros for each op of the branch not taken.
        fast, mixed = (jax.checkpoint(partial(branch, part)) for part in (branches.fast, branches.mixed))
        return lax.cond(_in_every_row(ok), fast, mixed, *inputs, *sums), inputs

    def _run(self, program: Program, *inputs: Any) -> list[Any]:
        return self.run(self.lowered(program), inputs)

    def number(self, value: float, type: DType) -> Any:
        """A constant is not kept, as it would belong to one trace."""
        return self.xp.asarray(np.array(value, types.numpy_dtype(type)))

    def operation(self, node: Node, args: Sequence[Any], dead: Sequence[int] = ()) -> Any:
        if node.op in (ops.remainder, ops.floor_divide) and node.type.is_float:  # a zero has the sign of NumPy's
            y, like = super().operation(node, args), args[1] if node.op is ops.remainder else args[0] / args[1]
            return self.xp.where(y == 0, self.xp.copysign(y, like), y)
        if node.op is ops.max_of_numbers:
            return super().operation(ops.max(*node.args, attr=node.axes), args)
        if node.op in (ops.max, ops.min) and node.type.is_float:  # XLA's may skip a NaN
            has_nan = self.xp.isnan(args[0]).any(node.axes, keepdims=True)
            return self.xp.where(has_nan, self.number(np.nan, node.type), super().operation(node, args))
        if node.op is ops.by_row:
            return _by_row(*self.xp.broadcast_arrays(*args))
        return _OWN[node.op](*args) if node.op in _OWN else super().operation(node, args)


class _KeepingRoundings(_Tracing):
    """Each operation rounds as it would alone. XLA has no switch for that, but it cannot see through a test for NaN."""

    def __init__(self, xp: Any) -> None:
        super().__init__(xp)
        self._compared = set[Node]()

    def _run(self, program: Program, *inputs: Any) -> list[Any]:
        self._compared.update(node.args[0] for node in self.lowered(program).nodes if node.op is ops.equal)
        return super()._run(program, *inputs)

    def operation(self, node: Node, args: Sequence[Any], dead: Sequence[int] = ()) -> Any:
        if not node.type.is_float:
            return super().operation(node, args)
        merged = _MERGES.get(node.op, ())
        if node.op in (ops.add, ops.subtract) and any(each.op in REDUCTIONS for each in walk(node.args[1:])):
            # XLA regroups only constants, and a needless test would cost a row function a pass.
            merged = (ops.multiply,)
            if node in self._compared:  # x - max(x) must be 0 somewhere, though x is a product in the caller's `jit`
                merged += (ops.input,)
        args = [self._hidden(x, arg) if arg.op in merged else x for arg, x in zip(node.args, args)]
        if node.op is ops.divide:  # XLA would multiply by the reciprocal of a divisor that is constant or broadcast
            args[1] = self.xp.where(args[0] != args[0], *args)
        if node.op is ops.astype and node.args[0].op is ops.astype and node.args[0].type.is_storage:
            args[0] = self._hidden(args[0], node.args[0])  # XLA may skip a rounding to a narrower type and back
        if node.op is ops.astype and node.type.is_storage and node.args[0].type == types.float64:
            rounded = self.round_to(args[0], node.type)  # XLA would round to float32 on the way
            args[0] = _by_row(True, rounded, args[0])
        return super().operation(node, args)

    def _hidden(self, value: Any, node: Node) -> Any:
        return self.xp.where(value != value, self.number(np.nan, node.type), value)
