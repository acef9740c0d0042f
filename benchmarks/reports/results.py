"""The JSON file: rows of figures, with the hardware and versions that gave them."""

import json
import os
import platform
from importlib import metadata
from pathlib import Path

from benchmarks.names import CORES, PEERS

PACKAGES = ("actkit", "numpy", "scipy", "llvmlite", "torch", "onnxruntime", "jax", "numexpr", "numba", "opencv")
PACKAGES += ("bottleneck", "scikit", "transformers", "openvino", "ai-edge-litert", "pillow", "cykooz_resizer")
KEY_FIELDS = ("suite", "name", "dtype", "size", "threads")


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    return {
        "cpu": fields.get("model name") or platform.processor() or platform.machine(),
        "vectors": next((level for level in ("avx512f", "avx2", "sse4_2", "asimd") if level in flags), "unknown"),
        "cores": CORES,
        "system": f"{platform.system()} {platform.machine()}",
        "ACTKIT_CPU": os.environ.get("ACTKIT_CPU", "host"),
    }


def describe_versions():
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    wanted = [name for name in sorted(installed) if name in PACKAGES or name.split("-")[0] in PACKAGES]
    return {"python": platform.python_version()} | {name: installed[name] for name in wanted if "telemetry" not in name}


def new(absent):
    return {"machine": describe_machine(), "versions": describe_versions(), "absent": absent, "rows": []}


def key(row):
    return tuple(row[field] for field in KEY_FIELDS)


def update(results, rows):
    """A row replaces its case whole: ratios only mean something among contestants that took turns."""
    results["rows"] = list({key(row): row for row in [*results["rows"], *rows]}.values())


def load(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def save(results, path):
    """One row a line, so that a partial run gives a small diff."""
    head = "".join(f' "{name}": {json.dumps(value)},\n' for name, value in results.items() if name != "rows")
    rows = ",\n".join(f"  {json.dumps(row, allow_nan=False)}" for row in results["rows"])
    Path(path).write_text(f'{{\n{head} "rows": [\n{rows}\n ]\n}}\n', encoding="utf-8")


def fastest(row, among=PEERS):
    """The name of the rival that actkit leads by least, or None."""
    present = [name for name in among if name in row.get("results", {})]
    return min(present, key=lambda name: row["results"][name]["ratio"], default=None)


def lead(row, among=PEERS):
    """How many times faster actkit is than the fastest of those rivals, or None."""
    rival = fastest(row, among)
    return rival and row["results"][rival]["ratio"]


def fast_lead(row, among=PEERS):
    """The same under `precision="fast"`."""
    default, fast = lead(row, among), row.get("results", {}).get("fast")
    return default and fast and default / fast["ratio"]
