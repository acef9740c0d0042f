"""The places where a kernel can run, and the error that each is allowed."""

import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from llvmlite import binding

import actkit
from reference.ulp import ulp_error

LOWER_LEVELS = {
    "x86-64": ("sse2",),
    "x86-64-v2": ("sse4.2", "popcnt"),
    "x86-64-v3": ("avx2", "fma", "f16c", "bmi2"),
}
HALF_BOUND = 0.51
FLUSH_FLOOR = 2.0**-118
ARRAY_API_RELATIVE_BOUND = {4: 3e-5, 8: 1e-12}


def _is_x86():
    return platform.machine().lower() in ("x86_64", "amd64")


def _host_has(*features):
    return all(binding.get_host_cpu_features().get(feature, False) for feature in features)


def cpu_has_fma(level=None):
    level = level or os.environ.get("ACTKIT_CPU")
    return not _is_x86() or (_host_has("fma") and level not in ("x86-64", "x86-64-v2"))


@dataclass(frozen=True)
class Machine:
    run: Callable  # run(kernel, *arrays, **keywords), from NumPy arrays to NumPy arrays
    compiled: bool = True
    gpu: bool = False
    fma: bool = True
    flushes: bool = False

    @np.errstate(all="ignore")
    def covers(self, *operands):
        """Where the bounds apply: a GPU reads a subnormal float32 or bfloat16 as zero, and JAX any subnormal."""
        covered = np.ones(len(operands[0]), bool)
        for operand in operands:
            if self.flushes or (self.gpu and operand.dtype != np.float64):
                size = np.abs(operand.astype(np.float64))
                covered &= ~((size > 0) & (size < 2.0 ** (-1022 if operand.dtype == np.float64 else -126)))
        return covered

    @np.errstate(all="ignore")
    def judge(self, bound, x, result, true):
        """Each result's error and the error that it is allowed."""
        size = result.itemsize
        floor = float(np.finfo(np.float64 if size == 8 else np.float32).smallest_normal) * bound.floored
        if not self.compiled or (self.gpu and size < 8):
            floor = FLUSH_FLOOR

        approximate = bound.ulp > 0.5
        relative = approximate and not self.compiled and size > 2 and not bound.absolute
        if relative:
            allowed = ARRAY_API_RELATIVE_BOUND[size]
        elif not approximate:
            allowed = bound.ulp if size > 2 or bound.ulp == 0 else HALF_BOUND
        elif size == 2:
            allowed = HALF_BOUND if self.compiled else 1
        else:
            allowed = bound.at(x.astype(np.float64)) + (not self.fma)
        error = ulp_error(result, true, floor=floor, absolute=bound.absolute, relative=relative)
        return error, np.broadcast_to(np.nan_to_num(allowed), error.shape)

    def faults(self, label, bound, operands, result, true):
        """A line on the worst result if any breaks the bound, in a list; else an empty list."""
        error, allowed = self.judge(bound, operands[0], result, true)
        broken = np.flatnonzero((error > allowed) & self.covers(*operands))
        if not broken.size:
            return []
        worst = broken[np.argmax((error - allowed)[broken])]
        inputs = ", ".join(repr(float(operand[worst])) for operand in operands)
        return [
            f"{operands[0].dtype} {label}({inputs}) = {float(result[worst])!r}, not {float(true[worst])!r}: "
            f"error {error[worst]:.4g} > {allowed[worst]:.4g} ({broken.size} of {error.size} inputs)"
        ]


def machine_of(backend):
    def run(kernel, *arrays, **keywords):
        if backend.name == "array-api" and arrays[0].dtype in (np.float16, ml_dtypes.bfloat16):
            # array-api-strict has no 16-bit floats, so NumPy stands in as the library.
            with actkit.use_backend("array-api"):
                return kernel(*arrays, **keywords)
        result = kernel(*map(backend.array, arrays), **keywords)
        return tuple(map(backend.numpy, result)) if isinstance(result, tuple) else backend.numpy(result)

    fma = backend.name != "numpy" or cpu_has_fma()
    return Machine(run, backend.compiled, gpu=backend.runs_on == "cupy", fma=fma, flushes=backend.flushes)


def require_level(level):
    """Only the processor's own features decide, so that a crash at this level fails the test."""
    if not (_is_x86() and _host_has(*LOWER_LEVELS[level])):
        pytest.skip(f"this CPU cannot run {level} code")


@contextmanager
def machine_at(level):
    """A fresh process that compiles for `level`. Only the calls go there; references are worked out here, once."""
    require_level(level)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, ACTKIT_CPU=level):
            assert pool.submit(os.getenv, "ACTKIT_CPU").result() == level
        yield Machine(lambda *call, **keywords: pool.submit(*call, **keywords).result(), fma=cpu_has_fma(level))


def assert_no_faults(faults):
    assert not faults, "\n".join(["", *faults])


def cupy_only_if(wanted, *values, id):
    """A test case that runs on CuPy only if `wanted`: each kernel there costs a second of compiling."""
    return pytest.param(*values, id=id, marks=() if wanted else pytest.mark.no_cupy)
