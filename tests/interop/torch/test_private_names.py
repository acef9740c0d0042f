"""Calls stay right on a torch or a pandas that lacks the private names which make them fast."""

import sys

import numpy as np
import pytest

import actkit
from tests.interop.common import run_python

# torch itself needs its names, so they are hidden only while actkit looks for them.
WITHOUT_TORCHS = """
    import sys, types, numpy as np, torch, actkit

    class PublicNames(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith("_") and not name.startswith("__"):
                raise AttributeError(name)
            found = getattr(self.real, name)
            return public(found) if isinstance(found, types.ModuleType) else found

    def public(module):
        made = PublicNames(module.__name__)
        made.real = module
        return made

    real = {name: sys.modules[name] for name in ("torch", "torch.autograd")}
    sys.modules.update({name: public(module) for name, module in real.items()})
    import actkit.interop.torch.internals
    sys.modules.update(real)

    x = torch.tensor([0.0, 20.0], dtype=torch.float64)
    derivative, ones = 1 / torch.cosh(x) ** 2, torch.ones_like(x)
    assert actkit.backend_for(x).name == "array-api"
    assert actkit.relu(x - 1).tolist() == actkit.relu(x - 1, inplace=True).tolist() == [0, 19]
    leaf = x.clone().requires_grad_()
    derivatives = [
        torch.autograd.grad(actkit.tanh(leaf), leaf, ones)[0],
        torch.autograd.functional.jacobian(actkit.tanh, x, vectorize=True).diag(),
        torch.vmap(torch.func.grad(lambda x: actkit.tanh(x)))(x),
        torch.func.jvp(actkit.tanh, (x,), (ones,))[1],
    ]
    for found in derivatives:
        torch.testing.assert_close(found, derivative, rtol=1e-12, atol=0)
"""

WITHOUT_DYNAMOS = """
    import torch._dynamo

    vars(torch._C._dynamo.eval_frame).pop("set_code_exec_strategy", None)
    import actkit

    def call(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = actkit.softmax(x)
        return x

    assert torch.compile(call, backend="eager")(torch.zeros(2)).tolist() == [0.5, 0.5]
    read = {code().co_name for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert "call" in read and "prepare" not in read, read
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [WITHOUT_TORCHS, WITHOUT_DYNAMOS], ids=["eager", "compiled"])
def test_without_torchs(tmp_path, program):
    pytest.importorskip("torch")
    run_python(tmp_path, program, PYTHONWARNINGS="ignore", limit=300)


def test_without_pandas(monkeypatch):
    pd = pytest.importorskip("pandas")
    refused = set()

    def hidden_from_actkit(self, name):
        if name == "_mgr" and (module := sys._getframe(1).f_globals["__name__"]).startswith("actkit"):
            refused.add(module)
            raise AttributeError(name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(pd.DataFrame, "__getattribute__", hidden_from_actkit, raising=False)
    monkeypatch.setattr(pd.DataFrame, "__getattr__", hidden_from_actkit, raising=False)
    table = pd.DataFrame(np.float32([[-1, 2]]))
    sharing = table.copy(deep=False)
    assert actkit.relu(table).to_numpy().tolist() == [[0, 2]]
    assert actkit.relu(table, inplace=True) is table and table.to_numpy().tolist() == [[0, 2]]
    assert sharing.to_numpy().tolist() == [[-1, 2]]
    assert refused == {"actkit.interop.containers.pandas"}
