"""`/v1/completions`: how its choices look."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from logitd._arrays import Floats
from logitd._engine.job import Scores
from logitd._engine.jobs.generation import Entry, Output, Outputs
from logitd._interface.service import Json
from logitd._protocol.requests import CompletionRequest
from logitd._serving.generation.formatter import FINISH_REASONS, Formatter, Writer, likeliest
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.task import finite
from logitd._text.tokenizer.display import OffsetCounter, joined_text, text_offsets


class _ChoicePrefix(NamedTuple):
    """What all choices of one prompt start with."""

    text: str
    logprobs: Json | None
    """Like `text`, empty without `echo`."""
    characters: int
    fields: Json
    """Those that tell of the prompt alone."""


class CompletionFormatter(Formatter):
    id_prefix = "cmpl"
    kind = chunk_kind = "text_completion"
    entry_bytes = 220

    def __init__(self, prepared: PreparedRequest, request: CompletionRequest) -> None:
        super().__init__(prepared)
        self._request = request
        self._measured = request.measuring_field is not None
        if request.prompt_logprobs is not None:
            self.entry_bytes = 500
        self._last_opening: tuple[int, _ChoicePrefix] | None = None

    def choices(self, prompts: Sequence[int], outputs: Outputs) -> list[Json]:
        texts = self.bare_texts(outputs)
        if texts is None:
            openings = {prompt: self._opening(prompt) for prompt in dict.fromkeys(prompts)}
            return list(map(self._choice, map(openings.__getitem__, prompts), outputs.rows()))
        return [
            {"index": 0, "text": text, "logprobs": None, "finish_reason": FINISH_REASONS[ending]}
            for text, ending in zip(texts, outputs.endings, strict=True)
        ]

    def _choice(self, opening: _ChoicePrefix, output: Output) -> Json:
        tokens, entries, data = self.released(output)
        offsets = [opening.characters] * len(tokens)
        if len(entries) > 1:
            offsets = self._offsets(OffsetCounter(opening.characters), tokens)
        choice = self._piece(output, tokens, entries, data.decode(errors="replace"), offsets)
        if opening.text or opening.logprobs or opening.fields:
            _put_first(opening, choice)
        return choice

    def writer(self, prompt: int) -> Writer:
        stop_buffer, counter = self.stop_buffer(), OffsetCounter(self._opening(prompt).characters)
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        started = False

        def write(output: Output) -> Json | None:
            nonlocal started
            tokens, entries, data = stop_buffer.release(output)
            if started and not tokens and output.ending is None:
                return None
            offsets = self._offsets(counter, tokens) if entries else []
            text = decode(data, output.ending is not None)
            piece = self._piece(output, tokens, entries, text, offsets)
            if not started:
                started = True
                _put_first(self._opening(prompt), piece)
            return piece

        return write

    def _offsets(self, counter: OffsetCounter, tokens: Sequence[int]) -> list[int]:
        spellings = self.prepared.spellings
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
        if self.logprobs.alternatives is not None:
            name = self.logprobs.names.__getitem__
            names, values, tops = [], [], []
            for token, (logprob, _, top_ids, top_logprobs, _) in zip(tokens, entries, strict=True):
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
            if self._measured:
                places = [entry.measures for entry in entries if entry.measures]
                self._add_ids(tops, [place.id_logprobs for place in places])
                columns = {
                    "entropy": [place.entropy for place in places],
                    "variance": [place.variance for place in places],
                    "rank": [entry.rank for entry in entries],
                }
                logprobs |= {measure: columns[measure] for measure in self._request.measures}
        piece = {
            "index": 0,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": FINISH_REASONS[output.ending],
        }
        if self._request.return_token_ids:
            piece["token_ids"] = list(tokens)
        if output.score is not None:
            piece |= self.prepared.score_fields(output.score)
        if self._request.stop_token_ids:
            piece |= self.stop_reason(output)
        return piece

    def _add_ids(self, tops: list[Json], rows: Iterable[Floats | Sequence[float]]) -> None:
        names = list(map(self.logprobs.names.__getitem__, self._request.logprob_token_ids))
        for top, row in zip(tops, rows, strict=True):
            top.update(zip(names, finite(row), strict=True))

    def _opening(self, prompt: int) -> _ChoicePrefix:
        """Renders what a prompt's choices start with. It is large, so only the last is kept."""
        if self._last_opening and self._last_opening[0] == prompt:
            return self._last_opening[1]
        self._last_opening = None
        request, tokenizer = self._request, self.prepared.model.tokenizer
        given, ids = request.prompt[prompt], self.prepared.prompts[prompt]
        text = given if isinstance(given, str) else joined_text(tokenizer, given)
        logprobs = None
        if request.echo and self.logprobs.alternatives is not None:
            if isinstance(given, str):
                offsets = text_offsets(tokenizer, ids, given)
            else:
                offsets = [0] * (len(ids) - len(given)) + text_offsets(tokenizer, given)
            logprobs = self._echoed_logprobs(prompt, offsets)
        fields = self.prompt_logprobs(prompt)
        if request.return_token_ids:
            fields["prompt_token_ids"] = ids.tolist()
        opening = _ChoicePrefix(text if request.echo else "", logprobs, len(text), fields)
        self._last_opening = (prompt, opening)
        return opening

    def _echoed_logprobs(self, prompt: int, offsets: list[int]) -> Json:
        name = self.logprobs.names.__getitem__
        names = list(map(name, self.prepared.prompts[prompt].tolist()))
        scores = self.scores.get(prompt) or Scores.of_nothing(0)
        values, tops = finite(scores.logprobs), []
        rows = likeliest(scores, self.logprobs.alternatives or 0)
        for own, logprob, (top_ids, top_logprobs) in zip(names[1:], values, rows, strict=True):
            top = dict(zip(map(name, top_ids), top_logprobs))  # noqa: B905 - strict is slow
            top[own] = logprob
            tops.append(top)
        if self._request.logprob_token_ids:
            self._add_ids(tops, scores.id_logprobs)
        return {
            "tokens": names,
            "token_logprobs": [None, *values],
            "top_logprobs": [None, *tops],
            "text_offset": offsets,
            **{each: [None, *getattr(scores, each).tolist()] for each in self._request.measures},
        }


def _put_first(opening: _ChoicePrefix, piece: Json) -> None:
    piece["text"] = opening.text + piece["text"]
    if opening.logprobs is not None:
        generated = piece["logprobs"]
        piece["logprobs"] = {key: own + generated[key] for key, own in opening.logprobs.items()}
    piece |= opening.fields
