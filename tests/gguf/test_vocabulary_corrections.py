"""Tokenizers that a converter described wrongly give the original's tokens."""

import json
import unicodedata

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

import logitd
from logitd import LoadError
from logitd._models.gguf.file import GgufFile
from logitd._models.gguf.metadata import Metadata
from logitd._models.gguf.text import GgufVocabulary
from tests.gguf import ollama
from tests.gguf.test_ollama import written
from tests.gguf.test_text import TEXTS, train_sentencepiece
from tests.gguf.tiny import OPTIONS, byte_level_keys
from tests.support.tiny import CORPUS

PREFIX = "tokenizer.ggml."
VIETNAMESE = "Tiếng Việt rất đẹp"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TURNS = ["<start_of_turn>", "<end_of_turn>"]
GEMMA4_MARKERS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", '<|"|>']


def tokenizer_of(architecture, keys, **changes):
    """Numbers come in arrays, as they do from a file."""
    keys = keys | {PREFIX + key: value for key, value in changes.items()}
    values = {
        key: np.array(value) if isinstance(value, list) and not isinstance(value[0], str) else value
        for key, value in keys.items()
        if value is not None
    }
    return GgufVocabulary(
        Metadata("m", values | {"general.architecture": architecture})
    ).tokenizer()


def trained(markers, pre_tokenizer=None, normalizer=None):
    """A tokenizer of SentencePiece's kind, and its keys with the ids for scores."""
    original = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    original.normalizer, original.pre_tokenizer = normalizer, pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=markers + BYTES)
    original.train_from_iterator(CORPUS.splitlines(), trainer)
    model, vocab = json.loads(original.to_str())["model"], original.get_vocab()
    return original, {
        f"{PREFIX}model": "llama",
        f"{PREFIX}tokens": sorted(vocab, key=vocab.get),
        f"{PREFIX}token_type": [3] * len(markers) + [1] * (420 - len(markers)),
        f"{PREFIX}scores": [float(token) for token in range(420)],
        f"{PREFIX}merges": [" ".join(pair) for pair in model["merges"]],
    }


@pytest.fixture(scope="module")
def gemma():
    """SentencePiece with Gemma's settings, and its keys as Ollama writes them."""
    original = train_sentencepiece(
        add_dummy_prefix=False,
        user_defined_symbols=[*TURNS, "\n", "\n\n", "▁▁", "▁▁▁", "<table>"],
        bos_piece="<bos>",
        eos_piece="<eos>",
    )
    kinds = [6 if original.is_byte(token) else 1 for token in range(3, 420)]
    return original, {
        f"{PREFIX}model": "llama",
        f"{PREFIX}pre": "default",
        f"{PREFIX}merges": None,
        # The last is for images, and has no row in the embedding.
        f"{PREFIX}tokens": [*map(original.id_to_piece, range(420)), "<image_soft_token>"],
        f"{PREFIX}scores": [*map(original.get_score, range(420)), -1000.0],
        f"{PREFIX}token_type": [2, 3, 3, *kinds, 4],
        f"{PREFIX}bos_token_id": 1,
        f"{PREFIX}add_bos_token": False,
        f"{PREFIX}add_padding_token": False,
        "tokenizer.chat_template": None,
    }


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3"])
def test_gemma_gets_no_space_and_its_whole_pieces(architecture, gemma):
    original, keys = gemma
    ours = tokenizer_of(architecture, keys)
    for text in [*TEXTS, "<table>a    b\n\n\nc", "<start_of_turn>user\nThe sea<end_of_turn>\n"]:
        assert ours.encode(text).tolist() == original.encode(text, add_bos=True)
        assert ours.decode(original.encode(text)) == text
    assert {ours.decode([token]) for token in ours.special_ids} >= set(TURNS)
    assert original.piece_to_id("<table>") not in ours.special_ids
    assert ours.eos_ids == (2, original.piece_to_id("<end_of_turn>"))


def test_gemma_3_without_a_template_gets_its_own(gemma, tmp_path):
    original, keys = gemma
    said = ("system", "Be brief."), ("user", " Calm? "), ("assistant", "Yes"), ("user", "Sure?")
    messages = [{"role": role, "content": content} for role, content in said]
    with logitd.load(written("gemma3-1b", tmp_path, keys), **OPTIONS) as lm:
        reply = lm.chat(messages=messages, max_tokens=1, return_token_ids=True)
    expected = (
        "<start_of_turn>user\nBe brief.\n\nCalm?<end_of_turn>\n<start_of_turn>model\nYes"
        "<end_of_turn>\n<start_of_turn>user\nSure?<end_of_turn>\n<start_of_turn>model\n"
    )
    assert list(reply.choices[0].prompt_token_ids) == original.encode(expected, add_bos=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"pre": "gemma4"},
        {"pre": "default"},
        {"model": "gemma4", "scores": None, "add_bos_token": False},
        {"model": "gemma4", "scores": None, "token_type": [1] * 420},
    ],
)
def test_gemma_4_has_its_merges_its_bos_and_its_ends(changes):
    original, keys = trained(GEMMA4_MARKERS, normalizer=normalizers.Replace(" ", "▁"))
    ours = tokenizer_of("gemma4", keys, bos_token_id=2, eos_token_id=4, **changes)
    for text in [*TEXTS, '<|turn>user\n<|"|>The sea<turn|><eos>']:
        assert ours.encode(text).tolist() == [2, *original.encode(text).ids]
    assert ours.eos_ids == (4, 1)
    assert ours.special_ids >= {1, 2, 3, 4, 5}


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_a_space_is_prepended_as_the_file_says(scheme):
    splitter = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    original, keys = trained(["<unk>", "<s>", "</s>", "[INST]"], splitter, normalizers.NFC())
    stated = {"metaspace.prepend_scheme": scheme, "normalizer.nfc": True}
    ours = tokenizer_of("llama", keys, scores=[-float(token) for token in range(420)], **stated)
    for text in "The sea", " The sea", "[INST] The sea[INST]the", "e\u0301":
        assert ours.encode(text, add_bos=False).tolist() == original.encode(text).ids


