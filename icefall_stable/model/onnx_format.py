"""How an encoder's ONNX graph is called. sherpa-onnx binds inputs and outputs by position, so their order matters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

Axes = dict[str, dict[int, str]]  # the names of inputs or outputs, each with its dynamic axes
Tensors = tuple[Tensor, ...]

BATCH = {0: "N"}
HIDDEN = "encoder_hidden"  # inside a graph, the encoder's own output, before the joiner's projection or the CTC head


@dataclass(frozen=True)
class OnnxState:
    """One tensor of a stream's state. `outward` gives it the layout of the graph's input, and `inward` undoes that."""

    name: str
    batch_axis: int = 0
    outward: Callable[[Tensor], Tensor] = nn.Identity()  # noqa: RUF009
    inward: Callable[[Tensor], Tensor] = nn.Identity()  # noqa: RUF009


@dataclass(frozen=True)
class OnnxFormat:
    """As it stands, the layout of icefall's exports."""

    metadata: Mapping[str, object]
    states: Sequence[OnnxState] = ()  # in the order of `initial_state`; none for an offline graph
    suffix: str = ""  # of the files' names
    suits_sherpa: bool = True  # whether sherpa-onnx makes the features that the encoder needs
    sherpa_hint: str = ""  # how to load it there, if not as any of icefall's models
    lacks_prompt: bool = False  # whether the encoder can be told the language, but its graph cannot

    nemo_layout: ClassVar[bool] = False  # see export/nemo_layout.py
    takes_batches: ClassVar[bool] = True

    def inputs(self) -> Axes:
        if not self.states:
            return {"x": {0: "N", 1: "T0"}, "x_lens": BATCH}
        return {"x": BATCH, **{state.name: {state.batch_axis: "N"} for state in self.states}}

    def outputs(self, ctc: bool) -> Axes:
        frames, lengths = ("log_probs", "log_probs_len") if ctc else ("encoder_out", "encoder_out_lens")
        if not self.states:
            return {frames: {0: "N", 1: "T"}, lengths: BATCH}
        return {frames: BATCH, **{f"new_{state.name}": {state.batch_axis: "N"} for state in self.states}}

    def feed(self, features: Tensor, *others: Tensor) -> Tensors:
        """The graph's inputs, from the features (N, T0, dim) and either their lengths or a stream's state."""
        return features, *(self._outward(others) if self.states else others)

    def encode(self, encoder: Any, *inputs: Tensor) -> Tensors:
        """The graph's work: the encoder's output (N, T, D), and then all of the graph's outputs but the first."""
        if not self.states:
            return encoder.forward_each(*inputs)
        hidden, state = encoder.step(inputs[0], self.state_in(inputs[1:]))
        return hidden, *self._outward(state)

    def arranged(self, frames: Tensor, ctc: bool) -> Tensor:
        """The graph's first output, from the joiner's input (N, T, J) or the CTC head's output (N, T, V)."""
        return frames

    def state_in(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """A stream's state, from all of the graph's outputs but the first."""
        return [state.inward(each) for state, each in zip(self.states, outputs, strict=True)]

    def _outward(self, own: Sequence[Tensor]) -> list[Tensor]:
        return [state.outward(each).contiguous() for state, each in zip(self.states, own, strict=True)]
