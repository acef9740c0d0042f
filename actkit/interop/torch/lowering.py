"""torch's own functions. Each is a pass over memory, and `torch.where` costs ten, so the aim is to call few.

When nothing differentiates or records the steps, their slopes at kinks do not matter. Runs of steps then become one
function where torch has one that keeps the limits, NaN and the error bound, and temporaries are overwritten.
Not used: `gelu`, `silu`, `ndtr` and `log_softmax`, which lose a tail, and `hardswish` and the norms, which overflow.
`sigmoid` gives 0 for a subnormal result, so it serves only as a last step, which nothing magnifies.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from actkit.backends.array_api.evaluate import round_to_half
from actkit.backends.array_api.standard import Dialect, kept
from actkit.interop.torch import internals as torch_internals
from actkit.ir import types
from actkit.ir.node import Node, apply, constant, make
from actkit.ir.patterns import folded, matched, placeholder, rebuilt
from actkit.ir.program import Program, broadcast
from actkit.lower.fast_paths import branches_of
from actkit.lower.portable import ndtr_from_erfc
from actkit.lower.unsigned import in_signed_steps
from actkit.support import dynamo

_SOFTPLUS_IS_LINEAR = 40  # from here on, log(1 + exp(x)) rounds to x in float64; below, exp(x) is finite in float32

# These take `out=`, and give NaN for NaN.
_ELEMENTWISE: dict[str, Any] = {
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("abs", "negative", "sqrt", "tanh", "erf", "erfc", "exp2")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p")},
    "expit": torch.sigmoid,
}
_COMPARISONS = {"equal": torch.eq, "not_equal": torch.ne, "less": torch.lt, "less_equal": torch.le}
# Each takes the node, whether it may overwrite its tensor, that tensor, and then Python numbers.
_FUSED: dict[str, Callable[..., Any]] = {
    "leaky": lambda node, spare, x, slope: F.leaky_relu(x, slope, spare),
    "exponential below 0": lambda node, spare, x, alpha: F.elu(x, alpha, spare),
    "soft maximum with 0": lambda node, spare, x: F.softplus(x, threshold=_SOFTPLUS_IS_LINEAR),
    "expit with its tail": lambda node, spare, x: _times_expit(x.new_ones(()), x, spare),
    "gated by expit": lambda node, spare, x: _times_expit(x, x, spare),
    "affine": lambda node, spare, x, a, b: torch.add(x.new_full((), b), x, alpha=a, out=x if spare else None),
    "shares of exp": lambda node, spare, x: torch.softmax(x, *node.attr),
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


_MENDED: dict[str, Callable[..., Any]] = {
    "remainder": _remainder,
    "sinh": partial(_hyperbolic, torch.sinh),
    "cosh": partial(_hyperbolic, torch.cosh),
}


def dialect_for(xp: Any, arrays: Sequence[Any]) -> Dialect:
    device = arrays[0].device if arrays else None
    return kept(Unobserved, xp, device) if arrays and all(map(is_unobserved, arrays)) else Observed(xp, device)


def is_unobserved(x: Any) -> bool:
    """Whether the operations on a tensor only compute."""
    return bool(
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.layout is torch.strided
        and not (x.is_meta or x.is_nested or (x.requires_grad and torch.is_grad_enabled()))
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not (torch_internals.dispatch_modes() or torch_internals.has_func_transforms())
        and not torch_internals.may_be_legacy_batched(x)
        and torch_internals.forward_mode._current_level < 0
    )


def _fma(x: Node, a: Node, b: Node) -> Node:
    """With two constants it is one pass."""
    is_affine = a.op == b.op == "constant" and x.type in ("float32", "float64")
    return make("affine", x.type, x, a, b) if is_affine else x * a + b


class _Torch(Dialect):
    def lower(self, program: Program) -> Program:
        return Program.of(rebuilt(super().lower(program).outputs, in_signed_steps))

    def operation(self, node: Node, args: Sequence[Any]) -> Any:
        # A recorded graph is run by a compiler or a runtime, which has functions of its own and may lack these.
        if node.op in _MENDED and node.type in ("float32", "float64") and not dynamo.torch_is_tracing():
            return _MENDED[node.op](*args)
        return super().operation(node, args)


class Observed(_Torch):
    """The standard's forms, whose gradients are right. It serves one call, as a constant may belong to a trace."""


