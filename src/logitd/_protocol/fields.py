"""Fields that take several shapes or may be huge.

A plain function checks each at C speed and gives one clear error, where a union would try every
shape on every item and report them all.
"""

from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple, get_args

from logitd._protocol.errors import RequestError
from logitd._protocol.validation import checked, invalid, shown
from logitd._protocol.wire import loads

MAX_STOPS = 64
MAX_STOP_LENGTH = 4096
MAX_BIAS = 100
MAX_TOKEN_TABLE = 1 << 20
MAX_STATES = 1024

TextOrIds = str | list[int]
_WeightTable = dict[str, dict[str, float | None]]
Measure = Literal["entropy", "variance", "rank"]
MEASURES = get_args(Measure)


def _kinds(items: list[Any]) -> set[type]:
    return set(map(type, items))


def _ids(value: object) -> list[int]:
    if not isinstance(value, list) or not _kinds(value) <= {int}:
        raise invalid("should be a list of token ids, which are whole numbers")
    return value


def _distinct_ids(value: object) -> tuple[int, ...]:
    if isinstance(value, list) and len(value) > MAX_TOKEN_TABLE:
        raise invalid(f"has {len(value):,} ids, and the limit is {MAX_TOKEN_TABLE:,}")
    return tuple(dict.fromkeys(_ids(value)))


def _measures(value: object) -> tuple[str, ...]:
    known = ", ".join(f'"{name}"' for name in MEASURES)
    if not isinstance(value, list):
        raise invalid(f"should be a list of some of {known}, not {shown(value)}")
    for name in value:
        if name not in MEASURES:
            raise invalid(f"should hold only {known}, not {shown(name)}")
    return tuple(name for name in MEASURES if name in value)


def _text_or_ids(value: object) -> TextOrIds:
    if isinstance(value, str) or (isinstance(value, list) and _kinds(value) <= {int}):
        return value
    raise invalid("should be one string or one list of token ids")


def _texts_or_ids(value: object) -> list[TextOrIds]:
    if not isinstance(value, list) or not value:
        raise invalid("should be a list of one or more strings or lists of token ids")
    kinds = _kinds(value)
    if not kinds <= {str, list} or (list in kinds and not _hold_only_ids(value)):
        raise invalid("should hold only strings or lists of token ids, which are whole numbers")
    return value


def _hold_only_ids(items: list[Any]) -> bool:
    return {int}.issuperset(map(type, chain.from_iterable(filter(list.__instancecheck__, items))))


def _token(value: object) -> str | int:
    if isinstance(value, str | int) and not isinstance(value, bool):
        return value
    raise invalid(f"should be a token's text or its id, not {shown(value)}")


def _prompts(value: object) -> list[TextOrIds]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not value:
        raise invalid("should be a string, or a list of strings, of ids or of lists of ids")
    return [_ids(value)] if type(value[0]) is int else _texts_or_ids(value)


