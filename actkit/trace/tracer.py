"""The tracer, which stands in for an array or a number in a formula, and records the operations on it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Axes, Node, astype, constant, make, walk
from actkit.ir.types import DType
from actkit.support.libraries import foreign_item, has_own_arithmetic
from actkit.trace import array_classes, errors, type_tests
from actkit.trace.context import SMALL, TraceContext, Width, current, torch_grad_mode
from actkit.trace.display import TEXT_REMEDY, require_only_shown
from actkit.trace.dtypes import shown_dtype
from actkit.trace.errors import FUSE_CAN, TraceError, UnknownAttribute, misuse, unknown_function, untraceable
from actkit.trace.frames import is_in_operator
from actkit.trace.integers import Arithmetic, Integer
from actkit.trace.type_tests import reading_frame

NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_UFUNC_HOMES = ("numpy", "numpy._core.umath", "scipy.special")
_TAKE_WHERE = {prefix + name for prefix in ("", "nan") for name in ("sum", "prod", "mean", "var", "std", "min", "max")}
_TAKE_WHERE |= {"amin", "amax", "any", "all"}  # to these reductions, `where` says which elements count
_TOTALS_ARE_ARRAYS = ("torch", "cupy", "xarray", "array_api_strict")
_KNOW_TRACERS = ("actkit", "array_api_compat")  # a tracer shows these packages its own class


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unknown_function(name, UnknownAttribute)


xp: Any = _Namespace("actkit.traced")  # namespace.py and reductions.py fill it


def define(*aliases: str) -> Callable[[Any], Any]:
    """Make a function one of `xp`'s, under its own name or these."""

    def add(function: Any) -> Any:
        vars(xp).update(dict.fromkeys(aliases or [function.__name__], function))
        return function

    return add


def _operators(name: str) -> tuple[Any, Any, Any]:
    """The forward, reflected and in-place methods of one operator."""

    def forward(a: Any, b: Any) -> Any:
        if name in ("multiply", "power") and _is_matrix_product(name, a, b):
            raise misuse("`*` and `**` are matrix products for this class", "pass an array, or write np.multiply(a, b)")
        return getattr(xp, name)(a, b)

    def reflected(a: Tracer, b: Any) -> Any:
        type_tests.withdraw_hidden_test()
        return forward(b, a)

    def in_place(a: Tracer, b: Any) -> Any:
        result = forward(a, b)
        if a.is_immutable:
            return result
        if not array_classes.rebinds(a.array_class):
            return a.become(result)
        # The new array keeps the type that `.astype` gave, unless the library would promote it.
        is_same_kind = a.typed and (a.node.type.is_float or (a.node.type.is_integer and result.exact))
        is_kept = is_same_kind and (lift(b).scalar or np.can_cast(lift(b).dtype, a.dtype))
        return result.astype(a.node.type) if is_kept else result

    return forward, reflected, in_place


def _is_matrix_product(operator: str, *operands: Any) -> bool:
    if not any(type(x) is Tracer and array_classes.is_matrix(x.array_class) for x in operands):
        return False
    return not _is_in_built_in() and all(map(np.ndim, operands[:1] if operator == "power" else operands))


