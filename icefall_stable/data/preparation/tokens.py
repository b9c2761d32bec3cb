"""The stages that make a tokenizer, and compare its number of tokens S with the number of encoder frames T.

An utterance with T < S cannot be said at one token per frame, which the usual searches and k2's pruning assume.
"""

import functools
import itertools
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from icefall_stable.common.console import format_table, track
from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.common.files import atomic_path, file_digest, write_text
from icefall_stable.common.keys import fingerprint
from icefall_stable.common.pool import Pool
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.index import CutIndex
from icefall_stable.data.manifests.cuts import cut_text
from icefall_stable.data.manifests.manifest import SPEED_COPY
from icefall_stable.data.manifests.supervisions import Cut
from icefall_stable.data.preparation.config import PrepareConfig, TokenConfig
from icefall_stable.data.prepared import CutList, PreparedData
from icefall_stable.data.records import REPORT_NAME, Problem, Report
from icefall_stable.errors import UserError
from icefall_stable.features.fbank import count_frames
from icefall_stable.features.frames import encoder_frames
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.text.vocabulary import (
    BYTE_TOKENS,
    DEFAULT_SIZES,
    MAX_SENTENCES,
    characters_to_spell,
    even_sample,
    size_for_text,
    train_tokenizer,
)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

SUBSAMPLING_FACTORS = (4, 2)  # the usual one first
COMPARED_VOCAB_SIZES = (100, 250, 500, 1000)
TOLERATED_SHARE = 0.001  # of utterances with T < S
TOLERATED_RATE = 0.8  # tokens per frame at the 99th percentile; speech is uneven, so 1 is already too many

_FEW_CUTS, _FEW_CUTS_SHARE = 9, 0.02  # nine are three utterances with their speed copies
_ALPHABETS = {"en": "ABCDEFGHIJKLMNOPQRSTUVWXYZ' ", "de": "abcdefghijklmnopqrstuvwxyzäöüß' "}
_CUTS_MEASURED = 50_000
_NEAR_ENOUGH = 2  # a size within this factor of the suitable one costs little
_CUTS_PER_TASK = 8192


def suitable_size(texts: Iterable[str], cuts: Callable[[], Iterable[tuple[str, float]]], tokens: TokenConfig) -> int:
    """The size for this much text, or the next whose tokens fit into the frames of the (text, seconds) `cuts`."""
    least = size_for_text(texts)
    if least == DEFAULT_SIZES[-1] or not tokens.is_sized:
        return least
    sample = without_outliers(even_sample(cuts(), _CUTS_MEASURED))
    sentences = list(dict.fromkeys(text for text, _ in sample))
    for size in DEFAULT_SIZES[DEFAULT_SIZES.index(least) :]:
        tokenizer = train_tokenizer(sentences, tokens.token_type, size)
        if _learnt_size(tokenizer) < size or measure_rates(sample, tokens, tokenizer)[0].comfortable:
            break
    return size


def size_for_folder(config: PrepareConfig) -> int:
    data = PreparedData(CorpusConfig(data_dir=config.data_dir))
    if not data.train_splits:
        raise UserError(f"There is no training split to learn tokens from, only {', '.join(data.splits)}. Add one.")
    texts = map(cut_text, _sample(data, sys.maxsize, with_copies=False))
    return suitable_size(texts, functools.partial(_measured_cuts, data), config.tokens)


