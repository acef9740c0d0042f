"""Once released, a public name cannot go. Adding one is a decision, so it is listed here too."""

import inspect
import pydoc

import pytest

import actkit
from tests.interop.common import run_python

KERNELS = """
    abs add celu clamp clamp_max clamp_min clip divide elu erf exp expm1 fast_tanh geglu gelu hardshrink hardsigmoid
    hardswish hardtanh isinf isnan l2_normalize layer_norm leaky_relu log log1p log_sigmoid log_softmax logit maximum
    minimum mish mul multiply nan_to_num neg negative normalize prelu quick_gelu relu relu6 rms_norm selu sigmoid sign
    silu softmax softplus softshrink softsign sqrt sub subtract swiglu tanh threshold
    dequantize logsumexp minmax moments quantize standardize
"""
OTHERS = """
    Backend Call Kernel TraceError TraceWarning backend_for fuse get_num_threads image kernel onnx register_backend
    set_num_threads use_backend vjp
"""


def members(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_the_public_names():
    assert sorted(actkit.__all__) == sorted(KERNELS.split() + OTHERS.split())
    assert {name for name in members(actkit) if not inspect.ismodule(getattr(actkit, name))} < set(actkit.__all__)
    assert actkit.onnx.__all__ == ["OPERATORS", "lookup"]
    assert actkit.image.__all__ == ["batch", "resize"]
    assert "torch" not in actkit.__all__  # `from actkit import *` must neither import torch nor hide it
    assert "sklearn" not in actkit.__all__
    assert members(actkit.Call) == {
        "apply",
        "dtypes",
        "evaluate",
        "inputs",
        "name",
        "out",
        "shape",
        "shapes",
        "whole_axes",
    }
    assert members(actkit.relu) == {"explain"}


def test_help_describes_a_kernel():
    assert "explain" in pydoc.plain(pydoc.render_doc(actkit.Kernel))


def test_each_kernel_shows_its_own_signature_and_the_call_keywords():
    for name in KERNELS.split():
        kernel = getattr(actkit, name)
        assert isinstance(kernel, actkit.Kernel) and kernel.__doc__
        assert list(inspect.signature(kernel).parameters)[-5:] == ["out", "inplace", "dtype", "order", "precision"]
    assert inspect.signature(actkit.elu).parameters["alpha"].default == 1


@pytest.mark.slow
def test_no_library_is_imported_that_the_user_has_not(tmp_path):
    program = """
        import sys, numpy as np, actkit

        assert "llvmlite" not in sys.modules
        actkit.softmax(np.ones((2, 2), np.float16))
        actkit.relu([1.0], out=np.ones(1).view(np.recarray))
        others = "torch jax dask cupy pandas xarray scipy ml_dtypes array_api_compat numpy.ma multiprocessing".split()
        print([name for name in others if name in sys.modules])
    """
    assert run_python(tmp_path, program) == "[]"
