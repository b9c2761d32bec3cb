import numpy as np
import torch

from icefall_stable.model.conformer.family import ConformerConfig
from icefall_stable.model.transducer import Transducer
from tests.data.corpus import WORDS


def small_model(vocab_size, seed=0, **changes):
    sizes = {"num_encoder_layers": 1, "encoder_dim": 32, "dim_feedforward": 32, "nhead": 2, "cnn_module_kernel": 3}
    sizes |= {"decoder_dim": 32, "joiner_dim": 32}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Transducer(ConformerConfig(vocab_size, **sizes | changes)).eval()


def some_text(generator, num_words):
    """No word follows itself, which the tone model could not tell from one long word."""
    return " ".join(WORDS[index] for index in np.cumsum(generator.integers(1, len(WORDS), num_words)) % len(WORDS))


def sherpa_texts(folder, name, clips, suffix=".onnx", **options):
    """What the real sherpa-onnx makes of an export, with its own features."""
    import sherpa_onnx

    parts = {part: str(folder / f"{part}-{name}{suffix}") for part in ("encoder", "decoder", "joiner")}
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(**parts, tokens=str(folder / "tokens.txt"), **options)
    texts = []
    for first in range(0, len(clips), 4):
        streams = [recognizer.create_stream() for _ in clips[first : first + 4]]
        for stream, samples in zip(streams, clips[first:], strict=False):
            stream.accept_waveform(16000, samples.astype(np.float32))
        recognizer.decode_streams(streams)
        texts += [" ".join(stream.result.text.split()) for stream in streams]
    return texts
