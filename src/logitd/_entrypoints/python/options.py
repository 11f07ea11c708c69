"""The keywords of `load`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import TypeAdapter, ValidationError

from logitd._interface.options import DEFAULT_MODEL, UNNAMED, Options
from logitd._protocol.errors import LoadError
from logitd._protocol.flags import flags_of, parse_size
from logitd._protocol.limits import Limits
from logitd._protocol.validation import near_spelling

Size = int | str | None
"""Bytes, or a text such as "512MB"."""

_LIMITS = flags_of(Limits)
OPTIONS = {name: each for name, each in (flags_of(Options) | _LIMITS).items() if name != "model"}


class LoadKeywords(TypedDict, total=False):
    """The keywords as editors show them. `OPTIONS` checks them, and a test keeps both in step."""

    adapter: str | Path | Mapping[str, str | Path] | None
    """A LoRA adapter to apply, or adapters by name, of which a call's `model` chooses one."""
    tokenizer: str | Path | None
    """A hub id or a folder, in place of the model's own."""
    revision: str | None
    """A branch, tag or commit of a hub repository."""
    backend: Literal["auto", "cpu", "cuda", "torch"] | None
    device: str | None
    """For the torch backend, such as "cuda"."""
    dtype: str | None
    """By default "float32". "int16" and "int8" are faster, and round more."""
    threads: int | None
    cache_memory: Size
    """For the KV cache: bytes, or a text such as "512MB"."""
    max_context: int | None
    draft: bool | None
    """False turns speculative decoding off, which changes no result."""
    draft_model: str | Path | None
    """A smaller model with the same vocabulary, which guesses tokens for that."""
    trust_remote_code: bool | None
    content_filter: str | Path | None
    """A file of phrases that end a reply."""
    ignore_unknown_fields: bool | None
    max_body_size: Size
    max_prompts: int | None
    max_entries: int | None
    """The most that a reply may hold: tokens x choices x (1 + logprobs)."""
    max_queue_depth: int | None
    max_nodes: int | None
    """The most that a call with `enumerate` may ask for."""
    max_grammar_size: Size
    max_sampler_size: Size
    max_sampler_memory: Size
    max_sampler_rows: int | None
    max_sampler_fuel: int | None
    request_memory: Size
    """For all the calls in progress together."""


def make_options(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Options:
    given = {name: _option(name, value) for name, value in options.items() if value is not None}
    limits = Limits(**{name: given.pop(name) for name in _LIMITS if name in given})
    return Options(model=os.fspath(model), limits=limits, **given)


def _option(name: str, value: object) -> Any:
    if name not in OPTIONS:
        meant = near_spelling(name, OPTIONS)
        advice = f"Did you mean {meant}?" if meant else f"It takes {', '.join(OPTIONS)}."
        raise LoadError(f"load has no option {name}. {advice}")
    kind, flag = OPTIONS[name]
    if flag.metavar == "SIZE" and isinstance(value, str):
        value = parse_size(value)
    if name == "adapter" and isinstance(value, str | Path):
        value = {UNNAMED: value}
    try:
        value = TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise LoadError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    if type(value) is int and value < flag.least:
        raise LoadError(f"{name} should be at least {flag.least}, not {value}.")
    return value
