"""The demo corpus: English commands and numbers, synthesized with espeak-ng. No person speaks in it."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from icefall_stable.common.files import write_text
from icefall_stable.common.keys import fingerprint
from icefall_stable.data.corpora.espeak import Sentence, synthesize
from icefall_stable.data.corpora.recipe import Recipe
from icefall_stable.data.preparation.config import PrepareConfig
from icefall_stable.data.preparation.pipeline import prepare
from icefall_stable.data.records import Corpus, Utterance
from icefall_stable.options import Options, config_from_values, option

logger = logging.getLogger(__name__)

# espeak-ng's plain voice variants: none that whispers, croaks or imitates a robot.
VOICES = {
    "train": (
        *("m1", "m2", "m4", "m5", "m6", "m8", "f1", "f3", "f5", "Andy", "Annie", "Denis", "Gene", "Lee", "Mario"),
        *("Michael", "aunty", "belinda", "boris", "iven", "john", "max", "michel", "norbert", "quincy", "steph"),
        *("travis", "zac"),
    ),
    "dev": ("m7", "f4", "linda", "rob"),
    "test": ("m3", "f2", "Andrea", "Mike"),
}

_WORDS = {
    "digit": "zero one two three four five six seven eight nine",
    "switch": "on off",
    "device": "light radio heater camera",
    "room": "kitchen garden office",
    "move": "open close",
    "opening": "door window",
    "direction": "left right forward back",
    "control": "play stop",
    "level": "volume timer",
}
_SENTENCES = (
    "turn {switch} the {device}",
    "turn the {room} {device} {switch}",
    "please {move} the {opening}",
    "{move} the {room} {opening}",
    "go {direction} {digit} meters",
    "go {direction} and {control} the {device}",
    "set the {level} to {digit} {digit}",
    "{control} number {digit} {digit} please",
    "call {digit} {digit} {digit}",
    "{digit} {digit} {digit} {digit}",
)


@dataclass(frozen=True)
class DemoConfig(Options):
    """Synthesis."""

    num_train: int = option(800, "training utterances; dev and test get an eighth as many", minimum=1, maximum=100_000)


def prepare_demo(data_dir: str | Path, num_train: int = DemoConfig.num_train) -> Path:
    """Synthesize and prepare the corpus with the recipe's defaults. Returns the prepared folder."""
    options = DemoConfig(num_train)
    config = config_from_values(PrepareConfig, {**RECIPE.defaults(options), "data_dir": Path(data_dir)})
    RECIPE.prepare(options, config)
    return config.data_dir


def demo(config: DemoConfig, data_dir: Path) -> Corpus:
    folder = data_dir.absolute() / "speech"
    script = list(_write_script(config.num_train, folder))

    def fetch() -> None:
        stamp, inputs = folder / ".inputs", str(fingerprint([{**vars(line), "path": ""} for _, line in script]))
        if stamp.is_file() and stamp.read_text() == inputs and all(Path(line.path).is_file() for _, line in script):
            return
        logger.info("Synthesizing %d utterances with espeak-ng. The demo's speech is not human.", len(script))
        stamp.unlink(missing_ok=True)
        synthesize([line for _, line in script])
        write_text(stamp, inputs)

    return Corpus("demo", "en", lambda: [utterance for utterance, _ in script], fetch, has_few_sentences=True)


def _write_script(num_train: int, folder: Path) -> Iterator[tuple[Utterance, Sentence]]:
    for split, voices in VOICES.items():
        generator = random.Random(split)
        for number in range(num_train if split == "train" else max(len(voices), num_train // 8)):
            voice = voices[number % len(voices)]
            text = " ".join(
                generator.choice(_WORDS[word.strip("{}")].split()) if word.startswith("{") else word
                for word in generator.choice(_SENTENCES).split()
            )
            name = f"{split}-{voice}-{number:04d}"
            sentence = Sentence(
                str(folder / split / f"{name}.wav"),
                text,
                f"en-us+{voice}",
                words_per_minute=generator.randint(140, 190),
                pitch=generator.randint(30, 70),
                gain=generator.uniform(0.4, 0.9),
                pause_before=generator.uniform(0.05, 0.2),
                pause_after=generator.uniform(0.15, 0.3),
            )
            yield Utterance(name, sentence.path, text, speaker=voice, split=split), sentence


RECIPE = Recipe(
    DemoConfig,
    lambda options, config: prepare(demo(options, config.data_dir), config),
    lambda _: {"token_type": "word", "perturb_speed": False},
    unused=("uncertain_text", "held_out_share"),
)
