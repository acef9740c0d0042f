"""The project's speed targets, and how a set of results stands against each."""

import functools
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import suites
from benchmarks.overheads import ARGUMENTS, TENSORS
from benchmarks.reports.results import key, lead
from benchmarks.reports.tables import describe_case
from benchmarks.suites import CORE, TUNED

LIBRARIES = ("numpy", "plain", "torch", "onnxruntime", "jax", "openvino", "litert")
# A median of a few rounds wanders by about this much, so "about ten" allows for it.
NOISE = 0.05


class Target(NamedTuple):
    subject: str
    measure: str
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
    return [
        Target(subject, "geometric mean", cases, figure, mean, geometric_mean),
        Target(subject, "worst", cases, figure, worst),
    ]


def against(*rivals):
    return lambda row: lead(row, rivals)


def against_slow_plain(row):
    """None for a function that takes under 200 µs as it is."""
    plain = row.get("results", {}).get("plain")
    return plain["ratio"] if plain and plain["seconds"] > 200e-6 else None


def cost(yardstick):
    return lambda row: (ratio := lead(row, [yardstick])) and 1 / ratio


def cost_beyond_conversion(row):
    """actkit's time, less what `np.asarray` takes for the call's lists, over that of a repeated small call."""
    small = lead(row, ["small"])
    return small and (1 - (lead(row, ["np.asarray"]) or 0)) / small


def value(row):
    return row.get("value")


def functions(names=(), dtype="float32"):
    return suites.select(["functions"], names, [dtype])


