"""One element-wise launch, prepared once for a layout and then repeated at little cost to the host."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import cupy
import numpy as np

from actkit.backends import memory
from actkit.backends.cuda.arrays import addresses, extent
from actkit.backends.cuda.formula import OPTIONS
from actkit.backends.cuda.loop import source
from actkit.backends.cuda.plan import WIDE_BYTES, Loop, plan
from actkit.graph import types
from actkit.graph.lock import LOCK
from actkit.graph.node import make
from actkit.graph.program import Program, Shape

_BLOCK_SIZE = 256


def kernel_name(name: str) -> str:
    """For profilers. Without the prefix, `tanh` and the like would collide with CUDA's own."""
    return "actkit_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def prepare(
    name: str, program: Program, shape: Shape, operands: Sequence[Any], *, fresh: bool, fixed: int = 0
) -> Callable[..., Any]:
    """A function of inputs and outputs with the shapes, strides and types of `operands`, which it must be safe to run.

    It launches the kernel and returns the last output. It returns `NotImplemented` instead if a device, an
    alignment or an overlap is not as planned. `fresh` says that the outputs are always new, and so overlap nothing.
    The first `fixed` inputs are numbers that keep their present values.
    """
    loop, starts, geometry, threads = plan(program, shape, operands)
    kernel, device = _kernel(name, program, loop), operands[-1].data.device_id
    arrays = [at for at, operand in enumerate(operands) if not isinstance(operand, np.generic)]
    pointers = [(at, operands[at].data.ptr % WIDE_BYTES, start) for at, start in zip(arrays, starts)]
    pairs = [] if fresh else product(pointers, pointers[-len(program.outputs) :])
    hazards = [
        (a, out, *_hazard(operands[a], operands[out], a < len(program.inputs), start - out_start))
        for (a, _, start), (out, _, out_start) in pairs
        if a < out
    ]
    template: list[Any] = [*operands[:fixed], *[None] * (len(operands) - fixed), *geometry]
    numbers = [at for at in range(fixed, len(operands)) if at not in arrays]
    current_device = cupy.cuda.runtime.getDevice

    def launch(*given: Any) -> Any:
        if current_device() != device:  # CuPy would run on the current one
            return NotImplemented
        arguments = template.copy()
        for at in numbers:
            arguments[at] = given[at]
        for at, misalignment, start in pointers:
            data = given[at].data
            pointer = data.ptr
            if pointer % WIDE_BYTES != misalignment or data.device_id != device:
                return NotImplemented
            arguments[at] = pointer + start
        for at, out, low, high, harmless in hazards:
            if low < (distance := arguments[at] - arguments[out]) < high and distance not in harmless:
                return NotImplemented
        kernel(*arguments, size=threads, block_size=_BLOCK_SIZE)
        return given[-1]

    return launch


def _hazard(array: Any, out: Any, is_input: bool, shift: int) -> tuple[int, int, set[int]]:
    """The distances from `out` between which `array` may overlap it, and those of them known to do no harm."""
    (low, high), (out_low, out_high) = extent(array), extent(out)
    harmless = {array.data.ptr - out.data.ptr + shift}
    if is_input and (array.shape, array.strides, array.itemsize) == (out.shape, out.strides, out.itemsize):
        harmless.add(0)
    return out_low - high + shift, out_high - low + shift, harmless


def _kernel(name: str, program: Program, loop: Loop) -> Any:
    with LOCK:
        if loop not in program.cache:
            parameters, preamble, operation = source(program, loop)
            program.cache[loop] = cupy.ElementwiseKernel(
                parameters, "", operation, kernel_name(name), preamble=preamble, options=OPTIONS, no_return=True
            )
        return program.cache[loop]


def unaliased(value: Any, outs: Sequence[Any]) -> Any:
    """An input, or a copy of it if writing to `outs` could change it before it is read. CuPy never makes that copy."""
    if isinstance(value, np.generic) or not any(memory.clobbered(addresses(value), addresses(out)) for out in outs):
        return value
    return copied(value)


def copied(array: Any) -> Any:
    """Dense, and in the same order. Unlike CuPy's own copy, it takes an unaligned array."""
    copy = memory.allocator(cupy.ndarray, array.shape, memory.axis_order(array.shape, "K", [array]), array.dtype)()
    return prepare("copy", _COPIES[array.itemsize], array.shape, [array, copy], fresh=True)(array, copy)


def identity(type: str) -> Program:
    return Program.of([make("input", type, attr=0)])


_COPIES = {types.BITS[type] // 8: identity(type) for type in ("uint8", "uint16", "uint32", "uint64")}
