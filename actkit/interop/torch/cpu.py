"""The NumPy backend, on the memory of torch's CPU tensors. It is imported only once a tensor has been seen."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from actkit.backends.cpu.compiled import CompiledBackend
from actkit.backends.cpu.runtime import abi
from actkit.backends.cpu.runtime.arrays import Array, NumPyArrays
from actkit.interop.torch.internals import empty_strided
from actkit.interop.torch.plain_tensors import is_plain
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.ir.types import DType
from actkit.schedule import checks as geometry
from actkit.schedule import layout
from actkit.schedule.layout import Layout
from actkit.support.libraries import torch_forbids_writing
from actkit.support.threads import get_num_threads

# Compiled code takes its types from the graph, so bfloat16 can pass as 16-bit words, with no need for ml_dtypes.
_STORAGE = {
    getattr(torch, name): np.dtype(name.replace("bfloat", "uint")).str for name in types.BY_NAME if hasattr(torch, name)
}


class Tensors(NumPyArrays):
    """torch has no stable layout of its objects, so a script calls a tensor's own methods."""

    def read(self, reference: int, example: Any) -> Array:
        if isinstance(example, np.ndarray):
            return super().read(reference, example)
        script, itemsize = self.script, example.element_size()
        geometry.require(script.ask(is_plain, reference, answer=is_plain(example)))
        shape = script.call_for_object("PyObject_GetAttr", reference, script.constant("shape"), effect=False)
        steps = script.call_python(torch.Tensor.stride, reference, effect=False)
        found = Layout(
            self._integers(shape, example.shape),
            tuple(step * itemsize for step in self._integers(steps, example.stride())),
            itemsize,
            self._integer(script.call_python(torch.Tensor.data_ptr, reference, effect=False), example.data_ptr()),
        )
        return Array(found, reference, example)

    def is_writable(self, out: Array) -> bool:
        return not self.script.ask(torch_forbids_writing, out.reference, answer=torch_forbids_writing(out.example))

    def note_write(self, out: Array) -> None:
        self.script.call_python(torch.autograd.graph.increment_version, out.reference)

    @staticmethod
    def view(array: Any) -> Any:
        """Unlike `array.numpy()`, this leaves the tensor free to be resized."""
        if isinstance(array, np.ndarray):
            return array
        interface = {
            "data": (array.data_ptr(), False),
            "shape": array.shape,
            "strides": tuple(step * array.element_size() for step in array.stride()),
            "typestr": _STORAGE[array.dtype],
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))

    def new_result(self, shape: Shape, axes: Sequence[int], type: DType) -> Array:
        script, itemsize = self.script, type.bits // 8
        steps, strides = (layout.dense_strides(shape, axes, size) for size in (1, itemsize))
        arguments = [script.new_tuple([*map(script.new_int, numbers)]) for numbers in (shape, steps)]
        reference = script.call_python(empty_strided, *arguments, script.constant(getattr(torch, type)))
        address = self._integer(script.call_python(torch.Tensor.data_ptr, reference))
        return Array(Layout(shape, strides, itemsize, address), reference)

    def _integers(self, items: int, examples: Sequence[int]) -> tuple[int, ...]:
        references = (self.script.load(items, abi.TUPLE_ITEMS + 8 * at) for at in range(len(examples)))
        return tuple(map(self._integer, references, examples))

    def _integer(self, reference: int, example: int = 0) -> int:
        return self.script.call("PyLong_AsSsize_t", reference, example=example, effect=False)


class TensorBackend(CompiledBackend):
    arrays = Tensors
    most_threads = staticmethod(lambda: min(get_num_threads(), torch.get_num_threads()))
    is_plain = staticmethod(is_plain)

    def takes(self, arrays: Sequence[Any], despite_gradient: bool = False) -> bool:
        return all([isinstance(x, np.ndarray) or is_plain(x, despite_gradient) for x in arrays])


BACKEND = TensorBackend()
