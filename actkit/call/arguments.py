"""Sort a call's arguments into arrays, numbers and static values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from inspect import BoundArguments, Parameter, Signature, signature, unwrap
from typing import Any, NamedTuple

import numpy as np

from actkit.call.options import OPTION_NAMES
from actkit.ir import types
from actkit.ir.types import DType
from actkit.support.libraries import (
    NUMPY,
    Library,
    adapter_module,
    container_of,
    foreign_item,
    has_own_arithmetic,
    is_masked,
    is_stack,
    library_of,
)
from actkit.trace.errors import TraceError
from actkit.trace.tracer import Tracer

STATIC_TYPES = (str, bytes, bool, np.bool_, type(None))


class Requirement(NamedTuple):
    holds: Callable[[Any], Any]  # of a number, or of each element of a NumPy array
    remedy: str
    kernel: Callable[[Any], Any] | None = None  # `holds`, fused: on a small array it takes a tenth of NumPy's time


@dataclass(eq=False, repr=False)
class Definition:
    """A formula, and how its arguments are to be treated."""

    name: str
    function: Callable[..., Any]
    signature: Signature
    static: frozenset[str] = frozenset()
    built_in: bool = False  # its defaults are constants, and only its static arguments take text
    integer: bool = False  # it computes in integers when given only those
    requires: Mapping[str, Requirement] = field(default_factory=dict)
    is_forwarded: bool = False  # the signature is that of a wrapped function, whose wrapper may supply any argument
    tables_need_axis: bool = False  # its default, the last axis, is seldom what is meant for a table
    truncates: bool = False  # its `/` divides integers, which takes an integer working type
    is_fast: bool = False  # its decorator was given `precision="fast"`
    code: Any = None  # that a user's function had when it became a kernel; IPython's autoreload replaces it

    @property
    def is_method(self) -> bool:
        return next(iter(self.signature.parameters), None) == "self"

    def positional_names(self, count: int) -> list[str]:
        """The names of up to `count` positional arguments. That of `*args` repeats."""
        parameters = [each for each in self.signature.parameters.values() if each.kind <= Parameter.VAR_POSITIONAL]
        rest = [each.name for each in parameters if each.kind is Parameter.VAR_POSITIONAL] * count
        return [*(each.name for each in parameters), *rest][:count]


@dataclass(eq=False, repr=False)
class Argument:
    name: str
    keyword: bool
    operand: bool
    position: int | None  # among the call's values, which are its arguments and then its keywords; None for a default
    given: Any
    value: Any = None  # `given`, or the plain NumPy array made from it
    kind: str = "static"
    type: DType | None = None  # None for a Python number or a static value
    is_complex: bool = False  # `type` is then that of its real and imaginary parts
    library: Library | None = None  # None for a number or a list of them, which suit any library and widen no type
    unwrapped_from: Any = None  # the class of the container or image whose values `given` is

    def unwrapped(self, values: Any) -> "Argument":
        return replace(self, given=values, unwrapped_from=self.unwrapped_from or type(self.given))


@dataclass(eq=False, repr=False, slots=True)
class Unwrapped:
    """Stands among a call's values for an object that has been read. A user's formula may test that object's class."""

    values: Any
    original_class: type


class _Passed(NamedTuple):
    position: int
    value: Any


def bind(definition: Definition, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Argument]:
    """The formula's arguments. The call keywords among `keywords` are left out."""
    passed = [*map(_Passed._make, enumerate((*args, *keywords.values())))]
    named = {name: each for name, each in zip(keywords, passed[len(args) :]) if name not in OPTION_NAMES}
    bound = (definition.signature.bind_partial if definition.is_forwarded else definition.signature.bind)(
        *passed[: len(args)], **named
    )
    if not definition.built_in and not definition.is_forwarded:
        _apply_defaults(bound, definition.function)
    parameters = definition.signature.parameters.values()
    operands = sum(parameter.kind is Parameter.POSITIONAL_ONLY for parameter in parameters)
    if operands == 1 and definition.is_method and args and is_instance(args[0]):  # as in (self, /, x)
        operands = 0

    def argument(name: str, keyword: bool, operand: bool, value: Any) -> Argument:
        position, given = value if type(value) is _Passed else (None, value)
        given, kind = (given.values, given.original_class) if type(given) is Unwrapped else (given, None)
        return Argument(name, keyword, operand or not operands, position, given, unwrapped_from=kind)

    names = definition.positional_names(len(bound.args))
    return [
        *(argument(name, False, at < operands, value) for at, (name, value) in enumerate(zip(names, bound.args))),
        *(argument(name, True, False, value) for name, value in bound.kwargs.items()),
    ]


def _apply_defaults(bound: BoundArguments, function: Any) -> None:
    """Apply those that the function has now, since `__defaults__` may have been assigned after it became a kernel."""
    parameters = bound.signature.parameters.items()
    if omitted := [name for name, each in parameters if each.default is not each.empty and name not in bound.arguments]:
        plain = unwrap(function, stop=lambda each: not type(each).__module__.startswith("actkit"))
        current = signature(plain, follow_wrapped=False).parameters
        for name in omitted:
            if name not in current or current[name].default is Parameter.empty:
                raise TypeError(f"missing a required argument: {name!r}")
            bound.arguments[name] = current[name].default
    bound.apply_defaults()


def first_argument(arguments: list[Argument]) -> Argument:
    """The one that `inplace=True` writes to, which is not a method's `self`."""
    first, *others = arguments
    return others[0] if others and first.name == "self" and is_instance(first.given) else first


