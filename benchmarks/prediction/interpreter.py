"""Run one block of a launch, instruction by instruction, with all of its threads at once.

Each thread has its own next address. At every step, the threads at the lowest address run, unless they wait at a
barrier. So the two sides of a branch run one after the other, and threads that fell behind catch up with the rest, as
in a GPU's warp. A warp issues an instruction if any of its threads is there, even if the guard is false in all.

To teach it an instruction, add a line to the table in `integers`, `floats`, `warps`, `memory` or `control`.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.prediction import control, floats, integers, memory, sass, warps
from benchmarks.prediction.threads import InterpreterError, Step, Threads, by_warp

INSTRUCTIONS = {
    opcode: compute
    for module in (integers, floats, warps, memory, control)
    for opcode, compute in module.INSTRUCTIONS.items()
}
MOST_STEPS = 1_000_000  # about a minute's work; a misread loop might never end


class Issue(NamedTuple):
    instruction: sass.Instruction
    warps: int  # that issued it
    threads: int  # in which it took effect


class BlockRun(NamedTuple):
    issues: list[Issue]
    accesses: list[memory.Access]


def run_block(launch, block_index, readable, writable):
    """Its stores go to the real memory, within the `writable` ranges."""
    threads = Threads(block_index, launch.block_size, memory.Memory(launch, readable, writable))
    issues = []
    with np.errstate(all="ignore"):
        while threads.live.any():
            if len(issues) == MOST_STEPS:
                raise InterpreterError(f"{launch.name} has not ended after {MOST_STEPS} steps")
            instruction, present = _next_to_run(threads, launch.code.instructions)
            threads.next_address = threads.next_address + present * sass.INSTRUCTION_BYTES
            step = Step(threads, instruction, present)
            issues.append(Issue(instruction, int(by_warp(present).any(axis=1).sum()), np.count_nonzero(step.active)))
            if issues[-1].threads:
                _execute(step, launch.name)
    return BlockRun(issues, threads.memory.accesses)


def _next_to_run(threads, instructions):
    candidates = threads.live
    while candidates.any():
        address = threads.next_address[candidates].min()
        instruction = instructions[address // sass.INSTRUCTION_BYTES]
        ready = present = candidates & (threads.next_address == address)
        if must_wait := control.WAITS.get(instruction.opcode):
            ready = present & ~must_wait(Step(threads, instruction, present), present)
        if ready.any():
            return instruction, ready
        candidates = candidates & ~present
    raise InterpreterError(f"every thread waits, the last of them at {instruction.text}")


def _execute(step, kernel_name):
    instruction = step.instruction
    try:
        # An opcode with U in front does the same, on uniform registers.
        compute = INSTRUCTIONS.get(instruction.opcode) or INSTRUCTIONS.get(instruction.opcode.removeprefix("U"))
        if compute is None:
            raise InterpreterError(f"unknown instruction {instruction.opcode}")
        results = compute(step)
        for at, values in enumerate(results if isinstance(results, tuple) else [results]):
            step.write(at, values)
    except Exception as error:
        raise InterpreterError(f"{error}, at {instruction.address:#x} in {kernel_name}: {instruction.text}") from error
