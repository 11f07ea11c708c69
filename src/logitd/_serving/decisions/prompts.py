"""The tokens of many questions about one text, which is rendered and tokenised once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from logitd._arrays import Ids
from logitd._protocol.errors import RequestError
from logitd._protocol.parts import Message
from logitd._protocol.requests import Conversation, PrefixedRequest
from logitd._protocol.warnings import Warnings
from logitd._serving.model import Model
from logitd._text.chat.forms import Thinking
from logitd._text.chat.turns import BLANK_TURN, Turn
from logitd._text.tokenizer.continuation import TokenisedContext

_MARK = "LOGITD_QUESTION"
# It keeps a model from opening with reasoning or a sentence, whatever its template says.
_PREFILL = "Answer:"
# `PromptBuilder` escapes markers itself, since a question does not pass through the template.
_NO_THINKING = Conversation.model_construct(
    chat_template_kwargs={"enable_thinking": False}, parse_special=True
)


class Prompt(NamedTuple):
    shared: Ids
    """Up to the question. One array for all the prompts that have these tokens."""
    own: Ids
    labels: list[Ids]


def check_size(model: Model, size: int, what: str, limit: str, code: str) -> None:
    what = f"`questions` have at least {{}} {what} in all their orderings"
    advice = "Lower `orderings`, or send them in several requests."
    model.limits.check(limit, size, what, "questions", code, advice)


class PromptBuilder:
    """`shown` are earlier turns: what each example asks, and the label that answers it."""

    def __init__(
        self,
        model: Model,
        text: str,
        param: str,
        warnings: Warnings,
        parse_special: bool,
        shown: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._model = model
        self._warnings = warnings
        model.refuse_huge([text, "".join(asking for asking, _ in shown)], param)
        self._as_text: Callable[[str], str] = (
            str if parse_special else model.template.markers.escape
        )
        earlier = [
            Message.model_construct(role=role, content=content)
            for asking, label in shown
            for role, content in [
                ("user", self._as_text(asking)),
                ("assistant", f"{_PREFILL} {label}"),
            ]
        ]
        before, after = _frame(model, earlier, f"{self._as_text(text)}\n\n" if text else "")
        ids = model.prompt_ids(before, PrefixedRequest.model_construct(), param, warnings)
        self._start = TokenisedContext(model.tokenizer, before, ids)
        self._ending = after + _PREFILL
        self._end = TokenisedContext(
            model.tokenizer, self._ending, model.tokenizer.encode(self._ending)
        )
        self._labels: dict[str, Ids] = {}

    def asking(self, question: str, labels: Sequence[str], param: str) -> Prompt:
        model = self._model
        model.refuse_huge([question], param)
        model.note_dropped(question, self._warnings)
        shared, own = self._start.split(self._as_text(question) + self._ending)
        prompt = Prompt(shared, model.embeddable(own, param), list(map(self._label, labels)))
        # A label's last token never runs.
        length = len(shared) + len(own) + max(map(len, prompt.labels)) - 1
        if length > model.max_context:
            raise model.too_long(f"With `{param}` it has {length} tokens", param)
        return prompt

    def _label(self, label: str) -> Ids:
        if label not in self._labels:
            if self._model.tokenizer.dropped(label).size:
                raise RequestError(f"This model's vocabulary cannot spell the answer {label}.")
            self._labels[label] = self._end.continuation(f" {label}")
        return self._labels[label]


def _frame(model: Model, earlier: list[Message], start: str) -> tuple[str, str]:
    """What stands before a question that follows `start`, and between it and the answer."""
    if "default" not in model.template.sources:
        raise RequestError(
            "Decisions need a chat template, and this model has none. Score the options with "
            "/v1/loglikelihood instead, as `logitd classify --prompt` does.",
            "model",
        )

    def render(messages: Sequence[Message], prompt: bool) -> str:
        return model.render(_NO_THINKING, messages, add_generation_prompt=prompt).text

    asked = [*earlier, Message.model_construct(role="user", content=start + _MARK)]
    try:
        whole, form = model.render(_NO_THINKING, asked)
    except RequestError as error:
        raise RequestError(error.message, "model") from None
    before, _, prompt = whole.rpartition(_MARK)
    answered = Turn(render, asked, ()).continuing(BLANK_TURN)[0].rpartition(_MARK)[2]
    # A finished turn shows what a prompt may stop short of, such as the header of a channel.
    after = answered if answered.startswith(prompt) else prompt
    if form.thinking is Thinking.OPEN and form.reasoning.closing not in after:
        after += f"\n{form.reasoning.closing}{form.reasoning.after}"
    return before, after
