"""A long recording and its transcript to utterances, in time and memory that grow only with their lengths."""

import io
import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from icefall_stable.checkpoint.averaging import ModelName
from icefall_stable.checkpoint.trained import TrainedModel, open_model
from icefall_stable.common.console import Meter, printable, showing, track
from icefall_stable.common.files import naming_tmpdir
from icefall_stable.decoding.align.alignment import Alignment, HeardSegment, Layout
from icefall_stable.decoding.align.anchors import Anchors
from icefall_stable.decoding.align.lattice import Heard, Listener
from icefall_stable.decoding.align.script import Script, spell
from icefall_stable.decoding.align.styled import styled_script
from icefall_stable.decoding.align.viterbi import Run, Viterbi
from icefall_stable.decoding.recognizer import NOT_FINITE
from icefall_stable.decoding.scorers.spelling import Speller
from icefall_stable.decoding.search.weights import ruled_out
from icefall_stable.decoding.transcribe.recordings import PathLike, Source, in_pools, open_clip, stated_seconds
from icefall_stable.decoding.transcribe.transcript import Transcript
from icefall_stable.errors import UserError
from icefall_stable.features.speech import SegmentConfig, find_pauses
from icefall_stable.options import Options, option
from icefall_stable.text.normalization import check_language
from icefall_stable.text.transcripts import read_transcript

logger = logging.getLogger(__name__)

_MARGIN_WORDS = 6  # searched on each side of where a segment is expected
_SHORTEST_PAUSE = 0.1  # seconds; the closure of a stop consonant is shorter
_MOST_UNKNOWN = 0.3  # of the transcript's words
_LEAST_FOUND = 0.4  # of the transcript or of the speech, whichever is less; chance finds some words in any text


@dataclass(frozen=True)
class CutConfig(SegmentConfig):
    """Cuts."""

    max_segment: float = option(15.0, "the longest utterance, in seconds", minimum=1, maximum=120)
    min_pause: float = option(0.3, "a pause of this many seconds may end an utterance", minimum=0.05, maximum=10)


