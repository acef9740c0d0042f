"""Functions of public libraries, wrapped unchanged; functions that call other libraries; and CuPy's arrays."""

import copy

import numpy as np
import pytest

import actkit
from reference.existing import EXISTING
from tests.backends import cuda
from tests.fusion.common import agree, assert_alike, data, outcome
from tests.libraries import CuPy

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Numerical issues")  # scikit-learn says so of any float32 data
@pytest.mark.parametrize("name", EXISTING)
def test_an_existing_function_agrees(name):
    pytest.importorskip(name.partition("/")[0])
    function, (args, keywords) = EXISTING[name].load(), EXISTING[name].new_arguments()
    fused, expected = actkit.fuse(function), outcome(function, *copy.deepcopy((args, keywords)))
    assert "\npass 1:" in fused.explain(*copy.deepcopy(args), **keywords)
    for _ in range(5):  # by the last, its validation runs plainly
        assert_alike(outcome(fused, *copy.deepcopy((args, keywords))), expected, 64, "float32")


def test_opencv_reads_and_writes():
    cv2 = pytest.importorskip("cv2")

    def prepare(image, mean, std):
        image = np.asarray(image, dtype=np.float32)
        if image.max() > 1:
            image /= 255
        before = image * 2
        cv2.GaussianBlur(image + 1, (3, 3), 0, dst=image)
        image = cv2.resize(image, (224, 224))
        return ((image[..., ::-1] - mean) / std).transpose(2, 0, 1), before

    agree(prepare, data("uint8"), np.float32([0.4, 0.5, 0.6]), np.float32([0.2, 0.3, 0.4]))


def test_a_pil_image_in_and_out():
    image = pytest.importorskip("PIL.Image")

    def darken(picture):
        pixels = np.asarray(picture) * 0.5 + 3
        return np.asarray(image.fromarray(pixels.astype(np.uint8)).rotate(90)) // 2 + 1

    agree(darken, image.fromarray(data("uint8")))
    assert "pass 2:" in actkit.fuse(darken).explain(image.fromarray(data("uint8")))


def test_a_helper_that_is_given_a_pil_image():
    def pixels_of(picture):
        return np.asarray(picture) / 255 - 0.5

    picture = pytest.importorskip("PIL.Image").fromarray(data("uint8"))
    assert "pass 1: 3 ops" in actkit.fuse(lambda picture: pixels_of(picture) * 2).explain(picture)


def test_under_torch_compile():
    torch = pytest.importorskip("torch")
    fused = actkit.fuse(lambda x: x * 2 + 1)
    compiled = torch.compile(lambda t: torch.from_numpy(fused(t.numpy())) * 2, backend="eager")
    assert_alike(compiled(torch.from_numpy(data())).numpy(), (data() * 2 + 1) * 2)


def test_torch_shares_memory():
    torch = pytest.importorskip("torch")

    def function(x):
        tensor, y = torch.from_numpy(x), x * 2
        shared = torch.from_numpy(y)
        before = x + y
        tensor += 1
        y *= 3
        return before, (shared * tensor).numpy(), (tensor + 1).numpy() * (x - 1)

    agree(function, data())


def test_a_data_frame_is_not_touched():
    pandas = pytest.importorskip("pandas")
    x = data(shape=(5000, 4))
    function = lambda table, x: (table - table.mean()) / (x * x + 1) + np.exp(table)  # noqa: E731
    pandas.testing.assert_frame_equal(actkit.fuse(function)(pandas.DataFrame(x), x), function(pandas.DataFrame(x), x))


