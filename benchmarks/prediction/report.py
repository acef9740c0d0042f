"""Print predictions: a line for each case, the target, and one case's trace."""

from collections import Counter

MOST_BUDGET = 0.8
MOST_TOUCHED = 1.1  # a row's one result, or its ragged ends, may waste a little

# Each is judged as it is printed, in whole percents.
TARGETS = {
    "one launch": lambda p: p.launches == 1,
    "coalesced accesses": lambda p: round(p.coalescing["all"], 2) <= MOST_TOUCHED,
    "no spills": lambda p: p.local_bytes == 0,
    "a ceiling of 100%": lambda p: round(p.ceiling, 2) == 1,
    f"at most {MOST_BUDGET:.0%} of the budget": lambda p: round(p.budget_used, 2) <= MOST_BUDGET,
}

HEADING = (
    f"{'':51}{'instructions an element':>23}{'':26}{'sectors touched over used':>28}\n"
    f"{'':30}launches  regs spills    all   half eighth  budget by          "
    "traffic  loads  block stores    all  ceiling"
)


def misses(prediction):
    return [name for name, holds in TARGETS.items() if not holds(prediction)]


def line(name, p):
    instructions = "".join(f"{p.per_element[pipe]:7.1f}" for pipe in ("issue", "half-rate", "eighth-rate"))
    coalescing = "".join(f"{ratio:7.2f}" for ratio in p.coalescing.values())
    return (
        f"{name:<30}{p.launches:8}{p.registers:6}{p.local_bytes:7}{instructions}{p.budget_used:8.0%} "
        f"{p.busiest_pipe:<11}{p.traffic:8.2f}{coalescing}{p.ceiling:9.0%}{' *' if misses(p) else ''}"
    )


def targets(predictions, failures):
    """`predictions` are by the case's name; `failures` are the names of the cases that gave none."""
    meeting = sum(not misses(prediction) for prediction in predictions.values())
    total = len(predictions) + len(failures)
    yield f"\nThe target is {'met' if meeting == total else 'MISSED'}: {meeting} of {total} cases meet all of it."
    for target, holds in TARGETS.items():
        missing = [name for name, prediction in predictions.items() if not holds(prediction)]
        yield f"  MISSED  {target}: {', '.join(missing)}" if missing else f"  met     {target}"
    if failures:
        yield f"  FAILED  {', '.join(failures)}"


def trace(prediction):
    for launch, run in prediction.runs:
        code = launch.code
        yield f"\n{launch.name}: {launch.blocks} blocks of {launch.block_size}, {code.shared_bytes} shared bytes"
        yield "address warps threads"
        opcodes = Counter()
        for instruction, warps, threads in run.issues:
            opcodes[instruction.opcode] += warps
            yield f"{instruction.address:7x}{warps:6}{threads:8}  {instruction.text}"
        yield "\nopcode       issues by the block's warps"
        for opcode, issues in opcodes.most_common():
            yield f"{opcode:<12}{issues:7}{issues / opcodes.total():7.1%}"
    yield "\nBudget used: " + ", ".join(f"{pipe} {share:.0%}" for pipe, share in prediction.budgets.items())
    yield f"L1 wavefronts an element: {prediction.per_element['L1']:.3f}"
    yield "Accesses an element, by bits: " + ", ".join(f"{name}: {n:.3g}" for name, n in prediction.accesses.items())
