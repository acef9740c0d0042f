"""Record ufuncs, operators, conversions and NumPy's other element-wise functions."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from actkit.fusion.lazy.choices import EXACT_EXPONENTS, name_of
from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import NUMBER_METAS, ArrayMeta, Unfused, dense_meta
from actkit.fusion.lazy.recording import assign, deferred, writable
from actkit.fusion.lazy.values import LazyOp, LazyValue, are_equal
from actkit.fusion.numpy_ops import fast_path, graphs
from actkit.fusion.numpy_ops.operands import as_operand, items_of, meta_of, shape_of, unmasked
from actkit.fusion.numpy_ops.templates import OpTemplate, StaticArgs, cached, result_meta, template_of, tried
from actkit.ir import types
from actkit.ir.node import Node

_NAMES = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
    **{"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"},
}
OPERATORS = {getattr(operator, f"__{name}__"): getattr(np, ufunc) for name, ufunc in _NAMES.items()} | {abs: np.abs}
IN_PLACE = {getattr(operator, f"__i{name}__", None): getattr(np, ufunc) for name, ufunc in _NAMES.items()}
del IN_PLACE[None]

SPECIAL_EXPONENTS = (*EXACT_EXPONENTS, 3)
_FEWEST_BYTES_REUSED = 1 << 18  # from this size on, NumPy's operators write into an operand that is a temporary
# NumPy has vector code for these on every common processor, so a pass saves under a nanosecond for each element.
_QUICK = frozenset(name_of(np, each, "float32") for each in (np.exp, np.log, np.sin, np.cos, np.tanh))
_FEWEST_FOR_QUICK = 1 << 16
_NO_ARGS = StaticArgs()


def _on_one_mask(operands: Sequence[Any]) -> tuple[Sequence[Any], LazyValue | None]:
    """The operands, and the mask if all are numbers or x[mask] for one mask. Other selections are materialized."""
    selections = [each for each in operands if type(each) is Deferred and each.mask is not None]
    if not selections:
        return [*map(as_operand, operands)], None
    mask, shape = selections[0].mask, selections[0].lengths
    assert mask is not None
    are_alike = all(each.lengths == shape and each.mask and are_equal(each.mask, mask) for each in selections)
    if are_alike and len(selections) == sum(type(each) not in NUMBER_METAS for each in operands):
        return operands, mask
    return [as_operand(unmasked(each)) for each in operands], None


# Ufuncs and operators


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    return _to_new_array(OPERATORS[function], function, operands, _NO_ARGS)


def operate_in_place(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if type(a) in NUMBER_METAS:
        return operate(getattr(operator, f"__{function.__name__[1:]}__"), a, b)
    return _to_out(IN_PLACE[function], function, (a, b), _NO_ARGS, a, True)


def call_ufunc(ufunc: Any, function: Any, /, *args: Any, where: Any = True, **keywords: Any) -> Any:
    """`function` is the ufunc itself, or CuPy's of the same name."""
    operands, outs = args[: ufunc.nin], [*args[ufunc.nin :]]
    if "out" in keywords:
        out = keywords.pop("out")
        outs.append(out[0] if type(out) is tuple and len(out) == 1 else out)
    if len(outs) > 1 or len(operands) < ufunc.nin or [*keywords] not in ([], ["dtype"], ["casting"]):
        raise Unfused("it has arguments that are not fused")
    if outs and outs[0] is not None:
        return _to_out(ufunc, function, operands, StaticArgs(**keywords), outs[0], where)
    if where is not True:
        raise Unfused("it has where= but no out=")
    return _to_new_array(ufunc, function, operands, StaticArgs(**keywords))


