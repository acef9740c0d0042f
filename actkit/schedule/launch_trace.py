"""A launch trace: all that one call did, on the CPU or for a GPU. Compiled code replays it for later calls.

Python is too slow to look at a call's arrays: reading one's shape and strides takes longer than a small kernel runs.
A NumPy ufunc would avoid that too, but could not serve row functions, tensors or these loops. For `exp(x)` on a
contiguous vector, the trace comes to this:

    n = x.shape[0];  stride = x.strides[0];  data = x.data          loads
    guard 1 < n;  guard stride == 4;  guard n * cost < one tile     the layout class
    y = PyArray_NewFromDescr(float32, n)                            effects
    tile(pointers=[data, y.data], strides, rows=1, columns=n)
    return y

A Python object is an integer here too: its address.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from actkit.schedule.symbolic import ANY, NOT_NEGATIVE, Symbol, resolved
from actkit.support import dynamo


class Instruction(NamedTuple):
    op: str
    operands: tuple[Any, ...]
    result: Symbol | None  # None for a guard
    pure: bool  # whether it can be left out if nothing uses its result


class LaunchTrace:
    """An instruction that has an *effect*, such as allocating or running a loop, is only recorded, and never run on
    the example. It is replayed after all the guards, so a launch that declines a call has done nothing.
    """

    def __init__(self, argument_count: int) -> None:
        self._instructions: list[Instruction] = []
        self._seen: dict[tuple[Any, ...], Symbol | None] = {}
        self.constants: list[Any] = []
        self.arguments = [self.emit("argument", 0, at) for at in range(argument_count)]

    def emit(
        self,
        op: str,
        example: int,
        *operands: Any,
        pure: bool = True,
        effect: bool = False,
        bounds: tuple[int, int] = ANY,
    ) -> int:
        """Record an instruction whose result is `example` in the example call, and always within `bounds`."""
        operands = tuple(map(resolved, operands))
        key = _key(op, operands)
        if not pure or (symbol := self._seen.get(key)) is None:
            is_late = effect or any(map(_is_late, operands))
            symbol = self._seen[key] = Symbol(self, len(self._instructions), example, bounds, is_late)
            self._instructions.append(Instruction(op, operands, symbol, pure))
        return cast(int, symbol)  # it stands in for an int wherever one is computed with

    def guard(self, op: str, a: Any, b: Any) -> None:
        assert not (_is_late(a) or _is_late(b)), "a guard cannot depend on an effect"
        if (key := _key(op, (a, b))) not in self._seen:
            self._seen[key] = None
            self._instructions.append(Instruction(op, (a, b), None, pure=False))

    def instructions(self, result: Any) -> list[Instruction]:
        """Those that need no effect come first. Pure ones whose results nothing uses are left out."""
        needed = {result.number} if isinstance(result, Symbol) else set()
        early, late = list[Instruction](), list[Instruction]()
        for each in reversed(self._instructions):
            if not each.pure or (each.result is not None and each.result.number in needed):
                (late if _is_late(each.result) else early).append(each)
                needed.update(operand.number for operand in each.operands if isinstance(operand, Symbol))
        return early[::-1] + late[::-1]

    def constant(self, value: Any) -> int:
        """The address of an object, which then lives as long as the launch."""
        self.constants.append(value)
        return id(value)

    def load(self, address: int, offset: int, example: int = 0, bounds: tuple[int, int] = ANY) -> int:
        return self.emit("load", example, address, offset, bounds=bounds)

    def words(self, values: Sequence[int]) -> int:
        """The address of a new C array of these 64-bit words, which lasts until the launch ends."""
        return self.emit("words", 0, *values, pure=False)

    def call(self, function: str | int, *args: int, example: int = 0, effect: bool = True) -> int:
        """Call a function of the C API by name, or any C function by address."""
        return self.emit("call", example, function, *args, pure=False, effect=effect)

    def call_for_object(self, function: str, *args: int, example: int = 0, effect: bool = True) -> int:
        """The same for one that gives a new reference, which is dropped when the launch ends."""
        return self.emit("call_for_object", example, function, *args, pure=False, effect=effect)

    def call_python(
        self, function: Callable[..., Any], *objects: int, example: int = 0, effect: bool = True, **keywords: int
    ) -> int:
        words, names = self.words([*objects, *keywords.values()]), self.constant((*keywords,)) if keywords else 0
        args = self.constant(dynamo.opaque(function)), words, len(objects), names
        return self.call_for_object("PyObject_Vectorcall", *args, example=example, effect=effect)

    def predicate(self, function: Callable[..., bool], *objects: int, example: bool) -> bool:
        """Guard on a function's giving the same truth value as it does in the example call."""
        return self.call_python(function, *objects, example=id(example), effect=False) == id(True)

    def attribute(self, owner: int, name: str) -> int:
        return self.call_for_object("PyObject_GetAttr", owner, self.constant(name), effect=False)

    def integer(self, reference: int, example: int = 0, bounds: tuple[int, int] = ANY) -> int:
        """The value of a Python int."""
        return self.emit("call", example, "PyLong_AsSsize_t", reference, pure=False, bounds=bounds)

    def integers(self, items: int, examples: Sequence[int], bounds: tuple[int, int] = ANY) -> tuple[int, ...]:
        """The values in a tuple of ints."""
        references = (self.load(items, tuple.__basicsize__ + 8 * at) for at in range(len(examples)))
        return tuple(self.integer(reference, example, bounds) for reference, example in zip(references, examples))

    def shape(self, array: int, example: Sequence[int]) -> tuple[int, ...]:
        """The attribute of that name. Knowing that no length is negative spares some guards."""
        return self.integers(self.attribute(array, "shape"), example, NOT_NEGATIVE)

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
        """Drop a new object before the launch ends."""
        self.call("Py_DecRef", reference)
        self.emit("forget", 0, reference, pure=False, effect=True)


def _is_late(x: Any) -> bool:
    return isinstance(x, Symbol) and x.is_late


def _key(op: str, operands: Sequence[Any]) -> tuple[Any, ...]:
    return op, *((operand.number,) if isinstance(operand, Symbol) else operand for operand in operands)
