"""Reading one utterance's speech, and the checks that need nothing but that utterance."""

import hashlib
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.data.audio import AudioError, open_audio
from icefall_stable.data.manifests.cuts import has_changed_audio, has_features, load_features
from icefall_stable.data.members import MemberReader, describe_member, read_member
from icefall_stable.data.records import USE_ALIGN, Problem, Utterance
from icefall_stable.features.fbank import FRAME_SHIFT, lhotse_fbank
from icefall_stable.features.resampling import resample
from icefall_stable.features.speech import Voice

MAX_SECONDS = 600.0
LONG_SECONDS = 60.0
MIN_SECONDS = 0.1
DURATION_TOLERANCE = 0.25
SILENT_BELOW = 1e-4  # of full scale: about three steps of 16-bit audio
CLIPPED_SHARE = 0.01
SURELY_FINITE_BELOW = 1e6  # samples whose features need not be computed to know that they are finite
# Characters per second. Read speech has 10 to 18, and nobody speaks at 60.
SLOW_RATE, FAST_RATE, IMPOSSIBLE_RATE = 0.5, 30.0, 60.0


@dataclass
class Examination:
    """An unusable utterance has neither samples nor features."""

    utterance: Utterance
    problems: list[Problem] = field(default_factory=list)
    samples: np.ndarray | None = None  # at 16 kHz
    features: np.ndarray | None = None
    audio: Path | bytes | None = None  # its file, or the contents of its member
    file_rate: int = SAMPLE_RATE
    file_channels: int = 1
    file_seconds: float = 0.0
    share: tuple[float, float] = (0.0, 1.0)  # where in the file's length it starts and ends
    trimmed: bool = False  # the segment ended slightly past its recording

    @property
    def is_usable(self) -> bool:
        return self.samples is not None or self.features is not None

    @property
    def seconds(self) -> float:
        if self.samples is not None:
            return len(self.samples) / SAMPLE_RATE
        return 0.0 if self.features is None else round(len(self.features) * FRAME_SHIFT, 2)

    @property
    def digest(self) -> str:
        """Equal for utterances with exactly the same sound."""
        sound = self.features if self.samples is None else self.samples
        return "" if sound is None else hashlib.sha1(sound.tobytes(), usedforsecurity=False).hexdigest()[:16]

    def note(self, kind: str, detail: str) -> None:
        self.problems.append(Problem(self.utterance.id, kind, detail, unusable=False))


class _Unusable(Exception):
    """Its arguments are the kind and the detail."""


def examine(
    utterance: Utterance, prefer_stored: bool = False, with_features: bool = True, members: MemberReader | None = None
) -> Examination:
    """Features come from the audio. Stored ones are used where there is no audio, or if they are preferred."""
    found, stored = Examination(utterance), utterance.stored_cut or {}
    try:
        if utterance.audio is not None:
            found.samples = _read_samples(found, utterance.audio, members)
            if prefer_stored and found.audio and has_changed_audio(stored, found.audio):
                found.note("changed-audio", f"{utterance.origin} is not the file that was prepared; prepare again")
        if found.samples is None or (prefer_stored and stored and has_features(stored)):
            found.features = _read_stored(utterance)
        elif with_features or np.abs(found.samples).max(initial=0) >= SURELY_FINITE_BELOW:
            found.features = lhotse_fbank(found.samples).numpy()
        if found.features is not None and not np.isfinite(found.features).all():
            raise _Unusable("non-finite-features", "the features hold NaN or infinity")
        _check_lengths(found)
    except _Unusable as fault:
        found.problems.append(Problem(utterance.id, *fault.args))
        found.samples = found.features = None
    return found


def _read_stored(utterance: Utterance) -> np.ndarray:
    cut = utterance.stored_cut or {}
    try:
        return load_features(cut, Path(cut["manifest_dir"]))
    except Exception as error:  # archives fail in too many ways to list
        raise _Unusable("unreadable", f"the stored features cannot be read: {error}") from error


