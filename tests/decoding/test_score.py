import itertools
import json
import shutil

import numpy as np
import pytest
import soundfile

from icefall_stable.checkpoint.run_flags import FLAGS_FILE, write_flags_file
from icefall_stable.cli.main import main
from icefall_stable.decoding.decode import plan_decode
from icefall_stable.decoding.scoring.rates import Result, compare_errors, score_results
from icefall_stable.decoding.scoring.transcript_files import read_transcripts
from icefall_stable.errors import UserError
from tests.support.corpus import read_split, write_audio, write_prepared

REFERENCES = {
    "text": "a ONE TWO THREE\nb FOUR FIVE\r\n\nc SIX\n",
    "ids.csv": '\ufeffResults\nID;Speaker;Text\na;x;ONE TWO THREE\n;;\nb;y;"FOUR FIVE"\nc;y;SIX\n',
    "audio.tsv": "audio\ttext\nwav/a.wav\tONE TWO THREE\nwav/b.wav\tFOUR FIVE\nwav/c.wav\tSIX\n",
    "ids.jsonl": '{"id": "a", "ref": "ONE TWO THREE"}\n{"id": "b", "ref": "FOUR FIVE"}\n{"id": "c", "ref": "SIX"}\n',
    "recogs.txt": "a:\tref=['ONE', 'TWO', 'THREE']\na:\thyp=[]\nb:\tref=['FOUR', 'FIVE']\nc:\tref=['SIX']\n",
}
HYPOTHESES = {
    "kaldi": "c\nb FOUR FIVE\na ONE THREE\n",
    "names": "my clips/a.wav\tONE THREE\nmy clips/b.wav\tFOUR FIVE\nmy clips/c.wav\t\n",
    "both sides": "audio,text,prediction\na.wav,ONE TWO THREE,ONE THREE\nb.wav,FOUR FIVE,FOUR FIVE\nc.wav,SIX,\n",
    "nemo": "".join(
        json.dumps({"audio_filepath": f"{name}.wav", "text": "ONE TWO THREE", "pred_text": text}) + "\n"
        for name, text in [("a", "ONE THREE"), ("b", "FOUR FIVE"), ("c", "")]
    ),
    "recogs": "a:\tref=['X']\na:\thyp=['ONE', 'THREE']\nb:\thyp=['FOUR', 'FIVE']\nc:\thyp=[]\n",
    "json": "".join(
        json.dumps({"format_version": 1, "path": f"x/{name}.flac", **more}) + "\n"
        for name, more in [("a", {"text": "ONE THREE"}), ("b", {"text": "FOUR FIVE"}), ("c", {"error": "damaged"})]
    ),
}


@pytest.fixture
def score(tmp_path, capsys):
    def run(*flags, status=0, **files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        assert main(["score", *(str(tmp_path / name) for name in files), *flags]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


@pytest.mark.parametrize(("reference", "hypotheses"), list(itertools.product(REFERENCES, HYPOTHESES)))
def test_every_pair_of_forms_gives_the_same_rates(score, reference, hypotheses):
    (system,) = score("--json", **{reference: REFERENCES[reference], "hyp": HYPOTHESES[hypotheses]})["systems"]
    assert (system["wer"], system["cer"]) == pytest.approx((100 * 2 / 6, 100 * 6 / 22))


def test_speakers_come_from_a_column_or_from_utt2spk(score, tmp_path):
    in_table = score("--json", ref=REFERENCES["ids.csv"], hyp=HYPOTHESES["kaldi"])["systems"][0]["speakers"]
    assert {name: (round(own["wer"]), own["utterances"]) for name, own in in_table.items()} == {
        "x": (33, 1),
        "y": (33, 2),
    }
    (tmp_path / "utt2spk").write_text("a x\nb y\nc y\n")
    assert score("--json", text=REFERENCES["text"], hyp=HYPOTHESES["kaldi"])["systems"][0]["speakers"] == in_table


def test_missing_and_extra_hypotheses_are_counted_and_named(score):
    printed = score(text=REFERENCES["text"], hyp="a ONE TWO THREE\nz ONE\n")
    assert "WER 50.00%" in printed
    assert "lacks 2, whose words count as deletions, such as b" in printed
    assert "1 have no reference and are not scored, such as z" in printed


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"hyp": "x ONE\n"}, "No id in"),
        ({"hyp": "a ONE\na TWO\n"}, "2 transcripts for a"),
        ({"hyp": "x/a.wav\tONE\ny/a.wav\tTWO\n"}, "two transcripts for a"),
        ({"hyp": "\n"}, "no transcripts"),
        ({"hyp": "a|ONE TWO\nb|FOUR\n"}, "no header"),
        ({"hyp.csv": "a,ONE\n"}, "no header"),
        ({"hyp": "id,text\na,ONE, TWO\n"}, "line 2: more cells than columns"),
        ({"hyp": "a:\thyp=['ONE']\nb:\thyp=[exit()]\n"}, "line 2"),
    ],
)
def test_a_file_that_cannot_be_paired_is_refused(score, files, message):
    assert message in score(status=2, text=REFERENCES["text"], **files)


