import json

import numpy as np
import pytest
import torch

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.cli.main import main, run_command
from icefall_stable.data.loading.exclusions import read_exclusions
from icefall_stable.data.sources.source import SourceConfig
from icefall_stable.decoding.align import mismatch
from icefall_stable.decoding.align.lattice import Listener
from icefall_stable.decoding.align.mismatch import Fit, find_mismatches, text_loss, threshold
from icefall_stable.losses import rnnt_loss
from icefall_stable.model.topology import topology_named
from icefall_stable.model.transducer import Transducer
from tests.model.toy_family import ToyConfig
from tests.support.corpus import tone_audio, write_audio
from tests.support.decoding import some_text
from tests.support.runs import run

SPOKEN = "ONE TWO THREE FOUR"
DAMAGED = {
    "swapped": ("SIX FIVE SIX FIVE", 1.7),
    "missing": ("One, two, four.", 1.7),
    "extra": ("ONE TWO SIX THREE FOUR", 1.7),
    "cut": (SPOKEN, 0.9),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("labels"), ["id\taudio\tstart\tend\ttext"]
    for seed in range(20):
        text = some_text(np.random.default_rng(seed), 4)
        rows.append(f"sound{seed}\t{write_audio(folder / f'{seed}.wav', text, seed=seed)}\t0\t1.7\t{text.lower()}")
    for seed, (name, (text, end)) in enumerate({**DAMAGED, "foreign": ("eins zwei", 1.7)}.items(), start=20):
        rows.append(f"{name}\t{write_audio(folder / f'{seed}.wav', SPOKEN, seed=seed)}\t0\t{end}\t{text}")
    (folder / "table.tsv").write_text("\n".join([*rows, "lost\tlost.wav\t0\t1\tone"]))
    return folder / "table.tsv"


def test_every_kind_of_wrong_label_is_found_and_no_sound_one(table, tone_checkpoint):
    problems = find_mismatches(table, SourceConfig(), tone_checkpoint)
    flagged = {problem.id: problem.detail for problem in problems if problem.kind == "transcript_mismatch"}
    assert flagged.keys() == DAMAGED.keys() and problems[0].id == "swapped"
    assert flagged["missing"].endswith(f'written "ONE TWO FOUR"; heard "{SPOKEN}"')
    assert {problem.id for problem in problems if problem.kind == "not-compared"} == {"foreign", "lost"}


def test_a_limit_of_zero_ranks_them_all(table, tone_checkpoint):
    problems = find_mismatches(table, SourceConfig(), tone_checkpoint, max_misfit=0)[:-2]
    misfits = [float(problem.detail.split()[1].rstrip(";")) for problem in problems]
    assert len(misfits) == 24 and misfits == sorted(misfits, reverse=True)


@pytest.mark.parametrize("flag", ["--max-misfit", "--epoch"])
def test_flags_that_need_a_model_are_refused_without_one(table, capsys, flag):
    assert run_command("check-data", [str(table), flag, "1"]) == 2
    assert f"{flag} needs a model to judge by. Add --checkpoint" in capsys.readouterr().err


def test_a_weak_model_gets_a_higher_threshold():
    strong = np.linspace(0, 0.2, 100).tolist()
    assert max(strong) < threshold(strong) < max(weak := np.linspace(2, 6, 100).tolist()) < threshold(weak)


@pytest.mark.parametrize("shifted", [25, 60])
def test_transcripts_that_are_shifted_by_a_row_are_found_however_many(tmp_path, tone_checkpoint, caplog, shifted):
    said = [some_text(np.random.default_rng(seed), 5) for seed in range(60)]
    written = [*said[1:shifted], said[0], *said[shifted:]]
    rows = [f"{n},{write_audio(tmp_path / f'{n}.wav', said[n], seed=n)},{text}" for n, text in enumerate(written)]
    (tmp_path / "table.csv").write_text("\n".join(["id,audio,text", *rows]))
    flagged = {int(problem.id) for problem in find_mismatches(tmp_path / "table.csv", SourceConfig(), tone_checkpoint)}
    assert flagged == {number for number in range(shifted) if written[number] != said[number]}
    assert ("shifted by a row" in caplog.text) == (shifted == 60)


def test_a_text_that_is_heard_as_written_is_no_mismatch():
    fits = [Fit("same", 9.0, "Yankee.", "YANKEE"), Fit("other", 9.0, "YANKEE", "ZULU")]
    assert [fit.id for fit in mismatch._over_limit(fits, set(), None)] == ["other"]


@pytest.mark.parametrize(
    ("text", "heard", "lacks"),
    [
        ("BUT I WAS YOUNG", "But I was young then, and a little too curious.", True),
        ("AND MORE HUMANE", "Today they are more dynamic and more humane", True),
        ("It was 1984, I think.", "It was 1984 or a year later, I think.", True),
        ("今天很好", "今天我们去公园散步很好", True),
        ("It was 1984.", "It was one thousand nine hundred eighty four.", False),
        ("Go to Pittsburgh", "Go to P I T T S B U R G H", False),
        ("so we went home and then we slept", "well so we went all home and then we slept there", False),
        ("we went home and then we slept", "we slept", False),
    ],
)
def test_a_text_that_lacks_words_is_found_at_any_misfit(text, heard, lacks):
    fits = [Fit("one", 2.47, text, heard)]
    assert list(mismatch._over_limit(fits, set(), None)) == fits * lacks
    assert not list(mismatch._over_limit(fits, set(), 3.0))


def test_utterances_that_were_trained_on_have_a_lower_limit():
    fits = [Fit(name, 1.5, "A", "B") for name in ("learnt", "new")]
    assert [fit.id for fit in mismatch._over_limit(fits, {"learnt"}, None)] == ["learnt"]
    assert [threshold([misfit] * 20, learnt=True) for misfit in (0.001, 0.05, 0.5)] == pytest.approx([0.2, 0.4, 0.85])


@pytest.mark.parametrize(
    ("epochs", "span"), [(range(1, 10), (4, 2)), (range(1, 25), (12, 6)), ([1, 2, 3], None), ([7, 8, 9], None)]
)
def test_the_early_weights_are_those_of_the_second_quarter(tmp_path, epochs, span):
    for epoch in epochs:
        (tmp_path / f"epoch-{epoch}.pt").touch()
    choice = mismatch.early_span(CheckpointChoice(tmp_path))
    assert (choice and (choice.epoch, choice.avg)) == span
    assert mismatch.early_span(CheckpointChoice(checkpoint=tmp_path / "best-valid-wer.pt")) == choice
    assert mismatch.early_span(CheckpointChoice(tmp_path, epoch=9)) is None


def test_a_folder_judges_its_training_data_by_early_weights_and_the_rest_by_the_last(tone_recordings, tmp_path):
    run(tone_recordings, tmp_path, num_epochs=4)

    def details(checkpoint):
        problems = find_mismatches(tone_recordings, SourceConfig(), checkpoint, max_misfit=0)
        return {problem.id: problem.detail.split(";")[0] for problem in problems}

    whole = details(tmp_path)
    (tmp_path / "epoch-1.pt").rename(tmp_path / "first")
    final = details(tmp_path)
    same = [whole[str(number)] == final[str(number)] for number in range(40)]
    assert sum(same[:32]) < 8 and all(same[32:])  # a few misfits agree by rounding


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
@pytest.mark.parametrize("tokens", [[], [3, 5, 5, 4]])
def test_the_loss_is_the_transducers_for_any_family(rnnt_type, tokens):
    model = Transducer(ToyConfig(9, ctc_head=False), topology_named(rnnt_type)).eval()
    listener = Listener(model)
    ((_, heard),) = listener.hear([model.encoder.front_end(tone_audio("ONE").astype(np.float32))])
    decoder_out = model.joiner.decoder_proj(model.decoder(torch.tensor([[0, *tokens]])))
    logits = model.joiner(heard.frames[:, None], decoder_out, project_input=False)[None]
    expected = rnnt_loss(logits, torch.tensor([tokens], dtype=torch.int64), 0, rnnt_type=rnnt_type)
    assert text_loss(listener, heard.frames, tokens) == pytest.approx(expected.item(), rel=1e-5)


def test_check_data_reports_them_for_train_to_exclude(table, tone_checkpoint, tmp_path, capsys):
    assert main(["check-data", str(table), "--checkpoint", str(tone_checkpoint), "--json", "--num-jobs", "1"]) == 1
    (report := tmp_path / "report.json").write_text(capsys.readouterr().out)
    kinds = {(problem["id"], problem["kind"]) for problem in json.loads(report.read_text())["problems"]}
    assert {("cut", "transcript_mismatch"), ("foreign", "not-compared")} <= kinds and (
        "lost",
        "not-compared",
    ) not in kinds
    assert read_exclusions(report) == {*DAMAGED, "lost"}
