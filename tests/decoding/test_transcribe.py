import csv
import json
import os
import re

import numpy as np
import pytest
import soundfile
import torch

from icefall_stable import Transcriber
from icefall_stable.cli.main import main
from icefall_stable.data.sources.source import SourceConfig, read_sources
from icefall_stable.decoding.search.config import Hypothesis
from icefall_stable.decoding.transcribe import ahead, recordings
from icefall_stable.decoding.transcribe.transcript import Passage, Transcript
from icefall_stable.decoding.transcribe.words import Word, timed_words
from icefall_stable.errors import UserError
from icefall_stable.text.normalization import display_width
from icefall_stable.text.vocabulary import train_tokenizer
from tests.support.corpus import tone_audio, write_audio
from tests.support.decoding import some_text
from tests.support.media import write_media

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


def test_a_container(transcriber, tmp_path):
    stereo = np.tile(tone_audio(TEXT, 44100)[:, None], 2)
    target = write_media(tmp_path / "a.m4a", stereo, rate=44100).rename(tmp_path / "-a: 100%.m4a")
    assert transcriber.transcribe(target).text == TEXT
    target.write_bytes(target.read_bytes()[:2000])
    with pytest.raises(UserError, match="cannot be read as audio"):
        transcriber.transcribe(target)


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


def test_a_long_recording_keeps_few_plans_and_gives_memory_back_between_pools(transcriber, monkeypatch):
    released, limits = [], ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in limits})
    monkeypatch.setattr(f"{Transcriber.__module__}.release_freed_memory", lambda: released.append(1))
    monkeypatch.setattr(recordings, "POOL_SECONDS", 5)
    transcriber.transcribe(tone_audio(TEXT))
    assert not released and [os.environ[name] for name in limits] == ["64", "64"]
    transcriber.transcribe(np.concatenate([tone_audio(TEXT), np.zeros(16000, np.float32)] * 12))
    assert released


def test_a_long_recording_keeps_its_words_and_their_times(transcriber, tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "POOL_SECONDS", 20)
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


def test_files_that_other_processes_read_ahead_give_the_same_results(transcriber, tmp_path, monkeypatch):
    for number in range(5):
        write_audio(tmp_path / f"{number}.wav", some_text(np.random.default_rng(number), 3))
    speech = np.concatenate([tone_audio(TEXT), np.zeros(32000, np.float32)] * 6)
    soundfile.write(tmp_path / "2-long.flac", np.tile(speech, 2), 16000)
    soundfile.write(tmp_path / "2-stereo.flac", np.stack([speech, 0 * speech], axis=1), 16000)
    soundfile.write(tmp_path / "3-nan.wav", np.full(8000, np.nan), 16000, "FLOAT")
    (tmp_path / "3-cut.wav").write_bytes((tmp_path / "0.wav").read_bytes()[:30000])
    (tmp_path / "3-text.wav").write_text("not audio")
    paths, read_here, speech_of = [tmp_path, tmp_path / "missing.wav"], [], recordings.Source.speech
    wanted = list(transcriber.transcribe_files(paths, "each"))
    monkeypatch.setattr(Transcriber, "_is_on_gpu", True)
    monkeypatch.setattr(ahead, "_TASK_FILES", 2)
    monkeypatch.setattr(ahead, "_LONGEST_SECONDS", 30)
    monkeypatch.setattr(recordings.Source, "speech", lambda one, *a: read_here.append(one.path) or speech_of(one, *a))
    assert list(transcriber.transcribe_files(paths, "each")) == wanted and len(wanted) == 12
    assert " ".join(map(os.path.basename, read_here)) == "2-long.flac 3-nan.wav 3-text.wav missing.wav"
    assert [one.text for one in transcriber.transcribe([tone_audio(TEXT)] * 3)] == [TEXT] * 3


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


def test_a_linked_folder_is_read_once(run, tmp_path):
    write_audio(tmp_path / "talks" / "a.wav", TEXT)
    (tmp_path / "talks" / "more").symlink_to(write_audio(tmp_path / "other" / "b.wav", TEXT).parent)
    for link, target in [("talks/twice", "other"), ("talks/up", "."), ("other/back", "talks")]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert run(tmp_path / "talks")[1] == f"{tmp_path}/talks/a.wav\t{TEXT}\n{tmp_path}/talks/more/b.wav\t{TEXT}\n"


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
    assert sorted(out.rglob("[!.]*.*")) == [out / "x/a.srt", out / "y/a.srt"]
    assert status == 1
    assert "written for another recording" in err
    (truth := audio / "y/a.txt").write_text("the true transcript")
    assert run("--out-dir", audio / "y", audio / "y")[0] == 1
    assert truth.read_text() == "the true transcript"


