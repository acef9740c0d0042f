"""Turn a launch trace into the table that interpreter.py replays."""

from array import array
from collections.abc import Sequence
from typing import Any

from actkit.backends.cpu.runtime import interpreter, jit
from actkit.schedule.launch_trace import Instruction, LaunchTrace
from actkit.schedule.launches import Launch
from actkit.schedule.symbolic import Symbol


def assemble(trace: LaunchTrace, result: int) -> Launch:
    """End the trace with this object as its result."""
    table = _Assembler(trace.arguments, trace.instructions(result)).table(result)
    launch: Launch = interpreter.replay().bound_to((table, *trace.constants))
    return launch


class _Assembler:
    """Gives each value a place in the frame, and writes the instructions."""

    def __init__(self, arguments: Sequence[Any], instructions: list[Instruction]) -> None:
        self._instructions, self._code = instructions, list[int]()
        owned: list[Any] = [each.result for each in instructions if each.op == "call_for_object"]
        self._places = {symbol.number: place for place, symbol in enumerate([*arguments, *owned])}
        self._header = [len(arguments), len(owned)]
        self._frame, self._constants = [0] * len(self._places), dict[int, int]()

    def table(self, result: int) -> bytes:
        # The C arrays are laid out first, so that most values are computed straight into them.
        starts = [self._reserve(_adjacent_operands(each)) for each in self._instructions]
        for each, start in zip(self._instructions, starts):
            for place, value in enumerate(_adjacent_operands(each), start):
                if isinstance(value, Symbol) and self._place(value) != place:
                    self._add("move", place, self._place(value))
            target = 0 if each.result is None else self._place(each.result)
            match each.op:
                case "argument":
                    pass
                case "words":
                    self._add("address", target, start)
                case "call" | "call_for_object":
                    function, *args = each.operands
                    assert len(args) <= interpreter.MOST_ARGUMENTS
                    address = jit.address(function) if isinstance(function, str) else function
                    self._add(each.op, target, self._place(address), start)
                case "forget":
                    self._add("move", self._place(each.operands[0]), self._place(0))
                case _:
                    self._add(each.op, target, *map(self._place, each.operands))
        self._add("return", 0, self._place(result))
        frame = self._frame + [0] * interpreter.MOST_ARGUMENTS  # a call reads that many words, whatever it needs
        return array("q", [len(frame), *self._header, *frame, *self._code]).tobytes()

    def _reserve(self, values: Sequence[Any]) -> int:
        start = len(self._frame)
        for place, value in enumerate(values, start):
            self._frame.append(0 if isinstance(value, Symbol) else value)
            if isinstance(value, Symbol):
                self._places.setdefault(value.number, place)
        return start

    def _place(self, value: Any) -> int:
        places, key = (self._places, value.number) if isinstance(value, Symbol) else (self._constants, value)
        if key not in places:
            places[key] = self._reserve([value])
        return places[key]

    def _add(self, operation: str, result: int, a: int, b: int = 0) -> None:
        self._code += interpreter.OPERATIONS.index(operation), 8 * result, 8 * a, 8 * b


def _adjacent_operands(instruction: Instruction) -> Sequence[Any]:
    """Those that must lie side by side in the frame: the items of a C array, or the arguments of a call."""
    op, operands, *_ = instruction
    return operands if op == "words" else operands[1:] if op.startswith("call") else ()
