"""The protocol for containers: arrays that carry more than values, such as a mask, labels or a sparse pattern.

Each library of containers has an `Adapter`. The table in support/libraries.py names its module, which is imported when
one is first passed. A call takes one of two ways through it.

- Most calls have one container beside plain values, and results of its shape. No labels need comparing then, so the
  kernel runs on the adapter's `view` of the container, and `wrap` labels each result. Such a call leaves a dispatch
  cache entry, as one on a plain array does. A view may be a copy, and need not have the container's shape.
- `Adapter.prepare` takes any other call. It checks the call on plain arrays that stand in for the containers, compares
  their labels, and says how to run it. That is repeated on every call, except where `run_in_parts` can take it.

An object such as an image, which has nothing to give back to a result, is simply read: see `is_array_source`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actkit.backends import registry
from actkit.call.arguments import Argument, Definition
from actkit.call.cache import Cache, Entry, Source
from actkit.call.options import Options
from actkit.call.outputs import outs_of
from actkit.call.prepare import Prepared, prepare
from actkit.call.variants import OpenTraces
from actkit.ir import types
from actkit.ir.node import Axes
from actkit.ir.program import Shape, last_axes
from actkit.schedule.launches import Launch
from actkit.support.dynamo import opaque
from actkit.support.libraries import NUMPY, adapter_module, container_of, is_array_source, is_masked
from actkit.trace.context import MOST_ELEMENTS_MEASURED


class CheckedCall(NamedTuple):
    prepared: Prepared
    run: Callable[[], Any]
    # Makes the call's dispatch cache entry from that of its plain arrays. None if the call can have no entry.
    adapt_entry: Callable[[Entry], Entry] | None = None
    parts: Sequence[Prepared] = ()  # calls on plain arrays, whose entries `Adapter.run_in_parts` needs


class NoView(Exception):
    """The container is not one plain array, so the call needs `Adapter.prepare`."""


class Adapter(ABC):
    viewed_classes: tuple[type, ...] = ()

    def has_views(self, kind: type) -> bool:
        """A subclass of a class that has views may carry more than `wrap` knows of, so it does not count."""
        return kind in self.viewed_classes

    @abstractmethod
    def prepare(self, request: "Request") -> CheckedCall:
        """Check any call on this library's containers, and write nothing."""

    def run_in_parts(self, args: Sequence[Any], run_cached: Callable[..., Any]) -> Any:
        """The result of a repeated call, by the entries of its `CheckedCall.parts`; or else NotImplemented."""
        return NotImplemented

    def describe(self, x: Any) -> Hashable:
        """Its part of a dispatch key. With its class, this must fix the type and rank of its view, and `can_reduce`."""
        return x.dtype, x.ndim

    def view(self, x: Any) -> Any:
        """Its values as a plain NumPy array."""
        raise NoView

    def writable_view(self, x: Any) -> Any:
        """The same, as its own memory, which no other container shares."""
        raise NoView

    def can_reduce(self, x: Any, axes: Axes) -> bool:
        """False if a reduction along these axes of the view might take in values that are missing."""
        return True

    def wrap(self, x: Any, values: Any) -> Any:
        """A new container like x, for a result that has the shape of its view."""
        raise NotImplementedError


def adapter_for(library: str) -> Adapter:
    adapter: Adapter = adapter_module(library).ADAPTER
    return adapter


