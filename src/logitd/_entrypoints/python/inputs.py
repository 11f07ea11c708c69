"""Python values, as the service takes them."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping, MappingView, Set
from itertools import groupby
from numbers import Integral
from typing import Any, cast

from pydantic import BaseModel

from logitd._interface.service import Json
from logitd._interface.texts import Group, Text
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import InProcess, shown
from logitd._scoring.cells import as_text


def as_sent(body: Mapping[str, Any]) -> Json:
    """The body as it would arrive over HTTP, so that both accept the same things."""
    sent: Json = {}
    for name, value in body.items():
        if value is not None:
            sent |= {name: InProcess(value)} if name == "sampler" else _through_json(name, value)
    return sent


def _through_json(name: str, value: object) -> Json:
    if isinstance(value, Mapping):  # Ids from an array are often the keys of `logit_bias`.
        value = {int(key) if _is_id(key) else key: item for key, item in value.items()}
    try:
        text = json.dumps({name: value}, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        advice = " Only `sampler` takes a function." * callable(value)
        raise RequestError(f"`{name}` cannot be written as JSON: {error}.{advice}", name) from None
    return cast(Json, wire.loads(text.encode()))


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if (plain := listed(value)) is value:
        raise TypeError(f"it holds a {type(value).__name__}")
    return plain


def listed(value: object) -> Any:
    """An array, a Series or another ordered collection as a list, and a NumPy scalar as Python's.

    Anything else stays as it is.
    """
    if hasattr(value, "tolist"):
        return value.tolist()
    # Iterating over these would give characters, keys, the names of columns, or no fixed order.
    misleading = isinstance(value, str | bytes | bytearray | Mapping | BaseModel)
    unordered = isinstance(value, Set) and not isinstance(value, MappingView)
    if misleading or unordered or hasattr(value, "columns") or not isinstance(value, Iterable):
        return value
    return list(value)


def plain(value: object) -> Any:
    """A cell as JSON's types. pandas has NaN or NA where one is missing."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value := listed(value), list):
        return value if set(map(type, value)) <= {int} else list(map(plain, value))
    is_missing = (isinstance(value, float) and math.isnan(value)) or repr(value) == "<NA>"
    return None if is_missing else value


def with_messages_named(body: Json) -> Json:
    """Renames `prompt` to `messages` if it holds messages."""
    match body.get("prompt"):
        case [dict(), *_] if "messages" not in body:
            body["messages"] = body.pop("prompt")
    return body


def text_or_ids(value: object, name: str) -> str | list[int]:
    plain = value if isinstance(value, str) else listed(value)
    if isinstance(plain, str):
        return str(plain)
    if not isinstance(plain, list):
        raise RequestError(
            f"{name} should be a string or a list of token ids, not {shown(plain)}.",
            name.partition("[")[0],
        )
    return plain if set(map(type, plain)) <= {int} else list(_ids(plain, name))


def _ids(items: list[Any], name: str) -> Iterator[int]:
    for item in items:
        if not _is_id(item):
            message = f"{name} should be a string or a list of token ids, and holds {shown(item)}."
            raise RequestError(message, name.partition("[")[0])
        yield int(item)


def _is_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def several(texts: object, name: str = "texts") -> list[Any]:
    """Makes a list of the texts. One string is a list of one."""
    plain = list(texts) if isinstance(texts, Set) else listed(texts)
    if isinstance(plain, str):
        return [plain]
    if not isinstance(plain, list):
        advice = " Give one of its columns." if hasattr(texts, "columns") else ""
        raise RequestError(
            f"{name} should be a list of strings, not {type(texts).__name__}.{advice}", name
        )
    return plain


def strings(texts: object, name: str) -> list[str]:
    items = several(texts, name)
    for number, item in enumerate(items):
        if not isinstance(item, str):
            raise RequestError(f"{name}[{number}] should be a string, not {shown(item)}.", name)
    return list(map(str, items))


def cells_of(given: object, name: str) -> tuple[list[Any], bool]:
    """Lists the cells, and says whether they were one: a string, or bare ids or messages."""
    items = several(given, name)
    # A column of numbers is more likely a mistake than the ids of one text.
    is_bare = all(map(_is_id, items)) or all(isinstance(i, Mapping | BaseModel) for i in items)
    if items and is_bare and index_of(given) is None:
        return [plain(items)], True
    return list(map(plain, items)), isinstance(given, str)


def _beside(given: object, name: str, count: int) -> list[Any]:
    """A cell for each of so many texts, given those or one for all."""
    cells, is_one = ([None], True) if given is None else cells_of(given, name)
    if not is_one and len(cells) != count:
        raise RequestError(f"`{name}` has {len(cells):,} items, for {count:,} texts.", name)
    return cells * count if is_one else cells


def scored_texts(
    texts: object,
    context: object = None,
    tools: object = None,
    join: object = None,
    group: object = None,
) -> list[Text]:
    """With a `group`, there is a text for each run of one of its values."""
    if not isinstance(join, str | None):
        raise RequestError(f"`join` should be text, not {shown(join)}.", "join")
    if join is not None and context is None and group is None:
        raise RequestError("`join` follows a `context`, or parts a `group`. Give one.", "join")
    cells = cells_of(texts, "texts")[0] if group is None else strings(texts, "texts")
    contexts, listed_tools = (
        _beside(context, "context", len(cells)),
        _beside(tools, "tools", len(cells)),
    )
    firsts: Iterable[tuple[int, Any]] = enumerate(cells)
    if group is not None:
        keys = list(map(plain, several(group, "group")))
        if len(keys) != len(cells) or None in keys:
            raise RequestError(f"`group` needs a value for each of {len(cells):,} texts.", "group")
        runs = [list(run) for _, run in groupby(range(len(keys)), keys.__getitem__)]
        firsts = [(run[0], Group([cells[n] for n in run], join)) for run in runs]
    found = []
    for n, cell in firsts:
        try:
            found.append(as_text(cell, f"texts[{n}]", contexts[n], listed_tools[n], join))
        except RequestError as error:
            place = "" if f"texts[{n}]" in error.message else f"texts[{n}]: "
            raise RequestError(place + error.message, "texts") from None
    return found


def index_of(texts: object) -> Any:
    """The index of a pandas Series or DataFrame, or None."""
    index = getattr(texts, "index", None)
    return index if hasattr(index, "take") else None
