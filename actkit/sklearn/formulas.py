"""One formula for each known transformer. Each rounds where scikit-learn does, so plain arithmetic has its bits.

A formula need not handle what scikit-learn rejects or warns of. It gives NaN or infinity there, and the runner then
leaves the call to scikit-learn.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.impute import SimpleImputer

from actkit.sklearn import tables
from actkit.sklearn.functions import CannotJoin, Formula, function_transformer


def _promoted(ufunc: Any, x: Any, parameter: Any) -> Any:
    """A ufunc in the type that NumPy promotes to, rounded to that of x, as in `x -= parameter`."""
    common = np.result_type(x.dtype, parameter)
    return ufunc(x.astype(common), np.array(parameter, common, ndmin=1)).astype(x.dtype)


def _standard(step: Any, _: Any) -> Formula:
    def apply(x: Any) -> Any:
        x = x - step.mean_.astype(x.dtype) if step.with_mean else x
        return x / step.scale_.astype(x.dtype) if step.with_std else x

    return Formula(apply)


def _min_max(step: Any, _: Any) -> Formula:
    def apply(x: Any) -> Any:
        x = _promoted(np.add, _promoted(np.multiply, x, step.scale_), step.min_)
        return np.clip(x, *np.array(step.feature_range, x.dtype)[:, None]) if step.clip else x

    return Formula(apply)


def _max_abs(step: Any, _: Any) -> Formula:
    def apply(x: Any) -> Any:
        x = _promoted(np.divide, x, step.scale_)
        return np.clip(x, -1, 1) if step.clip else x

    return Formula(apply)


def _robust(step: Any, _: Any) -> Formula:
    def apply(x: Any) -> Any:
        x = _promoted(np.subtract, x, step.center_) if step.with_centering else x
        return _promoted(np.divide, x, step.scale_) if step.with_scaling else x

    return Formula(apply)


def _normalizer(step: Any, _: Any) -> Formula:
    order = {"l1": 1, "l2": 2, "max": np.inf}[step.norm]

    def apply(x: Any) -> Any:
        norm, info = np.linalg.norm(x, order, axis=-1, keepdims=True), np.finfo(x.dtype)
        # scikit-learn leaves a row as it is below 10 eps, where a last bit could decide, and its squares may overflow.
        is_ordinary = (norm > float(info.eps) ** 0.5) & (norm < float(info.max) ** 0.5 / 2)
        return x / np.where(is_ordinary, norm, np.where(norm == 0, 1, np.nan))

    return Formula(apply, nan="rejects", is_exact=step.norm == "max")


def _binarizer(step: Any, _: Any) -> Formula:
    return Formula(lambda x: _promoted(np.greater, x, step.threshold), nan="rejects", is_smooth=False)


def _power(step: Any, _: Any) -> Formula:
    def box_cox(logarithm: Any, power: Any) -> Any:
        return np.where(abs(power) < 1e-19, logarithm, np.expm1(power * logarithm) / power)

    def apply(x: Any) -> Any:
        # These are the types that SciPy computes in. They matter, as a large power magnifies each rounding before it.
        if step.method == "box-cox":
            y = box_cox(np.log(np.where(x > 0, x, np.nan).astype(float)), step.lambdas_.astype(float))
        else:
            common = np.result_type(x.dtype, step.lambdas_)
            power = np.where(x >= 0, step.lambdas_.astype(common), (2 - step.lambdas_).astype(common))
            y = np.copysign(box_cox(np.log1p(abs(x)).astype(common), power), x)
        x = y.astype(x.dtype)
        # No public attribute has the mean and scale of the transformed columns.
        return _standard(step._scaler, None).apply(x) if step.standardize else x

    return Formula(apply, is_exact=False, is_smooth=step.method == "yeo-johnson")


def _imputer(step: Any, sample: Any) -> Formula:
    missing = step.missing_values
    if step.add_indicator or (step.statistics_ != step.statistics_).any():
        raise CannotJoin("it adds or drops columns")
    if not isinstance(missing, Real):
        raise CannotJoin("its missing value is not a number")
    # What it fills in is rounded to the type that it was fitted on, which is not public. So it is asked.
    values = np.asarray(sample)
    gaps = tables.sample(sample, values, None, missing, values.dtype if values.dtype.kind == "f" else float)
    fills = np.asarray(step.transform(gaps))[0]
    if missing != missing:
        return Formula(lambda x: np.where(np.isnan(x), fills, x), nan="fills")
    return Formula(lambda x: np.where(_promoted(np.equal, x, missing), fills, x), nan="rejects", is_smooth=False)


# What makes each class's formula from a step and a sample of its input, and the options that it knows beside `copy`.
FORMULAS: dict[type, tuple[Callable[[Any, Any], Formula], str]] = {
    preprocessing.StandardScaler: (_standard, "with_mean with_std"),
    preprocessing.MinMaxScaler: (_min_max, "feature_range clip"),
    preprocessing.MaxAbsScaler: (_max_abs, "clip"),
    preprocessing.RobustScaler: (_robust, "with_centering with_scaling quantile_range unit_variance"),
    preprocessing.Normalizer: (_normalizer, "norm"),
    preprocessing.Binarizer: (_binarizer, "threshold"),
    preprocessing.PowerTransformer: (_power, "method standardize"),
    SimpleImputer: (_imputer, "missing_values strategy fill_value add_indicator keep_empty_features"),
    preprocessing.FunctionTransformer: (
        function_transformer,
        "func inverse_func validate accept_sparse check_inverse feature_names_out kw_args inv_kw_args",
    ),
}
