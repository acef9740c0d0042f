"""Replay a recording as one Python function: all its guards first, and then its actions, such as starting a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy

from actkit.schedule.layout import Layout, fix_unit_strides
from actkit.schedule.symbolic import NOT_NEGATIVE, Recording, Symbol
from actkit.support import dynamo

# A step that is not among these has its own Python text as its `op`.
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
}


class PythonRecording(Recording):
    """A symbol may also stand for an object, such as an array. Nothing is then computed with it."""

    def __init__(self, argument_count: int) -> None:
        super().__init__()
        self.arguments = [self.emit(f"arguments[{at}]", 0) for at in range(argument_count)]
        self._globals: dict[str, Any] = {}
        self._actions: set[int] = set()

    def attribute(self, owner: int, name: str, example: int = 0) -> int:
        return self.emit(f"{{}}.{name}", example, owner)

    def items(self, sequence: int, examples: Sequence[int], **bounds: tuple[int, int]) -> tuple[int, ...]:
        return tuple(self.emit("{}[{}]", each, sequence, at, pure=True, **bounds) for at, each in enumerate(examples))

    def lengths(self, array: int, examples: Sequence[int]) -> tuple[int, ...]:
        return self.items(self.attribute(array, "shape"), examples, bounds=NOT_NEGATIVE)

    def layout(self, array: int, example: Any, address: int) -> Layout:
        """Its rank and type are taken to be the example's."""
        shape, strides = (
            self.lengths(array, example.shape),
            self.items(self.attribute(array, "strides"), example.strides),
        )
        fix_unit_strides(found := Layout(shape, strides, example.itemsize, address))
        return found

    def ask(self, question: Callable[..., bool], *arguments: int, answer: bool) -> bool:
        """Guard on a function's giving the example's answer."""
        operands: list[Any] = []
        return bool(self.emit(self._call_text(question, arguments, {}, operands), answer, *operands))

    def act(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> int:
        """Record a call. Its arguments are symbols, constants, or tuples of those. No guard may use its result."""
        operands: list[Any] = []
        return self._action(self._call_text(function, arguments, keywords, operands), *operands)

    def later(self, function: Callable[..., Any], *arguments: Any) -> int:
        """The same for a call that has no effect. It is left out if no action uses its result."""
        operands: list[Any] = []
        return self._action(self._call_text(function, arguments, {}, operands), *operands, pure=True)

    def release(self, value: int) -> None:
        self._action("{} = None", value)

    def function(self, result: Any, device: int) -> Callable[..., Any]:
        """It gives NotImplemented if a guard fails. Otherwise it acts on the device, and gives the result."""
        operands: list[Any] = []
        returned, late = self._text(result, operands), set(self._actions)
        checks, actions = list[str](), list[str]()
        for op, used, made, _ in self.needed_steps(operands):
            text = _PYTHON.get(op, op).format(*map(_name, used))
            is_late = any(isinstance(each, Symbol) and each.number in late for each in (*used, made))
            if made is None:
                assert not is_late
                checks.append(f"if not {text}: return NotImplemented")
            else:
                late.update([made.number] * is_late)
                (actions if is_late else checks).append(f"{_name(made)} = {text}")
        switch = [f"if current_device() != {device}:", f"    with Device({device}): return replay(*arguments)"]
        lines = [*checks, *switch, *actions, f"return {returned.format(*map(_name, operands))}"]
        scope = self._globals | {"current_device": cupy.cuda.runtime.getDevice, "Device": cupy.cuda.Device}
        exec("\n    ".join(["def replay(*arguments):", *lines]), scope)
        replay: Callable[..., Any] = scope["replay"]
        return dynamo.opaque(replay)

    def _action(self, text: str, *operands: Any, pure: bool = False) -> int:
        symbol: Any = self.emit(text, 0, *operands, pure=pure)
        self._actions.add(symbol.number)
        return symbol  # type: ignore[no-any-return]

    def _call_text(self, function: Any, arguments: Any, keywords: dict[str, Any], operands: list[Any]) -> str:
        texts = [self._text(each, operands) for each in arguments]
        texts += [f"{name}={self._text(each, operands)}" for name, each in keywords.items()]
        return f"{self._text(function, operands)}({', '.join(texts)})"

    def _text(self, value: Any, operands: list[Any]) -> str:
        """With `{}` for each symbol and integer, which are added to the operands."""
        if isinstance(value, tuple):
            return f"({''.join(f'{self._text(item, operands)}, ' for item in value)})"
        if isinstance(value, Symbol | int):
            operands.append(value)
            return "{}"
        self._globals[name := f"constant{len(self._globals)}"] = value
        return name


def _name(value: Any) -> str:
    return f"v{value.number}" if isinstance(value, Symbol) else str(value)
