"""Any shape, strides, alignment and overlap give the same bits, and nothing outside the arrays is touched."""

import ctypes
import itertools
import math
import mmap
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from array_api_compat import array_namespace

import actkit
from tests.arrays import FLOATS, assert_same, assert_same_bits, compiled_only, noise, sample
from tests.backends import cuda
from tests.libraries import NumPy

VIEWS = {
    "offset": lambda x: x[1:, ...],
    "every other": lambda x: x[:, :, ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "reversed channels": lambda x: x[:, :, ::-1],
    "inner slice": lambda x: x[:, :, 5:],
    "short inner slice": lambda x: x[:, :, 2:4],
    "column": lambda x: x[:, :, 7],
    "transposed": lambda x: array_namespace(x).permute_dims(x, (2, 1, 0)),
    "last two swapped": lambda x: x.mT,
    "new axes": lambda x: x[None, :, None, :, :, None],
    "one element": lambda x: x[1:2, 2:3, 3:4],
}


@pytest.mark.also_on("cuda-tensors")
@pytest.mark.skip_on(
    "torch", "cuda-tensors", reason="torch has no negative steps", when=lambda view, **_: "reversed" in view
)
@pytest.mark.writes
@pytest.mark.parametrize("view", VIEWS)
def test_views_as_input_and_as_out(backend, view):
    take, x = VIEWS[view], sample((3, 5, 37))
    assert_same(backend.numpy(actkit.negative(take(backend.array(x)))), -take(x))

    storage, expected = backend.array(x), x.copy()
    source = sample(take(x).shape, seed=1)
    actkit.negative(backend.array(source), out=take(storage))
    take(expected)[...] = -source
    assert_same(backend.numpy(storage), expected)


@pytest.mark.also_on("jax", "dask", "cuda-tensors")
@pytest.mark.parametrize(
    "shapes",
    [
        ((6, 40), (40,)),
        ((6, 40), (6, 1)),
        ((6, 1), (1, 40)),
        ((9, 11, 3), (3,)),
        ((2, 3, 5, 7), (3, 1, 1)),
        ((2, 1, 5, 1), (3, 1, 7)),
        ((33,), ()),
        ((1,), (2, 1, 1)),
        ((2,) * 10, (2, 1) * 5),
    ],
    ids=str,
)
def test_broadcasting_either_way(backend, shapes):
    a, b = sample(shapes[0]), sample(shapes[1], seed=1)
    assert_same(backend.numpy(actkit.subtract(backend.array(a), backend.array(b))), a - b)
    assert_same(backend.numpy(actkit.subtract(backend.array(b), backend.array(a))), b - a)


def test_an_input_that_is_already_broadcast(backend):
    x = sample((5, 1))
    wide = backend.xp.broadcast_to(backend.array(x), (3, 5, 20))
    assert_same(backend.numpy(actkit.negative(wide)), np.broadcast_to(-x, (3, 5, 20)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_unaligned(backend, dtype):
    x = sample(67, dtype)
    memory = backend.array(np.frombuffer(b"\1" + x.tobytes() + b"\2", np.uint8))
    view = backend.view(memory, x.shape, dtype, 1, x.strides)
    assert_same(backend.numpy(actkit.abs(view)), np.abs(x))
    actkit.negative(view, inplace=True)
    assert backend.numpy(memory).tobytes() == b"\1" + (-x).tobytes() + b"\2"


def test_a_field_of_packed_records(backend):
    records = np.zeros(41, [("tag", "u1"), ("value", "f4")])
    records["tag"], records["value"] = 9, sample(41)
    memory = backend.array(records.view(np.uint8))
    actkit.negative(backend.view(memory, (41,), "float32", 1, (5,)), inplace=True)
    records["value"] *= -1
    assert backend.numpy(memory).tobytes() == records.tobytes()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
def test_byte_swapped(dtype):
    x = sample(67, dtype)
    swapped = x.astype(x.dtype.newbyteorder())
    assert_same(actkit.abs(swapped).astype(dtype), np.abs(x))
    assert_same(actkit.add(swapped[::-1], x), x[::-1] + x)
    assert actkit.negative(swapped, inplace=True) is swapped
    assert_same(swapped.astype(dtype), -x)


def test_memory_mapped(tmp_path):
    x = sample((30, 50))
    x.tofile(tmp_path / "in")
    source = np.memmap(tmp_path / "in", x.dtype, "r", shape=x.shape)
    target = np.memmap(tmp_path / "out", x.dtype, "w+", shape=x.shape)
    assert_same(np.asarray(actkit.negative(source)), -x)
    assert actkit.negative(source, out=target) is target
    target.flush()
    assert (tmp_path / "out").read_bytes() == (-x).tobytes()


OVERLAPS = {  # (second operand, first operand, out)
    "transposed": lambda x: (x.mT, x, x),
    "shifted up": lambda x: (x[:-1, :], x[:-1, :], x[1:, :]),
    "shifted down": lambda x: (x[1:, :], x[1:, :], x[:-1, :]),
    "shifted by one": lambda x: (x[:, :-1], x[:, 1:], x[:, 1:]),
    "reversed": lambda x: (x[::-1, ::-1], x, x),
    "own row": lambda x: (x[0, :], x, x),
    "own column": lambda x: (x[:, 3:4], x, x),
    "own element": lambda x: (x[0, 0], x, x),
    "interleaved": lambda x: (x[:, ::2], x[:, ::2], x[:, 1::2]),
}


@pytest.mark.also_on("cuda-tensors")
@pytest.mark.skip_on(
    "torch", "cuda-tensors", reason="torch has no negative steps", when=lambda case, **_: case == "reversed"
)
@pytest.mark.writes
@pytest.mark.parametrize("case", OVERLAPS)
def test_overlap_is_as_if_inputs_were_copied(backend, case):
    x = sample((48, 48))
    storage = backend.array(x)
    for _ in range(2):  # the second call may take a remembered plan
        b, a, out = OVERLAPS[case](storage)
        actkit.add(a, b, out=out)
        b, a, out = OVERLAPS[case](x)
        out[...] = a + b
        assert_same(backend.numpy(storage), x)


@pytest.mark.writes
def test_overlap_after_calls_without_it(backend):
    x = sample(200)
    storage = backend.array(x)
    for _ in range(3):
        actkit.negative(storage[:-8], out=backend.array(x[8:]))
    actkit.negative(storage[:-8], out=storage[8:])
    assert_same(backend.numpy(storage), np.concatenate([x[:8], -x[:-8]]))


@pytest.mark.parametrize("dtype", ["i1", ">i2", ">f2", ">f4", ">f8"])
def test_overlapping_inputs_of_any_size_and_byte_order(dtype):
    memory = np.arange(40).astype(dtype)
    expected = memory[::-1] - memory[3]
    actkit.subtract(memory[::-1], memory[3, ...], out=memory)
    assert memory.tolist() == expected.tolist()


@pytest.mark.writes
def test_overlap_with_a_parameter(backend):
    x = sample((40, 8))
    storage = backend.array(x)
    actkit.leaky_relu(storage, storage[0, :], inplace=True)
    assert_same(backend.numpy(storage), np.where(x < 0, x * x[0], x))


def test_overlap_of_two_types_at_one_address(backend):
    x = np.arange(200, dtype=np.uint8)
    memory = backend.array(np.resize(x, 800))
    out = backend.view(memory, (200,), "float32", 0, (4,))
    actkit.divide(backend.view(memory, (200,), "uint8", 0, (1,)), 2, out=out)
    assert_same(backend.numpy(out), x / np.float32(2))


@dataclass
class Layout:
    """Random strides for a shape, in any order of axes, with gaps and reversals, and no element twice."""

    shape: tuple
    strides: tuple
    offset: int

    @classmethod
    def draw(cls, random, shape, itemsize):
        strides, step, offset = [0] * len(shape), itemsize, itemsize * int(random.choice([0, 0, 1, 4, 9]))
        for axis in random.permutation(len(shape)) if random.random() < 0.5 else reversed(range(len(shape))):
            strides[axis] = step * int(random.choice([1, 1, 1, 1, 2, -1]))
            offset -= min(0, strides[axis] * (shape[axis] - 1))
            step = abs(strides[axis]) * (shape[axis] + int(random.choice([0, 0, 0, 1])))
        return cls(shape, tuple(strides), offset)

    def end(self, itemsize):
        return self.offset + itemsize + sum(max(0, step * (n - 1)) for n, step in zip(self.shape, self.strides))

    def over(self, backend, memory, dtype):
        return backend.view(memory, self.shape, dtype, self.offset, self.strides)


def random_shapes(random):
    """A result's shape, and one that broadcasts to it."""
    while True:
        shape = tuple(random.choice([1, 2, 3, 4, 5, 8, 16, 17, 33, 70], random.integers(1, 5)).tolist())
        if math.prod(shape) <= 6000:
            kept = shape[random.integers(len(shape) + 1) :] if random.random() < 0.4 else shape
            return shape, tuple(length if random.random() < 0.7 else 1 for length in kept)


@pytest.mark.parametrize("shared", [False, True], ids=["apart", "overlapping"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.no_cupy)])
def test_random_shapes_strides_and_overlap(backend, dtype, shared):
    itemsize = np.dtype(dtype).itemsize
    for seed in range(16 if backend.runs_on == "cupy" else 100):
        random = np.random.default_rng([seed, shared])
        shape, smaller = random_shapes(random)
        layouts = [Layout.draw(random, each, itemsize) for each in (shape, smaller, shape)]
        for previous, layout in itertools.pairwise(layouts):
            layout.offset += 0 if shared else previous.end(itemsize) + -previous.end(itemsize) % 64
        expected = sample(max(layout.end(itemsize) for layout in layouts) // itemsize, dtype, seed).view(np.uint8)

        memory = backend.array(expected)
        a, b, out = (layout.over(backend, memory, dtype) for layout in layouts)
        actkit.subtract(a, b, out=out)
        a, b, out = (layout.over(NumPy(), expected, dtype) for layout in layouts)
        out[...] = a - b
        assert np.array_equal(backend.numpy(memory).view(dtype), expected.view(dtype)), layouts


@pytest.fixture
def fenced(backend):
    """A page of memory between two pages that end the process when they are touched."""
    if sys.platform == "win32" or (backend.runs_on == "cupy" and cuda.prepare() == "gpu"):
        pytest.skip("unreadable pages need mprotect, on host memory")
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for fence in (pages[0], pages[2]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0) == 0
    page = pages[1]
    if backend.name == "numpy":
        return page, page
    memory = backend.xp.cuda.UnownedMemory(page.ctypes.data, page.size, page, device_id=0)
    return page, backend.xp.ndarray(page.size, np.uint8, backend.xp.cuda.MemoryPointer(memory, 0))


@compiled_only
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("step", [1, -1, 2, 3])
def test_nothing_beyond_the_array_is_touched(backend, fenced, dtype, step):
    page, memory = fenced
    itemsize = np.dtype(dtype).itemsize
    for length in [*range(1, 36), 63, 64, 65, 129]:
        span = ((length - 1) * abs(step) + 1) * itemsize
        for start in (0, page.size - span):
            layout = Layout((length,), (step * itemsize,), start if step > 0 else start + span - itemsize)
            values, x = layout.over(NumPy(), page, dtype), np.abs(sample(length)).astype(dtype)
            values[...] = x
            view = layout.over(backend, memory, dtype)
            assert_same(backend.numpy(actkit.add(view, view, dtype="float32")), 2 * x.astype(np.float32))
            actkit.add(view, view, inplace=True)
            assert_same(values, x + x)


@actkit.kernel
def rotated(*channels):
    return (*channels[1:], channels[0] + 1)


def channels_of(array, order):
    return tuple(array[..., at] for at in order)


@compiled_only
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("order", [(1, 0), (0, 1, 2), (2, 0, 3, 1)], ids=str)
def test_outputs_that_are_the_channels_of_one_array(backend, fenced, dtype, order):
    (page, memory), itemsize = fenced, np.dtype(dtype).itemsize
    for length in [*range(5, 36), 63, 64, 65, 97]:
        x = np.abs(sample((length, len(order)))).astype(dtype)
        for start in (0, page.size - x.nbytes):
            layout = Layout(x.shape, (len(order) * itemsize, itemsize), start)
            values = layout.over(NumPy(), page, dtype)
            values[...] = x
            views = channels_of(layout.over(backend, memory, dtype), order)
            rotated(*views, out=views, dtype=dtype)
            assert_same(values[:, order], np.column_stack([x[:, order[1:]], x[:, order[0]] + 1]))


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_strided_outputs_are_stored_together_only_if_they_fill_one_array(dtype):
    """One kernel takes these in turn, so a launch that is reused for the wrong one shows too."""
    inputs = [sample((6, 50), seed=seed) for seed in range(3)]
    cases = [
        (True, lambda a: channels_of(a[0].reshape(6, -1, 3)[:, :50], (0, 1, 2))),
        (True, lambda a: channels_of(a[0].reshape(6, -1, 3)[::-1, :50], (2, 0, 1))),
        (False, lambda a: [a[0, :, 0:150:3], a[0, :, 1:150:3], a[1, :, 2:150:3]]),  # one lies elsewhere
        (False, lambda a: [a[0, :, 0:150:3], a[0, :, 1:150:3], a[0, :, 5:153:3]]),  # one starts a column later
        (False, lambda a: [a[0, :, 1:150:3], a[0, :, 3:153:3], a[0, :, 5:153:3]]),  # all within two columns
        (False, lambda a: [a[0, :, 0:150:3], a[0, :, 1:150:3], a.reshape(6, -1)[:, 2:150:3]]),  # its rows are longer
        (False, lambda a: channels_of(a[0].reshape(6, -1, 4)[:, :50], (0, 1, 2))),  # a fourth channel must stay
    ]
    for is_together, views_of in cases * 2:
        memory, expected = np.zeros((2, 6, 240), dtype), np.zeros((2, 6, 240), dtype)
        rotated(*inputs, out=tuple(views_of(memory)))
        for view, values in zip(views_of(expected), [*inputs[1:], inputs[0] + 1]):
            view[...] = values
        assert np.array_equal(memory, expected)
        assert ("stored together" in rotated.explain(*inputs, out=tuple(views_of(memory)))) == is_together


@compiled_only
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 16])
def test_nothing_beyond_a_broadcast_operand_is_touched(backend, fenced, channels):
    page, memory = fenced
    for shape, other in [((37, channels), (channels,)), ((channels, 37), (channels, 1))]:
        x, bias = sample(shape), sample(other, seed=1)
        for start in (0, page.size - bias.nbytes):
            layout = Layout(other, bias.strides, start)
            layout.over(NumPy(), page, "float32")[...] = bias
            assert_same(backend.numpy(actkit.add(backend.array(x), layout.over(backend, memory, "float32"))), x + bias)


@compiled_only
@pytest.mark.parametrize(
    ("name", "dtype"), [*(("gelu", dtype) for dtype in FLOATS), ("sigmoid", "float32"), ("exp", "float32")]
)
def test_bits_do_not_depend_on_position_length_or_layout(backend, name, dtype):
    function, x = getattr(actkit, name), noise(360, dtype)
    x[::17] *= x.dtype.type(20)  # lanes in the far tails beside ordinary ones
    given = backend.array(x)
    whole = backend.numpy(function(given))
    pieces = [np.s_[i : i + 1] for i in range(70)] + [np.s_[i : 3 * i] for i in range(1, 40)]
    for index in [*pieces, np.s_[::-1], np.s_[1::3]]:
        assert_same_bits(backend.numpy(function(given[index])), whole[index])
    assert_same_bits(backend.numpy(function(given.reshape(18, 20).T, order="C")), whole.reshape(18, 20).T)
    assert_same_bits(backend.numpy(function(given.reshape(90, 4)[:, :3])), whole.reshape(90, 4)[:, :3])
    assert_same_bits(backend.numpy(function(given, inplace=True)), whole)


@pytest.fixture
def restored_threads():
    before = actkit.get_num_threads()
    yield
    actkit.set_num_threads(before)


@pytest.mark.usefixtures("restored_threads")
@pytest.mark.parametrize("index", [np.s_[:, :], np.s_[::-1, 1::2], np.s_[:, 5:]], ids=str)
def test_bits_do_not_depend_on_the_thread_count(index):
    x = noise((1531, 1409))[index]
    actkit.set_num_threads(1)
    alone = actkit.gelu(x)
    for threads in (2, 3, 7):
        actkit.set_num_threads(threads)
        assert_same_bits(actkit.gelu(x), alone)


@pytest.mark.usefixtures("restored_threads")
def test_overlap_across_threads():
    actkit.set_num_threads(3)
    x = sample(1 << 22)
    expected = np.concatenate([x[:1], -x[:-1]])
    actkit.negative(x[:-1], out=x[1:])
    assert_same(x, expected)
