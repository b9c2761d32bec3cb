import csv
import itertools
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from icefall_stable.checkpoint.trained import open_model
from icefall_stable.cli.main import run_command
from icefall_stable.data.audio import read_audio
from icefall_stable.data.sources.source import SourceConfig, read_sources
from icefall_stable.decoding.align import viterbi
from icefall_stable.decoding.align.aligner import AlignConfig, Aligner, CutConfig
from icefall_stable.decoding.align.anchors import Anchors
from icefall_stable.decoding.align.lattice import Listener
from icefall_stable.decoding.align.script import Script, ScriptWord, spell
from icefall_stable.decoding.scorers.spelling import Speller
from icefall_stable.decoding.transcribe.words import text_of
from icefall_stable.model.topology import CTC, topology_named
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.normalization import normalize_text
from icefall_stable.text.transcripts import Line, read_transcript
from icefall_stable.text.vocabulary import train_tokenizer
from tests.decoding.test_spelling import character_speller
from tests.model.toy_family import ToyConfig
from tests.support.corpus import tone_audio
from tests.support.decoding import some_text
from tests.support.media import write_media

SENTENCES = [some_text(np.random.default_rng(seed), 6) for seed in range(60)]
SECONDS = 3.1  # of a sentence with the pause after it


def record(path, sentences, pause=0.6):
    path.parent.mkdir(parents=True, exist_ok=True)
    quiet = np.random.default_rng(0).normal(0, 1e-3, round(pause * 16000))
    clips = [part for seed, text in enumerate(sentences) for part in (tone_audio(text, seed=seed), quiet)]
    soundfile.write(path, np.concatenate(clips), 16000)
    return path


def write(path, lines):
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.fixture(scope="module")
def aligner(tone_checkpoint):
    return Aligner(tone_checkpoint)


