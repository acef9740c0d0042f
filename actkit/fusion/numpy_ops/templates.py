"""Op templates, which say how to record one function on operands with given metadata, and their cache.

A template learns its result's type and memory order by calling the library's own function on samples. NumPy's rules
for those are many, and change between versions, so they are not repeated here. Whatever the function refuses there is
left unfused, so the library also raises its own errors. Lengths are checked only when an op is recorded.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy import array

from actkit.backends.float_mode import numpys_own_loops
from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, LIBRARIES, NUMBER_METAS, ArrayMeta, Unfused, cuda_arrays, dense_meta
from actkit.fusion.lazy.recording import check_ready, deferred, prepare_reads, value_of
from actkit.fusion.lazy.values import LazyOp, LazyValue, expanded
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import DTYPES, is_constant
from actkit.ir import ops
from actkit.ir.node import Node, make
from actkit.ir.program import Program, Shape, broadcast
from actkit.ir.types import DType
from actkit.schedule import layout
from actkit.support.caches import BoundedDict

_EQUAL_ONLY_IF_ALIKE = frozenset({int, bool, str, type, type(None)})  # unlike 0.0 and -0.0, or (1,) and (True,)
_LARGEST_EXACT_FLOAT = 2**53  # up to here, float64 holds every integer
_cache = BoundedDict[tuple[Any, ...], Any](CACHE_SIZE)


class OpTemplate:
    reusable: Sequence[int] = ()  # the operands that would give the result their order, if NumPy could reuse them

    def __init__(self, op: LazyOp, metas: Sequence[ArrayMeta], result: ArrayMeta, number_types: Any = ()) -> None:
        """For each operand that is a Python number, `number_types` has the dtype that it is converted to."""
        self.op, self.meta, self.number_types = op, result, number_types or [None] * len(metas)
        self.is_reversed = any(each.is_reversed for each in (*metas, result))
        op.rounds = result.type.is_integer and op.is_elementwise and any(each.type.is_float for each in metas)
        # A float sum depends on its order, and so does the sign of an extreme that is zero. A GPU's time cannot be
        # read from the host's clock, so it has no part in races.
        self.is_exact = result.library is np and not any(node.type.is_float for node in op.program.reductions)

    def record(self, operands: Sequence[Any], target: Shape | None = None) -> LazyValue:
        """The value is broadcast to the shape of a target."""
        check_ready(self.meta.library, is_exact := self.is_exact and not self.op.function)
        prepare_reads(operands)
        args, weight = [], self.op.cost
        shape: Shape = ()
        for operand, number_type in zip(operands, self.number_types):
            if (kind := type(operand)) in NUMBER_METAS:
                args.append(LazyValue(None, (), (), number_array(operand, number_type), 0))
                continue
            args.append(arg := (operand.value or value_of(operand)) if kind is Deferred else pending.read(operand))
            weight += arg.weight
            if arg.shape != shape:
                shape = broadcast_shape(shape, arg.shape) if shape else arg.shape
        value = LazyValue(self.op, args, shape, None, weight)
        pending.idle_statements = 0
        if self.op.rounds:
            pending.before_rounding(value)
        if pending.profile:
            pending.profile.op(value, is_exact)
        if target is None or shape == target:
            return value
        if broadcast_shape(shape, target) != target:
            raise Unfused("its shapes do not broadcast")
        return expanded(value, target)

    def defer(self, operands: Sequence[Any], mask: LazyValue | None = None) -> Deferred:
        return deferred(self.record(operands), self.meta, mask)


def number_array(number: Any, dtype: Any) -> Any:
    if type(number) is int and abs(number) > _LARGEST_EXACT_FLOAT and dtype.kind not in "iu":
        raise Unfused(f"NumPy's functions differ in how they convert so large an integer to {dtype}")
    try:
        return array(number, dtype)
    except (OverflowError, ValueError):
        raise Unfused(f"the number {number!r} does not fit {dtype}") from None


@lru_cache(maxsize=256)
def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return broadcast(shapes)
    except ValueError:
        raise Unfused("its shapes do not broadcast") from None


def template_of(
    build: Callable[..., Node], metas: Sequence[ArrayMeta], types: Sequence[DType], result: ArrayMeta
) -> OpTemplate:
    """`build` gets a node for each operand, converted to the type that is given for it."""
    stored = [type if meta.is_weak else meta.type for meta, type in zip(metas, types)]
    inputs = graphs.inputs_of(stored)
    output = build(*(graphs.cast(node, type, result.library) for node, type in zip(inputs, types)))
    assert output.type == result.type
    return OpTemplate(shaped_op(output, inputs, metas), metas, result, [*map(np.dtype, stored)])


def shaped_op(output: Node, inputs: Sequence[Node], metas: Sequence[ArrayMeta]) -> LazyOp:
    """An op whose result takes its shape from every operand, even one that has no say in its values."""
    read = Program.of([output]).inputs
    for node, meta in zip(inputs, metas):
        output = make(ops.broadcast, output.type, output, node) if meta.shape and node not in read else output
    return LazyOp(output)


# Samples


def tried(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The result of a call, with a sample in place of each argument that is metadata."""
    args = tuple(arg.sample() if type(arg) is ArrayMeta else arg for arg in args)
    keywords = {name: arg.sample() if type(arg) is ArrayMeta else arg for name, arg in keywords.items()}
    try:
        with np.errstate(all="ignore"):
            return function(*args, **keywords)
    except Exception as error:
        raise Unfused(f"the library refuses these arguments ({type(error).__name__})") from None


