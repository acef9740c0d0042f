"""A digest of actkit's own source, so that the code cache never serves what another version of it has generated."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import source_hash

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# These folders print no CPU code. They only make graphs, which are in the cache's keys.
_LEFT_OUT = {"__pycache__", "array_api", "autodiff", "cuda", "functions", "interop", "onnx"}


@cache
def digest() -> str | None:
    """None if the files are missing, or may no longer be what this process has imported."""
    hashes = []
    try:
        for path in _AT_IMPORT:
            with open(path, "rb", buffering=0) as file:
                hashes.append(source_hash(file.read()))
    except OSError:
        return None
    return source_hash(b"".join(hashes)).hex() if os.path.abspath(__file__) in _AT_IMPORT and is_unchanged() else None


def is_unchanged() -> bool:
    """Whether no file has been written or replaced since the import, as an upgrade under a running process would do."""
    return _stamps(_AT_IMPORT) == _AT_IMPORT


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """The clock would not do: a file server has its own, and a link may be turned to files that were written before."""
    try:
        found = {path: os.stat(path) for path in paths}
    except OSError:
        return {}
    return {path: (each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found.items()}


def _paths(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name not in _LEFT_OUT and entry.is_dir():
            yield from _paths(entry.path)


_AT_IMPORT = _stamps(_paths(_ROOT))  # this is the first module that `import actkit` loads
