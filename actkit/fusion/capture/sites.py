"""Which code runs with hooks.

Hooks make plain Python several times slower, and a pass has a fixed cost. So each *site*, which is a statement, a
loop's body or the whole fused function, is compiled both with hooks and as it was written. It starts on trial:

    it has nothing to do, a few times over                it runs plainly from then on
    it records an op whose bits may not be NumPy's        it is pinned to its hooks
    it is the whole function, or runs many passes         its two forms take turns, and the quicker one stays

Racing needs no model of NumPy's speed, which varies tenfold between ops, layouts and processors. It changes no bit: a
site is tried or run plainly only when nothing is pending, and once it is in a race, its hooks defer only exact ops.
An inexact function that is not deferred has the call's bits in either form (see lazy/choices.py).
"""

from collections.abc import Sequence
from math import prod
from time import perf_counter
from types import FunctionType
from typing import Any

from numpy import ufunc

from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import LIBRARIES
from actkit.fusion.lazy.profile import Note, Profile, note
from actkit.fusion.numpy_ops.operands import DTYPES

_IDLE_TRIALS = 4  # one would be too few, as a loop may give a statement a small array first and large ones later
_MOST_IDLE_STATEMENTS = 48  # after this many with no op, the hooks have cost what a longer pass might save
_MANY_PASSES = 8  # a site that runs these can afford one more, to leave nothing pending
_ROUNDS = 4  # of a race that is close
_MARGIN = 0.95  # a near tie goes to the plain form, which cannot lose if the timing was wrong
_OPTIONS = frozenset({bool, type, ufunc, *DTYPES})  # with words, the arguments that usually choose what a function does


class Site:
    is_plain = is_pinned = has_won = False  # the verdict
    notes: Sequence[Note] = ()  # for `explain` to give when it runs plainly

    def __init__(self, is_whole: bool = False) -> None:
        self.is_whole, self.idle_trials = is_whole, 0
        self.running = set[Trial]()  # the trials that may yet pin it: several in a recursion, or in threads
        self.times: tuple[list[float], list[float]] = [], []  # for an element, with hooks and without

    def enter(self) -> "Trial | bool | None":
        """None if it is to run plainly. Otherwise its trial, or False if it has none."""
        if pending.ready:
            pending.idle_statements = count = pending.idle_statements + 1
            if count < _MOST_IDLE_STATEMENTS and (self.is_pinned or pending.is_busy()):
                return False
            pending.flush_early()
        if self.is_pinned:
            return False
        if not self.is_plain:
            return Trial(self)
        if self.notes and (profile := pending.profile) and profile.is_explaining:
            profile.notes += self.notes
        return None


class Trial:
    is_complete = False  # one that is cut short, as by an exception, may not have come to its work

    def __init__(self, site: Site) -> None:
        (hooked, plain), profile = site.times, pending.profile
        self.site, self.outer = site, (pending.is_exact_only, pending.passes)
        self.is_timed = not site.has_won and not (profile and profile.is_explaining)
        self.is_plain = self.is_timed and len(hooked) > len(plain) + 1  # the first turn with hooks has to compile
        if hooked:
            pending.is_exact_only, self.profile = True, None
        else:
            pending.profile = self.profile = profile = profile or Profile()
            site.running.add(self)
            self.before = pending.passes_run, profile.ops, profile.pins, len(profile.notes)
        self.start = perf_counter()

    def complete(self) -> None:
        self.is_complete = True

    def leave(self) -> None:
        """After a turn in a race, the rest of the call cannot tell which form has run."""
        if self.profile and not self._is_in_race(self.site, self.profile):
            return
        try:
            pending.flush()
        finally:
            pending.is_exact_only, pending.passes = self.outer
        if self.is_timed and (self.is_complete or self.profile):
            hooked, plain = (site := self.site).times
            site.times[self.is_plain].append((perf_counter() - self.start) / pending.scale)
            # One round is too few: a turn may be interrupted, or be the first to allocate its temporaries.
            if len(plain) >= _ROUNDS or (len(plain) > 1 and not min(hooked) / 2 < min(plain) < min(hooked) * 2):
                site.notes = [note("it has been quicker without fusing")]
                site.has_won = min(hooked) <= min(plain) * _MARGIN
                site.is_plain = not site.has_won

    def _is_in_race(self, site: Site, profile: Profile) -> bool:
        """If not, this gives it another verdict, or a step towards one."""
        passes_run, ops, pins, notes = self.before
        passes = pending.passes_run - passes_run
        site.running.remove(self)
        is_idle = profile.ops == ops and not (passes or pending.is_busy())
        is_free = not (site.running or site.is_pinned)
        can_race = is_free and (site.is_whole or passes >= _MANY_PASSES)
        if profile.pins != pins or not (is_idle or can_race):
            site.is_pinned = True
            return False
        if is_idle and is_free and self.is_complete:
            site.idle_trials, site.notes = site.idle_trials + 1, [*dict.fromkeys(profile.notes[notes:])]
            site.is_plain = site.idle_trials >= _IDLE_TRIALS
        return not is_idle


def described(function: Any, values: Sequence[Any]) -> tuple[Any, ...]:
    """The key of a function's verdicts. A list is described by its first item, and a size to a factor of two."""
    key = [function]
    for value in values:
        if ((kind := type(value)) is list or kind is tuple) and value:
            key.append(kind)
            kind = type(value := value[0])
        if kind in LIBRARIES:
            key += kind, value.dtype, value.size.bit_length()
        elif kind is Deferred:
            key += value.meta.dtype, prod(value.lengths).bit_length()
        elif kind in _OPTIONS or (kind is str and value.isidentifier()):
            key += kind, value
        else:
            key.append(id(value.__code__) if kind is FunctionType else kind)
    return tuple(key)
