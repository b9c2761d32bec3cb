"""The commands on published models, with no trained one."""

import itertools
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load, save_file

from icefall_stable import Transcriber, load_model
from icefall_stable.cli.main import main
from icefall_stable.decoding.decode import decode, plan_decode
from icefall_stable.decoding.scoring.readings import as_read
from icefall_stable.decoding.transcribe.chunks import Chunker
from icefall_stable.decoding.transcribe.joining import rejoined
from icefall_stable.errors import UserError
from icefall_stable.features.sound import Sound
from icefall_stable.features.speech import Segment, SegmentConfig
from icefall_stable.text.normalization import normalize_text
from tests.support.corpus import tone_audio, write_audio
from tests.support.pretrained_models import KINDS, PIECES, STREAMING_KINDS, save_tiny_model, save_tiny_whisper


def save_lively(folder, kind):
    """A random model repeats one token. This one's follow the audio, with blanks between them."""
    model, path = load_model(save_tiny_model(folder, kind)), folder / "model.safetensors"
    features = model.encoder.front_end(tone_audio("ONE TWO"))[None]
    with torch.no_grad():
        x = model.encoder(features, torch.tensor([features.size(1)]))[0][0]
        is_ctc, contexts = kind == "parakeet-ctc", torch.arange(len(PIECES))[:, None]
        logits = model.ctc_output(x) if is_ctc else model.joiner(x, model.decoder(contexts)).flatten(0, 1)
    weights, change = load(path.read_bytes()), -logits.mean(dim=0)
    change[0] += (logits + change).amax(dim=1).median()
    weights["ctc_head.bias" if is_ctc else "joint.head.bias"] += change.roll(-1)
    save_file(weights, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(path)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = ("parakeet-rnnt", "nemotron", "parakeet-ctc")
    folders = {kind: save_lively(tmp_path_factory.mktemp("models") / kind, kind) for kind in kinds}
    return folders | {"whisper": save_tiny_whisper(tmp_path_factory.mktemp("models") / "whisper")}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "a.wav", "ONE TWO")
    (tmp_path / "mine.csv").write_text('audio,text\na.wav,"One, two."\n')
    return tmp_path / "mine.csv"


def run(*arguments):
    return main(list(map(str, arguments)))


@torch.no_grad()
def transformers_text(folder, kind, path):
    class_name, _, extractor = (KINDS | STREAMING_KINDS)[kind]
    extractor = getattr(transformers, f"{extractor}FeatureExtractor").from_pretrained(folder)
    model = getattr(transformers, class_name).from_pretrained(folder, use_kernels=False)
    inputs = extractor(soundfile.read(path, dtype="float32")[0], sampling_rate=16000, return_tensors="pt")
    if kind == "whisper":
        return transformers.WhisperTokenizer.from_pretrained(folder).decode(model.generate(**inputs)[0], True)
    if kind == "parakeet-ctc":
        tokens = [token for token, _ in itertools.groupby(model.generate(**inputs)[0].tolist())]
    else:
        tokens = model.generate(**inputs, decoder_start_token_id=len(PIECES), max_new_tokens=500).sequences[0].tolist()
    return " ".join("".join(PIECES[token] for token in tokens if 2 <= token < len(PIECES)).replace("▁", " ").split())


@pytest.mark.parametrize("kind", ["parakeet-rnnt", "nemotron", "parakeet-ctc", "whisper"])
def test_decode_scores_the_text_of_transformers_without_its_style(models, table, capsys, kind):
    assert run("decode", table, "--checkpoint", models[kind]) == 0
    assert "Case and punctuation are not scored" in capsys.readouterr().err
    reference, hypothesis = next(table.parent.glob(f"exp/*/recogs-mine-{kind}*")).read_text().splitlines()
    expected = normalize_text(transformers_text(models[kind], kind, "a.wav"), "und").split()
    assert expected and hypothesis.endswith(f"hyp={expected}") and reference.endswith("ref=['one', 'two']")


@pytest.mark.parametrize("kind", ["parakeet-rnnt", "parakeet-ctc", "whisper"])
def test_transcribe_writes_the_text_of_transformers(models, table, capsys, kind):
    assert run("transcribe", "--checkpoint", models[kind], "a.wav") == 0
    assert capsys.readouterr().out == transformers_text(models[kind], kind, "a.wav") + "\n"


def test_nemotron_streams_with_its_caches(models):
    transcriber, samples = Transcriber(models["nemotron"], min_pause=10), tone_audio("ONE TWO")
    stream, whole = transcriber.stream(), transcriber.transcribe(samples).text
    for start in range(0, len(samples), 777):
        stream.accept(samples[start : start + 777])
    assert len(stream.partial) > len(whole) / 2 and whole.startswith(stream.partial)
    encoder = load_model(models["nemotron"]).encoder
    chunker = Chunker(encoder)
    chunker.add(samples.astype(np.float32), 16000)
    chunks = torch.cat([chunker.take() for _ in range(3)])
    torch.testing.assert_close(chunks, encoder.front_end(samples)[: len(chunks)])


