"""Predict each kernel's speed on an H100 from its machine code, with no GPU. See `python -m benchmarks.prediction -h`.

A case is called on CuPy arrays in host memory, and its launches are recorded (`launches`) and compiled
(`machine_code`). The middle block of each is interpreted on the real data (`interpreter`), and its stores are checked
against the CPU's result. Its instructions and accesses are counted (`counts`), scaled to the grid, and turned into
times at the peak rates (`h100`). For example, a float32 function moves 8 bytes an element, in which time the GPU can
issue 79 instructions. If it takes 40, it uses 51% of the budget, and its ceiling is 100% of a copy's bandwidth.

The assumptions:

- Only throughput counts. Latency, stalls at barriers, a launch's own time and a grid's idle tail are left out, so a
  ceiling is an upper bound. The target keeps a fifth of the budget spare for them.
- The pipes and memory work at the same time, so a launch takes as long as the slowest. The budget is the time that a
  copy takes to move as many bytes as the inputs and results have. Doubles count only as issued instructions.
- Every block costs as much, for each result, as the middle one. The data is ordinary, so rare paths stay rare.
- L1 takes a clock for each wavefront: a 128-byte line of a global request, a turn of the shared banks, or a shuffle.
- A launch moves each byte that it uses to or from memory once, and nothing stays in L2 for the next launch. Bytes that
  a block reads a second time are moved again only if the blocks that fit on all multiprocessors at once, by their
  threads, registers and shared memory, read more than L2 holds. An array that many blocks read stays in L2.
- Sectors that are only partly used show in the coalescing, and not as traffic, because L2 joins the parts.
- Grids and blocks have one dimension, and shared memory is static.
"""
