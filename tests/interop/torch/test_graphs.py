"""Kernels under `torch.compile`, `torch.export`, `torch.jit.trace` and the export to ONNX."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from reference.catalog import BY_NAME
from tests.interop.common import centred

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.slow,  # importing torch takes seconds
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]

scaled = actkit.kernel(lambda x, /, n, shift: x / n + shift)
moments_backward, onnx_elu = actkit.vjp(actkit.moments), actkit.onnx.lookup("Elu")


class Model(torch.nn.Module):
    """It has each kind of kernel and argument, and uses a dynamic length in three ways."""

    def __init__(self):
        super().__init__()
        self.factor = 3
        self.norm = actkit.torch.Layer(actkit.layer_norm, weight=torch.nn.Parameter(torch.linspace(1, 2, 4)))

    @actkit.kernel
    def stretch(self, x):
        return x * self.factor

    def forward(self, x):
        mean, variance = actkit.moments(x, axis=(0,))
        y = self.stretch(centred(self.norm(actkit.gelu(x.T.contiguous().T, approximate="tanh"))))
        y = y + moments_backward((mean, None), x, 0) + onnx_elu(variance, alpha=0.5)
        return scaled(y, x.shape[0], [1.0, 2, 3, 4])


def batch(rows):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows), requires_grad=True)


def with_gradients(model, x):
    y = model(x)
    return y, *torch.autograd.grad((y * y).sum(), [x, *model.parameters()])


@pytest.mark.usefixtures("torch_can_compile")
def test_compile_makes_one_graph_for_every_length():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter = Model(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows in (3, 7):
        torch.testing.assert_close(with_gradients(compiled, batch(rows)), with_gradients(model, batch(rows)))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("torch_can_compile")
def test_a_compiled_call_runs_the_compiled_loops_and_follows_its_kernel_and_numbers():
    def call(kernel, x, number):
        return kernel(x, number)

    compiled, x = torch.compile(call, fullgraph=True, backend="aot_eager"), batch(50)
    for kernel, number in [(actkit.softplus, 2.0), (actkit.celu, 2.0), (actkit.celu, 3.0)]:
        results = compiled(kernel, x, number), kernel(x, number)
        assert torch.equal(*results) and torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))
    with torch.profiler.profile() as profile:
        compiled(actkit.celu, x, 3.0)
    assert "actkit::kernel" in {event.name for event in profile.events()}


@pytest.mark.usefixtures("torch_can_compile")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_numpy_scalar_widens_no_more_in_a_compiled_call(dtype, backend):
    def call(x, number):
        return actkit.multiply(x, number), actkit.divide(x, np.sqrt(16.0))

    torch.compiler.reset()
    given = torch.tensor([2, -6], dtype=dtype), np.float64(0.5)
    results = torch.compile(call, fullgraph=True, backend=backend)(*given)
    assert [y.tolist() for y in results] == [[1, -3], [0.5, -1.5]]
    assert [y.dtype for y in results] == [y.dtype for y in call(*given)]


@pytest.mark.usefixtures("torch_can_compile")
def test_a_numpy_scalar_whose_value_or_type_is_needed_breaks_the_graph():
    by_type = actkit.kernel(lambda x, /, factor: x * factor if isinstance(factor, float) else x)
    axis, factor, mean = np.int64(0), np.float64(3), [*np.float32([1, 2])]

    def call(x):
        return actkit.softmax(x, axis), actkit.softmax(x, (axis,)), by_type(x, factor), actkit.subtract(x, mean)

    results = torch.compile(call, backend="aot_eager")(torch.ones(1, 2))
    assert [y.tolist() for y in results] == [[[1, 1]], [[1, 1]], [[3, 3]], [[0, -1]]]


def test_a_call_in_a_loop_that_the_compiler_has_given_up_on():
    double, ones = actkit.kernel(lambda x: x * 2), np.ones(1 << 21)

    def call(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = double(x) * float(actkit.exp(ones)[-1])
        return x

    compiled, x = torch.compile(call, backend="eager"), batch(3)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), x * (2 * np.e) ** 2)


@pytest.mark.skipif(torch.__version__ >= "2.7", reason="this torch is new enough")
def test_the_compiler_of_an_older_torch_is_told_which_it_needs():
    with pytest.raises(RuntimeError, match=r"needs torch 2\.7"):
        torch.compile(lambda x: actkit.relu(x), backend="eager")(batch(3))


@pytest.mark.usefixtures("torch_can_compile")
def test_a_compiled_call_may_write_in_place():
    x = torch.tensor([-1.0, 2])
    torch.compile(lambda x: actkit.relu(x, inplace=True), fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [0, 2]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_only_torchs_operators_and_any_length(strict):
    if strict and torch.__version__ < "2.11":
        pytest.skip("a strict export needs torch 2.11")
    model = Model()
    exported = torch.export.export(model, (batch(3),), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    assert not [node for node in exported.graph.nodes if "actkit" in str(node.target)]
    torch.testing.assert_close(exported.module()(batch(7)), model(batch(7)))


def test_a_trace_does_not_freeze_a_length():
    torch.jit.save(torch.jit.trace(lambda x: centred(x), torch.ones(3, 4)), stored := io.BytesIO())
    assert not torch.jit.load(io.BytesIO(stored.getvalue()))(torch.ones(6, 4)).any()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_onnx(function, x, dynamo):
    """The model's operators, and a function that runs it."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    options = {"input_names": ["x"], "opset_version": 20, "dynamo": dynamo}
    if dynamo:
        if torch.__version__ < "2.8":
            pytest.skip("this exporter does not yet say that it is at work, so a call becomes its formula's ops")
        pytest.importorskip("onnxscript")
        shapes = [{0: torch.export.Dim("rows")}]
        model = torch.onnx.export(Calling(function).eval(), (x,), dynamic_shapes=shapes, **options).model_proto
    else:
        torch.onnx.export(Calling(function), (x,), stored := io.BytesIO(), dynamic_axes={"x": [0]}, **options)
        model = onnx.load_from_string(stored.getvalue())
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return [node.op_type for node in model.graph.node], lambda x: session.run(None, {"x": x.numpy()})


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_built_in_is_as_few_onnx_nodes_as_torchs_own(dynamo):
    operators, _ = in_onnx(lambda x: actkit.softmax(actkit.gelu(actkit.gelu(x))), batch(3).detach(), dynamo)
    assert operators == ["Gelu", "Gelu", "Softmax"]


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_shared_slope_and_a_norm_of_several_axes_are_few_onnx_nodes_too(dynamo):
    slope, weight = torch.tensor([0.25]), torch.linspace(0.5, 2, 4).view(2, 2)

    def function(x):
        y = actkit.layer_norm(actkit.prelu(x, slope).view(-1, 2, 2), weight=weight, axis=(2, -2))
        return y, actkit.rms_norm(y, weight=weight, axis=(1, 2))

    x = batch(3).detach()
    operators, run = in_onnx(function, x, dynamo)
    assert {"PRelu", "LayerNormalization"} <= set(operators) and len(operators) - operators.count("Constant") < 15
    for found, wanted in zip(run(x), function(x), strict=True):
        assert_allclose(found, np.asarray(wanted), rtol=1e-4, atol=1e-5, strict=True)


