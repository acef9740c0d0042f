"""Wrappers around the inner loops of NumPy's and SciPy's inexact ufuncs, which every use of one runs, whoever makes it.

NumPy's `PyUFunc_ReplaceLoopBySignature` puts each wrapper in its loop's place, for the life of the process:

    if choices[slot] is LIBRARY or UNDECIDED:       # the calling thread's; see choices.py
        choices[slot] = LIBRARY
        original(args, length, steps, data)
    else:                                           # it is the address of a loop with the bits of a pass
        choices[slot](args, length, steps, data, original)

Outside a fused call every choice is `LIBRARY`, so a wrapper changes nothing there. NumPy's scalars compute `**` and the
complex `abs` without a ufunc, so those operators of theirs have wrappers too.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.cpu.codegen.access import Accessor, Span, VectorAccess
from actkit.backends.cpu.codegen.builder import DOUBLE, I64, NULL, POINTER, VOID, Type, Value, as_value, module_of
from actkit.backends.cpu.codegen.machine import Machine, host
from actkit.backends.cpu.codegen.vector import Values, Vectors
from actkit.backends.cpu.runtime import abi, float_register
from actkit.backends.cpu.runtime.abi import ApiWriter
from actkit.backends.cpu.runtime.jit import Code, address
from actkit.backends.float_mode import default_float_mode
from actkit.backends.registry import CannotCompile
from actkit.fusion.lazy import choices
from actkit.fusion.lazy.choices import EXACT_EXPONENTS, FIRST_LOOP, LIBRARY, MOST_SLOTS, UNDECIDED, Choices
from actkit.fusion.lazy.metadata import NUMBER_METAS
from actkit.ir import types
from actkit.ir.node import Node, input_node
from actkit.ir.program import Program
from actkit.lower.relax import with_fast_functions
from actkit.support.imports import late_import
from actkit.support.lock import LOCK

Graph = Callable[[str, Sequence[Node], types.DType], Node]  # that of a ufunc with this name, as a pass has it

_ARGS, _LENGTH, _STEPS, _DATA = _PARAMETERS = [Value(POINTER, f"%{x}") for x in ("args", "length", "steps", "data")]
_SLOT = Value(I64, "%slot")
_BLOCK = 256  # elements, which stay in cache between the original loop and actkit's
_OPERATORS: dict[Any, tuple[int, int]] = {np.power: abi.NB_POWER, np.absolute: abi.NB_ABSOLUTE}
_slots: dict[tuple[Any, str], int] = {}  # the slot of each loop, which an interrupted `install` must not lose
_originals = (ctypes.c_void_p * (2 * MOST_SLOTS))()  # by slot, the loops and then the scalars' operators
_NUMBERS = dict(sorted({f"{kind.__module__}.{kind.__name__}": kind for kind in NUMBER_METAS}.items()))
_OBJECTS = {"in_calls": choices.in_calls, **_NUMBERS, **{each.__name__: each for each in _OPERATORS}}
_OBJECTS |= {f"quiet_{each.__name__}": np.errstate(all="ignore")(each) for each in _OPERATORS}
_SYMBOLS = abi.symbols_for(_OBJECTS, {"originals": _originals, "thread_key": choices.THREAD_KEY.contents})


class _Loop(NamedTuple):
    ufunc: Any
    signature: str  # the character of each operand's type, and then the result's
    slot: int


def install(ufuncs: Iterable[Any], graph: Graph, own: Choices) -> None:
    """Wrap their loops on floats; for `absolute`, those on complex numbers. `own` are this thread's choices."""
    loops = []
    for ufunc in sorted(ufuncs, key=repr):
        for signature in ("Ff", "Dd") if ufunc is np.absolute else (char * ufunc.nargs for char in "efd"):
            if f"{signature[:-1]}->{signature[-1]}" in ufunc.types:
                slot = _slots.setdefault((ufunc, signature), FIRST_LOOP + len(_slots))
                loops.append(_Loop(ufunc, signature, slot))
    assert FIRST_LOOP + len(_slots) <= MOST_SLOTS
    writers: list[Any] = [_choice, _dispatch, *(partial(_wrapper, loop) for loop in loops)]
    writers += [partial(_scalar_wrapper, loop) for loop in loops if loop.ufunc in _OPERATORS]
    abi.immortal(code := Code(f"wrappers of {loops}", lambda: module_of(ApiWriter, *writers), host(), _SYMBOLS))
    for loop in loops:
        _replace(loop, code)
        if _is_wrapped(loop, own):
            name = choices.name_of(np, loop.ufunc, np.dtype(loop.signature[-1]).name)
            choices.compilers[name], choices.slots[name] = partial(_compiled, loop, graph), loop.slot


