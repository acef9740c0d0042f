"""Every error comes before the first write, has the promised type, and names the function and the argument."""

import contextlib

import numpy as np
import pytest

import actkit
from tests.arrays import compiled_only, sample


@pytest.fixture
def refused(backend):
    """`with refused(error, words, *arrays):` expects the error, the words in its message and the arrays unchanged."""

    @contextlib.contextmanager
    def check(error, words, *arrays):
        before = [backend.numpy(array).tobytes() for array in arrays]
        with pytest.raises(error) as caught:
            yield
        assert all(word in str(caught.value) for word in words.split()), caught.value
        assert [backend.numpy(array).tobytes() for array in arrays] == before

    return check


@pytest.fixture
def x(backend):
    return backend.array(sample((4, 6)))


@pytest.fixture
def out(backend):
    return backend.array(sample((4, 6), seed=1))


@pytest.mark.also_on("cuda-tensors")
class TestWrongKind:
    @pytest.mark.parametrize(
        "data",
        [
            np.array([1j]),
            np.array([1.0], object),
            np.array(["1"]),
            np.array([b"1"]),
            np.array(["2020-01-01"], "datetime64[D]"),
            np.array([1], "timedelta64[s]"),
            np.zeros(1, [("a", "f4")]),
            1j,
            "1",
            None,
            [1.0, "a"],
            {"a": 1.0},
        ],
        ids=repr,
    )
    def test_data_that_is_not_real_numbers(self, data):
        out = np.ones(1)
        with pytest.raises(TypeError, match=r"sigmoid.*\bx\b"):
            actkit.sigmoid(data, out=out)
        assert out[0] == 1

    @pytest.mark.writes
    def test_complex_operand(self, backend, refused, x, out):
        with refused(TypeError, "add x2 complex", x, out):
            actkit.add(x, backend.array(np.zeros(6, np.complex64)), out=out)

    @pytest.mark.writes
    @pytest.mark.parametrize("bound", [1j, "1", np.array([1j])], ids=repr)
    def test_parameter(self, refused, x, bound):
        with refused(TypeError, "clip max", x):
            actkit.clip(x, 0, bound, inplace=True)

    @pytest.mark.parametrize("backend", ["cupy", "array-api"], indirect=True)
    def test_operands_of_two_libraries(self, refused, x, out):
        with refused(TypeError, "add", x, out):
            actkit.add(x, sample((4, 6)), out=out)
        with refused(TypeError, "add", x):
            actkit.add(sample((4, 6)), x)

    @pytest.mark.parametrize("backend", ["cupy", "array-api"], indirect=True)
    def test_out_of_another_library(self, refused, x, out):
        host = np.ones((4, 6), np.float32)
        with refused(TypeError, "relu out", x):
            actkit.relu(x, out=host)
        with refused(TypeError, "relu out", out):
            actkit.relu(host, out=out)
        assert (host == 1).all()

    @pytest.mark.parametrize("wrong", [[0.0] * 6, 1.0, np.float32(1)], ids=repr)
    def test_out_that_is_no_array(self, refused, x, wrong):
        with refused(TypeError, "relu out", x):
            actkit.relu(x, out=wrong)

    @pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "complex64"])
    def test_out_that_cannot_hold_a_float(self, backend, refused, x, dtype):
        out = backend.array(np.ones((4, 6), dtype))
        with refused(TypeError, "sigmoid out", x, out):
            actkit.sigmoid(x, out=out)

    @pytest.mark.parametrize("dtype", ["int8", "uint32", "bool"])
    def test_out_that_cannot_hold_an_integer(self, backend, refused, dtype):
        out = backend.array(np.ones(2, dtype))
        with refused(TypeError, "abs out", out):
            actkit.abs(backend.array(np.int16([-300, 2])), out=out)

    @pytest.mark.writes
    def test_out_that_contradicts_dtype(self, backend, refused, x):
        out = backend.array(np.ones((4, 6), np.int16))
        with refused(TypeError, "relu out dtype", out):
            actkit.relu(x, out=out, dtype="int32")

    @pytest.mark.parametrize("dtype", ["complex64", object, "U3", "datetime64[s]"], ids=str)
    def test_dtype_that_is_not_real(self, refused, x, dtype):
        with refused(TypeError, "relu dtype", x):
            actkit.relu(x, dtype=dtype)

    def test_arguments_that_do_not_fit_the_signature(self, refused, x, out):
        with refused(TypeError, "add x2", out):
            actkit.add(x, out=out)
        with refused(TypeError, "relu", out):
            actkit.relu(x, out)
        with refused(TypeError, "relu where", out):
            actkit.relu(x, out=out, where=True)


