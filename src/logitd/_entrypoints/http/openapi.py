"""The OpenAPI description, made from the models that check requests and describe replies."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from logitd._entrypoints.http.guard import needs_key
from logitd._interface.service import BODIES, Json
from logitd._protocol import decisions, heads, replies, requests
from logitd._protocol.responses.reply import Response
from logitd._protocol.responses.request import ResponseRequest
from logitd._protocol.validation import Body
from logitd._version import __version__


class ModelCard(replies.Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None = Field(description="The context, in tokens.")
    full_context: int | None = Field(description="What it would be with a large enough cache.")
    window_start: list[int] = Field(description="The ids that open each later window of a text.")
    system_fingerprint: str
    identity: str = Field(description="As the fingerprint, but the same across upgrades.")
    parent: str | None = Field(None, description="The base, if this is an adapter.")


class ModelList(replies.Reply):
    object: Literal["list"]
    data: list[ModelCard]


class Stats(replies.Reply):
    tokens_computed: int
    tokens_reused: int
    request_memory: int
    request_memory_used: int
    preparing: int
    active: int
    queued: int


class Health(replies.Reply):
    status: Literal["ok"]


class Readiness(replies.Reply):
    status: Literal["ready"]
    active: int
    queued: int


class _Operation(NamedTuple):
    name: str
    summary: str
    replies: list[type[BaseModel]]
    events: str = "With `stream`: a `data:` line for each chunk, then `[DONE]` or an error."


_OPERATIONS = {
    "/v1/completions": _Operation("complete", "Score or continue prompts", [replies.Completion]),
    "/v1/chat/completions": _Operation("chat", "Answer a conversation", [replies.ChatCompletion]),
    "/v1/responses": _Operation(
        "respond",
        "Answer a conversation, in the Responses API's shape",
        [Response],
        "With `stream`: named events, up to `response.completed`, `.incomplete` or `.failed`.",
    ),
    "/v1": _Operation(
        "complete_or_chat",
        "Completions if the body has a prompt, otherwise chat",
        [replies.Completion, replies.ChatCompletion],
    ),
    "/v1/loglikelihood": _Operation(
        "loglikelihood", "Score continuations of one context", [replies.Loglikelihood]
    ),
    "/v1/words": _Operation("words", "Score each word of a text", [replies.Words]),
    "/v1/decisions": _Operation("decide", "Answer typed questions", [decisions.Decision]),
    "/v1/systemone": _Operation(
        "system_one", "Decisions in System One's shape", [decisions.SystemOneReply]
    ),
    "/v1/rerank": _Operation("rerank", "Sort documents by relevance to a query", [heads.Ranking]),
    "/v1/embeddings": _Operation("embed", "Pool texts to vectors", [heads.Embeddings]),
    "/v1/classify": _Operation(
        "classify", "Apply a classification or reward head", [heads.ClassifiedInputs]
    ),
    "/v1/hidden_states": _Operation("hidden_states", "Read some layers", [heads.InputsStates]),
    "/tokenize": _Operation("tokenize", "Text or messages to ids", [replies.Tokenized]),
    "/detokenize": _Operation("detokenize", "Ids to text", [replies.Detokenized]),
    "/v1/models": _Operation("models", "List the model and its adapters", [ModelList]),
    "/v1/models/{model}": _Operation("model", "The model that answers to a name", [ModelCard]),
    "/v1/stats": _Operation("stats", "Counters and load", [Stats]),
    "/health": _Operation("health", "Whether the engine is alive", [Health]),
    "/ready": _Operation("ready", "Whether requests are taken, and the load", [Readiness]),
    "/metrics": _Operation("metrics", "Prometheus metrics", []),
}
_BODIES: dict[str, list[type[Body]]] = {
    **{route.value: [body] for route, body in BODIES.items()},
    "/v1/responses": [ResponseRequest],
    "/v1": [requests.CompletionRequest, requests.ChatRequest],
}
_ERRORS = {
    400: "The request is wrong. `param` names the field.",
    401: "The API key is missing or wrong.",
    403: "The page's origin, or the name in Host, is not allowed.",
    408: "The upload stalled.",
    413: "The body is too large, or the request needs more memory than one may have.",
    429: "The queue or the memory for requests is full. Wait as long as Retry-After says.",
    501: "The engine cannot do this.",
    502: "The remote engine failed.",
    503: "The engine has died, or the server is stopping.",
}


class _SchemaGenerator(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> JsonSchemaValue:
        """Lets a request's optional fields be null, which means absent."""
        described = super().model_schema(schema)
        if issubclass(schema["cls"], Body):
            for name, field in described["properties"].items():
                if name not in described.get("required", ()):
                    _allow_null(field)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _allow_null(field: Json) -> None:
    rules = {key: field.pop(key) for key in list(field) if key not in ("default", "description")}
    if rules:
        options = rules.get("anyOf", [rules])
        field["anyOf"] = options if {"type": "null"} in options else [*options, {"type": "null"}]


def describe(keyed: bool) -> Json:
    used: list[type[BaseModel]] = [replies.ErrorReply]
    for path, entry in _OPERATIONS.items():
        used += [*_BODIES.get(path, ()), *entry.replies]
    _, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(used)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "logitd", "version": __version__},
        "paths": {
            path: {
                "post" if path in _BODIES else "get": _operation(path, keyed and needs_key(path))
            }
            for path in _OPERATIONS
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(path: str, keyed: bool) -> Json:
    name, summary, reply_models, events = _OPERATIONS[path]
    bodies = _BODIES.get(path, [])
    content = _content(*reply_models) if reply_models else {"text/plain": {}}
    if any("stream" in body.model_fields for body in bodies):
        content["text/event-stream"] = {"schema": {"description": events}}
    statuses = {403, 401} if keyed else {403}
    if bodies:
        statuses |= _ERRORS.keys() - {401}
    elif not needs_key(path):
        statuses.add(503)

    responses = {"200": {"description": "The reply.", "content": content}}
    for status in sorted(statuses):
        error = {"description": _ERRORS[status], "content": _content(replies.ErrorReply)}
        responses[str(status)] = error
    operation: Json = {"operationId": name, "summary": summary, "responses": responses}
    if bodies:
        operation["requestBody"] = {"required": True, "content": _content(*bodies)}
    if "{model}" in path:
        name_in_path = {"name": "model", "in": "path", "required": True}
        operation["parameters"] = [name_in_path | {"schema": {"type": "string"}}]
    if keyed:
        operation["security"] = [{"key": []}]
    return operation


def _content(*models: type[BaseModel]) -> Json:
    links = [{"$ref": f"#/components/schemas/{model.__name__}"} for model in models]
    return {"application/json": {"schema": links[0] if len(links) == 1 else {"anyOf": links}}}