def _replace(loop: _Loop, code: Code) -> None:
    ufunc, signature, slot = loop
    if not _originals[slot]:
        replace = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)
        numbers = (ctypes.c_int * len(signature))(*(np.dtype(char).num for char in signature))
        original = ctypes.byref(_originals, 8 * slot)
        replace(address("PyUFunc_ReplaceLoopBySignature"))(ufunc, code.address(f"wrapper{slot}"), numbers, original)
    if ufunc in _OPERATORS and not _originals[MOST_SLOTS + slot]:
        method = abi.number_method(np.dtype(signature[0]).type, _OPERATORS[ufunc])
        _originals[MOST_SLOTS + slot], method.value = method.value, code.address(f"scalar_wrapper{slot}")


def _is_wrapped(loop: _Loop, own: Choices) -> bool:
    """A release of NumPy may have another way to the function, so each kind of call is tried.

    The function is then the library's in any call that is under way, since that may have used it already.
    """
    x, marks = np.full(2, 0.75, loop.signature[0]), set()
    calls = [(loop.ufunc, x), (loop.ufunc, x[0])]
    calls += [(pow if loop.ufunc is np.power else abs, x[0])] if loop.ufunc in _OPERATORS else []
    outer = own.saved()
    try:
        for function, operand in calls:
            own.begin({}, is_open=True)
            with np.errstate(all="ignore"):
                function(*[operand] * loop.ufunc.nin)
            marks.add(own.by_slot[loop.slot])
    finally:
        own.restore(outer)
    own.by_slot[loop.slot] = LIBRARY
    return marks == {LIBRARY}


def _original(writer: ApiWriter, slot: Value | int) -> Value:
    return writer.load_word(writer.symbol("originals"), slot, POINTER)


def _choice(writer: ApiWriter) -> str:
    """Gives the loop that has been chosen in place of the original, or else null, which then stays the choice."""
    own = writer.api("PyThread_tss_get", writer.symbol("thread_key"))
    with writer.if_(writer.is_not_null(own)):
        with writer.if_(writer.compare("icmp ugt", writer.load_word(own, _SLOT), UNDECIDED)):
            writer.return_(writer.load_word(own, _SLOT, POINTER))
        writer.store_word(LIBRARY, own, _SLOT)
    return writer.function("choice", [_SLOT], NULL, "internal")


def _dispatch(writer: ApiWriter) -> str:
    """The body that all the wrappers share."""
    original, chosen = _original(writer, _SLOT), writer.call(POINTER, Value(POINTER, "@choice"), _SLOT)
    with writer.if_(writer.is_not_null(chosen)):
        writer.call(VOID, chosen, *_PARAMETERS, original)
    with writer.if_(writer.is_null(chosen)):
        writer.call(VOID, original, *_PARAMETERS)
    return writer.function("dispatch", [*_PARAMETERS, _SLOT], linkage="internal")


def _is_exact(writer: ApiWriter, exponent: Value) -> Value:
    """It is given as a float's bits. A power such as `x ** 2.0` is recorded as an exact op, so it makes no choice."""
    size = exponent.type.element_bytes
    exact = np.array(EXACT_EXPONENTS, f"f{size}").view(f"i{size}").tolist()
    return reduce(partial(writer.binary, "or"), [writer.compare("icmp eq", exponent, each) for each in exact])


def _is_any_call_on(writer: ApiWriter) -> Value:
    """A loop may be called for each element, as with `where=`, and this is quicker than finding a thread's choices."""
    return writer.compare("icmp ne", writer.size_of(writer.symbol("in_calls")), 0)


def _wrapper(loop: _Loop, writer: ApiWriter) -> str:
    def run_original_if(condition: Value) -> None:
        with writer.if_(condition):
            writer.return_(writer.call(I64, _original(writer, loop.slot), *_PARAMETERS))

    run_original_if(writer.binary("xor", _is_any_call_on(writer), 1))
    if loop.ufunc is np.power:
        is_one_number = writer.compare("icmp eq", writer.load_word(_STEPS, 1), 0)
        with writer.if_(writer.binary("and", is_one_number, writer.compare("icmp sgt", writer.load(I64, _LENGTH), 0))):
            bits = Type(f"i{8 * np.dtype(loop.signature[1]).itemsize}")
            run_original_if(_is_exact(writer, writer.load(bits, writer.load_word(_ARGS, 1, POINTER))))
    writer.call(VOID, Value(POINTER, "@dispatch"), *_PARAMETERS, loop.slot)
    return writer.function(f"wrapper{loop.slot}", _PARAMETERS, Value(I64, "0"))  # which NumPy ignores


