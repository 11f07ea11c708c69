"""The backend by itself, driven as the engine drives it, against transformers' eager forward."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from logitd._backends.base import Segment
from logitd._backends.torch import packed, tiles
from logitd._backends.torch.backend import TorchBackend
from tests.backends.torch.models import MODELS, WINDOW, open_backend
from tests.support.engine import log_sum_exps, token_logits, whole_rows
from tests.support.families import write_family
from tests.support.reference import reference_logprobs
from tests.support.tiny import VOCAB_SIZE

LENGTH = 3 * WINDOW
FORKS = {1: WINDOW + 9, 2: 6}
BATCHES = [
    [(0, 0, 10)],
    [(0, 10, 30), (1, FORKS[1], 33), (2, FORKS[2], 20)],
    [(0, 30, 31), (1, 33, 34), (2, 20, 21)],
    [(2, 21, 23), (0, 31, 32), (1, 34, 37)],
    [(1, 37, LENGTH), (2, 23, LENGTH), (0, 32, LENGTH)],
]


def forking_paths(seed):
    random = np.random.default_rng(seed)
    tokens = random.integers(3, VOCAB_SIZE, (3, LENGTH), np.int32)
    slots = random.permutation(tokens.size).astype(np.int32).reshape(tokens.shape)
    for path, fork in FORKS.items():
        tokens[path, :fork], slots[path, :fork] = tokens[0, :fork], slots[0, :fork]
    return tokens, slots


def assert_agrees(backend, folder, tolerance=1e-3):
    backend.allocate(3 * LENGTH)
    # The second round puts other tokens into slots that the first has used.
    for seed in (0, 1):
        tokens, slots = forking_paths(seed)
        for batch in BATCHES:
            backend.forward([Segment(tokens[p, :b], slots[p, :b], a) for p, a, b in batch])
        for path, where in zip(tokens, slots, strict=True):
            expected = reference_logprobs(folder, path)
            logprobs = whole_rows(backend, where)
            np.testing.assert_allclose(logprobs, expected, atol=tolerance, rtol=0)
            own = token_logits(backend, where, path) - log_sum_exps(backend, where)
            np.testing.assert_allclose(own, expected[range(LENGTH), path], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_transformers_on_the_expected_path(name, folder_of):
    backend = open_backend(folder_of(name))
    assert ("packed" if backend.packed else "plain") == MODELS[name].path
    assert ("one sequence at a time" in backend.notice) == (not backend.packed)
    assert (backend.draft_tokens > 0) == backend.packed
    assert_agrees(backend, folder_of(name))


def test_small_tiles_and_head_slices_change_nothing(folder_of, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_SCORES", 128)
    monkeypatch.setattr(tiles, "MAX_KEYS", 64)
    monkeypatch.setattr("logitd._backends.torch.backend._MAX_HEAD_ROWS", 7)
    assert_agrees(open_backend(folder_of("sinks")), folder_of("sinks"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_test_alone_keeps_a_hybrid_from_being_packed(folder_of, monkeypatch, dtype):
    monkeypatch.setattr(packed, "_PACKABLE_LAYERS", {"conv", "full_attention"})
    backend = open_backend(folder_of("convolution-hybrid"), dtype=dtype)
    assert "packing did not reproduce its logits" in backend.notice


def test_rounding_is_not_taken_for_a_fault_of_packing(folder_of):
    backend = open_backend(folder_of("granite"), dtype="bfloat16")
    assert backend.packed
    assert "bfloat16" in backend.notice
    assert backend.kernel_version != open_backend(folder_of("granite")).kernel_version
    assert_agrees(backend, folder_of("granite"), tolerance=1.0)


def test_a_head_that_cannot_be_cut_off_is_stored_whole(folder_of):
    class Biased(type(AutoModelForCausalLM.from_pretrained(folder_of("granite")))):
        def forward(self, input_ids, **inputs):
            output = super().forward(input_ids, **inputs)
            output.logits += input_ids[..., None] == torch.arange(VOCAB_SIZE)
            return output

    model = Biased.from_pretrained(folder_of("granite"), attn_implementation="eager")
    tokens, slots = np.arange(5, 25, dtype=np.int32), np.arange(20, dtype=np.int32)
    expected = model(torch.tensor(tokens[None])).logits[0].log_softmax(-1).detach()
    backend = TorchBackend(model)
    backend.allocate(20)
    backend.forward([Segment(tokens, slots, 0)])
    np.testing.assert_allclose(whole_rows(backend, slots), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["alibi", "convolution-hybrid", "recurrent"])
def test_the_plain_path_decodes_branches_without_starting_again(name, folder_of):
    model = AutoModelForCausalLM.from_pretrained(folder_of(name), attn_implementation="eager")
    backend = TorchBackend(model)
    backend.allocate(3 * LENGTH)
    tokens, slots = forking_paths(0)
    fork = FORKS[1]
    backend.forward([Segment(tokens[0, :fork], slots[0, :fork], 0)])
    rows = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: rows.append(x[0].numel()))
    for end in range(fork + 1, fork + 6):
        backend.forward([Segment(tokens[p, :end], slots[p, :end], end - 1) for p in (0, 1)])
    assert rows == [1] * 10
    # The same tokens in other slots, as under another `cache_salt`, share nothing.
    rows.clear()
    backend.forward([Segment(tokens[0, : end + 1], slots[2, ::-1][: end + 1], end)])
    assert sum(rows) == end + 1


def test_longrope_ends_where_earlier_tokens_would_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
    write_family(tmp_path, "phi3", original_max_position_embeddings=LENGTH, rope_parameters=rope)
    backend = open_backend(tmp_path)
    assert backend.max_context == LENGTH
    assert f"The context is {LENGTH} tokens" in backend.notice
    assert_agrees(backend, tmp_path)


def test_dynamic_rope_is_right_up_to_the_context(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    write_family(tmp_path, "olmo2", max_position_embeddings=LENGTH, rope_parameters=rope)
    backend = open_backend(tmp_path)
    assert backend.max_context == LENGTH
    assert_agrees(backend, tmp_path)


@pytest.mark.parametrize("name", ["sinks", "granite", "convolution-hybrid"])
def test_every_tensor_is_made_on_the_device_of_the_model(name, folder_of):
    """With `meta` as the default, a tensor made without a device fails as it would beside a GPU."""
    model = AutoModelForCausalLM.from_pretrained(folder_of(name), attn_implementation="eager")
    tokens, slots = (table[0] for table in forking_paths(0))
    with torch.device("meta"):
        backend = TorchBackend(model)
        backend.allocate(3 * LENGTH)
        for start, end in ((0, 20), (20, LENGTH)):
            backend.forward([Segment(tokens[:end], slots[:end], start)])
        found = token_logits(backend, slots, tokens) - log_sum_exps(backend, slots)
    assert ("packed" if backend.packed else "plain") == MODELS[name].path
    expected = reference_logprobs(folder_of(name), tokens)[range(LENGTH), tokens]
    np.testing.assert_allclose(found, expected, atol=1e-3)
