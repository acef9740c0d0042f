"""A call on one container leaves a dispatch cache entry. That must decline each later call which it does not fit."""

import numpy as np
import pytest

import actkit
from actkit.interop.containers.tables import SHORTEST_RUN
from tests.call.test_array_likes import Readable

pd, pl, pa, xr = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow", "xarray"))

WRITABLE = [np.ma.array, pd.Series, xr.DataArray]
each_kind = pytest.mark.parametrize("make", [*WRITABLE, pl.Series, pa.array])


def ones(make, length=3):
    return make(np.ones(length))


@each_kind
def test_a_container_in_any_position_is_checked_once(counts, make):
    kernel = actkit.kernel(lambda a, x: (a - x, a + x))
    for a in range(5):
        x = ones(make)
        low, high = kernel(float(a), x)
        assert type(low) is type(high) is type(x)
        assert np.asarray([*map(np.asarray, (low, high))]).tolist() == [[a - 1] * 3, [a + 1] * 3]
    assert counts["checks"] == 1


@pytest.mark.parametrize("make", WRITABLE)
def test_an_out_that_is_another_container_is_the_one_written(counts, make):
    kernel, x, out = actkit.kernel(lambda x: x + 1), ones(make), ones(make)
    assert kernel(x, out=x) is kernel(x, out=x) is x and counts["checks"] == 1
    assert kernel(x, out=out) is out
    assert (np.asarray(x).tolist(), np.asarray(out).tolist()) == ([3] * 3, [4] * 3)


@pytest.mark.parametrize("make", [pd.Series, xr.DataArray])
def test_labels_are_not_broadcast(make):
    for _ in range(2):
        actkit.add(ones(make), np.ones(3))
    with pytest.raises(ValueError, match=r"labels|dimensions"):
        actkit.add(ones(make, 1), np.ones(3))


def test_a_mask_is_broadcast_and_never_reduced():
    for _ in range(2):
        actkit.add(np.ma.array([1.0, 2], mask=[1, 0]), np.ones(2))
        actkit.softmax(np.ma.array([1.0, 2]))
        actkit.softmax(np.ma.array([1.0, 2], mask=False))
    assert actkit.add(np.ma.array([1.0], mask=True), np.ones(2)).mask.tolist() == [True, True]
    with pytest.raises(ValueError, match="missing values"):
        actkit.softmax(np.ma.array([1.0, 2], mask=[1, 0]))


def test_nulls_and_other_types_are_noticed():
    for _ in range(2):
        actkit.abs(pl.Series([1.0])), actkit.abs(pa.array([1.0])), actkit.abs(pd.DataFrame([[1.0, 2]], dtype=float))
    assert actkit.abs(pl.Series([-1.0, None])).to_list() == actkit.abs(pa.array([-1.0, None])).to_pylist() == [1, None]
    mixed = pd.DataFrame({"a": [-1.0], "b": [-(2**60) - 1]})
    assert actkit.abs(mixed).equals(mixed.abs())


def test_memory_that_has_become_shared_is_not_written():
    x = ones(pd.Series)
    for _ in range(2):
        actkit.negative(x, inplace=True)
    sharing = x[:]
    assert actkit.negative(x, inplace=True).tolist() == [-1] * 3 and sharing.tolist() == [1] * 3


def test_an_image_beside_a_table_of_several_types_is_read_once():
    offsets = Readable(np.float32([1, 2]))
    assert actkit.add(pd.DataFrame({"a": [0.5], "b": [3]}), offsets).to_numpy().tolist() == [[1.5, 5]]
    assert offsets.reads == 1


def mixed(make, length=3):
    single, count = np.arange(length, dtype=np.float32) - 1, [None, *range(2**60, 2**60 + length - 1)]
    table = pa.table({"single": single, "count": count, "double": single / np.float64(3), "again": -single})
    return make(table)


def nullable(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)


each_table = pytest.mark.parametrize("make", [nullable, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])


@each_table
@pytest.mark.parametrize("formula", [lambda x, y, n: abs(x) * n, lambda x, y, n: (x - y) * n], ids=["1", "2"])
def test_a_small_table_of_several_types_is_checked_once(counts, make, formula):
    kernel = actkit.kernel(formula)
    wanted = {n: actkit.kernel(formula)(mixed(make, n), mixed(make, n), 1.0 * n) for n in range(3, 8)}
    kernel(mixed(make), mixed(make), 1.0)
    before = counts["checks"]
    for n, own in wanted.items():
        assert kernel(mixed(make, n), mixed(make, n), 1.0 * n).equals(own)
    assert counts["checks"] == before


@each_table
def test_a_kernel_that_has_come_to_mix_the_columns_gets_them_all(make):
    state = {"centres": False}
    kernel = actkit.kernel(lambda x: x - x.mean(1, keepdims=True) if state["centres"] else -x)
    x = make(pa.table({"a": np.float32([1]), "b": [3.0]}))
    for centres, wanted in [(False, [-1, -3]), (True, [-1, 1]), (False, [-1, -3])]:
        state["centres"] = centres
        assert [np.asarray(kernel(x)).tolist() for _ in range(3)] == [[wanted]] * 3


@each_table
def test_tables_that_do_not_match_are_refused_after_others_that_do(make):
    for _ in range(2):
        actkit.add(mixed(make), mixed(make))
    renamed = mixed(lambda table: make(table.rename_columns([*"abcd"])))
    for other in (renamed, mixed(make, 4), mixed(lambda table: make(table.select([0, 1])))):
        with pytest.raises(ValueError, match="add: "):
            actkit.add(mixed(make), other)
    with pytest.raises(TypeError, match=r"add: .* holds"):
        actkit.add(mixed(make), mixed(lambda table: make(table.set_column(0, "single", [[*"abc"]]))))


def test_a_repeated_call_on_several_series_joins_their_names_and_masks():
    a, b = pd.Series([1, None, 3], dtype="Int8", name="a"), pd.Series([None, 2, 3], dtype="Int8", name="b")
    by_weight = actkit.kernel(lambda x, /, weight: x * weight)
    for _ in range(3):
        pd.testing.assert_series_equal(actkit.add(a, b), a + b)
        pd.testing.assert_series_equal(actkit.add(a, a), a + a)
        assert by_weight(a, b).name == "a"
        changed = actkit.negative(a)
        changed.iloc[0] = pd.NA
        assert a[0] == 1
    with pytest.raises(ValueError, match="labels"):
        actkit.add(a, b[::-1])


@each_table
def test_a_table_may_be_a_keyword_or_a_default(make):
    x, default = mixed(make), mixed(make)
    kernel = actkit.kernel(lambda x, y=default: x + y)
    wanted = actkit.kernel(lambda x: x + x)(x)
    for _ in range(3):
        for result in (kernel(x, y=x), kernel(x=x, y=x), kernel(x)):
            assert result.equals(wanted)


@pytest.mark.parametrize("make", [pl.Series, pa.array])
def test_a_repeated_call_takes_lone_columns_of_any_length(make):
    for length in (3, SHORTEST_RUN, 2 * SHORTEST_RUN - 1, 2 * SHORTEST_RUN):
        assert np.array_equal(actkit.add(ones(make, length), ones(make, length)), np.full(length, 2))


def test_a_repeated_call_names_the_kernel_if_its_result_cannot_be_held():
    x = pd.DataFrame({"a": np.float32([1]), "b": [3.0]})
    actkit.negative(x, dtype="float16")
    with pytest.raises(TypeError, match="negative: pandas has no nullable float16"):
        actkit.negative(x.astype({"b": "Float64"}), dtype="float16")