class Request:
    """A call that has containers, as an adapter gets it."""

    def __init__(self, definition: Definition, cache: Cache, arguments: list[Argument], options: Options) -> None:
        self.definition, self.cache, self.arguments, self.options = definition, cache, arguments, options
        self.values = [None if argument.name in definition.static else argument.given for argument in arguments]
        self.outs = outs_of(arguments, options)
        # Only the first argument's missing values can be skipped, and in a backward kernel that is the cotangent.
        flags = [x.given for x in arguments if x.name == "skipna" and definition.built_in and arguments[0].name == "x"]
        self.skips_missing = any(isinstance(flag, int | float | np.generic) and flag for flag in flags)
        self._open_traces: OpenTraces = {}

    def select(self, wanted: Callable[[Any], Any]) -> dict[int, Any]:
        """The values that are wanted, by their position among the arguments."""
        return {at: value for at, value in enumerate(self.values) if wanted(value)}

    def containers_of(self, library: str, holds_masks: bool = False) -> dict[int, Any]:
        """This library's arguments. It refuses masks that the results would lose, and outs of another kind."""
        if not holds_masks and any(map(is_masked, self.values)):
            raise TypeError(f"a result of {library} cannot hold a masked array's mask; pass x.filled(...)")
        if any(container_of(out) != library for out in self.outs):
            remedy = "pass one that is, or take a new result"
            raise TypeError(f"out must be of {library} too, to hold the whole result; {remedy}")
        return self.select(lambda value: container_of(value) == library)

    def masked_arrays(self) -> dict[int, Any]:
        return {at: x.astype(self.type_to_read(x.dtype), copy=False) for at, x in self.select(is_masked).items()}

    def checks_read(self, position: int, shape: Shape) -> bool:
        """Whether a stand-in must hold its values: they may be constrained, and a trace may ask for their range."""
        argument = self.arguments[position]
        is_measured = not argument.operand and math.prod(shape) <= MOST_ELEMENTS_MEASURED
        return is_measured or argument.name in self.definition.requires

    def type_to_read(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """For values that may be missing. Statistics skip those as NaN, so integers become their working type."""
        type = types.BY_NAME.get(types.name_of(dtype)) if self.skips_missing and not self.definition.integer else None
        return dtype if type is None or type.is_float else np.dtype(np.float32 if type.bits <= 16 else np.float64)

    def prepare(self, stand_ins: Mapping[int, Any], outs: Sequence[Any]) -> Prepared:
        """Check the call, with plain arrays in place of some arguments and of the outs.

        However often this is called, an open formula runs once for each set of types, and an image is read once.
        """
        arguments = [each.unwrapped(stand_ins.get(at, each.given)) for at, each in enumerate(self.arguments)]
        out = tuple(outs) if isinstance(self.options.out, tuple) else next(iter(outs), None)
        options = self.options._replace(out=out) if outs else self.options._replace(out=None, inplace=False)
        prepared = prepare(self.definition, self.cache, arguments, options, self._open_traces)
        prepared.task.skips_missing = self.skips_missing
        for at, checked in enumerate(arguments):
            if checked.kind == "array" and is_array_source(checked.given):
                self.arguments[at] = replace(checked, given=checked.value)
        return prepared

    def common_name(self, containers: Mapping[int, Any]) -> Any:
        """The `name` that the operands share, if they do."""
        operands = [x for at, x in containers.items() if self.arguments[at].operand]
        return shared_name(operands or containers.values())


def shared_name(containers: Iterable[Any]) -> Any:
    names = {x.name if hasattr(type(x), "name") else None for x in containers}
    return names.pop() if len(names) == 1 else None


def check(request: Request, libraries: set[str]) -> CheckedCall:
    """Unwrap, check and trace a call that has containers of these libraries."""
    library, *others = sorted(libraries - {"numpy"} or libraries)  # a subclass of NumPy's array goes with any other
    if others:
        raise TypeError(f"the arguments mix {' and '.join([library, *others])}; convert them to one library")
    adapter = adapter_for(library)
    return _on_view(adapter, request) or adapter.prepare(request)


def _on_view(adapter: Adapter, request: Request) -> CheckedCall | None:
    """The call on the view of its only container; or None if there is more to it than that."""
    containers, is_written = request.select(container_of), bool(request.outs)
    if len(containers) != 1 or isinstance(request.options.out, tuple) or request.cache.returns_reductions:
        return None
    ((at, x),) = containers.items()
    if not adapter.has_views(type(x)) or any(out is not x for out in request.outs):
        return None
    try:
        values = adapter.writable_view(x) if is_written else adapter.view(x)
    except NoView:
        return None
    prepared = request.prepare({at: values}, [values] * is_written)
    task, position = prepared.task, request.arguments[at].position
    request.cache.returns_reductions |= task.formula.returns_reductions
    uses = [(index, axes) for index, (source, axes) in enumerate(prepared.positions()) if source == at]
    is_read_as_it_is = [axes for _, axes in uses] == [last_axes(values.ndim)] and task.arrays[uses[0][0]] is values
    results_fit = task.formula.fills_domain and task.domain == values.shape and task.library is NUMPY
    if (
        not is_read_as_it_is
        or not results_fit
        or task.may_overflow  # the check must leave out any rows that are null
        or not all(adapter.can_reduce(x, y.axes) for y in task.program.reductions)
    ):
        return None

    def run() -> Any:
        results = task.unpacked(registry.run(task))
        return x if is_written else task.packed([adapter.wrap(x, each) for each in results])

    if position is None:  # a default is no part of a dispatch key
        return CheckedCall(prepared, run)
    return CheckedCall(
        prepared, run, partial(_with_view, adapter, position, len(task.numbers) + uses[0][0], is_written)
    )


def _with_view(adapter: Adapter, position: int, operand: int, is_written: bool, entry: Entry) -> Entry:
    """The entry for a container at this position in the call, from that for its view, which is this operand."""
    view, wrap = opaque(adapter.writable_view if is_written else adapter.view), adapter.wrap

    def writing(launch: Launch, x: Any, *operands: Any) -> Any:
        """The last operand is the out. A dispatch key does not tell whether that is x."""
        is_declined = operands[-1] is not x or launch(*operands[:-1], operands[operand]) is NotImplemented
        return NotImplemented if is_declined else x

    def wrapping(launch: Launch, x: Any, *operands: Any) -> Any:
        if (result := launch(*operands)) is NotImplemented:
            return result
        if (result[0] if type(result) is tuple else result).shape != operands[operand].shape:
            return NotImplemented  # another argument has broadcast x
        return tuple(wrap(x, each) for each in result) if type(result) is tuple else wrap(x, result)

    sources = [*entry.sources]
    sources[operand] = sources[operand]._replace(steps=(view, *sources[operand].steps))
    launches = tuple(partial(opaque(writing if is_written else wrapping), launch) for launch in entry.launches)
    return entry._replace(sources=(Source(position), *sources), launches=launches)
