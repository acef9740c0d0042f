"""When a formula is traced and compiled, what it cannot do, how large it may be, and what is kept between calls."""

import gc
import math
import sys
import weakref

import numpy as np
import pytest
from array_api_compat import array_namespace

import actkit
from actkit.backends.cpu.runtime import jit
from actkit.trace.context import MAX_ARRAYS, MAX_OPERATIONS
from tests import memory
from tests.arrays import assert_same, assert_same_bits, compiled_only, noise, sample

TABLE = np.float32([1, 2, 3])


@pytest.fixture
def compiled(monkeypatch):
    """A weak reference to each piece of machine code that the test has made so far."""
    actkit.kernel(lambda x: np.abs(x))(sample(3))  # compiles the code that all kernels share, guard checks included
    made, make = [], jit.Code.__init__

    def record(code, *args, **keywords):
        made.append(weakref.ref(code))
        make(code, *args, **keywords)

    monkeypatch.setattr(jit.Code, "__init__", record)
    return made


@pytest.mark.skip_on("dask", reason="Dask's blocks have layouts of their own to compile")
def test_a_new_number_or_shape_is_not_traced_or_compiled_again(backend, compiled):
    traces = []

    @actkit.kernel
    def affine(x, /, scale, shift=0.25):
        traces.append(scale)
        return (x * scale + shift * 1.375) * 0.4375  # with these constants, no other test has compiled its code

    for length, scale in enumerate([2, 1, 0, -0.0, 0.5, 2**70, np.float32(3), np.int8(4), math.inf, math.nan]):
        x = noise((length + 2, 7 * length + 1))
        assert_same(backend.numpy(affine(backend.array(x), scale)), (x * float(scale) + 0.25 * 1.375) * 0.4375)
    assert len(traces) == 1
    # LLVM compiles the function of the numbers, and for the CPU one loop.
    assert len(compiled) == {"numpy": 2, "cupy": 1, "cuda-tensors": 1}.get(backend.name, 0)


@pytest.mark.parametrize(("lengths", "loops"), [(range(1, 17), 5), (range(17, 300), 1)])
def test_rows_of_every_length_share_a_few_loops(counts, lengths, loops):
    centre = actkit.kernel(lambda x: x * x.shape[-1] - x.sum(-1, keepdims=True))
    for length in lengths:
        x = sample((length % 7 + 1, length))
        assert_same(centre(x), centre.__wrapped__(x))
    assert 1 <= counts["loops"] <= loops


@pytest.mark.no_cupy
def test_text_bools_none_and_named_arguments_choose_a_variant(backend):
    traces = []

    @actkit.kernel(static=["repeats"])
    def formula(x, /, mode, flip, limit, repeats):
        traces.append(repeats)
        for _ in range(repeats):
            x = x * 2 if mode == "double" else x + 2
        x = -x if flip else x
        return x if limit is None else np.minimum(x, limit)

    x = sample(9)
    variants = [("double", False, None, 2), ("add", False, None, 2), ("add", True, None, 2), ("add", True, 1, 2)]
    for arguments in [*variants, ("add", True, 1, 3), *variants, ("add", True, -1.5, 3)]:
        result, count = backend.numpy(formula(backend.array(x), *arguments)), len(traces)
        assert_same(result, formula.__wrapped__(x, *arguments))
        del traces[count:]
    assert len(traces) == 5


def test_static_values_that_compare_equal_are_told_apart():
    kernel = actkit.kernel(static="tag")(lambda x, tag: x * len(repr(tag)))
    for tag in [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), np.float32(1), np.float64(1), "1", b"1", abs] * 2:
        assert kernel(np.ones(1), tag)[0] == len(repr(tag))
    with pytest.raises(TypeError, match="tag is static"):
        kernel(np.ones(1), [1])


def test_captured_values_are_read_at_each_call(backend):
    weights, shifts, scale = TABLE.copy(), [1, 2, 3], 2
    kernel, x = actkit.kernel(lambda x: x * weights * scale + shifts), sample((5, 3))
    weights[0] = 4
    assert_same(backend.numpy(kernel(backend.array(x))), x * weights * 2 + TABLE)
    weights[:], shifts[0], scale = 2, 0, 4
    for rows in (x, x[:2]):
        assert_same(backend.numpy(kernel(backend.array(rows))), rows * 8 + np.float32([0, 2, 3]))


