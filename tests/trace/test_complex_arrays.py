"""Complex arguments. The truth is NumPy's in a wider type, or is written out."""

import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from tests.arrays import assert_same, noise

Z = (noise((5, 37)) + 1j * noise((5, 37), seed=1)).astype(np.complex64)
FORMULAS = {
    "abs": lambda z: abs(z),
    "decibels": lambda z: 10 * np.log10(np.abs(z) ** 2 + 2),
    "parts": lambda z: z.real * 2 - np.real(z) * np.imag(z) / 64,
    "imag alone": lambda z: z.imag,
    "angle": lambda z: np.angle(z),
    "degrees": lambda z: np.angle(z, deg=True),
    "rows": lambda z: abs(z).sum(-1) / z.shape[-1],
    "moved": lambda z: abs(z).max(-1) * np.square(abs(z)).min(-1),
    "tested": lambda z: abs(z) if np.iscomplexobj(z) and z.dtype.kind == "c" else -z,
}
power = actkit.kernel(lambda z: abs(z) ** 2)


@pytest.mark.parametrize("name", FORMULAS)
def test_each_function_on_each_library(backend, name):
    kernel, true = actkit.kernel(FORMULAS[name]), FORMULAS[name](Z.astype(complex))
    for _ in range(2):
        y = backend.numpy(kernel(backend.array(Z)))
        assert y.dtype == np.float32
        assert_allclose(y, true, rtol=2e-6)


@pytest.mark.parametrize("z", [Z.astype(complex), Z.T, Z[::-1, ::3], Z.astype(">c8"), Z[:0], Z[0, 0, ...], Z.tolist()])
def test_any_layout_is_read_in_place_and_checked_once(counts, z):
    kernel, plain = actkit.kernel(lambda z: z.real - z.imag), np.asarray(z)
    for _ in range(3):
        assert_same(np.asarray(kernel(z)), plain.real - plain.imag)
    assert counts["checks"] == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_magnitudes_over_the_whole_range(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 3, (400, 1)) + rng.integers(0, 3, (400, 2))
    parts = np.ldexp(rng.uniform(-1, 1, (400, 2)), exponents).astype(dtype)
    z = parts.view(np.result_type(dtype, 1j))[:, 0]
    with mpmath.workdps(40), np.errstate(over="ignore"):
        squares = [mpmath.mpf(a) ** 2 + mpmath.mpf(b) ** 2 for a, b in parts.tolist()]
        true = [np.array([*map(float, each)]).astype(dtype) for each in (map(mpmath.sqrt, squares), squares)]
    for kernel, wanted in zip((actkit.abs, power), true):
        assert_allclose(kernel(z), wanted, rtol=2 * info.eps, atol=info.smallest_subnormal)


def test_special_values(backend):
    values = [0.0, -0.0, 1, -math.inf, math.inf, math.nan]
    z = np.complex64([complex(a, b) for a in values for b in values])
    for formula in (lambda z: abs(z), lambda z: abs(z) ** 2, lambda z: np.angle(z)):
        with np.errstate(all="ignore"):
            assert_allclose(backend.numpy(actkit.kernel(formula)(backend.array(z))), formula(z), rtol=3e-7)


def test_the_angle_of_real_numbers():
    for x in (np.float32([-2, -0.0, 0, 3]), np.int8([-2, 0, 3])):
        assert_allclose(actkit.kernel(lambda x: np.angle(x))(x), np.angle(x.astype(float)), rtol=1e-7)


def test_the_type_rules_are_those_of_the_parts():
    scaled = actkit.kernel(lambda x, /, h: x * actkit.abs(h))
    assert_same(scaled(np.float32([1, 2]), np.array([3 + 4j])), np.float32([5, 10]))
    assert_same(actkit.abs(np.complex64([3 + 4j, 300j]), dtype="uint8"), np.uint8([5, 255]))
    assert_same(actkit.abs(np.complex64([2049j]), precision="float16"), np.float32([2048]))
    z = np.complex64([3 + 4j] * 99)
    assert actkit.abs(z, out=z.imag).tolist() == [5] * 99 and (z == 3 + 5j).all()


