"""Which library an array belongs to, and which module adapts that library's objects to a call.

NumPy's arrays are known without importing array-api-compat, which is slow. Nothing here imports an array library.
"""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from actkit.support.imports import late_import
from actkit.support.lock import LOCK


class Library(NamedTuple):
    name: str  # of its namespace, such as "jax.numpy"
    xp: Any


NUMPY = Library("numpy", np)
_libraries: dict[type, Library] = {np.ndarray: NUMPY}
_CONTAINERS = {
    "pandas": ("Series", "DataFrame"),
    "xarray": ("DataArray",),
    "scipy.sparse": ("sparray", "spmatrix"),
    "polars": ("Series", "DataFrame"),
    "pyarrow": ("Array", "ChunkedArray", "RecordBatch", "Table"),
}
# The modules that call/ hands other libraries' objects to. Those of containers go by what `container_of` gives.
_ADAPTERS = {
    "numpy": "actkit.interop.containers.subclasses",
    "pandas": "actkit.interop.containers.pandas",
    "xarray": "actkit.interop.containers.xarray",
    "scipy.sparse": "actkit.interop.containers.sparse",
    "polars": "actkit.interop.containers.polars",
    "pyarrow": "actkit.interop.containers.arrow",
    "array-like": "actkit.interop.containers.array_likes",
    "torch.compile": "actkit.interop.torch.compile",
    "torch.export": "actkit.interop.torch.tracing",
}
# For the libraries whose calls have dispatch keys: all that the checks and the choice of a backend read of an array.
DISPATCH_DETAILS: dict[str, Callable[[Any], Any]] = {
    "torch": attrgetter("dtype", "ndim", "is_cpu"),
    "cupy": attrgetter("dtype", "ndim"),
    "jax.numpy": lambda x: (x.dtype, x.ndim, x.weak_type, sys.modules["jax"].config.jax_enable_x64),
}


def adapter_module(name: str) -> Any:
    return late_import(_ADAPTERS[name])


def namespace_name(namespace: Any) -> str:
    name: str = namespace if isinstance(namespace, str) else namespace.__name__
    return name.removeprefix("array_api_compat.")


def library_of(array: Any) -> Library | None:
    """None for what is not an array."""
    if (library := _libraries.get(type(array))) is not None:
        return library
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY
    if not hasattr(array, "dtype"):
        return None
    with LOCK:
        import array_api_compat

        try:
            xp = array_api_compat.array_namespace(array)
        except TypeError:
            return None
    return _libraries.setdefault(type(array), Library(namespace_name(xp), xp))


def library_seen_for(kind: type) -> Library | None:
    """The library of a type of array that `library_of` has been given before. It runs none of that library's code."""
    return _libraries.get(kind)


def container_of(value: Any) -> str | None:
    """The module of an array that carries more than its values, such as labels; "numpy" for a subclass of its array."""
    if type(value) in _libraries or isinstance(value, int | float | np.memmap | None):
        return None
    if isinstance(value, np.ndarray):
        return "numpy"
    return next((module for module, names in _CONTAINERS.items() if _is_one_of(value, module, names)), None)


def is_array_like(value: Any) -> bool:
    """Whether a value offers NumPy its data, by one of NumPy's protocols or as a buffer. This reads none of it."""
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return True
    if hasattr(value, "__array_interface__") or hasattr(value, "__array_struct__"):
        return not isinstance(value, type)
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return not isinstance(value, bytes)  # which NumPy takes for text


def is_array_source(value: Any) -> bool:
    """Whether it offers NumPy its data, and is neither an array nor a container that a result could come back as."""
    return not container_of(value) and library_of(value) is None and is_array_like(value)


def is_stack(items: Any) -> bool:
    """Whether a nested list holds nothing but arrays or images. It then has a type of its own, as `np.stack` gives."""
    for item in items:
        is_number = isinstance(item, int | float | np.generic)
        if is_number or not (is_stack(item) if isinstance(item, list | tuple) else is_array_like(item)):
            return False
    return bool(items)


def is_table(kind: type) -> bool:
    tables = {"pandas": ("DataFrame",), "polars": ("DataFrame",), "pyarrow": ("RecordBatch", "Table")}
    return any(base.__name__ in tables.get(base.__module__.partition(".")[0], ()) for base in kind.__mro__)


def is_masked(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def _is_one_of(value: Any, module: str, names: tuple[str, ...]) -> bool:
    """It imports nothing: there is no instance of a class that the user has not loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple([getattr(loaded, name, ()) for name in names]))


def has_own_arithmetic(value: Any) -> bool:
    """Whether a subclass of NumPy's array gives operations a meaning of its own, as one with units does."""
    return isinstance(value, np.ndarray) and type(value).__array_ufunc__ is not np.ndarray.__array_ufunc__


def torch_forbids_writing(tensor: Any) -> bool:
    """An inference tensor has no version counter, so autograd could not notice a write outside inference mode."""
    return bool(tensor.is_inference()) and not sys.modules["torch"].is_inference_mode_enabled()


def device_of(array: Any) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        return None
    import array_api_compat

    return array_api_compat.device(array)


def has_type(library: Library, array: Any, type: str) -> bool:
    """For the standard's types. JAX, for one, leaves out the 64-bit ones unless asked."""
    unlisted = (library.name, type) == ("torch", "uint64")  # torch stores it, but has few functions for it
    if library is NUMPY or unlisted or not hasattr(library.xp, "__array_namespace_info__"):
        return hasattr(library.xp, type)
    return type in library.xp.__array_namespace_info__().dtypes(device=device_of(array))


def has_small_type(library: Library, type: str) -> bool:
    """A library whose dtypes are NumPy's takes those of ml_dtypes. torch names 4-bit types, but cannot read them."""
    if library.name == "torch" and type.endswith("int4"):
        return False
    return hasattr(library.xp, type) or library.xp.float32 is np.float32


def refuse_palette(name: str, value: Any) -> None:
    """NumPy reads such an image as its indices, which would pass for grey levels."""
    if hasattr(type(value), "getpalette") and value.mode in ("P", "PA"):
        raise TypeError(f'{name} is a palette image; pass x.convert("RGB"), or np.asarray(x) for the indices')


def foreign_item(nested: Any) -> str | None:
    """The type of an array in a nested list that may have a mask, labels or a gradient, which `np.asarray` drops."""
    for _ in range(64):  # no array has more axes
        kinds = set(map(type, nested))
        for kind in kinds - {np.ndarray, np.memmap}:
            if hasattr(kind, "shape") and not issubclass(kind, np.generic):
                return kind.__name__
            if hasattr(kind, "null_count") and any(getattr(item, "null_count", 0) for item in nested):
                return kind.__name__  # one of Arrow's
            for item in nested if hasattr(kind, "getpalette") else ():
                refuse_palette("an item of a list", item)
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        nested = [item for row in nested if isinstance(row, list | tuple) for item in row]
    return None
