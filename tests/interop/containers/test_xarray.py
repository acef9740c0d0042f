import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from tests.interop.common import both, softmax, summary

xr = pytest.importorskip("xarray")
assert_identical = xr.testing.assert_identical


@pytest.fixture
def x():
    coords = {"time": [10, 20], "band": ("band", list("rgb"), {"kind": "colour"}), "day": ("time", [1, 2]), "site": 7}
    return xr.DataArray(np.float32([[-1, 2, 3], [4, -5, 6]]), coords, ("time", "band"), "level", {"unit": "m"})


def test_everything_but_the_values_is_kept(x):
    assert_identical(actkit.abs(x), x.copy(data=abs(x.data)))
    assert_identical(actkit.abs(x[0, 0]), x[0, 0].copy(data=np.float32(1)))
    stacked = x.stack(cell=("time", "band"))
    assert_identical(actkit.abs(stacked).unstack(), stacked.copy(data=abs(stacked.data)).unstack())
    assert_identical(both(x)[1], x.copy(data=x.data > 0))
    assert actkit.backend_for(x).name == "numpy" and "backend: numpy" in actkit.abs.explain(x)


def test_arrays_broadcast_by_name(x):
    depth = xr.DataArray(np.float32([1, 2]), {"depth": [0, 5]})
    for other in (x.T, x.mean("band"), x.isel(time=0, drop=True), depth, np.float32([1, 2, 3])):
        xr.testing.assert_equal(actkit.subtract(x, other), x - other)
    xr.testing.assert_equal(
        actkit.normalize(x, mean=x.mean("band"), std=x.max("time")), (x - x.mean("band")) / x.max("time")
    )
    x = x.drop_vars("day")
    xr.testing.assert_equal(actkit.subtract(x, x.isel(time=0)), x - x.isel(time=0))


def test_labels_that_differ_are_never_aligned_or_ignored(x):
    for other in (x[::-1], x[:1], x.assign_coords(site=8), x.assign_coords(day=("time", [3, 4])), np.ones((4, 2, 3))):
        with pytest.raises(ValueError, match=r"add: .*(labels|dimension)"):
            actkit.add(x, other)


def test_an_axis_counts_the_dimensions(x):
    assert_allclose(actkit.softmax(x, x.get_axis_num("time")), softmax(x, 0), rtol=1e-6)


def test_out_is_written_by_name_with_no_copy(x):
    out, memory = xr.zeros_like(x.T), x.data
    assert actkit.negative(x, out=out) is out
    xr.testing.assert_equal(out, -x.T)
    assert actkit.relu(x, inplace=True) is x and memory.min() == 0


def test_whatever_would_lose_a_label_or_mask_raises(x):
    for keywords in ({"out": np.zeros((2, 3))}, {"min": np.ma.array([1, 2, 3])}, {"min": x[0].to_series()}):
        with pytest.raises(TypeError, match="clip: "):
            actkit.clip(x, **keywords)
    for out in (x[::-1].copy(), x.drop_vars("time").copy()):
        with pytest.raises(ValueError, match=r"labels|coordinates"):
            actkit.relu(x, out=out)


def test_an_array_still_in_its_file_is_written_in_memory(x, tmp_path):
    x.to_netcdf(tmp_path / "x.nc", engine="scipy")
    with xr.open_dataarray(tmp_path / "x.nc", cache=False) as stored:
        assert actkit.relu(stored, inplace=True).min() == 0


def test_dask_data_stays_lazy(x):
    lazy = x.chunk(time=1)
    assert actkit.backend_for(lazy).name == "dask" and "backend: dask" in actkit.relu.explain(lazy)
    y = actkit.subtract(x.mean("band"), lazy)
    assert y.chunks == lazy.chunks
    xr.testing.assert_equal(y.compute(), x.mean("band") - x)
    assert actkit.relu(lazy.rename(None)).name is None
    with pytest.raises(TypeError, match="lazy"):
        actkit.relu(lazy, inplace=True)
    assert lazy.chunks


def test_an_axis_means_what_it_would_without_the_decorator(x):
    w = x.isel(time=0, drop=True)
    weighted = actkit.kernel(lambda w, x: actkit.softmax(x) * w / w.sum(axis=0, keepdims=True))
    assert_allclose(weighted(w, x).transpose(*x.dims), softmax(x.data) * w.data / w.data.sum(), rtol=1e-6)
    with pytest.raises(ValueError, match="counts axes"):
        weighted(x.isel(band=0, drop=True), x)


@pytest.mark.parametrize("call", [both, lambda x: actkit.kernel(lambda a, b: (a + b, a - b))(x, x)], ids=["1", "2"])
def test_a_result_has_coordinates_and_attributes_of_its_own(x, call):
    before, (changed, other) = x.copy(deep=True), call(x)
    for part in (changed, *changed.coords.values()):
        part.attrs["note"] = part.encoding["note"] = "changed"
    changed.coords["time"] = [0, 1]
    for untouched in (x, other):
        assert_identical(untouched.copy(data=before.data), before)
        assert not any(part.encoding for part in (untouched, *untouched.coords.values()))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_returned_reduction_loses_the_coordinates_along_its_dimensions(x, lazy):
    if lazy:
        pytest.importorskip("dask")
    expected = x.sum("time"), x.argmax("band"), x.max(), x - x.min("time"), x.sum("time", keepdims=True)
    x = x.chunk(1) if lazy else x
    results = *summary(x), actkit.kernel(lambda x: x.sum(0, keepdims=True))(x)
    for result, true in zip(results, expected, strict=True):
        assert (result.chunks is not None) == lazy
        assert_identical(result.compute(), true.assign_attrs(x.attrs))


@pytest.mark.parametrize(
    "formula", [lambda x, w: x - x.mean(1), lambda x, w: x.sum(0) + x.sum(1), lambda x, w: x.sum(1) * w]
)
def test_two_dimensions_of_one_length_are_not_paired(x, formula):
    with pytest.raises(ValueError, match="would pair the dimension"):
        actkit.kernel(formula)(x[:, :2], x[:, :2].sum("time"))


def test_a_result_of_the_inputs_shape_does_not_take_a_dimension_that_was_reduced(x):
    kernel = actkit.kernel(lambda x: (x[..., None] * np.eye(3)).sum(1))
    for _ in range(2):
        with pytest.raises(ValueError, match="name every"):
            kernel(x)


def test_a_reduced_dimension_may_lie_where_another_does():
    x = xr.DataArray(np.arange(8.0).reshape(2, 2, 2), dims=("batch", "time", "feature"))
    result = actkit.kernel(lambda x: x.sum(1) / x.sum(2).sum(1)[:, None])(x)
    assert_identical(result, x.sum("time") / x.sum(("time", "feature")))


def test_the_out_of_a_reduction_has_the_dimensions_that_are_left(x):
    kernel, true = actkit.kernel(lambda x: x.sum(0)), x.sum("time")
    for source in (x, x.data):
        out = xr.zeros_like(true)
        assert kernel(source, out=out) is out
        assert_identical(out, true)
    with pytest.raises(ValueError, match="out has the dimensions"):
        kernel(x[:, :2], out=x[:, :2].sum("band"))
