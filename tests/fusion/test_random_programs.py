"""Seeded programs of exact steps, with views, aliases, writes, masks and other code in between, against plain runs.

Each runs on a new shape at every call, and some often enough for its sites to reach their verdicts.
"""

import os
import random
import warnings

import numpy as np
import pytest

import actkit
from actkit.fusion.lazy import deferred
from tests.fusion.common import SHAPE, assert_alike, compiled, data, outcome
from tests.memory import peak_and_result

TYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float32 float32 float64".split()  # noqa: SIM905
PROGRAMS = int(os.environ.get("ACTKIT_TEST_PROGRAMS", "120"))
SLACK = 100_000  # bytes, for the records of a call; an array here has from 20,000 to 500,000

# {a}, {b} and {c} are variables, {n} a number, {t} a type, {i} a basic index, {o} an operator, and {m} a mask for {a}.
EXPRESSIONS = [
    *["{a} {o} {b}", "{a} {o} {n}", "{n} {o} {a}", "({a} {o} {n}) {o} {b}", "{a} {o} ({b} {o} {c})"] * 2,
    *["{a}[{i}]", "{a}[{i}] {o} {b}[{i}]", "({a} {o} {n})[{i}]", "{a}"] * 2,
    *["-{a}", "abs({a})", "~{a}", "np.sqrt({a})", "{a} ** 2", "{m}", "np.floor({a})", "np.round({a}, 1)"],
    *["{a}.astype('{t}')", "np.asarray({a}, '{t}')", "np.array({a})", "{a}.copy()", "np.ascontiguousarray({a})"],
    *["{a}.T", "{a}.swapaxes(0, 1)", "{a}.reshape(-1, {a}.shape[-1])", "{a}.ravel()", "np.flip({a}, 0)"],
    *["np.where({m}, {b}, {n})", "np.clip({a}, 1, 5)", "np.minimum({a}, {b}) + 0", "np.nan_to_num({a})"],
    *["np.zeros_like({a})", "np.full_like({a}, 3, dtype='{t}')", "np.select([{m}], [{b}], 2)", "{a}[{m}]"],
    *["{a}.max(-1, keepdims=True) + 0", "{a}.min(0) + 0", "({m}).sum(1)", "{a} - {a}.max()", "{a}.argmax(1)"],
    *["np.stack([{a} {o} {n}, {b}], -1)", "np.concatenate([{a}[..., 1:], {a}[..., :1] * 2], -1)"],
    *["np.stack(({a}[..., 0], {a}[..., 1] + 1))", "{a} {o} captured", "{a} {o} weights", "table[{a}]"],
    *["helper({a}, {b})", "np.cumsum({m}, 0)", "box.array", "kept[-1]"],
    *["actkit.relu({a})", "actkit.relu({a}[{i}])", "actkit.relu({a}.max(0)) + 0", "{a}[{m}].astype('{t}')"],
    *["np.asfortranarray({a}[{m}])", "{a}[{m}] {o} {b}[{m}]", "np.broadcast_to({a}[:1], {a}.shape)", "({m}) ** 2"],
    *["{a} {o} {b}.max(0)", "{a} {o} {b}.min(-1)[..., None]", "{a} {o} {b}[0, 0]", "np.any({m}, 0, keepdims=True)"],
    *["{a}.astype('int16') @ np.int16([[1, 2], [3, 4], [5, 6]])", "np.asarray({a}, order='F')", "np.ones_like({a})"],
]
STATEMENTS = [
    *["{v} = {e}"] * 12,
    *["{a} {o}= {b}", "{a} {o}= {n}", "{a}[{i}] {o}= {n}", "{a}[{i}] = {b}[{i}]", "{a}[{i}] = {n}", "{a}[...] = {e}"],
    *["{a}[{m}] = {n}", "{a}[{m}] {o}= {n}", "mask = {m}; {b}[mask] = {a}[mask] {o} {n}", "{a}[~({m})] = {b}[~({m})]"],
    *["np.add({a}, {b}, out={c})", "np.multiply({a}, {n}, out={b}, where={m})", "np.clip({a}, 0, 3, out={a})"],
    *["{a}, {b} = {b}, {a}", "{a}[..., 0], {a}[..., 1] = {a}[..., 1] + 0, {b}[..., 0] * 2", "np.copyto({a}, {b})"],
    *["kept.append({e})", "box.array = {e}", "box.array += 1", "captured[...] *= 2", "weights[0] += 1"],
    *["meddle()", "overwrite({a})", "{a}.fill(1)", "{a}[3, 5] = 1", "kept.append(float({a}[2, 3].max()) + 0)"],
    *["if np.any({m}): {v} = {e}", "for _ in range(2): {a} += 1", "for _ in meddling(): {v} = {e}"],
    *["actkit.relu({a}, inplace=True)", "actkit.relu({a}, out={b})", "{a}[{m}, 0] = {n}", "{a} -= {a}.max(0)"],
    *["np.copyto({a}, {b}, 'unsafe', {m})", "np.nan_to_num({a}, copy=False)", "{a}[0, 0] += {b}.max((0, 1))"],
    *["for first, _, _ in [{a}[0, 0]]: kept.append(first + 0)", "{a}.T[{i}] {o}= {n}", "{a}.reshape(-1)[::2] = {n}"],
    *["watch({a}); {a} = {e}; look()", "{v} = np.roll({a}, 1) {o} {n}", "{a} {o}= np.roll({b}, 1)", "look()"],
]
INDICES = ["..., 0", "..., 1", "..., ::-1", "::-1", "1:", ":-1", "..., None", "None", ":, ::2", "..., :2", "5", "..."]
PRELUDE = """
import types, weakref
table = np.arange(256, dtype=np.int16) * 3

def start(shape):
    global captured, weights, box, kept, watched, alive
    captured, weights, watched, alive = np.ones(shape, np.float32), np.float32([1, 2, 3]), [], []
    box, kept = types.SimpleNamespace(array=np.ones(shape, np.int16)), [np.zeros(shape, np.uint8)]

def watch(a):
    watched.extend([weakref.ref(a)] if isinstance(a, np.ndarray) else [])

def look():
    alive.extend(each() is not None for each in watched)

def helper(a, b):
    a += 1
    return a * b

def meddling():
    for _ in range(2):
        captured[...] += 1
        kept[0][...] += 1
        yield

exec("def meddle(): captured[...] += 1; box.array[...] = 1\\ndef overwrite(a): a[...] = 2")  # these have no source
"""


