import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from reference.catalog import FUNCTIONS
from tests import memory
from tests.interop.common import both, centred, run_python, softmax, summary

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow  # importing torch takes seconds


@pytest.fixture
def x():
    return torch.linspace(-3, 3, 24).reshape(4, 6)


def words(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "int16", "uint8", "bool"])
def test_a_plain_tensor_gets_the_bits_of_the_compiled_kernel(x, name):
    x = x.abs().to(getattr(torch, name))
    array = x.double().numpy().astype(getattr(ml_dtypes, name, name))
    assert actkit.backend_for(x).name == "numpy" and "loop:" in actkit.gelu.explain(x)
    for _ in range(2):  # the second call reuses the first one's launch
        for kernel in (actkit.gelu, actkit.softmax, centred):
            y, wanted = kernel(x), kernel(array)
            assert (type(y), str(y.dtype), words(y)) == (torch.Tensor, f"torch.{wanted.dtype}", wanted.tobytes())


def test_layouts_and_parameters(x):
    for view in (x.T, x[::2, 1::2], x[0].expand(3, 6), x[1, 1], x[:0], torch._neg_view(x)):
        for _ in range(2):
            assert torch.equal(actkit.relu(view), view.clamp(min=0))
    assert actkit.relu(x.T).stride() == x.T.stride() and actkit.relu(x.T, order="C").is_contiguous()
    for mean in ([1, 2, 3, 4], np.arange(1.0, 5), torch.arange(1.0, 5), torch.arange(1.0, 5)):
        assert torch.equal(actkit.normalize(x, mean=mean, std=2, axis=0), (x - torch.arange(1.0, 5)[:, None]) / 2)
    with pytest.raises(TypeError, match="one library"):
        actkit.add(x, x.numpy())


def test_several_results(x):
    outs = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    for keywords in ({}, {}, {"out": outs}, {"out": outs}):
        double, positive = both(x.neg_(), **keywords)
        assert torch.equal(double, 2 * x) and torch.equal(positive, x > 0)
    assert double is outs[0]


def test_a_write_in_place_needs_no_memory_and_leaves_the_tensor_resizable():
    x = torch.full((1 << 20,), -1.0)
    address = x.data_ptr()
    actkit.abs(-x, inplace=True)
    with torch.profiler.profile() as profile, memory.tracing():
        assert actkit.abs(x, inplace=True) is x
        grown = memory.peak()
    assert not profile.events() and grown < x.nbytes / 8
    assert x.data_ptr() == address and bool((x == 1).all())
    assert actkit.relu(x).resize_(1 << 21).shape == x.resize_(1 << 21).shape


def test_overlap_is_as_if_the_input_were_copied():
    for start in (0, 0, 1):
        x = torch.arange(100.0)
        actkit.negative(x[:99], out=x[start : start + 99])
        assert torch.equal(x[start : start + 99], -torch.arange(99.0))
    with pytest.raises(ValueError, match="overlap"):
        actkit.relu(torch.ones(1).expand(3), inplace=True)


def test_autograd_sees_a_write(x):
    weight = torch.ones(6, requires_grad=True)
    for _ in range(2):
        for write in (lambda: actkit.relu(x[1:], inplace=True), lambda: actkit.relu(x + 1, out=x)):
            loss = (weight * x).sum()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    loss = (weight * x).sum()
    actkit.relu(x)
    loss.backward()