def test_an_assignment_to_a_part_reaches_the_views():
    def formula(z):
        column, real = z[:, None], np.real(z)
        real *= 2
        return abs(column) + z.real

    assert_allclose(actkit.kernel(formula)(Z[0]), formula(Z[0].astype(complex)), atol=1e-5)


def assigned(z):
    z[...] = 0
    return z.real


REFUSED = [lambda z: z, lambda z: z * 2, lambda z: 1 + z, lambda z: z.conj(), lambda z: z.sum(), lambda z: z == 0]
REFUSED += [lambda z: z.astype(float), lambda z: np.where(z.real > 0, z, 0), lambda z: np.exp(z), assigned]
REFUSED += [lambda z: np.abs(z, out=z), lambda z: np.zeros_like(z), lambda z: actkit.relu(z)]


@pytest.mark.parametrize("formula", REFUSED)
def test_any_other_operation_is_refused(formula):
    with pytest.raises(actkit.TraceError, match=r"z holds complex data: take abs\(z\)"):
        actkit.kernel(formula)(Z)


def test_a_complex_array_is_never_written():
    z = Z.copy()
    with pytest.raises(TypeError, match="complex64"):
        actkit.abs(z, inplace=True)
    assert_array_equal(z, Z)


def test_a_type_test_never_takes_the_wrong_branch():
    assert_same(actkit.kernel(lambda z: z.real if isinstance(z, np.ndarray) else z.imag)(Z), Z.real)
    with pytest.raises(actkit.TraceError, match="isinstance"):
        actkit.kernel(lambda z: z.real if type(z) is np.ndarray else z.imag)(Z)


def test_containers():
    pd, xr, sparse = (pytest.importorskip(name) for name in ("pandas", "xarray", "scipy.sparse"))
    z = np.array([[3 + 4j, 0], [5j, 12 - 5j]])
    for kernel, true in 2 * [(actkit.abs, abs(z)), (actkit.kernel(lambda z: z.imag), z.imag)]:
        for make in (pd.DataFrame, xr.DataArray, np.ma.array):
            y = kernel(make(z))
            assert type(y) is type(make(z))
            assert_same(np.asarray(y), true)
        assert_same(kernel(sparse.csr_array(z)).toarray(), true)
        assert kernel(np.ma.masked_equal(z, 0)).tolist() == np.ma.array(true, mask=z == 0).tolist()
    assert actkit.abs(pd.DataFrame({"z": z[0], "n": [-1, 2]})).to_dict("list") == {"z": [5, 0], "n": [1, 2]}


def test_gradients():
    weighted = actkit.kernel(lambda z, w: abs(z) * w)
    assert actkit.vjp(weighted, "w")(1, np.complex64([3 + 4j, 2j]), np.float32([1, 1])).tolist() == [5, 2]
    with pytest.raises(TypeError, match="complex"):
        actkit.vjp(power)(1, Z)


@pytest.mark.parametrize("name", ["abs", "decibels", "angle"])
def test_torch_differentiates_through_the_views(name):
    torch = pytest.importorskip("torch")
    plain = {"abs": abs, "decibels": lambda z: 10 * torch.log10(abs(z) ** 2 + 2), "angle": torch.angle}[name]
    kernel, z = actkit.kernel(FORMULAS[name]), torch.tensor(Z, dtype=torch.complex128, requires_grad=True)
    for view in 2 * [z, z.conj()]:  # the latter only sets a flag
        torch.testing.assert_close(kernel(view.detach()), plain(view.detach()))
        torch.testing.assert_close(*(torch.autograd.grad(f(view).sum(), z) for f in (kernel, plain)))
