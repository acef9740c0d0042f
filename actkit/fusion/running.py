"""One call of a fused function, and the account that `explain` gives of it.

The caller calls the function's clone directly, so no frame of actkit's lies between them for a traceback or a warning's
`stacklevel` to find. The clone itself starts and ends the call.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from actkit.fusion.capture import callees, hooks, source
from actkit.fusion.capture.sites import Site, Trial, described
from actkit.fusion.lazy import greenlets
from actkit.fusion.lazy.deferred import pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, LIBRARIES, Unfused
from actkit.fusion.lazy.passes import compiles
from actkit.fusion.lazy.profile import Profile, note
from actkit.fusion.lazy.recording import float_errors, raises_warnings
from actkit.fusion.numpy_ops.operands import has_large
from actkit.fusion.numpy_ops.table import add_loaded_libraries
from actkit.fusion.replay import Interpreter, Replay
from actkit.support import dynamo
from actkit.support.caches import BoundedDict

_IS_OFF = os.environ.get("ACTKIT_FUSE") == "off"
_MOST_REPLAYS = 8  # for one kind of arguments; an attempt that fails counts too


class Entry:
    """What one fused object has learned from its calls."""

    def __init__(self, wrapped: Any, is_fast: bool) -> None:
        self.is_fast = is_fast
        self.wrapped = wrapped
        self.last: tuple[Any, Any, Any] = None, None, None  # the last clone, with its code and defaults
        self.known = BoundedDict[Any, Any](CACHE_SIZE)  # by kind of arguments: specializations, and callees' sites

    def __del__(self) -> None:
        self.known.clear()  # its values refer back to it, which would keep a closure's arrays until a collection

    @dynamo.opaque
    def callable(self) -> Any:
        """What to call in place of the wrapped object."""
        function, (clone, code, defaults) = self.wrapped, self.last
        if clone and function.__code__ is code and function.__defaults__ is defaults and not function.__kwdefaults__:
            return clone  # keyword defaults can be changed in place, so they are read anew
        if _IS_OFF:
            return function
        function, args, keywords, _ = callees.resolved(function)
        found = source.clone_of(function, hooks, True) if function else "it is no Python function"
        if isinstance(found, str):
            if pending.profile:
                pending.profile.unfused(found)
            return self.wrapped
        clone = found.like(function, partial(_start, self.known, found, function, self.is_fast))
        if function is self.wrapped:
            self.last = clone, function.__code__, function.__defaults__
        return partial(clone, *args, **keywords) if args or keywords else clone

    def explain(self, call: Callable[[], Any]) -> str:
        outer, pending.profile = pending.profile, (profile := Profile(is_explaining=True))
        try:
            call()
        finally:
            pending.profile = outer
        named = self.wrapped if hasattr(self.wrapped, "__qualname__") else callees.resolved(self.wrapped)[0]
        short = getattr(self.wrapped, "__name__", type(self.wrapped).__name__)  # all that NumPy 2.0's ufuncs have
        name = getattr(named, "__qualname__", short).removesuffix(".__wrapped__")
        return f"fused: {name}\n{'no pass: ACTKIT_FUSE is off' if _IS_OFF else profile.text()}"


def _start(
    known: BoundedDict[Any, Any], clone: source.Clone, function: FunctionType, is_fast: bool, /, *values: Any
) -> "Call | callees.Moved | None":
    """The call to enter, or its result if it has been replayed, or None if the function is to run plainly."""
    if "greenlet" in sys.modules:  # after a pass has emptied the cache, even an idle call would be felt
        greenlets.follow()
    key = described(clone, values)
    own: Specialization = known.get(key) or known.add(key, Specialization(known, clone, function, is_fast, values))
    if (profile := pending.profile) and pending.calls:  # this call's choices may depend on the hooks around it
        profile.pins += 1
    if (site := own.site).is_pinned or site.has_won or not (site.is_plain or (reason := float_errors())):
        pending.scale = own.size if site.is_pinned or site.has_won else _size(values)
        result = own.replayed(function, values) if own.may_replay and not (profile or pending.calls) else None
        return Call(own) if result is None else callees.Moved([result])
    if profile and profile.is_explaining:
        profile.notes += site.notes if site.is_plain else [note(str(reason))]
    return None


def _size(values: tuple[Any, ...]) -> int:
    return max([1, *(each.size for each in values if type(each) in LIBRARIES)])


class Specialization:
    """What has been learned from the calls on one kind of arguments."""

    def __init__(self, known: Any, clone: source.Clone, function: Any, is_fast: bool, values: tuple[Any, ...]) -> None:
        add_loaded_libraries()
        self.clone, self.function, self.is_fast = clone, function, is_fast
        self.known, self.package, self.size = known, callees.package_of(function), _size(values)
        self.may_replay, self.replays, self.attempts_left = False, list[Replay](), _MOST_REPLAYS
        self.site, self.sites = Site(is_whole=True), defaultdict[int, Site](Site)  # the function's; its statements'
        self.has_large, self.has_loop = has_large(values), False  # the latter, once a call has started a long one
        self.first_choices: dict[str, bool] = {}

    def replayed(self, function: FunctionType, values: tuple[Any, ...]) -> Any:
        """The result, or None if the function must run. In a race, a replay takes the turns of the form with hooks."""
        if function is not self.function or float_errors() or raises_warnings() or not compiles(np):
            return None
        has_verdict = self.site.is_pinned or self.site.has_won
        if has_verdict and ((result := self._by_known_replay(values)) is not None or self.attempts_left < 1):
            return result
        call, passes_run = Call(self), pending.passes_run
        try:
            with call as sites:
                if sites is not None and (result := self._by_known_replay(values)) is not None:
                    return result
                # The interpreter has no sites, so it might not give the bits of a statement that runs plainly.
                if sites is None or self.attempts_left < 1 or any(each.is_plain for each in sites.values()):
                    raise Unfused("it is not replayed")  # so that this is not timed as a turn
                self.attempts_left -= 1
                try:
                    result, replay = Interpreter(function).call(self.clone.definition, values)
                finally:
                    pending.reset()  # what it has given up on need not be computed
                self.replays.append(replay)
                return result
        except Exception:  # the function itself then runs, and raises whatever it would
            if pending.passes_run != passes_run:  # that pass was wasted
                self.attempts_left = 0
            return None
        finally:
            call.close()

    def _by_known_replay(self, values: tuple[Any, ...]) -> Any:
        for replay in self.replays:
            if (result := replay(*values)) is not None:
                return result
        return None


class Call:
    """One call, which leaves nothing pending and the thread's settings as they were, however it ends."""

    _is_open = False

    def __init__(self, own: Specialization) -> None:
        self._own, self._calls = own, pending.calls

    def __enter__(self) -> Any:
        """Gives the sites, or None for a plain turn in a race."""
        if pending.ready:  # as when a signal handler makes this call
            pending.flush()
        own, site = self._own, self._own.site
        # It shares a fused caller's choices, unless only it is at the fast level.
        has_choices = not self._calls or own.is_fast > pending.is_fast
        choices = has_choices and pending.choices.saved()
        outer = pending.specialization, pending.profile, pending.is_exact_only, pending.is_fast, pending.passes
        self._is_open = True
        self._calls.append((outer, choices))
        # Its bits must not depend on the form in which a fused caller is running.
        pending.specialization, pending.is_exact_only, pending.passes = own, site.has_won, frozenset()
        pending.is_fast |= own.is_fast
        self._trial = None if site.is_pinned or site.has_won else Trial(site)
        if has_choices:  # if it may also run plainly, even the fused functions that it calls have the library's bits
            pending.choices.begin(own.first_choices, is_open=not pending.is_exact_only)
        return None if self._trial and self._trial.is_plain else own.sites

    def __exit__(self, kind: Any, *_: Any) -> None:
        own = self._own
        if pending.ready:
            pending.flush(None if kind else [])
        own.may_replay = bool(own.replays or (own.attempts_left > 0 and len(pending.passes) == 1))
        if self._trial:
            self._trial.is_complete = not kind
            self._trial.leave()
        self.close()

    def close(self) -> None:
        """Call this after any exception, since Ctrl-C can cut `__enter__` or `__exit__` short, even at its start."""
        if self._is_open:
            if pending.ready:  # a later call must not do the rest, as the arrays may have other uses by then
                pending.reset()
            outer, choices = self._calls[-1]
            if choices:
                pending.choices.restore(choices)
            pending.specialization, pending.profile, pending.is_exact_only, pending.is_fast, pending.passes = outer
            self._is_open = False
            del self._calls[-1]
