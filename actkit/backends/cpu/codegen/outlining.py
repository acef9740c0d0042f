"""Cut a long function into short ones, each in a module of its own.

LLVM's time and memory grow faster than a function's length, and nothing can interrupt its work on one module. So each
run of statements in a long function becomes a function, and a value that another one uses passes through a frame that
the first one allocates:

    tile:    %a = load ...             tile:      call part.0(%frame);  call part.1(%frame)
             %b = fmul %a, %a          part.0:    %a = load ...;  store %a in %frame
             store %b, ...             part.1:    %a = load from %frame;  %b = fmul %a, %a;  store %b, ...

A statement is an instruction, or a whole loop or branch, whose own blocks have been cut first. This happens to the
finished text, so it changes no arithmetic.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from actkit.backends.cpu.codegen.builder import MODULE_BREAK, POINTER, Lines, Type, Value, Writer, flattened

# LLVM takes about 50 µs for a line. No built-in's loop is long enough to be cut.
_MOST_LINES_UNCUT, _LINES_IN_A_PART = 6000, 1000
_FRAME = Value(POINTER, "%frame")
_REGISTER, _CALLEE = re.compile(r"%\w+"), re.compile(r"@([\w.]+)\(")
# A frame may take megabytes, which a thread's stack need not have. So it lies there only if the heap has no room.
_ALLOCATING = """\
  %heap = call ptr @malloc(i64 {size})
  %failed = icmp eq ptr %heap, null
  %needed = select i1 %failed, i64 {size}, i64 0
  %stack = alloca i8, i64 %needed
  %block = select i1 %failed, ptr %stack, ptr %heap
  %address = ptrtoint ptr %block to i64
  %aligned = or i64 %address, 63
  %last = inttoptr i64 %aligned to ptr
  %frame = getelementptr i8, ptr %last, i64 1"""

_Statement = list[str]


def modules(writer: Writer, name: str, parameters: Sequence[Value]) -> str:
    """The text of the writer's function, which returns nothing. A module comes after those whose functions it calls."""
    whole = writer.function(name, parameters)
    if whole.count("\n") <= _MOST_LINES_UNCUT:
        return writer.module(whole)
    return MODULE_BREAK.join(_Outliner(writer, parameters).modules(name))


