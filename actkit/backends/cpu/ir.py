"""A writer of LLVM IR text. A value is a string that holds its type and its name, such as "i64 %v3"."""

import itertools
from collections.abc import Callable, Sequence


def type_of(value: str) -> str:
    return value[: value.index(">") + 1] if value[0] == "<" else value.partition(" ")[0]


def name_of(value: str) -> str:
    return value[len(type_of(value)) + 1 :]


def shape_of(value: str) -> tuple[int, str]:
    """A vector's lanes and element type."""
    lanes, _, element = type_of(value)[1:-1].partition(" x ")
    return int(lanes), element


def suffix(type: str) -> str:
    """A vector type as the name of an intrinsic has it."""
    lanes, element = shape_of(type)
    return f"v{lanes}" + {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)


def integers(element: str, values: Sequence[int | None]) -> str:
    items = ", ".join(f"{element} {'poison' if value is None else value}" for value in values)
    return f"<{len(values)} x {element}> <{items}>"


Value = str | int  # an int is an i64


class Writer:
    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.others: dict[str, str] = {}  # the declarations and definitions of the functions called, by name
        self.block = "entry"
        self._numbers = itertools.count()

    def function(self, header: str, result: str = "void") -> str:
        return "\n".join([f"define {header} #0 {{", *self.lines, f"  ret {result}", "}"])

    def module(self, header: str) -> str:
        attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }'
        return "\n".join([self.function(header), *self.others.values(), attributes, ""])

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def let(self, type: str, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return f"{type} {name}"

    def binary(self, op: str, a: Value, b: Value) -> str:
        a, b = _typed(a), _typed(b)
        return self.let(type_of(a), f"{op} {a}, {name_of(b)}")

    def compare(self, op: str, a: Value, b: Value) -> str:
        a, b = _typed(a), _typed(b)
        return self.let(f"<{shape_of(a)[0]} x i1>" if a[0] == "<" else "i1", f"{op} {a}, {name_of(b)}")

    def select(self, condition: str, a: Value, b: Value) -> str:
        return self.let(type_of(_typed(a)), f"select {condition}, {_typed(a)}, {_typed(b)}")

    def least(self, a: Value, b: Value) -> str:
        return self.select(self.compare("icmp slt", a, b), a, b)

    def cast(self, op: str, value: str, type: str) -> str:
        return value if type_of(value) == type else self.let(type, f"{op} {value} to {type}")

    def call(self, type: str, function: str, *args: str) -> str:
        self.others.setdefault(function, f"declare {type} @{function}({', '.join(map(type_of, args))})")
        text = f"call {type} @{function}({', '.join(args)})"
        if type != "void":
            return self.let(type, text)
        self.do(text)
        return ""

    def offset(self, pointer: str, index: Value, scale: Value = 1) -> str:
        """The pointer moved by index * scale bytes."""
        if index == 0 or scale == 0:
            return pointer
        distance = _typed(index) if scale == 1 else self.binary("mul", index, scale)
        return self.let("ptr", f"getelementptr i8, {pointer}, {distance}")

    def load(self, type: str, pointer: str) -> str:
        return self.let(type, f"load {type}, {pointer}, align 1")

    def shuffle(self, a: str, indices: Sequence[int | None], b: str | None = None) -> str:
        lanes, element = shape_of(a)
        if list(indices) == list(range(lanes)):
            return a
        other = b or f"{type_of(a)} poison"
        return self.let(f"<{len(indices)} x {element}>", f"shufflevector {a}, {other}, {integers('i32', indices)}")

    def splat(self, scalar: str, lanes: int) -> str:
        one = f"<1 x {type_of(scalar)}>"
        return self.shuffle(self.let(one, f"insertelement {one} poison, {scalar}, i32 0"), [0] * lanes)

    def join(self, vectors: Sequence[str]) -> str:
        """Vectors of one type end to end, padded to a power of two of them."""
        while len(vectors) > 1:
            both = range(2 * shape_of(vectors[0])[0])
            vectors = [self.shuffle(a, both, b) for a, b in itertools.zip_longest(vectors[::2], vectors[1::2])]
        return vectors[0]

    def loop(
        self, start: Sequence[Value], goes_on: Callable[[list[str]], str], body: Callable[[list[str]], Sequence[str]]
    ) -> list[str]:
        """`while goes_on(state): state = body(state)`. Gives the last state."""
        before, (head, inside, after) = self.block, self._labels(3)
        first = [_typed(value) for value in start]
        self.do(f"br label %{head}")
        self._enter(head)
        at = len(self.lines)
        state = [self.let(type_of(value), "phi") for value in first]
        self.do(f"br {goes_on(state)}, label %{inside}, label %{after}")
        self._enter(inside)
        for line, (old, new) in enumerate(zip(first, body(state), strict=True), at):
            self.lines[line] += f" {type_of(old)} [{name_of(old)}, %{before}], [{name_of(new)}, %{self.block}]"
        self.do(f"br label %{head}")
        self._enter(after)
        return state

    def count(
        self,
        start: Value,
        stop: Value,
        step: int,
        carried: Sequence[str],
        body: Callable[[str, list[str]], Sequence[str]],
    ) -> list[str]:
        """`for index in range(start, stop, step): carried = body(index, carried)`. Gives the last index too, first."""

        def turn(state: list[str]) -> list[str]:
            following = body(state[0], state[1:])
            return [self.binary("add nsw", state[0], step), *following]

        return self.loop([start, *carried], lambda state: self.compare("icmp slt", state[0], stop), turn)

    def seldom(self, condition: str, usual: Sequence[str], body: Callable[[], Sequence[str]]) -> list[str]:
        """`body() if condition else usual`."""
        before, (inside, after) = self.block, self._labels(2)
        self.do(f'br {condition}, label %{inside}, label %{after}, !prof !{{!"branch_weights", i32 1, i32 1000}}')
        self._enter(inside)
        others, last = body(), self.block
        self.do(f"br label %{after}")
        self._enter(after)
        return [
            self.let(type_of(a), f"phi {type_of(a)} [{name_of(a)}, %{before}], [{name_of(b)}, %{last}]")
            for a, b in zip(usual, others)
        ]

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label


def _typed(value: Value) -> str:
    return f"i64 {value}" if isinstance(value, int) else value