def _to_new_array(ufunc: Any, function: Any, operands: Sequence[Any], static: StaticArgs) -> Any:
    operands, mask = _on_one_mask(operands)
    exponent = _exponent(operands) if ufunc is np.power else None
    template: OpTemplate = cached(_ufunc_template, ufunc, function, exponent, static, *map(meta_of, operands))
    for at in template.reusable:
        own, shape = operands[at], shape_of(operands[at])
        is_large = prod(shape) * template.meta.dtype.itemsize >= _FEWEST_BYTES_REUSED
        if is_large and shape == shape_of(operands[1 - at]) and (type(own) is Deferred or own.base is None):
            raise Unfused("its result's memory order depends on whether NumPy can reuse a temporary")
    _check_bits(template, operands)
    return deferred(template.record(operands), template.meta, mask)


def _check_bits(template: OpTemplate, operands: Sequence[Any]) -> None:
    """A function with a loop is never replayed, so each of its passes must repay being recorded."""
    is_quick = (function := template.op.function) in _QUICK and pending.specialization.has_loop and not pending.is_fast
    is_worth_it = not is_quick or prod(shape_of(operands[0])) >= _FEWEST_FOR_QUICK
    if function and not pending.choices.may_record(function, is_worth_it):
        raise Unfused(f"{function} must have the library's own last bits")
    # With AVX-512, NumPy's last bits depend on the signs of the strides, which a later view of a recorded op changes.
    if function and template.is_reversed:
        pending.flush_early()
        raise Unfused("NumPy may have other last bits for a reversed array")


def _to_out(ufunc: Any, function: Any, operands: Sequence[Any], static: StaticArgs, out: Any, where: Any) -> Any:
    """`function` is a ufunc, or an operator such as `iadd`."""
    (*operands, where, target), _ = _on_one_mask([*operands, where, out])
    exponent, condition = _exponent(operands) if ufunc is np.power else None, None if where is True else meta_of(where)
    metas = [*map(meta_of, operands)]
    key = ufunc, ufunc if function in IN_PLACE else function, exponent, static, *metas
    template: OpTemplate = cached(_out_template, meta_of(target), condition, *key)
    _check_bits(template, operands)
    if function in IN_PLACE and template.is_exact and not (template.op.rounds or ufunc is np.power):
        fast_path.known.add((function, *metas), (template, True))
    target = writable(out)
    value = template.record(operands, shape_of(target))
    if where is True:
        assign(target, value)
    else:
        store(target, deferred(value, template.meta), where)
    return out


def _exponent(operands: Sequence[Any]) -> float | None:
    """The exponent of a power, if it is one that gets code of its own."""
    if type(exponent := operands[-1]) not in (int, float) or type(operands[0]) in (int, float):
        return None
    is_of_integers = type(exponent) is int and meta_of(operands[0]).dtype.kind != "f"
    return exponent if is_of_integers or exponent in SPECIAL_EXPONENTS else None