class _Outliner:
    def __init__(self, writer: Writer, parameters: Sequence[Value]) -> None:
        self._writer, self._parameters = writer, parameters
        self._types = writer.types | {value.name: value.type for value in parameters}
        self._parts: list[tuple[str, list[_Statement]]] = []  # each with the label of its first block
        self._label = "entry"  # of the block that has been reached
        self._calls: dict[str, str] = {}  # for a register that a part sets, the line that calls that part
        self._allocations: _Statement = []  # They stay in the first function, since a part's would end with it.
        self._places: dict[str, int] = {}  # in the frame, in bytes

    def modules(self, name: str) -> Iterator[str]:
        body, size = self._cut(self._writer.lines), 0
        top = [[value.name for value in self._parameters], self._allocations, *body]
        for statements in (*(statements for _, statements in self._parts), top):
            for register in self._read_from_frame(statements):
                if register not in self._places:
                    length = _bytes(_in_memory(self._types[register]))
                    self._places[register] = size = size + -size % min(length, 64)
                    size += length

        # The copies of costly operations are compiled once, for all the parts.
        declarations = self._writer.others | {"malloc": "declare ptr @malloc(i64)", "free": "declare void @free(ptr)"}
        copies = {callee: text for callee, text in declarations.items() if text.startswith("define")}
        for callee, text in copies.items():
            declarations[callee] = text.partition(" #0")[0].replace("define internal", "declare")
        declarations |= {_part(at): f"declare void @{_part(at)}(ptr)" for at in range(len(self._parts))}

        def module(function: str) -> str:
            _, *callees = dict.fromkeys(_CALLEE.findall(function))
            return Writer({callee: declarations[callee] for callee in callees}).module(function)

        yield from (module(text.replace("define internal", "define", 1)) for text in copies.values())
        for at, (label, statements) in enumerate(self._parts):
            yield module(self._function(_part(at), [_FRAME], label, statements))
        top = [_ALLOCATING.format(size=size + 64).splitlines(), *top, ["  call void @free(ptr %heap)"]]
        yield module(self._function(name, self._parameters, "entry", top))

    def _cut(self, block: Lines) -> list[_Statement]:
        """The block's statements if they are short enough, and else calls of new parts that hold them."""
        runs: list[tuple[str, list[_Statement]]] = []
        length = _LINES_IN_A_PART
        for each in block:
            if isinstance(each, str) and " = alloca " in each:
                self._allocations.append(each)
                continue
            label, statement = self._label, [each] if isinstance(each, str) else self._compound(each)
            # A struct has no place in the frame, so it stays with the lines that take it apart.
            if length + len(statement) > _LINES_IN_A_PART and " = extractvalue " not in statement[0]:
                runs.append((label, []))
                length = 0
            runs[-1][1].append(statement)
            length += len(statement)
        if len(runs) < 2:
            return [statement for _, run in runs for statement in run]
        calls = []
        for label, run in runs:
            calls.append([call := f"  call void @{_part(len(self._parts))}({_FRAME})"])
            self._calls |= {_result(line): call for statement in run for line in statement}
            self._parts.append((label, run))
        if self._label != runs[0][0]:  # a phi may name the block in which the last part ends
            calls.append([f"  br label %{self._label}", f"{self._label}:"])
        return calls

    def _compound(self, lines: Lines) -> _Statement:
        statement: _Statement = []
        for each in lines:
            if isinstance(each, str):
                statement.append(each)
                self._label = each[:-1] if each.endswith(":") else self._label
            else:
                statement += flattened(self._cut(each))
        return statement

    def _read_from_frame(self, statements: list[_Statement]) -> dict[str, int]:
        """The registers that these statements use but do not set, each with the first statement that uses it."""
        own = {_result(line) for statement in statements for line in statement}
        found: dict[str, int] = {}
        for at, statement in enumerate(statements):
            for register in _REGISTER.findall(" ".join(statement)):
                if register in self._types and register not in own:
                    found.setdefault(register, at)
        return found

    def _function(self, name: str, parameters: Sequence[Value], label: str, statements: list[_Statement]) -> str:
        """A value is stored as soon as it is set, and loaded where the load dominates all its uses.

        That is before the first statement that uses it, unless a part that is called within that statement sets it.
        """
        writer, own_lines = Writer(label=label), {line for statement in statements for line in statement}
        before, after = defaultdict[int, list[str]](list), defaultdict[str, list[str]](list)
        for register, at in self._read_from_frame(statements).items():
            call = self._calls.get(register, "")
            (after[call] if call in own_lines else before[at]).extend(self._load(register))
        for at, statement in enumerate(statements):
            waiting = before[at]
            for line in statement:
                if " = phi " not in line:  # a block's phis must come before all else
                    writer.lines += waiting
                    waiting = []
                if not line.startswith("%"):  # a bare name stands for a parameter
                    writer.lines.append(line)
                waiting += self._store(register) if (register := _result(line)) in self._places else after[line]
            writer.lines += waiting
        return writer.function(name, parameters)

    def _load(self, register: str) -> list[str]:
        """The frame is volatile, or LLVM would take quadratic time to look for accesses that it can merge."""
        type, address = self._types[register], self._address(register)
        if (stored := _in_memory(type)) == type:
            return [address, f"  {register} = load volatile {type}, ptr {register}.at, align 1"]
        load = f"  {register}.bytes = load volatile {stored}, ptr {register}.at, align 1"
        return [address, load, f"  {register} = trunc {stored} {register}.bytes to {type}"]

    def _store(self, register: str) -> list[str]:
        type, address = self._types[register], self._address(register)
        if (stored := _in_memory(type)) == type:
            return [address, f"  store volatile {type} {register}, ptr {register}.at, align 1"]
        widen = f"  {register}.bytes = zext {type} {register} to {stored}"
        return [address, widen, f"  store volatile {stored} {register}.bytes, ptr {register}.at, align 1"]

    def _address(self, register: str) -> str:
        return f"  {register}.at = getelementptr i8, {_FRAME}, i64 {self._places[register]}"


def _part(number: int) -> str:
    return f"actkit.part.{number}"


def _result(line: str) -> str:
    """The register that a line sets, if it sets one."""
    return line.partition(" = ")[0].lstrip()


def _in_memory(type: Type) -> Type:
    """LLVM would pack a vector of flags into bits, which is slow."""
    return Type("i8", type.lanes) if type.element == "i1" else type


def _bytes(type: Type) -> int:
    return type.element_bytes * max(type.lanes, 1)
