"""Reads a checkpoint's tokenizer.json as it stands.

transformers does not: its class for a family keeps the vocabulary and replaces the steps around
it, which can give tokens that the model was not trained on. So it is asked only to convert a
checkpoint that has no such file.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models

from logitd._protocol.errors import LoadError
from logitd._text.files import read_settings

Settings = dict[str, Any]

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class LoadedTokenizer(NamedTuple):
    pipeline: Tokenizer
    named_tokens: dict[str, str]
    """Such as `bos_token`, for the chat template."""


class PipelineSteps(NamedTuple):
    """The settings of each step around a pipeline's vocabulary, as tokenizer.json writes them."""

    normalizer: list[Settings]
    pre_tokenizer: list[Settings]
    decoder: list[Settings]

    @property
    def byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in self.decoder + self.pre_tokenizer)

    @property
    def metaspace(self) -> bool:
        return "▁" in str(self)


def steps(pipeline: Tokenizer) -> PipelineSteps:
    # Only a whole tokenizer can be serialised, and one without the vocabulary takes no time.
    shell = Tokenizer(models.BPE())
    for part in PipelineSteps._fields:
        setattr(shell, part, getattr(pipeline, part))
    saved = json.loads(shell.to_str())
    return PipelineSteps(*(list(_flattened(saved[part])) for part in PipelineSteps._fields))


def _flattened(step: Settings | None) -> Iterator[Settings]:
    if step and step["type"] == "Sequence":
        for inner in next(value for value in step.values() if isinstance(value, list)):
            yield from _flattened(inner)
    elif step:
        yield step


def listed_ids(value: Any) -> list[int]:
    """Lists the ids in a config's value, which is an id, a list of ids or null."""
    values = value if isinstance(value, list) else [value]
    return [token for token in values if isinstance(token, int) and token >= 0]


def _added_token(saved: str | Settings, **flags: bool) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, **flags)
    return AddedToken(saved["content"], **{k: saved[k] for k in _TOKEN_FLAGS if k in saved} | flags)


def _add_missing(pipeline: Tokenizer, tokens: list[AddedToken]) -> None:
    present = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_tokens([token for token in tokens if token.content not in present])


def _settings(folder: Path) -> Settings:
    """tokenizer_config.json, with what older checkpoints keep in files beside it."""
    settings = read_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    added = {token: text for text, token in read_settings(folder / "added_tokens.json").items()}
    special = read_settings(folder / "special_tokens_map.json")
    return settings | special | {"added_tokens_decoder": added}


def _read(folder: Path, config: Settings) -> LoadedTokenizer:
    """Reads tokenizer.json, and adds the tokens that only the other files list."""
    pipeline = Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = _settings(folder)
    if not settings.keys() & {"bos_token", "eos_token"}:  # As with GPT-2.
        for name in ("bos_token", "eos_token"):
            for token in listed_ids(config.get(f"{name}_id"))[:1]:
                settings[name] = pipeline.id_to_token(token)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        settings, extra = settings | extra, []
    named = {
        name: _added_token(saved, special=True)
        for name, saved in settings.items()
        if name.endswith("_token") and saved and isinstance(saved, str | dict)
    }
    specials = [*named.values(), *(_added_token(saved, special=True) for saved in extra)]
    by_text = {token.content: token for token in specials}
    listed = sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    _add_missing(pipeline, [by_text.get(str(saved)) or _added_token(saved) for _, saved in listed])
    # A name alone makes no new token: the model could have no embedding for it.
    _add_missing(pipeline, [t for t in specials if pipeline.token_to_id(t.content) is not None])
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return LoadedTokenizer(pipeline, {name: token.content for name, token in named.items()})


def _convert(folder: Path, trust_remote_code: bool) -> LoadedTokenizer:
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
    return LoadedTokenizer(pipeline, {name: text for name, text in named if isinstance(text, str)})


def load(folder: Path, config: Settings, trust_remote_code: bool) -> LoadedTokenizer:
    has_file = (folder / "tokenizer.json").is_file()
    try:
        loaded = _read(folder, config) if has_file else _convert(folder, trust_remote_code)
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


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)
