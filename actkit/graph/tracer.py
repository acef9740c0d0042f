"""The stand-in for an array that a formula is called with. It records what is done to it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from actkit.graph import types
from actkit.graph.errors import UnknownAttribute, unknown_function, untraceable, users_line
from actkit.graph.node import Node, apply, astype, constant, make
from actkit.graph.operations import ELEMENTWISE

MAX_OPERATIONS = 10_000
MAX_ARRAYS = 64

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_UFUNC_HOMES = ("numpy", "numpy._core.umath", "scipy.special")


@dataclass(eq=False, repr=False)
class Recording:
    """One run of a formula. An `input` node's `attr` is (index into `arrays`, new axes to append to it)."""

    work: str
    result: str  # the float type of the operands
    stored: tuple[str | None, ...]  # the types that the result passes through
    has_axes: bool  # whether every operand array has an axis
    arrays: list[Any] = field(default_factory=list)  # an argument's position, or a captured array
    originals: dict[int, tuple[Any, Any, Node]] = field(default_factory=dict)
    operations: int = 0
    last_reduction: str = ""  # the user's line

    def array(self, source: Any, type: str) -> Node:
        if len(self.arrays) == MAX_ARRAYS:
            raise ValueError(f"a kernel takes at most {MAX_ARRAYS} arrays; split it{users_line()}")
        self.arrays.append(source)
        return make("input", type, attr=(len(self.arrays) - 1, 0))

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise ValueError(f"a kernel holds at most {MAX_OPERATIONS} operations; split it{users_line()}")


recording: ContextVar[Recording] = ContextVar("recording")


def current() -> Recording:
    if (active := recording.get(None)) is None:
        raise untraceable("a traced value was used outside its kernel", "return it from the kernel instead")
    return active


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unknown_function(name, UnknownAttribute)


xp: Any = _Namespace("actkit.traced")  # namespace.py fills it


def _operators(name: str) -> tuple[Any, Any, Any]:
    """The forward, reflected and in-place methods of one operator."""

    def forward(a: Any, b: Any) -> Any:
        return getattr(xp, name)(a, b)

    def in_place(a: Tracer, b: Any) -> Any:
        immutable = a.reduced and not a.ndim  # NumPy has a scalar here
        return forward(a, b) if immutable else a.become(forward(a, b))

    return forward, lambda a, b: forward(b, a), in_place


def _equality(name: str) -> Any:
    return lambda a, b: NotImplemented if isinstance(b, str | None) else getattr(xp, name)(a, b)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: call_numpy_style(name, (self, *args), keywords)


def _refuse(what: str, remedy: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **keywords: Any) -> NoReturn:
        raise untraceable(what, remedy)

    return method


