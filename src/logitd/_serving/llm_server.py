"""Reads and answers a request as Apple's server does, for `llm-server` on any engine."""

from collections.abc import Iterator, Sequence

from logitd._interface.options import Options
from logitd._interface.service import Json, Route
from logitd._serving.generation.task import GeneratingTask
from logitd._serving.task import Event


def as_read(route: Route, body: object, options: Options) -> object:
    """Make a completion score its prompt, and put a space between a message's parts."""
    if not (options.score_completions and isinstance(body, dict)):
        return body
    if route is Route.CHAT and isinstance(messages := body.get("messages"), list):
        return body | {"messages": list(map(_spaced, messages))}
    if route is not Route.COMPLETIONS:
        return body
    lengths = dict.fromkeys(("max_completion_tokens", "max_new_tokens"))
    logprobs = 1 if body.get("logprobs") is None else body["logprobs"]
    return body | lengths | {"echo": True, "max_tokens": 1, "temperature": 0, "logprobs": logprobs}


def _spaced(message: object) -> object:
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message
    spaced = [{"type": "text", "text": " "}] * (2 * len(parts) - 1)
    spaced[::2] = parts
    return message | {"content": spaced}


def as_scored(reply: Json) -> Json:
    """Counts a reply as having generated nothing, since its one token only pads the entries."""
    choices = reply["choices"]
    reply = reply | {
        "choices": _stopped(choices) if type(choices) is list else map(_stopped, choices)
    }
    if (usage := reply.get("usage")) and "prompt_tokens" in usage:
        reply["usage"] = usage | {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
    return reply


def _stopped(choices: list[Json]) -> list[Json]:
    stop = {"finish_reason": "stop"}
    return [each | stop if each.get("finish_reason") == "length" else each for each in choices]


class ScoredTask(GeneratingTask):
    def reply(self, events: Sequence[Event], reused: int) -> Json:
        return as_scored(super().reply(events, reused))

    def sliced_reply(self, events: Sequence[Event], reused: int) -> Json:
        return as_scored(super().sliced_reply(events, reused))

    def chunks(self, event: Event) -> Iterator[tuple[Json, int]]:
        return ((as_scored(chunk), entries) for chunk, entries in super().chunks(event))

    def last_chunks(self, reused: int) -> list[Json]:
        return list(map(as_scored, super().last_chunks(reused)))
