"""Find the functions that gain nothing from hooks.

Hooks make plain Python several times slower. That is nothing beside a pass over a large array, but a validator runs
hundreds of lines and has no step to fuse. So a function's first call on given types and options is a *trial*. If that
runs much code and records nothing but conversions, which are exact, such calls are made plainly from then on.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from actkit.fusion.lazy.deferred import pending
from actkit.fusion.lazy.metadata import MOST_REMEMBERED

# In bytes of bytecode. This much, some twenty lines, takes about as long with hooks as a pass that might be saved.
SHORT_CODE = 800

verdicts: dict[Any, bool] = {}  # whether hooks are worth their time


@dataclass
class _Trial:
    key: tuple[Any, ...]
    code_bytes: int  # of the function, and of those that it has called with hooks
    has_steps: bool = False


def begin(hooked: CodeType, key: tuple[Any, ...], code_bytes: int) -> None:
    note_call(code_bytes)
    earlier = pending.trials.setdefault(id(hooked), {})
    earlier[key] = earlier.pop(key, None) or _Trial(key, code_bytes)  # the last one is that which is running
    pending.forget_checks()


def note_call(code_bytes: int) -> None:
    for trial in _running():
        trial.code_bytes += code_bytes


def note_step() -> None:
    for trial in _running():
        trial.has_steps = True


def _running() -> Iterator[_Trial]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if of_this_code := pending.trials.get(id(frame.f_code)):
            yield next(reversed(of_this_code.values()))
        frame = frame.f_back


def end() -> None:
    if len(verdicts) >= MOST_REMEMBERED:
        verdicts.clear()
    for trial in (each for of_one_code in pending.trials.values() for each in of_one_code.values()):
        verdicts[trial.key] = trial.has_steps or trial.code_bytes < SHORT_CODE
