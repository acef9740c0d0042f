"""Whatever happens to the disk cache, a call gives the right result. At worst it compiles again."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite
import platformdirs
import pytest

from actkit.backends.cpu.codegen.machine import _identity, detected, host
from actkit.backends.cpu.runtime import jit
from actkit.support import code_cache, own_source
from tests.interop.common import ROOT, environment, run_python

on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX permissions")

# It prints how many modules LLVM has compiled.
COUNTING = """
import atexit, sys
import llvmlite.binding as llvm, numpy as np
import actkit

emitted, emit = [], llvm.TargetMachine.emit_object
llvm.TargetMachine.emit_object = lambda *args: emitted.append(1) or emit(*args)
atexit.register(lambda: print(len(emitted)))
x = np.linspace(-4, 4, 1 << 20, dtype=np.float32)
"""
RELU = COUNTING + "assert all((actkit.relu(x[:9]) == np.maximum(x[:9], 0)).all() for _ in range(2))\n"
EVERY_KIND = (
    COUNTING
    + """
gain = 2.0
scaled = actkit.kernel(lambda x, /, a: x * gain * (a + 1))

@actkit.fuse
def fused(x):
    return np.abs(x * 2 + 1)

actkit.set_num_threads(2)
for _ in range(3):
    assert (scaled(x, 3.0) == x * 8).all() and (fused(x) == np.abs(x * 2 + 1)).all()
    assert np.allclose(actkit.vjp(actkit.exp)(1.0, x), np.exp(x))
"""
)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def answer(number):
    """Compile or load a function that returns this number, and call it."""
    code = jit.Code(str(number), lambda: f"define i64 @answer() {{\n  ret i64 {number}\n}}\n", host())
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("answer"))()


def compiled_in(folder, source, *args, **variables):
    return int(run_python(folder, source, *args, **{"ACTKIT_CACHE": folder / "cache"} | variables))


def test_a_second_process_compiles_nothing(tmp_path):
    assert compiled_in(tmp_path, EVERY_KIND) >= 7
    assert compiled_in(tmp_path, EVERY_KIND, PYTHONHASHSEED=7) == 0


@pytest.mark.skipif(not _identity(), reason="only on x86-64 Linux is code linked without LLVM")
def test_a_warm_start_loads_neither_llvm_nor_the_decompositions(tmp_path):
    source = """
        import sys, numpy as np, actkit
        assert np.allclose(actkit.softmax(np.log([1.0, 3.0])), [0.25, 0.75])
        print(len({"llvmlite.binding", "actkit.lower.pipeline", "importlib.metadata"} & sys.modules.keys()))
    """
    assert compiled_in(tmp_path, source) >= 2
    assert compiled_in(tmp_path, source) == 0


MISSES = [
    "assert actkit.relu(y := x.copy(), inplace=True) is y and (y == np.maximum(x, 0)).all()",
    "assert (actkit.kernel(lambda x: actkit.abs(x) if np.pi else x)(x) == abs(x)).all()",  # its guards are compiled
    "assert all((a == b).all() for a, b in zip(actkit.fuse(chain)(x.copy()), chain(x.copy())))",
    "assert (actkit.image.batch(iter([np.full((9, 9), 51, np.uint8)]), (4, 4)) == np.float32(0.2)).all()",
]


@pytest.mark.skipif(not _identity(), reason="only on x86-64 Linux is code linked without LLVM")
def test_a_miss_falls_back_if_llvm_no_longer_loads(tmp_path):
    warm = "import sys, warnings, numpy as np, actkit\nx = np.linspace(-4, 4, 1 << 20)\nactkit.abs(x)\n"
    cold = """
def chain(x):
    x *= 3
    y = x * 2 + 1
    return y, (x * x - 1).max(), x, np.arange(256.0)[abs(y).astype(np.uint8)] + 1

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec(sys.argv[1]), exec(sys.argv[1])
assert len(caught) == 1 and "llvmlite" in str(caught[0].message), caught
print(actkit.backend_for(x).name)
"""
    run_python(tmp_path, warm, ACTKIT_CACHE=tmp_path / "cache")
    broken = "import sys; sys.modules['llvmlite.binding'] = None\n" + warm + cold
    for miss in MISSES:
        assert run_python(tmp_path, broken, miss, ACTKIT_CACHE=tmp_path / "cache") == "array-api"


@pytest.mark.skipif(not _identity(), reason="only on x86-64 Linux is code linked without LLVM")
def test_a_repeated_call_that_first_needs_threads_works_if_llvm_no_longer_loads(tmp_path):
    source = """