@pytest.fixture
def run(tone_checkpoint, capsys):
    def run(*arguments):
        status = run_command("align", ["--checkpoint", str(tone_checkpoint), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_a_published_model_hears_sentences_together_and_they_are_parted_again(tone_checkpoint, aligner, tmp_path):
    said = [SENTENCES[number] for number in (0, 1, 6, 2, 4, 7, 3, 5)]
    lines = [said[0], said[1].replace("FIVE FOUR", "FIVE TWO FOUR"), *said[2:4], *said[5:]]
    files = record(tmp_path / "a.wav", said), write(tmp_path / "a.txt", lines)
    trained, lengths = open_model(tone_checkpoint), []
    trained.tokenizer.is_published = True
    trained.model.encoder.register_forward_pre_hook(lambda _, inputs: lengths.extend(inputs[1].tolist()))
    together, apart = Aligner(trained).align(*files), aligner.align(*files)
    assert len(lengths) == 2 and [row.text for row in together.transcript.segments] == lines
    assert [(part.kind, part.heard) for part in together.left_out] == [("not-in-transcript", said[4])]
    for row, alone in zip(together.transcript.segments, apart.transcript.segments, strict=True):
        assert (row.start, row.end) == pytest.approx((alone.start, alone.end), abs=0.25)
        assert (row.score < 0.9) == (row.text == lines[1])


def test_what_was_not_spoken_or_not_written_is_reported(aligner, tmp_path):
    lines = [*SENTENCES[1:4], *SENTENCES[5:7], SENTENCES[20], *SENTENCES[7:10], SENTENCES[21]]
    alignment = aligner.align(record(tmp_path / "a.wav", SENTENCES[:10]), write(tmp_path / "a.txt", lines))
    kept = [1, 2, 3, 5, 6, 7, 8, 9]
    assert [row.text for row in alignment.transcript.segments] == [SENTENCES[number] for number in kept]
    for number, row in zip(kept, alignment.transcript.segments, strict=True):
        assert -0.4 < row.start - number * SECONDS < 0.1 and 2.4 < row.end - number * SECONDS < 3.15 and row.score > 0.9
    starts = [number * SECONDS + 0.1 + 0.4 * place for number in kept for place in range(6)]
    assert [word.start for word in alignment.transcript.words] == pytest.approx(starts, abs=0.15)
    assert [(part.kind, part.line, part.text, part.heard) for part in alignment.left_out] == [
        ("not-in-transcript", None, "", SENTENCES[0]),
        ("not-in-transcript", None, "", SENTENCES[4]),
        ("not-spoken", 6, SENTENCES[20], ""),
        ("not-spoken", 10, SENTENCES[21], ""),
    ]


def test_a_model_with_only_a_ctc_head_aligns_too(tone_checkpoint, tmp_path, monkeypatch):
    trained = open_model(tone_checkpoint)
    trained.model.topology = CTC
    del trained.model.decoder, trained.model.joiner
    lines = [SENTENCES[1], SENTENCES[20], *SENTENCES[2:6]]
    alignment = Aligner(trained).align(record(tmp_path / "a.wav", SENTENCES[:6]), write(tmp_path / "a.txt", lines))
    assert [row.text for row in alignment.transcript.segments] == SENTENCES[1:6]
    assert [part.kind for part in alignment.left_out] == ["not-in-transcript", "not-spoken"]


def test_chapters_that_were_not_read_are_passed_over(aligner, tmp_path):
    chapters = [some_text(np.random.default_rng(100 + seed), 6) for seed in range(300)]
    lines = [*chapters[:150], *SENTENCES[:4], *chapters[150:], *SENTENCES[4:8]]
    alignment = aligner.align(record(tmp_path / "a.wav", SENTENCES[:8]), write(tmp_path / "a.txt", lines))
    assert [row.text for row in alignment.transcript.segments] == SENTENCES[:8]
    assert [(part.line, len(part.text.split())) for part in alignment.left_out] == [(1, 900), (155, 900)]


def test_one_word_too_many_lowers_the_score(aligner, tmp_path):
    spoken = ["ONE TWO THREE FOUR FIVE SIX", "SIX FIVE FOUR THREE TWO ONE"]
    lines = [spoken[0], spoken[1].replace("FOUR", "FOUR ONE")]
    result = aligner.align(record(tmp_path / "a.wav", spoken, pause=2), write(tmp_path / "a.txt", lines))
    right, wrong = result.transcript.segments
    assert (right.text, wrong.text) == tuple(lines) and wrong.score < 0.6 < 0.9 < right.score


def test_speech_without_pauses_gives_utterances_within_the_limit(tone_checkpoint, tmp_path):
    text = some_text(np.random.default_rng(0), 40)
    aligner = Aligner(tone_checkpoint, AlignConfig(segments=CutConfig(max_segment=4)))
    rows = aligner.align(record(tmp_path / "a.wav", [text]), write(tmp_path / "a.txt", [text])).transcript.segments
    assert " ".join(row.text for row in rows) == text
    assert all(row.end - row.start <= 4.001 for row in rows)
    assert all(before.end <= after.start for before, after in itertools.pairwise(rows))


def test_a_folder_becomes_a_table_that_prepare_reads(run, tmp_path):
    talks, out = tmp_path / "talks", tmp_path / "out" / "table.csv"
    for name in ("a.wav", "b/b.flac", "lonely.wav", "other.wav"):
        record(talks / name, ["ONE TWO THREE FOUR FIVE", "SIX FOUR TWO SIX THREE"], pause=2)
    write(talks / "a.txt", ["- One, 2, three four five. [a door closes] Six four two six three!"])
    cues = ["WEBVTT", "", "00:00.000 --> 00:09.000", "one two three four five", "six four two six three"]
    write(talks / "b" / "b.en.vtt", cues)
    write(talks / "other.txt", ["Nothing of the kind was said."])
    status, printed, err = run(talks, "--out", out, "--ctm", tmp_path / "times", "--textgrid", tmp_path / "times")
    assert status == 1 and "4 utterances" in printed
    assert "lonely.wav has no transcript" in err and "other.txt: the model cannot spell" in err
    assert [(row["audio"], row["text"]) for row in rows_of(out)][:2] == [
        ("../talks/a.wav", "One, 2, three four five."),
        ("../talks/a.wav", "Six four two six three!"),
    ]
    read = list(read_sources(out, SourceConfig(), tmp_path))
    assert len(read) == 4 and (talks / "b" / "b.flac").samefile(read[-1].audio)
    assert rows_of(out.with_name("table-left-out.csv")) == []
    assert len((tmp_path / "times" / "b" / "b.ctm").read_text().splitlines()) == 10
    assert 'text = "three!"' in (tmp_path / "times" / "a.TextGrid").read_text()


def test_an_interrupted_folder_keeps_its_rows_and_an_older_table(run, tmp_path, monkeypatch):
    for name in "ab":
        record(tmp_path / "talks" / f"{name}.wav", SENTENCES[:2], pause=2)
        write(tmp_path / "talks" / f"{name}.txt", SENTENCES[:2])
    out, align = write(tmp_path / "table.csv", ["older"]), Aligner.align

    def interrupted(self, audio, *arguments, **options):
        if audio.stem == "b":
            raise KeyboardInterrupt
        return align(self, audio, *arguments, **options)

    monkeypatch.setattr(Aligner, "align", interrupted)
    assert run(tmp_path / "talks", "--out", out, "--overwrite", "true")[0] == 130
    assert out.read_text() == "older"
    assert [row["text"] for row in rows_of(tmp_path / "table-unfinished.csv")] == SENTENCES[:2]


def test_rows_are_kept_when_the_job_is_killed(run, tmp_path, monkeypatch):
    for name in "ab":
        write(record(tmp_path / f"in/{name}.wav", SENTENCES[:2]).with_suffix(".txt"), SENTENCES[:2])
    align = Aligner.align

    def killed(self, audio, *arguments, **keywords):
        return signal.raise_signal(signal.SIGTERM) if audio.stem == "b" else align(self, audio, *arguments, **keywords)

    monkeypatch.setattr(Aligner, "align", killed)
    (earlier := tmp_path / "table-unfinished.csv").write_text("earlier")
    assert run(tmp_path / "in", "--out", tmp_path / "table.csv")[0] == 143
    assert " ".join(row["text"] for row in rows_of(tmp_path / "table-unfinished-2.csv")) == " ".join(SENTENCES[:2])
    assert earlier.read_text() == "earlier" and not list(tmp_path.glob(".partial*"))


def test_no_file_of_the_users_is_replaced(run, tone_checkpoint, tmp_path):
    audio, text = record(tmp_path / "a.wav", SENTENCES[:2]), write(tmp_path / "a.txt", SENTENCES[:2])
    model = shutil.copy(tone_checkpoint, tmp_path / "model")
    assert "is an input" in run(audio, text, "--checkpoint", model, "--out", model, "--overwrite", "true")[2]
    for name in ("table.csv", "table-left-out.csv", "a.TextGrid"):
        theirs = write(tmp_path / name, ["theirs"])
        assert run(audio, text, "--out", tmp_path / "table.csv", "--textgrid", tmp_path)[0] == 2
        assert theirs.read_text() == "theirs"
        theirs.unlink()


def test_rows_of_a_video_with_late_and_broken_sound_hold_their_own_speech(run, tmp_path):
    first, second = (read_audio(record(tmp_path / "a.wav", part)) for part in (SENTENCES[:2], SENTENCES[2:4]))
    video = write_media(tmp_path / "a.mkv", {4: first, 14: second}, codec="flac", picture=21)
    assert run(video, write(tmp_path / "a.txt", SENTENCES[:4]), "--out", tmp_path / "table.csv")[0] == 0
    starts = [float(row["start"]) for row in rows_of(tmp_path / "table.csv")]
    assert starts == pytest.approx([4, 4 + SECONDS, 14, 14 + SECONDS], abs=0.4)


def test_a_full_temporary_folder_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    audio, text = record(tmp_path / "a.wav", SENTENCES[:2]), write(tmp_path / "a.txt", SENTENCES[:2])
    status, _, err = run(audio, text, "--out", tmp_path / "table.csv")
    assert status == 2 and "set TMPDIR" in err and "table.csv" not in err


def test_subtitles_can_be_cut_at_their_own_times_without_a_model(tmp_path):
    cues = ["0:01,000 --> 0:02,000\nOne,", "0:02,100 --> 0:03,500\ntwo.", "0:01,000 --> 0:04,000\nAgain"]
    cues.append("0:00:05:250 --> 0:00:06,000\nThree")
    write(tmp_path / "a.srt", [f"{number}\n{cue}\n" for number, cue in enumerate(cues)])
    arguments = ["--cue-times", str(record(tmp_path / "a.wav", SENTENCES)), "--out", str(tmp_path / "table.csv")]
    assert run_command("align", arguments) == 0
    assert (tmp_path / "table.csv").read_text().split("\n")[1:3] == [
        'a.wav,1.00,3.50,"One, two.",',
        "a.wav,5.25,6.00,Three,",
    ]
    assert [(row["kind"], row["line"]) for row in rows_of(tmp_path / "table-left-out.csv")] == [("bad-times", "11")]
    assert run_command("align", [*arguments, "--exp-dir", str(tmp_path)]) == 2  # its model would not be used
    write(tmp_path / "a.txt", ["One, two."])
    assert run_command("align", arguments) == 2


def test_mistakes_get_a_message_and_write_nothing(run, tmp_path):
    audio, out = record(tmp_path / "a.wav", ["ONE TWO ONE TWO ONE TWO"] * 2), tmp_path / "table.csv"
    text = tmp_path / "a.txt"
    for lines, arguments, message in [
        (["FIVE SIX FIVE SIX FIVE SIX"] * 2, [audio, text, "--out", out], "Hardly any of"),
        (["[music]"], [audio, "--out", out], "holds no words"),
        (["ONE"], [text, audio, "--out", out], "a.wav"),
        (["ONE"], [audio, tmp_path / "b.txt", "--out", out], "b.txt does not exist"),
        (["ONE"], [tmp_path, text, "--out", out], "TEXT must be one too"),
        (["ONE"], [audio, text, "--out", text], "which is an input"),
        (["ONE"], [audio, text, "--out", out, "--channel", "1"], "no channel 1"),
    ]:
        write(text, lines)
        status, _, err = run(*arguments)
        assert status == 2 and message in err
        assert sorted(tmp_path.iterdir()) == [text, audio]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Tom & Jerry sind da.\r\n\r\n  1984\r\n"),
        (
            "a.srt",
            "1\n00:00:01,000 --> 00:00:02,000\n{\\an8}<i>Tom & Jerry</i>\n- sind da.\n\n2\n0:0:3,0 --> 0:0:4,0\n1984",
        ),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nTom & Jerry sind da.\n2\n00:00:03,000 --> 00:00:04,000\n1984\n\n"),
        (
            "a.vtt",
            "WEBVTT\nKind: captions\n\nSTYLE\n::cue {color: red}\n\nfirst\n00:01.000 --> 00:02.000 line:0\n<v Ann>Tom "
            "&amp; <00:01.500><c>Jerry</c> sind da.\n\nNOTE not\nspoken\n\nsecond\n00:03.000 --> 00:04.000\n1984\n",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plain_text_and_subtitles_read_alike(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert [line.text for line in read_transcript(tmp_path / name)] == ["Tom & Jerry sind da.", "1984"]


@pytest.mark.parametrize("token_type", ["char", "bpe"])
def test_text_without_spaces_can_be_cut_between_characters(token_type):
    written, spoken = "今天天气很好。「我们」去公园，散步！", "今天天气很好我们去公园散步"
    tokenizer = train_tokenizer([spoken] * 3, token_type, 20)
    script = spell([Line(1, written)], Speller(tokenizer, "zh"))
    assert script.tokens == tokenizer.encode(spoken) and text_of(script.words.values()) == written
    assert len(script.words) >= len(script.tokens) - 1
    for (first, word), stop in zip(script.words.items(), [*list(script.words)[1:], None], strict=True):
        assert tokenizer.decode(script.tokens[first:stop]) == "".join(filter(str.isalpha, word.text))


def test_anchors_find_their_way_through_errors_and_gaps():
    generator = random.Random(0)
    written = [generator.randrange(40) for _ in range(20000)]
    true_places = [*range(2000, 5000), *range(12000, 15000)]
    heard = [written[place] if generator.random() < 0.7 else generator.randrange(40) for place in true_places]
    anchors = Anchors(heard, written)
    for first in range(0, len(heard), 50):
        ranges = anchors.ranges(first, first + 50)
        assert any(low <= true_places[first] and true_places[first + 49] < high for low, high in ranges)


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_the_search_finds_the_best_of_all_paths_for_any_family(rnnt_type, monkeypatch):
    """With gaps priced out, the one run must be the best alignment that enumerating them all finds."""
    torch.manual_seed(0)
    model = Transducer(ToyConfig(9, ctc_head=False), topology_named(rnnt_type)).eval()
    listener = Listener(model)
    ((_, heard),) = listener.hear([model.encoder.front_end(tone_audio("ONE").astype(np.float32))[:14]])
    tokens, step = [3, 5, 4], rnnt_type == "modified"
    log_probs = model.joiner(
        heard.frames[:, None], model.joiner.decoder_proj(model.decoder(torch.tensor([[0, *tokens]]))), False
    )
    log_probs = log_probs.log_softmax(-1).detach().numpy()

    def score(frames):
        blanks = [log_probs[t, sum(f <= t for f in frames), 0] for t in range(7) if not (step and t in frames)]
        return sum(blanks) + sum(log_probs[frame, row, tokens[row]] for row, frame in enumerate(frames))

    best = max((itertools.combinations if step else itertools.combinations_with_replacement)(range(7), 3), key=score)
    monkeypatch.setattr(viterbi, "GAP_EDGE", 1e4)
    search = viterbi.Viterbi(Script(tokens, {0: ScriptWord("word", False, 1)}, {0, 3}), listener)
    search.advance(0, heard, [0, 1, 2, 3], np.ones(8, bool))
    (run,) = search.runs()
    assert tuple(run.emitted.frames) == best
    assert run.misfit == pytest.approx(heard.scores.sum() - score(best), abs=1e-4)


def test_an4_joined_with_a_spoiled_transcript(reference_dir, an4_test, tmp_path):
    from benchmarks.align import join, measure, spoil

    spoken = join([(row["ref"], row["samples"]) for row in an4_test], tmp_path / "long.wav")
    sentences = spoil(spoken, ["RUBOUT K L M FORTY TWO", "M A R G A R E T", "JULY NINTH NINETEEN FIFTY"], 0.1, 5, 0)
    text = write(tmp_path / "long.txt", [sentence.text for sentence in sentences])
    in_place, *_ = measure(Aligner(reference_dir / "epoch-30.pt").align(tmp_path / "long.wav", text), sentences)
    assert float(in_place.rstrip("%")) >= 90


def subtitles(path, *cues):
    path.write_text(
        "WEBVTT\n\n" + "".join(f"0:{n:02}.000 --> 0:{n + 1:02}.000\n{cue}\n\n" for n, cue in enumerate(cues))
    )
    return [line.text for line in read_transcript(path)]


def test_captions_that_scroll_give_each_row_once_and_real_repeats_stay(tmp_path):
    scrolling = " \nhello<00:00.500><c> all</c>", "hello all\n ", "hello all\nand welcome", "and welcome\nto this"
    assert subtitles(tmp_path / "a.vtt", *scrolling) == ["hello all", "and welcome", "to this"]
    assert subtitles(tmp_path / "a.vtt", "No.", "No.", "No.") == ["No."] * 3


def test_the_names_of_speakers_are_not_taken_for_speech(tmp_path):
    meeting = "Anna Smith: Good morning.", "Ben: Note this: no.", "Anna Smith: Yes."
    assert subtitles(tmp_path / "a.vtt", *meeting) == ["Good morning.", "Note this: no.", "Yes."]
    spoken = ["He said: no.", "Why?", "He said: yes.", "Good."]
    assert subtitles(tmp_path / "a.vtt", *spoken) == spoken


@pytest.mark.parametrize(
    ("language", "text"),
    [("en", "Dr. Lee paid $5 million for 10 kg, at 3:00 pm."), ("de", "Am 3. Mai kostet z. B. 1 kg 3,50 €.")],
)
def test_a_line_is_spelled_as_prepare_spells_it(language, text):
    speller = character_speller(label := normalize_text(text, language), language)
    script = spell([Line(1, text)], speller)
    assert speller.tokenizer.decode(script.tokens) == label
    assert " ".join(word.text for word in script.words.values()) == text
