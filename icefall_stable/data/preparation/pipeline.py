"""The stages of preparation. Each reads what the one before left on the disk, so a run can start at any of them."""

import functools
import gc
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from icefall_stable.common.console import format_table, printable, track
from icefall_stable.common.files import PARTIAL_PREFIX, write_json
from icefall_stable.common.locks import lock_for_preparing
from icefall_stable.data.index import CutIndex
from icefall_stable.data.manifests.cuts import ARCHIVE_PREFIX
from icefall_stable.data.manifests.manifest import read_jsonl, read_lines, write_jsonl
from icefall_stable.data.preparation.config import LARGE_CORPUS, PrepareConfig
from icefall_stable.data.preparation.corrections import APPLIED_NAME, MARKED_UNUSABLE, SUSPECT_LABEL, Corrections
from icefall_stable.data.preparation.history import EarlierCorpus, SplitHistory, earlier_cuts
from icefall_stable.data.preparation.listing import spoken_texts, with_unique_ids
from icefall_stable.data.preparation.manifests import Splitting, Survey
from icefall_stable.data.preparation.noise import SHORTEST_OWN_NOISE, read_noise
from icefall_stable.data.preparation.shards import Storing, make_shards, read_entries
from icefall_stable.data.preparation.tokens import make_tokenizer, report_tokens, size_for_folder
from icefall_stable.data.prepared import (
    DESCRIPTION_NAME,
    FORMAT_VERSION,
    MANIFEST_FOLDER,
    NOISE_MANIFEST,
    SPEEDS,
    find_manifests,
    read_description,
)
from icefall_stable.data.records import REPORT_NAME, Corpus, Problem, Report, Utterance, split_role
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

# Where a killed run leaves half-written files. Others may be writing elsewhere in the data folder.
_OWN_FOLDERS = (
    MANIFEST_FOLDER,
    f"{MANIFEST_FOLDER}/*feats",
    f"{MANIFEST_FOLDER}/.index",
    "stages",
    "stages/tars",
    "lang_*",
    "command-output",
)
_PARTIAL_FILE_PATTERNS = (
    *(f"{folder}/{PARTIAL_PREFIX}*" for folder in _OWN_FOLDERS),
    *(f"{PARTIAL_PREFIX}*{name}" for name in (DESCRIPTION_NAME, REPORT_NAME, APPLIED_NAME)),
)
# Set aside on request, and so not bad.
_CHOSEN_BY_FLAGS = ("low-score", "low-confidence", "uncertain-text", "skipped", MARKED_UNUSABLE, SUSPECT_LABEL)


def prepare(corpus: Corpus, config: PrepareConfig) -> None:
    """Run the chosen stages. Work that is already done, and still right, is kept."""
    preparation = _Preparation(corpus, config)
    stages = [
        ("find the corpus", corpus.fetch),
        ("list the utterances", preparation.list_utterances),
        ("check the audio and compute any features", preparation.compute_features),
        ("make the splits and write the manifests", preparation.write_manifests),
        ("prepare the noise", preparation.prepare_noise if config.musan_dir or config.noise_dir else None),
        ("train the tokenizer", preparation.train_tokenizer),
        ("compare tokens with frames", lambda: report_tokens(config, preparation.suitable_size)),
    ]
    with preparation.lock_folder(), _without_old_garbage():
        if config.stage > 1:
            preparation.warn_if_listed_otherwise()
        for number, (name, run) in enumerate(stages):
            if run and config.stage <= number <= config.stop_stage:
                logger.info("Stage %d: %s", number, name)
                run()
    if config.stop_stage >= len(stages) - 1:
        logger.info("%s is ready for training.", config.data_dir)