@dataclass(frozen=True)
class AlignConfig(Options):
    """Alignment."""

    language: str | None = option(None, "of the speech, and of the text's numbers (default: the model's)")
    encoding: str | None = option(None, "of the transcripts, such as gb2312 (default: detect it)")
    min_segment: float = option(2.0, "an utterance of fewer seconds joins its neighbour", minimum=0, maximum=120)
    segments: CutConfig = field(default_factory=CutConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_language(self.language or "none")


class Aligner:
    """Aligns with whatever `open_model` opens. `flags` are those of the model, such as `device`."""

    def __init__(self, checkpoint: ModelName | TrainedModel, config: AlignConfig | None = None, **flags: Any) -> None:
        self._config = config or AlignConfig()
        trained = open_model(checkpoint, language=self._config.language, **flags)
        self._speller = Speller(trained.tokenizer, self._config.language or trained.language)
        self._listener = Listener(trained.model, ruled_out(self._speller, trained.model.config, trained.spoken))
        self._tokenizer = trained.tokenizer

    def align(self, audio: PathLike, text: PathLike, channel: int | None = None, track: int | None = None) -> Alignment:
        """`text` is a file of plain text, SubRip or WebVTT. Raises `UserError` if the two cannot be aligned."""
        script, source = self._read(Path(text)), open_clip(audio, channel, track=track)
        with naming_tmpdir(), tempfile.TemporaryFile() as scratch:
            with showing(Meter("Listening", stated_seconds([audio], "mix", track), is_audio=True)):
                segments = sorted(self._hear(source, scratch), key=lambda segment: segment.start)
            script = styled_script(script, [segment.hypothesis.tokens for segment in segments], self._speller)
            runs = self._search(script, segments, source.duration - source.silence, scratch)
        heard = sum(len(segment.hypothesis.tokens) for segment in segments)
        if sum(len(run.emitted.tokens) for run in runs) <= _LEAST_FOUND * min(len(script.tokens), heard):
            raise UserError(
                f"Hardly any of {text} was found in {audio}. Check that they belong together, and with `transcribe` "
                "that the model understands this speech."
            )
        min_pause = self._config.segments.min_pause if self._tokenizer.is_published else math.inf
        layout = Layout(script, self._tokenizer, self._listener.frame_seconds, segments, runs, min_pause)
        words = tuple(word for piece in layout.pieces for word in piece.words)
        utterances = tuple(layout.utterances(self._config.min_segment, self._config.segments.max_segment))
        transcript = Transcript(
            source.path, source.duration, source.silence, words, utterances, channel, damage=source.damage
        )
        places = {place for run in runs for place in range(run.position, run.stop)}
        found = tuple(place in places for place in script.words)
        return Alignment(transcript, tuple(layout.left_out(source.duration)), found)

    def _read(self, path: Path) -> Script:
        script = spell(read_transcript(path, self._config.encoding), self._speller)
        if not script.tokens:
            raise UserError(f"{path} holds no words. Give the recording's transcript.")
        spans, unk_id = pairwise([*script.words, len(script.tokens)]), self._tokenizer.unk_id
        if unknown := [script.words[first].text for first, stop in spans if unk_id in script.tokens[first:stop]]:
            problem = printable(
                f"{path}: the model cannot spell {len(unknown)} of {len(script.words)} words, such as {unknown[0]}"
            )
            if len(unknown) > _MOST_UNKNOWN * len(script.words):
                raise UserError(f"{problem}. Give a model of this language, or check --language and --encoding.")
            logger.warning("%s. They are placed by their neighbours; --language spells numbers out.", problem)
        return script

    def _hear(self, source: Source, scratch: IO[bytes]) -> Iterator[HeardSegment]:
        """The first pass, in any order. What the second needs of the encoder's output is kept on disk."""
        front_end = self._listener.recognizer.front_end
        for pool in in_pools(source.speech(self._config.segments, rejoin=self._tokenizer.is_published)):
            for index, heard in self._listener.hear([segment.model_input(front_end) for _, segment in pool]):
                _, segment = pool[index]
                if heard is None:
                    raise UserError(f"{source.name}, from {segment.seconds[0]:.2f} s: {NOT_FINITE}.")
                pauses = find_pauses(segment, _SHORTEST_PAUSE)
                yield HeardSegment(*segment.seconds, pauses, heard.hypothesis, scratch.tell(), segment.voiceless)
                # By way of memory, since numpy would not say why a write has failed.
                np.save(both := io.BytesIO(), heard.frames.cpu().numpy())
                np.save(both, heard.scores)
                np.save(both, heard.rivals)
                scratch.write(both.getbuffer())

    def _search(
        self, script: Script, segments: list[HeardSegment], speech_seconds: float, scratch: IO[bytes]
    ) -> list[Run]:
        """Each segment is searched for where the anchors put it, and where the best path has come to."""
        heard = [segment.hypothesis.tokens for segment in segments]
        anchors, viterbi = Anchors(list(chain.from_iterable(heard)), script.tokens), Viterbi(script, self._listener)
        firsts, last = list(accumulate(map(len, heard), initial=0)), len(script.tokens)
        margin = round(_MARGIN_WORDS * len(script.tokens) / len(script.words))
        # A weak model hears fewer tokens than were spoken. A transcript may also cover more than this recording.
        rate = min(len(script.tokens), 3 * firsts[-1]) / max(speech_seconds, 1)
        for number, segment in enumerate(track(segments, "Aligning", len(heard))):
            expected = max(len(heard[number]), rate * (segment.end - segment.start))
            ranges = anchors.ranges(firsts[number], firsts[number + 1])
            ranges.append((viterbi.position, viterbi.position + round(1.3 * expected) + margin))
            spans = (range(max(low - margin, 0), min(high + margin, last) + 1) for low, high in set(ranges))
            scratch.seek(segment.offset)
            frames = torch.from_numpy(np.load(scratch)).to(self._listener.recognizer.device)
            own = Heard(frames, segment.hypothesis, scores=np.load(scratch), rivals=np.load(scratch))
            at_pause = _at_pause(segment, len(frames), self._listener.frame_seconds)
            viterbi.advance(number, own, sorted(set(chain(*spans))), at_pause)
        return viterbi.runs()


def _at_pause(segment: HeardSegment, num_frames: int, frame_seconds: float) -> np.ndarray:
    """(T + 1,), true where no heard token lies between the moment and a pause, or an end of the segment."""
    middles = [((start + end) / 2 - segment.start) / frame_seconds for start, end in segment.pauses]
    tokens_before = np.searchsorted(segment.hypothesis.frames, np.arange(num_frames + 1))
    return np.isin(tokens_before, np.searchsorted(segment.hypothesis.frames, [0, *middles, num_frames]))
