"""The decorator, and the object that it gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from actkit.call.kernel import BoundMethod, reduce_by_name
from actkit.call.options import is_fast_option
from actkit.support.imports import late_import

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
_ABSENT: Any = object()


class Fused(Generic[P, R]):
    """A function whose operations on large arrays are fused. `actkit.fuse` makes one."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]
    _actkit_looks_through = True  # hooked code calls the wrapped function directly
    _actkit_is_fast = False

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.__qualname__ = getattr(self, "__qualname__", self.__name__).removesuffix(".__wrapped__")

    @functools.cached_property
    def _actkit_entry(self) -> Any:
        return late_import("actkit.fusion.running").Entry(self.__wrapped__, self._actkit_is_fast)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R: ...

    else:

        @property
        def __call__(self):
            """Python calls what this gives, once it has returned. So the function's caller is the real one."""
            return self._actkit_entry.callable()

    def explain(self, /, *args: P.args, **keywords: P.kwargs) -> str:
        """Make the call, and describe its passes and what ran unfused. The text may change between releases."""
        return str(self._actkit_entry.explain(functools.partial(self, *args, **keywords)))

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Fused[P, R]: ...
    @overload
    def __get__(self: Fused[Concatenate[Any, Q], R], instance: object, owner: Any = None) -> Fused[Q, R]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """It binds if the function would."""
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return BoundMethod(self, instance) if binds and not hasattr(self.__wrapped__, "__self__") else self

    def __getattr__(self, name: str) -> Any:
        """A callable object's own attributes."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if name.startswith("__") else setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if name.startswith("__") else delattr(self.__wrapped__, name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduce_by_name(self, functools.partial(fuse, precision="fast") if self._actkit_is_fast else fuse)

    def __repr__(self) -> str:
        return f"<actkit fused {self.__name__}>"


class _FastFused(Fused[P, R]):
    """Another fused function calls it as it is, so that it keeps its own precision."""

    _actkit_looks_through, _actkit_is_fast = False, True


@overload
def fuse(function: Callable[P, R], /, *, precision: Literal["fast"] | None = None) -> Fused[P, R]: ...
@overload
def fuse(*, precision: Literal["fast"] | None) -> Callable[[Callable[P, R]], Fused[P, R]]: ...
def fuse(function: Any = _ABSENT, /, *, precision: Literal["fast"] | None = None) -> Any:
    """Make an existing NumPy or CuPy function faster, with no change to what it does.

    The function's operations on large arrays are deferred until their values are needed, and then run as one pass, in
    NumPy's own types. What cannot be fused runs as it always did. With `precision="fast"`, float32 functions such as
    `exp` give up their last digits.

    >>> @actkit.fuse
    ... def brighten(image, gain):
    ...     image = np.asarray(image, np.float32)
    ...     if image.max() > 1:
    ...         image /= 255
    ...     return np.clip(image * gain, 0, 1)
    >>> brighten(np.full((480, 640), 51, np.uint8), 2.5)[0, :3]
    array([0.5, 0.5, 0.5], dtype=float32)
    """
    kind: Any = _FastFused if is_fast_option("fuse", precision) else Fused
    if function is _ABSENT:
        return functools.partial(fuse, precision=precision)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(fuse(function.__func__, precision=precision))
    if not callable(function):
        raise TypeError(f"fuse: {function!r} is not a function; write @actkit.fuse, or name its precision=")
    return kind(function)


fuse.__module__ = "actkit"
