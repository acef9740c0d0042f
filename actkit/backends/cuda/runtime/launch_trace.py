"""The GPU's launch trace, which becomes the text of one Python function."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy

from actkit.schedule.launches import Launch
from actkit.schedule.symbolic import NOT_NEGATIVE, Instruction, LaunchTrace, Symbol
from actkit.support import dynamo

# An instruction that is not among these has its own Python text as its `op`.
_PYTHON = {
    "argument": "arguments[{}]",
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
    "is": "{} is {}",
}


class CudaLaunchTrace(LaunchTrace):
    """The arguments of a call here may be symbols, constants, or tuples of those."""

    def __init__(self, argument_count: int, device: int) -> None:
        """The effects take place with this device as the current one."""
        super().__init__(argument_count)
        self.device = device
        self._globals: dict[str, Any] = {"current_device": cupy.cuda.runtime.getDevice, "Device": cupy.cuda.Device}

    def attribute(self, owner: int, name: str, example: int = 0) -> int:
        return self.emit(f"{{}}.{name}", example, owner)

    def items(self, sequence: int, examples: Sequence[int], **bounds: Any) -> tuple[int, ...]:
        return tuple(self.emit("{}[{}]", each, sequence, at, **bounds) for at, each in enumerate(examples))

    def lengths(self, array: int, examples: Sequence[int]) -> tuple[int, ...]:
        return self.items(self.attribute(array, "shape"), examples, bounds=NOT_NEGATIVE)

    def call_python(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> int:
        text, operands = self._call(function, arguments, keywords)
        return self.emit(text, 0, *operands, pure=False, effect=True)

    def call_on_device(self, function: Callable[..., Any], *arguments: Any) -> int:
        """A call that has no effect, but must wait until the device is current. It is left out if nothing uses it."""
        text, operands = self._call(function, arguments, {})
        return self.emit(text, 0, *operands, effect=True)

    def predicate(self, function: Callable[..., bool], *objects: int, example: bool) -> bool:
        text, operands = self._call(function, objects, {})
        return bool(self.emit(text, example, *operands))

    def new_tuple(self, objects: Sequence[int]) -> int:
        return self.emit(f"({'{}, ' * len(objects)})", 0, *objects, effect=True)

    def release(self, reference: int) -> None:
        self.emit("{} = None", 0, reference, pure=False, effect=True)

    def launch(self, result: int) -> Launch:
        early, late = self.instructions(result)
        switch = f"if current_device() != {self.device}:", f"    with Device({self.device}): return replay(*arguments)"
        lines = [*map(_statement, early), *switch, *map(_statement, late), f"return {_name(result)}"]
        exec("\n    ".join(["def replay(*arguments):", *lines]), self._globals)
        replay: Launch = self._globals["replay"]
        return dynamo.opaque(replay)

    def _call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[str, list[Any]]:
        """The text of a call with `{}` for each symbol and integer, and those."""
        operands: list[Any] = []

        def text_of(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({''.join(f'{text_of(item)}, ' for item in value)})"
            if isinstance(value, Symbol | int):
                operands.append(value)
                return "{}"
            self._globals[name := f"constant{len(self._globals)}"] = value
            return name

        texts = [*map(text_of, arguments), *(f"{name}={text_of(each)}" for name, each in keywords.items())]
        return f"{text_of(function)}({', '.join(texts)})", operands


def _statement(instruction: Instruction) -> str:
    op, operands, result, _ = instruction
    text = _PYTHON.get(op, op).format(*map(_name, operands))
    return f"if not {text}: return NotImplemented" if result is None else f"{_name(result)} = {text}"


def _name(value: Any) -> str:
    return f"v{value.number}" if isinstance(value, Symbol) else str(value)
