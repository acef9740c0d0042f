"""The objects that a formula can reach, and the guards that their use calls for.

Reading an attribute or an item of a known object adds a guard on that path. Once an object escapes, anything may be
read from it: a container's items and an array's contents are all guarded, a function is taken to be called, and an
instance may be asked for any attribute whose name occurs in the code. What cannot be guarded makes the formula open.
"""

import inspect
import re
import types
import weakref
from abc import abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from operator import contains, getitem, is_
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from actkit.support.libraries import is_array_like, library_of
from actkit.trace.captured import trusted
from actkit.trace.captured.bytecode import UNKNOWN, Interpreter, Known, Open, Text
from actkit.trace.captured.guards import NOTHING, Guard, is_constant
from actkit.trace.errors import Place
from actkit.trace.tracer import Tracer

MOST_GUARDS = 4096  # compiled code keeps their values on its stack
MAPPINGS = (dict, OrderedDict, defaultdict, MappingProxyType)
CONTAINERS = (list, tuple, set, *MAPPINGS)

_METHOD_WRAPPERS = (staticmethod, classmethod, property)
# Looking these up on an object runs no code but Python's own.
_PLAIN_DESCRIPTORS = (FunctionType, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType)
_PLAIN_DESCRIPTOR_MODULES = ("actkit", "enum", "collections", "_collections")
# Python calls every other special method without its name being written.
_NEVER_IMPLICIT = {"__init_subclass__", "__class_getitem__", "__del__", "__dir__", "__replace__", "__annotate_func__"}
_CONSTRUCTING = {"__new__", "__init__", "__post_init__", "__setattr__", "__delattr__"}


