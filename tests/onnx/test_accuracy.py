"""ONNX's operators that have no function of their own, against their definitions in mpmath."""

import numpy as np
import pytest

from actkit.onnx import lookup
from reference.ulp import exactly, mp, ulp_error

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])

EPSILON = 2.0**-10
SCALE, BIAS, MEAN, VARIANCE = [0.5, -1, 0.75], [0.25, 0.5, -0.125], [1, -2, 0.5], [4, 9, 16]
root = np.frompyfunc(mp.sqrt, 1, 1)


def per_channel(values):
    return np.reshape(values, (3, 1, 1))


def standardized(x, axis, inside=0.0, outside=0.0):
    deviation = x - x.mean(axis, keepdims=True)
    return deviation / (root((deviation**2).mean(axis, keepdims=True) + inside) + outside)


def batch_normalized(x):
    scale, bias, mean, variance = map(per_channel, (SCALE, BIAS, MEAN, VARIANCE))
    return (x - mean) / root(variance + EPSILON) * scale + bias


# The operator, its further inputs, its attributes and its definition.
NORMALIZATIONS = [
    ("BatchNormalization", [SCALE, BIAS, MEAN, VARIANCE], {"epsilon": EPSILON}, batch_normalized),
    (
        "InstanceNormalization",
        [SCALE, BIAS],
        {"epsilon": EPSILON},
        lambda x: standardized(x, (2, 3), EPSILON) * per_channel(SCALE) + per_channel(BIAS),
    ),
    (
        "LayerNormalization",
        [SCALE, BIAS],
        {"axis": 1, "epsilon": EPSILON},
        lambda x: standardized(x, (1, 2, 3), EPSILON) * SCALE + BIAS,
    ),
    ("LpNormalization", [], {"axis": 2, "p": 1}, lambda x: x / abs(x).sum(2, keepdims=True)),
    ("LpNormalization", [], {"axis": 2, "p": 2}, lambda x: x / root((x**2).sum(2, keepdims=True))),
    ("MeanVarianceNormalization", [], {"epsilon": EPSILON}, lambda x: standardized(x, (0, 2, 3), outside=EPSILON)),
    (
        "RMSNormalization",
        [SCALE],
        {"axis": -2, "epsilon": EPSILON},
        lambda x: x / root((x**2).mean((2, 3), keepdims=True) + EPSILON) * SCALE,
    ),
]


@pytest.mark.parametrize("data", ["ordinary", "offset", "huge", "tiny"])
@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes", "definition"), NORMALIZATIONS, ids=[row[0] for row in NORMALIZATIONS]
)
def test_a_normalization_is_within_4_ulp_of_its_largest_result(
    dtype, op_type, parameters, attributes, definition, data
):
    info, noise = np.finfo(dtype), np.random.default_rng(0).uniform(-1, 1, (2, 3, 7, 3))
    x = dtype(
        {"ordinary": noise, "offset": noise + 1e4, "huge": noise * info.max, "tiny": noise * info.tiny**0.75}[data]
    )
    result = lookup(op_type)(x, *map(dtype, parameters), **attributes)
    true = definition(exactly(mp.mpf, x.ravel()).reshape(x.shape))
    assert result.dtype == dtype
    assert abs(result.astype(object) - true).max() <= 4 * np.spacing(dtype(abs(true).max()))


@pytest.mark.parametrize(
    ("op_type", "count", "definition", "bound"),
    [
        ("Ceil", 1, mp.ceil, 0),
        ("Floor", 1, mp.floor, 0),
        ("Round", 1, mp.nint, 0),
        ("Reciprocal", 1, lambda x: 1 / x, 0.5),
        ("Pow", 2, mp.power, 2),
        ("Sum", 3, lambda *terms: sum(terms), 1),
        ("Mean", 3, lambda *terms: sum(terms) / 3, 2),
    ],
)
def test_arithmetic_is_within_its_bound(dtype, op_type, count, definition, bound):
    inputs = dtype(np.random.default_rng(0).uniform(0, 20, (count, 200)))
    inputs[0, :20] = np.arange(20) + 0.5
    if count == 1:
        inputs = np.hstack([inputs, -inputs, inputs * 2**20])
    assert ulp_error(lookup(op_type)(*inputs), exactly(definition, *inputs)).max() <= bound


def test_batch_normalization_is_accurate_where_its_factor_is_out_of_range(dtype):
    info = np.finfo(dtype)
    top, least = info.max, info.smallest_subnormal
    channels = [  # x, scale, bias, mean and variance
        (info.tiny * 3, top, 0, 0, info.eps),
        (least * 5, -top, 0, least * 2, least),
        (top, top, 1, top, info.tiny),
        (top / 3, info.tiny * 3, 0, 0, top),
        (top, least, 0, -top, 7),
        (top / 2, 3, 0, top / 4, 4),
        (3, 0, 2, 1, top),
        (3, 0, 2, 1, least),
    ]
    x, *parameters = columns = dtype(channels).T
    true = exactly(lambda x, scale, bias, mean, variance: (x - mean) / mp.sqrt(variance) * scale + bias, *columns)
    for data in (x[None], np.repeat(x[None, :, None], 50, 2)):
        result = lookup("BatchNormalization")(data, *parameters, epsilon=0.0)
        assert ulp_error(result.reshape(len(x), -1)[:, -1], true).max() <= 3
