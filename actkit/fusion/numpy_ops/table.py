"""Which of the libraries' functions and methods are recorded, and by what. A handler takes the function first."""

import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.fusion.lazy.deferred import pending
from actkit.fusion.lazy.metadata import LARGE_FOR, LARGE_ON_GPU, LIBRARIES, NUMPY_SCALARS
from actkit.fusion.numpy_ops import assembly, complex_parts, elementwise, graphs, indexing, reductions
from actkit.support.imports import late_import
from actkit.support.lock import LOCK

Handler = Callable[..., Any]


def _rows(handler: Handler, names: str) -> dict[str, Handler]:
    return dict.fromkeys(names.split(), handler)


_FUNCTIONS_AND_METHODS: dict[str, Handler] = {
    **{name: partial(reductions.reduce, name) for name in reductions.NAMES},
    **_rows(elementwise.convert, "astype copy"),
    **_rows(indexing.view, "transpose swapaxes squeeze"),
    **_rows(indexing.reshape, "reshape ravel"),
    **{"clip": elementwise.clip, "round": elementwise.round_, "dot": assembly.matmul},
    "take": indexing.look_up,
}
_FUNCTIONS: dict[str, Handler] = {
    **_FUNCTIONS_AND_METHODS,
    **_rows(elementwise.convert, "array asarray asanyarray ascontiguousarray asfortranarray"),
    **_rows(indexing.view, "moveaxis rollaxis permute_dims expand_dims flip fliplr flipud broadcast_to"),
    **_rows(indexing.view, "atleast_1d atleast_2d atleast_3d real"),
    **_rows(assembly.join, "stack concatenate hstack vstack dstack column_stack"),
    **{f"{name}_like": partial(elementwise.filled_like, n) for name, n in (("empty", None), ("zeros", 0), ("ones", 1))},
    **{"full_like": elementwise.full_like, "where": elementwise.where, "select": elementwise.select},
    **{"nan_to_num": elementwise.nan_to_num, "around": elementwise.round_, "matmul": assembly.matmul},
    "average": reductions.average,
    "copyto": elementwise.copyto,
}
_SCIPY_NAMES = "expit log_expit logit erf erfc ndtr xlogy entr cbrt exp2 expm1 log1p".split()  # noqa: SIM905


def _method(name: str) -> Callable[..., Any]:
    def method(x: Any, /, *args: Any, **keywords: Any) -> Any:
        return getattr(x, name)(*args, **keywords)

    method.__name__ = name
    return method


# Each gives the method as a function of any library's array, and its handler.
METHODS = {
    name: (_method(name), handler) for name, handler in _FUNCTIONS_AND_METHODS.items() if hasattr(np.ndarray, name)
}

# By identity, as a callable need not be hashable. The modules keep these objects alive.
HANDLERS: dict[int, Handler] = {
    **dict.fromkeys(map(id, elementwise.OPERATORS), elementwise.operate),
    **dict.fromkeys(map(id, elementwise.IN_PLACE), elementwise.operate_in_place),
    **dict.fromkeys(map(id, NUMPY_SCALARS), elementwise.convert),
    **dict.fromkeys(map(id, (min, max, any, all)), reductions.built_in),
    id(operator.matmul): assembly.matmul,
    id(operator.getitem): indexing.get_item,
    id(operator.setitem): indexing.set_item,
}


def _add_ufunc(ufunc: Any, function: Any) -> None:
    HANDLERS[id(function)] = partial(elementwise.call_ufunc, ufunc)
    if ufunc.__name__ not in graphs.EXACT:
        graphs.INEXACT.add(ufunc)


def _add_library(library: Any) -> None:
    for name, ufunc in vars(np).items():
        if type(ufunc) is np.ufunc and ufunc.nout == 1 and graphs.is_known(ufunc.__name__) and hasattr(library, name):
            _add_ufunc(ufunc, getattr(library, name))
    HANDLERS.update({id(getattr(library, name)): each for name, each in _FUNCTIONS.items() if hasattr(library, name)})
    HANDLERS[id(library.linalg.norm)] = partial(reductions.reduce, "norm")


def _wrap_loops(ufuncs: set[Any]) -> None:
    """Without LLVM there are no wrappers, and no passes on NumPy arrays either."""
    with suppress(registry.CannotCompile):
        if registry.has_llvm():
            late_import("actkit.fusion.lazy.loops").install(ufuncs, graphs.ufunc, pending.choices)


def _add_cupy(cupy: Any) -> None:
    with registry.use_backend("cupy"):  # which loads that backend
        _add_library(cupy)
    LIBRARIES[cupy.ndarray], LARGE_FOR[cupy.ndarray] = cupy, LARGE_ON_GPU


def _add_scipy(special: Any) -> None:
    for ufunc in (getattr(special, name, None) for name in _SCIPY_NAMES):
        if type(ufunc) is np.ufunc:
            _add_ufunc(ufunc, ufunc)
    _wrap_loops(graphs.INEXACT - _OF_NUMPY)


_add_library(np)
HANDLERS |= {id(each): partial(complex_parts.absolute, HANDLERS[id(each)]) for each in (abs, np.abs)}
HANDLERS |= {id(np.angle): complex_parts.angle, id(np.imag): complex_parts.imag}
_OF_NUMPY = {*graphs.INEXACT, np.absolute}
_awaited = {"numpy": lambda _: _wrap_loops(_OF_NUMPY), "cupy": _add_cupy, "scipy.special": _add_scipy}


def add_loaded_libraries() -> None:
    """Add wrappers and handlers. CuPy and SciPy are not imported here: a function can call only what is loaded."""
    for name in (*_awaited,):
        if (module := sys.modules.get(name)) and not getattr(module.__spec__, "_initializing", False):
            with LOCK:
                if name in _awaited:
                    _awaited[name](module)
                    del _awaited[name]
