"""Python that a formula shares with its plain function: type tests, methods, masks, axes, and two traps."""

import dataclasses
import gc
import inspect
import numbers
import pickle
import random
import weakref

import numpy as np
import pytest
from numpy.random import uniform

import actkit
from tests.arrays import assert_same, sample
from tests.call.test_kernels import run

pytestmark = pytest.mark.filterwarnings("error::actkit.TraceWarning")
no_cupy = pytest.mark.no_cupy


@pytest.mark.parametrize(
    "test",
    [
        np.isscalar,
        lambda s: isinstance(s, float),
        lambda s: isinstance(s, int),
        lambda s: isinstance(s, numbers.Integral),
        lambda s: isinstance(s, np.floating),
        lambda s: isinstance(s, str),
        lambda s: np.isscalar(s * 2),
    ],
)
def test_a_number_answers_type_tests_as_itself(test):
    kernel, alone = actkit.kernel(lambda x, s: x * 2 if test(s) else x), actkit.kernel(lambda s: s * 0 + test(s))
    for s in [2.0, 2, np.float32(2), np.int8(2), np.float64(2), np.ones(1), 3.0, 3]:
        assert kernel(np.ones(1), s) == 1 + test(s)
    if not test(np.ones(1)) and test.__name__ == "isscalar":
        assert alone(2.0) == 1 and alone(np.ones(1)) == 0


def test_a_computed_number_and_a_length_answer_too():
    def formula(x, n):
        assert isinstance(x.shape[0], int) and isinstance(n + 1, int) and isinstance(n / 2, float)
        assert isinstance(x, np.ndarray) and not isinstance(x, float)
        return x

    assert actkit.kernel(formula)(np.ones(1), 3) == 1


@no_cupy
def test_a_number_that_is_used_as_an_axis_becomes_static(backend):
    def formula(x, /, axis, scale):
        return (x - x.max(axis, keepdims=True)) * scale + np.min(x, axis=axis - 1, keepdims=True) * axis

    kernel, x = actkit.kernel(formula), sample((3, 4))
    for axis, scale in [(0, 2), (1, 2), (0, 3), (np.int64(1), 3), (-1, 4), (np.int64(0), 3), (1, 5)]:
        assert_same(run(backend, kernel, x, axis=axis, scale=scale), formula(x, int(axis), scale))
        assert_same(backend.numpy(kernel(backend.array(x), axis, scale)), formula(x, int(axis), scale))


def test_an_axis_is_traced_once_for_each_value_and_reaches_inner_kernels(counts):
    kernel, x = actkit.kernel(lambda x, dim=-1: actkit.softmax(x, axis=dim)), sample((3, 4))
    results = [kernel(x, dim) for dim in (0, 1, 0, 1)] + [kernel(x), kernel(x)]
    assert counts["traces"] == 3
    for result, dim in zip(results, (0, 1, 0, 1, -1, -1)):
        assert_same(result, actkit.softmax(x, dim))
    with pytest.raises(TypeError, match="pass an integer"):
        actkit.kernel(lambda x, axis: x - x.max(axis, keepdims=True))(x, 1.0)


def srgb(x):
    y, high = x / 16, x > 0.5
    y[high] = np.sqrt(x[high] + 1) * 2
    return y


def both_sides(x):
    y, low = np.empty_like(x), x < 0
    y[low], y[~low] = -x[low], x[~low] * x[~low] - x.max()
    return y


def updating(x):
    x[x < 0] *= -2
    x[x > 6] = x.min()
    x[np.isnan(x)] = 0
    return x


def a_copy_is_selected(x):
    part = x[x > 0]
    part += 1
    part[part > 4] = 4
    y = x * 2
    y[x > 0] = part
    return y + x


def by_rows(x):
    rows = np.arange(6) % 2 == 0
    x[rows] = x[rows] + 1
    return x


def a_mask_is_narrowed(x):
    keep = x > 0
    keep[x > 5] = 0
    return keep


def whole(x):
    y = alias = x + 1
    y[...] = x * 2
    y[:] = y + 1
    return alias


@pytest.mark.skip_on(
    "torch", reason="torch's sqrt is not always correctly rounded", when=lambda formula, **_: formula is srgb
)
@no_cupy
@pytest.mark.parametrize(
    "formula", [srgb, both_sides, updating, a_copy_is_selected, by_rows, a_mask_is_narrowed, whole]
)
def test_assignment_through_a_mask(backend, formula):
    x = backend.array(sample((6, 6)))
    assert_same(backend.numpy(actkit.kernel(formula)(x)), formula(sample((6, 6))))
    assert_same(backend.numpy(x), sample((6, 6)))


@dataclasses.dataclass
class Scaler:
    factor: float

    @actkit.kernel
    def scale(self, x, /, shift=0):
        return x * self.factor + shift

    @actkit.kernel
    def twice(self, /, x):
        return self.scale(self.scale(x))

    unbound = actkit.kernel(lambda x: -x)
    built_in = actkit.relu