def make_tokenizer(config: PrepareConfig, suitable: int) -> Path:
    """Write bpe.model and tokens.txt, unless they were made from these very texts. Returns the model's path."""
    data, asked = PreparedData(CorpusConfig(data_dir=config.data_dir)), config.tokens.vocab_size or suitable
    tokens = replace(config.tokens, vocab_size=asked)
    if config.tokens.follows_text:
        logger.info("--vocab-size %d suits these texts.", suitable)
    model, stamp = config.data_dir / tokens.folder_name / "bpe.model", config.data_dir / tokens.folder_name / ".inputs"

    alphabet, held_out, inputs = set[str](), set[str](), 0
    for own, key in _map_parts(_read_texts, data, data.train_splits, config.pool):
        alphabet, inputs = alphabet | own, inputs + key
    for own, _ in _map_parts(_read_texts, data, [*data.dev_splits, *data.test_splits], config.pool):
        held_out |= own
    must_spell = characters_to_spell(held_out, data.language)
    inputs += sum(map(fingerprint, must_spell))
    if model.is_file() and stamp.is_file() and stamp.read_bytes() == b"%d" % fingerprint(inputs, model.read_bytes()):
        logger.info("%s is up to date.", model)
        tokenizer = Tokenizer.from_file(model)
    else:
        texts = (cut_text(cut) for cut in _sample(data, MAX_SENTENCES, with_copies=False))
        tokenizer = train_tokenizer(texts, tokens.token_type, asked, must_spell, alphabet)
        if model.is_file() and model.read_bytes() != tokenizer.to_bytes():
            kept = model.replace(model.with_name(f"{model.name}.{file_digest(model)[:8]}"))  # it may be the user's own
            logger.warning("%s is replaced, and kept as %s. Trained models have their own copy.", model, kept.name)
        with atomic_path(model) as partial:
            partial.write_bytes(tokenizer.to_bytes())
        write_text(stamp, str(fingerprint(inputs, tokenizer.to_bytes())))
        logger.info("Wrote %s with %d tokens.", model, tokenizer.vocab_size)
    write_text(model.with_name("tokens.txt"), tokenizer.tokens_txt())
    size = _learnt_size(tokenizer)
    if size < tokenizer.vocab_size:
        logger.info("%d of its tokens are bytes, which spell the characters that training lacks.", BYTE_TOKENS)
    if tokens.is_sized and size > asked:
        logger.info("The alphabet is larger than --vocab-size %d, so each character is a token.", asked)
    elif tokens.is_sized and size < asked:
        notice = "--vocab-size %d is more than these texts allow. The largest size that works is %d, and it is used."
        logger.log(logging.INFO if config.tokens.follows_text else logging.WARNING, notice, asked, size)
    return model


def _learnt_size(tokenizer: Tokenizer) -> int:
    return tokenizer.vocab_size - sum(map(tokenizer.is_byte, range(tokenizer.vocab_size)))


def report_tokens(config: PrepareConfig, suitable: int) -> None:
    """Log and write the unknown-token rates, the utterances with T < S, and a recommended setting."""
    chosen = replace(config.tokens, vocab_size=config.tokens.vocab_size or suitable)
    folder = config.data_dir / chosen.folder_name
    data = PreparedData(CorpusConfig(data_dir=config.data_dir, bpe_model=folder / "bpe.model"))
    tokenizer = data.tokenizer
    problems, total, unknown = Report(), Counter[str](), Counter[str]()
    count = functools.partial(_count_tokens, tokenizer.to_bytes(), data.language)
    for split in data.splits:
        for found, tokens, unknown_tokens in _map_parts(count, data, [split], config.pool):
            problems.extend(found)
            total[split] += tokens
            unknown[split] += unknown_tokens
    sample = without_outliers(measured := _measured_cuts(data))
    rates = measure_rates(sample, chosen, tokenizer)
    compares, others = config.compare_vocab_sizes or not rates[0].comfortable, []
    if not _is_near(rates[0].tokens, suitable):
        others.append(replace(chosen, vocab_size=suitable))
    if compares:
        others += [TokenConfig(token_type="char"), *map(TokenConfig, (suitable, *COMPARED_VOCAB_SIZES))]
    rates += measure_alternatives(sample, [one for one in others if one.folder_name != chosen.folder_name], rates[0])
    if compares:
        plot_rates(rates, folder / "token-rates.png")
        logger.info("Plotted the table below in %s.", folder / "token-rates.png")
    shares = ", ".join(f"{split} {unknown[split] / max(1, total[split]):.2%}" for split in data.splits)
    report = (
        f"Tokens S against encoder frames T in {len(sample)} training cuts:\n\n{rates_table(rates)}\n\n"
        f"{recommend(rates, suitable)}\nUnknown-token rate: {shares}."
    )
    if outliers := len(measured) - len(sample):
        report += (
            f"\nNot counted: {outliers} cuts with far more text for their length than the rest. Check their texts."
        )
    write_text(folder / "token-rates.md", report + "\n")
    logger.info("%s", report)
    problems.write(folder / REPORT_NAME)


def _measured_cuts(data: PreparedData) -> list[tuple[str, float]]:
    return [(cut_text(cut), cut["duration"]) for cut in _sample(data, _CUTS_MEASURED, with_copies=True)]


def _is_near(tokens: TokenConfig, suitable: int) -> bool:
    """Nothing is known against words and characters, nor against a large vocabulary for a large corpus."""
    if not (tokens.is_sized and tokens.vocab_size):
        return True
    is_too_large = suitable < DEFAULT_SIZES[-1] and tokens.vocab_size > _NEAR_ENOUGH * suitable
    return not is_too_large and _NEAR_ENOUGH * tokens.vocab_size >= suitable


class _Part(NamedTuple):
    manifest: Path
    numbers: range

    def cuts(self) -> Iterator[Cut]:
        return map(json.loads, map(CutIndex(self.manifest).line, self.numbers))


