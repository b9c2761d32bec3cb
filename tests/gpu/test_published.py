import pytest
import torch
from torch.backends.cuda import matmul

from icefall_stable import Transcriber, open_model
from icefall_stable.decoding.recognizer import Recognizer, batch_seconds
from icefall_stable.decoding.search.config import SearchConfig
from tests.support.corpus import tone_audio
from tests.support.pretrained_models import save_tiny_model

pytest.importorskip("transformers")


@pytest.mark.parametrize("kind", ["parakeet", "nemotron-3.5"])
@torch.no_grad()
def test_a_published_model_on_a_gpu_agrees_with_the_cpu(tmp_path, kind):
    opened = [open_model(save_tiny_model(tmp_path / device, kind), device=device) for device in ("cpu", "cuda")]
    cpu, gpu = (each.model.encoder for each in opened)
    features, lengths = torch.randn(2, 120, 80, generator=torch.Generator().manual_seed(0)), torch.tensor([120, 57])
    torch.testing.assert_close(gpu(features.cuda(), lengths)[0].cpu(), cpu(features, lengths)[0], atol=1e-2, rtol=1e-2)
    transcriber = Transcriber(opened[1])
    stream = transcriber.stream()
    stream.accept(tone_audio("ONE"))
    assert stream.finish().duration == transcriber.transcribe(tone_audio("ONE")).duration


def test_inference_takes_larger_batches_on_tensor_cores_and_leaves_the_setting_as_it_was(tmp_path):
    model, seen = open_model(save_tiny_model(tmp_path, "parakeet"), device="cuda").model, []
    model.encoder.backbone.layers[0].register_forward_pre_hook(lambda *_: seen.append(matmul.allow_tf32))
    Recognizer(model, SearchConfig()).encode([torch.randn(50, 80)])
    assert seen == [True] and not matmul.allow_tf32
    assert batch_seconds(model) == 240
