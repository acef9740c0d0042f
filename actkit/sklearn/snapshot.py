"""Tell whether any attribute of some estimators has changed, even in place. One `==` of lists does it, for speed."""

from collections.abc import Container
from numbers import Real
from typing import Any

import numpy as np

# No result depends on the types or the contents of these, so the quicker `==` will do.
_UNREAD = {"n_features_in_", "n_samples_seen_", "var_", "data_min_", "data_max_", "data_range_", "max_abs_"}


class Snapshot:
    """It looks into dictionaries, lists, tuples, arrays, and objects of the `opened` classes."""

    def __init__(self, estimator: Any, opened: Container[type]) -> None:
        self._opened, self._attributes = opened, list[dict[str, Any]]()
        self._copy(estimator)
        self._copies = [
            {name: value if name in _UNREAD else self._copy(value) for name, value in [*each.items()]}
            for each in self._attributes  # the list grows as more objects are found
        ]

    def _copy(self, value: Any) -> Any:
        if type(value) in self._opened:
            self._attributes.append(vars(value))
        elif isinstance(value, dict):
            return {key: self._copy(item) for key, item in [*value.items()]}
        elif type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        elif isinstance(value, np.ndarray) or (type(value) is not bool and isinstance(value, Real) and value == value):
            return _Same(value)  # a NaN needs none, as it equals only itself in a list
        return value

    def holds(self) -> bool:
        try:
            return self._copies == self._attributes
        except ValueError:  # an array has been compared with another object
            return False


class _Same:
    """Equal only to this very number or array, unchanged. An equal one of another type would round otherwise."""

    def __init__(self, value: Any) -> None:
        self._value, self._bytes = value, value.tobytes() if isinstance(value, np.ndarray) else None
        self._items = np.array(value)  # an object array's bytes are addresses, which no other items may get

    def __eq__(self, other: Any) -> bool:
        return other is self._value and (self._bytes is None or other.tobytes() == self._bytes)
