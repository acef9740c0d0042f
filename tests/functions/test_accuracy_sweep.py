"""The sweep finds what a slow, plain computation finds, and notices a broken function."""

from types import SimpleNamespace

import numpy as np
import pytest

import actkit
from ci.sweep_peers import own_spellings
from reference import catalog, samples
from reference.catalog import BY_NAME
from tests.machines import Machine, cpu_has_fma

sweep = pytest.importorskip("ci.sweep", reason="the sweep needs tqdm")

STRIDE = 32771


def record_of(name):
    return sweep.confirmed_record(BY_NAME[name], sweep.sweep_task(name, STRIDE, sweep.Findings(), 0), STRIDE)


@pytest.mark.parametrize("name", ["isnan", "exp", "log", "hardsigmoid", "gelu", "quick_gelu"])
@np.errstate(invalid="ignore")
def test_the_sweep_agrees_with_numpy_and_scipy(name):
    function, x = BY_NAME[name], samples.every_nth_float32(STRIDE)
    error, allowed = Machine(None, fma=cpu_has_fma()).judge(
        function.bound, x, function.kernel(x), function.reference(x)
    )
    worst = np.nanargmax(error / allowed if function.bound.argument else error)
    record = record_of(name)
    assert record["holds"]
    assert record["error"] == pytest.approx(error[worst], abs=0.001)


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        (lambda y: y * (1 + 2**-20), {"holds": False}),
        (lambda y: np.where(y == 1, 1 + 2**-23, y), {"holds": False}),
        (lambda y: np.where(y == 1, np.nan, y), {"error": np.inf}),
        (lambda y: np.where(np.isnan(y), 0, y), {"error": np.inf}),
        (lambda y: np.where(abs(y) < 1e-38, -y, y), {"error": np.inf}),
        (lambda y: np.where(y == -1, -1 + 2**-10, y), {"step": pytest.approx(2**14, abs=2)}),
    ],
    ids=["inexact", "out of range", "stray NaN", "lost NaN", "wrong sign", "a step back"],
)
def test_the_sweep_notices_a_broken_function(monkeypatch, wrong, expected):
    monkeypatch.setattr(catalog, "actkit", SimpleNamespace(tanh=actkit.kernel(lambda x: wrong(actkit.tanh(x)))))
    record = record_of("tanh")
    assert {key: record[key] for key in expected} == expected


@pytest.mark.parametrize(("column", "peer"), list(enumerate(["numpy", "torch", "jax", "onnx"], start=2)))
def test_the_page_compares_each_function_that_a_peer_has(column, peer):
    section = sweep.RECORDS.with_suffix(".md").read_text("utf-8").partition("## Beside other libraries")[2]
    rows = [line.split("|")[1:] for line in section.splitlines() if line.startswith("| `")]
    assert own_spellings(peer).keys() == {row[0].strip(" `") for row in rows if row[column].strip()}


@pytest.mark.parametrize(
    ("wrong", "holds"),
    [
        (lambda x, y: y, True),
        (lambda x, y: np.where((x > 0.5) & (x < 0.6), y - 2e-5, y), False),
        (lambda x, y: np.where(y == 1, 1 + 2**-23, y), False),
        (lambda x, y: np.where(x > 1e30, np.nan, y), False),
        (lambda x, y: np.where(np.isnan(y), 0, y), False),
    ],
    ids=["right", "inexact", "out of range", "stray NaN", "lost NaN"],
)
def test_the_fast_sweep_notices_a_broken_function(monkeypatch, wrong, holds):
    monkeypatch.setattr(catalog, "actkit", SimpleNamespace(tanh=actkit.kernel(lambda x: wrong(x, actkit.tanh(x)))))
    assert (sweep.fast_task("tanh", STRIDE, 0)[0] <= 1) == holds
