"""A call as one node of torch's autograd, `actkit.torch.Layer`, and the same rules in `torch.func` and JAX."""

import copy
import io
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from tests.interop.common import summary

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.slow  # importing torch takes seconds


@actkit.kernel
def bias_gelu(x, /, bias):
    return actkit.gelu(x + bias)


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True) for shape in shapes]


product = actkit.kernel(lambda x: x.prod())
FIRST_ELEMENT = leaves((3,))[0].detach() * torch.tensor([1, 0, 0])
CHECKED = {
    "activations": (lambda x: actkit.mish(actkit.silu(actkit.tanh(x))) + actkit.softplus(x, 2.0), (5,)),
    "broadcast": (bias_gelu, (2, 1, 3), (2, 3)),
    "gated": (lambda a, b: actkit.geglu(a, b, approximate="tanh"), (4,), ()),
    "along an axis": (lambda x, w: actkit.prelu(x, w, axis=0), (2, 3), (2,)),
    "softmax": (lambda x: actkit.softmax(x, 0, where=np.array([[True], [True], [False]])), (3, 2)),
    "log_softmax": (actkit.log_softmax, (2, 3)),
    "logsumexp": (lambda x: actkit.logsumexp(x, 0), (3, 2)),
    "layer_norm": (lambda x, w, b: actkit.layer_norm(x, weight=w, bias=b), (2, 3), (3,), (3,)),
    "several results": (lambda x: tuple(y for y in summary(x) if y.is_floating_point()), (2, 3)),
    "a product with a zero": (lambda x: product(x - FIRST_ELEMENT), (3,)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_gradcheck_and_gradgradcheck(name):
    function, *shapes = CHECKED[name]
    assert torch.autograd.gradcheck(function, leaves(*shapes), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, leaves(*shapes), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_directions_are_compiled_and_save_only_inputs(dtype):
    x, w = leaves((40, 50), (50,), dtype=dtype)
    for function in (bias_gelu, lambda x, w: actkit.layer_norm(x, weight=w)):
        saved, g = [], torch.ones_like(x)
        with (
            torch.profiler.profile() as profile,
            torch.autograd.graph.saved_tensors_hooks(
                lambda each, saved=saved: saved.append(each) or each, lambda each: each
            ),
        ):
            found = torch.autograd.grad(function(x, w), (x, w), g)
        assert [each.data_ptr() for each in saved] == [x.data_ptr(), w.data_ptr()]
        assert {event.name for event in profile.events() if event.name.startswith("aten::")} <= {"aten::empty"}
    with torch.no_grad():
        assert all(map(torch.equal, found, actkit.vjp(actkit.layer_norm, (0, "weight"))(g, x, weight=w)))


def test_a_write_after_the_call_is_noticed_or_does_no_harm():
    (x,), slope = leaves((3,)), np.full(3, 2.0)
    hidden = x * 1
    y, total, scaled = actkit.exp(hidden), actkit.add(hidden, 1.0), actkit.kernel(lambda x, /, k: x * k)(x, slope)
    hidden.zero_(), slope.fill(7), total.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert torch.autograd.grad((total + scaled).sum(), x)[0].tolist() == [5] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_autograd_may_bring_tensors_of_other_types_than_the_call_had(dtype):
    """Every value here is exact in each type. The first round compiles the loops for float32."""
    cube, values = actkit.kernel(lambda x: x * x * x), torch.arange(-12.0, 12).reshape(4, 6)
    seed, expected = values % 3, 3 * values**2 * (values % 3)
    for given in (torch.float32, dtype):
        convert, x = partial(torch.Tensor.to, dtype=given), values.clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(convert, lambda packed: packed):
            y = cube(x)
        assert torch.equal(torch.autograd.grad(y, x, seed)[0], expected)
        assert torch.equal(torch.func.jvp(cube, (values,), (convert(seed),))[1], expected)
        with torch.autograd.forward_ad.dual_level():
            y = cube(torch.autograd.forward_ad.make_dual(values, convert(seed)))
            assert torch.equal(torch.autograd.forward_ad.unpack_dual(y).tangent, expected)
        y = cube(x)
        x.data = convert(x.data)  # as a module's `to` does
        y.backward(seed)
        assert torch.equal(x.grad.float(), expected)


def test_a_saved_tensor_that_comes_back_with_another_rank_is_an_error():
    (x,) = leaves((4, 6))
    actkit.silu(x).backward(torch.ones_like(x))
    with torch.autograd.graph.saved_tensors_hooks(torch.flatten, lambda packed: packed):
        y = actkit.silu(x)
    with pytest.raises(ValueError, match="do not broadcast"):
        y.backward(torch.ones_like(x))


def test_the_gradient_is_that_of_the_formula_as_it_was_traced():
    (x,), factor = leaves((2,)), [2.0]
    y = actkit.kernel(lambda x: x * factor[0])(x)
    factor[0] = 5.0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]


def test_calls_with_and_without_gradients_share_a_dispatch_cache_entry(counts):
    double = actkit.kernel(lambda x, w: x * w * 2)
    for n in range(20, 40):
        x, w = leaves((3, n), (1 + n % 2 * 2, n))
        wanted = torch.autograd.grad((x * w * 2).sum(), (x, w))
        assert all(map(torch.allclose, torch.autograd.grad(double(x, w).sum(), (x, w)), wanted))
        with torch.no_grad():
            assert not double(x, w).requires_grad
    assert counts["checks"] <= 3
    with pytest.raises(ValueError, match="do not broadcast"):
        double(x, w[:, :5])


def test_empty_tensors_checkpoints_and_subclasses():
    from torch.utils.checkpoint import checkpoint

    class Image(torch.Tensor):
        pass

    x, w = leaves((2, 3), (3,))
    assert torch.autograd.grad(bias_gelu(x[:0], w).sum(), w)[0].tolist() == [0, 0, 0]
    (wanted,) = torch.autograd.grad(F.gelu(x + w).sum(), w)
    for y in (checkpoint(bias_gelu, x, w, use_reentrant=False), subclass := bias_gelu(x.as_subclass(Image), w)):
        assert torch.allclose(torch.autograd.grad(y.sum(), w)[0], wanted)
    assert type(subclass) is Image


def test_second_derivatives_in_every_order_of_modes():
    x = leaves((4,))[0].detach()
    wanted = torch.func.hessian(lambda x: F.gelu(x).softmax(0)[0])(x)
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert torch.allclose(outer(inner(lambda x: actkit.softmax(actkit.gelu(x))[0]))(x), wanted)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorized_jacobian(strategy):
    def ours(x, w):
        return bias_gelu(x, w), *actkit.moments(actkit.softmax(x), 0)

    def theirs(x, w):
        return F.gelu(x + w), x.softmax(-1).mean(0), x.softmax(-1).var(0, correction=0)

    inputs, jacobian = tuple(leaves((2, 3), (3,))), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(ours, inputs, vectorize=True, strategy=strategy), jacobian(theirs, inputs))


def by_autograd(function, x):
    x = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(function(x)[0], x)[0]


def by_torchs_functions(function, x):
    with actkit.use_backend("array-api"):
        return by_autograd(function, x)


def by_torch_func(transform):
    return lambda function, x: getattr(torch.func, transform)(function)(torch.tensor(x))[0]


def by_jax(transform):
    def gradient(function, x):
        jax = pytest.importorskip("jax")
        return jax.jit(getattr(jax, transform)(function))(jax.numpy.array(x))[0]

    return gradient


MODES = {
    "autograd": by_autograd,
    "array-api": by_torchs_functions,
    **{f"torch.{name}": by_torch_func(name) for name in ("jacrev", "jacfwd")},
    **{f"jax.{name}": by_jax(name) for name in ("jacrev", "jacfwd")},
}
HARD = [
    (actkit.elu, [-20.0], [2.0611536e-9]),
    (actkit.tanh, [10.0], [8.2446145e-9]),
    (actkit.kernel(lambda x: np.where(x > 0, np.sqrt(x), 0)), [-1.0], [0]),
    (actkit.kernel(lambda x: (x - x.mean()) / (x.std(ddof=0) + 1e-3)), [2.0, 2.0], [500, -500]),
    (lambda x: actkit.hardshrink(x, 0), [0.0], [1]),
]


@pytest.mark.parametrize("mode", MODES)
def test_tails_unselected_branches_and_constant_rows_in_every_mode(mode):
    for function, x, true in HARD:
        assert_allclose(MODES[mode](function, x), true, rtol=1e-5)


def test_softmax_of_a_product_that_xla_fuses_with_the_shift():
    x = np.random.default_rng(0).uniform(-3, 3, (8, 20)).astype(np.float32)
    scores = actkit.kernel(lambda x: actkit.softmax(x * 1.7).max(-1).sum()[None])
    assert_allclose(by_jax("jacrev")(scores, x), actkit.vjp(scores)(1, x), atol=1e-5)


SPARSE_USES = {
    "embedding": lambda y, sparse: F.embedding(torch.tensor([0, 2, 2]), y, sparse=sparse),
    "gather": lambda y, sparse: y.gather(0, torch.tensor([[0], [2], [2]]), sparse_grad=sparse),
}
both = actkit.kernel(lambda x, b: (x * b, actkit.relu(x)))


@pytest.mark.parametrize("use", SPARSE_USES.values(), ids=SPARSE_USES)
@pytest.mark.parametrize(
    ("function", "true", "stays_sparse"),
    [
        (lambda x, b: actkit.abs(x), lambda x, b: x.abs(), True),
        (bias_gelu, lambda x, b: F.gelu(x + b), True),
        (lambda x, b: both(x, b)[1], lambda x, b: x.relu(), True),
        (lambda x, b: actkit.softmax(x, 0), lambda x, b: x.softmax(0), False),
        (actkit.kernel(lambda x, b: (x * b).sum(1)[:, None]), lambda x, b: (x * b).sum(1)[:, None], False),
    ],
)
def test_a_sparse_cotangent(use, function, true, stays_sparse):
    operands = leaves((4, 3), (3,))
    mine, theirs = (
        torch.autograd.grad((use(each(*operands), sparse) ** 2).sum(), operands, materialize_grads=True)
        for each, sparse in [(function, True), (true, False)]
    )
    torch.testing.assert_close([each.to_dense() for each in mine], [*theirs])
    assert [each.is_sparse for each in mine] == [stays_sparse, False]


def test_a_layers_tensors_are_its_parameters_and_buffers():
    mean, std = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    model = torch.nn.Sequential(actkit.torch.Layer(actkit.normalize, mean=mean, std=std, divisor=2))
    assert ([*dict(model.named_parameters())], [*dict(model.named_buffers())]) == (["0.mean"], ["0.std"])
    assert "Layer(normalize, divisor=2, mean, std)" in repr(model)
    model(torch.ones(4, 3)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.save(model, stored := io.BytesIO())
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)):
        assert each.double()(torch.full((3,), 10.0, dtype=torch.float64)).tolist() == [1, 1, 1]
    assert model[0](torch.zeros(3), std=3).tolist() == [-1, -1, -1]
    assert actkit.torch.__all__ == ["Layer"]


