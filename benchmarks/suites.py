"""Which cases there are, and how the filters choose among them."""

import itertools
from collections.abc import Collection
from fnmatch import fnmatch
from typing import NamedTuple

from benchmarks.cliffs import CLIFFS
from benchmarks.compiling import CASES
from benchmarks.dtypes import FLOAT8, SPECTRA
from benchmarks.footprint import FACTORS
from benchmarks.functions import FunctionProblem
from benchmarks.fused import RECORDING, WRAPPED
from benchmarks.fused_jobs import ONE_CHAIN, SLIM, WHOLE_JOBS
from benchmarks.images import IMAGES, RESIZERS, SHARED_IMAGES
from benchmarks.layers import ON_JAX, ON_TORCH, SMALL_TRAINING, TRAINING
from benchmarks.names import CORES, PEERS
from benchmarks.overheads.arguments import ARGUMENTS, ATTRIBUTES, TENSORS
from benchmarks.overheads.changing import CHANGING
from benchmarks.overheads.containers import CONTAINERS
from benchmarks.overheads.tables import TABLES
from benchmarks.starting import JOBS
from benchmarks.tables import PIPELINES
from benchmarks.workloads import CHAINS, REDUCTIONS, ROWS, WORKLOADS
from reference.catalog import BY_NAME

K, M = 1 << 10, 1 << 20
ALL = 0  # as a thread count: every core
CORE = ("relu", "sigmoid", "exp", "sqrt", "tanh", "hardswish")
TUNED = (*CORE, "gelu", "silu", "softplus", "mish", "elu", "log1p")
SPECIAL_KINDS = ("masked", "huge", "nan", "subnormal", "underflow")
EVERYONE = (*PEERS, "copy")
WITH_FAST = ("fast", *EVERYONE)  # "fast" is actkit under `precision="fast"`
# What builds each case that has a type and size of its own. Any other case is a function of the catalog.
FIXED = CLIFFS | WRAPPED | RECORDING | TRAINING | SMALL_TRAINING | ON_JAX | ON_TORCH | CHANGING | CONTAINERS
FIXED |= ARGUMENTS | TENSORS | ATTRIBUTES | {name: variant.build for name, variant in WORKLOADS.items()}
FIXED |= FLOAT8 | IMAGES | SHARED_IMAGES | SLIM | ONE_CHAIN | WHOLE_JOBS | PIPELINES | TABLES | SPECTRA
QUICK_LIMIT = M
QUICK_NAMES = (*CORE, "gelu", "import", "image/224*/chw", "bias_gelu", "softmax/plain", "norms/layer")


class Case(NamedTuple):
    suite: str
    name: str
    dtype: str
    size: int
    threads: int

    def problem(self):
        return FIXED[self.name]() if self.name in FIXED else FunctionProblem(self.name, self.dtype, self.size)


class Grid(NamedTuple):
    names: Collection
    dtypes: tuple = ("float32",)
    sizes: tuple = (64 * K,)
    threads: tuple = (1,)


class Suite:
    """With no contestants, a case is a single figure from `footprint.py`. A grid may be given as just its names."""

    def __init__(self, about, contestants, *grids):
        self.about, self.contestants = about, contestants and ("actkit", *contestants)
        self.grids = [grid if isinstance(grid, Grid) else Grid(grid) for grid in grids]


