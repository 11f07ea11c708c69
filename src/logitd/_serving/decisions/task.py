"""Answers questions, in the model's own prompt or in ours. The tree shares what they share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from logitd._engine.budget.account import Account
from logitd._engine.job import Job
from logitd._interface.service import Json
from logitd._protocol.decisions import Content, QuestionsRequest
from logitd._protocol.warnings import Warnings
from logitd._serving.decisions.labelled import LabelledPrompts
from logitd._serving.decisions.own_form import OwnPrompts
from logitd._serving.decisions.prompts import check_size
from logitd._serving.decisions.question import Question
from logitd._serving.decisions.verdict import Verdict
from logitd._serving.model import Model
from logitd._serving.task import Emit, Event, Task, is_brief


class QuestionsTask(Task[Json]):
    """Answers questions. A subclass gives the shape of the request and of the reply."""

    def __init__(
        self,
        model: Model,
        request: QuestionsRequest,
        state: Content,
        param: str,
        questions: Sequence[Question],
        account: Account,
    ) -> None:
        is_own = model.decision_adapter != model.adapter
        self.model = replace(model, adapter=model.decision_adapter) if is_own else model
        self._warnings = Warnings()
        self._asked = [(each, each.orderings(request.orderings)) for each in questions]
        self._warn_of_fewer_orderings(request.orderings or 0)
        answers = sum(len(each.options) * len(orderings) for each, orderings in self._asked)
        check_size(model, answers, "options", "max_prompts", "too_many_prompts")
        kind = OwnPrompts if model.heads.decision else LabelledPrompts
        self._prompts = kind(model, request, state, param, self._asked, self._warnings, account)
        self.brief = is_brief(self._prompts.distinct, answers)

    @abstractmethod
    def _shaped(self, verdicts: list[Verdict], tokens: int, cached: int) -> Json:
        """The reply's `answers` and `usage`."""

    def _warn_of_fewer_orderings(self, asked: int) -> None:
        for question, orderings in self._asked:
            if question.kind == "choice" and len(orderings) < asked:
                self._warnings.add(
                    "fewer_orderings",
                    f"A choice of {len(orderings)} options has only {len(orderings)} rotations, "
                    f"so it was asked in those, and not in {asked}.",
                )

    def jobs(self, emit: Emit) -> Iterator[Job]:
        return self._prompts.jobs(emit)

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        verdicts, distinct = self._prompts.verdicts(events), self._prompts.distinct
        for verdict in verdicts:
            if flaw := verdict.flaw:
                self._warnings.add(
                    "uninformative",
                    f"The answer to `{verdict.question.param}` says little: {flaw}. Try a larger "
                    "model, or score the options after a few examples with /v1/loglikelihood.",
                )
        cached = max(0, distinct - (self._prompts.total - reused))
        reply = {"model": self.model.name, "system_fingerprint": self.model.fingerprint}
        return reply | self._shaped(verdicts, distinct, cached) | self._warnings.field()