@pytest.mark.parametrize(
    "command",
    [
        "transcribe a.wav --srt",
        "transcribe a.wav --stream",
        "transcribe a.wav --table t.csv",
        "transcribe a.wav --hotwords mine.csv",
        "decode mine.csv --tune",
        "check-data mine.csv",
        "align a.wav mine.csv --out t.csv",
        "train-lm mine.csv --out lm.arpa",
        "export",
    ],
)
def test_whisper_is_refused_what_needs_a_lattice(models, table, capsys, command):
    assert run(*command.split(), "--checkpoint", models["whisper"]) == 2
    assert "only plain text" in (error := capsys.readouterr().err) and "--checkpoint nvidia/parakeet" in error


def test_whisper_gives_no_empty_subtitles_and_names_a_language_that_it_lacks(models):
    with pytest.raises(UserError, match="no word times"):
        Transcriber(models["whisper"], language="en").transcribe(tone_audio("ONE")).to_srt()
    with pytest.raises(UserError, match="does not know --language de"):
        Transcriber(models["whisper"], language="de")


@pytest.mark.parametrize("kind", ["nemotron", "parakeet-ctc"])
def test_an_export_needs_nothing_of_the_published_folder(models, table, kind):
    folder = shutil.copytree(models[kind], table.with_name("copy"))
    expected = Transcriber(folder).transcribe("a.wav")
    assert run("export", "--checkpoint", folder, "--onnx", "false") == 0
    shutil.rmtree(folder)
    assert expected.words and Transcriber("exp/copy/export").transcribe("a.wav") == expected


def test_a_language_model_needs_no_weights(tmp_path):
    (save_tiny_model(tmp_path / "model", "parakeet") / "model.safetensors").unlink()
    (tmp_path / "text.txt").write_text("Two, two.\none two\n" * 20)
    assert (
        run("train-lm", tmp_path / "text.txt", "--checkpoint", tmp_path / "model", "--out", tmp_path / "lm.arpa") == 0
    )
    assert "▁Two" in (tmp_path / "lm.arpa").read_text()


@pytest.mark.parametrize(
    ("seconds", "joined"),
    [
        ([-2, 3, -4, 2], [11]),
        ([-2, -3], [-2, -3]),
        ([-2, 6, -0.5, 6, 6, -3, 2, -0.5], [-2, 12.5, 6, -3, 2, -0.5]),
        ([7, 7.5, 0.75, -5, 3], [7, 8.25, -5, 3]),  # no scrap is left alone
        ([0.75, 7, 7.5, 9], [7.75, 7.5, 9]),
    ],
)
def test_a_published_model_hears_segments_together(seconds, joined):
    """A negative length is that of a silence."""
    lengths = [round(100 * abs(each)) for each in seconds]
    starts = itertools.accumulate(lengths, initial=0)
    segments = [
        Segment(start, Sound(fbank=np.zeros((length, 1))), each < 0)
        for start, length, each in zip(starts, lengths, seconds, strict=False)
    ]
    found = rejoined(segments, SegmentConfig())
    assert [len(segment.sound) / (-100 if segment.silent else 100) for segment in found] == joined


def test_joined_segments_end_at_the_longest_pause():
    spoken = [(0, 3.7), (4.2, 7.4), (8.3, 11.8), (12.2, 15.8), (16.2, 19.8)]
    sound = Sound(fbank=np.zeros((400, 1)))
    segments = [Segment(400 * place, sound, False, speech=(own,)) for place, own in enumerate(spoken)]
    assert [segment.seconds for segment in rejoined(segments, SegmentConfig())] == [(0, 8), (8, 20)]


def test_decode_hears_a_long_recording_as_transcribe_does(models, table):
    quiet = np.random.default_rng(0).normal(0, 1e-3, 6 * 16000)
    soundfile.write("a.wav", np.tile(np.concatenate([tone_audio("ONE TWO SIX"), quiet[:9000]] * 3 + [quiet]), 6), 16000)
    (score,) = decode(plan_decode({"source": table, "checkpoint": models["parakeet-ctc"], "language": "none"})).values()
    assert score.results[0].hypothesis.split() == Transcriber(models["parakeet-ctc"]).transcribe("a.wav").text.split()


@pytest.mark.parametrize("kind", ["parakeet-ctc", "whisper"])
def test_results_with_and_without_a_language_are_both_kept(models, table, kind):
    for flags in ([], ["--language", "en"]):
        assert run("decode", table, "--checkpoint", models[kind], *flags) == 0
    assert len(list(table.parent.glob("exp/*/recogs-*"))) == 2


@pytest.mark.parametrize(
    ("written", "reference", "language", "read"),
    [
        ("Enter 5535.", "ENTER FIVE FIVE THREE FIVE", "en", None),
        ("412-2680", "FOUR TWELVE TWO SIX EIGHT OH", "en", None),
        ("May 3rd, 1960, at CMU", "MAY THIRD NINETEEN SIXTY AT C M U", "en", None),
        ("It costs $5.", "IT COSTS FIVE DOLLARS", "en", None),
        ("5536", "FIVE FIVE THREE FIVE", "en", "FIVE FIVE THREE SIX"),
        ("Pittsburgh", "P I T T S B U R G H", "en", "PITTSBURGH"),
        ("Ruf 110 an!", "Ruf eins eins null an!", "de+cased", None),
        ("It is 25.", "It is two five.", "none", "It is 25."),
    ],
)
def test_digits_and_initials_count_as_their_nearest_reading(written, reference, language, read):
    assert as_read(written, reference, language) == (read or reference)
