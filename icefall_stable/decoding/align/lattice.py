"""The arcs of a model's lattice for a given text, from the full joiner or, where there is none, from the CTC head."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.common.constants import BLANK
from icefall_stable.decoding.align.moves import Moves
from icefall_stable.decoding.recognizer import BATCH_SECONDS, Recognizer
from icefall_stable.decoding.scorers.fusion import Fusion
from icefall_stable.decoding.search.config import Hypothesis, SearchConfig
from icefall_stable.model.transducer import Transducer

_MOST_VALUES = 1 << 21  # in the joiner at once
_RECURRENT_MEMORY = 128  # tokens; a transcript without full stops would otherwise be read again for each segment
# With more tokens than this, the joiner would take longer than the encoder. The aligner's softmax is then only over the
# text's tokens and the model's own best few in each frame, which have nearly all the probability.
_LARGE_VOCABULARY, _RIVALS_PER_FRAME = 2048, 3

Encode = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]]  # as `Recognizer.encode`


class Heard(NamedTuple):
    """What the model makes of some audio by itself."""

    frames: Tensor  # (T, J), the encoder's output as the joiner takes it, or the CTC head's
    hypothesis: Hypothesis
    scores: np.ndarray  # (T,), the log-probability that the hypothesis's path gains in each frame
    rivals: np.ndarray  # the symbols that a text's tokens compete with
    encoder_out: Tensor | None = None  # (T, D)


class Listener:
    """A model's view of audio, with and without a text."""

    def __init__(self, model: Transducer, ruled_out: tuple[int, ...] = (), encode: Encode | None = None) -> None:
        """The tokens that are `ruled_out` are never heard, and compete with no text."""
        self.topology = topology = model.topology
        self._model, self._has_joiner = model, topology.has_joiner
        method = topology.greedy_search if topology.searches_prefixes else topology.beam_searches[0]
        self.recognizer = Recognizer(model, SearchConfig(method), BATCH_SECONDS, Fusion(ruled_out=ruled_out))
        self._encode = encode or self.recognizer.encode
        self.allowed = np.setdiff1d(np.arange(model.config.vocab_size), np.array(ruled_out, np.int64))
        # How far back a prediction in the middle of a text must start.
        self.memory = (model.decoder.window or _RECURRENT_MEMORY) if self._has_joiner else 1
        self.frame_seconds = self.recognizer.frame_seconds

    @torch.no_grad()
    def hear(self, utterances: Sequence[Tensor]) -> Iterator[tuple[int, Heard | None]]:
        """By index, in any order. None means scores that are not finite. Those too short to encode are left out."""
        project = self._model.joiner.encoder_proj if self._has_joiner else self._model.ctc_output
        assert project is not None
        for indices in self.recognizer.batches([len(features) for features in utterances]):
            encoder_out, lengths = self._encode([utterances[index] for index in indices])
            hypotheses = self.recognizer.searcher(encoder_out, lengths)
            for index, padded, length, hypothesis in zip(indices, encoder_out, lengths, hypotheses, strict=True):
                frames = project(own := padded[:length])
                yield index, hypothesis and self._heard(frames, hypothesis, own)

    @torch.no_grad()
    def predict(self, tokens: Sequence[int]) -> Tensor:
        """What the model expects (S + 1, ...) after none, one, ... and all of a text's S `tokens`."""
        read = torch.tensor([[BLANK, *tokens]], device=self.recognizer.device)
        return self._model.predict(read)[0] if self._has_joiner else read.T

    @torch.no_grad()
    def arcs(
        self, frames: Tensor, predictions: Tensor, symbols: np.ndarray, rivals: np.ndarray | None = None
    ) -> np.ndarray:
        """Log-probabilities (K + D, R, T) in each of T frames, after each of R `predictions`.

        They are of the K `symbols` (R, K), and then of any durations. The softmax is over these and the `rivals`, or
        else over all that are allowed.
        """
        kept = np.union1d(self.allowed if rivals is None else rivals, symbols)
        durations = np.arange(len(self.topology.durations))
        columns = np.hstack([np.searchsorted(kept, symbols), np.tile(len(kept) + durations, (len(symbols), 1))])
        wanted = torch.from_numpy(columns).to(frames.device)[:, None].expand(-1, len(frames), -1)
        size = max(1, _MOST_VALUES // (len(frames) * max(frames.size(1), len(kept))))
        parts = [
            self._log_probs(frames, rows[:, None], self._outputs(kept)).gather(2, own)
            for rows, own in zip(predictions.split(size), wanted.split(size), strict=True)
        ]
        return torch.cat(parts).permute(2, 0, 1).cpu().double().numpy()

    def _heard(self, frames: Tensor, hypothesis: Hypothesis, encoder_out: Tensor) -> Heard:
        emitted, vocab_size = np.array(hypothesis.frames, np.int64), self._model.config.vocab_size
        predictions = self.predict(hypothesis.tokens)
        rows = np.searchsorted(emitted, np.arange(len(frames)), side="right")
        rivals, outputs = self.allowed, self._outputs(self.allowed)
        log_probs = self._log_probs(frames, predictions[rows], outputs)[:, : len(rivals)]
        if self._has_joiner and vocab_size > _LARGE_VOCABULARY:
            at_tokens = self._log_probs(frames[emitted], predictions[:-1], outputs)[:, : len(rivals)]
            best = torch.cat([log_probs, at_tokens]).topk(_RIVALS_PER_FRAME).indices
            rivals = np.union1d(rivals[best.cpu().numpy()], [BLANK, *hypothesis.tokens])
        if self.topology.durations:  # a hypothesis does not say where its blanks jumped
            arcs = self.arcs(frames, predictions, text_symbols(hypothesis.tokens), rivals)
            scores = Moves.of(arcs, np.zeros(len(frames)), self.topology).gains_of_best_path()
        else:
            scores = log_probs[:, BLANK].cpu().double().numpy()
            if self.topology.token_frames:
                scores[emitted] = 0
            np.add.at(scores, emitted, hypothesis.log_probs)
        return Heard(frames, hypothesis, scores, rivals, encoder_out)

    def _outputs(self, symbols: np.ndarray) -> np.ndarray | None:
        """The last layer's rows for these symbols and the durations. None stands for all."""
        vocab_size = self._model.config.vocab_size
        durations = vocab_size + np.arange(len(self.topology.durations))
        return None if len(symbols) == vocab_size else np.append(symbols, durations)

    def _log_probs(self, frames: Tensor, predictions: Tensor, outputs: np.ndarray | None = None) -> Tensor:
        """(..., V + D) from frames and predictions, which broadcast, or only those of some `outputs`."""
        if self._has_joiner:
            joiner, layer = self._model.joiner, self._model.joiner.output_linear
            if outputs is None:
                logits = joiner(frames, predictions, project_input=False)
            else:
                hidden = getattr(torch, joiner.activation)(frames + predictions)
                logits = F.linear(hidden, layer.get_weight()[outputs], layer.get_bias()[outputs])
            parts = logits.float().tensor_split([logits.size(-1) - len(self.topology.durations)], dim=-1)
            return torch.cat([part.log_softmax(dim=-1) for part in parts], dim=-1)
        # CTC is nearly a transducer in which repeating the last token serves as a blank.
        shape = torch.broadcast_shapes(frames.shape[:-1], predictions.shape[:-1])
        log_probs, last = frames.float().log_softmax(dim=-1).expand(*shape, -1).clone(), predictions.expand(*shape, 1)
        repeats = log_probs.gather(-1, last).masked_fill(last == BLANK, -torch.inf)
        log_probs[..., BLANK] = torch.logaddexp(log_probs[..., BLANK], repeats[..., 0])
        return log_probs if outputs is None else log_probs[..., outputs]


def text_symbols(tokens: Sequence[int]) -> np.ndarray:
    """(S + 1, 2): blank and the next token at each position. After the last there is only blank."""
    return np.array([[BLANK, token] for token in [*tokens, BLANK]])
