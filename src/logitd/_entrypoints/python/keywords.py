"""The keywords of each call, as an editor shows them.

The request models are what checks a call. A test keeps these in step with them.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypedDict, TypeVar, get_args

from pydantic import BaseModel

from logitd._protocol.fields import Measure
from logitd._protocol.requests import Effort
from logitd._samplers.python.public import Sampler

Object = Mapping[str, Any] | BaseModel
"""A JSON object, or a part of an earlier reply."""
Messages = Iterable[Object]
TextOrIds = str | Iterable[int]
Prompts = TextOrIds | Iterable[TextOrIds]
Cell = TextOrIds | Messages
Cells = Cell | Iterable[Cell]
"""One, or one for each text."""
Tools = Iterable[Object] | Iterable[Iterable[Object]]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def spelled_out(function: _Function) -> _Function:
    """Lists `**fields: Unpack[...]` one by one for `help`, notebooks and `inspect.signature`."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    (keywords,) = get_args(rest.annotation)
    named += [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in keywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=named)
    return function


class ModelKeyword(TypedDict, total=False):
    model: str | None
    """The name of an adapter that `load` was given."""


class CacheKeywords(ModelKeyword, total=False):
    cache_salt: str | None
    """Cached tokens are shared only among calls with the same salt."""


class _PrefixKeywords(CacheKeywords, total=False):
    add_bos: bool | None
    """By default a text gets BOS if the tokenizer adds one, and ids do not."""
    prefix_token: str | int | None
    """The token that each prompt starts from, in BOS's place."""


class _TemplateKeywords(TypedDict, total=False):
    tools: Iterable[Object] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    """By default a final assistant message is continued."""
    parse_special: bool | None
    """Read markers such as `<|im_end|>` in any message as tokens."""


class _ConversationKeywords(_TemplateKeywords, total=False):
    reasoning_effort: Effort | None
    add_generation_prompt: bool | None
    """Whether to open a new assistant turn."""


class _SamplingKeywords(_PrefixKeywords, total=False):
    """What every call that generates text takes."""

    seed: int | None
    """Without one, the reply gives the seed that was drawn."""
    temperature: float | None
    """From 0, which is greedy, to 2. By default 1."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    temperature_first: bool | None
    """Apply the temperature before `top_k`, `top_p` and `min_p`."""
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """By token id, from -100 to 100."""
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    stop: str | Iterable[str] | None
    min_tokens: int | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool | None
    logprobs_mode: Literal["raw", "processed"] | None
    """Whether logprobs are the model's own, as by default, or those that were drawn from."""
    measures: Iterable[Measure] | None
    logprob_token_ids: Iterable[int] | None
    """Tokens to report at each position, wherever they rank."""
    return_tokens_as_token_ids: bool | None
    return_token_ids: bool | None
    json_schema: Mapping[str, Any] | bool | str | None
    regex: str | None
    grammar: str | None
    """GBNF or Lark."""
    structured_outputs: Object | None
    """One of `json`, `regex`, `choice` and `grammar`, as in vLLM."""
    transitions: Object | None
    """`states` of token ids, and the `weights` of going from one to another."""
    use_beam_search: bool | None
    beam_width: int | None
    num_beams: int | None
    length_penalty: float | None
    sampler: Sampler | None
    """A function `(ids, logprobs)` that returns the edited row, or a `logitd.Program`."""
    sampler_wasm: bytes | str | None
    """A WebAssembly module, as bytes or in base64."""
    sampler_args: str | None
    enumerate: bool | None
    """List the `n` likeliest outputs, and draw nothing."""
    max_nodes: int | None
    """Where `enumerate` gives up."""
    particles: int | None
    """Draw by the model's own odds among valid outputs, with so many particles."""


class _GenerationKeywords(_SamplingKeywords, total=False):
    max_tokens: int | None
    max_completion_tokens: int | None
    max_new_tokens: int | None
    """Overrides `max_tokens`."""
    n: int | None
    """How many choices each prompt gets."""
    aggregate: bool | None
    """Each distinct sequence once, with its `count`."""
    response_format: Object | None
    prompt_logprobs: int | None
    """Score the prompt too, with so many alternatives."""


class _AnswerKeywords(TypedDict, total=False):
    top_logprobs: int | None
    """How many alternatives each token shows."""
    tool_choice: Literal["none", "auto", "required"] | Object | None
    parallel_tool_calls: bool | None


class CompletionKeywords(_GenerationKeywords, total=False):
    echo: bool | None
    """Put the prompt before the text, and with `logprobs`, score it."""
    logprobs: int | None
    """How many alternatives each token shows."""


class ChatKeywords(_GenerationKeywords, _ConversationKeywords, _AnswerKeywords, total=False):
    logprobs: bool | None
    raw: bool | None
    """Leave reasoning and calls in `content`, as written."""


class StreamKeywords(_GenerationKeywords, _ConversationKeywords, _AnswerKeywords, total=False):
    messages: Messages | None
    stream_options: Object | None
    echo: bool | None
    logprobs: int | None
    """A number of alternatives after a prompt, and a flag after messages."""
    raw: bool | None


class LoglikelihoodKeywords(_PrefixKeywords, _ConversationKeywords, total=False):
    messages: Messages | None
    add_eos: bool | None
    """Also score the end of the turn."""
    layer: int | None
    """Score by the logit lens at this layer."""


class TokenizeKeywords(ModelKeyword, _ConversationKeywords, total=False):
    messages: Messages | None
    add_special_tokens: bool | None
    """False leaves out the BOS that the tokenizer would add."""


class ResponseKeywords(_SamplingKeywords, _TemplateKeywords, _AnswerKeywords, total=False):
    instructions: str | None
    """A system message, before the input."""
    max_output_tokens: int | None
    text: Object | None
    """Its `format` constrains the reply."""
    reasoning: Object | None
    include: Iterable[str] | None
    metadata: Mapping[str, str] | None
    """The reply repeats it."""
    client_metadata: Mapping[str, str] | None


class DecisionKeywords(CacheKeywords, total=False):
    parse_special: bool | None
    """Read markers such as `<|im_end|>` in the texts as tokens."""
    orderings: int | None
    """In how many rotations a choice's options are asked. 1 keeps the order given."""


class RerankKeywords(CacheKeywords, total=False):
    top_n: int | None
    """How many of the best to return: by default all."""
    return_documents: bool | None
    max_tokens_per_doc: int | None
    """Longer documents are cut."""
    instruction: str | None
    """What makes a document relevant."""
    parse_special: bool | None


class EmbeddingKeywords(CacheKeywords, total=False):
    prompt_name: str | None
    """One of the model's own prompts, such as "query"."""
    dimensions: int | None
    """Keep only so many, from the first."""
    parse_special: bool | None
