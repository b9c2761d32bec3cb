"""Runs that start from a whole published model."""

import json
import re
import shutil
import signal

import pytest
import torch

from icefall_stable import Transcriber, load_model
from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.outcome import START, read_outcome
from icefall_stable.checkpoint.trained import open_model
from icefall_stable.cli.main import main
from icefall_stable.decoding.recognizer import Recognizer, StreamingRecognizer
from icefall_stable.decoding.scoring.rates import Result, score_results
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.errors import Interrupted, UserError
from icefall_stable.model.pretrained.adapters import Adapted, LowRank
from icefall_stable.model.pretrained.vocabulary import extended_tokenizer, sound_alikes
from icefall_stable.studies.runs import free_port
from icefall_stable.text.labels import Labels, has_own_style
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.training import styling
from icefall_stable.training.evaluation import Evaluator
from icefall_stable.training.guard.incidents import read_incidents
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from tests.support.corpus import tone_audio
from tests.support.pretrained_models import KINDS, STREAMING_KINDS, WHOLE_KINDS, save_tiny_model, save_tiny_whisper
from tests.support.runs import assert_identical, log_text
from tools.drill.faults import Fault, Injector

transformers = pytest.importorskip("transformers")

SMALL = {"device": "cpu", "max_duration": 8, "tensorboard": False, "num_epochs": 1, "precision": "fp32"}
MALAYALAM = ["അണ്ണാൻ മൂത്താലും മരം കേറ്റം മറക്കുമോ", "മരം one"] * 40


@pytest.fixture(scope="module")
def parakeet(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("parakeet"), "parakeet")


@pytest.fixture
def adapt_in(tone_recordings, tmp_path):
    def adapt_in(name, model=None, adapt=None, **flags):
        chosen = {"pretrained": str(model)} if model else {}
        train(plan_run({**SMALL, "data_dir": tone_recordings, "exp_dir": tmp_path / name, **chosen, **flags}), adapt)
        return tmp_path / name

    return adapt_in


@torch.no_grad()
def logits(model):
    features = model.encoder.front_end(tone_audio("TWO FIVE ONE"))[None]
    encoded, _ = model.encoder(features, torch.tensor([features.size(1)]))
    if not model.topology.has_joiner:
        return model.ctc_output(encoded)
    return model.joiner(encoded[:, :, None], model.decoder(torch.tensor([[0, 5, 7]]))[:, None])


def assert_exports_for_transformers(checkpoint, kind):
    """That we read such a folder as transformers does is tested with the published models."""
    assert main(["export", "--checkpoint", str(checkpoint), "--onnx", "false"]) == 0
    trained, folder = open_model(checkpoint), checkpoint.parent / "export/transformers"
    for exported in map(open_model, (folder, folder.parent)):
        torch.testing.assert_close(logits(exported.model), logits(trained.model), atol=1e-4, rtol=1e-4)
        assert exported.tokenizer.tokens_txt() == trained.tokenizer.tokens_txt()
    assert len({path.stat().st_mode for path in folder.glob("[a-z]*")}) == 1
    model_class = getattr(transformers, (KINDS | STREAMING_KINDS)[kind][0])
    _, report = model_class.from_pretrained(folder, use_kernels=False, output_loading_info=True)
    assert not any(report.values())
    return folder


