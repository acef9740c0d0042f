"""Choose where a call runs: on a `Route` to the CPU's or the GPU's compiled code, or else on the array API path."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.image.checks import PIXEL_TYPES
from actkit.image.weights import Filter, Job
from actkit.ir import types
from actkit.support.imports import late_import
from actkit.support.libraries import Library

_COMPILED = {("numpy", "numpy"), ("numpy", "torch"), ("cupy", "cupy")}  # a backend, and a library that it serves


class Route:
    def __init__(self, library: Library, arrays: Any, example: Any) -> None:
        self.library, self.arrays, self.is_gpu = library, arrays, library.name == "cupy"
        self.addresses = arrays.addresses  # a NumPy view of any library's memory, as jobs take it
        self.device = example.device if self.is_gpu else nullcontext()  # which `empty` and `run` must be within
        self.canvas_bytes = 512 << 20 if self.is_gpu else 8 << 20  # on the CPU, `normalize` finds this much in cache

    def empty(self, shape: Sequence[int], type: str, like: Any = None) -> Any:
        """In C order, or in the order of another array's axes."""
        if like is not None and not (view := self.addresses(like)).flags.c_contiguous:
            order = sorted(range(len(shape)), key=lambda axis: -abs(view.strides[axis]))
            array = self.empty([shape[axis] for axis in order], type)
            return self.library.xp.permute_dims(array, tuple(map(order.index, range(len(shape)))))
        if self.library.name == "torch":
            return self.library.xp.empty(shape, dtype=getattr(self.library.xp, type), device="cpu")
        return self.library.xp.empty(shape, dtype=types.numpy_dtype(type))

    def overlap(self, a: Any, b: Any) -> bool:
        return bool(np.may_share_memory(self.addresses(a), self.addresses(b)))

    def can_fill(self, out: Any, x: Any) -> bool:
        """Whether `run` may resize `x` straight into the caller's array. Autograd must see a write to a tensor."""
        is_alike = (out.dtype, out.ndim) == (x.dtype, x.ndim)
        return is_alike and self.library.name != "torch" and not self.overlap(x, out)

    def run(self, filter: Filter, jobs: Sequence[Job]) -> None:
        if self.is_gpu:
            late_import("actkit.image.cuda").run(filter, jobs)
        else:
            late_import("actkit.image.cpu").run(filter, jobs, self.arrays.most_threads())


def choose(library: Library, filter: Filter, arrays: Sequence[Any]) -> Route | None:
    backend = registry.choose(library, arrays)
    is_compiled = (backend.name, library.name) in _COMPILED and filter.arithmetic.pixel in PIXEL_TYPES
    if not (is_compiled and hasattr(backend, "arrays")):
        return None
    try:
        if backend.name == "numpy":
            late_import("actkit.image.cpu").load(filter)
    except registry.CannotCompile:
        return None
    return Route(library, backend.arrays, arrays[0])
