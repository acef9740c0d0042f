"""The real CuPy, run on host memory.

CuPy's arrays, dispatch, kernel templates and half types run unchanged. Only the two layers beneath them are replaced:
the calls into CUDA, by `malloc`, `memmove` and the like, and the compiler, by `compilers.py`. The machine
appears to have two devices. `watch` records what a GPU would have been asked to do.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
import time
from ctypes import c_float, c_int, c_ssize_t, c_uint, c_void_p, py_object
from dataclasses import dataclass, field

from tests.backends.cuda.compilers import Kernel, stubs

DEVICES, MULTIPROCESSORS = 2, 132  # an H100 has so many
MULTIPROCESSOR_COUNT = 16  # cudaDeviceAttr
ALLOCATION_ALIGNMENT = 512  # what CuPy's pool expects of cudaMalloc
TO_DEVICE, TO_HOST = 1, 2  # cudaMemcpyKind


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    device: int
    stream: int


@dataclass
class Log:
    launches: list = field(default_factory=list)
    uploads: int = 0
    downloads: int = 0
    waits: int = 0


class _Thread(threading.local):
    device = context = 0  # a new thread has no context
    logs = ()
    dry = False
    order = "by turns"
    is_capturing = False


_thread = _Thread()
_kernels = {}  # by the handle that CuPy holds, as a module and as a function
_handles = itertools.count(1)
_event_times = {}
_callbacks = []
faults = []  # an exception cannot cross a C callback, so it is kept here for the fixtures to raise


@contextlib.contextmanager
def watch(*, dry=False):
    """Log this thread's work. With `dry`, kernels are compiled by NVRTC but neither built for the host nor run."""
    log, before = Log(), (_thread.logs, _thread.dry)
    _thread.logs, _thread.dry = (*_thread.logs, log), dry
    try:
        yield log
    finally:
        _thread.logs, _thread.dry = before


@contextlib.contextmanager
def setting(**values):
    """Change the `order` in which a kernel's threads run, or pretend that the stream `is_capturing` a graph."""
    before = {name: getattr(_thread, name) for name in values}
    vars(_thread).update(values)
    try:
        yield
    finally:
        vars(_thread).update(before)


def raise_faults():
    if faults:
        first = faults[0]
        faults.clear()
        raise first


def _ignore():
    return None


def _set_device(device):
    _thread.device, _thread.context = device, device + 1


def _allocate(size):
    return _libc().aligned_alloc(ALLOCATION_ALIGNMENT, size + -size % ALLOCATION_ALIGNMENT)


def _free(address):
    _libc().free(address)


@functools.cache
def _libc():
    libc = ctypes.CDLL(None)
    libc.aligned_alloc.restype, libc.aligned_alloc.argtypes = c_ssize_t, (c_ssize_t, c_ssize_t)
    libc.free.restype, libc.free.argtypes = None, (c_ssize_t,)
    return libc


def _copy(target, source, size, kind=None):
    ctypes.memmove(target, source, size)
    for log in _thread.logs:
        log.uploads += kind == TO_DEVICE
        log.downloads += kind == TO_HOST


def _copy_between_devices(target, _target_device, source, _source_device, size):
    _copy(target, source, size)


def _fill(address, byte, size):
    ctypes.memset(address, byte, size)


def _wait():
    for log in _thread.logs:
        log.waits += 1


def _record(event):
    _event_times[event] = time.perf_counter()


def _launch(handle, blocks, _y, _z, block_size, _block_y, _block_z, _shared_bytes, stream, arguments):
    kernel = _kernels[handle]
    for log in _thread.logs:
        log.launches.append(Launch(kernel, blocks, _thread.device, stream))
    try:
        if not _thread.dry:
            kernel.run(blocks, block_size, arguments, _thread.order)
    except Exception as fault:
        faults.append(fault)


