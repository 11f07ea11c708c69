"""Turns a loglikelihood request into tokens, one candidate at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from logitd._arrays import Ids
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.parts import Message
from logitd._protocol.requests import LoglikelihoodRequest
from logitd._protocol.warnings import Warnings
from logitd._serving.model import Model
from logitd._serving.tools import note_fallback
from logitd._text.chat.turns import BLANK_TURN, Turn
from logitd._text.tokenizer.continuation import TokenisedContext
from logitd._text.tokenizer.display import joined_text

_Split = Callable[[str], tuple[Ids, Ids]]
"""Gives the tokens of a text's context, and its own."""


class Candidate(NamedTuple):
    context: Ids
    """One array for all the candidates that have these tokens."""
    tokens: Ids
    text: str
    param: str = "continuations"


class CandidateBuilder:
    def __init__(
        self,
        model: Model,
        request: LoglikelihoodRequest,
        warnings: Warnings,
        pace: Callable[[], None],
    ) -> None:
        model.refuse_huge_chat(request.messages or ())
        self._render = partial(model.render, request, pace=pace)
        self._model = model
        self._request = request
        self._warnings = warnings

    def continuations(self, given: Sequence[TextOrIds]) -> Iterator[Candidate]:
        model, prompt = self._model, self._request.prompt
        context, split = self._after_messages() if prompt is None else self._after_prompt(prompt)
        for continuation in given:
            if isinstance(continuation, str):
                model.note_dropped(continuation, self._warnings)
                yield Candidate(*split(continuation), continuation)
            else:
                tokens = model.ids(continuation, "continuations")
                yield Candidate(context, tokens, joined_text(model.tokenizer, tokens))

    def assistant_turns(self, messages: Sequence[Message]) -> Iterator[Candidate]:
        """Yields the assistant's turns from the last, which is the one that may not fit."""
        model = self._model
        turns = [number for number, message in enumerate(messages) if message.role == "assistant"]
        model.limits.check_prompt_count(len(turns), "messages")
        if turns[0] == 0:
            raise RequestError("An assistant turn needs a message before it.", "messages[0]")
        for number in reversed(turns):
            param = f"messages[{number}]"
            written = self._turn(messages[:number]).written(messages[number])
            if written is None:
                raise RequestError(
                    f"`{param}` cannot be scored: the chat template does not write it as a "
                    "continuation of the turns before. Send its text in `continuations`.",
                    param,
                )
            model.refuse_huge([written.text], "messages")
            model.note_dropped(written.text, self._warnings)
            context = self._context(written.context, "messages")
            yield Candidate(*context.split(written.text), written.text, param)

    def _after_prompt(self, prompt: TextOrIds) -> tuple[Ids, _Split]:
        """The context of a continuation that is given as ids, and the split of one that is text."""
        whole, tokenizer = self._prompt_ids(prompt, "prompt"), self._model.tokenizer
        if not isinstance(prompt, str) or (prompt.isspace() and self._request.add_bos is False):
            return whole, lambda text: (whole, tokenizer.encode_fragment(text))
        stem = prompt.rstrip()
        space = prompt[len(stem) :]
        context = (
            self._context(stem, "prompt") if space else TokenisedContext(tokenizer, stem, whole)
        )
        return whole, lambda text: (context.ids, context.continuation(space + text))

    def _after_messages(self) -> tuple[Ids, _Split]:
        request, begun = self._request, BLANK_TURN
        history = list(request.messages or ())
        prompt = self._render().text
        self._model.refuse_huge([prompt], "messages")
        last = history[-1]
        goes_on = last.role == "assistant" and not last.tool_calls
        if goes_on and request.continues is not False:
            begun = history.pop()
        opening, write = self._turn(history).continuing(begun)
        context_of = lru_cache(4)(lambda text: self._context(text, "messages"))

        def split(text: str) -> tuple[Ids, Ids]:
            written = write(text)
            return context_of(written.context).split(written.text)

        if begun.content:
            return self._prompt_ids(prompt, "messages"), split
        # Ids have the context that a word would have.
        return context_of(opening).split("A")[0], split

    def _turn(self, history: Sequence[Message]) -> Turn:
        model = self._model

        def render(messages: Sequence[Message], prompt: bool) -> str:
            text, form = self._render(messages, add_generation_prompt=prompt)
            note_fallback(form, self._warnings)
            return text

        endings = (joined_text(model.tokenizer, [end]) for end in model.tokenizer.eos_ids)
        return Turn(render, history, list(filter(None, endings)))

    def _context(self, text: str, param: str) -> TokenisedContext:
        return TokenisedContext(self._model.tokenizer, text, self._prompt_ids(text, param))

    def _prompt_ids(self, prompt: TextOrIds, param: str) -> Ids:
        self._model.refuse_huge([prompt], param)
        return self._model.prompt_ids(prompt, self._request, param, self._warnings)
