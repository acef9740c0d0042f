"""The `backend` fixture, which runs a test on every array library, and the fixtures that watch what a call does."""

import os
import re
import zlib
from collections import Counter

import pytest

from actkit.backends import registry
from actkit.backends.cpu import compiled
from actkit.backends.cpu.codegen import tile
from actkit.backends.protocol import BuiltInBackend
from actkit.call import dispatcher, prepare
from actkit.fusion.lazy import metadata as forms
from actkit.fusion.numpy_ops import table
from actkit.ir import verify
from tests.backends import cuda
from tests.backends.cuda import compilers, host
from tests.libraries import LIBRARIES

_NO_WRITING = "is lazy or immutable|JAX arrays are immutable"  # actkit's refusal, and that of JAX


def pytest_configure(config):
    verify.enabled = True
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to Microsoft otherwise
    config.addinivalue_line("markers", "no_cupy: a broad grid, left out on CuPy, where each kernel takes long to build")
    config.addinivalue_line("markers", "cupy: runs on CuPy (added automatically)")
    if cuda.prepare() == "host":
        compilers.cache_folder()  # made before xdist starts its workers, so that they share it


def pytest_report_header():
    return "cupy: " + {"gpu": "on a GPU", "host": "on host memory", None: "not installed"}[cuda.prepare()]


@pytest.hookimpl(tryfirst=True)  # the marks must be there before -m selects by them
def pytest_collection_modifyitems(items):
    on_host = cuda.prepare() == "host"
    for item in filter(_uses_cupy, items):
        item.add_marker("cupy")
        if on_host:
            item.add_marker("slow")
    items[:] = [item for item in items if not (item.get_closest_marker("no_cupy") and _uses_cupy(item))]
    items[:] = [item for item in items if _is_in_the_sample(item)]
    for item in filter(_library_of, items):
        if _library_of(item).share > 1:
            item.add_marker("slow")
        for reason, pattern in _library_of(item).limits:
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason))


def _library_of(item):
    """The class that the `backend` fixture gives a test, or None."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return LIBRARIES.get(parameters.get("backend"))


def _is_in_the_sample(item):
    """Every case on torch, JAX and Dask takes a quarter of an hour. The sample is the same in every run."""
    library = _library_of(item)
    is_wanted = library is None or os.environ.get("ACTKIT_TEST_EVERY_CASE")
    return is_wanted or zlib.crc32(item.nodeid.encode()) % library.share == 0


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On a library that cannot be written to, a test runs as far as its first write."""
    try:
        return (yield)
    except (TypeError, AssertionError) as error:
        if (library := _library_of(item)) and not library.writable and re.search(_NO_WRITING, str(error)):
            pytest.skip(f"{library.name} cannot be written to")
        raise


def _uses_cupy(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("backend") in ("cupy", "cuda-tensors") or "cupy" in getattr(item, "fixturenames", ())


@pytest.fixture(params=LIBRARIES)
def backend(request):
    """Each library in turn. To choose some: `@pytest.mark.parametrize("backend", ["numpy"], indirect=True)`."""
    library = LIBRARIES[request.param]()
    with library.context():
        yield library
    host.raise_faults()


@pytest.fixture
def cupy():
    """The module, on a GPU or on host memory."""
    yield cuda.load()
    host.raise_faults()


@pytest.fixture
def fusing_on_gpu(cupy, monkeypatch):
    """`fuse` takes CuPy's arrays from the same size on as NumPy's, so that a test's arrays can be small."""
    table.add_loaded_libraries()
    monkeypatch.setitem(forms.LARGE_FOR, cupy.ndarray, forms.LARGE)


@pytest.fixture
def watch(cupy):
    """`with watch() as log:` records launches, transfers and waits, which can be seen on host memory only."""
    if cuda.prepare() != "host":
        pytest.skip("launches are only visible on host memory: run again with ACTKIT_TEST_CUPY=host")
    return host.watch


@pytest.fixture
def counts(monkeypatch):
    """How often calls have done each slow thing: "checks" of all arguments, "traces", "plans" and compiled "loops"."""
    counted = Counter()

    def count(name, owner, attribute):
        original = getattr(owner, attribute)

        def counting(*args, **keywords):
            counted[name] += 1
            return original(*args, **keywords)

        monkeypatch.setattr(owner, attribute, counting)

    count("checks", dispatcher, "bind")
    count("traces", prepare, "trace")
    count("plans", compiled.CompiledBackend, "prepare")
    count("loops", tile.Loop, "source")
    return counted


@pytest.fixture
def own_launches(monkeypatch):
    """For a test that alters the planner: it neither takes another test's launches nor leaves its own."""
    key, mark = BuiltInBackend._key, object()
    monkeypatch.setattr(BuiltInBackend, "_key", lambda self, task: (mark, *key(self, task)))
    registry.generation.value += 1  # which outdates every binding
    yield
    registry.generation.value += 1