@pytest.mark.writes
def test_the_librarys_own_arrays_can_be_captured(backend):
    weights = backend.array(TABLE)
    kernel, x = actkit.kernel(lambda x: x * weights), backend.array(sample((5, 3)))
    assert_same(backend.numpy(kernel(x)), sample((5, 3)) * TABLE)
    weights = backend.array(TABLE + 1)
    assert_same(backend.numpy(kernel(x)), sample((5, 3)) * (TABLE + 1))
    weights[...] = 2
    assert_same(backend.numpy(kernel(x)), sample((5, 3)) * 2)


def test_a_buffer_that_the_formula_refills_is_captured_at_each_use():
    def formula(x):
        buffer = np.zeros(3, np.float32)
        for step in range(3):
            buffer[step] = 1
            x = x * 2 + buffer
        return x

    assert_same(actkit.kernel(formula)(sample(3)), formula(sample(3)))


UNTRACEABLE = {
    "y = x if x > 0 else 0": "np.where",
    "y = 0 < x < 1": "`&`",
    "y = max(x, 0)": "np.maximum",
    "y = x if n > 1 else -x": "static=",
    "y = [x for _ in range(n)]": "static=",
    "y = {1: x}[n]": "static=",
    "y = actkit.gelu(x, approximate=n)": "static",
    "y = math.exp(x)": "np.exp",
    "y = float(x)": "NumPy's functions",
    "y = x / math.sqrt(x.shape[-1])": "NumPy's functions",
    "y = x / len(x)": "x.shape[0]",
    "y = x[0]": "before the call",
    "y = x[x > 0]": "np.where",
    "y, z = x": "before the call",
    "x[0] = 0": "x = np.where",
    "x[x < 0] = x": "x = np.where",
    "x[x < 0] = x[x > 0]": "x = np.where",
    "y = x[x < 0] + x": "the same mask",
    "y = x - x[x < 0].mean()": "assign it back",
    "y = x * x[x < 0].size": "assign it back",
    "np.putmask(x, x < 0, 0)": "x = np.where",
    "y = np.where(x > 0)": "np.where(condition, a, b)",
    "y = np.log(x, where=x > 0)": "np.where",
    "y = np.sort(x)": "outside the kernel",
    "x.sort()": "outside the kernel",
    "y = array_namespace(x).sort(x)": "outside the kernel",
    "y = np.cumsum(x)": "outside the kernel",
    "y = np.emath.sqrt(x)": "outside the kernel",
    "y = np.frompyfunc(abs, 1, 1)(x)": "outside the kernel",
    "y = x.clamp(0, 1)": "NumPy's element-wise functions",
    "y = x.T": "before the call",
    "y = x.reshape(-1)": "before the call",
    "y = np.stack([x, x])": "tuple",
    "y = x @ x": "outside the kernel",
    "y = np.asarray(x)": "drop np.asarray",
    "y = np.float32(x)": "astype",
    "y = TABLE[x]": "outside the kernel",
    "y = np.add(x, 1, out=TABLE)": "return the value",
    "y = actkit.relu(x, out=TABLE)": "return the value",
    "y = np.clip(a=x, a_min=0, a_max=1)": "by position",
    "y = x & 1": "bools only",
    "y = ~x": "bools only",
    "y = x >> 1": "power of two",
    "y = x * 1j": "real numbers",
    "y = x + None": "real numbers",
    "y = x.astype(complex)": "float, integer or bool",
    "y = x * np.ma.array(TABLE)": "as an argument",
    "y = x - x.max(where=x > 0)": "initial=",
    "y = x - np.median(x)": "sum, mean, var, std, min and max",
    "y = x - np.add.reduce(x)": "sum, mean, var, std, min and max",
    "y = x / np.linalg.norm(x, 3, -1, True)": "1, 2 or np.inf",
    "y = x / np.linalg.norm(x, 1, (0, 1))": "name one axis",
}


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("line", UNTRACEABLE)
def test_trace_errors_give_the_users_line_and_a_remedy(tmp_path, line, has_source):
    source, file, names = f"def formula(x, n):\n    x = x + 1\n    {line}\n    return y\n", tmp_path / "user.py", {}
    if has_source:
        file.write_text(source)
    exec(compile(source, file, "exec"), {**globals(), "array_namespace": array_namespace}, names)
    out = np.zeros((2, 2, 3), np.float32)
    with pytest.raises(actkit.TraceError) as caught:
        actkit.kernel(names["formula"])(sample(out.shape), 2, out=out)
    what, place, *quoted = str(caught.value).splitlines()
    assert what.startswith("formula: ") and UNTRACEABLE[line] in what
    assert f'"{file}", line 3, in formula' in place
    assert quoted == [f"    {line}"] * has_source
    assert isinstance(caught.value, TypeError) and not out.any()


