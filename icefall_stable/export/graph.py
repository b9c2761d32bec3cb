"""What one ONNX file is made from."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

Axes = dict[str, dict[int, str]]  # the names of inputs or outputs, each with its dynamic axes
Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    inputs: Axes
    outputs: Axes
    metadata: Mapping[str, object]
