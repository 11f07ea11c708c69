"""Where `llm-server` reads and answers a request as Apple's server does."""

from collections.abc import Sequence

from logitd._engine.jobs.generation import Outputs
from logitd._interface.service import Json
from logitd._serving.generation.choices import Writer
from logitd._serving.generation.completions import CompletionStyle


def as_scoring(body: object) -> object:
    if not isinstance(body, dict):
        return body
    lengths = dict.fromkeys(("max_completion_tokens", "max_new_tokens"))
    logprobs = 1 if body.get("logprobs") is None else body["logprobs"]
    return body | lengths | {"echo": True, "max_tokens": 1, "temperature": 0, "logprobs": logprobs}


def with_spaced_parts(body: object) -> object:
    """Puts a space between the parts of each message's content."""
    if not isinstance(body, dict) or not isinstance(messages := body.get("messages"), list):
        return body
    return body | {"messages": list(map(_spaced, messages))}


def _spaced(message: object) -> object:
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message
    spaced = [{"type": "text", "text": " "}] * (2 * len(parts) - 1)
    spaced[::2] = parts
    return message | {"content": spaced}


class ScoredStyle(CompletionStyle):
    """The one token after the prompt only pads its entries, so it does not count as generated."""

    counts_tokens = False

    def choices(self, prompts: Sequence[int], outputs: Outputs) -> list[Json]:
        return list(map(_stopped, super().choices(prompts, outputs)))

    def writer(self, prompt: int) -> Writer:
        write = super().writer(prompt)
        return lambda output: (piece := write(output)) and _stopped(piece)


def _stopped(choice: Json) -> Json:
    return choice | {"finish_reason": "stop"} if choice["finish_reason"] == "length" else choice