@pytest.mark.parametrize(
    ("pre", "name"), [("qwen35", "Qwen3_5Tokenizer"), ("command-r", "CohereTokenizer")]
)
def test_text_is_composed_as_in_transformers(pre, name, tiny_model):
    import transformers

    keys = byte_level_keys(tiny_model)
    original = getattr(transformers, name)(
        vocab={text: token for token, text in enumerate(keys[f"{PREFIX}tokens"])},
        merges=[tuple(merge.split()) for merge in keys[f"{PREFIX}merges"]],
    )
    text = unicodedata.normalize("NFD", VIETNAMESE)
    ids = tokenizer_of("llama", keys, pre=pre).encode(text).tolist()
    assert ids == original.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("architecture", "pre"),
    [("gpt-oss", "gpt-4o"), ("lfm2", "lfm2"), ("mistral3", "tekken"), ("olmo2", "dbrx")],
)
def test_an_unnamed_pre_tokenizer_is_the_architectures(architecture, pre, tiny_model):
    keys = ollama.tokenizer_keys(tiny_model)
    unnamed, named = (tokenizer_of(architecture, keys, pre=each) for each in ("default", pre))
    assert unnamed.digest == named.digest


def test_ollamas_llama_bpe_adds_bos_only_in_llama_3(tiny_model):
    keys = ollama.tokenizer_keys(tiny_model) | {f"{PREFIX}pre": "llama-bpe"}
    tokens = ["<|begin_of_text|>", *keys[f"{PREFIX}tokens"][1:]]
    assert tokenizer_of("llama", keys, tokens=tokens).adds_bos
    assert not tokenizer_of("llama", keys, tokens=tokens, scores=None).adds_bos
    assert not tokenizer_of("olmo2", keys, add_bos_token=None).adds_bos


def test_markers_typed_as_ordinary_are_special_but_no_lookalike_is(tiny_model):
    keys = byte_level_keys(tiny_model)
    tokens = [*keys[f"{PREFIX}tokens"], "<unk>", "</s>"]
    ours = tokenizer_of("qwen2", keys, tokens=tokens, token_type=[1] * 422)
    assert (ours.special_ids, ours.eos_ids) == ({0, 1, 2}, (2, 0))


def test_ollamas_ends_count_and_its_padding_has_no_text(tiny_model):
    keys = byte_level_keys(tiny_model)
    tokens, kinds = keys[f"{PREFIX}tokens"], keys[f"{PREFIX}token_type"]
    padded = {"tokens": [*tokens, "[PAD0]", "[PAD1]"], "token_type": [*kinds, 4, 4]}
    ours = tokenizer_of("qwen2", keys, eos_token_ids=[2, 1], **padded)
    original = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    assert ours.encode("[PAD1]").tolist() == original.encode("[PAD1]").ids
    assert ours.eos_ids == (2, 0, 1)


@pytest.mark.parametrize(
    "changes", [{"normalizer.lowercase": True}, {"eos_token_ids": [420]}, {"eos_token_ids": "2"}]
)
def test_a_setting_that_cannot_be_followed_is_named(changes, tiny_model):
    with pytest.raises(LoadError, match=next(iter(changes))):
        tokenizer_of("llama", byte_level_keys(tiny_model), **changes)


@pytest.fixture
def real(llama_cpp):
    def read(name):
        return GgufFile.read(llama_cpp / "models" / f"ggml-vocab-{name}.gguf", name).metadata.values

    return read


@pytest.mark.slow
def test_decomposed_vietnamese_has_the_tokens_of_composed(real):
    tokenizer = tokenizer_of("qwen35", real("qwen35"))
    ids = tokenizer.encode(unicodedata.normalize("NFD", VIETNAMESE)).tolist()
    assert (ids, len(ids)) == (tokenizer.encode(VIETNAMESE).tolist(), 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture", "changes"),
    [
        ("gemma-4", "gemma4", {"model": "llama", "pre": "gemma4", "add_space_prefix": None}),
        ("llama-bpe", "llama", {"pre": "default"}),
    ],
)
def test_a_real_vocabulary_from_ollama_equals_llama_cpps(name, architecture, changes, real):
    keys = real(name)
    scores = np.arange(len(keys[f"{PREFIX}tokens"]), dtype=np.float32)
    theirs = tokenizer_of(architecture, keys, scores=scores, add_bos_token=False, **changes)
    assert theirs.digest == tokenizer_of(architecture, keys).digest


@pytest.mark.slow
def test_gemma_4s_markers_are_found_without_their_types(real):
    keys = real("gemma-4")
    found = tokenizer_of("gemma4", keys, token_type=None).special_ids
    assert found == set(np.flatnonzero(np.isin(keys[f"{PREFIX}token_type"], (3, 4))).tolist())


@pytest.mark.slow
def test_llamas_ids_stand_for_its_scores(real, llama_cpp):
    keys = real("llama-spm")
    lost, kept = tokenizer_of("llama", keys, scores=np.zeros(32_000)), tokenizer_of("llama", keys)
    text = (llama_cpp / "src" / "llama-vocab.cpp").read_text()
    assert lost.encode(text).tolist() == kept.encode(text).tolist()
