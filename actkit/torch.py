"""Kernels as layers of a torch model. This module imports torch, so `import actkit` leaves it until it is used."""

from typing import Any

import torch

from actkit.call.kernel import BoundMethod, Kernel

__all__ = ["Layer"]


class Layer(torch.nn.Module):  # type: ignore[misc]
    """A module that calls `kernel(*inputs, **keywords)`.

    A tensor among the keywords becomes a parameter of that name if it needs a gradient, and otherwise a buffer.

    >>> layer = actkit.torch.Layer(actkit.prelu, weight=torch.nn.Parameter(torch.full((2,), 0.25)))
    >>> layer(torch.tensor([[-4.0, 3.0]])).tolist(), list(layer.state_dict())
    ([[-1.0, 3.0]], ['weight'])
    """

    def __init__(self, kernel: Kernel[...], /, **keywords: Any) -> None:
        if not isinstance(kernel, Kernel | BoundMethod):
            raise TypeError(f"Layer: {kernel!r} is not a kernel; make one with actkit.kernel(function)")
        super().__init__()
        # Stored pickles hold these three names.
        self._kernel = kernel
        self._constants = {name: value for name, value in keywords.items() if not isinstance(value, torch.Tensor)}
        self._tensor_names: tuple[str, ...] = tuple(name for name in keywords if name not in self._constants)
        for name in self._tensor_names:
            self._register(name, keywords[name])

    def _register(self, name: str, tensor: Any) -> None:
        if hasattr(self, name):
            raise ValueError(f"Layer: every module has an attribute {name!r}; rename that argument of the kernel")
        if not tensor.is_leaf:
            raise ValueError(f"Layer: {name} was computed from other tensors; detach it, or pass it with each call")
        if isinstance(tensor, torch.nn.Parameter):
            self.register_parameter(name, tensor)
        elif tensor.requires_grad:
            self.register_parameter(name, torch.nn.Parameter(tensor))
        else:
            self.register_buffer(name, tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        """As in torch's own layers, assigning to a keyword's name changes it. `train` and `eval` do not mean to."""
        super().__setattr__(name, value)
        if name in vars(self).get("_constants", ()) and name != "training":
            self._constants = {other: each for other, each in self._constants.items() if other != name}
            self._tensor_names += (name,)  # whose values are read from the attributes

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        tensors = {name: getattr(self, name) for name in self._tensor_names}
        return self._kernel(*inputs, **{**self._constants, **tensors, **keywords})

    def extra_repr(self) -> str:
        constants = (f"{name}={value!r}" for name, value in self._constants.items())
        return ", ".join([self._kernel.__name__, *constants, *self._tensor_names])


def __dir__() -> list[str]:
    return __all__
