"""Functions of arrays that run a program on one layout, compiled and planned ahead."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actkit.backends import registry
from actkit.backends.cpu import jit, pool
from actkit.backends.cpu.driver import BIND_ONLY, CHECKED, HOLD_GIL, RELEASE_GIL, driver, job_table
from actkit.backends.cpu.machine import Machine, host
from actkit.backends.cpu.plan import Plan, plan
from actkit.backends.cpu.tile import Loop
from actkit.graph.lock import LOCK
from actkit.graph.program import Program, Shape

_MOST_STACK_SCRATCH = 3 << 14  # bytes
_NANOSECONDS_HOLDING_GIL = 10e3


class Launch(NamedTuple):
    """Each takes the inputs and the outputs, and gives the last output."""

    trusting: Callable[..., Any]
    guarded: Callable[..., Any]  # gives NotImplemented for an output that is read-only or may overlap


def source(program: Program, loop: Loop, machine: Machine) -> str:
    return loop.strategy(program, loop, machine).source()


def prepare(program: Program, shape: Shape, arrays: Sequence[Any], *, fresh: bool = True) -> Launch:
    chosen = plan(program, shape, arrays, host(), fresh=fresh)
    if chosen.loop not in program.cache:
        with LOCK:
            registry.recall = driver().recall
            if chosen.loop not in program.cache:
                code = jit.Code(source(program, chosen.loop, host()), host())
                program.cache[chosen.loop] = code, code.address("tile")
    code, address = program.cache[chosen.loop]
    if chosen.nanoseconds >= 2 * pool.NANOSECONDS_PER_THREAD or chosen.scratch > _MOST_STACK_SCRATCH:
        mode = BIND_ONLY
    else:
        mode = HOLD_GIL if chosen.nanoseconds < _NANOSECONDS_HOLDING_GIL else RELEASE_GIL
    guarded = job_table(chosen, address, arrays, len(program.inputs), mode)
    trusting = guarded.copy()
    trusting[CHECKED] = 1
    runner = partial(_in_pool, chosen) if mode == BIND_ONLY else driver().launch
    launches = partial(runner, trusting), partial(runner, guarded)
    for launch in launches:
        launch.code = code  # type: ignore[attr-defined]  # the table holds only its address
    return Launch(*launches)


def _in_pool(chosen: Plan, template: Any, *arrays: np.ndarray[Any, Any]) -> Any:
    table = template.copy()
    if (result := driver().launch(table, *arrays)) is not NotImplemented:
        pool.run(table, chosen.scratch, chosen.nanoseconds)
    return result
