"""From text files to an n-gram model over a checkpoint's tokens."""

import itertools
import json
import logging
import math
import re
import tempfile
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from icefall_stable.checkpoint.run_flags import data_of_run
from icefall_stable.common.console import first_few, printable, track
from icefall_stable.common.files import naming_tmpdir
from icefall_stable.common.outputs import Outputs
from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.prepared import CutList, PreparedData
from icefall_stable.data.records import Problem, split_role
from icefall_stable.data.sources.source import SourceConfig, is_packed, open_prepared, read_sources
from icefall_stable.decoding.scorers.arpa import write_arpa
from icefall_stable.decoding.scorers.automaton import END
from icefall_stable.decoding.scorers.kneser_ney import TooManyNgrams, estimate
from icefall_stable.decoding.scorers.ngrams import MAX_NGRAMS, MAX_ORDER, Ngrams
from icefall_stable.decoding.scorers.spelling import Speller
from icefall_stable.decoding.scoring.transcript_files import read_transcripts
from icefall_stable.errors import UserError
from icefall_stable.options import Options, config_from_values, option
from icefall_stable.text.normalization import split_words
from icefall_stable.text.transcripts import read_transcript

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 300_000_000

_HELD_OUT_ONE_IN = 20
_MAX_HELD_OUT = 2000
_FEWEST_WORDS_OF_A_LEAK = 5  # shorter sentences recur by chance
_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".trn", ".stm"}
_MAX_UNKNOWN_SHARE = 0.1
# Initials, ordinals and short abbreviations end in a full stop too, and normalising needs them in one piece.
_SENTENCE_BREAK = re.compile(r"(?<=[^\W\d_]{5}[.!?])\s+(?![a-z])|(?<=[。！？])")


@dataclass(frozen=True)
class LmConfig(Options):
    """Language model."""

    order: int = option(6, "tokens in the longest n-grams", minimum=1, maximum=MAX_ORDER)
    min_count: int = option(1, "leave out n-grams of three or more tokens that occur fewer times", minimum=1)


@dataclass(frozen=True)
class LmSummary:
    """The perplexities are of `held_out` sentences under a model of the others, or else of the whole text."""

    sentences: int
    tokens: int
    counts: list[int]
    held_out: int
    token_perplexity: float
    word_perplexity: float

    def __str__(self) -> str:
        measured = (
            f"{self.held_out:,} held-out sentences" if self.held_out else "its own text, too short to hold any out"
        )
        return (
            f"{len(self.counts)}-gram model of {self.sentences:,} sentences and {self.tokens:,} tokens, with "
            f"{sum(self.counts):,} n-grams\n"
            f"perplexity {self.token_perplexity:.2f} per token and {self.word_perplexity:.0f} per word, on {measured}"
        )


def train_lm(
    sources: Sequence[Path],
    speller: Speller,
    out: Path,
    config: LmConfig,
    outputs: Outputs | None = None,
    exp_dir: Path | None = None,
) -> LmSummary:
    """Write a model of all the text. A source is a text file, or a corpus for its training transcripts.

    The dev and test sentences of prepared folders, and of the run in `exp_dir`, are left out of the files.
    """
    _check_files(sources, out)
    outputs = outputs or Outputs("train-lm", sources)
    outputs.check(out)
    try:
        return _train(sources, speller, out, config, outputs, _test_sentences(sources, exp_dir, speller))
    except MemoryError:
        raise UserError(
            "There is too little memory for this model. Give --min-count 2, a lower --order or less text."
        ) from None


def _train(
    sources: Sequence[Path], speller: Speller, out: Path, config: LmConfig, outputs: Outputs, tested: Collection[str]
) -> LmSummary:
    vocab_size = speller.tokenizer.vocab_size
    text, held_out, sample = _tokenize(_sentences(sources, speller, tested), speller)
    _check_text(text, speller, sources)
    for min_count in (config.min_count << doublings for doublings in itertools.count()):
        with suppress(TooManyNgrams):
            model = estimate(text, vocab_size, config.order, min_count)
            break
        logger.warning(
            "Over %s n-grams are too many for the searches, so --min-count %d is used.",
            f"{MAX_NGRAMS:,}",
            2 * min_count,
        )
    with outputs.path(out) as partial:
        write_arpa(partial, model, speller.tokenizer)
    counts, can_hold_out = model.counts, 0 < 2 * held_out < len(text)
    if can_hold_out:
        del model
        model = estimate(text[:-held_out], vocab_size, config.order, min_count)
    else:
        ends = np.flatnonzero(text == END)[:_MAX_HELD_OUT] + 1
        sample = [speller.tokenizer.decode(each[1:-1]) for each in np.split(text, ends)[:-1]]
    sentences = int((text == END).sum())
    perplexities = _perplexities(model, sample, speller)
    return LmSummary(sentences, len(text) - 2 * sentences, counts, len(sample) if can_hold_out else 0, *perplexities)


def transcript_bigram(data: PreparedData, speller: Speller) -> Ngrams:
    """The model that LODR subtracts."""
    text, *_ = _tokenize(_normalized(_transcripts(data.train_cuts), speller), speller)
    return estimate(text, speller.tokenizer.vocab_size, order=2)


def _check_files(sources: Sequence[Path], out: Path) -> None:
    for source in sources:
        if not source.exists():
            raise UserError(f"There is no file {source}. Check the path.")
    if out.is_dir() or not out.name.endswith((".arpa", ".arpa.gz")):
        raise UserError(f"--out must name a file that ends in .arpa or .arpa.gz, not {out}.")
    _check_size(sum(source.stat().st_size for source in sources if not is_packed(source)))


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise UserError(f"The text is over {MAX_TEXT_BYTES // 10**6} MB. Keep the part that is most like your speech.")


