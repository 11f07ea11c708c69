"""Files that llama.cpp's own converter and quantiser made."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from logitd._check.families import FULL, OLMO3, SLIDING, TRAINED, YARN
from logitd._models.families import FAMILIES
from logitd._models.gguf.file import GgufFile
from logitd._models.gguf.text import GgufVocabulary
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.loading.locate import load_text, locate
from tests.backends.family_cases import CASES
from tests.backends.test_family_options import write_multimodal
from tests.backends.test_published_configs import PUBLISHED
from tests.gguf.test_corrections import is_corrected
from tests.gguf.test_damage import assert_survives_mutations
from tests.gguf.tiny import logprobs, write_gguf
from tests.support.families import edit_config
from tests.support.reference import SMOLLM2

SEPARATOR = "\n__ggml_vocab_test__\n"
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
MINISTRAL3 = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.7}
# A file has no key for these settings, so they take the values of the published models.
AS_PUBLISHED = {
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 6},
    "gpt2": {"n_ctx": 512},
    "gpt-oss": {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
    "ministral3": {"rope_parameters": MINISTRAL3},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "nemotron-h": {"mamba_head_dim": 32},
    "qwen2": NO_WINDOW,
    "qwen3": NO_WINDOW,
    "qwen3-next": {"mlp_only_layers": []},
    "qwen4-exp": {"norm_topk_prob": True},
    "smollm3": NO_WINDOW,
}
CONVERTED = [name for name in CASES if name not in ("olmo-hybrid", "qwen4", "qwen4-moe")]
MODELS = {name: (name, AS_PUBLISHED.get(name, {})) for name in CONVERTED} | {
    "deepseek-plain-queries": ("deepseek-v3", {"q_lora_rank": None}),
    "granite4-dense": ("granite4", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "lfm3-published": ("lfm3", PUBLISHED["lfm3"]),
    "nemotron-dense": (
        "nemotron-h",
        {"mamba_head_dim": 32, "layers_block_type": ["linear_attention", "mlp", FULL, "mlp"]},
    ),
    "gemma2-27b": ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 12}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
    "llama-tied": ("llama", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "neox-serial": ("neox", {"use_parallel_residual": False}),
    "olmo3-pattern": ("olmo3", OLMO3 | {"layer_types": [FULL, SLIDING]}),
}
# Rows of whole blocks, in each family whose tensors are more than renamed.
WIDE = {"hidden_size": 64, "intermediate_size": 96}
IN_BLOCKS = {
    "deepseek-v3": WIDE | {"qk_nope_head_dim": 32},
    "gemma4-moe": WIDE | {"moe_intermediate_size": 32},
    "gpt2": {"n_embd": 64},
    "gpt-oss": WIDE,
    "granite-moe": WIDE,
    "granite4": WIDE,
    "mixtral": WIDE,
    "neox": WIDE,
    "phi3": WIDE,
    "qwen3.5": WIDE | {"linear_value_head_dim": 24},
    "qwen4-exp": WIDE | {"linear_value_head_dim": 24, "ple_embed_dim": 128},
}
MODELS |= {f"{name}-wide": (name, MODELS[name][1] | sizes) for name, sizes in IN_BLOCKS.items()}
MULTIMODAL = ["qwen3_vl", "qwen3_vl_moe"]
# The converter reads these where the publishers' configs have them.
LEGACY = {
    "granite4": {"layer_types": ["mamba", "attention", "mamba"]},
    "neox": {"rotary_pct": 0.5},
    "qwen4-exp": {"layer_types": [FULL, "linear_attention", FULL]},
    "gemma4-unified": {"architectures": ["Gemma4UnifiedForConditionalGeneration"]},
}


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    folders = {}
    for name, (case, settings) in MODELS.items():
        folders[name] = CASES[case].write(tmp_path_factory.mktemp(name), **settings)
        edit_config(folders[name], **LEGACY.get(case, {}))
    folders |= {name: write_multimodal(tmp_path_factory.mktemp(name), name) for name in MULTIMODAL}
    dense = {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
    edit_config(folders["nemotron-dense"], ["num_experts_per_tok", "layers_block_type"], **dense)
    script = Path(__file__).with_name("converter.py")
    subprocess.run([sys.executable, script, llama_cpp, *folders.values()], check=True)
    return folders


@pytest.mark.parametrize("stem", ["plain", "fused"])
@pytest.mark.parametrize("name", [*MODELS, *MULTIMODAL])
def test_a_converted_family_computes_what_its_safetensors_do(name, stem, converted):
    expected = logprobs(converted[name])
    np.testing.assert_allclose(logprobs(converted[name] / f"{stem}.gguf"), expected, atol=5e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_family_needs_no_correction(name, converted):
    assert not is_corrected(converted[name] / "plain.gguf")


def test_qwen4_gets_the_size_of_block_that_a_converter_lost(converted):
    reader = gguf.GGUFReader(path := converted["qwen4-exp"] / "plain.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    keys["qwen4exp.attention.compress_ratios"] = [0, 0, 0]
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    lost = write_gguf(path.with_stem("lost"), keys, tensors, keys.pop("general.architecture"))
    assert logprobs(lost) == logprobs(path)


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_a_family_in_blocks_computes_what_its_widened_weights_do(name, converted):
    path = converted[f"{name}-wide"] / "q8.gguf"
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert gguf.GGMLQuantizationType.Q8_0 in {tensor.tensor_type for tensor in reader.tensors}
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    widened = write_gguf(path.with_stem("f32"), keys, tensors, keys.pop("general.architecture"))
    np.testing.assert_allclose(logprobs(path), logprobs(widened), atol=1e-4)


@pytest.mark.parametrize("name", CONVERTED)
@pytest.mark.parametrize("count", [30, pytest.param(100, marks=pytest.mark.slow)])
def test_mutations_of_a_family_load_or_are_refused(name, count, converted, tmp_path):
    assert_survives_mutations(converted[name] / "fused.gguf", tmp_path / "m.gguf", count)


def test_every_family_that_llama_cpp_converts_is_here(converted, llama_cpp):
    configs = (json.loads((folder / "config.json").read_text()) for folder in converted.values())
    known = (llama_cpp / "conversion" / "__init__.py").read_text()
    for model_type in set(FAMILIES) - {config["model_type"] for config in configs}:
        assert f'"{MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]}"' not in known


@pytest.mark.parametrize(
    "name",
    [
        *("command-r", "deepseek-coder", "deepseek-llm", "gemma-4", "gpt-2", "llama-bpe"),
        *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_tokens_are_those_that_llama_cpp_expects(name, llama_cpp):
    path = llama_cpp / "models" / f"ggml-vocab-{name}.gguf"
    metadata = GgufFile.read(path, name).metadata
    metadata.values["tokenizer.ggml.normalizer.nfc"] = False  # llama.cpp composes no text.
    tokenizer = GgufVocabulary(metadata).tokenizer()
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_bos=False).tolist()
        assert ids == [int(token) for token in line.split()], text


@pytest.fixture(scope="module")
def smollm2(llama_cpp, tmp_path_factory):
    checkpoint, path = Checkpoint.resolve(SMOLLM2), tmp_path_factory.mktemp("real") / "BF16.gguf"
    command = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", "--outtype", "bf16"]
    subprocess.run([*command, "--outfile", path, checkpoint.weight_files[0].parent], check=True)
    return path


def widened_logprobs(path, ids):
    """From transformers, on the weights as `gguf` reads and widens them."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            tensor = stored.pop(names.get_name(name, try_suffixes=[".weight"]))
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            if "q_proj" in name or "k_proj" in name:
                heads = values.view(-1, config.head_dim, config.hidden_size)
                values = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).view(values.shape)
            parameter.copy_(values)
        rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert not stored
    return rows[range(len(ids) - 1), ids[1:]].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_K_M", "Q3_K_M", "IQ4_XS"])
def test_smollm2_agrees_with_transformers_on_the_widened_weights(kind, smollm2):
    path = smollm2.with_stem(kind)
    if path != smollm2:
        quantiser = shutil.which("llama-quantize") or pytest.skip("llama-quantize is not on PATH.")
        subprocess.run([quantiser, smollm2, path, kind, "1"], check=True, capture_output=True)
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    own, original = (load_text(locate(model, None), None, False) for model in (path, SMOLLM2))
    assert own[0].token_bytes == original[0].token_bytes
    assert own[0].encode(text).tolist() == original[0].encode(text).tolist()
    assert own[1].digest == original[1].digest

    ids = own[0].encode(text)[:256].tolist()
    found = logprobs(path, ids, cache_memory="64MB")
    np.testing.assert_allclose(found, widened_logprobs(path, ids), atol=1e-3)
