"""ONNX's normalisations and quantisation, beside ONNX Runtime and the reference evaluator."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from actkit.onnx import lookup
from tests.machines import cupy_only_if
from tests.onnx.test_operators import assert_agrees, by_actkit, by_reference, by_runtime, onnx

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
# With axes of one length, a vector laid along the wrong one shows as wrong values.
X = np.random.default_rng(0).normal(1, 3, (3, 3, 3, 3)).astype(np.float32)
A, B, C, POSITIVE = np.float32([[0.5, -1, 2], [3, 0.25, -2], [1, 2, -0.5], [0.5, 0.03, 0.1]])
INPUTS = {
    "BatchNormalization": [X, A, B, C, POSITIVE],
    "DequantizeLinear": [X.astype(np.int8), POSITIVE, np.int8([-128, 0, 5])],
    "InstanceNormalization": [X, A, B],
    "LayerNormalization": [X, A, B],
    "LpNormalization": [X],
    "MeanVarianceNormalization": [X],
    "QuantizeLinear": [X, POSITIVE, np.int8([-128, 0, 5])],
    "RMSNormalization": [X, A],
}
ATTRIBUTES = [
    ("BatchNormalization", {"epsilon": 0.5, "momentum": 0.1}),
    ("DequantizeLinear", {"axis": -1}),
    ("InstanceNormalization", {"epsilon": 0.5}),
    ("LayerNormalization", {"axis": 0}),
    ("LayerNormalization", {"axis": -2, "epsilon": 0.5}),
    ("LpNormalization", {"axis": 1}),
    ("LpNormalization", {"axis": -2, "p": 1}),
    ("MeanVarianceNormalization", {"axes": [1, -1]}),
    ("QuantizeLinear", {"axis": 0, "output_dtype": 3}),
    ("RMSNormalization", {"axis": 2, "epsilon": 0.5}),
]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        cupy_only_if(not attributes and op_type[0] in "LQ", op_type, attributes, id=f"{op_type}-{attributes}")
        for op_type, attributes in [*((op_type, {}) for op_type in INPUTS), *ATTRIBUTES]
    ],
)
def test_float32_agrees_with_both_peers(backend, op_type, attributes):
    result = by_actkit(backend, op_type, INPUTS[op_type], attributes)
    assert_agrees(result, by_runtime(op_type, INPUTS[op_type], attributes))
    assert_agrees(result, by_reference(op_type, INPUTS[op_type], attributes))


@pytest.mark.parametrize("op_type", INPUTS)
def test_attributes_have_the_names_and_defaults_of_the_schema(op_type):
    schema = onnx.defs.get_schema(op_type).attributes
    defaults = {name: onnx.helper.get_attribute_value(attribute.default_value) for name, attribute in schema.items()}
    operator, inputs = lookup(op_type), INPUTS[op_type]
    for _ in range(2):  # the second call goes by its binding
        assert_allclose(operator(*inputs, **defaults), operator(*inputs), rtol=1e-6, strict=True)
    assert op_type in operator.explain(*inputs, **defaults)


@pytest.mark.parametrize("op_type", INPUTS)
def test_operators_take_out_and_can_be_part_of_a_kernel(op_type):
    operator, (x, *parameters) = lookup(op_type), INPUTS[op_type]
    expected = operator(x, *parameters)
    out = np.empty_like(expected)
    assert operator(x, *parameters, out=out) is out
    assert_array_equal(out, expected)
    assert_agrees(actkit.kernel(lambda x: operator(x, *parameters))(x), expected)


@pytest.mark.parametrize(
    ("op_type", "attributes", "error", "message"),
    [
        ("BatchNormalization", {"training_mode": 1}, ValueError, "training is not implemented"),
        ("DequantizeLinear", {"block_size": 2}, ValueError, "scale has shape .*; for blocks of 2"),
        ("DequantizeLinear", {"output_dtype": 3}, ValueError, "output_dtype is 3, which is not implemented"),
        ("LayerNormalization", {"axis": 4}, ValueError, "axis 4 is out of range"),
        ("LayerNormalization", {"epsilon": -1.0}, ValueError, "epsilon is -1.0"),
        ("LayerNormalization", {"outputs": 4}, ValueError, "pass 1, 2 or 3"),
        ("LayerNormalization", {"stash_type": 6}, ValueError, "stash_type is 6, which is not implemented"),
        ("LpNormalization", {"p": 3}, ValueError, "pass 1 or 2"),
        ("MeanVarianceNormalization", {"axes": [0, 4]}, ValueError, "axis 4 is out of range"),
        ("QuantizeLinear", {"block_size": 2}, ValueError, "scale has shape .*; for blocks of 2"),
        ("QuantizeLinear", {"output_dtype": 18}, ValueError, "output_dtype is 18, which is not implemented"),
        ("QuantizeLinear", {"output_dtype": 23}, ValueError, "output_dtype is 23, which is not implemented"),
        ("QuantizeLinear", {"output_dtype": 2}, TypeError, "but zero_point is int8"),
        ("QuantizeLinear", {"precision": 17}, ValueError, "precision is 17, which is not implemented"),
        ("RMSNormalization", {"stash_type": 0}, ValueError, "stash_type is 0, which is not implemented"),
    ],
)
def test_an_attribute_that_cannot_be_honoured_is_refused(op_type, attributes, error, message):
    with pytest.raises(error, match=f"^{op_type}: .*{message}"):
        lookup(op_type)(*INPUTS[op_type], **attributes)


def test_an_input_that_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="has 2 dimensions; pass one of shape"):
        lookup("InstanceNormalization")(X[0, 0], A, B)
    with pytest.raises(ValueError, match="scale has 4 dimensions"):
        lookup("QuantizeLinear")(X, X)
    with pytest.raises(TypeError, match="zero_point is int32"):
        lookup("QuantizeLinear")(X, 0.5, np.int32(0))
    with pytest.raises(TypeError, match="float8"):
        lookup("QuantizeLinear")(X, 0.5, np.zeros((), ml_dtypes.float8_e4m3fnuz))
    with pytest.raises(TypeError, match="make zero_point a 0-d array"):
        actkit.kernel(lambda x: lookup("QuantizeLinear")(x, 0.5, np.int8(0)))(X)


@pytest.mark.parametrize(("axis", "outputs"), [(-1, 3), cupy_only_if(False, 1, 3, id="1-3"), (0, 2)])
def test_layer_normalization_gives_its_optional_outputs(backend, axis, outputs):
    results = by_actkit(backend, "LayerNormalization", [X, A], {"axis": axis, "outputs": outputs})
    expected = by_runtime("LayerNormalization", [X, A], {"axis": axis}, outputs=outputs)
    for result, each in zip(results, expected, strict=True):
        assert_agrees(result, each)


@pytest.mark.skip_on("jax", reason="JAX flushes subnormal numbers")
@pytest.mark.no_cupy
@pytest.mark.parametrize("epsilon", [0.0, 1e-30, 1e-5, 1e4])
def test_the_inverse_deviation_is_right_over_the_whole_range(backend, epsilon):
    sizes = 2.0 ** np.arange(-120, 126, 5)[:, None, None]
    x = np.float32(sizes * [[1, -2, 3], [1, 1, 1], [1, 1 + 2**-7, 1], [0, 0, 0], [np.nan, 0, 1]])
    with np.errstate(all="ignore"):
        expected = np.float32(1 / np.sqrt(np.float64(x).var(-1, keepdims=True) + epsilon))
    *_, result = by_actkit(backend, "LayerNormalization", [x, A], {"epsilon": epsilon, "outputs": 3})
    assert_allclose(result, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("dtype", "stash_type", "stashed"),
    [(np.float16, 1, np.float32), (np.float64, 1, np.float32), (np.float32, 16, FLOATS[1]), (np.float32, 11, float)],
)
def test_mean_and_inverse_deviation_have_the_stash_type(dtype, stash_type, stashed):
    x = X.astype(dtype)
    y, mean, inverse = lookup("LayerNormalization")(x, A.astype(dtype), stash_type=stash_type, outputs=3)
    assert (y.dtype, mean.dtype, inverse.dtype) == (dtype, stashed, stashed)
    assert_allclose(
        np.float64(mean), np.float64(x).mean(-1, keepdims=True), rtol=4 * float(ml_dtypes.finfo(stashed).eps)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op_type", [op_type for op_type in INPUTS if op_type != "QuantizeLinear"])
def test_a_result_has_the_type_of_the_input_that_the_schema_names(op_type, dtype):
    inputs, deciding = [*INPUTS[op_type]], int(op_type in ("DequantizeLinear", "RMSNormalization"))
    inputs[deciding] = inputs[deciding].astype(dtype)
    result = lookup(op_type)(*inputs)
    inputs[deciding] = inputs[deciding].astype(np.float32)
    assert result.dtype == dtype
    tolerance = max(float(ml_dtypes.finfo(dtype).eps), 3e-5)
    assert_allclose(np.float32(result), by_runtime(op_type, inputs, {}), rtol=tolerance, atol=2e-6)


@pytest.mark.no_cupy
@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_is_right_for_zeros_and_at_the_ends_of_the_range(backend, p):
    x = np.float32([[0, 0, 0], [3e38, -3e38, 1e30], [3e-37, 4e-37, 0], [0, 1, 2]])
    assert_agrees(by_actkit(backend, "LpNormalization", [x], {"p": p}), by_reference("LpNormalization", [x], {"p": p}))


@pytest.mark.parametrize("axes", [[], [0], np.array([0, 1])], ids=str)
def test_mean_variance_normalization_adds_epsilon_to_the_deviation(axes):
    x, axis = np.float32([[1, 5, -2], [4, 5, 0]]), tuple(axes) or None
    expected = (x - x.mean(axis)) / (x.std(axis) + 0.5)
    assert_agrees(lookup("MeanVarianceNormalization")(x, axes=axes, epsilon=0.5), expected)


@pytest.mark.parametrize("x", [X[0, 0], X[0, 0, 0]], ids=["no spatial axes", "no channel axis"])
def test_batch_normalization_of_few_dimensions(x):
    inputs = [x, *(each if x.ndim > 1 else each[:1] for each in (A, B, C, POSITIVE))]
    assert_agrees(lookup("BatchNormalization")(*inputs), by_runtime("BatchNormalization", inputs, {}))


@pytest.mark.no_cupy
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
@pytest.mark.parametrize("dtype", [None, "int8", "uint8", "int16", "uint16"])
def test_quantization_per_tensor_rounds_ties_to_even_and_saturates(backend, dtype, shape):
    scale = np.full(shape, 0.3, np.float32)
    x = np.float32([*np.arange(-300, 300) / 2, -1e6, 1e6]) * scale
    parameters = [scale, dtype and np.full(shape, 7, dtype)]
    q = by_actkit(backend, "QuantizeLinear", [x, *parameters], {})
    assert_agrees(q, by_runtime("QuantizeLinear", [x, *parameters], {}))
    back = by_actkit(backend, "DequantizeLinear", [q, *parameters], {})
    assert_array_equal(back, by_runtime("DequantizeLinear", [q, *parameters], {}), strict=True)


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, 0), (np.float16, 1), (np.float32, 10), (np.float32, 16)])
def test_the_division_has_the_precision_of_the_scale_or_of_the_attribute(dtype, precision):
    inputs, attributes = [X.astype(dtype), np.array(0.001, dtype)], {"precision": precision, "output_dtype": 5}
    assert_agrees(lookup("QuantizeLinear")(*inputs, **attributes), by_reference("QuantizeLinear", inputs, attributes))


def test_precision_is_still_the_call_keyword_when_it_names_a_type():
    quantize, x = lookup("QuantizeLinear"), np.float32([2049])
    assert quantize(x, np.float32(0.5), output_dtype=5, precision="float16").tolist() == [4096]


def test_a_numpy_scalar_has_its_type_and_a_python_number_has_none():
    quantize, dequantize, x = lookup("QuantizeLinear"), lookup("DequantizeLinear"), np.float32([-1, 2])
    for _ in range(2):
        for zero_point, dtype in [(np.int8(4), "int8"), (np.uint16(4), "uint16"), (4, "uint8"), ([4], "uint8")]:
            assert_agrees(quantize(x, 0.5, zero_point), np.array([2, 8], dtype))
        for scale, dtype in [(np.float16(0.5), "float16"), (np.float32(0.5), "float32"), (0.5, "float32")]:
            assert_agrees(dequantize(np.int32([-2, 4]), scale), x.astype(dtype))
    assert dequantize(np.int8([1]), np.float32(0.5), output_dtype=10).dtype == np.float16


@pytest.mark.parametrize(
    "x",
    [
        cupy_only_if(name == "mixed", x, id=name)
        for name, x in {
            "mixed": X,
            "positive": abs(X),
            "negative": -abs(X),
            "zeros": X * 0,
            "0-d": X[0, 0, 0, 0, ...],
        }.items()
    ],
)
def test_dynamic_quantize_linear_gives_its_three_outputs(backend, x):
    results = by_actkit(backend, "DynamicQuantizeLinear", [x], {})
    for peer in (by_runtime, by_reference):
        for result, expected in zip(results, peer("DynamicQuantizeLinear", [x], {}, outputs=3), strict=True):
            assert_agrees(result, expected)


def test_dynamic_quantization_comes_back_within_half_a_step():
    y, scale, zero_point = lookup("DynamicQuantizeLinear")(X)
    assert_allclose(lookup("DequantizeLinear")(y, scale, zero_point), X, atol=scale * 0.501, strict=True)
