"""The launch trace that compiled code replays: see interpreter.py. It starts a GPU's kernels too.

Python is too slow to look at a call's arrays: reading one's shape and strides takes longer than a small kernel runs.
A NumPy ufunc would avoid that too, but could not serve row functions, tensors or this backend's loops. For `exp(x)` on
a contiguous vector, the trace comes to this:

    n = x.shape[0];  stride = x.strides[0];  data = x.data          loads
    guard 1 < n;  guard stride == 4;  guard n * cost < one tile     the layout class
    y = PyArray_NewFromDescr(float32, n)                            effects
    tile(pointers=[data, y.data], strides, rows=1, columns=n)
    return y

A Python object is an integer here too: its address.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from actkit.backends.cpu.runtime import abi, interpreter, jit
from actkit.schedule.launches import Launch
from actkit.schedule.symbolic import NOT_NEGATIVE, Instruction, LaunchTrace, Symbol
from actkit.support import dynamo


class CpuLaunchTrace(LaunchTrace):
    def __init__(self, argument_count: int) -> None:
        super().__init__(argument_count)
        self._kept: list[Any] = []

    def constant(self, value: Any) -> int:
        """The address of an object, which then lives as long as the launch."""
        self._kept.append(value)
        return id(value)

    def load(self, address: int, offset: int, example: int = 0) -> int:
        return self.emit("load", example, address, offset)

    def load_length(self, address: int, offset: int, example: int) -> int:
        return self.emit("load", example, address, offset, bounds=NOT_NEGATIVE)

    def words(self, values: Sequence[int]) -> int:
        """The address of a new C array of these 64-bit words, which lasts until the launch ends."""
        return self.emit("words", 0, *values, pure=False)

    def call(self, function: str | int, *args: int, example: int = 0, effect: bool = True) -> int:
        """Call a function of the C API by name, or any C function by address."""
        return self._call("call", function, args, example, effect)

    def call_for_object(self, function: str, *args: int, example: int = 0, effect: bool = True) -> int:
        """The same for one that gives a new reference, which is dropped when the launch ends."""
        return self._call("call_for_object", function, args, example, effect)

    def call_python(
        self, function: Callable[..., Any], *objects: int, example: int = 0, effect: bool = True, **keywords: int
    ) -> int:
        words, names = self.words([*objects, *keywords.values()]), self.constant((*keywords,)) if keywords else 0
        args = self.constant(dynamo.opaque(function)), words, len(objects), names
        return self.call_for_object("PyObject_Vectorcall", *args, example=example, effect=effect)

    def predicate(self, function: Callable[..., bool], *objects: int, example: bool) -> bool:
        return self.call_python(function, *objects, example=id(example), effect=False) == id(True)

    def attribute(self, owner: int, name: str) -> int:
        return self.call_for_object("PyObject_GetAttr", owner, self.constant(name), effect=False)

    def integer(self, reference: int, example: int = 0) -> int:
        """The value of a Python int."""
        return self.call("PyLong_AsSsize_t", reference, example=example, effect=False)

    def integers(self, items: int, examples: Sequence[int]) -> tuple[int, ...]:
        """The values in a tuple of ints."""
        references = (self.load(items, abi.TUPLE_ITEMS + 8 * at) for at in range(len(examples)))
        return tuple(map(self.integer, references, examples))

    def new_int(self, number: int) -> int:
        if not isinstance(number, Symbol):
            return self.constant(number)
        return self.call_for_object("PyLong_FromSsize_t", number)

    def new_tuple(self, objects: Sequence[int]) -> int:
        packed = self.call_for_object("PyTuple_New", len(objects))
        for at, item in enumerate(objects):
            self.call("Py_IncRef", item)  # for the next call to take over
            self.call("PyTuple_SetItem", packed, at, item)
        return packed

    def release(self, reference: int) -> None:
        self.call("Py_DecRef", reference)
        self.emit("forget", 0, reference, pure=False, effect=True)

    def launch(self, result: int) -> Launch:
        early, late = self.instructions(result)
        table = _Assembler(self.arguments, [*early, *late]).table(result)
        launch: Launch = interpreter.replay().bound_to((table, *self._kept))
        return launch

    def _call(self, op: str, function: str | int, args: Sequence[int], example: int, effect: bool) -> int:
        assert len(args) <= interpreter.MOST_ARGUMENTS
        address = jit.address(function) if isinstance(function, str) else function
        return self.emit(op, example, address, *args, pure=False, effect=effect)


class _Assembler:
    """Gives each value a place in the frame, and writes the table that interpreter.py describes."""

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
                    self._add(each.op, target, self._place(each.operands[0]), start)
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
