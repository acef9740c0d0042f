"""xarray's DataArrays, which broadcast by the names of their dimensions."""

import sys
from collections.abc import Callable
from typing import Any

from actkit.backends import registry
from actkit.backends.libraries import container_of
from actkit.call.containers.request import ContainerCall, Request
from actkit.call.prepare import Prepared


def prepare_call(request: Request) -> ContainerCall:
    xr = sys.modules["xarray"]
    inputs = request.select(lambda value: container_of(value) == "xarray")
    labelled = [*inputs.values(), *request.outs]
    sizes: dict[Any, int] = {}
    for array in labelled:
        for dim, size in array.sizes.items():
            if sizes.setdefault(dim, size) != size:
                raise ValueError(f"the dimension {dim!r} has lengths {sizes[dim]} and {size}; use xarray.align first")
    coords = _united_coordinates(labelled, sizes)

    def prepare(plain: Callable[[Any], Any]) -> Prepared:
        # A DataArray that is still in its file would give a copy to write to.
        outs = [plain(out if out.chunks else out.load()) for out in request.outs]
        return request.prepare({at: plain(array) for at, array in inputs.items()}, outs)

    prepared = prepare(lambda array: _laid_out(array, list(sizes)))
    formula = prepared.task.formula
    if any(node.attr for node in formula.program.reductions) or any(formula.counted_axes):
        # An axis number must mean what it would to the undecorated function, so no input's dimensions may move.
        dims = max((array.dims for array in labelled), key=len)
        if any(array.dims != dims[len(dims) - array.ndim :] for array in labelled):
            raise ValueError(
                f"the kernel counts axes, so each array's dimensions must be the last of {dims}; "
                "transpose or use xarray.broadcast"
            )
        sizes, prepared = {dim: sizes[dim] for dim in dims}, prepare(lambda array: array.data)
    task = prepared.task
    if task.domain != tuple(sizes.values()):
        raise ValueError(f"the result's shape, {task.domain}, is not that of {sizes}; name every array's dimensions")
    if request.outs and not all(set(coords) <= set(out.coords) for out in request.outs):
        raise ValueError(f"out lacks one of the coordinates {list(coords)}; assign it, or take a new result")

    def run() -> Any:
        results = task.unpacked(registry.run(task))
        if request.outs:
            return task.packed(request.outs)
        name, attrs = request.common_name(inputs), labelled[0].attrs
        # Given no name, a DataArray would take that of a Dask array.
        return task.packed([xr.DataArray(data, coords, list(sizes), attrs=attrs).rename(name) for data in results])

    return ContainerCall(prepared, run)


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
    return sys.modules["xarray"].Coordinates(found, indexes)
