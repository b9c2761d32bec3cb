"""The checks of preparation on their own: nothing is written."""

import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from icefall_stable.common.console import track
from icefall_stable.common.files import naming_tmpdir
from icefall_stable.common.pool import Pool
from icefall_stable.data.members import MemberReader
from icefall_stable.data.preparation.config import TokenConfig
from icefall_stable.data.preparation.examine import examine
from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.preparation.shards import Entry, Storing, describe, group_into_shards
from icefall_stable.data.preparation.signs import Signs
from icefall_stable.data.preparation.splits import Overlaps
from icefall_stable.data.preparation.tokens import suitable_size, token_problems
from icefall_stable.data.records import Problem, Utterance, split_role
from icefall_stable.data.sources.source import SourceConfig, open_prepared, read_sources
from icefall_stable.errors import UserError
from icefall_stable.options import Options, option
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.text.vocabulary import characters_to_spell, train_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckConfig(Options):
    """Checks."""

    bpe_model: Path | None = option(None, "the tokenizer (default: a prepared folder's, or what `prepare` would train)")
    subsampling_factor: int = option(4, "the model's, for counting its frames T", choices=(2, 4))
    num_jobs: int | None = option(None, "processes that read audio (default: one for each core)", minimum=1)
    source: SourceConfig = field(default_factory=SourceConfig)
    tokens: TokenConfig = field(default_factory=TokenConfig)


@dataclass(frozen=True)
class CheckResult:
    utterances: int
    problems: list[Problem]

    @property
    def unusable(self) -> int:
        return sum(problem.unusable for problem in self.problems)


def check_data(source: Path, config: CheckConfig) -> CheckResult:
    tokenizer = Tokenizer.from_file(config.bpe_model) if config.bpe_model else _prepared_tokenizer(source)
    language = config.source.normalization
    problems: list[Problem] = []
    signs = Signs()
    with naming_tmpdir(), tempfile.TemporaryFile("w+") as kept:

        def usable() -> Iterator[list[Any]]:
            kept.seek(0)
            return map(json.loads, kept)

        for entries, own_signs in track(
            _examine_all(source, config, problems), "Checking", size=lambda one: len(one[0])
        ):
            signs.extend(own_signs)
            problems += [Problem(**fields) for entry in entries for fields in entry["problems"]]
            for entry in filter(lambda entry: entry["cuts"], entries):
                print(json.dumps([entry[key] for key in ("id", "speaker", "text", "seconds", "split")]), file=kept)
        total = len(signs.rows) + sum(problem.unusable for problem in problems)
        overlaps = Overlaps(signs, signs.rows["split"])
        if tokenizer is None and signs.rows["text"].any():
            must_spell = characters_to_spell((text for _, _, text, _, _ in usable()), language)
            has_train = any(text for *_, text, _, split in usable() if split_role(split) == "train")

            def cuts() -> Iterator[tuple[str, float]]:
                return (
                    (text, seconds)
                    for *_, text, seconds, split in usable()
                    if split_role(split) == "train" or not has_train
                )

            size = config.tokens.vocab_size or suitable_size((text for text, _ in cuts()), cuts, config.tokens)
            tokenizer = train_tokenizer((text for text, _ in cuts()), config.tokens.token_type, size, must_spell)
        for number, (name, speaker, text, seconds, _) in enumerate(usable()):
            problems += overlaps.problems(number, name, speaker) if overlaps.noted[number] else ()
            if tokenizer is not None:
                problems += token_problems(name, text, seconds, tokenizer, language, config.subsampling_factor)
    if not total:
        raise UserError(f"{source} has no utterances. Check that the path names the right file or folder.")
    return CheckResult(total, sorted(problems, key=lambda problem: not problem.unusable))


def _prepared_tokenizer(source: Path) -> Tokenizer | None:
    data = open_prepared(source)
    try:
        return data.tokenizer if data else None
    except UserError as error:
        logger.info("%s Until then, tokens are counted with one trained on these texts.", error)
        return None


def _examine_all(source: Path, config: CheckConfig, problems: list[Problem]) -> Iterator[tuple[list[Entry], Signs]]:
    """Adds the records that are not even utterances to `problems` on the way."""
    pool = Pool(config.num_jobs)
    with naming_tmpdir(), tempfile.TemporaryDirectory() as scratch:

        def utterances() -> Iterator[Utterance]:
            records = read_sources(source, config.source, Path(scratch), as_stored=True, pool=pool)
            for record in list_utterances(records, config.source.normalization):
                if isinstance(record, Problem):
                    problems.append(record)
                else:
                    yield record

        yield from pool.map(_examine_shard, group_into_shards(utterances()))


def _examine_shard(utterances: list[Utterance]) -> tuple[list[Entry], Signs]:
    with MemberReader() as members:
        entries = [describe(examine(one, True, False, members), Storing((1.0,), False)) for one in utterances]
    return entries, Signs(entry for entry in entries if entry["cuts"])