def test_a_gradient_is_never_dropped(x):
    weight = torch.nn.Parameter(torch.full((6,), 0.5))
    with torch.no_grad():
        assert actkit.backend_for(weight).name == "numpy" and not actkit.prelu(x, weight).requires_grad
        actkit.abs(weight, inplace=True)
    assert actkit.backend_for(weight).name == "numpy"
    actkit.prelu(x, weight).sum().backward()
    assert torch.allclose(weight.grad, x.clamp(max=0).sum(0))
    for call in (lambda: actkit.abs(weight, inplace=True), lambda: actkit.prelu(x, weight, out=x.clone())):
        with pytest.raises(ValueError, match="gradients"):
            call()
    calls = [lambda: actkit.relu([weight, weight]), lambda: actkit.prelu(x, list(weight))]
    for call in (*calls, lambda: actkit.prelu(x.numpy(), weight), lambda: actkit.kernel(lambda a: a * weight)(x)):
        with pytest.raises(TypeError):
            call()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_torch_transforms_see_the_operations(x):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    actkit.tanh(x)  # there is a launch for this layout, which none of these may take
    derivative = 1 - torch.tanh(x) ** 2
    with forward_ad.dual_level():
        dual = actkit.tanh(forward_ad.make_dual(x, torch.ones_like(x)))
        assert torch.allclose(forward_ad.unpack_dual(dual).tangent, derivative)
    assert torch.allclose(torch.func.jvp(actkit.tanh, (x,), (torch.ones_like(x),))[1], derivative)
    assert torch.allclose(torch.func.grad(lambda a: actkit.tanh(a).sum())(x), derivative)
    assert_allclose(torch.vmap(actkit.softmax, 1)(x), softmax(x.numpy().T), rtol=1e-6)
    assert torch.allclose(torch.func.functionalize(actkit.tanh)(x), torch.tanh(x))
    for recorded in (make_fx(lambda a: actkit.tanh(a))(x), torch.jit.trace(lambda a: actkit.tanh(a), x)):
        assert torch.allclose(recorded(x + 1), torch.tanh(x + 1))
    with torch.inference_mode():
        assert torch.equal(actkit.relu(x + 1, inplace=True), (x + 1).relu())
    assert actkit.gelu(x.to("meta")).is_meta


def test_torch_functions_run_when_forced(x):
    points = np.float32([-np.inf, -30, -6, -1, 0, 0.25, 0.5, 3, 30, np.inf, np.nan])
    with actkit.use_backend("array-api"):
        assert actkit.backend_for(x).name == "array-api"
        with torch.profiler.profile() as profile:
            actkit.tanh(x)
        assert "aten::tanh" in {event.name for event in profile.events()}
        for function in FUNCTIONS:
            operands = [points[1:-2] if function.reach < np.inf else points, np.float32([2])][: function.arity]
            y = function.kernel(*map(torch.tensor, operands), **function.keywords)
            assert_allclose(y, function.reference(*operands), rtol=3e-5, atol=2.0**-118, err_msg=function.name)
        assert_array_equal(actkit.relu(x, inplace=True).min(), 0)
    with actkit.use_backend("numpy"):
        assert actkit.relu(x).min() == 0
        with pytest.raises(TypeError, match="forced"):
            actkit.relu(x.to("meta"))


def test_bfloat16_needs_no_other_package_and_loaders_work(tmp_path):
    program = """
        import sys
        sys.modules["ml_dtypes"] = None
        import torch, actkit

        def load(index):
            y = actkit.sigmoid(torch.zeros(1 << 20) * index)
            return float(y.mean()), actkit.get_num_threads()

        class Data:
            __len__ = lambda self: 4
            __getitem__ = staticmethod(load)

        if __name__ == "__main__":
            half = torch.tensor([-1, 0, 3], dtype=torch.bfloat16)
            assert actkit.backend_for(half).name == "numpy"
            assert actkit.relu(half).tolist() == actkit.relu(half.float(), dtype=torch.bfloat16).tolist() == [0, 0, 3]

            load(0)
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(Data(), None, num_workers=1, multiprocessing_context=method)
                assert list(loader) == [[0.5, 1]] * 4
    """
    run_python(tmp_path, program, limit=300)


def test_two_outs_must_not_overlap():
    out = torch.zeros(5)
    with pytest.raises(ValueError, match="overlap"):
        actkit.kernel(lambda x: (x + 1, x + 2))(torch.ones(4), out=(out[:-1], out[1:]))
    assert not out.any()


def test_a_new_length_or_number_is_not_checked_again(counts):
    for n in range(20, 60):
        assert actkit.add(torch.ones(n, n + 1), float(n)).equal(torch.full((n, n + 1), n + 1.0))
    assert counts["checks"] <= 1


def test_a_repeated_call_converts_its_parameters_as_the_first_did():
    for _ in range(3):
        assert actkit.clip(torch.full((4,), 9, dtype=torch.uint8), None, np.uint64([1, 2, 3, 4])).tolist() == [
            1,
            2,
            3,
            4,
        ]