def test_a_trace_error_points_into_a_helper_and_recurs(backend):
    def helper(x):
        return x[0]

    kernel = actkit.kernel(lambda x: helper(x) + 1)
    for _ in range(2):
        with pytest.raises(actkit.TraceError, match=r"in helper\n +return x\[0\]"):
            kernel(backend.array(sample(3)))


@pytest.mark.parametrize("formula", [lambda x: None, lambda x: [x, x], lambda x: {"x": x}, lambda x: (x, (x, x))])
def test_only_arrays_and_tuples_can_be_returned(formula):
    with pytest.raises(actkit.TraceError, match="return an array, or a tuple"):
        actkit.kernel(formula)(sample(3))


def test_a_traced_value_cannot_leave_its_kernel():
    leaked = []
    actkit.kernel(lambda x: leaked.append(x) or x)(sample(3))
    with pytest.raises(actkit.TraceError, match="outside its kernel"):
        leaked[0] + 1
    with pytest.raises(actkit.TraceError, match="another kernel"):
        actkit.kernel(lambda x: x + leaked[0])(sample(3))


def test_the_formulas_own_errors_pass_through():
    with pytest.raises(KeyError, match="missing"):
        actkit.kernel(lambda x: {}["missing"])(sample(3))
    assert_same(actkit.kernel(lambda x: -x)(sample(3)), -sample(3))


@pytest.mark.slow
def test_five_thousand_operations_on_thirty_two_arrays(backend):
    def formula(*arrays):
        y = arrays[0]
        for step in range(2500):
            y = y * 0.999 + arrays[step % 32]
        return y

    arrays = [noise(70, seed=seed) for seed in range(32)]
    assert sys.getrecursionlimit() < 5000
    assert_same_bits(backend.numpy(actkit.kernel(formula)(*map(backend.array, arrays))), formula(*arrays))


def test_a_deep_chain_of_numbers_alone():
    def formula(x, /, a):
        for _ in range(2500):
            a = a * 0.999 + 1
        return x * a

    assert_same_bits(actkit.kernel(formula)(noise(9), 1.5), formula(noise(9), 1.5))


@pytest.mark.slow
def test_five_thousand_operations_of_tanh_and_exp():
    def formula(x):
        for _ in range(1667):
            x = np.tanh(np.exp(-x))
        return x

    np.testing.assert_allclose(actkit.kernel(formula)(noise(70)), formula(noise(70, "float64")), rtol=1e-6)


def test_tracing_stops_at_once_past_the_limits():
    steps = []

    def endless(x):
        while True:
            steps.append(None)
            x = x + 1

    with pytest.raises(ValueError, match=rf"(?s)at most {MAX_OPERATIONS} operations.*x = x \+ 1"):
        actkit.kernel(endless)(sample(3))
    assert len(steps) == MAX_OPERATIONS + 1
    total = actkit.kernel(lambda *arrays: sum(arrays))
    assert_same(total(*[sample(3)] * MAX_ARRAYS), sample(3) * MAX_ARRAYS)
    with pytest.raises(ValueError, match=f"at most {MAX_ARRAYS} arrays"):
        total(*[sample(3)] * (MAX_ARRAYS + 1))


@pytest.mark.slow
@pytest.mark.no_cupy
def test_dropped_kernels_free_their_code_and_memory(backend, compiled):
    x = backend.array(sample((3, 40)))

    def make_and_drop(start):
        for step in range(start, start + 4):
            table = np.full(40, step)
            actkit.kernel(lambda x, /, a: np.exp(x * (step + 0.5)) + table * (a + step))(x, 2)  # noqa: B023
            actkit.kernel(lambda x: (x + step).max() - x)(x)  # noqa: B023
        while gc.collect():
            pass
        return memory.held()

    with memory.tracing():
        make_and_drop(0)  # what is compiled once is not counted
    with memory.tracing():
        before, after = make_and_drop(100), make_and_drop(200)
    assert after - before < 8 * 2000
    assert not any(code() for code in compiled)


def test_a_kernel_does_not_keep_its_arguments_alive():
    x, weight, out = sample((4, 3)), sample(3), sample((4, 3))
    kernel = actkit.kernel(lambda x, /, weight: x * weight)
    kernel(x, weight), kernel(x, weight, out=out)
    references = [weakref.ref(array) for array in (x, weight, out)]
    del x, weight, out
    assert all(reference() is None for reference in references)


