"""The project's speed targets, and how a set of results stands against each."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import suites
from benchmarks.names import PEERS
from benchmarks.overheads.arguments import ARGUMENTS
from benchmarks.reports.results import fast_lead, key, lead
from benchmarks.reports.tables import describe_case
from benchmarks.suites import CORE, TUNED

LIBRARIES = ("numpy", "plain", "torch", "onnxruntime", "jax", "openvino", "litert")
# A median of a few rounds wanders by about this much, so "about ten" allows for it.
NOISE = 0.05


class Target(NamedTuple):
    subject: str
    cases: list
    figure: Callable  # of a row
    limit: float
    summary: Callable = min  # min and geometric_mean must reach the limit; max must not pass it
    unit: str = "×"


class Verdict(NamedTuple):
    target: Target
    value: float | None
    worst: str
    status: str


def leads(subject, cases, mean, worst, figure=lead):
    return [Target(subject, cases, figure, mean, geometric_mean), Target(subject, cases, figure, worst)]


def against(*rivals, figure=lead):
    return lambda row: figure(row, rivals)


def against_as_accurate(row):
    """Over the peers whose error is no greater than actkit's. None if there is no such peer."""
    errors = {name: result["error"] for name, result in row.get("results", {}).items()}
    return lead(row, [name for name in PEERS if name in errors and errors[name] <= errors["actkit"]])


def against_slow_plain(row):
    """None for a function that takes under 200 µs as it is."""
    plain = row.get("results", {}).get("plain")
    return plain["ratio"] if plain and plain["seconds"] > 200e-6 else None


def against_plain_unless_slight(row):
    """A call to which `fuse` adds at most 10 µs counts as no slower than the plain one."""
    plain = row.get("results", {}).get("plain")
    return plain and (
        max(plain["ratio"], 1) if plain["seconds"] * (1 / plain["ratio"] - 1) <= 10e-6 else plain["ratio"]
    )


def cost(yardstick):
    return lambda row: (ratio := lead(row, [yardstick])) and 1 / ratio


def cost_beyond_conversion(row):
    """actkit's time, less what `np.asarray` takes for the call's lists, over that of a repeated small call."""
    small = lead(row, ["small"])
    return small and (1 - (lead(row, ["np.asarray"]) or 0)) / small


def value(row):
    return row.get("value")