class Tracer:
    """A value in a formula.

    `node` has the type that the value is stored in; `as_number` gives it in the working type. A `scalar` depends
    on no array and is kept in float64. A `reduced` value depends on arrays only through reductions. `typed` marks
    the result of `.astype`, which sets a result's type when it is returned.
    """

    __slots__ = ("ndim", "node", "owner", "reduced", "scalar", "typed")

    def __init__(
        self, node: Node, ndim: int = 0, *, scalar: bool = False, reduced: bool = False, typed: bool = False
    ) -> None:
        self.node, self.ndim, self.scalar, self.reduced, self.typed = node, ndim, scalar, reduced, typed
        self.owner = current()

    def like(self, node: Node, *, typed: bool = False) -> Tracer:
        return Tracer(node, self.ndim, scalar=self.scalar, reduced=self.reduced, typed=typed)

    def become(self, value: Tracer) -> Tracer:
        """Assign in place, so that other names for this array see the change, as they would in NumPy."""
        if self.scalar:
            return value
        if self.typed:
            value = value.astype(self.node.type)
        elif value.node.type == "bool" != self.node.type:
            value = +value
        if value.ndim < self.ndim or (value.reduced and not self.reduced):
            value = xp.full_like(self, value, value.node.type if value.typed else None)
        self.node, self.ndim, self.reduced, self.typed = value.node, value.ndim, value.reduced, value.typed
        return self

    def as_number(self, type: str | None = None) -> Node:
        return astype(self.node, type or current().work)

    def as_bool(self) -> Node:
        if self.node.op == "constant":
            return constant(bool(self.node.attr), "bool")
        return self.node if self.node.type == "bool" else apply("not_equal", combine("positive", self).node, 0)

    @property
    def dtype(self) -> Any:
        stored = self.typed or self.node.op == "input" or self.node.type == "bool"
        name = self.node.type if stored else current().result
        return name if name == "bfloat16" and "ml_dtypes" not in sys.modules else types.numpy_dtype(name)

    @property
    def shape(self) -> tuple[Tracer, ...]:
        return tuple(self.count(axis) for axis in range(-self.ndim, 0))

    @property
    def size(self) -> Tracer:
        return self.count(None)

    def count(self, axis: int | None) -> Tracer:
        """The length of an axis, as a run-time number."""
        return Tracer(make("count", "float64", self.node, attr=axis), scalar=True)

    device = None
    real, imag = property(lambda self: self), property(_method("imag"))

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __divmod__, __rdivmod__ = _operators("divmod")[:2]
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_method, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "bitwise_invert"))
    astype, clip, round, copy, conj = map(_method, ("astype", "clip", "round", "copy", "conj"))
    sum, mean, var, std, min, max = map(_method, ("sum", "mean", "var", "std", "min", "max"))
    __round__, __copy__ = round, copy

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    __bool__ = _refuse(
        "`if`, `and`, `or`, `not`, min() and max() need a value that is not known while tracing",
        "use np.where(condition, a, b), `&`, `|`, `~`, np.minimum or np.maximum; "
        "to branch on a number, name it in @actkit.kernel(static=[...])",
    )
    __float__ = __int__ = __index__ = __complex__ = __floor__ = __ceil__ = __trunc__ = _refuse(
        "a traced value is not a Python number",
        "use NumPy's functions, such as np.exp for math.exp, or name the number in @actkit.kernel(static=[...])",
    )
    __hash__ = _refuse("a traced value cannot be a key", "name the number in @actkit.kernel(static=[...])")
    __len__ = _refuse("len() must give a Python number", "write x.shape[0]")
    __getitem__ = __iter__ = _refuse(
        "indexing cannot be fused", "slice or reshape before the call, or select with np.where(condition, a, b)"
    )
    __setitem__ = _refuse("assignment to an index cannot be fused", "write x = np.where(condition, value, x)")
    __array__ = _refuse(
        "a traced value cannot become a NumPy array, or index one",
        "drop np.asarray(x), write x.astype(dtype) for a conversion, and call other code outside the kernel",
    )
    __matmul__ = __rmatmul__ = _refuse("`@` is not element-wise", "multiply the matrices outside the kernel")
    __lshift__ = __rshift__ = __rlshift__ = __rrshift__ = _refuse(
        "arithmetic in a kernel is floating, so there are no shifts", "multiply or floor-divide by a power of two"
    )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unknown_function(f".{name}", UnknownAttribute)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return xp

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        if method != "__call__":
            raise unknown_function(f"{ufunc.__name__}.{method}")
        if all(getattr(sys.modules.get(home), ufunc.__name__, None) is not ufunc for home in _UFUNC_HOMES):
            raise unknown_function(f"the custom ufunc {ufunc.__name__}")
        return call_numpy_style(ufunc.__name__, args, keywords)

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        if function.__module__ == "numpy.lib.scimath":  # the usual names, but complex results
            raise unknown_function(f"emath.{function.__name__}")
        return call_numpy_style(function.__name__, args, dict(keywords))

    def __repr__(self) -> str:
        return f"<traced {self.node.type} {'number' if self.scalar else 'array'}>"


