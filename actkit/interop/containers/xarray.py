"""xarray's DataArrays, which broadcast by the names of their dimensions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from actkit.backends import registry
from actkit.backends.task import Task
from actkit.call.adapters import Adapter, CheckedCall, NoView, Request
from actkit.call.prepare import Prepared
from actkit.ir import ops
from actkit.ir.node import Node
from actkit.ir.program import last_axes
from actkit.support.imports import late_import

xr = late_import("xarray")  # An import statement would make PyInstaller bundle it with every application.

_ABSENT = object()  # in place of a dimension that an array lacks, since any hashable value may be a name


class Xarray(Adapter):
    viewed_classes = (xr.DataArray,)

    def view(self, x: Any) -> Any:
        # Data that is still in its file may turn out to have another type than the one that `describe` was told.
        if type(values := x.data) is not np.ndarray or values.dtype != x.dtype:
            raise NoView
        return values

    def writable_view(self, x: Any) -> Any:
        if x.chunks is None:
            x.variable.load()  # one that is still in its file would give a copy to write to
        return self.view(x)

    def wrap(self, x: Any, values: Any) -> Any:
        result = x.copy(deep=False, data=values)
        result.encoding = {}  # how the input was packed in its file need not suit the result
        return result

    def prepare(self, request: Request) -> CheckedCall:
        inputs = request.containers_of("xarray")
        labelled, sizes = [*inputs.values(), *request.outs], _united_sizes([*inputs.values()], request.outs)
        coords = _united_coordinates(labelled, sizes)

        def prepare(plain: Callable[[Any], Any], outs: Sequence[Any]) -> Prepared:
            # A DataArray that is still in its file would give a copy to write to.
            outs = [plain(out if out.chunks else out.load()) for out in outs]
            return request.prepare({at: plain(array) for at, array in inputs.items()}, outs)

        formula = prepare(lambda array: _laid_out(array, list(sizes)), ()).task.formula
        if formula.returns_reductions and not inputs:  # the outs alone have names, so there are none to match
            prepared = prepare(attrgetter("data"), request.outs)
            return CheckedCall(prepared, lambda: _run(request, prepared.task, [], []))
        by_position = formula.returns_reductions or any(len(axes) < max(len(sizes), 2) for axes in formula.spanned_axes)
        if by_position:
            # An axis number must mean what it would to the undecorated function, so no input's dimensions may move.
            placed = [*inputs.values()] if formula.returns_reductions else labelled
            dims = max((array.dims for array in placed), key=len)
            if any(array.dims != dims[len(dims) - array.ndim :] for array in placed):
                raise ValueError(
                    f"the kernel counts axes, so each array's dimensions must be the last of {dims}; "
                    "transpose or use xarray.broadcast"
                )
            sizes, prepared = {dim: sizes[dim] for dim in dims}, prepare(attrgetter("data"), request.outs)
        else:
            prepared = prepare(lambda array: _laid_out(array, list(sizes)), request.outs)
        placed_dims = {
            at: array.dims if by_position else tuple(dim if dim in array.dims else _ABSENT for dim in sizes)
            for at, array in inputs.items()
        }
        task, every = prepared.task, _dimensions(prepared, placed_dims, sizes)
        kept = [_coordinates_within(coords, own, sizes) for own in every]
        for out, own, wanted in zip(request.outs, every, kept):
            if set(out.dims) != set(own) or (by_position and out.dims != tuple(own)):
                raise ValueError(f"out has the dimensions {out.dims}; pass one with {tuple(own)}")
            if not set(wanted) <= set(out.coords):
                raise ValueError(f"out lacks one of the coordinates {list(wanted)}; assign it, or take a new result")
        return CheckedCall(prepared, lambda: _run(request, task, every, kept))


def _run(request: Request, task: Task, dims: list[dict[Any, int]], coords: list[Any]) -> Any:
    results = task.unpacked(registry.run(task))
    if request.outs:
        return task.packed(request.outs)
    inputs, wrapped = request.containers_of("xarray"), []
    for result, own, kept in zip(results, dims, coords):
        # A result of a tuple has a length of 1 along the dimensions that only other results have.
        values = result if result.ndim == len(own) else result.reshape(tuple(own.values()))
        made = xr.DataArray(values, kept, list(own), attrs=next(iter(inputs.values())).attrs)
        wrapped.append(made.rename(request.common_name(inputs)))  # with no name, it would take that of a Dask array
    return task.packed(wrapped)


def _united_sizes(inputs: Sequence[Any], outs: Sequence[Any]) -> dict[Any, int]:
    sizes: dict[Any, int] = {}
    for at, array in enumerate([*inputs, *outs]):
        for dim, size in array.sizes.items():
            is_kept_axis = at >= len(inputs) and size == 1  # of an out, as `keepdims` leaves
            if sizes.setdefault(dim, size) != size and not is_kept_axis:
                raise ValueError(f"the dimension {dim!r} has lengths {sizes[dim]} and {size}; use xarray.align first")
    return sizes


class _Dim(NamedTuple):
    name: Any
    is_reduced: bool = False  # it has a length of 1 now, and may meet any other


def _dims_of_results(prepared: Prepared, input_dims: Mapping[int, Any]) -> list[dict[int, _Dim]]:
    """The dimension at each position of each result, found by following those of the inputs through the graph."""
    formula, positions, found = prepared.task.formula, prepared.positions(), dict[Node, dict[int, _Dim]]()
    for node in formula.measured.nodes:
        if node.op is ops.input:
            at, axes = positions[node.index]
            found[node] = {axis: _Dim(dim) for axis, dim in zip(axes, input_dims.get(at, ())) if dim is not _ABSENT}
        elif node.op in ops.REDUCTIONS:
            met = _met(found[arg] for arg in node.args)
            found[node] = {axis: _Dim(dim.name, dim.is_reduced or axis in node.axes) for axis, dim in met.items()}
        else:
            found[node] = _met(found[arg] for arg in node.args)
    outputs = [found[node] for node in formula.measured.outputs[len(formula.counted_axes) :]]
    reduced = {at for at, result in enumerate(formula.results) if result.is_reduced}
    if formula.shapes_may_differ:
        return outputs
    common = _met(own for at, own in enumerate(outputs) if at not in reduced)
    return [outputs[at] if at in reduced else common for at in range(len(formula.results))]


def _met(values: Iterable[dict[int, _Dim]]) -> dict[int, _Dim]:
    """The dimensions of values that are broadcast together by position, which xarray would do by name."""
    met: dict[int, _Dim] = {}
    for axis, dim in chain.from_iterable(map(dict.items, values)):
        if axis not in met or (met[axis].is_reduced and not dim.is_reduced):
            met[axis] = dim
        elif not dim.is_reduced and dim.name != met[axis].name:
            raise ValueError(
                f"the kernel would pair the dimension {met[axis].name!r} with {dim.name!r}; "
                "pass keepdims=True to its reductions"
            )
    return met


def _dimensions(prepared: Prepared, input_dims: Mapping[int, Any], sizes: dict[Any, int]) -> list[dict[Any, int]]:
    """Each result's, with their lengths."""
    task, every = prepared.task, []
    # An out may name the axes that only plain arrays have.
    others = {} if task.formula.returns_reductions else dict(zip(last_axes(len(sizes)), sizes))
    results = zip(task.shapes, task.formula.results, _dims_of_results(prepared, input_dims))
    for shape, (axes, is_reduced), dims in results:
        names = others | {axis: dim.name for axis, dim in dims.items()}
        is_partial = task.formula.shapes_may_differ and not is_reduced
        lengths = {axis: length for axis, length in zip(axes, shape) if not is_partial or axis in dims or length != 1}
        own = {names[axis]: length for axis, length in lengths.items() if axis in names}
        fits = all(length == sizes[dim] or (is_reduced and length == 1) for dim, length in own.items())
        if len(own) < len(lengths) or not fits or not (is_reduced or is_partial or own == sizes):
            raise ValueError(f"the result's shape, {shape}, is not that of {sizes}; name every array's dimensions")
        every.append(own)
    return every


