"""How a formula is run with each library's own functions. A library with no dialect of its own gets the standard's."""

from collections.abc import Sequence
from typing import Any

from actkit.backends.array_api.lowering import Dialect, NumPyLike, kept
from actkit.support.imports import late_import
from actkit.support.libraries import device_of, namespace_name

_MODULES = {
    "torch": "actkit.interop.torch.lowering",
    "jax.numpy": "actkit.interop.jax.lowering",
}  # each imports its library
_WITHOUT_GRADIENTS = ("numpy", "cupy", "array_api_strict")


def dialect_for(xp: Any, arrays: Sequence[Any]) -> Dialect:
    """`arrays` are those of a call's that belong to the namespace, and are not NumPy's."""
    name = namespace_name(getattr(xp, "__name__", ""))
    if name in _MODULES:
        found: Dialect = late_import(_MODULES[name]).dialect_for(xp, arrays)
        return found
    return kept(NumPyLike if name in _WITHOUT_GRADIENTS else Dialect, xp, device_of(arrays[0]) if arrays else None)