@pytest.mark.parametrize("kind", WHOLE_KINDS)
def test_a_run_starts_at_exactly_the_published_model_and_stores_only_its_adapters(adapt_in, tmp_path, kind):
    folder, at_start = save_tiny_model(tmp_path / "model", kind), []
    exp = adapt_in(
        "exp",
        folder,
        lambda trainer: at_start.append(logits(trainer.model.eval())) or trainer.model.train(),
        max_steps=2,
        initial_lr=0.01,
    )
    assert at_start[0].equal(logits(open_model(folder, language="en").model))
    contents, trained = read_checkpoint(exp / "checkpoint-2.pt"), load_model(exp / "checkpoint-2.pt")
    assert all(name.startswith("encoder.adapters.") for part in ("model", "model_avg") for name in contents[part])
    assert all(weight.any() for weight in contents["model"].values())
    assert not torch.allclose(logits(trained), at_start[0], atol=1e-3)
    assert contents["enable_spec_aug"] and not [one for one in read_incidents(exp) if one.action in ("drop", "skip")]
    assert_exports_for_transformers(exp / "checkpoint-2.pt", kind)
    if trained.encoder.can_stream:
        features = [trained.encoder.front_end(tone_audio("TWO FIVE ONE SIX"))]
        whole, streamed = (make(trained, SearchConfig()).encode(features) for make in (Recognizer, StreamingRecognizer))
        full = (int(whole[1]) - 1) // 3 * 3  # a stream pads its last chunk
        torch.testing.assert_close(streamed[0][:, :full], whole[0][:, :full], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_an_adapter_gives_the_values_and_gradients_of_its_merged_weight(dtype):
    torch.manual_seed(0)
    layer, change = torch.nn.Linear(24, 40).requires_grad_(False), LowRank(24, 40, 4)
    change.up.data.normal_(std=0.05)
    x, target = torch.randn(3, 5, 24, requires_grad=True), torch.randn(3, 5, 40)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        found = Adapted(layer, change)(x).float()
    expected = x @ (layer.weight + 8 * change.up @ change.down).T + layer.bias
    for ours, plain in zip(
        *((y, *torch.autograd.grad(y, (x, change.up, change.down), target)) for y in (found, expected)), strict=True
    ):
        assert (ours - plain).norm() < (0.01 if dtype else 1e-5) * plain.norm()
    torch.testing.assert_close(Adapted(layer, change).merged()(x), expected)


@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        ({"lora_rank": 0, "train_encoder_layers": 1}, {"encoder.pretrained.layer3", "decoder", "joiner"}),
        ({"train_encoder_layers": 0}, {"decoder", "joiner"}),
        ({"train_encoder_layers": 1, "train_decoder": True}, {"encoder.adapters.layer3", "decoder", "joiner"}),
    ],
)
def test_flags_choose_what_is_trained_and_fine_tuning_keeps_to_it(adapt_in, parakeet, flags, trained):
    first = adapt_in("exp", parakeet, max_steps=1, **flags) / "checkpoint-1.pt"
    contents = read_checkpoint(first)
    for name in (name for name in contents["model"] if name.endswith("running_var")):
        contents["model"][name] += 44  # as in Parakeet's first layer, which is no divergence
    write_checkpoint(first, contents)
    then = adapt_in("then", init_from=first, max_steps=1) / "checkpoint-1.pt"
    before, after = read_checkpoint(first), read_checkpoint(then)
    assert {".".join(name.split(".")[: 3 if name[0] == "e" else 1]) for name in before["model"]} == trained
    assert after["model"].keys() == before["model"].keys()
    assert after["initial_lr"] == pytest.approx(before["initial_lr"] / 3)


@pytest.mark.parametrize("flags", [{"ctc_loss_scale": 0.2}, {"head_dim": 8, "keep_decoder": True}, {"bpe_model": "x"}])
def test_flags_for_a_new_head_are_refused(adapt_in, parakeet, flags):
    with pytest.raises(UserError, match=r"does not apply.*--keep-decoder false"):
        adapt_in("exp", parakeet, **flags)


