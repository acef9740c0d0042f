import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit

pytest.importorskip("sklearn")
pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.slow  # scikit-learn takes seconds to load

X = np.random.default_rng(0).normal(size=(30, 3))
Y = np.maximum(X, X / 2) @ [1, 2, 3]


@actkit.kernel
def bent(x, /, slope=0.0):
    return np.where(x > 0, x, slope * x)


def pipeline(kernel, **keywords):
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import FunctionTransformer

    return Pipeline([("bend", FunctionTransformer(kernel, kw_args=keywords)), ("fit", LinearRegression())])


@pytest.mark.parametrize(("kernel", "name"), [(actkit.leaky_relu, "negative_slope"), (bent, "slope")])
def test_a_pipeline_is_cloned_and_pickled(kernel, name):
    from sklearn.base import clone

    model = clone(pipeline(kernel, **{name: 0.5})).fit(X, Y)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), Y, atol=1e-12)
    assert kernel.__name__ in repr(model) and kernel.__name__ in model._repr_html_()


def test_a_frame_keeps_its_columns():
    frame = pd.DataFrame(X, columns=list("abc"))
    pd.testing.assert_frame_equal(pipeline(actkit.relu)[0].fit_transform(frame), frame.clip(lower=0))


@pytest.mark.timeout(300)
def test_a_search_runs_in_worker_processes():
    from joblib import parallel_config
    from sklearn.model_selection import GridSearchCV

    kernels = [actkit.tanh, bent, actkit.kernel(lambda x: np.maximum(x, x / 2))]
    with parallel_config("loky", idle_worker_timeout=1):
        search = GridSearchCV(pipeline(None), {"bend__func": kernels}, cv=2, n_jobs=2, error_score="raise").fit(X, Y)
    assert search.best_index_ == 2 and search.best_score_ > 1 - 1e-12