def result_meta(result: Any, metas: Sequence[ArrayMeta]) -> ArrayMeta:
    """The metadata of a call's result, given its result on samples."""
    result = np.asarray(result) if type(result) in NUMBER_METAS else result
    if (library := LIBRARIES.get(type(result))) is None:
        raise Unfused("its result is not a plain array")
    if any(meta.library not in (None, library) for meta in metas):
        raise Unfused("it moves data between libraries")
    return dense_meta(library, result.dtype, result.shape, layout.axis_order(result.shape, "K", [result]))


# The cache


def cached(make: Callable[..., Any], *key: Any, **implied: Any) -> Any:
    """`make(*key, **implied)`, where the key must determine the keywords. A refusal is cached too."""
    if (found := _cache.get((make, key))) is None:
        if any(type(each) is ArrayMeta and _is_being_captured(each.library) for each in key):
            raise Unfused("it was first met while a CUDA graph was being captured")
        found = _cache.add((make, key), or_refusal(make, *key, **implied))
    if type(found) is str:
        raise Unfused(found)
    return found


def or_refusal(make: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The call's result, or else the reason that it gives for not fusing."""
    try:
        with numpys_own_loops():  # or the samples would choose a function's bits, in the first call only
            return make(*args, **keywords)
    except Unfused as refusal:
        return str(refusal)


def _is_being_captured(library: Any) -> bool:
    """Whether work on this library's arrays would go into a CUDA graph. Work on samples must stay out of one."""
    return library not in (None, np) and cuda_arrays().uploads.is_capturing(library.cuda.get_current_stream())


class StaticArgs(tuple[Any, ...]):
    """A call's arguments beside its operands. As a key, it tells 1 from 1.0 and True."""

    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __new__(cls, /, *args: Any, **keywords: Any) -> Self:
        self = tuple.__new__(cls, (*keywords, *map(key_of, (*args, *keywords.values()))))
        self.args, self.keywords = args, keywords
        return self


def key_of(constant: Any) -> Any:
    kind = type(constant)
    if kind in _EQUAL_ONLY_IF_ALIKE or (kind in DTYPES and constant.isbuiltin == 1):
        return kind, constant
    if not is_constant(constant):
        raise Unfused(f"an argument is a {kind.__name__}")
    return repr(constant)