# name: (result type, types of the leading arguments that matter, replacement)
_ADDRESS = c_ssize_t
_RUNTIME = {
    "getDeviceCount": (c_int, (), lambda: DEVICES),
    "getDevice": (c_int, (), lambda: _thread.device),
    "setDevice": (py_object, (c_int,), _set_device),
    "deviceGetAttribute": (c_int, (c_int,), lambda attribute: MULTIPROCESSORS * (attribute == MULTIPROCESSOR_COUNT)),
    "deviceCanAccessPeer": (c_int, (), lambda: 0),
    "_ensure_context": (py_object, (), _ignore),
    "malloc": (_ADDRESS, (c_ssize_t,), _allocate),
    "hostAlloc": (_ADDRESS, (c_ssize_t,), _allocate),
    "free": (py_object, (_ADDRESS,), _free),
    "freeHost": (py_object, (_ADDRESS,), _free),
    "pointerGetMemoryType": (c_int, (), lambda: 0),
    "memcpy": (py_object, (_ADDRESS, _ADDRESS, c_ssize_t, c_int), _copy),
    "memcpyAsync": (py_object, (_ADDRESS, _ADDRESS, c_ssize_t, c_int), _copy),
    "memcpyPeer": (py_object, (_ADDRESS, c_int, _ADDRESS, c_int, c_ssize_t), _copy_between_devices),
    "memset": (py_object, (_ADDRESS, c_int, c_ssize_t), _fill),
    "memsetAsync": (py_object, (_ADDRESS, c_int, c_ssize_t), _fill),
    "deviceSynchronize": (py_object, (), _wait),
    "streamCreate": (_ADDRESS, (), _handles.__next__),
    "streamCreateWithFlags": (_ADDRESS, (), _handles.__next__),
    "streamCreateWithPriority": (_ADDRESS, (), _handles.__next__),
    "streamIsCapturing": (c_int, (), lambda: _thread.is_capturing),
    "streamSynchronize": (py_object, (), _wait),
    "streamWaitEvent": (py_object, (), _ignore),
    "streamDestroy": (py_object, (), _ignore),
    "eventCreateWithFlags": (_ADDRESS, (), _handles.__next__),
    "eventRecord": (py_object, (_ADDRESS,), _record),
    "eventQuery": (py_object, (), lambda: 0),
    "eventSynchronize": (py_object, (), _wait),
    "eventElapsedTime": (c_float, (_ADDRESS, _ADDRESS), lambda a, b: 1e3 * (_event_times[b] - _event_times[a])),
    "eventDestroy": (py_object, (), _ignore),
}
_DRIVER = {
    "ctxGetCurrent": (_ADDRESS, (), lambda: _thread.context),
    "moduleLoadData": (_ADDRESS, (py_object,), int),
    "moduleGetFunction": (_ADDRESS, (_ADDRESS,), int),
    "moduleUnload": (py_object, (), _ignore),
    "launchKernel": (py_object, (_ADDRESS, *[c_uint] * 7, _ADDRESS, _ADDRESS), _launch),
}


def replace_cuda_calls(empty=False):
    """Cython modules copy each other's function pointers out of capsules on import, so this must come first.

    With `empty`, the two calls that every launch makes return at once, so that the rest of a launch can be timed.
    """
    from cupy_backends.cuda.api import driver, runtime

    for module, table in ((runtime, _RUNTIME), (driver, _DRIVER)):
        for name, (result, arguments, function) in table.items():
            callback = ctypes.PYFUNCTYPE(result, *arguments)(function)
            _callbacks.append(callback)
            ctypes.pythonapi.Py_IncRef(py_object(callback))  # CuPy still calls it while the interpreter shuts down
            ctypes.pythonapi.PyCapsule_SetPointer(py_object(module.__pyx_capi__[name]), ctypes.cast(callback, c_void_p))
            if hasattr(module, name):  # CuPy's Python code does not go through the capsules
                setattr(module, name, functools.partial(_call_with_leading, function, len(arguments)))
    if empty:
        for capsule, function in zip((runtime.__pyx_capi__["getDevice"], driver.__pyx_capi__["launchKernel"]), stubs()):
            ctypes.pythonapi.PyCapsule_SetPointer(py_object(capsule), function)
        # These built-ins take the same arguments as CuPy's wrappers, and about as long to read them.
        runtime.getDevice, driver.ctxGetCurrent, driver.launchKernel = int, (1).__int__, max


def _call_with_leading(function, count, *arguments):
    return function(*arguments[:count])


def replace_compiler():
    from cupy import _core, cuda

    if not _callbacks:
        raise RuntimeError(
            "a pytest plug-in imported CuPy too early to move it to host memory; zarr's does: -p no:zarr"
        )

    def compile_module(source, options=(), **_):
        handle = next(_handles)
        _kernels[handle] = kernel = Kernel(source, options)
        kernel.compile(for_host=not _thread.dry)
        module = cuda.function.Module()
        module.load(str(handle).encode())
        return module

    cuda.compiler._compile_module_with_cache = compile_module
    # CUB is precompiled device code. Without it CuPy uses its own reduction template, which g++ can build.
    _core.set_routine_accelerators([])
    _core.set_reduction_accelerators([])
