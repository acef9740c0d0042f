"""Kernels of each kind meet the predicted target, and the prediction notices kernels that do not."""

import numpy as np
import pytest

from benchmarks import gpu_cases
from benchmarks.prediction import machine_code, report
from benchmarks.prediction.predict import WrongResult, predict

ELEMENTS = 1 << 20
CHECKED = [
    *("tanh/float32", "logit/bfloat16", "bias_gelu/bfloat16", "quantize/float16", "transpose/float16"),
    *("image_hwc/float16", "image_chw/float32", "logsumexp/10/bfloat16", "layer_norm/10/float16"),
    *("softmax/768/bfloat16", "layer_norm/4096/bfloat16", "softmax/50257/float16", "standardize/50257/float32"),
]


@pytest.fixture(autouse=True)
def _needs_the_tools(watch):
    if not machine_code.nvdisasm():
        pytest.skip(machine_code.NO_NVDISASM)


@pytest.mark.parametrize("name", CHECKED)
def test_the_target_is_met(cupy, name):
    case = gpu_cases.BY_NAME[name]
    inputs = case.arrays(ELEMENTS)
    prediction = predict(cupy, case.call, inputs, case.call(*inputs))
    assert report.misses(prediction) == []
    assert prediction.registers <= 64, "at least half of a multiprocessor's threads must fit"


def predicted(cupy, body, true):
    x = np.arange(1 << 16, dtype=np.float32)
    source = (
        f'extern "C" __global__ void trial(float* x, float* y) {{ int i = blockIdx.x * 256 + threadIdx.x; {body} }}'
    )

    def call(x):
        y = cupy.empty_like(x)
        cupy.RawKernel(source, "trial")((256,), (256,), (x, y))
        return y

    return predict(cupy, call, [x], true(x))


def test_a_strided_read_is_not_coalesced(cupy):
    prediction = predicted(cupy, "y[i] = x[i % 256 * 256 + i / 256];", lambda x: x.reshape(256, 256).T.ravel())
    assert "coalesced accesses" in report.misses(prediction)


def test_a_long_formula_lowers_the_ceiling(cupy):
    body = "float v = x[i]; for (int k = 0; k < 200; ++k) v += 1; y[i] = v;"
    prediction = predicted(cupy, body, lambda x: x + 200)
    assert 200 < prediction.per_element["issue"] < 260
    assert prediction.ceiling == pytest.approx(79 / prediction.per_element["issue"], rel=0.01)


def test_a_wrong_kernel_gets_no_figures(cupy):
    with pytest.raises(WrongResult):
        predicted(cupy, "y[i] = 2 * x[i];", lambda x: x)