def _coordinates_within(coords: Any, own: dict[Any, int], sizes: dict[Any, int]) -> Any:
    """Without those along the dimensions that a result has reduced."""
    gone = {dim for dim, size in sizes.items() if own.get(dim) != size}
    along = [name for name, variable in coords.variables.items() if gone.intersection(variable.dims)]
    return coords.to_dataset().drop_vars(along).coords if along else coords


def _laid_out(array: Any, dims: list[Any]) -> Any:
    data = array.transpose(*(dim for dim in dims if dim in array.dims)).data
    missing = [dim not in array.dims for dim in dims]
    return data[tuple(None if new else slice(None) for new in missing)] if any(missing) else data


def _united_coordinates(arrays: list[Any], sizes: dict[Any, int]) -> Any:
    found: dict[Any, Any] = {}
    indexes: dict[Any, Any] = {}
    for array in arrays:
        for name, variable in array.coords.variables.items():
            if name in sizes and not variable.ndim:
                continue  # what selecting one element left behind, as in x - x.isel(time=0)
            if found.setdefault(name, variable) is not variable and not variable.broadcast_equals(found[name]):
                raise ValueError(f"the labels of {name!r} differ; use xarray.align or drop_vars first")
            if name in array.xindexes and name not in indexes:
                found[name], indexes[name] = variable, array.xindexes[name]
    return xr.Coordinates(found, indexes)


ADAPTER = Xarray()
