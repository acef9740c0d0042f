"""A launch trace, replayed on other integers, either declines or gives what the recorded function would."""

import numpy as np
import pytest

from actkit.backends.cpu.runtime.assembler import assemble
from actkit.schedule import layout, symbolic
from actkit.schedule.launch_trace import LaunchTrace
from actkit.schedule.layout import Layout


def planner(a, b, c, d):
    """It uses each kind of instruction and guard, in the ways that the real planners do."""
    array = Layout((a, b), (c - 4, d - 4), 2, 100)
    axes = layout.merged(layout.axes_of(array.shape, [array]), 0)
    size = symbolic.ceil_divide(symbolic.maximum(a * b, 3), symbolic.minimum(c, d) + 1) + a % 4
    fixed = int(b) if b <= 2 and a != c else 0
    return [size, fixed, *layout.extent(array), *(number for axis in axes for number in (axis.length, *axis.strides))]


def recorded(example):
    trace = LaunchTrace(len(example))
    symbols = [
        trace.call("PyLong_AsSsize_t", argument, example=value, effect=False)
        for argument, value in zip(trace.arguments, example)
    ]
    return assemble(trace, trace.new_tuple([*map(trace.new_int, planner(*symbols))]))


@pytest.mark.parametrize("seed", range(4))
def test_a_launch_agrees_with_the_function_wherever_it_accepts(seed):
    calls, accepted = np.random.default_rng(seed).integers(0, 9, (1500, 4)).tolist(), 0
    for example in calls[:30]:
        launch = recorded(example)
        assert launch(*example) == tuple(planner(*example))
        for call in calls:
            if (result := launch(*call)) is not NotImplemented:
                assert result == tuple(planner(*call))
                accepted += 1
    assert accepted > 300


def test_a_launch_that_declines_has_had_no_effect():
    trace, log = LaunchTrace(1), []
    trace.call_python(log.append, *trace.arguments)
    assert trace.call("PyLong_AsSsize_t", *trace.arguments, example=5, effect=False) > 3
    launch = assemble(trace, trace.constant("done"))
    assert (launch(2), launch(4), log) == (NotImplemented, "done", [4])