@pytest.mark.writes
def test_a_kernel_whose_first_parameter_is_self_is_a_method(backend):
    x, double, triple = sample(5), Scaler(2), Scaler(3)
    for _ in range(2):
        assert_same(backend.numpy(double.scale(backend.array(x), 1)), x * 2 + 1)
        assert_same(backend.numpy(triple.twice(backend.array(x))), x * 9)
        assert_same(backend.numpy(Scaler.scale(triple, backend.array(x))), x * 3)
        given = backend.array(x)
        assert double.scale(given, inplace=True) is given
        assert_same(backend.numpy(given), x * 2)


def test_a_bound_kernel_acts_as_a_method_does(counts):
    x, scaler = sample(5), Scaler(2)
    bound = scaler.scale
    assert (bound.__name__, bound.__self__, str(inspect.signature(bound))) == ("scale", scaler, "(x, /, shift=0)")
    assert "backend: numpy" in bound.explain(x)
    for _ in range(3):
        scaler.scale(x)
    assert counts["checks"] == 2
    assert_same(pickle.loads(pickle.dumps(bound))(x), x * 2)


def test_a_method_does_not_keep_its_object_or_confuse_it_with_a_later_one():
    x = sample(5)
    for factor in range(20):
        scaler = Scaler(factor)
        assert_same(scaler.scale(x), x * factor)
        reference = weakref.ref(scaler)
        del scaler
        gc.collect(0)
        assert reference() is None


def test_other_kernels_do_not_bind_and_data_may_be_named_self():
    x, negated = sample(5), actkit.kernel(lambda self: -self)
    assert_same(Scaler(2).unbound(x) + Scaler(2).built_in(x), np.maximum(x, 0) - x)
    for value in (x, x + 1, 2.0, 3.0, [1.0]):
        assert_same(np.asarray(negated(value)), -np.asarray(value))
    assert negated(x, inplace=True) is x


GENERATOR, LEGACY, PYTHONS = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)


def jitter():
    return GENERATOR.normal()  # drawn


def in_a_helper(x):
    return x * jitter()


def on_an_earlier_line(x):
    scale = np.random.uniform()  # drawn
    return x * scale


def from_a_closure(generator):
    return lambda x: x + generator.random(3)  # drawn


class Augmenter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def draw(self):
        return self.rng.random()  # drawn

    def __call__(self, x):
        return x * self.draw()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * np.random.uniform(),  # drawn
        lambda x: x * uniform(),  # drawn
        lambda x: x * random.random(),  # drawn
        lambda x: x * random.gauss(0, 1),  # drawn
        lambda x: x * LEGACY.rand(),  # drawn
        lambda x: x * PYTHONS.random(),  # drawn
        lambda x: x * sum(GENERATOR.random() for _ in "ab"),  # drawn
        lambda x: x * np.random.default_rng().random(),  # drawn
        lambda x, rng=GENERATOR: x * rng.random(),  # drawn
        lambda x: x * next(map(eval, ["np.random.rand()"])),  # drawn
        in_a_helper,
        on_an_earlier_line,
        from_a_closure(np.random.default_rng(1)),
        Augmenter(),
        Augmenter().__call__,
    ],
)
def test_a_random_draw_gets_a_warning_at_its_line(formula):
    kernel = actkit.kernel(formula, static=["rng"] * ("rng" in inspect.signature(formula).parameters))
    with pytest.warns(actkit.TraceWarning, match="pass it as an argument") as caught:
        kernel(sample(3))
    (warning,) = caught
    assert warning.filename == __file__ and issubclass(actkit.TraceWarning, UserWarning)
    with open(__file__) as file:
        assert file.readlines()[warning.lineno - 1].endswith("# drawn\n")


def test_a_generator_that_is_not_drawn_from_or_is_seeded_gets_none():
    def formula(x, noisy):
        return x + (GENERATOR.random() if noisy else np.random.default_rng(0).random())

    assert actkit.kernel(formula)(0.0, False) == np.random.default_rng(0).random()


VIEWS = {
    "a first axis": lambda y: y[None],
    "a middle axis": lambda y: y[:, None],
    "a last axis": lambda y: y[..., None],
    "a view of a view": lambda y: y[None][:, :, None],
    "expand_dims": lambda y: np.expand_dims(y, (0, 2)),
    "asarray": lambda y: y.__array_namespace__().asarray(y),
    "astype without a copy": lambda y: y.astype(np.float32, copy=False),
    "real": np.real,
    "a copy by astype": lambda y: y.astype(np.float32),
    "a copy by another type": lambda y: y.astype(np.float16, copy=False),
    "a copy of a view": lambda y: y[None].copy(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_an_assignment_reaches_the_views_of_an_array(name):
    view_of = VIEWS[name]

    def formula(x):
        y, total = x * 2, x.sum(-1)
        view, sibling, column = view_of(y), y[:, None], total[:, None]
        y += 1
        view *= 2
        view[view < 0] = 0
        column -= 3
        return y, view, sibling, total, y - total[:, None]

    x = np.float32([[1, -2, 3], [4, 0.5, -6]])
    for found, true in zip(actkit.kernel(formula)(x), formula(x), strict=True):
        assert_same(found, true)


def test_a_gradient_passes_through_an_assignment_to_a_view():
    def formula(x):
        y = x * 2
        view = y[:, None]
        view *= x[:, None]
        return y

    x = np.float32([[1, -2, 3], [4, 0.5, -6]])
    assert_same(actkit.vjp(actkit.kernel(formula))(1, x), 4 * x)