def _is_in_built_in() -> bool:
    """Whether the running operator is in actkit's own code, where it means the same on every class of array."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return errors.package_of(frame) == "actkit"


def _comparison(name: str) -> Callable[[Tracer, Any], Any]:
    def method(a: Tracer, b: Any) -> Any:
        if name in ("equal", "not_equal") and isinstance(b, str | None):
            return NotImplemented
        compare = getattr(xp, name)
        array = b if type(b) is Tracer and not a.ndim else a  # a number leaves the comparison to an array
        if array.ndim and array_classes.orders_nan(array.array_class) and not _is_in_built_in():
            a_is_nan, b_is_nan = xp.isnan(a), xp.isnan(b)
            return xp.where(a_is_nan | b_is_nan, compare(a_is_nan, b_is_nan), compare(a, b))
        return compare(a, b)

    return method


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **keywords: call_numpy_style(name, (self, *args), keywords)


def _librarys_method(name: str) -> Callable[..., Any]:
    """A method whose meaning depends on the library of the array that the value stands for."""

    def method(self: Tracer, *args: Any, **keywords: Any) -> Any:
        kind, axis = self.array_class, next(iter(args), keywords.get("axis"))
        if name != "clip":
            array_classes.check_defaults(kind, self.ndim, name, args, keywords)
        axes = name in ("sum", "mean", "var", "std") and array_classes.is_from(kind, "torch") and xp._static_axis(axis)
        if isinstance(axes, tuple) and not axes:
            raise misuse(f".{name}(()) takes every axis in torch, but none in NumPy", f"write np.{name}(x, axis)")
        result = call_numpy_style(name, (self, *args), keywords, kind)
        return result.but(is_pair=True) if array_classes.gives_pair(kind, name, axis) else result

    return method


def _needs_value(what: str, remedy: str) -> Callable[..., NoReturn]:
    """A method that would need the value. Its error advises a static argument only where that would help."""

    def method(self: Tracer, *args: Any, **keywords: Any) -> NoReturn:
        leaves = {node.op for node in walk([self.node]) if not node.args}
        if self.scalar and ops.argument not in leaves:
            raise untraceable(what, f"{remedy}; or name the number in @actkit.kernel(static=[...])")
        length = "; or pass the length as an argument that is named in static=[...]"
        raise untraceable(what, remedy + length * self.scalar)

    return method


class Selection(NamedTuple):
    """Marks x[mask]. It is computed for all of x, and can only be assigned back through the same mask."""

    mask: Node
    line: str  # the user's line, for an error's message
    lost_axes: int  # the mask's axes become one


@dataclass(eq=False, repr=False)
class Tracer:
    """A value in a formula. promotion.py has the rules by which an operation makes one from others.

    A formula can read every attribute here, so their names avoid those of tables and images, such as `width`.
    """

    node: Node  # in the type that it is stored in, but a computed integer is here as a float
    axes: Axes = ()  # see axes.py
    _: KW_ONLY
    graph_ndim: int = 0  # how many axes its node has, the dropped ones included
    exact: Integer | None = None  # set for a computed integer; `integer` also gives one for an input
    scalar: bool = False  # it depends on no array
    reduced: bool = False  # it depends on arrays only through reductions
    has_dropped_axes: bool = False  # it depends on a reduction that dropped some axes, but not all
    typed: bool = False  # it comes from `.astype`, which sets a result's type when it is returned
    data_width: Width = Width.ANY
    integer_type: DType | None = None  # how it is returned, if it is a sum of integers or a selection among wide ones
    promoted: frozenset[DType] = frozenset()  # the types of the arrays that NumPy would find its dtype from
    is_python_number: bool = False  # a scalar that no NumPy scalar in the formula went into
    array_class: type = np.ndarray  # of the argument that it stands for, or of what the plain function would compute
    is_pair: bool = False  # it is the values of torch's `.max(axis)`, which gives their indices too
    selection: Selection | None = None
    owner: TraceContext = field(default_factory=current)
    # The values that would share its memory in NumPy: a reference to each, and how to make that from this one.
    aliases: tuple[tuple[Callable[[], Tracer | None], Callable[[Tracer], Tracer]], ...] = ()

    @staticmethod
    def of_array(node: Node) -> Tracer:
        width, axes = Width.of(node.type), node.view.axes
        kept, own = node.type if width is Width.WIDE and node.type.is_integer else None, frozenset([node.type])
        return Tracer(node, axes, graph_ndim=len(axes), data_width=width, integer_type=kept, promoted=own)

    @property
    def ndim(self) -> int:
        return len(self.axes) - (self.selection.lost_axes if self.selection else 0)

    @property
    def is_number(self) -> bool:
        """If a call has no array, its first number is an input, and so is no `scalar`."""
        return self.scalar or self.owner.origin_of(self.real.node) == "number"

    @property
    def is_immutable(self) -> bool:
        """Whether the plain function would have a scalar here. Some libraries' totals are arrays with no axes."""
        is_total = self.reduced and not self.ndim
        return self.scalar or (is_total and not array_classes.is_from(self.array_class, *_TOTALS_ARE_ARRAYS))

    def but(self, **changes: Any) -> Tracer:
        """A copy. `dataclasses.replace` would be misled by `__class__`."""
        return Tracer(**{**vars(self), "aliases": (), **changes})

    def like(self, node: Node, width: Width, *, typed: bool = False, exact: Integer | None = None) -> Tracer:
        """Another value of the same shape."""
        is_python_number = self.is_python_number and not typed
        x = self.but(node=node, data_width=width, typed=typed, exact=exact, is_python_number=is_python_number)
        x.integer_type, x.is_pair, x.array_class = None, False, array_classes.of_result([self])
        x.promoted = frozenset([node.type]) if typed or node.type == types.bool_ else self.promoted
        return x

    def become(self, value: Tracer, source: Tracer | None = None) -> Tracer:
        """Assign in place, so that this array's other names and its views see the change, as they would in NumPy.

        `source` is the view that has been assigned to, if the change comes from one.
        """
        if self.scalar:
            return value
        if value.selection and not self.selection:
            value.require_whole()
        if self.typed:
            value = value.astype(self.node.type)
        elif value.node.type == types.bool_ != self.node.type:
            value = +value
        if len(value.axes) < len(self.axes) or value.scalar or (value.reduced and not self.reduced):
            value = xp.broadcast_like(value, self)
        aliases = tuple(each for each in self.aliases if each[0]() is not None and len(value.axes) == len(self.axes))
        vars(self).update(vars(value), array_class=self.array_class, promoted=self.promoted, aliases=aliases)
        for reference, converted in aliases:
            if (alias := reference()) is not None and alias is not source:
                alias.become(converted(self), self)
        return self

    def require_whole(self) -> None:
        if self.selection:
            raise TraceError(
                "x[mask] has a length that depends on the data: assign it back, as in y[mask] = f(x[mask]), "
                "or write np.where(mask, x, 0) or x.mean(where=mask). " + FUSE_CAN + self.selection.line
            )

    def refuse_pair(self) -> None:
        if self.is_pair:
            remedy = "write np.max(x, axis) for the values alone, and x.argmax(axis) for the indices"
            raise misuse("in torch, .max(axis) and .min(axis) give a pair of values and indices", remedy)

    @property
    def nodes(self) -> list[Node]:
        """Every node that the value holds."""
        exact = self.exact
        parts = (exact.node, exact.above, exact.overflowed, exact.fallback) if exact else ()
        return [self.node, *(part for part in (*parts, self.selection and self.selection.mask) if part)]

    @property
    def is_surely_float(self) -> bool:
        return self.exact is None and self.node.type.is_float and self.node.op not in (ops.number, ops.count)

    def integer(self) -> Integer | None:
        """Its exact integer, or None for a float. For a number argument, this specializes the trace on its range."""
        node, active = self.node, self.owner
        if self.is_surely_float or (self.typed and node.type.is_float) or active.types.work.is_integer:
            return None
        arithmetic = Arithmetic(widest := active.types.widest_integer, types.float64)
        if self.exact is not None or node.op is ops.count:
            return self.exact or arithmetic.length(node)
        if node.op is not ops.number:
            return arithmetic.of(node, active.bounds_of(node) if node.op is ops.argument else None)
        if (bounds := active.specialize(node, "range")) is None:
            return None
        type = types.int32 if bounds == SMALL else widest if bounds[0] else types.unsigned(widest.bits)
        return arithmetic.of(make(ops.number, type, attr=node.index), bounds)

    def as_number(self, type: DType | None = None) -> Node:
        """Its node in a float type, which by default is the one that an operation on it would be computed in."""
        type = type or float_type(self.data_width, self.scalar)
        return astype(self.node, type) if self.exact is None else self.exact.converted(type)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """`isinstance` falls back on this, so a value answers a type test as what it stands for."""
        frame = reading_frame()
        if errors.package_of(frame) in _KNOW_TRACERS:
            return Tracer
        if not self.is_number and not type_tests.is_testing_a_type(frame):
            type_tests.postpone_hidden_test(frame)
            return Tracer
        kind: type[Any] = array_classes.as_tested(self.true_class())
        type_tests.refuse_abstract_test(frame, Tracer, kind)
        return kind

    def true_class(self) -> type[Any]:
        if self.owner.origin_of(self.node) == "number" and not self.typed:
            given: type[Any] = self.owner.specialize(self.node, "class")
            return given
        if self.scalar and self.array_class is np.ndarray:
            return self._class_of_number()
        for node in walk([self.node]):
            if node.op is ops.argument and self.owner.position_of(node) is not None:
                self.owner.specialize(node, "class")
        if self.scalar or (self.node.op is ops.argument and not self.reduced):
            return self.array_class
        return array_classes.of_computed(self.array_class, self.ndim, self.plain_type() or self.dtype)

    def plain_type(self) -> DType | None:
        """The type that the plain function has for a computed array, unless that is a wider float than the kernel's."""
        if self.typed or self.scalar or self.node.op is ops.argument or self.node.type == types.bool_:
            return None
        if self.exact:
            integers = [types.widened(each) for each in self.promoted if each.is_integer]
            integers += [types.of(each) for each in self._numpy_scalars() if issubclass(each, np.integer)]
            return types.of(np.result_type(*integers or [self.owner.types.widest_integer]))
        floats = [each for each in self.promoted if each in types.FLOATS]
        return None if not floats else floats[0] if len(floats) == 1 and floats != [types.float64] else self.node.type

    def _numpy_scalars(self) -> list[type[np.generic]]:
        """The classes of those among the numbers that it is computed from."""
        given = [self.owner.specialize(node, "class") for node in walk(self.nodes) if node.op is ops.number]
        return [kind for kind in given if issubclass(kind, np.generic)]

    def _class_of_number(self) -> type[Any]:
        """A computed number is NumPy's if one of NumPy's scalars or functions went into it."""
        plain = bool if self.node.type == types.bool_ else float if self.integer() is None else int
        if not (numpys := self._numpy_scalars()) and self.is_python_number:
            return plain
        return (np.result_type(self.dtype) if self.typed or plain is bool else np.result_type(*numpys, plain())).type

    @property
    def dtype(self) -> Any:
        name, call_types, frame = self.node.type, self.owner.types, reading_frame()
        if self.is_number and errors.is_users(frame) and issubclass(kind := self.true_class(), np.generic):
            return np.dtype(kind)
        if not self.typed and name != types.bool_:
            origins = {"list": name if call_types.precision else call_types.work, "number": types.float64}
            is_input, origin = self.node.op is ops.argument, self.owner.origin_of(self.node)
            name = origins.get(origin, name) if is_input else call_types.natural
            name = self.node.type if is_input and call_types.work.is_integer else name
            name = (errors.is_users(frame) and self.plain_type()) or name
        return shown_dtype(name, self.array_class, self.ndim, frame)

    @property
    def shape(self) -> tuple[Tracer, ...]:
        return tuple(self.size_along((axis,)) for axis in self.axes)

    @property
    def size(self) -> Tracer:
        return self.size_along(self.axes)

    def size_along(self, axes: Axes) -> Tracer:
        """The product of the lengths at these positions, as a run-time number."""
        self.require_whole()
        return Tracer(make(ops.count, types.float64, self.real.node, attr=axes), scalar=True, is_python_number=True)

    @property
    def device(self) -> Any:
        return "cpu" if issubclass(self.array_class, np.ndarray) else self.owner.device()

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
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __getitem__, __setitem__ = _method("_get_item"), _method("_set_item")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(_comparison, ("equal", "not_equal"))
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "bitwise_invert"))
    astype, round, copy, conj = map(_method, ("astype", "round", "copy", "conj"))
    sum, mean, var, std, min, max = map(_librarys_method, ("sum", "mean", "var", "std", "min", "max"))
    prod, any, all, argmin, argmax, clip = map(_librarys_method, ("prod", "any", "all", "argmin", "argmax", "clip"))
    __round__, __copy__ = round, copy

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    __bool__ = _needs_value(
        "`if`, `and`, `or`, `not`, min() and max() need a value that is not known while tracing",
        "use np.where(condition, a, b), `&`, `|`, `~`, np.minimum or np.maximum, and check the data before the call",
    )
    __float__ = __int__ = __index__ = __complex__ = __floor__ = __ceil__ = __trunc__ = _needs_value(
        "a traced value is not a Python number",
        "use NumPy's functions, such as np.exp for math.exp, and np.ones_like(x) for np.ones(x.shape)",
    )
    __hash__ = _needs_value("a traced value cannot be a key", "choose with np.where(condition, a, b) or np.select")
    __array__ = _needs_value(
        "a traced value cannot become a NumPy array, or index one",
        "drop np.asarray(x), write x.astype(dtype) for a conversion, and call other code outside the kernel",
    )
    __matmul__ = __rmatmul__ = _needs_value("`@` is not element-wise", "multiply the matrices outside the kernel")

    @property
    def __len__(self) -> Callable[[], NoReturn]:
        """This is a property so that `hasattr` can tell that a number has no length."""
        if self.scalar:
            raise untraceable("a number has no len()", "pass an array", UnknownAttribute)
        return partial(_needs_value("len() must give a Python number", "write x.shape[0]"), self)

    def __iter__(self) -> Iterator[NoReturn]:
        """An array refuses only at its first item, since `np.iterable` would take an earlier error for a no."""
        self.refuse_pair()
        if not self.ndim:
            raise untraceable("a number cannot be unpacked or looped over", "pass an array", UnknownAttribute)
        refuse = _needs_value("a traced value cannot be unpacked or looped over", "slice it before the call")
        return iter(partial(refuse, self), None)

    def __getattr__(self, name: str) -> Any:
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "numpy.ma.core" and hasattr(self.array_class, "filled"):
            raise misuse("np.ma cannot see the mask of a traced value", "call it outside the kernel")
        if name.startswith("_") and not type_tests.is_testing_an_attribute(frame):
            raise AttributeError(name)
        # An AttributeError would tell `hasattr` and `getattr` that the real argument lacks it too.
        is_real = errors.is_users(frame) and hasattr(self.true_class(), name)
        raise unknown_function(f".{name}", TraceError if is_real else UnknownAttribute)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return xp

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        if method != "__call__":
            raise unknown_function(f"{ufunc.__name__}.{method}")
        if all(getattr(sys.modules.get(home), ufunc.__name__, None) is not ufunc for home in _UFUNC_HOMES):
            raise unknown_function(f"the custom ufunc {ufunc.__name__}")
        is_new, result = "out" not in keywords, call_numpy_style(ufunc.__name__, args, keywords)
        if is_new and isinstance(result, Tracer):
            result.is_python_number = False
            # An operator of NumPy's array comes here too, although it would have given way to the other class.
            if array_classes.is_converted_by_ufuncs(result.array_class) and not is_in_operator(sys._getframe(1)):
                result.array_class = np.ndarray
        return result

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        if function.__module__ == "numpy.lib.scimath":  # the usual names, but complex results
            raise unknown_function(f"emath.{function.__name__}")
        kind = args[0].array_class if args and isinstance(args[0], Tracer) else np.ndarray
        kind = np.ndarray if array_classes.is_converted(kind, name := function.__name__) else kind
        result = call_numpy_style(name, args, dict(keywords), kind)
        is_new = isinstance(result, Tracer) and all(result is not each for each in (*args, *keywords.values()))
        if is_new:
            result.is_python_number = False
            if array_classes.is_converted(result.array_class, name):
                result.array_class = np.ndarray
        return result

    def __format__(self, spec: str = "") -> str:
        require_only_shown("the text of a traced value is not known while tracing", TEXT_REMEDY)
        return f"<traced {self.node.type} number>" if self.scalar else f"<traced {self.dtype} array>"

    __repr__ = __format__

    def __dir__(self) -> Iterable[str]:
        require_only_shown("dir() would list the attributes of a stand-in", "write isinstance(x, ...)")
        return super().__dir__()

    __sizeof__ = _needs_value("a traced value takes no memory", "write x.size * x.dtype.itemsize")


