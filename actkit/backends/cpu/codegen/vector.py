"""The ops of a lowered graph as vector instructions: `ops.PRIMITIVES`, and those that the machine has as native."""

import struct
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from actkit.backends.cpu.codegen import avx512, builder
from actkit.backends.cpu.codegen.builder import I1, I32, I64, POINTER, Operand, Type, Value, Variable, Writer
from actkit.backends.cpu.codegen.machine import Machine
from actkit.backends.cpu.runtime import float_register
from actkit.ir import ops, types
from actkit.ir.node import Either, Node, Op, input_node, walk
from actkit.ir.ops import PER_ROW
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.lower.math.tools import bits
from actkit.lower.target import Target
from actkit.support.imports import late_import

# In an unrolled loop, a node's value is a register for each group. If there is just one, it serves every group.
Parts = list[Value]
Values = dict[Node, Parts]

NO_COLUMN = 1 << 30  # the column of a lane that every mask leaves out
# LLVM's time grows faster than a block's length, so a costlier formula calls one copy of each costly operation.
_MOST_COST_INLINED = 1024
_COSTLY = frozenset(op for op in ops.ELEMENTWISE.values() if op.cost > 1) - {ops.divide, ops.sqrt}
_NEVER_HOISTED = {ops.input, ops.unlikely, ops.by_size, *PER_ROW}

_MOST_INTERLEAVED = 4  # more groups than this come from a light loop or from channels, and have short chains

_ANY = Op("any", "b->b")  # whether its operand is true in any lane of a loop's iteration

