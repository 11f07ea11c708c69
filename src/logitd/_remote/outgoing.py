"""What may be sent on, and in which words. Most servers ignore a field that they do not know."""

from collections.abc import Mapping
from typing import Any

from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.requests import (
    ChatRequest,
    CompletionOrChat,
    CompletionRequest,
    GenerationRequest,
    Request,
)
from logitd._protocol.warnings import Warnings
from logitd._remote.card import LLAMA_CPP, VLLM, Card
from logitd._remote.conversation import chat_fields
from logitd._remote.upstream import unsupported

_OUR_OWN = (
    "add_bos",
    "aggregate",
    "enumerate",
    "grammar",
    "json_schema",
    # vLLM has it too, but for generated tokens alone, and in place of the likeliest.
    "logprob_token_ids",
    "logprobs_mode",
    "measures",
    "prefix_token",
    "regex",
    "structured_outputs",
    "temperature_first",
)
_VLLMS = ("min_tokens", "prompt_logprobs", "return_tokens_as_token_ids", "stop_token_ids")
_NOT_OPENAIS = ("top_k", "min_p", "repetition_penalty", "ignore_eos", "chat_template_kwargs")
_PENALTIES = ("presence_penalty", "frequency_penalty")
# These are obeyed by rewriting the request, or are refused before it is sent.
_TRANSLATED = (
    *("max_new_tokens", "use_beam_search", "num_beams", "length_penalty"),
    *("continue_final_message", "add_generation_prompt", "parse_special", "raw"),
)
# Engines draw a fresh seed for -1, and llama.cpp for any whose low 32 bits are all set.
_SEEDS = 2**32 - 1


def needs_logits(param: str | None) -> RequestError:
    return unsupported(
        param,
        "This request needs logits that the remote engine does not return. Use a local model.",
    )


def refuse_steering(request: GenerationRequest) -> None:
    """Refuses the fields that need whole rows of logits, which no server sends."""
    wanted = {
        "sampler": request.sampler,
        "sampler_wasm": request.sampler_wasm,
        "transitions": request.transitions,
        "enumerate": request.enumerate or None,
        "particles": request.particles,
        "use_beam_search" if request.use_beam_search else "num_beams": request.beams,
    }
    for name, value in wanted.items():
        if value is not None:
            raise needs_logits(name)


def refuse_salt(request: Request, card: Card) -> None:
    """Refuses a `cache_salt` that another engine would ignore, and so share the prompt."""
    if request.cache_salt is not None and card.owner != VLLM:
        raise unsupported(
            "cache_salt", "The remote engine is not known to keep its cache apart by `cache_salt`."
        )


def for_other_engine(request: CompletionOrChat, body: Json, card: Card, warnings: Warnings) -> Json:
    """The body in OpenAI's terms, with the defaults spelled out, as engines have their own."""
    refuse_salt(request, card)
    lacking = _OUR_OWN if card.owner == VLLM else _OUR_OWN + _VLLMS
    for name in lacking:
        if _is_set(request, name):
            raise needs_logits(name)
    dropped = {*lacking, *_TRANSLATED}
    plain = {name: value for name, value in body.items() if name not in dropped}
    plain |= {"temperature": request.temperature, "top_p": request.top_p}
    if request.max_new_tokens is not None or isinstance(request, CompletionRequest):
        plain.pop("max_completion_tokens", None)
        plain["max_tokens"] = request.stated_length if request.length_field else 16
    if (seed := request.seed) is not None and (
        seed == -1 or seed >= 2**63 or card.owner == LLAMA_CPP
    ):
        plain["seed"] = seed % _SEEDS
    if isinstance(request, ChatRequest):
        plain |= chat_fields(request, card, warnings)
        if request.alternatives is not None:
            plain["logprobs"] = True
        if request.return_token_ids:
            message = "This engine gives no `token_logprobs`. Ask for `logprobs`."
            warnings.add("remote_differs", message)
    if card.is_known:
        plain |= {name: getattr(request, name) for name in ("min_p", *_PENALTIES)}
    if card.owner == LLAMA_CPP:
        return plain | _for_llama_cpp(request, card, warnings)
    if card.owner == VLLM:
        return plain | _for_vllm(request, warnings)
    for name in _NOT_OPENAIS:
        if _is_set(request, name):
            message = f"`{name}` is not in OpenAI's API, and the remote engine may ignore it."
            warnings.add("remote_may_ignore", message)
    return plain


def _is_set(request: GenerationRequest, name: str) -> bool:
    field = type(request).model_fields.get(name)
    return field is not None and bool(getattr(request, name) != field.default)


def _for_llama_cpp(request: CompletionOrChat, card: Card, warnings: Warnings) -> Json:
    for name in _PENALTIES:
        if _is_set(request, name):
            message = f"llama.cpp's `{name}` counts the prompt's tokens, as well as the output's."
            warnings.add("remote_differs", message)
    fields: Json = {
        # Our order. The list also turns off the other samplers that its flags may have set.
        "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"],
        "mirostat": 0,
        "dynatemp_range": 0,
        "top_k": max(request.top_k, 0),
        "repeat_penalty": request.repetition_penalty,
        # By default it looks back 64 tokens. Only older builds read -1 as the whole context.
        "repeat_last_n": card.slot_context or -1,
    }
    if request.alternatives is not None:
        # It gives no logprobs at all for 0, and in chat 20 alternatives by default.
        name = "top_logprobs" if isinstance(request, ChatRequest) else "logprobs"
        fields[name] = max(request.alternatives, 1)
    return fields


def _for_vllm(request: GenerationRequest, warnings: Warnings) -> Json:
    """Spells out the fields that vLLM would take from the model's generation_config.json."""
    if request.stream and request.prompt_logprobs is not None:  # Its chunks have no such field.
        raise needs_logits("prompt_logprobs")
    if request.temperature not in (0, 1) and (request.top_p < 1 or request.min_p > 0):
        message = "vLLM applies `temperature` before `top_p` and `min_p`, and not after them."
        warnings.add("remote_differs", message)
    return {"top_k": request.top_k or -1, "repetition_penalty": request.repetition_penalty}


def with_defaults(body: Json, defaults: Mapping[str, Any]) -> Json:
    """Write chat's defaults into the body, as the other server knows nothing of them."""
    given = {name: value for name, value in body.items() if value is not None}
    lengths = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens"))
    return {**defaults, **(lengths if given.keys() & lengths else {}), **given}
