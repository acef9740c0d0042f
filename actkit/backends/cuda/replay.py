"""Replay a recording as a Python function. The GPU's host needs no LLVM, and a launch takes microseconds anyway."""

from collections.abc import Callable
from typing import Any

import numpy as np

from actkit.backends.layout import Layout
from actkit.backends.symbolic import NOT_NEGATIVE, Recording, Symbol

_PYTHON = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} // {}",
    "and": "{} & {}",
    "minimum": "{0} if {0} < {1} else {1}",
    "maximum": "{0} if {0} > {1} else {1}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "argument": "arguments[{}]",
    "attribute": "{}.{}",
    "item": "{}[{}]",
    "length": "len({})",
    "is_number": "isinstance({}, generic)",
}


class PythonRecording(Recording):
    def argument(self, position: int) -> int:
        return self.emit("argument", 0, position)

    def is_number(self, value: int, example: Any) -> bool:
        return bool(self.emit("is_number", isinstance(example, np.generic), value))

    def lengths(self, shape: int, example: tuple[int, ...]) -> tuple[int, ...]:
        ndim = int(self.emit("length", len(example), shape))
        return tuple(self.emit("item", example[axis], shape, axis, bounds=NOT_NEGATIVE) for axis in range(ndim))

    def layout(self, array: int, example: Any) -> Layout:
        """Of a CuPy array; or of a NumPy one, which gets no address."""
        shape = self.lengths(self.emit("attribute", 0, array, "shape"), example.shape)
        strides = self.emit("attribute", 0, array, "strides")
        address = 0 if isinstance(example, np.ndarray) else self.emit("attribute", example.data.ptr, array, "data.ptr")
        steps = tuple(self.emit("item", stride, strides, axis) for axis, stride in enumerate(example.strides))
        return Layout(shape, steps, example.itemsize, address)

    def function(self, *results: Any) -> Callable[..., Any]:
        """It gives None if a guard fails, and otherwise the results: integers, or sequences of them."""
        lines = ["def replay(*arguments):"]
        for op, operands, result, _ in self.needed_steps(_flat(results)):
            text = _PYTHON[op].format(*map(_text, operands))
            lines.append(f"    if not {text}: return None" if result is None else f"    {_text(result)} = {text}")
        names: dict[str, Any] = {"generic": np.generic}
        exec("\n".join([*lines, f"    return {_text(results)}"]), names)
        replay: Callable[..., Any] = names.pop("replay")
        return replay


def _flat(value: Any) -> list[Any]:
    return [each for item in value for each in _flat(item)] if isinstance(value, tuple | list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({''.join(f'{_text(item)}, ' for item in value)})"
    return f"v{value.number}" if isinstance(value, Symbol) else str(value)