# For floats, signed integers and unsigned integers.
_BINARY: dict[Op, tuple[str, str, str]] = {
    ops.add: ("fadd", "add", "add"),
    ops.subtract: ("fsub", "sub", "sub"),
    ops.multiply: ("fmul", "mul", "mul"),
    ops.divide: ("fdiv", "", ""),
    ops.unsigned_divide: ("", "udiv", "udiv"),
    ops.bitwise_left_shift: ("", "shl", "shl"),
    ops.bitwise_right_shift: ("", "ashr", "lshr"),
    ops.bitwise_and: ("", "and", "and"),
    ops.bitwise_or: ("", "or", "or"),
    ops.bitwise_xor: ("", "xor", "xor"),
}
_COMPARISONS: dict[Op, tuple[str, str, str]] = {
    ops.less: ("fcmp olt", "icmp slt", "icmp ult"),
    ops.less_equal: ("fcmp ole", "icmp sle", "icmp ule"),
    ops.equal: ("fcmp oeq", "icmp eq", "icmp eq"),
    ops.not_equal: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS: dict[Op, str] = {ops.abs: "fabs", ops.round: "roundeven", avx512.PLAIN_SQRT: "sqrt"}
_INTRINSICS |= {op: op.name for op in (ops.sqrt, ops.fma, ops.floor, ops.ceil, ops.trunc)}


def element(type: DType) -> str:
    """16-bit floats travel as their bits."""
    return {types.float32: "float", types.float64: "double", types.bool_: "i1"}.get(type) or f"i{type.bits}"


def spread(parts: Parts, count: int) -> Parts:
    """That many parts, by repeating those that there are."""
    return [parts[at % len(parts)] for at in range(count)]


def values_of(variables: Iterable[Variable]) -> Parts:
    return [variable.value for variable in variables]


def assign(variables: Iterable[Variable], parts: Parts) -> None:
    for variable, part in zip(variables, parts, strict=True):
        variable.set(part)


@contextmanager
def scope(values: Values) -> Iterator[None]:
    """What is computed in a branch or in a loop's body does not exist after it. A copy would take too long."""
    count = len(values)
    yield
    while len(values) > count:
        values.popitem()


def never_hoisted(roots: Iterable[Node], invariant: Container[Node]) -> set[Node]:
    """The nodes that a pass over a row computes within its loop."""
    found = set[Node]()
    for node in walk(roots):
        if node.op not in PER_ROW and node not in invariant:
            found.update([node] if node.op in _NEVER_HOISTED or not found.isdisjoint(node.args) else [])
    return found


def _zipped(*args: Parts) -> Iterable[Sequence[Value]]:
    """The operands of each group."""
    count = max(map(len, args), default=1)
    return [[parts[at % len(parts)] for parts in args] for at in range(count)]


def _kind(type: DType) -> int:
    """The place in the tables above of the instruction for this type."""
    return 0 if type.is_float else 1 if type.is_integer and not type.is_unsigned else 2


def _reasons(unlikely: Node) -> list[Node]:
    """One flag for each reason to take the branch. Those that a loop does not change are then found outside it."""
    condition = unlikely.args[0]
    return [_ANY(reason) for reason in (condition.args if condition.op is ops.bitwise_or else [condition])]


def _needed(node: Node) -> Sequence[Node]:
    """What must be computed before a node. A branch computes its own side itself."""
    if node.op is ops.by_size:
        return node.args[2:]
    return [*_reasons(node), node.args[2]] if node.op is ops.unlikely else () if node.op in PER_ROW else node.args


class Vectors:
    def __init__(self, writer: Writer, machine: Machine, lanes: int) -> None:
        self.writer, self.machine, self.lanes = writer, machine, lanes

    def target_for(self, program: Program) -> Target:
        """What to leave to this class when the program is lowered."""
        target = self.machine.target
        return target._replace(native=target.native | _COSTLY) if program.cost > _MOST_COST_INLINED else target

    def type(self, type: DType) -> Type:
        return Type(element(type), self.lanes)

    def int32s(self, number: Operand, lanes: int) -> Value:
        return self.writer.splat(self.writer.cast("trunc", builder.as_value(number), I32), lanes)

    def mask(self, columns: list[int], count: Operand) -> Value:
        """True in the lanes whose column is below `count`. Padded to a power of two, which suits LLVM."""
        columns = columns + [NO_COLUMN] * ((1 << (len(columns) - 1).bit_length()) - len(columns))
        return self.writer.compare("icmp slt", builder.integers("i32", columns), self.int32s(count, len(columns)))

    def constant(self, value: float, type: DType) -> Value:
        if type.is_float:
            text = "0x" + struct.pack(">d", value).hex()
        else:
            half = 1 << (type.bits - 1)
            text = str(bool(value)).lower() if type is types.bool_ else str((int(value) + half) % (2 * half) - half)
        return Value(self.type(type), f"splat ({element(type)} {text})")

    def evaluate(self, roots: Iterable[Node], values: Values, load: Callable[[Node], Parts]) -> None:
        """Add to `values` the roots and all that they need."""
        for node in walk(roots, values, _needed):
            if node.op is ops.input:
                values[node] = load(node)
            elif node.op is ops.unlikely:
                values[node] = self._unlikely(node, values, load)
            elif node.op is ops.by_size:
                values[node] = self._by_size(node, values, load)
            else:
                values[node] = self._each(node, values)

    def hoist(self, roots: Iterable[Node], values: Values, loaded: Container[Node] = ()) -> None:
        """Compute now whatever follows from `values` alone, so that a loop need not. It loads the `loaded` nodes."""
        for node in walk(roots, Either(values, loaded) if loaded else values, _needed):
            if node.op not in _NEVER_HOISTED and all(arg in values for arg in node.args):
                values[node] = self._each(node, values)
            elif node.op is ops.unlikely and all(arg in values for arg in _needed(node)):
                # The logarithm of a row's sum has such a branch, and all that follows it would stay in the loop too.
                in_branch = walk(node.args, values)
                if not any(each in loaded or each.op in _NEVER_HOISTED for each in in_branch):
                    values[node] = self._unlikely(node, values, values.__getitem__)

    def call(self, formula: Callable[..., Node], type: DType, *args: Parts) -> Parts:
        """Compute a small formula over nodes on values that are already in registers."""
        inputs = [input_node(index, type) for index in range(len(args))]
        (root,) = late_import("actkit.lower.pipeline").decompose([formula(*inputs)], self.machine.target)
        values: Values = {}
        self.evaluate([root], values, lambda node: args[node.index])
        return values[root]

    def select(self, conditions: Parts, a: Parts, b: Parts) -> Parts:
        return [self.writer.select(*group) for group in _zipped(conditions, a, b)]

    def across(self, op: str, flags: Parts) -> Value:
        """The "and" or the "or" of all the lanes of all the parts."""
        combined = reduce(partial(self.writer.binary, op), flags)
        return self.writer.call(I1, f"llvm.vector.reduce.{op}.{combined.type.suffix}", combined)

    def _each(self, node: Node, values: Values) -> Parts:
        args = [values[arg] for arg in node.args]
        if node.op is _ANY:
            return [self.across("or", *args)]
        if node.op is ops.sqrt and len(args[0]) > 1 and ops.mantissa in self.machine.target.native:
            return self.call(avx512.sqrt_for(node), node.type, *args)
        if node.op is ops.round_to_byte:
            return self._rounded_to_bytes(args[0], node.type)
        is_narrowing = node.op is ops.convert and node.type.bits < 32 and not node.type.is_float
        if is_narrowing and node.args[0].type.bits == 32 and len(args[0]) == 4 and self.machine.register_bytes == 32:
            return self._packed(args[0], node.args[0].type, node.type)
        parts = [self._instruction(node, *group) for group in _zipped(*args)]
        return self._kept_interleaved(parts) if node.op is ops.fma else parts

    def _packed(self, parts: Parts, source: DType, type: DType) -> Parts:
        """AVX2 narrows four registers together in under half the instructions. `freeze` stops LLVM splitting them."""
        writer, count = self.writer, len(parts) * self.lanes
        whole = Vectors(writer, self.machine, count)._convert(writer.join(parts), source, type)
        whole = writer.let(whole.type, f"freeze {whole}")
        return [writer.shuffle(whole, range(at, at + self.lanes)) for at in range(0, count, self.lanes)]

    def _rounded_to_bytes(self, parts: Parts, type: DType) -> Parts:
        """x86 converts NaN and whatever is out of range to the lowest int32."""
        writer, count = self.writer, len(parts) * self.lanes
        whole = writer.join(parts)
        eights = [writer.shuffle(whole, [at % count for at in range(first, first + 8)]) for first in range(0, count, 8)]
        words = [writer.call(Type("i32", 8), "llvm.x86.avx.cvt.ps2dq.256", each) for each in eights]
        return self._saturated_to_bytes(words, type, count)

    def as_bytes(self, flags: Parts) -> Parts:
        """Bools as memory holds them. LLVM would narrow each of AVX2's masks by itself, in twice the instructions."""
        if self.machine.register_bytes != 32 or self.lanes != 8 or len(flags) != 4:
            return [self.writer.cast("zext", part, self.type(types.uint8)) for part in flags]
        words = [self.writer.cast("zext", part, self.type(types.int32)) for part in flags]
        return self._saturated_to_bytes(words, types.int8, len(flags) * self.lanes)

    def _saturated_to_bytes(self, words: list[Value], type: DType, count: int) -> Parts:
        """The first `count` int32 numbers in these AVX2 registers."""
        writer, found = self.writer, []
        narrow = "llvm.x86.avx2.packuswb" if type.is_unsigned else "llvm.x86.avx2.packsswb"
        for first in range(0, len(words), 4):
            a, b, c, d = spread(words[first : first + 4], 4)
            halves = [writer.call(Type("i16", 16), "llvm.x86.avx2.packssdw", *pair) for pair in ((a, b), (c, d))]
            packed = writer.cast("bitcast", writer.call(Type("i8", 32), narrow, *halves), Type("i32", 8))
            packed = writer.shuffle(packed, [0, 4, 1, 5, 2, 6, 3, 7])  # each half of a register was packed by itself
            found.append(writer.let(Type("i8", 32), f"freeze {writer.cast('bitcast', packed, Type('i8', 32))}"))
        whole = writer.join(found)
        return [writer.shuffle(whole, range(at, at + self.lanes)) for at in range(0, count, self.lanes)]

    def _kept_interleaved(self, parts: Parts) -> Parts:
        """Pass the groups through one empty instruction, so that their multiply-adds stay interleaved.

        With only 16 registers, LLVM would otherwise finish one group before it begins the next. A core looks too few
        instructions ahead to overlap chains of that length, so `erf` then takes half as long again.
        """
        type, count = parts[0].type, len(parts)
        fills_avx_register = self.machine.register_bytes == type.lanes * type.element_bytes == 32
        if not fills_avx_register or not 1 < count <= _MOST_INTERLEAVED:
            return parts
        together = Type(f"{{{', '.join([str(type)] * count)}}}")
        tied = ",".join([*["=x"] * count, *map(str, range(count))])
        call = f'call {together} asm "", "{tied}"({", ".join(map(str, parts))}) nounwind memory(none)'
        result = self.writer.let(together, call)
        return [self.writer.let(type, f"extractvalue {result}, {at}") for at in range(count)]

    def _unlikely(self, node: Node, values: Values, load: Callable[[Node], Parts]) -> Parts:
        writer, (condition, slow, fast) = self.writer, node.args
        some = reduce(partial(writer.binary, "or"), [values[reason][0] for reason in _reasons(node)])
        # The fast side may be the same for every group, although the condition or the slow side is not.
        in_branch = walk([condition, slow], values)
        self.evaluate([each for each in in_branch if each.op is ops.input], values, load)
        count = max(len(values[arg]) for each in (*in_branch, node) for arg in each.args if arg in values)
        results = writer.variables(spread(values[fast], count))
        with writer.if_(some, *results, unlikely=not node.attr), scope(values):
            self.evaluate([condition, slow], values, load)
            assign(results, spread(self.select(values[condition], values[slow], values[fast]), count))
        return values_of(results)

    def _by_size(self, node: Node, values: Values, load: Callable[[Node], Parts]) -> Parts:
        writer, (general, ordinary, x, *_) = self.writer, node.args
        # Sizes are ordered as their bits are, and integer ops leave the multipliers free. NaN counts as large.
        sizes = self.call(lambda x: bits(abs(x)), x.type, values[x])
        greatest = reduce(lambda a, b: writer.call(a.type, f"llvm.smax.{a.type.suffix}", a, b), sizes)
        limit = writer.cast("bitcast", self.constant(node.attr, x.type), greatest.type)

        def side(result: Node) -> Parts:
            with scope(values):
                self.evaluate([result], values, load)
                return values[result]

        is_large = self.across("or", [writer.compare("icmp sgt", greatest, limit)])
        return writer.if_else(is_large, partial(side, general), partial(side, ordinary))

    def _instruction(self, node: Node, *args: Value) -> Value:
        writer, op, type = self.writer, node.op, self.type(node.type)
        if op in _BINARY:
            return writer.binary(_BINARY[op][_kind(node.type)], *args)
        if op in _COMPARISONS:
            return writer.compare(_COMPARISONS[op][_kind(node.args[0].type)], *args)
        if op in _INTRINSICS:
            return writer.call(type, f"llvm.{_INTRINSICS[op]}.{type.suffix}", *args)
        match op:
            case ops.constant:
                return self.constant(node.value, node.type)
            case ops.bounded | ops.broadcast:
                return args[0]
            case ops.is_flushing:
                return writer.splat(float_register.is_flushing(writer, self.machine.triple), self.lanes)
            case ops.unless_zero if self.lanes == 8:
                return writer.call(type, "llvm.x86.avx2.psign.d", *args)
            case ops.unless_zero:
                zero = self.constant(0, node.type)
                return writer.select(writer.compare("icmp eq", args[1], zero), zero, args[0])
            case ops.where:
                return writer.select(*args)
            case ops.negative if node.type.is_float:
                return writer.let(type, f"fneg {args[0]}")
            case ops.negative:
                return writer.binary("sub", self.constant(0, node.type), args[0])
            case ops.bitcast:
                return writer.cast("bitcast", args[0], type)
            case ops.convert:
                return self._convert(args[0], node.args[0].type, node.type)
            case ops.look_up:
                return self._gather(self._table(args[0]), args[1], type)
            case ops.look_up_byte:
                return self._look_up_byte(self._table(args[0]), args[1])
            case ops.libm if node.attr == "fmod":
                return writer.binary("frem", *args)
            case ops.libm:
                return writer.call(type, f"llvm.{node.attr}.{type.suffix}", *args)
        return avx512.instruction(writer, node, *args) if op in avx512.OPERATIONS else self._call_copy(node, *args)

    def _table(self, address: Value) -> Value:
        """Every lane has the same address."""
        return self.writer.cast("inttoptr", self.writer.let(I64, f"extractelement {address}, i32 0"), POINTER)

    def _gather(self, table: Value, index: Value, type: Type) -> Value:
        entries = self.writer.let(Type("ptr", self.lanes), f"getelementptr {type.element}, {table}, {index}")
        name, every_lane = f"llvm.masked.gather.{type.suffix}.{entries.type.suffix}", self.constant(True, types.bool_)
        return self.writer.call(type, name, entries, builder.i32(1), every_lane, builder.poison(type))

    def _look_up_byte(self, table: Value, index: Value) -> Value:
        """`look_up` in a table of 256 bytes. x86 shuffles by an index's low four bits; each higher one then selects."""
        writer, lanes, found = self.writer, range(max(16, self.lanes)), []
        low = writer.binary("and", index, self.constant(15, types.uint8))
        low = writer.shuffle(low, [lane % self.lanes for lane in lanes])
        for start in range(0, 256, 16):
            entries = writer.load(Type("i8", 16), writer.offset(table, start))
            repeated = writer.shuffle(entries, [lane % 16 for lane in lanes])
            found.append(writer.shuffle(writer.shuffle_bytes(repeated, low), range(self.lanes)))
        for bit in (16, 32, 64, 128):
            flags = writer.binary("and", index, self.constant(bit, types.uint8))
            is_set = writer.compare("icmp ne", flags, self.constant(0, types.uint8))
            found = [writer.select(is_set, high, lower) for lower, high in zip(found[::2], found[1::2])]
        return found[0]

    def _call_copy(self, node: Node, *args: Value) -> Value:
        """Call the module's one copy of an operation that was not decomposed in place."""
        name, type = f"actkit.{node.op}.{node.type}", self.type(node.type)
        if name not in self.writer.others:
            callee = Vectors(Writer(self.writer.others), self.machine, self.lanes)
            parameters = [Value(type, f"%a{at}") for at in range(len(args))]
            (result,) = callee.call(node.op, node.type, *([each] for each in parameters))
            self.writer.others[name] = callee.writer.function(name, parameters, result, "internal")
        return self.writer.call(type, name, *args)

    def _convert(self, value: Value, source: DType, type: DType) -> Value:
        writer, halves, wider = self.writer, Type("half", self.lanes), type.bits > source.bits
        if source is types.float16:
            return writer.cast("fpext", writer.cast("bitcast", value, halves), self.type(type))
        if type is types.float16:
            return writer.cast("bitcast", writer.cast("fptrunc", value, halves), self.type(type))
        if source.is_float:
            op = ("fpext" if wider else "fptrunc", "fptosi", "fptoui")[_kind(type)]
        elif type.is_float:
            op = ("", "sitofp", "uitofp")[_kind(source)]
        else:
            op = ("", "sext", "zext")[_kind(source)] if wider else "trunc"
        return writer.cast(op, value, self.type(type))
