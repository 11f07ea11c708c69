"""The bodies of requests. What depends on the model or on a limit is checked by the service."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, InstanceOf, model_validator
from pydantic.json_schema import SkipJsonSchema

from logitd._protocol import fields, parts
from logitd._protocol.errors import RequestError
from logitd._protocol.limits import MAX_CHOICES, MAX_PARTICLES
from logitd._protocol.validation import Body, InProcess, shown

Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Field(ge=1, le=2**31 - 1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
_LENGTH_FIELDS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
# What other servers and libraries call our fields.
_SYNONYMS = {
    "max_tokens": ("max_output_tokens", "max_tokens_to_sample", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens",),
    "n": ("num_return_sequences", "candidate_count"),
    "repetition_penalty": ("repeat_penalty",),
    "seed": ("random_seed",),
    "stop": ("stop_sequences", "stop_strings"),
    "temperature": ("temp",),
}


class Language(NamedTuple):
    """The one grammar that a request asks for, whichever field it came in."""

    kind: Literal["json_object", "json_schema", "regex", "choice", "grammar"]
    source: Any
    param: str


class Request(Body):
    """Fields that every route takes."""

    model: str | None = Field(
        None, description="Any name, unless adapters are served. The reply names the real model."
    )
    cache_salt: str | None = Field(
        None, min_length=1, description="Cached tokens are shared only under the same salt."
    )
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None


class PrefixedRequest(Request):
    """Which token, if any, goes before a prompt."""

    add_bos: bool | None = None
    prefix_token: fields.Token | None = Field(
        None, description="As text or id: the token that each prompt starts from, in BOS's place."
    )

    @model_validator(mode="after")
    def _check_prefix(self) -> Self:
        if self.prefix_token is not None and self.add_bos is False:
            raise RequestError("`prefix_token` contradicts `add_bos: false`.", "prefix_token")
        return self


class GenerationRequest(PrefixedRequest):
    """What completions and chat share."""

    advice: ClassVar = {
        "guided_json": "Use `json_schema`.",
        "guided_regex": "Use `regex`.",
        "guided_grammar": "Use `grammar`.",
        "guided_choice": 'Use `structured_outputs`: {"choice": [...]}.',
        "sampler": "Only a call in Python takes it. Send a WebAssembly module as `sampler_wasm`.",
        "do_sample": "Set `temperature` to 0 for greedy output.",
        **{other: f"Use `{ours}`." for ours, others in _SYNONYMS.items() for other in others},
    }

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_new_tokens: Count | None = Field(None, description="Overrides `max_tokens`.")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    aggregate: bool = Field(False, description="Each distinct sequence once, with its `count`.")
    seed: int | None = Field(None, ge=-(2**63), le=2**64 - 1)

    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(0, ge=-1, le=2**31 - 1, description="0 and -1 keep all tokens.")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    temperature_first: bool = False
    logit_bias: fields.LogitBias | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    stop: fields.StopStrings = ()
    stop_token_ids: fields.DistinctIds = Field((), description="They act as end-of-sequence does.")
    min_tokens: Count = Field(0, description="No end-of-sequence or stop comes before so many.")
    ignore_eos: bool = False

    logprobs_mode: Literal["raw", "processed"] = "raw"
    prompt_logprobs: int | None = Field(
        None, ge=-1, le=2**31 - 1, description="Alternatives at each prompt token. -1 is all."
    )
    measures: fields.MeasureNames = Field((), description="Added to `logprobs`, which they imply.")
    logprob_token_ids: fields.DistinctIds = Field(
        (), description="Added to each token's alternatives. They imply `logprobs`."
    )
    return_tokens_as_token_ids: bool = Field(False, description="Name each token `token_id:N`.")
    return_token_ids: bool = False
    stream: bool = False
    stream_options: parts.StreamOptions | None = None

    response_format: parts.ResponseFormat | None = None
    json_schema: fields.Schema | None = None
    regex: str | None = None
    grammar: str | None = Field(None, description="GBNF or Lark.")
    structured_outputs: parts.StructuredOutputs | None = None
    transitions: parts.TransitionTable | None = None

    enumerate: bool = Field(False, description="List the `n` likeliest outputs, and draw nothing.")
    max_nodes: Positive | None = Field(None, description="Where `enumerate` gives up: 4,096.")
    particles: int | None = Field(
        None, ge=1, le=MAX_PARTICLES, description="Draw by the model's odds among valid outputs."
    )

    use_beam_search: bool | None = None
    beam_width: Positive | None = None
    num_beams: Positive | None = None
    length_penalty: float = Field(1.0, ge=-10, le=10)
    sampler_wasm: str | None = Field(None, description="A WebAssembly module, in base64.")
    sampler_args: str | None = None
    sampler: SkipJsonSchema[InstanceOf[InProcess] | None] = Field(None, exclude=True)

    @property
    def sampler_field(self) -> str | None:
        """The field that holds the request's own sampler, if it has one."""
        return next((name for name in ("sampler", "sampler_wasm") if self.gives(name)), None)

    @property
    def length_field(self) -> str | None:
        """The field that states how many tokens to generate."""
        stated = self.model_fields_set
        return next((name for name in _LENGTH_FIELDS if name in stated), None)

    @property
    def stated_length(self) -> int | None:
        return getattr(self, name) if (name := self.length_field) else None

    @property
    def beams(self) -> int | None:
        """The beam's width, or None if this is no beam search."""
        if self.use_beam_search or (self.num_beams or 1) > 1:
            return self.beam_width or self.num_beams or self.n
        return None

    @property
    def measuring_field(self) -> str | None:
        """A field that adds to each token's logprobs, and so implies them."""
        return (
            "measures" if self.measures else "logprob_token_ids" if self.logprob_token_ids else None
        )

    @property
    def conditioning(self) -> str | None:
        """The field that asks for the model's own distribution among valid outputs, if any."""
        return "enumerate" if self.enumerate else "particles" if self.particles else None

    @property
    def include_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    @property
    def language(self) -> Language | None:
        return next(iter(self._languages()), None)

    def _languages(self) -> list[Language]:
        found = []
        if form := self.response_format:
            if form.json_schema:
                found.append(Language("json_schema", form.json_schema.schema_, "response_format"))
            elif form.type == "json_object":
                found.append(Language("json_object", None, "response_format"))
        if self.json_schema is not None:
            found.append(Language("json_schema", self.json_schema, "json_schema"))
        if self.regex is not None:
            found.append(Language("regex", self.regex, "regex"))
        if self.grammar is not None:
            found.append(Language("grammar", self.grammar, "grammar"))
        if outputs := self.structured_outputs:
            offered = [
                Language("json_schema", outputs.json_, "structured_outputs.json"),
                Language("regex", outputs.regex, "structured_outputs.regex"),
                Language("choice", outputs.choice, "structured_outputs.choice"),
                Language("grammar", outputs.grammar, "structured_outputs.grammar"),
            ]
            found += [language for language in offered if language.source is not None]
        return found

    @model_validator(mode="after")
    def _check_generation(self) -> Self:
        if self.aggregate and self.stream:
            raise RequestError("`aggregate` cannot be combined with `stream`.", "aggregate")
        if self.sampler is not None and self.sampler_wasm is not None:
            raise RequestError(
                "`sampler` and `sampler_wasm` are two samplers. Give one.", "sampler"
            )
        if self.sampler_args is not None and self.sampler_wasm is None:
            raise RequestError("`sampler_args` needs `sampler_wasm`.", "sampler_args")
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise RequestError(
                "`max_completion_tokens` and `max_tokens` differ. Send one of them.",
                "max_completion_tokens",
            )
        self._check_languages()
        self._check_conditioning()
        self._check_beam()
        return self

    def _refuse_any(self, conflicts: Mapping[str, object], reason: str) -> None:
        for name, conflict in conflicts.items():
            if conflict:
                raise RequestError(f"`{name}: {shown(getattr(self, name))}` {reason}.", name)

    def _check_conditioning(self) -> None:
        if self.max_nodes is not None and not self.enumerate:
            raise RequestError("`max_nodes` needs `enumerate: true`.", "max_nodes")
        if (method := self.conditioning) is None:
            return
        conflicts = {
            "particles": self.enumerate and self.particles,
            "aggregate": self.enumerate and self.aggregate,
            "temperature": self.temperature != 1,
            "top_k": self.top_k > 0,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "use_beam_search" if self.use_beam_search else "num_beams": self.beams,
            "stream": self.stream,
            "logprobs_mode": self.logprobs_mode == "processed",
            self.length_field or "max_tokens": self.stated_length == 0,
        }
        self._refuse_any(conflicts, f"cannot be combined with `{method}`")
        if field := self.sampler_field:
            raise RequestError(f"`{field}` cannot be combined with `{method}`.", field)

    def _check_languages(self) -> None:
        form = self.response_format
        if form and (form.type == "json_schema") != (form.json_schema is not None):
            raise RequestError(
                '`response_format` needs `json_schema` if, and only if, its type is "json_schema".',
                "response_format",
            )
        if self.structured_outputs and not self.structured_outputs.model_fields_set:
            raise RequestError(
                "`structured_outputs` needs one of `json`, `regex`, `choice` and `grammar`.",
                "structured_outputs",
            )
        if len(languages := self._languages()) > 1:
            first, second = languages[0].param, languages[1].param
            raise RequestError(f"`{first}` and `{second}` are two grammars. Send one.", second)

    def _check_beam(self) -> None:
        width = self.beams
        if width is None:
            if self.beam_width is not None or self.length_penalty != 1:
                name = "length_penalty" if self.beam_width is None else "beam_width"
                raise RequestError(f"`{name}` needs `use_beam_search: true`.", name)
            return
        conflicts = {
            "use_beam_search": self.use_beam_search is False,
            "num_beams": self.num_beams not in (None, width),
            "n": self.n > width,
            "temperature": self.gives("temperature") and self.temperature > 0,
            "top_k": self.top_k > 0,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
        }
        self._refuse_any(conflicts, f"contradicts a beam search of width {width}")
        if field := self.sampler_field:
            raise RequestError(f"`{field}` cannot be combined with beam search.", field)


