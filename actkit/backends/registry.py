"""Which backend runs a call: the one forced, else the latest registered for the array's namespace."""

import ctypes
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from actkit.backends import masked, overflow
from actkit.backends.protocol import Backend, BuiltInBackend, Call
from actkit.backends.task import Task
from actkit.support.imports import late_import
from actkit.support.libraries import NUMPY, Library, container_of, is_array_like, is_masked, library_of, namespace_name
from actkit.support.lock import LOCK

# name: (module, the namespace that it serves). Each is imported when it is first needed.
_BUILT_IN = {
    "numpy": ("actkit.backends.cpu", "numpy"),
    "cupy": ("actkit.backends.cuda", "cupy"),
    "dask": ("actkit.backends.dask", "dask.array"),
    "array-api": ("actkit.backends.array_api.backend", None),
}

# Beside the arrays, a choice depends only on what is forced, or if nothing is, on the generation.
forced: ContextVar[str | tuple[int] | None] = ContextVar("forced", default=None)  # a built-in's name; a plug-in's index
generation = ctypes.c_int64()  # counts the registrations; compiled code reads it
_registered: list[tuple[str, Backend]] = []
_chosen: dict[str, Backend] = {}
_plug_ins_loaded = False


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
    if name not in plugged_in and name not in _BUILT_IN:
        raise ValueError(f"use_backend: no backend has the name {name!r}; choose from {[*_BUILT_IN, *plugged_in]}")
    if name not in plugged_in:
        _built_in(name)  # an import that fails does so here, rather than in the first call
    token = forced.set(plugged_in.get(name, name))
    try:
        yield
    finally:
        forced.reset(token)


def choose(library: Library, arrays: Sequence[Any]) -> Backend:
    choice = forced.get()
    if isinstance(choice, tuple):
        return _registered[choice[0]][1]
    backend = _built_in(choice) if choice else _default(library)
    if library.name == "torch" and (choice in ("numpy", "cupy") or backend is _built_in("array-api")):
        found: Backend = late_import("actkit.interop.torch.autograd").choose(arrays, _for_plain_tensors(choice))
        on_gpu = choice == "cupy" and any(getattr(x, "is_cuda", False) for x in arrays)
        if on_gpu or backend.name in (found.name, "array-api"):
            return found
    elif (
        choice == "cupy"
        and library.name not in ("cupy", "numpy")
        and late_import("actkit.backends.cuda.exchange").BACKEND.takes(arrays)
    ):
        return _load("actkit.backends.cuda.exchange")
    if (
        library.name == "jax.numpy"
        and backend is _built_in("array-api")
        and late_import("actkit.interop.jax.backend").takes(arrays)
    ):
        return _load("actkit.interop.jax.backend")
    if choice and _BUILT_IN[backend.name][1] not in (None, library.name):
        raise TypeError(f"the forced {backend.name} backend cannot run these {library.name} arrays; force 'array-api'")
    return backend


def has_llvm() -> bool:
    """It is loaded to find out."""
    return _built_in("numpy").name == "numpy"


def _for_plain_tensors(choice: str | None) -> BuiltInBackend | None:
    """The compiled backend, if there is one to use."""
    if choice == "cupy":
        return _load("actkit.interop.torch.cuda") if _built_in("cupy").name == "cupy" else None
    return _load("actkit.interop.torch.cpu") if choice != "array-api" and has_llvm() else None


def _default(library: Library) -> Backend:
    if (backend := _chosen.get(library.name)) is None:
        with LOCK:
            _load_plug_ins()
            names = (library.name, library.name.partition(".")[0])
            matches = [backend for namespace, backend in _registered if namespace in names]
            name = next((name for name, (_, serves) in _BUILT_IN.items() if serves == library.name), "array-api")
            backend = _chosen[library.name] = matches[-1] if matches else _built_in(name)
    return backend


def run(task: Task) -> Any:
    arrays = [*task.arrays, *task.outs]
    if task.library.name != "dask.array" and any(map(is_masked, arrays)):  # Dask hands the masks on to its blocks
        return masked.run(task, run)
    return run_on(choose(task.library, arrays), task)


def run_on(backend: Backend, task: Task) -> Any:
    if (result := backend.run(Call(task, run))) is NotImplemented:
        result = _built_in("array-api").run_task(task)
    result = overflow.checked(task, result)
    if not task.outs:
        return result
    for out, value in zip(task.outs, result if isinstance(result, tuple) else [result]):
        if value is not out:
            out[...] = value
    return task.packed(task.outs)


def explain(backend: Backend, task: Task) -> list[str]:
    if isinstance(backend, BuiltInBackend):
        return backend.explain(task)
    return [backend.explain(Call(task, run))] if hasattr(backend, "explain") else []


def _built_in(name: str) -> BuiltInBackend:
    return _load(_BUILT_IN[name][0])


def _load(module: str) -> BuiltInBackend:
    backend: BuiltInBackend = late_import(module).BACKEND
    return backend


def _load_plug_ins() -> None:
    """An entry point's name is a namespace, and its value a backend or a callable that makes one."""
    global _plug_ins_loaded
    with LOCK:
        if _plug_ins_loaded:
            return
        _plug_ins_loaded = True
        from importlib.metadata import entry_points

        for point in entry_points(group="actkit.backends"):
            try:
                found = point.load()
                register_backend(point.name, found() if isinstance(found, type) or not hasattr(found, "run") else found)
            except Exception as error:
                warnings.warn(f"actkit: ignoring the plug-in {point.value}: {error!r}", RuntimeWarning, stacklevel=2)