import sys, numpy as np, actkit
x = np.linspace(-4, 4, 1 << 21)
for threads in sys.argv[1:]:
    actkit.set_num_threads(int(threads))
    assert (actkit.abs(x) == abs(x)).all()
"""
    run_python(tmp_path, source, 1, 1, ACTKIT_CACHE=tmp_path / "cache")
    broken = "import sys; sys.modules['llvmlite.binding'] = None" + source
    run_python(tmp_path, broken, 1, 1, 2, ACTKIT_CACHE=tmp_path / "cache")


def test_the_tests_keep_out_of_the_users_cache():
    assert os.environ["ACTKIT_CACHE"] and code_cache.folder() != platformdirs.user_cache_path("actkit")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "only a checksum": lambda data: data[:8],
    "truncated": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "a bit of the checksum": lambda data: flipped(data, 3),
    "a bit of the code": lambda data: flipped(data, len(data) // 3),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(cache, damage):
    assert answer(41) == 41
    ((path, _),) = code_cache.files()
    path.write_bytes(DAMAGE[damage](whole := path.read_bytes()))
    assert answer(41) == 41
    assert path.read_bytes() == whole


def test_an_entry_under_another_name_is_ignored(cache):
    assert [answer(1), answer(2)] == [1, 2]
    (first, _), (second, _) = code_cache.files()
    second.write_bytes(first.read_bytes())
    assert [answer(1), answer(2)] == [1, 2]


@on_posix
@pytest.mark.parametrize("make", [os.mkdir, getattr(os, "mkfifo", None), lambda path: os.symlink(path, path)])
def test_something_else_in_an_entrys_place_is_ignored(cache, make):
    assert answer(3) == 3
    ((path, _),) = code_cache.files()
    path.unlink()
    make(path)
    assert answer(3) == 3
    assert [each for each, _ in code_cache.files()] == [path]


@on_posix
@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777], ids=oct)
@pytest.mark.parametrize("depth", range(3))
def test_nothing_is_loaded_from_where_others_can_write(cache, mode, depth):
    code_cache.store("key", b"code")
    assert code_cache.load("key") == b"code"
    ((path, _),) = code_cache.files()
    [path, *path.parents][depth].chmod(mode)
    assert code_cache.load("key") is None


@on_posix
def test_nothing_is_written_where_others_can_write(cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert answer(4) == 4 and not os.listdir(cache)


@on_posix
def test_another_users_cache_is_ignored_unless_it_is_roots(cache, monkeypatch):
    code_cache.store("key", b"code")
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
        assert code_cache.load("key") == b"code"
        os.chown(cache, 1001, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert code_cache.load("key") is None


@on_posix
def test_the_cache_stays_private_under_any_umask(cache):
    umask = os.umask(0)
    try:
        code_cache.store("key", b"code")
    finally:
        os.umask(umask)
    assert code_cache.load("key") == b"code"


def test_the_oldest_entries_go_first(cache, monkeypatch):
    monkeypatch.setattr(code_cache, "_SUBFOLDERS", 1)
    monkeypatch.setattr(code_cache, "MOST_BYTES", 3 * 4096)
    for age, key in enumerate("abcde"):
        code_cache.store(key, key.encode())
        os.utime(code_cache._path_of(key), (age, age))
    code_cache.store("too large", bytes(3 * 4096))
    assert [code_cache.load(key) for key in (*"abcde", "too large")] == [None, None, b"c", b"d", b"e", None]


def test_a_read_only_disk_still_serves_its_entries(cache, monkeypatch):
    code_cache.store("key", b"code")
    opened = os.open

    def read_only(name, flags, *args):
        if flags & os.O_WRONLY:
            raise OSError(30, "Read-only file system")
        return opened(name, flags, *args)

    monkeypatch.setattr(os, "open", read_only)
    assert answer(5) == 5 and code_cache.load("key") == b"code" and len(code_cache.files()) == 1


def test_a_file_in_place_of_the_folder_is_left_alone(cache):
    cache.write_text("mine")
    assert answer(6) == 6 and cache.read_text() == "mine"


@on_posix
def test_a_full_disk_is_left_with_no_partial_file(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    assert compiled_in(tmp_path, limit + RELU, PYTHONDONTWRITEBYTECODE=1) > 0
    assert (tmp_path / "cache").is_dir() and not [*tmp_path.glob("cache/*/*")]


@pytest.mark.slow
@on_posix
def test_a_writer_may_be_killed(tmp_path, cache):
    dying = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    child = subprocess.run([sys.executable, "-c", dying + RELU], env=environment(ACTKIT_CACHE=cache))
    assert child.returncode == -9 and [path.suffix for path, _ in code_cache.files()] == [".partial"]
    assert compiled_in(tmp_path, RELU) > 0 and compiled_in(tmp_path, RELU) == 0


@pytest.mark.slow
def test_eight_processes_fill_one_folder_at_once(tmp_path, cache):
    def fill(number):
        (own := tmp_path / str(number)).mkdir()
        return compiled_in(own, RELU, ACTKIT_CACHE=cache)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(fill, range(8))) > 0
    assert compiled_in(tmp_path, RELU) == 0
    assert {path.suffix for path, _ in code_cache.files()} == {".code"}


@pytest.mark.slow
@on_posix
@pytest.mark.parametrize("case", ["off", "no home", "the default"])
def test_where_the_cache_lies(tmp_path, case):
    no_home = "import os, pwd; del os.environ['HOME']; pwd.getpwuid = {}.__getitem__\n"
    variables = {"ACTKIT_CACHE": "off" * (case == "off"), "HOME": tmp_path, "XDG_CACHE_HOME": ""}
    assert compiled_in(tmp_path, no_home * (case == "no home") + RELU, **variables) > 0
    assert (os.listdir(tmp_path) != ["program.py"]) == bool([*tmp_path.rglob("*.code")]) == (case == "the default")


@pytest.mark.slow
@pytest.mark.skipif(not host().triple.startswith("x86_64"), reason="ACTKIT_CPU names levels of x86-64")
def test_another_processor_has_entries_of_its_own(tmp_path):
    count = compiled_in(tmp_path, RELU, ACTKIT_CPU="x86-64-v2")
    assert compiled_in(tmp_path, RELU, ACTKIT_CPU="x86-64") == count
    assert compiled_in(tmp_path, RELU, ACTKIT_CPU="x86-64-v2") == 0


@pytest.mark.slow
def test_a_changed_formula_helper_or_constant_gets_its_own_code(tmp_path):
    source = COUNTING + "def helper(x): return {}\ndef f(x): return {}\nassert (actkit.kernel(f)(x) == f(x)).all()"
    for helper, formula in [("x * 3", "helper(x) + 1"), ("x * 5", "helper(x) + 1"), ("x * 5", "helper(x) - x")]:
        assert compiled_in(tmp_path, source.format(helper, formula)) > 0


@pytest.mark.slow
def test_constants_that_compare_alike_get_their_own_code(tmp_path):
    source = COUNTING + "f = lambda x: np.copysign(x, {})\nassert (actkit.kernel(f)(x) == f(x)).all()"
    for constant in ("np.nan", "-np.nan", "0.0", "-0.0"):
        compiled_in(tmp_path, source.format(constant))


@pytest.mark.slow
def test_code_that_was_compiled_while_subnormals_were_flushed_is_the_same(tmp_path):
    pytest.importorskip("torch")
    source = COUNTING + (
        "import torch\n"
        "tiny = np.float32([1, 2]) * np.float32(2.0**-140)\n"
        "assert torch.set_flush_denormal(sys.argv[1] == 'flush')\n"
        "sums, powers = actkit.kernel(lambda x: (x + 2.0**-140, np.exp(x - 95)))(tiny)\n"
        "logs = actkit.kernel(lambda x: np.log(x + 1e-310))(np.zeros(2))  # Python itself would flush this constant\n"
        "torch.set_flush_denormal(False)\n"
        "if sys.argv[1] != 'flush':\n"
        "    assert (sums == tiny + 2.0**-140).all() and np.allclose(powers, np.exp(-95), 1e-3, 0)\n"
        "    assert np.allclose(logs, np.log(1e-310))\n"
    )
    assert compiled_in(tmp_path, source, "flush") > 0
    assert compiled_in(tmp_path, source, "keep") == 0


def test_all_source_that_prints_code_is_in_the_digest():
    paths = (ROOT / "actkit").rglob("*.py")
    printers = {str(path) for path in paths if "backends.cpu.codegen" in path.read_text(encoding="utf-8")}
    assert len(printers) > 10 and printers <= own_source._AT_IMPORT.keys()


@pytest.mark.slow
def test_a_change_to_actkits_source_gets_its_own_code(tmp_path):
    """The copy's `multiply` is made to add. That happens once between processes, and once under a running one."""
    shutil.copytree(ROOT / "actkit", tmp_path / "actkit")
    path = tmp_path / "actkit/backends/cpu/codegen/vector.py"
    right = path.read_text()
    # Each version has a size of its own, by which Python sees that its bytecode is stale.
    (tmp_path / "wrong.py").write_text(wrong := right.replace('"fmul"', '("fadd")'))
    source = "import numpy as np, actkit, shutil\n{}\nprint(int(actkit.kernel(lambda x: x * 5)(np.float32([3]))[0]))"

    assert compiled_in(tmp_path, source.format(f"shutil.copy('wrong.py', {str(path)!r})")) == 8
    path.write_text(right)
    assert compiled_in(tmp_path, source.format("")) == 15
    path.write_text(wrong)
    assert compiled_in(tmp_path, source.format("")) == 8
    # This process has imported the wrong code, and then finds the right source on disk.
    (tmp_path / "right.py").write_text(right + "\n")
    swap = f"import actkit.backends.cpu.codegen.vector; shutil.copy('right.py', {str(path)!r})"
    assert compiled_in(tmp_path, source.format(swap)) == 8
    assert compiled_in(tmp_path, source.format("")) == 15


