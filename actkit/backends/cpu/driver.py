"""The Python side of driver.ll and recall.ll: their functions, and the job tables that they read."""

import ctypes
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.cpu.jit import Code
from actkit.backends.cpu.machine import host
from actkit.backends.cpu.plan import Plan

HOLD_GIL, RELEASE_GIL, BIND_ONLY = range(3)
TILES, CHECKED = 2, 10  # places in a job's header

_POINTER = ctypes.c_void_p
_METH_FASTCALL = 0x80


class Driver(NamedTuple):
    launch: Callable[..., Any]
    work: Callable[[int, int, int], int]
    close: Callable[[int], int]
    recall: Callable[..., Any]


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("function", _POINTER), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def driver() -> Driver:
    text = "".join(Path(__file__).with_name(name).read_text() for name in ("driver.ll", "recall.ll"))
    addresses = {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), _POINTER).value for name in re.findall(r"\$(Py\w+)", text)
    }
    pointers = {
        name: f"inttoptr (i64 {address} to ptr)" for name, address in (addresses | {"ndarray": id(np.ndarray)}).items()
    }
    # The fields of NumPy's array struct are part of its stable ABI: data, nd, shape, strides, base, dtype, flags.
    header = object.__basicsize__
    offsets = {"header_bytes": header, "type_offset": header - 8, "data_offset": header, "flags_offset": header + 48}
    code = Code(Template(text).safe_substitute(pointers | offsets), host())
    return Driver(
        _built_in_function(code, "launch"),
        ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER, _POINTER, ctypes.c_int64)(code.address("work")),
        ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER)(code.address("close")),
        _built_in_function(code, "recall"),
    )


def _built_in_function(code: Code, name: str) -> Any:
    """A call through ctypes would cost more than a small kernel. The function's `self` is NotImplemented."""
    method = _PyMethodDef(name.encode(), code.address(name), _METH_FASTCALL, None)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))((code, method))  # never to be freed
    new = ctypes.PYFUNCTYPE(ctypes.py_object, _POINTER, ctypes.py_object, _POINTER)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(method), NotImplemented, None)


def job_table(plan: Plan, function: int, arrays: Sequence[Any], inputs: int, mode: int) -> Any:
    pieces = [min(piece, axis.length) for piece, axis in zip(plan.tile, plan.axes)] + [1] * (len(plan.axes) - 2)
    counts = [-(-axis.length // piece) for axis, piece in zip(plan.axes, pieces)]
    body = [word for axis, piece, count in zip(plan.axes, pieces, counts) for word in (axis.length, piece, count)]
    axes, layouts = [plan.channel, *plan.axes], dict[Any, int]()
    for at, array in enumerate(arrays):
        reaches = [axis.strides[at] * (axis.length - 1) for axis in axes]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + array.itemsize
        body += [0, below, above, layouts.setdefault((array.itemsize, *reaches), len(layouts))]
    body += [stride for axis in axes for stride in axis.strides]
    scratch = 0 if mode == BIND_ONLY else plan.scratch
    header = [
        0,
        0,
        math.prod(counts),
        function,
        len(arrays),
        len(plan.axes),
        inputs,
        CHECKED + 1 + len(body),
        scratch,
        mode,
        0,
    ]
    return np.array(header + body, np.int64)