@pytest.mark.usefixtures("torch_can_compile")
def test_the_compiler_works_without_ml_dtypes_and_on_kernels_that_ran_before_torch_was_imported(tmp_path):
    program = """
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy as np, actkit
        for _ in range(2):
            actkit.softplus(np.ones(4), [2.0])
        import torch
        model = torch.compile(lambda x: x * float(actkit.softplus(np.ones(4), [2.0])[0]), backend="eager")
        assert torch.allclose(model(torch.ones(3)), torch.tensor(1.063464))

        scale = actkit.kernel(lambda x, k: x * k)
        model = torch.compile(lambda x: scale(actkit.silu(x + 1), 3) - 1, backend="aot_eager")
        for size, needs_gradient in [(4, False), (4, False), (5, True), (6, True)]:
            x = torch.randn(size, requires_grad=needs_gradient)
            y, wanted = model(x), torch.nn.functional.silu(x + 1) * 3 - 1
            assert torch.allclose(y, wanted, atol=1e-5)
            if needs_gradient:
                assert torch.allclose(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, wanted)), atol=1e-5)
    """
    run_python(tmp_path, program, limit=300)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32", "uint8"])
def test_integers_are_exact_in_torchs_own_functions(dtype):
    values = [1, 100, np.iinfo(dtype).max]
    x, n = torch.ones(3, requires_grad=True), torch.tensor(values, dtype=getattr(torch, dtype))
    y = actkit.kernel(lambda x, n: x * ((n - n.min()) % 10 + (n >> 1 & 1)))(x, n)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [(value - 1) % 10 + (value >> 1 & 1) for value in values]


@pytest.mark.parametrize(("name", "value"), [("uint16", 2**16 - 2), ("uint32", 2**32 - 2), ("uint64", 2**63 + 2**40)])
def test_wide_unsigned_types_are_kept(name, value):
    dtype = getattr(torch, name)
    x = torch.tensor([value], dtype=dtype)
    for _ in range(2):
        for y in (actkit.add(x, 1), actkit.add(x, 1, dtype=name), actkit.add(x, 1, out=torch.empty_like(x))):
            assert (y.dtype, y.tolist()) == (dtype, [value + 1])
    for backend in ("numpy", "array-api"):
        with actkit.use_backend(backend):
            y = actkit.relu(torch.tensor([-1.0, 7, 1e30, np.nan, 0.75 * 2.0 ** np.iinfo(name).bits]), dtype=name)
        assert (y.dtype, y.tolist()) == (dtype, [0, 7, np.iinfo(name).max, 0, 3 << np.iinfo(name).bits - 2])


@pytest.mark.parametrize("backend", ["numpy", "array-api"])
def test_an_inference_tensor_is_written_only_in_inference_mode(backend):
    x, flags = torch.ones(3), torch.zeros(3, dtype=torch.bool)
    with torch.inference_mode():
        frozen, frozen_flags = x.clone(), flags.clone()
    calls = [
        lambda: actkit.negative(frozen, inplace=True),
        lambda: actkit.negative(x, out=frozen[:]),
        lambda: both(x, out=(x, frozen_flags)),
    ]
    with actkit.use_backend(backend):
        for _ in range(2):  # the second time, the calls in inference mode have left their launches
            before = [each.tolist() for each in (x, frozen, frozen_flags)]
            for call in calls:
                with pytest.raises(ValueError, match=r"inference tensor.*clone"):
                    call()
            assert [each.tolist() for each in (x, frozen, frozen_flags)] == before
            with torch.inference_mode():
                for call in calls:
                    call()
        assert actkit.negative(frozen.clone(), inplace=True).tolist() == actkit.negative(frozen).tolist() == [2] * 3


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_returned_reductions_are_tensors(x, needs_gradient):
    expected = summary.__wrapped__(x.numpy())
    for _ in range(2):
        results = summary(x.requires_grad_(needs_gradient))
        assert [each.dtype for each in results] == [torch.float32, torch.int64, torch.float32, torch.float32]
        for result, true in zip(results, expected):
            assert_allclose(result.detach().numpy(), true, atol=1e-6, strict=True)


def test_returned_reductions_are_written_to_outs(x):
    expected = summary(x)
    outs = tuple(map(torch.zeros_like, expected))
    assert all(a is b and a.equal(true) for a, b, true in zip(summary(x, out=outs), outs, expected))


def test_a_returned_reduction_has_a_gradient(x):
    actkit.logsumexp(x.requires_grad_(), 0).sum().backward()
    assert_allclose(x.grad.numpy(), softmax(x.detach().numpy(), 0), rtol=1e-5)
