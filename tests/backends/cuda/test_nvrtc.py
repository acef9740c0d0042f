"""Every built-in compiles for an H100 with CuPy's own flags, to the instructions that it should. Nothing is run."""

import re

import numpy as np
import pytest

import actkit
from benchmarks import gpu_cases
from reference.catalog import FUNCTIONS
from tests.arrays import FLOATS
from tests.backends.cuda.compilers import NVRTC_FLAGS

# Every public kernel is checked: one that is not in the catalog gets one operand and these keywords.
KEYWORDS = {"normalize": {"mean": [0.5] * 64, "std": 2.0}, "quantize": {"scale": 0.5}, "dequantize": {"scale": 0.5}}
NARROWER = ("isnan", "isinf", "quantize")  # their results have fewer bits than their inputs
REDUCING = ("logsumexp", "minmax", "moments")  # they store one element for each row
CALLS = {function.name: (function.kernel, function.arity, function.keywords) for function in FUNCTIONS}
CALLS |= {
    name: (kernel, 1, KEYWORDS.get(name, {}))
    for name in actkit.__all__
    if isinstance(kernel := getattr(actkit, name), actkit.Kernel)
    and all(kernel is not function.kernel for function in FUNCTIONS)
}


def access_bits(ptx, kind):
    """The width of each global load ("ld") or store ("st") in PTX."""
    accesses = re.findall(rf"\b{kind}(?:\.global)?(?:\.nc)?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(lanes or 1) * int(bits) for lanes, bits in accesses]


@pytest.fixture
def compiled(watch):
    def ptx_of(kernel, *args, **keywords):
        with watch(dry=True) as log:
            kernel(*args, **keywords)
        return [launch.kernel.ptx for launch in log.launches]

    return ptx_of


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_unaligned_half_is_stored_from_a_word(cupy, compiled, dtype):
    """ptxas miscompiles a store of one byte from the 16-bit register that a rounding has filled."""
    view = cupy.ndarray((67,), cupy.empty(0, dtype).dtype, cupy.empty(136, np.uint8).data + 1)
    (ptx,) = compiled(actkit.negative, view, inplace=True)
    assert set(re.findall(r"st\.global\.u8\s+\[.*?\], %([a-z]+)", ptx)) == {"r"}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CALLS)
def test_built_in(cupy, compiled, name, dtype):
    kernel, arity, keywords = CALLS[name]
    (ptx,) = compiled(kernel, *(cupy.empty((8, 64), dtype) for _ in range(arity)), **keywords)
    assert ".target sm_90" in ptx
    assert ".local" not in ptx, "lanes were spilled to memory"
    assert dtype == "float64" or ".f64" not in ptx
    assert access_bits(ptx, "ld").count(128) >= arity
    assert 128 in access_bits(ptx, "st") or name in NARROWER + REDUCING


@pytest.mark.parametrize(
    "name",
    [
        *("tanh/float32", "logit/bfloat16", "bias_gelu/bfloat16", "quantize/float16", "transpose/float16"),
        *("image_hwc/float16", "image_chw/float32", "logsumexp/10/bfloat16", "layer_norm/10/float16"),
        *("softmax/768/bfloat16", "layer_norm/4096/bfloat16", "softmax/50257/float16", "standardize/50257/float32"),
    ],
)
def test_each_kind_of_loop_is_one_launch_with_no_spills(cupy, watch, name):
    case = gpu_cases.BY_NAME[name]
    with watch(dry=True) as log:
        case.call(*(cupy.empty(each.shape(1 << 23), each.dtype or case.dtype) for each in case.inputs))
    (launch,) = log.launches
    registers, local_bytes = launch.kernel.resources
    assert registers <= 64, "at least half of a multiprocessor's threads must fit"
    assert local_bytes == 0


@pytest.mark.parametrize("name", ["gelu", "softmax"])
def test_bfloat16_compiles_for_a_t4(cupy, watch, name):
    with watch(dry=True) as log:
        getattr(actkit, name)(cupy.empty((8, 64), "bfloat16"))
    kernel = log.launches[0].kernel
    assert "__bfloat16_as_ushort" not in kernel.source, "CUDA 12.1 defines it only from sm_80 on"
    options = (*kernel.options, *(flag.replace("sm_90", "sm_75") for flag in NVRTC_FLAGS))
    assert cupy.cuda.compiler._NVRTCProgram(kernel.source, "kernel.cu", method="cubin").compile(options)[0]


def test_arithmetic_is_ieee_and_not_contracted(cupy, compiled):
    x = cupy.empty(64, np.float32)
    (ptx,) = compiled(actkit.kernel(lambda x: np.sqrt(x * x + x) / x), x)
    assert {"mul.rn.ftz.f32", "add.rn.ftz.f32", "sqrt.rn.ftz.f32", "div.rn.ftz.f32"} <= set(ptx.split())
    assert "fma." not in ptx


# Each is (view of x, the other operand's shape, order of the result, wide loads for each wide store).
WIDE = {
    "F order": (lambda x: x.T, (40, 24, 8), "K", 1),
    "permuted": (lambda x: x.transpose(1, 2, 0), (), "K", 1),
    "bias": (lambda x: x, (40,), "K", 2),
    "column": (lambda x: x, (8, 24, 1), "K", 1),
    "channels last": (lambda x: x.reshape(-1, 3), (3,), "K", 1),
    "channels first": (lambda x: x.reshape(-1, 3, 5), (3, 1), "K", 1),
    "half of each row": (lambda x: x.reshape(-1, 80)[:, 40:], (), "K", 1),
    "rows reversed": (lambda x: x[::-1], (), "K", 1),
    "misaligned": (lambda x: x.ravel()[1:], (), "K", 0),
    "to C order": (lambda x: x.T, (), "C", 0),
}


@pytest.mark.parametrize("case", WIDE)
def test_layouts_keep_wide_accesses(cupy, compiled, case):
    view, other, order, loads = WIDE[case]
    (ptx,) = compiled(actkit.add, view(cupy.empty((8, 24, 40), "f4")), cupy.empty(other, "f4"), order=order)
    assert access_bits(ptx, "ld").count(128) == loads * access_bits(ptx, "st").count(128)
    assert 128 in access_bits(ptx, "st")


def test_a_half_array_stays_wide_beside_a_float32_bias(cupy, compiled):
    x = cupy.empty((8, 64), "f2")
    (ptx,) = compiled(actkit.clamp_min, x, cupy.empty(64, "f4"))
    assert access_bits(ptx, "ld").count(128) == 6
    assert access_bits(ptx, "st").count(128) == 2
