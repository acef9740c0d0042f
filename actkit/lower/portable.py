"""The operations beyond the array API standard, in terms of those in it."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from actkit.ir.node import Node, apply, rewrite
from actkit.ir.program import Program
from actkit.lower.math import gaussian
from actkit.lower.math.tools import at_most, where
from actkit.lower.simplify import plain_node

_EXP_VANISHES = 800  # a round number past 1075 ln 2 = 745.1, from which exp(-x) is 0 even in float64


def _bell(a: Node, c: float, factor: Node) -> Node:
    return apply("exp", a * a * -c) * factor


def _expit(x: Node) -> Node:
    """A form that differentiates well.

    The gradient of exp(x)/(1 + exp(x)) cancels for a large x, so this takes exp(-|x|). The clamp changes no value,
    but keeps an infinite x from making infinity times 0 in a gradient.
    """
    e = apply("exp", -at_most(abs(x), _EXP_VANISHES))
    return where(x < 0, e, 1) / (1 + e)


def _cbrt(x: Node) -> Node:
    root = apply("pow", abs(x), 1 / 3)
    return where(x < 0, -root, where(x > 0, root, x))


def ndtr_from_erfc(x: Node) -> Node:
    """For a library that has `erfc`. Rounding its argument costs x² roundings: 1.3e-5 in float32, at 2**-118."""
    return apply("erfc", x * -math.sqrt(0.5)) * 0.5


_FORMS: dict[str, Callable[..., Node]] = {
    "fma": lambda a, b, c: a * b + c,
    "flush": lambda x: x,
    "divide_in_range": lambda a, b: a / b,
    "exp2": lambda x: apply("pow", 2, x),
    "expit": _expit,
    "cbrt": _cbrt,
    "erf": partial(gaussian.erf_from, _bell),
    "erfc": partial(gaussian.erfc_from, _bell),
    "ndtr": partial(gaussian.ndtr_from, _bell),
}


def standard_form(program: Program, own: Mapping[str, Callable[..., Node] | None]) -> Program:
    """`own` has a library's forms for some of the operations, with None for one that is to stay as it is."""
    forms = {**_FORMS, **own}

    def rule(node: Node) -> Node | None:
        return form(*node.args) if (form := forms.get(node.op)) else plain_node(node)

    return Program.of(rewrite(program.outputs, {}, rule))
