"""Each file in pickles/ is as old as its kind of object. Every later release must load it: never write it again."""

import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import actkit
from tests.interop.common import run_python

X = np.float32([-2, 0, 3])


@actkit.kernel
def named(x, /, k=2):
    return x * k


@actkit.fuse
def fused(x):
    return x * 5


def plain(x, /, times):
    for _ in range(times):
        x = x + x
    return x


class Owner:
    @staticmethod
    @actkit.kernel
    def nested(x):
        return -x

    def __init__(self, factor):
        self.factor = factor

    @actkit.kernel
    def method(self, x):
        return x * self.factor


KEPT = {
    "built_in": (actkit.relu, (), [0, 0, 3]),
    "operator": (actkit.onnx.lookup("LeakyRelu"), (), X * np.float32([0.01, 1, 1])),
    "decorated": (named, (), [-4, 0, 6]),
    "wrapped": (actkit.kernel(plain, static=["times"]), (2,), [-8, 0, 12]),
    "bound_method": (Owner(3).method, (), [-6, 0, 9]),
    "fused": (fused, (), [-10, 0, 15]),
    "fused_by_call": (actkit.fuse(plain), (1,), [-4, 0, 6]),
    "older_operator": (actkit.onnx.lookup("Erf", opset=9), (), actkit.erf(X)),
    "backward": (actkit.vjp(named, "x"), (X,), [-4, 0, 6]),
    "fast": (actkit.kernel(plain, static=["times"], precision="fast"), (2,), [-8, 0, 12]),
    "fast_fused": (actkit.fuse(plain, precision="fast"), (1,), [-4, 0, 6]),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_stored_pickle_loads(name):
    kernel, args, wanted = KEPT[name]
    for data in (Path(__file__).with_name("pickles").joinpath(f"{name}.pickle").read_bytes(), pickle.dumps(kernel, 4)):
        assert pickle.loads(data)(X, *args).tolist() == list(wanted)
        words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
        assert {word for word in words if word.startswith("actkit")} <= {"actkit", "actkit.onnx"}


@pytest.mark.slow
def test_a_stored_layer_loads():
    torch = pytest.importorskip("torch")
    stored = Path(__file__).with_name("pickles").joinpath("layer.pickle").read_bytes()
    for data in (stored, pickle.dumps(pickle.loads(stored), 4)):
        layer = pickle.loads(data)  # of normalize, with a parameter as the mean, a buffer as the std and a divisor
        assert layer(torch.tensor(X)).tolist() == [-1, -0.5, 0.25]
        assert (list(dict(layer.named_parameters())), list(dict(layer.named_buffers()))) == (["mean"], ["std"])
        words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
        assert {word for word in words if word.startswith("actkit")} == {"actkit", "actkit.torch"}


def test_every_public_kernel_comes_back_as_itself():
    kernels = [value for value in vars(actkit).values() if isinstance(value, actkit.Kernel)]
    for kernel in (*kernels, *actkit.onnx.OPERATORS.values(), named, Owner.nested):
        assert pickle.loads(pickle.dumps(kernel)) is copy.copy(kernel) is copy.deepcopy(kernel) is kernel


def test_every_public_function_and_class_is_pickled_by_its_public_name():
    for module in (actkit, actkit.image):
        for value in filter(callable, (getattr(module, name) for name in module.__all__)):
            data = pickle.dumps(value, 4)
            words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
            assert {word for word in words if word.startswith("actkit")} == {module.__name__}, value
            assert pickle.loads(data) is value


def test_a_lambda_and_what_it_captured_go_through_cloudpickle():
    cloudpickle = pytest.importorskip("cloudpickle")
    offset = np.float32([1, 2, 3])
    kernel = actkit.kernel(lambda x: actkit.relu(x) + offset)
    kernel(X)
    assert pickle.loads(cloudpickle.dumps(kernel))(X).tolist() == [1, 2, 6]


@pytest.mark.slow
def test_a_kernel_of_the_main_script(tmp_path):
    pytest.importorskip("cloudpickle")
    writer = """
        import multiprocessing, pickle, cloudpickle, actkit

        @actkit.kernel
        def inner(x):
            return x + 1

        @actkit.kernel(static=["times"])
        def outer(x, times=2):
            return sum(inner(x) for _ in range(times))

        if __name__ == "__main__":
            assert pickle.loads(pickle.dumps(outer))(1.0) == 4 and outer.__qualname__ == "outer"
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.map(outer, [1.0, 2.0]) == [4, 6]
                    assert pool.apply(max, ([outer],))(1.0) == 4  # there and back
            open("kernel.pickle", "wb").write(cloudpickle.dumps(outer))
    """
    run_python(tmp_path, writer)
    reader = "import pickle; k = pickle.load(open('kernel.pickle', 'rb')); print(k.__name__, k(1.0, times=3))"
    assert run_python(tmp_path, reader) == "outer 6.0"
