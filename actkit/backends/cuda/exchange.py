"""The CuPy backend on other libraries' CUDA arrays, with no copy. Only `use_backend("cupy")` chooses it."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import cupy
import numpy as np

from actkit.backends import cuda
from actkit.backends.libraries import Library
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Launch, Task
from actkit.graph.lock import LOCK

_DLPACK_CUDA = 2  # kDLCUDA


class Exchange(Protocol):
    """How one library's arrays become CuPy's, and how results go back."""

    def is_on_gpu(self, array: Any) -> bool: ...

    def can_share(self, array: Any, is_out: bool) -> bool: ...

    def view(self, array: Any) -> Any: ...

    def run(self, call: Callable[[], Any], example: Any, outs: Sequence[Any]) -> Any:
        """Make a call on views, in order with the library's own work. `example` is one of its arrays."""

    def adopt(self, result: Any) -> Any: ...


class DLPackExchange:
    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def is_on_gpu(self, array: Any) -> bool:
        try:
            return bool(array.__dlpack_device__()[0] == _DLPACK_CUDA)
        except (AttributeError, BufferError, TypeError):  # it has no memory, or is spread over several devices
            return False

    def can_share(self, array: Any, is_out: bool) -> bool:
        return self.is_on_gpu(array)

    def view(self, array: Any) -> Any:
        with cupy.cuda.Device(array.__dlpack_device__()[1]):
            return cupy.from_dlpack(array)  # the library makes CuPy's stream wait until the array is ready

    def run(self, call: Callable[[], Any], example: Any, outs: Sequence[Any]) -> Any:
        # DLPack cannot say which stream a library works on, so it might reuse an input that is still being read.
        with cupy.cuda.Device(example.__dlpack_device__()[1]):
            result = call()
            cupy.cuda.get_current_stream().synchronize()
        return result

    def adopt(self, result: Any) -> Any:
        return self._xp.from_dlpack(result)


@cache
def _exchange_for(library: Library) -> Exchange:
    if library.name != "torch":
        return DLPackExchange(library.xp)
    with LOCK:
        exchange: Exchange = import_module("actkit.backends.cuda.tensors").TensorExchange()
    return exchange


def _is_shared(operand: Any) -> bool:
    return not isinstance(operand, np.ndarray | np.generic | int | float)


class ExchangeBackend(BuiltInBackend):
    name = "cupy"
    reuses_launches = True

    def is_for(self, library: Library, arrays: Sequence[Any]) -> bool:
        return all(map(_exchange_for(library).is_on_gpu, filter(_is_shared, arrays)))

    def takes(self, library: Library, arrays: Sequence[Any]) -> bool:
        """Not, for one, a tensor that needs a gradient."""
        can_share = _exchange_for(library).can_share
        return cuda.BACKEND.name == "cupy" and all(can_share(x, False) for x in filter(_is_shared, arrays))

    def prepare(self, task: Task) -> Launch:
        exchange, operands = _exchange_for(task.library), task.operands
        shared = [at for at, operand in enumerate(operands) if _is_shared(operand)]
        first_out, is_tuple = len(operands) - len(task.outs), task.formula.is_tuple
        launch = cuda.BACKEND.prepare(_on_views(task))

        def run(*operands: Any) -> Any:
            if not all(exchange.can_share(operands[at], at >= first_out) for at in shared):
                return NotImplemented
            views = [exchange.view(operand) if at in shared else operand for at, operand in enumerate(operands)]
            outs = operands[first_out:]
            if (found := exchange.run(lambda: launch(*views), operands[shared[0]], outs)) is NotImplemented:
                return NotImplemented
            results = outs or tuple(map(exchange.adopt, found if is_tuple else [found]))
            return results if is_tuple else results[0]

        return run

    def _key(self, task: Task) -> tuple[Any, ...]:
        return task.library.name, *super()._key(task)

    def explain(self, task: Task) -> list[str]:
        return cuda.BACKEND.explain(_on_views(task))


def _on_views(task: Task) -> Task:
    view = _exchange_for(task.library).view
    return task.with_operands([view(operand) if _is_shared(operand) else operand for operand in task.operands])


BACKEND = ExchangeBackend()
