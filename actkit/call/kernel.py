"""The kernel object, and the decorator that makes one from a user's function."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, cast, overload

from actkit.call.arguments import Definition
from actkit.call.dispatcher import Dispatcher
from actkit.call.options import Options, is_fast_option
from actkit.support import dynamo
from actkit.support.libraries import adapter_module
from actkit.support.vectorcall import Vectorcallable, set_function, with_vectorcall

P = ParamSpec("P")

_torch_compile: Any = None  # its adapter; Dynamo could not follow a late import, so that is done before it reads this


def _as_dynamo_reads_it(self: Any, /, *args: Any, **keywords: Any) -> Any:
    return _torch_compile.traced_call(self, args, keywords)


class MethodOfEachInstance(property):
    """Python looks for `__call__` on the class. This hands it the instance's own, and runs no Python to do so.

    `torch.compile` traces a `__call__` only if that is a Python function, and its ways to register another kind would
    need torch to be imported first. So while torch compiles, this poses as `_as_dynamo_reads_it`.
    """

    def __call__(self, instance: Any, /, *args: Any, **keywords: Any) -> Any:
        """As `Kernel.__call__(kernel, x)`, which a profiler's replacement for it calls."""
        return self.__get__(instance)(*args, **keywords)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return FunctionType if dynamo.torch_is_compiling() else type(self)

    def __getattr__(self, name: str) -> Any:
        global _torch_compile
        if name == "__code__" and dynamo.torch_is_compiling():
            _torch_compile = adapter_module("torch.compile")
        return getattr(_as_dynamo_reads_it, name)


@with_vectorcall
class Kernel(Vectorcallable, Generic[P]):
    """A formula that runs as one fused pass on any array library. `actkit.kernel` makes one."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]
    _is_method = False

    def __init__(self, definition: Definition, dispatcher: type[Dispatcher] = Dispatcher, /) -> None:
        if not isinstance(definition, Definition):
            raise TypeError("Kernel is for annotations and isinstance; make a kernel with actkit.kernel(function)")
        dynamo.mark()
        self._definition, self._dispatcher = definition, dispatcher(definition)
        self._state = self._dispatcher.state()
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name
        self.__qualname__ = getattr(self, "__qualname__", definition.name).removesuffix(".__wrapped__")

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> Any: ...

    else:
        __call__ = MethodOfEachInstance(attrgetter("_call"))

    @dynamo.opaque
    def _call(self, /, *args: Any, **keywords: Any) -> Any:
        """Once LLVM is in use, an attribute of the same name replaces this method with the code of native.py.

        Most calls then reach that code by vectorcall instead.
        """
        result = self._dispatcher.call(args, keywords)
        if self._dispatcher.uses_llvm:
            vars(self)["_call"], address = dynamo.unseen(self._dispatcher.compiled)()
            set_function(self, address)
        return result

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """Describe how this call would run, without running it. The text may change between releases."""
        return self._dispatcher.explain(args, keywords)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduce_by_name(self, self._decorator())

    def __deepcopy__(self, memo: Any) -> Kernel[P]:
        """As with Python's own callables, that of a function is itself, and that of a method follows its object."""
        function = copy.deepcopy(self._definition.function, memo)
        return self if function is self._definition.function else cast(Kernel[P], self._decorator()(function))

    def _decorator(self) -> Callable[..., Any]:
        precision: dict[str, Any] = {"precision": "fast"} if self._definition.is_fast else {}
        return functools.partial(kernel, static=sorted(self._definition.static), **precision)

    def __repr__(self) -> str:
        return f"<actkit kernel {self.__name__}>"


def reduce_by_name(wrapper: Any, decorator: Callable[..., Any]) -> str | tuple[Any, ...]:
    """How to pickle a decorated function: by public names only, so that every later release can load it."""
    found: Any = sys.modules.get(wrapper.__module__)
    for part in wrapper.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is wrapper and wrapper.__module__ != "__main__":
        return str(wrapper.__qualname__)
    if isinstance(found, type(wrapper)) and found.__wrapped__ is wrapper.__wrapped__:
        # Another process has another __main__. Under this name pickle finds the function, and cloudpickle sends it.
        wrapper.__wrapped__.__qualname__ = f"{wrapper.__qualname__}.__wrapped__"
    return decorator, (wrapper.__wrapped__,)


@with_vectorcall
class _Method(Kernel[P]):
    """A kernel whose first parameter is `self`."""

    _is_method = True

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        if dynamo.is_reading():
            return functools.partial(self, instance)  # Dynamo traces no subclass
        return BoundMethod(self, instance)


