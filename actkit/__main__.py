"""`python -m actkit`: run some kernels on each backend present, check them, and time them beside plain NumPy."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import actkit


def _window(x: Any) -> Any:
    return (np.clip(x * 100 + 40, -160, 240) + 160) / 400


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


_CASES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "relu": (actkit.relu, lambda x: np.maximum(x, 0)),
    "exp": (actkit.exp, np.exp),
    "tanh": (actkit.tanh, np.tanh),
    "sigmoid": (actkit.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "hardswish": (actkit.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "mish": (actkit.mish, lambda x: x * np.tanh(np.log1p(np.exp(x)))),
    "softmax": (actkit.softmax, _softmax),
    "own kernel": (actkit.kernel(_window), _window),
}


class _Place(NamedTuple):
    backend: str
    put: Callable[[Any], Any] = np.asarray
    finish: Callable[[Any], Any] = np.asarray  # waits for a lazy result
    fetch: Callable[[Any], Any] = np.asarray


def _places() -> list[_Place]:
    places = [_Place(actkit.backend_for(0.0).name), _Place("array-api")]
    if find_spec("dask"):
        places.append(_Place("dask", import_module("dask.array").from_array))
    try:
        cupy = import_module("cupy")
        cupy.zeros(1)
    except Exception as error:  # CuPy has many ways to say that there is no GPU
        print(f"cupy is left out: {str(error).splitlines()[0]}")
    else:
        places.append(_Place("cupy", cupy.asarray, lambda _: cupy.cuda.Device().synchronize(), cupy.asnumpy))
    return list(dict.fromkeys(places))


def _seconds(function: Callable[[Any], Any], x: Any, finish: Callable[[Any], Any]) -> float:
    start = time.perf_counter()
    for _ in range(3):
        finish(function(x))
    return (time.perf_counter() - start) / 3


def main() -> int:
    argparse.ArgumentParser(prog="python -m actkit", description=__doc__).parse_args()
    x = np.random.default_rng(0).normal(0, 2, (256, 256)).astype(np.float32)
    places, wrong = _places(), 0
    print(f"{x.size:,} float32 values, a new result each call; the median of 9 rounds\n")
    print(f"{'backend':<11}{'kernel':<12}{'result':<8}{'actkit':>10}{'plain NumPy':>14}{'speed-up':>10}")
    for place in places:
        for name, (kernel, plain) in _CASES.items():
            with actkit.use_backend(place.backend):
                placed = place.put(x)
                right = np.allclose(place.fetch(kernel(placed)), plain(x.astype(np.float64)), rtol=3e-5, atol=1e-6)
                rounds = [(_seconds(kernel, placed, place.finish), _seconds(plain, x, np.asarray)) for _ in range(9)]
            ours, theirs = (statistics.median(times) * 1e6 for times in zip(*rounds))
            ratio = statistics.median(b / a for a, b in rounds)
            verdict = "right" if right else "WRONG"
            print(f"{place.backend:<11}{name:<12}{verdict:<8}{ours:>7.0f} us{theirs:>11.0f} us{ratio:>9.2f}x")
            wrong += not right
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
