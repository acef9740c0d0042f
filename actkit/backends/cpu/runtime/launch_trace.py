"""A launch on the CPU is a *script*: all that one call did, recorded for compiled code to replay on later calls.

Python is too slow to look at a call's arrays: reading one's shape and strides takes longer than a small kernel runs.
So launch.py reads them through a `Script`, which gives symbols (see `actkit.schedule.symbolic`). For `exp(x)` on a
contiguous vector, the script comes to this:

    n = x.shape[0];  stride = x.strides[0];  data = x.data          loads
    guard 1 < n;  guard stride == 4;  guard n * cost < one tile     the layout class
    y = PyArray_NewFromDescr(float32, n)                            effects
    tile(pointers=[data, y.data], strides, rows=1, columns=n)
    return y

Steps with an *effect* are only recorded, never run on the example. They are moved after all the guards, so a script
that declines a call has done nothing. A Python object is an integer here too: its address.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from actkit.backends.cpu.runtime import abi, interpreter
from actkit.schedule.launches import Launch
from actkit.schedule.symbolic import NOT_NEGATIVE, Recording, Step, Symbol
from actkit.support import dynamo


class Script(Recording):
    def __init__(self, argument_count: int) -> None:
        super().__init__()
        self._kept: list[Any] = []
        self._effects: set[int] = set()  # the numbers of their symbols
        self.arguments = [self.emit("argument", 0, at, pure=False) for at in range(argument_count)]

    def constant(self, value: Any) -> int:
        """The address of an object, which then lives as long as the launch."""
        self._kept.append(value)
        return id(value)

    def load(self, address: int, offset: int, example: int = 0) -> int:
        return self.emit("load", example, address, offset)

    def load_length(self, address: int, offset: int, example: int) -> int:
        return self.emit("load", example, address, offset, bounds=NOT_NEGATIVE)

    def words(self, values: Sequence[int]) -> int:
        """The address of a new C array of these 64-bit words, which lasts until the script ends."""
        return self.emit("words", 0, *values, pure=False)

    def call(self, function: str | int, *args: int, example: int = 0, effect: bool = True) -> int:
        """Call a function of the C API by name, or any C function by address."""
        return self._call("call", function, args, example, effect)

    def call_for_object(self, function: str, *args: int, example: int = 0, effect: bool = True) -> int:
        """The same for one that gives a new reference, which is dropped when the script ends."""
        return self._call("call_for_object", function, args, example, effect)

    def call_python(self, function: Callable[..., Any], *objects: int, example: int = 0, effect: bool = True) -> int:
        args = self.constant(dynamo.opaque(function)), self.words(objects), len(objects), 0
        return self.call_for_object("PyObject_Vectorcall", *args, example=example, effect=effect)

    def ask(self, question: Callable[..., bool], *objects: int, answer: bool) -> bool:
        """Guard on a Python function of some objects, which gives `answer` for the example's."""
        return self.call_python(question, *objects, example=id(answer), effect=False) == id(True)

    def new_int(self, number: int) -> int:
        return self.call_for_object("PyLong_FromSsize_t", number)

    def new_tuple(self, objects: Sequence[int]) -> int:
        packed = self.call_for_object("PyTuple_New", len(objects))
        for at, item in enumerate(objects):
            self.call("Py_IncRef", item)  # for the next call to take over
            self.call("PyTuple_SetItem", packed, at, item)
        return packed

    def release(self, reference: int) -> None:
        """Drop a reference from `call_for_object` before the script ends."""
        self.call("Py_DecRef", reference)
        self.emit("forget", 0, reference, pure=False)
        self._effects.add(len(self._steps) - 1)

    def launch(self, result: int) -> Launch:
        """End the script with this object as its result."""
        early, late = [], []
        for step in self.needed_steps([result]):
            values = [each.number for each in (*step.operands, step.result) if isinstance(each, Symbol)]
            if self._effects.isdisjoint(values):
                early.append(step)
                continue
            assert step.result is not None, "a guard cannot depend on an effect"
            self._effects.add(step.result.number)
            late.append(step)
        table = _Assembler(len(self.arguments), [*early, *late]).table(result)
        launch: Launch = interpreter.replay().bound_to((table, *self._kept))
        return launch

    def _call(self, op: str, function: str | int, args: Sequence[int], example: int, effect: bool) -> int:
        assert len(args) <= interpreter.MOST_ARGUMENTS
        result = self.emit(
            op, example, abi.address(function) if isinstance(function, str) else function, *args, pure=False
        )
        if effect:
            self._effects.add(len(self._steps) - 1)
        return result


class _Assembler:
    """Gives each value a place in the frame, and writes the table that interpreter.py describes."""

    def __init__(self, argument_count: int, steps: list[Step]) -> None:
        self._steps, self._instructions = steps, list[int]()
        fixed = [step.result for op in ("argument", "call_for_object") for step in steps if step.op == op]
        self._places = {symbol.number: place for place, symbol in enumerate(fixed) if symbol is not None}
        self._header = [argument_count, len(fixed) - argument_count]
        self._frame, self._constants = [0] * len(fixed), dict[int, int]()

    def table(self, result: int) -> bytes:
        # Rows of words are laid out first, so that most values are computed straight into them.
        rows = [self._reserve(_row(step)) for step in self._steps]
        for step, row in zip(self._steps, rows):
            for place, value in enumerate(_row(step), row):
                if isinstance(value, Symbol) and self._place(value) != place:
                    self._add("move", place, self._place(value))
            target = 0 if step.result is None else self._place(step.result)
            match step.op:
                case "argument":
                    pass
                case "words":
                    self._add("address", target, row)
                case "call" | "call_for_object":
                    self._add(step.op, target, self._place(step.operands[0]), row)
                case "forget":
                    self._add("move", self._place(step.operands[0]), self._place(0))
                case _:
                    self._add(step.op, target, *map(self._place, step.operands))
        self._add("return", 0, self._place(result))
        frame = self._frame + [0] * interpreter.MOST_ARGUMENTS  # a call reads that many words, whatever it needs
        return array("q", [len(frame), *self._header, *frame, *self._instructions]).tobytes()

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
        self._instructions += interpreter.OPERATIONS.index(operation), 8 * result, 8 * a, 8 * b


def _row(step: Step) -> Sequence[Any]:
    """The values that a step needs side by side in the frame."""
    return step.operands if step.op == "words" else step.operands[1:] if step.op.startswith("call") else ()