def targets(cores):
    def cases(suite, *only):
        return suites.select([suite], only, cores=cores)

    def functions(names=(), dtype="float32"):
        return suites.select(["functions"], names, [dtype])

    threads = [case for case in cases("threads") if case.threads > 1]
    underflow = [case for case in cases("inputs") if case.name.endswith("/underflow")]
    special = [case for case in cases("inputs") if case not in underflow]
    short = [case for case in cases("changing") if case.name != "photos"]
    unpadded = cases("images", "batch/stretched", "batch/cropped")  # transformers has no letterbox
    fusing = [case for suite in ("existing", "slim", "one_chain", "jobs", "spectra") for case in cases(suite)]
    odd, startup, memory = cases("arguments", *ARGUMENTS), cases("startup"), cases("memory")
    return [
        *leads("Six core functions, float32, 64K", functions(CORE), 1.3, 0.95),
        *leads("The same, against libraries alone (no numba)", functions(CORE), 1.3, 0.95, against(*LIBRARIES)),
        Target("Every function, float32, 64K, against peers as accurate", functions(), against_as_accurate, 0.95),
        Target("Every function, float32, 64K, fast", functions(), fast_lead, 0.97),
        Target("`silu`, float32, 64K", functions(["silu"]), lead, 2),
        Target("`softplus`, `elu`, `mish`, float32, 64K", functions(["softplus", "elu", "mish"]), lead, 4),
        Target("Twelve functions, float32, 64K", functions(TUNED), lead, 1.15, geometric_mean),
        Target("The same, against peers as accurate", functions(TUNED), against_as_accurate, 0.97),
        *leads("The same, fast", functions(TUNED), 1.5, 0.97, fast_lead),
        *leads("Twelve functions, float16, 64K", functions(TUNED, "float16"), 3.0, 1.1),
        *leads("Twelve functions, float64, 64K", functions(TUNED, "float64"), 1.8, 0.95),
        *leads("Twelve functions, float32, 16M, all cores", cases("large"), 1.8, 1.0),
        *leads("Workloads", cases("workloads"), 1.45, 0.9),
        *leads("Workloads, fast", cases("workloads"), 1.7, 1.0, fast_lead),
        Target("Workloads against plain NumPy", cases("workloads"), against("plain"), 8, geometric_mean),
        *leads("Rows against the faster of torch and JAX", cases("rows"), 2, 1.1, against("torch", "jax")),
        *leads("Rows against any peer", cases("rows"), 1.4, 1.0),
        *leads("Rows against any peer, fast", cases("rows"), 1.5, 1.05, fast_lead),
        *leads("Reductions", cases("reductions"), 2, 1),
        Target("float32 to float8 and back, against ml_dtypes", cases("float8"), against("plain"), 3),
        Target("The same against torch", cases("float8"), against("torch"), 1),
        Target("Resizing to 224² with Pillow's bytes, against Pillow", cases("images", "exact"), against("pillow"), 6),
        Target("The same from 375×500, against any peer", cases("images", "exact/375x500"), lead, 1),
        Target("The same from 1080p with `fast`, against any peer", cases("images", "fast"), lead, 1),
        Target(
            "375×500 without antialiasing, against OpenCV", cases("images", "aliased/375x500"), against("opencv"), 0.9
        ),
        Target("The same from 1080p", cases("images", "aliased/1080p"), against("opencv"), 0.9),
        *leads("Ragged batches of images", cases("images", "batch"), 1.8, 1.2),
        Target("The same against transformers", unpadded, against("transformers"), 8),
        *leads("Ragged batches at sizes not seen before", cases("images", "new_sizes"), 1.8, 1.2),
        Target("Resizing float32 logits, against torch", cases("images", "logits"), against("torch"), 1),
        Target("Images on two threads against one", cases("image_threads"), against("one-thread"), 1.8),
        *leads("Forward and backward against eager torch", cases("training", "backward"), 1.8, 0.9, against("torch")),
        *leads("The same, fast", cases("training", "backward"), 2.1, 0.9, against("torch", figure=fast_lead)),
        Target("Time of both passes on 1,000 elements over torch's", cases("backward"), cost("torch"), 2, max),
        *leads("Existing functions over 200 µs, fused against plain", cases("existing"), 2.5, 0.9, against_slow_plain),
        Target("Any fused call against plain, or within 10 µs", fusing, against_plain_unless_slight, 0.9),
        Target("Time of a fused call with a new shape", cases("slim", "new_shapes"), cost("repeated"), 1.2, max),
        Target("Time of one fused chain over its kernel's", cases("one_chain"), cost("kernel"), 1.3, max),
        Target(
            "Time of a recorded op, or a small fused call, over `np.add`", cases("recording"), cost("np.add"), 6, max
        ),
        Target("A fitted pipeline under `Fused`, on a table", cases("pipelines", "table"), against("plain"), 7),
        Target("The same on one row of an array", cases("pipelines", "row/array"), against("plain"), 100),
        Target("The same on one row of a DataFrame", cases("pipelines", "row/p*"), against("plain"), 5),
        Target("A lone `StandardScaler` under `Fused`", cases("pipelines", "scaler"), against("plain"), 2),
        Target("Where plain NumPy is hard to beat", cases("cliffs"), against("plain"), 0.9),
        Target("A uint8 gamma curve against `cv2.LUT`", cases("cliffs", "gamma"), against("opencv"), 1),
        Target("A fused function's first call, for each pass", cases("first"), value, 100, max, " ms"),
        Target("Time of a 16-element call over `np.exp(x, out=y)`", cases("calls"), cost("np.exp"), 1.5, max),
        Target("Time of a 16-element call over torch's", cases("calls"), cost("torch"), 1, max),
        Target("Time with a new shape or number over a repeated call", short, cost("repeated"), 2, max),
        Target("Changing calls against plain NumPy", cases("changing"), against("plain"), 2, geometric_mean),
        Target("Time with an unusual argument over a small call", odd, cost_beyond_conversion, 5, max),
        Target("Time with three attributes over three arguments", cases("captured"), cost("arguments"), 2, max),
        Target("Compiling for a captured number that keeps changing", cases("compiles"), value, 2, max, " loops"),
        Target("Time on a tensor of 100 over torch's", cases("arguments", "tensor"), cost("torch"), 2, max),
        Target("Time on a container over `np.tanh` of it", cases("containers"), cost("plain"), 1.5, max),
        Target("Time on a one-row table over a round trip", cases("columnar", "one_row"), cost("plain"), 2, max),
        Target("Time on embeddings over their plain array", cases("columnar", "*/whole"), cost("array"), 1.1, max),
        Target("The same in chunks, or with nulls", cases("columnar", "*/chunked", "*/nulls"), cost("array"), 1.1, max),
        Target("Power spectra against NumPy", cases("spectra", "kernel", "fuse/log_power"), against("plain"), 3),
        Target("Eager JAX against `jax.nn`", cases("jax", "eager"), against("jax"), 0.8),
        Target("`jit(grad(...))` against `jax.nn`", cases("jax", "grad"), against("jax"), 0.8),
        Target("torch on the array API path", cases("portable"), lead, 0.5, geometric_mean),
        Target("All cores against one, 1K to 64M", threads, against("one-thread"), 0.97),
        Target("Time of ten times the data", cases("scaling"), cost("tenth"), 10 * (1 + NOISE), max),
        Target("`relu` and `clip` from memory against a copy", cases("bandwidth"), against("copy"), 0.9),
        Target("Masked, huge, NaN, subnormal inputs' time over ordinary", special, cost("ordinary"), 2, max),
        Target("Time of inputs whose `exp` is subnormal over ordinary", underflow, cost("ordinary"), 3, max),
        Target("`import actkit` after NumPy", startup[:1], value, 50, max, " ms"),
        Target("First call once LLVM is loaded", startup[1:], value, 100, max, " ms"),
        Target("Import and five first calls over `import numpy`", cases("fresh", "five_kernels"), value, 1.5, max),
        Target("A cached first call over compiling", cases("fresh", "further_kernel"), value, 1 / 6, max),
        Target("A DataLoader worker's epoch over plain NumPy's", cases("fresh", "loader"), value, 1 / 1.5, max),
        Target("Time to compile a chain of ten times the length", cases("growth", "time"), value, 12, max),
        Target("Memory to compile a chain of ten times the length", cases("growth", "memory"), value, 12, max),
        Target("From Ctrl-C to exit, while a long chain compiles", cases("growth", "interrupt"), value, 1, max, " s"),
        Target("Peak memory of an in-place call on 1 GB", memory[:1], value, 16, max, " MB"),
        Target("Workloads' peak memory beyond the result", memory[1:], value, 16, max, " MB"),
        Target("Resident memory for each live one-line kernel", cases("kernels"), value, 200, max, " KB"),
    ]


def judge(target, results):
    """A target is met only when all of its cases ran, beside all of the peers that the machine has."""
    by_key = {key(row): row for row in results["rows"]}
    rows = [by_key[case] for case in target.cases if case in by_key and target.figure(by_key[case]) is not None]
    if not rows:
        return Verdict(target, None, "", "not run")
    figure = target.summary([target.figure(row) for row in rows])
    reached = figure <= target.limit if target.summary is max else figure >= target.limit
    # A case that ran may still have no figure, as a function that is too fast for `against_slow_plain` has none.
    ran = [by_key.get(case, {}) for case in target.cases]
    exempt = target.figure in (against_slow_plain, against_as_accurate) and all(row.get("results") for row in ran)
    whole = (exempt or len(rows) == len(ran)) and not any(row.get("filtered") for row in rows)
    status = ("met" if reached else "missed") + ("" if whole else " so far (partial run)")
    decisive = target.summary is not geometric_mean and len(rows) > 1
    worst = describe_case(target.summary(rows, key=target.figure), rows) if decisive else ""
    return Verdict(target, figure, worst, status)


def verdicts(results):
    return [judge(target, results) for target in targets(results["machine"]["cores"])]
