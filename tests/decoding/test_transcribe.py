import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch

from icefall_stable import Transcriber
from icefall_stable.cli.main import main
from icefall_stable.decoding.search.config import Hypothesis
from icefall_stable.decoding.transcribe import transcriber as transcriber_module
from icefall_stable.decoding.transcribe.transcript import Transcript, Word, timed_words
from icefall_stable.errors import UserError
from tests.data.corpus import tone_audio, write_audio
from tests.decoding.helpers import some_text

TEXT = "ONE FIVE THREE"


@pytest.fixture(scope="module")
def transcriber(tone_checkpoint):
    return Transcriber(tone_checkpoint)


@pytest.fixture
def run(tone_checkpoint, capsys):
    def run(*arguments):
        status = main(["transcribe", "--checkpoint", str(tone_checkpoint), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 16000, 1, "FLOAT"),
        ("a.WAV", 44100, 2, "PCM_24"),
        ("a.flac", 48000, 6, None),
        ("a.aiff", 22050, 2, None),
        ("a.ogg", 32000, 1, None),
        ("a.mp3", 44100, 2, None),
    ],
)
def test_any_format_rate_and_channel_count(transcriber, tmp_path, name, rate, channels, subtype):
    soundfile.write(tmp_path / name, np.tile(tone_audio(TEXT, rate)[:, None], channels), rate, subtype)
    assert transcriber.transcribe(tmp_path / name).text == TEXT


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_other_containers_go_through_ffmpeg(transcriber, tmp_path):
    source, target = write_audio(tmp_path / "a.wav", TEXT, 44100), tmp_path / "-a: 100%.m4a"
    subprocess.run(["ffmpeg", "-loglevel", "error", "-i", source, "-ac", "2", f"file:{target}"], check=True)
    assert transcriber.transcribe(target).text == TEXT
    target.write_bytes(target.read_bytes()[:2000])
    with pytest.raises(UserError, match="cannot be read as audio"):
        transcriber.transcribe(target)


def test_without_ffmpeg_such_a_file_is_reported(transcriber, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "memo.m4a").write_bytes(b"\0" * 100)
    (failure,) = transcriber.transcribe_files(tmp_path)
    assert "memo.m4a needs ffmpeg" in failure.error


def test_arrays(transcriber):
    samples, stereo = tone_audio(TEXT), np.tile(tone_audio(TEXT, 48000), (2, 1))
    for arguments in [
        (samples,),
        ((samples * 32767).astype(np.int16),),
        (torch.tensor(stereo), 48000),
        (stereo.T, 48000),
    ]:
        assert transcriber.transcribe(*arguments).text == TEXT
    with pytest.raises(UserError, match="must be in Hz"):
        transcriber.transcribe(samples, 16)
    with pytest.raises(UserError, match="not a number"):
        transcriber.transcribe(np.append(samples, np.nan))


@pytest.mark.parametrize(("seconds", "level"), [(0, 0), (0.003, 0.1), (0.05, 0.1), (3, 0), (3, 0.1), (70, 0.01)])
def test_nothing_is_heard_in_silence_noise_or_a_click(transcriber, seconds, level):
    result = transcriber.transcribe(np.random.default_rng(0).normal(0, level, round(16000 * seconds)))
    assert (result.text, result.to_srt()) == ("", "")
    assert result.duration == pytest.approx(seconds, abs=0.01)
    assert seconds < 1 or result.silence == seconds


def test_a_long_recording_keeps_its_words_and_their_times(transcriber, tmp_path, monkeypatch):
    monkeypatch.setattr(transcriber_module, "_POOL_SECONDS", 20)
    generator, clips, words, starts = np.random.default_rng(0), [], [], []
    for number in range(40):
        text = some_text(generator, 4)
        words += text.split()
        starts += [sum(map(len, clips)) / 16000 + 0.1 + 0.4 * place for place in range(4)]
        clips += [tone_audio(text, seed=number), generator.normal(0, 1e-3, 320000 if number == 9 else 8000)]
    soundfile.write(long := tmp_path / "long.flac", np.concatenate(clips), 16000)
    short = write_audio(tmp_path / "short.wav", TEXT)
    before, result, after = transcriber.transcribe_files([short, long, short])
    assert (before.text, result.text.split(), after.text) == (TEXT, words, TEXT)
    assert [word.start for word in result.words] == pytest.approx(starts, abs=0.12)
    assert 19 < result.silence < 21


def test_bad_files_are_reported_and_the_rest_transcribed(run, tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "bare").mkdir()
    soundfile.write(tmp_path / "nan.wav", np.full(8000, np.nan), 16000, "FLOAT")
    write_audio(tmp_path / "first.wav", TEXT)
    write_audio(tmp_path / "last.wav", "SIX TWO")
    bad = ["missing.wav", "empty.wav", "text.wav", "nan.wav", "x" * 300]
    status, out, err = run(*(tmp_path / name for name in ["first.wav", *bad, "last.wav"]))
    assert (status, out.splitlines()) == (1, [TEXT, *[""] * len(bad), "SIX TWO"])
    assert all(name in err for name in bad)
    assert "5 of 7 files" in err
    status, out, _ = run("--json", tmp_path / "bare")
    assert status == 1
    assert "holds no audio files" in json.loads(out)["error"]


