"""A file that was cut short, or left with a tail of zeros, is refused before anything runs."""

# ruff: noqa: F811 - fixtures of other packages are imported

import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from logitd import LoadError
from logitd._models.loading.damage import check_file
from logitd._models.tensors import read_safetensors
from tests.backends.test_loading import edit_weights
from tests.batch.conftest import cli  # noqa: F401
from tests.batch.support import write
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.gguf.tiny import convert, logprobs, refusal
from tests.lora.support import write_adapter
from tests.support.tiny import write_llama


def zero_tail(path, size):
    path.write_bytes(path.read_bytes()[:-size] + bytes(size))
    return path


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])
    return path


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("size", [1000, 10_000, 200_000])
def test_safetensors_with_a_tail_of_zeros(size, backend, tmp_path):
    path = zero_tail(write_llama(tmp_path) / "model.safetensors", size)
    assert f"{path} is damaged: it holds only zeros" in refusal(tmp_path, backend=backend)


def test_any_shard_of_a_gguf_model_with_a_tail_of_zeros(tiny_model, tmp_path):
    convert(tiny_model, tmp_path / "m.gguf", split_max_tensors=8)
    shards = sorted(tmp_path.glob("*.gguf"))
    assert len(shards) > 1
    for shard in shards:
        sound = shard.read_bytes()
        zero_tail(shard, len(sound) * 3 // 4)
        assert f"{shard} is damaged" in refusal(shards[0])
        shard.write_bytes(sound)
    assert logprobs(shards[0]) == logprobs(tiny_model)


def test_the_zeros_must_cover_the_whole_matrix(tmp_path):
    path, matrix = tmp_path / "shard.safetensors", np.ones((300, 100), np.float32)
    save_file({"a.up_proj.weight": matrix, "b.up_proj.weight": matrix}, path)
    check_file(zero_tail(path, matrix.nbytes - 4))
    with pytest.raises(LoadError, match=r"b\.up_proj"):
        check_file(zero_tail(path, matrix.nbytes))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("z.bias", (8,)),
        ("z.experts.down_proj_bias", (4, 8)),
        ("z.norm.weight", (800,)),
        ("z.lora_B.weight", (8, 4)),
        ("z.qzeros", (8, 8)),
        ("z.multi_modal_projector.weight", (8, 8)),
    ],
)
def test_a_sound_file_may_end_in_zeros(name, shape, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a.q_proj.weight": np.ones((8, 8), "f"), name: np.zeros(shape, "f")}, path)
    assert max(read_safetensors(path), key=lambda tensor: tensor.offset).name == name
    check_file(path)


def test_a_zero_matrix_elsewhere_and_an_untrained_adapter_run(tmp_path):
    base = write_llama(tmp_path / "base")
    edit_weights(base, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].fill(0))
    path = write_adapter(tmp_path, base) / "adapter_model.safetensors"
    save_file({name: t * ("lora_A" in name) for name, t in load_file(path).items()}, path)
    assert logprobs(tmp_path) == logprobs(base)


def test_compare_finds_a_damaged_candidate_first(cli, tiny_model, tiny_gguf, tmp_path):
    short, zeros, pickled = (write_llama(tmp_path / name) for name in ("short", "zeros", "pickled"))
    cut(short / "model.safetensors")
    zero_tail(zeros / "model.safetensors", 10_000)
    (pickled / "model.safetensors").unlink()
    with zipfile.ZipFile(pickled / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", bytes(1000))
    check_file(pickled / "pytorch_model.bin")
    cut(pickled / "pytorch_model.bin")
    adapter = write_adapter(tmp_path / "lora", tiny_model)
    cut(adapter / "adapter_model.safetensors")
    gguf = cut(shutil.copy(tiny_gguf, tmp_path / "m.gguf"))

    texts = write("in.jsonl", [{"text": "The sea was calm"}])
    for candidate in short, zeros, pickled, adapter, gguf:
        finished = cli("compare", texts, "--against", tiny_model, "--against", candidate)
        assert finished.status == 2
        assert str(candidate) in finished.err
        assert "cut short" in finished.err or "only zeros" in finished.err
        assert "Reference:" not in finished.err
