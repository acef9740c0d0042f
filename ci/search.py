"""Draw formulas, types, shapes and layouts at random, and list the calls that are slower than plain NumPy's.

Each seed gives one case, so `--first 17 --count 1` repeats the case of seed 17. It runs on one thread.
"""

import argparse
import math
import random
from statistics import geometric_mean

import numpy as np

import actkit
from benchmarks import data
from benchmarks.cliffs import Plain
from benchmarks.peers.expressions import as_function
from benchmarks.timing import measure

# x and y are arrays, c is a number, and {} is an axis.
FOR_ALL_TYPES = (
    "x + y",
    "maximum(x, y)",
    "x > y",
    "where(x > y, x, y)",
    "clip(x, 2, 9)",
    "x - x.min({}, keepdims=True)",
)
FOR_FLOATS = (
    *("x * c + y", "x / y", "x / c", "x ** c", "x % c", "floor(x) * c", "sqrt(x)", "exp(-x)", "log(x) * y", "tanh(x)"),
    *(
        "sin(x)",
        "arctan2(x, y)",
        "hypot(x, y)",
        "x.sum({})",
        "(x * y).sum({})",
        "x.var({})",
        "x - x.mean({}, keepdims=True)",
    ),
)
FOR_INTEGERS = ("x & y", "x >> 1", "x // 3", "x % 7")
REDUCING = ("x.max({})", "x.argmax({})")
TYPES = ("uint8", "int16", "int32", "int64", "float32", "float32", "float64", "float64")
LAYOUTS = ("C", "C", "F", "permuted", "stepped", "reversed", "sliced")


def random_shape(rng):
    """Of about 30,000 to 2,000,000 elements. Half of the axes are short."""
    size, lengths = 2 ** rng.uniform(15, 21), []
    for left in range(rng.randint(1, 4), 1, -1):
        share = (size / math.prod(lengths)) ** (1 / left)
        lengths.append(rng.randint(2, 40) if rng.random() < 0.5 else math.ceil(share * rng.uniform(0.5, 2)))
    lengths.append(max(2, round(size / math.prod(lengths))))
    return tuple(rng.sample(lengths, len(lengths)))


def random_array(rng, shape, dtype, layout):
    def values(shape):
        return data.uniform(shape, 1, 11, dtype, rng.randrange(100))

    if layout in ("F", "permuted"):
        axes = range(len(shape))[::-1] if layout == "F" else rng.sample(range(len(shape)), len(shape))
        return values([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    if layout == "broadcast":
        return values([length if rng.random() < 0.5 else 1 for length in shape])
    *outer, inner = shape
    step = rng.choice((2, 3, 7))
    room, index = {"stepped": (inner * step, np.s_[::step]), "sliced": (inner + 3, np.s_[3:])}.get(
        layout, (inner, np.s_[:: -1 if layout == "reversed" else 1])
    )
    return values((*outer, room))[..., index]


def case(seed):
    """Its description, and its problem."""
    rng = random.Random(seed)
    dtype, shape = rng.choice(TYPES), random_shape(rng)
    texts = (*FOR_ALL_TYPES, *REDUCING, *(FOR_FLOATS if "float" in dtype else FOR_INTEGERS))
    text = rng.choice(texts).format(rng.randrange(len(shape)))
    layouts = {"x": rng.choice(LAYOUTS), "y": rng.choice((*LAYOUTS, "broadcast", "broadcast"))}
    used = compile(text, "formula", "eval").co_names
    layouts = {name: layout for name, layout in layouts.items() if name in used}
    arguments = {name: random_array(rng, shape, dtype, layout) for name, layout in layouts.items()}
    arguments |= {"c": rng.choice((2.0, 0.5, -3.0, 1.7))} if "c" in used else {}
    described = ", ".join(f"{name} {layouts.get(name, value)}" for name, value in arguments.items())
    formula = as_function(text, arguments, vars(np))
    return f"{text}; {dtype} {shape}; {described}", Plain(formula, *arguments.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m ci.search", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: %(default)s)")
    parser.add_argument("--count", type=int, default=300, help="how many cases (default: %(default)s)")
    parser.add_argument("--under", type=float, default=0.9, help="list speeds under this (default: %(default)s)")
    options, leads, failures = parser.parse_args(), [], 0
    if options.count < 1:
        parser.error("--count must be positive")
    actkit.set_num_threads(1)
    print("seed  speed over NumPy's")
    for seed in range(options.first, options.first + options.count):
        description, problem = case(seed)
        results, reasons = measure(problem, ("actkit", "plain"), rounds=5)
        if reasons:
            print(f"{seed:4}  FAILED  {description}: {reasons}", flush=True)
            failures += 1
            continue
        leads.append(results["plain"]["ratio"])
        if leads[-1] < options.under:
            print(f"{seed:4}  {leads[-1]:.2f}  {description}", flush=True)
    if leads:
        slow = sum(lead < options.under for lead in leads)
        print(f"{slow} of {len(leads)} are under {options.under}. The geometric mean is {geometric_mean(leads):.2f}.")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
