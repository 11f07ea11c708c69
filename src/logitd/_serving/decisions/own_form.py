"""Asks a decision model in its own prompt, and reads its own head or labels."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from logitd._arrays import Ids, shared_length
from logitd._backends.readouts import Measures
from logitd._engine.budget.account import Account
from logitd._engine.job import Job
from logitd._engine.jobs.group import prefix_order
from logitd._engine.jobs.hidden import Probe
from logitd._engine.jobs.score import ScoreJob
from logitd._models.heads.decision import MARK, SPLIT, AskedQuestion, DecisionForm, Writing
from logitd._protocol.decisions import Content, QuestionsRequest, as_text
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.warnings import Warnings
from logitd._scoring.shares import shares
from logitd._serving.decisions.prompts import check_size
from logitd._serving.decisions.question import Ordering, Question
from logitd._serving.decisions.verdict import Verdict
from logitd._serving.heads.task import last_state, probe_jobs, states_in
from logitd._serving.model import Model
from logitd._serving.task import Emit, Event, finite, scores_by_number

_SENTINEL = re.compile(f"({re.escape(MARK)}|{re.escape(SPLIT)})")
_PROMPT_BYTES = 1024


class _Reading(NamedTuple):
    """One ordering of one question."""

    question: int
    ordering: Ordering
    asked: AskedQuestion
    probe: Probe


def check_template(model: Model) -> None:
    """Refuses a decision template that cannot be read, or that marks a place for each option."""
    if (form := model.heads.decision) is None:
        return
    question = AskedQuestion("a", "choice", "b", ["c", "d"], ["A", "B"], [None, None])
    try:
        _ = form.asks_together
        text = form.write(Writing("e", [question], question, model.decision_template))
    except RequestError:
        return  # It may refuse only this question.
    except Exception as error:
        raise LoadError(f"The decision template of {model.name} cannot be read: {error}") from None
    if text.count(MARK) > 1:
        raise LoadError(
            f"The decision template of {model.name} has several of {MARK} for one question, so it "
            "is for a head that logitd lacks."
        )


class OwnPrompts:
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
        assert model.heads.decision
        self._model, self._account, self._warnings = model, account, warnings
        self._form: DecisionForm = model.heads.decision
        self._parses_special = request.parse_special
        self._questions = [question for question, _ in asked]
        self._labels = cache(partial(self._form.labels_for, tokenizer=model.tokenizer))
        self._label_ids = cache(model.token_ids)
        self._readings: list[_Reading] = []
        self.total = 0
        model.refuse_huge([as_text(state)], param)
        turns = [self._orderings(*each) for each in asked]
        self._expected = sum(map(len, turns))
        for turn in range(max(map(len, turns))):
            self._ask(state, turns, turn)
        paths = [reading.probe.tokens for reading in self._readings]
        paths = [paths[number] for number in prefix_order(paths)]
        self.distinct = self.total - sum(map(shared_length, paths, paths[1:]))

    def _orderings(self, question: Question, orderings: list[Ordering]) -> list[Ordering]:
        """A scale is never asked backwards, as its prompt may show only the levels' numbers."""
        if question.examples:
            param = f"{question.param}.examples"
            raise RequestError(f"This model's own prompt has no place for `{param}`.", param)
        if question.kind == "predicate":
            return [[("true", "false").index(name) for name in self._form.noul_options]]
        return orderings[:1] if question.kind == "score" else orderings

    def _ask(self, state: Content, turns: list[list[Ordering]], turn: int) -> None:
        orderings = [own[turn % len(own)] for own in turns]
        listed = list(map(self._listed, self._questions, orderings))
        together = self._paths(state, listed, 0) if self._form.asks_together else None
        for number, (asked, ordering) in enumerate(zip(listed, orderings, strict=True)):
            if turn < len(turns[number]):
                path = together[number] if together else self._paths(state, listed, number)[0]
                probe = last_state(self._model, path)
                if self._form.offsets is None:
                    probe = Probe(path, logits_of=self._label_ids(tuple(asked.labels)))
                self._readings.append(_Reading(number, ordering, asked, probe))
                self.total += len(path)
                self._account.take(_PROMPT_BYTES + path.nbytes * (not together))
                self._check_size(len(path))

    def _check_size(self, latest: int) -> None:
        """Prompts are about as long as each other, so the first shows what is too much."""
        least = self.total if self._readings[1:] else latest * self._expected // 2
        check_size(self._model, least, "tokens", "max_entries", "too_many_entries")

    def _listed(self, question: Question, ordering: Ordering) -> AskedQuestion:
        kind, (name, instructions, keys, descriptions) = question.system_one_type, question.words
        labels, most = self._labels(kind), len(self._labels(kind))
        if (offsets := self._form.offsets) and (head := self._model.head_weights.linear):
            most = min(most, len(head.weight) - offsets[kind])
        if len(ordering) > most:
            raise RequestError(
                f"`{question.param}` has {len(ordering)} options, and this model reads at most "
                f"{most} for a {kind}.",
                question.param,
            )
        options, meanings = [keys[n] for n in ordering], [descriptions[n] for n in ordering]
        own = list(labels[: len(ordering)])
        return AskedQuestion(name, kind, instructions, options, own, meanings)

    def _paths(self, state: Content, listed: list[AskedQuestion], number: int) -> list[Ids]:
        """The tokens before each mark of one prompt."""
        model, param = self._model, self._questions[number].param
        text = self._written(state, listed, number)
        model.refuse_huge([text], param)
        model.note_dropped(text, self._warnings)
        first, *rest = _SENTINEL.split(text)
        with self._account.borrowing(model.tokenising_size([text])):
            pieces, marks = [model.tokenizer.encode(first, add_bos=False)], []
            for sentinel, piece in zip(rest[::2], rest[1::2], strict=True):
                marks += [sum(map(len, pieces))] * (sentinel == MARK)
                pieces.append(model.tokenizer.encode_after_marker(piece))
        ids = model.embeddable(np.concatenate(pieces), param)
        marks = marks or [len(ids)]
        if len(marks) != (len(listed) if self._form.asks_together else 1) or not marks[0]:
            raise RequestError(
                f"The decision template of {model.name} does not put one {MARK} after each "
                "question, so it is for a head that logitd lacks.",
                "model",
            )
        if marks[-1] > model.max_context:
            raise model.too_long(f"With `{param}` it has {marks[-1]} tokens", param)
        self._account.take(ids.nbytes * self._form.asks_together)
        self._account.pace()
        return [ids[:mark] for mark in marks]

    def _written(self, state: Content, listed: list[AskedQuestion], number: int) -> str:
        model, markers = self._model, self._model.own_markers

        def write(escape: Any) -> str:
            questions = _Escaped(listed, escape)
            template, pace = model.decision_template, self._account.pace
            return self._form.write(
                Writing(escape(state), questions, questions[number], template, pace)
            )

        try:
            if self._parses_special:
                return write(model.sentinels.escape)
            safe = write(markers.escape)
            if self._form.escapes_markers:
                # Its own way of doing so stands, if it leaves no more markers than ours.
                own = write(model.sentinels.escape)
                return own if markers.count(own) <= markers.count(safe) else safe
            return safe
        except RequestError as error:
            param = self._questions[number].param if error.param == "messages" else error.param
            raise RequestError(error.message, param, error.code, error.status) from None

    def jobs(self, emit: Emit) -> Iterator[Job]:
        probes = [reading.probe for reading in self._readings]
        if not self._has_coverage:
            yield from probe_jobs(self._model, probes, emit)
            return
        for number in prefix_order([probe.tokens for probe in probes]):
            path, _, labels, *_ = probes[number]
            assert labels is not None
            tokens = np.concatenate([path, labels[:1]])
            yield ScoreJob(tokens, len(path), 0, partial(emit, number), measures=Measures(labels))

    @property
    def _has_coverage(self) -> bool:
        """A model that was trained to choose among its labels has no other answer."""
        return not self._form.is_trained and self._form.offsets is None

    def verdicts(self, events: Sequence[Event]) -> list[Verdict]:
        form, head = self._form, self._model.head_weights.linear
        if self._has_coverage:
            scores = scores_by_number(events)
            rows = [scores[number].id_logprobs for number in range(len(scores))]
        else:
            rows = states_in(events)
        readings: list[list[tuple[Ordering, list[float]]]] = [[] for _ in self._questions]
        masses: list[list[float]] = [[] for _ in self._questions]
        for (number, ordering, asked, _), row in zip(self._readings, rows, strict=True):
            logits = row.ravel()
            if form.offsets and head:
                logits = head(logits)[form.offsets[asked.type] :][: len(ordering)]
            values, temperature = finite(logits), form.temperature(asked.type, len(ordering))
            best = max(values)
            readings[number].append((ordering, [(x - best) / temperature for x in values]))
            masses[number].append(shares(values)[1] if self._has_coverage else 1)
        each = zip(self._questions, readings, masses, strict=True)
        return [Verdict.of(*parts) for parts in each]


class _Escaped(Sequence[AskedQuestion]):
    """Escapes a question only when it is read, as most prompts show one of many."""

    def __init__(self, listed: list[AskedQuestion], escape: Any) -> None:
        self._listed, self._escape = listed, escape

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, number: Any) -> Any:
        question = self._listed[number]
        return AskedQuestion(*map(self._escape, question))._replace(labels=question.labels)
