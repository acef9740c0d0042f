"""Writes the accuracy page and its picture from the sweep's records and a comparison with the peers."""

from pathlib import Path
from string import Template

import numpy as np
from matplotlib.figure import Figure

from ci.sweep_peers import libraries
from reference import rows, samples
from reference.catalog import BY_NAME, UNARY, ulp_error

TEMPLATE = Path(__file__).with_name("sweep.md.in")
SAMPLE_SIZE = 1_000_000
PICTURED = ("sigmoid", "tanh", "silu", "softplus", "mish", "gelu")
COLOURS = ("#000000", "#009e73", "#d55e00", "#0072b2", "#cc79a7")


def table(header, body):
    lines = [header, ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def fast_cell(record):
    if record is None:
        return "not swept"
    cell = f"{record['share']:.2f}" if record["share"] else "0"
    cell = cell if record["holds"] else f"**{cell}, broken**"
    return cell + f" (1 input in {record['stride']})" * (record["stride"] > 1)


def sweep_row(function, records):
    record, fast = records.get(function.name), fast_cell(records.get(f"{function.name}/fast"))
    if record is None:
        return [f"`{function.name}`", str(function.bound), "not swept", "", fast, function.method]
    worst = f"{record['error']:.2f}" if record["error"] else "0"
    if function.bound.argument:
        worst += f" of {record['allowed']:.1f}"
    if not record["holds"]:
        worst = f"**{worst}, broken**"
    if record["stride"] > 1:
        worst += f" (1 input in {record['stride']})"
    step = f"{record['step']:.3g}" if function.monotone else ""
    return [f"`{function.name}`", str(function.bound), worst, step, fast, function.method]


def is_exact(function, records):
    """Whether it has been swept at both levels with no error, so that its row would say nothing more."""
    default, fast = records.get(function.name), records.get(f"{function.name}/fast")
    return all(each and each["holds"] for each in (default, fast)) and not (default["error"] or fast["share"])


def verdict(records):
    def measured(level):
        found = [records[row.name + level] for row in UNARY if row.name + level in records]
        cpus = ", ".join(sorted({f"`{record['cpu']}`" for record in found}))
        return sum(record["stride"] == 1 for record in found), cpus

    (complete, cpus), (fast_complete, fast_cpus) = measured(""), measured("/fast")
    outside = sum(record.get("outside", 0) for record in records.values())
    return (
        f"Of the {len(UNARY)} unary functions, {complete} were measured on all 2³² inputs at the default level, "
        f"compiled for {cpus}, and {fast_complete} at the fast level, for {fast_cpus}. "
        f"{outside or 'No'} results lay outside a function's range."
    )


@np.errstate(all="ignore")
def errors_of(function, implementation, x):
    return ulp_error(implementation(x), function.reference(x), floor=2.0**-126, absolute=function.bound.absolute)


def common_sample(function):
    small = samples.logarithmic(np.float32, SAMPLE_SIZE // 2, low=-20, high=0)
    x = np.concatenate([samples.uniform(np.float32, SAMPLE_SIZE // 2, (-10, 10)), small])
    return x[np.isfinite(function.reference(x))]


def peer_cell(function, implementation, x):
    if implementation is None:
        return ""
    errors = errors_of(function, implementation, x)
    worst = errors[np.isfinite(errors)].max()
    text = f"{worst:.1f}" if worst < 100 else f"{float(f'{worst:.2g}'):,.0f}" if worst < 1e8 else f"{worst:.0e}"
    wrong_limit = errors_of(function, implementation, np.float32([np.inf, -np.inf, np.nan])).max() > 16
    return text + " ‡" * bool(np.isinf(errors).any()) + " †" * bool(wrong_limit)


def peer_rows(found):
    for function in UNARY:
        implementations = [library.get(function.name) for library in found.values()]
        if any(implementations[1:]):
            x = common_sample(function)
            yield [f"`{function.name}`", *(peer_cell(function, each, x) for each in implementations)]


def draw(found, path):
    bins = 120
    x = np.linspace(-12, 12, bins * 2000, dtype=np.float32)
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for name, panel in zip(PICTURED, panels.flat):
        function = BY_NAME[name]
        for (label, library), colour in zip(found.items(), COLOURS):
            if name in library:
                worst = errors_of(function, library[name], x).reshape(bins, -1).max(axis=1).clip(0.3, 1e8)
                style = {"linewidth": 2, "zorder": 3} if label == "actkit" else {"linewidth": 1.1}
                panel.plot(x.reshape(bins, -1).mean(axis=1), worst, color=colour, label=label, **style)
        panel.axhline(function.bound.ulp, color="grey", linestyle=":", label="actkit's bound")
        panel.set(title=name, yscale="log")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("x")
    figure.supylabel("greatest float32 error near x, in ULP")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=90)


def write(records, folder):
    found = libraries()
    header = ["function", "bound", "worst", "step", "fast", "method"]
    exact = [function for function in UNARY if is_exact(function, records)]
    page = Template(TEMPLATE.read_text("utf-8")).substitute(
        verdict=verdict(records),
        exact=", ".join(f"`{function.name}`" for function in exact),
        sweep=table(header, [sweep_row(function, records) for function in UNARY if function not in exact]),
        rows=rows.bounds_table(),
        typical=rows.TYPICAL_ULP,
        peers=table(["function", *found], peer_rows(found)),
    )
    (folder / "accuracy.md").write_text(page, "utf-8")
    draw(found, folder / "accuracy.png")
