"""torch's CPU tensors, on compiled code and under autograd."""

import numpy as np
import pytest

from actkit.image import batch, portable, resize
from tests.arrays import assert_same
from tests.image.common import MEAN, STD, by_pillow, pixels
from tests.interop.common import run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
IMAGE = pixels(np.random.default_rng(0), (45, 60, 3))


def test_plain_tensors_run_on_compiled_code(monkeypatch):
    monkeypatch.setattr(portable, "resized", None)
    image = torch.tensor(IMAGE)
    result = resize(image.permute(2, 0, 1)[None], (20, 70), axis=(2, 3))
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_same(result[0].permute(1, 2, 0).numpy(), by_pillow(IMAGE, (20, 70)))
    keywords = {"resized": "fit", "fill": 9, "mean": MEAN, "std": STD}
    expected = torch.from_numpy(batch([IMAGE, IMAGE[9:]], (32, 32), **keywords))
    for dtype in torch.float32, torch.bfloat16:
        assert torch.equal(batch([image, image[9:]], (32, 32), dtype=dtype, **keywords), expected.to(dtype))


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_gradients_are_those_of_interpolate(method, antialias):
    generator = torch.Generator().manual_seed(0)
    x, g = (torch.rand(shape, dtype=torch.float64, generator=generator) for shape in [(2, 3, 20, 9), (2, 3, 7, 15)])
    ours = resize(x.requires_grad_(), (7, 15), axis=(2, 3), method=method, antialias=antialias)
    theirs = torch.nn.functional.interpolate(x, (7, 15), mode=method, antialias=antialias)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, g) for y in (ours, theirs)))


def test_gradients_reach_a_batchs_images_and_parameters():
    image, mean = torch.ones(4, 4, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
    batch([image], (2, 2), method="box", divisor=1).sum().backward()
    batch([torch.tensor(IMAGE)], (2, 2), mean=mean).sum().backward()
    assert (image.grad == 0.25).all() and (mean.grad == -4).all()
    with pytest.raises(ValueError, match="gradients are needed"):
        resize(image, (2, 2), out=torch.empty(2, 2, 3))


@pytest.mark.parametrize("write", [resize, lambda x, size, out: batch([x], size, layout="NHWC", out=out[None])])
def test_autograd_notices_a_write_to_out(write):
    weight, saved = torch.ones(2, 2, 3, requires_grad=True), torch.ones(2, 2, 3)
    loss = (weight * saved).sum()
    write(torch.zeros(4, 4, 3), (2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_compile_and_vmap():
    def prepare(x):
        return batch([resize(x + 1, (20, 30))], (8, 8)) * 2

    image = torch.tensor(IMAGE)
    assert torch.equal(torch.compile(prepare, backend="eager")(image), prepare(image))
    assert torch.equal(torch.vmap(lambda x: resize(x, (9, 9)), 2, 2)(image), resize(image, (9, 9)))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_traced_function_reads_its_new_input():
    def prepare(x):
        return batch([resize(x, (20, 30))], (8, 8), resized="fit")

    image = torch.tensor(IMAGE)
    torch.testing.assert_close(torch.jit.trace(prepare, torch.zeros_like(image))(image), prepare(image))


def test_importing_torch_later_does_not_make_a_call_import_its_compiler(tmp_path):
    source = """
        import sys, numpy as np, actkit.image, torch
        actkit.image.resize(np.zeros((4, 4), np.uint8), (2, 2))
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(tmp_path, source) == "False"
