"""`actkit.onnx` beside ONNX Runtime and ONNX's reference evaluator."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
import actkit.onnx
from reference import samples
from tests.arrays import assert_same
from tests.machines import cupy_only_if

onnx = pytest.importorskip("onnx", reason="the operators are compared with ONNX's own definitions")
reference = pytest.importorskip("onnx.reference", reason="the operators are compared with ONNX's own definitions")

OPSET = 24
UNARY = ("Abs", "Celu", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu")
UNARY += ("Log", "Mish", "Neg", "Relu", "Selu", "Shrink", "Sigmoid", "Sign", "Softplus", "Softsign", "Sqrt", "Swish")
UNARY += ("Ceil", "Floor", "Reciprocal", "Round", "Tanh", "ThresholdedRelu")
BINARY = ("Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum")
ATTRIBUTES = [
    ("Celu", {"alpha": 2.5}),
    ("Elu", {"alpha": 0.3}),
    ("Gelu", {"approximate": "tanh"}),
    ("HardSigmoid", {"alpha": 0.4, "beta": 0.3}),
    ("IsInf", {"detect_negative": 0}),
    ("IsInf", {"detect_positive": 0}),
    ("LeakyRelu", {"alpha": 1.7}),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}),
    ("Shrink", {"lambd": 1.5, "bias": 0.25}),
    ("Swish", {"alpha": 1.702}),
    ("Swish", {"alpha": -0.5}),
    ("ThresholdedRelu", {"alpha": -0.5}),
]


def model_of(op_type, inputs, attributes, opset, outputs):
    helper = onnx.helper
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs) if name}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, **attributes)
    graph = helper.make_graph([node], op_type, declared, list(map(helper.make_empty_tensor_value_info, results)))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def by_runtime(op_type, inputs, attributes, opset=OPSET, outputs=1):
    onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is the peer in this comparison")
    model, feeds = model_of(op_type, inputs, attributes, opset, outputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    results = session.run(None, feeds)
    return results if outputs > 1 else results[0]


@np.errstate(all="ignore")
def by_reference(op_type, inputs, attributes, opset=OPSET, outputs=1):
    model, feeds = model_of(op_type, inputs, attributes, opset, outputs)
    results = reference.ReferenceEvaluator(model).run(None, feeds)
    return results if outputs > 1 else results[0]


def by_actkit(backend, op_type, inputs, attributes):
    arrays = [None if array is None else backend.array(array) for array in inputs]
    result = actkit.onnx.lookup(op_type)(*arrays, **attributes)
    return tuple(map(backend.numpy, result)) if isinstance(result, tuple) else backend.numpy(result)


def assert_agrees(result, expected):
    # The peers are accurate in absolute terms only; the tight bounds are checked against true values elsewhere.
    if expected.dtype.kind == "f":
        assert_allclose(result, expected, rtol=3e-5, atol=2e-6, strict=True)
    else:
        assert_array_equal(result, expected, strict=True)


def float_inputs(op_type, dtype=np.float32):
    x = samples.uniform(dtype, 120, (-6, 6))
    x[:8] = 0, 1, -1, 0.5, -0.5, 1.5, -1.5, 3  # the defaults' kinks, where < and <= differ
    if op_type in ("IsInf", "IsNaN"):
        x[:3] = np.inf, -np.inf, np.nan
    # With axes of one length, a vector laid along the wrong one shows as wrong values.
    x = x[:100].reshape(4, 5, 5)
    return [x, samples.uniform(dtype, 5, (-2, 2), seed=1)] if op_type in BINARY else [x]


def test_every_operator_is_listed():
    assert set(actkit.onnx.OPERATORS) >= {*UNARY, *BINARY}
    assert all(callable(actkit.onnx.lookup(op_type)) for op_type in actkit.onnx.OPERATORS)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        cupy_only_if(op_type in ("Shrink", "PRelu"), op_type, attributes, id=f"{op_type}-{attributes}")
        for op_type, attributes in [*((op_type, {}) for op_type in UNARY + BINARY), *ATTRIBUTES]
    ],
)
def test_float32_agrees_with_onnx_runtime(backend, op_type, attributes):
    inputs = float_inputs(op_type)
    assert_agrees(by_actkit(backend, op_type, inputs, attributes), by_runtime(op_type, inputs, attributes))


@pytest.mark.parametrize("op_type", sorted({op_type for op_type, _ in ATTRIBUTES}))
def test_attributes_have_the_names_and_defaults_of_the_schema(op_type):
    schema = onnx.defs.get_schema(op_type, OPSET).attributes
    defaults = {name: onnx.helper.get_attribute_value(attribute.default_value) for name, attribute in schema.items()}
    operator, inputs = actkit.onnx.lookup(op_type), float_inputs(op_type)
    assert_allclose(operator(*inputs, **defaults), operator(*inputs), rtol=1e-6, atol=1e-7)  # strings come as bytes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("op_type", UNARY + BINARY)
def test_other_float_types_are_kept(op_type, dtype):
    inputs = float_inputs(op_type, dtype)
    result = actkit.onnx.lookup(op_type)(*inputs)
    expected = by_runtime(op_type, [array.astype(np.float32) for array in inputs], {})
    assert result.dtype == (bool if expected.dtype == bool else dtype)
    assert_allclose(result, expected, rtol=1e-3 if dtype == np.float16 else 3e-5, atol=2e-6)


INTEGER_OPERATORS = ("Abs", "Add", "Clip", "Div", "Max", "Min", "Mul", "Neg", "PRelu", "Relu", "Shrink", "Sign", "Sub")


def integer_cases():
    for op_type in INTEGER_OPERATORS:
        allowed = onnx.defs.get_schema(op_type, OPSET).type_constraints[0].allowed_type_strs
        for dtype in ("int8", "uint8", "int32", "int64", "uint64"):
            if f"tensor({dtype})" in allowed:
                yield cupy_only_if((op_type, dtype) == ("Div", "int32"), op_type, dtype, id=f"{op_type}-{dtype}")


@pytest.mark.parametrize(("op_type", "dtype"), list(integer_cases()))
def test_integers_stay_integers(backend, op_type, dtype):
    inputs = [np.array([-100, -7, -6, -1, 0, 1, 6, 7, 100]).astype(dtype)]
    if op_type in BINARY:
        inputs.append(np.array([3, 2, -3, 5, 4, -1, 3, -2, 9]).astype(dtype))
    if op_type == "Shrink" and dtype == "uint64":
        inputs[0] %= 128  # ONNX Runtime rounds a huge integer to a float
    if op_type == "Clip":
        inputs += [np.array(1, dtype), np.array(6, dtype)]
    attributes = {"lambd": 1.5, "bias": 1.0} if op_type == "Shrink" else {}
    peer = by_runtime if op_type in ("Div", "Shrink") else by_reference  # the evaluator takes these through floats
    assert_agrees(by_actkit(backend, op_type, inputs, attributes), peer(op_type, inputs, attributes))


@pytest.mark.no_cupy
def test_integer_division_truncates_and_keeps_every_bit(backend):
    inputs = [np.int64([-7, 7, -7, 2**62 + 1, -(2**62) - 3]), np.int64([2, -2, -2, 1, 2])]
    assert by_actkit(backend, "Div", inputs, {}).tolist() == [-3, -3, 3, 2**62 + 1, -(2**61) - 1]


@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "uint64"])
def test_shrink_keeps_every_bit_of_an_integer(backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    xs = [low, low + 1, low // 2 - 1, -2, -1, 0, 1, 2, 3, high // 2 + 2, high // 4 + 1, high // 4 + 2, high - 1, high]
    xs = [x for x in xs if x >= low]
    for bias in (0.0, 1.0, 2.5, -2.5, 2.0**-14, 2.0**70):
        for lambd in (0.5, 2.0, -1.5, float(high // 4 + 1), 2.0**70):
            true = [x + Fraction(bias) if x < -lambd else x - Fraction(bias) if x > lambd else 0 for x in xs]
            result = by_actkit(backend, "Shrink", [np.array(xs, dtype)], {"bias": bias, "lambd": lambd})
            assert_agrees(result, np.array([min(max(int(y), low), high) for y in true], dtype))


@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nothing_overflows_on_the_way_to_a_result_that_is_in_range(backend, dtype):
    huge = 1.5 * 2.0 ** (np.finfo(dtype).maxexp - 1)
    x, one = dtype([huge, -huge, 3]), dtype([1])
    assert_agrees(by_actkit(backend, "Mean", [x, x], {}), x)
    assert_agrees(by_actkit(backend, "Mean", [x, x, -x], {}), x / 3)
    assert_agrees(by_actkit(backend, "Sum", [x, x, -x], {}), x)
    assert_agrees(by_actkit(backend, "Sum", [x, x, one * -np.inf], {}), dtype([-np.inf] * 3))
    normalized = by_actkit(backend, "BatchNormalization", [x, one, one, one * -huge, one * 16], {"epsilon": 0.0})
    assert_agrees(normalized, dtype([huge / 2, 1, huge / 4]))


def test_dynamic_quantization_has_a_finite_scale_that_is_not_0():
    y, scale, zero_point = actkit.onnx.lookup("DynamicQuantizeLinear")(np.float32([155, -100, 7]) * 2.0**120 * 1.5)
    assert (y.tolist(), scale, zero_point) == ([255, 0, 107], 1.5 * 2.0**120, 100)
    y, scale, zero_point = actkit.onnx.lookup("DynamicQuantizeLinear")(np.float32([1e-45, 0]))
    assert (y.tolist(), scale, zero_point) == ([0, 0], 1, 0)


@pytest.mark.parametrize("divisor", [0, -1])
def test_integer_division_that_traps_in_hardware_does_not_end_the_process(divisor):
    lowest = np.iinfo(np.int32).min
    result = actkit.onnx.lookup("Div")(np.int32([lowest, 8]), np.int32([divisor, 2]))
    assert (result.dtype, result[1]) == (np.int32, 4)


@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("op_type", ["Max", "Min"])
def test_max_and_min_take_any_number_of_inputs(backend, op_type, count, dtype):
    shapes = [(4,), (3, 1), (), (2, 1, 4)][:count]
    inputs = [np.array(np.random.default_rng(i).uniform(-9, 9, shape), dtype) for i, shape in enumerate(shapes)]
    assert_agrees(by_actkit(backend, op_type, inputs, {}), by_runtime(op_type, inputs, {}))


def test_max_writes_over_any_of_its_inputs():
    a, b, c = np.float32([[1, 5, 2], [4, 0, 2], [3, 3, 9]])
    assert actkit.onnx.lookup("Max")(a, b, c, out=c) is c
    assert c.tolist() == [4, 5, 9]


@pytest.mark.no_cupy
@pytest.mark.parametrize("bounds", [(), (-1,), (None, 2), (-1, None), (-1, 2), (2, -1)], ids=str)
def test_the_bounds_of_clip_are_optional_inputs(backend, bounds):
    inputs = float_inputs("Clip") + [None if bound is None else np.array(bound, np.float32) for bound in bounds]
    assert_agrees(by_actkit(backend, "Clip", inputs, {}), by_runtime("Clip", inputs, {}))


@pytest.mark.parametrize("op_type", ["Relu", "Add", "HardSigmoid", "Max", "PRelu", "Div", "Clip"])
def test_operators_take_the_call_keywords(op_type):
    operator, inputs = actkit.onnx.lookup(op_type), float_inputs(op_type)
    expected, out = operator(*inputs), np.empty_like(inputs[0])
    assert operator(*inputs, out=out) is out
    assert_array_equal(out, expected)
    assert operator(*inputs, dtype="float16").dtype == np.float16
    assert operator(*inputs, order="F").flags.f_contiguous
    rounded = operator(*inputs, precision="float16")
    assert_array_equal(rounded, rounded.astype(np.float16).astype(np.float32), strict=True)
    assert operator(*inputs, inplace=True) is inputs[0]
    assert_array_equal(inputs[0], expected)


def test_an_unknown_attribute_is_refused():
    with pytest.raises(TypeError, match="negative_slope"):
        actkit.onnx.lookup("LeakyRelu")(np.float32([1]), negative_slope=0.1)


@pytest.mark.parametrize("op_type", ["Conv", "MatMul", "relu", "NoSuchOperator", ""])
def test_an_unknown_operator_gives_none(op_type):
    assert actkit.onnx.lookup(op_type) is None
    assert op_type not in actkit.onnx.OPERATORS


@pytest.mark.parametrize(
    ("op_type", "opset"),
    [
        ("BatchNormalization", 8),
        ("InstanceNormalization", 5),
        ("Pow", 6),
        ("Add", 6),
        ("Sub", 6),
        ("Mul", 6),
        ("Div", 6),
        ("PRelu", 6),
        ("Clip", 10),
        ("Selu", 5),
    ],
)
def test_an_older_meaning_gives_none(op_type, opset):
    assert actkit.onnx.lookup(op_type, opset=opset) is None
    assert actkit.onnx.lookup(op_type, opset=opset + 1) is not None


@pytest.mark.parametrize("op_type", sorted(actkit.onnx.OPERATORS))
def test_an_operator_is_found_only_in_opsets_that_have_it(op_type):
    for opset in range(1, OPSET + 1):
        found = actkit.onnx.lookup(op_type, opset=opset) is not None
        if opset >= 13 or found:
            assert found == onnx.defs.has(op_type, opset), f"opset {opset}"


@pytest.mark.no_cupy
@pytest.mark.parametrize("op_type", UNARY + BINARY)
def test_nan_gives_what_it_does_in_onnx_runtime(backend, op_type):
    inputs = [np.float32([np.nan, 1, -1, 0, np.nan]), np.float32([1, np.nan, np.nan, np.nan, np.nan])]
    inputs[1][3] = 1 if op_type == "PRelu" else np.nan  # its 0 times a NaN slope is NaN, as documented
    inputs = inputs[: 1 + (op_type in BINARY)]
    assert_agrees(by_actkit(backend, op_type, inputs, {}), by_runtime(op_type, inputs, {}))


@pytest.mark.no_cupy
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("op_type", "name"), [("Shrink", "lambd"), ("ThresholdedRelu", "alpha")])
def test_an_attribute_that_is_not_finite_reaches_only_its_own_branch(backend, op_type, name, value):
    inputs, attributes = [np.float32([-2, 0, 2])], {name: value}
    assert_agrees(by_actkit(backend, op_type, inputs, attributes), by_runtime(op_type, inputs, attributes))


@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_erf_keeps_integers_in_the_opsets_that_allow_them(backend, dtype):
    x = np.array([-128, -6, -4, -3, -1, 0, 1, 3, 4, 6, 127]).astype(dtype)
    for opset in (9, 12):
        result = backend.numpy(actkit.onnx.lookup("Erf", opset=opset)(backend.array(x)))
        assert_agrees(result, by_reference("Erf", [x], {}, opset))


def test_the_older_erf_differs_only_on_integers():
    older, x = pickle.loads(pickle.dumps(actkit.onnx.lookup("Erf", opset=9))), np.float32([-1, 0.5])
    assert older is actkit.onnx.lookup("Erf", opset=12)
    assert_array_equal(older(x), actkit.erf(x), strict=True)
    for opset in (13, None):
        assert actkit.onnx.lookup("Erf", opset=opset)(np.int32([1])) == actkit.erf(1)


@pytest.mark.slow
@pytest.mark.parametrize("op_type", [*UNARY, *BINARY, "LogSoftmax", "LpNormalization", "Softmax"])
def test_every_type_of_every_opset_gives_the_type_of_the_schema(op_type):
    for opset in range(1, onnx.defs.onnx_opset_version() + 1):
        if (operator := actkit.onnx.lookup(op_type, opset=opset)) is None:
            continue
        for allowed in onnx.defs.get_schema(op_type, opset).type_constraints[0].allowed_type_strs:
            if "fnuz" not in allowed:
                code = getattr(onnx.TensorProto, allowed.removeprefix("tensor(").removesuffix(")").upper())
                x = np.ones(0, onnx.helper.tensor_dtype_to_np_dtype(code))
                result = operator(*[x] * (1 + (op_type in BINARY)))
                assert result.dtype == (bool if op_type in ("IsInf", "IsNaN") else x.dtype), (opset, allowed)


@pytest.mark.no_cupy
@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("op_type", ["Sum", "Mean"])
def test_sum_and_mean_take_any_number_of_inputs(backend, op_type, count):
    shapes = [(4,), (3, 1), (), (2, 1, 4)][:count]
    inputs = [np.array(np.random.default_rng(i).uniform(-9, 9, shape), np.float32) for i, shape in enumerate(shapes)]
    assert_agrees(by_actkit(backend, op_type, inputs, {}), by_runtime(op_type, inputs, {}))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float64"])
def test_where_keeps_the_type_and_every_bit(dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max - 2, 1] if "int" in dtype else [0, 0.1, np.inf], dtype)
    inputs = [np.array([[True], [False]]), x, x[::-1]]
    assert_array_equal(actkit.onnx.lookup("Where")(*inputs), by_reference("Where", inputs, {}), strict=True)


@pytest.mark.no_cupy
@pytest.mark.parametrize(
    ("base", "exponent"),
    [("int32", "int32"), ("int64", "int64"), ("int32", "int8"), ("int64", "uint64"), ("int64", "float32")],
)
def test_a_power_of_an_integer_is_exact_until_it_saturates(backend, base, exponent):
    low, high = np.iinfo(base).min, np.iinfo(base).max
    xs, ys = [low, -46341, -3, -2, -1, 0, 1, 2, 3, 7, 46340, high], [*range(67), 126, 127]
    result = by_actkit(backend, "Pow", [np.array(xs, base)[:, None], np.array(ys, exponent)], {})
    assert_agrees(result, np.array([[min(max(x**y, low), high) for y in ys] for x in xs], base))


@pytest.mark.no_cupy
@pytest.mark.parametrize("y", [np.int32([-3, -2, -1]), np.float32([-2, 0.5, 1.5])], ids=["negative", "fractional"])
def test_a_power_of_an_integer_is_truncated(backend, y):
    inputs = [np.int32([[1], [2], [9], [10], [49], *([[-1], [-2]] if y.dtype == np.int32 else [])]), y]
    assert_agrees(by_actkit(backend, "Pow", inputs, {}), by_runtime("Pow", inputs, {}))


@pytest.mark.parametrize("base", ["float16", "float32", "int32"])
def test_pow_has_the_type_of_its_base_and_keeps_the_parity_of_its_exponent(base):
    power, x = actkit.onnx.lookup("Pow"), np.array([-1, -1, 3], base)
    assert_agrees(power(x, np.int64([2**62 + 1, 2**62, 2])), np.array([-1, 1, 9], base))
    assert_agrees(power(x, np.float64([2**30 + 1, 2.0**70, 2])), np.array([-1, 1, 9], base))
    assert_agrees(power(x, 3), np.array([-1, -1, 27], base))
    assert_agrees(power(x[2], np.int8(2)), np.array(9, base))


@pytest.mark.parametrize("backend", ["numpy", "cupy", "torch", "jax"], indirect=True)
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("code", [onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.FLOAT8E5M2])
def test_quantizing_to_float8_overflows_only_if_asked_to(backend, code, saturate):
    x = np.float32([0.3, 448, 464, 464.01, 480, 500, 57344, 61439, 61440, 1e30, np.inf, np.nan])
    inputs, attributes = [np.stack([x, -x]), np.ones((), np.float32)], {"output_dtype": code, "saturate": saturate}
    result = by_actkit(backend, "QuantizeLinear", inputs, attributes)
    assert_same(result, by_reference("QuantizeLinear", inputs, attributes))


@pytest.mark.parametrize("dtype", ["uint8", "int4", "float8_e4m3fn"])
def test_a_short_last_block_agrees_with_the_reference(dtype):
    x, scale = float_inputs("QuantizeLinear")[0], samples.uniform(np.float32, 40, (0.1, 2)).reshape(4, 2, 5)
    zero_point, attributes = np.full(scale.shape, 0 if "float" in dtype else 3, dtype), {"block_size": 3}
    q = actkit.onnx.lookup("QuantizeLinear")(x, scale, zero_point, **attributes)
    assert_same(q, by_reference("QuantizeLinear", [x, scale, zero_point], attributes))
    y = actkit.onnx.lookup("DequantizeLinear")(q, scale, zero_point, **attributes)
    assert_same(y, by_reference("DequantizeLinear", [q, scale, zero_point], attributes))
