"""MUSAN's music, speech and noise as cuts of 10 s, as icefall prepares them."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

from icefall_stable.data.audio import AudioError, open_audio
from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.sources.paths import walk_audio
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 10.0
SHORTEST_WINDOW = 5.0


def read_noise(folder: Path) -> Iterator[Record]:
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give --musan-dir the folder that holds music, noise and speech.")
    too_short = 0
    for path in walk_audio(folder):
        name = "-".join(path.relative_to(folder).with_suffix("").parts)
        try:
            with open_audio(path) as file:
                seconds = file.frames / file.samplerate
        except AudioError as error:
            yield Problem(name, "unreadable", str(error))
            continue
        # A day at most, in case the header is wrong.
        windows = math.ceil((min(seconds, 86400) - SHORTEST_WINDOW) / WINDOW_SECONDS)
        too_short += windows <= 0
        for number in range(windows):
            start = number * WINDOW_SECONDS
            duration = min(WINDOW_SECONDS, seconds - start)
            yield Utterance(f"{name}-{number}", str(path.absolute()), "", start=start, duration=duration)
    if too_short:
        logger.info("%d noise files last %g s or less and are left out, as in icefall.", too_short, SHORTEST_WINDOW)
