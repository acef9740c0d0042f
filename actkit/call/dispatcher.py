"""The path of a call: by its binding if it has one, and otherwise through all the checks, which leave a binding."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actkit.backends import overflow, registry
from actkit.backends.protocol import BuiltInBackend
from actkit.call import array_likes, single, variants
from actkit.call import entries as binding
from actkit.call import keys as signature
from actkit.call.arguments import Argument, Definition, bind, first_argument, is_self
from actkit.call.cache import Binding, Cache
from actkit.call.inline import inline
from actkit.call.options import HAS_MISSING_VALUES, UNWRAPPED_FROM, Options, options_in
from actkit.call.outputs import outs_of
from actkit.call.prepare import Prepared, errors_naming, prepare
from actkit.ir.program import last_axes
from actkit.schedule.launches import Launch
from actkit.support import dynamo
from actkit.support.imports import late_import
from actkit.support.libraries import container_of, is_table
from actkit.support.lock import LOCK
from actkit.trace.captured import guards
from actkit.trace.tracer import Tracer

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Dispatcher:
    """One kernel's. It has no reference to the kernel, so the two are freed as soon as that is dropped."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.cache, self._roles = definition, Cache(), signature.roles_of(definition)
        self.uses_llvm = False  # set once a call has a binding, so that the array API path never loads it
        self._returns_reductions = False  # `single` cannot label those, and would find that out only after the work
        self._native: Callable[[], Callable[..., Any] | None] = lambda: None  # weak: the entry point refers to this

    def call(self, args: Arguments, keywords: Keywords) -> Any:
        if described := signature.describe_all(self._roles, (*args, *keywords.values()), [*keywords]):
            found = self.cache.bindings.get(signature.signature(signature.context(), keywords, described))
            if found and (result := binding.run_binding(found, [each[2] for each in described])) is not NotImplemented:
                return result
        return self._slow_path()(args, keywords)

    def _slow_path(self) -> Callable[[Arguments, Keywords], Any]:
        return self.check_in_full if self.definition.built_in else partial(variants.as_one_call, self.check_in_full)

    def native_entry_point(self) -> Callable[..., Any]:
        """A compiled function of (*args, **keywords) that does what `call` does."""
        with LOCK:
            from actkit.call import native

            entry = native.entry_point(self.cache, self._roles, self._slow_path())
        self._native = weakref.ref(entry)
        return entry

    @dynamo.opaque
    def check_in_full(self, args: Arguments, keywords: Keywords) -> Any:
        if dynamo.mark():  # this frame may be one that torch.compile has already taken over
            return dynamo.unseen(self.check_in_full)(args, keywords)
        first_is_static = self._roles.get(0) is signature.STATIC
        if self.definition.tables_need_axis and len(args) == 1 and "axis" not in keywords and _is_table(args[0]):
            raise TypeError(f"{self.definition.name}: x is a table; pass axis=0 for each column, axis=1 for each row")
        if (
            args
            and not first_is_static
            and not self._returns_reductions
            and (container := single.container_for(args[0].__class__))
        ):
            result = single.run_on_values(container, self._quickest_call(), args, keywords, self.definition.built_in)
            if result is not NotImplemented:
                return result
        if args and 0 not in self._roles and "inplace" not in keywords and array_likes.is_foreign(args[0]):
            with errors_naming(self.definition.name):  # an image, say, whose array may have a binding
                values = array_likes.read(next(iter(self.definition.positional_names(1)), "x"), args[0])
            unwrapped = {} if self.definition.built_in else {UNWRAPPED_FROM: type(args[0])}
            return self._quickest_call()(values, *args[1:], **keywords, **unwrapped)
        with errors_naming(self.definition.name):
            options, arguments = options_in(keywords), bind(self.definition, args, keywords)
            if UNWRAPPED_FROM in keywords:
                arguments[0].unwrapped_from = keywords[UNWRAPPED_FROM]
            if any(isinstance(argument.given, Tracer) for argument in arguments):
                return inline(self.definition, arguments, options)
            if dynamo.torch_is_tracing():
                result = late_import("actkit.interop.torch.tracing").call(
                    self.definition, self.cache, arguments, options
                )
                if result is not NotImplemented:
                    return result
            if _has_containers(arguments, options):
                return (
                    late_import("actkit.interop.containers")
                    .prepare_call(self.definition, self.cache, arguments, options)
                    .run()
                )
            context, prepared = signature.context(), prepare(self.definition, self.cache, arguments, options)
            task = prepared.task
            self._returns_reductions |= task.formula.returns_reductions
            if HAS_MISSING_VALUES in keywords and task.program.reductions:
                return NotImplemented  # to `single`, which leaves the masks to be checked by `containers`
            if UNWRAPPED_FROM in keywords and single.container_for(keywords[UNWRAPPED_FROM]) and _moves_axes(prepared):
                return NotImplemented  # to `single` too: a result of the input's shape may still need other labels
            backend = registry.choose(task.library, [*task.arrays, *task.outs])
            result = registry.run_on(backend, task)
        is_closed = prepared.variant.guards is not None
        if is_closed and isinstance(backend, BuiltInBackend) and (launches := backend.launches(task)):
            self.uses_llvm |= backend.name in ("numpy", "cupy") and registry.has_llvm()
            launches = tuple(overflow.checking(task, launch) for launch in launches)
            self._add_binding(context, args, keywords, arguments, prepared, launches)
        return finish(result) if (finish := binding.finish_of(prepared)) else result

    def explain(self, args: Arguments, keywords: Keywords) -> str:
        with errors_naming(self.definition.name):
            options, arguments = options_in(keywords), bind(self.definition, args, keywords)
            if _has_containers(arguments, options):
                prepared = (
                    late_import("actkit.interop.containers")
                    .prepare_call(self.definition, self.cache, arguments, options)
                    .prepared
                )
            else:
                prepared = prepare(self.definition, self.cache, arguments, options)
            task = prepared.task
            backend = registry.choose(task.library, [*task.arrays, *task.outs])
        results = ", ".join(f"{dtype} of shape {shape}" for dtype, shape in zip(task.dtypes, task.shapes))
        lines = [
            f"kernel: {task.name}",
            f"backend: {backend.name}",
            f"types: works in {prepared.call_types.work}, gives {results}",
            f"graph:\n{task.program}",
        ]
        return "\n".join(lines + registry.explain(backend, task))

    def _quickest_call(self) -> Callable[..., Any]:
        return self._native() or (lambda *args, **keywords: self.call(args, keywords))

    def _add_binding(
        self,
        context: Any,
        args: Arguments,
        keywords: Keywords,
        arguments: list[Argument],
        prepared: Prepared,
        launches: tuple[Launch, ...],
    ) -> None:
        values, places = [*args, *keywords.values()], [*range(len(args)), *keywords]
        for asked, fact in prepared.traced.answers:  # an axis: from now on, its value is part of the signature
            if fact == "value" and (at := arguments[asked].position) is not None:
                self._roles.setdefault(places[at], signature.STATIC)
            if fact == "class" and not _class_is_checked(arguments[asked], asked in dict(prepared.positions())):
                return

        # Lists are described as the checks saw them, since converting one again is slow and might give another type.
        lists = {each.position: each for each in arguments if binding.is_list(each) and each.position is not None}
        lists = {at: each for at, each in lists.items() if places[at] not in self._roles or each.name == "self"}
        values = [None if at in lists else value for at, value in enumerate(values)]
        if (described := signature.describe_all(self._roles, values, [*keywords])) is None:
            return
        for at, argument in lists.items():
            described[at] = signature.describe_list(argument.value)

        sources = binding.input_sources(self.definition, arguments, prepared)
        if prepared.task.outs:
            is_given = keywords.get("out") is not None
            position = len(args) + [*keywords].index("out") if is_given else first_argument(arguments).position
            if position is None:
                return  # a default is written in place
            sources += binding.output_sources(position, values[position])
        if self.definition.is_method and args and is_self(arguments[0]):
            self._roles.setdefault(type(args[0]), signature.SELF)
        positions, given = [each.position for each in arguments], [each.given for each in arguments]
        checks = guards.moved(prepared.variant.guards or (), positions, given)
        if checks and self.uses_llvm:
            late_import("actkit.call.native").compile_guard_checks()
        made = Binding(tuple(sources), launches, binding.finish_of(prepared), checks, prepared.variant)
        self.cache.add_binding(signature.signature(context, keywords, described), made)


def _is_table(x: Any) -> bool:
    return x.ndim == 2 and is_table(x.array_class) if type(x) is Tracer else is_table(type(x))


def _class_is_checked(argument: Argument, is_read: bool) -> bool:
    """A signature tells neither lists from tuples nor `np.memmap` from `np.ndarray`. A conversion tests the latter."""
    kind = type(argument.given)
    return is_read if kind is np.ndarray else kind not in (list, tuple, range, np.memmap)


def _moves_axes(prepared: Prepared) -> bool:
    """Whether a result's axes may be others than those of the first argument."""
    placed = (axes for at, axes in prepared.positions() if at == 0)
    return not prepared.task.formula.fills_domain or any(axes != last_axes(len(axes)) for axes in placed)


def _has_containers(arguments: list[Argument], options: Options) -> bool:
    return any(map(container_of, (*(argument.given for argument in arguments), *outs_of(arguments, options))))
