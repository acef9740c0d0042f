"""A digest of actkit's own source, so that the code cache never serves what another version of it has generated."""

import os
import time
from functools import cache
from importlib.util import source_hash

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# These folders print no CPU code. They only make graphs, which are in the cache's keys.
_LEFT_OUT = {"__pycache__", "array_api", "autodiff", "cuda", "functions", "fusion", "interop", "onnx"}
_IMPORTED_AT = time.time_ns()  # this is the first module that `import actkit` loads


@cache
def digest() -> str | None:
    """None if the files are missing, or may no longer be what this process has imported."""
    hashes = []
    try:
        for path in _paths():
            with open(path, "rb", buffering=0) as file:
                hashes.append(source_hash(file.read()))
    except OSError:
        return None
    return source_hash(b"".join(hashes)).hex() if os.path.abspath(__file__) in _paths() and is_unchanged() else None


def is_unchanged() -> bool:
    """Whether no file has been written or replaced since the import, as an upgrade under a running process would do."""
    try:
        return all(max(each.st_mtime_ns, each.st_ctime_ns) <= _IMPORTED_AT for each in map(os.stat, _paths()))
    except OSError:
        return False


@cache
def _paths(folder: str = _ROOT) -> list[str]:
    paths = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            paths.append(entry.path)
        elif entry.name not in _LEFT_OUT and entry.is_dir():
            paths += _paths(entry.path)
    return paths