def _ufunc_template(ufunc: Any, function: Any, exponent: Any, static: StaticArgs, *metas: ArrayMeta) -> OpTemplate:
    # The result's type may depend on the exponent: bools ** 2 are int8.
    constants = [] if exponent is None else [exponent]
    count, dtype = len(metas) - len(constants), static.keywords.get("dtype")
    result = result_meta(tried(function, *metas[:count], *constants, **static.keywords), metas)
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    loop = tried(ufunc.resolve_dtypes, (*(meta.dtype for meta in metas), None), casting="unsafe", **signature)
    if any(each.name not in types.BY_NAME for each in loop):
        raise Unfused("NumPy has a special loop for these types")
    *loop_types, type = map(types.of, loop)
    # CuPy floors the rounded quotient, so that its 5.5 // 0.1 is 55 where NumPy's is 54.
    floors_otherwise = result.library is not np and ufunc in (np.floor_divide, np.remainder) and type.is_float
    # Where NumPy does not take a power of 0.5 for a square root, it has other last bits, and is inf for -inf.
    is_no_root = exponent == 0.5 and result.library is np and not _takes_root(function, loop[0], 0.5)
    if type != result.type or floors_otherwise or is_no_root:
        raise Unfused("the library has a rule of its own for these types")

    order = _order_of_ties(ufunc, result, metas) if ufunc in (np.minimum, np.maximum, np.fmin, np.fmax) else 1

    # NumPy may also take a square root for an exponent that is one of its own scalars, or an array of one element.
    is_one_float = ufunc is np.power and not metas[1].is_weak and metas[1].size == 1 and metas[1].type.is_float
    may_be_root = is_one_float and result.library is np and _takes_root(function, loop[0], metas[1].sample() / 2)

    def build(*args: Node) -> Node:
        if exponent is not None:
            return graphs.power(args[0], exponent)
        return graphs.power_or_root(*args) if may_be_root else graphs.ufunc(ufunc.__name__, args[:: order or 1], type)

    def by_library(*args: LazyValue) -> Any:
        arrays = [_forwards(pending.computed(result.library, arg)) for arg in args[:count]]
        arrays = [x[()] if isinstance(x, np.ndarray) else x for x in arrays]  # CuPy takes a scalar, but no 0-d array
        return result.library.asarray(function(*arrays, *constants, **static.keywords))

    template = template_of(build, metas, loop_types, result)
    if ufunc in graphs.INEXACT and type.is_float and exponent not in EXACT_EXPONENTS:
        template.op.function = name_of(result.library, getattr(function, "ufunc", ufunc), type)
        template.op.by_library = by_library
    template.op.rounds |= ufunc.__name__ in graphs.ROUNDING
    template.is_exact &= order != 0
    if function in OPERATORS and result.library is np and len(metas) == 2:
        are_alike = [(x.dtype, x.shape) == (result.dtype, result.shape) and x.axes != result.axes for x in metas]
        template.reusable = [at for at in (0, 1) if are_alike[at]]
    if not (static or template.reusable or template.op.rounds or ufunc is np.power) and template.is_exact:
        fast_path.known.add((function, *metas, fast_path.ABSENT)[:3], (template, False))
    return template


def _forwards(x: Any) -> Any:
    """An operand that a later view has reversed. It stays broadcast, which decides on NumPy's shortcuts for `power`."""
    if min(x.strides, default=0) >= 0:
        return x
    return np.broadcast_to(x[tuple(slice(None if stride else 1) for stride in x.strides)].copy("K"), x.shape)


def _order_of_ties(function: Callable[..., Any], result: ArrayMeta, metas: Sequence[ArrayMeta]) -> int:
    """Of zeros with unlike signs, the IR's extremes give the first. NumPy's choice varies with its version and the CPU.

    This is 1 if it too gives the first, -1 if it gives the last, and 0 if that depends on the layout or position.
    """
    if result.library is not np or not result.type.is_float:
        return 1
    are_first: set[bool] = set()
    for zero, as_arrays in product(map(result.dtype.type, (0.0, -0.0)), (False, True)):
        x = np.full(67, zero)  # long enough for a vector loop and its scalar tail
        y = function(x, *(-x if as_arrays and meta.shape else -zero for meta in metas[1:]))
        are_first.update(np.signbit(y) == np.signbit(zero))
    return (True in are_first) - (False in are_first)


def _takes_root(function: Any, dtype: Any, half: Any) -> bool:
    return bool(np.isnan(tried(function, np.full(2, -np.inf, dtype), half)).all())


def _out_template(out: ArrayMeta, where: ArrayMeta | None, *key: Any) -> OpTemplate:
    """The template that `_ufunc_template` gives for the key, with its result converted for `out`."""
    template, (_, function, _, static, *metas) = _ufunc_template(*key), key
    result_meta(tried(function, *metas, out=out, **({"where": where} if where else {}), **static.keywords), metas)
    own, op = template.op, LazyOp(graphs.cast(template.op.program.outputs[0], out.type, out.library))
    template, is_exact = OpTemplate(op, metas, out, template.number_types), template.is_exact
    template.is_exact &= is_exact
    op.function, op.rounds = own.function, own.rounds or (own.type.is_float and out.type.is_integer)
    op.by_library = lambda *args: own.by_library(*args).astype(out.dtype, copy=False)
    return template