class GuardBuilder(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self.guards: list[Guard] = []
        self.escaped: dict[Known, None] = {}
        self.names: set[str] = set()  # of the attributes that the code reads from unknown values
        self.optional_names: set[str] = set()  # those of them that `getattr` or `hasattr` may find missing
        self.occurrences: Counter[int] = Counter()  # by id, how many known values are or hold an immutable one
        self.library_calls: set[str] = set()  # the names of the pure functions that the formula may call
        self.has_operators = False  # an escaped object defines some, so `a * x` need not be a traced value
        self.escaped_at: Place | None = None  # of the object whose attributes are being followed
        self._fetched: dict[Any, Known] = {}
        self._by_id: dict[int, Known] = {}
        self._reachable: list[tuple[Known, Place | None, set[str]]] = []  # each with the names followed so far

    @abstractmethod
    def invoke(self, callee: Known, args: Sequence[Any], keywords: Mapping[str, Any], has_more: bool) -> Any:
        """Call a known object. `has_more` says that unknown arguments may follow these."""

    @property
    def place(self) -> Place | None:
        """The innermost line that is being interpreted, and that the user can edit."""
        places = [*filter(None, [self.escaped_at]), *(frame.place for frame in self.frames)]
        return next((each for each in places[::-1] if "-packages" not in each.file), places[0] if places else None)

    # Guards

    def constant(self, value: Any) -> Known:
        known = self._by_id.get(id(value))
        if known is None or known.position is not None:
            known = self._by_id[id(value)] = self._new(value, None)
        return known

    def argument(self, value: Any, position: int) -> Known:
        """A static argument. The key of the trace covers its type, and its value if that is immutable."""
        if trusted.is_immutable(value):
            # The first may be a method's object, unless it is a plain constant. The key then has only its id.
            if position == 0 and not isinstance(value, str | bytes | int | float | np.generic | tuple | None):
                self.guard(Known(value, position), is_constant, value, same=True)
            return self.constant(value)
        return self._by_id.setdefault(id(value), Known(value, position))

    def _new(self, value: Any, position: int | None) -> Known:
        if trusted.is_immutable(value):
            self.occurrences.update(map(id, trusted.leaves(value)))
        return Known(value, position)

    def guard(self, owner: Known, fetch: Callable[[Any, Any], Any], key: Any, **expected: Any) -> int:
        """Add a guard, and give the position of the value that it fetches."""
        if len(self.guards) == MOST_GUARDS:
            raise Open("reaches more objects than can be checked")
        constant = owner.value if owner.position is None else None
        self.guards.append(Guard(owner.position, constant, fetch, key, **expected))
        return -len(self.guards)

    def fetch(self, owner: Known, fetch: Callable[[Any, Any], Any], key: Any) -> Known:
        """`fetch(owner, key)`, which must run none of the user's code."""
        if (path := (owner, fetch, repr(key))) not in self._fetched:
            self.count_step()
            try:
                value = fetch(owner.value, key)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise Open(f"reads {key!r}, which is missing") from None
            self._fetched[path] = self._guarded(value, partial(self.guard, owner, fetch, key), key == "__globals__")
        return self._fetched[path]

    def _guarded(self, value: Any, guard: Callable[..., int], is_namespace: bool) -> Known:
        kind, other = type(value), self._by_id.get(id(value))
        if trusted.is_immutable(value):
            test = value.__eq__ if kind in (int, str, bytes) else partial(_is_same_value, value)
            return self._new(value, guard(same=value, kind=kind, test=test))
        # A guard may keep these alive. A subclass of a number or a string has a value that only its identity covers.
        is_lasting = is_namespace or issubclass(kind, type | ModuleType | CodeType | int | float | str)
        if is_lasting or trusted.pure_name(value) or (other and other.position is None):
            guard(same=value)
            return self.constant(value)
        metadata = (value.dtype, value.ndim) if is_array(value) else None
        test = partial(_has_metadata, metadata) if metadata and not isinstance(value, np.ndarray) else metadata
        known = Known(value, guard(kind=kind, test=test))
        if other:
            self.are_same(known, other)
        return other or self._by_id.setdefault(id(value), known)

    def are_same(self, a: Known, b: Known) -> bool:
        a, b = (b, a) if a.position is None else (a, b)
        if a.position is not None:
            fetch, key = (is_constant, b.value) if b.position is None else (is_, b.position)
            self.guard(a, fetch, key, same=a.value is b.value)
        return a.value is b.value

    def read_only(self, owner: Known, name: str) -> Known:
        """An attribute that cannot be assigned, and so needs no guard on a constant."""
        if owner.position is None and not is_array(value := getattr(owner.value, name)):
            return self.constant(value)
        return self.fetch(owner, getattr, name)

    def length(self, owner: Known) -> int:
        return int(self.fetch(owner, _length, None).value)

    def keys(self, owner: Known) -> tuple[Any, ...]:
        keys = self.fetch(owner, _keys, None)
        if not all(isinstance(key, Enum | type) or trusted.is_immutable(key) for key in keys.value):
            raise Open(f"uses a {type(owner.value).__name__} whose keys are objects")
        self.escape(keys)
        return tuple(keys.value)

    def has(self, owner: Known, key: Any) -> bool:
        """Whether a dict has a key. Only its absence needs a guard here, as the caller fetches one that is there."""
        return key in owner.value or self.fetch(owner, contains, key).value

    def _guard_contents(self, array: Known) -> None:
        value = array.value
        if type(value).__name__ == "ArrayImpl":  # JAX's, which is immutable
            self._guard_identity(array)
        elif not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise Open("computes with a captured array before that meets an argument")
        else:
            self.guard(array, getattr, "shape", kind=tuple, test=value.shape.__eq__)
            self.guard(array, np.ndarray.tobytes, "C", kind=bytes, test=np.ndarray.tobytes(value).__eq__)

    def _guard_identity(self, known: Known) -> None:
        """It keeps the object no longer alive. Another with the same id will do, as what is read is guarded too."""
        if known.position is not None and type(known.value).__weakrefoffset__:
            self.guard(known, _is_referent, weakref.ref(known.value), same=True)
        elif known.position is not None:
            self.guard(known, _has_id, id(known.value), same=True)

    # Attributes

    def attribute_of(self, owner: Known, name: str, default: Any = UNKNOWN) -> Any:
        """Read an attribute of a module, a class or an instance, as Python would."""
        value, kind = owner.value, type(owner.value)
        if kind is ModuleType:
            return self._of_module(owner, name, default)
        is_class = issubclass(kind, type)
        is_transparent = is_class or trusted.python_bases(kind, FunctionType, MethodType, partial, CellType) is not None
        if not is_transparent or type(_lookup(kind, "__getattribute__")) is FunctionType:
            raise unguardable(value)
        found, is_own = _lookup(kind, name), not is_class and name in _instance_dict(value)
        # A class's own attribute hides one of its metaclass, unless that is a data descriptor.
        is_of_class = is_class and _lookup(value, name) is not NOTHING and not _has_setter(found)
        found = _lookup(value, name) if is_of_class else found
        if type(found) is property and not is_of_class:
            getter = self.fetch(self.fetch(self.constant(kind), getattr, name), getattr, "fget")
            return self.invoke(getter, [owner], {}, False)
        if kind is MethodType and found is NOTHING:
            raise Open(f"reads .{name} through a bound method")
        fallback = _lookup(kind, "__getattr__") if found is NOTHING and not is_own else NOTHING
        if fallback is not NOTHING and not _is_stdlib_method("__getattr__", fallback):
            raise Open(f"reads .{name} through {kind.__name__}.__getattr__")
        if not (_is_plain(found) or type(found) is property or (is_own and not _has_setter(found))):
            raise Open(f"reads .{name}, which a {type(found).__name__} computes")
        return self.fetch(owner, getattr, name) if hasattr(value, name) else self._guard_absence(owner, name, default)

    def _of_module(self, module: Known, name: str, default: Any) -> Any:
        namespace, is_pure = vars(module.value), _is_pure_module(module.value)
        if name not in namespace and "__getattr__" in namespace and not trusted.is_library_code(namespace):
            raise Open(f"reads .{name} through its module's __getattr__")
        if (value := getattr(module.value, name, NOTHING)) is NOTHING:
            return default if is_pure else self._guard_absence(module, name, default)
        if is_pure and (type(value) is ModuleType or trusted.pure_name(value)):
            return self.constant(value)
        return self.fetch(module, getattr, name)

    def _guard_absence(self, owner: Known, name: str, default: Any) -> Any:
        self.fetch(owner, hasattr, name)
        return default

    # Escapes

    def escape(self, *values: Any) -> object:
        for value in values:
            if type(value) is tuple:
                self.escape(*value)
            elif type(value) is Text:
                self.only_shows |= dict.fromkeys(value.sites, False)
            elif type(value) is Known and value not in self.escaped:
                self.escaped[value] = None
                self._follow(value)
        return UNKNOWN

    def _follow(self, known: Known) -> None:
        value, kind = known.value, type(known.value)
        if trusted.is_immutable(value):
            if kind is str:  # as a template, "{0.gain}" reads an attribute
                self.names.update(re.findall(r"\.(\w+)(?=[^{}]*})", value))
            return
        if name := trusted.pure_name(value):
            if name in ("getattr", "hasattr"):
                raise Open("finds an attribute by a computed name")
            self.library_calls.add(name)
            if name != "__new__":  # np.sum(a) calls a.sum(), so the function's name counts as an attribute's
                self.names.add("__class__" if value is type else name)
        elif is_array(value):
            self._guard_contents(known)
        elif kind in (list, tuple):
            self._follow_items(known, getitem)
        elif kind in CONTAINERS:
            for key in self.keys(known):
                self.escape(UNKNOWN if kind is set else self.fetch(known, getitem, key))
            if kind in (OrderedDict, defaultdict):
                self.escape(self.fetch(known, getattr, "__dict__" if kind is OrderedDict else "default_factory"))
        elif kind in _METHOD_WRAPPERS:
            self.escape(self.fetch(known, getattr, "fget" if kind is property else "__func__"))
        elif _is_routine(value) or not (_is_descriptor(value) and _is_plain(value)):  # a slot or a field has no state
            if kind is not MethodType and not issubclass(kind, partial):  # each look-up binds a new one
                self._guard_identity(known)
            self._reachable.append((known, self.place, set()))
            if _is_routine(value):
                self.escape(self.invoke(known, [], {}, True))
            elif kind is not ModuleType:
                self._follow_special_methods(known)

    def _follow_items(self, known: Known, fetch: Callable[[Any, Any], Any]) -> None:
        for at in range(self.length(known)):
            self.escape(self.fetch(known, fetch, at))

    def _follow_special_methods(self, known: Known) -> None:
        value, is_class = known.value, isinstance(known.value, type)
        kind = value if is_class else type(value)
        bases, is_plain_class = trusted.python_bases(kind), trusted.python_bases(type(kind), type) == []
        if bases is None or not is_plain_class or (not is_class and is_array_like(value)):
            raise unguardable(value)
        if isinstance(value, tuple):
            self._follow_items(known, tuple.__getitem__)
        if is_class and issubclass(value, Enum):  # a loop, a call or an index gives its members
            self.escape(*map(self.constant, value.__members__.values()))
        if isinstance(value, SimpleNamespace):  # its compiled `==` and `repr` read every attribute
            self.escape(self.fetch(known, getattr, "__dict__"))
        skipped = _NEVER_IMPLICIT if is_class else _NEVER_IMPLICIT | _CONSTRUCTING
        for base in bases:
            if "__exit__" in vars(base):
                raise Open(f"uses a {kind.__name__}, which may catch errors")
            for name in _special_methods(base):
                if name not in skipped:
                    self.has_operators |= name in ("__mul__", "__add__", "__array_ufunc__", "__array_function__")
                    self.has_operators |= hasattr(int, f"__r{name[2:]}") and name != "__eq__"
                    self._follow_member(base, name)

    def _follow_member(self, base: type, name: str) -> None:
        """Let a class's member escape. `super()` and `type(self)` reach it even if an instance's attribute hides it."""
        member = self.fetch(self.constant(base), _member, name)
        self.escape(member, self.constant(base) if type(member.value) is classmethod else UNKNOWN)

    def follow_attributes(self) -> None:
        """Read every name from every escaped object, until that finds no more of either."""
        while waiting := [each for each in self._reachable if self.names - each[2]]:
            for known, self.escaped_at, done in waiting:
                value = known.value
                is_plain = not (_is_routine(value) or type(value) is ModuleType or isinstance(value, type))
                kind = value if isinstance(value, type) else type(value)
                bases = [] if _is_routine(value) else trusted.python_bases(kind) or []
                for name in sorted(self.names - done):
                    done.add(name)
                    is_there = _lookup(type(value), name) is not NOTHING or name in _instance_dict(value)
                    is_needed = is_there or not (_is_routine(value) or _is_pure_module(value)) or name == "random"
                    # Only Python's own immutable classes can have given it a compiled method.
                    is_compiled = type(_lookup(kind, name)) in trusted.COMPILED_METHODS
                    if not is_needed or is_compiled or (name == "__class__" and not is_plain):
                        continue
                    self.escape(self.attribute_of(known, name))
                    for base in bases:
                        if name in vars(base):
                            self._follow_member(base, name)
        for known in [each for each in self.escaped if type(each.value) is FunctionType]:
            for name in sorted(self.optional_names):  # a function may be given an attribute that it now lacks
                self.fetch(known, hasattr, name)


def unguardable(value: Any) -> Open:
    """The error for an object or a function whose state is out of sight."""
    kind = type(value)
    is_named = inspect.isroutine(value) or issubclass(kind, type)
    owner = type(getattr(value, "__self__", None)) if is_named else kind
    if "random" in f"{owner.__module__} {getattr(value, '__module__', '') if is_named else ''}":
        return Open("draws a random number")
    name = getattr(value, "__qualname__", kind.__name__) if is_named else f"a {kind.__name__}"
    return Open(f"uses {name}, whose state cannot be checked")


def is_array(value: Any) -> bool:
    """Whether it is a plain array of any library, and not a subclass or a container."""
    kind = type(value)
    if issubclass(kind, np.ndarray | np.generic):
        return kind in (np.ndarray, np.memmap)
    is_like_one = kind is not Tracer and hasattr(kind, "ndim") and hasattr(kind, "__getitem__")
    return is_like_one and library_of(value) is not None


def _is_routine(value: Any) -> bool:
    """Whether it is a Python function, or passes its arguments on to another callable."""
    return type(value) in (FunctionType, MethodType) or issubclass(type(value), partial) or trusted.is_wrapper(value)


def _is_pure_module(value: Any) -> bool:
    return type(value) is ModuleType and trusted.is_pure_module(value.__name__)


def _lookup(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), NOTHING)


