"""Make `torch.compile` check the state that a kernel captures. It is imported only once that is tracing a call.

A compiled graph holds the captured numbers and arrays as constants, so it must be compiled again when they change.
The kernel's own guards become one of Dynamo's. torch has no public way to add one; where its private names differ, or
the formula is open, the call is a graph break and runs as it does without torch.compile.
"""

import weakref
from collections.abc import Callable
from typing import Any

from actkit.trace.captured.bytecode import UNKNOWN
from actkit.trace.captured.guards import fetch_all
from actkit.trace.captured.reads import Reads


def outline(value: Any) -> Any:
    """An argument that may choose a branch of the formula, and on which Dynamo guards; `...` for any other."""
    return value if value is None or isinstance(value, (bool, str)) else ...  # an older Dynamo cannot read a union


def add_guards(kernel: Any, owners: list[Any], args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> bool:
    """False if the call must be a graph break. `owners` has a method's object; `outline` gives the other arguments."""
    arguments = [*((None, each) for each in (*owners, *args)), *keywords]
    read = Reads(kernel, [(name, UNKNOWN if value is ... else value) for name, value in arguments])
    read.arrays_in_place(None)
    if read.cause or (known := fetch_all(read.guards, owners)) is None:
        return False
    guards, references = tuple(read.guards), [_reference(each) for each in owners]
    description = [f"the state that {kernel.__name__} captures is unchanged"]

    def holds(_: Any) -> bool:
        return fetch_all(guards, [reference() for reference in references]) is not None

    def install(builder: Any, _: Any) -> None:
        try:
            add(builder.guard_manager.root, holds, description, None)
        except TypeError:  # an older torch takes no stack
            add(builder.guard_manager.root, holds, description)

    try:
        from torch._C._dynamo.guards import RootGuardManager
        from torch._dynamo.guards import install_guard
        from torch._dynamo.source import GlobalStateSource
        from torch._dynamo.symbolic_convert import InstructionTranslator

        add, effects = RootGuardManager.add_lambda_guard, InstructionTranslator.current_tx().output.side_effects
        if _are_pending(effects, [*known, *(each.constant for each in guards)], [each.key for each in guards]):
            return False
        install_guard(GlobalStateSource().make_guard(install))
    except (ImportError, AttributeError, TypeError):
        return not guards
    return True


def _reference(value: Any) -> Callable[[], Any]:
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def _are_pending(effects: Any, objects: list[Any], keys: list[Any]) -> bool:
    """Whether the compiled function may have changed guarded state. Dynamo makes such changes only after the graph."""
    assigned = {name for names in effects.store_attr_mutations.values() for name in names}
    containers = [effects[each] for each in objects if type(each) in (list, dict, set) and each in effects]
    return any(type(key) is str and key in assigned for key in keys) or any(map(effects.is_modified, containers))
