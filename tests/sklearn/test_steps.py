"""`Fused` against the plain transformers: every option of each step, and seeded pipelines of them."""

import itertools
import random
import warnings

import numpy as np
import pytest

pytest.importorskip("sklearn")
pytest.importorskip("pandas")
pytest.importorskip("polars")

import pandas as pd
import polars as pl
from joblib import parallel_config
from scipy import sparse
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
)

import actkit
from actkit.sklearn import Fused
from tests.sklearn.common import CONTAINERS, NAMES, assert_same, passes, table

pytestmark = pytest.mark.slow  # scikit-learn takes seconds to load


def every(kind, **options):
    return [kind(**dict(zip(options, values))) for values in itertools.product(*options.values())]


def function(func, **options):
    return FunctionTransformer(func, feature_names_out="one-to-one", **options)


def fitted(*steps, on):
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(*map(clone, steps)).fit(on.clone() if isinstance(on, pl.DataFrame) else on.copy())


BOTH, WEIGHTS = (True, False), np.float32([1, 2, 3, 4, 5])
LOG, CLIP = function(np.log1p), function(np.clip, kw_args={"a_min": 0.1, "a_max": 2})
EXACT = [
    *every(StandardScaler, with_mean=BOTH, with_std=BOTH),
    *every(MinMaxScaler, feature_range=[(0, 1), (-1, 0.3)], clip=BOTH),
    *every(MaxAbsScaler, clip=BOTH),
    *every(RobustScaler, with_centering=BOTH, with_scaling=BOTH),
    RobustScaler(quantile_range=(10, 90), unit_variance=True),
    *every(Binarizer, threshold=[2, 2.1, np.float64(2.1)]),
    *every(SimpleImputer, strategy=["mean", "median", "most_frequent", np.nanmax], keep_empty_features=BOTH),
    *every(SimpleImputer, strategy=["constant"], fill_value=[None, 0.1], missing_values=[np.nan, 3]),
    Normalizer("max"),
    CLIP,
    function(lambda x: np.where(x > 3, x * WEIGHTS, np.round(x, 1)) ** 2, validate=True),
]
INEXACT = [
    *every(Normalizer, norm=["l1", "l2"]),
    *every(PowerTransformer, method=["box-cox", "yeo-johnson"], standardize=BOTH),
    LOG,
    function(lambda x: np.sign(x) * np.log1p(abs(x)) / 3),
    function(actkit.leaky_relu, kw_args={"negative_slope": 0.5}),
]


def takes_nan(step):
    rejects = isinstance(step, Normalizer | Binarizer) or getattr(step, "validate", False)
    return not rejects and getattr(step, "missing_values", np.nan) is np.nan


def name_of(step):
    return getattr(getattr(step, "func", None), "__name__", None) or "".join(repr(step).split()).partition("<")[0]


@pytest.mark.parametrize("step", EXACT + INEXACT, ids=name_of)
def test_each_option_is_fused_and_right(step):
    low = 0.5 if step is LOG or getattr(step, "method", "") == "box-cox" else -4
    train, X = (table(seed, gaps=0.1 * takes_nan(step), low=low) for seed in (0, 1))
    X[0] = 2.1, 3, 2, 0.5, 20
    for trained_in, dtype in [(np.float64, np.float64), (np.float64, np.float32), (np.float32, np.float64)]:
        plain = fitted(step, on=train.astype(trained_in))
        assert passes(plain, X.astype(dtype)) == [1]
        assert_same(plain, X.astype(dtype), exact=step in EXACT)
    for bad in (np.nan, np.inf, -np.inf, 0, -2, 1e308):
        X[1, 1] = bad
        assert_same(plain, X, exact=step in EXACT)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_a_pipeline_is_one_pass_for_each_container(container, output):
    wrap = CONTAINERS[container]
    clip = CLIP if output != "polars" else function(np.abs)  # on Polars frames, only a ufunc is fused
    plain = fitted(SimpleImputer(), LOG, clip, StandardScaler(), on=wrap(table(gaps=0.1)))
    fused = Fused(plain)
    with config_context(transform_output="default"):
        assert_same(plain, wrap(table(1, gaps=0.1)), fused)
    with config_context(transform_output=output):
        plain.fit(wrap(table(gaps=0.1)))
        assert passes(plain, wrap(table(1, gaps=0.1))) == [4]
        assert_same(plain, wrap(table(1, gaps=0.1)), fused)
    assert_same(plain, wrap(table(1, gaps=0.1)), fused)  # with the warnings of the steps that now get no names
    plain.set_output(transform=output)
    for rows in (1, 60):
        assert_same(plain, wrap(table(1, gaps=0.1, rows=rows)), fused)


