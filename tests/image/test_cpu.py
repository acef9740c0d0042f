"""The CPU's loops: layouts, bounds, threads, memory and compiling."""

import ctypes
import mmap
import re
import sys

import numpy as np
import pytest

import actkit
from actkit.backends.cpu.codegen import machine
from actkit.backends.cpu.runtime import jit, pool
from actkit.image import batch, loops, pillow, portable, resize, tables, tiles, weights
from actkit.ir import types
from tests import memory
from tests.arrays import assert_same
from tests.image.common import METHODS, pixels, size
from tests.image.test_resize import assert_alike
from tests.interop.common import ROOT, run_python
from tests.machines import require_level
from tests.memory import peak_beyond_result


def guarded(count, at_end, mappings):
    """So many bytes, which begin or end at a page that can be neither read nor written."""
    inside = count + -count % mmap.PAGESIZE
    mappings.append(mapping := mmap.mmap(-1, inside + 2 * mmap.PAGESIZE))
    memory = np.frombuffer(mapping, np.uint8)
    for start in 0, mmap.PAGESIZE + inside:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0)
    return memory[mmap.PAGESIZE + at_end * (inside - count) :][:count]


def random_view(rng, shape, dtype, mappings):
    """Its axes lie in any order, with gaps of any number of bytes, and either way round. It touches a guard page."""
    strides, reach, is_plain = [0] * len(shape), np.dtype(dtype).itemsize, rng.random() < 0.3
    for axis in reversed(range(len(shape))) if is_plain else rng.permutation(len(shape)):
        strides[axis] = reach * (1 if is_plain else rng.choice([1, 1, 1, 1, 2, 7])) + (rng.random() < 0.05)
        reach += strides[axis] * (shape[axis] - 1)
    view = np.ndarray(shape, dtype, guarded(int(reach), rng.integers(2), mappings), 0, strides)
    return view[tuple(slice(None, None, rng.choice([1, 1, -1])) for _ in shape)]


def resize_between_guard_pages(seed, count):
    """Scratch memory lies between them too."""
    rng, mappings, work = np.random.default_rng(seed), [], pool.runner().work

    def run(table, scratch_bytes, *_):
        scratch = guarded(scratch_bytes, rng.integers(2), mappings)
        work(np.frombuffer(table, np.uint8).ctypes.data, scratch.ctypes.data, pool.WORKER)

    for _ in range(count):
        dtype, others = rng.choice(["uint8", "uint8", "int16", "float32", "float64"]), rng.choice([1, 3, 4, 70])
        old, new = (size(rng, 20 if others == 70 else 150) for _ in range(2))
        if others < 70 and rng.random() < 0.3:  # windows that lie far apart, which the pass down gathers
            old, new = (old[0] + new[0], int(rng.integers(200, 900))), (new[0], new[1] % 20 + 1)
        keywords = {"method": str(rng.choice(METHODS)), "antialias": rng.random() < 0.5}
        values = pixels(rng, (*old, others), dtype)
        expected = resize(values, new, **keywords)
        image, out = (random_view(rng, each.shape, dtype, mappings) for each in (values, expected))
        image[...], image.flags.writeable = values, False
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pool, "run", run)
            resize(image, new, out=out, **keywords)
        assert_same(out, expected)
        mappings.clear()


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("level", ["", pytest.param("x86-64", marks=pytest.mark.slow)])
def test_any_layout_gives_the_same_bits_and_no_loop_leaves_its_arrays(tmp_path, level):
    if level:
        require_level(level)
    program = "from tests.image.test_cpu import resize_between_guard_pages as run; run(0, 500)"
    run_python(tmp_path, program, PYTHONPATH=ROOT, **{"ACTKIT_CPU": level} if level else {})


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("method", ["nearest", "bilinear", "bicubic"])
def test_gathered_windows_give_what_the_array_api_path_does(dtype, method):
    rng = np.random.default_rng(7)
    for channels in 1, 3, 4, 9:
        image, keywords = pixels(rng, (90, 2000, channels), dtype), {"method": method, "antialias": False}
        for view in image, image[::-1, ::-1, ::-1], image[:, ::2]:
            filter = weights.filter_for(types.BY_NAME[dtype], method, False, False)
            axes = weights.Axis(0, 90, 40, 0, 40), weights.Axis(1, view.shape[1], 37, 0, 37)
            expected = portable.resized(np, filter, view, weights.in_order(filter, *axes))
            assert_alike(resize(view, (40, 37), **keywords), expected, keywords)


def test_a_broadcast_image():
    rng = np.random.default_rng(1)
    for shape in (1, 50, 3), (40, 1, 3), (40, 50, 1), (1, 1, 1):
        image = np.broadcast_to(pixels(rng, shape), (40, 50, 3))
        assert_same(resize(image, (17, 60)), resize(image.copy(), (17, 60)))


def test_gaps_in_out_are_left_alone():
    image, memory = pixels(np.random.default_rng(2), (50, 60, 3)), np.full((42, 72, 4), 7, np.uint8)
    expected = memory.copy()
    expected[1:-1, 1:-1, :3] = resize(image, (40, 70))
    resize(image, (40, 70), out=memory[1:-1, 1:-1, :3])
    assert_same(memory, expected)


