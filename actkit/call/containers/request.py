"""What the code for each kind of container is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from actkit.call.arguments import Argument, Definition
from actkit.call.cache import Cache
from actkit.call.options import Options
from actkit.call.outputs import outs_of
from actkit.call.prepare import Prepared, prepare


class ContainerCall(NamedTuple):
    """A call that has passed its checks."""

    prepared: Prepared
    run: Callable[[], Any]


class Request:
    def __init__(self, definition: Definition, cache: Cache, arguments: list[Argument], options: Options) -> None:
        self._definition, self._cache, self._options = definition, cache, options
        self.arguments, self.outs = arguments, outs_of(arguments, options)
        self.values = [None if argument.name in definition.static else argument.given for argument in arguments]
        self.constrained = {at for at, argument in enumerate(arguments) if argument.name in definition.requires}

    def select(self, wanted: Callable[[Any], Any]) -> dict[int, Any]:
        """The values that are wanted, by their position among the arguments."""
        return {at: value for at, value in enumerate(self.values) if wanted(value)}

    def prepare(self, stand_ins: Mapping[int, Any], outs: Sequence[Any]) -> Prepared:
        """Check the call, with plain arrays in place of some arguments and of the outs."""
        arguments = [replace(each, given=stand_ins.get(at, each.given)) for at, each in enumerate(self.arguments)]
        out = tuple(outs) if isinstance(self._options.out, tuple) else outs[0] if outs else None
        options = self._options._replace(out=out) if outs else self._options._replace(out=None, inplace=False)
        return prepare(self._definition, self._cache, arguments, options)

    def common_name(self, containers: Mapping[int, Any]) -> Any:
        """The `name` that the operands share, if they do."""
        operands = [x for at, x in containers.items() if self.arguments[at].operand]
        names = {x.name if hasattr(type(x), "name") else None for x in operands or containers.values()}
        return names.pop() if len(names) == 1 else None
