"""Lower a formula to torch's own functions. Each is a pass over memory, so the aim is to call few.

When nothing differentiates or records the operations, their derivatives at kinks do not matter. Several then become
one function where torch has one that keeps the limits, NaN and the error bound, and temporaries are overwritten.
`torch.where` takes as long as ten other passes. `gelu`, `silu`, `ndtr` and `log_softmax` lose a tail, and `hardswish`
and the norms overflow, so those are not used. `sigmoid` gives 0 for a subnormal result, so it serves only as the last
operation, where nothing magnifies that.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from actkit.backends.array_api.lowering import Lowering
from actkit.interop.torch import internals
from actkit.ir import ops, types
from actkit.ir.formula import Formula
from actkit.ir.node import Node, Op, constant, make
from actkit.ir.program import Program, broadcast
from actkit.ir.rewrite import matched, placeholder, rewrite
from actkit.ir.types import DType
from actkit.lower.fast_paths import branches_of
from actkit.lower.math.gaussian import ndtr_from_erfc
from actkit.lower.simplify import folded
from actkit.lower.unsigned import in_signed_steps

_SOFTPLUS_IS_LINEAR = 40  # from here on, log(1 + exp(x)) rounds to x in float64; below, exp(x) is finite in float32

# These take `out=`, and give NaN for NaN.
_ELEMENTWISE: dict[Op, Any] = {
    **{op: getattr(torch, op.name) for op in (ops.add, ops.subtract, ops.multiply, ops.divide, ops.abs, ops.negative)},
    **{op: getattr(torch, op.name) for op in (ops.maximum, ops.minimum, ops.sqrt, ops.tanh, ops.erf, ops.erfc)},
    **{op: getattr(torch, op.name) for op in (ops.exp, ops.exp2, ops.expm1, ops.log, ops.log1p)},
    ops.expit: torch.sigmoid,
}
_COMPARISONS: dict[Op, Any] = {
    ops.equal: torch.eq,
    ops.not_equal: torch.ne,
    ops.less: torch.lt,
    ops.less_equal: torch.le,
}

_LEAKY_RELU, _ELU = Op("torch.leaky_relu", "ff->f"), Op("torch.elu", "ff->f")
_SOFTPLUS, _SILU = Op("torch.softplus", "f->f"), Op("torch.silu", "f->f")
_EXPIT_WITH_TAIL = Op("torch.expit_with_tail", "f->f")
_SOFTMAX = Op("torch.softmax", "f->f", attr=tuple)
_COMPARE_AS_FLOAT = Op("torch.compare_as_float", "ff->f", attr=Op)

# Each takes the node, whether it may overwrite its tensor, that tensor, and then Python numbers.
_FUSED: dict[Op, Callable[..., Any]] = {
    _LEAKY_RELU: lambda node, spare, x, factor: F.leaky_relu(x, factor, spare),
    _ELU: lambda node, spare, x, alpha: F.elu(x, alpha, spare),
    _SOFTPLUS: lambda node, spare, x: F.softplus(x, threshold=_SOFTPLUS_IS_LINEAR),
    _EXPIT_WITH_TAIL: lambda node, spare, x: _times_expit(x.new_ones(()), x, spare),
    _SILU: lambda node, spare, x: _times_expit(x, x, spare),
    _SOFTMAX: lambda node, spare, x: torch.softmax(x, *node.axes),
}


def _times_expit(factor: Any, x: Any, spare: bool) -> Any:
    """The derivative of softplus is exp(x)/(1 + exp(x)), which keeps the tail. It is a fifth slower than `sigmoid`."""
    backward = torch.ops.aten.softplus_backward
    if spare:
        return backward.grad_input(factor, x, 1, _SOFTPLUS_IS_LINEAR, grad_input=x)
    return backward.default(factor, x, 1, _SOFTPLUS_IS_LINEAR)


def _remainder(a: Any, b: Any) -> Any:
    """torch's is NaN if the quotient overflows, so multiples of b come off first. A zero has b's sign, as in NumPy."""
    scale = 2.0 ** (700 if a.dtype == torch.float64 else 93)  # a third of the greatest quotient's exponent
    return torch.remainder(a.fmod(b * scale * scale).fmod(b * scale), b).copysign(b)


def _hyperbolic(function: Any, x: Any) -> Any:
    """torch's overflow where exp(x) does, although they are half of that."""
    y = function(x)
    return torch.where(y.isinf(), function(x / 2) * 2 * torch.cosh(x / 2), y)


