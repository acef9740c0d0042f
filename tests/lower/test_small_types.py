"""The 8-bit floats and 4-bit integers: every value and every rounding boundary, against ml_dtypes."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, assert_same_bits, noise, rounded

FLOAT8, INT4 = ["float8_e4m3fn", "float8_e5m2"], ["int4", "uint4"]
E4M3, E5M2 = map(np.dtype, FLOAT8)
HAVING_THEM = ["numpy", "cupy", "torch", "cuda-tensors", "jax", "dask"]
everywhere = pytest.mark.parametrize("backend", HAVING_THEM, indirect=True)
identity = actkit.kernel(lambda x: x)


def every_byte(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def saturated(values, dtype):
    """Rounded once. ml_dtypes does not saturate, and takes a float64 through float32."""
    values = np.asarray(values, np.float64)
    if dtype in INT4:
        info = ml_dtypes.iinfo(dtype)
        return np.clip(np.rint(np.nan_to_num(values)), info.min, info.max).astype(np.int8).astype(dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    return rounded(np.clip(values, -largest, largest), dtype)


def boundaries(dtype, source):
    """Each value, each midpoint between two, the extremes of `source`, and the two neighbours of each of these."""
    values = np.unique(every_byte(dtype).astype(np.float64))
    values, info = values[np.isfinite(values)], np.finfo(source)
    beyond = [values[-1] * (1 + n / 28) for n in range(1, 9)] + [info.max, np.inf, info.smallest_normal]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, np.negative(beyond), [np.nan, -0.0]])
    with np.errstate(all="ignore"):
        points = points.astype(source)
        return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def assert_same_signed(actual, expected):
    """Zeros have the same sign too."""
    assert_same(actual, expected)
    is_zero = expected.astype(np.float32) == 0
    assert_same_bits(actual[is_zero], expected[is_zero])


@everywhere
@pytest.mark.parametrize("dtype", FLOAT8 + INT4)
def test_every_value_is_read(backend, dtype):
    x = every_byte(dtype)
    assert_same_signed(backend.numpy(identity(backend.array(x))), x.astype(np.float32))


@everywhere
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", FLOAT8 + INT4)
def test_a_float_is_rounded_once_and_saturates(backend, dtype, source):
    backend.dtype(dtype)  # which skips the test if the library lacks it
    x = boundaries(dtype, source)
    assert_same_signed(backend.numpy(identity(backend.array(x), dtype=dtype)), saturated(x, dtype))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_the_bits_are_those_of_ml_dtypes_within_the_range(dtype):
    """All float32s whose lowest 16 bits are 0, 1 or all ones, which takes in both sides of each boundary."""
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0xFFFF])).view(np.float32)
    x = x[abs(x) <= float(ml_dtypes.finfo(dtype).max)]
    assert_same_bits(identity(x, dtype=dtype), x.astype(dtype))


@pytest.mark.parametrize("name", ["numpy", "array-api"])
@pytest.mark.parametrize("dtype", FLOAT8 + INT4)
def test_conversions_with_each_other_type(name, dtype):
    sources = [every_byte(each) for each in (*FLOAT8, *INT4, "int8", "uint8")] + [np.array([True, False])]
    sources += [np.int64([-(2**63), -9, 17, 19, 464, 2**62]), np.uint64([3, 2**64 - 1]), boundaries(dtype, "float16")]
    with actkit.use_backend(name), np.errstate(invalid="ignore"):
        for x in sources:
            assert_same(identity(x, dtype=dtype), x if x.dtype == dtype else saturated(x, dtype))
        x = every_byte(dtype)
        for wide in ("float16", "bfloat16", "float64", "int8", "uint16", "int64"):
            assert_same(identity(x, dtype=wide), identity(x.astype(np.float32), dtype=wide))


@pytest.mark.parametrize("backend", [*HAVING_THEM, "array-api"], indirect=True)
def test_astype_rounds_within_a_formula_even_if_the_library_lacks_the_type(backend):
    formula = actkit.kernel(lambda x, /, a: x.astype("float8_e4m3fn") + x.astype("int4") * a.astype("float8_e5m2"))
    x, a = noise(100) ** 3, noise(100, seed=1)
    true = np.float32(saturated(x, E4M3)) + np.float32(saturated(np.trunc(x), "int4")) * np.float32(saturated(a, E5M2))
    assert_same(backend.numpy(formula(backend.array(x), a)), true)


@pytest.mark.parametrize("backend", [*HAVING_THEM, "array-api"], indirect=True)
def test_a_numpy_parameter_goes_with_any_library(backend):
    formula, x = actkit.kernel(lambda x, /, a, b: x * a + b), np.float32([1, 2, 3])
    for shape in [(), (3,)]:
        a, b = np.full(shape, -1.5, E4M3), np.full(shape, -7, "int4")
        assert_same(backend.numpy(formula(backend.array(x), a, b)), x * -1.5 - 7)
    assert_same(backend.numpy(formula(backend.array(x), E5M2.type(0.25), ml_dtypes.uint4(9))), x / 4 + 9)


def test_small_operands_do_not_set_the_type_of_the_result():
    x, q = np.array([-1.5, 448], E4M3), np.array([-8, 7], "int4")
    assert_same(actkit.add(x, x), np.float32([-3, 896]))
    assert_same(actkit.add(x, np.float16([1, 1])), np.float16([-0.5, 449]))
    assert_same(actkit.add(q, q), np.int8([-16, 14]))
    assert_same(actkit.add(q, q, dtype="int4"), q)
    assert_same(actkit.add(q, 1, dtype=E4M3), np.array([-7, 8], E4M3))
    assert_same(actkit.abs(np.array([15], "uint4")), np.uint8([15]))
    assert_same(np.array(actkit.minmax(q)), np.int8(q))


@everywhere
def test_4_bit_integers_are_exact_in_a_formula(backend):
    formula = actkit.kernel(lambda q: (q * 1000 // 7, q & 3, q.max(0), q.sum(), q.argmin(1), (q - 3).astype("uint4")))
    q = np.random.default_rng(0).integers(-8, 8, (5, 70))
    true = q * 1000 // 7, q & 3, q.max(0), q.sum(), q.argmin(1), np.clip(q - 3, 0, 15)
    for result, expected in zip(formula(backend.array(q.astype("int4"))), true, strict=True):
        np.testing.assert_array_equal(backend.numpy(result).astype(np.int64), expected)


@pytest.mark.parametrize("dtype", ["int8", *INT4])
def test_uint4_does_not_wrap_on_its_way_to_a_narrow_result(dtype):
    a, b, info = np.arange(16)[:, None], np.arange(16), ml_dtypes.iinfo(dtype)
    for function, true in (actkit.subtract, a - b), (actkit.multiply, a * b):
        result = function(a.astype("uint4"), b.astype("uint4"), dtype=dtype)
        assert_same(result, np.clip(true, info.min, info.max).astype(dtype))


@everywhere
def test_rows_of_float8(backend):
    x = noise((6, 50)).astype(E4M3)
    result = backend.numpy(actkit.softmax(backend.array(x)))
    np.testing.assert_allclose(result, actkit.softmax(x.astype(np.float64)), 1e-5)
    largest = actkit.kernel(lambda x: np.max(x, 0))(backend.array(x), dtype=E4M3)
    assert_same(backend.numpy(largest), x.astype(np.float32).max(0).astype(E4M3))


@pytest.mark.parametrize("dtype", [E4M3, "int4"])
def test_a_table_of_all_bytes_gives_the_same_bits(dtype):
    x = np.tile(every_byte(dtype), 64)
    for result in ("float32", E5M2):
        assert_same(actkit.mish(x, dtype=result), actkit.mish(x.astype(np.float32), dtype=result))


def test_a_number_is_compared_as_it_is():
    """Rounding it to the data's type would saturate."""
    x, less = np.array([0.3125, 448], E4M3), actkit.kernel(lambda x, /, limit: x < limit)
    assert less(x, 1000).tolist() == [True, True] and less(x, 0.32).tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 57344)])
