import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from icefall_stable.checkpoint.contents import model_contents, write_checkpoint
from icefall_stable.data.audio import read_audio
from icefall_stable.features.fbank import compute_fbank
from tests.data.corpus import WORDS, tone_audio, word_tokenizer
from tests.decoding.helpers import small_model, some_text


def train_on_tones(build=small_model, **sizes):
    """A model that transcribes `tone_audio`, in about two seconds of training.

    It needs no alignment search: it learns to name the tone that it hears, unless that was its last token.
    """
    tokenizer, generator = word_tokenizer(), np.random.default_rng(0)
    model = build(tokenizer.vocab_size, **sizes)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.004)
    for step in range(120):
        texts = [some_text(generator, 2) for _ in range(3)]
        clips = [np.concatenate([tone_audio("", seed=step), tone_audio(text, seed=step)]) for text in texts]
        features = torch.stack([compute_fbank(clip) for clip in clips])
        encoder_out, _ = model.encoder(features, torch.full((3,), features.size(1)))
        heard = torch.zeros(encoder_out.shape[:2], dtype=torch.int64)
        tokens = torch.tensor([tokenizer.encode(text) for text in texts])
        heard[:, 5:12], heard[:, 15:22] = tokens[:, :1], tokens[:, 1:]
        last = torch.tensor([0, *tokenizer.encode(" ".join(WORDS))])
        contexts = torch.stack([torch.from_numpy(generator.integers(-1, tokenizer.vocab_size, len(last))), last], dim=1)
        contexts = contexts[:, -model.config.context_size :]
        logits = model.joiner(encoder_out[:, :, None], model.decoder(contexts, need_pad=False)[:, 0])
        wanted = heard[:, :, None] * (heard[:, :, None] != last)
        loss = F.cross_entropy(logits.flatten(0, 2), wanted.flatten())
        loss += F.cross_entropy(model.ctc_output(encoder_out).flatten(0, 1), heard.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@pytest.fixture(scope="session")
def tone_model():
    return train_on_tones(ctc_head=True)


@pytest.fixture(scope="session")
def small_corpus_model():
    """Shaped as training shapes a model for a small corpus by default."""
    return train_on_tones(context_size=1, cnn_module_kernel=7, ctc_head=True)


@pytest.fixture(scope="session")
def tone_checkpoint(tone_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("exp") / "epoch-1.pt"
    write_checkpoint(path, model_contents(tone_model, word_tokenizer().to_bytes(), "en"))
    return path


@pytest.fixture(scope="session")
def an4_test(reference_dir, corpora_dir):
    """icefall's hypotheses for each test utterance, with its samples added."""
    files = {path.stem: path for path in (corpora_dir / "an4" / "wav" / "an4test_clstk").glob("*/*")}
    rows = map(json.loads, (reference_dir / "hypotheses.jsonl").read_text().splitlines())
    return [row | {"samples": read_audio(files[row["id"]])} for row in rows]
