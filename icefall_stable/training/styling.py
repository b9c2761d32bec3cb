"""Before training, a published model hears each transcript's audio once, so that its labels can be in its own style.

`styled-labels.jsonl` keeps them. Its first line names the model, each further line maps one batch's texts to their
labels, and a line with a digest marks a corpus as done. So a pass that was interrupted goes on where it stopped.
Many labels also get an index, so that later starts need not read them.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from icefall_stable.checkpoint.training_data import short_digest
from icefall_stable.common.console import track
from icefall_stable.common.text_table import TextTable
from icefall_stable.data.loading.batch import Batch
from icefall_stable.data.loading.loader import TrainLoader
from icefall_stable.data.prepared import PreparedData
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.decoding.search.weights import own_language_fusion
from icefall_stable.features.config import NO_AUGMENTATION, AugmentConfig
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.labels import Labels, is_plain
from icefall_stable.text.style import restyle, spoken
from icefall_stable.training.context import RunContext
from icefall_stable.training.guard.triage import describe_error
from icefall_stable.training.state.initial import shared_language
from icefall_stable.training.step.objective import AUTOCAST_TYPES
from icefall_stable.training.step.passes import preserved_random_state

logger = logging.getLogger(__name__)

LABELS_FILE, INDEX_FILE = "styled-labels.jsonl", "styled-labels.index"
FORMAT_VERSION = 1

_TEXTS_TRIED = 500
_LABELS_IN_A_PART = 50_000


def style_labels(
    context: RunContext, model: Transducer, labels: Labels, texts_key: bytes, stop_on: Callable[[list[int]], None]
) -> None:
    """Fill `labels.styled`. `texts_key` changes with the training texts, and `stop_on` takes the ranks' signals."""
    config, ranks = context.config, context.ranks
    sampling = replace(config.sampling, speed_copies=False, data_weights=None, drop_last=False)
    data = PreparedData(config.corpus, sampling)
    if not labels.can_show_style or _is_new_script(data, model, labels):
        return
    language, done = shared_language(data), short_digest(texts_key)
    header = {"format_version": FORMAT_VERSION, "model": " ".join(model.config.origin or ()), "language": language}
    file = _LabelFile(context.journal.exp_dir / LABELS_FILE, header, ranks.is_leader)
    index = TextTable.open(file.index_path, ranks.from_leader(lambda: file.stamp(done)))
    if all(ranks.gather(index is not None)) and index is not None:
        labels.styled = index
        return
    parts, finished = file.read(), set[str]()
    while part := ranks.from_leader(lambda: next(parts, None)):
        ranks.on_each(partial(labels.styled.update, part.labels))
        finished |= part.finished
    if done not in finished:
        _hear_corpus(context, model, labels, data, file, stop_on)
        file.append(done)
    ranks.from_leader(lambda: file.write_index(labels.styled, done))


def _hear_corpus(
    context: RunContext,
    model: Transducer,
    labels: Labels,
    data: PreparedData,
    file: "_LabelFile",
    stop_on: Callable[[list[int]], None],
) -> None:
    logger.info("The model hears the training set once, to put the labels into its own style.")
    config, ranks = context.config, context.ranks
    place = {"rank": ranks.rank, "world_size": ranks.world_size, "seed": config.seed, "device": context.device}
    loader = TrainLoader(data, model.encoder.front_end, config.batches, AugmentConfig(**NO_AUGMENTATION), **place)  # type: ignore[arg-type]
    stylist = _Stylist(model, labels, shared_language(data), context)
    with torch.no_grad(), preserved_random_state(context.device):
        batches = ranks.watchdog.steps(loader.batches(epoch=1, watched=False))
        for batch in track(batches, "Styling the labels", loader.num_batches):
            shares, signals = zip(*ranks.gather((stylist.styled(batch), ranks.watchdog.stop.number)), strict=True)
            if new := {text: label for share in shares for text, label in share.items()}:
                ranks.on_each(partial(labels.styled.update, new))
                file.append(new)
            stop_on(list(signals))
    model.train()
    logger.info("%d texts are in the model's style, in %s.", len(labels.styled), file.path)