def test_nan_to_num_takes_the_largest_value(dtype, largest):
    x = np.float32([np.inf, -np.inf, np.nan])
    assert_same(actkit.nan_to_num(x, dtype=dtype), np.array([largest, -largest, 0], dtype))


@pytest.mark.parametrize("backend", ["numpy", "cupy", "torch"], indirect=True)
def test_out_and_inplace_saturate(backend):
    x = backend.array(np.array([-300, 0.25, 300], E4M3))
    assert actkit.multiply(x, 2, inplace=True) is x
    assert_same(backend.numpy(x), np.array([-448, 0.5, 448], E4M3))
    out = backend.array(np.zeros(3, "uint4"))
    with pytest.raises(TypeError, match="out is uint4, which cannot hold the float32 result"):
        actkit.abs(x, out=out)
    actkit.negative(x, out=out, dtype="uint4")
    assert_same_bits(backend.numpy(out), np.array([15, 0, 0], "uint4"))


def test_a_gradient_passes_through_the_rounding_until_it_saturates():
    backward = actkit.vjp(actkit.kernel(lambda x: x.astype(E4M3) * 3))
    assert_same(backward(1, np.float32([0.3, 500])), np.float32([3, 0]))
    assert_same(actkit.vjp(actkit.exp)(1, np.array([0, 20], E4M3)), np.array([1, 448], E4M3))


