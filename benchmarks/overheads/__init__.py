"""Cases in which the time goes on reaching the compiled loop: new shapes and numbers, odd arguments, containers."""

from functools import partial

from benchmarks.overheads import arguments, captured, changing, containers

CHANGING = {
    "ragged": changing.Ragged,
    "augment": changing.Augment,
    "decode": changing.Decode,
    "photos": changing.Photos,
    "new_shape/bias": changing.Bias,
    "new_shape/layer_norm": changing.LayerNorm,
    "new_number/softplus": changing.Softplus,
    "new_length/centre": changing.Centre,
}

ARGUMENTS = {
    "float": arguments.Float,
    "empty": arguments.Empty,
    "list": arguments.List,
    "parameters/lists": arguments.ListParameters,
    "parameters/array": arguments.ArrayParameter,
}
TENSORS = {f"tensor/{name}": partial(arguments.Tensor, name) for name in ("relu", "tanh", "gelu")}

ATTRIBUTES = {f"attributes/{kind}": partial(captured.Attributes, kind) for kind in ("numbers", "arrays")}

CONTAINERS = {
    f"{name}/{'inplace' if inplace else 'new'}": partial(container, shape, inplace)
    for name, container, shape in [
        ("series", containers.Series, (1000,)),
        ("masked_array", containers.MaskedArray, (1000,)),
        ("data_array", containers.DataArray, (1000,)),
        ("frame/10x10", containers.DataFrame, (10, 10)),
        ("frame/1000x1000", containers.DataFrame, (1000, 1000)),
    ]
    for inplace in (False, True)
}

OVERHEADS = CHANGING | ARGUMENTS | TENSORS | ATTRIBUTES | CONTAINERS
