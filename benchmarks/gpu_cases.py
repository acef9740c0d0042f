"""The calls by which the GPU's kernels are judged. Each builds NumPy inputs of any size, and runs on any library.

For example, `case.call(*map(cupy.asarray, case.arrays(1 << 20)))`, with `case = BY_NAME["softmax/768/float16"]`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.expressions import as_function
from reference.catalog import FUNCTIONS
from reference.spellings import GELU, SPELLINGS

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
    formula: str  # of x, y and z, in NumPy's names; "" if plain CuPy does not race
    in_torch: str = ""  # unless it is the same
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
        texts = [text.format(**function.keywords) for text in SPELLINGS[function.name][:2]]
        texts[1] = f"{function.name}(x)" if function.name in ("softsign", "celu", "selu") else texts[1]
        yield Case("function", function.name, type, partial(function.kernel, **function.keywords), inputs, *texts)
    yield Case("function", "normalize", type, _normalize, (_rows(WIDTH), column, column), "(x - y) / z")
    yield Case("function", "nan_to_num", type, actkit.nan_to_num, (_flat(),), "nan_to_num(x)")
    in_torch = "clamp(round(x.float() / 0.03), -128, 127).char()"
    yield Case("function", "quantize", type, partial(actkit.quantize, scale=0.03), (_flat(),), "", in_torch)
    dequantize = partial(actkit.dequantize, scale=0.03, dtype=dtype)
    yield Case("function", "dequantize", type, dequantize, (_flat((-128, 128), "int8"),), "", f"x.to({type}) * 0.03")
    yield Case(
        "chain", "bias_gelu", type, bias_gelu, (_rows(WIDTH), column), GELU.replace("x", "(x + y)"), "gelu(x + y)"
    )

    images = Input(lambda elements: (max(2, elements // math.prod(IMAGE)), *IMAGE), BYTES, "uint8")
    in_torch = f"((x / 255 - imagenet_mean) / imagenet_std).to({type})"
    yield Case("image", "image_hwc", type, partial(actkit.normalize, dtype=dtype, **IMAGENET), (images,), "", in_torch)
    in_torch += ".permute(0, 3, 1, 2).contiguous()"
    yield Case("image", "image_chw", type, partial(_to_planes, dtype=dtype), (images,), "", in_torch)
    transposed = "", "relu(x.T).contiguous()"
    yield Case("transpose", "transpose", type, lambda x: actkit.relu(x.T, order="C"), (Input(_square),), *transposed)


def _user_chains():
    """Formulas as users write them. `single` converts to float32."""
    pixels, channels = Input(lambda elements: (elements // 3, 3), BYTES, "uint8"), _parameter(3)
    mask = Input(lambda elements: (max(1, elements // WIDTH), 1), (0, 8), "uint8")
    for name, inputs, formula, in_torch in [
        ("pixels", (pixels, channels, channels), "(single(x) / 255 - y) / z", ""),
        ("ct_window", (_flat((0, 2000), "int16"),), "(clip(single(x) - 1024, -160, 240) + 160) / 400", ""),
        ("splade", (_rows(WIDTH), mask), "log1p(maximum(x, 0)) * (y > 0)", "log1p(relu(x)) * (y > 0)"),
    ]:
        plain = as_function(formula, "xyz"[: len(inputs)], vars(np) | {"single": lambda x: x})
        yield Case("chain", name, "float32", actkit.kernel(plain), inputs, formula, in_torch)


# name: the call, how many parameters it takes beside the rows, and its spellings, for rows of length n
_ROW_FUNCTIONS = {
    "softmax": (
        actkit.softmax,
        0,
        "(e := exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)",
        "softmax(x, -1)",
    ),
    "log_softmax": (actkit.log_softmax, 0, "", "log_softmax(x, -1)"),
    "logsumexp": (actkit.logsumexp, 0, "", "logsumexp(x, -1)"),
    "minmax": (partial(actkit.minmax, axis=-1), 0, "", "tuple(aminmax(x, dim=-1))"),
    "moments": (partial(actkit.moments, axis=-1), 0, "", "var_mean(x, -1, correction=0)[::-1]"),
    "standardize": (actkit.standardize, 0, "", "layer_norm(x, ({n},), eps=0.0)"),
    "layer_norm": (_layer_norm, 2, "", "layer_norm(x, ({n},), y, z)"),
    "rms_norm": (_rms_norm, 1, "x / sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * y", "rms_norm(x, ({n},), y, 1e-6)"),
    "l2_normalize": (actkit.l2_normalize, 0, "", "normalize(x, dim=-1)"),
}


def _row_cases(type):
    for name, (call, parameters, *texts) in _ROW_FUNCTIONS.items():
        for length in ROW_LENGTHS:
            inputs = (_rows(length, FEWEST_ROWS), *[_parameter(length)] * parameters)
            yield Case("rows", name, type, call, inputs, *(text.format(n=length) for text in texts), length)


# A function's three types stand together.
CASES = tuple(case for cases in (_elementwise_cases, _row_cases) for same in zip(*map(cases, TYPES)) for case in same)
CASES += tuple(_user_chains())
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
