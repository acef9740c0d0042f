"""User kernels that several libraries' tests share, and a way to run a program in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import actkit

ROOT = Path(__file__).parents[2]


@actkit.kernel
def both(x):
    return x * 2, x > 0


@actkit.kernel
def centred(x):
    return x - x.mean(axis=None)


@actkit.kernel
def summary(x):
    """Of a matrix: a result with its columns, one with its rows, one with neither and one with both."""
    return x.sum(axis=0), x.argmax(axis=1), x.max(axis=None), x - x.min(axis=0)


def softmax(x, axis=-1):
    e = np.exp(np.asarray(x, np.float64))
    return e / e.sum(axis, keepdims=True)


def environment(**changes):
    """This process's, less what sets the number of threads."""
    kept = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return kept | {name: str(value) for name, value in changes.items()}


def run_python(folder, source, *args, limit=120, **variables):
    """Run `source` as a script, and give its output. It must end cleanly and quietly within `limit` seconds."""
    script = folder / "program.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, "-X", "faulthandler", str(script), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(**variables), start_new_session=True, **pipes) as child:
        try:
            output, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGABRT)  # with its own children; each prints where it hung
            raise AssertionError(f"not done in {limit} s:\n{child.communicate()[1]}") from None
    assert (child.returncode, errors) == (0, ""), errors
    return output.strip()
