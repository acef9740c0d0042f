"""The processor that code is compiled for: the host, or the level that ACTKIT_CPU names."""

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from actkit.backends.cpu.runtime.shield import shielded
from actkit.ir import ops, types
from actkit.ir.node import Op
from actkit.lower.target import Target

CACHE_LINE_BYTES = 64

_V2 = ("sse2", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
LEVELS = {"x86-64": ("sse2",), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM takes them
    register_bytes: int
    target: Target

    @property
    def streams(self) -> bool:
        """Whether stores past the cache pay. They gain a third on AMD's Zen 3, and lose a sixth on Intel's Skylake."""
        return self.cpu.startswith("znver")

    @property
    def prefetches_well(self) -> bool:
        """Whether its own prefetcher needs little help. On Zen 4, asking far ahead costs up to a third of the speed."""
        return self.cpu.startswith("znver")

    @property
    def divides_quickly(self) -> bool:
        """Zen's divider takes about as long as three multiplications. Intel's takes over twenty."""
        return self.cpu.startswith("znver")


def describe(triple: str, cpu: str, present: set[str], features: str = "") -> Machine:
    arm, avx512 = triple.startswith(("aarch64", "arm64")), present.issuperset(_V4)
    native: set[Op] = {ops.by_size, ops.is_flushing, ops.unsigned_divide, ops.look_up_byte}
    native |= {ops.floor, ops.ceil, ops.trunc, ops.round} if arm or "sse4.1" in present else set()
    native |= {ops.fma} if arm or "fma" in present else set()
    native |= {ops.scale, ops.exponent, ops.mantissa, ops.mantissa_from_one, ops.permute} if avx512 else set()
    native |= {ops.normal_to_bfloat16, ops.is_subnormal} if avx512 and "avx512bf16" in present else set()
    target = Target(frozenset(native), halves=frozenset([types.float16] if arm or "f16c" in present else []))
    return Machine(triple, cpu, features, 64 if avx512 else 32 if "avx2" in present else 16, target)


@cache
@shielded
def host() -> Machine:
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    present = {name for name, has in features.items() if has}
    if not (level := os.environ.get("ACTKIT_CPU")):
        return describe(triple, cpu, present, features.flatten())
    runnable = [name for name, needs in LEVELS.items() if triple.startswith("x86_64") and present.issuperset(needs)]
    if level not in runnable:
        raise ValueError(
            f"ACTKIT_CPU is {level!r}, which this processor cannot run; unset it or choose from {runnable}"
        )
    return describe(triple, level, set(LEVELS[level]))
