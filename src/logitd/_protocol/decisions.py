"""The bodies and replies of `/v1/decisions`, in OpenAI's shape, and of `/v1/systemone`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from logitd._protocol.errors import RequestError
from logitd._protocol.replies import Reply, ReplyWarning
from logitd._protocol.requests import Request
from logitd._protocol.validation import Body, Items, checked, invalid, shown

MAX_QUESTIONS = 400
MAX_OPTIONS = 255
DEFAULT_ORDERINGS = 8
_MAX_PARTS = 32_768
_MAX_EXAMPLES = 1_024
_MAX_NAME_LENGTH = 256

Value = str | bool
Content = str | dict[str, Any] | list[Any]


def as_text(content: Content | None) -> str:
    """Writes any JSON value as the text that the model is shown."""
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False)


def _listed(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise invalid(f"should be a string or a list of {what}, not {shown(value)}")
    if len(value) > _MAX_PARTS:
        raise invalid(f"may have at most {_MAX_PARTS:,} {what}")
    return value


def _text(value: object) -> str:
    return value if isinstance(value, str) else "\n".join(map(_part, _listed(value, "parts")))


def _part(part: object) -> str:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_json", "data": dict() | list() as data}:
            return as_text(data)
        case {"type": "input_image"}:
            raise invalid("has a part of type 'input_image'. Only text is supported")
    raise invalid('should hold parts such as {"type": "input_text", "text": "..."}')


def _input(value: object) -> str:
    """Joins messages into one text, as they are to be judged and are no turns of our chat."""
    if isinstance(value, str):
        return value
    messages = [_message(item) for item in _listed(value, "messages")]
    if all(role == "user" for role, _ in messages):
        return "\n\n".join(text for _, text in messages)
    return "\n\n".join(f"{role}: {text}" for role, text in messages)


def _message(item: object) -> tuple[str, str]:
    match item:
        case {"type": str(kind)} if kind != "message":
            raise invalid(f"has an item of type {shown(kind)}. Only messages are supported")
        case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            return str(role), _text(content)
    raise invalid('should hold messages such as {"role": "user", "content": "..."}')


def _value(value: object) -> Value:
    if not isinstance(value, str | bool):
        raise invalid(f"should be a string, true or false, not {shown(value)}")
    return value


def _content(value: object) -> Content:
    if not isinstance(value, str | dict | list):
        raise invalid(f"should be a string, an object or a list, not {shown(value)}")
    return value


_Parts = str | list[dict[str, Any]]
_Content = Annotated[Content, checked(_content, Content)]


class Choice(Body):
    value: Annotated[Value, checked(_value, Value)]
    description: str = ""


class Level(Body):
    label: str
    description: str = ""


def _distinct(options: Sequence[Choice | Level]) -> Sequence[Choice | Level]:
    if len(options) < 2:
        raise invalid("should have at least 2 items")
    seen = set()
    for option in options:
        if (value := option.value if isinstance(option, Choice) else option.label) in seen:
            raise invalid(f"has {shown(value)} twice")
        seen.add(value)
    return options


_Choices = Annotated[Items[Choice], Field(max_length=MAX_OPTIONS), AfterValidator(_distinct)]
_Levels = Annotated[Items[Level], Field(max_length=MAX_OPTIONS), AfterValidator(_distinct)]


class AnsweredExample(Body):
    """By default it has the instructions and the choices of its question."""

    input: Annotated[str, checked(_input, _Parts)]
    value: Annotated[Value, checked(_value, Value)]
    instructions: str | None = None
    choices: _Choices | None = None


class DecisionQuestion(Body):
    advice: ClassVar = {
        "options": "Use `choices`.",
        "criteria": "Use `choices` or `levels`, or send it to /v1/systemone.",
        "orderings": "It is a field of the request.",
    }

    type: Literal["predicate", "choice", "score"]
    instructions: Annotated[str, checked(_text, _Parts)]
    name: str | None = None
    choices: _Choices | None = None
    levels: _Levels | None = None
    examples: Annotated[Items[AnsweredExample], Field(max_length=_MAX_EXAMPLES)] | None = None


class QuestionsRequest(Request):
    orderings: int | None = Field(
        None,
        ge=1,
        le=MAX_OPTIONS,
        description=f"Rotations of a choice's options: by default, up to {DEFAULT_ORDERINGS}. "
        "With 1 it is asked once, in the order given.",
    )
    parse_special: bool = Field(
        False, description="Read markers such as `<|im_end|>` in the texts as tokens."
    )
    seed: Any = Field(None, description="Nothing is drawn, so it has no effect.")


class DecisionRequest(QuestionsRequest):
    advice: ClassVar = {"state": "Use `input`, or send it to /v1/systemone."}

    input: Annotated[str, checked(_input, _Parts)]
    questions: Annotated[Items[DecisionQuestion], Field(min_length=1, max_length=MAX_QUESTIONS)]

    @model_validator(mode="after")
    def _check_questions(self) -> Self:
        for number, question in enumerate(self.questions):
            for kind, name in ("choice", "choices"), ("score", "levels"):
                param = f"questions[{number}].{name}"
                if question.type == kind and not question.gives(name):
                    raise RequestError(f"`{param}` is required for a {kind}.", param)
                if question.type != kind and question.gives(name):
                    raise RequestError(f"`{param}` is for a {kind}, not a {question.type}.", param)
            for place, example in enumerate(question.examples or ()):
                param, choices = f"questions[{number}].examples", question.choices
                if not choices:
                    raise RequestError(f"`{param}` is for a choice, not a {question.type}.", param)
                if example.value not in [choice.value for choice in example.choices or choices]:
                    param += f"[{place}].value"
                    raise RequestError(f"`{param}` is not one of its choices.", param)
            if question.type == "predicate" and not question.instructions.strip():
                param = f"questions[{number}].instructions"
                raise RequestError(f"`{param}` should not be empty.", param)
        return self


class SystemOneQuestion(Body):
    advice: ClassVar = dict.fromkeys(("options", "choices", "levels"), "Use `criteria`.")

    type: Literal["noul", "choice", "score"]
    instructions: _Content | None = None
    criteria: Any = Field(
        None,
        validate_default=True,
        description="A choice's options with their descriptions, a list of a score's levels, or "
        "what `true` and `false` mean for a noul.",
    )

    @field_validator("criteria")
    @classmethod
    def _check_criteria(cls, criteria: object, info: ValidationInfo) -> object:
        match info.data.get("type"), criteria:
            case "noul", None:
                return {}
            case "noul", dict(meanings) if meanings.keys() <= {"true", "false"}:
                described = list(meanings.values())
            case "choice", dict(options) if options:
                described = list(options.values())
            case "score", list(levels) if levels and None not in levels:
                described = levels
            case "noul", _:
                raise invalid("should be an object with no keys but `true` and `false`")
            case "choice", _:
                raise invalid('should be an object of options, such as {"calm": null}')
            case _:
                raise invalid('should be a list of levels, such as ["low", "high"]')
        if len(described) > MAX_OPTIONS:
            raise invalid(f"may have at most {MAX_OPTIONS} items")
        if not all(isinstance(each, str | dict | list | None) for each in described):
            raise invalid("should describe each option with a string, an object or a list")
        return criteria

    @model_validator(mode="after")
    def _check_noul(self) -> Self:
        if self.type == "noul" and not (self.instructions or any(self.criteria.values())):
            raise invalid("needs `instructions` or `criteria`")
        return self


def _few_and_short(questions: object) -> object:
    """Limits the questions and their names first: checking is slow, and errors quote a name."""
    if isinstance(questions, dict):
        if len(questions) > MAX_QUESTIONS:
            raise invalid(f"may have at most {MAX_QUESTIONS} items")
        for name in questions:
            if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
                raise invalid(
                    f"should have names of up to {_MAX_NAME_LENGTH} printable characters, "
                    f"not {shown(name)}"
                )
    return questions


def _no_assets(assets: object) -> object:
    if assets != {}:
        raise invalid("is for images. Only text is supported")
    return assets


class SystemOneRequest(QuestionsRequest):
    advice: ClassVar = {"input": "Use `state`, or send it to /v1/decisions."}

    state: _Content
    questions: Annotated[
        dict[str, SystemOneQuestion], Field(min_length=1), BeforeValidator(_few_and_short)
    ]
    assets: Annotated[dict[str, Any], BeforeValidator(_no_assets)] | None = Field(
        None, description="Only the empty object."
    )


class _AnswerFields(Reply):
    coverage: float = Field(description="The mass that the model put on any valid answer.")
    choice: Value | None = None
    spread: float | None = Field(
        None, description="A choice's largest total variation between an ordering and the mean."
    )
    score: float | None = Field(None, description="The mean level, counted from 0.")
    confidence: float | None = Field(None, description="0 for even odds, and 1 for certainty.")
    uninformative: bool | None = Field(
        None, description="True if it follows the order of the options, or has next to no coverage."
    )


class OptionProbability(Reply):
    value: bool | int | str = Field(description="A choice's value, or a level's number.")
    label: str | None = Field(None, description="A level's.")
    probability: float


class DecisionAnswer(_AnswerFields):
    type: Literal["predicate", "choice", "score"]
    name: str | None
    probability: float | None = Field(None, description="That a predicate is true.")
    probabilities: list[OptionProbability] | None = Field(None, description="In the order given.")


class SystemOneAnswer(_AnswerFields):
    type: Literal["noul", "choice", "score"]
    noul: float | None = Field(None, description="The probability of true.")
    probabilities: dict[str, float] | None = None
    legend: dict[str, Any] | None = Field(None, description="A score's levels by their numbers.")


class SystemOneUsage(Reply):
    input_tokens: int = Field(description="What prompts share is counted once.")
    output_tokens: int


class DecisionUsage(SystemOneUsage):
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]
    total_tokens: int


class _DecisionEnvelope(Reply):
    model: str
    system_fingerprint: str | None = None
    warnings: list[ReplyWarning] | None = None


class Decision(_DecisionEnvelope):
    """The reply of `/v1/decisions`."""

    answers: list[DecisionAnswer]
    usage: DecisionUsage


class SystemOneReply(_DecisionEnvelope):
    """The reply of `/v1/systemone`."""

    answers: dict[str, SystemOneAnswer]
    usage: SystemOneUsage