class BoundMethod(functools.partial[Any]):
    # It stands for Python's own bound method, which would not pass the object on to `explain`.

    __doc__ = property(attrgetter("func.__doc__"))

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        return cast(Kernel[...], self.func).explain(*self.args, *args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__"):
            return getattr(MethodType(self.func, *self.args), name)
        raise AttributeError(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundMethod) and self.func is other.func and self.args[0] is other.args[0]

    def __hash__(self) -> int:
        return id(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (*self.args, self.__name__)


def definition_of(function: Any) -> Definition | None:
    """That of a kernel, or of one that is bound to its object. None for any other function."""
    if isinstance(function, BoundMethod) and (whole := definition_of(function.func)):
        signature = inspect.Signature([*whole.signature.parameters.values()][1:])
        return replace(whole, function=MethodType(whole.function, *function.args), signature=signature)
    return function._definition if isinstance(function, Kernel) else None


if TYPE_CHECKING:

    class _UserKernel(Kernel[P]):
        """A ParamSpec cannot gain keywords, so a call that has one of the five is checked less closely."""

        def __get__(self, instance: Any, owner: Any = None) -> _UserKernel[...]: ...

        @overload  # type: ignore[no-overload-impl]
        def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> Any: ...
        @overload
        def __call__(self, /, *args: Any, out: Any, **keywords: Any) -> Any: ...
        @overload
        def __call__(self, /, *args: Any, inplace: bool, **keywords: Any) -> Any: ...
        @overload
        def __call__(self, /, *args: Any, dtype: Any, **keywords: Any) -> Any: ...
        @overload
        def __call__(self, /, *args: Any, order: str, **keywords: Any) -> Any: ...
        @overload
        def __call__(self, /, *args: Any, precision: str | None, **keywords: Any) -> Any: ...


@overload
def kernel(
    function: Callable[P, Any], /, *, static: Iterable[str] = (), precision: Literal["fast"] | None = None
) -> _UserKernel[P]: ...
@overload
def kernel(
    *, static: Iterable[str] = (), precision: Literal["fast"] | None = None
) -> Callable[[Callable[P, Any]], _UserKernel[P]]: ...
def kernel(function: Any = None, /, *, static: Iterable[str] = (), precision: Literal["fast"] | None = None) -> Any:
    """Fuse a function written in NumPy or array API style into one pass.

    Arguments before a `/` are operands, which choose the backend and the result's type. Numbers are run-time
    arguments, except those named in `static`, for each value of which the function is traced again.
    `precision="fast"` makes every call as if it had that keyword.

    >>> @actkit.kernel
    ... def window(ct, /, lo, hi):
    ...     return (np.clip(ct - 1024, lo, hi) - lo) / (hi - lo)
    >>> window(np.array([0, 1024, 2000], np.int16), -100, 300)
    array([0.  , 0.25, 1.  ], dtype=float32)
    """
    names = frozenset([static] if isinstance(static, str) else static)
    is_fast = is_fast_option("kernel", precision)
    if function is None:
        return functools.partial(kernel, static=names, precision=precision)
    if not callable(function):
        raise TypeError(f"kernel: {function!r} is not a function; to name static arguments, write static=[...]")
    name = getattr(function, "__name__", type(function).__name__)
    if inner := definition_of(function):
        function = function if isinstance(function, Kernel) else inner.function
        signature, is_forwarded, names = inner.signature, inner.is_forwarded, names | inner.static
        is_fast |= inner.is_fast
    else:
        try:
            signature, is_forwarded = _signature_of(function)
        except ValueError:
            raise TypeError(f"kernel: {name} has no signature; call it from a lambda") from None
    if taken := [keyword for keyword in Options._fields if keyword in signature.parameters]:
        remedy = "rename it, or call the function from a lambda that leaves it out"
        raise TypeError(f"{name}: the argument {taken[0]!r} has the name of a call keyword; {remedy}")
    if unknown := sorted(names - signature.parameters.keys()):
        raise ValueError(f"{name}: static names {unknown[0]!r}; choose from {list(signature.parameters)}")
    code = getattr(function, "__code__", None)
    definition = Definition(name, function, signature, names, is_forwarded=is_forwarded, is_fast=is_fast, code=code)
    made: Kernel[...] = _Method(definition) if definition.is_method else Kernel(definition)
    if hasattr(function, "__wrapped__") and not isinstance(function, Kernel):
        vars(made)["__signature__"] = signature
    return made


def _signature_of(function: Any) -> tuple[inspect.Signature, bool]:
    """Its signature, and whether that is of a function to which it forwards `*args` or `**kwargs`.

    `functools.wraps` lends a wrapper the signature of what it wraps, although the wrapper may take other arguments.
    """
    try:
        own = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # `inspect` takes any object that binds, such as a fused function, for a built-in
        own = inspect.signature(lambda *args, **keywords: None)
    inner = getattr(function, "__wrapped__", None)
    rest = [each for each in own.parameters.values() if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not rest or (inner is None and [*own.parameters] == [*inspect.signature(function).parameters]):
        return own, False
    if inner is not None and isinstance(function, MethodType):
        inner = MethodType(inner, function.__self__)
    if isinstance(inner, Kernel):
        lent = inner._definition.signature
    else:
        lent = inspect.signature(function) if inner is None else _signature_of(inner)[0]
    leading = [name for name, each in own.parameters.items() if each.kind < each.VAR_POSITIONAL]
    if leading != [*lent.parameters][: len(leading)]:
        return own, False
    added = [x for name, x in own.parameters.items() if x.kind is x.KEYWORD_ONLY and name not in lent.parameters]
    return lent.replace(parameters=sorted([*lent.parameters.values(), *added], key=attrgetter("kind"))), True


Kernel.__module__ = kernel.__module__ = "actkit"
