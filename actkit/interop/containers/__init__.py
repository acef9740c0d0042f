"""Arrays that carry more than values: masks, labels, a sparse pattern, or a subclass of their own.

A call is checked on plain arrays that stand in for them. This package is imported when one is first passed.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from actkit.backends import registry
from actkit.call.arguments import Argument, Definition
from actkit.call.cache import Cache
from actkit.call.columns import ARROW, POLARS
from actkit.call.options import Options
from actkit.interop.containers import frames, sparse, tables, xarray
from actkit.interop.containers.request import ContainerCall, Request
from actkit.ir.formula import Result
from actkit.support.libraries import container_of, is_masked

__all__ = ["prepare_call"]


def prepare_call(definition: Definition, cache: Cache, arguments: list[Argument], options: Options) -> ContainerCall:
    request = Request(definition, cache, arguments, options)
    libraries = {container_of(value) for value in (*request.values, *request.outs)} - {None, "numpy"}
    if not libraries:
        return _subclasses(request)
    if len(libraries) > 1:
        raise TypeError(f"the arguments mix {' and '.join(sorted(map(str, libraries)))}; convert them to one library")
    (kind,) = libraries
    if columnar := {"polars": POLARS, "pyarrow": ARROW}.get(str(kind)):
        if request.outs:
            raise TypeError(f"a call on {columnar.title} data, which is immutable, cannot write; take a new result")
        return tables.prepare_call(request, str(kind), columnar)
    if kind != "pandas" and any(map(is_masked, request.values)):
        raise TypeError(f"a result of {kind} cannot hold a masked array's mask; pass x.filled(...)")
    if any(container_of(out) != kind for out in request.outs):
        raise TypeError(f"out must be of {kind} too, to hold the whole result; pass one that is, or take a new result")
    return {"pandas": frames, "xarray": xarray, "scipy.sparse": sparse}[str(kind)].prepare_call(request)  # type: ignore[no-any-return]


def _subclasses(request: Request) -> ContainerCall:
    """Masked arrays go on to the backends; any other subclass wraps the result, as it does that of a ufunc."""
    masked = request.select(is_masked)
    outs = [np.asarray(out) if is_masked(out) else out for out in request.outs]
    prepared = request.prepare({at: np.asarray(array) for at, array in masked.items()}, outs)
    task = replace(prepared.task, arrays=prepared.arrays_with(masked), outs=request.outs)
    is_wrapped = not masked and not request.outs and all(isinstance(array, np.ndarray) for array in task.arrays)

    def run() -> Any:
        results = task.unpacked(registry.run(task))
        if is_wrapped:
            first = next(iter(request.select(container_of).values()))
            results = tuple(_wrapped(first, *each) for each in zip(results, task.formula.results))
        return task.packed(
            [result[()] if is_scalar else result for result, is_scalar in zip(results, prepared.scalars)]
        )

    return ContainerCall(prepared, run)


def _wrapped(like: Any, values: Any, result: Result) -> Any:
    """A reduction stays plain if wrapping would change its shape: `np.matrix` makes a row of a column of sums."""
    wrapped = like.__array_wrap__(values, None, False)
    return values if result.is_reduced and np.shape(wrapped) != values.shape else wrapped