@pytest.mark.parametrize("seed", range(24))
def test_a_seeded_pipeline(seed):
    choose = random.Random(seed).choice
    others = [PCA(), KBinsDiscretizer(encode="ordinal"), SimpleImputer(add_indicator=True), function(None)]
    dtypes = [np.float64, np.float64, np.float32, np.float32, np.int64, np.uint8]
    wrap, plain = CONTAINERS[choose([*CONTAINERS])], None
    while plain is None:
        steps = [clone(choose(EXACT + INEXACT * 3 + others)) for _ in range(choose([2, 3, 4]))]
        for step in steps:
            step.set_params(**{"copy": choose([True, True, False])} if hasattr(step, "copy") else {})
            step.set_output(transform=["default", "default", "pandas", "polars"][seed % 4])
        train = table(seed, choose(dtypes), gaps := choose([0, 0.1]), low=1)
        train[:, 3], train[:, 4] = (
            choose([train[:, 3], 3]),
            choose([train[:, 4], np.nan if train.dtype == float else 1]),
        )
        try:
            plain = fitted(*steps, on=wrap(train))
        except (ValueError, TypeError, AttributeError):  # one of these steps refuses what another gives it
            continue
    fused = Fused(plain)
    for X in (train, table(seed + 1, choose(dtypes), gaps, low=1, rows=choose([1, 70]))):
        assert_same(plain, wrap(X), fused)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, bool, np.float16, np.longdouble, ">f4", object])
def test_other_types(dtype):
    X = table(dtype=dtype, low=1)
    for step in (StandardScaler(), Binarizer(threshold=2), SimpleImputer(strategy="most_frequent"), LOG, CLIP):
        assert_same(fitted(step, on=table()), X)
    plain = fitted(StandardScaler(), MinMaxScaler(), on=table())
    if np.dtype(dtype).kind in "iub":
        assert passes(plain, X) == [2]
        assert_same(fitted(Normalizer(), on=table()), X)
    assert_same(plain, X, exact=True)


def test_inputs_that_are_left_to_scikit_learn():
    X = table()
    plain = fitted(MaxAbsScaler(), MaxAbsScaler(), on=X)
    with warnings.catch_warnings(action="ignore"):
        odd = [sparse.csr_array(X), X.tolist(), np.matrix(X), np.ma.array(X), X[0], X[None], X[:0], X[:, :4], X * 1j]
    for each in odd:
        assert_same(plain, each)
    assert passes(plain, X.tolist()) == [0, 1]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_columns_that_are_mixed_reordered_missing_or_unnamed(library):
    frame = CONTAINERS["pandas"](table()).astype({"a": np.int16, "b": np.float32})
    convert = pl.from_pandas if library == "polars" else lambda x: x
    others = [frame[NAMES[::-1]], frame[NAMES[:4]], frame.assign(f=1), frame.assign(a="x"), frame.convert_dtypes()]
    others += [frame.assign(a=True), frame.astype(np.float32).astype({"a": np.int16})]
    for first in (StandardScaler(), LOG):
        plain = fitted(first, MinMaxScaler(), on=convert(frame))
        fused = Fused(plain)
        assert passes(plain, convert(frame)) == ([0, 1] if first is LOG else [2])
        for X in (convert(frame), *map(convert, others), frame.to_numpy()):
            assert_same(plain, X, fused)
    assert_same(fitted(StandardScaler(), on=table()), convert(frame))