def _instance_dict(value: Any) -> Mapping[str, Any]:
    own: Mapping[str, Any] = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    return own


def _is_descriptor(member: Any) -> bool:
    return _lookup(type(member), "__get__") is not NOTHING


def _has_setter(member: Any) -> bool:
    return _lookup(type(member), "__set__") is not NOTHING


def _is_plain(member: Any) -> bool:
    kind = type(member)
    if kind is classmethod:  # before Python 3.13 it may wrap a property
        return _is_plain(member.__func__)
    is_known = kind in _PLAIN_DESCRIPTORS or trusted.package_of(kind) in _PLAIN_DESCRIPTOR_MODULES
    return is_known or not _is_descriptor(member)


def _special_methods(base: type) -> Iterator[str]:
    for name, member in [*vars(base).items()]:
        is_code = type(member) in _METHOD_WRAPPERS or (callable(member) and not isinstance(member, type))
        if name.startswith("__") and is_code and not _is_stdlib_method(name, member):
            yield name


def _is_stdlib_method(name: str, member: Any) -> bool:
    """Whether it is a method that the standard library gives enums and records, and that only reads their fields."""
    function = member.__func__ if type(member) is staticmethod else member
    if type(function) in trusted.COMPILED_METHODS:  # an IntEnum is given those of int
        return getattr(function, "__objclass__", None) in (int, float, str)
    if type(function) is not FunctionType or not trusted.is_library_code(function.__globals__):
        return False
    return function.__module__ == "enum" or name in ("__repr__", "__getnewargs__", "__getstate__", "__setstate__")


# What guards fetch and test with


def _length(value: Any, _: None) -> int:
    return tuple.__len__(value) if isinstance(value, tuple) else len(value)


def _keys(value: Any, _: None) -> tuple[Any, ...]:
    return tuple(value)


def _member(base: type, name: str) -> Any:
    return vars(base)[name]


def _is_referent(value: Any, reference: weakref.ref[Any]) -> bool:
    return reference() is value


def _has_id(value: Any, number: int) -> bool:
    return id(value) == number


def _has_metadata(metadata: tuple[Any, int], array: Any) -> bool:
    return bool((array.dtype, array.ndim) == metadata)


def _is_same_value(a: Any, b: Any) -> bool:
    """`repr` tells 0.0 from -0.0 and (1,) from (1.0,), and matches NaN."""
    return bool(a == b or a != a) and repr(a) == repr(b)
