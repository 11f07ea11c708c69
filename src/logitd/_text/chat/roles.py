"""Merges messages that a chat template would drop or refuse, so that each reaches the model."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from logitd._protocol.errors import RequestError
from logitd._text.chat.probing import Message

Arrangement = Callable[[list[Message]], list[Message]]
_Render = Callable[[list[Message]], str]

INSTRUCTIONS = ("system", "developer")
_GAP = "\n\n"
_MARK = re.compile(r"LOGITD_MESSAGE_\d+_")


def arranged(messages: list[Message], render: _Render) -> list[Message]:
    """Merges messages as little as lets `render` show them all, which it tests with marks.

    What an assistant wrote beside its calls is left to the template, as its reasoning is.
    """
    marks = {
        number: f"LOGITD_MESSAGE_{number}_"
        for number, message in enumerate(messages)
        if message["content"] and "tool_calls" not in message
    }
    marked = [m | {"content": marks[n]} if n in marks else m for n, m in enumerate(messages)]
    tried: list[list[Message]] = []
    failure: Exception | None = None
    for arrange in _arrangements(render):
        if (trial := arrange(marked)) in tried:
            continue
        tried.append(trial)
        try:
            shown = set(_MARK.findall(render(trial)))
        except RequestError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            failure = failure or error
            continue
        if (lost := next((n for n, mark in marks.items() if mark not in shown), None)) is None:
            return arrange(messages)
        failure = failure or RequestError(
            f"The model's chat template leaves out `messages[{lost}]`, whose role is "
            f"{messages[lost]['role']}, and it could not be merged with another.",
            f"messages[{lost}]",
        )
    assert failure is not None
    raise failure


def _arrangements(render: _Render) -> Iterator[Arrangement]:
    yield list
    yield lambda messages: _merged(_as_system(messages), ("system",))
    yield lambda messages: _merged(_as_system(messages))
    yield partial(_placed, _later_as_user)
    yield partial(_placed, _hoisted)
    # Some write the system message into the last message, and only if that is the user's.
    if (gap := _gap_after_system(render)) is not None:
        yield partial(_placed, partial(_into_last_user, gap))
    yield partial(_placed, _all_as_user)
    yield partial(_placed, lambda messages: _all_as_user(_hoisted(messages)))


def _gap_after_system(render: _Render) -> str | None:
    """The space between a system message and a question, if the template makes them one turn."""
    with suppress(Exception):
        text = render([{"role": role, "content": f"LOGITD_{role}"} for role in ("system", "user")])
        if gap := re.search(r"LOGITD_system(\s*)LOGITD_user", text):
            return gap[1]
    return None


def _placed(place: Arrangement, messages: list[Message]) -> list[Message]:
    return _merged(place(_merged(_as_system(messages))))


def _as_system(messages: list[Message]) -> list[Message]:
    return [m | {"role": "system"} if m["role"] in INSTRUCTIONS else m for m in messages]


def _all_as_user(messages: list[Message]) -> list[Message]:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in messages]


def _later_as_user(messages: list[Message]) -> list[Message]:
    """Makes later instructions the user's, in place, as they may be meant from there on."""
    return messages[:1] + _all_as_user(messages[1:])


def _hoisted(messages: list[Message]) -> list[Message]:
    return sorted(messages, key=lambda message: message["role"] != "system")


def _into_last_user(gap: str, messages: list[Message]) -> list[Message]:
    first, *rest = _merged(_later_as_user(messages))
    users = [number for number, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] != "system" or not users:
        return [first, *rest]
    rest[users[-1]] = rest[users[-1]] | {
        "content": first["content"] + gap + rest[users[-1]]["content"]
    }
    return rest


def _merged(
    messages: list[Message], roles: tuple[str, ...] = ("system", "user", "assistant")
) -> list[Message]:
    """Merges each run of one of these roles. Text cannot follow calls, so they end a run."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if message["role"] == last.get("role") in roles and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    texts = (_GAP.join(m["content"] for m in run if m["content"]) for run in runs)
    return [run[-1] | {"content": text} for run, text in zip(runs, texts, strict=True)]