class CompletionRequest(GenerationRequest):
    advice: ClassVar = GenerationRequest.advice | {
        "messages": "Send it to /v1/chat/completions, or send `prompt`.",
        "tools": "Tools are for /v1/chat/completions only.",
        "tool_choice": "Tools are for /v1/chat/completions only.",
        "top_logprobs": "Here `logprobs` is the number of alternatives.",
    }

    prompt: fields.Prompts
    """Always a list of prompts, whichever shape was sent."""
    echo: bool = False
    logprobs: Count | None = Field(None, description="How many alternatives each token shows.")
    best_of: Positive | None = Field(None, description="Only the value of `n`.")
    suffix: str | None = Field(None, description="Only the empty string.")

    @property
    def alternatives(self) -> int | None:
        return 0 if self.logprobs is None and self.measuring_field else self.logprobs

    @model_validator(mode="after")
    def _check_completion(self) -> Self:
        if self.best_of not in (None, self.n):
            raise RequestError(
                "`best_of` is supported only where it equals `n`. Try `use_beam_search`.", "best_of"
            )
        if self.suffix:
            raise RequestError("`suffix` is not supported.", "suffix")
        return self


class Conversation(Request):
    """What goes into a chat template."""

    messages: parts.Messages | None = None
    tools: parts.Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = Field(
        None, description="By default a final assistant message is continued."
    )
    add_generation_prompt: bool | None = Field(
        None, description="Whether to open a new assistant turn. Either value ends the last one."
    )
    parse_special: bool = Field(
        False, description="Read markers such as `<|im_end|>` in any message as tokens."
    )

    @property
    def continues(self) -> bool | None:
        """Whether the final message is left open. None if it is so for an assistant's alone."""
        if self.continue_final_message is None and self.add_generation_prompt is not None:
            return False
        return self.continue_final_message

    @model_validator(mode="after")
    def _check_conversation(self) -> Self:
        for number, message in enumerate(self.messages or ()):
            if message.content is None and message.role != "assistant":
                param = f"messages[{number}].content"
                raise RequestError(f"`{param}` is required.", param)
        names = [tool.function.name for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise RequestError("Two of the `tools` have the same name.", "tools")
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "`add_generation_prompt` opens a new turn, and `continue_final_message` goes on "
                "with the last. Set one.",
                "add_generation_prompt",
            )
        return self

    def _check_one_input(self, prompt: object) -> None:
        if (prompt is None) == (self.messages is None):
            raise RequestError("Send either `prompt` or `messages`.", "prompt")
        if prompt is not None:
            for name in self.model_fields_set & _CONVERSATION_FIELDS:
                raise RequestError(f"`{name}` needs `messages`, not `prompt`.", name)


