"""`python -m actkit`: check a few calls and a whole job on each backend present, and time them beside plain NumPy."""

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
from actkit.support import code_cache


def _window(x: Any) -> Any:
    return (np.clip(x * 100 + 40, -160, 240) + 160) / 400


def _prepare(x: Any) -> Any:
    x = np.asarray(x, np.float32)
    if x.max() > 1:
        x = x / 255
    x[x < 0] = 0
    return (np.sqrt(x) - 0.45) / 0.225


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def _batch(images: Any) -> Any:
    return actkit.image.batch(images, (224, 224), method="box", mean=0.45, std=0.225)


def _plain_batch(images: Any) -> Any:
    """As in Pillow, the width is halved and rounded first, and then the height."""
    x = images.astype(np.uint16)
    x = (x[:, :, ::2] + x[:, :, 1::2] + 1) >> 1
    x = (x[:, ::2] + x[:, 1::2] + 1) >> 1
    return (x.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255 - 0.45) / 0.225


_ACTIVATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "relu": (actkit.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": (actkit.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "mish": (actkit.mish, lambda x: x * np.tanh(np.log1p(np.exp(x)))),
    "softmax": (actkit.softmax, _softmax),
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


def _report(place: _Place, name: str, ours: Callable[..., Any], plain: Callable[..., Any], x: Any) -> bool:
    """Print one case's line. Gives whether its result is right."""
    with actkit.use_backend(place.backend):
        placed = place.put(x)
        right = np.allclose(place.fetch(ours(placed)), plain(x.astype(np.float64)), rtol=3e-5, atol=1e-6)
        rounds = [(_seconds(ours, placed, place.finish), _seconds(plain, x, np.asarray)) for _ in range(9)]
    our_time, plain_time = (statistics.median(times) * 1e6 for times in zip(*rounds))
    ratio, verdict = statistics.median(b / a for a, b in rounds), "right" if right else "WRONG"
    print(f"{place.backend:<11}{name:<12}{verdict:<8}{our_time:>7.0f} us{plain_time:>11.0f} us{ratio:>9.2f}x")
    return right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m actkit", description=__doc__)
    cache = parser.add_subparsers(dest="command").add_parser("cache", help="print the code cache's place and size")
    cache.add_argument("--clear", action="store_true", help="empty it first")
    options = parser.parse_args()
    return _show_cache(options.clear) if options.command else _compare()


def _show_cache(clear: bool) -> int:
    if code_cache.folder() is None:
        print("There is no code cache: ACTKIT_CACHE is off, or there is no home folder.")
        return 0
    try:
        if clear:
            code_cache.clear()
    except OSError as error:
        print(f"The code cache cannot be cleared: {error}", file=sys.stderr)
        return 1
    sizes = [status.st_size for _, status in code_cache.files()]
    print(f"{code_cache.folder()}: {len(sizes)} file{'s' * (len(sizes) != 1)}, {sum(sizes) / 1e6:.1f} MB")
    return 0


def _compare() -> int:
    rng = np.random.default_rng(0)
    x, images = rng.normal(0, 2, (512, 512)).astype(np.float32), rng.integers(0, 256, (8, 448, 448, 3), np.uint8)
    places = _places()
    print(f"{x.size:,} float32 values, a new result each call; the median of 9 rounds")
    print("array-api is the fallback that compiles nothing. It is forced here to check it, and is slow.\n")
    print(f"{'backend':<11}{'case':<12}{'result':<8}{'actkit':>10}{'plain NumPy':>14}{'speed-up':>10}")
    print("\nA function: actkit.sigmoid(x)")
    verdicts = [_report(place, name, *forms, x) for place in places for name, forms in _ACTIVATIONS.items()]
    print("\n@actkit.fuse: a NumPy function that you have, with its branches and masks")
    verdicts += [_report(places[0], "prepare", actkit.fuse(_prepare), _prepare, x)]
    print("\n@actkit.kernel: a new operation, for every array library")
    verdicts += [_report(place, "window", actkit.kernel(_window), _window, x) for place in places]
    print("\nA whole job: actkit.image.batch resizes, normalises and stacks eight images of 448 x 448")
    verdicts += [_report(places[0], "batch", _batch, _plain_batch, images)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