def call_numpy_style(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a function of `xp`, seeing to the keywords that NumPy's functions have in common."""
    if name not in vars(xp):
        raise unknown_function(name)
    function, outs, mask = vars(xp)[name], keywords.pop("out", None), keywords.pop("where", True)
    out = outs[0] if isinstance(outs, tuple) else outs
    dtype = None if name == "astype" or name.endswith("_like") else keywords.pop("dtype", None)
    if mask is not True and (out is None or name in ("sum", "mean", "var", "std", "min", "max", "amin", "amax")):
        raise untraceable(f"{name}(where=...) cannot be fused", "write np.where(condition, new, old)")
    if not isinstance(out, Tracer | None):
        raise untraceable("a formula cannot write to an array outside it", "return the value and call with out=")
    try:
        result = function(*args, **{k: v for k, v in keywords.items() if k not in ("casting", "order", "subok")})
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside, not from binding
            raise
        remedy = "pass the arrays by position and the options by keyword, and leave out the others"
        raise untraceable(f"{name} was given arguments that cannot be fused", remedy) from None
    if isinstance(result, tuple) and (out is not None or dtype is not None):
        raise untraceable(f"{name} cannot be fused with out= or dtype=", "assign its results")
    result = result if dtype is None else result.astype(dtype)
    return result if out is None else out.become(result if mask is True else xp.where(mask, result, out))


def lift(value: Any) -> Tracer:
    """Bring a number or a captured array into the graph."""
    active = current()
    if isinstance(value, Tracer):
        if value.owner is not active:
            raise untraceable("a traced value of another kernel was captured", "pass it as an argument")
        return value
    if isinstance(value, bool | np.bool_):
        return Tracer(constant(bool(value), "bool"), scalar=True)
    if isinstance(value, NUMBERS):
        return Tracer(constant(float(value), "float64"), scalar=True)
    if isinstance(value, list | tuple | range):
        if (held := types.foreign_item(value)) and held != Tracer.__name__:
            raise untraceable(
                f"a list would reduce the {held} in it to its values", "stack it and pass it as an argument"
            )
        value = np.asarray(value)
    type = types.name_of(getattr(value, "dtype", None))
    if type not in types.BITS:
        kind = f"{type} data" if hasattr(value, "dtype") else value.__class__.__name__
        raise untraceable(f"a kernel cannot compute with {kind}", "use real numbers and arrays of them")
    if isinstance(value, np.generic):
        return lift(float(value))
    return Tracer(_capture(active, value, type), value.ndim)


def _capture(active: Recording, array: Any, type: str) -> Node:
    if any(hasattr(array, name) for name in ("mask", "index", "coords")) or getattr(array, "requires_grad", False):
        raise untraceable("capturing this array would lose its mask, labels or gradient", "pass it as an argument")
    if isinstance(array, np.ndarray) and array.__class__.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise untraceable(f"capturing a {array.__class__.__name__} would lose its meaning", "capture its plain values")
    if id(array) in active.originals:
        _, copy, node = active.originals[id(array)]
        if not isinstance(array, np.ndarray) or array.tobytes() == copy.tobytes():
            return node
    if isinstance(array, np.ndarray):
        copy = np.array(array)
    else:
        from array_api_compat import array_namespace

        copy = array_namespace(array).asarray(array, copy=True)
    node = active.array(copy, type)
    active.originals[id(array)] = array, copy, node  # holding the original keeps its id from being reused
    return node


def combine(op: str, *operands: Any) -> Tracer:
    """Record an element-wise operation of the table, or `positive`, which only converts to the working type."""
    active, values = current(), [lift(operand) for operand in operands]
    active.count_operation()
    scalar = all(value.scalar for value in values)
    type = "float64" if scalar else active.work
    if op == "positive":
        node = values[0].as_number(type)
    else:
        takes = ELEMENTWISE[op].takes
        node = apply(op, *(v.as_bool() if kind == "b" else v.as_number(type) for kind, v in zip(takes, values)))
    reduced = not scalar and all(value.scalar or value.reduced for value in values)
    return Tracer(node, max(value.ndim for value in values), scalar=scalar, reduced=reduced)
