"""What Qwen4 adds: a table of n-grams that stays on disk, and attention to chosen blocks."""

import json
import shutil

import numpy as np
import pytest

import logitd
from logitd._backends import machine
from tests.backends.family_cases import CASES
from tests.backends.test_family_options import edit_weights
from tests.support.bits import short_hash
from tests.support.engine import bits, random_ids, running_engine, score
from tests.support.families import edit_config
from tests.support.reference import reference_logprobs
from tests.support.tiny import EOS

CASE = CASES["qwen4-exp"]
AT = "model.layers.1.ple.ple_embedding."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return CASE.write(tmp_path_factory.mktemp("qwen4"))


def assert_agrees(model, path, scores):
    expected = reference_logprobs(model, path)[range(len(path) - 1), path[1:]]
    np.testing.assert_allclose(scores.logprobs, expected, atol=1e-3)


def test_paths_past_the_budget_fork_at_each_place_in_a_block_and_an_ngram(model):
    trunk = random_ids(70).tolist()
    paths = [trunk[:kept] + random_ids(11, kept).tolist() for kept in range(22, 62)]
    with running_engine(model, threads=2, batch_tokens=23) as engine:
        together = score(engine, [trunk, *paths])[1:]
    for path, scores in list(zip(paths, together, strict=True))[::5]:
        assert_agrees(model, path, scores)
        with running_engine(model) as engine:
            assert bits(score(engine, [path])[0]) == bits(scores)


def test_the_budget_changes_only_what_lies_past_it(model, tmp_path):
    path, unlimited = random_ids(60).tolist(), CASE.write(tmp_path, indexer_budget=400)
    found = []
    for folder in model, unlimited:
        with running_engine(folder) as engine:
            found.append(score(engine, [path])[0].logprobs)
    # Six blocks of four, and three tokens of the next.
    assert np.flatnonzero(found[0] != found[1])[0] == 27


def test_no_ngram_reaches_back_past_the_end_of_a_text(model):
    path = [EOS, 5, 6, 7, EOS, 8, 9, EOS, EOS, 10, 11, 12, EOS, 13, EOS, 14, 15]
    with running_engine(model) as engine:
        assert_agrees(model, path, score(engine, [path])[0])


def test_the_table_may_be_one_tensor(model, tmp_path):
    def join(tensors):
        shards = [tensors.pop(f"{AT}ngram_embedding.shard_{i}.weight") for i in range(4)]
        tensors[f"{AT}ngram_embedding.weight"] = np.concatenate(shards)

    edit_weights(shutil.copytree(model, tmp_path / "m"), join)
    assert short_hash(tmp_path / "m") == CASE.pinned


def table_in_fp8(folder, widened=False):
    """Rounds the shards by one scale, as Qwen's FP8 checkpoints do."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors, scale = load_file(folder / "model.safetensors"), torch.tensor([0.013])
    for name in [name for name in tensors if ".shard_" in name]:
        codes = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[name] = codes.float() * scale if widened else codes
    if not widened:
        tensors[f"{AT}ngram_embedding.weight_scale"] = scale
        edit_config(folder, quantization_config={"quant_method": "fp8"})
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_a_table_in_fp8_has_the_bits_of_its_floats(model, tmp_path):
    narrow = table_in_fp8(shutil.copytree(model, tmp_path / "narrow"))
    wide = table_in_fp8(shutil.copytree(model, tmp_path / "wide"), widened=True)
    assert short_hash(narrow) == short_hash(wide) != CASE.pinned


@pytest.mark.parametrize("rows", [20_000_000, pytest.param(1 << 30, marks=pytest.mark.slow)])
def test_a_table_larger_than_free_memory_loads_and_scores(rows, model, tmp_path, monkeypatch):
    """A last shard that no hash reaches, as a hole at the end of the file: 560 MB or 30 GB."""
    folder = shutil.copytree(model, tmp_path / "m")
    whole = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    begin = len(whole) - start
    shard = {"dtype": "F32", "shape": [rows, 7], "data_offsets": [begin, begin + rows * 28]}
    header = json.loads(whole[8:start]) | {f"{AT}ngram_embedding.shard_4.weight": shard}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded + whole[start:])
        file.seek(rows * 28 - 1, 1)
        file.write(b"\1")
    if machine.free_memory() > rows * 28:
        monkeypatch.setattr(machine, "free_memory", lambda: 200_000_000)
    assert short_hash(folder) == CASE.pinned


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t[f"{AT}ngram_heads_offsets"].fill(250), "outside its table"),
        (lambda t: t[f"{AT}ngram_heads_vocab_sizes"].fill(0), "outside its table"),
        (lambda t: t[f"{AT}ngram_heads_vocab_sizes"].fill(1 << 40), "outside its table"),
        (lambda t: t.pop(f"{AT}ngram_embedding.shard_3.weight"), "outside its table"),
        (lambda t: t.pop(f"{AT}ngram_embedding.shard_1.weight"), "outside its table"),
        (lambda t: t.update({f"{AT}layer_multipliers": np.ones(3, np.float32)}), "must be I64"),
    ],
)
def test_a_table_that_does_not_fit_its_hashes_is_refused(edit, cause, model, tmp_path):
    edit_weights(shutil.copytree(model, tmp_path / "m"), edit)
    with pytest.raises(logitd.LoadError, match=cause):
        logitd.load(tmp_path / "m", backend="cpu")
