"""Speech synthesis with espeak-ng: the system's library, or else the one in the espeakng-loader wheel.

It runs in a process of its own, because the library keeps state between sentences: only a fresh process gives the same
samples every time.
"""

import ctypes
import ctypes.util
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile

from icefall_stable.errors import UserError

_SYNCHRONOUS, _DO_NOT_EXIT, _UTF8 = 2, 0x8000, 1
_RATE, _PITCH = 1, 3
_NOISE_LEVEL = 5e-4


@dataclass(frozen=True)
class Sentence:
    path: str  # of the audio file to write
    text: str
    voice: str  # such as "en-us+f2"
    words_per_minute: int = 175
    pitch: int = 50  # 0 to 99
    gain: float = 0.7
    pause_before: float = 0.1
    pause_after: float = 0.2


def synthesize(sentences: Sequence[Sentence]) -> None:
    """Write each sentence to its file, between pauses and over faint noise."""
    jobs = [dataclasses.asdict(sentence) | {"path": str(Path(sentence.path).absolute())} for sentence in sentences]
    library = _find_library()
    package_parent = str(Path(__file__).parents[3])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([package_parent, *filter(None, sys.path)])}
    command = [sys.executable, "-m", __name__, *library]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True, env=environment)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise UserError(f"espeak-ng ({library[0]}) failed: {reason}. Check its installation and the free disk space.")


def _find_library() -> list[str]:
    """The library and, if it is not the system's, the folder that holds its data."""
    if system := ctypes.util.find_library("espeak-ng"):
        return [system]
    if find_spec("espeakng_loader") is None:
        raise UserError("The demo's speech comes from espeak-ng. Install it with `pip install espeakng-loader`.")
    import espeakng_loader

    return [espeakng_loader.get_library_path(), str(Path(espeakng_loader.get_data_path()).parent)]


def _speak(sentences: Sequence[Sentence], library_path: str, data_parent: str | None = None) -> None:
    library = ctypes.CDLL(library_path)
    if data_parent:
        os.chdir(data_parent)  # espeak-ng cuts long paths short
    rate = library.espeak_Initialize(_SYNCHRONOUS, 0, b"." if data_parent else None, _DO_NOT_EXIT)
    if rate <= 0:
        sys.exit("its data files were not found")
    # Breathy voices draw random numbers: from the library's own generator since 1.52, and from C's before.
    getattr(library, "espeak_ng_SetRandSeed", ctypes.CDLL(None).srand)(ctypes.c_long(1))
    pieces: list[bytes] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    def receive(samples: int | None, count: int, _events: int | None) -> int:
        if samples:
            pieces.append(ctypes.string_at(samples, 2 * count))
        return 0

    library.espeak_SetSynthCallback(receive)
    generator = np.random.default_rng(0)
    for sentence in sentences:
        if library.espeak_SetVoiceByName(sentence.voice.encode()):
            sys.exit(f"it has no voice {sentence.voice}")
        library.espeak_SetParameter(_RATE, sentence.words_per_minute, 0)
        library.espeak_SetParameter(_PITCH, sentence.pitch, 0)
        pieces.clear()
        text = sentence.text.encode() + b"\0"
        if library.espeak_Synth(text, ctypes.c_size_t(len(text)), 0, 1, 0, _UTF8, None, None):
            sys.exit(f"it cannot say {sentence.text!r}")
        speech = np.frombuffer(b"".join(pieces), np.int16) * (sentence.gain / 32768)
        samples = np.pad(speech, (round(sentence.pause_before * rate), round(sentence.pause_after * rate)))
        Path(sentence.path).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(sentence.path, samples + generator.normal(0, _NOISE_LEVEL, len(samples)), rate)


if __name__ == "__main__":
    _speak([Sentence(**job) for job in json.load(sys.stdin)], *sys.argv[1:])
