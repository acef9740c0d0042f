"""Calls that are made while torch exports or compiles a model, with symbols for numbers, or on the way to ONNX."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from actkit.backends import registry
from actkit.call.arguments import Argument, Definition
from actkit.call.cache import Cache
from actkit.call.options import Options
from actkit.call.prepare import prepare
from actkit.interop.torch.internals import is_for_onnx
from actkit.interop.torch.spellings import spelled_in_torch

_ANY_LENGTH = 1 << 40  # stands for a symbol in the checks; a trace for so large an integer serves every smaller one


def call(definition: Definition, cache: Cache, arguments: list[Argument], options: Options) -> Any:
    """The result; or NotImplemented for a call that can take the usual path, with each symbol now its value."""
    lengths = {at: each.given for at, each in enumerate(arguments) if _can_stay_symbolic(definition, each)}
    stand_ins = [replace(x, given=_ANY_LENGTH if at in lengths else _known(x.given)) for at, x in enumerate(arguments)]
    if lengths and (result := _with_lengths(definition, cache, stand_ins, options, lengths)) is not NotImplemented:
        return result
    for argument in arguments:
        argument.given = _known(argument.given)
    if definition.built_in and options == Options() and is_for_onnx():
        prepared = prepare(definition, cache, arguments, options)  # for its checks, and the result's type
        if prepared.task.library.name == "torch":
            return spelled_in_torch(definition, arguments, prepared.task.dtypes)
    return NotImplemented


def _can_stay_symbolic(definition: Definition, argument: Argument) -> bool:
    is_checked = argument.name in definition.static or argument.name in definition.requires
    return isinstance(argument.given, torch.SymInt) and not is_checked


_VALUE_OF: dict[type, Callable[[Any], Any]] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _known(value: Any) -> Any:
    """Asking for a symbol's value makes torch guard on it."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_known, value))
    return _VALUE_OF[type(value)](value) if type(value) in _VALUE_OF else value


def _with_lengths(
    definition: Definition, cache: Cache, arguments: list[Argument], options: Options, lengths: dict[int, Any]
) -> Any:
    try:
        prepared = prepare(definition, cache, arguments, options)
    except (TypeError, ValueError):  # the number is an axis, or must fit a small type; or the usual path will raise
        return NotImplemented
    task, numbers = prepared.task, prepared.number_positions()
    if task.library.name != "torch" or any((at, "value") in prepared.traced.specializations for at in lengths):
        return NotImplemented
    return registry.run(replace(task, numbers=[lengths.get(at, number) for at, number in zip(numbers, task.numbers)]))
