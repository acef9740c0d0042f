"""Fitted scikit-learn transformers under `actkit.sklearn.Fused`, beside their own `transform`."""

from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.problem import Problem, require_library, require_type, scaled_error
from benchmarks.timing import Form

COLUMNS = [f"c{number}" for number in range(40)]
TABLES = {
    "array": lambda values: values,
    "pandas": lambda values: require_library("pandas").DataFrame(values, columns=COLUMNS),
    # Each column has memory of its own, as after `read_csv`.
    "pandas_columns": lambda values: require_library("pandas").DataFrame(
        dict(zip(COLUMNS, values.T.copy())), copy=False
    ),
    "polars": lambda values: require_library("polars").DataFrame(dict(zip(COLUMNS, values.T))),
}


def whole_pipeline():
    from sklearn import impute, preprocessing
    from sklearn.pipeline import make_pipeline

    clip = preprocessing.FunctionTransformer(np.clip, kw_args={"a_min": 0, "a_max": 4})
    log = preprocessing.FunctionTransformer(np.log1p)
    return make_pipeline(impute.SimpleImputer(), log, clip, preprocessing.StandardScaler())


def scaler():
    return require_library("sklearn.preprocessing").StandardScaler()


class Transforming(Problem):
    """A table of float64 in which one value in twenty is missing. scikit-learn's result is the true one."""

    def __init__(self, make, library, rows):
        require_library("sklearn")
        values = data.scatter(data.uniform((max(rows, 1000), len(COLUMNS)), 0, 100, np.float64), np.nan, 0.05)
        self.transformer, self.table = make().fit(TABLES[library](values[:1000])), TABLES[library](values[:rows])
        self.true = self.transformer.transform(self.table)
        self.traffic = 2 * self.true.nbytes

    def enter_actkit(self):
        from actkit.sklearn import Fused

        return Form(partial(Fused(self.transformer).transform, self.table), lambda result: result)

    def enter_plain(self):
        return Form(partial(self.transformer.transform, self.table), lambda result: result)

    def error(self, result):
        require_type(result, np.ndarray)
        return scaled_error(result, self.true, np.float64)


PIPELINES = {
    **{f"table/{library}": partial(Transforming, whole_pipeline, library, 200_000) for library in TABLES},
    **{f"row/{library}": partial(Transforming, whole_pipeline, library, 1) for library in TABLES},
    "scaler/array": partial(Transforming, scaler, "array", 200_000),
}
