import http.client
import io
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionVerbose
from websockets.exceptions import ConnectionClosed, InvalidStatus

from icefall_stable import Transcriber
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.cli.main import main
from icefall_stable.errors import UserError
from icefall_stable.serve.config import KEY_VARIABLE, ServeConfig, bind
from icefall_stable.serve.live import MAX_MESSAGE_BYTES
from tests.decoding.test_streams import causal_model, talk
from tests.support.corpus import WORDS, tone_audio, word_tokenizer, write_audio
from tests.support.decoding import some_text, train_on_tones
from tests.support.media import write_media
from tests.support.server import form, messages, serving, wait_for

TEXT = "ONE FIVE THREE"
PAGE, OTHER_PAGE = "https://app.example", "https://other.example"
PLACES = 12


def encoded(samples, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=kind)
    return file.getvalue()


CLIP = encoded(tone_audio(TEXT))


@pytest.fixture(scope="module")
def server(tone_checkpoint, tmp_path_factory):
    """With no key, and a model that is not causal."""
    limits = ("--max-upload-mb", 2, "--max-audio-minutes", 0.5, "--max-requests", PLACES)
    log = tmp_path_factory.mktemp("serve") / "log"
    with serving(log, "--checkpoint", tone_checkpoint, "--allow-origins", f"{PAGE}/", *limits) as server:
        yield server
        wait_for(lambda: server.in_hand() == 0)
        assert "Traceback" not in log.read_text()
        assert "ERROR" not in log.read_text()


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    """The flags of a causal model, with hotwords and a language model."""
    folder, generator = tmp_path_factory.mktemp("causal"), np.random.default_rng(0)
    Checkpoint.of_model(train_on_tones(causal_model), word_tokenizer().to_bytes(), "en").write(folder / "causal.pt")
    (folder / "hotwords").write_text("FIVE :-20\n")
    (folder / "text").write_text("".join(f"{some_text(generator, 5)}\n" for _ in range(100)))
    model = ["--checkpoint", str(folder / "causal.pt")]
    assert main(["train-lm", str(folder / "text"), *model, "--out", str(folder / "lm.arpa")]) == 0
    return [*model, "--hotwords", str(folder / "hotwords"), "--lm", str(folder / "lm.arpa")]


@pytest.fixture(scope="module")
def locked(steered, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("serve") / "log", *steered, key="open-sesame") as server:
        yield server


def client_of(server, key="any"):
    plain = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0, http_client=plain)


