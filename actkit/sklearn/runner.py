"""Run a pipeline as passes, and keep those for as long as its steps are unchanged."""

import copy
from collections.abc import Iterator
from functools import partial
from operator import call
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from actkit.sklearn import tables
from actkit.sklearn.formulas import FORMULAS
from actkit.sklearn.passes import Pass, needs_bits, plan
from actkit.sklearn.snapshot import Snapshot
from actkit.support.caches import BoundedDict

_OPENED = {Pipeline, ColumnTransformer, *FORMULAS}


class Runner:
    """Stands for a transformer. If `is_exact`, what follows it needs scikit-learn's very bits."""

    def __init__(self, transformer: Any, is_exact: bool = False, notes: list[str] | None = None) -> None:
        self.transformer, self._is_exact, self._notes = transformer, is_exact, notes
        self._state: tuple[Snapshot, list[Any], BoundedDict[Any, Pass]] | None = None  # threads replace it as a whole

    def transform(self, X: Any) -> Any:
        if (state := self._state) is None or not state[0].holds():
            state = self._state = Snapshot(self.transformer, _OPENED), self._steps(), BoundedDict(64)
        _, steps, passes = state
        at, output = 0, get_config()["transform_output"]
        while at < len(steps):
            values, form = tables.unwrap(X) if type(steps[at]) in FORMULAS else (None, None)
            found = passes.get(key := (at, form, output))
            if found is None or (found.guards and not all(map(call, found.guards))):
                found = passes.add(key, plan(steps[at:], X, values, self._is_exact))
            length, kernel, reason, frame, keeps_index, may_overwrite, _ = found
            if kernel:
                if may_overwrite and tables.is_large_copy(values, X):  # this spares a second table's page faults
                    kernel = partial(kernel, out=(values, np.empty(X.shape[1], np.bool)))
                result, doubts = kernel(values)
                if True in doubts.tobytes():  # `any` would take as long as a row does
                    kernel, result, reason = None, None, "the data has a value that one of them may reject or warn of"
            if self._notes is not None:
                names = ", ".join([type(step).__name__ for step in steps[at : at + length]])
                self._notes.append(f"one pass: {names}" if kernel else f"scikit-learn runs {names}: {reason}")
            if kernel:
                X = result if frame is None else tables.wrap(result, frame, X.index.view() if keeps_index else None)
            else:
                for step in steps[at : at + length]:
                    X = step.transform(X)
            at += length
        return X

    def _steps(self) -> list[Any]:
        """A ColumnTransformer selects and stacks columns itself, as a copy that has runners for its parts."""
        steps = [*_flattened(self.transformer)]
        for at, step in enumerate(steps):
            if type(step) is ColumnTransformer and is_fitted(step):
                runner = partial(Runner, is_exact=self._is_exact or needs_bits(steps[at + 1 :]), notes=self._notes)
                steps[at] = copied = copy.copy(step)
                copied.n_jobs = step.n_jobs if self._notes is None else None  # another process would keep its notes
                copied.transformers_ = [
                    (name, part if isinstance(part, str) else runner(part), columns)
                    for name, part, columns in step.transformers_
                ]
        return steps

    get_feature_names_out = property(lambda self: self.transformer.get_feature_names_out)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.transformer, self._is_exact)


def is_fitted(transformer: Any) -> bool:
    try:
        check_is_fitted(transformer)
    except NotFittedError:
        return False
    return True


def _flattened(step: Any) -> Iterator[Any]:
    if type(step) is Pipeline and hasattr(step, "transform") and is_fitted(step):
        for _, each in step.steps:
            yield from () if each is None or each == "passthrough" else _flattened(each)
    else:
        yield step
