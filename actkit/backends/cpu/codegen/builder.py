"""A writer of LLVM IR text: typed values, and structured control flow as `with` blocks.

This writes a function that adds up the numbers below `count`:

    writer, count = Writer(), Value(I64, "%count")
    total = writer.variable(0)
    with writer.range(0, count, 1, total) as index:
        total.set(writer.binary("add", total.value, index))
    text = writer.function("sum", [count], total.value)

No optimiser runs on the text, so variables become phi nodes here. That is why a block lists those that it changes.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

MODULE_BREAK = "; The next module\n"
_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}

# The statements of a block. A loop or a branch is a list of its own lines, among which each of its blocks is a list.
Lines = list["str | Lines"]


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def element_bytes(self) -> int:
        return _BYTES.get(self.element) or int(self.element.removeprefix("i")) // 8

    @property
    def suffix(self) -> str:
        """This type as the name of an intrinsic spells it."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


VOID, I1, I32, I64, DOUBLE, POINTER = map(Type, ("void", "i1", "i32", "i64", "double", "ptr"))


class Value(NamedTuple):
    type: Type
    name: str  # a register such as "%v3", or a constant

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Operand = Value | int  # an int is an i64 constant
NULL = Value(POINTER, "null")
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 1000}'


def i32(number: int) -> Value:
    return Value(I32, str(number))


def poison(type: Type) -> Value:
    return Value(type, "poison")


def integers(element: str, numbers: Sequence[int | None]) -> Value:
    """A constant vector. None stands for a lane whose value does not matter."""
    items = ", ".join(f"{element} {'poison' if number is None else number}" for number in numbers)
    return Value(Type(element, len(numbers)), f"<{items}>")


def as_value(operand: Operand) -> Value:
    return Value(I64, str(operand)) if isinstance(operand, int) else operand


def flattened(lines: Iterable[str | Iterable[Any]]) -> list[str]:
    flat: list[str] = []
    for each in lines:
        flat += [each] if isinstance(each, str) else flattened(each)
    return flat


class Variable:
    """A value that a loop or a branch may replace."""

    def __init__(self, value: Value, blocks: list[Sequence["Variable"]]) -> None:
        self.value, self._blocks, self._depth = value, blocks, len(blocks)

    def set(self, value: Operand) -> None:
        assert all(self in changed for changed in self._blocks[self._depth :]), "a block must list what it changes"
        self.value = as_value(value)


