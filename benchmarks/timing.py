"""Checks contestants, lets them take turns, and reduces the times to ratios."""

import gc
import os
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.names import BASELINES, PEERS

TURN_SECONDS = 0.003
LONG_CALL_SECONDS = 0.015  # from here on, one call is a sample and needs no warming
PATIENCE_SECONDS = 1.0  # after this, only the contenders go on, and for fewer rounds
CONTENDER_MARGIN = 1.5
FEWEST_ROUNDS = 5
# These compile and cache nothing in a first call, so one that is very long serves as their first sample.
EAGER = ("numpy", "plain", "torch", "numexpr")
VERY_LONG_CALL_SECONDS = 0.2


@dataclass(eq=False)
class Form:
    """One way in which a contestant can do the job."""

    call: Callable
    read: Callable = np.asarray  # the result as a NumPy array; never timed
    context: Callable = nullcontext  # entered for a whole turn


class WrongResult(Exception):
    """A result that rounding cannot explain."""


class Unsupported(Exception):
    """A peer lacks the type or the function, or a case lacks its library."""


def measure(problem, contestants, rounds):
    """Results by contestant, each in its fastest right form, and the reason for each contestant that has none."""
    owners, errors, times, reasons = {}, {}, {}, {}
    for name in contestants:
        for build in problem.builders(name):
            try:
                problem.reset()  # a form may copy the input, which the last check may have overwritten
                form = build()
                errors[form], seconds = check(problem, name, form)
                times[form] = [seconds] if name in EAGER and seconds > VERY_LONG_CALL_SECONDS else []
                owners[form] = name
            except Unsupported as lack:
                reasons[name] = str(lack)
            except Exception as failure:  # reported with the results; one contestant must not end a long run
                reasons[name] = f"{type(failure).__name__}: {' '.join(str(failure).split())[:200]}"
    reasons = {name: reason for name, reason in reasons.items() if name not in owners.values()}
    if "actkit" in reasons:
        return {}, reasons

    race(owners, times, rounds, problem.reset if problem.consumes_input else None)
    times = {form: [seconds / problem.calls for seconds in samples] for form, samples in times.items()}
    best = {}
    for form in sorted(times, key=lambda form: statistics.median(times[form])):
        best.setdefault(owners[form], form)
    results = {name: summarise(times[form], times[best["actkit"]], errors[form]) for name, form in best.items()}
    return results, reasons


def check(problem, name, form):
    """The error of a first call's result, and the time that it took."""
    problem.reset()
    wait_for_idle_threads()
    with form.context():
        start = time.perf_counter()
        result = form.call()
        seconds = time.perf_counter() - start
    return None if name in BASELINES else problem.error(form.read(result)), seconds


def summarise(seconds, our_seconds, error):
    """Ratios are taken within a round, so that a drift in the machine's speed cancels.

    A peer that was dropped early has too few for a median, so its best time counts, against actkit's usual one.
    """
    ratios = [theirs / ours for theirs, ours in zip(seconds, our_seconds)]
    if len(seconds) < len(our_seconds):
        ratios = [min(seconds) / statistics.median(our_seconds)]
    low, ratio, high = np.percentile(ratios, [25, 50, 75])
    figures = {"seconds": statistics.median(seconds), "ratio": ratio, "low": low, "high": high, "error": error}
    return {key: value and float(f"{value:.4g}") for key, value in figures.items()} | {"rounds": len(seconds)}


def race(owners, times, rounds, reset):
    """Adds to each form's list of seconds a call, round by round."""
    forms, deadline = list(owners), time.perf_counter() + PATIENCE_SECONDS
    gc.disable()
    try:
        for done in range(rounds):
            if done >= 2 and time.perf_counter() > deadline:  # one round may have paid for memory's first use
                if done >= FEWEST_ROUNDS:
                    break
                forms = contenders({form: owners[form] for form in forms}, times)
            for form in np.random.default_rng(done).permutation([form for form in forms if len(times[form]) == done]):
                wait_for_idle_threads()
                with form.context():
                    times[form].append(take_turn(form.call, reset))
    finally:
        gc.enable()


def contenders(owners, times):
    """Drops the forms that are too slow to decide any ratio that a target rests on."""
    fastest_peer = min((min(times[form]) for form, name in owners.items() if name in PEERS), default=0)
    return [
        form
        for form, name in owners.items()
        if name not in PEERS or min(times[form]) < max(CONTENDER_MARGIN * fastest_peer, LONG_CALL_SECONDS)
    ]


def take_turn(call, reset):
    def seconds_a_call(repeats):
        if reset:
            reset()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    cold = seconds_a_call(1)
    if cold > LONG_CALL_SECONDS:
        return cold
    calls = 1 + int(TURN_SECONDS / seconds_a_call(1))
    batch = 1 if reset else 1 + calls // 8  # the median of several batches ignores an interrupted one
    return statistics.median(seconds_a_call(batch) for _ in range(calls // batch))


def wait_for_idle_threads(limit=0.5):
    """Thread pools spin for a while after their work, which would take cores from the next contestant."""
    tasks = Path("/proc/self/task")
    if not tasks.exists():
        time.sleep(0.05)
        return

    def is_running(thread):
        with suppress(OSError):  # it may have ended meanwhile
            return (tasks / thread / "stat").read_text().rpartition(") ")[2].startswith("R")

    deadline, me = time.perf_counter() + limit, str(threading.get_native_id())
    while any(is_running(thread) for thread in os.listdir(tasks) if thread != me) and time.perf_counter() < deadline:
        time.sleep(0.001)
