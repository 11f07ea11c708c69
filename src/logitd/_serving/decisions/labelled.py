"""Asks a chat model in our prompt, and scores each label after each ordering of each question."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, islice

import numpy as np

from logitd._engine.budget.account import Account
from logitd._engine.job import Job
from logitd._engine.jobs.score import ScoreJob
from logitd._protocol.decisions import Content, QuestionsRequest, as_text
from logitd._protocol.warnings import Warnings
from logitd._serving.decisions.prompts import Prompt, PromptBuilder, check_size
from logitd._serving.decisions.question import Ordering, Question
from logitd._serving.decisions.verdict import Verdict
from logitd._serving.model import Model
from logitd._serving.task import Emit, Event, finite, scores_by_number

_PROMPT_BYTES = 512
_LABEL_BYTES = 16
_EXAMPLE_BYTES = 8


class LabelledPrompts:
    def __init__(
        self,
        model: Model,
        request: QuestionsRequest,
        state: Content,
        param: str,
        asked: Sequence[tuple[Question, list[Ordering]]],
        warnings: Warnings,
        account: Account,
    ) -> None:
        model.check_predicts_tokens()
        self._model, self._asked, text = model, asked, as_text(state)

        def builder(question: Question) -> PromptBuilder:
            return after(tuple(question.shown(request.orderings)))

        @cache
        def after(shown: tuple[tuple[str, str], ...]) -> PromptBuilder:
            size = model.tokenising_size(["".join([text, *(asking for asking, _ in shown)])])
            with account.borrowing(size):
                special = request.parse_special
                made = PromptBuilder(model, text, param, warnings, special, shown)
            account.take(_EXAMPLE_BYTES * sum(len(asking) for asking, _ in shown))
            account.pace()
            return made

        self._prompts = list(self._tokenised(builder, account))
        places = [(len(shared), own.tobytes()) for shared, own, _ in self._prompts]
        self._order = sorted(range(len(places)), key=places.__getitem__)
        self.distinct, self.total = self._count_tokens(account)

    def _tokenised(
        self, builder: Callable[[Question], PromptBuilder], account: Account
    ) -> Iterator[Prompt]:
        def tokenise(question: Question, ordering: Ordering) -> Prompt:
            text, prompts = question.text(ordering), builder(question)
            with account.borrowing(self._model.tokenising_size([text])):
                prompt = prompts.asking(text, question.labels, question.param)
            account.take(_PROMPT_BYTES + 2 * prompt.own.nbytes + _LABEL_BYTES * len(ordering))
            return prompt

        # Orderings are about as long as each other, so the first of each shows what is too much.
        firsts, tokens = [], 0
        for question, orderings in self._asked:
            firsts.append(first := tokenise(question, orderings[0]))
            tokens += len(first.own) * len(orderings) + len(first.shared) * bool(question.examples)
            check_size(self._model, tokens, "tokens", "max_entries", "too_many_entries")
        for first, (question, orderings) in zip(firsts, self._asked, strict=True):
            yield first
            yield from (tokenise(question, ordering) for ordering in orderings[1:])

    def _count_tokens(self, account: Account) -> tuple[int, int]:
        """The tokens that an empty cache would compute, and those of all the paths one by one."""
        distinct, total, last = 0, 0, np.zeros(0, np.int32)
        for number in self._order:
            shared, own, labels = self._prompts[number]
            path = np.concatenate([shared, own])
            total += sum(len(path) + len(label) - 1 for label in labels)
            (differing,) = np.nonzero(path[: len(last)] != last[: len(path)])
            if new := len(path) - differing.min(initial=min(len(path), len(last))).item():
                stems = {label[:end].tobytes() for label in labels for end in range(1, len(label))}
                distinct += new + len(stems)
            last = path
            account.pace()
        return distinct, total

    def jobs(self, emit: Emit) -> Iterator[Job]:
        starts = [0, *accumulate(len(prompt.labels) for prompt in self._prompts)]
        for number in self._order:
            shared, own, labels = self._prompts[number]
            for answer, label in enumerate(labels, starts[number]):
                path = np.concatenate([shared, own, label])
                yield ScoreJob(path, len(path) - len(label), 0, partial(emit, answer))

    def verdicts(self, events: Sequence[Event]) -> list[Verdict]:
        scores = scores_by_number(events)
        logprobs = (math.fsum(finite(scores[number].logprobs)) for number in range(len(scores)))
        return [
            Verdict.of(question, [(each, list(islice(logprobs, len(each)))) for each in orderings])
            for question, orderings in self._asked
        ]
