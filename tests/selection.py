"""Which cases run. The markers are described in pyproject.toml, and the summary of a run counts what was left out.

A test that takes the `backend` fixture has a case for each library in `tests/libraries.py`. Those on NumPy, CuPy,
array-api-strict and torch run by default. JAX compiles every operation, Dask runs the NumPy backend on each block, and
CUDA tensors run CuPy's kernels. So these run the tests that name them in `also_on`, which are those that depend on
JAX's own functions, on where blocks end, or on how a tensor is passed. Their other cases are `exhaustive`.

A test may also list its libraries: `@pytest.mark.parametrize("backend", ["numpy", "jax"], indirect=True)`.
"""

import os
from collections import Counter

import pytest

from tests.backends import cuda
from tests.libraries import LIBRARIES

# A case is counted under the first of these that it has.
REASONS = {
    "no_cupy": "CuPy's cases of broad grids, which never run",
    "exhaustive": "run with --exhaustive",
    "slow": "run with ci/test --all",
}
_left_out = Counter()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that are marked exhaustive")


def pytest_configure(config):
    if config.getoption("--exhaustive"):
        os.environ["ACTKIT_TEST_EVERY_CASE"] = "1"  # for the tests that widen a loop of their own


@pytest.hookimpl(tryfirst=True)  # the marks must be there before -m selects by them
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        _mark(item)
        is_unwanted = _has(item, "exhaustive") and not config.getoption("--exhaustive")
        (dropped if is_unwanted or (_has(item, "no_cupy") and _has(item, "cupy")) else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _has(item, marker):
    return item.get_closest_marker(marker) is not None


def _mark(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    library = LIBRARIES.get(parameters.get("backend")) if "backend" in item.fixturenames else None
    if "cupy" in item.fixturenames or (library and library.runs_on == "cupy"):
        item.add_marker("cupy")
        if cuda.prepare() != "gpu":
            item.add_marker("slow")
    if not library:
        return
    if not library.is_core:
        item.add_marker("slow")
    if library.on_request:
        has_own_list = any(mark.args[0] == "backend" for mark in item.iter_markers("parametrize"))
        if not has_own_list and not any(library.name in mark.args for mark in item.iter_markers("also_on")):
            item.add_marker("exhaustive")
    if not library.writable and _has(item, "writes"):
        item.add_marker(pytest.mark.skip(f"{library.name}'s arrays cannot be written to"))
    for mark in item.iter_markers("skip_on"):
        if library.name in mark.args and mark.kwargs.get("when", lambda **_: True)(**parameters):
            item.add_marker(pytest.mark.skip(mark.kwargs["reason"]))


def pytest_deselected(items):
    for item in items:
        markers = [name for name in REASONS if _has(item, name) and (name != "no_cupy" or _has(item, "cupy"))]
        if "not slow" not in item.config.option.markexpr and "slow" in markers:
            markers.remove("slow")
        _left_out[f"{markers[0]} ({REASONS[markers[0]]})" if markers else "by the command line"] += 1


def pytest_sessionfinish(session):
    """xdist's workers do the collecting, and it passes on nothing of what they deselect."""
    getattr(session.config, "workeroutput", {})["left_out"] = dict(_left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if not _left_out:  # every worker collects the same
        _left_out.update(getattr(node, "workeroutput", {}).get("left_out", {}))


def pytest_terminal_summary(terminalreporter):
    for reason, count in _left_out.most_common():
        terminalreporter.write_line(f"{count} deselected: {reason}")
