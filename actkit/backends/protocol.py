"""The base class of actkit's own backends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.backends.float_mode import default_float_mode
from actkit.backends.plug_ins import Call, task_of
from actkit.backends.task import Task
from actkit.schedule.arrays import CHANGED_MEANWHILE
from actkit.schedule.launches import Launch, LaunchCache


class BuiltInBackend:
    """A backend that compiles sets `reuses_launches` and defines `prepare`. Any other overrides `run_task`."""

    name: str
    reuses_launches = False

    def choose(self, arrays: Sequence[Any], forced: str | None) -> BuiltInBackend | None:
        """The backend for these very arrays, which may be another. None if the one that is forced cannot run them."""
        return self

    def prepare(self, task: Task) -> Launch:
        """Plan and compile for a task, and run nothing."""
        raise NotImplementedError

    def explain(self, task: Task) -> list[str]:
        return []

    def run(self, call: Call) -> Any:
        return self.run_task(task_of(call))

    def run_task(self, task: Task) -> Any:
        operands, cache = task.operands, self.launch_cache(task)
        try:
            if (result := cache.run(operands)) is not NotImplemented:
                return result
            with default_float_mode():
                launch = self.prepare(task)
            cache.add(launch, max((math.prod(array.shape) for array in task.arrays), default=0))
            result = launch(*operands)
        except registry.CannotCompile:
            return registry.run_portably(task)
        if result is NotImplemented:
            raise RuntimeError(f"{task.name}: {CHANGED_MEANWHILE}")
        return result

    def launch_cache(self, task: Task) -> LaunchCache:
        """That of all tasks which differ from this one only in layout and values. It lives as long as the formula."""
        cache: LaunchCache = task.formula.launches.setdefault(self._key(task), LaunchCache())
        return cache

    def launches(self, task: Task) -> tuple[Launch, ...]:
        """Those that a dispatch cache entry for this task is to try."""
        return self.launch_cache(task).launches if self.reuses_launches else ()

    def _key(self, task: Task) -> tuple[Any, ...]:
        arrays = [(isinstance(array, np.ndarray), array.dtype, array.ndim) for array in (*task.arrays, *task.outs)]
        return self, task.order, len(task.numbers), len(task.outs), *arrays
