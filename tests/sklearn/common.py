"""The truth is the plain transformer: its result in every respect, its error, its warnings and its writes."""

import copy
import warnings

import numpy as np
import pandas as pd
import polars as pl
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from actkit.sklearn import Fused

NAMES = list("abcde")
CONTAINERS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda values: np.repeat(values, 2, axis=0)[::-2],
    "pandas": lambda values: pd.DataFrame(values, columns=NAMES, index=np.arange(len(values))[::-1]),
    "unnamed": lambda values: pd.DataFrame(values),
    "polars": lambda values: pl.DataFrame(values, schema=NAMES, orient="row", nan_to_null=True),
}


def table(seed=0, dtype=np.float64, gaps=0.0, low=0.5, rows=60):
    rng = np.random.default_rng(seed)
    values = rng.uniform(low, 9, (rows, len(NAMES))).astype(dtype)
    if gaps and values.dtype.kind == "f":
        values[rng.random(values.shape) < gaps] = np.nan
    return values


def outcome(transformer, X):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = transformer.transform(X)
        except Exception as error:
            result = error
    return result, [(each.category, str(each.message)) for each in caught]


def dense(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X)


def assert_same(plain, X, fused=None, exact=False):
    """Gives the result, which may be an exception."""
    mine, theirs = copy.deepcopy(X), copy.deepcopy(X)
    if type(X) is np.ndarray and not X.flags.forc:  # a copy would be contiguous
        mine, theirs = (np.repeat(X[::-1], 2, axis=0)[::-2] for _ in range(2))
    (got, warned), (true, truly_warned) = outcome(fused or Fused(plain), mine), outcome(plain, theirs)
    assert type(got) is type(true), (got, true)
    assert warned == truly_warned
    assert_array_equal(dense(mine).astype(str), dense(theirs).astype(str))
    if isinstance(true, Exception):
        assert str(got) == str(true)
        return got
    assert (got is mine) == (true is theirs)
    if isinstance(true, pd.DataFrame):
        pd.testing.assert_index_equal(got.index, true.index, exact=True)
        pd.testing.assert_index_equal(got.columns, true.columns, exact=True)
        assert (list(got.dtypes), got.attrs, got.flags) == (list(true.dtypes), true.attrs, true.flags)
    elif isinstance(true, pl.DataFrame):
        assert got.schema == true.schema and got.null_count().equals(true.null_count())
    elif isinstance(true, np.ndarray):
        assert (got.flags.c_contiguous, got.flags.f_contiguous) == (true.flags.c_contiguous, true.flags.f_contiguous)
        assert got.flags.writeable == true.flags.writeable
    values, true = dense(got), dense(true)
    assert (values.dtype, values.shape) == (true.dtype, true.shape)
    if exact or true.dtype.kind != "f":
        assert_array_equal(values, true)
    else:  # A step may be float32 although the result is not, and scaling a column magnifies its last bits.
        tolerance = 200 * np.finfo(np.float32 if np.float32 in (true.dtype, dense(X).dtype) else float).eps
        assert_allclose(values, true, rtol=tolerance, atol=tolerance)
    return got


def passes(plain, X):
    """The number of steps in each pass, and 0 for steps that scikit-learn ran."""
    with warnings.catch_warnings(action="ignore"):
        lines = Fused(plain).explain(copy.deepcopy(X)).splitlines()
    return [line.count(",") + 1 if line.startswith("one pass") else 0 for line in lines]
