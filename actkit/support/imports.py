"""Imports that wait until a call needs them, so that `import actkit` is quick and loads no other array library."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

from actkit.support.lock import LOCK


@cache
def late_import(name: str) -> Any:
    """Write the module's full name as one literal, where the test of the package's layers can see it."""
    with LOCK:
        return import_module(name)


def entry_points(group: str) -> Iterable[Any]:
    """Importing `importlib.metadata` and parsing every package's entry points takes half as long as `import numpy`. So
    that waits until some package's file names the group, or until there is a place where only it can look."""
    has_other_finders = any(hasattr(each, "find_distributions") for each in sys.meta_path if each is not PathFinder)
    if not has_other_finders and not any(_may_hold(place, group) for place in sys.path):
        return ()
    from importlib import metadata

    return metadata.entry_points(group=group)


def _may_hold(place: str, group: str) -> bool:
    try:
        names = os.listdir(place or ".")
    except OSError:
        return os.path.isfile(place)  # a zip archive
    for name in names:
        if name.lower().endswith(("dist-info", "egg-info")):
            with suppress(OSError), open(f"{place or '.'}/{name}/entry_points.txt", "rb", buffering=0) as file:
                if group.encode() in file.read():
                    return True
    return False
