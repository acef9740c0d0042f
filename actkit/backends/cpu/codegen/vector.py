"""The primitives of an expanded graph as vector instructions."""

import struct
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import partial, reduce

from actkit.backends.cpu.codegen import avx512
from actkit.backends.cpu.codegen.builder import (
    I1,
    I32,
    I64,
    POINTER,
    Operand,
    Type,
    Value,
    Writer,
    as_value,
    i32,
    integers,
    poison,
)
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.runtime import float_register
from actkit.ir import types
from actkit.ir.node import Node, apply, make, walk
from actkit.ir.operations import ELEMENTWISE, cost
from actkit.ir.program import Program
from actkit.lower.math import Target, expand
from actkit.lower.math.tools import OFTEN, bits
from actkit.schedule.row_passes import BY_ROW_LOOPS

# In an unrolled loop, a node's value is a register for each group. If there is just one, it serves every group.
Parts = list[Value]
Values = MutableMapping[Node, Parts]

NO_COLUMN = 1 << 30  # the column of a lane that every mask leaves out
# LLVM's time grows faster than a block's length, so a costlier formula calls one copy of each costly operation.
_MOST_COST_INLINED = 1024
_COSTLY = frozenset(op for op in ELEMENTWISE if cost(op) > 1) - {"divide", "sqrt"}

# For floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "unsigned_divide": ("", "udiv", "udiv"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    **{op: ("", op, op) for op in ("and", "or", "xor")},
}
_COMPARISONS = {
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"abs": "fabs", "round": "roundeven", "plain_sqrt": "sqrt"}
_INTRINSICS |= {op: op for op in ("sqrt", "fma", "floor", "ceil", "trunc")}


def element(type: str) -> str:
    """16-bit floats travel as their bits."""
    return {"float32": "float", "float64": "double", "bool": "i1"}.get(type) or f"i{types.BITS[type]}"


def _kind(type: str) -> int:
    """The place in the tables above of the instruction for this type."""
    return 0 if type in types.FLOATS else 1 if type.startswith("int") else 2


def _reasons(rarely: Node) -> list[Node]:
    """One flag for each reason to take the branch. Those that a loop does not change are then found outside it."""
    condition = rarely.args[0]
    return [make("any", "bool", reason) for reason in (condition.args if condition.op == "or" else [condition])]


def _needed(node: Node) -> Sequence[Node]:
    """What must be computed before a node. A branch computes its own side itself."""
    if node.op == "by_size":
        return node.args[2:]
    return [*_reasons(node), node.args[2]] if node.op == "rarely" else () if node.op in BY_ROW_LOOPS else node.args


