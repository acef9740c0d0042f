"""The calls by which the GPU's kernels are judged. Each builds NumPy inputs of any size, and runs on any library.

case = BY_NAME["softmax/768/float16"]
inputs = case.arrays(1 << 20)
on_cpu, on_gpu = case.call(*inputs), case.call(*map(cupy.asarray, inputs))
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import actkit
from benchmarks import data
from reference.catalog import FUNCTIONS

TYPES = ("float32", "float16", "bfloat16")
ROW_LENGTHS = (10, 768, 4096, 50257)  # classes, two models' widths, and GPT-2's vocabulary
FEWEST_ROWS = 160  # more than an H100 has multiprocessors
WIDTH = 4096  # of the arrays that have a parameter for each column
IMAGE = (224, 224, 3)
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "divisor": 255}
ORDINARY, WEIGHTS, BYTES = (-4.0, 4.0), (0.5, 1.5), (0, 256)


@dataclass(frozen=True)
class Input:
    shape: Callable  # from the number of elements that is asked for
    domain: tuple = ORDINARY
    dtype: str = ""  # the case's, unless it is given


@dataclass(frozen=True)
class Case:
    kind: str  # "function", "chain", "image", "transpose" or "rows"
    function: str
    dtype: str
    call: Callable
    inputs: tuple[Input, ...]
    length: int = 0  # of a row, for a row function

    @property
    def name(self):
        return "/".join(str(part) for part in (self.function, self.length, self.dtype) if part)

    def arrays(self, elements):
        """C-ordered and seeded. The largest has about that many elements, in whole rows or images."""
        return [
            data.uniform(each.shape(elements), *each.domain, data.dtype_named(each.dtype or self.dtype), seed)
            for seed, each in enumerate(self.inputs)
        ]


def _flat(domain=ORDINARY, dtype=""):
    return Input(lambda elements: (elements,), domain, dtype)


def _rows(length, fewest=1):
    return Input(lambda elements: (max(fewest, elements // length), length))


def _parameter(length):
    return Input(lambda _: (length,), WEIGHTS)


def _square(elements):
    side = 64 * max(1, math.isqrt(elements) // 64)  # so that rows are aligned, as a real matrix's usually are
    return side, side


@actkit.kernel
def bias_gelu(x, bias):
    return actkit.gelu(x + bias)


def _normalize(x, mean, std):
    return actkit.normalize(x, mean=mean, std=std)


def _to_planes(images, dtype):
    return actkit.normalize(images.transpose(0, 3, 1, 2), axis=1, order="C", dtype=dtype, **IMAGENET)


def _layer_norm(x, weight, bias):
    return actkit.layer_norm(x, weight=weight, bias=bias)


def _rms_norm(x, weight):
    return actkit.rms_norm(x, weight=weight)


def _elementwise_cases(type):
    dtype, column = data.dtype_named(type), _parameter(WIDTH)
    for function in FUNCTIONS:
        inputs = (_flat(function.domain),) * function.arity
        yield Case("function", function.name, type, partial(function.kernel, **function.keywords), inputs)
    yield Case("function", "normalize", type, _normalize, (_rows(WIDTH), column, column))
    yield Case("function", "nan_to_num", type, actkit.nan_to_num, (_flat(),))
    yield Case("function", "quantize", type, partial(actkit.quantize, scale=0.03), (_flat(),))
    dequantize = partial(actkit.dequantize, scale=0.03, dtype=dtype)
    yield Case("function", "dequantize", type, dequantize, (_flat((-128, 128), "int8"),))
    yield Case("chain", "bias_gelu", type, bias_gelu, (_rows(WIDTH), column))

    images = Input(lambda elements: (max(2, elements // math.prod(IMAGE)), *IMAGE), BYTES, "uint8")
    yield Case("image", "image_hwc", type, partial(actkit.normalize, dtype=dtype, **IMAGENET), (images,))
    yield Case("image", "image_chw", type, partial(_to_planes, dtype=dtype), (images,))
    yield Case("transpose", "transpose", type, lambda x: actkit.relu(x.T, order="C"), (Input(_square),))


# name: the call, and how many parameters it takes beside the rows
_ROW_FUNCTIONS = {
    "softmax": (actkit.softmax, 0),
    "log_softmax": (actkit.log_softmax, 0),
    "logsumexp": (actkit.logsumexp, 0),
    "minmax": (partial(actkit.minmax, axis=-1), 0),
    "moments": (partial(actkit.moments, axis=-1), 0),
    "standardize": (actkit.standardize, 0),
    "layer_norm": (_layer_norm, 2),
    "rms_norm": (_rms_norm, 1),
    "l2_normalize": (actkit.l2_normalize, 0),
}


def _row_cases(type):
    for name, (call, parameters) in _ROW_FUNCTIONS.items():
        for length in ROW_LENGTHS:
            inputs = (_rows(length, FEWEST_ROWS), *[_parameter(length)] * parameters)
            yield Case("rows", name, type, call, inputs, length)


# A function's three types stand together.
CASES = tuple(case for cases in (_elementwise_cases, _row_cases) for same in zip(*map(cases, TYPES)) for case in same)
BY_NAME = {case.name: case for case in CASES}


def select(words):
    """The cases that the words name: all of them, if there are none.

    A word is a function, a kind, a row length or a type, or several of those joined by slashes. Words of one sort are
    alternatives, and those of different sorts narrow each other. A length leaves cases that have no rows alone, if they
    are named.
    """
    parts = {part for word in words for part in word.split("/")}
    functions = parts & {name for case in CASES for name in (case.function, case.kind)}
    lengths, types = parts & set(map(str, ROW_LENGTHS)), parts & set(TYPES)
    if unknown := parts - functions - lengths - types:
        raise ValueError(f"no case has the function, kind, row length or type {', '.join(sorted(unknown))}")
    return [
        case
        for case in CASES
        if (not functions or functions & {case.function, case.kind})
        and (not lengths or str(case.length) in lengths or (functions and not case.length))
        and (not types or case.dtype in types)
    ]