_CONVERSATION_FIELDS = Conversation.model_fields.keys() - Request.model_fields.keys()


class ChatRequest(GenerationRequest, Conversation):
    advice: ClassVar = GenerationRequest.advice | {
        "prompt": "Send it to /v1/completions, or send `messages`.",
        "input": "Send it to /v1/responses, or send `messages`.",
        "echo": "Use `prompt_logprobs`, or /v1/loglikelihood, to score messages.",
        "functions": "Use `tools`.",
        "function_call": "Use `tool_choice`.",
        "audio": "Only text is supported.",
    }

    messages: parts.Messages
    logprobs: bool | None = None
    top_logprobs: Count | None = Field(None, description="Implies `logprobs: true`.")
    tool_choice: fields.ToolChoiceField | None = None
    parallel_tool_calls: bool = True
    raw: bool = Field(False, description="Leave reasoning and calls in `content`, as written.")
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None
    verbosity: Verbosity | None = Field(
        None, description="No model here is trained on it, so any but `medium` draws a warning."
    )
    prediction: Any = Field(None, description="A hint that cannot change the reply.")

    @property
    def alternatives(self) -> int | None:
        """How many alternatives each logprob entry shows, or None for no entries."""
        if self.logprobs is None and not self.measuring_field:
            return self.top_logprobs
        return None if self.logprobs is False else self.top_logprobs or 0

    @property
    def tool_mode(self) -> str:
        if not self.tools:
            return "none"
        return self.tool_choice.mode if self.tool_choice else "auto"

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        implying = "top_logprobs" if self.top_logprobs else self.measuring_field
        if self.logprobs is False and implying:
            raise RequestError(f"`{implying}` contradicts `logprobs: false`.", implying)
        if (name := self.length_field) and self.stated_length == 0:
            raise RequestError(f"`{name}` should be at least 1 in chat.", name)
        if choice := self.tool_choice:
            names = {tool.function.name for tool in self.tools or ()}
            if choice.mode == "required" and not names:
                raise RequestError("This `tool_choice` needs `tools`.", "tool_choice")
            for name in (choice.name, *(choice.allowed or ())):
                if name is not None and name not in names:
                    raise RequestError(
                        f"`tool_choice` names {shown(name)}, which is not among the `tools`.",
                        "tool_choice",
                    )
        return self