def _sentences(sources: Sequence[Path], speller: Speller, tested: Collection[str]) -> Iterator[str]:
    size, leaks = 0, []
    for source in sources:
        is_text = not open_prepared(source)
        for line in track(_lines(source), f"Reading {source.name}"):
            _check_size(size := size + len(line))  # that of a gzipped file shows only as it is read
            sentences = list(_normalized([line], speller))
            if tested and is_text and (whole := _key(" ".join(sentences))) in tested:
                leaks.append(whole)
                continue
            for sentence in sentences:
                if tested and is_text and _key(sentence) in tested:
                    leaks.append(sentence)
                else:
                    yield sentence
    if leaks:
        logger.info("%d sentence(s) are in dev or test, and are left out: %s", len(leaks), first_few(leaks, 3))


def _test_sentences(sources: Sequence[Path], exp_dir: Path | None, speller: Speller) -> set[str]:
    folders = list(filter(None, map(open_prepared, sources)))
    with suppress(UserError):  # the run's data need not be on this machine
        if exp_dir and (flags := data_of_run(exp_dir, (), CorpusConfig.data_dir)):
            folders += PreparedData(config_from_values(CorpusConfig, flags)).corpora.values()
    splits = (data.cuts(split) for data in folders for split in data.dev_splits + data.test_splits)
    texts = (text for cuts in splits for text in _transcripts(cuts))
    keys = (_key(one) for text in texts for one in [speller.normalize(text), *_normalized([text], speller)])
    return {key for key in keys if len(split_words(key)) >= _FEWEST_WORDS_OF_A_LEAK}


def _key(sentence: str) -> str:
    return " ".join(re.findall(r"\w+", sentence.casefold()))


def _lines(source: Path) -> Iterable[str]:
    """Without the ids, paths and times of a file that has more than text."""
    if data := open_prepared(source):
        return _transcripts(data.train_cuts)
    if source.is_dir() or is_packed(source):
        return _training_texts(source)
    if source.suffix.lower() in (".srt", ".vtt"):
        return [cue.text for cue in read_transcript(source)]
    is_kaldi_text = source.name == "text" and any((source.parent / name).exists() for name in ("wav.scp", "utt2spk"))
    if is_kaldi_text or _TABLE_SUFFIXES & set(source.suffixes[-2:]):
        return [entry.text for entry in read_transcripts(source, "ref") if split_role(entry.split) == "train"]
    return read_text_lines(source)


def _training_texts(source: Path) -> Iterator[str]:
    unusable = []
    with naming_tmpdir(), tempfile.TemporaryDirectory() as scratch:
        for record in list_utterances(read_sources(source, SourceConfig(), Path(scratch)), "none"):
            if isinstance(record, Problem):
                unusable += [record.id] * record.unusable
            elif split_role(record.split) == "train":
                yield record.text
    if unusable:
        logger.warning(
            "%s: %d record(s) are unusable; `check-data` says why: %s", source, len(unusable), first_few(unusable)
        )


def _transcripts(cuts: CutList) -> Iterator[str]:
    for index in cuts.indexes:
        originals = np.flatnonzero(~index.is_speed_copy)
        for number in originals.tolist() or range(len(index)):
            yield " ".join(each.get("text") or "" for each in json.loads(index.line(number)).get("supervisions", ()))


def _normalized(lines: Iterable[str], speller: Speller) -> Iterator[str]:
    sentences = (speller.normalize(sentence) for line in lines for sentence in _SENTENCE_BREAK.split(line))
    return map(speller.as_sentence, filter(None, sentences))


def _tokenize(sentences: Iterable[str], speller: Speller) -> tuple[np.ndarray, int, list[str]]:
    """The text as `estimate` takes it; how many symbols at its end are held out; and those sentences.

    A sentence's checksum decides, so that its repeats are all on one side.
    """
    kind = "h" if speller.tokenizer.vocab_size < 1 << 15 else "i"
    rest, held_out, sample = array(kind), array(kind), dict[str, None]()
    for sentence in sentences:
        if len(sample) < _MAX_HELD_OUT and zlib.crc32(sentence.encode()) % _HELD_OUT_ONE_IN == 0:
            sample[sentence] = None
        tokens = [speller.tokenizer.vocab_size, *speller.tokenizer.encode(sentence), END]
        (held_out if sentence in sample else rest).extend(tokens)
    rest += held_out
    return np.asarray(rest), len(held_out), list(sample)


def _check_text(text: np.ndarray, speller: Speller, sources: Sequence[Path]) -> None:
    names = printable(", ".join(map(str, sources)))
    unknown, tokens = int((text == speller.tokenizer.unk_id).sum()), len(text) - 2 * int((text == END).sum())
    if not tokens:
        raise UserError(f"There are no words in {names}. Give plain text, with a sentence or a paragraph on each line.")
    if unknown > _MAX_UNKNOWN_SHARE * tokens:
        raise UserError(
            f"The model cannot spell {unknown / tokens:.0%} of the tokens in {names}. "
            "Give text in the language and the script that it was trained on."
        )
    if unknown:
        logger.warning("%d of %d tokens are characters that the model lacks. They count as <unk>.", unknown, tokens)


def _perplexities(model: Ngrams, sentences: Sequence[str], speller: Speller) -> tuple[float, float]:
    """Per token and per word. A sentence's end counts as one of each."""
    encoded = [speller.tokenizer.encode(sentence) for sentence in sentences]
    cost = -model.log_prob(np.concatenate([[speller.tokenizer.vocab_size, *tokens, END] for tokens in encoded]))
    tokens, words = sum(len(each) + 1 for each in encoded), sum(len(each.split()) + 1 for each in sentences)
    return math.exp(cost / tokens), math.exp(min(cost / words, 100))  # a script without spaces has enormous words
