"""What is known of an operand apart from its data: its library, type, shape and strides.

NumPy's rules for a result's type and memory order are many, and change between versions. They are not repeated here.
Instead the very function is called on *samples*: arrays of the same types and order, with at most two elements on a
side. Whatever it refuses there is left to it, so it also raises its own errors.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from actkit.ir import types
from actkit.ir.program import Shape
from actkit.schedule import layout

# From this many elements on, a step of NumPy's takes longer than recording it and its share of starting a pass.
LARGE = 1 << 14
# A GPU runs a step on fewer elements than this in less time than the host takes to record it.
LARGE_ON_GPU = 1 << 23
MOST_REMEMBERED = 4096  # of forms, and of recipes; a full table starts afresh, which costs a step some microseconds

LIBRARIES: dict[type, Any] = {np.ndarray: np}  # the module of each type of plain array; CuPy joins once it is loaded
LARGE_FOR: dict[type, int] = {np.ndarray: LARGE}  # for the same types
TYPES = frozenset(types.BY_NAME) - {types.bfloat16}
NUMPY_SCALARS: frozenset[Any] = frozenset(kind for kind in np.sctypeDict.values() if np.dtype(kind).name in TYPES)
_ALIASES = frozenset(kind for kind in NUMPY_SCALARS if np.dtype(np.dtype(kind).name).type is not kind)  # as longlong


class Unfused(Exception):
    """A step is left to the array's own library. The message completes "it ran unfused, because ..."."""


class Transparent:
    """A wrapper that hooked code looks through."""

    __wrapped__: Callable[..., Any]


class Form:
    """Equal forms are one object, so that they make a quick key. A number's has no library."""

    def __init__(self, library: Any, dtype: Any, shape: Shape, strides: tuple[int, ...]) -> None:
        self.library, self.dtype, self.shape, self.strides, self.size = library, dtype, shape, strides, prod(shape)
        self.type = types.of(dtype)
        self.is_weak = dtype is int or dtype is float  # a Python number, which takes the type of the arrays beside it

    @cached_property
    def axes(self) -> list[int]:
        """From the slowest in memory to the fastest."""
        return layout.axis_order(self.shape, "K", [self])

    @cached_property
    def is_c_contiguous(self) -> bool:
        dense = layout.dense_strides(self.shape, range(len(self.shape)), self.dtype.itemsize)
        return all(length == 1 or own == other for length, own, other in zip(self.shape, self.strides, dense))

    def new_array(self) -> Any:
        """For a form with no gaps. As NumPy's results do, the array owns its memory."""
        if self.library is np:
            return np.ndarray(self.shape, self.dtype, strides=self.strides)
        return _cuda_arrays().empty(self.shape, self.axes, self.dtype)

    @cached_property
    def shared_sample(self) -> Any:
        """For code that reads only its type and rank."""
        return self.library.empty([1] * len(self.shape), self.dtype)

    def sample(self) -> Any:
        """A tiny array of ones, which is contiguous, broadcast or strided wherever this form is."""
        if self.library is None:
            return self.dtype(1) if self.is_weak else self.dtype.type(1)
        shape, strides = [min(length, 2) for length in self.shape], [0] * len(self.shape)
        dense = small = self.dtype.itemsize
        for axis in reversed(self.axes):
            if self.shape[axis] > 1 and self.strides[axis]:
                strides[axis] = small if self.strides[axis] == dense else 2 * small
                dense, small = abs(self.strides[axis]) * self.shape[axis], 2 * strides[axis]
        memory = self.library.asarray(np.ones(small // self.dtype.itemsize, self.dtype))
        if self.library is np:
            return np.ndarray(shape, self.dtype, memory, strides=strides)
        return self.library.ndarray(shape, self.dtype, memory.data, strides)


NUMBER_FORMS: dict[Any, Form] = {
    **{kind: Form(None, kind, (), ()) for kind in (int, float)},
    **{kind: Form(None, np.dtype(kind), (), ()) for kind in (bool, *NUMPY_SCALARS)},
}
known_forms: dict[tuple[Any, ...], Form] = {}  # by library, the dtype's identity, shape and strides


def form(library: Any, dtype: Any, shape: Shape, strides: tuple[int, ...]) -> Form:
    # Each of NumPy's usual types is one object. A variant equals it, so must not share its form or its results' type.
    if (found := known_forms.get((library, id(dtype), shape, strides))) is None:
        if dtype.type in _ALIASES or dtype.metadata:
            raise Unfused(f"its data is a variant of {dtype}")
        if types.name_of(dtype) not in TYPES or not dtype.isnative:
            raise Unfused(f"its data is {dtype}")
        if 0 in shape:
            raise Unfused("an array is empty")
        if dtype is not (usual := np.dtype(dtype.type)):  # as after unpickling
            return form(library, usual, shape, strides)
        if len(known_forms) >= MOST_REMEMBERED:
            known_forms.clear()
        found = known_forms[library, id(dtype), shape, strides] = Form(library, dtype, shape, strides)
    return found


def form_of_array(array: Any) -> Form:
    library = LIBRARIES[type(array)]
    if library is not np and array.data.device_id != library.cuda.runtime.getDevice():
        raise Unfused("an array is on another device than the current one")
    return form(library, array.dtype, array.shape, array.strides)


def dense_form(library: Any, dtype: Any, shape: Shape, axes: Sequence[int]) -> Form:
    return form(library, dtype, shape, layout.dense_strides(shape, axes, dtype.itemsize))


def form_like(sample: Any, shape: Shape) -> Form:
    """That of a new array of this shape, with a sample's type and order."""
    if type(sample) not in LIBRARIES or sample.ndim != len(shape):
        raise Unfused("its result is not a plain array of the expected rank")
    return dense_form(LIBRARIES[type(sample)], sample.dtype, shape, layout.axis_order(sample.shape, "K", [sample]))


def tried(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The result of a call on samples."""
    try:
        with np.errstate(all="ignore"):
            return function(*args, **keywords)
    except Exception as error:
        raise Unfused(f"the library refuses these arguments ({type(error).__name__})") from None


def is_being_captured(form: Form) -> bool:
    """Whether work on such an array would go into a CUDA graph. Work on samples must stay out of one."""
    if form.library in (None, np):
        return False
    return bool(_cuda_arrays().uploads.is_capturing(form.library.cuda.get_current_stream()))


def is_read_only(array: Any) -> bool:
    return type(array) is np.ndarray and not array.flags.writeable


def address_of(array: Any) -> int:
    address: int = array.ctypes.data if type(array) is np.ndarray else array.data.ptr
    return address


def addresses(array: Any) -> Any:
    """A NumPy array at the same addresses, for NumPy's tests of overlap."""
    return array if type(array) is np.ndarray else _cuda_arrays().CuPyArrays.addresses(array)


def _cuda_arrays() -> Any:
    return sys.modules["actkit.backends.cuda.runtime.arrays"]