def float_type(width: Width, on_numbers_alone: bool) -> DType:
    """The type of a float operation on operands of this width."""
    if on_numbers_alone or width is Width.FLOAT64:
        return types.float64
    call_types = current().types
    return call_types.widest_float if width is Width.WIDE and call_types.work == types.float32 else call_types.work


def call_numpy_style(name: str, args: tuple[Any, ...], keywords: dict[str, Any], kind: type = np.ndarray) -> Any:
    """Call a function of `xp` as this class of array means it, and apply NumPy's `out`, `where` and `dtype`."""
    type_tests.withdraw_hidden_test()
    if name not in vars(xp):
        raise unknown_function(name)
    function, outs = vars(xp)[array_classes.function_for(kind, name, args, keywords)], keywords.pop("out", None)
    out = outs[0] if isinstance(outs, tuple) else outs
    mask = True if name in _TAKE_WHERE else keywords.pop("where", True)
    dtype = None if name in (*_TAKE_WHERE, "astype") or name.endswith("_like") else keywords.pop("dtype", None)
    if mask is not True and out is None:
        raise untraceable(f"{name}(where=...) cannot be fused without out=", "write np.where(condition, new, old)")
    if not isinstance(out, Tracer | None):
        raise untraceable("a formula cannot write to an array outside it", "return the value and call with out=")
    args = tuple(for_dtype(arg, dtype) for arg in args)
    try:
        result = function(*args, **{k: v for k, v in keywords.items() if k not in ("casting", "order", "subok")})
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside, not from binding
            raise
        raise errors.wrong_arguments(name) from None
    if isinstance(result, tuple) and (out is not None or dtype is not None):
        raise untraceable(f"{name} cannot be fused with out= or dtype=", "assign its results")
    result = result if dtype is None else result.astype(dtype)
    return result if out is None else out.become(result if mask is True else xp.where(mask, result, out))