def test_a_function_keeps_a_frames_labels():
    plain, frame = FunctionTransformer(np.log1p), CONTAINERS["pandas"](table())
    fused, noted = Fused(plain), frame.copy()
    noted.attrs["unit"] = "m"
    others = [frame.rename_axis(index="row", columns="feature"), frame.set_flags(allows_duplicate_labels=False)]
    others += [frame.add_prefix("x"), frame.set_axis(pd.RangeIndex(5), axis=1), frame.set_axis([*range(5)], axis=1)]
    fused.transform(frame).index.name = "changed"
    assert frame.index.name is None
    for X in (frame, noted, *others):
        assert_same(plain, X, fused).columns.name = "changed"
        assert_same(plain, X, fused)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_array_of_a_polars_result_is_as_writeable(container):
    X = CONTAINERS[container](table())
    plain = fitted(SimpleImputer(), StandardScaler().set_output(transform="polars"), on=X)
    assert passes(plain, X) == [2]
    assert Fused(plain).transform(X).to_numpy().flags.writeable == plain.transform(X).to_numpy().flags.writeable


@pytest.mark.parametrize("bad", [1, np.inf])
def test_a_large_frame_is_not_overwritten(bad):
    values = np.asfortranarray(table(rows=15_000))
    values[-1, -1] = bad
    columns = dict(zip(NAMES, values.T.copy()))
    plain = fitted(StandardScaler(), on=CONTAINERS["pandas"](table()))
    frames = [pd.DataFrame(columns, copy=False), pd.DataFrame(values, columns=NAMES, copy=False), pl.DataFrame(columns)]
    for X in (*frames, pl.from_numpy(values, NAMES)):
        before = np.array(X)
        if bad == 1:
            assert np.array_equal(Fused(plain).transform(X), plain.transform(pd.DataFrame(before, columns=NAMES)))
        else:
            with pytest.raises(ValueError, match="infinity"):
                Fused(plain).transform(X)
        assert np.array_equal(X, before)


@pytest.mark.parametrize("container", ["C", "pandas"])
def test_a_value_that_a_later_step_rejects(container):
    wrap = CONTAINERS[container]
    cases = [
        ([LOG, MinMaxScaler(clip=True)], -1),
        ([LOG, CLIP, StandardScaler()], -2),
        ([function(np.exp), StandardScaler()], 1000),
        ([SimpleImputer(), CLIP], np.inf),
        ([MinMaxScaler((0, 100)), Binarizer()], 1e308),
        ([StandardScaler(), Normalizer()], np.nan),
        ([LOG, Normalizer()], np.nan),
        ([function(np.nan_to_num), function(np.log), MaxAbsScaler(clip=True)], np.nan),
        ([MaxAbsScaler(), PowerTransformer("box-cox")], 0),
    ]
    for steps, bad in cases:
        plain, X = fitted(*steps, on=wrap(table())), table(1)
        assert passes(plain, wrap(X)) == [len(steps)]
        X[-1, -1] = bad
        fused = Fused(plain)
        for assume_finite in BOTH:
            with config_context(assume_finite=assume_finite):
                assert_same(plain, wrap(X), fused)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_last_bit_does_not_cross_a_threshold(dtype):
    X = np.arange(1, 2001, dtype=dtype).reshape(-1, 5)
    for first in (
        RobustScaler(),
        MinMaxScaler(),
        StandardScaler(),
        LOG,
        function(lambda x: (x / 7) ** 3),
        Normalizer(),
    ):
        head = fitted(first, on=X.astype(float) / 3)
        plain = make_pipeline(head, last := Binarizer())
        assert passes(plain, X) == ([2] if "Scaler" in repr(first) else [0, 1])
        for threshold in head.transform(X).ravel()[::199]:
            last.threshold = float(threshold)
            assert_same(plain, X, exact=True)
    bins = KBinsDiscretizer(399, encode="ordinal", quantile_method="inverted_cdf")
    for first in (LOG, PowerTransformer(), make_column_transformer((LOG, [0, 1]))):
        assert_same(fitted(first, bins, on=X), X, exact=True)
    assert passes(fitted(LOG, StandardScaler(), PCA(), on=X), X) == [2, 0]


@pytest.mark.parametrize("func", [np.degrees, lambda x: np.float_power(x, 2), lambda x: x**3])
def test_a_product_that_numpy_rounds_otherwise_keeps_its_bits_after_fit_transform(func):
    fused, X = Fused(FunctionTransformer(func)), table(rows=2000)
    assert np.array_equal(fused.fit_transform(X), fused.transform(X))