def test_clips_of_one_name_are_paired_by_their_paths(score, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for hyp in ("audio,text\nbob/1.wav,TWO\nann/1.wav,ONE\n", "bob/1.wav\tTWO\nann/1.wav\tONE\n"):
        assert "WER 0.00%" in score(ref="audio,text\nann/1.wav,ONE\nbob/1.wav,TWO\n", hyp=hyp)


def test_a_whole_recording_is_not_scored_against_one_of_its_segments(score):
    ref = "audio,start,end,text\ntalk.wav,0,1,ONE\ntalk.wav,1,2,TWO\n"
    assert "No id in" in score(status=2, ref=ref, hyp="audio,text\ntalk.wav,ONE TWO\n")


def test_sclites_files_and_doubtful_references(score):
    assert "WER 25.00%" in score(ref="A B (s-1)\nC D (s-2)\n", hyp="C D (s-2)\nA (s-1)\n")
    assert "first word is taken for its id" in score(ref="ONE TWO THREE\n", hyp="ONE TWO SIX\n")
    assert "no words to score against" in score(status=2, ref="u1\nu2\n", hyp="u1\nu2\n")
    assert "A model wrote 1 of the references" in score(ref="audio,text,labelled_by\na.wav,ONE,model\n", hyp="a ONE\n")


def rate(score, *flags, **files):
    system = score("--json", *flags, **files)["systems"][0]
    return round(system["wer"] * system["words"] / 100), system["words"]


def test_a_difference_of_style_is_no_error_unless_that_is_asked_for(score):
    files = {"text": "a One, it's well-known.\n", "hyp": "a ONE IT'S WELL KNOWN\n"}
    assert rate(score, **files) == rate(score, "--language", "en", **files) == (0, 4)
    assert "neither counts" in score(**files) and rate(score, "--language", "none", **files) == (4, 3)
    assert rate(score, text="a One, two.\n", hyp="a One two.\n") == (1, 2)
    assert rate(score, text="a It's 5%.\n", hyp="a its 5\n") == (2, 2)


def test_no_guess_and_nothing_unspoken_is_in_a_reference(score):
    ref = "a Agent: The zip code 90210 is (sighs) right.\nb So [inaudible] at 3/4, then\nc 你好\n"
    hyp = "a THE ZIP CODE NINE OH TWO ONE OH IS WRONG\nb SO WE MET AT THREE QUARTERS THEN [music]\nc 你好\n"
    assert rate(score, "--language", "en", ref=ref, hyp=hyp) == (1, 9)
    assert score("--json", "--language", "en", ref=ref, hyp=hyp)["systems"][0]["partly_scored"] == ["a", "b"]
    assert rate(score, ref="a zip code 90210\n", hyp="a zip code 90211\n") == (1, 3)
    assert "CER 20.00%" in score("--language", "zh", ref="a 我有3个苹果\n", hyp="a 我有三个苹蕉\n")


@pytest.mark.parametrize("column", ["predicted_text", "Hypothesis", "asr_output", "model prediction"])
def test_one_table_with_both_sides(score, tmp_path, capsys, column):
    (both := tmp_path / "both.csv").write_text(f"audio,text,{column}\na.wav,ONE TWO,ONE SIX\n")
    assert main(["score", str(both), str(both)]) == 0 and "WER 50.00%" in capsys.readouterr().out


@pytest.mark.parametrize(
    "table", ["id,text,whisper\na,ONE TWO,ONE SIX\n", '{"id": "a", "text": "ONE TWO", "whisper": "ONE"}']
)
def test_references_are_never_taken_for_hypotheses(score, tmp_path, capsys, table):
    assert "Rename 'whisper' to hyp" in score(status=2, ref="a ONE TWO\n", hyp=table)
    assert main(["score", *[str(tmp_path / "hyp")] * 2]) == 2 and "'whisper'" in capsys.readouterr().err
    assert rate(score, ref="a ONE TWO\n", hyp="id,text,system\na,ONE TWO,new\n") == (0, 2)


CTM = ";; a call\nc 1 3.0 0.4 SIX 0.9\nc 1 0.1 0.4 ONE 0.9\nc 2 1.1 0.4 TWO 0.9\nc 2 1.6 0.4 TEN 0.9\n"
SIDES = "audio,text,channel\nc.wav,ONE SIX,0\nc.wav,TWO FOUR,1\n"


@pytest.mark.parametrize(
    ("ref", "hyp"),
    [
        ("c ONE TWO FOUR SIX\n", CTM),
        ("audio,start,end,text\nc.wav,0,1.5,ONE TWO\nc.wav,1.5,4,FOUR SIX\n", CTM),
        ("c A x 0.0 1.0 <o,f0,male> ONE\nc B y 1.0 2.0 TWO FOUR\nc A x 2.5 4.0 { SIX / SICKS }\n", CTM),
        (SIDES, CTM),
        (SIDES, "c.wav\t0\tONE SIX\nc.wav\t1\tTWO TEN\n"),
        (
            SIDES,
            "".join(
                json.dumps({"format_version": 1, "path": "c.wav", "channel": n, "text": text}) + "\n"
                for n, text in enumerate(["ONE SIX", "TWO TEN"])
            ),
        ),
        ("c ONE TWO FOUR SIX\n", "c.wav\t0\tONE TWO TEN SIX\n"),
        ("hyp ONE TWO FOUR SIX\n", "1\n00:00:01,000 --> 00:00:02,000\nONE TWO\nTEN SIX\n"),
    ],
)
def test_times_and_channels_are_no_words(score, tmp_path, ref, hyp):
    soundfile.write(tmp_path / "c.wav", np.zeros((800, 2)), 8000)
    assert rate(score, ref=ref, hyp=hyp) == (1, 4)


def test_channels_are_not_scored_against_a_whole_call(score):
    assert "for each channel of c" in score(status=2, ref="c ONE TWO\n", hyp="c.wav\t0\tONE\nc.wav\t1\tTWO\n")


def test_a_long_transcript_is_scored_whole_up_to_the_limit(score):
    words = [f"w{number}" for number in np.random.default_rng(0).integers(5000, size=49_000)]
    heard = ["x" if number % 50 == 0 else word for number, word in enumerate(words)]
    assert rate(score, ref=" ".join(["a1", *words]), hyp=" ".join(["a1", *heard])) == (980, 49_000)
    assert "over 500,000 characters" in score(status=2, ref="a1 " + "好" * 500_001, hyp="a1 好")


def test_a_script_without_spaces_leads_with_cer():
    assert str(score_results([Result("a", "今天天气很好", "今天天气不好")])).startswith("CER 16.67%")


def test_the_paired_test_gives_the_sign_tests_chance_and_sees_through_hard_utterances(score):
    assert compare_errors([1] * 6, [0] * 6, [5] * 6).p_value == pytest.approx(2 / 2**6, abs=0.006)
    hard = np.random.default_rng(0).integers(1, 20, 40)
    comparison = compare_errors(hard.tolist(), (hard - 1).tolist(), [20] * 40)
    assert (comparison.difference, *comparison.interval) == pytest.approx((-5, -5, -5))
    lines = lambda text: "".join(f"u{n} {text}\n" for n in range(10))  # noqa: E731
    assert "-50.00 points" in (printed := score(text=lines("A B"), first=lines("A"), second=lines("A B")))
    assert "The second is better" in printed
    assert "p = 1.0000. This data does not tell" in score(text=lines("A B"), first=lines("A"), second=lines("B"))


def decode(*flags):
    return main(["decode", *map(str, flags)])


def test_decode_takes_a_table_and_counts_what_it_cannot_read(tone_checkpoint, tmp_path, capsys):
    rows = [f"{write_audio(tmp_path / f'{n}.wav', 'ONE TWO SIX', seed=n).name},One two six.,test" for n in range(3)]
    (tmp_path / "mine.csv").write_text("\n".join(["audio,text,split", *rows, "gone.wav,Four five six.,dev"]))
    flags = [tmp_path / "mine.csv", "--checkpoint", tone_checkpoint, "--exp-dir", tmp_path]
    assert decode(*flags) == decode(*flags, "--splits", "test") == 0
    whole, test = capsys.readouterr().out.splitlines()
    assert whole.startswith("mine: WER 25.00%")
    assert whole.endswith("4 utterances, 12 words, 1 not decoded)")
    assert test.startswith("mine-test: WER 0.00%")
    assert decode(*flags, "--splits", "eval") == 2
    assert decode(*flags, "--language", "none") == 0
    assert "mine: WER 100.00%" in capsys.readouterr().out
    assert decode(*flags, "--language", "en+cased") == 0
    assert "mine-uncased: WER 25.00%" in capsys.readouterr().out


def test_decode_normalises_both_sides_and_says_which_rows_its_score_lacks(tone_checkpoint, tmp_path, capsys):
    write_audio(tmp_path / "a.wav", "ONE TWO SIX")
    (tmp_path / "mine.csv").write_text("audio,text,labelled_by\na.wav,One two six.,model\nb.wav,#N/A,\n")
    assert (
        decode(tmp_path / "mine.csv", "--checkpoint", tone_checkpoint, "--exp-dir", tmp_path, "--language", "de") == 0
    )
    printed = capsys.readouterr()
    assert printed.out.startswith("mine: WER 0.00%")
    assert "1 utterance(s) have no sure transcript, and are left out of the score: b" in printed.err
    assert printed.out.rstrip().endswith("1 left out)")
    assert "A model wrote 1 of the references" in printed.err


def test_decode_scores_against_no_guess(tone_checkpoint, tmp_path, capsys):
    for seed, name in enumerate("ab"):
        write_audio(tmp_path / f"{name}.wav", "ONE TWO SIX", seed=seed)
    (tmp_path / "mine.csv").write_text("audio,text\na.wav,Agent: One two six.\nb.wav,Room 126\n")
    assert decode(tmp_path / "mine.csv", "--checkpoint", tone_checkpoint, "--exp-dir", tmp_path) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("mine: WER 0.00%") and "b (uncertain-text: how 'Room 126'" in printed.err


def test_texts_that_were_prepared_as_written_are_not_guessed_at_either(tone_checkpoint, tmp_path, capsys):
    silence = np.zeros((50, 80))
    data = write_prepared(tmp_path, {"test": [("a", "One, 2.", silence), ("b", "Room 126", silence)]})
    assert decode("--checkpoint", tone_checkpoint, "--data-dir", data, "--exp-dir", tmp_path, "--language", "en") == 0
    assert capsys.readouterr().out.rstrip().endswith("2 words, 1 left out)")


def test_a_runs_file_is_decoded_on_the_runs_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "mine"):
        write_prepared(tmp_path / name, {"test": [("a", "ONE", np.zeros((50, 80)))]})
    (tmp_path / "run").mkdir()
    write_flags_file(tmp_path / "run" / FLAGS_FILE, {"data_dir": "mine"})
    for flags in ({"checkpoint": "run/best-valid-wer.pt"}, {"checkpoint": "elsewhere.pt", "exp_dir": "run"}):
        (tmp_path / flags["checkpoint"]).touch()
        assert plan_decode(flags).corpus.data_dir.name == "mine"
        assert plan_decode(flags | {"data_dir": "data"}).corpus.data_dir.name == "data"
    assert plan_decode({"checkpoint": "elsewhere.pt"}).corpus.data_dir.name == "data"
    shutil.rmtree("mine")
    with pytest.raises(UserError, match="no longer in mine"):
        plan_decode({"exp_dir": "run"})


