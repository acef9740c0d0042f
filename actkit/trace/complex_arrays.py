"""Complex arguments. Each enters the graph as two real views, so the IR and the backends have no complex type."""

from typing import Any, NoReturn

import numpy as np

from actkit.trace.dtypes import shown_dtype
from actkit.trace.errors import untraceable
from actkit.trace.tracer import Tracer
from actkit.trace.type_tests import reading_frame


class ComplexTracer(Tracer):
    """It has no node of its own, so every operation refuses it, except for the few that ask for its parts."""

    real = property(lambda self: self.parts[0])
    imag = property(lambda self: self.parts[1])

    def __init__(self, name: str, real: Tracer, imag: Tracer) -> None:
        vars(self).update(vars(real), name=name, parts=(real, imag))

    def refuse(self) -> NoReturn:
        remedy = f"take abs({self.name}), {self.name}.real, {self.name}.imag or np.angle({self.name}) first"
        raise untraceable(f"{self.name} holds complex data", remedy)

    node = property(refuse)

    def become(self, value: Tracer, source: Tracer | None = None) -> Tracer:
        self.refuse()

    def but(self, **changes: Any) -> "ComplexTracer":
        return ComplexTracer(self.name, *(part.but(**changes) for part in self.parts))

    def true_class(self) -> Any:
        return self.real.true_class()

    def plain_type(self) -> None:
        return None

    @property
    def dtype(self) -> Any:
        name = np.result_type(self.real.dtype, np.complex64).name
        return shown_dtype(name, self.array_class, self.ndim, reading_frame())
