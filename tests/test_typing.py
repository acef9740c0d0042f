import re
import subprocess
import sys

import pytest

from tests.interop.common import ROOT, environment

USER_CODE = """\
from typing import Any
import numpy as np
import actkit

x = np.ones(3)

@actkit.kernel
def window(ct: Any, /, lo: float, hi: float = 1.0) -> Any:
    return (ct - lo) / (hi - lo)

@actkit.kernel(static=["times"])
def repeat(x: Any, times: int) -> Any:
    return x * times

class Mine:
    name = "mine"
    def run(self, call: actkit.Call) -> Any:
        return call.evaluate(np) if call.shape else NotImplemented

actkit.gelu(x, approximate="tanh", out=x)
actkit.clamp(x, 0, max=x, inplace=True)
actkit.normalize(x, mean=[1, 2, 3], std=2, dtype=np.float16, order="F", precision="bfloat16")
window(x, 0, hi=2)
window(x, 0, out=x)
repeat(x, times=2, dtype="uint8")
text: str = actkit.relu.explain(x) + window.__name__ + actkit.backend_for(x).name
actkit.register_backend(np, Mine())
with actkit.use_backend("array-api"):
    actkit.set_num_threads(actkit.get_num_threads())
if (operator := actkit.onnx.lookup("Relu", opset=14)) is not None:
    operator(x, inplace=True)

@actkit.fuse
def scaled(x: Any, by: float = 2) -> int:
    return len(x * by)

length: int = scaled(x, by=3) + len(scaled.explain(x))

scaled(x, by="two")  # wrong
actkit.gelu(x, approximate="erf")  # wrong
actkit.gelu(x, "tanh")  # wrong
actkit.relu(x, implace=True)  # wrong
actkit.relu(x, inplace="yes")  # wrong
actkit.relu(x, order="A")  # wrong
actkit.relu(x, precision="float8")  # wrong
actkit.add(x)  # wrong
actkit.normalize(x, mean=0)  # wrong
actkit.softmax(x, axis="last")  # wrong
actkit.gleu(x)  # wrong
window(x)  # wrong
window(x, "low")  # wrong
repeat(x, 2, thrice=True)  # wrong
actkit.onnx.lookup("Relu")(x)  # wrong
actkit.register_backend(np, object())  # wrong
actkit.set_num_threads("2")  # wrong
"""


@pytest.mark.slow
def test_mypy_passes_the_good_calls_and_finds_the_bad(tmp_path):
    pytest.importorskip("mypy")
    assert (ROOT / "actkit/py.typed").exists()
    (tmp_path / "user.py").write_text(USER_CODE)
    command = [sys.executable, "-m", "mypy", "--strict", f"--config-file={ROOT}/pyproject.toml", "user.py"]
    command += ["--follow-imports=silent", f"--cache-dir={ROOT}/.mypy_cache/user"]
    report = subprocess.run(command, cwd=tmp_path, env=environment(MYPYPATH=ROOT), capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"^user\.py:(\d+): error", report.stdout, re.MULTILINE)}
    wrong = {number for number, line in enumerate(USER_CODE.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, report.stdout + report.stderr