def test_a_scaler_does_not_magnify_a_last_bit():
    spreads = np.random.default_rng(0).gamma([1, 3, 9, 9, 3], [0.1, 0.1, 0.02, 0.1, 0.3], (400, 5))
    X = np.float32([20, 100, 100, 1000, 1000] * (1 + spreads))
    for method in ("box-cox", "yeo-johnson"):
        assert_same(fitted(PowerTransformer(method), on=X), X)
    narrow, columns = np.float32(40 + spreads / 100), make_column_transformer((LOG, [0, 1]))
    for first, last in itertools.product([LOG, columns], [StandardScaler(), MinMaxScaler(), RobustScaler()]):
        assert_same(fitted(first, last, on=narrow), narrow)
    assert passes(fitted(LOG, StandardScaler(), on=narrow), narrow.astype(float)) == [2]


@pytest.mark.parametrize("trained_in", [np.float32, np.float64])
@pytest.mark.parametrize(
    "steps",
    [[PowerTransformer("box-cox")], [PowerTransformer()], [LOG, PCA()], [Normalizer(), PCA(svd_solver="full")]],
    ids=lambda steps: name_of(steps[0]),
)
def test_an_inexact_step_is_as_near_the_truth_as_scikit_learn(steps, trained_in):
    X = np.float32(1000 - 30 * np.random.default_rng(0).gamma(3, 1, (2000, 5)))  # this skew takes a power near 8
    plain = fitted(*steps, on=X.astype(trained_in))
    true = plain.transform(X.astype(float))
    mine, theirs = (np.linalg.norm(each.transform(X) - true, axis=0) for each in (Fused(plain), plain))
    assert passes(plain, X)[0] == 1 and (mine < 1.25 * theirs).all()


def test_steps_that_cancel_and_then_scale_do_not_magnify_a_last_bit():
    X, exp, centre = np.float32(table() * 1e-6), function(np.exp), StandardScaler(with_std=False)
    for steps in (
        [function(lambda x: np.exp(x) - 1), StandardScaler()],
        [exp, function(lambda x: x - 1), MaxAbsScaler()],
        [exp, centre, MaxAbsScaler()],
        [exp, RobustScaler(with_scaling=False), MinMaxScaler()],
        [make_column_transformer((make_pipeline(exp, centre), [0, 1])), StandardScaler()],
        [exp, PCA(whiten=True, svd_solver="full")],
        [exp, PCA(svd_solver="full"), StandardScaler()],
    ):
        assert_same(fitted(*steps, on=X), X)
    assert passes(fitted(LOG, MaxAbsScaler(), on=X), X) == [2]  # a scale alone keeps the relative error


def test_statistics_with_two_axes_are_left_to_scikit_learn():
    plain = StandardScaler().fit(table())
    plain.scale_ = table(rows=2)
    assert isinstance(assert_same(plain, table(rows=1)), ValueError)


def test_a_row_at_the_median_is_not_normalised_from_noise():
    for count in np.float32(np.arange(100_000, 100_030)):
        X = count + np.float32([[-9000], [0], [9000]])
        assert assert_same(fitted(LOG, RobustScaler(), Normalizer(), on=X), X).ravel().tolist() == [-1, 0, 1]
    assert_same(fitted(Normalizer(), on=table()), table() * np.resize([0, 1e-17, 1e-15, 1e200], (60, 1)))


def shifted(x):
    x += 1
    return x


@pytest.mark.parametrize("step", [StandardScaler(copy=False), function(shifted), function(None)], ids=name_of)
def test_a_step_that_works_in_place_still_does(step):
    plain = fitted(step, MinMaxScaler(copy=False), on=table())
    assert passes(plain, table()) == [0, 0]
    assert_same(plain, table(), exact=True)
    plain = fitted(MinMaxScaler(), step, on=table())
    assert passes(plain, table()) == [2]
    assert_same(plain, table(), exact=True)


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x / x.shape[0],
        lambda x: x[:, ::-1],
        lambda x: np.cumsum(x, axis=0),
        lambda x: x * np.ones((2, 5)) if x.ndim else x,
        lambda x: x * ((x > 1) + (x > 2)),
        lambda x: x * (x * 100).astype(np.int16).astype(np.uint8),
        lambda x: np.where(x > np.float64(2.1), x, 0),
        lambda x: np.floor(np.log2(x)),
        lambda x: x * 2 if type(x) is np.ndarray else x,
        lambda x: x + np.random.default_rng(0).normal(size=x.shape),
    ],
)
def test_a_function_that_a_kernel_would_change_runs_as_it_is(func):
    plain, X = FunctionTransformer(func), table(dtype=np.float32, rows=2)
    X[0, 0] = 2.1
    assert passes(plain, X) == [0]
    assert_same(plain, X, exact=True)


