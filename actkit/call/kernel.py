"""The kernel object, and the decorator that makes one from a user's function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, overload

from actkit.backends import registry
from actkit.backends.libraries import container_of
from actkit.backends.protocol import Call
from actkit.call import dynamo
from actkit.call.arguments import Argument, Definition, bind
from actkit.call.options import Options, take_options
from actkit.call.outputs import outs_of
from actkit.call.prepare import errors_naming, inline, prepare
from actkit.call.replay import Replays, shortcut, signature
from actkit.graph.lock import LOCK
from actkit.graph.trace import Trace
from actkit.graph.tracer import Tracer

if TYPE_CHECKING:
    from actkit.call.containers.request import Plan

P = ParamSpec("P")

_forced = registry.forced.get


class Kernel(Generic[P]):
    """A formula that runs as one fused pass on any array library. `actkit.kernel` makes one."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, definition: Definition) -> None:
        if not isinstance(definition, Definition):
            raise TypeError("Kernel is for annotations and isinstance; make a kernel with actkit.kernel(function)")
        dynamo.hide(Kernel.__call__)
        self._definition = definition
        self._traces: dict[Any, Trace] = {}
        self._replays = Replays()
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name
        self.__qualname__ = getattr(self, "__qualname__", definition.name).removesuffix(".__wrapped__")

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> Any:
        replays = self._replays
        found = replays.recall(replays.by_identity, args, keywords, _forced(), registry.generation)
        if type(found) is not bytes:
            return found
        key, arrays = signature(args, keywords)
        if (replay := replays.by_value.get(key)) is None or (result := replay(*arrays)) is NotImplemented:
            return self._run(args, keywords, key)
        replays.add_by_identity(found, replay, args, keywords)
        return result

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any], key: tuple[Any, ...]) -> Any:
        if dynamo.hide(Kernel.__call__):
            return self(*args, **keywords)
        definition, parameters = self._definition, dict(keywords)
        with errors_naming(definition.name):
            options = take_options(parameters)
            arguments = bind(definition, args, parameters)
            if any(isinstance(argument.given, Tracer) for argument in arguments):
                return inline(definition, arguments, options)
            if plan := self._plan_for_containers(arguments, options):
                return plan.run()
            prepared = prepare(definition, self._traces, arguments, options)
            result = registry.run(prepared.task)
        if prepared.all_scalars:
            return tuple(each[()] for each in result) if isinstance(result, tuple) else result[()]
        if replay := shortcut(definition, prepared, args, keywords):
            self._replays.add(key, replay)
        return result

    def _plan_for_containers(self, arguments: list[Argument], options: Options) -> Plan | None:
        if not any(map(container_of, (*(argument.given for argument in arguments), *outs_of(arguments, options)))):
            return None
        with LOCK:
            from actkit.call.containers import Request, plan
        return plan(Request(self._definition, self._traces, arguments, options))

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """Describe how this call would run, without running it. The text may change between releases."""
        with errors_naming(self.__name__):
            options = take_options(keywords)
            arguments = bind(self._definition, args, keywords)
            plan = self._plan_for_containers(arguments, options)
            task, _, kinds, _ = plan.prepared if plan else prepare(self._definition, self._traces, arguments, options)
            backend, call = registry.choose(task.library, [*task.arrays, *task.outs]), Call(task)
        lines = [
            f"kernel: {self.__name__}",
            f"backend: {backend.name}",
            f"types: works in {kinds.work}, gives {', '.join(call.dtypes)} of shape {task.shape}",
            f"graph:\n{task.program}",
        ]
        return "\n".join(lines + ([backend.explain(call)] if hasattr(backend, "explain") else []))

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By public names only, so that every later release can load it."""
        found: Any = sys.modules.get(self.__module__)
        for part in self.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is self and self.__module__ != "__main__":
            return str(self.__qualname__)
        if isinstance(found, Kernel) and found.__wrapped__ is self.__wrapped__:
            # Another process has another __main__. Under this name pickle finds the function, and cloudpickle sends it.
            self.__wrapped__.__qualname__ = f"{self.__qualname__}.__wrapped__"
        return functools.partial(kernel, static=sorted(self._definition.static)), (self.__wrapped__,)

    def __deepcopy__(self, memo: Any) -> Kernel[P]:
        return self

    def __repr__(self) -> str:
        return f"<actkit kernel {self.__name__}>"


if TYPE_CHECKING:

    class _UserKernel(Kernel[P]):
        """A ParamSpec cannot gain keywords, so a call that has one of the five is checked less closely."""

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
def kernel(function: Callable[P, Any], /, *, static: Iterable[str] = ()) -> _UserKernel[P]: ...
@overload
def kernel(*, static: Iterable[str] = ()) -> Callable[[Callable[P, Any]], _UserKernel[P]]: ...
def kernel(function: Any = None, /, *, static: Iterable[str] = ()) -> Any:
    """Fuse a function written in NumPy or array API style into one pass.

    Arguments before a `/` are operands, which choose the backend and the result's type. Numbers are run-time
    arguments, except those named in `static`, for each value of which the function is traced again.

    >>> @actkit.kernel
    ... def window(ct, /, lo, hi):
    ...     return (np.clip(ct - 1024, lo, hi) - lo) / (hi - lo)
    >>> window(np.array([0, 1024, 2000], np.int16), -100, 300)
    array([0.  , 0.25, 1.  ], dtype=float32)
    """
    names = frozenset([static] if isinstance(static, str) else static)
    if function is None:
        return functools.partial(kernel, static=names)
    if not callable(function):
        raise TypeError(f"kernel: {function!r} is not a function; to name static arguments, write static=[...]")
    name, signature = getattr(function, "__name__", type(function).__name__), inspect.signature(function)
    if isinstance(function, Kernel):
        signature, names = function._definition.signature, names | function._definition.static
    if taken := [keyword for keyword in Options._fields if keyword in signature.parameters]:
        raise TypeError(f"{name}: the argument {taken[0]!r} has the name of a call keyword; rename it")
    if unknown := sorted(names - signature.parameters.keys()):
        raise ValueError(f"{name}: static names {unknown[0]!r}; choose from {list(signature.parameters)}")
    return Kernel(Definition(name, function, signature, names))


Kernel.__module__ = kernel.__module__ = "actkit"
