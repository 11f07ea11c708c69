"""Gives a file's tokenizer the settings and token types that the original has."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from logitd._models.gguf.metadata import Metadata, TokenType

_PREFIX = "tokenizer.ggml."
_OLLAMAS_KEYS = ("add_padding_token", "add_unknown_token", "eos_token_ids")
_GEMMAS = ("gemma2", "gemma3", "gemma4")
# For files whose converter did not know the pre-tokenizer, by architecture.
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken", "olmo2": "dbrx"}
_LLAMA3_END = 128_009, "<|eot_id|>"
# These tokenizers add this BOS, though their configs may not say so, and Ollama then writes false.
_ADDED_BOS = {
    "gemma": "<bos>",
    "lfm2": "<|startoftext|>",
    "llama-bpe": "<|begin_of_text|>",
    "tekken": "<s>",
}
# The converter keeps one end-of-sequence token of a model's several, so the rest go by their text.
ENDINGS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
    | {"<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
    | {"<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"}
)
# Converters have typed markers as ordinary pieces. A pattern would not do for every vocabulary:
# in Qwen's, `<unk>` is ordinary.
_MARKERS = (
    ENDINGS
    | {"<|im_start|>", "<|file_sep|>", "<|repo_name|>"}
    | {f"<{bar}fim_{part}{bar}>" for bar in ("", "|") for part in ("prefix", "middle", "suffix")}
)
_GEMMA_MARKER = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<(bos|pad|unk|mask|(start|end)_of_(turn|image))>'
)
# Gemma matches these whole, before it merges: runs of whitespace, HTML tags and spare tokens.
_GEMMA_WHOLE = re.compile(r"\n+|\t+|▁▁+|<[^▁]+>|\[[^▁]+\]")


def written_by_ollama(metadata: Metadata) -> bool:
    """Whether it has keys that only Ollama writes, or that converter's scores: each token's id."""
    keys = metadata.below("tokenizer.ggml")
    scores = keys.get("scores")
    ranked = isinstance(scores, np.ndarray) and np.array_equal(scores, np.arange(len(scores)))
    return ranked or any(key in keys for key in _OLLAMAS_KEYS)


def corrected_vocabulary(metadata: Metadata) -> Metadata:
    keys = metadata.below("tokenizer.ggml")
    if "tokens" not in keys:
        return metadata
    changes = _settings(metadata) | _token_types(metadata)
    values = {**metadata.values, **{_PREFIX + key: value for key, value in changes.items()}}
    return replace(metadata, values=values)


def _settings(metadata: Metadata) -> dict[str, Any]:
    keys, architecture = metadata.below("tokenizer.ggml"), metadata.text("general.architecture", "")
    tokens, model, pre = keys.texts("tokens"), keys.text("model", ""), keys.text("pre", "")
    changes: dict[str, Any] = {}
    if model == "gpt2" and pre in ("", "default"):
        place, end = _LLAMA3_END
        known = "llama-bpe" if tokens[place : place + 1] == [end] else None
        if known := known or _PRE_TOKENIZERS.get(architecture):
            pre = changes["pre"] = known
    # Ollama calls Gemma 4's tokenizer SentencePiece, whose scores would run its merges backwards.
    if model == "llama" and (pre == "gemma4" or (architecture == "gemma4" and "merges" in keys)):
        model = changes["model"] = "gemma4"
    if architecture in _GEMMAS and "add_space_prefix" not in keys:
        changes["add_space_prefix"] = False

    if "gemma4" in (model, pre):
        changes["add_bos_token"] = True
    elif written_by_ollama(metadata):
        bos = keys.count("bos_token_id", 0, -1, 2**32 - 1)
        if tokens[bos : bos + 1] == [_ADDED_BOS.get("gemma" if architecture in _GEMMAS else pre)]:
            changes["add_bos_token"] = True
        elif pre == "llama-bpe" and "add_bos_token" not in keys:
            changes["add_bos_token"] = False  # Ollama gives this name to all that split alike.
    return changes


def _token_types(metadata: Metadata) -> dict[str, Any]:
    keys = metadata.below("tokenizer.ggml")
    tokens = keys.texts("tokens").copy()
    kinds = np.full(len(tokens), TokenType.NORMAL)
    if "token_type" in keys:
        kinds = keys.array("token_type", len(tokens)).copy()

    architecture = metadata.text("general.architecture", "")
    for token, text in enumerate(tokens):
        is_marker = text in _MARKERS or (architecture in _GEMMAS and _GEMMA_MARKER.fullmatch(text))
        if is_marker and kinds[token] == TokenType.NORMAL:
            kinds[token] = TokenType.CONTROL

    # SentencePiece gives the pieces that it matches whole no score.
    if architecture in ("gemma2", "gemma3") and "scores" in keys:
        unscored = (keys.array("scores", len(tokens)) == 0) & (kinds == TokenType.NORMAL)
        for token in np.flatnonzero(unscored).tolist():
            if _GEMMA_WHOLE.fullmatch(tokens[token]):
                tokens[token], kinds[token] = (
                    tokens[token].replace("▁", " "),
                    TokenType.USER_DEFINED,
                )

    # Ollama fills the embedding up with added tokens, which a text could then spell.
    if "[PAD0]" in tokens:
        for number, token in enumerate(range(tokens.index("[PAD0]"), len(tokens))):
            if tokens[token] == f"[PAD{number}]" and kinds[token] == TokenType.USER_DEFINED:
                tokens[token], kinds[token] = f"[PAD{token}]", TokenType.UNUSED
    return {"tokens": tokens, "token_type": kinds}