def test_out_dir_replaces_its_own_output_and_nothing_that_a_person_typed(run, tmp_path):
    audio, text = write_audio(tmp_path / "a.wav", "SIX TWO"), tmp_path / "out/a.txt"
    assert run("--out-dir", text.parent, audio)[0] == run("--out-dir", text.parent, write_audio(audio, TEXT))[0] == 0
    assert text.read_text() == f"{TEXT}\n"
    text.write_text("ONE")
    status, _, err = run("--out-dir", text.parent, audio)
    assert (status, text.read_text()) == (1, "ONE") and "has changed since" in err
    status, _, err = run("--out-dir", text.parent, audio, "--hotwords", text, "--overwrite", "true")
    assert (status, text.read_text()) == (1, "ONE") and "is an input" in err
    assert run("--out-dir", text.parent, audio, "--overwrite", "true")[0] == 0 and text.read_text() == f"{TEXT}\n"


def test_a_table_survives_a_mistyped_command(run, tmp_path):
    audio, theirs, ours = write_audio(tmp_path / "a.wav", TEXT), tmp_path / "theirs.csv", tmp_path / "ours.csv"
    theirs.write_text("audio,text\na.wav,typed\n")
    assert run(audio, "--table", ours)[0] == 0
    before = theirs.read_text(), ours.read_text()
    for path, table in [(audio, theirs), (tmp_path / "typo.wav", theirs), (tmp_path / "typo.wav", ours)]:
        assert run(path, "--table", table)[0] == 2
    assert (theirs.read_text(), ours.read_text()) == before


def test_tracks_and_a_late_start(run, tmp_path):
    tracks = {2: tone_audio(TEXT)}, {4: tone_audio("SIX TWO")}
    video = write_media(tmp_path / "a.mkv", *tracks, codec="flac", picture=6)
    status, out, err = run("--json", video)
    assert (status, json.loads(out)["text"]) == (0, f"{TEXT} SIX TWO") and "2 audio tracks are mixed" in err
    assert 2 <= json.loads(out)["words"][0]["start"] < 2.4
    assert run("--track", 1, video)[:2] == (0, "SIX TWO\n")
    assert run("--track", 1, "--table", table := tmp_path / "a.csv", video)[0] == 0
    assert [row["track"] for row in csv.DictReader(table.read_text().splitlines())] == ["1"]


def test_a_file_that_lost_its_end_gives_its_start_and_an_error(run, tmp_path):
    path = write_audio(tmp_path / "a.wav", f"{TEXT} SIX TWO")
    path.write_bytes(path.read_bytes()[: 44 + 2 * len(tone_audio(TEXT))])
    status, out, err = run(path)
    assert (status, out) == (1, f"{TEXT}\n") and "cut short: only its first 1.30 s" in err
    assert "cut short" in json.loads(run("--json", path)[1])["damage"]


def test_an_experiment_folder_serves_as_a_checkpoint(tone_checkpoint):
    assert Transcriber(tone_checkpoint.parent, decoding_method="beam_search").transcribe(tone_audio(TEXT)).text == TEXT


@pytest.mark.parametrize("level", [0, 1e-3])
def test_quiet_around_short_sentences_is_not_decoded(transcriber, level):
    quiet = np.random.default_rng(1).normal(0, level, 3 * 16000)
    result = transcriber.transcribe(np.concatenate([quiet, tone_audio(TEXT), quiet, tone_audio("SIX TWO")]))
    assert [segment.text for segment in result.segments] == [TEXT, "SIX TWO"]
    assert 5.3 < result.silence <= 6.05


def test_a_list_holds_clips_and_not_channels(transcriber, tmp_path):
    first, second = tone_audio(TEXT), tone_audio("SIX TWO FOUR")
    for clips in ([first, second], (torch.tensor(first), write_audio(tmp_path / "b.wav", "SIX TWO FOUR"))):
        assert [result.text for result in transcriber.transcribe(clips)] == [TEXT, "SIX TWO FOUR"]
    assert transcriber.transcribe([]) == []
    assert transcriber.transcribe(first.tolist()).text == TEXT
    assert transcriber.transcribe(np.stack([first, second]), channel=1).text == "SIX TWO FOUR"
    with pytest.raises(UserError, match="no channel 1"):
        transcriber.transcribe(first, channel=1)


def test_channels(run, tmp_path):
    soundfile.write(call := tmp_path / "call.wav", np.stack([tone_audio(TEXT), tone_audio("SIX TWO FOUR")], 1), 16000)
    assert run("--channel", "1", call)[:2] == (0, "SIX TWO FOUR\n")
    assert run("--channel", "each", call)[:2] == (0, f"0\t{TEXT}\n1\tSIX TWO FOUR\n")
    assert [line[:7] for line in run("--channel", "each", "--ctm", call)[1].splitlines()[2:4]] == ["call 1 ", "call 2 "]
    assert json.loads(run("--channel", "1", "--json", call)[1])["channel"] == 1
    assert run("--channel", "each", "--out-dir", tmp_path / "out", call)[0] == 0
    assert (tmp_path / "out" / "call.channel-1.txt").read_text() == "SIX TWO FOUR\n"
    status, _, err = run("--channel", "2", call)
    assert status == 1 and "has 2 channel(s)" in err
    assert run("--channel", "left", call)[0] == run("--channel", "each", "--srt", call)[0] == 2


