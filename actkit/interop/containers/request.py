"""What the code for each kind of container is given, and what it gives back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from actkit.call.arguments import Argument, Definition
from actkit.call.cache import Cache
from actkit.call.options import Options
from actkit.call.outputs import outs_of
from actkit.call.prepare import Prepared, prepare
from actkit.ir.program import Shape
from actkit.trace.context import MOST_ELEMENTS_MEASURED


class ContainerCall(NamedTuple):
    """A call that has passed its checks."""

    prepared: Prepared
    run: Callable[[], Any]


class Request:
    def __init__(self, definition: Definition, cache: Cache, arguments: list[Argument], options: Options) -> None:
        self._definition, self._cache, self._options = definition, cache, options
        self.arguments, self.outs = arguments, outs_of(arguments, options)
        self.values = [None if argument.name in definition.static else argument.given for argument in arguments]

    def select(self, wanted: Callable[[Any], Any]) -> dict[int, Any]:
        """The values that are wanted, by their position among the arguments."""
        return {at: value for at, value in enumerate(self.values) if wanted(value)}

    def checks_read(self, position: int, shape: Shape) -> bool:
        """Whether a stand-in must hold its values: they may be constrained, and a trace may ask for their range."""
        argument = self.arguments[position]
        is_measured = not argument.operand and math.prod(shape) <= MOST_ELEMENTS_MEASURED
        return is_measured or argument.name in self._definition.requires

    def prepare(self, stand_ins: Mapping[int, Any], outs: Sequence[Any]) -> Prepared:
        """Check the call, with plain arrays in place of some arguments and of the outs."""
        arguments = [
            replace(each, given=stand_ins.get(at, each.given), unwrapped_from=each.unwrapped_from or type(each.given))
            for at, each in enumerate(self.arguments)
        ]
        out = tuple(outs) if isinstance(self._options.out, tuple) else outs[0] if outs else None
        options = self._options._replace(out=out) if outs else self._options._replace(out=None, inplace=False)
        return prepare(self._definition, self._cache, arguments, options)

    def common_name(self, containers: Mapping[int, Any]) -> Any:
        """The `name` that the operands share, if they do."""
        operands = [x for at, x in containers.items() if self.arguments[at].operand]
        names = {x.name if hasattr(type(x), "name") else None for x in operands or containers.values()}
        return names.pop() if len(names) == 1 else None


def mixes_columns(prepared: Prepared, inputs: Mapping[int, Any]) -> bool:
    """Whether the kernel needs all the columns at once, and so in one type."""
    formula = prepared.task.formula
    is_moved = any(axes != (-2, -1) for at, axes in prepared.positions() if at in inputs and inputs[at].ndim == 2)
    is_spanned = any(-1 in axes for axes in formula.spanned_axes)
    is_open = prepared.variant.guards is None  # a trace for each type of column would draw its own random numbers
    return is_open or is_moved or is_spanned or any(-1 not in result.axes for result in formula.results)
