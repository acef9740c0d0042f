"""Which Python functions are called with hooks, and how."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from actkit.call.kernel import BoundMethod
from actkit.fusion.capture import source
from actkit.fusion.capture.attributes import class_attribute
from actkit.fusion.capture.effects import unfused_call
from actkit.fusion.capture.sites import Site, described
from actkit.fusion.lazy.deferred import STAND_INS, Deferred, held, pending
from actkit.fusion.lazy.metadata import LIBRARIES, Unfused

_NEVER_HOOKED = frozenset({*sys.stdlib_module_names, "numpy", "cupy", "actkit"}) - {"__main__"}
_SHORT_CODE = 800  # in bytes of bytecode; about twenty lines


class Moved(list[Any]):
    """An argument that the callee takes out on entry, so that it can free it. A thunk would hold it to the end."""


def resolved(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any], bool]:
    """The Python function behind a callable, or None; the arguments that it adds; and whether it is fused itself."""
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    is_fused = False
    while function is not None and (kind := type(function)) is not FunctionType:
        if kind is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif kind is partial or kind is BoundMethod:
            function, args, keywords = function.func, (*function.args, *args), function.keywords | keywords
        elif class_attribute(kind, "_actkit_looks_through"):
            function, is_fused = function.__wrapped__, True
        else:
            method = class_attribute(kind, "__call__")
            function, args = method if type(method) is FunctionType else None, (function, *args)
    return function, args, keywords, is_fused


def package_of(function: FunctionType) -> str:
    """NumPy's polynomials are ordinary code on its arrays, so they count as a package of their own."""
    module = str(function.__globals__.get("__name__"))
    return "polynomial" if module.startswith("numpy.polynomial") else module.partition(".")[0]


def _is_type_test(code: CodeType) -> bool:
    """Validation calls dozens like `issparse`, which have nothing to fuse. One that names an array function may."""
    return code.co_name.lstrip("_").startswith("is") and vars(np).keys().isdisjoint(code.co_names)


def hooked(callee: Any, args: Any, keywords: Any, has_large: bool, hooks: ModuleType) -> Callable[[], Any] | None:
    """A thunk of the call with hooks, or None. It raises `Unfused` if the function cannot be given any."""
    function, first, more, is_fused = resolved(callee)
    if function is None or (package := package_of(function)) in _NEVER_HOOKED:
        return None
    if is_fused and pending.is_exact_only:  # the plain form would call it as it is, and it may have bits of its own
        return None
    args, keywords, code = [*first, *args], more | keywords, function.__code__
    values = (*args, *keywords.values())
    # A function may make a large array from a path or from ids. Compiling takes time, so an installed library is
    # searched for such code only if the fused function is its own, and was given no large array.
    own, is_installed = pending.specialization, f"-packages{os.sep}" in code.co_filename
    is_wanted = has_large or is_fused or not is_installed or (package == own.package and not own.has_large)
    # Otherwise it is hooked only to spare what is pending from being flushed.
    if not (is_wanted or (len(code.co_code) < _SHORT_CODE and pending.is_busy())):
        return None
    if is_installed and not is_fused and _is_type_test(code) and not pending.is_busy():
        return unfused_call(function, (*args,), keywords)  # with None, `explain` would list it
    if type(clone := source.clone_of(function, hooks, False)) is str:
        raise Unfused(clone)
    # All the functions that a decorator wraps share its wrapper's code, so the name is needed to tell them apart.
    if (sites := own.known.get(key := described((clone, function.__qualname__, *keywords), values))) is None:
        sites = own.known.add(key, defaultdict(Site))
    if is_fused and pending.profile:  # if it were called plainly, it would make choices of its own
        pending.profile.pins += 1
    if not STAND_INS.isdisjoint(map(type, values)):
        args, keywords = [*map(held, args)], {name: held(value) for name, value in keywords.items()}
    for at, arg in enumerate(args[: code.co_argcount] if has_large else ()):
        args[at] = Moved([arg]) if type(arg) is Deferred or type(arg) in LIBRARIES else arg
    return partial(clone.like(function, sites), *args, **keywords)