def for_dtype(operand: Any, dtype: Any, is_summed: bool = False) -> Any:
    """NumPy converts the operands to a `dtype=`, so a sum of floats as integers truncates each term.

    A narrower float is left to the result, since it would only lose digits. Integers still become floats, so that a
    zero has its sign, except in a sum, which is then exact.
    """
    type = None if dtype is None else types.name_of(dtype)
    if type in types.INTEGERS and isinstance(operand, Tracer | float):
        value = lift(operand)
        return value.astype(type) if value.node.type.is_float and value.integer() is None else value
    if type == types.float64 and isinstance(operand, Tracer):
        return operand.astype(type)
    is_real = isinstance(operand, Tracer) and not xp.iscomplexobj(operand)
    return operand * 1.0 if type in types.FLOATS and is_real and not is_summed else operand


def lift(value: Any) -> Tracer:
    """Bring a number or a captured array into the graph."""
    active = current()
    if isinstance(value, Tracer):
        if value.owner is not active:
            raise misuse("a traced value of another kernel was captured", "pass it as an argument")
        if torch_grad_mode() != active.grad_mode:
            remedy = "compute that value before the call and pass it as an argument, or wrap the whole call"
            raise misuse("a kernel's gradient cannot follow torch.no_grad() or its like within the formula", remedy)
        return value
    if isinstance(value, NUMBERS):
        is_bool = isinstance(value, bool | np.bool_)
        node = constant(bool(value), types.bool_) if is_bool else active.changing_number(value)
        is_exact = node is None and isinstance(value, int | np.integer) and active.types.work.is_float
        exact = Arithmetic(active.types.widest_integer, types.float64).literal(int(value)) if is_exact else None
        node = node or constant(cast(float, value), types.float64)
        own = frozenset([types.of(value.dtype)] if isinstance(value, np.integer) else [])
        return Tracer(node, exact=exact, scalar=True, promoted=own, is_python_number=not isinstance(value, np.generic))
    if isinstance(value, list | tuple | range):
        if (held := foreign_item(value)) and held != Tracer.__name__:
            remedy = "stack it and pass it as an argument"
            raise untraceable(f"a list would reduce the {held} in it to its values", remedy)
        value = np.asarray(value)
    type = types.name_of(getattr(value, "dtype", None))
    if type not in types.BY_NAME:
        kind = f"{type} data" if hasattr(value, "dtype") else value.__class__.__name__
        raise untraceable(f"a kernel cannot compute with {kind}", "use real numbers, or np.asarray(x) of them")
    if isinstance(value, np.generic):
        return lift(np.float64(value))
    if any(hasattr(value, name) for name in ("mask", "iloc", "coords")) or getattr(value, "requires_grad", False):
        raise untraceable("capturing this array would lose its mask, labels or gradient", "pass it as an argument")
    if has_own_arithmetic(value):
        raise untraceable(f"capturing a {value.__class__.__name__} would lose its meaning", "capture its plain values")
    return Tracer.of_array(active.captured_array(value, types.BY_NAME[type]))