@pytest.mark.also_on("cuda-tensors")
class TestWrongValue:
    @pytest.mark.writes
    def test_shapes_that_do_not_broadcast(self, backend, refused, x, out):
        with refused(ValueError, "add (4, 6) (5,)", x, out):
            actkit.add(x, backend.array(sample(5)), out=out)
        with refused(ValueError, "clip min", x):
            actkit.clip(x, [0, 1], inplace=True)

    @pytest.mark.writes
    @pytest.mark.parametrize("shape", [(6, 4), (24,), (6,), (1, 4, 6), (2, 4, 6), ()], ids=str)
    def test_out_of_another_shape(self, backend, refused, x, shape):
        out = backend.array(sample(shape))
        with refused(ValueError, "relu out", x, out):
            actkit.relu(x, out=out)

    @pytest.mark.writes
    def test_a_bad_out_is_refused_after_good_calls_like_it(self, backend, refused, x, out):
        for _ in range(3):
            actkit.relu(x, out=out)
        other = backend.array(sample((6, 4)))
        with refused(ValueError, "relu out", other):
            actkit.relu(x, out=other)

    def test_read_only_out(self):
        x, out = sample(8), np.ones(8, np.float32)
        for _ in range(3):
            actkit.relu(x, out=out)
        out[:] = 1
        out.flags.writeable = False
        with pytest.raises(ValueError, match=r"relu.*out.*read-only"):
            actkit.relu(x, out=out)
        assert (out == 1).all()

    @compiled_only
    @pytest.mark.parametrize("strides", [(0, 4), (24, 0), (4, 4), (20, 4), (8, 12)], ids=str)
    def test_out_that_overlaps_itself(self, backend, refused, x, strides):
        memory = backend.array(np.ones(96, np.uint8))
        out = backend.view(memory, (4, 6), "float32", 0, strides)
        with refused(ValueError, "relu out overlap", memory):
            actkit.relu(x, out=out)
        with refused(ValueError, "relu overlap", memory):
            actkit.relu(out, inplace=True)

    @pytest.mark.parametrize(
        ("keyword", "value"),
        [("order", "Z"), ("order", "A"), ("precision", "float32"), ("precision", "fp16"), ("precision", "int8")],
    )
    def test_unknown_option(self, refused, x, keyword, value):
        with refused(ValueError, f"relu {keyword}", x):
            actkit.relu(x, inplace=True, **{keyword: value})

    def test_unknown_dtype_name(self, refused, x):
        with refused((TypeError, ValueError), "relu dtype float33", x):
            actkit.relu(x, dtype="float33")

    @pytest.mark.writes
    def test_an_integer_that_does_not_fit(self, backend, refused):
        x = backend.array(np.uint8([1, 2]))
        with refused((OverflowError, ValueError), "add 300", x):
            actkit.add(x, 300, inplace=True)

    @pytest.mark.parametrize("backend", ["array-api"], indirect=True)
    def test_two_devices(self, backend, refused, x, out):
        elsewhere = backend.xp.asarray(sample(6), device=backend.xp.Device("device1"))
        with refused(ValueError, "add device", x, out):
            actkit.add(x, elsewhere, out=out)


class TestInPlaceNeverCopies:
    def test_together_with_out(self, refused, x, out):
        with refused((TypeError, ValueError), "relu inplace out", x, out):
            actkit.relu(x, inplace=True, out=out)

    def test_integers_with_a_float_result(self, backend, refused):
        x = backend.array(np.int32([1, 4]))
        with refused(TypeError, "sqrt inplace", x):
            actkit.sqrt(x, inplace=True)

    @pytest.mark.writes
    def test_a_first_operand_smaller_than_the_result(self, backend, refused, x):
        row = backend.array(sample(6))
        with refused(ValueError, "add inplace", row, x):
            actkit.add(row, x, inplace=True)

    @pytest.mark.parametrize("value", [[1.0], 1.0, np.float32(1)], ids=repr)
    def test_a_list_or_scalar(self, value):
        with pytest.raises(TypeError, match=r"relu.*inplace"):
            actkit.relu(value, inplace=True)

    def test_a_read_only_array(self):
        x = np.frombuffer(np.float32([-1, 2]).tobytes(), np.float32)
        with pytest.raises(ValueError, match=r"relu.*read-only"):
            actkit.relu(x, inplace=True)
        assert x[0] == -1
