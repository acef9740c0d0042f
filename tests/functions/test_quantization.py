"""`quantize` and `dequantize`, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, assert_same_bits, sample
from tests.memory import peak_beyond_result

no_cupy = pytest.mark.no_cupy


def quantized(x, scale, zero_point, dtype="int8"):
    """Python rounds a fraction's ties to even."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    one = np.frompyfunc(lambda x, scale, zero: min(max(round(Fraction(x) / Fraction(scale)) + zero, low), high), 3, 1)
    return one(np.float64(x), scale, zero_point).astype(dtype)


@pytest.mark.parametrize("zero_point", [0, 3, -128])
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(each, marks=no_cupy) for each in ("float16", "float64", "int16"))]
)
def test_ties_go_to_even_before_the_zero_point_is_added(backend, dtype, zero_point):
    x = np.arange(-1200, 1200).astype(dtype)
    for scale in (4, 6.0):
        assert_same(
            backend.numpy(actkit.quantize(backend.array(x), scale, zero_point)), quantized(x, scale, zero_point)
        )


@pytest.mark.writes
@no_cupy
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64"])
def test_it_saturates_in_the_type_of_dtype_or_out(backend, dtype):
    x = np.float32([-3e38, -1e10, -70000, -129, -1.25, 0, 0.75, 63, 200, 70000, 3e38])
    true, out = quantized(x, 0.5, 0, dtype), backend.array(np.ones(x.shape, dtype))
    assert_same(backend.numpy(actkit.quantize(backend.array(x), 0.5, dtype=dtype)), true)
    assert actkit.quantize(backend.array(x), 0.5, out=out) is out
    assert_same(backend.numpy(out), true)


def test_infinities_saturate_and_nan_gives_zero(backend):
    result = actkit.quantize(backend.array(np.float32([-np.inf, np.inf, np.nan])), 0.1, 5)
    assert_same(backend.numpy(result), np.int8([-128, 127, 0]))


@pytest.mark.writes
@no_cupy
def test_dtype_sets_the_range_when_out_is_wider(backend):
    out = backend.array(np.ones(3, np.int16))
    actkit.quantize(backend.array(np.float32([-5, 7, 300])), 1, dtype="uint8", out=out)
    assert_same(backend.numpy(out), np.int16([0, 7, 255]))


@pytest.mark.parametrize("axis", [pytest.param(0, marks=no_cupy), 1, pytest.param(-1, marks=no_cupy)])
def test_a_1d_parameter_lies_along_axis(backend, axis):
    x, scale, zero_point = sample((3, 3, 3)), np.float32([0.25, 0.0625, 2]), np.uint8([128, 3, 250])
    along = [np.moveaxis(each[:, None, None], 0, axis) for each in (np.float64(scale), np.int64(zero_point))]
    true = quantized(x, *along, "uint8")
    for parameters in [(scale, zero_point), (scale.tolist(), zero_point.tolist())]:
        q = actkit.quantize(backend.array(x), *parameters, axis=axis, dtype="uint8")
        assert_same(backend.numpy(q), true)
        assert_same(
            backend.numpy(actkit.dequantize(q, *parameters, axis=axis)), np.float32((true - along[1]) * along[0])
        )
    assert_same(backend.numpy(actkit.quantize(backend.array(x), np.float32(along[0]), 7)), quantized(x, along[0], 7))


@no_cupy
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 255), ("int8", -128), ("int8", 127), ("uint16", 40000)])
def test_dequantize_does_not_wrap_and_rounds_once(backend, dtype, zero_point):
    q, scale = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype), np.float32(0.1)
    true = np.float32((np.int64(q) - zero_point) * np.float64(scale))
    for zero in (zero_point, np.array(zero_point, dtype)):
        assert_same(backend.numpy(actkit.dequantize(backend.array(q), scale, zero)), true)
    assert_same(actkit.quantize(true, scale, zero_point, dtype=dtype), q)


@no_cupy
def test_dequantize_subtracts_wide_integers_exactly(backend):
    q = backend.array(np.int32([2**30 + 1, 2**30 - 3]))
    assert_same(backend.numpy(actkit.dequantize(q, 0.5, 2**30, dtype="float32")), np.float32([0.5, -1.5]))


def test_dequantize_to_half_precision():
    q, out = np.int8([-128, 1, 127]), np.ones(3, np.float16)
    assert_same(actkit.dequantize(q, 0.25, dtype="float16"), np.float16([-32, 0.25, 31.75]))
    assert actkit.dequantize(q, 0.25, 1, out=out) is out and out.tolist() == [-32.25, 0, 31.5]


@pytest.mark.parametrize(
    ("dtype", "true"),
    [("float8_e4m3fn", [-448, -0.0, 0.3125, 16]), ("int4", [-8, 0, 0, 7]), ("uint4", [0, 0, 0, 15])],
)
def test_small_types_saturate_and_only_integers_round_to_whole_numbers(dtype, true):
    q = actkit.quantize(np.float32([-1e9, -0.0, 0.6, 34]), 2, dtype=dtype)
    assert_same_bits(q, np.array(true, dtype))
    assert_same(actkit.dequantize(q, 2), np.float32(true) * 2)


