"""The compiled interpreter that replays a launch trace.

A trace is assembled into one table of 64-bit words: a `TraceHeader`, the first contents of its *frame*, and then its
instructions. The frame holds every value: the call's arguments, the references that the launch owns, its constants and
its intermediate results. An instruction is four words: an index into `OPERATIONS`, and three places in the frame, as
offsets in bytes: the result and two operands.

An instruction takes about a nanosecond, and a small call has some dozens. Compiling each trace instead would save
those, but cost milliseconds for each new class of layout.
"""

from enum import IntEnum
from functools import cache

from actkit.backends.cpu.codegen.builder import I1, I64, NULL, POINTER, VOID, Value, module_of
from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.runtime import abi
from actkit.backends.cpu.runtime.jit import Code
from actkit.schedule import symbolic


class TraceHeader(IntEnum):
    FRAME_WORDS = 0
    ARGUMENTS = 1  # how many; they come first in the frame
    OWNED = 2  # how many new references, which come next, and are dropped when the launch ends


OPERATIONS = (
    *symbolic.ARITHMETIC,
    *symbolic.GUARDS,
    "move",
    "load",  # the word at the address a + b
    "address",  # of operand a itself, in the frame
    "call",  # the C function a, on the MOST_ARGUMENTS words from operand b on
    "call_for_object",  # the same; a null result is an exception, which ends the launch
    "return",
)
# Every C calling convention in use lets a function be given more integer arguments than it reads.
MOST_ARGUMENTS = 8
_MOST_STACK_WORDS = 512  # a larger frame goes on the heap, as a thread's stack may be small

_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and"}
_GUARD_FAILS = {"less": "sge", "less_equal": "sgt", "equal": "ne", "not_equal": "eq", "is": "ne"}


@cache
def replay() -> abi.NativeFunction:
    """`replay(*arguments)`, bound to a tuple whose first item is the table as bytes."""
    code = Code("interpreter", lambda: module_of(abi.ApiWriter, _execute, _replay), host())
    return abi.NativeFunction(code, "replay", abi.POSITIONAL)


def _replay(writer: abi.ApiWriter) -> str:
    """Sets up a frame, executes the instructions, and drops what they own."""
    state, arguments, count = Value(POINTER, "%state"), Value(POINTER, "%arguments"), Value(I64, "%count")
    frame = writer.variable(on_stack := writer.stack_words(_MOST_STACK_WORDS))
    table = writer.offset(writer.item(state, 0), abi.BYTES_DATA)
    words, argument_words, owned = (writer.load_word(table, field.value) for field in TraceHeader)
    with writer.if_(writer.compare("icmp sgt", words, _MOST_STACK_WORDS), frame, unlikely=True):
        frame.set(writer.api("PyMem_RawMalloc", writer.binary("mul", words, 8)))
        with writer.if_(writer.is_null(frame.value)):
            writer.return_(writer.api("PyErr_NoMemory"))
    contents = writer.offset(table, 8 * len(TraceHeader))
    writer.call(VOID, "llvm.memcpy.p0.p0.i64", frame.value, contents, writer.binary("mul", words, 8), Value(I1, "0"))
    with writer.range(0, argument_words, 1) as at:
        writer.store_word(writer.load_word(arguments, at), frame.value, at)

    result = writer.call(POINTER, Value(POINTER, "@execute"), writer.offset(contents, words, 8), frame.value)
    writer.api("Py_IncRef", result)  # which ignores null
    writer.release_all(writer.offset(frame.value, argument_words, 8), owned)
    with writer.if_(writer.compare("icmp ne", frame.value, on_stack), unlikely=True):
        writer.api("PyMem_RawFree", frame.value)
    return writer.function("replay", [state, arguments, count], result)


def _execute(writer: abi.ApiWriter) -> str:
    """Gives the launch's result, NotImplemented if a guard fails, or null for an exception."""
    instructions, frame = Value(POINTER, "%instructions"), Value(POINTER, "%frame")
    following = writer.variable(instructions)
    with writer.while_(lambda: Value(I1, "true"), following):
        operation, *offsets = (writer.load_word(following.value, word) for word in range(4))
        following.set(writer.offset(following.value, 4 * 8))
        for case in writer.switch(operation, len(OPERATIONS)):
            _instruction(writer, OPERATIONS[case], *(writer.offset(frame, offset) for offset in offsets))
    return writer.function("execute", [instructions, frame], NULL, "internal")


def _instruction(writer: abi.ApiWriter, operation: str, result_at: Value, a_at: Value, b_at: Value) -> None:
    def decline_if(condition: Value) -> None:
        with writer.if_(condition, unlikely=True):
            writer.return_(writer.api_object("_Py_NotImplementedStruct"))

    a, b, pointer = writer.load(I64, a_at), writer.load(I64, b_at), writer.load(POINTER, a_at)
    match operation:
        case _ if operation in _GUARD_FAILS:
            decline_if(writer.compare(f"icmp {_GUARD_FAILS[operation]}", a, b))
        case _ if operation in _ARITHMETIC:
            writer.store(writer.binary(_ARITHMETIC[operation], a, b), result_at)
        case "minimum" | "maximum":
            writer.store(writer.call(I64, f"llvm.s{operation[:3]}.i64", a, b), result_at)
        case "divide":  # operands out of range come only of lengths whose product has overflowed
            decline_if(writer.binary("or", writer.compare("icmp slt", a, 0), writer.compare("icmp sle", b, 0)))
            writer.store(writer.binary("udiv", a, b), result_at)
        case "move":
            writer.store(a, result_at)
        case "load":
            writer.store(writer.load(I64, writer.offset(pointer, b)), result_at)
        case "address":
            writer.store(a_at, result_at)
        case "call" | "call_for_object":
            result = writer.call(POINTER, pointer, *(writer.load_word(b_at, at) for at in range(MOST_ARGUMENTS)))
            writer.store(result, result_at)
            if operation == "call_for_object":
                with writer.if_(writer.is_null(result), unlikely=True):
                    writer.return_(NULL)
        case "return":
            writer.return_(pointer)