def test_a_function_sees_the_class_of_its_input():
    plain = FunctionTransformer(lambda x: x * (2 if isinstance(x, np.ndarray) else 3))
    for wrap in CONTAINERS.values():
        assert_same(plain, wrap(table()), exact=True)
    bounded = FunctionTransformer(lambda x: x.clip(np.nan, 3))  # pandas ignores that bound
    assert not assert_same(bounded, CONTAINERS["pandas"](table()), exact=True).isna().any(axis=None)


def test_a_function_with_side_effects_runs_once_a_call(capsys):
    seen, X, generator = [], table(), np.random.default_rng(0)

    def noting(x):
        seen.append(x)
        return x * 2

    def printing(x):
        print("called")
        return x * 2

    for fused in (Fused(FunctionTransformer(func)) for func in (noting, printing)):
        assert np.array_equal(fused.transform(X), fused.transform(X))
    assert [each is X for each in seen] == [True, True] and capsys.readouterr().out == "called\n" * 2
    noisy = Fused(FunctionTransformer(lambda x: x + generator.random()))
    assert [noisy.transform(X * 0)[0, 0] for _ in range(3)] == np.random.default_rng(0).random(3).tolist()


def test_a_function_follows_what_it_captures():
    state = {"gain": 2.0, "offsets": WEIGHTS.copy()}
    plain, X = FunctionTransformer(lambda x: x * state["gain"] + state["offsets"]), table(dtype=np.float32)
    fused = Fused(plain)
    assert passes(plain, X) == [1]
    changes = [lambda: None, lambda: state["offsets"].fill(7), lambda: state.update(gain=3.0)]
    for change in (*changes, lambda: state.update(gain=np.float64(3))):
        change()
        assert_same(plain, X, fused, exact=True)


def test_a_subclass_or_an_unknown_option_runs_as_it_is():
    class Doubling(StandardScaler):
        def transform(self, X):
            return super().transform(X) * 2

    plain = fitted(MinMaxScaler(), Doubling(), MaxAbsScaler(), MinMaxScaler(), on=table())
    assert passes(plain, table()) == [1, 0, 2]
    plain[2].transform, plain[3].min_ = np.negative, plain[3].min_.tolist()
    assert passes(plain, table()) == [1, 0, 0, 0]
    assert_same(plain, table(), exact=True)


def test_a_long_pipeline_takes_several_passes():
    plain = fitted(*[MinMaxScaler(clip=True)] * 17, on=table())
    assert passes(plain, table()) == [12, 5]
    assert_same(plain, table(1), exact=True)


@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_a_column_transformer(output):
    frame = CONTAINERS["pandas"](table(gaps=0.1)).assign(kind=list("xyz") * 20)
    parts = [(make_pipeline(SimpleImputer(), LOG, StandardScaler()), ["a", "b"]), (MinMaxScaler(), ["c"])]
    parts += [(OneHotEncoder(sparse_output=False), ["kind"]), ("drop", ["d"]), (StandardScaler(), [])]
    columns = make_column_transformer(*parts, remainder=MaxAbsScaler(), n_jobs=2 if output == "pandas" else None)
    columns.set_params(transformer_weights={"minmaxscaler": 2})
    with parallel_config("threading"):
        plain = fitted(clone(columns).set_output(transform=output), clone(RobustScaler()), on=frame)
        fused = Fused(plain)
        assert passes(plain, frame) == [0, 3, 1, 0, 1, 1]
        for X in (frame, frame.iloc[:, ::-1], frame.drop(columns="a"), frame.drop(columns="d"), frame.assign(a=np.inf)):
            assert_same(plain, X, fused)
        plain[0].named_transformers_["minmaxscaler"].min_ += 1
        plain[0].transformer_weights = None
        assert_same(plain, frame, fused)
