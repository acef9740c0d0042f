"""The CuPy backend on other libraries' CUDA arrays, through DLPack. Only `use_backend("cupy")` chooses it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from actkit.backends.cuda import backend
from actkit.backends.protocol import BuiltInBackend
from actkit.backends.task import Task
from actkit.schedule.launches import Launch

_DLPACK_CUDA = 2  # kDLCUDA


def _is_shared(operand: Any) -> bool:
    """Whether it is one of the library's arrays, rather than a number or a NumPy parameter."""
    return not isinstance(operand, np.ndarray | np.generic | int | float)


def _are_on_gpu(operands: Sequence[Any]) -> bool:
    try:
        return {array.__dlpack_device__()[0] for array in filter(_is_shared, operands)} == {_DLPACK_CUDA}
    except (AttributeError, BufferError, TypeError):  # one has no memory, or is spread over several devices
        return False


def _view(operand: Any) -> Any:
    if not _is_shared(operand):
        return operand
    with cupy.cuda.Device(operand.__dlpack_device__()[1]):
        return cupy.from_dlpack(operand)  # the library makes CuPy's stream wait until the array is ready


class ExchangeBackend(BuiltInBackend):
    name = "cupy"
    reuses_launches = True

    def choose(self, arrays: Sequence[Any], forced: str | None) -> BuiltInBackend | None:
        return self if _are_on_gpu(arrays) else None

    def prepare(self, task: Task) -> Launch:
        first_out, is_tuple, xp = len(task.operands) - len(task.outs), task.formula.is_tuple, task.library.xp
        launch = backend.BACKEND.prepare(_on_views(task))

        def run(*operands: Any) -> Any:
            if not _are_on_gpu(operands):
                return NotImplemented
            with cupy.cuda.Device(next(filter(_is_shared, operands)).__dlpack_device__()[1]):
                if (found := launch(*map(_view, operands))) is NotImplemented:
                    return NotImplemented
                # DLPack cannot say which stream a library works on, so it might reuse an input that is being read.
                cupy.cuda.get_current_stream().synchronize()
            results = operands[first_out:] or tuple(map(xp.from_dlpack, found if is_tuple else [found]))
            return results if is_tuple else results[0]

        return run

    def _key(self, task: Task) -> tuple[Any, ...]:
        return task.library.name, *super()._key(task)

    def explain(self, task: Task) -> list[str]:
        return backend.BACKEND.explain(_on_views(task))


def _on_views(task: Task) -> Task:
    return replace(task, arrays=[*map(_view, task.arrays)], outs=(*map(_view, task.outs),))


BACKEND = ExchangeBackend()
