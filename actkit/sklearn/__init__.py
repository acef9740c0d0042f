"""Fitted scikit-learn transformers in one pass. This imports scikit-learn, so `import actkit` leaves it for later.

runner      runs a pipeline as passes, and keeps those for as long as its steps are unchanged
passes      which neighbouring steps become one kernel
formulas    one formula for each known transformer
functions   whether a FunctionTransformer's function may join a pass
snapshot    whether a step has changed
tables      arrays and DataFrames as NumPy arrays, and back
"""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

import sklearn
from sklearn.base import BaseEstimator, MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import available_if

from actkit.sklearn.runner import Runner, is_fitted

__all__ = ["Fused"]

if tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 8):  # earlier ones round otherwise
    raise ImportError(f"actkit.sklearn needs scikit-learn 1.8 or later, and this is {sklearn.__version__}")

# An estimator's attributes are pickled, and `transform` must not change them, so the compiled code is kept apart.
_runners: WeakKeyDictionary["Fused", Runner] = WeakKeyDictionary()


def _if_wrapped_has(name: str) -> Callable[[Any], Any]:
    return available_if(lambda self: hasattr(self._wrapped, name))  # type: ignore[no-any-return]


class Fused(TransformerMixin, MetaEstimatorMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[misc, call-arg]
    """A transformer, Pipeline or ColumnTransformer whose neighbouring known steps run as one pass.

    Around a fitted one it works at once, and follows any change to it. `fit` fits a clone, `transformer_`.

    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import Binarizer, StandardScaler
    >>> pipeline = make_pipeline(StandardScaler(), Binarizer()).fit([[1.0], [3.0]])
    >>> actkit.sklearn.Fused(pipeline).transform(np.array([[1.5], [2.5]])).tolist()
    [[0.0], [1.0]]
    """

    _is_exact = False  # whether `transform` must give scikit-learn's very bits

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    @property
    def _wrapped(self) -> Any:
        return getattr(self, "transformer_", self.transformer)

    n_features_in_ = property(lambda self: self._wrapped.n_features_in_)
    feature_names_in_ = property(lambda self: self._wrapped.feature_names_in_)

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        fitted = clone(self.transformer)
        fitted.fit(X, y, **params)
        self._is_exact, self.transformer_ = False, fitted
        return self

    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """The clone's own, which for a step such as TargetEncoder is not `fit` and then `transform`.

        A model may learn its bins or categories from the very bits of this result, so `transform` then keeps to them.
        """
        fitted = clone(self.transformer)
        if not hasattr(fitted, "fit_transform"):
            return self.fit(X, y, **params).transform(X)
        result = fitted.fit_transform(X, y, **params)
        self._is_exact, self.transformer_ = True, fitted
        return result

    def transform(self, X: Any, **params: Any) -> Any:
        wrapped, runner = self._wrapped, _runners.get(self)
        if runner is None or runner.transformer is not wrapped:
            runner = _runners[self] = Runner(wrapped, self._is_exact)
        return wrapped.transform(X, **params) if params else runner.transform(X)

    def explain(self, X: Any) -> str:
        """Transform X, and describe the passes and why any step ran as it is. The text may change between releases."""
        notes: list[str] = []
        Runner(self._wrapped, self._is_exact, notes).transform(X)
        return "\n".join(notes)

    @_if_wrapped_has("inverse_transform")
    def inverse_transform(self, X: Any, **params: Any) -> Any:
        return self._wrapped.inverse_transform(X, **params)

    @_if_wrapped_has("get_feature_names_out")
    def get_feature_names_out(self, input_features: Any = None) -> Any:
        return self._wrapped.get_feature_names_out(input_features)

    @_if_wrapped_has("set_output")
    def set_output(self, *, transform: str | None = None) -> Self:
        self.transformer.set_output(transform=transform)
        self._wrapped.set_output(transform=transform)
        return self

    def set_params(self, **params: Any) -> Self:
        """A parameter reaches the fitted clone too, as it would change what the plain transformer does at once."""
        super().set_params(**params)
        if hasattr(self, "transformer_") and "transformer" in params:
            del self.transformer_
            self._is_exact = False
        elif hasattr(self, "transformer_"):
            self.transformer_.set_params(**{name.partition("__")[2]: value for name, value in params.items()})
        return self

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.transformer)

    def __sklearn_tags__(self) -> Any:
        tags = get_tags(self.transformer)
        tags.transformer_tags = tags.transformer_tags or super().__sklearn_tags__().transformer_tags
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return is_fitted(self._wrapped)


def __dir__() -> list[str]:
    return __all__
