"""A cut, corrupt or absurd file gets an error that names the cause."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest

import logitd
from tests.gguf.tiny import OPTIONS, convert, refusal

ROW = np.ones(48, np.float32)
EXTREMES = [0, 1, 2, 3, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"general.type": "adapter"}, "general.type='adapter'"),
        ({"general.alignment": 24}, "a power of two"),
        ({"llama.block_count": 2**30}, "llama.block_count must be"),
        ({"llama.block_count": 3}, "lacks the tensor layers.2."),
        ({"llama.block_count": 1}, "but only 1 layers"),
        ({"llama.block_count": "two"}, "not 'two'"),
        ({"llama.embedding_length": None}, "lacks the key llama.embedding_length"),
        ({"llama.feed_forward_length": 2**30}, "ffn_gate.weight"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count must be"),
        ({"llama.attention.head_count_kv": [2]}, "for each layer"),
        ({"llama.attention.key_length": 2**30}, "llama.attention.key_length must be"),
        ({"llama.attention.key_length": 10}, "attn_k.weight"),
        ({"llama.attention.causal": False}, "llama.attention.causal=False"),
        ({"llama.rope.freq_base": float("nan")}, "llama.rope.freq_base must be"),
        ({"llama.rope.scaling.type": "novel"}, "llama.rope.scaling.type='novel'"),
        ({"llama.rope.scaling.type": "yarn"}, "lacks the key llama.rope.scaling.factor"),
        ({"llama.expert_count": 2, "llama.expert_used_count": 3}, "expert_used_count must be"),
        ({"tokenizer.ggml.eos_token_id": 420}, "eos_token_id must be below 420"),
        ({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a" * 999] * 420}, "short"),
        ({"tokenizer.ggml.token_type": [1]}, "a list of 420 numbers"),
        ({"tokenizer.ggml.merges": ["a \x1b[2J"]}, "\\x1b[2J"),
        ({"tokenizer.ggml.merges": ["ab"]}, "do not fit its vocabulary"),
        ({"tokenizer.ggml.merges": ["<|endoftext|> <|endoftext|>"]}, "no longer than the tokens"),
        ({"tokenizer.chat_template": 7}, "tokenizer.chat_template must be a string"),
    ],
)
def test_absurd_key(keys, named, tiny_model, tmp_path):
    assert named in refusal(convert(tiny_model, tmp_path / "m.gguf", keys))


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({"blk.999999999.attn_norm.weight": ROW}, "but only 2 layers"),
        ({"blk.0.novel\n": ROW}, "no use for the tensor 'blk.0.novel\\n'"),
        ({"blk.0.attn_q.scale": ROW}, "no use for the tensor"),
        ({"blk.0.ffn_up_exps.weight": ROW}, "has the shape (48,)"),
        ({"blk.0.ffn_norm.weight": ROW[:47]}, "has the shape (47,)"),
        ({"blk.0.ffn_norm.weight": ROW.astype(np.int32)}, "has the type I32"),
        ({"rope_freqs.weight": 0 * ROW[:6]}, "out of range"),
    ],
)
def test_absurd_tensor(tensors, named, tiny_model, tmp_path):
    assert named in refusal(convert(tiny_model, tmp_path / "m.gguf", tensors=tensors))


def test_an_unknown_architecture_or_byte_order_is_named(tiny_model, tmp_path):
    assert "'mamba'" in refusal(convert(tiny_model, tmp_path / "a.gguf", architecture="mamba"))
    big = convert(tiny_model, tmp_path / "b.gguf", endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refusal(big)


@pytest.mark.parametrize(
    ("after", "skip", "value", "named"),
    [
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**40), "'tokenizer.ggml.tokens' claims"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**63), "ends before 'tokenizer.ggml.tokens'"),
        (b"token_type", 8, struct.pack("<Q", 2**61), "ends before 'tokenizer.ggml.token_type'"),
        (b"token_type", 4, struct.pack("<I", 9), "a value of type 9"),
        (b"token_embd.weight", 0, struct.pack("<I", 77), "77 dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 0), "is empty"),
        (b"token_embd.weight", 12, struct.pack("<Q", 2**62), "ends before 'token_embd.weight'"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "unknown type 999"),
        (b"token_embd.weight", 20, struct.pack("<I", 4), "pull the model again"),
        (b"token_embd.weight", 20, struct.pack("<I", 12), "not whole blocks of Q4_K"),
        (b"blk.1.attn_q.weight", 24, struct.pack("<Q", 32), "overlaps"),
    ],
)
def test_corrupt_header(after, skip, value, named, tiny_gguf, tmp_path):
    data = bytearray(tiny_gguf.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(value)] = value
    (tmp_path / "m.gguf").write_bytes(data)
    assert named in refusal(tmp_path / "m.gguf")


def test_a_file_that_is_cut_anywhere_says_so(tiny_gguf, tmp_path):
    data, path = tiny_gguf.read_bytes(), tmp_path / "m.gguf"
    for length in [*range(4, 40), *np.geomspace(40, len(data) - 32, 100).astype(int)]:
        path.write_bytes(data[:length])
        assert "cut short?" in refusal(path)
    for content in b"", b"version https://git-lfs.github.com/spec/v1":
        path.write_bytes(content)
        assert "does not start with 'GGUF'" in refusal(path)


def assert_survives_mutations(original, path, count):
    """Each field of the header is as likely a target as a whole vocabulary is."""
    reader, data = gguf.GGUFReader(original), original.read_bytes()
    places = [
        (field.offset + sum(part.nbytes for part in field.parts[:index]), part.nbytes)
        for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:12])]
        for index, part in enumerate(field.parts[:7])
    ]
    random, refused = np.random.default_rng(0), 0
    tracemalloc.start()
    try:
        for _ in range(count):
            mutant = bytearray(data)
            at, size = places[random.integers(len(places))]
            if size in (4, 8) and random.random() < 0.7:
                value = EXTREMES[random.integers(len(EXTREMES))] % 256**size
                mutant[at : at + size] = value.to_bytes(size, "little")
            else:
                mutant[at + random.integers(max(size, 1))] ^= 1 << int(random.integers(8))
            path.write_bytes(mutant)
            try:
                with logitd.load(path, **OPTIONS) as lm:
                    lm.complete(prompt="The sea", max_tokens=1)
            except (logitd.LoadError, logitd.RequestError):
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert count / 3 < refused < count


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_mutations_load_or_are_refused(count, tiny_gguf, tmp_path):
    assert_survives_mutations(tiny_gguf, tmp_path / "m.gguf", count)
