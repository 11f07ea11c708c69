"""What may be sent on, and in which words. Most servers ignore a field that they do not know."""

from logitd._protocol.errors import RequestError
from logitd._protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from logitd._service.base import Json, Route
from logitd._service.options import Options

_OUR_OWN = (
    "add_bos",
    "aggregate",
    "grammar",
    "json_schema",
    "logprobs_mode",
    "prefix_token",
    "regex",
    "structured_outputs",
    "temperature_first",
)


def needs_logits(param: str | None) -> RequestError:
    return RequestError(
        "This request needs logits that the remote engine does not return. Use a local model.",
        param,
        "unsupported",
        501,
    )


def refuse_steering(request: GenerationRequest) -> None:
    """These work on whole rows of logits, which no server sends."""
    wanted = {
        "sampler_wasm": request.sampler_wasm,
        "transitions": request.transitions,
        "use_beam_search" if request.use_beam_search else "num_beams": request.beams,
    }
    for name, value in wanted.items():
        if value is not None:
            raise needs_logits(name)


def for_other_engine(request: CompletionRequest | ChatRequest, body: Json) -> Json:
    """The body in OpenAI's terms, with the defaults spelled out, as engines have their own."""
    for name in _OUR_OWN:
        if getattr(request, name) != GenerationRequest.model_fields[name].default:
            raise needs_logits(name)
    dropped = {*_OUR_OWN, "max_new_tokens", "use_beam_search", "num_beams", "length_penalty"}
    plain = {name: value for name, value in body.items() if name not in dropped}
    plain |= {"temperature": request.temperature, "top_p": request.top_p}
    if request.max_new_tokens is not None or isinstance(request, CompletionRequest):
        plain.pop("max_completion_tokens", None)
        plain["max_tokens"] = getattr(request, field) if (field := request.length_field) else 16
    if isinstance(request, ChatRequest) and request.alternatives is not None:
        plain["logprobs"] = True
    return plain


def with_defaults(route: Route, body: object, options: Options) -> object:
    """Writes `llm-server`'s settings into the body, as the other server knows nothing of them."""
    if not isinstance(body, dict):
        return body
    given = {name: value for name, value in body.items() if value is not None}
    lengths = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens"))
    if route is Route.COMPLETIONS and options.score_completions:
        return {"logprobs": 1} | given | lengths | {"echo": True, "max_tokens": 1, "temperature": 0}
    if route is Route.CHAT and options.chat_defaults:
        return {**options.chat_defaults, **(lengths if given.keys() & lengths else {}), **given}
    return body