class Vectors:
    def __init__(self, writer: Writer, machine: Machine, lanes: int) -> None:
        self.writer, self.machine, self.lanes = writer, machine, lanes

    def target_for(self, program: Program) -> Target:
        """What to leave to this class when the program is expanded."""
        return Target(self.machine.target.native | (_COSTLY if program.cost > _MOST_COST_INLINED else frozenset()))

    def type(self, type: str) -> Type:
        return Type(element(type), self.lanes)

    def mask(self, columns: list[int], count: Operand) -> Value:
        """True in the lanes whose column is below `count`. Padded to a power of two, which suits LLVM."""
        columns = columns + [NO_COLUMN] * ((1 << (len(columns) - 1).bit_length()) - len(columns))
        limit = self.writer.splat(self.writer.cast("trunc", as_value(count), I32), len(columns))
        return self.writer.compare("icmp slt", integers("i32", columns), limit)

    def constant(self, value: float, type: str) -> Value:
        if type in types.FLOATS:
            text = "0x" + struct.pack(">d", value).hex()
        else:
            half = 1 << (types.BITS[type] - 1)
            text = str(bool(value)).lower() if type == "bool" else str((int(value) + half) % (2 * half) - half)
        return Value(self.type(type), f"splat ({element(type)} {text})")

    def evaluate(self, roots: Iterable[Node], values: Values, load: Callable[[Node], Parts]) -> None:
        """Add to `values` the roots and all that they need."""
        for node in walk(roots, values, _needed):
            if node.op == "input":
                values[node] = load(node)
            elif node.op == "rarely":
                values[node] = self._rarely(node, values, load)
            elif node.op == "by_size":
                values[node] = self._by_size(node, values, load)
            else:
                values[node] = self._each(node, [values[arg] for arg in node.args])

    def hoist(self, roots: Iterable[Node], values: Values) -> None:
        """Compute now whatever follows from `values` alone, so that a loop need not."""
        for node in walk(roots, values, _needed):
            if node.op not in ("input", "rarely", "by_size", *BY_ROW_LOOPS) and all(arg in values for arg in node.args):
                values[node] = self._each(node, [values[arg] for arg in node.args])

    def call(self, formula: Callable[..., Node], type: str, *args: Parts) -> Parts:
        """Compute a small formula over nodes on values that are already in registers."""
        inputs = [make("input", type, attr=index) for index in range(len(args))]
        (root,) = expand([formula(*inputs)], self.machine.target)
        values: Values = {}
        self.evaluate([root], values, lambda node: args[node.attr])
        return values[root]

    def _each(self, node: Node, args: list[Parts]) -> Parts:
        count = max(map(len, args), default=1)
        if node.op == "any":
            return [self.any(args[0])]
        if node.op == "sqrt" and count > 1 and "mantissa" in self.machine.target.native:
            return self.call(avx512.sqrt_for(node), node.type, *args)
        return [self._instruction(node, *(parts[at % len(parts)] for parts in args)) for at in range(count)]

    def _rarely(self, node: Node, values: Values, load: Callable[[Node], Parts]) -> Parts:
        writer, (condition, slow, fast) = self.writer, node.args
        some = reduce(partial(writer.binary, "or"), [values[reason][0] for reason in _reasons(node)])
        # The fast side may be the same for every group, although the condition or the slow side is not.
        steps = walk([condition, slow], values)
        self.evaluate([step for step in steps if step.op == "input"], values, load)
        count = max(len(values[arg]) for step in (*steps, node) for arg in step.args if arg in values)
        results = [writer.variable(values[fast][at % len(values[fast])]) for at in range(count)]
        with writer.if_(some, *results, rarely=node.attr != OFTEN):
            inside = ChainMap({}, values)  # what is computed in the branch does not exist after it
            self.evaluate([condition, slow], inside, load)
            mended = self._each(make("where", node.type, *node.args), [inside[condition], inside[slow], values[fast]])
            for at, result in enumerate(results):
                result.set(mended[at % len(mended)])
        return [result.value for result in results]

    def _by_size(self, node: Node, values: Values, load: Callable[[Node], Parts]) -> Parts:
        """by_size(general, ordinary, x, ...) is `ordinary` if no |x| of this iteration is above `attr`."""
        writer, (general, ordinary, x, *_) = self.writer, node.args
        # Sizes are ordered as their bits are, and integer steps leave the multipliers free. NaN counts as large.
        sizes = self.call(lambda x: bits(abs(x)), x.type, values[x])
        greatest = reduce(lambda a, b: writer.call(a.type, f"llvm.smax.{a.type.suffix}", a, b), sizes)
        limit = writer.cast("bitcast", self.constant(node.attr, x.type), greatest.type)

        def side(result: Node) -> Parts:
            inside = ChainMap({}, values)
            self.evaluate([result], inside, load)
            return inside[result]

        is_large = self.any([writer.compare("icmp sgt", greatest, limit)])
        return writer.if_else(is_large, partial(side, general), partial(side, ordinary))

    def any(self, parts: Parts) -> Value:
        flags = reduce(partial(self.writer.binary, "or"), parts)
        return self.writer.call(I1, f"llvm.vector.reduce.or.{flags.type.suffix}", flags)

    def _instruction(self, node: Node, *args: Value) -> Value:
        writer, op, type = self.writer, node.op, self.type(node.type)
        if op in _BINARY:
            return writer.binary(_BINARY[op][_kind(node.type)], *args)
        if op in _COMPARISONS:
            return writer.compare(_COMPARISONS[op][_kind(node.args[0].type)], *args)
        if op in _INTRINSICS:
            return writer.call(type, f"llvm.{_INTRINSICS[op]}.{type.suffix}", *args)
        match op:
            case "constant":
                return self.constant(node.attr, node.type)
            case "bounded":
                return args[0]
            case "is_flushing":
                return writer.splat(float_register.is_flushing(writer, self.machine.triple), self.lanes)
            case "where":
                return writer.select(*args)
            case "negative" if node.type in types.FLOATS:
                return writer.let(type, f"fneg {args[0]}")
            case "negative":
                return writer.binary("sub", self.constant(0, node.type), args[0])
            case "bitcast":
                return writer.cast("bitcast", args[0], type)
            case "convert":
                return self._convert(args[0], node.args[0].type, node.type)
            case "look_up":
                table = writer.let(I64, f"extractelement {args[0]}, i32 0")  # every lane has the same address
                entry = f"getelementptr {type.element}, {writer.cast('inttoptr', table, POINTER)}, {args[1]}"
                entries, every_lane = writer.let(Type("ptr", self.lanes), entry), self.constant(True, "bool")
                name = f"llvm.masked.gather.{type.suffix}.{entries.type.suffix}"
                return writer.call(type, name, entries, i32(1), every_lane, poison(type))
            case "look_up_byte":
                return self._look_up_byte(*args)
            case "library" if node.attr == "fmod":
                return writer.binary("frem", *args)
            case "library":
                return writer.call(type, f"llvm.{node.attr}.{type.suffix}", *args)
        return avx512.instruction(writer, node, *args) if op in avx512.OPERATIONS else self._call_copy(node, *args)

    def _look_up_byte(self, address: Value, index: Value) -> Value:
        """`look_up` in a table of 256 bytes. x86 shuffles by an index's low four bits; each higher one then selects."""
        writer = self.writer
        table = writer.cast("inttoptr", writer.let(I64, f"extractelement {address}, i32 0"), POINTER)
        lanes, found = max(16, self.lanes), []
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[lanes]
        low = writer.shuffle(
            writer.binary("and", index, self.constant(15, "uint8")), [at % self.lanes for at in range(lanes)]
        )
        for start in range(0, 256, 16):
            entries = writer.load(Type("i8", 16), writer.offset(table, start))
            repeated = writer.shuffle(entries, [lane % 16 for lane in range(lanes)])
            found.append(writer.shuffle(writer.call(low.type, f"llvm.x86.{name}", repeated, low), range(self.lanes)))
        for bit in (16, 32, 64, 128):
            flags = writer.binary("and", index, self.constant(bit, "uint8"))
            is_set = writer.compare("icmp ne", flags, self.constant(0, "uint8"))
            found = [writer.select(is_set, high, lower) for lower, high in zip(found[::2], found[1::2])]
        return found[0]

    def _call_copy(self, node: Node, *args: Value) -> Value:
        """Call the module's one copy of an operation that was not expanded in place."""
        name, type = f"actkit.{node.op}.{node.type}", self.type(node.type)
        if name not in self.writer.others:
            callee = Vectors(Writer(self.writer.others), self.machine, self.lanes)
            parameters = [Value(type, f"%a{at}") for at in range(len(args))]
            (result,) = callee.call(partial(apply, node.op), node.type, *([each] for each in parameters))
            self.writer.others[name] = callee.writer.function(name, parameters, result, "internal")
        return self.writer.call(type, name, *args)

    def _convert(self, value: Value, source: str, type: str) -> Value:
        writer, halves, wider = self.writer, Type("half", self.lanes), types.BITS[type] > types.BITS[source]
        if source == "float16":
            return writer.cast("fpext", writer.cast("bitcast", value, halves), self.type(type))
        if type == "float16":
            return writer.cast("bitcast", writer.cast("fptrunc", value, halves), self.type(type))
        if source in types.FLOATS:
            op = ("fpext" if wider else "fptrunc", "fptosi", "fptoui")[_kind(type)]
        elif type in types.FLOATS:
            op = ("", "sitofp", "uitofp")[_kind(source)]
        else:
            op = ("", "sext", "zext")[_kind(source)] if wider else "trunc"
        return writer.cast(op, value, self.type(type))
