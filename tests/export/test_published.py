"""Exports of published models in the real sherpa-onnx. The models are tiny, and their tokens follow the audio."""

import shutil
import subprocess
import sys
from difflib import SequenceMatcher

import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file
from transformers.audio_utils import mel_filter_bank

from icefall_stable import Transcriber, load_model, open_model
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.cli.main import main
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.decoding.search.searcher import Searcher
from icefall_stable.errors import UserError
from icefall_stable.export import nemo_layout
from icefall_stable.model.pretrained.published_tokens import published_order
from icefall_stable.model.topology import with_durations
from tests.support.corpus import tone_audio, word_tokenizer
from tests.support.pretrained_models import build, save_tiny_model

onnxruntime, sherpa_onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("sherpa_onnx")

NOISE = np.random.default_rng(0).normal(0, 0.02, 10**5)
CLIPS = [tone_audio(text) for text in ("ONE SIX TWO FOUR", "FIVE TWO")]
CLIPS = [(clip + NOISE[: len(clip)]).astype(np.float32) for clip in CLIPS]
KINDS = ("parakeet", "parakeet-rnnt", "parakeet-ctc", "nemotron-3.5", "wav2vec2", "w2v-bert-ctc")


def save_lively(folder, kind):
    """No token is favoured, blank wins about half of the time, and the special tokens never do."""
    model, path = load_model(save_tiny_model(folder, kind)), folder / "model.safetensors"
    features, size = model.encoder.front_end(CLIPS[0])[None], model.config.vocab_size
    with torch.no_grad():
        x = model.encoder(features, torch.tensor([features.size(1)]))[0][0]
        logits = (
            model.ctc_output(x) if model.ctc_output else model.joiner(x, model.decoder(torch.arange(size)[:, None]))
        )
    logits = logits.reshape(-1, logits.size(-1))
    change = -logits.mean(dim=0)
    change[1:4] -= 9
    change[0] += (logits + change)[:, :size].amax(dim=1).median()
    weights, order = load(path.read_bytes()), published_order(len(change), model.config.top.blank)
    (name,) = weights.keys() & {"ctc_head.bias", "lm_head.bias", "joint.head.bias"}
    weights[name][order] += change
    save_file(weights, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(path)
    return folder


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for kind in KINDS:
        model = save_lively(root / f"{kind}-published", kind)
        assert main(["export", "--checkpoint", str(model), "--out-dir", str(root / kind)]) == 0
    return root


def files_in(folder, int8=False):
    found = {path.name.partition("-")[0]: str(path) for path in folder.glob("*.onnx") if (".int8" in path.name) == int8}
    return found | {"tokens": str(folder / "tokens.txt")}


def sherpa_features(samples, kind, bins=80):
    """Unlike NVIDIA's, they have Kaldi's frames, and for an offline transducer its window and top frequency too."""
    is_kaldis = kind in ("parakeet", "parakeet-rnnt")
    padded = torch.from_numpy(np.pad(samples, (120, 400), "symmetric"))
    frames = padded.unfold(0, 400, 160)[: (len(samples) + 80) // 160]
    frames = frames - 0.97 * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
    window = torch.hann_window(400, periodic=False) ** 0.85 if is_kaldis else torch.hann_window(400)
    filters = mel_filter_bank(257, bins, 0, 7600 if is_kaldis else 8000, 16000, "slaney", "slaney")
    logs = (torch.fft.rfft(frames * window, 512).abs().square() @ torch.from_numpy(filters).float() + 2**-24).log()
    return logs if kind.startswith("nemotron") else (logs - logs.mean(dim=0)) / (logs.std(dim=0, correction=0) + 1e-5)


@torch.no_grad()
def our_texts(folder, kind, language):
    """Of the frames that sherpa-onnx decodes, with its limit of tokens in each."""
    trained, texts = open_model(folder, language=language), []
    encoder, config = trained.model.encoder, SearchConfig(max_sym_per_frame=5 if kind == "parakeet" else None)
    for clip in CLIPS:
        features = encoder.front_end(clip) if kind.startswith("w") else sherpa_features(clip, kind)
        output, frames = encoder(features[None], torch.tensor([len(features)]))
        if kind == "parakeet-ctc":
            frames[0] = len(features) // 8
        elif encoder.can_stream:
            frames[0] = (len(features) - 1) // encoder.chunk_shift * encoder.chunk_shift // 8
        tokens = Searcher(trained.model, config)(output, frames)[0].tokens
        texts.append(" ".join(trained.tokenizer.decode(tokens).split()))
    assert len(set("".join(texts))) > 3
    return texts


def sherpa_texts(folder, kind, language, int8=False):
    files, offline = files_in(folder, int8), sherpa_onnx.OfflineRecognizer
    if kind.startswith("nemotron"):
        recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(**files)
    elif "ctc" in files:
        layout = {"wav2vec2": "omnilingual_asr", "w2v-bert-ctc": "w2v_bert", "parakeet-ctc": "nemo"}[kind]
        recognizer = getattr(offline, f"from_{layout}_ctc")(*files.values())
    else:
        recognizer = offline.from_transducer(**files, model_type="nemo_transducer")
    streams = [recognizer.create_stream() for _ in CLIPS]
    for stream, clip in zip(streams, CLIPS, strict=True):
        stream.accept_waveform(16000, clip)
    if isinstance(recognizer, offline):
        recognizer.decode_streams(streams)
        return [" ".join(stream.result.text.split()) for stream in streams]
    for stream in streams:
        stream.set_option("language", language or "auto")
        stream.input_finished()
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    return [" ".join(recognizer.get_result(stream).split()) for stream in streams]


@pytest.mark.parametrize(("kind", "language"), [*((kind, None) for kind in KINDS), ("nemotron-3.5", "de")])
def test_sherpa_onnx_gives_our_texts_on_its_own_features(exports, kind, language):
    for theirs, ours in zip(*(run(exports / kind, kind, language) for run in (sherpa_texts, our_texts)), strict=True):
        assert theirs == (ours.removeprefix(".") if kind.startswith("nemotron") else ours)  # its streams drop that
    assert any(sherpa_texts(exports / kind, kind, language, int8=True))


def test_a_language_prompt_matters(exports):
    folder = exports / "nemotron-3.5"
    told, untold = (sherpa_texts(folder, "nemotron-3.5", language)[0] for language in ("de", None))
    assert SequenceMatcher(None, told, untold, False).ratio() < 0.9


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "nemotron-3.5"])
def test_our_searches_run_on_the_onnx_encoder(exports, kind):
    for flags in ({}, {"hotwords": ["two"]}):
        plain, ours = (Transcriber(exports / kind, onnx=onnx, **flags) for onnx in (None, "float32"))
        assert [one.text for one in ours.transcribe(CLIPS)] == [one.text for one in plain.transcribe(CLIPS)]