_CORRECTED: dict[Op, Callable[..., Any]] = {
    ops.remainder: _remainder,
    ops.sinh: partial(_hyperbolic, torch.sinh),
    ops.cosh: partial(_hyperbolic, torch.cosh),
}


def is_symbol(number: Any) -> bool:
    """Whether it is a length that a graph leaves open. `torch.jit.trace` gives one as a tensor."""
    return isinstance(number, torch.SymInt | torch.Tensor)


class _Torch(Lowering):
    """torch lacks most functions for unsigned integers, and a few of its others overflow too early."""

    def lower(self, program: Program) -> Program:
        return Program.of(rewrite(super().lower(program).outputs, lambda _, node: in_signed_steps(node)))

    def operation(self, node: Node, args: Sequence[Any], dead: Sequence[int] = ()) -> Any:
        # A recorded graph is run by a compiler or a runtime, which has functions of its own and may lack these.
        if node.op in _CORRECTED and node.type in (types.float32, types.float64) and not internals.is_recording():
            return _CORRECTED[node.op](*args)
        if node.op is ops.astype and node.type.is_small and node.args[0].type == types.float64:
            # torch would round to float32 on the way. Subtracting this zero lets a gradient through the rounding.
            x = args[0].detach()
            args = [self.round_to(x, node.type) - (x - args[0]).nan_to_num()]
        return super().operation(node, args)


class Observed(_Torch):
    """For tensors that torch differentiates or records. It serves one call, as a constant may belong to a trace."""

    def scalars(self, formula: Formula, counts: Sequence[int], numbers: Sequence[Any]) -> list[Any]:
        """NumPy would need each length's value, and so fix the graph to it. So with symbols, they join the graph."""
        values: list[Any] = [[*counts, *numbers][at] for at in formula.scalar_inputs]
        if not any(map(is_symbol, values)):
            return super().scalars(formula, counts, numbers)
        inputs = [
            x.to(self.device, dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype, device=self.device)
            for x, dtype in zip(values, [self.dtype(node.type) for node in formula.scalars.inputs])
        ]
        return self.run(self.lowered(formula.scalars), inputs)


class Unobserved(_Torch):
    """For any other tensors. It tests a formula's fast paths once for the whole array, and branches in Python."""

    forms: ClassVar[Mapping[Op, Callable[..., Node] | None]] = {
        **dict.fromkeys((ops.expit, ops.erf, ops.erfc, ops.exp2)),
        ops.ndtr: ndtr_from_erfc,
    }

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """A number stays on the host until an op needs it as a tensor, since a fused function takes it as it is."""
        if self._can_wait() and (branches := branches_of(program, len(inputs))):
            ok, *sums = self._run(branches.test, inputs)
            program, inputs = branches.fast if ok.all() else branches.mixed, [*inputs, *sums]
        return self._run(program, inputs), inputs

    def _can_wait(self) -> bool:
        """Whether a value can be read at little cost. It cannot while a CUDA graph is captured."""
        kind = self.device.type
        return bool(kind == "cpu" or (kind == "cuda" and not torch.cuda.is_current_stream_capturing()))

    def _run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        numbers = {at: x for at, x in enumerate(inputs) if isinstance(x, np.ndarray) and not x.ndim}
        facts = tuple((at, bool(x) if x.dtype == bool else None) for at, x in numbers.items())
        if (key := ("for torch", facts)) not in program.cache:
            program.cache[key] = self._specialised(program, dict(facts))
        given = [x if at in numbers else self.moved(x) for at, x in enumerate(inputs)]
        return [*map(self.moved, self.run(program.cache[key] or program, given))]

    def _specialised(self, program: Program, numbers: dict[int, bool | None]) -> Program | None:
        """`numbers` has the places of the inputs that are numbers, and the value of each bool among them."""
        flags = {
            node: constant(flag, types.bool_)
            for node in program.inputs
            if (flag := numbers.get(node.index)) is not None
        }

        def is_number(node: Node) -> bool:
            return node.op is ops.constant or (node.op is ops.input and node.index in numbers)

        outputs = rewrite(self.lowered(program).outputs, lambda _, node: folded(node) or _fused(node, is_number), flags)
        outputs = rewrite(outputs, _reading_tails)
        return None if outputs == program.outputs else Program.of(outputs)

    def operation(self, node: Node, args: Sequence[Any], dead: Sequence[int] = ()) -> Any:
        # Only the results of these functions are sure to be no views, and so can be overwritten.
        spare = [at for at in dead if node.args[at].op in _ELEMENTWISE or node.args[at].op in _FUSED]
        if node.op in _FUSED:
            numbers = [arg.value if arg.op is ops.constant else float(x) for arg, x in zip(node.args[1:], args[1:])]
            return _FUSED[node.op](node, 0 in spare, self.moved(args[0]), *numbers)
        args = [*map(self.moved, args)]
        if node.op is _COMPARE_AS_FLOAT:  # one vector loop, where making bools and converting them takes two slow ones
            return _COMPARISONS[node.attr](*args, out=args[0].new_empty(0))
        if node.op is ops.astype and node.type.is_half and node.args[0].type == types.float64:
            args = [self.round_to(args[0], node.type)]  # torch would round to float32 on the way
        if node.op not in _ELEMENTWISE or not node.type.is_float:
            return super().operation(node, args)
        for at in spare:
            if args[at].shape == broadcast(x.shape for x in args):
                return _ELEMENTWISE[node.op](*args, out=args[at])
        return _ELEMENTWISE[node.op](*args)


