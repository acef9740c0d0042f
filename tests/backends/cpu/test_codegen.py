"""The generated loops are vector code that calls nothing, on every processor that actkit compiles for."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import actkit
from actkit.backends.cpu import plan
from actkit.backends.cpu.codegen import machine
from actkit.backends.cpu.runtime import jit
from actkit.backends.plug_ins import task_of
from actkit.ir.types import numpy_dtype
from actkit.schedule.memory import layout_of
from reference.catalog import FUNCTIONS
from tests.machines import require_level

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
MACHINES = {level: machine.describe(X86, level, set(features)) for level, features in machine.LEVELS.items()}
MACHINES["aarch64"] = machine.describe(ARM, "generic", set(), "+neon")
WIDEST_REGISTER = {"x86-64-v4": r"%zmm", "x86-64-v3": r"%ymm", "aarch64": r"\bv\d+\.(4s|2d|8h|16b)"}
CALL = re.compile(r"^\s+(callq?|blr?)\s", re.MULTILINE)
SCALAR_ARITHMETIC = re.compile(
    r"^\s+(v?(add|sub|mul|div|sqrt|fn?m(add|sub)\d+)s[sd]|f(add|sub|mul|div|madd)\s+[sd]\d)", re.M
)


class Capture:
    name = "capture"

    def run(self, call):
        self.task = task_of(call)
        return NotImplemented


CAPTURE = Capture()
actkit.register_backend("no such namespace", CAPTURE)


def assembly(target, kernel, *args, **keywords):
    with actkit.use_backend("capture"):
        out = kernel(*args, **keywords)
    task = CAPTURE.task
    arrays = [layout_of(array) for array in (*task.program_inputs(task.arrays), out)]
    CAPTURE.loop = loop = plan.plan(task.program, task.domain, arrays, MACHINES[target]).loop
    return jit.assembly(loop.source(task.program, MACHINES[target]), MACHINES[target])


def assert_vector_code(target, text):
    narrowed = target == "x86-64-v4" and CAPTURE.loop.light  # such a loop is faster in 256-bit registers
    assert re.search(r"%ymm" if narrowed else WIDEST_REGISTER.get(target, r"%xmm"), text)
    assert not CALL.search(text)
    assert not SCALAR_ARITHMETIC.search(text)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
def test_every_function_is_vector_code(target, function):
    x = np.ones(1000, np.float32)
    assert_vector_code(target, assembly(target, function.kernel, *[x] * function.arity, **function.keywords))


@pytest.mark.parametrize("target", MACHINES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_no_type_needs_a_library_call(target, dtype):
    x = np.ones((50, 100), numpy_dtype(dtype))
    assert_vector_code(target, assembly(target, actkit.gelu, x, precision="float16"))


@pytest.mark.slow
@pytest.mark.parametrize("target", MACHINES)
def test_layouts_and_rows_are_vector_code(target):
    image, x = np.ones((40, 50, 3), np.uint8), np.ones((100, 100), np.float32)
    for kernel, array, keywords in [
        (actkit.normalize, image[..., ::-1], {"mean": [1, 2, 3], "std": 3}),
        (actkit.normalize, image.transpose(2, 0, 1), {"mean": [1, 2, 3], "std": 3, "axis": 0, "order": "C"}),
        (actkit.exp, x.T, {"order": "C", "dtype": "uint8"}),
        (actkit.exp, x[:, ::7], {}),
        (actkit.softmax, x, {}),
        (actkit.softmax, x, {"axis": 0}),
        (actkit.softmax, x[:, :10], {}),
    ]:
        text = assembly(target, kernel, array, **keywords)
        assert re.search(WIDEST_REGISTER.get(target, r"%xmm"), text)
        assert not CALL.search(text)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_integer_ops_are_vector_code(target, dtype):
    x, kernel = np.ones(1000, dtype), actkit.kernel(lambda a, b: (a // b + (a >> 2 ^ b) % 7).astype(np.int32))
    text = assembly(target, kernel, x, x)
    assert re.search(WIDEST_REGISTER.get(target, r"%xmm"), text) and not CALL.search(text)
    assert not re.search(r"^\s+(i?div[lq]|[su]div)\b", text, re.M)


@pytest.mark.slow
def test_64_bit_division_is_vector_code_with_avx512():
    text = assembly("x86-64-v4", actkit.kernel(lambda a, b: (a - b) // b), np.ones(99, int), np.ones(99, int))
    assert "vpmullq" in text and not re.search(r"^\s+(i?div[lq]|vcvt\w*s[sd]2u?si)", text, re.M)


def test_the_checks_see_a_call():
    for target in ("x86-64-v3", "aarch64"):
        assert CALL.search(assembly(target, actkit.kernel(lambda x: np.sin(x)), np.ones(100)))  # huge angles


@pytest.mark.parametrize("offset", [0, 4, 20, 1])
def test_stores_past_the_cache_at_any_alignment(monkeypatch, offset):
    monkeypatch.setattr(machine.Machine, "streams", True)
    monkeypatch.setattr(plan, "_LAST_CACHE_BYTES", 0)
    doubled, x = actkit.kernel(lambda x: x + x), np.arange(5003, dtype=np.float32)
    assert "nontemporal" in doubled.explain(x, out=np.empty_like(x))
    doubled(x, out=np.empty_like(x))  # the next call reuses this one's launch
    out = np.zeros(x.nbytes + offset, np.uint8)[offset:].view(np.float32)
    assert np.array_equal(doubled(x, out=out), 2 * x)


def with_level(level, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"ACTKIT_CPU": level}, capture_output=True, text=True
    )


def test_a_level_that_cannot_run_is_refused():
    run = with_level("x86-64-v9", "-c", "import actkit; actkit.exp(1.0)")
    assert "ValueError" in run.stderr
    assert "ACTKIT_CPU is 'x86-64-v9'" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3"])
def test_layouts_at_lower_levels(level):
    require_level(level)
    files = ["backends/test_layouts", "backends/test_real_layouts", "lower/test_rounding", "functions/test_rows"]
    files = [f"tests/{name}.py" for name in files]
    run = with_level(level, "-m", "pytest", "-q", "-x", "-k", "not cupy and not array-api", "-m", "not slow", *files)
    assert run.returncode == 0, run.stdout[-3000:]