def _stops(value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or not _kinds(stops) <= {str}:
        raise invalid("should be a string or a list of strings")
    if len(stops) > MAX_STOPS:
        raise invalid(f"has {len(stops):,} strings, and the limit is {MAX_STOPS}")
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise invalid(f"should hold strings of 1 to {MAX_STOP_LENGTH:,} characters")
    return tuple(stops)


def _logit_bias(value: object) -> dict[int, float]:
    if not isinstance(value, dict) or len(value) > MAX_TOKEN_TABLE:
        raise invalid("should be an object that maps token ids to numbers")
    biases = {}
    for key, bias in value.items():
        token = str(key)
        if not (token.isascii() and token.isdigit() and len(token) < 20):
            raise invalid(f"should have token ids as its keys, not {shown(key)}")
        if type(bias) not in (int, float) or not -MAX_BIAS <= bias <= MAX_BIAS:
            raise invalid(f"should have values from -{MAX_BIAS} to {MAX_BIAS}, not {shown(bias)}")
        biases[int(token)] = float(bias)
    return biases


def _schema(value: object) -> dict[str, Any] | bool:
    if isinstance(value, str):
        try:
            value = loads(value.encode())
        except RequestError as error:
            raise invalid(f"is a string but not a schema. {error.message[:-1]}") from None
    if not isinstance(value, dict | bool):
        raise invalid(f"should be a JSON Schema, not {shown(value)}")
    return value


def _content(value: object) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise invalid(f"should be a string or a list of text parts, not {shown(value)}")
    return "".join(map(_part_text, value))


def _part_text(part: object) -> str:
    if not isinstance(part, dict) or "type" not in part:
        raise invalid('should hold parts such as {"type": "text", "text": "..."}')
    kind = part["type"]
    if kind not in ("text", "refusal"):
        raise invalid(f"has a part of type {shown(kind)}. Only text is supported")
    text = part.get(kind)
    if not isinstance(text, str):
        raise invalid(f"has a part whose `{kind}` is not a string")
    return text


class ToolChoice(NamedTuple):
    mode: str
    """`none`, `auto` or `required`."""
    name: str | None = None
    """The one function that must be called."""
    allowed: tuple[str, ...] | None = None
    """The only functions that may be called. The prompt still lists all."""


def _tool_choice(value: object) -> ToolChoice:
    match value:
        case "none" | "auto" | "required":
            return ToolChoice(str(value))
        case {"type": "function", "function": {"name": str(name)}}:
            return ToolChoice("required", name)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
        }:
            if not tools and mode == "required":
                raise invalid("requires a call, and allows no tool")
            return ToolChoice(str(mode) if tools else "none", None, tuple(map(_allowed, tools)))
    raise invalid(
        'should be "none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
        '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
    )


def _allowed(tool: object) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise invalid('should allow tools as {"type": "function", "function": {"name": ...}}')


def _states(value: object) -> dict[str, list[int]]:
    if not isinstance(value, dict) or len(value) > MAX_STATES:
        raise invalid(f"should map up to {MAX_STATES:,} state names to lists of token ids")
    for name, tokens in value.items():
        if not isinstance(tokens, list) or not _kinds(tokens) <= {int}:
            raise invalid(f"should give {shown(name)} a list of token ids")
    return value


def _weights(value: object) -> _WeightTable:
    if not isinstance(value, dict) or not _kinds(list(value.values())) <= {dict}:
        raise invalid('should be an object of objects, such as {"A": {"B": 1.5}}')
    for name, row in value.items():
        if not _kinds(list(row.values())) <= {int, float, type(None)}:
            raise invalid(f"should give {shown(name)} weights that are numbers or null")
    return value


TokenIds = Annotated[list[int], checked(_ids, list[int])]
DistinctIds = Annotated[tuple[int, ...], checked(_distinct_ids, list[int])]
MeasureNames = Annotated[tuple[str, ...], checked(_measures, list[Measure])]
Token = Annotated[str | int, checked(_token, str | int)]
Prompt = Annotated[TextOrIds, checked(_text_or_ids, TextOrIds)]
Prompts = Annotated[list[TextOrIds], checked(_prompts, TextOrIds | list[str] | list[list[int]])]
Continuations = Annotated[list[TextOrIds], checked(_texts_or_ids, list[TextOrIds])]
StopStrings = Annotated[tuple[str, ...], checked(_stops, str | list[str])]
LogitBias = Annotated[dict[int, float], checked(_logit_bias, dict[str, float])]
Schema = Annotated[dict[str, Any] | bool, checked(_schema, dict[str, Any] | bool | str)]
Content = Annotated[str, checked(_content, str | list[dict[str, Any]])]
ToolChoiceShapes = Literal["none", "auto", "required"] | dict[str, Any]
ToolChoiceField = Annotated[ToolChoice, checked(_tool_choice, ToolChoiceShapes)]
States = Annotated[dict[str, list[int]], checked(_states, dict[str, list[int]])]
Weights = Annotated[_WeightTable, checked(_weights, _WeightTable)]
