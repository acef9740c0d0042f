"""The type that a call computes in, and the type of its result."""

from collections.abc import Iterable

import numpy as np

from actkit.call.arguments import Argument, Definition
from actkit.call.options import Options
from actkit.ir import types
from actkit.ir.types import DType
from actkit.support.libraries import NUMPY, Library, has_type
from actkit.trace.context import CallTypes


def promote(
    definition: Definition, arguments: list[Argument], library: Library, options: Options, outs: tuple[DType, ...]
) -> CallTypes:
    example = next((argument.value for argument in arguments if argument.library is library), None)
    asked = (options.dtype, *outs)
    if options.dtype and options.dtype.bits == 64 and not has_type(library, example, options.dtype):
        raise TypeError(f"dtype is {options.dtype}, which {library.name} does not have here; pass a 32-bit type")
    widest_integer, widest_float = (
        type if library is NUMPY or has_type(library, example, type) else types.at_most(type, 32)
        for type in (types.int64, types.float64)
    )
    if definition.integer and not _has_float(asked) and (work := _integer_type(arguments)):
        work = types.at_most(work, widest_integer.bits)
        # No integer type is wider than the widest, but with a float working type, integers are exact and never wrap.
        wider = widest_integer if work.bits < widest_integer.bits else work if definition.truncates else widest_float
        work = _widened(work, options.dtype, wider)
        return CallTypes(work, work, options.dtype, outs, None, False, widest_integer, widest_float)
    operands = [argument for argument in arguments if argument.operand and argument.kind != "static"]
    natural = _float_type(operands)
    natural = widest_float if natural == types.float64 else natural
    work = types.float64 if types.float64 in (natural, *asked) else types.float32
    halves = bool(options.rounds_to) or (natural.is_half and set(asked) <= {None, natural})
    reduced_precision = definition.built_in and len(operands) == 1 and halves
    stored, widest = (options.dtype, outs, options.rounds_to), (widest_integer, widest_float)
    is_fast = definition.is_fast or options.precision == "fast"
    return CallTypes(work, natural, *stored, reduced_precision, *widest, not definition.built_in, is_fast)


def _has_float(given: Iterable[DType | None]) -> bool:
    return any(type and type.is_float for type in given)


def _widened(work: DType, dtype: DType | None, wider: DType) -> DType:
    """The type that an *int* function computes in. A `dtype` that is no narrower is that, if it holds the operands.

    If it does not, the type is `wider`. In uint8, 3 - 5 would wrap, and then saturate to the wrong end of int8.
    """
    if dtype is None or not dtype.is_integer or dtype.bits < work.bits:
        return work
    return dtype if types.holds(dtype, *work.range) else wider


def _strong(arguments: list[Argument]) -> list[Argument]:
    """Under `jax.jit` a Python number becomes a weakly typed array, which widens nothing beside a true one."""
    strong = [each for each in arguments if not getattr(each.value, "weak_type", False) or each.value.ndim]
    return strong if any(each.library for each in strong) else arguments


def _float_type(operands: list[Argument]) -> DType:
    arrays = {operand.type for operand in _strong(operands) if operand.library and operand.type}
    numpy_scalars = {operand.type for operand in operands if operand.kind == "number" and operand.type}
    floats = (arrays or numpy_scalars).intersection(types.FLOATS)
    if floats:
        return types.float32 if floats == set(types.HALVES) else max(floats, key=lambda type: type.bits)
    return types.float32 if arrays and all(type.bits <= 16 for type in arrays) else types.float64


def _integer_type(arguments: list[Argument]) -> DType | None:
    """NumPy's, if every argument is an integer or a bool and it is an integer type."""
    given = [argument for argument in arguments if argument.kind != "static"]
    if _has_float(argument.type for argument in given) or any(isinstance(argument.value, float) for argument in given):
        return None
    typed = [types.widened(argument.type) for argument in _strong(given) if argument.type]
    type = types.of(np.result_type(*typed, *[0] * (len(typed) < len(given))))
    return type if type.is_integer else None