def test_labels_take_the_models_style_once_and_a_broken_run_resumes_exactly(adapt_in, parakeet, monkeypatch):
    heard, seen, stop_after = [], [], []

    def decode(*_):
        heard.append(1)
        if len(heard) in stop_after:
            signal.raise_signal(signal.SIGTERM)
        return "one, two"

    def watch(trainer):
        run = trainer.step.run
        trainer.step.run = lambda examples, *rest: seen.extend(examples.tokens) or run(examples, *rest)

    monkeypatch.setattr(styling._Stylist, "hear", lambda self, tokens: decode())
    monkeypatch.setattr(styling, "_LABELS_IN_A_PART", 2)
    whole = adapt_in("whole", parakeet, watch, num_epochs=2)
    lines = list(map(json.loads, (whole / styling.LABELS_FILE).read_text().splitlines()))
    styled = {text: label for line in lines[1:-1] for text, label in line.items()}
    tokenizer, count = open_model(parakeet).tokenizer, len(heard)
    assert log_text(whole).count("waiting for data") == 2
    assert count == len(styled) and set(map(tokenizer.decode, seen)) == set(styled.values())
    assert all(re.fullmatch(r"One, .*\.", label) for text, label in styled.items() if text.startswith("ONE TWO "))
    assert {label[-1] for text, label in styled.items() if text.startswith("TWO")} == {"."}
    assert {label[:4] for text, label in styled.items() if text.startswith("FIVE")} == {"five"}  # it has no F

    stop_after.append(count + 3)
    with pytest.raises(Interrupted):
        adapt_in("broken", parakeet, num_epochs=2)
    with (whole.with_name("broken") / styling.LABELS_FILE).open("a") as file:
        file.write('{"cut sh')
    adapt_in("broken", num_epochs=2, max_steps=3)  # without --pretrained, which the run has stored
    assert log_text(whole.with_name("broken")).count("as it comes on the dev sets") == 1
    with monkeypatch.context() as patch:
        patch.delattr(styling._LabelFile, "read")  # the index has the labels
        assert_identical(whole / "epoch-2.pt", adapt_in("broken", num_epochs=2) / "epoch-2.pt")
    assert len(heard) == 2 * count

    seen.clear()
    (whole / styling.LABELS_FILE).write_text((whole / styling.LABELS_FILE).read_text().replace('"five', '"nine'))
    adapt_in("whole", None, watch, num_epochs=3)
    assert set(map(tokenizer.decode, seen)) == {re.sub("^five", "nine", label) for label in styled.values()}


def test_cased_text_is_learnt_as_it_is():
    assert has_own_style(["hello"], "en+cased") and has_own_style(["Hello there.", "Yes", "no"], "none")
    assert not has_own_style(["HELLO THERE", "OK"], "none") and not has_own_style(["HELLO"], "en")


def test_a_new_script_gets_tokens_and_the_published_ones_stay(parakeet):
    published = open_model(parakeet).tokenizer
    extended = Tokenizer(extended_tokenizer(published.to_bytes(), MALAYALAM, by_letters=False))
    assert extended.tokens_txt().startswith(published.tokens_txt()) and extended.is_published
    assert extended.encode("Two one.") == published.encode("Two one.")
    assert all(extended.decode(extended.encode(text)) == text for text in MALAYALAM)
    assert len(extended.encode("മരം")) < 3
    stray = ["one two"] * 200 + ["é"]
    assert extended_tokenizer(published.to_bytes(), stray, by_letters=False) == published.to_bytes()
    assert Labels(published.to_bytes()).encode("ONE TWO") == published.encode("one two")


def test_a_new_token_sounds_like_the_known_ones_that_are_spelt_like_it(parakeet):
    published = open_model(parakeet).tokenizer
    extended = Tokenizer(extended_tokenizer(published.to_bytes(), ["ത പ് ഖ"] * 400, by_letters=False))
    alikes = enumerate(sound_alikes(extended, published.vocab_size), start=published.vocab_size)
    pieces = {extended.piece(new): set(map(extended.piece, known)) for new, known in alikes}
    assert pieces["ത"] == {"t", "T"} and pieces["▁ത"] == {"▁t", "▁T"} and pieces["പ"] == {"p", "п"}
    assert pieces["ഖ"] == {"k"}  # it is "kh"
    assert pieces["്"] == pieces["▁ഖ"] == set()


def test_the_output_layer_learns_as_fast_as_the_labels_are_new(adapt_in, parakeet, monkeypatch):
    monkeypatch.setattr("icefall_stable.model.pretrained.family._NEW_TOKENS_RATE", 1000.0)  # these weights are small

    def output_rate(name, texts):
        monkeypatch.setattr("icefall_stable.data.prepared.CutList.sample_texts", lambda *_: texts)
        stored_in = adapt_in(name, parakeet, max_steps=1)
        stored = read_checkpoint(adapt_in(name, parakeet, max_steps=2) / "checkpoint-2.pt")
        adapters, decoder, output = (group["rate_factor"] for group in stored["optimizer"]["param_groups"])
        assert decoder < adapters and "lr: 4.00e-04" in log_text(stored_in)
        return output

    assert output_rate("loanwords", ["one two"] * 40 + ["ത"] * 2) < output_rate("all", MALAYALAM) / 3


