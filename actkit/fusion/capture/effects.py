"""Before a call that is not fused, finish whatever that call may touch, and no more."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import NOBODY, STAND_INS, Deferred, pending, real
from actkit.fusion.lazy.recording import is_large
from actkit.fusion.numpy_ops.elementwise import OPERATORS
from actkit.fusion.numpy_ops.operands import ATOMS, arrays_in
from actkit.fusion.numpy_ops.table import HANDLERS

_IGNORING_DATA = (len, np.shape, np.size, np.ndim, isinstance, type, callable, np.result_type, id)
_READING = (
    *(*_IGNORING_DATA, *OPERATORS, operator.getitem, operator.matmul),
    *(issubclass, min, max, sum, round, divmod, pow, any, all, sorted, zip, enumerate, reversed),
    *(int, float, bool, str, tuple, list, dict, set, range, slice),
    *filter(callable, vars(math).values()),
)
_IGNORING_DATA_IDS, _READING_IDS = (frozenset(map(id, each)) for each in (_IGNORING_DATA, _READING))
# Given only numbers and plain arrays, NumPy's functions touch nothing else, but for files, which an array may map, and
# for the handling of errors, which decides whether steps are deferred.
_OF_NUMPY_IDS = frozenset(id(each) for module in (np, np.linalg) for each in vars(module).values() if callable(each))
_ON_FILES = "load loadtxt genfromtxt fromfile fromregex memmap save savez savez_compressed savetxt".split()  # noqa: SIM905
_OF_NUMPY_IDS -= {id(getattr(np, name)) for name in (*_ON_FILES, "seterr")}
_OF_CONTAINERS = frozenset({"append", "extend", "get", "items", "keys", "values"})  # these call nothing on the items

# NumPy writes an operator's result into an operand that is a temporary, so the result gets that operand's memory order.
# From Python 3.14 on, it knows a temporary only if the operator is written as such, and not called as a function.
_SEES_ONLY_OPERATORS = sys.version_info >= (3, 14)
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^"}
_AS_OPERATORS = {
    id(getattr(operator, name)): eval(f"lambda pop: pop(0) {each} pop(0)") for name, each in _SYMBOLS.items()
}


def ignores_data(function: Any) -> bool:
    return id(function) in _IGNORING_DATA_IDS


def with_real_arguments(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any]:
    if not STAND_INS.isdisjoint(map(type, (*args, *keywords.values()) if keywords else args)):
        # NumPy would take an array that nothing else refers to for a temporary, and give its layout to the result.
        pending.kept = [arg.computed() for arg in args if type(arg) is Deferred and arg.holder != NOBODY]
        args, keywords = (*map(real, args),), {name: real(value) for name, value in keywords.items()}
    if pending.is_active:
        arrays = arrays_in((*args, *keywords.values()))
        if arrays is not None and id(function) in _READING_IDS:
            pending.before_library_reads(arrays)
        elif arrays is not None and _touches_only_its_arguments(function):
            pending.before_library_writes(arrays)
        else:
            pending.finish()
    if _SEES_ONLY_OPERATORS and id(function) in _AS_OPERATORS and _differ_only_in_order(*args):
        return partial(_AS_OPERATORS[id(function)], [*args].pop)
    return partial(function, *args, **keywords)


def _differ_only_in_order(a: Any, b: Any) -> bool:
    return type(a) is type(b) is np.ndarray and is_large(a) and a.shape == b.shape and a.strides != b.strides


def _touches_only_its_arguments(function: Any) -> bool:
    if id(function) in _OF_NUMPY_IDS or id(function) in HANDLERS:
        return True
    if type(function) is MethodDescriptorType:
        return function.__objclass__ is np.ndarray and function.__name__ not in ("tofile", "dump")
    kind = type(function.__self__) if type(function) is BuiltinFunctionType else None
    return (kind in ATOMS and function.__self__ is not None and kind is not type) or (
        kind in (list, dict) and function.__name__ in _OF_CONTAINERS
    )
