"""The checks on a call that depend on lengths and strides, in the form in which a launch repeats them.

The call's own checks have passed for the example, and give the messages. Made again on symbols, they become the
guards that send a later call which would fail them back to those checks.
"""

from collections.abc import Sequence

from actkit.ir.formula import Formula, Shapes
from actkit.schedule.layout import Layout, overlaps_itself

CHANGED_MEANWHILE = "another thread changed an array's shape or flags during the call"


def checked_shapes(formula: Formula, inputs: Sequence[Layout], outs: Sequence[Layout]) -> Shapes:
    shapes = formula.shapes([array.shape for array in inputs])
    for out, shape in zip(outs, shapes.results):
        require(out.shape == shape and not overlaps_itself(out.shape, out.strides, out.itemsize))
    return shapes


def require(condition: bool) -> None:
    if not condition:
        raise RuntimeError(CHANGED_MEANWHILE)