@contextmanager
def _without_old_garbage() -> Iterator[None]:
    """The collector would go through all of PyTorch's objects again for each shard, in a sixth of the time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Preparation:
    def __init__(self, corpus: Corpus, config: PrepareConfig) -> None:
        self.corpus, self.config = corpus, config
        self.manifest_dir = config.data_dir / MANIFEST_FOLDER
        self.features_dir = self.manifest_dir / "feats"
        self.listing = config.data_dir / "stages" / "utterances.jsonl.gz"
        self.shard_list = config.data_dir / "stages" / "shards.json"
        self.storing = config.data_dir / "stages" / "storing.json"
        self.history = config.data_dir / "stages" / "splits.npz"

    @contextmanager
    def lock_folder(self) -> Iterator[None]:
        """Refuse a folder that holds another corpus or is busy, and clear up after a preparation that was killed."""
        folder = self.config.data_dir
        description = read_description(folder)
        if description.get("corpus", self.corpus.name) != self.corpus.name:
            raise UserError(f"{folder} holds the corpus {description['corpus']!r}. Choose another --data-dir.")
        if not description and find_manifests(self.manifest_dir):
            raise UserError(
                f"{self.manifest_dir} holds manifests that were prepared in another way. Train on them as they are, "
                "or choose another --data-dir."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with lock_for_preparing(folder, replaces_manifests=self.config.stage <= 4 and self.config.stop_stage >= 3):
            self._remove_partial_files()
            yield
            self._remove_partial_files()  # of workers that were lost

    def _remove_partial_files(self) -> None:
        for pattern in _PARTIAL_FILE_PATTERNS:
            for partial in self.config.data_dir.glob(pattern):
                partial.unlink(missing_ok=True)

    def list_utterances(self) -> None:
        language, count, listed, shared, punctuated = self.corpus.language, 0, 0, 0, 0
        # A recipe's corpus is known by its name, and may have quite other parts the next time.
        compares = self.corpus.name == "corpus" and not self.config.replace
        earlier = EarlierCorpus(cut for _, cut in (earlier_cuts(self.manifest_dir) if compares else ()))
        drops = self.config.uncertain_text == "drop"
        corrections = Corrections(self.config.data_dir, self.config.corrections, language)
        records = corrections.apply(with_unique_ids(self.corpus.read(), earlier.choose_ids))
        records = spoken_texts(records, language, drops, self.config.pool)
        with write_jsonl(self.listing) as write:
            write({"language": language})
            write({"source": self.corpus.source})
            for record in track(records, "Listing utterances"):
                write({key: value for key, value in vars(record).items() if value is not None or key == "audio"})
                count += isinstance(record, Utterance) or record.unusable
                if isinstance(record, Utterance):
                    listed, shared = listed + 1, shared + (record in earlier)
                    punctuated += record.text.endswith((".", "?", "!", "。"))
            if not count:
                raise UserError("The corpus has no utterances. Check that the path names the right file or folder.")
            if 2 * shared < min(earlier.size, listed):
                raise UserError(
                    f"{self.config.data_dir} was prepared from another source: only {shared} of these {listed} "
                    f"utterances are among its {earlier.size}. Choose another --data-dir, or add --replace true to "
                    "replace its corpus and its tokenizer."
                )
            for name in corrections.suspects:
                write({"suspect": name})
            corrections.save()
            self.shard_list.unlink(missing_ok=True)
        logger.info("Found %d utterances%s.", count, f"; the folder had {earlier.size}" * (earlier.size > 0))
        if (before := read_description(self.config.data_dir).get("language", language)) != language:
            logger.warning("The texts were normalised as --language %s, and now are as %s.", before, language)
        if 2 * punctuated > count and language == "none":
            logger.warning("The texts are punctuated, and the model must learn that too. --language removes it.")

    def warn_if_listed_otherwise(self) -> None:
        """Only stage 1 reads the source and normalises the texts."""
        listed: dict[str, Any] = {}
        for fields in islice(read_jsonl(self.listing), 2) if self.listing.is_file() else ():
            listed |= fields
        for name, given in (("source", self.corpus.source), ("language", self.corpus.language)):
            if given not in ("", "none", listed.get(name, given)):
                notice = "--stage %d keeps the %s that was listed, %s. Leave --stage out to use %s."
                logger.warning(notice, self.config.stage, name, listed[name], given)

    def compute_features(self) -> None:
        total = members = 0
        for line in self._listed_lines("audio"):
            total, members = total + 1, members + (b'"member": {' in line)
        storing = self._choose_storing(total > LARGE_CORPUS or members > 0)
        utterances = (Utterance(**fields) for fields in self._read_listing("audio"))
        names = make_shards(utterances, total, self.features_dir, storing, self.config.pool)
        draws_speeds = self.config.perturb_speed and storing.speeds != SPEEDS
        write_json(self.storing, {"features": storing.features, "draws_speeds": draws_speeds})
        write_json(self.shard_list, names)

    def _choose_storing(self, is_large: bool) -> Storing:
        """Without features, a large corpus gets no copies at other speeds either; the loader changes the speed."""
        had_features = (description := read_description(self.config.data_dir)).get("features", bool(description))
        pays = self.corpus.name != "corpus" or not is_large or (had_features and not self.config.replace)
        features = pays if self.config.store_features is None else self.config.store_features
        if not features:
            logger.info("No features are stored, so training reads the audio. Leave it where it is.")
        return Storing(SPEEDS if self.config.perturb_speed and (features or not is_large) else SPEEDS[:1], features)

    def write_manifests(self) -> None:
        names = json.loads(_stage_output(self.shard_list, stage=2).read_bytes())
        earlier = read_description(self.config.data_dir).get("splits", {})
        sizes = self._split(names)
        for split in earlier.keys() - sizes.keys():
            self._manifest(split).unlink(missing_ok=True)
        for split in sizes:  # now, so that no run has to wait for it
            CutIndex(self._manifest(split), self.config.pool)
        stored = json.loads(self.storing.read_bytes()) if self.storing.is_file() else {}
        self._update_description(complete=True, splits=sizes, **next(self._read_listing("language")), **stored)
        rows = [(split, n["utterances"], f"{n['seconds'] / 3600:.2f}", n["cuts"]) for split, n in sorted(sizes.items())]
        logger.info("Splits:\n\n%s\n", format_table(["Split", "Utterances", "Hours", "Cuts with speed copies"], rows))
        if by_model := sum(size.get("model_labelled", 0) for size in sizes.values()):
            logger.info("%d training utterances are model-labelled. None of them is in dev or test.", by_model)
        self._remove_unused_features(self.features_dir, names)

    def _split(self, names: list[str]) -> dict[str, dict[str, float]]:
        """Write the manifests and the report, and return the sizes of the splits."""
        config, report = self.config, Report(Problem(**fields) for fields in self._read_listing("kind"))
        survey = Survey.of(self.features_dir, names, report, config.pool)
        self._stop_if_most_are_bad(report, sum(survey.counts.values()))
        history = SplitHistory() if config.replace else SplitHistory.load(self.history, self.manifest_dir)
        suspects = [fields["suspect"] for fields in self._read_listing("suspect")]
        splitting = Splitting(survey, history, config.held_out_share, self.corpus.has_few_sentences, suspects)
        # Until all manifests are replaced they may disagree, so the folder is marked as not to be used.
        self._update_description(complete=False)
        history.save(self.history)
        splitting.write(self._manifest, report, config.pool)
        if not any(split_role(split) == "train" for split in splitting.sizes()):
            self._stop_if_most_are_bad(report, int(sum(size["utterances"] for size in splitting.sizes().values())))
        report.write(config.data_dir / REPORT_NAME)
        return splitting.sizes()

    def prepare_noise(self) -> None:
        musan, own = self.config.musan_dir, self.config.noise_dir
        records = [*(read_noise(musan) if musan else ()), *(read_noise(own, SHORTEST_OWN_NOISE) if own else ())]
        windows = [record for record in records if isinstance(record, Utterance)]
        problems = [record for record in records if isinstance(record, Problem)]
        folder = self.manifest_dir / "musan_feats"
        names = make_shards(windows, len(windows), folder, Storing(SPEEDS[:1]), self.config.pool)
        count = 0
        with write_jsonl(self.manifest_dir / NOISE_MANIFEST) as write:
            for entry in read_entries(folder, names):
                problems += [Problem(**fields) for fields in entry["problems"] if fields["unusable"]]
                for cut in entry["cuts"]:
                    write(cut | {"supervisions": []})
                    count += 1
            Report(problems).write(self.config.data_dir / f"musan-{REPORT_NAME}")
            if not count:
                raise UserError(f"{own or musan} has no usable audio{'' if own else ' over 5 s long'}. Check the path.")
        logger.info("Wrote %d noise cuts.", count)
        self._remove_unused_features(folder, names)

    def train_tokenizer(self) -> None:
        _stage_output(self.config.data_dir / DESCRIPTION_NAME, stage=3)
        model = make_tokenizer(self.config, self.suitable_size).relative_to(self.config.data_dir)
        self._update_description(tokenizer=model.as_posix(), vocabulary_follows_text=self.config.tokens.follows_text)

    @functools.cached_property
    def suitable_size(self) -> int:
        return size_for_folder(self.config)

    def _read_listing(self, key: str) -> Iterator[dict[str, Any]]:
        """The lines of the listing that have `key`: utterances have "audio", problems "kind"."""
        return map(json.loads, self._listed_lines(key))

    def _listed_lines(self, key: str) -> Iterator[bytes]:
        """The key comes first, or after the id, so they need not be parsed."""
        sign = re.compile(rb'\{(?:"id": "(?:[^"\\]|\\.)*", )?"%s": ' % key.encode())
        return filter(sign.match, read_lines(_stage_output(self.listing, stage=1)))

    def _stop_if_most_are_bad(self, report: Report, usable: int) -> None:
        counts = {kind: count for (kept, kind), count in report.counts.items() if not kept}
        bad = {kind: count for kind, count in counts.items() if not (usable and kind in _CHOSEN_BY_FLAGS)}
        if (count := sum(bad.values())) > usable:
            report.write(path := self.config.data_dir / REPORT_NAME)
            example = report.first[False, max(bad, key=bad.__getitem__)][0]
            raise UserError(
                f"Most records are bad: {count} of {count + usable}. Put right what {path} lists and run this "
                f"again. For example, {printable(example.id)} is {example.kind}: {printable(example.detail)}"
            )

    def _manifest(self, split: str) -> Path:
        return self.manifest_dir / f"{self.corpus.name}_cuts_{split}.jsonl.gz"

    def _update_description(self, **changes: Any) -> None:
        description = read_description(self.config.data_dir) | changes
        identity = {"format_version": FORMAT_VERSION, "corpus": self.corpus.name}
        write_json(self.config.data_dir / DESCRIPTION_NAME, identity | description)

    def _remove_unused_features(self, folder: Path, names: list[str]) -> None:
        """Old features may have taken hours, or a run may be reading them, so they go only when that is asked for."""
        used = set(names)
        unused = [path for path in folder.glob(f"{ARCHIVE_PREFIX}*") if path.name.split(".")[0] not in used]
        megabytes = sum(path.stat().st_size for path in unused) / 1e6
        if unused and self.config.remove_unused:
            for path in unused:
                path.unlink()
            logger.info("Removed %.0f MB of features and records that are no longer used.", megabytes)
        elif unused:
            logger.info("%.0f MB of features are no longer used; --remove-unused true deletes them.", megabytes)


def _stage_output(path: Path, stage: int) -> Path:
    if not path.is_file():
        raise UserError(f"There is no {path}, which stage {stage} writes. Run the preparation without --stage.")
    return path
