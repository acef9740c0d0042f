"""Branches, calls and barriers. `INSTRUCTIONS` is laid out as in `integers`; `WAITS` says who may go on."""

import numpy as np

from benchmarks.prediction.threads import WORD, any_in_warp, ballot


def _jump(step, taken, target):
    step.threads.next_address = np.where(taken, target, step.threads.next_address)
    return ()


def _chosen(step):
    """Some instructions have a predicate as their first operand, beside the guard."""
    return step.active & step.flag(0) if step.is_flag(0) else step.active


def _lanes_are_missing(step, present, mask):
    return mask & ballot(step.threads.live & ~present) != 0


def _branch(step):
    taken = _chosen(step)
    if step.has("DIV", "CONV"):  # the compiler keeps a slower copy of a shuffle, for a warp that is not together
        mask = step.u32(-2) if len(step.operands) > 1 + step.is_flag(0) else WORD
        taken = taken & (_lanes_are_missing(step, step.active, mask) == step.has("DIV"))
    return _jump(step, taken, step.word(-1))


def _exit(step):
    step.threads.live = step.threads.live & ~_chosen(step)
    return ()


def _join(step):
    """BSSY names the threads that the matching BSYNC will bring together again."""
    step.threads.reconverging[step.operands[0].name] |= step.active
    return ()


def _leave(step):
    step.threads.reconverging[step.operands[-1].name] &= ~_chosen(step)
    return _set_partners(step, WORD)


def _set_partners(step, mask):
    step.threads.partners = np.where(step.active, mask, step.threads.partners)
    return ()


def _barrier(step):
    if step.choose({"SYNC": False, "RED": True}):
        votes = step.flag(-1)[step.active]
        result = step.choose({"OR": votes.any(), "AND": votes.all(), "POPC": votes.sum()})
        step.threads.barrier_result = step.threads.full(int(result))
    return ()


INSTRUCTIONS = {
    "NOP": lambda s: (),
    "YIELD": lambda s: (),
    "DEPBAR": lambda s: (),
    "BRA": _branch,
    "BRX": lambda s: _jump(s, s.active, s.threads.next_address + s.s32(0) + s.s32(1)),
    "CALL": lambda s: _jump(s, _chosen(s), s.word(-1)),  # the caller has put the return address in a register
    "RET": lambda s: _jump(s, _chosen(s), s.word(-2) + s.word(-1)),
    "EXIT": _exit,
    "BSSY": _join,
    "BSYNC": _leave,
    "BREAK": _leave,
    "WARPSYNC": lambda s: _set_partners(s, s.u32(0)) if s.has("EXCLUSIVE", "COLLECTIVE") else (),
    "ENDCOLLECTIVE": lambda s: _set_partners(s, WORD),
    "BAR": _barrier,
    "B2R": lambda s: (s.threads.barrier_result,) * len(s.operands),
}

# Each gives, for the threads that have come to such an instruction, whether they must wait there for others.
WAITS = {
    "BAR": lambda s, present: s.threads.full((s.threads.live & ~present).any()),
    "BSYNC": lambda s, present: any_in_warp(s.threads.reconverging[s.operands[0].name] & s.threads.live & ~present),
    "WARPSYNC": lambda s, present: _lanes_are_missing(s, present, WORD if s.has("ALL") else s.u32(0)),
}
