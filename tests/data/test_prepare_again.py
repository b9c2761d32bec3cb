"""What changes between two preparations of one folder, apart from the rows of its table."""

import errno
import json
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile

from icefall_stable.cli.main import main
from icefall_stable.data.audio import read_audio
from icefall_stable.data.loading.exclusions import read_exclusions
from icefall_stable.data.manifests.cuts import load_audio
from icefall_stable.data.manifests.manifest import read_lines
from tests.support.corpus import held_out_splits, load_split, read_split, write_audio
from tests.support.media import write_media


@pytest.fixture
def prepare(tmp_path):
    def run(source, *flags):
        usual = ["--num-jobs", 1, "--perturb-speed", "false", "--stop-stage", 3, "--held-out-share", 0]
        assert main(["prepare", *map(str, [source, "--data-dir", tmp_path / "data", *usual, *flags])]) == 0
        return {split: read_split(tmp_path / "data", split) for split in ("train", "dev", "test")}

    return run


def test_speech_that_was_trained_on_stays_in_training_when_it_is_cut_anew(prepare, tmp_path):
    def cut(seconds, shift):
        starts = [shift + seconds * number for number in range(48 // seconds)]
        rows = [f"talk.wav,{start},{start + seconds - 0.1},sentence {start}" for start in starts]
        (tmp_path / "table.csv").write_text("\n".join(["audio,start,end,text", *rows]))
        splits = prepare(tmp_path / "table.csv", "--held-out-share", 0.2)
        return {split: {int(one["start"] // 4) for one in cuts.values()} for split, cuts in splits.items()}

    write_audio(tmp_path / "talk.wav", "ONE TWO " * 61)
    before = cut(4, 0)
    assert before["dev"] and before["test"]
    assert cut(2, 0.05) == before


def test_no_file_takes_the_id_of_another(prepare, tmp_path):
    def speakers_by_id(root, *names):
        for name in names:
            write_audio(root / name / "0.wav", seed=len(name)).with_suffix(".txt").write_text("one")
        return {name: cut["supervisions"][0]["speaker"] for name, cut in prepare(root)["train"].items()}

    source = tmp_path / "source"
    assert speakers_by_id(source, "anna", "ben") == {"0": "anna", "ben-0": "ben"}
    assert speakers_by_id(source, "al") == {"0": "anna", "al-0": "al", "ben-0": "ben"}
    assert speakers_by_id(shutil.copytree(source, tmp_path / "copy")) == {"0": "anna", "al-0": "al", "ben-0": "ben"}
    shutil.rmtree(tmp_path / "copy" / "anna")
    assert speakers_by_id(tmp_path / "copy") == {"al-0": "al", "ben-0": "ben"}


def test_a_report_on_a_source_excludes_no_sound_utterance_of_the_same_name(tmp_path, capsys):
    for speaker in ("anna", "ben", "carla"):
        write_audio(tmp_path / speaker / "0.wav").with_suffix(".txt").write_text("one")
    (tmp_path / "ben" / "0.txt").unlink()
    (tmp_path / "carla" / "0.wav").rename(tmp_path / "carla" / "1.wav")
    main(["check-data", str(tmp_path), "--json", "--num-jobs", "1"])
    (tmp_path / "report.json").write_text(report := capsys.readouterr().out)
    assert sum(problem["unusable"] for problem in json.loads(report)["problems"]) == 3
    assert "0" not in read_exclusions(tmp_path / "report.json")


@pytest.mark.parametrize(
    ("flags", "folder"), [("--vocab-size 30 --token-type bpe", "lang_byte_pair_30"), ("--token-type char", "lang_char")]
)
def test_a_folder_keeps_its_tokens_and_language(prepare, recordings, tmp_path, flags, folder):
    def prepared(*flags):
        prepare(recordings, "--stop-stage", 5, *flags)
        description = json.loads((tmp_path / "data/prepared.json").read_text())
        return description["tokenizer"].partition("/")[0], description["language"]

    first = prepared(*flags.split(), "--language", "de", "--cased", "true")
    assert prepared() == first and first[0] == folder
    assert prepared("--vocab-size", 25, "--language", "en")[0].endswith("_25")
    assert prepared("--replace", "true") == ("lang_bpe_40", "none")


def test_a_tokenizer_that_was_in_the_folder_is_not_lost(prepare, recordings, tmp_path):
    (folder := tmp_path / "data/lang_char").mkdir(parents=True)
    (folder / "bpe.model").write_bytes(b"the only copy")
    prepare(recordings, "--stop-stage", 5, "--token-type", "char")
    assert [path.read_bytes() for path in folder.glob("bpe.model.*")] == [b"the only copy"]


def test_cuts_of_a_video_keep_the_meaning_that_they_had_when_they_were_prepared(prepare, tmp_path):
    first, second = (read_audio(write_audio(tmp_path / "a.wav", text)) for text in ("ONE TWO", "SIX FIVE"))
    video = write_media(tmp_path / "a.mkv", {2: first}, {3: second}, codec="flac", picture=4)
    (table := tmp_path / "table.csv").write_text("audio,text\na.mkv,one two six five\n")
    prepare(table)
    (cut,) = map(json.loads, read_lines(next(tmp_path.glob("data/*/*cuts_train.jsonl.gz"))))
    np.testing.assert_array_equal(load_audio(cut, tmp_path), read_audio(video))
    # Earlier releases heard one track, counted from its first sample, and stamped only the size.
    old = {"audio_stamp": ":".join(cut["custom"]["audio_stamp"].split(":")[:2])}
    cut["recording"]["sources"][0]["channels"] = [0]
    np.testing.assert_allclose(load_audio(cut | {"duration": 0.9, "custom": old}, tmp_path), first, atol=1e-4)


def test_a_file_is_read_once_it_can_be(prepare, recordings, monkeypatch):
    write_media(recordings.with_name("u0.wav").with_suffix(".m4a"), read_audio(recordings.with_name("u0.wav")))
    recordings.with_name("u0.wav").unlink()
    recordings.write_text(recordings.read_text().replace("u0.wav", "u0.m4a"))
    with monkeypatch.context() as disk_away:
        disk_away.setattr("av.open", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
        assert "u0" not in prepare(recordings)["train"]
    assert "u0" in prepare(recordings)["train"]


def test_audio_that_was_replaced_is_not_trained_on_with_the_old_text(prepare, recordings, tmp_path, check):
    prepare(recordings)
    write_audio(recordings.with_name("u3.wav"), "SIX " * 8)
    _, rejected = load_split(tmp_path / "data", "train", on_the_fly_feats=True)
    assert [(one.cut_id, "not the file that was prepared" in one.detail) for one in rejected] == [("u3", True)]
    assert check(tmp_path / "data")[2]["u3"] == ["changed-audio"]


def test_audio_that_was_replaced_by_a_file_of_the_same_size_and_time_is_noticed(prepare, recordings, tmp_path):
    before, clip = prepare(recordings)["train"]["u3"], recordings.with_name("u3.wav")
    status = clip.stat()
    os.utime(write_audio(clip, "SIX SIX SIX"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert clip.stat().st_size == status.st_size
    assert [one.cut_id for one in load_split(tmp_path / "data", "train", on_the_fly_feats=True)[1]] == ["u3"]
    assert prepare(recordings)["train"]["u3"]["custom"]["samples_digest"] != before["custom"]["samples_digest"]
    assert not load_split(tmp_path / "data", "train", on_the_fly_feats=True)[1]


def test_an_edit_anywhere_in_a_long_recording_costs_just_the_utterance_there(prepare, tmp_path):
    samples = np.random.default_rng(0).uniform(-0.1, 0.1, 40 * 16000)
    soundfile.write(talk := tmp_path / "talk.wav", samples, 16000)
    rows = (f"talk.wav,u{start},{start},{start + 2},one two" for start in range(0, 40, 5))
    (table := tmp_path / "table.csv").write_text("\n".join(["audio,id,start,end,text", *rows]))
    prepare(table, "--held-out-share", 0, "--perturb-speed", 0)
    samples[11 * 16000 :][:800] = 0
    soundfile.write(talk, samples, 16000)
    assert [one.cut_id for one in load_split(tmp_path / "data", "train", on_the_fly_feats=True)[1]] == ["u10"]


def test_a_later_stage_says_that_it_keeps_the_source_and_the_language(prepare, recordings, capsys):
    prepare(recordings)
    prepare(recordings, "--stage", 2)
    assert "keeps the" not in capsys.readouterr().err
    prepare(shutil.copy(recordings, recordings.with_name("other.csv")), "--stage", 2, "--language", "de")
    assert capsys.readouterr().err.count("--stage 2 keeps the") == 2


def test_kaldis_speed_copies_of_a_speaker_are_held_out_together():
    speakers = [f"{prefix}s{number}" for number in range(20) for prefix in ("", "sp0.9-", "sp1.1-")]
    entries = [{"id": name, "speaker": name, "text": "x", "split": None} for name in speakers]
    _, splits = held_out_splits(entries, 0.1)
    assert splits[::3] == splits[1::3] == splits[2::3] and "test" in splits
