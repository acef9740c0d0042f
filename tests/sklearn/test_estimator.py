"""`Fused` as an estimator: fitting, following changes, cloning, pickling and threads."""

import doctest
import gc
import pickle
import pickletools
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("sklearn")
pytest.importorskip("pandas")
pytest.importorskip("polars")

import pandas as pd
from joblib import parallel_config
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils.estimator_checks import check_estimator, check_set_output_transform_pandas

import actkit
from actkit.sklearn import Fused
from actkit.sklearn.snapshot import _UNREAD
from tests.sklearn.common import CONTAINERS, NAMES, assert_same, passes, table

pytestmark = pytest.mark.slow  # scikit-learn takes seconds to load

X = table(gaps=0.1)


def pipeline():
    clip = FunctionTransformer(np.clip, kw_args={"a_min": 1, "a_max": 8.0}, feature_names_out="one-to-one")
    return make_pipeline(SimpleImputer(), clip, "passthrough", make_pipeline(StandardScaler()))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning", "ignore:X .* feature names")
@pytest.mark.parametrize(
    "plain", [StandardScaler(), make_pipeline(MinMaxScaler(), StandardScaler())], ids=["one", "two"]
)
def test_scikit_learns_own_checks(plain):
    def failures(estimator):
        return {each["check_name"] for each in check_estimator(estimator, on_fail=None) if each["status"] == "failed"}

    # A Pipeline does not say that its steps allow NaN, so it fails that check itself.
    assert failures(Fused(plain)) <= ({"check_estimators_nan_inf"} if hasattr(plain, "steps") else set())
    check_set_output_transform_pandas("Fused", Fused(plain))


def test_the_docstrings_example():
    example = doctest.DocTestParser().get_doctest(Fused.__doc__, {"actkit": actkit, "np": np}, "Fused", None, None)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, len(example.examples)) != (0, 0)


def test_fit_fits_a_clone():
    frame, plain = CONTAINERS["pandas"](X), pipeline()
    fused = Fused(plain)
    with pytest.raises(NotFittedError):
        fused.transform(frame)
    result = fused.fit_transform(frame)
    assert not hasattr(plain[0], "statistics_") and not hasattr(clone(fused), "transformer_")
    assert np.array_equal(result, plain.fit_transform(frame))
    assert (fused.n_features_in_, [*fused.feature_names_in_], [*fused.get_feature_names_out()]) == (5, NAMES, NAMES)
    assert_same(plain.fit(frame * 2), frame, fused.fit(frame * 2), exact=True)
    assert_same(plain.set_output(transform="pandas"), frame, fused.set_output(transform="pandas"), exact=True)
    assert isinstance(clone(fused).fit_transform(frame), pd.DataFrame)


def test_fit_transform_is_the_transformers_own():
    kinds, y = table(dtype=int), table(1)[:, 0]
    plain = TargetEncoder(cv=KFold(3))
    assert np.array_equal(Fused(plain).fit_transform(kinds, y), plain.fit_transform(kinds, y))


def test_a_later_step_meets_the_bits_that_it_was_fitted_on():
    counts, plain = np.arange(600.0).reshape(-1, 2), make_pipeline(FunctionTransformer(np.log1p), StandardScaler())
    model = make_pipeline(fused := Fused(plain), OneHotEncoder()).fit(counts)  # it rejects a value that is new
    assert pickle.loads(pickle.dumps(model)).transform(counts).sum() == counts.size
    assert_same(plain.fit(counts), counts, fused, exact=True)
    assert fused.fit(counts).explain(counts) == "one pass: FunctionTransformer, StandardScaler"


def test_it_has_only_the_methods_of_what_it_wraps():
    assert not hasattr(Fused(Binarizer()), "inverse_transform")
    assert not hasattr(Fused(FunctionTransformer()), "get_feature_names_out")
    fused = Fused(StandardScaler()).fit(X)
    assert np.allclose(fused.inverse_transform(fused.transform(X)), X, equal_nan=True)
    with pytest.raises(AttributeError, match="transform"):
        Fused(make_pipeline(StandardScaler(), LinearRegression()).fit(table(), table()[:, 0])).transform(X)


def test_parameters_of_a_call_are_passed_on():
    data, weights = table(), np.arange(60.0)
    true = StandardScaler().fit(data, sample_weight=weights)
    with config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight="weights")
        routed = make_pipeline(Fused(scaler)).fit(data, weights=weights)
        assert np.array_equal(routed.transform(data), true.transform(data))
    assert Fused(true).transform(data, copy=False) is data


