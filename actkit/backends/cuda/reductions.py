"""A reduction of an element-wise program, fused into a `cupy.ReductionKernel`: the full array is never stored."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from actkit.backends.cuda.arrays import resident, uploaded
from actkit.backends.cuda.elementwise import copied, identity, kernel_name
from actkit.backends.cuda.formula import C_TYPES, OPTIONS, block, function, parameter_type
from actkit.graph import types
from actkit.graph.evaluate import identity_of
from actkit.graph.lock import LOCK
from actkit.graph.node import Node
from actkit.graph.program import Program, broadcast, reduced_shape

_LONGEST = 1 << 14  # CuPy gives each result one block at most, so a longer axis is reduced in pieces
# CuPy starts 512 threads to a block, and gives no launch bounds. A block has 65,536 registers.
_FITTING_A_BLOCK = "--maxrregcount=128"

# CuPy's threads each add their share in sequence. Carrying the rounding errors along makes up for that.
_SUM = """\
struct Partial {
  Real sum, error;
  __device__ Partial(Real sum, Real error = 0) : sum(sum), error(error) {}
  __device__ Real value() const { return sum - sum == 0 ? sum + error : sum; }
};
__device__ __forceinline__ Partial combine(Partial a, Partial b) {
  const Real sum = a.sum + b.sum, from_b = sum - a.sum;
  return Partial(sum, (a.sum - (sum - from_b)) + (b.sum - from_b) + (a.error + b.error));
}
"""
_EXPRESSIONS = {  # the type of a partial result, two of them combined, and its value
    "sum": ("Partial", "combine(a, b)", "a.value()"),
    "integer sum": ("Real", "(Real)((unsigned long long)a + (unsigned long long)b)", "a"),  # only these may wrap
    "prod": ("Real", "a * b", "a"),
    "integer prod": ("Real", "(Real)((unsigned long long)a * (unsigned long long)b)", "a"),
    "max": ("Real", "a > b || a != a ? a : b", "a"),
    "min": ("Real", "a < b || a != a ? a : b", "a"),
}


def reduce(name: str, program: Program, reduction: Node, inputs: Sequence[Any]) -> Any:
    """The program's one result, reduced as the node says."""
    shape = broadcast(array.shape for array in inputs)
    if 0 in shape:
        return cupy.full(reduced_shape(shape, reduction.attr), identity_of(reduction), reduction.type)
    values = [value if isinstance(value, np.generic) else cupy.broadcast_to(value, shape) for value in _ready(inputs)]
    first, *others = sorted(reduction.attr, key=lambda axis: -shape[axis])
    partial = _along(name, program, reduction, values, shape, first + len(shape))
    for axis in (axis for axis in others if shape[axis] > 1):
        partial = _along(name, identity(reduction.type), reduction, [partial], partial.shape, axis + len(shape))
    return partial


def _ready(inputs: Sequence[Any]) -> list[Any]:
    """As CuPy's own indexing needs them: on the device unless 0-d, aligned, and the halves as their bits."""
    values = []
    for array in inputs:
        value = uploaded(array) if isinstance(array, np.ndarray) and array.ndim else resident(array)
        if not isinstance(value, np.generic):
            value = copied(value) if any(step % value.itemsize for step in (value.data.ptr, *value.strides)) else value
            value = value.view(np.uint16) if types.name_of(value.dtype) in types.HALVES else value
        values.append(value)
    return values


def _along(name: str, program: Program, reduction: Node, values: list[Any], shape: tuple[int, ...], axis: int) -> Any:
    type = reduction.type
    kernel, start = _kernel(name, program, reduction.op), np.dtype(type).type(identity_of(reduction))
    if shape[axis] <= _LONGEST:
        return kernel(*values, start, axis=axis, keepdims=True)
    whole, rest = divmod(shape[axis], _LONGEST)
    partial = cupy.empty(_with_length(shape, axis, whole + (rest > 0)), type)
    for first, count, length in [(0, whole, _LONGEST), (whole, 1, rest)][: 1 + (rest > 0)]:
        pieces = [_pieces(value, axis, first * _LONGEST, count, length) for value in values]
        kernel(*pieces, start, _pieces(partial, axis, first, count, 1), axis=axis + 1, keepdims=True)
    return _along(name, identity(type), reduction, [partial], partial.shape, axis)


def _pieces(value: Any, axis: int, start: int, count: int, length: int) -> Any:
    """A view in which `axis`, from `start` on, is cut into two axes: `count` pieces of `length` elements."""
    if isinstance(value, np.generic):
        return value
    shape, strides = value.shape, value.strides
    return cupy.ndarray(
        (*shape[:axis], count, length, *shape[axis + 1 :]),
        value.dtype,
        value.data + start * strides[axis],
        (*strides[:axis], length * strides[axis], *strides[axis:]),
    )


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _kernel(name: str, program: Program, op: str) -> Any:
    with LOCK:
        if (key := ("cuda", op)) not in program.cache:
            program.cache[key] = _new_kernel(name, program, op)
        return program.cache[key]


def _new_kernel(name: str, program: Program, op: str) -> Any:
    type, inputs = program.outputs[0].type, {f"x{node.attr}": node.type for node in program.inputs}
    term = block(
        f"__device__ __forceinline__ Real term({', '.join(f'{C_TYPES[t]} {x}' for x, t in inputs.items())})",
        ["Real y;", f"formula({', '.join([*inputs, 'y'])});", "return y;"],
    )
    partial, combined, value = _EXPRESSIONS.get(f"integer {op}" if type in types.INTEGERS else op, _EXPRESSIONS[op])
    # `start` is an argument because CuPy hands kernels of one input to CUB, a path that cannot be tested off a GPU.
    return cupy.ReductionKernel(
        ", ".join([*(f"{parameter_type(t)} {x}" for x, t in inputs.items()), f"{type} start"]),
        f"{type} y",
        map_expr=f"term({', '.join(inputs)})",
        reduce_expr=combined,
        post_map_expr=f"y = {value}",
        identity="start",
        name=kernel_name(f"{name}_{op}"),
        reduce_type=partial,
        preamble="\n".join([function(program), f"typedef {C_TYPES[type]} Real;", *term, _SUM * (partial == "Partial")]),
        options=(*OPTIONS, _FITTING_A_BLOCK),
    )
