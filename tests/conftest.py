"""The `backend` fixture, which runs a test on every array library, and the fixtures that watch what a call does."""

import gc
import os
from collections import Counter

import pytest

import tests.own_cache  # noqa: F401 - importing the CPU backend already reads the cache

# isort: split
from actkit.backends import registry
from actkit.backends.cpu import compiled
from actkit.backends.cpu.codegen import tile
from actkit.backends.cpu.runtime import jit
from actkit.backends.protocol import BuiltInBackend
from actkit.call import dispatcher, prepare
from actkit.fusion.lazy import metadata
from actkit.fusion.numpy_ops import table
from actkit.ir import verify
from tests.backends import cuda
from tests.backends.cuda import compilers, host
from tests.libraries import LIBRARIES

pytest_plugins = ["tests.selection"]


class CheckedKeys:
    """The code cache's keys stand for the IR, so two requests with one key must print the same. Here all print it."""

    def __init__(self):
        self.entry, self.printed, self.may_be_patched = jit._entry, {}, False

    def __call__(self, key, print_ir, machine):
        ir = print_ir()
        if not self.may_be_patched:
            assert self.printed.setdefault(hash((key, machine.processor)), hash(ir)) == hash(ir), key
        return self.entry(key + ir, lambda: ir, machine)


checked_keys = CheckedKeys()


def pytest_runtest_setup(item):
    checked_keys.may_be_patched = "monkeypatch" in item.fixturenames


def pytest_configure(config):
    verify.enabled = True
    jit._entry = checked_keys
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports to Microsoft otherwise
    if cuda.prepare() == "host":
        compilers.cache_folder()  # made before xdist starts its workers, so that they share it


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk the libraries and the 20,000 cases


def pytest_report_header():
    return "cupy: " + {"gpu": "on a GPU", "host": "on host memory", None: "not installed"}[cuda.prepare()]


@pytest.fixture(params=LIBRARIES)
def backend(request):
    """Each library in turn. `tests/selection.py` says which of the cases run."""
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
    monkeypatch.setitem(metadata.LARGE_FOR, cupy.ndarray, metadata.LARGE)


@pytest.fixture
def watch(cupy):
    """`with watch() as log:` records launches, transfers and waits, which can be seen on host memory only."""
    if cuda.prepare() != "host":
        pytest.skip("launches are only visible on host memory: run again with ACTKIT_TEST_CUPY=host")
    return host.watch


@pytest.fixture
def torch_can_compile():
    if pytest.importorskip("torch").__version__ < "2.7":
        pytest.skip("torch.compile needs torch 2.7")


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
