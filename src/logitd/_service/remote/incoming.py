"""Checks that another engine's reply is the one that was asked for."""

from typing import Any

from pydantic import ValidationError

from logitd._protocol.fields import TextOrIds
from logitd._protocol.replies import ChatCompletion, Completion, Usage
from logitd._protocol.requests import ChatRequest, CompletionRequest
from logitd._service.base import Json
from logitd._service.remote.outgoing import needs_logits
from logitd._service.remote.upstream import remote_failure


def choices_of(reply: Json) -> list[Json]:
    choices = reply.get("choices")
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise remote_failure("sent a reply without choices.")
    return choices


def mend_completion(reply: Json) -> None:
    """llama.cpp gives a completion's logprobs in the shape of chat's."""
    for choice in choices_of(reply):
        match choice.get("logprobs"):
            case {"content": list(entries), **rest} if "tokens" not in rest:
                try:
                    choice["logprobs"] = _as_columns(entries)
                except (KeyError, TypeError):
                    raise remote_failure("sent logprobs that cannot be read.") from None


def _as_columns(entries: list[Any]) -> Json:
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
            for entry in entries
        ],
    }


def verify(request: CompletionRequest | ChatRequest, reply: Json) -> None:
    shape = Completion if isinstance(request, CompletionRequest) else ChatCompletion
    try:
        typed = shape.model_validate(reply, strict=True)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise remote_failure(f"sent a reply whose `{place}` is missing or wrong.") from None

    choices = reply["choices"] = sorted(reply["choices"], key=lambda choice: choice["index"])
    if isinstance(request, CompletionRequest):
        expected, wants_logprobs = len(request.prompt) * request.n, request.logprobs is not None
        if request.echo:
            _verify_echo(request, choices, typed.usage)
    else:
        expected, wants_logprobs = request.n, request.alternatives is not None
    if len(choices) != expected or any(c["index"] != i for i, c in enumerate(choices)):
        raise remote_failure(f"sent {len(choices):,} choices, not the {expected:,} asked for.")
    for choice in choices:
        has_text = choice.get("text") or (choice.get("message") or {}).get("content")
        if wants_logprobs and has_text and not choice.get("logprobs"):
            raise needs_logits("logprobs")
        if request.return_token_ids and choice.get("token_ids") is None:
            raise needs_logits("return_token_ids")


def _verify_echo(request: CompletionRequest, choices: list[Json], usage: Usage | None) -> None:
    prompts = (prompt for prompt in request.prompt for _ in range(request.n))
    if request.logprobs is None:
        echoed = all(map(_repeats, choices, prompts))
    else:
        echoed = all(map(_scores, choices, prompts))
        if echoed and usage and len(choices) == len(request.prompt) * request.n:
            # Some engines count a BOS that they do not show.
            shown = sum(len(choice["logprobs"]["tokens"]) + 1 for choice in choices)
            echoed = shown >= usage.prompt_tokens
    if not echoed:
        raise needs_logits("echo")
    # Some read 0 as "no limit", and their new tokens would pass for part of the prompt.
    field = request.length_field
    if field and getattr(request, field) == 0 and usage and usage.completion_tokens:
        raise needs_logits(field)


def _repeats(choice: Json, prompt: TextOrIds) -> bool:
    return isinstance(prompt, list) or prompt.strip() in choice["text"]


def _scores(choice: Json, prompt: TextOrIds) -> bool:
    """A scored prompt starts with the one token that has no logprob. Generated text has none."""
    logprobs = choice.get("logprobs") or {}
    values = logprobs.get("token_logprobs")
    if not values or values[0] is not None or None in values[1:]:
        return False
    least = len(prompt) if isinstance(prompt, list) else 1
    return len(values) == len(logprobs["tokens"]) >= least and _repeats(choice, prompt)
