"""Compile the text that CuPy hands to its compiler twice: with NVRTC, as for an H100, and with g++, to run it here."""

import atexit
import ctypes
import functools
import hashlib
import io
import os
import platform
import re
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
CACHE_VARIABLE = "ACTKIT_TEST_KERNELS"

# What CuPy adds to a kernel's own options on an H100.
NVRTC_FLAGS = ("-ftz=true", "-arch=sm_90", "--device-as-default-execution-space")
GXX_FLAGS = (
    *("-std=c++17", "-O1", "-w", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-fno-exceptions", "-U_FORTIFY_SOURCE"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),  # a misaligned access ends the run, as on a GPU
    *(["-march=native"] if platform.machine() == "x86_64" else []),
)

ORDERS = ("forwards", "backwards", "by turns")  # in which threads run; see scheduler.cpp

_running = threading.Lock()  # threadIdx and shared memory are globals


def cache_folder():
    """One folder for the whole run: worker processes inherit it. Set the variable to keep it between runs."""
    if CACHE_VARIABLE not in os.environ:
        os.environ[CACHE_VARIABLE] = folder = tempfile.mkdtemp(prefix="actkit-kernels-")
        owner = os.getpid()
        atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    return Path(os.environ[CACHE_VARIABLE])


class Kernel:
    def __init__(self, source, options):
        self.source, self.options = source, tuple(options)
        self.name = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source)[-1]

    def compile(self, *, for_host):
        """Each compiler accepts things that the other refuses, so actkit's kernels always go through NVRTC too."""
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(lambda: for_host and self._entry)
            if self.name.startswith("actkit"):
                assert f".entry {self.name}" in self.ptx
            building.result()

    def run(self, blocks, block_size, arguments, order):
        # The host can only flush both precisions at once, so it does not flush in kernels that compute in double.
        flushes, waits = "double" not in self.source, "__syncthreads" in self.source or "_sync(" in self.source
        grid = self._entry, ctypes.c_void_p(arguments), blocks, block_size, waits, flushes, ORDERS.index(order)
        with _running:
            if not _scheduler().run_grid(*grid):
                raise RuntimeError(f"in {self.name}, only part of a warp came to a shuffle")

    @functools.cached_property
    def ptx(self):
        from cupy.cuda import compiler

        def write(path):
            shared_headers = ("--pch",) if compiler._get_nvrtc_version() >= (12, 8) else ()  # halves the time
            program = compiler._NVRTCProgram(self.source, "kernel.cu", method="ptx")
            path.write_bytes(program.compile((*self.options, *NVRTC_FLAGS, *shared_headers))[0])

        return _cached(_digest(self.source, self.options) + ".ptx", write).read_text()

    @functools.cached_property
    def resources(self):
        """Each thread's registers and its bytes of local memory, which spills use, as ptxas reports them."""
        from cupy.cuda import compiler

        program = compiler._NVRTCProgram(self.source, "kernel.cu", method="cubin")
        log = io.StringIO()
        program.compile((*self.options, *NVRTC_FLAGS, "--ptxas-options=-v"), log_stream=log)
        return tuple(int(re.search(rf"(\d+) {name}", log.getvalue())[1]) for name in ("registers", "bytes stack frame"))

    @functools.cached_property
    def _entry(self):
        text = re.sub(r"#include [<\"]cupy/(complex|atomics|carray|float16|bfloat16)\.cuh[>\"]", "", self.source)
        text = re.sub(r'asm\("(\S+) .*?" : "=f"\((\w+)\) : (.*?)\);', _as_call, text)
        text = text.replace("#if __CUDA_ARCH__ >= 800", "#if 1")
        text += f"\nEXPORT void run_thread(void** arguments) {{ call_kernel({self.name}, arguments); }}\n"
        flags = ("-include", _precompiled_header(), "-shared", "-nostdlib", "-fwhole-program", "-xc++", "-")
        library = _cached(_digest(text) + ".so", lambda path: _gxx(*flags, "-o", path, text=text))
        _scheduler()
        return ctypes.CDLL(str(library)).run_thread


def _as_call(assembly):
    """Of the function in device.h that imitates the instruction."""
    instruction, result, operands = assembly.groups()
    function, arguments = instruction.replace(".", "_"), re.sub(r'"\w"', "", operands)
    return f"{result} = {function}({arguments});"


@functools.cache
def _precompiled_header():
    header = _cached(_digest() + ".h", lambda path: shutil.copy(HERE / "device.h", path))
    _cached(header.name + ".gch", lambda path: _gxx("-xc++-header", header, "-o", path))
    return header


@functools.cache
def _scheduler():
    library = _cached(_digest() + "-scheduler.so", lambda path: _gxx("-shared", HERE / "scheduler.cpp", "-o", path))
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def stubs():
    """Two C functions that do nothing. One returns 0, and the other a new reference to None."""
    text = """extern "C" {
      extern long _Py_NoneStruct;
      void* Py_NewRef(void*);
      int zero() { return 0; }
      void* none() { return Py_NewRef(&_Py_NoneStruct); }
    }"""
    command = ["g++", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o"]
    path = _cached(
        _digest(text) + ".so", lambda path: subprocess.run([*command, path], input=text.encode(), check=True)
    )
    library = ctypes.CDLL(str(path))
    return library.zero, library.none


def _gxx(*arguments, text=""):
    from cupy._core import core

    includes = [option for option in core.assemble_cupy_compiler_options(()) if option.startswith("-I")]
    command = ["g++", *GXX_FLAGS, *includes, *map(str, arguments)]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr}\n{text}")


def _digest(*parts):
    harness = [(HERE / name).read_text() for name in ("device.h", "scheduler.cpp")]
    return hashlib.sha256(repr((parts, harness, GXX_FLAGS, NVRTC_FLAGS)).encode()).hexdigest()[:24]


def _cached(name, write):
    path = cache_folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{os.getpid()}-{threading.get_ident()}-{name}")
        write(draft)
        draft.replace(path)  # other workers see all of it or nothing
    return path
