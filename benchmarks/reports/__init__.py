"""What a run prints: every figure, and how they stand against the targets."""

from benchmarks.reports import tables
from benchmarks.reports.targets import verdicts
from benchmarks.suites import SUITES

LEGEND = (
    "A peer's figure is its time over actkit's, so above 1 actkit is faster. The lead is the figure of the fastest\n"
    "peer. Round brackets hold the quartiles, square ones the greatest error in ULP."
)


def paragraphs(*texts):
    return "\n\n".join(filter(None, texts))


def suite_sections(results):
    sections = []
    for name, suite in SUITES.items():
        if rows := [row for row in results["rows"] if row["suite"] == name]:
            sections += [f"# {suite.about} (`{name}`)", tables.suite_table(rows), tables.mean_leads(rows)]
    return paragraphs(*sections)


def absentees(results):
    names = "; ".join(f"{name} ({reason})" for name, reason in results["absent"].items())
    return names and f"Absent: {names}."


def summary(results):
    """Targets that the run did not touch are left out."""
    judged = [verdict for verdict in verdicts(results) if verdict.value is not None]
    return paragraphs(
        suite_sections(results),
        tables.skipped_table(results["rows"]),
        judged and tables.verdict_table(judged),
        LEGEND,
        absentees(results),
    )