class Unobserved(_Torch):
    forms: ClassVar[Mapping[str, Callable[..., Node] | None]] = {
        **dict.fromkeys(("expit", "erf", "erfc", "exp2")),
        "ndtr": ndtr_from_erfc,
        "fma": _fma,
    }

    def outputs(self, program: Program, inputs: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """A number stays on the host until a step needs it as a tensor, since a fused function takes it as it is."""
        if self._can_wait() and (branches := branches_of(program, len(inputs))):
            ok, *sums = self._run(branches.test, inputs)
            program, inputs = branches.fast if ok.all() else branches.mixed, [*inputs, *sums]
        return self._run(program, inputs), inputs

    def _can_wait(self) -> bool:
        """Whether a value can be read at little cost. It cannot while a CUDA graph is captured."""
        return bool(self.device.type == "cpu" or (self.device.type == "cuda" and not _is_capturing()))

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
            node: constant(flag, "bool") for node in program.inputs if (flag := numbers.get(node.attr)) is not None
        }

        def is_number(node: Node) -> bool:
            return node.op == "constant" or (node.op == "input" and node.attr in numbers)

        outputs = rebuilt(self.lowered(program).outputs, lambda node: folded(node) or _fused(node, is_number), flags)
        outputs = rebuilt(outputs, _reading_tails)
        return None if outputs == program.outputs else Program.of(outputs)

    def step(self, node: Node, args: Sequence[Any], spare: Sequence[int]) -> Any:
        # The results of these functions are views of nothing.
        spare = [at for at in spare if node.args[at].op in _ELEMENTWISE or node.args[at].op in _FUSED]
        if node.op in _FUSED:
            numbers = [arg.attr if arg.op == "constant" else float(x) for arg, x in zip(node.args[1:], args[1:])]
            return _FUSED[node.op](node, 0 in spare, self.moved(args[0]), *numbers)
        args = [*map(self.moved, args)]
        if node.op == "as a float":  # one vector loop, where making bools and converting them takes two slow ones
            return _COMPARISONS[node.attr](*args, out=args[0].new_empty(0))
        if node.op == "astype" and node.type in types.HALVES and node.args[0].type == "float64":
            args = [round_to_half(self.xp, self.number, args[0], node.type)]  # torch would round to float32 on the way
        if node.op not in _ELEMENTWISE or node.type not in types.FLOATS:
            return super().step(node, args, spare)
        for at in spare:
            if args[at].shape == broadcast(x.shape for x in args):
                return _ELEMENTWISE[node.op](*args, out=args[at])
        return _ELEMENTWISE[node.op](*args)


def _is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def _fused(node: Node, is_number: Callable[[Node], bool]) -> Node | None:
    if node.type not in ("float32", "float64"):
        return None
    if node.op == "where" and node.args[1:] == (constant(1, node.type), constant(0, node.type)):
        test = node.args[0]
        is_direct = test.op in _COMPARISONS and test.args[0].type == node.type
        return make("as a float", node.type, *test.args, attr=test.op) if is_direct else make("astype", node.type, test)
    for name, pattern, defaults in _patterns(node.type):
        if (found := matched(pattern, node)) and all(is_number(found[each]) for each in found if each != "x"):
            return make(name, node.type, *(defaults | found).values())
    return _shares_of_exp(node)


def _reading_tails(node: Node) -> Node | None:
    if all(arg.op != "expit" for arg in node.args) or node.op == "astype":
        return None
    args = [make("expit with its tail", x.type, *x.args) if x.op == "expit" else x for x in node.args]
    return make(node.op, node.type, *args, attr=node.attr)


@cache
def _patterns(type: str) -> list[tuple[str, Node, dict[str, Node]]]:
    """Each with the arguments of its function, in order."""
    x, a = placeholder("x", type), placeholder("a", type)
    below = apply("expm1", apply("minimum", x, 0))
    with_factor = {"x": x, "a": constant(1, type)}
    return [
        ("leaky", apply("where", x > 0, x, x * a), with_factor),
        ("exponential below 0", apply("where", x >= 0, x, below), with_factor),
        ("exponential below 0", apply("where", x >= 0, x, a * below), with_factor),
        ("gated by expit", x * apply("expit", x), {"x": x}),
        ("soft maximum with 0", apply("where", x >= 0, x, 0) + apply("log1p", apply("exp", -abs(x))), {"x": x}),
    ]


def _shares_of_exp(node: Node) -> Node | None:
    total = node.args[-1].args[-1] if node.op == "multiply" and node.args[-1].op == "divide" else node
    if total.op != "sum" or len(total.attr) != 1:
        return None
    x = placeholder("x", node.type)
    e = apply("exp", x - make("max", node.type, x, attr=total.attr))
    found = matched(e * (1 / make("sum", node.type, e, attr=total.attr)), node)
    return make("shares of exp", node.type, found["x"], attr=total.attr) if found else None
