"""Builds the `tokenizers` pipeline that transformers' AutoTokenizer would, without importing it.

AutoTokenizer does not always use tokenizer.json as it stands: a class such as GPT2Tokenizer keeps
the vocabulary and replaces the steps around it. The classes of the common families are mirrored
here. For any other, transformers is asked, which takes seconds.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings

Settings = dict[str, Any]


class Loaded(NamedTuple):
    pipeline: Tokenizer
    named_tokens: dict[str, str]
    """Such as `bos_token`, for the chat template."""


def steps(component: Any) -> list[Settings]:
    """The settings of each step of a normalizer, pre-tokenizer or decoder."""

    def flatten(step: Settings) -> Iterator[Settings]:
        if step["type"] != "Sequence":
            yield step
            return
        for inner in next(value for value in step.values() if isinstance(value, list)):
            yield from flatten(inner)

    return [] if component is None else list(flatten(json.loads(component.__getstate__())))


def is_byte_level(pipeline: Tokenizer) -> bool:
    found = steps(pipeline.decoder) + steps(pipeline.pre_tokenizer)
    return any(step["type"] == "ByteLevel" for step in found)


def _rebuild_gpt2(pipeline: Tokenizer, settings: Settings) -> None:
    pipeline.normalizer = None
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    pipeline.decoder = decoders.ByteLevel()


def _rebuild_gpt_neox(pipeline: Tokenizer, settings: Settings) -> None:
    _rebuild_gpt2(pipeline, settings)
    pipeline.normalizer = normalizers.NFC()
    pipeline.post_processor = None


def _rebuild_qwen2(pipeline: Tokenizer, settings: Settings) -> None:
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), behavior="isolated"),
            pre_tokenizers.ByteLevel(
                add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False
            ),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()


def _use_byte_fallback(pipeline: Tokenizer, *last_steps: Any) -> None:
    pipeline.model.byte_fallback = True
    pipeline.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_steps]
    )


def _rebuild_llama(pipeline: Tokenizer, settings: Settings) -> None:
    if settings.get("add_prefix_space") is False:
        scheme = "never"
        _use_byte_fallback(pipeline)
    else:
        scheme = "always" if settings.get("legacy") else "first"
        _use_byte_fallback(pipeline, decoders.Strip(content=" ", left=1))
    pipeline.normalizer = None
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _rebuild_gemma(pipeline: Tokenizer, settings: Settings) -> None:
    pipeline.normalizer = normalizers.Replace(" ", "▁")
    pipeline.pre_tokenizer = None
    _use_byte_fallback(pipeline)


class _Class(NamedTuple):
    rebuild: Callable[[Tokenizer, Settings], None] | None
    default_tokens: dict[str, str]
    """In the order in which transformers gives ids to those that the vocabulary lacks."""


_END = "<|endoftext|>"
_PLAIN = _Class(None, {})
_CLASSES = {
    "TokenizersBackend": _PLAIN,
    "PreTrainedTokenizer": _PLAIN,
    "GPT2Tokenizer": _Class(_rebuild_gpt2, {"bos": _END, "eos": _END, "unk": _END}),
    "GPTNeoXTokenizer": _Class(
        _rebuild_gpt_neox, {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"}
    ),
    "Qwen2Tokenizer": _Class(_rebuild_qwen2, {"eos": _END, "unk": _END, "pad": _END}),
    "LlamaTokenizer": _Class(_rebuild_llama, {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}),
    "GemmaTokenizer": _Class(
        _rebuild_gemma, {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
    ),
}
# By model type: the class for a folder that declares none, and the class that overrides it.
_DEFAULT_CLASS = {
    None: "TokenizersBackend",
    "llama": "TokenizersBackend",
    "smollm3": "TokenizersBackend",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
_FIXED_CLASS = {
    "mistral": "TokenizersBackend",
    "phi3": "TokenizersBackend",
    "qwen2": "Qwen2Tokenizer",
}
_STANDARD_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _class_name(settings: Settings, config: Settings) -> str | None:
    family = config.get("model_type")
    if family in _FIXED_CLASS:
        return _FIXED_CLASS[family]
    if family not in _DEFAULT_CLASS:
        return None
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(declared or _DEFAULT_CLASS[family]).removesuffix("Fast")


def _added_token(saved: str | Settings, **flags: bool) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, **flags)
    return AddedToken(saved["content"], **{k: saved[k] for k in _TOKEN_FLAGS if k in saved} | flags)


def _add_tokens(pipeline: Tokenizer, settings: Settings, defaults: dict[str, str]) -> Loaded:
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    pipeline.add_tokens([_added_token(saved) for _, saved in listed])

    settings = {f"{name}_token": text for name, text in defaults.items()} | settings
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        settings, extra = settings | extra, []
    named = {
        name: _added_token(settings[name], special=True)
        for name in [*_STANDARD_TOKENS, *settings]
        if name.endswith("_token") and settings.get(name) and isinstance(settings[name], str | dict)
    }
    specials = [*named.values(), *(_added_token(saved, special=True) for saved in extra)]
    present = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_tokens([token for token in specials if token.content not in present])
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return Loaded(pipeline, {name: token.content for name, token in named.items()})


def _load_directly(folder: Path, settings: Settings, name: str) -> Loaded:
    pipeline = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if name == "LlamaTokenizer" and is_byte_level(pipeline):
        name = "TokenizersBackend"
    rebuild, defaults = _CLASSES[name]
    if rebuild:
        rebuild(pipeline, settings)
        pipeline.model.ignore_merges = False
    if "added_tokens_decoder" not in settings:
        settings = settings | read_settings(folder / "special_tokens_map.json")
    return _add_tokens(pipeline, settings, defaults)


def _load_through_transformers(folder: Path, trust_remote_code: bool) -> Loaded:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code)
    pipeline = getattr(tokenizer, "backend_tokenizer", None)
    if pipeline is None:
        raise LoadError(
            f"The tokenizer in {folder} is a {type(tokenizer).__name__}, which is written in "
            "Python. Only tokenizers that convert to a tokenizer.json are supported."
        )
    # Without files, transformers makes up a vocabulary of special tokens alone.
    if pipeline.get_vocab_size() <= len(pipeline.get_added_tokens_decoder()):
        raise LoadError(f"{folder} has no tokenizer: tokenizer.json is missing.")
    named = tokenizer.special_tokens_map.items()
    return Loaded(pipeline, {name: text for name, text in named if isinstance(text, str)})


def load(folder: Path, config: Settings, trust_remote_code: bool) -> Loaded:
    settings = read_settings(folder / "tokenizer_config.json")
    name = _class_name(settings, config)
    has_file = (folder / "tokenizer.json").is_file()
    runs_own_code = trust_remote_code and "auto_map" in settings
    try:
        if has_file and name in _CLASSES and not runs_own_code:
            loaded = _load_directly(folder, settings, name)
        else:
            loaded = _load_through_transformers(folder, trust_remote_code)
    except LoadError:
        raise
    except Exception as error:  # The tokenizers library raises nothing more specific.
        missing = "" if has_file else ", which has no tokenizer.json"
        raise LoadError(f"Cannot load the tokenizer in {folder}{missing}: {error}") from error
    loaded.pipeline.no_truncation()
    loaded.pipeline.no_padding()
    if getattr(loaded.pipeline.model, "dropout", None):
        loaded.pipeline.model.dropout = None
    return loaded
