"""Record ufuncs, operators, conversions and NumPy's other element-wise functions."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, Parts
from actkit.fusion.lazy.metadata import LARGE, LIBRARIES, NUMBER_FORMS, Form, Unfused, dense_form, form_like, tried
from actkit.fusion.lazy.recording import (
    Options,
    Recipe,
    assign,
    converted,
    deferred,
    form_of,
    operand,
    recipe,
    recorded,
    remembered,
    shape_of,
    whole,
    writable,
)
from actkit.fusion.lazy.values import Value, are_equal, expanded
from actkit.fusion.numpy_ops import fast_path, graphs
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

_SPECIAL_EXPONENTS = (-1, 0.5, 1, 2, 3)
_SIMPLE = frozenset(_NAMES[name] for name in ("add", "sub", "mul", "neg", "abs", "and", "or", "xor", "invert"))
_FEWEST_BYTES_REUSED = 1 << 18  # from this size on, NumPy's operators write into an operand that is a temporary
NO_OPTIONS = Options()


def on_one_mask(operands: Sequence[Any]) -> tuple[list[Any], Value | None]:
    """The operands, and the mask if they are all numbers or x[mask] for one mask. Other selections are computed."""
    selections = [each for each in operands if type(each) is Deferred and each.mask is not None]
    if not selections:
        return [*map(operand, operands)], None
    mask, shape = selections[0].mask, selections[0].form.shape
    assert mask is not None
    are_alike = all(each.form.shape == shape and each.mask and are_equal(each.mask, mask) for each in selections)
    if are_alike and len(selections) == sum(type(each) not in NUMBER_FORMS for each in operands):
        return list(operands), mask
    return [operand(whole(each)) for each in operands], None


def _new(make: Callable[..., Recipe], key: Sequence[Any], operands: Sequence[Any]) -> Deferred:
    """`make` is given the key, and then the operands' forms."""
    operands, mask = on_one_mask(operands)
    found = remembered(make, *key, *map(form_of, operands))
    return deferred(recorded(found, operands), found.form, mask)


def _result_form(function: Callable[..., Any], forms: Sequence[Form], options: Options = NO_OPTIONS) -> Form:
    samples = [form.sample() for form in forms]
    result = form_like(tried(function, *samples, *options.args, **options.keywords), shape_of(forms))
    if any(form.library not in (None, result.library) for form in forms):
        raise Unfused("it moves data between libraries")
    return result


# Ufuncs and operators


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    values, mask = on_one_mask(operands)
    forms = [*map(form_of, values)]
    found = remembered(_operator_recipe, function, _exponent(OPERATORS[function], values), *forms)
    reusable = [each for each, own, other in zip(values, forms, forms[::-1]) if _is_reusable(own, other, found.form)]
    if any(type(each) is Deferred or each.base is None for each in reusable):
        raise Unfused("its result's memory order depends on whether NumPy can reuse a temporary")
    if not reusable and function is not operator.pow and found.form.size >= LARGE:
        fast_path.remember(function, forms, found)
    return deferred(recorded(found, values), found.form, mask)


def _operator_recipe(function: Callable[..., Any], exponent: float | None, *forms: Form) -> Recipe:
    return _ufunc_recipe(OPERATORS[function], function, exponent, NO_OPTIONS, *forms)


def _is_reusable(own: Form, other: Form, result: Form) -> bool:
    """Whether a temporary of this form would become the result, and give it another order than a new array has."""
    if own.axes == result.axes or own.library is not np or own.size * own.dtype.itemsize < _FEWEST_BYTES_REUSED:
        return False
    return (own.dtype, own.shape, own.shape) == (result.dtype, result.shape, other.shape)


