"""The path of a call. A repeated call runs by its dispatch cache entry, and any other takes these steps.

1. Unwrap. An adapter gives plain arrays in place of containers (adapters.py).
2. Check. The types are promoted and checked (prepare.py). The shapes are checked once the trace is known.
3. Trace. The formula runs on tracers, unless an earlier trace serves the call (variants.py).
4. Launch. A backend compiles the task if it must, and runs it (backends/registry.py).
5. Wrap. The adapter puts the results in containers like the arguments.

The call then leaves an entry, which says where each of the launch's operands came from (entries.py). A launch declines
every call that the checks would refuse, so errors always come from the steps above. No entry is left for an open
formula or for a backend whose launches cannot be reused, such as Dask or a plug-in.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from actkit.backends import overflow, registry
from actkit.backends.protocol import BuiltInBackend
from actkit.call import adapters, entries, keys
from actkit.call.arguments import Argument, Definition, Unwrapped, bind
from actkit.call.cache import Cache, State
from actkit.call.inline import inline
from actkit.call.options import Options, options_in
from actkit.call.prepare import errors_naming, prepare
from actkit.support import dynamo
from actkit.support.imports import late_import
from actkit.support.libraries import adapter_module, container_of, is_array_source, is_table
from actkit.trace.tracer import Tracer

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Dispatcher:
    """One kernel's. It has no reference to the kernel, so the two are freed as soon as that is dropped."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.cache, self._roles = definition, Cache(), keys.roles_of(definition)
        self.uses_llvm = False  # set by the first compiled launch, so that the array API path never loads LLVM
        self._run_cached: Callable[..., Any] = partial(entries.run_cached, self.cache, self._roles)

    def call(self, args: Arguments, keywords: Keywords) -> Any:
        result = self._run_cached(*args, **keywords)
        return self._on_miss(*args, **keywords) if result is NotImplemented else result

    def state(self) -> State:
        return State(self.cache.entries.get, self.cache.latest, self._roles, self._on_miss)

    def compiled(self) -> tuple[Callable[..., Any], int]:
        """A compiled function of (*args, **keywords) that does what `call` does, and the address of its vectorcall."""
        native, state = late_import("actkit.call.native"), self.state()
        try:
            self._run_cached = native.entry_point(state._replace(on_miss=lambda *args, **keywords: NotImplemented))
        except registry.CannotCompile:
            return dynamo.opaque(lambda *args, **keywords: self.call(args, keywords)), 0
        return native.entry_point(state), native.vectorcall_address()

    @dynamo.opaque
    def _on_miss(self, /, *args: Any, **keywords: Any) -> Any:
        dynamo.mark()  # torch.compile may have taken over this frame already, but it will leave the next one alone
        return dynamo.unseen(self._read_and_run)(args, keywords)

    @dynamo.opaque
    def _read_and_run(self, args: Arguments, keywords: Keywords) -> Any:
        """An image or a dataset has no dispatch key until it has been read, and a call must read it only once."""
        if self.cache.has_parts and (library := next(filter(None, map(container_of, args)), None)):
            with errors_naming(self.definition.name):
                result = adapters.adapter_for(library).run_in_parts(args, partial(self._run_cached, **keywords))
            if result is not NotImplemented:
                return result
        if args and 0 not in self._roles and "inplace" not in keywords and is_array_source(args[0]):
            with errors_naming(self.definition.name):
                name = next(iter(self.definition.positional_names(1)), "x")
                args = Unwrapped(adapter_module("array-like").read(name, args[0]), type(args[0])), *args[1:]
            if (result := self._run_cached(*args, **keywords)) is not NotImplemented:
                return result
        return self._check_and_run(args, keywords)

    def _check_and_run(self, args: Arguments, keywords: Keywords) -> Any:
        definition, context = self.definition, keys.context()
        with errors_naming(definition.name):
            if definition.tables_need_axis and len(args) == 1 and "axis" not in keywords and _is_table(args[0]):
                raise TypeError("x is a table; pass axis=0 for each column, axis=1 for each row")
            options, arguments = options_in(keywords), bind(definition, args, keywords)
            if any(isinstance(argument.given, Tracer) for argument in arguments):
                return inline(definition, arguments, options)
            if dynamo.torch_is_tracing():
                result = adapter_module("torch.export").call(definition, self.cache, arguments, options)
                if result is not NotImplemented:
                    return result
            checked = self._check(arguments, options)
            result = checked.run()
        self._add_entry(context, args, keywords, checked)
        return result

    def _check(self, arguments: list[Argument], options: Options) -> adapters.CheckedCall:
        """Unwrap, check and trace a call. The result's `run` launches it and wraps what it gives."""
        request = adapters.Request(self.definition, self.cache, arguments, options)
        if libraries := {library for library in map(container_of, (*request.values, *request.outs)) if library}:
            return adapters.check(request, libraries)
        prepared = prepare(self.definition, self.cache, arguments, options)

        def run() -> Any:
            return prepared.with_scalars(registry.run(prepared.task))

        return adapters.CheckedCall(prepared, run, adapt_entry=lambda entry: entry)

    def _add_entry(self, context: Any, args: Arguments, keywords: Keywords, checked: adapters.CheckedCall) -> None:
        for part in checked.parts:
            read = {x.position: Unwrapped(x.given, x.unwrapped_from) for x in part.arguments if x.kind == "array"}
            if read.keys() <= {*range(len(args))}:  # `run_in_parts` unwraps neither keywords nor defaults
                self.cache.has_parts, plain = True, tuple(read.get(at, x) for at, x in enumerate(args))
                self._add_entry(context, plain, keywords, adapters.CheckedCall(part, checked.run, lambda entry: entry))
        prepared, task = checked.prepared, checked.prepared.task
        if checked.adapt_entry is None or prepared.variant.guards is None:
            return
        backend = registry.choose(task.library, [*task.arrays, *task.outs])
        if not isinstance(backend, BuiltInBackend) or not (launches := backend.launches(task)):
            return
        self.uses_llvm |= backend.name in ("numpy", "cupy") and registry.has_llvm()
        launches = tuple(overflow.checking(task, launch) for launch in launches)
        key = entries.key_for(self._roles, context, args, keywords, prepared)
        if key and (entry := entries.entry_for(self.definition, args, keywords, prepared, launches)):
            if entry.guards and self.uses_llvm:
                with suppress(registry.CannotCompile):  # then compiled code declines the entry's calls
                    late_import("actkit.call.native").compile_guard_checks()
            self.cache.add_entry(key, checked.adapt_entry(entry))

    def explain(self, args: Arguments, keywords: Keywords) -> str:
        with errors_naming(self.definition.name):
            options, arguments = options_in(keywords), bind(self.definition, args, keywords)
            prepared = self._check(arguments, options).prepared
            task = prepared.task
            backend = registry.choose(task.library, [*task.arrays, *task.outs])
        results = ", ".join(f"{dtype} of shape {shape}" for dtype, shape in zip(task.dtypes, task.shapes))
        lines = [
            f"kernel: {task.name}",
            f"backend: {backend.name}",
            f"types: works in {prepared.call_types.work}, gives {results}",
            f"graph:\n{task.program}",
        ]
        return "\n".join(lines + (backend.explain(task) if isinstance(backend, BuiltInBackend) else []))


def _is_table(x: Any) -> bool:
    return x.ndim == 2 and is_table(x.array_class) if type(x) is Tracer else is_table(type(x))