@pytest.fixture
def threads():
    before = actkit.get_num_threads()
    yield actkit.set_num_threads
    actkit.set_num_threads(before)


def test_threads_share_an_image_by_rows_and_change_nothing(threads, monkeypatch):
    image, tiles, run = pixels(np.random.default_rng(3), (800, 900, 3)), [], pool.run
    threads(1)
    alone = resize(image, (99, 101)), batch([image, image[::-1], image[:300]], (64, 64))
    monkeypatch.setattr(pool, "run", lambda job, *rest: tiles.append(np.frombuffer(job, int)[2]) or run(job, *rest))
    threads(3)
    assert_same(resize(image, (99, 101)), alone[0])
    assert tiles[0] >= 3
    assert_same(batch([image, image[::-1], image[:300]], (64, 64)), alone[1])


def test_views_are_read_in_place_and_scratch_memory_is_bounded(threads):
    threads(1)
    image = np.zeros((3000, 4000, 3), np.uint8)
    for view in image, image[::-1, ::-1, ::-1], image.transpose(1, 0, 2), image[::2, ::2], image[..., 1]:
        assert peak_beyond_result(lambda view=view: resize(view, (1400, 1500))) < 3e6
    for dtype in "uint8", "float16":
        images = [np.zeros((200, 300, 3), dtype)] * 200
        assert peak_beyond_result(lambda images=images: batch(images, (224, 224), dtype="uint8")) < 16e6


def test_pillow_lends_its_pixels_for_as_long_as_they_are_needed():
    values = pixels(np.random.default_rng(4), (300, 400, 3))
    image = pytest.importorskip("PIL.Image", "11.2").fromarray(values)
    view = pillow.as_view(image)
    image.putpixel((0, 0), (1, 2, 3))
    values[0, 0] = 1, 2, 3
    image.close()
    assert_same(view, values)


def test_a_new_size_compiles_nothing(monkeypatch):
    rng = np.random.default_rng(5)
    for method in METHODS:
        batch([pixels(rng, (9, 9, 3))] * 4, (32, 32), method=method)
    monkeypatch.setattr(jit, "Code", None)
    for method in METHODS * 4:
        images = [pixels(rng, (*size(rng), 3)) for _ in range(4)]
        assert batch(images, (32, 32), resized=40, method=method).shape == (4, 3, 32, 32)
        assert resize(images[0][::-1, :, 0], new := size(rng), method=method).shape == new


@pytest.mark.parametrize(
    ("type", "instruction"), [(types.uint8, "mla"), (types.int16, "fmla"), (types.float32, "zip1")]
)
def test_the_loops_compile_to_vector_code_for_arm(type, instruction):
    arm = machine.describe("aarch64-unknown-linux-gnu", "generic", {"neon"}, "+neon")
    filter = weights.filter_for(type, "lanczos", True, False)
    assert re.search(rf"\b{instruction}\s+v\d", jit.assembly(tiles.source(filter.arithmetic, arm), arm))
    assert re.search(r"\bfdiv\s+v\d", jit.assembly(tables.source(filter, arm), arm))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("type", [types.uint8, types.float64])
def test_compiled_tables_are_numpys(method, antialias, type):
    rng, filter = np.random.default_rng(6), weights.filter_for(type, method, antialias, False)
    for _ in range(100):
        old, new = size(rng, 700)
        axis = old, new, *sorted(map(int, rng.choice(new + 1, 2, replace=False)))
        expected, found = weights.table(filter, *axis), tables.table(filter, *axis)
        assert_same(found[:, :8].view("i4"), np.stack([expected["first"], expected["count"]], axis=1))
        values = found[:, 8:].view(expected["weights"].dtype)
        if loops.takes_pairs(filter.arithmetic, machine.host()):
            low, high = values[:, ::2].copy().view("i2"), values[:, 1::2].astype("u2").view("i1")
            values = low + (high.astype("i4") << 16)
        taps = expected["weights"].shape[1]
        assert not values[:, taps:].any()
        # NumPy's sine need not be the C library's.
        np.testing.assert_allclose(values[:, :taps], expected["weights"], rtol=0, atol=1e-15 * (method == "lanczos"))


def test_what_is_kept_for_sizes_seen_before_is_bounded():
    signal = np.zeros(500_000, np.float32)
    with memory.tracing():
        for length in range(1000, 1012):  # each table takes 8 MB
            resize(signal, length, axis=0)
        assert memory.held() < 35e6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM links the cached code")
def test_a_warm_cache_loads_neither_llvm_nor_pillow(tmp_path):
    program = """
        import sys, numpy as np, actkit

        assert actkit.image.batch([np.full((40, 50, 3), 255, np.uint8)], (8, 8)).min() == 1
        print([name for name in ("llvmlite.binding", "PIL") if name in sys.modules])
    """
    outputs = [run_python(tmp_path, program, PYTHONPATH=ROOT, ACTKIT_CACHE=tmp_path / "cache") for _ in range(2)]
    assert outputs == ["['llvmlite.binding']", "[]"]