@pytest.mark.slow
@on_posix
def test_a_link_that_is_turned_to_another_release_under_a_running_process_leaves_no_wrong_code(tmp_path):
    """Both releases are older than the process, so no file's time tells of the change."""
    for release in ("wrong", "right"):
        shutil.copytree(ROOT / "actkit", tmp_path / release, ignore=shutil.ignore_patterns("__pycache__"))
    path = tmp_path / "wrong/backends/cpu/codegen/vector.py"
    path.write_text(path.read_text().replace('"fmul"', '"fadd"'))
    (tmp_path / "actkit").symlink_to("wrong")
    source = "import numpy as np, actkit, os\n{}\nprint(int(actkit.kernel(lambda x: x * 5)(np.float32([3]))[0]))"
    turn = "import actkit.backends.cpu.codegen.vector; os.remove('actkit'); os.symlink('right', 'actkit')"
    assert compiled_in(tmp_path, source.format(turn)) == 8
    assert compiled_in(tmp_path, source.format("")) == 15


@pytest.mark.slow
def test_a_package_in_a_zip_archive_is_cached_by_its_ir(tmp_path):
    archive = shutil.make_archive(str(tmp_path / "packed"), "zip", ROOT, "actkit")
    source = f"import sys; sys.path.insert(0, {archive!r})\n{RELU}assert actkit.support.own_source.digest() is None"
    assert compiled_in(tmp_path, source) > 0 and compiled_in(tmp_path, source) == 0


def test_llvmlite_may_lie_in_a_folder_whose_name_is_not_utf_8(cache, monkeypatch):
    monkeypatch.setattr(llvmlite, "__file__", "/home/jos\udce9/llvmlite/__init__.py")
    assert detected.__wrapped__() == detected.__wrapped__() == detected()


def test_the_command_reports_and_clears_only_its_own_files(cache):
    def command(*args):
        line = [sys.executable, "-m", "actkit", "cache", *args]
        return subprocess.check_output(line, env=environment(ACTKIT_CACHE=cache), text=True).strip()

    code_cache.store("key", bytes(2_500_000))
    (mine := code_cache.files()[0][0].with_name("notes.code")).write_text("mine")
    assert command() == f"{cache}: 1 file, 2.5 MB"
    assert command("--clear") == f"{cache}: 0 files, 0.0 MB"
    assert mine.read_text() == "mine"
