"""Which cases there are, and how the filters choose among them."""

import itertools
from fnmatch import fnmatch
from typing import NamedTuple

from benchmarks.cliffs import CLIFFS
from benchmarks.fused import FUSED, RECORDING, WRAPPED
from benchmarks.libraries import ON_JAX, ON_TORCH, OWN_FUNCTIONS
from benchmarks.names import CORES, PEERS
from benchmarks.overheads import ARGUMENTS, ATTRIBUTES, CHANGING, CONTAINERS, OVERHEADS, TENSORS
from benchmarks.overheads.captured import FACTORS
from benchmarks.training import LARGE_PASSES, NETWORKS, SMALL_PASSES, TRAINING
from benchmarks.workloads import CHAINS, REDUCTIONS, ROWS, WORKLOADS
from reference.catalog import BY_NAME

K, M = 1 << 10, 1 << 20
ALL = 0  # as a thread count: every core
CORE = ("relu", "sigmoid", "exp", "sqrt", "tanh", "hardswish")
TUNED = (*CORE, "gelu", "silu", "softplus", "mish", "elu", "log1p")
SPECIAL_KINDS = ("masked", "huge", "nan", "subnormal", "underflow")
EVERYONE = ("actkit", *PEERS, "copy")
FIXED = ("import", "one_line", "fused_chain", *OVERHEADS, *CLIFFS, *FUSED)  # cases that have no type or size to choose
FIXED += (*TRAINING, *FACTORS)
QUICK_LIMIT = M
QUICK_NAMES = (*CORE, "gelu", "import", "image/224*/chw", "bias_gelu", "softmax/plain", "norms/layer")


class Case(NamedTuple):
    suite: str
    name: str
    dtype: str
    size: int
    threads: int


class Grid(NamedTuple):
    names: tuple
    dtypes: tuple = ("float32",)
    sizes: tuple = (64 * K,)
    threads: tuple = (1,)


class Suite(NamedTuple):
    about: str
    contestants: tuple  # none: a single figure, from a fresh process
    grids: list


SUITES = {
    "functions": Suite(
        "Every function in cache, with `out=`",
        EVERYONE,
        [Grid(tuple(BY_NAME)), Grid(TUNED, ("float16", "bfloat16", "float64"))],
    ),
    "large": Suite("From memory on all cores, with `out=`", EVERYONE, [Grid(TUNED, sizes=(16 * M,), threads=(ALL,))]),
    "sizes": Suite(
        "From 16 elements to 256 MB",
        EVERYONE,
        [Grid(("relu", "sigmoid"), sizes=(16, 256, 4 * K, 64 * K, M, 8 * M, 64 * M))],
    ),
    "workloads": Suite("Element-wise chains, with a new result each call", EVERYONE, [Grid(tuple(CHAINS))]),
    "rows": Suite("Softmax, norms and log-mel, with a new result each call", EVERYONE, [Grid(tuple(ROWS))]),
    "reductions": Suite("Reductions along any axes, with a new result each call", EVERYONE, [Grid(tuple(REDUCTIONS))]),
    "training": Suite(
        "Forward and backward on torch tensors of (256, 4096), and a small network",
        ("actkit", "torch", "torch.compile"),
        [Grid((*LARGE_PASSES, *NETWORKS))],
    ),
    "backward": Suite(
        "Forward and backward on torch tensors of 1,000", ("actkit", "torch"), [Grid(tuple(SMALL_PASSES))]
    ),
    "cliffs": Suite("Where plain NumPy is hard to beat", ("actkit", "plain", "opencv"), [Grid(tuple(CLIFFS))]),
    "existing": Suite(
        "Other libraries' functions under `fuse`", ("actkit", "plain", "torch.compile", "numba"), [Grid(tuple(WRAPPED))]
    ),
    "recording": Suite(
        "What `fuse` takes for a step, and for a small call", ("actkit", "np.add"), [Grid(tuple(RECORDING))]
    ),
    "first": Suite("A fused function's first call, for each of its passes", (), [Grid(tuple(WRAPPED))]),
    "calls": Suite("The cost of a call", ("actkit", "torch", "np.exp"), [Grid(TUNED, sizes=(16,))]),
    "changing": Suite(
        "A new shape or number at every call, beside repeated calls",
        ("actkit", "plain", "repeated"),
        [Grid(tuple(CHANGING))],
    ),
    "arguments": Suite(
        "Numbers, lists, empty arrays and tensors as arguments",
        ("actkit", "plain", "torch", "small", "np.asarray"),
        [Grid((*ARGUMENTS, *TENSORS))],
    ),
    "captured": Suite(
        "A method that reads three attributes, beside a kernel that is given them",
        ("actkit", "plain", "arguments"),
        [Grid(tuple(ATTRIBUTES))],
    ),
    "compiles": Suite("Loops compiled for a captured number that is new at every call", (), [Grid(tuple(FACTORS))]),
    "containers": Suite("`tanh` of pandas, xarray and masked arrays", ("actkit", "plain"), [Grid(tuple(CONTAINERS))]),
    "jax": Suite(
        "JAX arrays of (256, 4096), eagerly and under `jit(grad(...))`", ("actkit", "jax"), [Grid(tuple(ON_JAX))]
    ),
    "portable": Suite("Tensors of (256, 4096) on the array API path", ("actkit", "torch"), [Grid(tuple(ON_TORCH))]),
    "threads": Suite(
        "All cores beside one",
        ("actkit", "one-thread"),
        [Grid(("relu", "gelu"), sizes=tuple(K << shift for shift in range(17)), threads=(ALL,))],
    ),
    "scaling": Suite(
        "Ten times the data, out of cache",
        ("actkit", "tenth"),
        [Grid(("relu", "gelu"), sizes=(160 * M,), threads=(ALL,))],
    ),
    "bandwidth": Suite(
        "From memory, beside a copy", ("actkit", "copy"), [Grid(("relu", "clip"), sizes=(64 * M,), threads=(1, ALL))]
    ),
    "inputs": Suite(
        "Half of the elements special, beside ordinary inputs",
        ("actkit", "ordinary"),
        [Grid(tuple(f"{name}/{kind}" for name in TUNED for kind in SPECIAL_KINDS), ("float32", "float64"))],
    ),
    "startup": Suite("Time to import, and a first call once LLVM is loaded", (), [Grid(("import", *TUNED))]),
    "memory": Suite(
        "Peak memory beyond the result",
        (),
        [
            Grid(("sigmoid",), sizes=(256 * M,)),
            Grid((*(name for name in CHAINS if CHAINS[name].size >= 4 * M), "fused_chain")),
        ],
    ),
    "kernels": Suite("Resident memory for each live kernel", (), [Grid(("one_line",))]),
}


