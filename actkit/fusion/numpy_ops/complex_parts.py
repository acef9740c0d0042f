"""Record the real functions of a complex NumPy array, as ops on the views of its parts. It is never deferred."""

from collections.abc import Callable
from math import pi
from operator import mul
from typing import Any

import numpy as np

from actkit.fusion.lazy.metadata import Unfused, address_of
from actkit.fusion.numpy_ops.elementwise import call_ufunc, operate


def _is_complex(x: Any) -> bool:
    return type(x) in (np.ndarray, np.complex64, np.complex128) and x.dtype.kind == "c"


def absolute(of_real: Callable[..., Any], function: Any, /, *args: Any, **keywords: Any) -> Any:
    """`of_real` is the handler for other arrays."""
    if len(args) == 1 and not keywords and _is_complex(z := args[0]):
        return call_ufunc(np.hypot, _magnitude, z.real, z.imag)
    return of_real(function, *args, **keywords)


def _magnitude(real: Any, imag: Any) -> Any:
    """NumPy's `abs`, whose last bits are not those of its `hypot`."""
    are_arrays = type(real) is type(imag) is np.ndarray
    if are_arrays and real.strides == imag.strides and address_of(imag) == address_of(real) + real.itemsize:
        pairs = np.lib.stride_tricks.as_strided(real, (*real.shape, 2), (*real.strides, real.itemsize))
        return abs(pairs.view(np.result_type(real, 1j))[..., 0])
    z = np.asarray(real + 0j)
    z.imag = imag
    return abs(z)


vars(_magnitude)["ufunc"] = np.absolute  # whose loop it runs


def angle(function: Any, z: Any, deg: Any = False) -> Any:
    if not _is_complex(z) or type(deg) is not bool:
        raise Unfused("only the angle of a complex array is fused")
    radians = call_ufunc(np.arctan2, np.arctan2, z.imag, z.real)
    return radians if not deg else operate(mul, radians, 180 / pi)


def imag(function: Any, z: Any, /) -> Any:
    if not _is_complex(z):
        raise Unfused("it makes a new array of zeros")
    return function(z)
