"""A prepared data folder, ours or icefall's: which splits, tokenizer and noise it holds."""

import bisect
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from icefall_stable.common.keys import among, distinct
from icefall_stable.data.config import CorpusConfig, SamplingConfig
from icefall_stable.data.index import CutIndex
from icefall_stable.data.manifests.cuts import cut_text, require_usable_features
from icefall_stable.data.manifests.manifest import MANIFEST_NAME
from icefall_stable.data.manifests.supervisions import Cut
from icefall_stable.data.records import split_role
from icefall_stable.errors import UserError
from icefall_stable.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DESCRIPTION_NAME = "prepared.json"
MANIFEST_FOLDER = "fbank"
NOISE_MANIFEST = "musan_cuts.jsonl.gz"
SPEEDS = (1.0, 0.9, 1.1)

LIBRISPEECH_MINI = ("train-clean-5", "dev-clean-2")
LIBRISPEECH_TRAIN = ("train-clean-100", "train-clean-360", "train-other-500")
_LIBRISPEECH_UNION = "train-all-shuf"
_CUTS_AT_ONCE = 1 << 19
_REMEDY = "Run ./prepare.sh or `icefall-stable prepare`"


def read_description(data_dir: Path) -> dict[str, Any]:
    """The contents of prepared.json, or nothing for a folder without one, such as icefall's."""
    path = data_dir / DESCRIPTION_NAME
    if not path.is_file():
        return {}
    try:
        description = json.loads(path.read_bytes())
        newer = description["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Prepare the data again, into another --data-dir.") from error
    if newer:
        raise UserError(f"{path} was written by a newer icefall_stable. Upgrade, or prepare the data again.")
    return description


def find_manifests(folder: Path) -> dict[str, list[Path]]:
    """The files named `*cuts_<split>.jsonl.gz`, or the same unzipped, by split."""
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        match = MANIFEST_NAME.fullmatch(path.name)
        if match and not path.with_name(path.name + ".gz").exists():
            found.setdefault(match["split"], []).append(path)
    return found


