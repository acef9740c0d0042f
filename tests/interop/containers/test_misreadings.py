"""Inputs that are easy to misread are refused, and the advice that comes with a refusal gives the right values."""

import re
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit

Image = pytest.importorskip("PIL.Image")
pd, pl, pa = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow"))


def message(call, error=(TypeError, ValueError)):
    with pytest.raises(error) as caught:
        call()
    return str(caught.value).splitlines()[0]  # the other lines quote this file


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("mode", ["P", "PA"])
def test_a_palette_image_is_refused_wherever_it_stands(mode):
    orange = Image.new("RGB", (4, 2), (255, 102, 0))
    indexed = orange.quantize().convert(mode)
    calls = [
        lambda x: actkit.normalize(x, mean=0, std=255),
        lambda x: actkit.multiply(1 / 255, x),
        lambda x: actkit.divide([x, x], 255)[1],
        lambda x: actkit.divide(deque([[x]]), 255)[0, 0],
        lambda x: actkit.kernel(lambda y: y * actkit.divide(x, y * 255))(np.float32([1])),
    ]
    for call in 2 * calls:
        assert re.search(r'convert\("RGB"\).*np\.asarray', message(lambda: call(indexed), TypeError))  # noqa: B023
        assert_allclose(call(indexed.convert("RGB"))[0, 0], [1, 0.4, 0], rtol=1e-6)
    assert np.array_equal(actkit.relu(np.asarray(indexed)), np.asarray(indexed))


@pytest.mark.parametrize(
    ("x", "advice"),
    [
        (pl.Series([1.0, None, 3.0]), "x.fill_null(np.nan)"),
        (pa.array([1.0, None, 3.0]), "x.fill_null(np.nan)"),
        (pd.Series([1, None, 3], dtype="Int8"), "x.astype(float)"),
        (np.ma.masked_equal([1.0, 9, 3], 9), "x.filled(np.nan)"),
    ],
    ids=["polars", "arrow", "pandas", "masked"],
)
def test_the_advice_on_missing_values_keeps_the_statistics(x, advice):
    centred = actkit.kernel(lambda x: x - np.nanmean(x))
    assert advice in message(lambda: centred(x))
    assert_allclose(np.asarray(centred(eval(advice))), [-1, np.nan, 1])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
@pytest.mark.parametrize("pay", [[3e4, 5e4], [30_000, 50_000]], ids=["one type", "two types"])
def test_a_table_is_standardized_only_along_an_explicit_axis(table, pay):
    people = table({"age": [20.0, 40.0], "pay": pay})
    for _ in range(2):
        assert "axis=0" in message(lambda: actkit.standardize(people), TypeError)
        assert_allclose(np.asarray(actkit.standardize(people, axis=0)), [[-1, -1], [1, 1]])
        assert_allclose(np.asarray(actkit.standardize(people, 1)), [[-1, 1], [-1, 1]])
        assert_allclose(np.asarray(actkit.standardize(np.asarray(people))), [[-1, 1], [-1, 1]])
        assert_allclose(np.asarray(actkit.standardize(people["age"])), [-1, 1])


ROWS = [[3.0, 4.0], [0.0, 2.0]]


@pytest.mark.parametrize(
    "x",
    [
        pa.array(ROWS),
        pa.chunked_array([ROWS[:1], ROWS[1:]]),
        pl.Series(ROWS),
    ],
    ids=lambda x: str(x.dtype if isinstance(x, pl.Series) else x.type),
)
def test_the_advice_on_a_column_of_ragged_lists_keeps_its_rows(x):
    advice = re.search(r"pass (\S*\))", message(lambda: actkit.l2_normalize(x)))[1]
    assert_allclose(actkit.l2_normalize(eval(advice)), [[0.6, 0.8], [0, 1]], rtol=1e-6)


@pytest.mark.parametrize(("shape", "advice"), [((3, 4, 5), "axis=0"), ((2, 3, 4, 5), "axis=1")])
def test_parameters_for_each_channel_are_told_their_axis(shape, advice):
    x, each = np.full(shape, 8, np.float32), [1, 2, 4]
    calls = {
        lambda **axis: actkit.normalize(x, mean=each, std=1, **axis): [7, 6, 4],
        lambda **axis: actkit.quantize(x, each, **axis): [8, 4, 2],
        lambda **axis: actkit.dequantize(x, each, **axis): [8, 16, 32],
    }
    for call, true in calls.items():
        assert message(call).endswith(f"pass {advice}")
        assert (call(axis=int(advice[-1])) == np.reshape(true, (3, 1, 1))).all()
    for call in (lambda: actkit.add(x, each), lambda: actkit.layer_norm(x, weight=each)):
        assert not re.search("reshape|axis=", message(call))  # the first would scramble, the second reduce elsewhere


def test_fuse_is_offered_only_for_what_it_fuses():
    x = np.ones((2, 3))
    for formula in (lambda x: x - np.median(x), lambda x: np.sort(x), lambda x: x.cumsum()):
        assert "actkit.fuse" not in message(lambda: actkit.kernel(formula)(x))  # noqa: B023
    for formula in (lambda x: x.T, lambda x: x[::-1], lambda x: x if x.max() > 1 else -x):
        assert "actkit.fuse" in message(lambda: actkit.kernel(formula)(x))  # noqa: B023
