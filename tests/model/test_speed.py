import os

import pytest
import torch

from icefall_stable.model.encoder import Progress
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.speed import compile_layers, one_thread, tune_process
from tests.support.models import make_batch, make_model


def test_denormals_are_flushed_only_inside_the_block():
    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush denormals")
    with tune_process():
        assert torch.tensor(1e-30) * 1e-10 == 0
    assert (torch.full((200_000,), 1e-30) * 1e-10).all()


def test_training_keeps_few_plans(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with tune_process():
        assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == os.environ["LRU_CACHE_CAPACITY"] == "64"


def test_one_thread_gives_the_others_back():
    with one_thread():  # which also restores the suite's own number
        torch.set_num_threads(2)
        with one_thread():
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 2


def test_one_graph_serves_every_layer_shape_and_warm_up(monkeypatch):
    torch._dynamo.reset()
    graphs, compile = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile(*args, backend=count, **options))
    model = make_model().train()
    keys = list(model.state_dict())
    compile_layers(model)
    with plain_layers():
        for step, lengths in enumerate([[50, 41, 30], [83, 20], [35] * 6, [140, 139, 9]]):
            model.encoder.set_progress(Progress(warmup=step / 3))
            model.encoder(*make_batch(lengths))[0].sum().backward()
    assert len(graphs) == 1
    assert list(model.state_dict()) == keys
    assert all(parameter.grad.any() for parameter in model.encoder.parameters())
