"""ONNX's element types: the codes that attributes name them by, and the inputs that results take them from."""

import numpy as np

from actkit.functions.define import Array, xp
from actkit.ir import types
from actkit.ir.types import DType

# The values of `TensorProto.DataType`. In an attribute, 0 means that it is not set.
FLOAT_CODES = {1: types.float32, 10: types.float16, 11: types.float64, 16: types.bfloat16}
QUANTIZED_CODES = {2: types.uint8, 3: types.int8, 4: types.uint16, 5: types.int16}
QUANTIZED_CODES |= {17: DType.float8_e4m3fn, 19: DType.float8_e5m2, 21: DType.uint4, 22: DType.int4}


def type_named_by(attribute: str, code: int, implemented: dict[int, DType]) -> DType:
    if code not in implemented:
        choices = ", ".join(f"{each} ({name})" for each, name in implemented.items())
        raise ValueError(f"{attribute} is {code!r}, which is not implemented; pass one of {choices}")
    return implemented[code]


def type_of(value: Array) -> DType | None:
    """That of an array or a NumPy scalar. Python's numbers and lists have none."""
    origin = "" if value.typed else value.owner.origin_of(value.node)
    if origin == "number":
        given = value.owner.specialize(value.node, "class")
        return types.of(given) if issubclass(given, np.generic) else None
    return None if origin == "list" or (value.scalar and not value.typed) else types.of(value.dtype)


def float_result(y: Array, type: DType | None) -> Array:
    """y in the type that ONNX gives it, unless the call's `dtype=` or `out` names one. It is rounded only once."""
    return y.astype(type) if type in types.FLOATS and not xp.requested_type() else y
