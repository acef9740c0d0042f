"""The two pictures: throughput against size, and speed against error."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.names import PEERS
from benchmarks.reports.tables import count
from benchmarks.suites import TUNED

COLOURS = ("#7b1113", "#1f77b4", "#9ecae1", "#ff9f1c", "#2ca02c", "#9467bd", "#8c564b", "#17becf", "#b35806")
COLOURS += ("#e377c2", "#bcbd22")
DRAWN = [name for name in PEERS[: PEERS.index("litert") + 1] if name != "bottleneck"]  # the rest lack these functions
STYLES = {"actkit": {"color": "#d62728", "marker": "o", "linewidth": 2.5, "markersize": 8, "zorder": 3}}
STYLES["fast"] = STYLES["actkit"] | {"markerfacecolor": "white", "markeredgewidth": 2}
STYLES |= {name: {"color": c, "marker": m} for name, c, m in zip(DRAWN, COLOURS, "oss^Dv<>PX*", strict=True)}
STYLES["copy"] = {"color": "grey", "linestyle": "--"}
ERROR_AXIS_END = 1e4


def draw(results, folder, on_avx2=None):
    """Writes the pictures that the results allow, and returns their names."""
    figures = {"throughput.png": throughput(results), "speed-and-error.png": speed_and_error(on_avx2 or results)}
    for name, figure in figures.items():
        if figure:
            entries = {
                label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels())
            }
            figure.legend(entries.values(), entries, loc="outside right center", frameon=False)
            figure.savefig(folder / name, dpi=100)
    return [name for name, figure in figures.items() if figure]


def measured(results, suite):
    rows = (row for row in results["rows"] if row["suite"] == suite and row["results"])
    return [row for row in rows if row["dtype"] == "float32" and row["threads"] == 1]


def rate(row, contestant):
    return row["size"] / row["results"][contestant]["seconds"] / 1e9


def panels(names, columns, width, height, title):
    columns = min(columns, len(names))
    lines = -(-len(names) // columns)
    figure = Figure((width * columns + 2, height * lines + 0.8), layout="constrained")
    figure.suptitle(title)
    figure.supylabel("billion elements a second")
    grid = [figure.add_subplot(lines, columns, place + 1, title=name) for place, name in enumerate(names)]
    for axes in grid:
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.grid(alpha=0.25)
    return figure, dict(zip(names, grid))


def throughput(results):
    rows = sorted(measured(results, "sizes"), key=lambda row: row["size"])
    if not rows:
        return None
    names = list(dict.fromkeys(row["name"] for row in rows))
    figure, grid = panels(names, 2, 4.8, 3.8, f"float32, one thread, {results['machine']['cpu']}")
    figure.supxlabel("elements")
    sizes = sorted({row["size"] for row in rows})
    for name, axes in grid.items():
        for contestant, style in STYLES.items():
            if ran := [row for row in rows if row["name"] == name and contestant in row["results"]]:
                points = [(row["size"], rate(row, contestant)) for row in ran]
                axes.plot(*zip(*points), label=contestant, **({"linewidth": 1.2, "markersize": 4} | style))
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, map(count, sizes))
    return figure


def speed_and_error(results):
    rows = {row["name"]: row for row in measured(results, "functions") if row["name"] in TUNED and row["size"] == 65536}
    if not rows:
        return None
    title = f"float32, 64K elements, one thread, {results['machine']['vectors']}: up and to the left is better"
    figure, grid = panels(list(rows), 4, 2.5, 2.2, title)
    figure.supxlabel("greatest error on ordinary inputs, in ULP")
    rates = [rate(row, contestant) for row in rows.values() for contestant in row["results"]]
    for name, axes in grid.items():
        for contestant, style in STYLES.items():
            if contestant != "copy" and (result := rows[name]["results"].get(contestant)):
                point = min(result["error"], ERROR_AXIS_END), rate(rows[name], contestant)
                axes.plot(*point, label=contestant.replace("fast", "actkit, fast"), linestyle="", **style)
        axes.set_xscale("symlog", linthresh=1)
        axes.set_xlim(-0.3, 3 * ERROR_AXIS_END)
        axes.set_xticks([0, 1, 10, 100, ERROR_AXIS_END], ["0", "1", "10", "100", "≥10⁴"])
        axes.set_ylim(min(rates) / 1.5, max(rates) * 1.5)
    return figure