def test_a_fault_is_dumped_with_only_the_adapters_and_replays(adapt_in, parakeet, tmp_path, capsys):
    exp = adapt_in("exp", parakeet, Injector([Fault("nan-feature", 2)], tmp_path / "faults"), max_steps=2)
    (dump,) = (exp / one.dump for one in read_incidents(exp) if one.dump)
    assert all(name.startswith("encoder.adapters.") for name in read_checkpoint(dump)["model"])
    main(["replay", str(dump)])
    assert "The features are bad before the model sees them" in " ".join(capsys.readouterr().out.split())


def test_a_run_that_gains_nothing_hands_back_the_published_model(adapt_in, parakeet):
    exp = adapt_in("exp", parakeet, initial_lr=0.0)
    assert read_outcome(exp).chosen == START and "no significant difference" in log_text(exp)
    assert "does not recognise this speech yet" in log_text(exp)
    opened = open_model(exp)
    assert opened.folder == exp and opened.model.config.lora_rank == 0
    assert logits(opened.model).equal(logits(load_model(parakeet)))


@pytest.fixture(scope="module")
def mastered(tone_recordings, tmp_path_factory):
    """A published model, and corpora whose dev texts are what it hears: one with such labels, and one shuffled."""
    folder = tmp_path_factory.mktemp("mastered")
    model, paths = save_tiny_model(folder / "model", "wav2vec2"), sorted(tone_recordings.parent.glob("*.wav"))[:16]
    transcriber = Transcriber(model)
    texts = [transcriber.transcribe(path).text for path in paths]
    for name, labels in {"right": texts, "shuffled": [*texts[1:8], texts[0], *texts[8:]]}.items():
        rows = zip(map(str, paths), labels, ["train"] * 8 + ["dev"] * 8, strict=True)
        (table := folder / f"{name}.csv").write_text("\n".join(map(",".join, [("audio", "text", "split"), *rows])))
        flags = ["--token-type", "char", "--perturb-speed", "0", "--store-features", "0", "--held-out-share", "0"]
        assert main(["prepare", str(table), "--data-dir", str(folder / name), "--num-jobs", "1", *flags]) == 0
    return folder


@pytest.mark.parametrize(("labels", "rate"), [("shuffled", 4e-4), ("right", 100 * 4e-4)])
def test_a_run_that_does_harm_stops_early_and_hands_back_the_published_model(adapt_in, mastered, labels, rate):
    exp = adapt_in("exp", mastered / "model", data_dir=mastered / labels, initial_lr=rate, num_epochs=6)
    outcome, published = read_outcome(exp), logits(load_model(mastered / "model"))
    assert outcome.chosen == START and outcome.change.difference > 0 and not (exp / "epoch-6.pt").exists()
    assert main(["export", "--exp-dir", str(exp), "--onnx", "false"]) == 0
    for folder in (exp, exp / "export", exp / "export/transformers"):
        assert logits(open_model(folder).model).equal(published)


def test_a_finished_run_follows_its_published_model_to_another_folder(adapt_in, parakeet, tmp_path):
    first = shutil.copytree(parakeet, tmp_path / "first")
    exp = adapt_in("exp", first, initial_lr=0.0)
    moved = first.rename(tmp_path / "moved")
    assert read_outcome(adapt_in("tuned", moved, init_from=exp / "epoch-1.pt", max_steps=1)).candidate(START)
    adapt_in("exp", moved)
    assert {open_model(exp, **flags).model.config.pretrained for flags in ({}, {"epoch": 1})} == {str(moved)}


def test_a_project_folder_moves_with_the_published_model_in_it(adapt_in, parakeet, tmp_path, monkeypatch):
    shutil.copytree(parakeet, tmp_path / "project/parakeet")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "project")
        adapt_in("project/exp", "parakeet", initial_lr=0.0, max_steps=1)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    for flags in ({}, {"avg": 1}):
        assert open_model(moved / "exp", **flags).model.config.pretrained == str(moved / "parakeet")


