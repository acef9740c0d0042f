"""`vjp`, which makes the backward kernel of a kernel."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from operator import attrgetter
from typing import Any

from actkit.call.arguments import Argument, Definition, bind, invoke
from actkit.call.kernel import Kernel, MethodOfEachInstance, definition_of
from actkit.support import dynamo
from actkit.support.imports import late_import

NameOrPosition = int | str
Given = tuple[bool, ...] | None  # for a tuple of cotangents, which of them are not None


def vjp(kernel: Kernel[...], wrt: NameOrPosition | tuple[NameOrPosition, ...] = 0) -> Kernel[...]:
    """A kernel `backward(cotangent, *args, **kwargs)`, which gives the gradient of `sum(cotangent * kernel(...))`.

    `wrt` is the position or the name of an argument, and the gradient has that argument's shape and type. A tuple
    gives a tuple. A kernel with several results takes a tuple of cotangents, with None for any that is not used.

    >>> actkit.vjp(actkit.tanh)(np.array([2.0, 1.0]), np.array([0.0, 20.0]))
    array([2.0000000e+00, 1.6993417e-17])
    >>> actkit.vjp(actkit.multiply, wrt=(0, 1))(1, np.float32([[1, 2], [3, 4]]), np.float32([5, 6]))
    (array([[5., 6.], [5., 6.]], dtype=float32), array([4., 6.], dtype=float32))
    """
    if (definition := definition_of(kernel)) is None:
        raise TypeError(f"vjp: {kernel!r} is not a kernel; make one with actkit.kernel(function)")
    if definition.is_method:
        raise TypeError(f"vjp: {kernel.__name__} is a method; pass it bound to its object")
    places = wrt if isinstance(wrt, tuple) else (wrt,)
    if not places:
        raise ValueError("vjp: wrt is an empty tuple; name at least one argument")
    for place in places:
        _check_argument(definition, place)
    made: dict[Any, Kernel[...]] = vars(kernel).setdefault("_backward_kernels", {})
    return made.get(wrt) or made.setdefault(wrt, _Backward(kernel, _Gradient(definition, wrt)))


def _check_argument(definition: Definition, place: Any) -> None:
    parameters = definition.signature.parameters
    if isinstance(place, bool) or not isinstance(place, int | str):
        raise TypeError(f"vjp: wrt is {place!r}; pass an argument's position or name, or a tuple of those")
    single = [name for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if isinstance(place, int):
        exists = 0 <= place < len(definition.positional_names(place + 1))
    else:
        exists = place in single or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not exists:
        raise ValueError(f"vjp: {definition.name} has no argument {place!r}; choose from {single}, or their positions")
    if (name := _name_at(definition, place)) in definition.static:
        raise ValueError(f"vjp: {name} is static in {definition.name}, so it has no gradient; choose another argument")


def _name_at(definition: Definition, place: NameOrPosition) -> str:
    return place if isinstance(place, str) else definition.positional_names(place + 1)[place]


@dataclass(frozen=True, eq=False)
class _Gradient:
    """The formula of a backward kernel. It takes each cotangent as an argument of its own."""

    forward: Definition
    wrt: NameOrPosition | tuple[NameOrPosition, ...]
    given: Given = None

    @property
    def count(self) -> int:
        return 1 if self.given is None else sum(self.given)

    def __post_init__(self) -> None:
        vars(self).update(__wrapped__=self.forward.function, _cotangents=self.count)  # for reads.py to follow

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        cotangents, arguments = iter(args), bind(self.forward, args[self.count :], keywords)
        places = [self._find(arguments, each) for each in (self.wrt if isinstance(self.wrt, tuple) else [self.wrt])]
        found = late_import("actkit.autodiff.vjp").gradients(
            lambda values: invoke(self.forward, arguments, values),
            [argument.given for argument in arguments],
            [at for at, argument in enumerate(arguments) if argument.operand],
            {at: arguments[at].name for at in places},
            args[0] if self.given is None else tuple(next(cotangents) if each else None for each in self.given),
        )
        return tuple(found[at].but() for at in places) if isinstance(self.wrt, tuple) else found[places[0]]

    def _find(self, arguments: list[Argument], place: NameOrPosition) -> int:
        if isinstance(place, int) and place < sum(not argument.keyword for argument in arguments):
            return place
        name = _name_at(self.forward, place)
        found = [at for at, each in enumerate(arguments) if each.name == name and (each.keyword or place == name)]
        if not found:
            raise TypeError(f"the gradient is for argument {place!r}, which the call lacks; pass it")
        return found[0]

    def definition(self) -> Definition:
        """The cotangents are operands. With no `/` in a signature all its arguments are, so none is added then."""
        own = self.forward.signature.parameters
        has_operands = any(each.kind is each.POSITIONAL_ONLY for each in own.values())
        stem = "cotangent"
        while any(name.startswith(stem) for name in own):
            stem = f"outer_{stem}"
        names = [stem] if self.given is None else [f"{stem}_{at}" for at, each in enumerate(self.given) if each]
        kind = Parameter.POSITIONAL_ONLY if has_operands else Parameter.POSITIONAL_OR_KEYWORD
        signature = Signature([*(Parameter(name, kind) for name in names), *own.values()])
        return replace(
            self.forward, name=f"vjp({self.forward.name})", function=self, signature=signature, integer=False
        )


class _Backward(Kernel[...]):
    """A call would take a tuple for a list of numbers. So a tuple of cotangents goes to a kernel that unpacks it."""

    def __init__(self, forward: Kernel[...], gradient: _Gradient) -> None:
        super().__init__(gradient.definition())
        self._forward, self._gradient, self._for_tuples = forward, gradient, dict[Given, Kernel[...]]()
        self.__signature__ = self._definition.signature
        self.__doc__ = f"The backward kernel of {gradient.forward.name}, for wrt={gradient.wrt!r}. See `actkit.vjp`."

    __call__ = MethodOfEachInstance(attrgetter("_call_unpacking"))

    @dynamo.opaque
    def _call_unpacking(self, /, *args: Any, **keywords: Any) -> Any:
        kernel, args = self._unpacked(*args) if args and type(args[0]) is tuple else (self, args)
        return kernel._call(*args, **keywords)

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        kernel, args = self._unpacked(*args) if args and type(args[0]) is tuple else (self, args)
        return kernel._dispatcher.explain(args, keywords)

    def _unpacked(self, cotangents: tuple[Any, ...], *args: Any) -> tuple[Kernel[...], tuple[Any, ...]]:
        given = tuple(each is not None for each in cotangents)
        if given not in self._for_tuples:
            self._for_tuples.setdefault(given, Kernel(replace(self._gradient, given=given).definition()))
        return self._for_tuples[given], (*(each for each in cotangents if each is not None), *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return vjp, (self._forward, self._gradient.wrt)

    def __deepcopy__(self, memo: Any) -> Kernel[...]:
        return vjp(copy.deepcopy(self._forward, memo), self._gradient.wrt)


vjp.__module__ = "actkit"