@pytest.fixture(scope="module")
def create(server):
    with client_of(server) as client:
        yield lambda file, **fields: client.audio.transcriptions.create(file=file, model="any", **fields)


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(["transcribe", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def error_of(answer):
    return answer[0], json.loads(answer[2])["error"]["code"]


def refusal_of_live(server, *arguments, **options):
    with pytest.raises(InvalidStatus) as caught, server.live(*arguments, **options):
        pass
    return caught.value.response.status_code


def send(live, samples, size=8000):
    for start in range(0, len(samples), size):
        live.send(samples[start : start + size].astype("<f4").tobytes())


def heard(server, samples, *arguments, **options):
    with server.live(*arguments, **options) as live:
        send(live, samples)
        live.send("Done")
        *results, last = messages(live)
    assert (last, live.close_code) == ("Done!", 1000)
    return results


def lines_of(results):
    return [result["text"] for result in results if result["is_final"]]


def test_the_openai_client_gets_what_transcribe_prints(create, tone_checkpoint, tmp_path, capsys):
    path = write_media(tmp_path / "talk.m4a", np.tile(talk(44100)[:, None], 2), rate=44100)
    for name, flags in {"text": [], "srt": ["--srt"], "vtt": ["--vtt"]}.items():
        assert create(path, response_format=name) == printed(capsys, "--checkpoint", tone_checkpoint, path, *flags)
    expected = json.loads(printed(capsys, "--checkpoint", tone_checkpoint, path, "--json"))
    assert expected["text"].startswith(TEXT)
    assert create(path, language="en", prompt="x", temperature=0).text == expected["text"]
    verbose = create(path, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.duration) == ("en", expected["duration"])
    assert [word.to_dict() for word in verbose.words] == expected["words"]
    assert " ".join(segment.text for segment in verbose.segments) == verbose.text == expected["text"]
    assert create(path, response_format="verbose_json").words is None


def test_models_and_health(server):
    with client_of(server) as client:
        assert [model.id for model in client.models.list()] == ["epoch-1"]
    assert json.loads(server.call(path="/health")[2])["status"] == "ok"
    assert error_of(server.call(path="/docs")) == (404, "invalid_request")


@pytest.mark.parametrize(
    ("audio", "fields", "param"),
    [
        (b"", {}, "file"),
        (b"not audio" * 100, {}, "file"),
        (CLIP[: len(CLIP) // 2], {}, "file"),
        (encoded(np.full(16000, np.nan), subtype="FLOAT"), {}, "file"),
        (CLIP, {"response_format": "diarized_json"}, "response_format"),
        (CLIP, {"timestamp_granularities": ["letter"]}, "timestamp_granularities"),
        (CLIP, {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (CLIP, {"stream": True}, "stream"),
        (CLIP, {"language": "../klingon"}, "language"),
    ],
    ids=["empty", "text", "cut", "nan", "format", "granularity", "words-in-json", "stream", "language"],
)
def test_errors_have_openais_form(create, audio, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create(audio, **fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_what_has_no_effect_is_named_once(server):
    body = form(CLIP, hotwords="ONE", **{"odd\x1b[2J": "1"})
    assert [server.call(body)[0] for _ in range(2)] == [200, 200]
    assert [server.log.read_text().count(text) for text in ("`hotwords`", "`odd\\x1b`", "\x1b")] == [1, 1, 0]


def test_a_track_that_is_not_heard_is_named(server, create, tmp_path):
    path = write_media(tmp_path / "a.mkv", tone_audio(TEXT), tone_audio("TWO"), codec="flac", languages=("eng", "deu"))
    assert create(path).text == TEXT
    assert "0 (eng), 1 (deu), only 0 is heard.\n" in server.log.read_text()


def test_a_broken_form_is_the_clients_error(server):
    for body in (b"", b"no form", form(CLIP)[:-30], form(CLIP)[:-4] + form(CLIP)[17:]):
        assert server.call(body)[0] == 400


def test_a_bad_clip_fails_only_its_own_request(server):
    texts = [some_text(np.random.default_rng(seed), 2 + seed) for seed in range(7)]
    clips = [encoded(tone_audio(text)) for text in texts]
    clips.insert(3, encoded(np.full(16000, np.inf), subtype="FLOAT"))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(server.call, map(form, clips)))
    assert error_of(answers.pop(3)) == (400, "invalid_file")
    assert [json.loads(body)["text"] for _, _, body in answers] == texts


def test_nothing_that_a_request_names_is_opened(server, tmp_path):
    path = write_audio(tmp_path / "private.mp3", TEXT)
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        address = f"http://127.0.0.1:{decoy.getsockname()[1]}/a.mp3"
        for name in (path, f"file://{path}", address):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{name}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{name}'\n", str(name)):
                body = form(playlist.encode()).replace(b'filename="audio"', b'filename="a.m3u8"')
                assert error_of(server.call(body)) == (400, "invalid_file")
            as_field = form(str(name).encode()).replace(b'; filename="audio"', b"")
            assert error_of(server.call(as_field)) == (400, "missing_file")
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()


def test_size_and_duration_are_limited(server, tmp_path):
    large = form(bytes(2_000_001))
    with server.begun(large, 0) as connection:
        assert connection.getresponse().status == 413
    assert error_of(server.call(iter([large]))) == (413, "request_too_large")  # in chunks, with no stated length
    quiet = np.zeros(31 * 16000)
    for audio in (encoded(quiet, "FLAC"), write_media(tmp_path / "a.m4a", quiet).read_bytes()):
        assert error_of(server.call(form(audio))) == (413, "audio_too_long")
    assert server.call(form(encoded(quiet[: 30 * 16000], "FLAC")))[0] == 200


def test_a_full_queue_refuses_and_dropped_connections_free_it(server, create):
    wait_for(lambda: server.in_hand() == 0)
    with ExitStack() as stack:
        stack.enter_context(server.live())
        for _ in range(PLACES - 1):
            stack.enter_context(server.begun(form(CLIP), 1000))
        wait_for(lambda: server.in_hand() == PLACES)
        with pytest.raises(openai.RateLimitError):
            create(CLIP)
        assert refusal_of_live(server) == 429
    wait_for(lambda: server.in_hand() == 0)
    with server.begun(form(CLIP), None), server.live() as live:
        send(live, talk())
        live.socket.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: server.in_hand() == 0)
    assert create(CLIP).text == TEXT


def test_other_sites_pages_are_kept_out(server):
    for origin in (OTHER_PAGE, "null", f"{PAGE}.other.example", "http://127.0.0.1:1"):
        assert error_of(server.call(form(CLIP), {"Origin": origin})) == (403, "origin_not_allowed")
        assert refusal_of_live(server, origin=origin) == 403
    rebound = f"other.example:{server.port}"
    assert error_of(server.call(form(CLIP), {"Host": rebound, "Origin": f"http://{rebound}"}))[1] == "host_not_allowed"
    assert error_of(server.call(None, {"Host": "127.0.0.1.other.example"}, "/v1/models"))[1] == "host_not_allowed"
    assert refusal_of_live(server, host="other.example", origin=f"http://{rebound}") == 403


def test_an_allowed_page_gets_in(server):
    status, headers, _ = server.call(form(CLIP), {"Origin": PAGE, "Host": f"localhost:{server.port}"})
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert [server.call(None, asking | {"Origin": one}, method="OPTIONS")[0] for one in (PAGE, OTHER_PAGE)] == [
        200,
        400,
    ]
    assert lines_of(heard(server, np.zeros(0), origin=PAGE)) == [""]


@pytest.mark.parametrize(
    "message", [b"abc", np.float32([np.nan]).tobytes(), (np.ones(8, "<i2") * 20000).tobytes(), "?"]
)
def test_a_live_client_is_told_of_bad_samples(server, message):
    with server.live() as live:
        send(live, tone_audio(TEXT))
        live.send(message)
        assert len(lines_of(messages(live))[0].split()) == 3
    assert live.close_code == 1003


def test_a_live_message_is_limited(server):
    with server.live() as live:
        with suppress(ConnectionClosed):
            live.send(bytes(MAX_MESSAGE_BYTES + 4))
        assert messages(live) == []
    assert live.close_code in (1009, 1006)  # the close frame is lost if the client is still sending


@pytest.mark.parametrize("causal", [False, True])
def test_live_clients_get_the_lines_of_stream(request, causal, tone_checkpoint, tmp_path, capsys):
    server = request.getfixturevalue("locked" if causal else "server")
    flags = request.getfixturevalue("steered") if causal else ["--checkpoint", tone_checkpoint]
    clips = [talk(), talk()[::-1][:-9000], tone_audio(TEXT)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda clip: heard(server, clip), clips))
    for clip, results in zip(clips, found, strict=True):
        (tmp_path / "a.wav").write_bytes(encoded(clip, subtype="FLOAT"))
        rows = map(json.loads, printed(capsys, *flags, "--stream", "--json", tmp_path / "a.wav").splitlines())
        expected, finals = [row for row in rows if row["final"]], [result for result in results if result["is_final"]]
        assert lines_of(results) == [row["text"] for row in expected] != []
        assert [result["segment"] for result in finals] == list(range(len(expected)))
        times = [result["start_time"] + time for result in finals for time in result["timestamps"]]
        assert times == pytest.approx([word["start"] for row in expected for word in row["words"]])


def test_a_causal_model_answers_before_the_line_ends(locked):
    with locked.live() as live:
        send(live, tone_audio("ONE TWO THREE"))
        first = json.loads(live.recv(60))
    assert (first["is_final"], first["segment"], first["text"].split()[0]) == (False, 0, "ONE")


def test_hotwords_and_a_language_model_steer_requests(locked, steered, tmp_path):
    path, options = write_audio(tmp_path / "a.wav", " ".join(WORDS)), {"hotwords": steered[3], "lm": steered[5]}
    expected = Transcriber(steered[1], **options).transcribe(path).text
    assert "FIVE" in Transcriber(steered[1]).transcribe(path).text
    assert "FIVE" not in expected
    for fields in ({}, {"language": "en"}):
        assert json.loads(locked.call(form(path.read_bytes(), **fields))[2]) == {"text": expected}


def test_the_key_is_needed_everywhere_but_for_health(locked):
    with client_of(locked, "wrong") as wrong, pytest.raises(openai.AuthenticationError):
        wrong.models.list()
    with client_of(locked, locked.key) as right:
        assert right.audio.transcriptions.create(file=CLIP, model="any").text
    none = {"Authorization": ""}
    assert error_of(locked.call(form(CLIP), none)) == (401, "invalid_api_key")
    assert locked.call(None, none, f"/v1/models?api_key={locked.key}")[0] == 401
    assert locked.call(None, none | {"Host": "speech.example"}, "/health")[0] == 200
    assert [refusal_of_live(locked, query, additional_headers={}) for query in ("", "?api_key=%C3%A9")] == [401, 401]
    assert heard(locked, tone_audio(TEXT), f"?api_key={locked.key}", additional_headers={})
    assert locked.key not in locked.log.read_text()


@pytest.mark.parametrize("key", ["", " "])
def test_only_loopback_goes_without_a_key(monkeypatch, capsys, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it must be refused first"))
    assert main(["serve", "--host", "0.0.0.0"]) == 2
    assert KEY_VARIABLE in capsys.readouterr().err


def test_bad_settings_are_named(server):
    with pytest.raises(UserError, match=f"--port {server.port} cannot be used"):
        bind(ServeConfig(port=server.port))
    for origin in ("*", "app.example", "https://app.example/page"):
        with pytest.raises(UserError, match="--allow-origins"):
            ServeConfig(allow_origins=origin)


@pytest.fixture
def doomed(steered, tmp_path):
    """It runs the causal model's export."""
    assert main(["export", *steered[:2], "--out-dir", str(tmp_path / "export")]) == 0
    with serving(tmp_path / "log", "--checkpoint", tmp_path / "export", "--onnx", "int8") as server:
        yield server


def test_an_export_is_served_from_onnx_and_sigterm_finishes_what_is_in_hand(doomed, tmp_path):
    body, transcriber = form(CLIP), Transcriber(tmp_path / "export", onnx="int8")
    (stream := transcriber.stream()).accept(talk())
    assert lines_of(heard(doomed, talk())) == [line.text for line in stream.finish().segments] != []
    assert json.loads(expected := doomed.call(body)[2])["text"] == transcriber.transcribe(tone_audio(TEXT)).text != ""
    assert json.loads(doomed.call(path="/v1/models")[2])["data"][0]["id"] == "pretrained-onnx-int8"
    with doomed.begun(body, 1000) as upload, doomed.live() as live:
        send(live, tone_audio("ONE TWO THREE"))
        assert not json.loads(live.recv(60))["is_final"]
        wait_for(lambda: doomed.in_hand() == 2)
        doomed.process.send_signal(signal.SIGTERM)
        assert lines_of(messages(live))[0].startswith("ONE")
        assert live.close_code == 1012
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            doomed.in_hand()
        upload.send(body[1000:])
        assert upload.getresponse().read() == expected
    assert doomed.process.wait(60) == 0
    assert "Traceback" not in doomed.log.read_text()
