"""The peers' own forms of the approximated functions, from NumPy arrays to NumPy arrays."""

from contextlib import suppress
from functools import partial
from importlib import metadata

import numpy as np

from reference.catalog import UNARY

ELEMENTARY = ("exp", "tanh", "log", "log1p", "expm1")


def _named(module, *same, **renamed):
    return {ours: getattr(module, theirs) for ours, theirs in (dict(zip(same, same)) | renamed).items()}


def _actkit():
    return {function.name: partial(function.kernel, **function.keywords) for function in UNARY}


def _scipy():
    from scipy import special

    return _named(np, *ELEMENTARY) | _named(special, "erf", "logit", sigmoid="expit", log_sigmoid="log_expit")


def _torch():
    import torch
    from torch.nn import functional

    table = _named(torch, *ELEMENTARY, "sigmoid", "erf", "logit")
    table |= _named(functional, "hardswish", "hardsigmoid", "leaky_relu", "softshrink", "softsign", "elu", "celu")
    table |= _named(functional, "selu", "silu", "softplus", "mish", "gelu", log_sigmoid="logsigmoid")
    table["gelu_tanh"] = partial(functional.gelu, approximate="tanh")
    return {name: lambda x, f=f: f(torch.from_numpy(x)).numpy() for name, f in table.items()}


def _jax():
    import jax
    from jax.scipy import special

    table = _named(jax.numpy, *ELEMENTARY) | _named(special, "erf", "logit")
    table |= _named(jax.nn, "sigmoid", "leaky_relu", "elu", "celu", "selu", "silu", "softplus", "log_sigmoid", "mish")
    table |= _named(jax.nn, hardswish="hard_swish", hardsigmoid="hard_sigmoid", softsign="soft_sign", gelu_tanh="gelu")
    table["gelu"] = partial(jax.nn.gelu, approximate=False)
    return {name: lambda x, f=f: np.asarray(jax.jit(f)(x)) for name, f in table.items()}


def _onnxruntime():
    import onnxruntime
    from onnx import TensorProto, helper

    def run(op_type, x, **attributes):
        ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])] for name in "xy")
        graph = helper.make_graph([helper.make_node(op_type, ["x"], ["y"], **attributes)], op_type, *ends)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=10)
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]

    same = "Exp Tanh Log Sigmoid Erf HardSwish Softsign Elu Celu Selu Softplus Mish Gelu"
    return {op_type.lower(): partial(run, op_type) for op_type in same.split()} | {
        "leaky_relu": partial(run, "LeakyRelu"),
        "softshrink": partial(run, "Shrink", bias=0.5),
        "hardsigmoid": partial(run, "HardSigmoid", alpha=1 / 6),
        "silu": partial(run, "Swish"),
        "gelu_tanh": partial(run, "Gelu", approximate="tanh"),
    }


def libraries():
    """{label with version: {function name: callable}} for actkit and each peer that is installed."""
    found = {"actkit": _actkit()}
    with suppress(ImportError):
        found[f"NumPy {np.__version__}, SciPy {metadata.version('scipy')}"] = _scipy()
    for label, package, load in (
        ("torch", "torch", _torch),
        ("JAX", "jax", _jax),
        ("ONNX Runtime", "onnxruntime", _onnxruntime),
    ):
        with suppress(ImportError):
            found[f"{label} {metadata.version(package).partition('+')[0]}"] = load()
    return found
