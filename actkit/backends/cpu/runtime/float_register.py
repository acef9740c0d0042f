"""Read and set the register that holds a thread's rounding and flush modes."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from actkit.backends.cpu.codegen.builder import I32, I64, VOID, Value, Writer
from actkit.backends.cpu.codegen.machine import host
from actkit.backends.cpu.runtime.abi import immortal
from actkit.backends.cpu.runtime.jit import Code

_DEFAULT_MXCSR = 0x1F80  # every exception masked, rounding to nearest, and no flushing
_X86_FLUSH_BITS, _ARM_FLUSH_BIT = 0x8040, 1 << 24  # FTZ and DAZ in the register MXCSR; FZ in FPCR


class Control(NamedTuple):
    get: Callable[[], int]
    set: Callable[[int], None]
    default: int


@cache
def control() -> Control:
    """On a processor other than x86-64 and AArch64, its functions do nothing."""
    immortal(code := Code("float register", _source, host()))
    get = ctypes.PYFUNCTYPE(ctypes.c_int64)(code.address("get"))
    set = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(code.address("set"))
    return Control(get, set, _DEFAULT_MXCSR if host().triple.startswith("x86_64") else 0)


def _source() -> str:
    getter, triple = Writer(), host().triple
    setter, mode, found = Writer(getter.others), Value(I64, "%mode"), _read(getter, triple)
    if triple.startswith("x86_64"):
        setter.store(mode, word := setter.stack_words(1))
        setter.call(VOID, "llvm.x86.sse.ldmxcsr", word)
    elif triple.startswith(("aarch64", "arm64")):
        setter.call(VOID, "llvm.aarch64.set.fpcr", mode)
    return getter.module(getter.function("get", [], found), setter.function("set", [mode]))


def is_flushing(writer: Writer, triple: str) -> Value:
    """Whether the thread's mode turns subnormal numbers into 0. It takes stack space, so keep it out of loops."""
    flags = _X86_FLUSH_BITS if triple.startswith("x86_64") else _ARM_FLUSH_BIT
    return writer.compare("icmp ne", writer.binary("and", _read(writer, triple), flags), 0)


@contextmanager
def keeping_flags(writer: Writer, triple: str, word: Value) -> Iterator[None]:
    """The code that is written meanwhile leaves the flags of floating-point exceptions as they were.

    `word` points to stack space that it may use.
    """
    if triple.startswith("x86_64"):
        writer.call(VOID, "llvm.x86.sse.stmxcsr", word)
        yield
        writer.call(VOID, "llvm.x86.sse.ldmxcsr", word)
    elif triple.startswith(("aarch64", "arm64")):
        flags = writer.call(I64, "llvm.aarch64.get.fpsr")
        yield
        writer.call(VOID, "llvm.aarch64.set.fpsr", flags)
    else:
        yield


def _read(writer: Writer, triple: str) -> Value:
    if triple.startswith("x86_64"):
        writer.call(VOID, "llvm.x86.sse.stmxcsr", word := writer.stack_words(1))
        return writer.cast("zext", writer.load(I32, word), I64)
    if triple.startswith(("aarch64", "arm64")):
        return writer.call(I64, "llvm.aarch64.get.fpcr")
    return Value(I64, "0")
