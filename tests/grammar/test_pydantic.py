"""The schemas that pydantic writes, with pydantic as the judge of what is generated under them."""

import datetime as dt
import enum
import ipaddress
import pathlib
import re
import uuid
from collections import deque
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, Tag
from typing_extensions import TypedDict

from logitd._protocol.errors import RequestError
from tests.grammar.walks import finished_walks

T = TypeVar("T")
Colour = enum.StrEnum("Colour", ["red", "green"])
Rank = enum.IntEnum("Rank", ["low", "high"])


class Closed(BaseModel, extra="forbid"):
    pass


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = 9


class Dog(Closed):
    kind: Literal["dog", "pup"] = "dog"


class Red(Closed):
    kind: Literal["bird"] = "bird"
    colour: Literal[Colour.red] = Colour.red


class Green(Closed):
    kind: Literal["bird"] = "bird"
    colour: Literal[Colour.green] = Colour.green


class Leaf(BaseModel):
    op: Literal[0] = 0


class Sum(BaseModel):
    op: Literal[1] = 1
    left: "Leaf | Sum" = Field(discriminator="op")
    right: "Annotated[Leaf | Sum, Field(discriminator='op')] | None" = None


class Apple(BaseModel):
    fruit: bool


class Pumpkin(BaseModel):
    filling: bool


class Folder(Closed):
    children: list["Folder"] = Field([], max_length=2)


class Box(Closed, Generic[T]):
    item: T = Field(alias="the item")


class Point(NamedTuple):
    x: float
    y: int = 0


class Film(TypedDict, total=False):
    year: int


@dataclass
class Pair:
    first: bool


Bird = Annotated[Red | Green, Field(discriminator="colour")]
TYPES = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "none": None,
    "any": Any,
    "bytes": bytes,
    "fraction": Fraction,
    "short str": Annotated[str, Field(min_length=2, max_length=5)],
    "pattern": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")],
    "positive int": pydantic.PositiveInt,
    "negative float": pydantic.NegativeFloat,
    "finite float": pydantic.FiniteFloat,
    "share": Annotated[float, Field(gt=0, lt=0.99)],
    "float32": Annotated[float, Field(ge=-3.4e38, le=3.4e38)],
    "int64": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "multiple": Annotated[int, Field(multiple_of=5)],
    "date": dt.date,
    "time": dt.time,
    "datetime": dt.datetime,
    "aware datetime": pydantic.AwareDatetime,
    "timedelta": dt.timedelta,
    "uuid": uuid.UUID,
    "uuid1": pydantic.UUID1,
    "uuid4": pydantic.UUID4,
    "path": pathlib.Path,
    "secret": pydantic.SecretStr,
    "base64": pydantic.Base64Bytes,
    "base64url": pydantic.Base64UrlBytes,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipv4 network": ipaddress.IPv4Network,
    "ipv6 interface": ipaddress.IPv6Interface,
    "any address": pydantic.IPvAnyAddress,
    "any network": pydantic.IPvAnyNetwork,
    "str enum": Colour,
    "int enum": Rank,
    "literal": Literal["a", 1, True, None],
    "optional": int | None,
    "union": int | str | list[bool],
    "list": Annotated[list[int], Field(min_length=1, max_length=3)],
    "tuple": tuple[int, str],
    "open tuple": tuple[bool, ...],
    "deque": deque[int],
    "dict": dict[str, float],
    "dict by enum": dict[Colour, int],
    "dict by literal": dict[Literal["a", "b"], bool],
    "dict by date": dict[dt.date, bool],
    "dict by short key": dict[Annotated[str, Field(max_length=3)], bool],
    "json value": pydantic.JsonValue,
    "named tuple": Point,
    "typed dict": Film,
    "dataclass": Pair,
    "generic": Box[Colour],
    "recursive": Folder,
    "union of models": Cat | Apple,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "nested tagged union": Annotated[Cat | Bird, Field(discriminator="kind")],
    "list of tagged": list[Annotated[Cat | Dog, Field(discriminator="kind")]],
    "recursive tagged union": Sum,
    "tagged by function": Annotated[
        Annotated[Apple, Tag("apple")] | Annotated[Pumpkin, Tag("pumpkin")],
        Discriminator(lambda value: "apple" if "fruit" in value else "pumpkin"),
    ],
}


def model_of(kind):
    return pydantic.create_model("Model", __base__=Closed, value=(kind, ...))


@pytest.mark.parametrize("name", TYPES)
def test_what_is_generated_validates(grammars, tokenizer, name):
    model = model_of(TYPES[name])
    constraint = grammars.json_schema(model.model_json_schema(), "p")
    for text in finished_walks(constraint, tokenizer, 6):
        model.model_validate_json(text)


@pytest.mark.parametrize(
    ("kind", "keyword"),
    [(set[int], "uniqueItems"), (frozenset[str], "uniqueItems"), (re.Pattern, "format")],
)
def test_the_rest_are_refused_by_keyword(grammars, kind, keyword):
    with pytest.raises(RequestError, match=f"`{keyword}`"):
        grammars.json_schema(model_of(kind).model_json_schema(), "p")