def _map_parts(
    function: Callable[[_Part], Result], data: PreparedData, splits: Iterable[str], pool: Pool
) -> Iterator[Result]:
    indexes = [index for split in splits for index in data.cuts(split).indexes]
    starts = [(index, first) for index in indexes for first in range(0, len(index), _CUTS_PER_TASK)]
    parts = [_Part(index.manifest, range(len(index))[first : first + _CUTS_PER_TASK]) for index, first in starts]
    return track(pool.map(function, parts), "Reading the texts", len(parts))


def _read_texts(part: _Part) -> tuple[set[str], int]:
    """Their characters, and the sum of their hashes."""
    texts = [cut_text(cut) for cut in part.cuts() if not SPEED_COPY.search(cut["id"])]
    return set("".join(texts)), sum(map(fingerprint, texts))


def _count_tokens(model: bytes, language: str, part: _Part) -> tuple[list[Problem], int, int]:
    """The problems, the number of tokens, and that of unknown ones."""
    tokenizer, problems, total, unknown = Tokenizer(model), [], 0, 0
    for cut in part.cuts():
        tokens = tokenizer.encode(text := cut_text(cut))
        found = token_problems(cut["id"], text, cut["duration"], tokenizer, language, SUBSAMPLING_FACTORS[0], tokens)
        # A speed copy has the characters of its original, but fewer frames.
        problems += [one for one in found if one.kind == "t-less-than-s" or not SPEED_COPY.search(one.id)]
        total, unknown = total + len(tokens), unknown + tokens.count(tokenizer.unk_id)
    return problems, total, unknown