def _scalar_wrapper(loop: _Loop, writer: ApiWriter) -> str:
    """The original runs first, and gives NumPy's types and errors. If need be, the ufunc then gives the bits."""
    arguments, name, dtype = writer.stack_words(2), loop.ufunc.__name__, np.dtype(loop.signature[-1])
    operands = [Value(POINTER, f"%operand{at}") for at in range(3 if loop.ufunc is np.power else 1)]
    result = writer.call(POINTER, _original(writer, MOST_SLOTS + loop.slot), *operands)

    def keep_unless(condition: Value) -> None:
        with writer.if_(writer.compare("icmp eq", condition, 0)):
            writer.return_(result)

    def bits_of(number: Value) -> Value:
        return writer.cast("bitcast", writer.call(DOUBLE, "PyFloat_AsDouble", number), I64)

    keep_unless(writer.binary("and", _is_any_call_on(writer), writer.is_not_null(result)))
    keep_unless(writer.is_one_of(writer.type_of(result), f"numpy.{dtype}"))
    if loop.ufunc is np.power:
        for operand in operands[:2]:  # NumPy has given any other to the ufunc already, and it may have code of its own
            keep_unless(writer.is_one_of(writer.type_of(operand), *_NUMBERS))
        keep_unless(writer.binary("xor", _is_exact(writer, bits_of(operands[1])), 1))
    keep_unless(writer.is_not_null(writer.call(POINTER, Value(POINTER, "@choice"), loop.slot)))
    # A result that is not a normal number may have come with a warning, which must not be given again.
    size = writer.binary("and", bits_of(result), 2**63 - 1)
    tiny, infinity = np.array([np.finfo(dtype).tiny, np.inf], float).view(np.int64).tolist()
    is_normal = writer.compare("icmp ult", writer.binary("sub", size, tiny), infinity - tiny)
    writer.api("Py_DecRef", result)
    for at in range(loop.ufunc.nin):
        writer.store_word(operands[at], arguments, at)
    ufunc = writer.select(is_normal, writer.symbol(name), writer.symbol(f"quiet_{name}"))
    return writer.function(f"scalar_wrapper{loop.slot}", operands, writer.call_python(ufunc, arguments, loop.ufunc.nin))


@cache
def _compiled(loop: _Loop, graph: Graph, is_fast: bool) -> int:
    """The address of actkit's loop. To a pass, a complex number's `absolute` is the `hypot` of its parts."""
    name, count = ("hypot", 2) if loop.ufunc is np.absolute else (loop.ufunc.__name__, loop.ufunc.nin)
    type = types.of(np.dtype(loop.signature[-1]))
    with LOCK, default_float_mode(), suppress(CannotCompile):
        outputs = [graph(name, [input_node(at, type) for at in range(count)], type)]
        program = Program.of(with_fast_functions(outputs) if is_fast else outputs)
        source = partial(_loop, program, loop.ufunc.nin, host())
        abi.immortal(code := Code(f"loop of {loop.ufunc}\n{program}", source, host()))
        return code.address("loop")
    return LIBRARY


def _loop(program: Program, arity: int, machine: Machine) -> str:
    """The original loop runs too, into scratch memory, so the floating-point errors are the ones that it reports."""
    writer, original, (output,) = ApiWriter(), Value(POINTER, "%original"), program.outputs
    vectors = Vectors(writer, machine, machine.register_bytes * 8 // max(32, output.type.bits))
    (root,) = late_import("actkit.lower.pipeline").for_loop([output], vectors.target_for(program))
    starts = [writer.load_word(_ARGS, at, POINTER) for at in range(arity + 1)]
    steps = [writer.load_word(_STEPS, at) for at in range(arity + 1)]
    arrays = [Accessor(vectors, output.type, VectorAccess(None), stride=step) for step in steps]
    args, own_steps, count_at, flags, scratch = map(writer.stack_words, (arity + 1, arity + 1, 1, 1, _BLOCK))
    size = output.type.bits // 8
    for at, step in enumerate([*steps[:-1], as_value(size)]):
        writer.store_word(step, own_steps, at)
    # In `reduce` and `accumulate`, each result is an operand of the next.
    is_serial = writer.compare("icmp eq", writer.offset(starts[0], steps[-1]), starts[-1])
    length, block = writer.load(I64, _LENGTH), writer.select(is_serial, 1, _BLOCK)

    with writer.range(0, length, block) as first:
        writer.store(count := writer.minimum(writer.binary("sub", length, first), block), count_at)
        rows = [writer.offset(start, first, step) for start, step in zip(starts, steps)]
        for at, pointer in enumerate([*rows[:-1], scratch]):  # anew each time, as SciPy's loops advance them
            writer.store_word(pointer, args, at)
        writer.call(VOID, original, args, count_at, own_steps, _DATA)
        with (
            float_register.keeping_flags(writer, machine.triple, flags),
            writer.range(0, count, vectors.lanes) as column,
        ):
            span, values = Span(column, 1, writer.binary("sub", count, column)), Values()

            def load(node: Any) -> Any:
                part, at = divmod(node.index, arity)
                return arrays[at].load(writer.offset(rows[at], part * size), span)

            vectors.evaluate([root], values, load)
            arrays[-1].store(rows[-1], span, values[root])
    return writer.module(writer.function("loop", [*_PARAMETERS, original]))
