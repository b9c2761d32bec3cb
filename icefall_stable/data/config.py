"""The data flags of training and decoding."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from icefall_stable.errors import UserError
from icefall_stable.options import check_options, option

DEFAULT_MAX_DURATION = 200.0


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    data_dir: Path = option(Path("data"), "the folder that `prepare` or icefall's prepare.sh wrote")
    manifest_dir: Path | None = option(None, "the folder of the cut manifests (default: DATA_DIR/fbank)")
    bpe_model: Path | None = option(None, "the tokenizer (default: the checkpoint's, or the one prepared last)")
    full_libri: bool | None = option(None, "LibriSpeech: true for 960 h, false for 100 h (default: what is prepared)")
    mini_libri: bool = option(False, "LibriSpeech: use train-clean-5 and dev-clean-2")

    max_duration: float | None = option(None, "seconds of audio in one process's batch, padding included", above=0)
    min_utterance_duration: float = option(0.0, "do not train on cuts shorter than this, in seconds", minimum=0)
    max_utterance_duration: float | None = option(None, "do not train on cuts longer than this, in seconds", above=0)
    bucketing_sampler: bool = option(True, "batch cuts of similar duration together")
    num_buckets: int = option(30, "about how many groups of similar duration there are", minimum=1)
    shuffle: bool = option(True, "draw new batches, in a new order, for each epoch")
    drop_last: bool = option(False, "leave out each epoch's batch that is not full, and steps that not all ranks fill")
    num_workers: int = option(2, "processes that load batches; 0 loads them in the main one", minimum=0, maximum=256)
    on_the_fly_feats: bool = option(False, "compute features from the audio instead of reading stored ones")
    input_strategy: str = option(
        "PrecomputedFeatures",
        "OnTheFlyFeatures means --on-the-fly-feats true",
        choices=("PrecomputedFeatures", "OnTheFlyFeatures", "AudioSamples"),
    )

    enable_musan: bool | None = option(None, "mix MUSAN into half of the cuts (default: if it is prepared)")
    enable_spec_aug: bool = option(True, "apply SpecAugment")
    spec_aug_time_warp_factor: int = option(80, "most frames that time warping moves; below 1 turns it off")
    spec_aug_freq_masks: int = option(2, "frequency masks per cut", minimum=0, maximum=80)
    spec_aug_freq_width: int = option(27, "frequency masks are narrower than this many bins", minimum=1, maximum=80)
    spec_aug_time_masks: int = option(10, "most time masks per cut", minimum=0, maximum=1000)
    spec_aug_time_width: int = option(100, "time masks are narrower than this many frames", minimum=1)
    spec_aug_time_share: float = option(0.15, "largest share of the frames that time masks cover", minimum=0, maximum=1)
    spec_aug_probability: float = option(
        0.9, "chance that a cut is warped, and that it is masked", minimum=0, maximum=1
    )
    clean_steps: int = option(0, "the first steps, in which a model finds its alignments, are not augmented", minimum=0)
    voice_warp_bins: float = option(0.0, "bend the frequency axis by about this many bins", minimum=0, maximum=10)
    tempo_change: float = option(0.0, "stretch or shorten each cut by up to this share", minimum=0, maximum=0.5)
    gain_db: float = option(0.0, "change each cut's level by up to this many decibels", minimum=0, maximum=40)
    equalizer_db: float = option(0.0, "colour each cut's spectrum by up to this many decibels", minimum=0, maximum=40)

    return_cuts: bool = option(True, "icefall's flag; only true is possible")
    concatenate_cuts: bool = option(False, "icefall's flag; only false is possible")
    duration_factor: float = option(1.0, "icefall's flag for --concatenate-cuts; only 1 is possible")
    gap: float = option(1.0, "icefall's flag for --concatenate-cuts; only 1 is possible")
    worker_timeout: float = option(60.0, "replace a worker that keeps a batch waiting for this many seconds", above=0)

    add_data: tuple[Path, ...] = option((), "another prepared folder to use beside --data-dir; can be repeated")
    data_weights: str | None = option(None, "each folder's share of an epoch, such as 3,1 (default: by their sizes)")
    exclude: Path | None = option(None, "utterances not to train on: an id on each line, or `check-data --json` output")
    speed_copies: bool = option(True, "train on the speed-perturbed copies too, where they are prepared")
    reverb_probability: float = option(0.0, "chance that a cut is heard across a random room", minimum=0, maximum=1)
    narrowband_probability: float = option(0.0, "chance that a cut is heard over a telephone", minimum=0, maximum=1)
    subset: str | None = option(None, "the splits to train on, such as XL or a,b (default: those named train)")

    def __post_init__(self) -> None:
        check_options(self)
        if self.concatenate_cuts or self.duration_factor != 1 or self.gap != 1:
            raise UserError(
                "--concatenate-cuts, --duration-factor and --gap are not supported: each row of a batch is one "
                "utterance, so that a fault can be traced to it. Remove them; bucketing already keeps padding small."
            )
        if not self.return_cuts:
            raise UserError("--return-cuts false is not supported: incidents and results name their cuts. Remove it.")
        if self.input_strategy == "AudioSamples":
            raise UserError("--input-strategy AudioSamples is not supported: the model reads features. Remove it.")
        if self.mini_libri and self.full_libri:
            raise UserError("--mini-libri and --full-libri are both true. Choose one.")
        if self.max_utterance_duration is not None and self.max_utterance_duration < self.min_utterance_duration:
            raise UserError("--max-utterance-duration is below --min-utterance-duration, so no cut would be left.")

    @property
    def weights(self) -> list[float] | None:
        """--data-weights, for --data-dir and then each --add-data."""
        if self.data_weights is None:
            return None
        with suppress(ValueError):
            weights = [float(part) for part in self.data_weights.split(",")]
            if len(weights) == 1 + len(self.add_data) and all(0 < weight < math.inf for weight in weights):
                return weights
        raise UserError(
            f"--data-weights needs {1 + len(self.add_data)} positive number(s) and commas between, for --data-dir "
            f"and then each --add-data, not {self.data_weights!r}."
        )

    @property
    def batch_seconds(self) -> float:
        return DEFAULT_MAX_DURATION if self.max_duration is None else self.max_duration

    @property
    def features_from_audio(self) -> bool:
        return self.on_the_fly_feats or self.input_strategy == "OnTheFlyFeatures"