CHANGES = {
    "refit": lambda p: p.fit(X * 2),
    "partial_fit": lambda p: p[-1][0].partial_fit(table(1) * 3),
    "in place": lambda p: p[-1][0].mean_.fill(1),
    "a new array": lambda p: setattr(p[-1][0], "scale_", np.full(5, 3.0)),
    "a fill": lambda p: p[0].statistics_.fill(5),
    "an empty column": lambda p: p[0].statistics_.put(0, np.nan),
    "set_params": lambda p: p.set_params(pipeline__standardscaler__with_mean=False),
    "a keyword": lambda p: p[1].kw_args.update(a_max=5),
    "a keyword's type": lambda p: p[1].kw_args.update(a_max=np.float64(8)),
    "a function": lambda p: p[1].set_params(func=np.negative, kw_args=None),
    "a step": lambda p: p.set_params(functiontransformer="passthrough"),
    "one more step": lambda p: p[-1].steps.append(("last", Binarizer())),
    "set_output": lambda p: p[-1].set_output(transform="pandas"),
    "names": lambda p: setattr(p[0], "feature_names_in_", np.array(NAMES, object)),
    "a count": lambda p: setattr(p[0], "n_features_in_", 4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_change(change):
    plain, data = pipeline().fit(X), X.astype(np.float32)
    fused = Fused(plain)
    assert passes(plain, data) == [3]
    before = assert_same(plain, data, fused, exact=True)
    CHANGES[change](plain)
    after = assert_same(plain, data, fused, exact=True)
    assert change == "names" or type(after) is not np.ndarray or not np.array_equal(before, after)


def test_no_result_depends_on_the_attributes_whose_contents_are_not_watched():
    plain = make_pipeline(StandardScaler(), MinMaxScaler(clip=True), MaxAbsScaler()).fit(X)
    before = assert_same(plain, X, fused := Fused(plain), exact=True)
    for step in plain:
        for name in _UNREAD & {*vars(step)}:
            if isinstance(value := getattr(step, name), np.ndarray):
                value.fill(-7)
            else:
                setattr(step, name, float(value))
    assert np.array_equal(assert_same(plain, X, fused, exact=True), before, equal_nan=True)


def test_a_keyword_is_watched_whatever_its_name():
    plain, data = FunctionTransformer(lambda x, var_: x / var_, kw_args={"var_": 3.0}), X.astype(np.float32)
    assert_same(plain, data, fused := Fused(plain), exact=True)
    plain.kw_args["var_"] = np.float64(3)
    assert_same(plain, data, fused, exact=True)


def test_set_params_reaches_the_fitted_clone():
    fused = Fused(Binarizer(threshold=100)).fit(table())
    assert not fused.transform(table()).any()
    assert fused.set_params(transformer__threshold=0).transform(table()).all()
    assert_same(other := StandardScaler().fit(X), X, fused.set_params(transformer=other), exact=True)


def test_a_result_is_new_and_nothing_is_kept_alive():
    fused = Fused(pipeline().fit(X))
    first, second = fused.transform(X), fused.transform(X)
    assert not np.shares_memory(first, second)
    reference = weakref.ref(fused.transformer[0])
    del fused
    gc.collect()
    assert reference() is None


def test_threads_each_have_their_own_configuration():
    plain = make_pipeline(MinMaxScaler()).fit(X)
    fused, true = Fused(plain), plain.transform(X)

    def work(number):
        with config_context(transform_output="pandas" if number % 2 else "default"):
            result = fused.transform(X[number:])
        return isinstance(result, pd.DataFrame) == number % 2 and np.array_equal(result, true[number:], equal_nan=True)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [*range(60)] * 5))


@pytest.mark.timeout(300)
def test_a_search_and_a_column_transformer_run_in_worker_processes():
    data = table()
    y, name = np.clip(data, 1, 5).sum(axis=1), "transformer__functiontransformer__kw_args"
    grid = [{"a_min": 1, "a_max": top} for top in (3, 5, 8)]
    with parallel_config("loky", idle_worker_timeout=1):
        model = make_pipeline(Fused(pipeline()), LinearRegression())
        search = GridSearchCV(model, {f"fused__{name}": grid}, cv=2, n_jobs=2, error_score="raise").fit(data, y)
        columns = make_column_transformer((pipeline(), [0, 1]), (MinMaxScaler(), [2]), n_jobs=2).fit(X)
        assert_same(columns, X, exact=True)
    assert search.best_index_ == 1 and search.best_score_ > 1 - 1e-12


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_pickle_loads():
    """It holds a StandardScaler that `fit` gave the rows (0, 10) and (2, 30). Never write it again."""
    stored = (Path(__file__).parents[1] / "interop" / "pickles" / "sklearn_fused.pickle").read_bytes()
    fused = pickle.loads(stored)
    assert fused.transform(np.float64([[3, 0]])).tolist() == [[2, -2]]
    for data in (stored, pickle.dumps(fused, 4)):
        assert pickle.loads(data).explain(np.float64([[3, 0]])) == "one pass: StandardScaler"
        words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
        assert {word for word in words if word.startswith("actkit")} == {"actkit.sklearn"}
