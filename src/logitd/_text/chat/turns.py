"""Finds an assistant's turn in what any chat template writes, by having it write a mark there.

A generation prompt does not show where content goes: it may leave a reasoning block open, or stop
short of a channel's header or of a space.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from logitd._protocol.errors import RequestError
from logitd._protocol.parts import Message

Render = Callable[[Sequence[Message], bool], str]
"""The text of some messages, with or without a generation prompt."""

BLANK_TURN = Message.model_construct(role="assistant")

CONTENT_MARK = "LOGITD_CONTENT"

# Templates trim content, escape it, or look in it for markup. Other text is written as it is.
_MAY_BE_REWRITTEN = re.compile(r'^\s|\s$|[<\["\\\x00-\x1f]')
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]{0,64}$")


def common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 - these are no paths


def without_half_tag(text: str) -> str:
    """Two texts that part at a tag still share its start, such as `<|`."""
    return _HALF_A_TAG.sub("", text)


class RenderedTurn(NamedTuple):
    context: str
    text: str


class Turn:
    """The assistant's turn after `history`. `endings` are the texts of end-of-sequence tokens."""

    def __init__(self, render: Render, history: Sequence[Message], endings: Sequence[str]) -> None:
        self._render = render
        self._history = history
        self._endings = endings
        self._prompt = render(history, True) if history else ""

    def written(self, message: Message) -> RenderedTurn | None:
        """Renders a message's content and calls. None if they cannot be told from the history."""
        content = message.content or message.refusal or ""
        bare = message.model_copy(update={"tool_calls": None})
        if not content and not message.tool_calls:  # Its reasoning is all that there is to score.
            bare = BLANK_TURN
        frame = (self._frame(message) if content else None) or self._frame(bare)
        if frame is None and not message.tool_calls:
            return RenderedTurn(self._prompt, content)
        return self._located(message, *(frame or (self._prompt, "")))

    def continuing(self, begun: Message) -> tuple[str, Callable[[str], RenderedTurn]]:
        """The context of what follows the content of `begun`, and how each such text is written."""
        prefill = begun.content or begun.refusal or ""
        frame = self._frame(begun, prefill)
        context = frame[0] if frame else self._prompt + prefill

        def write(text: str) -> RenderedTurn:
            found = None
            if frame and _MAY_BE_REWRITTEN.search(text):
                with suppress(RequestError):
                    message = begun.model_copy(update={"content": prefill + text})
                    found = self._located(message, *frame)
            if found and found.text and (found.context == context or not prefill):
                return found
            return RenderedTurn(context, text)

        return context, write

    def _frame(self, message: Message, prefill: str = "") -> tuple[str, str] | None:
        """What is written before and after the content. None if the template leaves it out."""
        with suppress(RequestError):
            marked = message.model_copy(update={"content": prefill + CONTENT_MARK})
            before, mark, after = self._ending_with(marked).rpartition(CONTENT_MARK)
            return (before, after) if mark else None
        return None

    def _located(self, message: Message, before: str, after: str) -> RenderedTurn | None:
        whole = self._ending_with(message)
        start = len(before)
        if not whole.startswith(before):
            # A call, or reasoning inside the content, starts where it departs from a plain answer.
            shared = max((common_start(whole, text) for text in (before, self._prompt)), key=len)
            history = common_start(self._prompt, self._render(self._history, False))
            if len(shared) < len(history):
                return None
            start = len(without_half_tag(shared))
        text = whole[start:]
        if text.endswith(after) and not message.tool_calls:
            return RenderedTurn(whole[:start], text.removesuffix(after))
        for ending in self._endings:
            text = text.partition(ending)[0]
        return RenderedTurn(whole[:start], text)

    def _ending_with(self, message: Message) -> str:
        return self._render([*self._history, message], False)