@pytest.mark.usefixtures("torch_can_compile")
def test_a_layers_keyword_can_be_assigned():
    layer, x = actkit.torch.Layer(actkit.leaky_relu, negative_slope=0.5), -torch.ones(1)
    compiled, copied = torch.compile(layer, backend="eager"), copy.copy(layer)
    for slope in (0.25, 2, torch.nn.Parameter(torch.tensor(3.0))):
        compiled(x)
        layer.negative_slope = slope
        assert layer(x) == compiled(x) == -slope
    assert copied(x) == -0.5 and list(layer.state_dict()) == ["negative_slope"]


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("part", [np.max, lambda x: x.round() - x, actkit.relu, lambda x: x.astype(np.float16)])
def test_a_formula_cannot_turn_gradients_off(mode, part):
    def formula(x):
        with mode():
            constant = part(x)
        return x * constant

    kernel, x = actkit.kernel(formula), torch.ones(2, requires_grad=True)
    with pytest.raises(actkit.TraceError, match="no_grad"):
        kernel(x)
    with mode():
        assert kernel(x).tolist() == formula(np.ones(2)).tolist()


def test_what_a_layer_refuses():
    with pytest.raises(TypeError, match="is not a kernel"):
        actkit.torch.Layer(torch.relu)
    with pytest.raises(ValueError, match="every module has an attribute 'training'"):
        actkit.torch.Layer(actkit.kernel(lambda x, training: x), training=torch.ones(1))
    with pytest.raises(ValueError, match="computed from other tensors"):
        actkit.torch.Layer(actkit.prelu, weight=leaves((1,))[0] * 2)
