"""Results as Markdown tables, aligned so that they also read well in a terminal."""

from statistics import geometric_mean

from benchmarks.names import BASELINES, PEERS
from benchmarks.reports.results import fast_lead, fastest, key, lead


def table(header, lines):
    """Columns with nothing in them are left out."""
    columns = [column for column in zip(header, *lines) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    header, *lines = ([cell.ljust(width) for cell, width in zip(line, widths)] for line in zip(*columns))
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["-" * width for width in widths], *lines])


def number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def duration(seconds):
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= pair[1]), ("ns", 1e-9))
    return f"{number(seconds / scale)} {unit}"


def count(size):
    return f"{size >> 20}M" if size % (1 << 20) == 0 else f"{size >> 10}K" if size % (1 << 10) == 0 else str(size)


def error(result):
    ulp = result["error"]
    if ulp is None:
        return ""
    return " [∞]" if ulp >= 1e30 else f" [{ulp:.0e}]" if ulp >= 1e4 else f" [{float(f'{ulp:.2g}'):g}]"


def traits(row):
    size = count(row["size"]) if row["dtype"] else ""
    return [row["dtype"], size, f"{row['threads']} thread{'s' * (row['threads'] > 1)}"]


def shared_traits(rows):
    return [values[0] for values in zip(*map(traits, rows)) if len(set(values)) == 1 and values[0]]


def describe_case(row, rows=()):
    """The case's name, with whatever sets it apart from the other rows."""
    shared = shared_traits(rows)
    return ", ".join([row["name"], *(trait for trait in traits(row) if trait and trait not in shared)])


def spread(result):
    return f"{number(result['ratio'])} ({number(result['low'])}–{number(result['high'])})"


def race_cells(row):
    results, rival = row["results"], fastest(row)
    if not results:
        return {"actkit": "FAILED"}
    ours = results["actkit"]
    cells = {"actkit": duration(ours["seconds"]) + error(ours), "GB/s": number(row["bytes"] / ours["seconds"] / 1e9)}
    cells |= dict.fromkeys(row["skipped"], "–")
    cells |= {name: number(results[name]["ratio"]) + error(results[name]) for name in results if name != "actkit"}
    cells |= {name: spread(results[name]) for name in BASELINES if name in results}
    if "copy" in results:
        cells["copy"] = f"{results['copy']['ratio']:.0%}"
    if rival:
        cells["lead"] = f"{spread(results[rival])} {rival}"
    if fast_lead(row):
        cells["fast lead"] = number(fast_lead(row)) + error(results["fast"])
    return cells


def suite_table(rows):
    columns = ["actkit", "GB/s", *BASELINES, "lead", "fast lead", *PEERS, "figure"]
    lines = []
    for row in rows:
        cells = race_cells(row) if "results" in row else {"figure": f"{row.get('value', '–')} {row.get('unit', '')}"}
        lines.append([describe_case(row, rows), *(cells.get(column, "") for column in columns)])
    header = ["of copy" if column == "copy" else column for column in columns]
    return table([", ".join(shared_traits(rows)) or "case", *header], lines)


def mean_leads(rows):
    """The geometric mean of the lead, for each type."""
    leads = {}
    for row in filter(lead, rows):
        leads.setdefault(row["dtype"], []).append(lead(row))
    means = [f"{number(geometric_mean(ratios))}{dtype and f' in {dtype}'}" for dtype, ratios in leads.items()]
    return f"Geometric mean of the lead: {', '.join(means)}." if means else ""


def skipped_table(rows):
    """Why a contestant has no figure, with the cases of each reason on one line."""
    cases = {}
    for row in rows:
        for name, reason in row.get("skipped", {}).items():
            cases.setdefault((name, reason.replace("|", "/")), []).append(f"{row['name']} {row['dtype']}".strip())
    lines = [
        [name, names[0] + (f" and {len(names) - 1} more" if names[1:] else ""), reason]
        for (name, reason), names in cases.items()
    ]
    return table(["contestant", "case", "why it has no figure"], lines) if lines else ""


def verdict_table(verdicts):
    lines = [
        [
            target.subject,
            "geometric mean" if target.summary is geometric_mean else "worst" if target.cases[1:] else "",
            f"{'≤' if target.summary is max else '≥'} {target.limit:g}{target.unit}",
            "" if value is None else f"{number(value)}{target.unit}{worst and f' ({worst})'}",
            status.replace("missed", "**missed**"),
        ]
        for target, value, worst, status in verdicts
    ]
    return table(["what", "measure", "target", "measured", "status"], lines)


def comparison(before, after):
    """actkit's own figure and its lead, for every case that both results hold."""

    def figure(row):
        return row["results"].get("actkit", {}).get("seconds") if "results" in row else row.get("value")

    def show(row):
        return duration(figure(row)) if "results" in row else f"{figure(row)} {row['unit']}"

    old_rows = {key(row): row for row in before["rows"] if figure(row)}
    pairs = [(old_rows[key(row)], row) for row in after["rows"] if figure(row) and key(row) in old_rows]
    if not pairs:
        return "The two files have no case in common."
    lines = [
        [
            new["suite"],
            describe_case(new),
            show(old),
            show(new),
            number(figure(old) / figure(new)),
            *(number(lead(row)) if lead(row) else "" for row in (old, new)),
        ]
        for old, new in pairs
    ]
    changes = [
        f"{name} differs: {before[part].get(name)} before, {after[part].get(name)} after."
        for part in ("machine", "versions")
        for name in before[part] | after[part]
        if before[part].get(name) != after[part].get(name)
    ]
    gain = geometric_mean(figure(old) / figure(new) for old, new in pairs)
    header = ["suite", "case", "before", "after", "gain", "lead before", "lead after"]
    return "\n".join([table(header, lines), "", f"Geometric mean of the gain: {number(gain)}.", *changes])
