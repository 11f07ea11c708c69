"""`/v1/chat/completions`: how its choices look."""

from collections import deque
from collections.abc import Sequence
from itertools import count

import xxhash

from logitd._engine.jobs.generation import Ending, Entry, Output, Outputs
from logitd._interface.service import Json
from logitd._protocol.requests import ChatRequest
from logitd._protocol.streams import fold
from logitd._serving.generation.deltas import DeltaBuilder
from logitd._serving.generation.formatter import FINISH_REASONS, Formatter, Writer
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.task import finite
from logitd._text.chat.forms import ReplyForm, Thinking


class ChatFormatter(Formatter):
    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    entry_bytes = 500

    def __init__(self, prepared: PreparedRequest, request: ChatRequest) -> None:
        super().__init__(prepared)
        self.form = ReplyForm(Thinking.OVER) if request.raw else prepared.form
        self.alternatives = request.alternatives
        self._names = self.logprobs.names if self.alternatives is not None else []
        self.returns_ids = request.return_token_ids
        self._prompt_ids = prepared.prompts[0].tolist() if self.returns_ids else None
        self._last_top: tuple[tuple[object, ...], list[Json]] = ((), [])

    def choices(self, prompts: Sequence[int], outputs: Outputs) -> list[Json]:
        marker = self.form.plain_without
        if not marker or not (texts := self.bare_texts(outputs)) or any(marker in t for t in texts):
            return list(map(self._choice, outputs.rows()))
        return [
            {
                "index": 0,
                "message": {"role": "assistant", "content": text},
                "logprobs": None,
                "finish_reason": FINISH_REASONS[ending],
            }
            for text, ending in zip(texts, outputs.endings, strict=True)
        ]

    def _choice(self, output: Output) -> Json:
        tokens, entries, data = self.released(output)
        if not (marker := self.form.plain_without) or marker.encode() in data:
            choice: Json = fold([{"choices": [_ChatWriter(self)(output)]}])["choices"][0]
            return choice
        logprobs = None
        if self.alternatives is not None:
            shown = entries[:-1] if output.ending is Ending.EOS else entries
            logprobs = {"content": list(map(self.entry, tokens, shown))}
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": data.decode(errors="replace")},
            "logprobs": logprobs,
            "finish_reason": FINISH_REASONS[output.ending],
        }
        return self.with_extras(choice, output, tokens, entries, first=True)

    def writer(self, prompt: int) -> Writer:
        return _ChatWriter(self)

    def opening(self) -> Json:
        return {"index": 0, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}

    def shared_fields(self) -> Json:
        return self.prompt_logprobs(0)

    def told_apart(self, choices: list[Json]) -> list[Json]:
        if self.form.calls is None:
            return choices
        for choice in choices:
            key = "delta" if "delta" in choice else "message"
            if choice["index"] and (calls := choice[key].get("tool_calls")):
                calls = [
                    call | {"id": self.call_id(call.get("index", place), choice["index"])}
                    if "id" in call
                    else call
                    for place, call in enumerate(calls)
                ]
                choice[key] = choice[key] | {"tool_calls": calls}
        return choices

    def with_extras(
        self,
        piece: Json,
        output: Output,
        tokens: Sequence[int],
        entries: Sequence[Entry],
        first: bool,
    ) -> Json:
        if self.returns_ids:
            piece["token_ids"] = list(tokens)
            piece["token_logprobs"] = finite([entry.logprob for entry in entries])
        if output.score is not None:
            piece |= self.prepared.score_fields(output.score)
        if self.returns_ids and first:
            piece["prompt_token_ids"] = self._prompt_ids
        if self.prepared.request.stop_token_ids:
            piece |= self.stop_reason(output)
        return piece

    def entry(self, token: int, entry: Entry) -> Json:
        # Choices that fork at one place have the same alternatives there.
        if (place := entry[2:]) != self._last_top[0]:
            self._last_top = place, self._alternatives(entry)
        shown = {
            "token": self._names[token],
            "logprob": entry.logprob,
            "bytes": list(self.prepared.model.vocabulary.spellings[token]),
            "rank": entry.rank,
            "top_logprobs": self._last_top[1],
        }
        if entry.measures:
            found = {"entropy": entry.measures.entropy, "variance": entry.measures.variance}
            shown |= {name: found[name] for name in self.prepared.request.measures if name in found}
        return shown

    def _alternatives(self, entry: Entry) -> list[Json]:
        names, spellings = self._names, self.prepared.model.vocabulary.spellings
        listed = list(zip(count(1), entry.top_ids, entry.top_logprobs))
        if measures := entry.measures:
            ids, logprobs = self.prepared.request.logprob_token_ids, finite(measures.id_logprobs)
            asked = zip(measures.id_ranks, ids, logprobs, strict=True)
            listed += sorted(each for each in asked if each[0] > len(entry.top_ids))
        return [
            {"token": names[token], "logprob": value, "bytes": list(spellings[token]), "rank": rank}
            for rank, token, value in listed
        ]

    def call_id(self, number: int, choice: int = 0) -> str:
        """A call's id: repeatable, new in each turn, and of the nine characters Mistral needs."""
        prompt = self.prepared.prompts[0].tobytes()
        return xxhash.xxh3_64_hexdigest(prompt, seed=choice << 32 | number)[:9]


class _ChatWriter:
    """One choice's deltas. A token's entry waits until it is known which field its text is in."""

    def __init__(self, formatter: ChatFormatter) -> None:
        self._formatter = formatter
        self._stop_buffer = formatter.stop_buffer()
        self._deltas = DeltaBuilder(formatter.form, formatter.call_id)
        self._started = False
        self._waiting: deque[tuple[int, int, Json]] = deque()
        self._length = 0

    def __call__(self, output: Output) -> Json | None:
        formatter, ending, first = self._formatter, output.ending, not self._started
        tokens, entries, data = self._stop_buffer.release(output)
        delta = self._deltas.feed(data, first=first, final=ending is not None)

        logprobs = None
        if formatter.alternatives is not None:
            shown = entries[:-1] if ending is Ending.EOS else entries
            logprobs = self._logprobs(tokens, shown, ending is not None)
        has_entries = logprobs is not None and any(logprobs.values())
        if not (delta or ending or has_entries or (tokens and formatter.returns_ids)):
            return None
        self._started = True
        reason = FINISH_REASONS[ending]
        if self._deltas.has_calls and ending in (Ending.EOS, Ending.COMPLETE):
            reason = "tool_calls"
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return formatter.with_extras(choice, output, tokens, entries, first)

    def _logprobs(self, tokens: Sequence[int], entries: Sequence[Entry], final: bool) -> Json:
        for token, entry in zip(tokens, entries, strict=False):
            start = self._length
            self._length += len(self._formatter.prepared.spellings[token])
            self._waiting.append((start, self._length, self._formatter.entry(token, entry)))
        logprobs: Json = {"content": []}
        while self._waiting and (final or self._waiting[0][1] <= self._deltas.settled):
            start, end, shown = self._waiting.popleft()
            logprobs.setdefault(self._deltas.field(start, end), []).append(shown)
        return logprobs
