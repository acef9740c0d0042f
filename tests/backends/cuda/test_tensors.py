"""torch's CUDA tensors. With no GPU, CPU tensors pass for them."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import actkit
from tests.arrays import FLOATS, assert_same, noise, sample
from tests.backends import cuda


@pytest.fixture
def gpu(cupy):
    with cuda.cuda_tensors() as device:
        import torch

        yield SimpleNamespace(torch=torch, tensor=functools.partial(torch.tensor, device=device))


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
    for handle in (77, 78, 0):
        cuda.torch_stream.handle = handle
        with watch() as log:
            result = actkit.softmax(x)
        assert [launch.stream for launch in log.launches] == [handle]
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


def test_forward_and_backward_are_a_launch_each(gpu):
    values, weights = noise((40, 64)), noise(64, seed=1)
    for _ in range(3):
        x, weight = gpu.tensor(values).requires_grad_(), gpu.tensor(weights)
        with cuda.expect(launches=2):
            y = actkit.softmax(x)
            y.backward(weight.expand(40, 64))
        wide = gpu.torch.tensor(values, dtype=gpu.torch.float64, requires_grad=True)
        wide.softmax(-1).backward(gpu.torch.tensor(weights).double().expand(40, 64))
        assert actkit.backend_for(x).name == "cupy"
        np.testing.assert_allclose(x.grad.cpu().numpy(), wide.grad.numpy(), rtol=1e-5, atol=1e-6)


def test_second_derivatives(gpu):
    x = gpu.tensor(noise(12, "float64")).requires_grad_()
    assert gpu.torch.autograd.gradgradcheck(actkit.tanh, x)


def test_cupys_own_stream_is_left_alone(gpu, cupy):
    stream = cupy.cuda.Stream().use()
    try:
        actkit.clamp_min(gpu.tensor(sample(8)), [0.25] * 8)
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_a_side_stream_keeps_its_order(gpu):
    if cuda.prepare() != "gpu":
        pytest.skip("streams run side by side only on a GPU")
    torch, values = gpu.torch, sample((1024, 64))
    with torch.cuda.stream(torch.cuda.Stream()):
        x = gpu.tensor(values)
        for _ in range(3):
            torch.cuda._sleep(10_000_000)  # a kernel on another stream would now run too early
            x = actkit.add(x * 2, [1.0] * 64)
        assert_same(x.cpu().numpy(), values * 8 + 7)


def test_torch_compile_and_torch_func_take_torchs_functions(gpu):
    if cuda.prepare() != "gpu":
        pytest.skip("torch is not fooled by the stand-ins for CUDA tensors")
    torch, x = gpu.torch, gpu.tensor(noise((8, 16)))
    true = torch.sigmoid(x.double())
    torch.testing.assert_close(torch.compile(lambda x: actkit.sigmoid(x) * 1, backend="aot_eager")(x), true.float())
    torch.testing.assert_close(torch.vmap(actkit.sigmoid)(x), true.float())
    torch.testing.assert_close(torch.func.grad(lambda x: actkit.sigmoid(x).sum())(x), (true * (1 - true)).float())


def test_host_memory_is_refused(cupy):
    torch = pytest.importorskip("torch")
    with actkit.use_backend("cupy"), pytest.raises(TypeError, match="forced cupy backend"):
        actkit.relu(torch.ones(3))


def test_tensors_on_the_host_and_on_the_gpu_take_turns(gpu):
    if cuda.prepare() != "gpu":
        pytest.skip("the stand-ins for CUDA tensors are all on one device")
    for device in ("cuda", "cpu") * 3:
        x = gpu.torch.tensor(sample(64), device=device, requires_grad=True)
        assert actkit.backend_for(x).name == {"cuda": "cupy", "cpu": "numpy"}[device]
        assert actkit.negative(x.detach()).device == x.device
        actkit.multiply(x, x).sum().backward()
        assert_same(x.grad.cpu().numpy(), 2 * sample(64))


def test_a_new_thread_has_no_context_yet(gpu):
    x = gpu.tensor(sample(64))
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(actkit.negative, x).result().cpu().numpy(), -sample(64))
        assert_same(actkit.negative(x).cpu().numpy(), -sample(64))


def test_bfloat16_needs_no_other_package(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    x = gpu.tensor(sample((4, 64))).bfloat16()
    shifted = actkit.kernel(lambda x, /, bias, scale: np.where(x > 1, np.inf, x * scale + bias) - x.min())
    true = gpu.torch.where(x > 1, np.inf, x.double() * 2 + 0.5) - x.min()
    gpu.torch.testing.assert_close(shifted(x, [0.5] * 64, 2.0), true.bfloat16())


def test_where_cupy_cannot_compile_torchs_functions_take_over(gpu, cupy, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failure finding libnvrtc")

    monkeypatch.setattr(cupy, "RawKernel", fail)
    monkeypatch.setattr("actkit.interop.torch.cuda.BACKEND.works", True)
    x, shifted = gpu.tensor(sample(64)).requires_grad_(), actkit.kernel(lambda x: x * x + 0.6875)
    with actkit.use_backend("cupy"), pytest.raises(RuntimeError, match="libnvrtc"):
        shifted(x)
    with pytest.warns(RuntimeWarning, match="CuPy cannot run here.*libnvrtc") as seen:
        for _ in range(3):
            shifted(x).sum().backward()
    assert (len(seen), actkit.backend_for(x).name) == (1, "array-api")
    assert_same(x.grad.cpu().numpy(), 6 * sample(64))
