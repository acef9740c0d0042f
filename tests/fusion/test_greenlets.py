"""Each greenlet is outside the fused calls of the others, as a thread is."""

import gc
import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

import actkit
from actkit.fusion.lazy.choices import in_calls
from tests.fusion.common import assert_alike
from tests.fusion.test_choices import SIZE, stored, telling

greenlet = pytest.importorskip("greenlet")


def pause():
    greenlet.getcurrent().parent.switch()


def stored_first(x):
    kept = [np.log1p(x)]
    pause()
    return kept[0], np.log1p(x[:9])


def small_first(x):
    top = np.log1p(x[:9])
    pause()
    return np.log1p(x), top


def stored_later(x):
    pause()
    return stored_first(x)


def idle(x):
    pause()
    return x[:1], x[:9]


def started(function, *args):
    (task := greenlet.greenlet(function)).switch(*args)
    return task


def finished(task):
    while not task.dead:
        result = task.switch()
    return result


@pytest.fixture
def x():
    return np.resize(telling(np.log1p, "float32"), SIZE)


def test_plain_code_has_numpys_bits_while_a_call_is_suspended(x):
    expected, task = np.log1p(x), started(actkit.fuse(stored_first), x)
    assert_alike([np.log1p(x), greenlet.greenlet(np.log1p).switch(x)], [expected] * 2)
    large, small = finished(task)
    assert (large != expected).all() and (small == large[:9]).all()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_interleaved_calls_give_what_they_do_alone(x, order):
    functions = [*map(actkit.fuse, (stored_first, small_first, stored_later, idle))]
    functions.append(actkit.fuse(stored_first, precision="fast"))
    alone = {each: [finished(started(each, x)) for _ in range(6)][-1] for each in functions}  # `idle` now runs plainly
    numpys, actkits = np.log1p(x), actkit.fuse(stored)(np.log1p, x)
    for pair in itertools.product(functions, repeat=2):
        tasks = [started(each, x) for each in pair]
        for at in order:
            assert_alike(finished(tasks[at]), alone[pair[at]])
            assert_alike([np.log1p(x), actkit.fuse(stored)(np.log1p, x)], [numpys, actkits])


def test_a_suspended_call_may_be_thrown_into_or_dropped(x):
    expected, fused, events = np.log1p(x), actkit.fuse(stored_first), []
    outer = greenlet.settrace(tracer := lambda event, _: events.append(event))
    try:
        first, second = started(fused, x), started(fused, x)
        with pytest.raises(KeyError):
            first.throw(KeyError)
        del second
        gc.collect()
        assert_alike(np.log1p(x), expected)
        assert greenlet.gettrace() is tracer and events.count("switch") >= 4
    finally:
        greenlet.settrace(outer)


def test_a_call_that_its_thread_abandons_leaves_nothing_behind(x):
    fused, tasks = actkit.fuse(stored_first), []
    (thread := threading.Thread(target=lambda: tasks.append(started(fused, x)))).start()
    thread.join()
    assert len(tasks) == 1 and not in_calls
    large, small = finished(started(fused, x))
    assert (small == large[:9]).all() and greenlet.gettrace() is None


@pytest.mark.slow
@pytest.mark.parametrize("patched", ["never", "before the import", "before the first call", "after it"])
def test_gevents_tasks(patched, tmp_path):
    pytest.importorskip("gevent")
    (script := tmp_path / "tasks.py").write_text(f"""
import gevent, gevent.monkey
def patch(when):
    if when == {patched!r}: gevent.monkey.patch_all()
patch("before the import")
import numpy as np, actkit
x = np.linspace(0.3, 13, 20_000)
def curve(pauses):
    kept = [np.log1p(x)]
    for _ in range(pauses): gevent.sleep()
    return kept[0].tobytes(), np.log1p(x[::2]).tobytes()
fused = actkit.fuse(curve)
patch("before the first call")
expected = {{curve: curve(0), fused: fused(0)}}
patch("after it")
def task(function, pauses): return all(function(pauses) == expected[function] for _ in range(3))
tasks = [gevent.spawn(task, function, pauses) for pauses in (2, 5, 1, 3) for function in (fused, curve)]
print(expected[curve] != expected[fused], all(each.get() for each in tasks), task(curve, 1))
""")
    assert subprocess.check_output([sys.executable, script], text=True, timeout=60) == "True True True\n"
