"""`/v1/loglikelihood`, and scoring for callers that bring their own ids."""

import math
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from itertools import accumulate

import numpy as np

from logitd._arrays import Ids
from logitd._backends.readouts import Measures
from logitd._engine.budget.account import Account
from logitd._engine.job import Job, Scores, Sink
from logitd._engine.jobs.group import prefix_order
from logitd._engine.jobs.score import ScoreJob
from logitd._interface.service import Json, Passage
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.requests import LoglikelihoodRequest
from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings
from logitd._scoring.coverage import add_probabilities, warn_of_duplicates
from logitd._serving.loglikelihood.candidates import Candidate, CandidateBuilder
from logitd._serving.model import Model
from logitd._serving.task import (
    Emit,
    Event,
    Task,
    envelope,
    finite,
    is_brief,
    scores_by_number,
    usage,
)
from logitd._text.chat.forms import THINK_CLOSE


class PassageTask(Task[list[Scores]]):
    def __init__(
        self,
        model: Model,
        passages: Sequence[Passage],
        k: int,
        sink: Sink | None,
        measures: Measures | None,
    ) -> None:
        for tokens, _ in passages:
            if len(tokens) > model.max_context + 1:
                raise model.too_long(f"A passage has {len(tokens)} tokens", "prompt")
            if len(tokens):
                model.check_ids([int(tokens.min()), int(tokens.max())], "prompt")
        for ids in filter(len, (measures.ids, *measures.sets) if measures else ()):
            model.check_ids([int(ids.min()), int(ids.max())], "measures")
        self.model = model
        self._passages = passages
        self._k = min(k, model.vocabulary.size)
        self._sink = sink
        self._measures = measures

    def jobs(self, emit: Emit) -> Iterator[Job]:
        earlier = [0, *accumulate(len(tokens[start:]) for tokens, start in self._passages)]
        for number in prefix_order([passage.tokens for passage in self._passages]):
            tokens, start = self._passages[number]
            if start < len(tokens):
                sink = self._sink and self._sink.after(earlier[number])
                yield ScoreJob(tokens, start, self._k, partial(emit, number), sink, self._measures)

    def reply(self, events: Sequence[Event], reused: int) -> list[Scores]:
        scores = scores_by_number(events)
        return [
            scores.get(number) or Scores.of_nothing(self._k, self._measures)
            for number in range(len(self._passages))
        ]


class LoglikelihoodTask(Task[Json]):
    def __init__(self, model: Model, request: LoglikelihoodRequest, account: Account) -> None:
        self.model = model
        self._request = request
        self._warnings = Warnings()
        self._ending = self._end_of_turn() if request.add_eos else None
        texts = [request.prompt or "", *(request.continuations or ())]
        texts.append("".join(message.content or "" for message in request.messages or ()))
        with account.borrowing(model.tokenising_size(texts)):
            self._candidates = candidates = self._gathered(account)
        given = len(candidates[-1].context) + sum(len(each.tokens) for each in candidates)
        self.brief = is_brief(given, len(candidates))

    def _gathered(self, account: Account) -> list[Candidate]:
        request = self._request
        source = CandidateBuilder(self.model, request, self._warnings, account.pace)
        if request.continuations is None:
            candidates = source.assistant_turns(request.messages or [])
        else:
            self._check_size(request.continuations)
            candidates = source.continuations(request.continuations)
        gathered: list[Candidate] = []
        entries, contexts = 0, set()
        for candidate in map(self._checked, candidates):
            entries += len(candidate.tokens)
            self._check_entries(entries)
            new_context = 0 if id(candidate.context) in contexts else candidate.context.nbytes
            contexts.add(id(candidate.context))
            account.take(512 + 2 * candidate.tokens.nbytes + new_context)
            gathered.append(candidate)
        return gathered if request.continuations else gathered[::-1]

    def _end_of_turn(self) -> Ids:
        ends = self.model.tokenizer.eos_ids
        if not ends:
            raise RequestError("This model has no end-of-sequence token to score.", "add_eos")
        end = self.model.template.end_of_turn if self._request.messages else ends[0]
        return np.array([end], np.int32)

    def _check_size(self, continuations: list[TextOrIds]) -> None:
        """Refuses what is plainly too much, before any of it is tokenised."""
        model = self.model
        model.limits.check_prompt_count(len(continuations), "continuations")
        model.refuse_huge(continuations, "continuations")
        if self._request.messages:  # A template may trim a text, and drop its reasoning.
            continuations = [
                given.rpartition(THINK_CLOSE)[2].strip() if isinstance(given, str) else given
                for given in continuations
            ]
        self._check_entries(model.fewest_tokens(continuations, model.limits.max_entries))

    def _check_entries(self, entries: int) -> None:
        param = "continuations" if self._request.continuations else "messages"
        what, advice = "There are at least {} tokens to score", "Send them in several requests."
        self.model.limits.check("max_entries", entries, what, param, "too_many_entries", advice)

    def _checked(self, candidate: Candidate) -> Candidate:
        context, tokens, text, param = candidate
        if self._ending is not None:
            tokens = np.concatenate([tokens, self._ending])
        if not len(tokens):
            raise RequestError(
                f"`{param}` has a text with no tokens to score: {shown(text)}.", param
            )
        if len(context) + len(tokens) > self.model.max_context + 1:
            raise self.model.too_long(
                f"It has {len(context)} tokens and a continuation has {len(tokens)}, "
                f"which makes {len(context) + len(tokens)}",
                param,
            )
        return candidate._replace(tokens=self.model.embeddable(tokens, param))

    def jobs(self, emit: Emit) -> Iterator[Job]:
        candidates = self._candidates
        order: Sequence[int] = range(len(candidates))
        if self._request.continuations is not None:
            order = prefix_order([candidate.tokens for candidate in candidates])
        for number in order:
            context, tokens, *_ = candidates[number]
            path = np.concatenate([context, tokens])
            yield ScoreJob(path, len(context), 1, partial(emit, number))

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        scores, names = scores_by_number(events), self.model.vocabulary.names
        choices: list[Json] = []
        for number, candidate in enumerate(self._candidates):
            tokens, logprobs = candidate.tokens.tolist(), finite(scores[number].logprobs)
            choices.append(
                {
                    "index": number,
                    "text": candidate.text,
                    "logprob": math.fsum(logprobs),
                    "tokens": [names[token] for token in tokens],
                    "token_logprobs": logprobs,
                    "is_greedy": scores[number].top_ids[:, 0].tolist() == tokens,
                }
            )
        length = sum(len(each.context) + len(each.tokens) for each in self._candidates)
        reply = envelope(self.model, "ll", "loglikelihood")
        if self._request.continuations is None:  # Turns are no alternatives to one another.
            choices = [choice | {"probability": None} for choice in choices]
        else:
            reply["coverage"] = add_probabilities(choices)
            warn_of_duplicates(choices, self._warnings)
        reply |= self._warnings.field()
        reply |= self.model.prefix_field([self._context_given()], self._request)
        return reply | {"choices": choices, "usage": usage(length, 0, reused)}

    def _context_given(self) -> Sized:
        """What is left of the context once whitespace has moved to the continuations."""
        request = self._request
        if isinstance(request.prompt, str) and request.add_bos is not False:
            return request.prompt.rstrip()
        return request.prompt or request.messages or ()
