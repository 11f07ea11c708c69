"""`/v1/loglikelihood`, and scoring for callers that bring their own ids."""

import decimal
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from logitd._arrays import Ids
from logitd._engine.job import Job, Scores
from logitd._jobs.group import prefix_order
from logitd._jobs.score import ScoreJob
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.limits import EntryBudget
from logitd._protocol.parts import Message
from logitd._protocol.requests import LoglikelihoodRequest
from logitd._protocol.warnings import Warnings
from logitd._service.base import Json, Passage, PassageScores
from logitd._service.model import Model
from logitd._service.task import Emit, Event, Task, envelope, finite, usage
from logitd._text.continuation import Context
from logitd._text.display import joined_text


def _scores_by_number(events: Sequence[Event]) -> dict[int, Scores]:
    return {number: value for number, value in events if isinstance(value, Scores)}


class PassageTask(Task[list[PassageScores]]):
    def __init__(self, model: Model, passages: Sequence[Passage], k: int) -> None:
        for tokens, _ in passages:
            if len(tokens) > model.max_context + 1:
                raise model.too_long(f"A passage has {len(tokens)} tokens", "prompt")
            if len(tokens):
                model.check_ids([int(tokens.min()), int(tokens.max())], "prompt")
        self._passages = passages
        self._k = min(k, model.vocab_size)

    def jobs(self, emit: Emit) -> Iterator[Job]:
        for number in prefix_order([passage.tokens for passage in self._passages]):
            tokens, start = self._passages[number]
            if start < len(tokens):
                yield ScoreJob(tokens, start, self._k, partial(emit, number))

    def reply(self, events: Sequence[Event], reused: int) -> list[PassageScores]:
        scores = _scores_by_number(events)
        no_rows = np.zeros((0, self._k), np.float32)
        nothing = (np.zeros(0, np.float32), no_rows.astype(np.int32), no_rows)
        return [PassageScores(*scores.get(i, nothing)) for i in range(len(self._passages))]


class _Candidate(NamedTuple):
    context: Ids
    tokens: Ids
    text: str


class LoglikelihoodTask(Task[Json]):
    def __init__(self, model: Model, request: LoglikelihoodRequest) -> None:
        self._model = model
        self._request = request
        self._budget = EntryBudget(model.limits.max_entries)
        self._warnings = Warnings()
        self._ending = self._end_of_turn() if request.add_eos else None
        if request.continuations is None:
            self._candidates = self._assistant_turns(request.messages or [])
        else:
            self._candidates = self._continuations(request.continuations)

    def _end_of_turn(self) -> Ids:
        ends = self._model.tokenizer.eos_ids
        if not ends:
            raise RequestError("This model has no end-of-sequence token to score.", "add_eos")
        end = self._model.template.end_of_turn if self._request.messages else ends[0]
        return np.array([end], np.int32)

    def _continuations(self, continuations: list[TextOrIds]) -> list[_Candidate]:
        model, request = self._model, self._request
        model.check_prompt_count(len(continuations), "continuations")
        model.refuse_huge(continuations, "continuations")
        prompt, param = request.prompt, "prompt"
        if prompt is None:
            prompt, param = model.render(request).text, "messages"
        model.refuse_huge([prompt], param)
        whole = model.prompt_ids(prompt, request, param, self._warnings)
        split = None
        if isinstance(request.prompt, str):
            split = Context(model.tokenizer, request.prompt, False)
            if request.prompt.strip() or request.add_bos is not False:
                stem = model.prompt_ids(request.prompt.rstrip(), request, param, self._warnings)
            else:
                split = None

        candidates = []
        for given in continuations:
            if not isinstance(given, str):
                tokens = model.ids(given, "continuations")
                candidate = _Candidate(whole, tokens, joined_text(model.tokenizer, tokens))
            elif split is not None:
                candidate = _Candidate(stem, split.continuation(given), given)
            else:
                candidate = _Candidate(whole, model.tokenizer.encode_fragment(given), given)
            candidates.append(self._checked(candidate, "continuations"))
        return candidates

    def _assistant_turns(self, messages: list[Message]) -> list[_Candidate]:
        model, request = self._model, self._request
        turns = [number for number, message in enumerate(messages) if message.role == "assistant"]
        model.check_prompt_count(len(turns), "messages")
        if turns[0] == 0:
            raise RequestError("An assistant turn needs a message before it.", "messages[0]")
        candidates = []
        # The longest first, since it is the one that may not fit.
        for number in reversed(turns):
            prompt = model.render(request, messages[:number]).text
            text = self._turn_text(prompt, messages[: number + 1])
            model.refuse_huge([prompt, text], "messages")
            context = model.prompt_ids(prompt, request, "messages", self._warnings)
            candidate = _Candidate(context, model.tokenizer.encode_fragment(text), text)
            candidates.append(self._checked(candidate, f"messages[{number}]"))
        return candidates[::-1]

    def _turn_text(self, prompt: str, messages: list[Message]) -> str:
        """What the model would have to write for the last message."""
        turn, model = messages[-1], self._model
        if not turn.tool_calls and not turn.reasoning_content:
            return turn.content or turn.refusal or ""
        whole = model.render(self._request, messages, add_generation_prompt=False).text
        if not whole.startswith(prompt):
            param = f"messages[{len(messages) - 1}]"
            raise RequestError(
                f"`{param}` cannot be scored: the chat template does not write it as a "
                "continuation of the turns before. Send its text in `continuations`.",
                param,
            )
        text = whole[len(prompt) :]
        for end in model.tokenizer.eos_ids:
            if ending := joined_text(model.tokenizer, [end]):
                text = text.partition(ending)[0]
        return text

    def _checked(self, candidate: _Candidate, param: str) -> _Candidate:
        context, tokens, text = candidate
        if self._ending is not None:
            tokens = np.concatenate([tokens, self._ending])
        if not len(tokens):
            raise RequestError(f"`{param}` has a text with no tokens to score.", param)
        if len(context) + len(tokens) > self._model.max_context + 1:
            raise self._model.too_long(
                f"The prompt has {len(context)} tokens and a continuation has {len(tokens)}, "
                f"which makes {len(context) + len(tokens)}",
                param,
            )
        self._budget.spend(len(tokens))
        return _Candidate(context, self._model.embeddable(tokens, param), text)

    def jobs(self, emit: Emit) -> Iterator[Job]:
        candidates = self._candidates
        order: Sequence[int] = range(len(candidates))
        if self._request.continuations is not None:
            order = prefix_order([candidate.tokens for candidate in candidates])
        for number in order:
            context, tokens, _ = candidates[number]
            path = np.concatenate([context, tokens])
            yield ScoreJob(path, len(context), 1, partial(emit, number))

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        scores, names = _scores_by_number(events), self._model.names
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
        for choice, share in zip(choices, _shares([c["logprob"] for c in choices]), strict=True):
            choice["probability"] = share
        length = sum(len(context) + len(tokens) for context, tokens, _ in self._candidates)
        reply = envelope(self._model, "ll", "loglikelihood") | self._warnings.field()
        if (prompt := self._request.prompt) is not None:
            prompts = [prompt.strip() if isinstance(prompt, str) else prompt]
        reply |= self._model.prefix_field([] if prompt is None else prompts, self._request)
        return reply | {"choices": choices, "usage": usage(length, 0, reused)}


def _shares(logprobs: list[float]) -> list[float]:
    """The softmax, in decimal arithmetic: the last bit of `math.exp` depends on the machine."""
    best = max(logprobs)
    exp = decimal.Context(prec=20).exp
    weights = [float(exp(decimal.Decimal(logprob - best))) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
