"""Read PIL images in place. `np.asarray` copies an RGB image twice, which takes longer than resizing it."""

import ctypes
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def as_rgb(name: str, value: Any) -> Any:
    """A PIL image decoded and in RGB, and anything else as it is."""
    if not _is_image(value):
        return value
    try:
        value.load()
        rgb = value if value.mode == "RGB" else value.convert("RGB")
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as RGB: {error}") from error
    if value.mode[0] in "IF" and not np.array_equal(rgb.getchannel(0), value):  # Pillow clips them, mostly to white
        raise ValueError(f"{name} has mode {value.mode} and values that RGB cannot hold; pass np.asarray of it")
    return rgb


def as_view(value: Any) -> Any:
    """An RGB image's own memory, if Pillow lends it through Arrow's C interface, and else the value as it is."""
    if not (_is_image(value) and value.mode == "RGB" and hasattr(value, "__arrow_c_array__")):
        return value
    value.load()
    # Arrow's arrays have no gaps between rows, but those of an image on another object's memory may.
    if min(value.size) and not value.readonly and sys.modules["PIL.Image"].core.get_alignment() == 1:
        with suppress(ValueError):  # a large image lies in several blocks
            _, capsule = value.__arrow_c_array__()
            address = _capsule_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"arrow_array")
            word = ctypes.sizeof(ctypes.c_void_p)
            for offset in (40 + word, 0, 40, word):  # to children[0]->buffers[1], past five 64-bit fields
                address = ctypes.c_void_p.from_address(address + offset).value
            layout = {"shape": (value.height, value.width, 3), "strides": (4 * value.width, 4, 1)}
            interface = {**layout, "data": (address, True), "typestr": "|u1", "version": 3}
            return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule))
    return value


def _is_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))
