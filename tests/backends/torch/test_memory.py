"""What does not fit is refused with a way out, or done in parts."""

import numpy as np
import pytest
import torch

import logitd
from logitd._backends import machine
from logitd._backends.base import Segment
from logitd._backends.torch import loading
from tests.backends.torch.models import open_backend
from tests.backends.torch.test_families import assert_agrees
from tests.support.families import write_family
from tests.support.tiny import write_llama

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def refusal(model, **options):
    with pytest.raises(logitd.LoadError) as caught:
        logitd.load(model, **options)
    return str(caught.value)


def test_the_refusal_names_the_dtypes_that_fit(tiny_model, monkeypatch):
    monkeypatch.setattr(loading, "free_memory", lambda _: 200_000)
    message = refusal(tiny_model, backend="torch")
    assert "need 0.3 MB" in message
    assert "--dtype bfloat16 (0.2 MB) or --dtype float16 (0.2 MB)" in message
    assert open_backend(tiny_model, dtype="bfloat16").numerics.products == "bfloat16"
    monkeypatch.setattr(loading, "free_memory", lambda _: 100_000)
    assert "--dtype" not in refusal(tiny_model, backend="torch")


def test_the_cpu_backend_names_them_too(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 200_000)
    assert "rounding with --dtype int16 (0.2 MB) or --dtype int8 (0.1 MB)" in refusal(
        tiny_model, device="cpu"
    )
    assert open_backend(tiny_model, device="cpu", dtype="bfloat16").numerics.products == "bfloat16"


def test_tied_weights_count_once_and_before_any_download(tmp_path, monkeypatch):
    write_family(tmp_path, "llama", vocab_size=50_000, tie_word_embeddings=True, dtype="bfloat16")
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(loading, "free_memory", lambda _: 0)
    assert "need 9.8 MB" in refusal(tmp_path, backend="torch")


def with_room_for(backend, rows):
    def run_out(_module, inputs):
        if inputs[0].shape[1] > rows:
            raise torch.OutOfMemoryError

    # Late, so that the layers before it have written their keys.
    backend._network.model.model.layers[-1].register_forward_pre_hook(run_out)
    return backend


def test_a_batch_that_does_not_fit_runs_in_parts(folder_of):
    assert_agrees(with_room_for(open_backend(folder_of("granite")), 7), folder_of("granite"))


def test_a_token_that_does_not_fit_fails_with_advice(folder_of):
    backend, slots = open_backend(folder_of("granite")), np.arange(4, dtype=np.int32)
    backend.allocate(4)
    with pytest.raises(logitd.RequestError, match=r"out of memory.*--cache-memory"):
        with_room_for(backend, 0).forward([Segment(slots, slots, 0)])


@needs_gpu
def test_a_cache_larger_than_the_gpu_is_refused(tmp_path):
    model = write_llama(tmp_path, hidden_size=1024, num_key_value_heads=4, num_hidden_layers=8)
    assert "Lower --cache-memory" in refusal(model, cache_memory="1000GB")


@needs_gpu
def test_closing_a_model_frees_the_gpu(tiny_model):
    def held_after_use():
        with logitd.load(tiny_model, cache_memory="256MB") as lm:
            lm.complete(prompt="the sea", max_tokens=2)
        return torch.cuda.memory_allocated()

    # cuBLAS keeps a workspace from its first use.
    first = held_after_use()
    assert held_after_use() < first + 100e6
