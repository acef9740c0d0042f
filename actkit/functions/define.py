"""The decorator that makes a built-in kernel of a formula."""

import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

from actkit.call.arguments import Definition, Requirement
from actkit.call.dispatcher import Dispatcher
from actkit.call.kernel import Kernel, kernel
from actkit.call.options import CallKeywords, Options
from actkit.functions.blocks import BlockDispatcher
from actkit.trace.namespace import xp

__all__ = [
    "FLAG",
    "NONZERO",
    "NOT_NEGATIVE",
    "Array",
    "Axis",
    "CallKeywords",
    "Requirement",
    "built_in",
    "with_derivative",
    "xp",
]

P = ParamSpec("P")
Array: TypeAlias = Any  # of any library, or a list or a number
Axis: TypeAlias = int | tuple[int, ...] | None


def _of_each_element(holds: Callable[[Any], Any], remedy: str) -> Requirement:
    return Requirement(holds, remedy, kernel(holds))


FLAG = Requirement(lambda value: value in (True, False), "pass True or False")
NONZERO = _of_each_element(lambda value: (value != 0) & (abs(value) != math.inf), "pass a finite number other than 0")
NOT_NEGATIVE = _of_each_element(lambda value: (value >= 0) | (value != value), "pass 0 or more")

_KEYWORDS = [
    inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=d) for n, d in Options._field_defaults.items()
]


def with_derivative(y: Array, x: Array, derivative: Array) -> Array:
    """y, with its derivative by x stated, for a formula whose own operations would cancel or meet infinity times 0."""
    return xp.with_differential(y, lambda dx: dx * derivative, x)


def built_in(
    *,
    integer: bool = False,
    static: tuple[str, ...] = (),
    tables_need_axis: bool = False,
    truncates: bool = False,
    takes_blocks: bool = False,
    made_by: Any = Kernel,
    **requires: Requirement,
) -> Callable[[Callable[P, Any]], Kernel[P]]:
    """A formula's `**call` is there for type checkers: the kernel takes those keywords, and the formula none."""

    def define(formula: Callable[P, Any]) -> Kernel[P]:
        own = [p for p in inspect.signature(formula).parameters.values() if p.kind is not p.VAR_KEYWORD]
        definition = Definition(
            formula.__name__,
            formula,
            inspect.Signature(own),
            frozenset(static),
            True,
            integer,
            requires,
            tables_need_axis=tables_need_axis,
            truncates=truncates,
        )
        made: Kernel[P] = made_by(definition, BlockDispatcher if takes_blocks else Dispatcher)
        made.__module__ = "actkit"
        made.__signature__ = inspect.Signature(own + _KEYWORDS)  # type: ignore[attr-defined]
        return made

    return define
