"""How a family's encoder looks to sherpa-onnx."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class OnnxState:
    """One tensor of a stream's state. `outward` gives it the layout of the graph's input, and `inward` undoes that."""

    name: str
    batch_axis: int = 0
    outward: Callable[[Tensor], Tensor] = nn.Identity()  # noqa: RUF009
    inward: Callable[[Tensor], Tensor] = nn.Identity()  # noqa: RUF009


@dataclass(frozen=True)
class OnnxFormat:
    metadata: Mapping[str, object]
    states: Sequence[OnnxState] = ()  # in the order of `initial_state`; none for an offline graph
    suffix: str = ""  # of the files' names
    nemo_layout: bool = False  # see export/nemo_layout.py
