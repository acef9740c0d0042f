"""The disk cache of machine code. It can never change a result or cause an error: any fault only costs the compiling.

An entry is one file, named after the hash of its key. It holds a checksum of the key and the code, and then the code.
So a torn, damaged or misplaced file is ignored, and processes share the folder without locks. The hash is the one with
which Python checks its own bytecode files; importing `hashlib` would take as long as a cached first call.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import source_hash
from pathlib import Path

from actkit.support.lock import LOCK

# Each subfolder is held to its share of the limit, so that a write need not list the whole cache.
MOST_BYTES, _SUBFOLDERS = 256_000_000, 64
_BLOCK_BYTES = 4096  # what the disk gives even the smallest file
_CHECKSUM_BYTES = len(source_hash(b""))
# Only files with such names are ever deleted, since ACTKIT_CACHE may name a folder that holds others too.
_OUR_FILE = r"[0-9a-f]{16}\.(code|[0-9a-f]{16}\.partial)"
# Opening must not follow a link, nor wait for a writer to a pipe.
_OPEN_FLAGS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


@cache
def folder() -> Path | None:
    """None if the cache is off, or if the user has no home to keep it in."""
    if (chosen := os.environ.get("ACTKIT_CACHE")) == "off":
        return None
    try:
        place = Path(chosen).absolute() if chosen else _default_folder()
    except (OSError, RuntimeError):
        return None
    return place if place.is_absolute() else None


def load(key: str) -> bytes | None:
    with suppress(OSError):
        if (path := _path_of(key)) and _is_private(path.parent):
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _OPEN_FLAGS)) as file:
                # The open file is checked too, as a folder further up might have been swapped meanwhile.
                status = os.fstat(file.fileno())
                data = file.read() if stat.S_ISREG(status.st_mode) and _others_cannot_write(status) else b""
            if data[:_CHECKSUM_BYTES] == _checksum(key, code := data[_CHECKSUM_BYTES:]):
                return code
    return None


def store(key: str, code: bytes) -> None:
    if (path := _path_of(key)) is None:
        return
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    with suppress(OSError):
        path.parents[1].mkdir(0o755, parents=True, exist_ok=True)
        if _others_cannot_write(path.parents[1].stat()):
            path.parent.mkdir(0o755, exist_ok=True)
        if _is_private(path.parent) and _make_room(path.parent, _on_disk(_CHECKSUM_BYTES + len(code))):
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
                file.write(_checksum(key, code) + code)
            partial.replace(path)
    with suppress(OSError):  # it is still there if the disk was full
        partial.unlink()


def files() -> list[tuple[Path, os.stat_result]]:
    """The entries, and what killed writers have left."""
    root = folder()
    return [each for number in range(_SUBFOLDERS) for each in _files_in(root / f"{number:02}")] if root else []


def clear() -> None:
    for path, _ in files():
        path.unlink(missing_ok=True)


def _default_folder() -> Path:
    with LOCK:
        import platformdirs

    return Path(platformdirs.user_cache_dir("actkit"))


def _path_of(key: str) -> Path | None:
    root, digest = folder(), source_hash(key.encode())
    return root and root / f"{digest[0] % _SUBFOLDERS:02}" / f"{digest.hex()}.code"


def _checksum(key: str, code: bytes) -> bytes:
    return source_hash(code + key.encode())


def _is_private(subfolder: Path) -> bool:
    if os.name == "nt":  # its permissions are lists that `stat` does not show, but a user's profile is private
        return subfolder.resolve().is_relative_to(os.path.realpath(os.path.expanduser("~")))
    return _others_cannot_write(subfolder.stat()) and _others_cannot_write(subfolder.parent.stat())


def _others_cannot_write(status: os.stat_result) -> bool:
    """The owner may be root, as that of a cache which was filled while a container image was built."""
    return os.name == "nt" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def _make_room(subfolder: Path, needed: int) -> bool:
    """Delete the oldest files until this many bytes fit. False if they never could."""
    if (room := MOST_BYTES // _SUBFOLDERS - needed) < 0:
        return False
    for path, status in sorted(_files_in(subfolder), key=lambda each: -each[1].st_mtime_ns):
        if (room := room - _on_disk(status.st_size)) < 0:
            path.unlink(missing_ok=True)
    return True


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _files_in(subfolder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(OSError):
        for name in filter(re.compile(_OUR_FILE).fullmatch, os.listdir(subfolder)):
            with suppress(FileNotFoundError):  # another process has deleted it
                yield subfolder / name, os.lstat(subfolder / name)