def _read_samples(found: Examination, source: str, members: MemberReader | None) -> np.ndarray:
    utterance, read = found.utterance, members.read if members else read_member
    path = describe_member(source, utterance.member)
    wanted = min(MAX_SECONDS + 1 if utterance.duration is None else utterance.duration, MAX_SECONDS + 1)
    try:
        found.audio = read(source, utterance.member) if utterance.member else Path(source)
        with open_audio(found.audio, utterance.track, path) as file:
            blocks = file.blocks(utterance.start, wanted, utterance.channel)
            samples = np.concatenate([np.zeros(0, np.float32), *blocks])
            found.file_rate, found.file_channels = file.samplerate, file.channels
            seconds = len(samples) / file.samplerate
            reached_end = len(samples) < round(wanted * file.samplerate) and len(samples) > 0
            found.file_seconds = utterance.start + seconds
            if not reached_end and file.exact_seconds:
                found.file_seconds = file.exact_seconds
            if whole := max(found.file_seconds, file.seconds or 0):
                found.share = round(utterance.start / whole, 7), round((utterance.start + seconds) / whole, 7)
            cut_short = file.is_cut_short and (utterance.duration is None or file.has_gaps)
            if file.note:
                found.note("several-tracks", f"{path}: {file.note}")
    except (AudioError, OSError) as error:
        raise _Unusable("unreadable", str(error)) from error
    if seconds > MAX_SECONDS:
        raise _Unusable("too-long", f"{path} lasts over {MAX_SECONDS:g} s; {USE_ALIGN}")
    if cut_short and file.has_gaps:
        raise _Unusable("unreadable", f"{path} is damaged, and some of its sound cannot be decoded; copy it again")
    if cut_short:
        raise _Unusable("truncated", f"{path} is cut short after {seconds:.2f} s; copy it again")
    _check_duration(found, path, seconds)
    _check_signal(found, path, samples)
    return resample(samples, Fraction(SAMPLE_RATE, found.file_rate))


def _check_duration(found: Examination, path: str, seconds: float) -> None:
    utterance = found.utterance
    if utterance.duration is not None and seconds < utterance.duration - 1 / found.file_rate:
        if utterance.duration - seconds > DURATION_TOLERANCE:
            end = utterance.start + utterance.duration
            raise _Unusable("wrong-duration", f"it ends at {end:.2f} s, but {path} ends at {found.file_seconds:.2f} s")
        found.trimmed = True
    if seconds == 0:
        raise _Unusable("empty", f"{path} has no samples" + f" after {utterance.start:g} s" * (utterance.start > 0))
    if utterance.stated_duration is not None and abs(utterance.stated_duration - seconds) > DURATION_TOLERANCE:
        detail = f"it is listed with {utterance.stated_duration:.2f} s, but {path} lasts {seconds:.2f} s"
        if seconds < utterance.stated_duration:
            raise _Unusable("wrong-duration", detail)
        if seconds > 2 * utterance.stated_duration + 1:
            raise _Unusable("wrong-duration", f"{detail}; if it is a part of the file, give its start")
        found.note("wrong-duration", f"{detail}; the whole file is used")


def _check_signal(found: Examination, path: str, samples: np.ndarray) -> None:
    if not np.isfinite(samples).all():
        raise _Unusable("non-finite-audio", f"{path} has samples that are NaN or infinite")
    if (highest := samples.max()) / 2 - (lowest := samples.min()) / 2 < SILENT_BELOW:
        if found.utterance.text:
            raise _Unusable("silent", f"{path} is silent, yet it has a transcript")
        found.note("silent", f"{path} is silent")
    elif max(highest, -lowest) >= 0.99 and (clipped := np.mean(np.abs(samples) >= 0.99)) > CLIPPED_SHARE:
        found.note("clipped", f"{clipped:.0%} of the samples of {path} are at full scale")


def _has_speech(samples: np.ndarray) -> bool:
    (voice := Voice()).accept(samples)
    return voice.is_known


def _check_lengths(found: Examination) -> None:
    text, seconds = found.utterance.text, found.seconds
    if seconds < MIN_SECONDS:
        raise _Unusable("too-short", f"it lasts {seconds:.3f} s, and the model needs {MIN_SECONDS} s")
    rate = len(text) / seconds
    detail = f"{len(text)} characters in {seconds:.2f} s are {rate:.1f} per second; is it the right text?"
    if rate > IMPOSSIBLE_RATE:
        raise _Unusable("speaking-rate", detail)
    if not text and found.samples is not None and _has_speech(found.samples):
        raise _Unusable("empty-text", "somebody speaks, but the transcript has no words")
    if not text:
        found.note("empty-text", "the transcript has no words, so it teaches the model to say nothing")
    elif not SLOW_RATE <= rate <= FAST_RATE:
        found.note("speaking-rate", detail)
    if seconds > LONG_SECONDS:
        found.note("long", f"it lasts {seconds:.0f} s, and memory grows with the square of that; {USE_ALIGN}")