def operate_in_place(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if type(a) in NUMBER_FORMS:
        return operate(getattr(operator, f"__{function.__name__[1:]}__"), a, b)
    return _into(a, True, IN_PLACE[function], function, (a, b), NO_OPTIONS)


def call_ufunc(ufunc: Any, function: Any, /, *args: Any, where: Any = True, **keywords: Any) -> Any:
    """`function` is the ufunc itself, or CuPy's of the same name."""
    operands, outs = args[: ufunc.nin], [*args[ufunc.nin :]]
    if "out" in keywords:
        out = keywords.pop("out")
        outs.append(out[0] if type(out) is tuple and len(out) == 1 else out)
    if (
        len(outs) > 1
        or len(operands) < ufunc.nin
        or not (keywords.keys() <= {"dtype"} or keywords.keys() == {"casting"})
    ):
        raise Unfused("it has arguments that are not fused")
    if outs and outs[0] is not None:
        return _into(outs[0], where, ufunc, function, operands, Options(**keywords))
    if where is not True:
        raise Unfused("it has where= but no out=")
    values, mask = on_one_mask(operands)
    forms = [*map(form_of, values)]
    found = remembered(_ufunc_recipe, ufunc, function, _exponent(ufunc, values), Options(**keywords), *forms)
    if not keywords and ufunc is not np.power and found.form.size >= LARGE:
        fast_path.remember(function, forms, found)
    return deferred(recorded(found, values), found.form, mask)


def _exponent(ufunc: Any, operands: Sequence[Any]) -> float | None:
    if ufunc is not np.power or type(exponent := operands[-1]) not in (int, float) or type(operands[0]) in (int, float):
        return None
    is_of_integers = type(exponent) is int and form_of(operand(operands[0])).dtype.kind != "f"
    return exponent if is_of_integers or exponent in _SPECIAL_EXPONENTS else None


def _ufunc_recipe(ufunc: Any, function: Any, exponent: float | None, options: Options, *forms: Form) -> Recipe:
    def with_exponent(x: Any, _: Any, **keywords: Any) -> Any:
        return function(x, exponent, **keywords)  # the type may depend on it: bools ** 2 are int8

    result = _result_form(function if exponent is None else with_exponent, forms, options)
    dtype = options.keywords.get("dtype")
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    loop = tried(ufunc.resolve_dtypes, (*(form.dtype for form in forms), None), casting="unsafe", **signature)
    if any(each.name not in types.BY_NAME for each in loop):
        raise Unfused("NumPy has a special loop for these types")
    *loop_types, type = map(types.of, loop)
    # CuPy floors the rounded quotient, so that its 5.5 // 0.1 is 55 where NumPy's is 54.
    floors_otherwise = result.library is not np and ufunc in (np.floor_divide, np.remainder) and type.is_float
    if type != result.type or floors_otherwise:
        raise Unfused("the library has a rule of its own for these types")

    def build(*args: Node) -> Node:
        return graphs.ufunc(ufunc.__name__, args, type) if exponent is None else graphs.power(args[0], exponent)

    found = recipe(build, forms, loop_types, result)
    is_simple = ufunc.__name__ in _SIMPLE and type != types.float16 and not options.keywords
    found.step.plain_ufunc = ufunc if is_simple and all(each == result.dtype for each in found.number_types) else None
    return found


def _into(out: Any, where: Any, ufunc: Any, function: Any, operands: Sequence[Any], options: Options) -> Any:
    """`function` is a ufunc, or an operator such as `iadd`."""
    operator_, function = (function, ufunc) if function in IN_PLACE else (None, function)
    (*operands, where, target), mask = on_one_mask([*operands, where, out])
    if type(out) not in (Deferred, *LIBRARIES) or (mask and not form_of(target).shape):
        raise Unfused("it writes to something other than a plain array")
    forms = [*map(form_of, operands)]
    found = remembered(_ufunc_recipe, ufunc, function, _exponent(ufunc, operands), options, *forms)
    remembered(
        _check_out, function, options, form := form_of(target), None if where is True else form_of(where), *forms
    )
    if operator_ and ufunc is not np.power and found.form.type == form.type:
        fast_path.remember(operator_, forms, found, in_place=True)
    target = writable(target)
    if where is True:
        assign(target, expanded(converted(recorded(found, operands), form), form.shape))
    else:
        write_where(target, where, deferred(recorded(found, operands), found.form))
    return out


def _check_out(function: Any, options: Options, out: Form, where: Form | None, *forms: Form) -> bool:
    if shape_of([*forms, out, where or out]) != out.shape:
        raise Unfused("its shapes do not broadcast")
    masking = {} if where is None else {"where": where.sample()}
    tried(function, *(form.sample() for form in forms), out=out.sample(), **masking, **options.keywords)
    return True


def write_where(target: Any, mask: Any, new: Any) -> None:
    """`target` has come from `writable`. The new values are converted as by an assignment."""
    found = remembered(_masked_write_recipe, *map(form_of, (mask, new, target)))
    assign(target, recorded(found, (mask, new, target)))


def _masked_write_recipe(mask: Form, new: Form, target: Form) -> Recipe:
    return recipe(graphs.where, (mask, new, target), (types.bool_, target.type, target.type), target)


# Conversions


def convert(function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Any function that gives its first argument, or a copy in some type and order."""
    options = Options(*args, **keywords)
    if type(x) is Deferred and x.mask is not None:
        found = remembered(_selection_conversion_recipe, function, options, x.form, len(x.mask.shape))
    else:
        found = remembered(_conversion_recipe, function, options, form_of(x))
    return x if found is True else deferred(recorded(found, [x]), found.form, x.mask if type(x) is Deferred else None)


def _selection_conversion_recipe(function: Any, options: Options, form: Form, mask_ndim: int) -> Recipe | bool:
    """`form` is that of x. The function must be asked about x[mask], which has fewer axes and is in C order."""
    shape = (2, *form.shape[mask_ndim:])
    found = _conversion_recipe(function, options, dense_form(form.library, form.dtype, shape, range(len(shape))))
    if isinstance(found, bool):
        return found
    if not found.form.is_c_contiguous:
        raise Unfused("it reorders a selection")
    return found._replace(form=dense_form(form.library, found.form.dtype, form.shape, form.axes))


def _conversion_recipe(function: Callable[..., Any], options: Options, form: Form) -> Recipe | bool:
    """True if the result is the very same array."""
    sample = form.sample()
    if (result := tried(function, sample, *options.args, **options.keywords)) is sample:
        return True
    new = form_like(result, form.shape)
    if new.library is not form.library or new.library.may_share_memory(result, sample):
        raise Unfused("it gives a view, or moves data between libraries")
    if options.keywords.get("casting") == "same_value" or "same_value" in options.args:
        raise Unfused("it must check the values")
    return _copy_recipe(form, new)


def filled_like(fill: Any, function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """With a `fill` of None, it is left empty."""
    if len(args) > 2 or keywords.get("shape") is not None:
        raise Unfused("it has a shape of its own")
    found = remembered(_filling_recipe, function, Options(*args, **keywords), form_of(whole(x)))
    return found.form.new_array() if fill is None else deferred(recorded(found, [fill]), found.form)


def full_like(function: Callable[..., Any], x: Any, /, fill_value: Any, *args: Any, **keywords: Any) -> Any:
    if type(fill_value) not in (int, float, bool):
        raise Unfused("its fill value is not a Python number")
    return filled_like(fill_value, form_of(x).library.ones_like, x, *args, **keywords)


def _filling_recipe(function: Callable[..., Any], options: Options, form: Form) -> Recipe:
    result = _result_form(function, [form], options)
    return recipe(lambda fill: fill, [form_of(0)], [result.type], result)


# Other functions


def _in_result_type(build: Callable[..., Node], conditions: int, function: Any, *forms: Form) -> Recipe:
    """For a function that converts all its operands to the result's type, but for some conditions that come first."""
    result = _result_form(function, forms)
    return recipe(build, forms, [types.bool_] * conditions + [result.type] * (len(forms) - conditions), result)


def where(function: Callable[..., Any], condition: Any, a: Any, b: Any, /) -> Any:
    return _new(_in_result_type, (graphs.where, 1, function), (condition, a, b))


def select(function: Callable[..., Any], condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = map(items_of, (condlist, choicelist))
    if len(conditions) != len(choices):
        raise Unfused("its lists differ in length")
    return _new(_select_recipe, (function, len(choices)), (*conditions, *choices, default))


def items_of(sequence: Any) -> Sequence[Any]:
    if type(sequence) not in (Parts, list, tuple):
        raise Unfused(f"it takes its arrays from a {type(sequence).__name__}")
    items: Sequence[Any] = sequence.items if type(sequence) is Parts else sequence
    return items


def _select_recipe(function: Callable[..., Any], count: int, *forms: Form) -> Recipe:
    def build(*args: Node) -> Node:
        pairs = zip(args[:count][::-1], args[count:-1][::-1])
        return reduce(lambda otherwise, pair: graphs.where(pair[0], pair[1], otherwise), pairs, args[-1])

    return _in_result_type(build, count, lambda *args: function(args[:count], args[count:-1], args[-1]), *forms)


def clip(function: Any, x: Any, /, *args: Any, **keywords: Any) -> Any:
    remembered(_check_clip, function, form_of(operand(x)).library or np, len(args), *keywords)
    given = dict(zip(("min", "max", "out"), args)) | {name.removeprefix("a_"): each for name, each in keywords.items()}
    limits, out = (given.get("min"), given.get("max")), given.get("out")
    sides = tuple(limit is not None for limit in limits)
    result = _new(_clip_recipe, (function, sides), (x, *(limit for limit in limits if limit is not None)))
    return result if out is None else _copied_to(out, result)


def _check_clip(function: Any, library: Any, count: int, *names: str) -> bool:
    """The function and the method name their bounds differently, and so do NumPy's versions."""
    if count > 3 or not {"a_min", "a_max", "min", "max", "out"}.issuperset(names):
        raise Unfused("it has arguments that are not fused")
    tried(function, library.ones(1), *(0, 1, None)[:count], **{name: None if name == "out" else 0 for name in names})
    return True


def _clip_recipe(function: Any, sides: tuple[bool, bool], *forms: Form) -> Recipe:
    names = [name for name, is_given in zip(("maximum", "minimum"), sides) if is_given]

    def build(x: Node, *limits: Node) -> Node:
        return reduce(lambda y, pair: graphs.ufunc(pair[0], (y, pair[1]), x.type), zip(names, limits), x)

    def build_as_cupy(x: Node, *limits: Node) -> Node:
        """It ignores a limit that is NaN, and gives the upper one if they cross, even where x is NaN."""
        y, low, high = x, limits[0], limits[-1]
        for a, b, limit, applies in [(high, x, high, sides[1]), (x, low, low, sides[0]), (high, low, high, all(sides))]:
            y = graphs.where(graphs.ufunc("less", (a, b), types.bool_), limit, y) if applies else y
        return y

    def call(x: Any, *limits: Any) -> Any:
        return function(x, limits[0] if sides[0] else None, limits[-1] if sides[1] else None)

    is_cupy = any(sides) and any(form.library not in (None, np) for form in forms)
    return _in_result_type(build_as_cupy if is_cupy else build, 0, call, *forms)


def _copied_to(out: Any, result: Deferred) -> Any:
    """As by a ufunc's `out=`."""
    form = form_of(target := whole(out))
    if result.mask or form.shape != result.form.shape or not np.can_cast(result.form.dtype, form.dtype, "same_kind"):
        raise Unfused("its out= has another shape or kind of type")
    if form.library is not result.form.library:
        raise Unfused("it moves data between libraries")
    copy_to(target, result)
    return out


def copy_to(out: Any, source: Any) -> None:
    """The source's shape broadcasts to that of `out`."""
    target = writable(out)
    assign(target, recorded(remembered(_copy_recipe, form_of(source), form_of(target)), [source]))


def _copy_recipe(source: Form, target: Form) -> Recipe:
    found = recipe(lambda x: x, [source], [target.type], target)
    found.step.plain_ufunc = np.positive if source.type == target.type != types.bool_ else None
    return found


def round_(function: Callable[..., Any], x: Any, /, decimals: int = 0) -> Any:
    if type(decimals) is not int or form_of(x).dtype.kind != "f" or abs(decimals) > 22:  # then 10**decimals is exact
        raise Unfused("only floats are rounded in a pass")
    return _new(_round_recipe, (function, decimals), (x, 10.0 ** abs(decimals)))


def _round_recipe(function: Callable[..., Any], decimals: int, form: Form, number: Form) -> Recipe:
    first, second = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")

    def build(x: Node, scale: Node) -> Node:
        scaled = graphs.ufunc(first, (x, scale), x.type) if decimals else x
        whole = graphs.ufunc("rint", [scaled], x.type)
        return graphs.ufunc(second, (whole, scale), x.type) if decimals else whole

    return _in_result_type(build, 0, lambda x, _: function(x, decimals), form, number)


def nan_to_num(function: Any, x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if form_of(x).dtype.kind != "f" or type(copy) is not bool:
        raise Unfused("only floats have NaN")
    largest = float(np.finfo(form_of(x).dtype).max)
    numbers = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    if any(type(number) not in (int, float) for number in numbers):
        raise Unfused("its replacements are not Python numbers")
    result = _new(_nan_to_num_recipe, (function,), (x, *numbers))
    return result if copy else _copied_to(x, result)


def _nan_to_num_recipe(function: Any, *forms: Form) -> Recipe:
    def build(x: Node, *numbers: Node) -> Node:
        tests = (graphs.ufunc("isnan", [x], types.bool_), *(graphs.is_infinite(x, sign) for sign in (1, -1)))
        return reduce(lambda y, pair: graphs.where(pair[0], pair[1], y), zip(tests, numbers), x)

    return _in_result_type(build, 0, lambda x, *_: function(x), *forms)


def copy_where(function: Any, out: Any, source: Any, /, casting: str = "same_kind", where: Any = True) -> None:
    """`np.copyto`."""
    out, source, where = whole(out), operand(whole(source)), operand(whole(where))
    remembered(_check_copy, function, casting, *map(form_of, (out, source, where)))
    if where is True:
        copy_to(out, source)
    else:
        write_where(writable(out), where, source)


def _check_copy(function: Any, casting: str, *forms: Form) -> bool:
    if shape_of(forms) != forms[0].shape or casting == "same_value":
        raise Unfused("its shapes do not broadcast, or it must check the values")
    out, source, where = (form.sample() for form in forms)
    tried(function, out, source, casting, where)
    return True