def _sample(data: PreparedData, limit: int, with_copies: bool) -> Iterator[Cut]:
    """All training cuts or, if there are more than `limit`, every 2nd, 4th, 8th..."""
    cuts = CutList([manifest for split in data.train_splits for manifest in data.manifests[split]])
    numbers = np.flatnonzero(~cuts.is_speed_copy() | with_copies)
    stride = 1 << ((len(numbers) - 1) // limit).bit_length()
    return (cuts.read(number)[0] for number in numbers[::stride].data)


@dataclass(frozen=True)
class TokenRate:
    """S / T over a corpus, for one setting."""

    tokens: TokenConfig
    vocab_size: int
    subsampling_factor: int
    share_over_one: float
    mean: float
    percentile_99: float

    @property
    def comfortable(self) -> bool:
        return self.share_over_one <= TOLERATED_SHARE and self.percentile_99 <= TOLERATED_RATE

    @property
    def flags(self) -> str:
        sized = self.tokens.is_sized
        tokens = f"--vocab-size {self.tokens.vocab_size}" if sized else f"--token-type {self.tokens.token_type}"
        return f"{tokens} with --subsampling-factor {self.subsampling_factor}"


def count_encoder_frames(seconds: float, subsampling_factor: int) -> int:
    return encoder_frames(count_frames(round(seconds * SAMPLE_RATE)), subsampling_factor)


def token_problems(
    cut_id: str,
    text: str,
    seconds: float,
    tokenizer: Tokenizer,
    language: str,
    subsampling_factor: int,
    tokens: list[int] | None = None,
) -> list[Problem]:
    """T < S, and characters that the tokenizer does not know or the language does not have."""
    problems = []
    tokens, frames = tokens or tokenizer.encode(text), count_encoder_frames(seconds, subsampling_factor)
    if frames < len(tokens):
        detail = f"T < S: {len(tokens)} tokens in {frames} encoder frames; --t-less-than-s decides what training does"
        problems.append(Problem(cut_id, "t-less-than-s", detail, unusable=False))
    if tokenizer.unk_id in tokens:
        unknown = [word for word in text.split() if tokenizer.unk_id in tokenizer.encode(word)]
        detail = f"the tokenizer cannot spell {', '.join(unknown[:5])}"
        problems.append(Problem(cut_id, "unknown-characters", detail, unusable=False))
    elif foreign := set(text) - set(_ALPHABETS.get(language, text)):
        detail = f"{' '.join(sorted(foreign))} is not in the alphabet of --language {language}"
        problems.append(Problem(cut_id, "unknown-characters", detail, unusable=False))
    return problems


def without_outliers(cuts: Sequence[tuple[str, float]]) -> list[tuple[str, float]]:
    """Without the few that have far more text per second than the rest. Wrong labels must not choose the model."""
    speeds = np.array([len(text) / seconds for text, seconds in cuts])
    low, median, high = np.percentile(speeds, [25, 50, 75])
    is_usual = speeds <= max(high + 3 * (high - low), 1.5 * median)  # Tukey's outer fence
    are_few = np.sum(~is_usual) <= max(_FEW_CUTS, _FEW_CUTS_SHARE * len(cuts)) and median > 0
    return list(itertools.compress(cuts, is_usual) if are_few else cuts)


def measure_rates(cuts: Sequence[tuple[str, float]], tokens: TokenConfig, tokenizer: Tokenizer) -> list[TokenRate]:
    """The rates of (text, seconds) pairs, for each subsampling factor. They name no larger size than the texts gave."""
    if tokens.vocab_size:
        tokens = replace(tokens, vocab_size=min(tokens.vocab_size, _learnt_size(tokenizer)))
    counts = np.array([len(tokenizer.encode(text)) for text, _ in cuts])
    rates = []
    for factor in SUBSAMPLING_FACTORS:
        ratio = counts / np.array([max(1, count_encoder_frames(seconds, factor)) for _, seconds in cuts])
        figures = np.mean(ratio > 1), ratio.mean(), np.percentile(ratio, 99)
        rates.append(TokenRate(tokens, tokenizer.vocab_size, factor, *map(float, figures)))
    return rates


def measure_alternatives(
    cuts: Sequence[tuple[str, float]], others: Iterable[TokenConfig], known: TokenRate
) -> Iterator[TokenRate]:
    """The rates of those that give another vocabulary than the `known` one, and than each other."""
    texts, seen = list(dict.fromkeys(text for text, _ in cuts)), {(known.tokens.token_type, known.vocab_size)}
    for tokens in others:
        try:
            tokenizer = train_tokenizer(texts, tokens.token_type, tokens.vocab_size or 0)
        except UserError:  # the script has more characters than this vocabulary has room for
            continue
        is_characters = tokens.is_sized and _learnt_size(tokenizer) > (tokens.vocab_size or 0)  # of a large alphabet
        if not is_characters and (key := (tokens.token_type, tokenizer.vocab_size)) not in seen:
            seen.add(key)
            yield from measure_rates(cuts, tokens, tokenizer)


def recommend(rates: Sequence[TokenRate], suitable: int) -> str:
    """The first rate is of the chosen tokens.

    Prefers subsampling by 4, which halves the frames; then the chosen tokens, if they suit the amount of text; then the
    size that is nearest to the `suitable` one.
    """
    comfortable = [rate for rate in rates if rate.comfortable]
    if not comfortable:
        best = min(rates, key=lambda rate: rate.percentile_99)
        return f"Recommended: {best.flags} and --t-less-than-s keep. Even so the speech is fast for the model."
    chosen = rates[0].tokens
    stays = _is_near(chosen, suitable)
    best = min(
        comfortable,
        key=lambda rate: (
            -rate.subsampling_factor,
            not (stays and rate.tokens == chosen),
            abs(rate.vocab_size - suitable),
        ),
    )
    why = "" if stays or best.tokens == chosen else f" {chosen.vocab_size} tokens do not suit this amount of text."
    return f"Recommended: {best.flags}.{why}"


def rates_table(rates: Iterable[TokenRate]) -> str:
    rows = []
    for rate in sorted(rates, key=lambda rate: (-rate.subsampling_factor, rate.vocab_size)):
        figures = f"{rate.share_over_one:.2%}", f"{rate.mean:.2f}", f"{rate.percentile_99:.2f}"
        rows.append((f"{rate.vocab_size} ({rate.tokens.token_type})", rate.subsampling_factor, *figures))
    return format_table(["Vocabulary", "Subsampling", "T < S", "Tokens per frame", "99th percentile"], rows)


def plot_rates(rates: Sequence[TokenRate], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    share_axes, rate_axes = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for colour, factor in enumerate(SUBSAMPLING_FACTORS):
        line = sorted((rate for rate in rates if rate.subsampling_factor == factor), key=lambda rate: rate.vocab_size)
        sizes, label = [rate.vocab_size for rate in line], f"subsampling {factor}"
        share_axes.plot(sizes, [100 * rate.share_over_one for rate in line], f"C{colour}o-", label=label)
        rate_axes.plot(sizes, [rate.mean for rate in line], f"C{colour}o-", label=f"{label}, mean")
        rate_axes.plot(sizes, [rate.percentile_99 for rate in line], f"C{colour}:", label=f"{label}, 99th percentile")
    rate_axes.axhline(1, color="grey", linewidth=0.8)
    for axes, name in ((share_axes, "utterances with T < S (%)"), (rate_axes, "tokens per encoder frame")):
        axes.set(xscale="log", xlabel="vocabulary size", ylabel=name)
        axes.set_xticks(sizes, labels=map(str, sizes))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
        axes.legend()
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)
