"""The type that a call computes in, and the type of its result."""

import numpy as np

from actkit.call.arguments import Argument, Definition
from actkit.call.options import Options
from actkit.ir import types
from actkit.support.libraries import NUMPY, Library, has_type
from actkit.trace.context import CallTypes


def settle_types(
    definition: Definition, arguments: list[Argument], library: Library, options: Options, outs: tuple[str, ...]
) -> CallTypes:
    example = next((argument.value for argument in arguments if argument.library is library), None)
    asked = (options.dtype, *outs)
    if options.dtype and types.BITS[options.dtype] == 64 and not has_type(library, example, options.dtype):
        raise TypeError(f"dtype is {options.dtype}, which {library.name} does not have here; pass a 32-bit type")
    widest_integer, widest_float = (
        type if library is NUMPY or has_type(library, example, type) else type.replace("64", "32")
        for type in ("int64", "float64")
    )
    if definition.integer and not any(type in types.FLOATS for type in asked) and (work := _integer_type(arguments)):
        work = _widened(work, options.dtype)
        work = work if widest_integer == "int64" else work.replace("64", "32")
        return CallTypes(work, work, options.dtype, outs, None, False, widest_integer, widest_float)
    operands = [argument for argument in arguments if argument.operand and argument.kind != "static"]
    natural = _float_type(operands)
    natural = widest_float if natural == "float64" else natural
    work = "float64" if "float64" in (natural, *asked) else "float32"
    halves = bool(options.precision) or (natural in types.HALVES and set(asked) <= {None, natural})
    coarse = definition.built_in and len(operands) == 1 and halves
    widest = widest_integer, widest_float
    return CallTypes(work, natural, options.dtype, outs, options.precision, coarse, *widest, not definition.built_in)


def _widened(work: str, dtype: str | None) -> str:
    """The type that an *int* function computes in. A wider `dtype` is that, unless it lacks the operands' sign."""
    if dtype not in types.INTEGERS or types.BITS[dtype] <= types.BITS[work]:
        return work
    return dtype if types.holds(dtype, work) else "int64"


def _strong(arguments: list[Argument]) -> list[Argument]:
    """Under `jax.jit` a Python number becomes a weakly typed array, which widens nothing beside a true one."""
    strong = [each for each in arguments if not getattr(each.value, "weak_type", False) or each.value.ndim]
    return strong if any(each.library for each in strong) else arguments


def _float_type(operands: list[Argument]) -> str:
    arrays = {operand.type for operand in _strong(operands) if operand.library}
    numpy_scalars = {operand.type for operand in operands if operand.kind == "number"}
    floats = (arrays or numpy_scalars).intersection(types.FLOATS)
    if floats:
        return "float32" if floats == set(types.HALVES) else max(floats, key=types.BITS.__getitem__)
    return "float32" if arrays and all(types.BITS[type] <= 16 for type in arrays) else "float64"


def _integer_type(arguments: list[Argument]) -> str | None:
    """NumPy's, if every argument is an integer or a bool and it is an integer type."""
    given = [argument for argument in arguments if argument.kind != "static"]
    if any(argument.type in types.FLOATS or isinstance(argument.value, float) for argument in given):
        return None
    typed = [argument.type for argument in _strong(given) if argument.type]
    name = types.name_of(np.result_type(*typed, *[0] * (len(typed) < len(given))))
    return name if name in types.INTEGERS else None
