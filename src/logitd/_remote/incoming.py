"""Checks that another engine's reply is the one that was asked for."""

from typing import Any

from pydantic import ValidationError

from logitd._interface.service import Json
from logitd._protocol.fields import TextOrIds
from logitd._protocol.parts import Message
from logitd._protocol.replies import ChatCompletion, Completion, Usage
from logitd._protocol.requests import CompletionOrChat, CompletionRequest
from logitd._protocol.streams import fold
from logitd._remote.outgoing import needs_logits
from logitd._remote.upstream import outage, remote_failure


def choices_of(reply: Json) -> list[Json]:
    choices = reply.get("choices")
    if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
        raise remote_failure("sent a reply without choices.")
    return choices


def take_warnings(reply: Json) -> list[Json]:
    """Removes its `warnings`, and returns those that have our shape or can be given it."""
    given = reply.pop("warnings", None)
    return [
        {"code": str(warning.get("code", "remote_warning")), "message": str(warning["message"])}
        for warning in (given if isinstance(given, list) else ())
        if isinstance(warning, dict) and "message" in warning
    ]


class ReplyOutline:
    """Enough of a stream to check it by: each choice's first piece with text, and its end."""

    def __init__(self) -> None:
        self._envelope: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        try:
            folded = fold([self._envelope, chunk])
        except (AttributeError, KeyError, TypeError):
            raise remote_failure("sent chunks that do not add up to a reply.") from None
        for piece in folded.pop("choices"):
            choice = self._choices.setdefault(piece.get("index", 0), {})
            for name, value in piece.items():
                is_settled = choice.get(name) is not None and _has_text(choice)
                if value is not None and not is_settled:
                    choice[name] = value
        self._envelope = folded

    def reply(self) -> Json:
        choices = list(self._choices.values())
        if not self._envelope or not all(choice.get("finish_reason") for choice in choices):
            raise outage("ended its stream before the reply was finished.")
        return self._envelope | {"choices": choices}


def _has_text(choice: Json) -> bool:
    return bool(choice.get("text") or (choice.get("message") or {}).get("content"))


def is_checked_whole(request: CompletionOrChat) -> bool:
    """Whether some engines would answer it with text that must not be passed on."""
    return isinstance(request, CompletionRequest) and (request.echo or request.stated_length == 0)


def mend(request: CompletionOrChat, reply: Json) -> None:
    """Gives the choices of a reply or a chunk the fields that a local model's have."""
    for choice in choices_of(reply):
        message = choice.get("message") or choice.get("delta")
        # That is vLLM's name for it.
        if isinstance(message, dict) and (thought := message.pop("reasoning", None)):
            message["reasoning_content"] = thought
        match choice.get("logprobs"):
            case {"content": list(entries), **rest} if "tokens" not in rest:
                try:
                    if request.alternatives == 0:  # llama.cpp had to be asked for one.
                        entries[:] = [entry | {"top_logprobs": []} for entry in entries]
                    if isinstance(request, CompletionRequest):  # It gives them in chat's shape.
                        choice["logprobs"] = _as_columns(entries)
                except (KeyError, TypeError):
                    raise remote_failure("sent logprobs that cannot be read.") from None


def remove_prefill(reply: Json, prefill: Message) -> None:
    """Leaves only the new text. Unstreamed, llama.cpp repeats the message that it continued."""
    for choice in reply["choices"]:
        message = choice["message"]
        for name in ("content", "reasoning_content"):
            if (text := message.get(name)) and (begun := getattr(prefill, name)):
                # Its parser trims the whitespace around some texts.
                forms = filter(text.startswith, (begun, begun.lstrip(), begun.strip()))
                message[name] = text.removeprefix(next(forms, ""))
        if not message.get("reasoning_content"):
            message.pop("reasoning_content", None)


def _as_columns(entries: list[Any]) -> Json:
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
            for entry in entries
        ],
    }


def verify(request: CompletionOrChat, reply: Json) -> None:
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
        if request.stated_length == 0:
            _verify_nothing_new(request, reply, typed.usage)
    else:
        expected, wants_logprobs = request.n, request.alternatives is not None
    if len(choices) != expected or any(c["index"] != i for i, c in enumerate(choices)):
        raise remote_failure(f"sent {len(choices):,} choices, not the {expected:,} asked for.")
    for choice in choices:
        if wants_logprobs and _has_text(choice) and not choice.get("logprobs"):
            raise needs_logits("logprobs")
        if request.return_token_ids and choice.get("token_ids") is None:
            raise needs_logits("return_token_ids")
    holders = choices if isinstance(request, CompletionRequest) else [reply]
    if request.prompt_logprobs is not None and not all(h.get("prompt_logprobs") for h in holders):
        raise needs_logits("prompt_logprobs")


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


def _verify_nothing_new(request: CompletionRequest, reply: Json, usage: Usage | None) -> None:
    """Refuses new tokens where none were asked for, since some read a length of 0 as no limit.

    vLLM generates one token and shows none, but counts it.
    """
    choices = reply["choices"]
    counted = usage.completion_tokens if usage else 0
    if not request.echo:
        shows_more = any(choice["text"] for choice in choices)
    elif usage and counted:
        prompts = (prompt for prompt in request.prompt for _ in range(request.n))
        shown = sum(len(_tokens(choice)) for choice in choices[:: request.n])
        shows_more = shown > usage.prompt_tokens or not all(map(_ends_with, choices, prompts))
    else:
        shows_more = False
    if shows_more or counted > len(choices):
        raise needs_logits(request.length_field)
    if usage and counted:
        reply["usage"] |= {"completion_tokens": 0, "total_tokens": usage.prompt_tokens}
        for choice in choices:
            choice["finish_reason"] = "length"


def _tokens(choice: Json) -> list[str]:
    tokens: list[str] = (choice.get("logprobs") or {}).get("tokens", [])
    return tokens


def _ends_with(choice: Json, prompt: TextOrIds) -> bool:
    if isinstance(prompt, list):
        return len(_tokens(choice)) == len(prompt)
    return bool(choice["text"].endswith(prompt))


def _repeats(choice: Json, prompt: TextOrIds) -> bool:
    return isinstance(prompt, list) or prompt.strip() in choice["text"]


def _scores(choice: Json, prompt: TextOrIds) -> bool:
    """Whether it scores the prompt, which shows in a first token that has no logprob."""
    logprobs = choice.get("logprobs") or {}
    values = logprobs.get("token_logprobs")
    if not values or values[0] is not None or None in values[1:]:
        return False
    least = len(prompt) if isinstance(prompt, list) else 1
    return len(values) == len(logprobs["tokens"]) >= least and _repeats(choice, prompt)
