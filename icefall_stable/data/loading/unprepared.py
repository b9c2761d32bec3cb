"""Evaluation batches straight from a table or any other source, so that a model can be tested with nothing prepared."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from icefall_stable.common.files import naming_tmpdir
from icefall_stable.data.loading.batch import Batch, Rejected, Row
from icefall_stable.data.members import MemberReader
from icefall_stable.data.preparation.examine import Examination, examine
from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.records import Problem
from icefall_stable.data.sources.source import SourceConfig, read_sources
from icefall_stable.errors import UserError
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.features.sound import Sound


def source_batches(
    source: Path,
    config: SourceConfig,
    split: str | None,
    front_end: FrontEnd,
    seconds: float,
    note: Callable[[Examination], object],
) -> Iterator[Batch]:
    """The utterances of `split`, or all of them, about `seconds` at a time. An unusable one is rejected by name."""
    rows: list[Row] = []
    rejected: list[Rejected] = []
    seen: dict[str | None, None] = {}
    with naming_tmpdir(), tempfile.TemporaryDirectory() as scratch, MemberReader() as members:
        for record in list_utterances(read_sources(source, config, Path(scratch)), config.normalization):
            if isinstance(record, Problem):
                rejected += [Rejected(record.id, record.kind, record.detail)] if record.unusable else []
                continue
            seen[record.split] = None
            if split not in (None, record.split):
                continue
            note(found := examine(record, members=members))
            if found.features is None:
                rejected.append(Rejected(record.id, found.problems[-1].kind, found.problems[-1].detail, record.text))
            elif found.samples is None and not front_end.is_stored:
                rejected.append(Rejected(record.id, "unreadable", "this model needs its audio", record.text))
            else:
                sound = Sound(found.samples, found.features)
                rows.append(Row(record.id, record.text, sound.features(front_end), sound))
            if len(rows) * max((len(row.features) for row in rows), default=0) > seconds * front_end.frames_per_second:
                yield Batch.of(rows, rejected, front_end)
                rows, rejected = [], []
    if not seen or (split and split not in seen):
        names = ", ".join(filter(None, seen)) or "no splits"
        remedy = f"It has {names}; change --splits" if seen else "Run `check-data` on it"
        raise UserError(f"{source} has no utterances{f' in a split named {split}' if split else ''}. {remedy}.")
    yield Batch.of(rows, rejected, front_end)
