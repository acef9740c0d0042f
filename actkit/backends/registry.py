"""Choose the backend for a call, and run the call on it.

The choice is the backend that is forced, else the latest plug-in for the arrays' namespace, else actkit's own.
"""

import ctypes
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any, cast

import numpy as np

from actkit.backends import masked, overflow
from actkit.backends.plug_ins import Backend, Call
from actkit.backends.task import Task
from actkit.support.imports import entry_points, late_import
from actkit.support.libraries import NUMPY, Library, container_of, is_array_like, is_masked, library_of, namespace_name
from actkit.support.lock import LOCK

# For each built-in backend, the module whose BACKEND serves each library. None stands for any other library. A module
# is imported when it is first needed, and the first of a row says whether that backend can run on this machine.
_TORCH, _JAX = "actkit.interop.torch.backend", "actkit.interop.jax.backend"
_MODULES: dict[str, dict[str | None, str]] = {
    "numpy": {"numpy": "actkit.backends.cpu", "torch": _TORCH},
    "cupy": {"cupy": "actkit.backends.cuda.backend", "torch": _TORCH, None: "actkit.backends.cuda.exchange"},
    "dask": {"dask.array": "actkit.backends.dask"},
    "array-api": {None: "actkit.backends.array_api.backend", "torch": _TORCH, "jax.numpy": _JAX},
}
_DEFAULTS = {"numpy": "numpy", "cupy": "cupy", "dask.array": "dask"}  # by library; for the others it is "array-api"

# Beside the arrays, a choice depends only on what is forced, or if nothing is, on the generation.
forced: ContextVar[str | tuple[int] | None] = ContextVar("forced", default=None)  # a built-in's name; a plug-in's index
generation = ctypes.c_int64()  # counts the changes to the backends; compiled code reads it
_registered: list[tuple[str, Backend]] = []
_chosen: dict[str, Backend | None] = {}  # the plug-in for each library
_plug_ins_loaded = _lacks_llvm = False


class CannotCompile(OSError):
    """Some code is not in the cache, and its compiler does not work. The caller is to do without that code."""


def register_backend(namespace: ModuleType | str, backend: Backend) -> None:
    """Let `backend` run every call on the arrays of `namespace`, a module or its name. The latest wins."""
    if not isinstance(namespace, str) and not hasattr(namespace, "__name__"):
        raise TypeError(f"register_backend: namespace is {namespace!r}; pass a module or its name")
    if isinstance(backend, type) or not isinstance(backend, Backend):
        raise TypeError(f"register_backend: backend is {backend!r}; pass an object with a name and a run method")
    with LOCK:
        _load_plug_ins()
        _registered.append((namespace_name(namespace), backend))
        _chosen.clear()
        generation.value += 1


def backend_for(x: Any) -> Backend:
    """The backend that a call on `x` would use here."""
    x = x.data if container_of(x) == "xarray" else x
    library = NUMPY if container_of(x) or isinstance(x, int | float | list | tuple | range) else library_of(x)
    if library is None and is_array_like(x):
        library = NUMPY
    if library is None:
        raise TypeError(f"backend_for: x is {type(x).__name__}; pass an array")
    return choose(library, [x])


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force the backend of this name within the `with` block, in this thread or task."""
    if not isinstance(name, str):
        raise TypeError(f"use_backend: name is {name!r}; pass a backend's name")
    _load_plug_ins()
    plugged_in = {backend.name: (number,) for number, (_, backend) in enumerate(_registered)}
    if name not in plugged_in and name not in _MODULES:
        raise ValueError(f"use_backend: no backend has the name {name!r}; choose from {[*_MODULES, *plugged_in]}")
    if name not in plugged_in:
        _usable(name)  # an import that fails does so here, rather than in the first call
    token = forced.set(plugged_in.get(name, name))
    try:
        yield
    finally:
        forced.reset(token)


def choose(library: Library, arrays: Sequence[Any]) -> Backend:
    choice = forced.get()
    if isinstance(choice, tuple):
        return _registered[choice[0]][1]
    if choice is None and (plug_in := _plug_in_for(library.name)) is not None:
        return plug_in
    name = _usable(choice or _DEFAULTS.get(library.name, "array-api"))
    serving = _serving(name, library.name)
    if serving and (backend := serving.choose(arrays, choice and name)):
        return cast(Backend, backend)
    raise TypeError(f"the forced {name} backend cannot run these {library.name} arrays; force 'array-api'")


def has_llvm() -> bool:
    """It loads LLVM to find out, unless the code cache shows that it has worked here before."""
    return _usable("numpy") == "numpy"


def disable_llvm(error: Exception) -> None:
    """From now on, the array API path takes the place of the NumPy backend."""
    global _lacks_llvm
    with LOCK:
        if _lacks_llvm:
            return
        _lacks_llvm = True
        _usable.cache_clear()
        generation.value += 1
    warn_of_slower_path("code from llvmlite", error, "NumPy arrays")


def warn_of_slower_path(what: str, error: Exception, arrays: str) -> None:
    message = f"actkit: {what} cannot run here ({error}), so {arrays} take the slower array API path"
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def run(task: Task) -> Any:
    arrays = [*task.arrays, *task.outs]
    if task.library.name != "dask.array" and any(map(is_masked, arrays)):  # Dask hands the masks on to its blocks
        return masked.run(task, run)
    backend = choose(task.library, arrays)
    _serving("array-api", task.library.name)  # its module registers the library's check for overflow

    def launch(*_: Any) -> Any:
        result = backend.run(Call(task, run, evaluate))
        return run_portably(task) if result is NotImplemented else result

    return task.stored(overflow.checking(task, launch)(*task.operands))


def run_portably(task: Task) -> Any:
    """On the array API path, whatever is forced or plugged in."""
    return _serving("array-api", task.library.name).run_task(task)


def evaluate(task: Task, xp: Any, arrays: Sequence[Any]) -> list[Any]:
    """The task's results for these arrays, computed with the functions of the namespace `xp`."""
    backend = _serving("array-api", namespace_name(getattr(xp, "__name__", "")))
    lowering = backend.lowering(xp, [array for array in arrays if not isinstance(array, np.ndarray)])
    return list(lowering.evaluate(task.formula, task.numbers, arrays))


@cache
def _usable(name: str) -> str:
    """The same name, or "array-api" if that backend cannot run here, as NumPy's cannot without LLVM."""
    if name == "numpy" and _lacks_llvm:
        return "array-api"
    return str(late_import(next(iter(_MODULES[name].values()))).BACKEND.name)


@cache
def _serving(name: str, library: str) -> Any:
    module = _MODULES[name].get(library) or _MODULES[name].get(None)
    return module and late_import(module).BACKEND


def _plug_in_for(library: str) -> Backend | None:
    try:
        return _chosen[library]
    except KeyError:
        with LOCK:
            _load_plug_ins()
            matches = (each for name, each in reversed(_registered) if name in (library, library.partition(".")[0]))
            return _chosen.setdefault(library, next(matches, None))


def _load_plug_ins() -> None:
    """An entry point's name is a namespace, and its value a backend or a callable that makes one."""
    global _plug_ins_loaded
    with LOCK:
        if _plug_ins_loaded:
            return
        _plug_ins_loaded = True
        for point in entry_points("actkit.backends"):
            try:
                found = point.load()
                register_backend(point.name, found() if isinstance(found, type) or not hasattr(found, "run") else found)
            except Exception as error:
                warnings.warn(f"actkit: ignoring the plug-in {point.value}: {error!r}", RuntimeWarning, stacklevel=2)
