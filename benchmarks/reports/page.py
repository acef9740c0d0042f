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
CLEAR_LOSS = 0.95  # nearer to 1, the order of two contestants changes from run to run
# For each line of that table: its name, its suite, and the cases of which it gives the greatest.
COSTS = [
    ("`import actkit`, after NumPy", "startup", ["import"]),
    ("a function's first call, which compiles", "startup", TUNED),
    ("a fused function's first call, for each pass", "first", ["*"]),
    ("a first call from the code cache, relative to one that compiles", "fresh", ["further_kernel"]),
    ("a process that calls five cached kernels, relative to importing NumPy", "fresh", ["five_kernels"]),
    ("a script that normalises one image, relative to plain NumPy", "fresh", ["one_image"]),
    ("a `DataLoader` worker's first 256 images, relative to plain NumPy", "fresh", ["loader"]),
    ("the same, relative to NumPy kept in float32", "fresh", ["careful_loader"]),
    ("compiling a chain, relative to one a tenth as long", "growth", ["time"]),
    ("the wait after Ctrl-C, while compiling", "growth", ["interrupt"]),
    ("peak memory beyond the result", "memory", ["*"]),
    ("memory for each live kernel", "kernels", ["*"]),
]


def kinds_of_work(cores):
    """For each line of the table: its name, its cases, and its rivals. None stands for the fastest peer."""

    def select(*filters):
        return suites.select(*filters, cores=cores)

    def twelve(dtype):
        return select(["functions"], TUNED, [dtype])

    return [
        ("a fitted scikit-learn pipeline, 200,000 × 40", select(["pipelines"], ["table"]), "plain"),
        ("the same on one row", select(["pipelines"], ["row"]), "plain"),
        ("32 images of mixed sizes to a model's input", select(["images"], ["batch", "new_sizes"]), None),
        ("the same", select(["images"], ["*/stretched", "*/cropped"]), "transformers"),
        ("resizing with Pillow's bytes", select(["images"], ["exact"]), "pillow"),
        ("resizing without antialiasing", select(["images"], ["aliased"]), "opencv"),
        ("libraries' whole jobs under `fuse`", select(["jobs"]), "plain"),
        ("libraries' functions under `fuse`", select(["existing"]), "plain"),
        ("one chain under `fuse`", select(["one_chain"]), "kernel"),
        ("twelve functions, 64K float32 elements", twelve("float32"), None),
        *((f"the same in {dtype}", twelve(dtype), None) for dtype in ("float16", "bfloat16", "float64")),
        ("the same on 16M float32 elements, all cores", select(["large"]), None),
        ("every function, 64K float32 elements", select(["functions"], (), ["float32"]), None),
        ("preprocessing and inference chains", select(["workloads"]), None),
        ("the same", select(["workloads"]), "plain"),
        ("softmax, norms and log-mel", select(["rows"]), None),
        ("reductions", select(["reductions"]), None),
        ("small calls with ever new shapes or numbers", select(["changing"]), "plain"),
        ("forward and backward on (256, 4096) tensors", select(["training"], ["backward"]), "torch"),
        ("the same", select(["training"], ["backward"]), "torch.compile"),
        ("the same on 1,000 elements", select(["backward"]), "torch"),
        ("formulas and layouts that suit NumPy", select(["cliffs"]), "plain"),
        ("pandas, xarray and masked arrays", select(["containers"]), "plain"),
        ("a Polars or Arrow table of one row", select(["columnar"], ["one_row"]), "plain"),
        ("float32 to float8, and back", select(["float8"]), None),
        ("power spectra of complex64", select(["spectra"]), "plain"),
        ("JAX arrays", select(["jax"]), "jax"),
        ("tensors on the array API path", select(["portable"]), "torch"),
    ]


def _leads(results, cases, rival, lead=lead):
    """Each case's lead. Empty unless all were run, as a mean of some would mislead."""
    rows = {key(row): row for row in results["rows"]}
    leads = [lead(rows.get(case, {}), [rival] if rival else PEERS) for case in cases]
    return leads if all(leads) else []


def results_table(results, on_avx2=None):
    lines = []
    for name, cases, rival in kinds_of_work(results["machine"]["cores"]):
        cells = []
        for run, figure in ((results, lead), (results, fast_lead), (on_avx2, lead), (on_avx2, fast_lead)):
            leads = _leads(run, cases, rival, figure) if run else ()
            cells.append(f"{tables.number(geometric_mean(leads))}; {tables.number(min(leads))}" if leads else "")
        lines.append([name, rival or "fastest peer", cells[0] or "not run", *cells[1:]])
    return tables.table(["work", "against", "default", "fast", "AVX2", "AVX2, fast"], lines)


def losses_table(results):
    lines = []
    for suite in suites.SUITES:
        raced = [row for row in results["rows"] if row["suite"] == suite and lead(row)]
        if lost := sorted((row for row in raced if lead(row) < CLEAR_LOSS), key=lead):
            worst = f"{tables.describe_case(lost[0], raced)}: {tables.number(lead(lost[0]))} of {fastest(lost[0])}"
            about = suites.SUITES[suite].about.partition(", with ")[0]  # benchmarks/README.md says what is allocated
            lines.append([f"{about} (`{suite}`)", f"{len(lost)} of {len(raced)}", worst])
    header = ["suite", "cases lost", "the worst"]
    return tables.table(header, lines) if lines else "No peer was faster in any case."


def costs_table(results):
    lines = []
    for name, suite, only in COSTS:
        rows = [row for row in results["rows"] if row["suite"] == suite and suites.matches(row["name"], only)]
        if values := [row["value"] for row in rows if "value" in row]:
            lines.append([name, f"{tables.number(max(values))} {rows[0]['unit']}".replace(" ×", "×")])
    calls = [row["results"] for row in results["rows"] if row["suite"] == "calls" and row["results"]]
    if calls:
        lines.append(["a call on 16 elements", tables.duration(max(each["actkit"]["seconds"] for each in calls))])
    return tables.table(["cost", "at most"], lines) if lines else "Not run."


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
        avx2_run=f" The AVX2 columns and the picture of errors are from {_machine(on_avx2)}." if on_avx2 else "",
        absent=absentees(results),
        results=results_table(results, on_avx2),
        costs=costs_table(results),
        pictures=paragraphs(*(f"![{PICTURES[name]}]({name})" for name in pictures)),
        losses=losses_table(results),
    )
