import pytest

import actkit

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow  # importing torch takes seconds


class Image(torch.Tensor):
    pass


class Labelled(torch.Tensor):
    """Each result takes the label of the first operand that has one."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, Labelled):
                each.label = next((x.label for x in args if hasattr(x, "label")), None)
        return result


@pytest.fixture
def x():
    return torch.linspace(-3, 3, 24).reshape(4, 6)


def labelled(x, label):
    x = x.as_subclass(Labelled)
    x.label = label
    return x


def plain(x):
    return x.as_subclass(torch.Tensor)


def test_a_subclass_with_only_metadata_is_compiled_and_keeps_it(x):
    assert actkit.backend_for(labelled(x, 0)).name == "numpy" and "loop:" in actkit.gelu.explain(x.as_subclass(Image))
    for label in ("first", "repeated"):
        image, y = actkit.gelu(x.as_subclass(Image)), actkit.gelu(labelled(x, label))
        assert (type(image), type(y), y.label) == (Image, Labelled, label)
        assert torch.equal(plain(image), actkit.gelu(x)) and torch.equal(plain(y), actkit.gelu(x))
        assert actkit.layer_norm(x, weight=labelled(x[0], label), eps=0.5).label == label
        assert [each.label for each in actkit.minmax(labelled(x, label), 0)] == [label] * 2
        with torch.device("cpu"):  # a mode of torch's functions
            assert actkit.gelu(labelled(x, label)).label == label


def test_a_subclass_is_written_in_place_and_differentiated(x):
    y = labelled(x.clone(), "kept")
    assert actkit.silu(y, inplace=True) is y and y.label == "kept" and torch.equal(plain(y), actkit.silu(x))
    leaves = [x.clone().requires_grad_(), labelled(x, None).requires_grad_()]
    for leaf in 2 * leaves:
        actkit.mish(leaf).mul_(2).sum().backward()
    assert torch.equal(leaves[0].grad, plain(leaves[1].grad))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_a_repeated_call_on_a_subclass_is_still_checked_and_recorded(x):
    actkit.add(labelled(x, 0), x)
    with pytest.raises(ValueError, match=r"add: .*broadcast"):
        actkit.add(labelled(x, 0), x.T)
    assert actkit.add(labelled(x[:0], "empty"), x[:0]).label == "empty"
    traced = torch.jit.trace(lambda a: actkit.add(a.as_subclass(Image), a), x, check_trace=False)
    assert torch.equal(traced(x + 1), 2 * (x + 1))


def test_an_override_of_every_function_is_applied(x):
    class Rounded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                is_read = getattr(args[0], "is_rounded", False) and len(args) == 2
                return func(*[each.half() if is_read else each for each in args], **kwargs or {})

    rounded = x.as_subclass(Rounded)
    for rounded.is_rounded in (False, True):
        seen = x.half().float() if rounded.is_rounded else x
        assert torch.equal(actkit.multiply(rounded, x), seen * seen)


def singles_out(func):
    return func.__name__ == "tanh"


class ByName(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(torch.sin if func.__name__ == "tanh" else func, types, args, kwargs)


class ByHelper(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return torch.sin(*args) if singles_out(func) else super().__torch_function__(func, types, args, kwargs)


class ByBase(Labelled, ByName):
    pass


@pytest.mark.parametrize("kind", [ByName, ByHelper, ByBase])
def test_an_override_of_one_function_is_not_skipped(x, kind):
    assert actkit.backend_for(x.as_subclass(kind)).name == "array-api"
    assert torch.equal(plain(actkit.kernel(lambda a: actkit.tanh(a))(x.as_subclass(kind))), x.sin())


def test_an_operator_of_a_subclass_is_not_skipped_even_if_it_comes_later(x):
    class Saturating(torch.Tensor):
        pass

    saturating = x.as_subclass(Saturating)
    assert torch.equal(plain(actkit.add(saturating, saturating)), x + x)
    Saturating.__add__ = lambda a, b: torch.add(a, b).clamp(max=1)
    assert actkit.backend_for(saturating).name == "array-api"
