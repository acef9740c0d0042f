"""Complex arrays under `fuse`. The truth is the plain function."""

import numpy as np
import pytest

import actkit
from tests.fusion.common import agree, data, fuses

Z = data() + 1j * data(seed=1)
FUNCTIONS = {
    "decibels": lambda z: 10 * np.log10(np.maximum(abs(z) ** 2, 1e-10)),
    "ufunc": lambda z: np.abs(z) + 1,
    "parts": lambda z: z.real * np.imag(z) - np.real(z) * z.imag**2,
    "angle": lambda z: np.angle(z) * 2,
    "degrees": lambda z: np.angle(z, deg=True) + 1,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_joins_the_pass(name):
    for z in (Z, Z.astype(complex).T):
        fuses(FUNCTIONS[name], z, tolerance=4)
    for view in (lambda z: z[::-1, :, 1], lambda z: z[0, 0, 0], lambda z: np.broadcast_to(z[0], z.shape)):
        agree(lambda z, view=view: FUNCTIONS[name](view(z)), Z, tolerance=4)
    for other in (Z.real, Z.astype(">c8"), Z.astype(np.clongdouble), np.ma.array(Z), Z[:0]):
        agree(FUNCTIONS[name], other, tolerance=4)


def test_a_magnitude_neither_overflows_nor_underflows():
    z = np.resize(np.complex64([3e30 + 4e30j, 3e-30 - 4e-30j, complex(np.nan, -np.inf), 0]), Z.shape)
    np.testing.assert_allclose(actkit.fuse(lambda z: abs(z) * 2)(z), abs(z) * 2, rtol=3e-7)


def test_what_is_rounded_has_numpys_bits():
    def selected(z):
        y = abs(z)
        return (y[z.real > 0] * 2**20).astype(int)

    for function in (selected, lambda z: (abs(z) * 2**20).astype(int), lambda z: np.floor(np.angle(z, True) * 2**16)):
        agree(function, Z)
        agree(function, Z.T[::-1])


def test_a_small_operand_has_the_same_bits():
    def small_last(z):
        peak = abs(z).max()
        return peak, (abs(z)[:4] / abs(z[:4])).ravel(), np.angle(z)[:4] - np.angle(z[:4])

    for _ in range(12):  # its statements settle on their forms over the first calls
        _, ratios, differences = actkit.fuse(small_last)(Z)
        assert (ratios == 1).all() and not differences.any()


def test_writes_to_the_array_keep_their_order():
    def changed(z):
        before = abs(z) + 1
        z *= 2j
        between = abs(z) + 1
        imag = z.imag
        imag += 3
        return before, between, abs(z) + 1, z * 1, np.abs(z, out=z.real)

    agree(changed, Z, tolerance=4)
