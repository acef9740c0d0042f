"""Captured state beside other libraries: containers, lazy arrays, autograd and compilers."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit

pytestmark = pytest.mark.slow
X = np.float32([[1, -2, 3], [4, 0.5, -6]])


class Affine:
    def __init__(self):
        self.gain, self.weight = 2.0, np.float32([1, 2, 3])

    def plain(self, x):
        return x * self.weight * self.gain

    apply = actkit.kernel(plain)

    def change(self):
        self.gain += 1
        self.weight += 1


def containers():
    pd, pl, xr = map(pytest.importorskip, ("pandas", "polars", "xarray"))
    mixed = {"a": X[:, 0], "b": np.float64(X[:, 1]), "c": np.int16(X[:, 2])}
    return [pd.DataFrame(X), pd.DataFrame(mixed), pl.DataFrame(mixed), xr.DataArray(X), np.ma.masked_less(X, -9)]


def test_containers():
    affine = Affine()
    for kernel in (affine.apply, actkit.kernel(affine.plain)):
        for x in containers() * 3:
            affine.change()
            assert_allclose(np.asarray(kernel(x)), affine.plain(X))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_all_of_a_container_gets_one_draw():
    rng = np.random.default_rng(0)
    kernel, draws = actkit.kernel(lambda x: x + int(rng.integers(1 << 20))), []
    for x in containers() * 2:
        (draw,) = np.unique(np.asarray(kernel(x)) - X)
        draws.append(draw)
    assert len(set(draws)) == len(draws)
    frame = containers()[1].astype({"c": "float32"})
    with pytest.raises(TypeError, match="take a new result"):
        kernel(frame, inplace=True)
    assert_allclose(frame, X)


@pytest.mark.parametrize("chunks", [(1, 3), (2, 1)])
def test_dask_computes_with_the_values_of_the_call(chunks):
    affine, x, pairs = Affine(), pytest.importorskip("dask.array").from_array(X, chunks), []
    for _ in range(4):
        pairs.append((affine.apply(x), affine.plain(X)))
        affine.change()
    assert len({lazy.name for lazy, _ in pairs}) == len(pairs)
    for lazy, expected in pairs:
        assert_allclose(lazy.compute(), expected)


def test_cloudpickle_sends_the_state_of_that_moment():
    cloudpickle, affine = pytest.importorskip("cloudpickle"), Affine()
    kernel = actkit.kernel(lambda x: affine.apply(x))
    for _ in range(2):
        kernel(X), affine.change()
        assert_allclose(cloudpickle.loads(cloudpickle.dumps(kernel))(X), affine.plain(X))


@pytest.mark.parametrize("backend_name", ["numpy", "array-api"])
def test_a_backward_pass_uses_the_values_of_its_forward_pass(backend_name):
    torch, affine, calls = pytest.importorskip("torch"), Affine(), []
    with actkit.use_backend(backend_name):
        for _ in range(4):
            x = torch.tensor(X, requires_grad=True)
            calls.append((x, affine.apply(x), affine.plain(np.ones_like(X))))
            affine.change()
        for x, y, slope in calls:
            assert_allclose(torch.autograd.grad(y.sum(), x)[0], slope)


def test_jax():
    jax, affine, calls = pytest.importorskip("jax"), Affine(), []
    for _ in range(4):
        calls.append((affine.apply(jax.numpy.asarray(X)), jax.vjp(affine.apply, X)[1], affine.plain(np.ones_like(X))))
        affine.change()
    for y, backward, slope in calls:
        assert_allclose(y, X * slope)
        assert_allclose(backward(np.ones_like(X))[0], slope)


def test_jax_arrays_that_are_captured():
    jnp, affine = pytest.importorskip("jax.numpy"), Affine()
    kernel = actkit.kernel(lambda x: x * jnp.square(affine.weight))
    for step in range(3):
        affine.weight = jnp.full(3, float(step))
        assert_allclose(affine.apply(jnp.asarray(X)), X * 2 * step)
        assert_allclose(kernel(jnp.asarray(X)), X * step**2)


def test_a_captured_integer_array_does_not_wrap_on_jax():
    jnp, offsets = pytest.importorskip("jax.numpy"), np.int64([1, 2, 3])
    kernel = actkit.kernel(lambda x: x + offsets)
    for offsets[0] in (1, 2**40, 5):
        assert_allclose(kernel(jnp.asarray(X)), X + offsets)


@pytest.fixture
def model():
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.affine = Affine()

        @actkit.kernel
        def forward(self, x):
            return self.affine.plain(x) if self.training else -x

    torch.compiler.reset()
    return Model()


def test_a_module_follows_its_mode(model):
    x = pytest.importorskip("torch").tensor(X)
    for _ in range(2):
        assert_allclose(model.train()(x), model.affine.plain(X))
        assert_allclose(model.eval()(x), -X)


@pytest.mark.usefixtures("torch_can_compile")
def test_torch_compile_follows_the_state_and_compiles_only_for_a_change(model):
    import torch
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, x = CompileCounterWithBackend("aot_eager"), torch.tensor(X, requires_grad=True)
    compiled = torch.compile(lambda x: model(x) + 1, fullgraph=True, backend=counter)
    changes = [model.train, model.affine.change, lambda: model.affine.weight.fill(7), model.eval]
    for change in changes:
        change()
        slope = model.affine.plain(np.ones_like(X)) if model.training else -np.ones_like(X)
        for _ in range(2):
            assert_allclose((y := compiled(x)).detach(), X * slope + 1)
            assert_allclose(torch.autograd.grad(y.sum(), x)[0], slope)
    assert counter.frame_count == len(changes)


@pytest.mark.usefixtures("torch_can_compile")
def test_torch_compile_of_a_method_leaves_a_lazy_module_alone(monkeypatch):
    torch, affine = pytest.importorskip("torch"), Affine()
    compiled = torch.compile(lambda x: affine.apply(x), backend="eager", fullgraph=True)

    class Lazy:
        @property
        def __class__(self):
            monkeypatch.setitem(sys.modules, f"imported_late_{len(sys.modules)}", sys)
            return Lazy

    monkeypatch.setitem(sys.modules, "lazy", Lazy())
    assert_allclose(compiled(torch.tensor(X)), affine.plain(X))


@pytest.mark.parametrize("name", ["torch._C._dynamo.guards.RootGuardManager", "torch._dynamo.source.GlobalStateSource"])
@pytest.mark.usefixtures("torch_can_compile")
def test_without_a_private_name_a_call_is_a_graph_break(monkeypatch, name):
    torch, affine = pytest.importorskip("torch"), Affine()
    torch.compiler.reset()
    x, stateless = torch.tensor(X), actkit.kernel(lambda x: x * 2)
    compiled = torch.compile(lambda x: affine.apply(x + 1) - 1, backend="aot_eager")
    monkeypatch.delattr(name)
    for _ in range(3):
        assert_allclose(compiled(x), affine.plain(X + 1) - 1)
        affine.change()
    compiled = torch.compile(lambda x: stateless(x), backend="aot_eager")
    assert_allclose(compiled(x), X * 2)
    stateless.__wrapped__.__code__ = (lambda x: x * 3).__code__
    assert_allclose(compiled(x), X * 3)


@pytest.mark.usefixtures("torch_can_compile")
def test_a_captured_tensor_is_read_as_it_is_at_each_call():
    torch = pytest.importorskip("torch")
    x, weight = torch.tensor(X, requires_grad=True), torch.ones(X.shape)
    kernel = actkit.kernel(lambda x: x * weight)
    for run in (kernel, torch.compile(lambda x: kernel(x), backend="aot_eager")):
        for gain in (2, 3, 4):
            weight.fill_(gain)
            assert_allclose(run(x.detach()), X * gain)
            assert_allclose(torch.autograd.grad(run(x).sum(), x)[0], np.full_like(X, gain))
    weight.requires_grad_()
    assert_allclose(torch.autograd.grad(kernel(x).sum(), weight)[0], X)
    with pytest.raises(actkit.TraceError, match="gradient"):
        actkit.kernel(lambda x: x + weight)(x)


@pytest.mark.usefixtures("torch_can_compile")
def test_a_compiled_function_may_change_the_state_itself():
    torch, affine, gains = pytest.importorskip("torch"), Affine(), [1.0]
    kernel = actkit.kernel(lambda x: x * gains[0])

    def by_attribute(x, gain):
        affine.gain = gain
        return affine.apply(x)

    def by_item(x, gain):
        gains[0] = gain
        return kernel(x)

    for function, weight in ((by_attribute, affine.weight), (by_item, 1)):
        compiled = torch.compile(function, backend="aot_eager")
        for gain in (3.0, 4.0, 3.0):
            assert_allclose(compiled(torch.tensor(X), gain), X * weight * gain)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.usefixtures("torch_can_compile")
def test_torch_compile_leaves_a_draw_out_of_its_graph():
    torch, rng, twin = pytest.importorskip("torch"), np.random.default_rng(0), np.random.default_rng(0)
    kernel = actkit.kernel(lambda x: x + rng.random())
    compiled = torch.compile(lambda x: kernel(x * 2), backend="aot_eager")
    for _ in range(3):
        assert_allclose(compiled(torch.tensor(X)), X * 2 + twin.random(), rtol=1e-6)
