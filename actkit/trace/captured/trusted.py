"""Which values cannot change, and which library functions depend on their arguments alone."""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, MethodDescriptorType, NoneType, SimpleNamespace, WrapperDescriptorType
from typing import Any

import numpy as np

from actkit.ir import types

_IMMUTABLE = {NoneType, type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
_IMMUTABLE_ELSEWHERE = {"torch.dtype", "torch.device", "torch.Size", "fractions.Fraction", "decimal.Decimal"}

_PURE_PACKAGES = """actkit numpy cupy jax.numpy dask.array scipy.special ml_dtypes array_api_compat array_api_strict
    math cmath itertools numbers operator _operator""".split()  # noqa: SIM905
# A function of those packages whose name starts so reads a file, a clock or a setting, or finds an attribute by name.
_IMPURE_NAMES: tuple[str, ...] = ("get", "load", "from_", "fromfile", "fromregex", "genfromtxt", "memmap", "open")
_IMPURE_NAMES += ("DataSource", "datetime64", "rand", "attrgetter", "methodcaller", "backend_for")
LOGGING = ("debug", "info", "warning", "error", "critical")
# Printing, logging and warning are side effects, which happen only when the formula runs, but change no value.
_PURE = {
    "builtins": """abs all any bin bool bytes callable chr complex dict divmod enumerate filter float format frozenset
        hex int isinstance issubclass iter len list map max min next object ord pow print range repr reversed round set
        slice sorted str sum super tuple type zip getattr hasattr hash""",
    "functools": "partial",
    "_functools": "reduce",
    "_operator": "getitem",
    "copy": "copy deepcopy",
    "typing": "cast",
    "_warnings": "warn",
    "logging": " ".join(LOGGING),
    "torch": "is_tensor finfo iinfo Tensor",
}
_GENERATORS = {("numpy", "default_rng"), ("numpy", "RandomState"), ("random", "Random")}
_STATELESS_BASES = ("abc", "enum", "typing", "collections.abc")
_HEAP_TYPE = 1 << 9
COMPILED_METHODS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


def is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or all(map(_is_atom, leaves(value)))


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, frozenset, slice):
        for part in (value.start, value.stop, value.step) if type(value) is slice else value:
            yield from leaves(part)
    else:
        yield value


def _is_atom(value: Any) -> bool:
    kind = type(value)
    if kind in _IMMUTABLE or issubclass(kind, np.dtype | np.finfo | np.iinfo):
        return True
    if issubclass(kind, np.generic):
        return kind is not np.void or types.name_of(value.dtype) in types.BY_NAME
    return f"{kind.__module__}.{kind.__name__}" in _IMMUTABLE_ELSEWHERE


def is_pure_module(name: str) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:count]) in _PURE_PACKAGES for count in (1, 2)) and "random" not in name


def pure_name(value: Any) -> str | None:
    """The name of a library's function or class that reads nothing but its arguments; else None."""
    if value is tuple.__new__ or value is object.__new__:
        return "__new__"
    if _is_plain_error(value):
        return str(value.__name__)
    module, name = _home(value)
    is_pure = is_pure_module(module) and not name.startswith(_IMPURE_NAMES)
    return name if is_pure or name in _PURE.get(module, "").split() else None


def _is_plain_error(value: Any) -> bool:
    """Whether it is a class of exceptions or warnings that has no code or data of its own."""
    if not (issubclass(type(value), type) and issubclass(value, BaseException)):
        return False
    members = [each for base in value.__mro__ if base.__module__ != "builtins" for each in vars(base).items()]
    return all(name.startswith("__") and not callable(member) for name, member in members)


def makes_generator(value: Any) -> bool:
    """Whether it is a constructor of random generators, which is pure when it is given a seed."""
    module, name = _home(value)
    return (module.partition(".")[0], name) in _GENERATORS


def _home(value: Any) -> tuple[str, str]:
    """The module that defines a callable, and its name there. A wrapper or a mock that copies those names has none."""
    kind = type(value)
    is_library_object = is_pure_module(str(kind.__module__)) or kind.__module__.startswith(("jaxlib", "_cython"))
    if callable(value) and (kind.__module__ == "builtins" or is_library_object or issubclass(kind, type)):
        name = getattr(value, "__name__", None)
        ufunc_homes = ("numpy", "scipy.special", "cupy") if kind.__name__ == "ufunc" else ()
        for module in (getattr(value, "__module__", None), *ufunc_homes):
            if getattr(sys.modules.get(module or ""), "__dict__", {}).get(name) is value:
                return str(module), str(name)
    return "", ""


def package_of(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]


def is_wrapper(value: Any) -> bool:
    """Whether it is one of actkit's objects that call their `__wrapped__`, as a kernel does."""
    return package_of(type(value)) == "actkit" and "__wrapped__" in getattr(value, "__dict__", ())


def python_bases(kind: type, *harmless: type) -> list[type] | None:
    """The classes whose code a use of `kind` may run. None if one is compiled, and so may hide state."""
    bases = [base for base in kind.__mro__ if base.__module__ not in _STATELESS_BASES]
    bases = [base for base in bases if base not in (object, tuple, int, float, str, SimpleNamespace, *harmless)]
    for base in bases:
        methods = [each for each in vars(base).values() if type(each) in COMPILED_METHODS]
        owners = [each.__self__ if type(each) is BuiltinFunctionType else each.__objclass__ for each in methods]
        if not base.__flags__ & _HEAP_TYPE or any(owner is base for owner in owners):
            return None
    return bases


def is_library_code(globals: dict[str, Any]) -> bool:
    """Whether it is of a package whose impure functions hold their state out of sight, in compiled code or a server."""
    package = str(globals.get("__name__")).partition(".")[0]
    return package != "__main__" and (
        package in sys.stdlib_module_names or package in ("numpy", "cupy", "torch", "jax")
    )