def _fused(node: Node, is_number: Callable[[Node], bool]) -> Node | None:
    if node.type not in (types.float32, types.float64):
        return None
    if node.op is ops.where and node.args[1:] == (constant(1, node.type), constant(0, node.type)):
        test = node.args[0]
        is_direct = test.op in _COMPARISONS and test.args[0].type == node.type
        return (
            make(_COMPARE_AS_FLOAT, node.type, *test.args, attr=test.op)
            if is_direct
            else make(ops.astype, node.type, test)
        )
    for op, pattern, defaults in _patterns(node.type):
        if (found := matched(pattern, node)) and all(is_number(found[each]) for each in found if each != "x"):
            return make(op, node.type, *(defaults | found).values())
    return _softmax(node)


def _reading_tails(_: Node, node: Node) -> Node | None:
    """An operation that reads a sigmoid may magnify its tail, which `torch.sigmoid` would have flushed to 0."""
    if all(arg.op is not ops.expit for arg in node.args) or node.op is ops.astype:
        return None
    args = [make(_EXPIT_WITH_TAIL, x.type, *x.args) if x.op is ops.expit else x for x in node.args]
    return make(node.op, node.type, *args, attr=node.attr)


@cache
def _patterns(type: DType) -> list[tuple[Op, Node, dict[str, Node]]]:
    """Each fused operation, a graph that it replaces, and its arguments in order, with their defaults."""
    x, a = placeholder("x", type), placeholder("a", type)
    below = ops.expm1(ops.minimum(x, 0))
    with_factor = {"x": x, "a": constant(1, type)}
    return [
        (_LEAKY_RELU, ops.where(x > 0, x, x * a), with_factor),
        (_ELU, ops.where(x >= 0, x, below), with_factor),
        (_ELU, ops.where(x >= 0, x, a * below), with_factor),
        (_SILU, x * ops.expit(x), {"x": x}),
        (_SOFTPLUS, ops.where(x >= 0, x, 0) + ops.log1p(ops.exp(-abs(x))), {"x": x}),
    ]


def _softmax(node: Node) -> Node | None:
    """Its pattern depends on the axis, so that is read from the sum in `e * (1 / sum(e))` first."""
    total = node.args[-1].args[-1] if node.op is ops.multiply and node.args[-1].op is ops.divide else node
    if total.op is not ops.sum or len(total.axes) != 1:
        return None
    x = placeholder("x", node.type)
    e = ops.exp(x - make(ops.max, node.type, x, attr=total.axes))
    found = matched(e * (1 / make(ops.sum, node.type, e, attr=total.axes)), node)
    return make(_SOFTMAX, node.type, found["x"], attr=total.axes) if found else None
