"""float64 data, timestamps, ids and totals keep their digits in a kernel that works in float32."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same

EPOCH, ID = 1_750_000_000, 1_750_000_000_123_456_789
IDS, VALUES = np.int64([ID, ID + 1, -ID]), np.float32([1, -2, 3])


def run(backend, formula, *args, **keywords):
    given = [backend.array(x) if isinstance(x, np.ndarray) else x for x in args]
    result = actkit.kernel(formula)(*given, **keywords)
    return tuple(map(backend.numpy, result)) if isinstance(result, tuple) else backend.numpy(result)


@pytest.mark.also_on("jax")
@pytest.mark.parametrize("dtype", ["float64", "int32", "uint32", "int64", "uint64"])
def test_wide_data_stays_wide_until_it_meets_narrower_floats(backend, dtype):
    times = np.array([EPOCH + 1, EPOCH + 2, EPOCH + 4], dtype)
    assert_same(run(backend, lambda v, /, t, t0: v * (t - t0), VALUES, times, float(EPOCH)), np.float32([1, -4, 12]))


WIDE = {
    "a comparison": lambda v, /, t: np.where(t > EPOCH + 1.5, v, 0),
    "a selection": lambda v, /, t: v * (np.where(v > 0, t, float(EPOCH)) - EPOCH),
    "a mask as a factor": lambda v, /, t: v * (t * (v > 0) - (v > 0) * EPOCH),
    "a mean": lambda v, /, t: v * (t - t.mean()),
    "a mean that skips": lambda v, /, t: v * (t - np.nanmean(t)),
    "a deviation": lambda v, /, t: v * np.std(t),
    "a phase": lambda v, /, t: v * np.sin(t * 0.5),
    "a new array": lambda v, /, t: v * (np.ones_like(t) + t - EPOCH),
    "a truth value": lambda v, /, t: np.where(t * 1e-70, v, 0),
    "a built-in": lambda v, /, t: v * actkit.standardize(t, skipna=True),
}


@pytest.mark.no_cupy
@pytest.mark.parametrize("name", WIDE)
def test_every_kind_of_operation_keeps_it_wide(backend, name):
    times = np.float64([EPOCH + 1, EPOCH + 2, EPOCH + 4])
    result = run(backend, WIDE[name], VALUES, times)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, WIDE[name](np.float64(VALUES), times), rtol=1e-6)


def test_lists_and_captured_arrays_are_wide_too():
    times = np.float64([EPOCH + 1, EPOCH + 2, EPOCH + 4])
    assert_same(actkit.kernel(lambda v, /, t: v * (t - 1.75e9))(VALUES, times.tolist()), np.float32([1, -4, 12]))
    assert_same(actkit.kernel(lambda v, /, t0: v * (times - t0))(VALUES, 1.75e9), np.float32([1, -4, 12]))


def test_narrow_data_and_an_explicit_float32_end_it(backend):
    times, zeros = np.float64([EPOCH + 1] * 3), np.zeros(3, np.float32)
    for formula in (lambda v, /, t: t + v - 1.75e9, lambda v, /, t: v + (t.astype(np.float32) - 1.75e9)):
        assert_same(run(backend, formula, zeros, times), zeros)


def test_a_float32_scalar_is_narrow():
    assert actkit.kernel(lambda x: x + 1e8 - 1e8)(np.float32(1.5)) == 0


def test_a_gradient_reads_the_wide_value(backend):
    backward = actkit.vjp(actkit.kernel(lambda v, /, t, t0: v * (t - t0)), (0, 1))
    by_v, by_t = backward(1.0, backend.array(VALUES), np.float64([EPOCH + 1] * 3), 1.75e9)
    assert_same(backend.numpy(by_v), np.float32([1, 1, 1]))
    assert_same(backend.numpy(by_t), np.float64(VALUES))


def assigned(v, /, ids):
    ids = ids.copy()
    ids[v < 0] = 7
    return ids


SELECTIONS = {
    "itself": lambda v, /, ids: (v, ids),
    "max": lambda v, /, ids: ids.max(),
    "min with a start": lambda v, /, ids: np.min(ids, where=v > 0, initial=ID + 5),
    "where": lambda v, /, ids: np.where(v > 0, ids, 0),
    "select": lambda v, /, ids: np.select([v > 2, v > 0], [ids, ids.max()], 1),
    "maximum": lambda v, /, ids: np.maximum(ids, ids.min()),
    "clip": lambda v, /, ids: np.clip(ids, 0, ID),
    "its own dtype": lambda v, /, ids: (latest := ids.max()).astype(latest.dtype),
    "an assignment": assigned,
}


@pytest.mark.no_cupy
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_keeps_its_ids(backend, name, dtype):
    ids, formula = IDS.astype(dtype), SELECTIONS[name]
    result, true = run(backend, formula, VALUES, ids), formula(VALUES, ids)
    assert_same(*((result[1], true[1]) if name == "itself" else (result, true)))


def test_32_bit_ids_are_kept_where_the_float_type_would_round_them(backend):
    ids = np.int32([2**30 + 1, 5, -(2**30) - 1])
    assert_same(run(backend, SELECTIONS["where"], VALUES, ids), np.int32([ids[0], 0, ids[2]]))
    assert_same(run(backend, lambda ids: ids.max(), ids), np.float64(2**30 + 1))


def test_unsigned_ids_beside_a_negative_number_are_refused():
    fill, ids = actkit.kernel(lambda v, /, ids, other: np.where(v > 0, ids, other)), np.uint64([2**64 - 1, 2, 3])
    for _ in range(3):
        assert_same(fill(VALUES, ids, 0), np.uint64([2**64 - 1, 0, 3]))
    for other in (-1, IDS):
        with pytest.raises(actkit.TraceError, match=r"astype\(np.int64\)"):
            fill(VALUES, ids, other)
    assert fill(VALUES, ids, -1, dtype="float64")[1] == -1


def test_a_sum_of_integers_is_exact(backend):
    assert_same(run(backend, lambda x: x.sum(), np.full(1_000_001, 255, np.uint8)), np.int64(255_000_255))
    totals = run(backend, lambda v, ids: ((v > 0).sum(), np.sum(ids, where=v < 2, initial=2)), VALUES, IDS)
    assert_same(np.stack(totals), np.int64([2, 2 * ID + 3]))
    assert_same(run(backend, lambda x: (x + x).sum(), np.uint16([65535] * 3)), np.int64(6 * 65535))


def test_arithmetic_built_ins_and_dtype_still_give_floats(backend):
    for formula in (lambda ids: ids.max() + 1, lambda ids: np.maximum(ids, 0.5), lambda ids: ids.mean()):
        assert run(backend, formula, IDS).dtype == np.float64
    assert backend.numpy(actkit.relu6(backend.array(IDS))).dtype == np.float64
    assert_same(run(backend, lambda ids: ids.max(), IDS, dtype="float32"), np.float32(ID))


def test_ids_are_clipped_in_place():
    ids = IDS.copy()
    actkit.kernel(lambda ids: np.clip(ids, 0, ID))(ids, inplace=True)
    assert_same(ids, np.int64([ID, ID, 0]))


@pytest.mark.slow
def test_jax_without_64_bits_keeps_32_bit_ids_and_totals():
    jnp = pytest.importorskip("jax.numpy")
    latest, total = actkit.kernel(lambda t: (t.max(), t.sum()))(jnp.int32([2**30 + 1, 2]))
    assert (latest.item(), total.item()) == (2**30 + 1, 2**30 + 3)


def test_a_total_beyond_its_type_is_refused(backend):
    total, ordinary = actkit.kernel(lambda x: x.sum(-1)), np.int64([[2**62, 5], [-1, -2]])
    for _ in range(2):  # the second round runs by the binding
        assert backend.numpy(total(backend.array(ordinary))).tolist() == [2**62 + 5, -3]
        for beyond in (np.int64([[2**62, 2**62], [1, 2]]), np.int64([[-(2**62), -(2**62) - 9], [1, 2]])):
            with pytest.raises(ValueError, match="pass a float dtype="):
                backend.numpy(total(backend.array(beyond)))
            assert backend.numpy(total(backend.array(beyond), dtype="float64"))[0] == beyond[0].sum(dtype=float)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_a_total_is_checked_in_containers_and_under_fuse():
    total = actkit.kernel(lambda x: x.sum(0, keepdims=True))
    large = np.full((20_000, 2), 2**60)
    for run, x in [
        (total, np.uint64([2**63, 5])),
        (total, pytest.importorskip("pandas").DataFrame(large)),
        (actkit.fuse(lambda x: total(x + 1)), large),
    ]:
        with pytest.raises(ValueError, match="has no int64 value"):
            run(x)


@pytest.mark.slow
def test_jax_without_64_bits_refuses_a_total_beyond_32():
    jax = pytest.importorskip("jax")
    total = actkit.kernel(lambda x: x.sum())
    with jax.enable_x64(False):
        for run in (total, jax.jit(total), lambda x: jax.vmap(total)(x[None])):
            assert run(jax.numpy.int32([2**30, 5])) == 2**30 + 5
            with pytest.raises((ValueError, RuntimeError), match="has no int32 value"):
                run(jax.numpy.int32([2**30, 2**30, 5])).block_until_ready()


@pytest.mark.slow
@pytest.mark.parametrize("t", [np.float64([1.75e9 + 1, 1.75e9 + 3]), [1.75e9 + 1, 1.75e9 + 3]], ids=["array", "list"])
def test_jax_without_64_bits_keeps_numpy_parameters_wide(t):
    jax = pytest.importorskip("jax")
    ramp, captured = actkit.kernel(lambda v, /, t, t0: v * (t - t0)), np.asarray(t)
    with jax.enable_x64(False):
        v = jax.numpy.float32([2, 2])
        for run in (
            lambda v: ramp(v, t, 1.75e9),
            jax.jit(lambda v: ramp(v, t, 1.75e9)),
            jax.grad(lambda v: 2 * ramp(v, t, 1.75e9).sum()),
            lambda v: actkit.vjp(ramp)(v, v, t, 1.75e9),
            lambda v: ramp(v, captured, captured * 0 + 1.75e9),
            lambda v: ramp(v, np.int64(t) + 10**10, 11_750_000_000),
            lambda v: actkit.kernel(lambda v, /, t: v * (t - t.mean() + 2))(v, t),
            lambda v: actkit.kernel(lambda v, /, t: np.where(t > 1.75e9 + 2, 6, v))(v, t),
        ):
            assert_same(np.asarray(run(v)), np.float32([2, 6]))
