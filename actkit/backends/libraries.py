"""Which library an array belongs to. NumPy's arrays are known without importing array-api-compat, which is slow."""

from typing import Any, NamedTuple

import numpy as np

from actkit.backends.lock import LOCK


class Library(NamedTuple):
    name: str  # of its namespace, such as "jax.numpy"
    xp: Any


NUMPY = Library("numpy", np)
_libraries: dict[type, Library] = {np.ndarray: NUMPY}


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


def device_of(array: Any) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        return None
    import array_api_compat

    return array_api_compat.device(array)


def has_type(library: Library, array: Any, type: str) -> bool:
    """For the standard's types. JAX, for one, leaves out the 64-bit ones unless asked."""
    if library is NUMPY or not hasattr(library.xp, "__array_namespace_info__"):
        return hasattr(library.xp, type)
    return type in library.xp.__array_namespace_info__().dtypes(device=device_of(array))
