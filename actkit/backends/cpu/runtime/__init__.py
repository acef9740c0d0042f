"""Load the compiled loops, record how a call runs them, and replay that on one thread or several.

jit, elf                    machine code from the disk cache or the compiler, and linking it
compiler, shield            every call into LLVM, on a thread that cannot be interrupted
assembler, interpreter      a launch trace as a table, and the compiled code that replays it
arrays, running             how a trace reads and makes arrays, and how it runs a loop
job, pool                   the tiles of one loop, and the threads that share them
abi, float_register         what compiled code knows of CPython and NumPy; a thread's rounding and flush modes
"""
