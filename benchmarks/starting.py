"""Whole jobs in fresh processes, with the code cache in its default place under a temporary home folder.

The contestants take turns, and a figure is the median of their ratios. A first round, which is not counted, fills the
cache, as the first run of a script or a first epoch would.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.problem import require_library

ROUNDS = 11
KERNELS = ("gelu", "sigmoid", "relu", "softmax", "layer_norm")
FIRST_CALLS = f"""
import time, numpy, actkit
x = numpy.ones((64, 256), "float32")
{{before}}
for name in {KERNELS}:
    start = time.perf_counter()
    getattr(actkit, name)(x)
    print(time.perf_counter() - start)
"""
# A full collection of Python's would otherwise fall into one of the calls, and not the same one with and without LLVM.
FURTHER_CALLS = FIRST_CALLS.format(before="actkit.negative(x); import gc; gc.collect()")
IMAGES = """
import time, numpy
start = time.perf_counter()
{imports}
importing = time.perf_counter() - start
mean, std = numpy.float32([0.485, 0.456, 0.406]), numpy.float32([0.229, 0.224, 0.225])
image = (numpy.arange(224 * 224 * 3) % 251).astype("uint8").reshape(224, 224, 3)

def prepare(x):
    return {formula}
"""
CHW = "x.transpose(2, 0, 1)"
WITH_ACTKIT = IMAGES.format(
    imports="import actkit", formula=f"actkit.normalize({CHW}, mean=mean, std=std, divisor=255, axis=0, order='C')"
)
PLAIN = IMAGES.format(imports="", formula="((x / 255 - mean) / std).transpose(2, 0, 1).astype('float32')")
CAREFUL = IMAGES.format(
    imports="", formula=f"({CHW}.astype('float32', order='C') / 255 - mean[:, None, None]) / std[:, None, None]"
)
# It prints the time that the worker spends on preparing images, and on importing for that if it was not forked.
EPOCH = """
import torch

class Images:
    def __len__(self):
        return 256

    def __getitem__(self, index):
        start = time.perf_counter()
        return prepare(image), time.perf_counter() - start + importing * (index == 0 and __name__ != "__main__")

if __name__ == "__main__":
    batches = [*torch.utils.data.DataLoader(Images(), 32, num_workers=1, multiprocessing_context="{method}")]
    assert numpy.allclose(batches[-1][0][-1].permute(1, 2, 0), (image / 255 - mean) / std, atol=1e-6)
    print(sum(float(seconds.sum()) for _, seconds in batches))
"""


def five_kernels(run):
    return run(FIRST_CALLS.format(before=""))[:1], run("import numpy")[:1]


def further_kernel(run):
    return run(FURTHER_CALLS)[1:], run(FURTHER_CALLS, cache="off")[1:]


def one_image(run):
    return run(WITH_ACTKIT + "prepare(image)")[:1], run(PLAIN + "prepare(image)")[:1]


def epoch(method, peer, run):
    require_library("torch")
    return [run(program + EPOCH.format(method=method))[1:] for program in (WITH_ACTKIT, peer)]


# Each gives actkit's times and the yardstick's. If there are several, the figure is that of the worst pair.
JOBS = {job.__name__: job for job in (five_kernels, further_kernel, one_image)}
for method in ("fork", "spawn"):
    JOBS[f"loader/{method}"] = partial(epoch, method, PLAIN)
    JOBS[f"careful_loader/{method}"] = partial(epoch, method, CAREFUL)


def run_script(home, program, cache=""):
    """The time of the whole process, and then the times that it prints."""
    (script := Path(home, "job.py")).write_text(program, encoding="utf-8")
    variables = {"HOME": home, "XDG_CACHE_HOME": "", "ACTKIT_CACHE": cache}
    variables |= {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, script], env=os.environ | variables)
    return [time.perf_counter() - start, *map(float, output.split())]


def time_ratio(case):
    rounds = ROUNDS // 2 if "loader" in case.name else ROUNDS  # importing torch takes seconds
    with tempfile.TemporaryDirectory() as home:
        times = [JOBS[case.name](partial(run_script, home)) for _ in range(1 + rounds)][1:]
    ratios = [[ours / theirs for ours, theirs in zip(*each)] for each in times]
    return {"value": round(max(map(statistics.median, zip(*ratios))), 3), "unit": "×"}
