import io
import json
import signal
import sys

import numpy as np
import pytest
import soundfile
import torch

from icefall_stable import Transcriber
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.cli.main import main
from icefall_stable.decoding.delay import DelayMeter, read_ctm
from icefall_stable.decoding.recognizer import Recognizer, StreamingRecognizer
from icefall_stable.decoding.search.config import Hypothesis, SearchConfig
from icefall_stable.decoding.transcribe.chunks import Chunker, PauseCutter
from icefall_stable.errors import UserError
from icefall_stable.features.sound import Sound
from icefall_stable.features.speech import SegmentConfig
from icefall_stable.model.topology import REGULAR
from icefall_stable.model.transducer import Transducer
from icefall_stable.model.zipformer.family import ZipformerConfig
from tests.model.toy_family import Spectrum
from tests.model.zipformer.helpers import make_model
from tests.support.corpus import tone_audio, word_tokenizer, write_audio
from tests.support.decoding import small_model, some_text, train_on_tones
from tests.support.speech import music, spoken

LINES = ["ONE FIVE THREE", "SIX TWO", "FOUR ONE TWO FIVE"]


def causal_model(vocab_size):
    torch.manual_seed(0)
    sizes = {"encoder_dim": "32", "encoder_unmasked_dim": "32", "feedforward_dim": "32", "embed_channels": 8}
    sizes |= {"downsampling_factor": "1", "num_encoder_layers": "1", "num_heads": "1", "cnn_module_kernel": "3"}
    sizes |= {"decoder_dim": 32, "joiner_dim": 32, "chunk_size": "8", "left_context_frames": "16", "context_size": 1}
    return Transducer(ZipformerConfig(vocab_size=vocab_size, causal=True, ctc_head=True, **sizes), REGULAR).eval()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("causal") / "epoch-1.pt"
    Checkpoint.of_model(train_on_tones(causal_model), word_tokenizer().to_bytes(), "en").write(path)
    return path


@pytest.fixture(scope="module")
def transcriber(checkpoint):
    return Transcriber(checkpoint)


