"""The performance page: a line for each kind of work, and the worst losses. The JSON file has the rest."""

from pathlib import Path
from statistics import geometric_mean
from string import Template

from benchmarks import suites
from benchmarks.names import PEERS
from benchmarks.reports import absentees, paragraphs, tables
from benchmarks.reports.results import fast_lead, fastest, key, lead
from benchmarks.suites import TUNED

PICTURES = {"throughput.png": "Throughput against size", "speed-and-error.png": "Speed against error"}
LOSSES_NAMED = 3  # for each suite
CLEAR_LOSS = 0.95  # nearer to 1, the order of two contestants changes from run to run


def kinds_of_work(cores):
    """For each line of the table: its name, its cases, and its rivals. None stands for the fastest peer."""

    def select(*filters):
        return suites.select(*filters, cores=cores)

    return [
        *(
            (f"twelve common functions, {dtype}, 64K elements", select(["functions"], TUNED, [dtype]), None)
            for dtype in ("float32", "float16", "bfloat16", "float64")
        ),
        ("the same in float32, 16M elements, all cores", select(["large"]), None),
        ("every function, float32, 64K elements", select(["functions"], (), ["float32"]), None),
        ("preprocessing and inference chains", select(["workloads"]), None),
        ("the same", select(["workloads"]), "plain"),
        ("softmax, norms and log-mel", select(["rows"]), None),
        ("reductions", select(["reductions"]), None),
        ("small calls whose shapes or numbers never repeat", select(["changing"]), "plain"),
        ("other libraries' functions, unchanged, under `fuse`", select(["existing"]), "plain"),
        ("forward and backward on (256, 4096) tensors", select(["training"], ["backward"]), "torch"),
        ("the same", select(["training"], ["backward"]), "torch.compile"),
        ("the same on 1,000 elements", select(["backward"]), "torch"),
        ("formulas and layouts that suit NumPy", select(["cliffs"]), "plain"),
        ("pandas, xarray and masked arrays", select(["containers"]), "plain"),
        ("JAX arrays, eagerly and under `jit(grad(...))`", select(["jax"]), "jax"),
        ("tensors on the array API path", select(["portable"]), "torch"),
    ]


def _leads(results, cases, rival, lead=lead):
    """Each case's lead, by its name. Empty unless all were run, as a mean of some would mislead."""
    rows = {key(row): row for row in results["rows"]}
    leads = {case.name: lead(rows.get(case, {}), [rival] if rival else PEERS) for case in cases}
    return leads if all(leads.values()) else {}


def results_table(results, on_avx2=None):
    lines = []
    for name, cases, rival in kinds_of_work(results["machine"]["cores"]):
        cells = [name, rival or "the fastest peer", "not run", ""]
        if leads := _leads(results, cases, rival):
            worst = min(leads, key=leads.get)
            cells[2:4] = tables.number(geometric_mean(leads.values())), f"{tables.number(leads[worst])} ({worst})"
        for run, figure in ((results, fast_lead), (on_avx2, lead), (on_avx2, fast_lead)):
            leads = _leads(run, cases, rival, figure).values() if run else ()
            cells.append(f"{tables.number(geometric_mean(leads))}; {tables.number(min(leads))}" if leads else "")
        lines.append(cells)
    header = ["work", "against", "mean", "worst", "fast: mean; worst", "AVX2: mean; worst", "AVX2, fast"]
    return tables.table(header, lines)


def losses_table(results):
    lines = []
    for suite in suites.SUITES:
        raced = [row for row in results["rows"] if row["suite"] == suite and lead(row)]
        if lost := sorted((row for row in raced if lead(row) < CLEAR_LOSS), key=lead):
            worst = [
                f"{tables.describe_case(row, raced)}: {tables.number(lead(row))} of {fastest(row)}"
                for row in lost[:LOSSES_NAMED]
            ]
            lines.append([f"`{suite}`", f"{len(lost)} of {len(raced)}", "; ".join(worst)])
    return tables.table(["suite", "cases lost", "the worst"], lines) if lines else "No peer was faster in any case."


def costs_table(results):
    rows = results["rows"]
    figures = {
        "`import actkit`, after NumPy": [row for row in rows if (row["suite"], row["name"]) == ("startup", "import")],
        "a function's first call": [row for row in rows if row["suite"] == "startup" and row["name"] != "import"],
        "a fused function's first call, for each pass": [row for row in rows if row["suite"] == "first"],
        "peak memory beyond the result": [row for row in rows if row["suite"] == "memory"],
        "memory for each live kernel": [row for row in rows if row["suite"] == "kernels"],
    }
    lines = []
    for name, found in figures.items():
        if values := [row["value"] for row in found if "value" in row]:
            lines.append([name, f"{tables.number(max(values))} {found[0]['unit']}"])
    if calls := [row["results"]["actkit"]["seconds"] for row in rows if row["suite"] == "calls" and row["results"]]:
        lines.append(["a call on 16 elements", tables.duration(max(calls))])
    return tables.table(["cost", "at most"], lines) if lines else "Not run."


def _preferring(first, second):
    """The suites of the first run, and any others from the second."""
    own = {row["suite"] for row in first["rows"]}
    return {"rows": [*first["rows"], *(row for row in second["rows"] if row["suite"] not in own)]}


def _machine(results):
    machine = results["machine"]
    held = (
        "" if machine["ACTKIT_CPU"] == "host" else f", [held to {machine['ACTKIT_CPU']}](../benchmarks/README.md#avx2)"
    )
    return f"{machine['cpu']} ({machine['vectors']}, {machine['cores']} cores, {machine['system']}){held}"


def text(results, pictures=(), on_avx2=None):
    return Template((Path(__file__).parent / "performance.md.in").read_text(encoding="utf-8")).substitute(
        machine=_machine(results),
        version=results["versions"].get("actkit", ""),
        avx2_machine=_machine(on_avx2) if on_avx2 else "no machine yet",
        versions=", ".join(f"{name} {version}" for name, version in results["versions"].items()),
        absent=absentees(results),
        results=results_table(results, on_avx2),
        costs=costs_table(results),
        pictures=paragraphs(*(f"![{PICTURES[name]}]({name})" for name in pictures)),
        losses=losses_table(_preferring(on_avx2, results) if on_avx2 else results),
    )
