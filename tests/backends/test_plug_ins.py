import pickle
import subprocess
import sys
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import actkit
from actkit.backends import registry
from tests.interop.common import both, centred, run_python, summary

strict = pytest.importorskip("array_api_strict")

X = np.float32([[-1, 2, 3], [4, -5, 6]])


@pytest.fixture(autouse=True)
def _forget_registrations():
    actkit.backend_for(X)
    before = registry._registered[:]
    yield
    registry._registered[:] = before
    registry._chosen.clear()
    registry.generation.value += 1


def spy(namespace, name="spy", result=lambda call: NotImplemented):
    calls = []
    actkit.register_backend(namespace, SimpleNamespace(name=name, run=lambda call: calls.append(call) or result(call)))
    return calls


def test_the_latest_takes_over_a_namespace_even_after_earlier_calls():
    actkit.relu(X), actkit.relu(X)
    first, second = spy(np, "first"), spy("numpy", "second")
    assert actkit.relu(X).tolist() == actkit.relu(X).tolist() == [[0, 2, 3], [4, 0, 6]]
    assert (len(first), len(second), actkit.backend_for(X).name) == (0, 2, "second")
    assert "backend: second" in actkit.relu.explain(X)
    assert actkit.backend_for(strict.ones(1)).name == "array-api"
    for name in ("first", "numpy"):
        with actkit.use_backend(name):
            assert actkit.backend_for(X).name == name and actkit.relu(X).min() == 0
    assert (len(first), len(second)) == (1, 2)


def test_a_forced_backend_holds_in_its_block_and_thread_only():
    seen = []
    with pytest.raises(KeyError), actkit.use_backend("array-api"):
        thread = threading.Thread(target=lambda: seen.append(actkit.backend_for(X).name))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [actkit.backend_for(X).name] == ["numpy"]


def test_what_a_call_offers():
    calls, out = spy(np), np.empty((2, 3), np.float16)
    actkit.normalize(X, mean=[1, 2], std=2, axis=0, out=out)
    both(X), actkit.softmax(X, 0), centred(X)
    call = calls[0]
    assert (call.name, call.shape, call.dtypes, call.out is out) == ("normalize", (2, 3), ("float16",), True)
    assert call.inputs[0] is X and call.inputs[1].tolist() == [[1], [2]]
    assert (calls[1].dtypes, calls[1].out) == (("float32", "bool"), None)
    assert [call.whole_axes for call in calls] == [(), (), (0,), (0, 1)]
    assert call.evaluate(np).tolist() == out.tolist() == [[-1, 0.5, 1], [1, -3.5, 2]]
    assert calls[1].evaluate(strict, strict.asarray(X[0]))[1].shape == (3,)

    apply = pickle.loads(pickle.dumps(call.apply))
    assert apply(X[1:], call.inputs[1][1:]).tolist() == out[1:].tolist()
    for inputs in ([X], [X.astype(int), call.inputs[1]], [X, "text"]):
        with pytest.raises(TypeError, match="normalize: "):
            apply(*inputs)


def test_a_call_offers_the_shape_of_each_result():
    calls, expected = spy(np, result=lambda call: call.evaluate(np)), summary.__wrapped__(X)
    outs = tuple(map(np.zeros_like, expected))
    new, written = summary(X), summary(X, out=outs)
    call = calls[0]
    assert (call.shapes, call.shape, call.whole_axes) == (((3,), (2,), (), (2, 3)), (3,), (0, 1))
    assert call.dtypes == ("float32", "int64", "float32", "float32") and type(new[2]) is np.float32
    for results in (new, written, outs, pickle.loads(pickle.dumps(call.apply))(*call.inputs)):
        assert [each.tolist() for each in results] == [each.tolist() for each in expected]


def test_whole_axes_count_those_of_the_inputs_when_a_reduction_is_returned():
    calls = spy(np)
    actkit.kernel(lambda x, w: x.sum(1) * w)(X, np.float32([1, 10]))
    (call,) = calls
    assert ([x.shape for x in call.inputs], call.shapes, call.whole_axes) == ([(2, 3), (2, 1)], ((2,),), (1,))
    assert call.apply(*(x[1:] for x in call.inputs)).tolist() == [50]


def test_apply_refuses_a_total_beyond_its_type():
    calls = spy(np)
    actkit.kernel(lambda x: x.sum())(np.int64([1, 2]))
    with pytest.raises(ValueError, match="has no int64 value"):
        calls[0].apply(np.int64([2**62, 2**62]))


def test_evaluate_counts_the_inputs_that_it_is_given():
    calls = spy(np)
    centred(X)
    assert calls[0].evaluate(np, np.float32([[1, 3]])).tolist() == [[-1, 1]]


def test_a_result_is_copied_into_out_and_a_bad_call_never_arrives():
    calls, out = spy(strict, result=lambda call: call.evaluate(strict)), strict.zeros(3)
    assert actkit.negative(strict.ones(3), out=out) is out and float(out[0]) == -1
    with pytest.raises(ValueError, match="shape"):
        actkit.negative(strict.ones(2), out=out)
    assert len(calls) == 1


def test_mistakes_in_the_settings():
    backend = SimpleNamespace(name="fine", run=print)
    for arguments in ((np, object()), (np, SimpleNamespace(name="no run")), (3, backend)):
        with pytest.raises(TypeError, match="register_backend"):
            actkit.register_backend(*arguments)
    with pytest.raises(ValueError, match="array-api"), actkit.use_backend("nothing"):
        pass
    with pytest.raises(TypeError, match="forced"), actkit.use_backend("numpy"):
        actkit.relu(strict.ones(1))
    with pytest.raises(TypeError, match="backend_for"):
        actkit.backend_for("text")


PACKAGE = {
    "sample.py": """
import actkit

class Sample:
    name = "sample"

    def run(self, call):
        print("running", call.name)
        return call.evaluate(call.inputs[0].__array_namespace__())
""",
    "sample_broken.py": "raise RuntimeError('no driver')",
    "sample-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: sample\nVersion: 1\n",
    "sample-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "sample-1.dist-info/RECORD": "",
    "sample-1.dist-info/entry_points.txt": """
[actkit.backends]
numpy = sample_broken:Backend
array_api_strict = sample:Sample
torch = sample:actkit
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["site", "sample-1-py3-none-any.whl"])
def test_an_installed_package_adds_a_backend_and_a_broken_one_only_warns(tmp_path, place):
    wheel = tmp_path / "sample-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in PACKAGE.items():
            archive.writestr(name, text)
    install = ["pip", "install", "--quiet", "--no-index", "--disable-pip-version-check", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", *install, wheel], check=True, timeout=120)
    program = """
        import sys, warnings, array_api_strict as xp, actkit

        sys.path.append(sys.argv[1])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert actkit.relu([-1.0]) == 0 and actkit.backend_for([]).name == "numpy"
            assert float(actkit.sigmoid(xp.asarray(0.0))) == 0.5
        assert len(caught) == 2 and "no driver" in str(caught[0].message) and "sample:actkit" in str(caught[1].message)
    """
    assert run_python(tmp_path, program, place) == "running sigmoid"
