"""The peers' own forms of the approximated functions, from NumPy arrays to NumPy arrays."""

from contextlib import suppress
from functools import partial
from importlib import metadata

import numpy as np

from benchmarks import peers
from benchmarks.peers import expressions
from reference.catalog import UNARY
from reference.spellings import OWN_FUNCTIONS, SPELLINGS

ONNX_OPSET = 24  # the first with Swish


def own_spellings(peer):
    """{function name: text} for each approximated function that `peer`, a field of `Spelling`, has as one call on x.

    A formula of several calls is left out: its error would be that of our spelling, and not the peer's.
    """
    found = {}
    for function in UNARY:
        spelling = SPELLINGS[function.name]
        text = OWN_FUNCTIONS.get((peer, function.name), getattr(spelling, peer) or spelling.formula)
        text = text.format(**function.keywords)
        if text and function.bound.ulp > 0.5 and expressions.parse(text).arguments == ["x"]:
            found[function.name] = text
    return found


def _functions(peer, namespace):
    return {name: expressions.as_function(text, ["x"], namespace) for name, text in own_spellings(peer).items()}


def _actkit():
    return {function.name: partial(function.kernel, **function.keywords) for function in UNARY}


def _scipy():
    return _functions("numpy", peers.numpy_names())


def _torch():
    import torch
    from torch.nn import functional

    table = _functions("torch", vars(torch) | vars(functional) | {"log_sigmoid": functional.logsigmoid})
    return {name: lambda x, f=f: f(torch.from_numpy(x)).numpy() for name, f in table.items()}


def _jax():
    import jax
    from jax.scipy import special

    table = _functions("jax", vars(special) | vars(jax.nn) | vars(jax.numpy))
    return {name: lambda x, f=f: np.asarray(jax.jit(f)(x)) for name, f in table.items()}


def _onnxruntime():
    import onnx  # noqa: F401 - `as_onnx` needs it, and a missing peer must show here, where it is skipped

    onnxruntime = peers.load_onnxruntime()

    def run(text, x):
        model = expressions.as_onnx(text, {"x": x}, x.dtype, {}, ONNX_OPSET)
        return onnxruntime.InferenceSession(model).run(None, {"x": x})[0]

    return {name: partial(run, text) for name, text in own_spellings("onnx").items()}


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
