"""Count what one block asked of each part of the multiprocessor, and of memory."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from benchmarks.prediction.threads import WARP

SECTOR, LINE = 32, 128  # bytes: the least that L2 moves, and the most that L1 serves at once
BANKS, BANK_BYTES = 32, 4

# FCHK's place is an assumption. The uniform forms of these opcodes have a pipe of their own.
HALF_RATE = {
    *("FSETP", "FSET", "FSEL", "FMNMX", "HSETP2", "HSET2", "HMNMX2", "F2FP", "F2IP", "I2FP", "I2IP"),
    *("ISETP", "SEL", "LOP3", "PLOP3", "SHF", "PRMT", "IADD3", "LEA", "MOV", "IABS", "SGXT", "BMSK"),
    *("VIMNMX", "VIMNMX3", "VIADDMNMX", "P2R", "R2P"),
}
EIGHTH_RATE = {"MUFU", "F2F", "I2F", "F2I", "I2I", "FRND", "POPC", "FLO", "BREV", "FCHK"}


@dataclass
class Counts:
    opcodes: Counter = field(default_factory=Counter)  # issues by warps
    pipes: Counter = field(default_factory=Counter)  # issues by warps; for "L1", wavefronts
    widths: Counter = field(default_factory=Counter)  # accesses by threads, under names such as "global load 128"
    # In global memory, for "loads" and "stores" request by request, and for the "block's loads" taken together:
    used: Counter = field(default_factory=Counter)  # distinct bytes
    touched: Counter = field(default_factory=Counter)  # the bytes of the sectors that those lie in


def count(run):
    counts = Counts()
    for instruction, warps, threads in run.issues:
        counts.opcodes[instruction.opcode] += warps
        counts.pipes["issue"] += warps
        counts.pipes["half-rate"] += warps * (instruction.opcode in HALF_RATE)
        counts.pipes["eighth-rate"] += warps * (instruction.opcode in EIGHTH_RATE)
        counts.pipes["L1"] += warps * (instruction.opcode == "SHFL" and threads > 0)
    for access in run.accesses:
        kind = "store" if access.is_store else "load"
        counts.widths[f"{access.space} {kind} {8 * access.width}"] += len(access.threads)
        counts.pipes["L1"] += _wavefronts(access)
        if access.space == "global":
            counts.used[f"{kind}s"] += len(requested(access)) * access.width
            counts.touched[f"{kind}s"] += len(requested(access, SECTOR)) * SECTOR
    loaded = distinct_bytes(in_global_memory(run, is_store=False))
    counts.used["block's loads"] = len(loaded)
    counts.touched["block's loads"] = len(_distinct(loaded // SECTOR)) * SECTOR
    return counts


def in_global_memory(run, *, is_store):
    return [access for access in run.accesses if access.space == "global" and access.is_store == is_store]


def distinct_bytes(accesses):
    """The address of every byte that they reach, in order."""
    spans = [(access.addresses[:, None] + np.arange(access.width)).ravel() for access in accesses]
    return _distinct(np.concatenate([np.empty(0, np.int64), *spans]))


def requested(access, unit=1):
    """The units of memory that each warp asks for. One that several of a warp's threads want is there once."""
    return _distinct(access.addresses // unit * WARP + access.threads // WARP) // WARP  # a block has at most 32 warps


def _distinct(values):
    ordered = np.sort(values)  # several times faster than np.unique, which hashes
    return ordered[np.diff(ordered, prepend=-1) != 0]


def _wavefronts(access):
    if access.space == "global":
        return len(requested(access, LINE))
    if access.space == "local":  # the threads' stacks are interleaved word by word
        return len(requested(access, BANK_BYTES)) * max(access.width // BANK_BYTES, 1)
    # Shared memory serves 128 bytes' worth of threads together, in as many turns as one bank has words to give.
    # A wide access is aligned, so its first word conflicts whenever the others do.
    groups = access.threads // min(WARP, LINE // access.width)
    group_count = groups.max() + 1
    words, groups = np.divmod(_distinct(access.addresses // BANK_BYTES * group_count + groups), group_count)
    demands = np.bincount(groups * BANKS + words % BANKS, minlength=group_count * BANKS)
    return int(demands.reshape(-1, BANKS).max(axis=1).sum())
