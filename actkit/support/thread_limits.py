"""Make actkit one of the thread pools that threadpoolctl lists and limits.

A pool must be registered before the limit is set, and importing threadpoolctl would slow `import actkit`. So if the
program has not imported it yet, a finder waits for that. If the program has set a limit already, actkit joins that.
"""

import gc
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from actkit.support import threads


def register() -> None:
    if module := sys.modules.get("threadpoolctl"):
        _register_with(module)
        with suppress(AttributeError, TypeError):  # it uses private names
            _join_limits(module)
    else:
        sys.meta_path.insert(0, _Finder())


def _register_with(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # it is older than 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "actkit"
        # threadpoolctl finds a pool by a shared library that is loaded. actkit has none, so it names NumPy's.
        filename_prefixes, check_symbols = ("_multiarray_umath",), ("PyInit__multiarray_umath",)
        get_num_threads, set_num_threads = staticmethod(threads.get_limit), staticmethod(threads.set_limit)

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


def _join_limits(threadpoolctl: Any) -> None:
    """threadpoolctl keeps no list of the limits in force, so this asks the garbage collector for them."""
    in_force: list[int] = []
    classes = threadpoolctl.threadpool_limits, threadpoolctl._ThreadpoolLimiter
    limiters = [each for each in gc.get_referrers(*classes) if type(each) in classes]

    def end(limit: int) -> None:
        with suppress(ValueError):  # a limit may be ended twice
            in_force.remove(limit)
        threads.set_limit(min(in_force, default=None))

    for each in limiters:
        if type(each) is threadpoolctl.threadpool_limits and {"blas", "openmp"} <= set(each._limits or ()):
            limit, pools = max(each._limits.values()), each._controller.lib_controllers
            if all(pool.num_threads <= limit for pool in pools):  # or else its block has ended
                # A limit ends by giving each of its pools the number that is noted here.
                pools.append(SimpleNamespace(set_num_threads=end))
                each._original_info.append({"user_api": "actkit", "num_threads": limit})
                in_force.append(limit)
                threads.set_limit(min(in_force))
    # The object of a bare call has been freed. Recent versions note that they have set OpenBLAS, which has the number.
    if not limiters and threadpoolctl.OpenBLASController._SHARED_STATE.controlling_thread:
        pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
        threads.set_limit(min((pool.num_threads for pool in pools), default=None))


class _Finder:
    """It lets the other finders find threadpoolctl, and wraps the loader that they give."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "threadpoolctl":
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_with(module)