def test_every_spelling_and_a_users_kernel_compute_the_same_in_onnx():
    from actkit.interop.torch.spellings import _SPELLINGS

    weight = torch.linspace(0.5, 2, 4)
    keywords = {
        **{name: function.keywords for name, function in BY_NAME.items()},
        **{name: {"alpha": 2.0} for name in ("elu", "celu")},
        "softplus": {"beta": 3.0},
        "prelu": {"weight": weight},
        "layer_norm": {"weight": weight, "bias": weight},
        "rms_norm": {"weight": weight},
    }

    def everything(x):
        results = [
            centred(x),
            actkit.softmax(x, None),
            actkit.hardsigmoid(x, alpha=0.2),
            actkit.gelu(x, approximate=True),
        ]
        for name in _SPELLINGS:
            operands = [x, x * x] if name in ("minimum", "maximum", "swiglu", "geglu") else [x]
            results.append(getattr(actkit, name)(*operands, **keywords.get(name, {})))
        return tuple(results)

    x = batch(9).detach() * 2
    for found, wanted in zip(in_onnx(everything, x[:3], dynamo=False)[1](x), everything(x), strict=True):
        assert_allclose(found, np.asarray(wanted), rtol=1e-4, atol=1e-5, strict=True)


total = actkit.kernel(lambda x: x.sum(-1))
with_gradient = actkit.kernel(lambda w, n: ((w * w).sum(), n.sum(-1)))
FITS, OVERFLOWS = torch.tensor([[2**62, 5], [1, 2]]), torch.tensor([[1, 2], [2**62, 2**62]])


def compiled_with(backend, function=lambda x: total(x)):
    return lambda: torch.compile(function, fullgraph=True, backend=backend)


RECORDED_TOTALS = {
    "aot_eager": compiled_with("aot_eager"),
    "training": compiled_with("aot_eager", lambda x, w=batch(3): with_gradient(w, x)[1]),  # noqa: B008
    "compiled vmap": compiled_with("aot_eager", lambda x: torch.vmap(lambda row: total(row))(x)),
    "export": lambda: torch.export.export(Calling(lambda x: total(x)), (FITS,)).run_decompositions().module(),
    "jit.trace": lambda: torch.jit.trace(lambda x: total(x), FITS),
    "vmap": lambda: torch.vmap(total),
    "functionalize": lambda: torch.func.functionalize(total),
    "grad": lambda: lambda x: torch.func.grad(with_gradient, has_aux=True)(torch.ones(2), x)[1],
}


@pytest.mark.usefixtures("torch_can_compile")
@pytest.mark.parametrize("name", RECORDED_TOTALS)
def test_a_total_beyond_its_type_is_refused_in_a_graph(name):
    function = RECORDED_TOTALS[name]()
    assert function(FITS).tolist() == [2**62 + 5, 3]
    message = "out of range" if name == "jit.trace" else "has no int64 value"
    with pytest.raises((ValueError, RuntimeError), match=message):
        function(OVERFLOWS)


def test_a_total_beyond_its_type_is_refused_in_onnx():
    run = in_onnx(total, FITS, dynamo=True)[1]
    assert run(FITS // 2**20)[0].tolist() == [2**42, 0]
    with pytest.raises(Exception, match="out of data bounds"):
        run(OVERFLOWS)
