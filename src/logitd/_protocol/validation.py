"""The rules that all request bodies share, and the wording of their errors."""

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from logitd._protocol.errors import RequestError

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list that stops at its first bad item, so that a million bad items cost no more than one."""

_SHOWN_CHARACTERS = 60
_JSON_KINDS = {dict: "an object", list: "a list", type(None): "null"}
_PLAIN_WORDS = {
    "dict_type": "should be an object",
    "model_type": "should be an object",
    "list_type": "should be a list",
    "string_type": "should be a string",
    "int_type": "should be a whole number",
    "float_type": "should be a number",
    "bool_type": "should be true or false",
}


@dataclass(frozen=True)
class InProcess:
    """A Python caller's object. No JSON parses to one, and nothing else fills an excluded field."""

    value: object


class Body(BaseModel):
    """A JSON object with strict types, in which null means absent and no field goes unnoticed."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    advice: ClassVar[dict[str, str]] = {}
    """Fields that other servers have, and what to do here instead."""

    @model_validator(mode="before")
    @classmethod
    def _screen_fields(cls, body: object, info: ValidationInfo) -> object:
        if not isinstance(body, dict):
            return body
        known = _field_names(cls)
        if not body.keys() <= known:
            known |= {name for name in cls.model_fields if isinstance(body.get(name), InProcess)}
            ignore_unknown = bool(info.context)
            for name, value in body.items():
                if value is not None and name not in known and not ignore_unknown:
                    raise _unknown_field(cls, str(name))
        return {name: value for name, value in body.items() if value is not None and name in known}

    def gives(self, name: str) -> bool:
        """Whether the request gave this field, as opposed to leaving it at its default."""
        return name in self.model_fields_set

    def fall_back_on(self, defaults: Mapping[str, Any]) -> None:
        """Take an operator's defaults for the fields left out. They still count as not given."""
        for name, value in defaults.items():
            if not self.gives(name):
                self.__dict__[name] = value


Model = TypeVar("Model", bound=Body)


def parse(model_class: type[Model], body: object, *, ignore_unknown: bool = False) -> Model:
    """Check a parsed JSON body, or raise a `RequestError` that names the first bad field."""
    if not isinstance(body, dict):
        raise RequestError(f"The request should be a JSON object, not {shown(body)}.")
    try:
        return model_class.model_validate(body, context=ignore_unknown)
    except ValidationError as error:
        details = error.errors(include_url=False)
        raise _request_error(details[0]) from None


def invalid(reason: str) -> PydanticCustomError:
    """The error for a field's validator. The reason follows the field's name in a sentence."""
    return PydanticCustomError("refused", "{reason}", {"reason": reason})


def checked(check: Callable[..., object], accepts: Any) -> PlainValidator:
    """Validates a field by a function alone. `accepts` is its type in the OpenAPI document."""
    return PlainValidator(check, json_schema_input_type=accepts)


def shown(value: object) -> str:
    """A user's value, short enough for a message, and with control characters escaped."""
    if isinstance(value, str):
        return repr(value[:_SHOWN_CHARACTERS]) + "..." * (len(value) > _SHOWN_CHARACTERS)
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return _JSON_KINDS.get(type(value), type(value).__name__)


def near_spelling(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` misspells. One that only resembles it would mislead."""
    by_letters = {_letters(option): option for option in known}
    typed = _letters(name[:_SHOWN_CHARACTERS])
    if typed in by_letters:
        return by_letters[typed]
    # Swapped letters count twice against a short name, so those are looked for apart.
    swapped = [letters for letters in by_letters if sorted(letters) == sorted(typed)]
    # Two letters tell a minimum from a maximum.
    alike = [letters for letters in by_letters if {letters[:3], typed[:3]} != {"min", "max"}]
    nearest = difflib.get_close_matches(typed, alike, 1, cutoff=0.82) or swapped
    return by_letters[nearest[0]] if nearest else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


@functools.cache
def _field_names(model_class: type[Body]) -> frozenset[str]:
    fields = model_class.model_fields
    return frozenset(field.alias or name for name, field in fields.items() if not field.exclude)


def _unknown_field(model_class: type[Body], name: str) -> PydanticCustomError:
    advice = model_class.advice.get(name)
    name = repr(name[:_SHOWN_CHARACTERS])[1:-1]
    if advice is None:
        meant = near_spelling(name, _field_names(model_class))
        advice = f"Did you mean `{meant}`?" if meant else ""
    return PydanticCustomError("unknown_field", "unknown", {"name": name, "advice": advice})


def _request_error(details: ErrorDetails) -> RequestError:
    kind = details["type"]
    context: dict[str, Any] = details.get("ctx", {})
    location = (*details["loc"], context["name"]) if kind == "unknown_field" else details["loc"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    if kind == "unknown_field":
        message = f"Unknown field `{param}`. {context['advice']}".rstrip()
        return RequestError(message, param, "unknown_field")
    if kind == "missing":
        return RequestError(f"`{param}` is required.", param)
    if kind == "refused":
        return RequestError(f"`{param}` {context['reason']}.", param)
    if kind == "too_long":
        return RequestError(f"`{param}` may have at most {context['max_length']:,} items.", param)
    if kind == "too_short":
        return RequestError(f"`{param}` should not be empty.", param)
    reason = _PLAIN_WORDS.get(kind) or "should" + details["msg"].partition(" should")[2]
    return RequestError(f"`{param}` {reason}, not {shown(details['input'])}.", param)


def by_type(
    value: object, kinds: Mapping[str, type[Body]], default: str, info: ValidationInfo
) -> Body:
    """Parses an object by its `type`. A tagged union would put its tag into an error's path."""
    if not isinstance(value, dict):
        raise invalid(f"should be an object, not {shown(value)}")
    kind = value.get("type") or default
    if not isinstance(kind, str) or kind not in kinds:
        raise invalid(f"has the type {shown(kind)}. Only these are supported: {', '.join(kinds)}")
    return kinds[kind].model_validate(value, context=info.context)
