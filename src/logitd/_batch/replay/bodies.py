"""What replay changes in a request's body, and guesses from it, before the service checks it."""

from logitd._interface.service import Json
from logitd._protocol import wire

_SCORING_DEFAULTS = {"max_tokens": 0, "echo": True, "logprobs": 1}
_LENGTH_FIELDS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
_GENERATING_FIELDS = {
    *("n", "seed", "aggregate", "stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("temperature", "temperature_first", "top_k", "top_p", "min_p"),
    *("logit_bias", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("response_format", "json_schema", "regex", "grammar", "structured_outputs"),
    *("transitions", "use_beam_search", "num_beams", "sampler_wasm"),
}

_ENTRY_BYTES = 100
_BYTES_PER_TOKEN = 3
_UNSTATED_LENGTH = 512


def score_by_default(body: Json) -> list[Json]:
    """Make a completion that has no length score its prompt. Returns the warnings."""
    if any(body.get(name) is not None for name in _LENGTH_FIELDS):
        return []
    if body.get("enumerate") or body.get("particles"):  # Neither can mean anything but to generate.
        return []
    idle = [f"`{name}`" for name in body.keys() & _GENERATING_FIELDS if body[name] is not None]
    body |= {name: value for name, value in _SCORING_DEFAULTS.items() if body.get(name) is None}
    if not idle:
        return []
    message = (
        "A completion line without `max_tokens` only scores its prompt, and generates nothing. "
        f"`max_tokens` is needed for {', '.join(sorted(idle))}."
    )
    return [{"code": "max_tokens_needed", "message": message}]


def prompt_of(body: Json) -> bytes:
    """Bodies for which this starts alike are expected to share tokens."""
    given = [body.get("instructions"), body.get("input") or body.get("state")]
    return wire.dumps(body.get("prompt") or body.get("messages") or given)


def memory(body: Json, size: int) -> int:
    """About what the reply will take: tokens x choices x (1 + logprobs) entries."""
    prompt = body.get("prompt")
    prompts = 1
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompts = len(prompt)
    tokens = prompts * _count(body, (*_LENGTH_FIELDS, "max_output_tokens"), _UNSTATED_LENGTH)
    given = size // _BYTES_PER_TOKEN
    if body.get("echo"):
        tokens += given
    width = 1 + _count(body, ("top_logprobs", "logprobs"), 0)
    lists = map(body.get, ("measures", "logprob_token_ids"))
    width += sum(len(each) for each in lists if isinstance(each, list))
    of_prompt = given * (1 + _count(body, ("prompt_logprobs",), -1))
    return _ENTRY_BYTES * (given + (tokens * width + of_prompt) * _count(body, ("n",), 1))


def _count(body: Json, names: tuple[str, ...], default: int) -> int:
    for name in names:
        if isinstance(value := body.get(name), int) and value >= 0:
            return value
    return default