def test_a_name_near_the_limit_stops_no_other_file(run, tmp_path):
    long, too_long = "a" * 241, "b" * 251
    for stem in (long, too_long, "c"):
        write_audio(tmp_path / "in" / f"{stem}.wav", TEXT)
    status, _, err = run("--json", "--out-dir", tmp_path / "out", tmp_path / "in")
    assert sorted(path.stem for path in (tmp_path / "out").glob("[!.]*")) == [long, "c"]
    assert status == 1 and f"{too_long}.json cannot be written" in err


def test_the_table_of_segments_is_one_that_prepare_reads(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=in").mkdir()
    soundfile.write("=in/a.wav", np.concatenate([tone_audio(TEXT), np.zeros(32000), tone_audio("SIX TWO")]), 16000)
    assert run("--table", "table.csv", "=in")[:2] == (0, "")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(row["audio"], row["labelled_by"]) for row in rows] == [("./=in/a.wav", "model")] * 2
    assert all(0.3 < float(row["confidence"]) <= 1 for row in rows)
    first, second = read_sources(tmp_path / "table.csv", SourceConfig(), tmp_path)
    assert (first.text, second.text) == (TEXT, "SIX TWO")
    assert (first.start, first.duration, second.start) == pytest.approx((0, 1.3, 3.3), abs=0.02)
    assert run("--table", "=in/a.wav", "=in")[0] == 2


def test_webvtt_ctm_and_textgrid():
    words = (Word("R&D", 0.5, 0.8, 0.5), Word("A", 0.8, 0.8, 1), Word('"B"', 0.8, 1.1, 1))
    transcript = Transcript("my talk.wav", 2.0, 0, words, (Passage(0.2, 2.0, "R&D", 1),))
    assert transcript.to_vtt() == 'WEBVTT\n\n00:00:00.500 --> 00:00:01.100\nR&amp;D A "B"\n\n'
    assert transcript.to_ctm().splitlines()[0] == "my_talk 1 0.50 0.30 R&D 0.5000"
    intervals = re.findall(r"xmin = (.*)\s+xmax = (.*)\s+text = (.*)", transcript.to_textgrid())
    assert [" ".join(interval) for interval in intervals] == [
        *('0.0 0.2 ""', '0.2 2.0 "R&D"'),
        *('0.0 0.5 ""', '0.5 0.8 "R&D"', '0.8 1.1 "A ""B"""', '1.1 2.0 ""'),
    ]


@pytest.mark.parametrize("text", ["今天天气很好我们去公园散步", "今日はGPUで天気を調べる", "วันนี้อากาศดีมาก"])
@pytest.mark.parametrize("token_type", ["char", "bpe"])
def test_subtitles_keep_their_limits_without_spaces(text, token_type):
    tokenizer = train_tokenizer([text * 2] * 3, token_type, 24)
    tokens = tokenizer.encode(text * 12)
    found = Hypothesis(tokens, list(range(0, 3 * len(tokens), 3)), [0.0] * len(tokens))
    transcript = Transcript(None, 60, 0, tuple(timed_words(found, tokenizer, 0, 60, 0.04)))
    cues = [cue.splitlines()[1:] for cue in transcript.to_srt().strip().split("\n\n")]
    assert transcript.text == "".join(line for _, *lines in cues for line in lines) == text * 12
    for times, *lines in cues:
        start, end = (float(time[-6:].replace(",", ".")) for time in times.split(" --> "))
        assert 0 < end - start <= 6 and len(lines) <= 2 and max(map(display_width, lines)) <= 42


def test_pieces_join_into_timed_words():
    class Pieces:
        is_published = False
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
        f"1\n00:59:59,000 --> 01:00:01,750\n{line}\nWORDS WORDS WORDS WORDS\n\n"
        "2\n01:00:01,750 --> 01:00:03,000\nWORDS WORDS WORDS WORDS WORDS\n\n"
        "3\n01:01:40,000 --> 01:01:40,300\nLATER\n\n"
    )


@pytest.mark.parametrize(
    "cues",
    [
        ["Go on, he said, and sat down.", "We did, in the end, go on with it."],
        ["So. If it is as you say it is,", "then we go on to the end of it."],
        ["It is all one to me if we", "go on with it."],
    ],
)
def test_subtitles_end_with_a_sentence_or_a_clause_and_leave_no_word_alone(cues):
    words = [Word(text, n * 0.55, n * 0.55 + 0.4, 1) for n, text in enumerate(" ".join(cues).split())]
    assert Transcript(None, 60, 0, tuple(words)).to_srt().splitlines()[2::4] == cues