def test_a_test_set_without_a_readable_transcript_has_no_score(tone_checkpoint, tmp_path, capsys):
    data = write_prepared(tmp_path, {"test": [("a", "ONE", np.zeros((50, 80)))]})
    cut = read_split(data, "test")["a"] | {"supervisions": []}
    (data / "fbank/corpus_cuts_test.jsonl.gz").write_text(json.dumps(cut))
    assert decode("--checkpoint", tone_checkpoint, "--data-dir", data, "--exp-dir", tmp_path) == 2
    assert "no transcript that can be read" in capsys.readouterr().err


def test_results_for_another_file_of_the_same_name_or_other_data_are_not_replaced(tone_checkpoint, tones, tmp_path):
    other = write_prepared(tmp_path / "other", {"test": [("a", "ONE", np.zeros((50, 80)))]})
    for name, data in [("first", tones), ("second", tones), ("first", other), ("second", tones), ("first", tones)]:
        (tmp_path / name).mkdir(exist_ok=True)
        shutil.copy(tone_checkpoint, tmp_path / name / "pretrained.pt")
        assert decode("--checkpoint", tmp_path / name / "pretrained.pt", "--data-dir", data, "--exp-dir", tmp_path) == 0
    assert len(list(tmp_path.glob("greedy_search/recogs-test-pretrained-*"))) == 3


def test_json_lines_may_start_with_a_comment(tmp_path):
    (path := tmp_path / "hyp.jsonl").write_text('// from May\n{"id": "a", "pred_text": "one"}\n')
    assert [(entry.id, entry.text) for entry in read_transcripts(path, "hyp")] == [("a", "one")]