def matches(name, patterns):
    """A pattern is a name, the start of one up to a slash, or either with wildcards."""
    return any(fnmatch(name, pattern) or fnmatch(name, f"{pattern}/*") for pattern in patterns)


def names_for(suite, grid, only):
    """A function that is asked for joins any suite of functions, also one that lacks it by default."""
    if not only:
        return grid.names
    pool = grid.names
    if suite == "inputs":
        pool = [f"{name}/{kind}" for name in BY_NAME for kind in SPECIAL_KINDS]
    elif suite == "memory" and grid.names[0] in WORKLOADS:
        pool = [*WORKLOADS, "fused_chain"]
    elif grid.names[-1] in BY_NAME:
        pool = dict.fromkeys([*grid.names, *BY_NAME])
    return [name for name in pool if matches(name, only)]


def select(suites=(), only=(), dtypes=(), sizes=(), threads=(), cores=CORES):
    """The cases of the given suites. Types, sizes and thread counts that are given replace a suite's own."""
    cases = []
    for suite in suites or SUITES:
        for grid in SUITES[suite].grids:
            for dtype, name, size, count in itertools.product(
                dtypes or grid.dtypes, names_for(suite, grid, only), sizes or grid.sizes, threads or grid.threads
            ):
                if name in OWN_FUNCTIONS:
                    cases.append(Case(suite, name, "", 0, count or cores))
                elif name in WORKLOADS:
                    cases.append(Case(suite, name, "", WORKLOADS[name].size, count or cores))
                else:
                    cases.append(Case(suite, name, *(("", 0) if name in FIXED else (dtype, size)), count or cores))
    return list(dict.fromkeys(cases))


def is_quick(case):
    everyday = case.dtype in ("", "float32") and case.size <= QUICK_LIMIT
    return everyday and matches(case.name, QUICK_NAMES) and (case.suite != "startup" or case.name == "import")


def contestants(case, wanted, quick=False):
    """actkit and the suite's yardsticks always take part; `wanted` chooses among the others."""
    too_slow = {"torch.compile"} if quick else set()  # it compiles for seconds in every case
    chosen = wanted or set(PEERS) - too_slow
    return [name for name in SUITES[case.suite].contestants if name in chosen or name not in PEERS]
