"""Imports that wait until a call needs them, so that `import actkit` is quick and loads no other array library."""

from functools import cache
from importlib import import_module
from typing import Any

from actkit.support.lock import LOCK


@cache
def late_import(name: str) -> Any:
    """Write the module's full name as one literal, where the test of the package's layers can see it."""
    with LOCK:
        return import_module(name)
