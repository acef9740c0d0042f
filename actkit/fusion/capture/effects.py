"""Before a call that is not fused, flush whatever that call may touch, and no more."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import numpy as np

from actkit.fusion.capture.attributes import IGNORING_DATA
from actkit.fusion.lazy.deferred import NOBODY, STAND_INS, Deferred, concrete, pending
from actkit.fusion.numpy_ops.elementwise import OPERATORS
from actkit.fusion.numpy_ops.operands import arrays_in, is_large
from actkit.fusion.numpy_ops.table import HANDLERS

_READING = (
    *(*OPERATORS, operator.getitem, operator.matmul),
    *(issubclass, min, max, sum, round, divmod, pow, any, all, sorted, zip, enumerate, reversed),
    *(int, float, bool, str, tuple, list, dict, set, range, slice),
    *filter(callable, vars(math).values()),
)
_READING_IDS = IGNORING_DATA | frozenset(map(id, _READING))
# Given only numbers and plain arrays, NumPy's functions touch nothing else. The exceptions are files, which an array
# may map, and the handling of errors, which decides whether ops are deferred.
_OF_NUMPY_IDS = frozenset(id(each) for module in (np, np.linalg) for each in vars(module).values() if callable(each))
_ON_FILES = "load loadtxt genfromtxt fromfile fromregex memmap save savez savez_compressed savetxt".split()  # noqa: SIM905
_OF_NUMPY_IDS -= {id(getattr(np, name)) for name in (*_ON_FILES, "seterr")}

# NumPy writes an operator's result into an operand that is a temporary, so the result gets that operand's memory order.
# From Python 3.14 on, it knows a temporary only if the operator is written as such, and not called as a function.
_SEES_ONLY_OPERATORS = sys.version_info >= (3, 14)
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^"}
_AS_OPERATORS = {id(getattr(operator, name)): eval(f"lambda pop: pop(0) {op} pop(0)") for name, op in _SYMBOLS.items()}


def unfused_call(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any]:
    """A thunk of the call with concrete arguments."""
    in_variables = None
    if not STAND_INS.isdisjoint(map(type, (*args, *keywords.values()) if keywords else args)):
        in_variables = [arg.materialize() for arg in args if type(arg) is Deferred and arg.holder != NOBODY]
        args, keywords = (*map(concrete, args),), {name: concrete(value) for name, value in keywords.items()}
    if pending.ready:
        arrays = arrays_in((*args, *keywords.values()))
        if arrays is not None and id(function) in _READING_IDS:
            pending.before_library_reads(arrays)
        elif arrays is not None and _touches_only_its_arguments(function):
            pending.before_library_writes(arrays)
        else:
            pending.flush()
        pending.free_dead(may_write=True)
    if _SEES_ONLY_OPERATORS and id(function) in _AS_OPERATORS and _differ_only_in_order(*args):
        function, args = _AS_OPERATORS[id(function)], ([*args].pop,)
    thunk = partial(function, *args, **keywords)
    if in_variables:  # the variable may have been cleared, and without this reference NumPy would see a temporary
        vars(thunk)["in_variables"] = in_variables
    return thunk


def _differ_only_in_order(a: Any, b: Any) -> bool:
    return type(a) is type(b) is np.ndarray and is_large(a) and a.shape == b.shape and a.strides != b.strides


def _touches_only_its_arguments(function: Any) -> bool:
    if type(function) is MethodDescriptorType:
        return function.__objclass__ is np.ndarray and function.__name__ not in ("tofile", "dump")
    is_of_string = type(function) is BuiltinFunctionType and type(function.__self__) is str
    return is_of_string or id(function) in _OF_NUMPY_IDS or id(function) in HANDLERS
