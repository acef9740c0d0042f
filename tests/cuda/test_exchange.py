"""Other libraries' CUDA arrays under `use_backend("cupy")`. With no GPU, torch's CPU tensors pass for CUDA ones."""

from types import SimpleNamespace

import numpy as np
import pytest

import actkit
from tests import cuda
from tests.arrays import FLOATS, assert_same, noise, sample


@pytest.fixture
def gpu(cupy, monkeypatch):
    """`torch`, its `device`, and on host memory its current `stream`. The backend is forced."""
    torch, stream = pytest.importorskip("torch"), SimpleNamespace(cuda_stream=0)
    if cuda.prepare() == "host":
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    elif not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    device = "cpu" if cuda.prepare() == "host" else "cuda"
    with actkit.use_backend("cupy"):
        yield SimpleNamespace(torch=torch, stream=stream, tensor=lambda values: torch.tensor(values, device=device))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_tensor_comes_back_as_a_tensor(gpu, dtype):
    for shape in [(6, 40), (6, 40), (9, 24)]:
        values = sample(shape)
        x = gpu.tensor(values).to(getattr(gpu.torch, dtype))[1:, 8:].T
        result = actkit.clamp_min(x, [0.5] * x.shape[1])
        assert actkit.backend_for(x).name == "cupy"
        assert (type(result), result.dtype, result.device) == (gpu.torch.Tensor, x.dtype, x.device)
        assert result.T.is_contiguous() and result._base is None
        assert_same(result.float().cpu().numpy(), np.maximum(values[1:, 8:].T, 0.5))


def test_several_results_and_reductions(gpu):
    values = sample((5, 33))
    place, top = actkit.kernel(lambda x: (x.argmax(-1), x.max()))(gpu.tensor(values))
    assert_same(place.cpu().numpy(), values.argmax(-1))
    assert_same(top.cpu().numpy(), values.max())


def test_one_launch_on_torchs_stream_with_no_copy_or_wait(gpu, cupy, watch):
    x, before = gpu.tensor(noise((4, 64))), cupy.get_default_memory_pool().total_bytes()
    for handle, expected in [(77, 77), (78, 78), (0, cupy.cuda.runtime.streamLegacy)]:
        gpu.stream.cuda_stream = handle
        with watch() as log:
            result = actkit.softmax(x)
        assert [launch.stream for launch in log.launches] == [expected]
        assert (log.uploads, log.downloads, log.waits) == (0, 0, 0)
    assert cupy.cuda.get_current_stream().ptr == 0
    assert cupy.get_default_memory_pool().total_bytes() == before
    assert "CUDA C" in actkit.softmax.explain(x)
    gpu.torch.testing.assert_close(result, x.double().softmax(-1).float())


def test_autograd_notices_a_write_in_place(gpu):
    for _ in range(3):
        x, weight = gpu.tensor(sample(64)), gpu.tensor(sample(64)).requires_grad_()
        product = (x * weight).sum()
        assert actkit.relu(x, inplace=True) is x
        assert_same(x.cpu().numpy(), np.maximum(sample(64), 0))
        with pytest.raises(RuntimeError, match="inplace"):
            product.backward()


def test_gradients_are_never_dropped(gpu):
    x = gpu.tensor(sample(64))
    for _ in range(3):
        actkit.multiply(x, x)
    actkit.multiply(x.requires_grad_(), x).sum().backward()
    assert_same(x.grad.cpu().numpy(), 2 * sample(64))


def test_an_inference_tensor_is_refused_as_out(gpu):
    x = gpu.tensor(sample(64))
    with gpu.torch.inference_mode():
        out = x.clone()
        for _ in range(3):
            actkit.negative(x, out=out)
    with pytest.raises(ValueError, match="inference"):
        actkit.negative(x, out=out)


def test_it_is_opt_in_and_refuses_host_memory(cupy, monkeypatch):
    torch = pytest.importorskip("torch")
    with actkit.use_backend("cupy"), pytest.raises(TypeError, match="forced cupy backend"):
        actkit.relu(torch.ones(3))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert actkit.backend_for(torch.ones(3)).name != "cupy"


def new_library(cupy, name):
    class Array:
        """All that it shares with CuPy is the protocol."""

        def __init__(self, held):
            self.held, self.shape, self.ndim, self.dtype, self.device = held, held.shape, held.ndim, held.dtype, 0
            self.__dlpack__, self.__dlpack_device__ = held.__dlpack__, held.__dlpack_device__

        def __array_namespace__(self, api_version=None):
            return namespace

    namespace = type(name, (), {"float32": np.float32, "from_dlpack": lambda x: Array(cupy.from_dlpack(x))})
    return Array


def test_other_libraries_go_through_dlpack(cupy):
    values = sample((4, 8))
    for kind in [new_library(cupy, "one"), new_library(cupy, "another")] * 2:
        with actkit.use_backend("cupy"), cuda.host.watch() as log:
            result = actkit.relu(kind(cupy.asarray(values)))
        assert log.waits >= 1 or cuda.prepare() == "gpu"
        assert isinstance(result, kind)
        assert_same(result.held.get(), np.maximum(values, 0))
