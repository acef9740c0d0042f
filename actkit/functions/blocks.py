"""`block_size=`: parameters that have one value for each block of elements along an axis.

The graph can only broadcast, so the call splits that axis in two. With blocks of 32, x of shape (n, 64) is viewed as
(n, 2, 32), and a scale of shape (n, 2) as (n, 2, 1). A short last block takes a second call. Both have
`block_size=None`, and so are ordinary calls with dispatch cache entries.
"""

import operator
from typing import Any

from actkit.call import outputs
from actkit.call.arguments import Definition, bind, classify, common_library
from actkit.call.dispatcher import Arguments, Dispatcher, Keywords
from actkit.call.kernel import kernel
from actkit.call.options import options_in
from actkit.call.prepare import errors_naming
from actkit.support.libraries import container_of, library_of
from actkit.trace.errors import untraceable
from actkit.trace.reductions import axis_number
from actkit.trace.tracer import Tracer

_copy = kernel(lambda x: x)


def refuse_blocks(block_size: int | None) -> None:
    """A formula sees a block size only if it is traced as a part of another, or by `vjp`."""
    if block_size:
        raise untraceable("block_size cannot be used in a kernel or with vjp", "reshape so that each block is a row")


class BlockDispatcher(Dispatcher):
    def _check_and_run(self, args: Arguments, keywords: Keywords) -> Any:
        if not (call := self._blocked(args, keywords)):
            return super()._check_and_run(args, keywords)
        (library, xp), x, out = call.library, call.x, call.out
        # Other libraries' slices may be copies, and torch may be recording what makes a new result.
        if library not in ("numpy", "cupy") and (library != "torch" or out is None):
            whole = self.call(*call.whole_blocks(None if out is None else xp.empty_like(out)))
            y = xp.reshape(whole, x[call.whole].shape)
            y = xp.concat([y, self.call(*call.last_block())], axis=call.axis) if call.has_short_block else y
            if out is None:
                return y
            out[...] = y
            return out
        # The last block is read first and written last, as `out` may overlap it. An empty one still gives the type.
        last = self.call(*call.last_block())
        if out is None:  # CuPy has the small types only as views
            out = xp.empty_like(x, dtype=f"u{last.itemsize}", order=call.options.order).view(last.dtype)
        self.call(*call.whole_blocks(out))
        if call.has_short_block:
            _copy(last, dtype=last.dtype, out=out[call.rest])
        return out

    def explain(self, args: Arguments, keywords: Keywords) -> str:
        call = self._blocked(args, keywords)
        return super().explain(*call.whole_blocks(call.out) if call else (args, keywords))

    def _blocked(self, args: Arguments, keywords: Keywords) -> "_BlockedCall | None":
        if (size := keywords.get("block_size")) is None:
            return None
        with errors_naming(self.definition.name):
            if isinstance(size, bool) or not hasattr(size, "__index__"):
                raise TypeError(f"block_size is {size!r}; pass an integer")
            if size < 0:
                raise ValueError(f"block_size is {size}; pass a positive number, or 0 for no blocks")
            is_traced = any(isinstance(value, Tracer) for value in (*args, *keywords.values()))
            return _BlockedCall(self.definition, args, keywords) if size and not is_traced else None


class _BlockedCall:
    """A call whose shapes have been checked, and the arguments of its two parts."""

    def __init__(self, definition: Definition, args: Arguments, keywords: Keywords) -> None:
        self.options, arguments = options_in(keywords), bind(definition, args, keywords)
        for argument in arguments:
            classify(definition, argument)
        self.library, self.x = common_library(arguments), arguments[0].value
        shape, size = tuple(getattr(self.x, "shape", ())), operator.index(keywords["block_size"])
        if not shape:
            raise ValueError(f"{arguments[0].name} has no axis to cut into blocks; leave out block_size")
        self.axis = axis_number(keywords.get("axis", definition.signature.parameters["axis"].default), len(shape))
        outs = outputs.writable_outs(arguments, self.library, self.options)
        self.out = outs[0] if outs else None
        if outs and (len(outs) > 1 or container_of(outs[0]) or tuple(outs[0].shape) != shape):
            raise ValueError(f"with block_size, out must be one plain array of the shape {shape}")

        if (length := shape[self.axis]) != length:
            raise ValueError("block_size needs a length that Dask does not know yet; call x.compute_chunk_sizes()")
        self.size = max(min(size, length), 1)
        self.count, self.has_short_block = length // self.size, length % self.size > 0
        self.whole, self.rest = self._cut(self.count * self.size)
        self.parameters = {x.name: x.value for x in arguments[1:] if x.kind == "array" and x.value.ndim}
        needed = (*shape[: self.axis], self.count + self.has_short_block, *shape[self.axis + 1 :])
        for name, value in self.parameters.items():
            fits = (n == full or (n == 1 and at != self.axis) for at, (n, full) in enumerate(zip(value.shape, needed)))
            if value.ndim != len(shape) or not all(fits):
                raise ValueError(f"{name} has shape {tuple(value.shape)}; for blocks of {size}, it must be {needed}")
        given = keywords | {argument.name: argument.given for argument in arguments[1:]}
        self.keywords = given | {"block_size": None, "inplace": False}

    def whole_blocks(self, out: Any = None) -> tuple[Arguments, Keywords]:
        part = self._cut(self.count)[0]
        parameters = {name: self._split(value[part], 1) for name, value in self.parameters.items()}
        x, out = (None if each is None else self._split(each[self.whole], self.size) for each in (self.x, out))
        return (x,), self.keywords | parameters | {"out": out, "order": "K"}

    def last_block(self) -> tuple[Arguments, Keywords]:
        parameters = {name: value[self._cut(self.count)[1]] for name, value in self.parameters.items()}
        dtype = self.options.dtype or (None if self.out is None else self.out.dtype)
        return (self.x[self.rest],), self.keywords | parameters | {"out": None, "dtype": dtype}

    def _cut(self, at: int) -> list[tuple[Any, ...]]:
        """The indices of what lies before this place along the axis, and of the rest."""
        return [(*[slice(None)] * self.axis, part, ...) for part in (slice(at), slice(at, None))]

    def _split(self, array: Any, size: int) -> Any:
        """Splitting an axis gives a view, whatever the strides."""
        xp = (library_of(array) or self.library).xp
        return xp.reshape(array, (*array.shape[: self.axis], self.count, size, *array.shape[self.axis + 1 :]))