@pytest.mark.slow
def test_compiled_code_and_autograd_take_torchs_float8():
    torch = pytest.importorskip("torch")
    x = torch.tensor([0.3, -1000.0, 17.0], requires_grad=True)
    q = actkit.quantize(x, 1.0, dtype=torch.float8_e4m3fn)
    assert q.dtype == torch.float8_e4m3fn and q.tolist() == [0.3125, -448, 16]
    actkit.dequantize(q, 2.0).sum().backward()
    assert x.grad.tolist() == [2, 0, 2]
    for call in (lambda: actkit.relu(x, dtype="int4"), lambda: actkit.relu(torch.empty(3, dtype=torch.uint4))):
        with pytest.raises(TypeError, match=r"torch has no arrays of u?int4 values; use u?int8"):
            call()


@pytest.mark.slow
def test_a_graph_that_torch_records_rounds_a_float64_once():
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    x = boundaries(E4M3, "float64")
    graph = make_fx(lambda x: identity(x, dtype=torch.float8_e4m3fn))(torch.ones(len(x), dtype=torch.float64))
    assert_same_signed(graph(torch.from_numpy(x)).view(torch.uint8).numpy().view(E4M3), saturated(x, E4M3))


def test_a_library_that_lacks_the_type_says_so():
    x = np.float32([1, 2])
    with pytest.raises(TypeError, match="array_api_strict has no arrays of float8_e5m2 values; use float32"):
        actkit.relu(pytest.importorskip("array_api_strict").asarray(x), dtype=E5M2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT8 + INT4)
def test_a_container_that_lacks_the_type_says_so(dtype):
    pd, pl, pa, sparse = map(pytest.importorskip, ("pandas", "polars", "pyarrow", "scipy.sparse"))
    x = np.float32([1, 2])
    for container in (pd.Series(x, dtype="Float32"), pl.Series(x), pa.array(x), sparse.csr_array(x[None])):
        with pytest.raises(TypeError, match=f"has no .*{dtype}; pass dtype='float32'"):
            actkit.relu(container, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOAT8 + INT4)
def test_fuse_keeps_the_conversions_of_ml_dtypes(dtype):
    def plain(x, small):
        y = (x * 20000).astype(dtype)
        stored, product = np.empty_like(small), np.empty_like(small)
        stored[...] = x * 20000
        np.multiply(x + 1, 20000, out=product, casting="unsafe")
        looked_up = small[:256][(x + 8).astype(np.uint8)]
        by_kernels = actkit.relu(x * 100, dtype=dtype), actkit.add(small, x + 1), actkit.add(x + 1, small[:1])
        mixed = y.astype(np.float32) + x, small + small, x * small, x * small[0]
        return y, stored, product, looked_up, *mixed, *by_kernels

    x = noise(1 << 16)
    with np.errstate(all="ignore"):
        for result, true in zip(actkit.fuse(plain)(x, x.astype(dtype)), plain(x, x.astype(dtype)), strict=True):
            assert_same(result, true)


def test_ml_dtypes_is_imported_only_for_a_numpy_array_of_its_types():
    script = """if True:
        import sys, numpy as np, actkit
        assert actkit.kernel(lambda x: x.astype("float8_e4m3fn") + 0)(np.float32([17])) == 16
        assert "ml_dtypes" not in sys.modules
        assert actkit.relu(np.float32([17]), dtype="int4").dtype.name == "int4"
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float4_e2m1fn", "int2"])
def test_another_small_type_is_refused_with_a_list_of_ours(name):
    for x, dtype in [(np.ones(1, name), None), (np.ones(1), name)]:
        with pytest.raises(TypeError, match="small types are float8_e4m3fn, float8_e5m2, int4, uint4"):
            actkit.relu(x, dtype=dtype)
