"""Whether a FunctionTransformer's function may join a pass: it must be pure, element-wise, and mean what NumPy does."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn import get_config

from actkit.ir import ops, types
from actkit.ir.node import Node, Op, walk
from actkit.sklearn import tables
from actkit.trace.captured import guards, trusted
from actkit.trace.captured.bytecode import TRACED
from actkit.trace.captured.reads import reads_of
from actkit.trace.context import CallTypes, Slot, current
from actkit.trace.trace import trace
from actkit.trace.type_tests import may_see_stand_in

_SIDE_EFFECTS = {"print", "warn", "append", "extend", *trusted.LOGGING}
_EXACT_AND_SMOOTH = {ops.multiply, ops.negative, ops.abs, ops.maximum, ops.minimum, ops.where}
# A sum is not among these: it may cancel, as exp(x) - 1 does, and leave little but the last bit.
_SMOOTH: set[Op] = {*_EXACT_AND_SMOOTH, ops.isnan, ops.isinf, ops.isfinite, ops.less, ops.exp, ops.expm1, ops.expit}
_SMOOTH |= {ops.tanh, ops.sin, ops.cos, ops.atan, ops.asinh, ops.erf, ops.with_differential, ops.tangent}
_EXACT = {*_EXACT_AND_SMOOTH, ops.add, ops.subtract, ops.divide, ops.sqrt, ops.astype, ops.sign, ops.copysign}
_EXACT |= {ops.round, ops.floor, ops.ceil, ops.trunc}
_INEXACT_PRODUCTS = {"degrees", "rad2deg", "radians", "deg2rad", "float_power"}  # NumPy rounds these otherwise


class CannotJoin(Exception):
    """Says why a step cannot join a pass, and must run as it is."""


class Formula(NamedTuple):
    apply: Callable[[Any], Any]
    nan: Literal["keeps", "fills", "rejects", "unchecked"] = "keeps"  # the first three also reject infinity
    is_exact: bool = True  # it has scikit-learn's very bits
    is_smooth: bool = True  # a last bit of its input cannot make a jump in its result
    is_in_place: bool = False  # it overwrites or returns its input
    holds: Callable[[], bool] | None = None  # whether the state that its function captures is unchanged


def function_transformer(step: Any, sample: Any) -> Formula:
    function, keywords = (lambda x: x, {}) if step.func is None else (step.func, dict(step.kw_args or {}))
    kind = type(sample) if tables.is_frame(sample, "pandas") and not step.validate else np.ndarray
    dtype = np.asarray(sample).dtype
    if dtype not in tables.FLOATS or (tables.is_frame(sample, "polars") and not step.validate):
        if not isinstance(function, np.ufunc):  # a ufunc converts such data first, but other code follows its rules
            raise CannotJoin("its function is given other data than floats of NumPy or pandas")
        dtype = np.dtype(float)

    read = reads_of(function, [(None, TRACED), *keywords.items()])
    read.arrays_in_place(None)  # so the guards cover the contents of captured arrays
    called, checks, arguments = read.library_calls | read.names, tuple(read.guards), [None, *keywords.values()]
    if read.cause:
        raise CannotJoin(f"its function {read.cause[0]}")
    if called & _SIDE_EFFECTS or callable(step.feature_names_out):
        raise CannotJoin("its function may have a side effect")
    if read.catches_errors or any(map(may_see_stand_in, called)):
        raise CannotJoin("its function catches errors, or inspects its argument")

    def apply(x: Any) -> Any:
        """Only the function may see a frame. In what follows, pandas' `sum` would skip NaN."""
        return function(x.but(array_class=kind), **keywords).but(array_class=np.ndarray)

    nodes, is_in_place, returned = _graph(lambda x: function(x, **keywords), dtype, kind)
    output = getattr(step, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
    if step.feature_names_out is None and output != "default" and (output != "pandas" or returned is np.ndarray):
        raise CannotJoin("it warns that its function does not follow set_output")
    if output == "polars" and returned is not np.ndarray:
        raise CannotJoin("Polars makes nulls of the NaN in a pandas frame")
    inexact = {node for node in nodes if not _is_exact(node, called)}
    if not _is_smooth(nodes, inexact):
        raise CannotJoin("a last bit within its function could change the result by more")
    holds = (lambda: guards.fetch_all(checks, arguments) is not None) if checks else None
    is_smooth = _is_smooth(nodes, {arg for node in nodes for arg in node.args if _is_table(arg)})
    return Formula(apply, "rejects" if step.validate else "unchecked", not inexact, is_smooth, is_in_place, holds)


def _graph(function: Callable[[Any], Any], dtype: Any, kind: type) -> tuple[list[Node], bool, type]:
    """The operations on the table, whether they overwrite or return it, and the class of their result."""
    seen, work = list[Any](), types.of(dtype)

    def record(arguments: list[Any]) -> Any:
        current().captured.history = {}  # with one, it lists the numbers that it meets
        x, table = arguments[0], arguments[0].node
        y = function(x)
        is_in_place = x.node is not table or y.node is table
        seen.extend([walk(y.nodes), is_in_place, y.array_class, current().captured.constants])
        return y

    slot, call_types = Slot("array", True, work, 2, array_class=kind), CallTypes(work, work, None, (), None)
    traced = trace(record, [slot], [None], call_types)
    every_node, is_in_place, returned, numbers = seen
    arrays = [array for array, _ in traced.arrays if not isinstance(array, int)]
    if not traced.formula.is_elementwise or any(array.ndim > 1 or type(array) is not np.ndarray for array in arrays):
        raise CannotJoin("its function is not element-wise")
    nodes = [node for node in every_node if node.args and any(map(_is_table, walk([node])))]
    # In a kernel, integers do not wrap and bools add up, and a wide number or array does not widen the data.
    is_mixed = any(node.type not in (work, types.bool_) and node.op is not ops.where for node in nodes)
    if is_mixed or np.result_type(dtype, *numbers, *arrays) != dtype:
        raise CannotJoin("its function computes in another type")
    return nodes, is_in_place, returned


def _is_table(node: Node) -> bool:
    return node.op is ops.argument and node.view.array == 0


def _is_exact(node: Node, called: set[str]) -> bool:
    if node.op is ops.multiply:  # `x**3` becomes products
        has_square = any(arg.op is ops.multiply and arg.args[0] is arg.args[1] for arg in node.args)
        return not has_square and called.isdisjoint(_INEXACT_PRODUCTS)
    return node.op in _EXACT or node.type == types.bool_


def _is_smooth(nodes: list[Node], sources: set[Node]) -> bool:
    """Whether a last bit of these values stays that small, on its way through the nodes."""
    reached = set(sources)
    for node in nodes:
        if reached.isdisjoint(node.args):
            continue
        if node.op is ops.where and node.args[0] in reached and node.args[0].op is ops.less:
            is_smooth = {*node.args[1:]} == {*node.args[0].args}  # a minimum or a maximum, as in pandas' `clip`
        else:
            is_smooth = node.op in _SMOOTH or (node.op is ops.divide and node.args[1] not in reached)
        if not is_smooth:
            return False
        reached.add(node)
    return True
