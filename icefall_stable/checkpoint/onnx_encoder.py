"""An export's encoder in onnxruntime, in place of PyTorch's. The searches stay ours, and so keep all their features."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icefall_stable.errors import UserError
from icefall_stable.features.frames import Frames
from icefall_stable.model.encoder import Encoder, StreamingEncoder
from icefall_stable.model.families import family_of
from icefall_stable.model.onnx_format import HIDDEN, OnnxFormat
from icefall_stable.model.transducer import Transducer

RECORD_NAME = "export.json"
ONNX_KINDS = ("float32", "int8")
ONNX_HELP = "run the encoder from the ONNX files of the export that --checkpoint names, on the CPU"

_AGAIN = "Run `icefall-stable export` again"
_MAX_PADDING = 1.1  # a graph computes the padding too, so a batch is run in parts of about equal lengths


class OnnxEncoder(Encoder):
    """`plain` is never run. It knows the lengths, the front end and the language, and its weights tell the model."""

    def __init__(self, plain: Encoder, session: Any, layout: OnnxFormat) -> None:
        super().__init__()
        self.plain: Any = plain
        self._session, self._layout = session, layout
        self.output_dim, self.subsampling_factor = plain.output_dim, plain.subsampling_factor
        self.front_end, self.tail_frames = plain.front_end, plain.tail_frames

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        sizes, rows = lengths.tolist(), dict[int, Tensor]()
        while left := [row for row in range(len(sizes)) if row not in rows]:
            longest = max(sizes[row] for row in left)
            part = [row for row in left if sizes[row] * _MAX_PADDING >= longest]
            part = part if self._layout.takes_batches else [max(part, key=sizes.__getitem__)]
            *_, hidden = self._run(features[part, :longest], lengths[part])
            rows.update(zip(part, hidden, strict=True))
        return pad_sequence([rows[row] for row in range(len(sizes))], batch_first=True), self.output_frames(lengths)

    def output_frames(self, feature_frames: Frames) -> Frames:
        return self.plain.output_frames(feature_frames)

    def set_language(self, language: str | None) -> None:
        if language and self._layout.lacks_prompt:
            raise UserError(
                "Only this model's streaming ONNX files can be told a language. Leave out --language or --onnx."
            )
        self.plain.set_language(language)

    def chunk_flags(self) -> dict[str, int]:
        return self.plain.chunk_flags()

    def _run(self, features: Tensor, *others: Tensor) -> list[Tensor]:
        inputs = zip(self._layout.inputs(), self._layout.feed(features, *others), strict=True)
        return list(map(torch.from_numpy, self._session.run(None, {name: one.numpy() for name, one in inputs})))


class StreamingOnnxEncoder(OnnxEncoder, StreamingEncoder):
    def __init__(self, plain: StreamingEncoder, session: Any, layout: OnnxFormat) -> None:
        super().__init__(plain, session, layout)
        self.chunk_frames, self.chunk_shift = plain.chunk_frames, plain.chunk_shift

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Chunk by chunk. Each utterance goes on with quiet, as a stream does."""
        frames = self.output_frames(lengths)
        chunks = -(-int(frames.max()) // round(self.chunk_shift / self.subsampling_factor))
        width = (chunks - 1) * self.chunk_shift + self.chunk_frames
        rows = [
            self.front_end.with_tail(row[:size], width)[:width] for row, size in zip(features, lengths, strict=True)
        ]
        state, outputs = self.initial_state(len(rows)), []
        for chunk in torch.stack(rows).unfold(1, self.chunk_frames, self.chunk_shift).unbind(1):
            output, state = self.step(chunk.mT, state)
            outputs.append(output)
        return torch.cat(outputs, dim=1)[:, : int(frames.max())], frames

    def initial_state(self, batch_size: int) -> list[Tensor]:
        return self.plain.initial_state(batch_size)

    def step(self, chunk: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        _, *others, hidden = self._run(chunk.contiguous(), *state)
        return hidden, self._layout.state_in(others)


def encoder_files(kind: str) -> list[str]:
    """Patterns for all that `use_onnx` reads."""
    endings = [".int8.onnx"] if kind == "int8" else ["[!8].onnx", "[!t]8.onnx"]  # all that do not end in int8
    return [RECORD_NAME, *(f"{part}-*{end}*" for part in ("encoder", "ctc") for end in endings)]


def use_onnx(model: Transducer, checkpoint: Path, made_as: dict[str, Any], kind: str, chunks_chosen: bool) -> None:
    """Replace the encoder by the graph beside `checkpoint`, whose record of its export is `made_as`."""
    record, path = _graph_beside(checkpoint, made_as, kind)
    plain: Any = model.encoder
    fixed = {name: record[name] for name in plain.chunk_flags()}
    if chunks_chosen and plain.chunk_flags() != fixed:
        raise UserError(f"{path} has other chunks. Leave --chunk-size and --left-context-frames out, or export them.")
    plain.set_chunking(fixed.get("chunk_size"), fixed.get("left_context_frames"))
    layout = family_of(model.config).onnx_format(model, record["streaming"], path.name.startswith("ctc-"))
    model.encoder = (StreamingOnnxEncoder if record["streaming"] else OnnxEncoder)(plain, _session(path), layout).eval()


def _graph_beside(checkpoint: Path, made_as: dict[str, Any], kind: str) -> tuple[dict[str, Any], Path]:
    folder = checkpoint.parent
    try:
        record = json.loads((folder / RECORD_NAME).read_bytes())
        graphs = [Path(name).name for name in record["relative_errors"] if name.startswith(("encoder-", "ctc-"))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{folder / RECORD_NAME} is missing or damaged. {_AGAIN}.") from None
    graphs = [name for name in graphs if name.endswith(".int8.onnx") == (kind == "int8") and (folder / name).is_file()]
    if not graphs or "streaming" not in record:
        raise UserError(f"{folder} has no {kind} ONNX files that this release can run. {_AGAIN}, with default flags.")
    if record["weights"] != made_as.get("weights"):
        raise UserError(f"The ONNX files in {folder} are of other weights than {checkpoint.name}. {_AGAIN}.")
    return record, folder / graphs[0]


def _session(path: Path) -> Any:
    """With `HIDDEN` as a last output, by protobuf's rule that messages which follow each other are merged."""
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise UserError("--onnx needs onnx and onnxruntime. Run `pip install 'icefall_stable[export]'`.") from None
    output = onnx.helper.make_tensor_value_info(HIDDEN, onnx.TensorProto.FLOAT, None)
    graph = path.read_bytes() + onnx.ModelProto(graph=onnx.GraphProto(output=[output])).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the search needs the cores between runs
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common class
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path} cannot be loaded ({cause}). Copy it again, with any .data file.") from error
