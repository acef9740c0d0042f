"""Fitted scikit-learn transformers under `actkit.sklearn.Fused`, beside their own `transform`."""

from functools import partial

import numpy as np

import actkit
from benchmarks import data
from benchmarks.problem import Problem, require_library, require_type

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
    require_library("sklearn")
    from sklearn import impute, preprocessing
    from sklearn.pipeline import make_pipeline

    clip = preprocessing.FunctionTransformer(np.clip, kw_args={"a_min": 0, "a_max": 4})
    log = preprocessing.FunctionTransformer(np.log1p)
    return make_pipeline(impute.SimpleImputer(), log, clip, preprocessing.StandardScaler())


def scaler():
    return require_library("sklearn.preprocessing").StandardScaler()


def gappy_table(rows):
    """Of float64, with one value in twenty missing. It has at least the thousand rows to fit on."""
    return data.scatter(data.uniform((max(rows, 1000), len(COLUMNS)), 0, 100, np.float64), np.nan, 0.05)


class Transforming(Problem):
    """scikit-learn's result is the true one."""

    dtype = np.dtype(np.float64)

    def __init__(self, make, library, rows):
        values = gappy_table(rows)
        transformer, table = make().fit(TABLES[library](values[:1000])), TABLES[library](values[:rows])
        self.true = transformer.transform(table)
        self.traffic = 2 * self.true.nbytes
        self.enter("actkit", actkit.sklearn.Fused(transformer).transform, table)
        self.enter("plain", transformer.transform, table)

    def read(self, result):
        require_type(result, np.ndarray)
        return result


PIPELINES = {
    **{f"table/{library}": partial(Transforming, whole_pipeline, library, 200_000) for library in TABLES},
    **{f"row/{library}": partial(Transforming, whole_pipeline, library, 1) for library in TABLES},
    "scaler/array": partial(Transforming, scaler, "array", 200_000),
}