def test_a_cut_wav_is_transcribed_with_a_warning(run, tmp_path):
    path = write_audio(tmp_path / "a.wav", TEXT)
    path.write_bytes(path.read_bytes()[: -2 * 6400])
    status, out, err = run(path)
    assert (status, out) == (0, "ONE FIVE\n")
    assert "only its first 0.90 s are there" in err


@pytest.mark.parametrize("flags", [[], ["--srt"], ["--json"], ["--out-dir", "out"]], ids=str)
def test_audio_that_is_not_decoded_is_mentioned(run, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    speech, quiet = tone_audio(TEXT), np.random.default_rng(0).normal(0, 1e-3, 15 * 16000)
    for samples, notice in [
        (quiet[:32000], "a.wav: all 2.0 s are silence"),
        (np.concatenate([speech, quiet, speech]), "of 17.6 s were taken for silence"),
        (quiet[:0], "a.wav: its 0.00 s are too short"),
        (speech, ""),
    ]:
        soundfile.write("a.wav", samples, 16000)
        status, out, err = run(*flags, "a.wav")
        assert status == 0 and "decode" not in out
        assert notice in err and len(err.splitlines()) == bool(notice)


def test_a_linked_folder_is_not_left_out_silently(run, tmp_path):
    write_audio(tmp_path / "talks" / "a.wav", TEXT)
    (tmp_path / "talks" / "more").symlink_to(write_audio(tmp_path / "other" / "b.wav", TEXT).parent)
    _, out, err = run(tmp_path / "talks")
    assert len(out.splitlines()) == 1 and "more is a link to a folder" in err


def test_folders_give_names_that_stay_on_one_line(run, tmp_path):
    names = ["a b/größe.flac", "line\nbreak\t.wav", os.fsdecode(b"z\xff.wav")]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_audio(tmp_path / "plain.wav", TEXT).rename(tmp_path / name)
    (tmp_path / "._a.wav").write_text("macOS leaves these")
    (tmp_path / "notes.txt").touch()
    status, out, _ = run(tmp_path)
    shown = ["a b/größe.flac", "line\\u000abreak\\u0009.wav", "z\\udcff.wav"]
    assert (status, out.splitlines()) == (0, [f"{tmp_path}/{name}\t{TEXT}" for name in shown])
    paths = [json.loads(line)["path"] for line in run("--json", tmp_path)[1].splitlines()]
    assert paths == [str(tmp_path / name) for name in names]


def test_json_and_srt(run, tmp_path):
    path = write_audio(tmp_path / "a.wav", TEXT)
    result = json.loads(run("--json", "--method", "modified_beam_search", path)[1])
    assert (result["text"], result["duration"]) == (TEXT, 1.3)
    assert [word["word"] for word in result["words"]] == TEXT.split()
    assert all(word["start"] < word["end"] <= 1.3 and 0.3 < word["confidence"] <= 1 for word in result["words"])
    number, times, text, *_ = run("--srt", path)[1].splitlines()
    assert (number, times[:9], text) == ("1", "00:00:00,", TEXT)
    assert run("--srt", path, path)[0] == 2


def test_out_dir_mirrors_folders_and_replaces_nothing_of_the_users(run, tmp_path):
    audio, out = tmp_path / "audio", tmp_path / "out"
    for name in ("x/a.flac", "x/a.wav", "y/a.wav"):
        write_audio(audio / name, TEXT)
    status, _, err = run("--srt", "--out-dir", out, audio)
    assert sorted(out.rglob("*.*")) == [out / "x/a.srt", out / "y/a.srt"]
    assert status == 1
    assert "written for another recording" in err
    (truth := audio / "y/a.txt").write_text("the true transcript")
    assert run("--out-dir", audio / "y", audio / "y")[0] == 1
    assert truth.read_text() == "the true transcript"


def test_an_experiment_folder_serves_as_a_checkpoint(tone_checkpoint):
    assert Transcriber(tone_checkpoint.parent, decoding_method="beam_search").transcribe(tone_audio(TEXT)).text == TEXT


def test_pieces_join_into_timed_words():
    class Pieces:
        piece = staticmethod(["<blk>", "▁", "AN", "▁TH", "E"].__getitem__)

        def decode(self, tokens):
            return "".join(map(self.piece, tokens)).replace("▁", " ")

    found = Hypothesis([4, 3, 4, 1, 2, 1], [0, 2, 3, 50, 50, 120], np.log([0.9, 0.5, 0.5, 1, 0.8, 1]).tolist())
    assert list(timed_words(found, Pieces(), 10.0, 12.2, 0.04)) == [
        Word("E", 10.0, 10.08, 0.9),
        Word("THE", 10.08, 10.42, 0.25),
        Word("AN", 12.0, 12.16, 0.8),
    ]


def test_subtitles_break_at_pauses_and_stay_short():
    words = [Word("WORDS", 3599 + n / 4, 3599.25 + n / 4, 1) for n in range(16)] + [Word("LATER", 3700, 3700.3, 1)]
    line = " ".join(["WORDS"] * 7)
    assert Transcript(None, 4000, 0, tuple(words)).to_srt() == (
        f"1\n00:59:59,000 --> 01:00:02,500\n{line}\n{line}\n\n"
        "2\n01:00:02,500 --> 01:00:03,000\nWORDS WORDS\n\n"
        "3\n01:01:40,000 --> 01:01:40,300\nLATER\n\n"
    )