# Assignments


def store(out: Any, source: Any, where: Any = True) -> None:
    """Record `np.copyto(out, source, "unsafe", where)`."""
    target = writable(out)
    operands = (source,) if where is True else (where, source, target)
    template: OpTemplate = cached(_store_template, meta_of(target), *map(meta_of, operands))
    assign(target, template.record(operands, shape_of(target)))


def _store_template(target: ArrayMeta, *metas: ArrayMeta) -> OpTemplate:
    result_meta(target.placeholder(()), metas)
    if len(metas) == 1:
        return template_of(lambda x: x, metas, [target.type], target)
    return template_of(graphs.where, metas, (types.bool_, target.type, target.type), target)


def copyto(function: Any, out: Any, source: Any, /, casting: str = "same_kind", where: Any = True) -> None:
    if type(casting) is not str or casting == "same_value":
        raise Unfused("it must check the values")
    operands = unmasked(out), as_operand(unmasked(source)), as_operand(unmasked(where))
    cached(_check_copyto, function, casting, *map(meta_of, operands))
    store(*operands)


def _check_copyto(function: Any, casting: str, out: ArrayMeta, source: ArrayMeta, where: ArrayMeta) -> bool:
    tried(function, out, source, casting, where)
    return True


# Conversions


def convert(function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Record any function that gives its first argument, or a copy of it in some type and order."""
    mask = x.mask if type(x) is Deferred else None
    static = StaticArgs(*args, **keywords)
    template = cached(_conversion_template, function, static, meta_of(x), mask and len(mask.shape))
    return x if template is True else template.defer([x], mask)


def _conversion_template(function: Any, static: StaticArgs, meta: ArrayMeta, mask_rank: Any) -> OpTemplate | bool:
    """True if the result is the very same array."""
    # A selection has the metadata of x, but the function must be asked about x[mask], with fewer axes and in C order.
    own = dense_meta(meta.library, meta.dtype, (2, *meta.shape[mask_rank:])) if mask_rank else meta
    if (copy := tried(function, x := own.sample(), *static.args, **static.keywords)) is x:
        return True
    result = result_meta(copy, [own])
    if meta.library.may_share_memory(copy, x) or copy.shape != x.shape or (mask_rank and not result.is_c_contiguous):
        raise Unfused("it gives a view, adds axes, or reorders a selection")
    if "same_value" in (*static.args, *static.keywords.values()):
        raise Unfused("it must check the values")
    result = dense_meta(meta.library, result.dtype, meta.shape, meta.axes) if mask_rank else result
    return _store_template(result, meta)


def filled_like(fill: Any, function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """With a `fill` of None, the result is left empty."""
    if len(args) > 2 or keywords.get("shape") is not None:
        raise Unfused("it has a shape of its own")
    template = cached(_filling_template, function, StaticArgs(*args, **keywords), meta_of(unmasked(x)))
    if fill is not None:
        return deferred(template.record([fill], shape_of(x)), template.meta)
    pending.free_dead(may_write=True)
    return template.meta.new_array(shape_of(x))


def full_like(function: Callable[..., Any], x: Any, /, fill_value: Any, *args: Any, **keywords: Any) -> Any:
    if type(fill_value) not in (int, float, bool):
        raise Unfused("its fill value is not a Python number")
    return filled_like(fill_value, meta_of(x).library.ones_like, x, *args, **keywords)


def _filling_template(function: Callable[..., Any], static: StaticArgs, meta: ArrayMeta) -> OpTemplate:
    result = result_meta(tried(function, meta, *static.args, **static.keywords), [meta])
    return _store_template(result, meta_of(0))


# Functions that convert their operands to the result's type


def _promoting(key: tuple[Any, ...], operands: Sequence[Any], call: Any, build: Any, conditions: int = 0) -> Deferred:
    """`call` takes the operands' samples, and `build` their nodes. The key must determine what both of them do.

    The first few operands may be `conditions`, which are converted to bool instead.
    """
    operands, mask = _on_one_mask(operands)
    template: OpTemplate = cached(_promoting_template, key, conditions, *map(meta_of, operands), call=call, build=build)
    return template.defer(operands, mask)


def _promoting_template(_: Any, conditions: int, *metas: ArrayMeta, call: Any, build: Any) -> OpTemplate:
    result = result_meta(tried(call, *metas), metas)
    template = template_of(build, metas, [types.bool_] * conditions + [result.type] * (len(metas) - conditions), result)
    template.op.rounds = getattr(build, "func", None) is graphs.round_
    return template


def where(function: Callable[..., Any], condition: Any, a: Any, b: Any, /) -> Any:
    return _promoting((function,), (condition, a, b), function, graphs.where, conditions=1)


def select(function: Callable[..., Any], condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = items_of(condlist), items_of(choicelist)
    if (count := len(conditions)) != len(choices):
        raise Unfused("its lists differ in length")

    def call(*args: Any) -> Any:
        return function(args[:count], args[count:-1], args[-1])

    return _promoting((function,), (*conditions, *choices, default), call, graphs.select, count)


def clip(function: Any, x: Any, /, *args: Any, **keywords: Any) -> Any:
    names = [*("min", "max", "out")[: len(args)], *(name.removeprefix("a_") for name in keywords)]
    if len(args) > 3 or not {"min", "max", "out"}.issuperset(names):
        raise Unfused("it has arguments that are not fused")
    given = dict(zip(names, (*args, *keywords.values())))
    sides = [name for name in ("min", "max") if given.get(name) is not None]

    def call(x: Any, *limits: Any) -> Any:
        """Spell the call as the user did: the function, the method and NumPy's versions name the limits differently."""
        values = [*map(dict(zip(sides, limits)).get, names)]
        return function(x, *values[: len(args)], **dict(zip(keywords, values[len(args) :])))

    operands, mask = _on_one_mask([x, *(given[side] for side in sides)])
    key = function, len(args), tuple(keywords)
    result = cached(_clip_template, key, (*sides,), *map(meta_of, operands), call=call).defer(operands, mask)
    if (out := given.get("out")) is not None:
        copyto(np.copyto, out, result)
    return result if out is None else out


def _clip_template(_: Any, sides: Sequence[str], *metas: ArrayMeta, call: Any) -> OpTemplate:
    result = result_meta(tried(call, *metas), metas)
    order = _order_of_ties(call, result, metas)

    def build(x: Node, *limits: Node) -> Node:
        low, high = map(dict(zip(sides, limits)).get, ("min", "max"))
        return graphs.clip(x, low, high, order or 1) if result.library is np else graphs.clip_as_cupy(x, low, high)

    template = template_of(build, metas, [result.type] * len(metas), result)
    template.is_exact &= order != 0
    return template


def round_(function: Callable[..., Any], x: Any, /, decimals: int = 0) -> Any:
    if type(decimals) is not int or meta_of(x).dtype.kind != "f" or abs(decimals) > 22:  # then 10**decimals is exact
        raise Unfused("only floats are rounded in a pass")
    operands, build = (x, 10.0 ** abs(decimals)), partial(graphs.round_, decimals)
    return _promoting((function, decimals), operands, lambda x, _: function(x, decimals), build)


def nan_to_num(function: Any, x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if meta_of(x).dtype.kind != "f" or type(copy) is not bool:
        raise Unfused("only floats have NaN")
    largest = float(np.finfo(meta_of(x).dtype).max)
    numbers = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    if any(type(number) not in (int, float) for number in numbers):
        raise Unfused("its replacements are not Python numbers")
    result = _promoting((function,), (x, *numbers), lambda x, *_: function(x), graphs.nan_to_num)
    if not copy:
        copyto(np.copyto, x, result)
    return result if copy else x