PAIR, SIZES = ("relu", "gelu"), (16, 256, 4 * K, 64 * K, M, 8 * M, 64 * M)
SUITES = {
    "functions": Suite(
        "Every function in cache, with `out=`", WITH_FAST, BY_NAME, Grid(TUNED, ("float16", "bfloat16", "float64"))
    ),
    "large": Suite("From memory on all cores, with `out=`", EVERYONE, Grid(TUNED, sizes=(16 * M,), threads=(ALL,))),
    "sizes": Suite("From 16 elements to 256 MB", EVERYONE, Grid(("relu", "sigmoid"), sizes=SIZES)),
    "workloads": Suite("Element-wise chains, with a new result each call", WITH_FAST, CHAINS),
    "rows": Suite("Softmax, norms and log-mel, with a new result each call", WITH_FAST, ROWS),
    "reductions": Suite("Reductions along any axes, with a new result each call", EVERYONE, REDUCTIONS),
    "images": Suite(
        "Resizing, and batches from decoded images to a model's input", (*RESIZERS, "transformers"), IMAGES
    ),
    "image_threads": Suite("Images on two threads beside one", ("one-thread",), Grid(SHARED_IMAGES, threads=(2,))),
    "float8": Suite("1M elements from float32 to float8 and back, with a new result", ("plain", "torch"), FLOAT8),
    "training": Suite(
        "Forward and backward on torch tensors of (256, 4096), and a small network",
        ("fast", "torch", "torch.compile"),
        TRAINING,
    ),
    "backward": Suite("Forward and backward on torch tensors of 1,000", ("torch",), SMALL_TRAINING),
    "cliffs": Suite("Where plain NumPy is hard to beat", ("plain", "opencv"), CLIFFS),
    "existing": Suite("Other libraries' functions under `fuse`", ("plain", "torch.compile", "numba"), WRAPPED),
    "slim": Suite("Where `fuse` has little to gain: new shapes, loops, one cheap step", ("plain", "repeated"), SLIM),
    "one_chain": Suite("One chain under `fuse`, beside the same function as a kernel", ("plain", "kernel"), ONE_CHAIN),
    "jobs": Suite("Whole jobs under `fuse`, wrapped at their entry points", ("plain",), WHOLE_JOBS),
    "pipelines": Suite("Fitted scikit-learn steps under `Fused`, on 200,000 × 40 and one row", ("plain",), PIPELINES),
    "recording": Suite("What `fuse` takes for an operation, and for a small call", ("np.add",), RECORDING),
    "first": Suite("A fused function's first call, for each of its passes", (), WRAPPED),
    "calls": Suite("The cost of a call", ("torch", "np.exp"), Grid(TUNED, sizes=(16,))),
    "changing": Suite("A new shape or number at every call, beside repeated calls", ("plain", "repeated"), CHANGING),
    "arguments": Suite(
        "Numbers, lists, empty arrays and tensors as arguments",
        ("plain", "torch", "small", "np.asarray"),
        ARGUMENTS | TENSORS,
    ),
    "captured": Suite(
        "A method that reads three attributes, beside a kernel that is given them", ("plain", "arguments"), ATTRIBUTES
    ),
    "compiles": Suite("Loops compiled for a captured number that is new at every call", (), FACTORS),
    "containers": Suite("`tanh` of pandas, xarray and masked arrays", ("plain",), CONTAINERS),
    "columnar": Suite("Polars and Arrow: a table of one row, and an embedding column", ("plain", "array"), TABLES),
    "spectra": Suite("The power of complex64 data, as a kernel and under `fuse`", ("plain",), SPECTRA),
    "jax": Suite("JAX arrays of (256, 4096), eagerly and under `jit(grad(...))`", ("jax",), ON_JAX),
    "portable": Suite("Tensors of (256, 4096) on the array API path", ("torch",), ON_TORCH),
    "threads": Suite(
        "All cores beside one", ("one-thread",), Grid(PAIR, sizes=[K << shift for shift in range(17)], threads=(ALL,))
    ),
    "scaling": Suite("Ten times the data, out of cache", ("tenth",), Grid(PAIR, sizes=(160 * M,), threads=(ALL,))),
    "bandwidth": Suite(
        "From memory, beside a copy", ("copy",), Grid(("relu", "clip"), sizes=(64 * M,), threads=(1, ALL))
    ),
    "inputs": Suite(
        "Half of the elements special, beside ordinary inputs",
        ("ordinary",),
        Grid([f"{name}/{kind}" for name in TUNED for kind in SPECIAL_KINDS], ("float32", "float64")),
    ),
    "startup": Suite("Time to import, and a first call once LLVM is loaded", (), ("import", *TUNED)),
    "fresh": Suite("Time of a fresh process with a warm cache, over that of NumPy or of compiling", (), JOBS),
    "growth": Suite("Compiling a chain of ten times the length, and the wait after Ctrl-C", (), CASES),
    "memory": Suite(
        "Peak memory beyond the result",
        (),
        Grid(("sigmoid",), sizes=(256 * M,)),
        (*(name for name in CHAINS if CHAINS[name].size >= 4 * M), "fused_chain"),
    ),
    "kernels": Suite("Resident memory for each live kernel", (), ("one_line",)),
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
    elif [*grid.names][-1] in BY_NAME:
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
                if name in FIXED or name.partition("/")[0] not in BY_NAME:
                    dtype, size = "", WORKLOADS[name].size if name in WORKLOADS else 0
                cases.append(Case(suite, name, dtype, size, count or cores))
    return list(dict.fromkeys(cases))


def is_quick(case):
    everyday = case.dtype in ("", "float32") and case.size <= QUICK_LIMIT
    return everyday and matches(case.name, QUICK_NAMES) and (case.suite != "startup" or case.name == "import")


def contestants(case, wanted, quick=False):
    """actkit and the suite's yardsticks always take part; `wanted` chooses among the others."""
    too_slow = {"torch.compile"} if quick else set()  # it compiles for seconds in every case
    chosen = wanted or set(PEERS) - too_slow
    return [name for name in SUITES[case.suite].contestants if name in chosen or name not in PEERS]
