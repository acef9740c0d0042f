"""What a run prints, and the performance page."""

from pathlib import Path
from string import Template

from benchmarks import tables
from benchmarks.results import fastest, lead
from benchmarks.suites import SUITES
from benchmarks.targets import verdicts

LEGEND = (
    "A peer's figure is its time over actkit's, so above 1 actkit is faster. The lead is the figure of the fastest\n"
    "peer. Round brackets hold the quartiles, square ones the greatest error in ULP."
)
PICTURES = {"throughput.png": "Throughput against size", "speed-and-error.png": "Speed against error"}


def paragraphs(*texts):
    return "\n\n".join(filter(None, texts))


def suite_sections(results, heading):
    sections = []
    for name, suite in SUITES.items():
        if rows := [row for row in results["rows"] if row["suite"] == name]:
            sections += [f"{heading} {suite.about} (`{name}`)", tables.suite_table(rows), tables.mean_leads(rows)]
    return paragraphs(*sections)


def absentees(results):
    names = "; ".join(f"{name} ({reason})" for name, reason in results["absent"].items())
    return names and f"Absent: {names}."


def summary(results):
    """For the terminal. Targets that the run did not touch are left out."""
    judged = [verdict for verdict in verdicts(results) if verdict.value is not None]
    return paragraphs(
        suite_sections(results, "#"),
        tables.skipped_table(results["rows"]),
        judged and tables.verdict_table(judged),
        LEGEND,
        absentees(results),
    )


def losses(results):
    lost = sorted((row for row in results["rows"] if (lead(row) or 1) < 1), key=lead)
    lines = [
        [row["suite"], tables.describe_case(row), fastest(row), tables.spread(row["results"][fastest(row)])]
        for row in lost
    ]
    return tables.table(["suite", "case", "faster peer", "lead"], lines) if lost else "No peer was faster in any case."


def page(results, pictures=()):
    machine = results["machine"]
    return Template((Path(__file__).parent / "performance.md.in").read_text(encoding="utf-8")).substitute(
        machine=f"{machine['cpu']} ({machine['vectors']}, {machine['cores']} cores, {machine['system']})",
        versions=", ".join(f"{name} {version}" for name, version in results["versions"].items()),
        absent=absentees(results),
        targets=tables.verdict_table(verdicts(results)),
        pictures=paragraphs(*(f"![{PICTURES[name]}]({name})" for name in pictures)),
        losses=losses(results),
        legend=LEGEND,
        suites=suite_sections(results, "###"),
        skipped=tables.skipped_table(results["rows"]) or "Every contestant ran every case.",
    )
