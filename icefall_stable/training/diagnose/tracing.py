"""Looking at every module's output, and at the gradient that comes back to it, in the order of computation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from icefall_stable.model.fast_paths import plain_layers

OUTPUT, OUTPUT_GRADIENT = "output", "output gradient"
Observer = Callable[[str, str, Tensor], None]


@contextmanager
def traced(model: nn.Module, observe: Observer) -> Iterator[None]:
    """Call `observe(module name, OUTPUT or OUTPUT_GRADIENT, tensor)`. Fused layers are off, so each module shows."""

    def after_forward(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
            observe(name, OUTPUT, tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(observe, name, OUTPUT_GRADIENT))

    hooks = [module.register_forward_hook(partial(after_forward, name)) for name, module in model.named_modules()]
    try:
        with plain_layers():
            yield
    finally:
        for hook in hooks:
            hook.remove()