class LensRequest(Request):
    layer: int | None = Field(
        None, description="The logit lens: score by the final norm and the head, at this layer."
    )


class LoglikelihoodRequest(PrefixedRequest, Conversation, LensRequest):
    prompt: fields.Prompt | None = None
    continuations: fields.Continuations | None = Field(
        None, description="Without them, each assistant turn of `messages` is scored."
    )
    add_eos: bool = Field(False, description="Also score the end of the turn.")
    seed: Any = Field(None, description="Nothing is drawn, so it has no effect.")

    @model_validator(mode="after")
    def _check_loglikelihood(self) -> Self:
        self._check_one_input(self.prompt)
        if self.continuations is None:
            if not any(message.role == "assistant" for message in self.messages or ()):
                raise RequestError(
                    "Send `continuations`, or `messages` with an assistant turn to score.",
                    "continuations",
                )
        elif not all(self.continuations):
            raise RequestError("`continuations` holds an empty one.", "continuations")
        elif self.add_generation_prompt is False and not self.continue_final_message:
            raise RequestError(
                "With `add_generation_prompt: false` there is no turn for `continuations` to be "
                "in. Leave it out, or set `continue_final_message`.",
                "add_generation_prompt",
            )
        return self


class TokenizeRequest(Conversation):
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="Add BOS where the tokenizer does.")

    @model_validator(mode="after")
    def _check_tokenize(self) -> Self:
        self._check_one_input(self.prompt)
        return self


class WordsRequest(LensRequest):
    text: str
    prefix_token: fields.Token | None = Field(
        None, description="As text or id: the token that the text starts from."
    )


class DetokenizeRequest(Request):
    tokens: fields.TokenIds


CompletionOrChat = CompletionRequest | ChatRequest


def unknown_model(name: str, served: Sequence[str]) -> RequestError:
    """The error for a `model` that is not served. `served` is the base, then its adapters."""
    base, *adapters = served
    return RequestError(
        f"No model is named {shown(name)}. The base is {base}, and the adapters are: "
        f"{', '.join(adapters)}.",
        "model",
        "model_not_found",
        404,
    )
