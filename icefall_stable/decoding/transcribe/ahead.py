"""Other processes read, cut and prepare the next files. One core does that far more slowly than a GPU decodes them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import NamedTuple

import numpy as np

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.common.workers import parallel_map
from icefall_stable.data.audio import AudioError, open_audio
from icefall_stable.decoding.transcribe.recordings import Source, open_clip
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.features.sound import ModelInput
from icefall_stable.features.speech import Segment, SegmentConfig

_TASK_BYTES, _TASK_FILES = 5_000_000, 64  # the readers then have a pool ready by the time that one is decoded
_LONGEST_SECONDS = 2 * 3600  # a file that is read ahead is held whole, in up to 0.25 GB for each hour

Place = tuple[str | None, int | None, int | None]  # a source's path, channel and track


class _Read(NamedTuple):
    source: Source  # without its samples
    speech: list[Segment]


def read_ahead(
    sources: Iterable[Source], config: SegmentConfig, rejoin: bool, front_end: FrontEnd, num_workers: int
) -> Iterator[tuple[Source, Iterable[tuple[Source, Segment]]]]:
    """Each source with what its `speech` gives, in order. The segments may hold only the input of `front_end`."""
    groups = _in_groups(sources)
    first = list(islice(groups, 2))
    if len(first) < 2:
        yield from ((source, source.speech(config, rejoin)) for group in first for source in group)
        return
    _load_libraries(config, front_end)
    groups, wanted = tee(chain(first, groups))
    tasks = ([(source.path, source.channel, source.track) for source in group] for group in wanted)
    with closing(parallel_map(partial(_read_all, config, rejoin, front_end), tasks, num_workers, ahead=1)) as results:
        for group, found in zip(groups, results, strict=True):
            for source, read in zip(group, found, strict=True):
                if read:
                    yield read.source, [(read.source, segment) for segment in read.speech]
                else:
                    yield source, source.speech(config, rejoin)


def _load_libraries(config: SegmentConfig, front_end: FrontEnd) -> None:
    """Once, and not in each worker."""
    for segment in open_clip(np.zeros(SAMPLE_RATE, np.float32), None).segments(config):
        segment.model_input(front_end)


def _in_groups(sources: Iterable[Source]) -> Iterator[list[Source]]:
    group, size = [], 0
    for source in sources:
        group.append(source)
        with suppress(OSError, ValueError):
            size += Path(source.path).stat().st_size if source.path else 0
        if size >= _TASK_BYTES or len(group) == _TASK_FILES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_all(config: SegmentConfig, rejoin: bool, front_end: FrontEnd, places: Sequence[Place]) -> list[_Read | None]:
    """None leaves a source to the caller: an array, a pipe, a very long file, and one of which there is more to say."""

    def read(path: str | None, channel: int | None, track: int | None) -> _Read | None:
        with suppress(AudioError, OSError):
            if path and _is_ordinary(Path(path), track):
                source = open_clip(path, channel, track=track)
                segments = (segment for _, segment in source.speech(config, rejoin))
                speech = [segment._replace(sound=ModelInput(segment.sound, front_end)) for segment in segments]
                source.samples = ()
                return _Read(source, speech)
        return None

    return [read(*place) for place in places]


def _is_ordinary(path: Path, track: int | None) -> bool:
    if not path.is_file():
        return False
    with open_audio(path, track) as file:
        return not file.note and 0 < (file.seconds or 0) <= _LONGEST_SECONDS
