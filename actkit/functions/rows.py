"""Functions of whole rows."""

from typing import Unpack

from actkit.functions.define import NOT_NEGATIVE, Array, CallKeywords, Requirement, built_in, xp

ONE_AXIS = Requirement(lambda axis: axis is not None and not isinstance(axis, tuple), "pass one integer")


@built_in(static=("axis",), axis=ONE_AXIS)
def softmax(x: Array, /, axis: int = -1, **call: Unpack[CallKeywords]) -> Array:
    """exp(x) over its sum along `axis`. A row that is all -inf, or holds +inf or NaN, gives NaN.

    >>> actkit.softmax(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[0.09003057, 0.24472848, 0.66524094],
           [0.01766842, 0.01766842, 0.9646632 ]], dtype=float32)
    """
    e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


@built_in(static=("axis",), axis=ONE_AXIS)
def log_softmax(x: Array, /, axis: int = -1, **call: Unpack[CallKeywords]) -> Array:
    """log(softmax(x)), without underflow.

    >>> actkit.log_softmax(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[-2.407606  , -1.407606  , -0.40760598],
           [-4.0359764 , -4.0359764 , -0.03597625]], dtype=float32)
    """
    shifted = x - xp.max(x, axis=axis, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))


@built_in(eps=NOT_NEGATIVE)
def layer_norm(
    x: Array,
    /,
    *,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: Array = 1e-5,
    **call: Unpack[CallKeywords],
) -> Array:
    """(x - mean)/sqrt(variance + eps) * weight + bias over the last axis, with the biased variance.

    >>> actkit.layer_norm(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[-1.2247356 ,  0.        ,  1.2247356 ],
           [-0.70710576, -0.70710576,  1.4142115 ]], dtype=float32)
    """
    d = x - xp.mean(x, axis=-1, keepdims=True)
    drift = xp.mean(d, axis=-1, keepdims=True)  # the mean's rounding error, which matters if the variance is small
    y = (d - drift) / xp.sqrt(xp.var(x, axis=-1, keepdims=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@built_in(eps=NOT_NEGATIVE)
def rms_norm(x: Array, /, *, weight: Array | None = None, eps: Array = 1e-6, **call: Unpack[CallKeywords]) -> Array:
    """x/sqrt(mean(x²) + eps) * weight over the last axis.

    >>> actkit.rms_norm(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[0.46291  , 0.92582  , 1.38873  ],
           [0.       , 0.       , 1.7320507]], dtype=float32)
    """
    y = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps)
    return y if weight is None else y * weight


@built_in(static=("axis",), axis=ONE_AXIS, eps=NOT_NEGATIVE)
def l2_normalize(x: Array, /, axis: int = -1, *, eps: Array = 1e-12, **call: Unpack[CallKeywords]) -> Array:
    """x/max(‖x‖, eps) along `axis`.

    >>> actkit.l2_normalize(np.float32([[1, 2, 3], [0, 0, 4]]))
    array([[0.26726124, 0.5345225 , 0.8017837 ],
           [0.        , 0.        , 1.        ]], dtype=float32)
    """
    squares = xp.sum(x * x, axis=axis, keepdims=True)
    norm = xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))  # a zero row's gradient stays finite
    return x / xp.maximum(norm, eps)