@pytest.fixture
def run(checkpoint, capsys, monkeypatch):
    def run(*arguments, given=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given)))
        status = main(["transcribe", "--checkpoint", str(checkpoint), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def talk(rate=16000):
    quiet = np.random.default_rng(0).normal(0, 1e-3, rate)
    return np.concatenate([part for text in LINES for part in (quiet, tone_audio(text, rate))][1:])


def streamed(transcriber, pieces, rate=16000):
    stream = transcriber.stream()
    for piece in pieces:
        stream.accept(piece, rate)
    return stream.finish()


@pytest.mark.parametrize(("rate", "method"), [(16000, "greedy_search"), (44100, "modified_beam_search")])
def test_how_the_audio_is_cut_changes_nothing(checkpoint, rate, method):
    transcriber, samples = Transcriber(checkpoint, decoding_method=method), talk(rate)
    whole = streamed(transcriber, [samples], rate)
    assert [set(line.text.split()) for line in whole.segments] == [set(line.split()) for line in LINES]
    assert whole.duration == pytest.approx(len(samples) / rate, abs=0.01)
    cuts = np.sort([0, 0, 1, 2, *np.random.default_rng(0).integers(len(samples), size=60)])
    assert streamed(transcriber, np.split(np.stack([samples] * 2, axis=1), cuts), rate) == whole


@pytest.mark.parametrize("length", [0, 70, 4000, 16001])
@pytest.mark.parametrize("front_end", [None, Spectrum()])
def test_chunks_hold_the_features_of_the_whole(length, front_end):
    encoder = causal_model(9).encoder
    encoder.front_end = front_end or encoder.front_end
    samples, chunker = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32), Chunker(encoder)
    whole, chunks = encoder.front_end(samples), []
    for piece in np.array_split(samples, 7):
        chunker.add(piece, 16000)
        while chunker.has_chunk:
            chunks.append(chunker.take())
    chunker.end()
    assert chunker.num_frames == len(whole)
    while len(chunks) * encoder.chunk_shift < len(whole):
        chunks.append(chunker.take())
    for number, chunk in enumerate(chunks):
        expected = whole[number * encoder.chunk_shift :][: encoder.chunk_frames]
        torch.testing.assert_close(chunk[: len(expected)], expected, atol=1e-4, rtol=0)


def test_text_comes_as_the_audio_does(transcriber):
    stream, texts = transcriber.stream(), []
    for piece in np.split(tone_audio(LINES[0]), 13):
        stream.accept(piece)
        texts.append(stream.text)
    assert list(dict.fromkeys(texts)) == ["", "ONE", "ONE FIVE", LINES[0]]
    assert stream.take_lines() == []
    stream.accept(np.random.default_rng(0).normal(0, 1e-3, 24000))
    assert [line.text for line in stream.take_lines()] == [LINES[0]]
    assert stream.finish().text == stream.text == ""
    with pytest.raises(UserError, match="has finished"):
        stream.accept(np.zeros(10))


def test_speech_without_pauses_keeps_lines_and_state_small(checkpoint):
    text, stream = some_text(np.random.default_rng(0), 30), Transcriber(checkpoint, max_segment=2).stream()
    sizes = [part.shape for part in stream._state]
    stream.accept(tone_audio(text))
    assert [part.shape for part in stream._state] == sizes and len(stream._inlet._held) < 8000
    result = stream.finish()
    assert result.text == text and all(line.end - line.start < 2.4 for line in result.segments)
    assert [word.start for word in result.words] == pytest.approx(0.1 + 0.4 * np.arange(30), abs=0.15)


def test_streams_in_a_batch_give_what_they_give_alone(transcriber):
    clips = [talk(), tone_audio("TWO"), tone_audio("SIX ONE FOUR"), np.zeros(0)]
    streams = [transcriber.stream() for _ in clips]
    for pieces in zip(*(np.array_split(clip, 5) for clip in clips), strict=True):
        transcriber.accept(streams, pieces)
    assert [stream.finish().text for stream in streams] == [" ".join(LINES), "TWO", "SIX ONE FOUR", ""]


def test_samples_that_are_refused_do_no_harm(transcriber):
    first, second = np.array_split(tone_audio(LINES[0]), 2)
    stream, other = transcriber.stream(), transcriber.stream()
    stream.accept(first)
    for call, message in [
        (lambda: transcriber.accept([stream, other], [second, np.full(9, np.nan)]), "not a number"),
        (lambda: transcriber.accept([stream, stream], [second, second]), "only once"),
        (lambda: stream.accept(second, 8000), "began at 16000 Hz"),
        (lambda: stream.accept(np.stack([second, second])), "Transpose"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    stream.accept(second)
    assert stream.finish().text == LINES[0]


@pytest.mark.parametrize("way", ["causal stream", "stream from pause to pause", "file"])
@pytest.mark.parametrize("backdrop", ["quiet", "hiss", "music"])
def test_a_model_that_babbles_is_heard_only_where_somebody_speaks(tmp_path, way, backdrop):
    model = causal_model(9) if way == "causal stream" else small_model(9)
    model.joiner.output_linear.bias.data[:3] -= 9
    Checkpoint.of_model(model, word_tokenizer().to_bytes(), "en").write(tmp_path / "model.pt")
    speech = np.concatenate([np.pad(spoken(number), (0, 6 * 16000)) for number in (0, 1)])
    noise = music(len(speech)) if backdrop == "music" else np.random.default_rng(0).normal(size=len(speech))
    samples = speech + noise * spoken(0).std() / noise.std() * (0.003 if backdrop == "quiet" else 0.5)
    transcriber = Transcriber(tmp_path / "model.pt")
    found = transcriber.transcribe(samples) if way == "file" else streamed(transcriber, np.array_split(samples, 50))
    starts = np.array([word.start for word in found.words])
    loud = np.flatnonzero(np.abs(speech) > 0.2)[::50] / 16000
    distances = np.abs(starts[:, None] - loud)
    assert distances.min(axis=0).max() < 0.2 and distances.min(axis=1).max() < 2
    assert 8 < found.silence < 13


def test_files_and_standard_input(run, tmp_path):
    soundfile.write(path := tmp_path / "talk.flac", talk(), 16000)
    expected, pcm = "".join(f"{line}\n" for line in LINES), (talk(22050) * 32767).astype("<i2").tobytes()
    assert run("--stream", path)[:2] == (0, expected)
    assert run("--stream", "--sample-rate", 22050, "-", given=pcm + b"\0")[:2] == (0, expected)
    events = [json.loads(line) for line in run("--stream", "--json", path)[1].splitlines()]
    assert [event["text"] for event in events if event["final"]] == LINES and events[0]["text"] == "ONE"
    assert run("--stream", "--srt", "--chunk-size", 16, path)[1].count("-->") == 3
    status, out, err = run("--stream", tmp_path / "missing.wav", write_audio(tmp_path / "a.wav", "SIX TWO"))
    assert status == 1 and out.endswith("a.wav\tSIX TWO\n") and "missing.wav does not exist" in err
    for file in (path, *(write_audio(tmp_path / f"a.{suffix}") for suffix in ("mp3", "au", "nist", "caf"))):
        assert "not bare samples" in run("--stream", "-", given=file.read_bytes())[2]
    assert "too short to decode" in run("--stream", "-", given=b"")[2]
    assert run("-")[0] == run("--stream", "--sample-rate", 8000, path)[0] == 2
    assert run("--stream", "--chunk-size", -1, path)[0] == 2


@pytest.mark.parametrize(
    ("form", "number"), [("srt", signal.SIGINT), ("vtt", signal.SIGTERM), ("textgrid", signal.SIGHUP)]
)
def test_a_live_stream_that_is_stopped_keeps_what_it_heard(run, monkeypatch, form, number):
    def stopped(pipe):
        yield np.frombuffer(pipe.read(), "<i2")
        signal.raise_signal(number)

    pcm = (talk() * 32767).astype("<i2").tobytes()
    whole = run("--stream", f"--{form}", "-", given=pcm)[1]
    assert all(line in whole for line in LINES) and (form != "srt" or "\n\n3\n00:" in whole)
    monkeypatch.setattr("icefall_stable.decoding.transcribe.recordings.pcm_samples", stopped)
    handlers = {one: signal.signal(one, signal.SIG_DFL) for one in (signal.SIGHUP, signal.SIGINT)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits that these are ignored
    try:
        assert run("--stream", f"--{form}", "-", given=pcm)[:2] == (128 + number, whole)
    finally:
        for one, handler in handlers.items():
            signal.signal(one, handler)


def test_a_terminal_has_its_line_rewritten(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = run("--stream", write_audio(tmp_path / "a.wav", LINES[0]))[1].split("\r\x1b[K")
    assert "ONE FIVE" in shown and shown[-2:] == [f"{LINES[0]}\n", ""]


def test_a_model_that_is_not_causal_streams_from_pause_to_pause(tone_checkpoint):
    transcriber, pause = Transcriber(tone_checkpoint), np.concatenate([tone_audio("", seed=seed) for seed in range(8)])
    samples = np.concatenate([pause, pause, *(part for line in LINES for part in (tone_audio(line), pause))])
    stream, whole, lines = transcriber.stream(), transcriber.stream(), []
    for start in range(0, len(samples), 1234):
        stream.accept(samples[start : start + 1234])
        lines += [(line, stream.seconds) for line in stream.take_lines()]
    assert [line.text for line, _ in lines] == LINES and not stream.finish().words
    assert all(0 < seconds - line.words[-1].start < 1.5 for line, seconds in lines)
    whole.accept(samples)
    assert whole.finish().words == tuple(word for line, _ in lines for word in line.words)


def test_speech_without_a_pause_is_cut_at_the_longest_segment(tone_checkpoint):
    stream, text = Transcriber(tone_checkpoint, max_segment=3).stream(), some_text(np.random.default_rng(0), 24)
    stream.accept(tone_audio(text))
    assert len(stream.text.split()) >= 16
    transcript = stream.finish()
    assert transcript.text == text and all(line.end - line.start <= 3 for line in transcript.segments)


def test_a_model_that_is_not_causal_has_no_chunks(tone_checkpoint, tmp_path, capsys):
    flags = ["--checkpoint", str(tone_checkpoint), "--chunk-size", "16"]
    assert main(["transcribe", *flags, str(write_audio(tmp_path / "a.wav"))]) == 2
    assert "--causal true" in capsys.readouterr().err


def test_utterances_run_in_chunks_as_they_do_whole():
    model = make_model(causal=True)
    model.encoder.set_chunking(16, 32)
    utterances = [torch.randn(frames, 80) * 3 - 6 for frames in (50, 205, 141)]
    (whole, lengths), (chunked, own_lengths) = (
        kind(model, SearchConfig()).encode(utterances) for kind in (Recognizer, StreamingRecognizer)
    )
    assert torch.equal(lengths, own_lengths)
    for row, features in enumerate(utterances):
        inside = (len(features) - 13) // 32 * 8  # the frames of the chunks that end before the utterance does
        torch.testing.assert_close(chunked[row, :inside], whole[row, :inside], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("language", "last"), [("en", "3"), ("fr", "three")])  # French is scored in lower case
def test_the_delay_of_words(tmp_path, language, last):
    (ctm := tmp_path / "true.ctm").write_text(f";; true\na 1 0.1 0.3 one\na 1 0.5 0.3 Two,\na 1 0.9 0.3 {last}\n")
    tokenizer = word_tokenizer()
    meter = DelayMeter(Recognizer(causal_model(9), SearchConfig()), tokenizer, language, read_ctm(ctm))
    found = Hypothesis(tokenizer.encode("ONE SIX THREE"), [5, 15, 30], [0.0] * 3)
    meter.add("a", Sound(tone_audio("ONE TWO THREE")), found)
    # Frames 5 and 30 are at 0.2 and 1.2 s. Chunks of 0.16 s read 0.29 s, so theirs have come at 0.45 and 1.41 s.
    means = {name: figures["mean"] for name, figures in meter.summary().items()}
    assert means == {"emitted": 0.2, "shown": 0.43, "last_word": pytest.approx(0.21, abs=0.04)}
    ctm.write_text("a 1 soon 0.3 one\n")
    with pytest.raises(UserError, match="line 1"):
        read_ctm(ctm)


def test_a_stream_takes_hotwords_and_ctc_rescoring_and_lists_its_best_texts(checkpoint):
    def streamed(**search):
        stream = Transcriber(checkpoint, nbest=3, ctc_weight=0.3, **search).stream()
        stream.accept(np.concatenate([tone_audio(""), tone_audio(LINES[0])]))
        return stream.finish()

    plain, favoured = streamed(), streamed(hotwords=["one five :2", "three two"])
    assert plain.text == favoured.text == LINES[0]
    for transcript, bonus in ((plain, 0), (favoured, 4)):
        best, *others = transcript.nbest[0].alternatives
        assert (best.text, best.bonus, len(others)) == (LINES[0], bonus, 2)
    assert "FIVE" not in streamed(hotwords=["five :-20"]).text


def test_decode_gives_the_same_in_streams_and_reports_the_delay(checkpoint, tone_checkpoint, tmp_path, capsys):
    rows = [f"{write_audio(tmp_path / f'{number}.wav', text).name},{text}" for number, text in enumerate(LINES)]
    (table := tmp_path / "table.csv").write_text("\n".join(["audio,text", *rows]))
    (ctm := tmp_path / "true.ctm").write_text("1 1 0.1 0.3 SIX\n1 1 0.5 0.3 TWO\n")
    common = ["decode", str(table), "--exp-dir", str(tmp_path), "--chunk-size", "16", "--word-times", str(ctm)]
    for folder, flags in [("", []), ("streaming", ["--stream", "--num-decode-streams", "2"])]:
        assert main([*common, "--checkpoint", str(checkpoint), *flags]) == 0
        (path,) = (tmp_path / folder / "greedy_search").glob("scores-*-chunk-16.json")
        scores = json.loads(path.read_text())
        assert scores["wer"] == 0 and [figures["count"] for figures in scores["delay"].values()] == [3, 2, 2]
        assert "after the speech ends" in capsys.readouterr().err
    assert main([*common[:4], "--checkpoint", str(tone_checkpoint), "--stream"]) == 2


def test_a_breath_between_two_cuts_is_no_voice_but_a_short_word_is():
    quiet = np.random.default_rng(0).normal(0, 1e-3, 24000)
    samples = np.concatenate([tone_audio("ONE TWO SIX"), quiet, tone_audio("TWO"), quiet])
    samples[24800:26000] += 0.012 * np.sin(0.2 * np.arange(1200))
    (cutter := PauseCutter(SegmentConfig())).add(samples.astype(np.float32), 16000)
    cutter.end()
    assert [segment.voiceless for segment in cutter.take()] == [False, True, False]
