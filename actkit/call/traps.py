"""Warnings about formulas that trace without complaint, but then do not do what the plain function does."""

from actkit.call.arguments import Argument, Definition
from actkit.graph.errors import warn
from actkit.graph.trace import Trace


def warn_of_defaults(
    definition: Definition, traced: Trace, arguments: list[Argument], unwrapped_from: type | None = None
) -> None:
    """`unwrapped_from` is the class of the container whose values the first argument is."""
    for affected, positions, advice, place in traced.foreign_defaults:
        classes = [(unwrapped_from if at == 0 else None) or type(arguments[at].given) for at in positions]
        names = {(base.__module__.partition(".")[0], base.__name__) for each in classes for base in each.__mro__}
        if names.intersection(affected):
            warn(f"{definition.name}: {advice}", place)
