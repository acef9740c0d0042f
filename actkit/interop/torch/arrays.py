"""What a launch does in the same way for torch's tensors on the CPU and on a GPU."""

from typing import Any

import numpy as np
import torch

from actkit.schedule.arrays import Array, Arrays, require
from actkit.schedule.layout import Layout
from actkit.schedule.memory import addresses_of
from actkit.support.libraries import torch_forbids_writing


class Tensors(Arrays):
    def begin_write(self, out: Array) -> None:
        """Autograd notices by a tensor's version that one which it has saved was changed."""
        is_forbidden = torch_forbids_writing(out.example)
        require(not self.trace.predicate(torch_forbids_writing, out.reference, example=is_forbidden))
        self.trace.call_python(torch.autograd.graph.increment_version, out.reference)

    @staticmethod
    def addresses(array: Any) -> Any:
        """Unlike `array.numpy()`, this leaves the tensor free to be resized."""
        if isinstance(array, np.ndarray):
            return array
        itemsize = array.element_size()
        strides = tuple([step * itemsize for step in array.stride()])
        return addresses_of(Layout(array.shape, strides, itemsize, array.data_ptr()))
