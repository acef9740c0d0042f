"""How the peers spell each function of the catalog. Braces take the row's keywords."""

import math
from typing import NamedTuple


class Spelling(NamedTuple):
    """Every peer but JAX tries both its own function and the formula, and enters with the faster."""

    formula: str  # in NumPy's names, as users write it; numexpr and numba run it too
    torch: str = ""
    jax: str = ""
    onnx: str = ""
    numpy: str = ""  # a second form in NumPy or SciPy


SOFTPLUS = "maximum(x, 0) + log1p(exp(-abs(x)))"
GELU = f"(erf(x * {math.sqrt(0.5)}) + 1) * 0.5 * x"
TANH_SCALE = math.sqrt(2 / math.pi)
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
ELU = Spelling("maximum(x, 0) + expm1(minimum(x, 0))", "elu(x)", "elu(x)", "Elu(x)")

SPELLINGS = {
    "relu": Spelling("maximum(x, 0)", "clamp_min(x, 0)", "relu(x)", "Relu(x)", "clip(x, 0, 1e999)"),
    "abs": Spelling("abs(x)"),
    "negative": Spelling("-x"),
    "sign": Spelling("sign(x)"),
    "clip": Spelling("clip(x, {min}, {max})", "clamp(x, {min}, {max})"),
    "clamp_min": Spelling("maximum(x, {min})", "clamp_min(x, {min})", numpy="clip(x, {min}, 1e999)"),
    "clamp_max": Spelling("minimum(x, {max})", "clamp_max(x, {max})", numpy="clip(x, -1e999, {max})"),
    "isnan": Spelling("isnan(x)", "ne(x, x)"),
    "isinf": Spelling("isinf(x)"),
    "sqrt": Spelling("sqrt(x)"),
    "exp": Spelling("exp(x)"),
    "sigmoid": Spelling("1 / (1 + exp(-x))", "sigmoid(x)", "sigmoid(x)", "Sigmoid(x)", "expit(x)"),
    "tanh": Spelling("tanh(x)"),
    "fast_tanh": Spelling("clip((x * x + 27) * x / (x * x * 9 + 27), -1, 1)"),
    "fast_tanh_bare": Spelling("(x * x + 27) * x / (x * x * 9 + 27)"),
    "hardswish": Spelling(f"clip(x + 3, 0, 6) * x * {1 / 6}", "hardswish(x)", "hard_swish(x)", "HardSwish(x)"),
    "relu6": Spelling("clip(x, 0, 6)", "clamp(x, 0, 6)", "relu6(x)"),
    "hardtanh": Spelling("clip(x, -1, 1)", "hardtanh(x)", "hard_tanh(x)"),
    "threshold": Spelling(
        "(x > {threshold}) * x + ({threshold} >= x) * {value}",
        "threshold(x, {threshold}, {value})",
        "where(x > {threshold}, x, {value})",
        "Where(x > {threshold}, x, {value})",
    ),
    "hardshrink": Spelling("(abs(x) > 0.5) * x", "hardshrink(x)", "where(abs(x) > 0.5, x, 0)", "Shrink(x)"),
    "leaky_relu": Spelling("maximum(x * 0.01, x)", "leaky_relu(x)", "leaky_relu(x)", "LeakyRelu(x)"),
    "prelu": Spelling(
        "maximum(x, 0) + minimum(x, 0) * {weight}",
        "leaky_relu(x, {weight})",
        "leaky_relu(x, {weight})",
        "PRelu(x, {weight})",
    ),
    "softshrink": Spelling("x - clip(x, -0.5, 0.5)", "softshrink(x)", onnx="Shrink(x, bias=0.5)"),
    "softsign": Spelling("x / (abs(x) + 1)", jax="soft_sign(x)", onnx="Softsign(x)"),
    "hardsigmoid": Spelling(
        f"clip(x * {1 / 6} + 0.5, 0, 1)", "hardsigmoid(x)", "hard_sigmoid(x)", f"HardSigmoid(x, alpha={1 / 6})"
    ),
    "log": Spelling("log(x)"),
    "log1p": Spelling("log1p(x)"),
    "expm1": Spelling("expm1(x)"),
    "erf": Spelling("erf(x)"),
    "logit": Spelling("log(x / (1 - x))", "logit(x)", "logit(x)", numpy="logit(x)"),
    "elu": ELU,
    "celu": ELU._replace(jax="celu(x)", onnx="Celu(x)"),
    "selu": Spelling(
        f"(maximum(x, 0) + expm1(minimum(x, 0)) * {SELU_ALPHA}) * {SELU_SCALE}",
        f"elu(x, {SELU_ALPHA}, {SELU_SCALE})",
        "selu(x)",
        "Selu(x)",
    ),
    "silu": Spelling("x / (1 + exp(-x))", "silu(x)", "silu(x)", "Sigmoid(x) * x", "expit(x) * x"),
    "softplus": Spelling(SOFTPLUS, "softplus(x)", "softplus(x)", "Softplus(x)", "logaddexp(x, 0)"),
    "log_sigmoid": Spelling(
        "minimum(x, 0) - log1p(exp(-abs(x)))", "log_sigmoid(x)", "log_sigmoid(x)", "-Softplus(-x)", "log_expit(x)"
    ),
    "mish": Spelling("tanh(log1p(exp(x))) * x", "mish(x)", "mish(x)", "Mish(x)"),
    "gelu": Spelling(GELU, "gelu(x)", "gelu(x, approximate=False)", "Gelu(x)", "ndtr(x) * x"),
    "gelu_tanh": Spelling(
        f"(tanh((x * x * {0.044715 * TANH_SCALE} + {TANH_SCALE}) * x) + 1) * 0.5 * x",
        "gelu(x, approximate='tanh')",
        "gelu(x, approximate=True)",
        "Gelu(x, approximate='tanh')",
    ),
    "quick_gelu": Spelling(
        "x / (1 + exp(x * -1.702))", "sigmoid(x * 1.702) * x", "sigmoid(x * 1.702) * x", "Sigmoid(x * 1.702) * x"
    ),
    "add": Spelling("x + y"),
    "subtract": Spelling("x - y"),
    "multiply": Spelling("x * y"),
    "divide": Spelling("x / y"),
    "minimum": Spelling("minimum(x, y)"),
    "maximum": Spelling("maximum(x, y)"),
    "swiglu": Spelling("x / (1 + exp(-x)) * y", "silu(x) * y", "silu(x) * y", "Sigmoid(x) * x * y"),
    "geglu": Spelling(f"{GELU} * y", "gelu(x) * y", "gelu(x, approximate=False) * y", "Gelu(x) * y"),
}

# The accuracy sweep compares the function that a peer itself offers under each name. It differs from the benchmark's
# spelling only in these cases, by (field of `Spelling`, function). An empty text means that the peer has none.
OWN_FUNCTIONS = {
    # The benchmark needs `out=`, which these lack.
    ("torch", "softsign"): "softsign(x)",
    ("torch", "celu"): "celu(x)",
    ("torch", "selu"): "selu(x)",
    ("onnx", "silu"): "Swish(x)",  # new in opset 24
    # The benchmark writes these out with Log and Exp.
    ("onnx", "log1p"): "",
    ("onnx", "expm1"): "",
}
