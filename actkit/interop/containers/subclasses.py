"""Subclasses of NumPy's array. Masks go on to the backends; any other subclass wraps a result as it does a ufunc's."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.adapters import Adapter, CheckedCall, NoView, Request
from actkit.ir.formula import Result
from actkit.ir.node import Axes
from actkit.support.libraries import container_of, is_masked


class Subclasses(Adapter):
    def has_views(self, kind: type) -> bool:
        return "numpy.ma" in sys.modules and kind is np.ma.MaskedArray  # naming `np.ma` would import it

    def describe(self, x: Any) -> Any:
        return x.dtype, x.ndim, x._mask is np.ma.nomask

    def view(self, x: Any) -> Any:
        return np.asarray(x)

    def writable_view(self, x: Any) -> Any:
        if x._mask.ndim and not x._mask.flags.writeable:
            raise NoView
        return np.asarray(x)

    def can_reduce(self, x: Any, axes: Axes) -> bool:
        return x._mask is np.ma.nomask

    def wrap(self, x: Any, values: Any) -> Any:
        """NumPy's own ufuncs set these private fields too. The constructor alone takes longer than `np.tanh(x)`."""
        result = values.view(np.ma.MaskedArray)
        result._hardmask = x._hardmask
        if x._mask is not np.ma.nomask:
            result._mask, result._sharedmask = np.array(x._mask, order="K"), True
        if x._fill_value is not None and values.dtype == x.dtype:
            result._fill_value = x._fill_value.copy()
        return result

    def prepare(self, request: Request) -> CheckedCall:
        masked = request.masked_arrays()
        outs = [np.asarray(out) if is_masked(out) else out for out in request.outs]
        prepared = request.prepare({at: np.asarray(array) for at, array in masked.items()}, outs)
        task = replace(prepared.task, arrays=prepared.arrays_with(masked), outs=request.outs)

        def run() -> Any:
            results = task.unpacked(registry.run(task))
            if not masked and not request.outs and all(isinstance(array, np.ndarray) for array in task.arrays):
                first = next(iter(request.select(container_of).values()))
                results = tuple(_wrapped(first, *each) for each in zip(results, task.formula.results))
            return prepared.with_scalars(task.packed(results))

        return CheckedCall(prepared, run)


def _wrapped(like: Any, values: Any, result: Result) -> Any:
    """A reduction stays plain if wrapping would change its shape: `np.matrix` makes a row of a column of sums."""
    wrapped = like.__array_wrap__(values, None, False)
    return values if result.is_reduced and np.shape(wrapped) != values.shape else wrapped


ADAPTER = Subclasses()
