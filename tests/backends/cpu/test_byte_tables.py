"""A large 8-bit array goes through a table of its 256 results, and gets the bits that a small one does."""

import numpy as np
import pytest

import actkit
from actkit.backends.cpu import tables
from tests.arrays import assert_same_bits


@pytest.fixture
def used(monkeypatch, own_launches):
    calls, run = [], tables.run
    monkeypatch.setattr(tables, "run", lambda *arguments: (calls.append(1), run(*arguments)))
    return calls


@actkit.kernel
def curve(x, /, gamma, gain):
    return abs(x / 255) ** gamma * gain


def pixels(dtype="uint8"):
    return np.random.default_rng(0).integers(0, 256, (2, 90, 101, 3)).astype(dtype)


def row_by_row(kernel, x, *others, **keywords):
    x, *others = np.broadcast_arrays(x, *others)
    rows = [kernel(*(each[at] for each in (x, *others)), **keywords) for at in np.ndindex(x.shape[:2])]
    return np.stack(rows).reshape(x.shape)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("gamma", [np.float32(2.2), np.float32([2.2, 0.5, -1])], ids=["one", "by channel"])
def test_every_result_type(used, dtype, gamma):
    x, gain = pixels(), np.float32(200)
    result = curve(x, gamma, gain, dtype=dtype)
    assert len(used) == 1
    assert_same_bits(result, row_by_row(curve, x, gamma, gain, dtype=dtype))


@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, :, ::-1, ::-1], np.s_[:, :, 1::2]], ids=str)
def test_signed_bytes_in_any_layout_with_parameters_on_two_axes(used, view):
    x, gamma, gain = (
        np.tile(pixels("int8"), (1, 2, 1, 1))[view],
        np.float32([3, 0.3, 1.1]),
        np.float32([[[[2]]], [[[5]]]]),
    )
    for order in "CF":
        assert_same_bits(curve(x, gamma, gain, order=order), row_by_row(curve, x, gamma, gain))
    assert len(used) == 2


@pytest.mark.parametrize("rank", [63, 64])
def test_a_parameter_with_as_many_axes_as_numpy_allows(rank):
    x, gamma, levels = pixels(), np.float32([2.2, 0.5, 3]), np.sqrt(np.arange(256, dtype=np.float32))
    deep = gamma.reshape((1,) * (rank - 1) + (3,))
    assert_same_bits(curve(x, deep, 2.0).reshape(x.shape), curve(x, gamma, 2.0))
    assert_same_bits(actkit.fuse(lambda x, gain: levels[x] * gain)(x, deep).reshape(x.shape), levels[x] * gamma)


def test_bytes_to_bytes_in_a_transposed_layout_of_short_axes(used):
    x = pixels().ravel()[: 5**6].reshape((5,) * 6).T
    mapped = curve(np.arange(256, dtype=np.uint8), 0.4, 255, dtype="uint8")
    assert_same_bits(curve(x, 0.4, 255, dtype="uint8", order="C"), mapped[x])
    assert used


def test_new_parameters_in_place_and_several_results(used):
    def both(x, /, gamma):
        y = (x / 255) ** gamma
        return (np.exp(np.tanh(y)) * 99).astype(np.uint8), np.sin(y) > 0.5

    kernel = actkit.kernel(both)
    for gamma in (2.2, 0.7, 1.3):
        x, (mapped, flags) = pixels(), kernel(np.arange(256, dtype=np.uint8), gamma)
        expected = mapped[x], flags[x]
        for result, true in zip(kernel(x, gamma, out=(x, np.empty(x.shape, bool))), expected):
            assert_same_bits(result, true)
    assert used


def test_a_second_large_array_or_a_cheap_formula_takes_no_table(used):
    x = pixels()
    curve(x, 2.2, x)
    actkit.normalize(x, mean=[1, 2, 3], std=2.0, divisor=255)
    assert not used