def _is_new_script(data: PreparedData, model: Transducer, labels: Labels) -> bool:
    """The model has no style for one, and what it hears there is of no use."""
    texts = (text for corpus in data.corpora.values() for text in corpus.train_cuts.sample_texts(_TEXTS_TRIED))
    is_new = [token >= model.config.published_tokens for text in texts for token in labels.encode(text)]
    return 2 * sum(is_new) > len(is_new)


class _Stylist(Recognizer):
    """Its encoder runs in the precision of training."""

    def __init__(self, model: Transducer, labels: Labels, language: str, context: RunContext) -> None:
        fusion = own_language_fusion(model.config, labels)
        super().__init__(model, SearchConfig(), context.config.batches.max_duration, fusion)
        self.labels, self.language = labels, language
        self.dtype = AUTOCAST_TYPES.get(context.config.optim.precision)

    def encode(self, utterances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
            encoded, frames = super().encode(utterances)
        return encoded.float(), frames

    def styled(self, batch: Batch) -> dict[str, str]:
        """Of the texts that are new. Training names the utterances that are at fault when it meets them."""
        known = self.labels.styled
        new = {text: row for _, text, row in batch.utterances() if is_plain(text) and known.get(text) is None}
        try:
            found = self.recognize(list(new.values()))
        except Exception as error:
            logger.warning("%d labels stay plain, as their batch raised %s.", len(new), describe_error(error))
            return {}
        return {text: self._label(text, self.hear(one.tokens)) for text, one in zip(new, found, strict=True) if one}

    def hear(self, tokens: list[int]) -> str:
        return self.labels.decode(tokens)

    def _label(self, text: str, heard: str) -> str:
        """A model that mishears also tends to drop its capital and its stop, which is no style to teach it."""
        label = restyle(text, heard, self.language)
        if spoken(heard, self.language) != spoken(text, self.language):
            label = label[:1].upper() + label[1:] + "." * label[-1:].islower()
        return self.labels.written(text) if self.labels.unk_id in self.labels.encode(label) else label


class _Part(NamedTuple):
    labels: dict[str, str]
    finished: set[str]  # digests


class _LabelFile:
    def __init__(self, path: Path, header: dict[str, object], may_write: bool) -> None:
        self.path, self.header, self.may_write = path, header, may_write
        self.index_path = path.with_name(INDEX_FILE)

    def stamp(self, done: str) -> str:
        """What an index must have been made from. A correction of the file changes it."""
        with suppress(OSError):
            status = self.path.stat()
            return json.dumps([self.header, done, status.st_size, status.st_mtime_ns])
        return ""

    def write_index(self, table: TextTable, done: str) -> None:
        stamp = self.stamp(done)
        # Ranks that do not share the folder are sent the labels, though it has a good index.
        if (
            not (self.may_write and stamp)
            or len(table) < _LABELS_IN_A_PART
            or TextTable.open(self.index_path, stamp) is not None
        ):
            return
        try:
            table.save(self.index_path, stamp)
        except OSError as error:
            logger.warning("%s cannot be written (%s), so each start reads all the labels.", self.index_path, error)

    def read(self) -> Iterator[_Part]:
        """Another model's file is emptied, and a line that was cut short is dropped."""
        part, whole = _Part({}, set()), 0
        with suppress(OSError, ValueError, TypeError), self.path.open("rb") as file:
            if json.loads(file.readline()) == self.header:
                whole = file.tell()
                while (line := file.readline()).endswith(b"\n"):
                    if isinstance(entry := json.loads(line), str):
                        part.finished.add(entry)
                    else:
                        part.labels.update({str(text): str(label) for text, label in dict(entry).items()})
                    whole = file.tell()
                    if len(part.labels) >= _LABELS_IN_A_PART:
                        yield part
                        part = _Part({}, set())
        with suppress(OSError), self.path.open("ab") as file:
            if file.tell() > whole:
                file.truncate(whole)
        if not whole:
            self.append(self.header)
        yield part

    def append(self, entry: object) -> None:
        try:
            if self.may_write:
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(entry, ensure_ascii=False) + "\n")
        except OSError as error:
            self.may_write = False
            logger.warning(
                "%s cannot be written (%s), so a restart styles the labels again.", self.path, error.strerror
            )