def blocked(shape, axis, size):
    """x, its scales and zero points, and then the same two with a value for each element."""
    random, blocks = np.random.default_rng(0), np.arange(shape[axis]) // size
    small = [*shape]
    small[axis] = -(-shape[axis] // size)
    parameters = np.float32(2.0 ** random.integers(-4, 2, small)), np.int8(random.integers(-9, 9, small))
    return sample(shape), parameters, [each.take(blocks, axis) for each in parameters]


@pytest.mark.also_on("jax", "dask")
@pytest.mark.parametrize(
    ("shape", "axis", "size"),
    [
        ((3, 8), -1, 4),
        ((2, 7, 3), 1, 3),
        *(
            pytest.param(*each, marks=no_cupy)
            for each in [((5,), 0, 2), ((3, 2), 0, 9), ((2, 3), 1, 1), ((2, 0), 1, 4)]
        ),
    ],
)
def test_a_block_shares_its_parameters_and_the_last_may_be_short(backend, shape, axis, size):
    x, (scale, zero_point), full = blocked(shape, axis, size)
    true = quantized(x, np.float64(full[0]), np.int64(full[1]))
    q = actkit.quantize(backend.array(x), backend.array(scale), zero_point, axis=axis, block_size=size)
    assert_same(backend.numpy(q), true)
    back = actkit.dequantize(q, scale=scale, zero_point=backend.array(zero_point), axis=axis, block_size=size)
    assert_same(backend.numpy(back), (np.float32(true) - full[1]) * full[0])


@pytest.mark.parametrize("backend", ["numpy", "cupy", "torch", "jax", "dask"], indirect=True)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int4"])
def test_blocks_of_a_small_type(backend, dtype):
    x, (scale, _), (full, _) = blocked((4, 7), 1, 3)
    true = actkit.quantize(x, full, dtype=dtype)
    back = actkit.dequantize(backend.array(true), scale, block_size=3)
    assert_same(backend.numpy(back), np.float32(true) * full)
    assert_same(backend.numpy(actkit.quantize(backend.array(x), scale, block_size=3, dtype=dtype)), true)


@pytest.mark.writes
@no_cupy
def test_blocks_are_written_to_out_or_in_place(backend):
    x, (scale, _), (full, _) = blocked((4, 7), 1, 3)
    own, out = backend.array(x), backend.array(np.zeros((4, 7), np.int16))
    assert actkit.quantize(own, scale, block_size=3, out=out) is out
    assert_same(backend.numpy(out), quantized(x, np.float64(full), 0, "int16"))
    assert actkit.dequantize(own, scale, block_size=3, inplace=True) is own
    assert_same(backend.numpy(own), x * full)


@pytest.mark.parametrize("shift", [-1, 1])
def test_blocks_read_x_before_an_overlapping_out_is_written(shift):
    memory = np.arange(9, dtype=np.float32)
    x, out = memory[1:8], memory[1 + shift : 8 + shift]
    actkit.dequantize(x, [1, 10, 100], block_size=3, out=out)
    assert out.tolist() == [1, 2, 3, 40, 50, 60, 700]


def test_blocks_keep_the_order_and_make_no_full_size_temporary():
    x, (scale, _), (full, _) = blocked((512, 1030), 1, 32)
    for given, order, is_fortran in [(x, "F", True), (x.copy("F"), "K", True), (x.copy("F"), "C", False)]:
        y = actkit.dequantize(given, scale[:1], block_size=32, order=order)
        assert_same(y, x * full[:1])
        assert y.flags.f_contiguous == is_fortran
    assert peak_beyond_result(lambda: actkit.dequantize(x, scale, block_size=32)) < x.nbytes / 10


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"block_size": 4}, ValueError, r"scale has shape \(2, 3\); for blocks of 4, it must be \(2, 2\)"),
        ({"zero_point": [1, 2, 3]}, ValueError, r"zero_point has shape \(3,\); for blocks of 3"),
        ({"block_size": -1}, ValueError, "block_size is -1"),
        ({"block_size": 2.5}, TypeError, "block_size is 2.5"),
        ({"axis": 2}, ValueError, "axis 2 is out of range"),
        ({"out": np.zeros((2, 8), np.int8)}, ValueError, r"with block_size, out must be .* \(2, 7\)"),
        ({"dtype": "int16"}, TypeError, "out is int8, which cannot hold"),
    ],
)
def test_wrong_blocks_are_refused_before_anything_is_written(keywords, error, message):
    keywords = {"block_size": 3, "out": np.zeros((2, 7), np.int8)} | keywords
    with pytest.raises(error, match=f"^quantize: {message}"):
        actkit.quantize(np.ones((2, 7)), np.ones((2, 3)), **keywords)
    assert not keywords["out"].any()


def test_blocks_run_under_fuse_but_not_within_a_kernel():
    def formula(x, scale):
        return actkit.dequantize(x + 1, scale, block_size=32) * 2

    x, (scale, _), (full, _) = blocked((256, 100), 1, 32)
    assert_same(actkit.fuse(formula)(x, scale), (x + 1) * full * 2)
    assert "shape (256, 3, 32)" in actkit.dequantize.explain(x, scale, block_size=32)
    with pytest.raises(actkit.TraceError, match="block_size cannot be used in a kernel or with vjp"):
        actkit.kernel(formula)(x, scale)
    with pytest.raises(actkit.TraceError, match="block_size cannot be used in a kernel or with vjp"):
        actkit.vjp(actkit.dequantize)(x, x, scale, block_size=32)


@pytest.mark.slow
def test_torch_differentiates_by_the_scale_of_each_block():
    torch = pytest.importorskip("torch")
    scale = torch.ones(3, requires_grad=True)
    actkit.dequantize(torch.arange(5, dtype=torch.int8), scale, block_size=2).sum().backward()
    assert scale.grad.tolist() == [1, 5, 4]