def is_instance(value: Any) -> bool:
    """Whether a value named `self` is a method's object, rather than data that happens to have that name."""
    is_data = isinstance(value, (*STATIC_TYPES, int, float, list, range, Tracer)) or type(value) is tuple
    return not (is_data or container_of(value) or library_of(value))


def is_self(argument: Argument) -> bool:
    return argument.name == "self" and argument.kind == "static" and is_instance(argument.value)


def static_key(argument: Argument) -> Any:
    """`repr` tells 1 from 1.0 and True, and 0.0 from -0.0. A frozenset keeps its hash, even if the value's changes.

    A method's object goes by its id, so that it can be freed. Guards check a later one that has the same id.
    """
    value = argument.value
    return type(value), id(value) if is_self(argument) else (frozenset((value,)), repr(value))


def invoke(definition: Definition, arguments: list[Argument], values: list[Any]) -> Any:
    if definition.code and getattr(definition.function, "__code__", definition.code) is not definition.code:
        _check_parameters(definition)
    pairs = list(zip(arguments, values))
    return definition.function(*(v for a, v in pairs if not a.keyword), **{a.name: v for a, v in pairs if a.keyword})


def _check_parameters(definition: Definition) -> None:
    """The arguments were bound to the old parameters, so new ones may only follow those."""
    now = signature(definition.function, follow_wrapped=definition.is_forwarded)
    old, new = ([(x.name, x.kind) for x in each.parameters.values()] for each in (definition.signature, now))
    if old != new[: len(old)]:
        raise TraceError("the formula's parameters have changed; call actkit.kernel on it again")


def classify(definition: Definition, argument: Argument) -> None:
    """Fill in the argument's kind, type, library and value, or raise."""
    name, value = argument.name, argument.given
    if definition.built_in and name not in definition.static:
        if isinstance(value, bool | np.bool_):
            value = int(value)
        elif isinstance(value, STATIC_TYPES) and value is not definition.signature.parameters[name].default:
            if conversion := adapter_module("array-like").conversion_for(value):
                raise TypeError(f"{name} is of type {type(value).__name__}; {conversion}")
            raise TypeError(f"{name} is {value!r}; pass a number or an array of real numbers")
    argument.value = value
    if name == "self" and definition.is_method and is_instance(value):
        return
    if name in definition.static or isinstance(value, STATIC_TYPES):
        try:
            hash(value)
        except TypeError:
            remedy = "pass a constant, such as a number or a tuple"
            raise TypeError(f"{name} is static, but {type(value).__name__} is not hashable; {remedy}") from None
    elif isinstance(value, int | float) and not isinstance(value, np.generic):
        argument.kind = "number"
    else:
        _classify_array(definition, argument)
    if name in definition.requires and (argument.kind != "array" or argument.library in (None, NUMPY)):
        holds, remedy, _ = definition.requires[name]
        if not np.all(holds(argument.value)):
            raise ValueError(f"{name} is {value!r}; {remedy}")


def _classify_array(definition: Definition, argument: Argument) -> None:
    name, value = argument.name, argument.value
    if has_own_arithmetic(value) or is_masked(value) or container_of(value) not in (None, "numpy"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose meaning would be lost here; "
            "pass its plain values, as np.asarray(x) gives"
        )
    if not isinstance(value, list | tuple | range) and library_of(value) is None:
        value = adapter_module("array-like").read(name, value, can_be_static=not definition.built_in)
    if isinstance(items := value, list | tuple | range):
        if held := foreign_item(value):
            raise TypeError(f"{name} holds a {held}, which a list would reduce to its values; stack the items first")
        try:
            value = np.asarray(value)
        except ValueError:
            raise ValueError(f"{name} is a ragged list; give its rows one length") from None
        argument.library = NUMPY if is_stack(items) else None
    elif not isinstance(value, np.generic):
        argument.library = library_of(value)
        value = np.asarray(value) if argument.library is NUMPY else value
    argument.kind = "number" if isinstance(value, np.generic) else "array"
    if (held := types.name_of(value.dtype)) in types.PARTS_OF_COMPLEX and argument.kind == "array":
        held, argument.is_complex, argument.library = types.PARTS_OF_COMPLEX[held], True, argument.library or NUMPY
    elif held not in types.BY_NAME:
        remedy = "x.real or abs(x)" if held.startswith("complex") else "np.asarray(x, float)"
        raise TypeError(
            f"{name} holds {held} data; convert it to a float, integer or bool type, as {remedy}{types.hint(held)}"
        )
    argument.value, argument.type = value, types.BY_NAME[held]


def common_library(arguments: list[Argument]) -> Library:
    """The operands choose it. NumPy parameters go with any library, and Dask takes NumPy operands too."""
    operands = [argument for argument in arguments if argument.operand and argument.library]
    lazy = [argument for argument in arguments if argument.library and argument.library.name == "dask.array"]
    chooser = next((argument for argument in (*operands, *lazy) if argument.library is not NUMPY), None)
    library = (chooser and chooser.library) or NUMPY
    for argument in arguments:
        travels = argument.library is NUMPY and (not argument.operand or library.name == "dask.array")
        if argument.library and argument.library.name != library.name and not travels:
            raise TypeError(
                f"{argument.name} is a {argument.library.name} array, but the operands choose {library.name}; "
                "convert them to one library"
            )
    return library