def targets(cores):
    select = functools.partial(suites.select, cores=cores)
    chains, calls, startup, memory = (select([suite]) for suite in ("workloads", "calls", "startup", "memory"))
    threads = [case for case in select(["threads"]) if case.threads > 1]
    underflow = [case for case in select(["inputs"]) if case.name.endswith("/underflow")]
    special = [case for case in select(["inputs"]) if case not in underflow]
    changing, containers, kernels = (select([suite]) for suite in ("changing", "containers", "kernels"))
    captured, compiles = select(["captured"]), select(["compiles"])
    short = [case for case in changing if case.name != "photos"]
    odd, tensors = select(["arguments"], ARGUMENTS), select(["arguments"], TENSORS)
    return [
        *leads("Six core functions, float32, 64K", functions(CORE), 1.3, 0.95),
        *leads("The same, against libraries alone (no numba)", functions(CORE), 1.3, 0.95, against(*LIBRARIES)),
        Target("Every function, float32, 64K", "worst", functions(), lead, 0.95),
        Target("`silu`, float32, 64K", "lead", functions(["silu"]), lead, 2),
        Target("`softplus`, `elu`, `mish`, float32, 64K", "worst", functions(["softplus", "elu", "mish"]), lead, 4),
        *leads("Twelve functions, float32, 64K", functions(TUNED), 2.3, 1.0),
        *leads("Twelve functions, float16, 64K", functions(TUNED, "float16"), 3.0, 1.1),
        *leads("Twelve functions, float64, 64K", functions(TUNED, "float64"), 1.8, 0.95),
        *leads("Twelve functions, float32, 16M, all cores", select(["large"]), 1.8, 1.0),
        *leads("Workloads", chains, 2.0, 0.97),
        Target("Workloads against plain NumPy", "geometric mean", chains, against("plain"), 8, geometric_mean),
        *leads("Rows against the faster of torch and JAX", select(["rows"]), 2, 1.1, against("torch", "jax")),
        Target("Rows against any peer", "worst", select(["rows"]), lead, 1),
        *leads("Reductions", select(["reductions"]), 2, 1),
        *leads(
            "Forward and backward against eager torch", select(["training"], ["backward"]), 1.8, 0.9, against("torch")
        ),
        Target(
            "Time of both passes on 1,000 elements over torch's", "worst", select(["backward"]), cost("torch"), 2, max
        ),
        *leads(
            "Existing functions over 200 µs, fused against plain", select(["existing"]), 2.5, 0.9, against_slow_plain
        ),
        Target(
            "Time of a recorded step, or a small fused call, over `np.add`",
            "worst",
            select(["recording"]),
            cost("np.add"),
            6,
            max,
        ),
        Target("Where plain NumPy is hard to beat", "worst", select(["cliffs"]), against("plain"), 0.9),
        Target("A uint8 gamma curve against `cv2.LUT`", "worst", select(["cliffs"], ["gamma"]), against("opencv"), 1),
        Target("A fused function's first call, for each pass", "worst", select(["first"]), value, 100, max, " ms"),
        Target("Time of a 16-element call over `np.exp(x, out=y)`", "worst", calls, cost("np.exp"), 1.5, max),
        Target("Time of a 16-element call over torch's", "worst", calls, cost("torch"), 1, max),
        Target("Time with a new shape or number over a repeated call", "worst", short, cost("repeated"), 2, max),
        Target("Changing calls against plain NumPy", "geometric mean", changing, against("plain"), 2, geometric_mean),
        Target("Time with an unusual argument over a small call", "worst", odd, cost_beyond_conversion, 5, max),
        Target("Time with three attributes over three arguments", "worst", captured, cost("arguments"), 2, max),
        Target("Compiling for a captured number that keeps changing", "worst", compiles, value, 2, max, " loops"),
        Target("Time on a tensor of 100 over torch's", "worst", tensors, cost("torch"), 2, max),
        Target("Time on a container over `np.tanh` of it", "worst", containers, cost("plain"), 1.5, max),
        Target("Eager JAX against `jax.nn`", "worst", select(["jax"], ["eager"]), against("jax"), 0.8),
        Target("`jit(grad(...))` against `jax.nn`", "worst", select(["jax"], ["grad"]), against("jax"), 0.8),
        Target("torch on the array API path", "geometric mean", select(["portable"]), lead, 0.5, geometric_mean),
        Target("All cores against one, 1K to 64M", "worst", threads, against("one-thread"), 0.97),
        Target("Time of ten times the data", "worst", select(["scaling"]), cost("tenth"), 10 * (1 + NOISE), max),
        Target("`relu` and `clip` from memory against a copy", "worst", select(["bandwidth"]), against("copy"), 0.9),
        Target("Masked, huge, NaN, subnormal inputs' time over ordinary", "worst", special, cost("ordinary"), 2, max),
        Target("Time of inputs whose `exp` is subnormal over ordinary", "worst", underflow, cost("ordinary"), 3, max),
        Target("`import actkit` after NumPy", "median", startup[:1], value, 50, max, " ms"),
        Target("First call once LLVM is loaded", "worst", startup[1:], value, 100, max, " ms"),
        Target("Peak memory of an in-place call on 1 GB", "rise", memory[:1], value, 16, max, " MB"),
        Target("Workloads' peak memory beyond the result", "worst", memory[1:], value, 16, max, " MB"),
        Target("Resident memory for each live one-line kernel", "mean", kernels, value, 200, max, " KB"),
    ]


def judge(target, results):
    """A target is met only when all of its cases ran, beside all of the peers that the machine has."""
    by_key = {key(row): row for row in results["rows"]}
    rows = [by_key[case] for case in target.cases if case in by_key and target.figure(by_key[case]) is not None]
    if not rows:
        return Verdict(target, None, "", "not run")
    figure = target.summary([target.figure(row) for row in rows])
    reached = figure <= target.limit if target.summary is max else figure >= target.limit
    exempt = [
        case for case in target.cases if target.figure is against_slow_plain and by_key.get(case, {}).get("results")
    ]
    whole = max(len(rows), len(exempt)) == len(target.cases) and not any(row.get("filtered") for row in rows)
    status = ("met" if reached else "missed") + ("" if whole else " so far (partial run)")
    decisive = target.summary is not geometric_mean and len(rows) > 1
    return Verdict(
        target, figure, describe_case(target.summary(rows, key=target.figure), rows) if decisive else "", status
    )


def verdicts(results):
    return [judge(target, results) for target in targets(results["machine"]["cores"])]
