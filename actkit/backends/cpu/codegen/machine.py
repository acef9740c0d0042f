"""The processor that code is compiled for: the host, or the level that ACTKIT_CPU names."""

import os
import sys
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import llvmlite
import numpy as np

from actkit.ir import ops, types
from actkit.ir.node import Op
from actkit.lower.target import Target
from actkit.support import code_cache
from actkit.support.imports import late_import

CACHE_LINE_BYTES = 64

_V2 = ("sse2", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
LEVELS = {"x86-64": ("sse2",), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
_IDENTIFYING = (b"vendor_id", b"cpu family", b"model", b"stepping", b"flags")  # in /proc/cpuinfo


class Prefetch(IntEnum):
    """How much help a processor's own prefetcher needs. Each value is the furthest to ask ahead, in bytes."""

    NEAR = 256  # From Zen 4 on, asking further ahead along one row costs a loop up to a third of its speed.
    SPARING = 1024  # Up to Zen 3, a cheap loop gains only on the pages that it writes, or if it reads several rows.
    FAR = 4096  # Intel's stops at the end of a page; 1,024 and 16,384 were slower in long rows.


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM takes them
    register_bytes: int
    target: Target

    @property
    def processor(self) -> tuple[str, str, str]:
        """All that LLVM is told of it. The other fields follow from these."""
        return self.triple, self.cpu, self.features

    @property
    def streams(self) -> bool:
        """Whether stores past the cache pay. They gain a third on AMD's Zen 3, and lose a sixth on Intel's Skylake."""
        return self.cpu.startswith("znver")

    @property
    def is_zen4_or_later(self) -> bool:
        return self.cpu.startswith("znver") and self.register_bytes == 64

    @property
    def prefetch(self) -> Prefetch:
        if not self.cpu.startswith("znver"):
            return Prefetch.FAR
        return Prefetch.NEAR if self.is_zen4_or_later else Prefetch.SPARING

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
    native |= {ops.round_to_byte, ops.unless_zero} if "avx2" in present and not avx512 else set()
    target = Target(frozenset(native), halves=frozenset([types.float16] if arm or "f16c" in present else []))
    return Machine(triple, cpu, features, 64 if avx512 else 32 if "avx2" in present else 16, target)


@cache
def host() -> Machine:
    triple, cpu, features = detected()
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if not (level := os.environ.get("ACTKIT_CPU")):
        # AMD's SSE4a has no AVX encoding, and among AVX instructions each of its shuffles takes tens of cycles.
        return describe(triple, cpu, present, features.replace("+sse4a", "-sse4a"))
    runnable = [name for name, needs in LEVELS.items() if triple.startswith("x86_64") and present.issuperset(needs)]
    if level not in runnable:
        raise ValueError(
            f"ACTKIT_CPU is {level!r}, which this processor cannot run; unset it or choose from {runnable}"
        )
    return describe(triple, level, set(LEVELS[level]))


@cache
def detected() -> list[str]:
    """LLVM's triple, name and features for this processor. They are cached where that spares loading LLVM at all."""
    key = _identity()
    if not key or not (found := code_cache.load(key)):
        found = " ".join(late_import("actkit.backends.cpu.runtime.compiler").host()).encode()
        if key:
            code_cache.store(key, found)
    return found.decode().split(" ")


def _identity() -> str | None:
    """What tells this processor from every other x86-64 one, on Linux. Elsewhere it is None."""
    try:
        with open("/proc/cpuinfo", "rb") as file:
            lines = [line.partition(b":") for line in iter(lambda: file.readline().strip(), b"")]
    except OSError:
        return None
    facts = [value for name, _, value in lines if name.strip() in _IDENTIFYING]
    # An emulator such as Valgrind shows the real processor's file, but NumPy has asked the emulated one.
    extensions = np.show_config("dicts").get("SIMD Extensions")
    is_x86 = len(facts) == len(_IDENTIFYING) and sys.platform == "linux" and os.uname().machine == "x86_64"
    return f"{facts} {extensions} {llvmlite.__version__} {llvmlite.__file__!a}" if is_x86 else None
