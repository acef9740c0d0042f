"""How many lanes a loop's vectors have, and how many of them one iteration works on.

Unrolling hides each instruction's latency behind independent work. The factors here were the fastest of those timed.
"""

from collections import Counter
from collections.abc import Container

from actkit.backends.cpu.codegen.machine import Machine
from actkit.ir import ops, types
from actkit.ir.node import Node
from actkit.ir.program import Program
from actkit.schedule.row_passes import costs_per_element

UNROLL, LIGHT_UNROLL = 4, 8
# A costlier formula has independent work of its own, and would compile slowly: it is unrolled twice, or not at all.
MOST_COST_FOR_FULL_UNROLL, _MOST_COST_FOR_ANY_UNROLL = 128, 512
# How many simple instructions fit in the time of a load and a store from the second-level cache, or of a division.
_MOST_LIGHT_OPS, _MOST_LIGHT_OPS_WITH_DIVISION = 4, 7
_LIGHT_REGISTER_BYTES = 32


def is_light(program: Program, machine: Machine) -> bool:
    """Whether the cache or the divider sets the pace. Wider registers help neither, and may lower Intel's clock."""
    if machine.is_zen4_or_later:  # its cache keeps up with its widest registers
        return False
    if any(node.type.bits < 32 for node in (*program.inputs, *program.outputs)):
        return False
    work = [node for node in program.nodes if any(arg.op is not ops.constant for arg in node.args)]
    dividing = [node for node in work if node.op is ops.divide or (node.op is ops.sqrt and node.type is types.float32)]
    if dividing and machine.divides_quickly:
        return False
    most = _MOST_LIGHT_OPS_WITH_DIVISION if dividing else _MOST_LIGHT_OPS
    return all(node in dividing or node.op.cost == 1 for node in work) and len(work) <= most


def is_narrow_sum(node: Node) -> bool:
    """Whether it sums bools or integers of up to 16 bits in 64. A block of those is added up in 32."""
    if node.op is not ops.sum or node.type.is_float or node.type.bits < 64:
        return False
    (term,) = node.args
    if term.op is ops.where:  # a bool, once it is lowered
        return all(side.op is ops.constant and side.value in (0, 1) for side in term.args[1:])
    return term.op in (ops.astype, ops.convert) and term.args[0].type.bits <= 16 and not term.args[0].type.is_float


def lanes_for(program: Program, machine: Machine, *, light: bool = False) -> int:
    """A register's worth of the type that most of the arithmetic is in. Wider values take several registers."""
    costs = Counter[int]()
    for node in program.nodes:
        if node.args and node.op not in (ops.astype, ops.convert) and node.args[-1].type is not types.bool_:
            costs[32 if is_narrow_sum(node) else node.args[-1].type.bits] += node.op.cost
    register = min(machine.register_bytes, _LIGHT_REGISTER_BYTES) if light else machine.register_bytes
    return register * 8 // max(sorted(costs), key=costs.__getitem__, default=32)


def vectors_per_iteration(program: Program, invariant: Container[Node], gathers: bool) -> int:
    """Gathering takes instructions for each lane, so four copies of it compile slowly and run no faster than two."""
    costs = costs_per_element(program, invariant)
    if (total := sum(costs.values())) > _MOST_COST_FOR_ANY_UNROLL:
        return 1
    # Four copies of a power with two varying operands do not fit in the registers beside its tables.
    powers = (node for node in costs if node.op is ops.pow and node.type is types.float32)
    spills = any(all(arg.op is not ops.constant and arg not in invariant for arg in node.args) for node in powers)
    return UNROLL // 2 if total > MOST_COST_FOR_FULL_UNROLL or gathers or spills else UNROLL
