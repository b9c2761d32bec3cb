"""Decoding a split and judging its labels in one pass, with one run of the encoder."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.trained import TrainedModel
from icefall_stable.data.loading.batch import Batch
from icefall_stable.decoding.align.mismatch import LabelJudge
from icefall_stable.decoding.decode import SplitDecoder
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.scorers.fusion import Fusion
from icefall_stable.decoding.scoring.rates import Result
from icefall_stable.decoding.search.config import SearchConfig


class RememberingRecognizer(Recognizer):
    """It knows an utterance by the address of its features, and holds on to them so that no others can get it."""

    def __init__(self, trained: TrainedModel, search: SearchConfig, fusion: Fusion, max_duration: float) -> None:
        super().__init__(trained.model, search, max_duration, fusion)
        self.memory: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def encode(self, utterances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        places = [(features.data_ptr(), len(features)) for features in utterances]
        if new := {place: one for place, one in zip(places, utterances, strict=True) if place not in self.memory}:
            for (place, features), output, length in zip(new.items(), *super().encode([*new.values()]), strict=True):
                self.memory[place] = features, output[:length], length
        _, outputs, lengths = zip(*(self.memory[place] for place in places), strict=True)
        return pad_sequence(list(outputs), batch_first=True), torch.stack(lengths)


class JudgingDecoder(SplitDecoder):
    """It gives `decode`'s texts, and its `judge` hears what `check-data`'s does. Without `keys`, none is judged."""

    def __init__(
        self,
        trained: TrainedModel,
        recognizer: RememberingRecognizer,
        language: str,
        choice: CheckpointChoice,
        keys: dict[str, tuple[int, ...]] | None,
    ) -> None:
        super().__init__(trained.tokenizer, recognizer, language, waits_for_last_word=trained.language is not None)
        encode = None if recognizer.searcher.config.tail_padding else recognizer.encode
        self.judge = None if keys is None else LabelJudge(trained, keys, choice, encode)
        self._memory = recognizer.memory

    def results(self, batch: Batch) -> Iterator[Result]:
        yield from super().results(batch)
        if self.judge:
            self.judge.add(batch)
        self._memory.clear()
