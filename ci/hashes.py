"""Print a hash of the LLVM IR and CUDA C that actkit generates for each of some 700 calls, in half a minute.

The generated code is the same in every process, so equal output before and after a change proves that the change left
the loops alone:

    .venv/bin/python -m ci.hashes > before.txt

Set ACTKIT_CPU for another processor's code. With `--keep FOLDER` the code is written there too, to show what differs.
"""

import argparse
import hashlib
import os
from functools import partial
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

import actkit
from actkit.ir import verify
from benchmarks import gpu_cases
from benchmarks.fused import WRAPPED
from benchmarks.workloads import WORKLOADS
from reference.catalog import FUNCTIONS
from tests.backends import cuda

ON_INTEGERS = {"sum": lambda x: x + x // 3, "ratio": lambda x: (x - 3) % 7 / 5, "total": lambda x: x.sum(0) << 1}


def cpu_calls():
    for function in FUNCTIONS:
        for dtype in ("float16", "float32", "float64"):
            operands = [np.ones(4096, dtype)] * function.arity
            yield f"{function.name}/{dtype}", partial(function.kernel, *operands, **function.keywords)
        if not function.boolean:
            backward = actkit.vjp(function.kernel)
            yield f"vjp/{function.name}", partial(backward, operands[0], *operands, **function.keywords)
    for name, formula in ON_INTEGERS.items():
        for dtype in ("uint8", "int16", "int64", "uint64"):
            yield f"{name}/{dtype}", partial(actkit.kernel(formula), np.ones((64, 64), dtype))
    for name, workload in WORKLOADS.items():
        yield name, workload.build().enter_actkit().call
    for name, build in WRAPPED.items():
        yield name, build().enter_actkit().call


def cpu_code():
    """A loop that an earlier call compiled is not printed again."""
    parse, texts = llvm.parse_assembly, []
    llvm.parse_assembly = lambda text, context: texts.append(text) or parse(text, context)
    for name, call in cpu_calls():
        call()
        yield f"cpu/{name}", "\n".join(texts)
        texts.clear()


def cuda_code():
    """The kernels are caught on their way to CuPy, so none is compiled."""
    cupy, texts = cuda.load(), []
    from actkit.backends.cuda.runtime import kernels

    kernels.start = lambda _, kernel, *__: texts.append(kernel.text)
    for name, case in gpu_cases.BY_NAME.items():
        if case.kind not in ("fuse", "resize"):
            case.call(*(cupy.empty(each.shape(1 << 20), each.dtype or case.dtype) for each in case.inputs))
            yield f"cuda/{name}", "\n".join(texts)
            texts.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    folder = parser.parse_args().keep
    os.environ["ACTKIT_CACHE"] = "off"
    cuda.prepare()
    actkit.set_num_threads(1)
    verify.enabled = True
    for generated in (cpu_code, cuda_code):
        for name, text in generated():
            print(hashlib.sha256(text.encode()).hexdigest()[:16], name)
            if folder:
                folder.mkdir(exist_ok=True)
                (folder / name.replace("/", "-")).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
