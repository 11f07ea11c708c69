"""llama.cpp, through llama-cpp-python built from source for this machine."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gguf
import llama_cpp
import numpy as np

from benchmarks.harness import Setup, seconds
from benchmarks.inputs import tokenizer
from logitd._arrays import shared_length
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.tensors import read_safetensors
from tests.support.llama_cpp_source import fetch_source


def convert(setup: Setup, precision: str) -> Path:
    """Writes a SmolLM2 checkpoint as GGUF: the Python package leaves out llama.cpp's converter."""
    path = setup.scratch / f"{setup.model.replace('/', '--')}-{precision}.gguf"
    if path.exists():
        return path
    checkpoint = Checkpoint.resolve(setup.model)
    config, words = checkpoint.config, tokenizer(setup.model)
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    bpe = json.loads(words.to_json())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_types([3 if t in words.special_ids else 1 for t in range(words.size)])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for tensor in (t for file in checkpoint.weight_files for t in read_safetensors(file)):
        values = tensor.floats()
        for kind, count in heads.items():
            if tensor.name.endswith(f"{kind}_proj.weight"):  # llama.cpp rotates adjacent pairs
                halves = values.reshape(count, 2, -1, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[precision if values.ndim == 2 else "F32"]
        name = names.get_name(tensor.name, try_suffixes=(".weight",))
        writer.add_tensor(name, gguf.quants.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)


def convert_any(setup: Setup, *flags: str, precision: str = "BF16") -> Path:
    """Another family's checkpoint, by llama.cpp's own converter."""
    path = setup.scratch / f"{Path(setup.model).name}-{precision}.gguf"
    if not path.exists():
        script, part = fetch_source(setup.scratch) / "convert_hf_to_gguf.py", f"{path}.part"
        command = [sys.executable, str(script), str(Checkpoint.resolve(setup.model).folder), *flags]
        command += ["--outtype", precision.lower(), "--outfile", part]
        subprocess.check_call(command, stdout=sys.stderr)
        Path(part).rename(path)
    return path


class Setting(NamedTuple):
    """What its speed depends on. No one setting is best for every file, processor and work."""

    flash: bool = True
    repack: bool = True

    def __str__(self) -> str:
        flash, repack = ("on" if each else "off" for each in self)
        return f"flash attention {flash}, `use_extra_bufts` {repack}"


SETTINGS = [Setting(flash, repack) for repack in (True, False) for flash in (True, False)]


def _open(
    setup: Setup, precision: str | Path, setting: Setting = SETTINGS[0], **options: object
) -> llama_cpp.Llama:
    file = precision if isinstance(precision, Path) else convert(setup, precision)
    options |= {"n_threads": setup.threads, "n_threads_batch": setup.threads}
    parameters = llama_cpp.llama_model_default_params()
    parameters.use_extra_bufts = setting.repack
    # The Python class has no argument for it.
    with mock.patch("llama_cpp.llama_cpp.llama_model_default_params", return_value=parameters):
        return llama_cpp.Llama(str(file), verbose=False, flash_attn=setting.flash, **options)


class Decoder:
    """Greedy decoding through the C interface, with no sampler and no text."""

    BATCH = 512

    def __init__(
        self,
        setup: Setup,
        streams: int,
        context: int,
        precision: str | Path = "F16",
        setting: Setting = SETTINGS[0],
    ) -> None:
        self._llama = _open(setup, precision, setting)
        parameters = self._llama.context_params
        parameters.n_ctx, parameters.n_seq_max = streams * -(-context // 256) * 256, streams
        self._context = llama_cpp.llama_init_from_model(self._llama.model, parameters)
        self._batch = llama_cpp.llama_batch_init(self.BATCH, 0, 1)

    def _step(self, rows: Sequence[tuple[int, int, int]], read: bool) -> list[int]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (stream, position, token) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, read
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        if not read:
            return []
        shape = len(rows), self._llama.n_vocab()
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
        return logits.argmax(1).tolist()

    def prefill(self, prompts: Sequence[list[int]]) -> None:
        """Runs all but the last token of prompts of one length."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        rows = [(s, *pair) for s, prompt in enumerate(prompts) for pair in enumerate(prompt[:-1])]
        for first in range(0, len(rows), self.BATCH):
            self._step(rows[first : first + self.BATCH], read=False)
        self._prompts = prompts

    def fork(self, prompts: Sequence[list[int]]) -> None:
        """Runs what the prompts share once, then the rest together, and reads each one's end."""
        shared = min(shared_length(np.array(prompts[0]), np.array(each)) for each in prompts[1:])
        self.prefill([prompts[0][: shared + 1]])
        for stream in range(1, len(prompts)):
            llama_cpp.llama_memory_seq_cp(
                llama_cpp.llama_get_memory(self._context), 0, stream, -1, -1
            )
        rows = [(s, *pair) for s, prompt in enumerate(prompts) for pair in enumerate(prompt)]
        ends = [(s, len(prompt) - 1, prompt[-1]) for s, prompt in enumerate(prompts)]
        self._step([row for row in rows if row[1] >= shared and row not in ends], read=False)
        self._step(ends, read=True)

    def tokens_per_second(self, steps: int) -> float:
        """Decodes from the prefilled prompts, and may be called again."""
        start = len(self._prompts[0]) - 1
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, start, -1)

        def decode() -> None:
            tokens = [prompt[-1] for prompt in self._prompts]
            for position in range(start, start + steps):
                tokens = self._step([(s, position, t) for s, t in enumerate(tokens)], read=True)

        return len(self._prompts) * steps / seconds(decode)


def forked_seconds(setup: Setup, file: Path, setting: Setting, prompts: list[list[int]]) -> float:
    decoder = Decoder(setup, len(prompts), max(map(len, prompts)), file, setting)
    decoder.prefill([prompts[0][:64]])
    return seconds(lambda: decoder.fork(prompts))


def echo_call_seconds(setup: Setup, prompt: str) -> float:
    """The package's own echo, which also sorts the vocabulary in Python for every token."""
    llama = _open(setup, "F16", n_ctx=1024, logits_all=True)
    return seconds(lambda: llama(prompt, max_tokens=1, echo=True, logprobs=1, temperature=0))


def score_window(
    setup: Setup, file: Path, setting: Setting, window: list[int]
) -> tuple[float, list[float]]:
    llama = _open(setup, file, setting, n_ctx=len(window), logits_all=True)
    llama.eval(window[:64])
    llama.reset()
    logprobs: list[float] = []

    def score() -> None:
        llama.eval(window[:-1])
        logits = llama.scores[: len(window) - 1]
        logits -= logits.max(1, keepdims=True)
        own = logits[np.arange(len(logits)), window[1:]]
        logprobs.extend((own - np.log(np.exp(logits).sum(1))).tolist())

    return seconds(score), logprobs


def score_with_reuse(setup: Setup, prompts: list[list[int]]) -> tuple[float, list[float]]:
    """The model's share of that echo: prefix reuse and all logits, with none of the sorting."""
    llama = _open(setup, "F16", n_ctx=1024, logits_all=True)
    totals: list[float] = []

    def score() -> None:
        previous: list[int] = []
        log_sum_exp = np.zeros(1024)
        for prompt in prompts:
            llama.n_tokens = kept = llama.longest_token_prefix(previous, prompt[:-1])
            llama.eval(prompt[kept:-1])
            previous = prompt[:-1]
            new = llama.scores[kept : len(previous)]
            most = new.max(1, keepdims=True)
            log_sum_exp[kept : len(previous)] = most[:, 0] + np.log(np.exp(new - most).sum(1))
            positions = np.arange(len(previous))
            totals.append((llama.scores[positions, prompt[1:]] - log_sum_exp[positions]).sum())

    return seconds(score), totals


def whole_rows(setup: Setup, file: Path, windows: list[list[int]]) -> list[np.ndarray]:
    """Every logprob after each token. It is more exact without flash attention."""
    llama = _open(setup, file, Setting(False, False), n_ctx=len(windows[0]), logits_all=True)
    rows = []
    for window in windows:
        llama.reset()
        llama.eval(window)
        logits = llama.scores[: len(window)] - llama.scores[: len(window)].max(1, keepdims=True)
        rows.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
    return rows
