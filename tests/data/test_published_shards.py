"""Shards with the names, columns and oddities of published corpora."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet

from icefall_stable.cli.main import main
from icefall_stable.data import members
from icefall_stable.data.audio import read_audio
from icefall_stable.data.preparation.examine import examine
from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.records import Problem, Utterance
from icefall_stable.data.sources.source import SourceConfig, read_sources
from icefall_stable.errors import UserError
from tests.support import shards


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return shards.tone_rows(tmp_path_factory.mktemp("clips"), 6)


def listed(source, **flags):
    return list(list_utterances(read_sources(source, SourceConfig(**flags), source.parent), "none"))


def splits(source, **flags):
    return [one.split for one in sorted(listed(source, **flags), key=lambda one: one.id)]


def write(path, rows, **columns):
    audio = [{"bytes": file.read_bytes(), "path": file.name} for _, file, *_ in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    table = {"audio": audio, "text": [row[2] for row in rows]} | columns
    parquet.write_table(pa.table({name: values for name, values in table.items() if values}), path)
    return path


def pack(path, files):
    with tarfile.open(path, "w") as tar:
        for name, data in files.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def test_an_id_that_numbers_the_sentence_costs_no_recording(rows, tmp_path):
    """As in FLEURS, where several people read each."""
    found = listed(write(tmp_path / "a.parquet", rows[:3], id=[7, 7, 8]))
    assert [(one.id, one.text) for one in found] == [("7", rows[0][2]), ("7-u1", rows[1][2]), ("8", rows[2][2])]


def test_rows_that_are_held_out_by_a_column_stay_so_in_a_shard_named_train(rows, tmp_path):
    write(tmp_path / "train-00000-of-00001.parquet", rows[:3], split=["train", "test", "validation"])
    write(tmp_path / "test-00000-of-00001.parquet", rows[3:4], split=["train"])
    assert splits(tmp_path) == ["train", "test", "dev", "test"]


def test_the_hubs_partial_conversions_keep_their_splits(rows, tmp_path):
    for number, split in enumerate(["partial-train", "partial-test"]):
        write(tmp_path / "default" / split / "0000.parquet", rows[number : number + 1])
    assert splits(tmp_path) == ["train", "test"]


def test_shards_that_each_have_a_name_of_their_own_are_one_split(rows, tmp_path):
    for number in range(30):
        write(tmp_path / f"train-{number}ab.parquet", rows[:1], id=[number])
    assert splits(tmp_path) == ["train"] * 30


def test_an_audio_folders_parquet_metadata_takes_the_splits_from_the_folders(rows, tmp_path):
    names = ["data/train/u0.wav", "data/test/u1.wav"]
    for name, row in zip(names, rows, strict=False):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(row[1], tmp_path / name)
    write(tmp_path / "metadata.parquet", rows[:2], audio=None, file_name=names)
    assert splits(tmp_path) == ["train", "test"]


def test_a_class_number_is_no_text_and_one_of_two_audio_columns_is_not_guessed(rows, tmp_path):
    with pytest.raises(UserError, match="one named text"):
        listed(write(tmp_path / "a.parquet", rows[:1], text=None, label=[3]))
    sounds = {name: [rows[0][1].read_bytes()] for name in ("question", "answer")}
    with pytest.raises(UserError, match="question and answer"):
        listed(write(tmp_path / "a.parquet", rows[:1], audio=None, **sounds))


def test_decoded_samples_may_be_integers_or_have_a_row_for_each_channel(rows, tmp_path):
    whole, samples = soundfile.read(rows[0][1], dtype="int16")[0], read_audio(rows[0][1])
    for array in (whole, [samples, samples]):
        (one,) = listed(write(tmp_path / "a.parquet", rows[:1], audio=[{"array": array, "sampling_rate": 16000}]))
        assert np.array_equal(examine(one, with_features=False).samples, samples)


@pytest.mark.parametrize("text_name", ["talk.0.52-3.10.txt", "talk.0.52-3.10.wav.txt"])
def test_a_samples_name_may_have_dots(rows, tmp_path, text_name):
    (one,) = listed(pack(tmp_path / "a.tar", {"talk.0.52-3.10.wav": rows[0][1].read_bytes(), text_name: b"ONE"}))
    assert (one.id, one.text) == ("talk.0.52-3.10", "ONE")


def test_json_that_a_person_or_pandas_has_edited_is_read(rows, tmp_path):
    files = {"a.wav": rows[0][1].read_bytes(), "a.json": b'// checked\n{"text": "ONE",}'}
    assert [one.text for one in listed(pack(tmp_path / "a.tar", files))] == ["ONE"]
    manifest = shards.write_nemo(tmp_path, rows[:1], 1) / "tarred_audio_manifest.json"
    manifest.write_text(manifest.read_text().replace('"shard_id": 0', '"shard_id": 0.0'))
    assert [one.text for one in listed(manifest)] == [rows[0][2]]


def test_an_archive_of_a_corpus_is_told_from_a_shard(rows, tmp_path):
    files = {"corpus/wav/a.wav": rows[0][1].read_bytes(), "corpus/list.tsv": b"audio\ttext\nwav/a.wav\tONE\n"}
    (problem,) = listed(pack(tmp_path / "corpus.tar", files))
    assert "unpack" in problem.detail


def test_a_git_lfs_pointer_and_a_saved_dataset_are_named(tmp_path):
    (tmp_path / "data-00000-of-00001.arrow").write_bytes(b"\xff" * 8)
    with pytest.raises(UserError, match="to_parquet"):
        listed(tmp_path)
    for name in ("a.parquet", "b.tar"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    assert ["git lfs pull" in one.detail for one in listed(tmp_path)] == [True, True]


def test_shards_may_be_numbered_by_their_first_row(rows, tmp_path):
    for first in (0, 100, 200, 400):
        pack(tmp_path / f"train-{first:04}.tar", {f"{first}.wav": rows[0][1].read_bytes(), f"{first}.txt": b"ONE"})
    (problem,) = (one for one in listed(tmp_path) if isinstance(one, Problem))
    assert problem.id == "after-train-0200.tar" and problem.detail.startswith("1 shard(s)")


def test_a_lost_part_of_nemos_manifest_is_named(rows, tmp_path):
    lines = (manifest := shards.write_nemo(tmp_path, rows, 2) / "tarred_audio_manifest.json").read_text().splitlines()
    manifest.unlink()
    (tmp_path / "sharded_manifests").mkdir()
    for number in (0, 2):
        (tmp_path / f"sharded_manifests/manifest_{number}.json").write_text("\n".join(lines[2 * number :][:2]))
    found = listed(tmp_path)
    assert [(one.id, one.kind) for one in found if isinstance(one, Problem)] == [("audio_1.tar", "missing-shard")]
    assert len(found) == 5


def test_shar_of_cuts_that_were_trimmed_resampled_or_on_a_second_channel(rows, tmp_path):
    from lhotse import CutSet, MonoCut, Recording, SupervisionSegment

    sides = np.stack([np.resize(read_audio(row[1]), 32000) for row in rows[:2]], axis=1)
    soundfile.write(tmp_path / "call.wav", sides, 16000)
    recording, cuts = Recording.from_file(tmp_path / "call.wav"), []
    for name, channel, start in (("a/first.1", 0, 0.5), ("second", 1, 1.0)):
        supervision = SupervisionSegment(name, "call", 0.25, 0.5, channel, "ONE")
        cuts.append(MonoCut(name, start, 1.0, channel, [supervision], recording=recording))
    (tmp_path / "shar").mkdir()
    CutSet(cuts).to_shar(tmp_path / "shar", {"recording": "flac"})
    first, second = (examine(one, with_features=False).samples for one in listed(tmp_path / "shar"))
    assert np.array_equal(first, sides[12000:20000, 0]) and np.array_equal(second, sides[20000:28000, 1])


@pytest.mark.parametrize("writer", [shards.write_parquet, shards.write_zipped_web_dataset])
def test_decode_reads_a_shard_once(rows, writer, tmp_path, tone_checkpoint, monkeypatch):
    opened = []
    for name in ("open_tar", "open_parquet"):
        real = getattr(members, name)
        monkeypatch.setattr(members, name, lambda path, real=real: opened.append(path) or real(path))
    source = writer(tmp_path, rows, 6)
    assert main(["decode", str(source), "--checkpoint", str(tone_checkpoint), "--exp-dir", str(tmp_path / "exp")]) == 0
    assert len(opened) == 1


def test_train_lm_takes_the_training_texts_of_any_source(rows, tmp_path, tone_checkpoint, capsys):
    write(tmp_path / "shards/train-00000-of-00001.parquet", rows[:4])
    write(tmp_path / "shards/test-00000-of-00001.parquet", rows[4:])
    lines = [{"audio_filepath": f"{n}.wav", "text": "ONE", "split": "test" if n else "train"} for n in range(3)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for source, count in (
        (tmp_path / "shards", 4),
        (shards.write_excel(tmp_path, rows), 6),
        (tmp_path / "rows.jsonl", 1),
    ):
        flags = ["--checkpoint", tone_checkpoint, "--out", tmp_path / "lm.arpa"]
        assert main(["train-lm", *map(str, [source, *flags])]) == 0
        assert f"model of {count} sentences" in capsys.readouterr().out


@pytest.mark.parametrize("writer", shards.SHARDED)
def test_damage_anywhere_in_a_shard_is_a_problem_and_no_crash(rows, writer, tmp_path):
    writer(tmp_path, rows[:2], 2)
    (shard,) = (path for path in tmp_path.rglob("*.*") if path.name.endswith((".parquet", ".tar", ".tar.gz")))
    whole, generator = shard.read_bytes(), np.random.default_rng(0)
    for place in [*range(0, 640, 64), *range(len(whole) - 1600, len(whole) - 8, 80)]:
        shard.write_bytes(whole[:place] + generator.bytes(8) + whole[place + 8 :])
        found = listed(tmp_path)
        looked_at = [examine(one, with_features=False) for one in found if isinstance(one, Utterance)]
        assert all(one.is_usable or one.problems for one in looked_at)
        assert len(looked_at) == 2 or len(found) > len(looked_at)
