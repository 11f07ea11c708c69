"""`/v1/completions`: how its choices look."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitd._jobs.generation import Entry, Output
from logitd._protocol.requests import CompletionRequest
from logitd._service.base import Json
from logitd._service.generating import FINISH_REASONS, GeneratingTask, Writer
from logitd._service.model import Model
from logitd._service.task import envelope, finite
from logitd._steering.constraint import Constraint
from logitd._text.display import OffsetCounter, joined_text, text_offsets


class _Opening(NamedTuple):
    """What all choices of one prompt start with."""

    text: str
    logprobs: Json | None
    """Like `text`, empty without `echo`."""
    characters: int
    token_ids: list[int] | None


class CompletionTask(GeneratingTask):
    default_max_tokens = 16
    prompt_param = "prompt"
    chunk_kind = "text_completion"
    request: CompletionRequest

    def __init__(self, model: Model, request: CompletionRequest) -> None:
        super().__init__(model, request, request.prompt, request.logprobs, echo=request.echo)
        self.envelope = envelope(model, "cmpl", "text_completion")
        self._openings: dict[int, _Opening] = {}

    def _grammar(self) -> Constraint | None:
        return self.model.steering.grammar(self.request.language)

    def _choices(self, outputs: list[tuple[int, Output]]) -> list[Json]:
        texts = self._bare_texts(outputs)
        if texts is None:
            return [self._choice(prompt, output) for prompt, output in outputs]
        return [
            {"index": 0, "text": text, "logprobs": None, "finish_reason": FINISH_REASONS[o.ending]}
            for text, (_, o) in zip(texts, outputs, strict=True)
        ]

    def _choice(self, prompt: int, output: Output) -> Json:
        opening = self._openings.get(prompt) or self._opening(prompt)
        tokens, entries, data = self._released(output)
        offsets = [opening.characters] * len(tokens)
        if len(entries) > 1:
            offsets = self._offsets(OffsetCounter(opening.characters), tokens)
        choice = self._piece(output, tokens, entries, data.decode(errors="replace"), offsets)
        if opening.text or opening.logprobs or opening.token_ids:
            _put_first(opening, choice)
        return choice

    def _writer(self, prompt: int) -> Writer:
        opening = self._openings.get(prompt) or self._opening(prompt)
        cutter, counter = self.cutter(), OffsetCounter(opening.characters)
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        started = False

        def write(output: Output) -> Json | None:
            nonlocal started
            tokens, entries, data = cutter.release(output)
            if started and not tokens and output.ending is None:
                return None
            offsets = self._offsets(counter, tokens) if entries else []
            text = decode(data, output.ending is not None)
            piece = self._piece(output, tokens, entries, text, offsets)
            if not started:
                started = True
                _put_first(opening, piece)
            return piece

        return write

    def _offsets(self, counter: OffsetCounter, tokens: Sequence[int]) -> list[int]:
        spellings = self.model.spellings
        return [counter.add(spellings[token]) for token in tokens]

    def _piece(
        self,
        output: Output,
        tokens: Sequence[int],
        entries: Sequence[Entry],
        text: str,
        offsets: list[int],
    ) -> Json:
        logprobs = None
        if self.alternatives is not None:
            name = self.model.names.__getitem__
            names, values, tops = [], [], []
            for token, (logprob, _, top_ids, top_logprobs) in zip(tokens, entries, strict=True):
                top = dict(zip(map(name, top_ids), top_logprobs))  # noqa: B905 - strict is slow
                top[name(token)] = logprob
                names.append(name(token))
                values.append(logprob)
                tops.append(top)
            logprobs = {
                "tokens": names,
                "token_logprobs": values,
                "top_logprobs": tops,
                "text_offset": offsets,
            }
        piece = {
            "index": 0,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": FINISH_REASONS[output.ending],
        }
        if self.returns_ids:
            piece["token_ids"] = list(tokens)
        if output.score is not None:
            piece["score"] = output.score
        return piece

    def _opening(self, prompt: int) -> _Opening:
        request, tokenizer = self.request, self.model.tokenizer
        given, ids = request.prompt[prompt], self.prompts[prompt]
        text = given if isinstance(given, str) else joined_text(tokenizer, given)
        logprobs = None
        if request.echo and request.logprobs is not None:
            if isinstance(given, str):
                offsets = text_offsets(tokenizer, ids, given)
            else:
                offsets = [0] * (len(ids) - len(given)) + text_offsets(tokenizer, given)
            logprobs = self._echoed_logprobs(prompt, offsets)
        token_ids = ids.tolist() if request.return_token_ids else None
        opening = _Opening(text if request.echo else "", logprobs, len(text), token_ids)
        self._openings[prompt] = opening
        return opening

    def _echoed_logprobs(self, prompt: int, offsets: list[int]) -> Json:
        name = self.model.names.__getitem__
        names = list(map(name, self.prompts[prompt].tolist()))
        values: list[float | None] = [None]
        tops: list[dict[str, float] | None] = [None]
        if (scores := self.scores.get(prompt)) is not None:
            logprobs = finite(scores.logprobs)
            values += logprobs
            rows = zip(scores.top_ids.tolist(), scores.top_logprobs.tolist(), strict=True)
            for own, logprob, (top_ids, top_logprobs) in zip(
                names[1:], logprobs, rows, strict=True
            ):
                while top_logprobs and top_logprobs[-1] == -np.inf:
                    top_logprobs.pop()
                top = dict(zip(map(name, top_ids), top_logprobs))  # noqa: B905 - may be shorter
                top[own] = logprob
                tops.append(top)
        return {
            "tokens": names,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _put_first(opening: _Opening, piece: Json) -> None:
    piece["text"] = opening.text + piece["text"]
    if opening.logprobs is not None:
        generated = piece["logprobs"]
        piece["logprobs"] = {key: own + generated[key] for key, own in opening.logprobs.items()}
    if opening.token_ids is not None:
        piece["prompt_token_ids"] = opening.token_ids
