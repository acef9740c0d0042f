"""Which neighbouring steps become one kernel.

The kernel also reports whether it met a NaN or an infinity that one of them would reject or warn of. If so, the runner
calls the steps themselves, and so every error and warning is scikit-learn's own.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, PolynomialFeatures, RobustScaler, StandardScaler

from actkit.call.arguments import Definition
from actkit.call.kernel import Kernel
from actkit.sklearn import tables
from actkit.sklearn.formulas import FORMULAS
from actkit.sklearn.functions import CannotJoin, Formula

_MOST_STEPS = 12  # in a pass; a transformer has up to four arrays, and a kernel up to 64
_NUMBERS = np.typecodes["AllInteger"] + "?efd"
_CONTINUOUS = {StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler, PolynomialFeatures}


class Pass(NamedTuple):
    length: int = 1  # in steps
    kernel: Any = None  # None for a step that runs as it is
    reason: str = ""  # why it does
    frame: Any = None  # the sample's result, if that is a DataFrame
    keeps_index: bool = False
    may_overwrite: bool = False  # its result could take the place of a frame's gathered columns
    guards: tuple[Callable[[], bool], ...] = ()


def needs_bits(steps: list[Any], dtype: Any = np.float32) -> bool:
    """Whether these steps might turn a last bit of their input into another bin or category, or magnify it."""
    # A projection may cancel to a column of rounding errors, which is harmless only if nothing scales it up.
    if steps and type(steps[-1]) in (PCA, TruncatedSVD) and not getattr(steps[-1], "whiten", False):
        steps = steps[:-1]
    return any(type(step) not in _CONTINUOUS for step in steps) or _magnifies(steps, dtype, offset=1)


def _magnifies(steps: list[Any], dtype: Any, offset: float) -> bool:
    """Whether a last bit would show after these steps, because what they subtract is large beside their scale.

    `offset` bounds all that has been subtracted so far, in the units of the latest result.
    """
    for step in steps:
        fitted = vars(getattr(step, "_scaler", step))  # a PowerTransformer ends with a StandardScaler
        centre, scale = fitted.get("mean_", fitted.get("center_")), fitted.get("scale_")
        if "min_" in fitted:
            offset = np.max(offset * np.abs(scale) + np.abs(fitted["min_"]))
        else:
            offset = np.max((offset + np.abs(0 if centre is None else centre)) / np.abs(1 if scale is None else scale))
        if not offset <= np.finfo(dtype).eps ** -0.4:  # this is 600 in float32
            return True
    return False


def plan(steps: list[Any], X: Any, values: Any, is_exact: bool) -> Pass:
    """The longest pass that starts with the first of these steps."""
    if type(steps[0]) is ColumnTransformer:
        return Pass(reason="it selects columns for the parts that follow, and stacks their results")
    if values is None or values.dtype.char not in _NUMBERS:
        return Pass(reason="its input is not a table of numbers" if type(steps[0]) in FORMULAS else "it is not known")
    formulas, results, reason = list[Formula](), list[Any](), ""
    sample, dtype = tables.sample(X, values, tables.SAMPLE_INDEX), tables.FLOATS[0]
    for step in steps[:_MOST_STEPS]:
        try:
            with np.errstate(all="ignore"):
                formula, result = _formula(step, sample), step.transform(sample)
            made, _ = tables.unwrap(result)
            if made is None or made.shape != (2, values.shape[1]) or made.dtype not in tables.FLOATS:
                raise CannotJoin("its result is not a table of float32 or float64")
            if not formulas and (formula.is_in_place or not getattr(step, "copy", True)):
                raise CannotJoin("it overwrites or returns its input")
            if not formulas and formula.nan == "unchecked" and not tables.is_uniform(X):
                raise CannotJoin("its columns differ in type, or it has attrs or flags")
        except Exception as error:  # if this is scikit-learn's own, the step raises it again when it runs
            reason = str(error).partition("\n")[0]
            break
        if formulas and made.dtype != dtype:  # a kernel has one working type
            break
        dtype = made.dtype
        formulas.append(formula)
        # Polars hides the order of the step's array, but shares an F one, and then `to_numpy` is read-only.
        results.append((result, tables.order_of(np.asarray(sample) if tables.is_frame(result, "polars") else made)))
        sample = tables.sample(result, made, getattr(result, "index", None))

    first = next((at for at, each in enumerate(formulas) if not each.is_exact), len(formulas))
    if first < len(formulas):
        is_smooth = all(each.is_smooth for each in formulas[first + 1 :]) and not is_exact
        if not is_smooth or needs_bits(steps[len(formulas) :], dtype) or _magnifies(steps[first:], dtype, offset=0):
            formulas, reason = formulas[:first], "a later step could turn a last bit of its result into more"
    return _pass(formulas, values, *results[len(formulas) - 1]) if formulas else Pass(reason=reason)


def _formula(step: Any, sample: Any) -> Formula:
    if type(step) not in FORMULAS:
        raise CannotJoin("it is not known")
    make, options = FORMULAS[type(step)]
    for name, value in [*vars(step).items()]:
        is_fitted = name.startswith("_") or name.endswith("_")
        if not is_fitted and name not in ("copy", *options.split()):
            raise CannotJoin(f"its option {name} is not known")
        if name.endswith("_") and np.ndim(value) > 0 and (type(value), np.ndim(value)) != (np.ndarray, 1):
            raise CannotJoin(f"its {name} is not a plain array of one axis")
    has_names = {*map(type, getattr(sample, "columns", ()))} == {str}
    if getattr(step, "validate", True) and has_names != hasattr(step, "feature_names_in_"):
        raise CannotJoin("it warns of feature names")
    return make(step, sample)


def _pass(formulas: list[Formula], values: Any, result: Any, order: str) -> Pass:
    dtype = np.asarray(result).dtype

    def steps(x: Any, widest: Any = None) -> Any:
        """A sum is finite only if all its terms are. A NaN that came with the data, and may stay, is left out."""
        x, may_be_nan = x.astype(dtype), True
        total: Any = np.where(np.isnan(x), 0, x) if formulas[0].nan == "keeps" else 0
        for formula in formulas:
            if formula.nan == "rejects" and may_be_nan:
                total = total + x
            may_be_nan &= formula.nan in ("keeps", "unchecked")
            was_nan, x = np.isnan(x), formula.apply(x.copy()).astype(dtype)
            total = total + (np.where(was_nan & np.isnan(x), 0, x) if may_be_nan else x)
        # Only a reduction along the contiguous axis shares the loop that writes the result.
        return x, ~np.isfinite(total.sum(axis=-1 if order == "C" else 0))

    # Like a built-in, it has no guards of its own: the snapshot and the pass's guards cover all that it reads.
    kernel: Any = Kernel(Definition("Fused", steps, inspect.signature(steps), built_in=True))
    is_alike = (values.dtype, tables.order_of(values)) == (dtype, order)
    widest = np.ones(1, dtype)  # as an operand, it sets the working type; `dtype=` would convert the flags too
    return Pass(
        length=len(formulas),
        kernel=kernel if is_alike else partial(kernel, widest=widest, order=order),
        frame=None if type(result) is np.ndarray else result,
        keeps_index=[*getattr(result, "index", ())] == tables.SAMPLE_INDEX,
        may_overwrite=is_alike and order == "F",
        guards=tuple(each.holds for each in formulas if each.holds),
    )