@pytest.fixture
def difference():
    return actkit.kernel(lambda x, /, y, scale=1: (x - y) * scale)


@pytest.mark.writes
def test_later_calls_see_new_values_and_return_new_arrays(backend, difference):
    x, y, results = backend.array(sample(9)), np.zeros(9, np.float32), []
    for step in range(3):
        x[...] = y[...] = step
        y *= 3
        results.append(difference(x, y))
    for step, result in enumerate(results):
        assert_same(backend.numpy(result), np.full(9, -2 * step, np.float32))


def test_later_calls_see_changed_lists_and_numbers(backend, difference):
    for length in (3, 100):
        x, values = np.ones(length, np.float32), [0.0] * length
        for first, scale in [
            (1, 1),
            (2, 1),
            (2.5, 1),
            (2.5, 0.0),
            (2.5, -0.0),
            (1, np.float32(2)),
            (0, np.int32(2)),
        ] * 2:
            values[0] = first
            result = backend.numpy(difference(backend.array(x), values, scale))
            assert_same_bits(result, (x - np.float32(values)) * float(scale))


def test_later_calls_see_changed_defaults_and_nested_lists():
    shift, scale, x = np.zeros(2), [[1.0], [1.0]], np.ones((2, 2))
    by_default = actkit.kernel(lambda x, /, shift=shift, scale=scale: (x + shift) * scale)
    for step in range(3):
        shift[0] = scale[1][0] = step
        assert_same(by_default(x), (x + shift) * scale)
        assert_same(by_default(x, shift, scale), (x + shift) * scale)


@pytest.mark.writes
def test_arrays_passed_twice_or_by_keyword_keep_their_places(backend, difference):
    x, y, out = (backend.array(sample(9, seed=seed)) for seed in range(3))
    for _ in range(2):
        assert not backend.numpy(difference(x, x)).any()
        assert_same(backend.numpy(difference(x, y)), sample(9) - sample(9, seed=1))
        assert_same(backend.numpy(difference(y, out=out, y=x)), sample(9, seed=1) - sample(9))
        assert_same(backend.numpy(difference(x, y=y, out=out)), sample(9) - sample(9, seed=1))
    both = actkit.kernel(lambda a, b: a - b)
    for a, b in [(1.0, 2.0), (3.0, 1.0)]:
        assert both(a=np.array([a]), b=np.array([b])) == both(b=np.array([b]), a=np.array([a])) == a - b


@compiled_only
@pytest.mark.parametrize("formula", [lambda x: x * 2, lambda x: x - x.max(), lambda x: x - x.max(-1, keepdims=True)])
def test_overlap_that_comes_and_goes_between_calls(backend, formula):
    kernel = actkit.kernel(formula)
    for start in (400, 1, 0, 400, 199, 1):
        memory, expected = backend.array(sample(600)), sample(600)
        expected[start : start + 200] = formula(expected[:200])
        kernel(memory[:200], out=memory[start : start + 200])
        assert_same(backend.numpy(memory), expected)


@pytest.mark.parametrize("size", [9, 1 << 20])
@pytest.mark.parametrize("formula", [lambda x: x * 2, lambda x: x - x.max()])
def test_an_out_that_has_become_read_only_is_refused(formula, size):
    kernel, x = actkit.kernel(formula), sample(size)
    kernel(x, inplace=True), kernel(x.copy(), out=x)
    x.flags.writeable, before = False, x.copy()
    for arguments in [{"inplace": True}, {"out": x}]:
        with pytest.raises(ValueError, match="read-only"):
            kernel(x, **arguments)
    assert_same(x, before)


def test_later_calls_may_differ_in_alignment_byte_order_or_mask(difference):
    x = sample(99)
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32)
    unaligned[:] = x
    for same in (x, unaligned, x.astype(">f4"), x):
        assert_same(difference(same, 1), x - 1)
        assert_same(difference(x, 0, out=unaligned), x)
    assert_same(difference(np.ma.array(x, mask=x > 0), 1).mask, x > 0)


def test_later_calls_check_the_values_of_array_parameters():
    actkit.celu(sample(2), alpha=np.float32([1, 2]))
    with pytest.raises(ValueError, match="alpha"):
        actkit.celu(sample(2), alpha=np.float32([1, 0]))