def arguments(seed, shape=SHAPE):
    rng = random.Random(seed)
    x, y, z = (data(rng.choice(TYPES), shape, seed + at) for at in range(3))
    return [x, rng.choice([y, y, np.asfortranarray(y), x[::-1], x]), rng.choice([z, z[..., :1], x[..., 0], z[:, ::-1]])]


def statement(rng, names):
    template = rng.choice(STATEMENTS).replace("{e}", rng.choice(EXPRESSIONS))
    a, b, c = (rng.choice(names[-rng.choice([2, 9]) :]) for _ in range(3))
    template = template.replace("{m}", rng.choice(["{a} > 1", "{a} != {b}", "{a}[..., 0] < 2"]))
    while "{o}" in template:
        template = template.replace("{o}", rng.choice(["+", "-", "*", "+", "-", "*", "/", "//", "%", "&", ">>"]), 1)
    number, variable = rng.choice([2, 3, -1, 0.5, 300, "np.float32(1.5)", "np.int8(2)"]), rng.choice("xyzuvw")
    return template.format(a=a, b=b, c=c, n=number, t=rng.choice(TYPES), i=rng.choice(INDICES), v=variable)


def program(seed):
    """Each statement is tried as it is written. A program may end with one that raises."""
    rng, lines = random.Random(seed), []
    namespace = {"np": np, "actkit": actkit} | dict(zip("xyz", arguments(seed)))
    exec(f"{PRELUDE}start({SHAPE})", namespace)
    while len(lines) < 8:
        names = [name for name in "xyzuvw" if name in namespace]
        line = statement(rng, names)
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, namespace)
        except Exception:
            if rng.random() < 0.03:
                lines.append(line)
                break
            continue
        lines.append(line)
        if any(np.size(namespace[name]) > 4 * np.prod(SHAPE) for name in "xyzuvw" if name in namespace):
            break
    results = ", ".join(rng.sample([name for name in "xyzuvw" if name in namespace], 2))
    return "".join([PRELUDE, "def f(x, y, z):\n", *(f"    {line}\n" for line in lines), f"    return {results}\n"])


def run(function, module, seed, shape):
    """What a caller could see, and whether each watched array was alive at each look."""
    module["start"](shape)
    found = outcome(lambda *args: (function(*args), module["kept"]), arguments(seed, shape), {})
    return [found, module["captured"], module["weights"], module["kept"], module["box"].array], module["alive"]


def peak_of(function, module, seed):
    module["start"](SHAPE)
    return peak_and_result(outcome, function, arguments(seed), {})[0]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(PROGRAMS)])
def test_a_random_program_does_what_it_did(seed, tmp_path, monkeypatch):
    source = program(seed)
    print(source[len(PRELUDE) :], [(each.dtype, each.shape, each.strides) for each in arguments(seed)])
    function = compiled(source, tmp_path / "program.py")
    fused, module = actkit.fuse(function), function.__globals__
    monkeypatch.setattr(deferred, "_MOST_DEAD_BYTES", seed % 2 << 23)  # with none allowed, these arrays count as huge
    for shape in [(SHAPE[0] - 3 * at, SHAPE[1] + at, 3) for at in range(6 if seed % 4 == 0 else 2)]:
        (found, alive), (expected, may_be_alive) = (run(each, module, seed, shape) for each in (fused, function))
        assert_alike(found, expected)
        assert all(may_be for each, may_be in zip(alive, may_be_alive, strict=True) if each)
    if seed % 2 == 0:
        peak_of(actkit.fuse(function), module, seed)  # which compiles what the other shapes did not need
        assert peak_of(actkit.fuse(function), module, seed) <= peak_of(function, module, seed) + SLACK