def in_place(x, y):
    x -= 3
    x[x > 5] = 1
    x[..., 0] *= y[..., 1]


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        ("float32", lambda x, y: np.clip(np.sqrt(abs(x)) * y + 1, 0, 5).astype(np.uint8)),
        ("uint8", lambda x, y: (x + 200)[::-1, :, 0] // 3 ^ y[..., 1]),
        ("float16", lambda x, y: np.where(x > y, x * y, x + 1000).T),
        ("int16", lambda x, y: np.stack([x[..., 0] + y[..., 1], x[..., 2] * 2], -1)),
        ("uint8", lambda x, y: y.ravel()[:256][x + 1] + 1),
        ("float32", in_place),
    ],
)
def test_cupy_takes_one_launch(cupy, fusing_on_gpu, dtype, function):
    on_host = [data(dtype), data(dtype, seed=1)]
    on_device, fused = [*map(cupy.asarray, on_host)], actkit.fuse(function)
    account = fused.explain(*(each.copy() for each in on_device))
    with cuda.host.watch() as log:
        result = fused(*on_device)
    expected = function(*on_host)
    assert "unfused" not in account, account
    ours = [launch for launch in log.launches if "actkit_fuse" in launch.kernel.source]
    assert cuda.prepare() == "gpu" or (len(ours) == (2 if function is in_place else 1) and not log.waits)
    if expected is not None:
        np.testing.assert_array_equal(CuPy().numpy(result), expected, strict=True)
        assert result.strides == function(*on_device).strides
    assert_alike([*map(CuPy().numpy, on_device)], on_host)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", ["uint8", "int16", "int32", "uint32", "int64"])
def test_a_cast_out_of_range_gives_what_cupy_gives(cupy, fusing_on_gpu, source, target):
    def function(x):
        return (x * 2).astype(target)

    x = cupy.asarray(np.resize(np.array([np.nan, np.inf, -np.inf, 1e12, -3e9, -1.25, 77.75, 4e4], source), 1 << 15))
    assert_alike(actkit.fuse(function)(x).get(), function(x).get())
    assert cuda.prepare() == "host" or "unfused" not in actkit.fuse(function).explain(x)


def test_cupys_own_rules_hold(cupy, fusing_on_gpu):
    def function(x, y, z):
        return x // y, x % y, x.clip(y, z), x.clip(y, None), x.clip(None, z)

    values = np.float32([np.nan, np.inf, -np.inf, 0, 5.5, 0.1, -7.25, 6])
    arrays = [cupy.asarray(each.repeat(32)) for each in np.meshgrid(values, values, values)]
    for found, plain in zip(actkit.fuse(function)(*arrays), function(*arrays)):
        np.testing.assert_array_equal(found.get(), plain.get())


def test_a_gpu_array_is_fused_only_if_it_is_far_larger(cupy, watch):
    fused = actkit.fuse(lambda x: x * 2 + 1)
    with watch(dry=True):
        assert "no pass" in fused.explain(cupy.empty(1 << 24, np.float32))
        assert "pass 1" in fused.explain(cupy.empty(1 << 25, np.float32))


def test_a_function_over_itself_is_one_on_cupy(cupy, fusing_on_gpu):
    fused = actkit.fuse(lambda x: [cupy.log1p(x)][0] / next(cupy.log1p(each) for each in [x[:1]]))
    assert all((fused(cupy.full(20_000, value)).get() == 1).all() for value in np.linspace(0.3, 13, 8))


def test_cupys_own_functions_and_reductions(cupy, fusing_on_gpu):
    def function(x, xp):
        e = xp.exp(x - x.max(axis=-1, keepdims=True))
        return e / xp.sum(e, axis=-1, keepdims=True), xp.any(x > 100), (x * 2).max(0)

    x = data(shape=(64, 500))
    account = actkit.fuse(function).explain(cupy.asarray(x), cupy)
    assert account.count("unfused") == account.count("cupy's exp of float32 must have the library's own") == 1
    found = [*map(CuPy().numpy, actkit.fuse(function)(cupy.asarray(x), cupy))]
    assert_alike(found, [*map(np.asarray, function(x, np))], tolerance=8)
    with pytest.raises(TypeError):
        actkit.fuse(lambda a, b: a * 2 + b)(cupy.asarray(x), x)
