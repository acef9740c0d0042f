"""Op templates, which say how to record one function on operands with given metadata, and their cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, ArrayMeta, Unfused, cuda_arrays
from actkit.fusion.lazy.recording import check_ready, deferred, values_of
from actkit.fusion.lazy.values import LazyValue, applied, expanded
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import DTYPES, is_constant
from actkit.ir.node import Node
from actkit.ir.program import Program, Shape
from actkit.ir.types import DType
from actkit.support.caches import BoundedDict
from actkit.trace.errors import ONLY_ACTKIT, users_place

_EQUAL_ONLY_IF_ALIKE = frozenset({int, bool, str, type, type(None)})  # unlike 0.0 and -0.0, or (1,) and (True,)
_cache = BoundedDict[tuple[Any, ...], Any](CACHE_SIZE)


class OpTemplate(NamedTuple):
    op: Program
    shape: Shape  # of the op's own output, which may have to be broadcast to that of the result
    meta: ArrayMeta  # of the result
    number_types: tuple[Any, ...] = ()  # for each operand, the dtype that it is converted to if it is a Python number
    is_conversion: bool = False

    def apply(self, values: Sequence[LazyValue]) -> LazyValue:
        value = applied(self.op, values, self.shape)
        pending.op_clock += not self.is_conversion
        if pending.on_pass:
            value.place = users_place(ONLY_ACTKIT)
        return expanded(value, self.meta.shape)

    def record(self, operands: Sequence[Any]) -> LazyValue:
        check_ready(self.meta.library)
        return self.apply(values_of(operands, self.number_types))

    def defer(self, operands: Sequence[Any], mask: LazyValue | None = None) -> Deferred:
        return deferred(self.record(operands), self.meta, mask)


def template_of(
    build: Callable[..., Node], metas: Sequence[ArrayMeta], types: Sequence[DType], result: ArrayMeta
) -> OpTemplate:
    """`build` gets a node for each operand, converted to the type that is given for it."""
    stored = [type if meta.is_weak else meta.type for meta, type in zip(metas, types)]
    nodes = [graphs.cast(node, type, result.library) for node, type in zip(graphs.inputs_of(stored), types)]
    op = Program.of([output := build(*nodes)])
    assert output.type == result.type
    shape = op.shapes([meta.shape for meta in metas])[output]
    return OpTemplate(op, shape, result, tuple(map(np.dtype, stored)), len(nodes) == 1 and output is nodes[0])


def cached(make: Callable[..., Any], *key: Any, **implied: Any) -> Any:
    """`make(*key, **implied)`, where the key must determine the keywords. A refusal is cached too."""
    if (found := _cache.get((make, *key))) is None:
        if any(type(each) is ArrayMeta and _is_being_captured(each.library) for each in key):
            raise Unfused("it was first met while a CUDA graph was being captured")
        found = _cache.add((make, *key), or_refusal(make, *key, **implied))
    if type(found) is str:
        raise Unfused(found)
    return found


def or_refusal(make: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The call's result, or else the reason that it gives for not fusing."""
    try:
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