@pytest.mark.parametrize("kind", ["parakeet", "nemotron-3.5"])
@torch.no_grad()
def test_int8_is_near_and_does_not_depend_on_the_batch(exports, kind):
    plain, int8 = (open_model(exports / kind, onnx=onnx).model.encoder for onnx in (None, "int8"))
    features, lengths = plain.front_end(CLIPS[0])[None, :144], torch.tensor([144, 140])
    alone, expected = (encoder(features, lengths[:1])[0][:, :18] for encoder in (int8, plain))  # the whole chunks
    assert 1e-4 < (alone - expected).norm() / expected.norm() < 0.05
    torch.testing.assert_close(int8(torch.cat([features, 9 * features]), lengths)[0][:1, :18], alone)


def test_a_stream_runs_on_the_onnx_encoder(exports):
    streams = [Transcriber(exports / "nemotron-3.5", "de", onnx).stream() for onnx in (None, "float32")]
    for stream in streams:
        stream.accept(CLIPS[0], 16000)
    assert streams[1].finish().text == streams[0].finish().text != ""


def test_onnx_needs_the_files_of_the_same_export(exports, tmp_path):
    with pytest.raises(UserError, match="needs an export"):
        open_model(exports / "parakeet-published", onnx="int8")
    with pytest.raises(UserError, match="has other chunks"):
        open_model(exports / "nemotron-3.5", onnx="int8", chunk_size=4)
    (graph,) = (folder := shutil.copytree(exports / "parakeet", tmp_path / "copy")).glob("encoder*.int8.onnx")
    graph.write_bytes(graph.read_bytes()[:999])
    with pytest.raises(UserError, match="cannot be loaded"):
        open_model(folder, onnx="int8")
    graph.unlink()
    with pytest.raises(UserError, match="has no int8 ONNX files"):
        open_model(folder, onnx="int8")
    shutil.copy(exports / "parakeet-rnnt/pretrained.pt", folder)
    with pytest.raises(UserError, match="of other weights"):
        open_model(folder, onnx="float32")


def test_a_graph_that_cannot_be_told_the_language_refuses_it(exports, tmp_path):
    flags = ["--out-dir", str(tmp_path), "--streaming", "false", "--int8", "false"]
    assert main(["export", "--checkpoint", str(exports / "nemotron-3.5-published"), *flags]) == 0
    with pytest.raises(UserError, match="streaming ONNX files can be told a language"):
        open_model(tmp_path, onnx="float32", language="de")


def test_a_duration_that_the_model_lacks_is_never_the_best_jump(exports):
    model = load_model(exports / "parakeet")
    model.topology, size = with_durations([0, 1, 2, 4, 8]), model.config.vocab_size
    sides = torch.randn(2, 3, model.config.joiner_dim, 1, generator=torch.Generator().manual_seed(0))
    jumps = nemo_layout.joiner(model).run(*sides)[0][:, 0, 0, size:]
    assert jumps[:, [0, 1, 2, 4, 8]].equal(model.joiner(*sides[..., 0], project_input=False)[:, size:])
    assert jumps[:, [3, 5, 6, 7]].max() < -50


def test_sherpa_onnx_refuses_files_whose_features_it_cannot_make(tmp_path):
    model = build(save_tiny_model(tmp_path / "whisper"), head_dim=16, head_layers=1, vocab_size=9)
    Checkpoint.of_model(model, word_tokenizer().to_bytes(), "en").write(tmp_path / "model.pt")
    assert main(["export", "--checkpoint", str(tmp_path / "model.pt"), "--int8", "false"]) == 0
    load = f"import sherpa_onnx; sherpa_onnx.OfflineRecognizer.from_transducer(**{files_in(tmp_path / 'export')!r})"
    ended = subprocess.run([sys.executable, "-c", load], capture_output=True, text=True, check=False)
    assert ended.returncode and "vocab_size" in ended.stderr
