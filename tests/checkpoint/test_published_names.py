"""How a name leads to a model, with a small hub of our own on this machine."""

import hashlib
import json
import logging
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch

from icefall_stable import Transcriber, open_model
from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.trained import open_tokenizer
from icefall_stable.checkpoint.tuned import WEIGHTS_NAME, WITH_LM, WITHOUT_LM, Tuned, read_tuned, store_tuned
from icefall_stable.cli.main import main
from icefall_stable.errors import UserError
from icefall_stable.export.export import ExportConfig, export
from tests.support.corpus import tone_audio, write_audio
from tests.support.pretrained_models import save_tiny_model

COMMIT = "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves each folder in `server.root` as acme/NAME, and keeps the paths that were asked for."""

    def do_GET(self):
        self.server.asked.append(path := urlsplit(self.path).path)
        _, name, kind, _, *file = path.removeprefix("/api/models")[1:].split("/")
        files = {each.name: each.read_bytes() for each in (self.server.root / name).glob("*")}
        if kind == "resolve":
            body = files[file[0]]
        elif kind == "tree":
            body = json.dumps([{"type": "file", "path": n, "size": len(b), "oid": _tag(b)} for n, b in files.items()])
        else:
            body = json.dumps({"id": f"acme/{name}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]})
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(200)
        for header in {"X-Repo-Commit": COMMIT, "ETag": _tag(body), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def _tag(contents):
    return hashlib.sha1(contents).hexdigest()


@pytest.fixture(scope="module")
def uploaded(tmp_path_factory, tone_checkpoint):
    root = tmp_path_factory.mktemp("uploaded")
    (save_tiny_model(root / "tiny", "parakeet") / "modeling.py").write_text("raise SystemExit")
    export(ExportConfig(root / "tones", checkpoints=CheckpointChoice.of(tone_checkpoint)))
    return root


@pytest.fixture
def asked(uploaded, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = uploaded, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server.asked
        server.shutdown()


def test_a_hub_id_is_downloaded_once_with_its_licence_and_without_its_code(asked, uploaded, caplog):
    caplog.set_level(logging.INFO)
    assert open_tokenizer("acme/tiny")[0].is_published and not any("safetensors" in path for path in asked)
    model = open_model("acme/tiny").model
    assert "model.safetensors of acme/tiny. Its licence is cc0-1.0" in caplog.text
    assert not any(path.endswith(".py") for path in asked)
    torch.testing.assert_close(model.state_dict(), open_model(uploaded / "tiny").model.state_dict())
    asked.clear()
    for name in ("acme/tiny", f"acme/tiny@{COMMIT}", "hf://acme/tiny"):
        assert open_model(name).model.config == model.config
    assert not asked


def test_our_own_export_opens_by_its_id(asked):
    assert Transcriber("acme/tones").transcribe(tone_audio("ONE TWO")).text == "ONE TWO"
    assert not any(path.endswith(".onnx") for path in asked)
    asked.clear()
    assert open_model("acme/tones").language == "en" and not asked
    for kind in ("int8", "float32"):
        asked.clear()
        assert Transcriber("acme/tones", onnx=kind).transcribe(tone_audio("ONE TWO")).text == "ONE TWO"
        (graph,) = {Path(path).name for path in asked if path.endswith(".onnx")}
        assert graph.startswith("encoder-") and ("int8" in graph) == (kind == "int8")
    asked.clear()
    assert open_model("acme/tones", onnx="int8").language == "en" and not asked


@pytest.mark.parametrize("by_path", [False, True])
def test_nothing_is_written_into_the_hubs_cache(asked, by_path):
    given = open_model("acme/tones").sources[-1].parent
    name, tuned = str(given) if by_path else "acme/tones", Path("exp/tones", WEIGHTS_NAME)
    store_tuned(replace(open_model(name), home=None), WITH_LM, Tuned({"lm_scale": 0.2}, "tones", "beam_search", 4, 1))
    before = {path: path.read_bytes() for path in given.iterdir()}
    assert read_tuned(open_model(name)).keys() == {WITH_LM}  # as if it had been uploaded with them
    Path("dev.csv").write_text(f"audio,text\n{write_audio(Path('a.wav'))},ONE TWO THREE\n")
    assert main(["decode", "dev.csv", "--tune", "--checkpoint", name]) == 0
    assert main(["export", "--checkpoint", name, "--onnx", "false"]) == 0
    assert {path: path.read_bytes() for path in given.iterdir()} == before and tuned.is_file()
    for model in (name, tuned.with_name("export")):
        assert read_tuned(open_model(model)).keys() == {WITH_LM, WITHOUT_LM}


@pytest.mark.parametrize(
    "name",
    [
        *("exp/epoch-3.pt", "exp/run", "exp2/run", "acme/tiny.pt", "acme/export", "./acme/tiny", "~/acme", "tiny"),
        *("here/tiny", "a/b/c", "patients/épreuve", Path("acme/tiny")),
    ],
)
def test_a_name_that_may_be_a_path_is_never_sent_to_the_hub(asked, name):
    Path("here").mkdir()
    with pytest.raises(UserError, match=Path(name).name):
        open_model(name)
    assert not asked


def test_what_is_not_a_whole_model_gets_one_message(uploaded, tmp_path):
    with pytest.raises(UserError, match=r"only an encoder here.*train --pretrained"):
        open_model(save_tiny_model(tmp_path / "encoder", "hubert"))
    with pytest.raises(UserError, match="--epoch, --iter and --avg do not apply"):
        open_model(uploaded / "tiny", avg=2)
    folder = shutil.copytree(uploaded / "tiny", tmp_path / "tiny")
    settings = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"blank_token_id": 99}, "no valid vocabulary"),
        ({"durations": [0, 1]}, "joint.head.weight does not have the shape"),
        ({"encoder_config": settings["encoder_config"] | {"num_hidden_layers": 4}}, r"layers\.3\..* is missing"),
        ({"encoder_config": settings["encoder_config"] | {"hidden_act": "gelu"}}, "'gelu' as its encoder's hidden_act"),
        ({"encoder_config": settings["encoder_config"] | {"num_attention_heads": 0}}, "num_attention_heads"),
    ]:
        (folder / "config.json").write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=message):
            open_model(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors").write_bytes((uploaded / "tiny/model.safetensors").read_bytes()[:-100])
    with pytest.raises(UserError, match="incomplete or damaged"):
        open_model(folder)