class CutList:
    """The cuts of several manifests, numbered straight through."""

    def __init__(self, manifests: Sequence[Path]) -> None:
        self.indexes = [CutIndex(manifest) for manifest in manifests]
        self._starts = list(itertools.accumulate(map(len, self.indexes), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def column(self, name: str) -> np.ndarray:
        parts = [index.column(name) for index in self.indexes]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def durations(self) -> np.ndarray:
        return self.column("durations")

    def is_speed_copy(self) -> np.ndarray:
        return self.column("is_speed_copy")

    def marks(self, chosen: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Those of all cuts, or of the ones where `chosen` is true, a part at a time."""
        for index, start in zip(self.indexes, self._starts, strict=False):
            for first in range(0, len(index), _CUTS_AT_ONCE):
                marks = index.column("marks", first, _CUTS_AT_ONCE)
                yield marks if chosen is None else marks.compress(chosen[start + first :][: len(marks)])

    @functools.cached_property
    def is_sharded(self) -> bool:
        return any(index.column("shards").any() for index in self.indexes)

    @functools.cached_property
    def shard_edges(self) -> np.ndarray:
        """(shards + 1,) the numbers of the cuts at which the audio is in another shard, with 0 and their count."""
        shards = self.column("shards")
        return np.concatenate([[0], np.flatnonzero(shards[1:] != shards[:-1]) + 1, [len(self)]])

    def place(self, number: int) -> tuple[CutIndex, int]:
        """The manifest of a cut, and its number there."""
        which = bisect.bisect_right(self._starts, number) - 1
        return self.indexes[which], int(number) - self._starts[which]

    def read(self, number: int, line: bytes = b"") -> tuple[Cut, Path]:
        """A cut, and the folder of its manifest. A damaged line raises. `line` is its own, if that is at hand."""
        index, place = self.place(number)
        return json.loads(line or index.line(place)), index.folder

    def cut_id(self, number: int) -> str:
        """A line that is no cut is named by its place."""
        try:
            return str(self.read(number)[0]["id"])
        except Exception:
            index, line = self.place(number)
            return f"{index.manifest.name}:{line + 1}"

    def sample_texts(self, count: int) -> list[str]:
        """The transcripts of up to `count` cuts that are spread evenly, without speed-perturbed copies."""
        originals, texts = np.flatnonzero(~self.is_speed_copy()), []
        for number in originals[:: len(originals) // count + 1]:
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # the loader names such a cut
                texts.append(cut_text(self.read(number)[0]))
        return texts


class PreparedData:
    """What `config.data_dir` holds. Manifests and the tokenizer are opened only when they are needed."""

    def __init__(self, config: CorpusConfig, sampling: SamplingConfig | None = None) -> None:
        self.config, self.sampling = config, sampling or SamplingConfig()
        self.manifest_dir = config.manifest_dir or _manifest_dir(config.data_dir)
        inside = self.manifest_dir.name == MANIFEST_FOLDER
        self.data_dir = self.manifest_dir.parent if inside else config.data_dir
        self._description = read_description(self.data_dir)
        if not self._description.get("complete", True):
            raise UserError(f"The preparation of {self.data_dir} did not finish. {_REMEDY} again; it continues.")
        self.manifests = find_manifests(self.manifest_dir)
        if not self.manifests:
            raise UserError(
                f"{self.manifest_dir} has no manifests named *cuts_<split>.jsonl.gz. {_REMEDY} first, or give the "
                "prepared folder with --data-dir."
            )
        self.language: str = self._description.get("language", "none")
        self.has_features: bool = self._description.get("features", True)
        # Where there are no copies at other speeds, because nothing is stored, the loader draws one of these.
        self.speeds = SPEEDS if self._description.get("draws_speeds") and self.sampling.speed_copies else SPEEDS[:1]
        self.splits = list(self.manifests)
        chosen = without_copies(_choose_librispeech_parts(self.splits, config.mini_libri, self.sampling.full_libri))
        self.train_splits, self.dev_splits, self.test_splits = (
            [split for split in chosen if split_role(split) == role] for role in ("train", "dev", "test")
        )
        if self.sampling.subset:
            self.train_splits = named_splits(self.sampling.subset, self.splits)
        self._cuts: dict[str, CutList] = {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(self.config.bpe_model or self.own_tokenizer_path())

    @functools.cached_property
    def corpora(self) -> dict[str, "PreparedData"]:
        """This folder and those of --add-data, by the prefixes of their splits' names: "", "other/" and so on."""
        corpora = {"": self}
        sampling = replace(self.sampling, subset=None, full_libri=None)  # these name its own splits
        for folder in self.config.add_data:
            added = PreparedData(CorpusConfig(folder, on_the_fly_feats=self.config.on_the_fly_feats), sampling)
            if any(added.manifest_dir.samefile(other.manifest_dir) for other in corpora.values()):
                raise UserError(f"{folder} is given twice. Give it once, and use --data-weights to hear more of it.")
            name = next(part for part in reversed(folder.resolve().parts) if part not in ("data", MANIFEST_FOLDER))
            corpora[f"{name}-{len(corpora)}/" if f"{name}/" in corpora else f"{name}/"] = added
        return corpora

    def sets(self, role: str) -> dict[str, tuple["PreparedData", str]]:
        """The "train", "dev" or "test" splits of all the corpora, by the names that reports give them."""
        corpora = self.corpora.items()
        return {name + split: (data, split) for name, data in corpora for split in getattr(data, f"{role}_splits")}

    @functools.cached_property
    def train_cuts(self) -> CutList:
        if not self.train_splits:
            splits = ", ".join(self.splits)
            raise UserError(f"{self.manifest_dir} has no split named train, only {splits}. Choose with --subset.")
        cuts = self._open([path for split in self.train_splits for path in self.manifests[split]])
        refuse_repeated_cuts(cuts.indexes)
        return cuts

    def noise_cuts(self, wanted: bool | None) -> CutList | None:
        """MUSAN, if it is `wanted`. None stands for "if it is prepared"."""
        path = self.manifest_dir / NOISE_MANIFEST
        if wanted and not path.is_file():
            raise UserError(
                f"There is no {path}. Prepare with --noise-dir or --musan true, or train with --enable-musan false."
            )
        return CutList([path]) if path.is_file() and wanted is not False else None

    @functools.cached_property
    def train_seconds(self) -> float:
        """The audio of one epoch."""
        return self._seconds_without(self.unwanted_copies())

    @functools.cached_property
    def original_train_seconds(self) -> float:
        """The audio of one epoch without its speed-perturbed copies."""
        return self._seconds_without(self.train_cuts.is_speed_copy()) or self.train_seconds

    def _seconds_without(self, left_out: np.ndarray) -> float:
        durations = self.train_cuts.durations()
        return float(durations[self.within_limits(durations) & ~left_out].sum(dtype=np.float64))

    def unwanted_copies(self) -> np.ndarray:
        """Which training cuts --speed-copies false leaves out."""
        return self.train_cuts.is_speed_copy() & (not self.sampling.speed_copies)

    def within_limits(self, durations: np.ndarray) -> np.ndarray:
        """Which cuts pass the duration filters of training. Both limits are inclusive."""
        longest = self.sampling.max_utterance_duration or np.inf
        return (durations >= np.float32(self.sampling.min_utterance_duration)) & (durations <= np.float32(longest))

    def cuts(self, split: str) -> CutList:
        if split not in self.manifests:
            raise UserError(f"{self.manifest_dir} has no split {split!r}. It has {', '.join(self.splits)}.")
        if split not in self._cuts:
            self._cuts[split] = self._open(self.manifests[split])
        return self._cuts[split]

    def _open(self, manifests: Sequence[Path]) -> CutList:
        cuts = CutList(manifests)
        if not self.config.on_the_fly_feats:
            refuse_other_features(cuts.indexes)
        return cuts

    def own_tokenizer_path(self) -> Path:
        if "tokenizer" in self._description:
            return self.data_dir / self._description["tokenizer"]
        found = sorted(self.data_dir.glob("lang_*/bpe.model"))
        usual = self.data_dir / "lang_bpe_500" / "bpe.model"
        if usual in found or len(found) == 1:
            return usual if usual in found else found[0]
        if found:
            raise UserError(f"Choose a tokenizer with --bpe-model: {', '.join(map(str, found))}.")
        raise UserError(f"{self.data_dir} has no tokenizer. {_REMEDY} to its last stage, or give --bpe-model.")


def without_copies(splits: Sequence[str]) -> list[str]:
    """Without icefall's X_raw and X_shuf, which hold the cuts of X before their features and in another order."""
    copies = {f"{name}{mark}{ending}" for name in splits for mark in "_-" for ending in ("raw", "shuf")}
    copies |= {f"{name[:-4]}raw" for name in splits if name.endswith(("_shuf", "-shuf"))}
    return [split for split in splits if split not in copies]


def named_splits(subset: str, splits: Sequence[str]) -> list[str]:
    """The splits that --subset names. As in icefall's recipes, L also finds train_L."""
    found = []
    for name in map(str.strip, subset.split(",")):
        if not (matches := [one for one in (name, f"train_{name}", f"train-{name}") if one in splits]):
            raise UserError(f"--subset names {name!r}, and the splits are {', '.join(splits)}. Choose among them.")
        found.append(matches[0])
    return list(dict.fromkeys(found))


def refuse_repeated_cuts(indexes: Sequence[CutIndex]) -> None:
    """Such as a corpus's small subset beside its large one. Two manifests of one split are taken to be meant."""
    splits = [(match := MANIFEST_NAME.fullmatch(index.manifest.name)) and match["split"] for index in indexes]
    if len(set(splits)) < 2:
        return
    hashes_of = (index.column("ids") + (index.column("durations") * 100).round().astype(np.int64) for index in indexes)
    parts = list(zip(splits, map(distinct, hashes_of), (index.manifest for index in indexes), strict=True))
    for (split, hashes, path), (other_split, others, other_path) in itertools.combinations(parts, 2):
        if split != other_split and (shared := int(among(hashes, others).sum())):
            notice = f"{path} and {other_path.name} have {shared} cut(s) in common, which would be trained on twice"
            if 2 * shared > min(len(hashes), len(others)):
                raise UserError(f"{notice}. Name the splits to train on, such as --subset {split}.")
            logger.warning("%s.", notice)


def refuse_other_features(indexes: Sequence[CutIndex]) -> None:
    """Stop at once if a first cut has the wrong kind of features. Later cuts are checked as they load."""
    for index in filter(len, indexes):
        try:
            require_usable_features(json.loads(index.line(0)))
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
            continue  # a damaged line is reported with its batch
        except ValueError as error:
            raise UserError(f"{index.manifest} cannot be used: {error}.") from error


def _manifest_dir(data_dir: Path) -> Path:
    usual = data_dir / MANIFEST_FOLDER
    return data_dir if not usual.is_dir() and find_manifests(data_dir) else usual


def _choose_librispeech_parts(splits: list[str], mini: bool, full: bool | None) -> list[str]:
    """Leave out the parts of LibriSpeech that the flags exclude, and those that repeat the cuts of others."""
    large = [part for part in LIBRISPEECH_TRAIN if part in splits]
    union = [_LIBRISPEECH_UNION] if _LIBRISPEECH_UNION in splits else []
    mini_train, mini_dev = LIBRISPEECH_MINI
    if mini and full:
        raise UserError("--mini-libri and --full-libri are both true. Choose one.")
    if mini:
        flag, train = "--mini-libri true", [mini_train]
    elif full is False:
        flag, train = "--full-libri false", [LIBRISPEECH_TRAIN[0]]
    else:
        flag, train = "--full-libri true", union or large or [mini_train]
    if train[0] not in splits:
        if mini or full is not None:
            raise UserError(f"{flag} needs LibriSpeech, and the prepared splits are {', '.join(splits)}. Remove it.")
        return splits
    if full and not union and len(large) < len(LIBRISPEECH_TRAIN):
        logger.warning("--full-libri is true, but of LibriSpeech only %s is prepared.", ", ".join(train))
    unused = {*LIBRISPEECH_TRAIN, _LIBRISPEECH_UNION, mini_train} - set(train)
    if mini_dev in splits and "dev-clean" in splits:
        unused |= {"dev-clean", "dev-other"} if train == [mini_train] else {mini_dev}
    return [split for split in splits if split not in unused]
