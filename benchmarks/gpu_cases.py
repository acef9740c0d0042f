"""The calls by which the GPU's kernels are judged. Each builds NumPy inputs, and runs on any library.

For example, `case.call(*map(cupy.asarray, case.arrays(1 << 20)))`, with `case = BY_NAME["softmax/768/float16"]`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.layers import LAYERS
from benchmarks.peers.expressions import as_function
from benchmarks.workloads.rows import Softmax
from reference.catalog import FUNCTIONS
from reference.spellings import GELU, SPELLINGS

TYPES = ("float32", "float16", "bfloat16")
ROW_LENGTHS = (10, 768, 4096, 50257)  # classes, two models' widths, and GPT-2's vocabulary
SMALLER_SIZES = (8, 512, 8192)  # in rows of 768: one sentence, a batch for inference, and one for training
WIDTH = 4096  # of the arrays that have a parameter for each column
IMAGE, PHOTOGRAPH = (224, 224, 3), (480, 640, 3)
IMAGENET = {"mean": data.IMAGENET_MEAN, "std": data.IMAGENET_STD, "divisor": 255}
ORDINARY, WEIGHTS, BYTES = (-4.0, 4.0), (0.5, 1.5), (0, 256)


@dataclass(frozen=True)
class Input:
    shape: Callable  # from the number of elements that is asked for
    domain: tuple = ORDINARY
    dtype: str = ""  # the case's, unless it is given


@dataclass(frozen=True)
class Case:
    kind: str  # one of KINDS
    function: str
    dtype: str
    call: Callable
    inputs: tuple[Input, ...]
    formula: str  # of x, y and z, in NumPy's names; "" if plain CuPy does not race
    in_torch: str = ""  # unless it is the same
    size: str = ""  # the length of the rows, or the whole shape if that is fixed

    @property
    def name(self):
        return "/".join(part for part in (self.function, self.size, self.dtype) if part)

    def arrays(self, elements):
        """C-ordered and seeded. The largest has about that many elements, in whole rows or images."""
        return [
            data.uniform(each.shape(elements), *each.domain, np.dtype(each.dtype or self.dtype), seed)
            for seed, each in enumerate(self.inputs)
        ]


def _flat(domain=ORDINARY, dtype=""):
    return Input(lambda elements: (elements,), domain, dtype)


def _rows(length):
    return Input(lambda elements: (max(1, elements // length), length))


def _fixed(kind, name, dtype, call, shape, parameters, formula, in_torch):
    """A case of one shape, with so many parameters that have an element for each column."""
    inputs = (Input(lambda _: shape), *[_parameter(shape[-1])] * parameters)
    texts = (text.format(n=shape[-1]) for text in (formula, in_torch))
    return Case(kind, name, dtype, call, inputs, *texts, "x".join(map(str, shape)))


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
    return actkit.normalize(images.swapaxes(1, 3).swapaxes(2, 3), axis=1, order="C", dtype=dtype, **IMAGENET)


_layer_norm, _rms_norm = LAYERS["layer_norm"].ours, LAYERS["rms_norm"].ours


def _elementwise_cases(type):
    dtype, column = np.dtype(type), _parameter(WIDTH)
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
            inputs = (_rows(length), *[_parameter(length)] * parameters)
            yield Case("rows", name, type, call, inputs, *(text.format(n=length) for text in texts), str(length))


def _along_axes():
    """Reductions along strided axes, of whole arrays, and of a few long rows."""
    total, likeliest = actkit.kernel(lambda x: x.sum(0)), actkit.kernel(lambda x: x.argmax(-1))
    whole_total, batch_moments = actkit.kernel(lambda x: x.sum()), partial(actkit.moments, axis=(0, 2, 3))
    vocabularies = [(1, 50257), (8, 50257), (32, 128256), (512, 50257)]
    for name, call, in_torch, shapes in [
        (
            "column_sum",
            total,
            "x.sum(0)",
            [(8192, 256), (8192, 768), (512, 768), (512, 4096), (32768, 2048), (1 << 22, 16)],
        ),
        ("column_minmax", partial(actkit.minmax, axis=0), "tuple(aminmax(x, dim=0))", [(8192, 64), (200_000, 40)]),
        ("column_softmax", partial(actkit.softmax, axis=0), "softmax(x, 0)", [(21, 1 << 21), (4096, 4096)]),
        ("column_standardize", partial(actkit.standardize, axis=0), _STANDARDIZED, [(200_000, 40)]),
        ("batch_moments", batch_moments, "var_mean(x, (0, 2, 3), correction=0)[::-1]", [(32, 64, 56, 56)]),
        ("whole_moments", actkit.moments, "var_mean(x, correction=0)[::-1]", [(512, 512), (8192, 8192)]),
        ("whole_sum", whole_total, "x.sum()", [(1024, 1024), (8192, 8192)]),
        ("softmax", actkit.softmax, "softmax(x, -1)", [(64, 4096), *vocabularies]),
        ("argmax", likeliest, "x.argmax(-1)", vocabularies[1:]),
    ]:
        for shape in shapes:
            for type in ("float32", "bfloat16"):
                yield _fixed("axes", name, type, call, shape, 0, "", in_torch)


_STANDARDIZED = "((x.float() - x.float().mean(0)) / x.float().std(0, correction=0)).to(x.dtype)"
_LAYERS = {  # name: the call, how many parameters it takes, and torch's spelling
    "relu": (actkit.relu, 0, "relu(x)"),
    "bias_gelu": (bias_gelu, 1, "gelu(x + y)"),
    "softmax": (actkit.softmax, 0, "softmax(x, -1)"),
    "layer_norm": (_layer_norm, 2, "layer_norm(x, ({n},), y, z)"),
}


def _layers():
    for name, (call, parameters, in_torch) in _LAYERS.items():
        for rows in SMALLER_SIZES:
            yield _fixed("sizes", name, "float32", call, (rows, 768), parameters, "", in_torch)
        for shape in [(8192, 768), (16384, WIDTH)]:
            yield _fixed("training", f"train_{name}", "float32", call, shape, parameters, "", in_torch)


def three_steps(x):
    return (x * 2 + 1) / 3


def _tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def _fused():
    functions = {"three_steps": three_steps, "tanh_gelu": _tanh_gelu, "plain_softmax": Softmax.formula}
    for name, function in functions.items():
        for rows in (1 << 6, 1 << 10, 1 << 12, 1 << 14, 1 << 15, 1 << 16):
            yield _fixed("fuse", name, "float32", actkit.fuse(function), (rows, 1024), 0, "", "")


def _fast(cases):
    """Some of these cases again with `precision="fast"`, beside the same peers."""
    for case in cases:
        if case.function in _ALSO_FAST and case.dtype == "float32" and case.size in ("", "768", "4096"):
            call = partial(_ALSO_FAST[case.function], precision="fast")
            yield replace(
                case,
                kind="fast",
                function=f"fast_{case.function}",
                call=call,
                formula="",
                in_torch=case.in_torch or case.formula,
            )


_ALSO_FAST = {
    name: getattr(actkit, name) for name in ("gelu", "silu", "sigmoid", "tanh", "mish", "softplus", "softmax")
}
_ALSO_FAST |= {"bias_gelu": bias_gelu, "standardize": actkit.standardize}


def _resizes():
    """From photographs to a model's input: a stack of one size, and a list of views of many sizes."""
    stack = Input(lambda elements: (max(1, elements // math.prod(PHOTOGRAPH)), *PHOTOGRAPH), BYTES, "uint8")
    resized = f"interpolate({{}}.permute(0, 3, 1, 2).float(), {IMAGE[:2]}, mode='bilinear', antialias=True)"
    normalized = "({} / 255 - imagenet_mean[:, None, None]) / imagenet_std[:, None, None]"
    batch = partial(actkit.image.batch, size=IMAGE[:2], **IMAGENET)
    in_torch = f"({normalized.format(resized.format('x'))}).contiguous()"
    yield Case("resize", "resize_batch", "float32", batch, (stack,), "", in_torch)

    def of_many_sizes(x):
        return batch([x[at, 9 * at :, 17 * at :] for at in range(16)])

    each = resized.format("x[at : at + 1, 9 * at :, 17 * at :]")
    in_torch = f"({normalized.format(f'cat([{each} for at in {tuple(range(16))}])')}).contiguous()"
    yield Case(
        "resize",
        "resize_list",
        "float32",
        of_many_sizes,
        (Input(lambda _: (16, *PHOTOGRAPH), BYTES, "uint8"),),
        "",
        in_torch,
    )


# A run may be cut short. So it starts with a few cases of every kind, and goes on by type and then by kind.
KINDS = ("chain", "image", "resize", "transpose", "sizes", "axes", "fast", "training", "fuse", "rows", "function")
FIRST = (
    *("bias_gelu/float32", "bias_gelu/bfloat16", "pixels/float32", "image_chw/float32", "image_chw/float16"),
    *("softmax/768/float32", "softmax/50257/bfloat16", "layer_norm/768/float32", "layer_norm/4096/bfloat16"),
    *("rms_norm/4096/bfloat16", "relu/float32", "gelu/float32", "gelu/bfloat16", "fast_gelu/float32"),
    *("resize_batch/float32", "resize_list/float32", "transpose/float32", "softmax/10/float32"),
    *("relu/8x768/float32", "bias_gelu/512x768/float32", "layer_norm/512x768/float32", "softmax/8x50257/float32"),
    *("softmax/64x4096/float32", "column_sum/8192x768/float32", "column_sum/512x768/float32"),
    *("batch_moments/32x64x56x56/float32", "whole_moments/512x512/float32", "train_layer_norm/8192x768/float32"),
    *("three_steps/16384x1024/float32", "three_steps/32768x1024/float32"),
)
_LARGE = [case for cases in (_elementwise_cases, _row_cases) for type in TYPES for case in cases(type)]
CASES = sorted(
    [*_LARGE, *_fast(_LARGE), *_user_chains(), *_resizes(), *_along_axes(), *_layers(), *_fused()],
    key=lambda case: (
        (0, FIRST.index(case.name)) if case.name in FIRST else (1 + TYPES.index(case.dtype), KINDS.index(case.kind))
    ),
)
BY_NAME = {case.name: case for case in CASES}


def select(words):
    """The cases that the words name: all of them, if there are none.

    A word is a function, a kind, a size or a type, or several of those joined by slashes. Words of one sort are
    alternatives, and those of different sorts narrow each other.
    """
    parts, chosen = {part for word in words for part in word.split("/")}, CASES
    for names_of in (lambda case: {case.function, case.kind}, lambda case: {case.size}, lambda case: {case.dtype}):
        if named := parts & {name for case in CASES for name in names_of(case)}:
            parts, chosen = parts - named, [case for case in chosen if named & names_of(case)]
    if parts:
        raise ValueError(f"no case has the function, kind, size or type {', '.join(sorted(parts))}")
    if not chosen:
        raise ValueError(f"no case fits all of {', '.join(words)}")
    return chosen
