"""What the instructions that exchange values in a warp compute. The table is laid out as in `integers`."""

import numpy as np

from benchmarks.prediction.threads import WARP, WORD, ballot, by_warp

_REDUCTIONS = {
    "SUM": np.add,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


def _shuffle(step):
    """`whether the source lane exists, result, value, lane or distance, limits`, as PTX defines `shfl.sync`."""
    lane, given, limits = step.threads.lane, step.word(3) % WARP, step.word(4)
    segment = limits >> 8 & 31  # the bits of a lane's number that a shuffle of a narrower width keeps
    limit = lane & segment | limits & 31 & ~segment
    source = step.choose(
        {"BFLY": lane ^ given, "DOWN": lane + given, "UP": lane - given, "IDX": lane & segment | given & ~segment}
    )
    exists = source >= limit if step.has("UP") else source <= limit
    return exists, step.word(2)[step.threads.index + np.where(exists, source - lane, 0)]


def _vote(step):
    """`[ballot], result, predicate`"""
    voters = ballot(step.active) & step.threads.partners
    ayes = ballot(step.flag(-1)) & voters
    result = step.choose({"ANY": ayes != 0, "ALL": ayes == voters, "EQ": (ayes == 0) | (ayes == voters)})
    return result if step.is_flag(0) else (ayes, result)


def _match(step):
    step.require(step.has("ANY"))
    values = by_warp(step.word(1))
    same = (values[:, :, None] == values[:, None, :]) & by_warp(step.active)[:, None, :]
    return (same << np.arange(WARP)).sum(axis=2).ravel()


def _reduce(step):
    values = step.s32(1) if step.has("S32") else step.word(1)
    operation = step.choose(_REDUCTIONS) if step.modifiers else np.bitwise_and
    neutral = step.choose({"MIN": WORD, "MAX": -WORD}, operation.identity)
    return operation.reduce(by_warp(np.where(step.active, values, neutral)), axis=1).repeat(WARP)


INSTRUCTIONS = {
    "SHFL": _shuffle,
    "VOTE": _vote,
    "VOTEU": _vote,
    "MATCH": _match,
    "REDUX": _reduce,
}
