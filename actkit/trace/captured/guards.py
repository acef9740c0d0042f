"""Guards on the state that a formula captures, which every call checks before it reuses a trace.

Each guard fetches one value and tests it. For `x - self.scaler.mean`, the guards come to this:

    scaler = self.scaler;  type(scaler) is Scaler
    mean = scaler.mean;    type(mean) is np.ndarray, of float32 and one axis

The trace then takes `mean` as an input. Guards hold paths and types rather than the objects on them, so they keep no
object alive, and they serve whichever array is at the end of the path. native.py has `fetch_all` as compiled code.
"""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

NOTHING = object()


class Guard(NamedTuple):
    """`fetch(owner, key)` must be `same`, or else be of exactly the type `kind` and pass `test`.

    A *position* of 0 or more is that of an argument, and `~n` is that of the value which guard n has fetched.
    """

    position: int | None  # of the owner; None for `constant`
    constant: Any
    fetch: Callable[[Any, Any], Any]
    key: Any  # if `fetch` is `operator.is_`, another position
    same: Any = NOTHING
    kind: type | None = None
    test: Any = None  # a predicate that gives a bool, or a NumPy array's (dtype, ndim)


class Fetched(NamedTuple):
    """Stands in a trace for an input that a guard fetches."""

    position: int


def fetch_all(guards: Sequence[Guard], arguments: Sequence[Any]) -> list[Any] | None:
    """The arguments and the fetched values, in a list that their positions index. None if a guard fails."""
    known = [*arguments, *[None] * len(guards)]
    try:
        for at, (position, constant, fetch, key, same, kind, test) in enumerate(guards):
            value = fetch(constant if position is None else known[position], known[key] if fetch is is_ else key)
            if value is not same and not (type(value) is kind and _passes(value, test)):
                return None
            known[~at] = value
    except Exception:  # if the formula still reads this path, tracing it again raises the error
        return None
    return known


def _passes(value: Any, test: Any) -> bool:
    return test is None or (test == (value.dtype, value.ndim) if type(test) is tuple else test(value) is True)


def moved(guards: Sequence[Guard], positions: Sequence[int | None], values: Sequence[Any]) -> tuple[Guard, ...]:
    """The guards for a call whose arguments are at other positions. One with no position is a default, and constant."""

    def move(guard: Guard) -> Guard:
        if guard.fetch is is_ and guard.key >= 0:
            other = positions[guard.key]
            guard = (
                guard._replace(fetch=is_constant, key=values[guard.key]) if other is None else guard._replace(key=other)
            )
        if guard.position is None or guard.position < 0:
            return guard
        position = positions[guard.position]
        return guard._replace(position=position, constant=values[guard.position] if position is None else None)

    return tuple(map(move, guards))


def is_constant(value: Any, constant: Any) -> bool:
    return value is constant