class Writer:
    """Writes the body of one function."""

    def __init__(self, others: dict[str, str] | None = None, label: str = "entry") -> None:
        self.others = {} if others is None else others  # the module's other functions, declared or defined, by name
        self.lines: Lines = []
        self.types: dict[str, Type] = {}  # of the registers, by name
        self._first_label = self._label = label
        self._numbers = itertools.count()
        self._blocks: list[Sequence[Variable]] = []  # for each open `with` block, the variables that it changes

    def function(self, name: str, parameters: Sequence[Value], result: Value | None = None, linkage: str = "") -> str:
        header = f"define {linkage} {result.type if result else VOID} @{name}({', '.join(map(str, parameters))}) #0 {{"
        return "\n".join([header, f"{self._first_label}:", *flattened(self.lines), f"  ret {result or VOID}", "}"])

    def module(self, *functions: str) -> str:
        # Without "stackrealign", a spilled register may straddle two cache lines or pages, by the luck of the process.
        widths = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
        attributes = f'attributes #0 = {{ nounwind "stackrealign" {widths} }}'
        return "\n".join([*functions, *self.others.values(), attributes, ""])

    # Instructions

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def let(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.types[name] = type
        self.lines.append(f"  {name} = {instruction}")
        return Value(type, name)

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        a = as_value(a)
        return self.let(a.type, f"{op} {a}, {as_value(b).name}")

    def compare(self, op: str, a: Operand, b: Operand) -> Value:
        a = as_value(a)
        return self.let(Type("i1", a.type.lanes), f"{op} {a}, {as_value(b).name}")

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.let(as_value(a).type, f"select {condition}, {as_value(a)}, {as_value(b)}")

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.select(self.compare("icmp slt", a, b), a, b)

    def ceil_divide(self, a: Operand, b: int) -> Value:
        return self.binary("udiv", self.binary("add", a, b - 1), b)

    def cast(self, op: str, value: Value, type: Type) -> Value:
        return value if value.type == type else self.let(type, f"{op} {value} to {type}")

    def call(self, type: Type, function: str | Value, *operands: Operand) -> Value:
        """Call a function by its name, or through a pointer."""
        args = [*map(as_value, operands)]
        if isinstance(function, str):
            self.others.setdefault(function, f"declare {type} @{function}({', '.join(str(arg.type) for arg in args)})")
            function = Value(POINTER, f"@{function}")
        text = f"call {type} {function.name}({', '.join(map(str, args))})"
        if type != VOID:
            return self.let(type, text)
        self.do(text)
        return poison(VOID)

    def offset(self, pointer: Value, index: Operand, scale: Operand = 1) -> Value:
        """The pointer moved by index * scale bytes."""
        if index == 0 or scale == 0:
            return pointer
        distance = as_value(index) if scale == 1 else self.binary("mul", index, scale)
        return self.let(POINTER, f"getelementptr i8, {pointer}, {distance}")

    def load(self, type: Type, pointer: Value) -> Value:
        return self.let(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Operand, pointer: Value) -> None:
        self.do(f"store {as_value(value)}, {pointer}, align 1")

    def load_word(self, table: Value, index: Operand, type: Type = I64) -> Value:
        """An item of an array of 64-bit words."""
        return self.load(type, self.offset(table, index, 8))

    def store_word(self, value: Operand, table: Value, index: Operand) -> None:
        self.store(value, self.offset(table, index, 8))

    def stack_words(self, count: Operand) -> Value:
        return self.let(POINTER, f"alloca i64, {as_value(count)}, align 16")

    def shuffle(self, a: Value, indices: Sequence[int | None], b: Value | None = None) -> Value:
        if list(indices) == list(range(a.type.lanes)):
            return a
        type = Type(a.type.element, len(indices))
        return self.let(type, f"shufflevector {a}, {b or poison(a.type)}, {integers('i32', indices)}")

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        """x86's shuffle within each 128 bits, by the low four bits of each index. A negative one gives 0."""
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[table.type.lanes]
        return self.call(table.type, f"llvm.x86.{name}", table, indices)

    def splat(self, scalar: Value, lanes: int) -> Value:
        one = Type(scalar.type.element, 1)
        return self.shuffle(self.let(one, f"insertelement {poison(one)}, {scalar}, i32 0"), [0] * lanes)

    def join(self, vectors: Sequence[Value]) -> Value:
        """Vectors of one type end to end, padded to a power of two of them."""
        while len(vectors) > 1:
            both = range(2 * vectors[0].type.lanes)
            vectors = [self.shuffle(a, both, b) for a, b in itertools.zip_longest(vectors[::2], vectors[1::2])]
        return vectors[0]

    # Control flow

    def variable(self, value: Operand) -> Variable:
        return Variable(as_value(value), self._blocks)

    def variables(self, values: Sequence[Value]) -> list[Variable]:
        return [*map(self.variable, values)]

    @contextmanager
    def while_(self, condition: Callable[[], Value], *changed: Variable) -> Iterator[None]:
        before, (head, inside, after) = self._label, self._new_labels(3)
        with self._nested():
            self.do(f"br label %{head}")
            self._enter(head)
            first_line, entering = len(self.lines), [variable.value for variable in changed]
            phis = [self.let(value.type, "phi") for value in entering]  # completed below, once the body is known
            for variable, phi in zip(changed, phis):
                variable.set(phi)
            self.do(f"br {condition()}, label %{inside}, label %{after}")
            with self._block(inside, changed, then=head):
                yield
            for line, (variable, first, phi) in enumerate(zip(changed, entering, phis), first_line):
                incoming = f"[{first.name}, %{before}], [{variable.value.name}, %{self._label}]"
                self.lines[line] = f"{self.lines[line]} {phi.type} {incoming}"
                variable.set(phi)
            self._enter(after)

    @contextmanager
    def range(self, start: Operand | Variable, stop: Operand, step: Operand, *changed: Variable) -> Iterator[Value]:
        """A loop like Python's. A variable as `start` is itself the counter, and keeps its last value."""
        index = start if isinstance(start, Variable) else self.variable(start)
        with self.while_(lambda: self.compare("icmp slt", index.value, stop), index, *changed):
            yield index.value
            index.set(self.binary("add nsw", index.value, step))

    @contextmanager
    def if_(self, condition: Value, *changed: Variable, unlikely: bool = False) -> Iterator[None]:
        before, (inside, after) = self._label, self._new_labels(2)
        skipping = [variable.value for variable in changed]
        with self._nested():
            self.do(f"br {condition}, label %{inside}, label %{after}{_UNLIKELY if unlikely else ''}")
            with self._block(inside, changed, then=after):
                yield
            last = self._label
            self._enter(after)
            for variable, old in zip(changed, skipping):
                incoming = f"[{old.name}, %{before}], [{variable.value.name}, %{last}]"
                variable.set(self.let(old.type, f"phi {old.type} {incoming}"))

    def if_else(self, unlikely: Value, *sides: Callable[[], list[Value]]) -> list[Value]:
        """The values that the first side writes where the condition holds, and else those of the second."""
        *labels, after = self._new_labels(3)
        with self._nested():
            self.do(f"br {unlikely}, label %{labels[0]}, label %{labels[1]}{_UNLIKELY}")
            incoming = []
            for label, side in zip(labels, sides):
                with self._block(label, (), then=after):
                    values = side()
                incoming.append([f"[{value.name}, %{self._label}]" for value in values])
            self._enter(after)
            return [self.let(value.type, f"phi {value.type} {a}, {b}") for value, a, b in zip(values, *incoming)]

    def switch(self, selector: Value, count: int) -> Iterator[int]:
        """Yields each case from 0 to count - 1 in turn, for its code to be written. No other value may occur."""
        *cases, impossible, after = self._new_labels(count + 2)
        table = " ".join(f"{selector.type} {number}, label %{label}" for number, label in enumerate(cases))
        with self._nested():
            self.do(f"switch {selector}, label %{impossible} [{table}]")
            for number, label in enumerate(cases):
                with self._block(label, (), then=after):
                    yield number
            self._enter(impossible)
            self.do("unreachable")
            self._enter(after)

    def return_(self, value: Operand) -> None:
        self.do(f"ret {as_value(value)}")
        self._enter(*self._new_labels(1))  # never reached, but what is written next must belong to a block

    @contextmanager
    def _block(self, label: str, changed: Sequence[Variable], then: str) -> Iterator[None]:
        self._enter(label)
        self._blocks.append(changed)
        with self._nested():
            yield
        self._blocks.pop()
        self.do(f"br label %{then}")

    @contextmanager
    def _nested(self) -> Iterator[None]:
        """What is written meanwhile becomes one item of the present `lines`."""
        outer, self.lines = self.lines, []
        outer.append(self.lines)
        yield
        self.lines = outer

    def _new_labels(self, count: int) -> list[str]:
        return [f"b{number}" for number in itertools.islice(self._numbers, count)]

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label


W = TypeVar("W", bound=Writer)


def module_of(kind: type[W], *functions: Callable[[W], str]) -> str:
    """A module of these functions, each of which is given a writer of its own."""
    shared = kind()
    return shared.module(*[write(kind(shared.others)) for write in functions])