@pytest.mark.parametrize("kind", ["parakeet", "wav2vec2"])
def test_an_extended_model_keeps_its_rows_and_trains_its_new_ones(adapt_in, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("icefall_stable.data.prepared.CutList.sample_texts", lambda *_: MALAYALAM)
    folder, at_start, scored_sizes = save_tiny_model(tmp_path / "model", kind), [], []

    def score(self, model, *others, score=Evaluator.score, **options):
        scored_sizes.append(model.config.vocab_size)
        return score(self, model, *others, **options)

    monkeypatch.setattr(Evaluator, "score", score)

    def speak_malayalam(trainer):
        at_start.append(logits(trainer.model.eval()))
        trainer.model.train()
        trainer.tokenizer.written = lambda _: "മരം"

    exp = adapt_in("exp", folder, speak_malayalam, max_steps=2)
    published, trained = open_model(folder), open_model(exp / "checkpoint-2.pt")
    known, size = published.tokenizer.vocab_size, trained.tokenizer.vocab_size
    old, new = torch.cat([at_start[0][..., :known], at_start[0][..., size:]], dim=-1), at_start[0][..., known:size]
    torch.testing.assert_close(old, logits(published.model))
    assert scored_sizes[0] == known  # the start is the model as it comes
    assert (new.amax(dim=-1) < old[..., :known].amax(dim=-1)).all()
    alike = trained.tokenizer.encode("m" if kind == "parakeet" else "M")[-1]
    sound = [trained.tokenizer.piece(token) for token in range(size)].index("മ")
    assert torch.corrcoef(torch.stack([at_start[0][..., one].flatten() for one in (alike, sound)]))[0, 1] > 0.99
    said = trained.tokenizer.encode("മരം")[-1]
    assert said >= known and logits(trained.model)[..., said].mean() > at_start[0][..., said].mean()
    assert "hears the training set" not in log_text(exp)
    merged = assert_exports_for_transformers(exp / "checkpoint-2.pt", kind)
    if kind == "parakeet":
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(merged / "tokenizer.json"))
        assert theirs.convert_ids_to_tokens(said) == trained.tokenizer.piece(said)


def test_two_ranks_share_the_styling_and_the_choice(adapt_in, parakeet, tone_recordings, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = {"pretrained": str(parakeet), "data_dir": tone_recordings, "world_size": 2, "master_port": free_port()}
    train(plan_run({**SMALL, **flags, "exp_dir": tmp_path / "two"}), start_method="forkserver")
    alone = adapt_in("one", parakeet, max_steps=1)

    def texts(exp):
        return {
            text for line in (exp / styling.LABELS_FILE).read_text().splitlines()[1:-1] for text in json.loads(line)
        }

    assert texts(tmp_path / "two") == texts(alone)
    assert read_outcome(tmp_path / "two").finished
    assert read_outcome(tmp_path / "two").candidate(START) == read_outcome(alone).candidate(START)


def test_a_new_head_that_loses_leaves_the_folder_to_whisper(adapt_in, tmp_path, monkeypatch, capsys):
    whisper, score_texts = save_tiny_whisper(tmp_path / "whisper"), Evaluator.score_texts

    def flawless(evaluator, model):
        ((name, score),) = score_texts(evaluator, model).items()
        assert len(score.results) == 4
        return {name: score_results(Result(one.cut_id, one.reference, one.reference) for one in score.results)}

    monkeypatch.setattr(Evaluator, "score_texts", flawless)
    exp = adapt_in("exp", whisper, head_dim=16, head_layers=1, max_steps=1)
    samples = tone_audio("TWO FIVE")
    assert Transcriber(exp).transcribe(samples).text == Transcriber(whisper, language="en").transcribe(samples).text
    assert main(["decode", "--exp-dir", str(exp)]) == 0
    assert main(["export", "--exp-dir", str(exp), "--onnx", "false"]) == 2
    assert "is no better on dev than" in capsys.readouterr().err
    assert main(["export", "--exp-dir", str(exp), "--onnx", "false", "--avg", "1"]) == 0
