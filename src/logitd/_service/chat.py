"""`/v1/chat/completions`: how its choices look."""

from collections import deque
from collections.abc import Sequence

import xxhash

from logitd._budget.account import Account
from logitd._jobs.generation import Ending, Entry, Output
from logitd._protocol.requests import ChatRequest
from logitd._protocol.streams import fold
from logitd._service.base import Json
from logitd._service.choices import FINISH_REASONS, Style, Writer
from logitd._service.deltas import Deltas
from logitd._service.model import Model
from logitd._service.plan import Plan
from logitd._service.tools import ReplyRules


class ChatStyle(Style):
    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    entry_bytes = 500

    def __init__(self, model: Model, request: ChatRequest, account: Account) -> None:
        with account.borrowing(account.held):  # The template copies the messages' text.
            text, form = model.render(request)
        rules = ReplyRules(model, request, form)
        super().__init__(Plan(model, request, [text], rules.grammar, account))
        self.form = rules.form
        if request.verbosity not in (None, "medium"):
            self.plan.warnings.add(
                "ignored_field", "`verbosity` has no effect here. Ask for that length in a message."
            )
        self.model = model
        self.alternatives = request.alternatives
        self.returns_ids = request.return_token_ids
        self._prompt_ids = self.plan.prompts[0].tolist() if self.returns_ids else None
        self._last_top: tuple[Sequence[int], Sequence[float], list[Json]] = ((), (), [])

    def choices(self, outputs: Sequence[tuple[int, Output]]) -> list[Json]:
        marker = self.form.plain_without
        if not marker or not (texts := self.bare_texts(outputs)) or any(marker in t for t in texts):
            return [self._choice(output) for _, output in outputs]
        return [
            {
                "index": 0,
                "message": {"role": "assistant", "content": text},
                "logprobs": None,
                "finish_reason": FINISH_REASONS[output.ending],
            }
            for text, (_, output) in zip(texts, outputs, strict=True)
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
        return self.with_extras(choice, output, tokens, first=True)

    def writer(self, prompt: int) -> Writer:
        return _ChatWriter(self)

    def opening(self) -> Json:
        return {"index": 0, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}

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

    def with_extras(self, piece: Json, output: Output, tokens: Sequence[int], first: bool) -> Json:
        if self.returns_ids:
            piece["token_ids"] = list(tokens)
        if output.score is not None:
            piece["score"] = output.score
        if self.returns_ids and first:
            piece["prompt_token_ids"] = self._prompt_ids
        return piece

    def entry(self, token: int, entry: Entry) -> Json:
        names, spellings = self.model.names, self.model.spellings
        logprob, rank, top_ids, top_logprobs = entry
        # Choices that fork at one place have the same alternatives there.
        last_ids, last_logprobs, top = self._last_top
        if top_ids != last_ids or top_logprobs != last_logprobs:
            top = [
                {"token": names[t], "logprob": value, "bytes": list(spellings[t]), "rank": place}
                for place, (t, value) in enumerate(zip(top_ids, top_logprobs, strict=True), 1)
            ]
            self._last_top = (top_ids, top_logprobs, top)
        return {
            "token": names[token],
            "logprob": logprob,
            "bytes": list(spellings[token]),
            "rank": rank,
            "top_logprobs": top,
        }

    def call_id(self, number: int, choice: int = 0) -> str:
        """Repeatable, and different in each turn. Mistral's templates insist on nine characters."""
        prompt = self.plan.prompts[0].tobytes()
        return xxhash.xxh3_64_hexdigest(prompt, seed=choice << 32 | number)[:9]


class _ChatWriter:
    """One choice's deltas. A token's entry waits until it is known which field its text is in."""

    def __init__(self, style: ChatStyle) -> None:
        self._style = style
        self._cutter = style.cutter()
        self._deltas = Deltas(style.form, style.call_id)
        self._started = False
        self._waiting: deque[tuple[int, int, Json]] = deque()
        self._length = 0

    def __call__(self, output: Output) -> Json | None:
        style, ending, first = self._style, output.ending, not self._started
        tokens, entries, data = self._cutter.release(output)
        delta = self._deltas.feed(data, first=first, final=ending is not None)

        logprobs = None
        if style.alternatives is not None:
            shown = entries[:-1] if ending is Ending.EOS else entries
            logprobs = self._logprobs(tokens, shown, ending is not None)
        has_entries = logprobs is not None and any(logprobs.values())
        if not (delta or ending or has_entries or (tokens and style.returns_ids)):
            return None
        self._started = True
        reason = FINISH_REASONS[ending]
        if self._deltas.has_calls and ending in (Ending.EOS, Ending.COMPLETE):
            reason = "tool_calls"
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return style.with_extras(choice, output, tokens, first)

    def _logprobs(self, tokens: Sequence[int], entries: Sequence[Entry], final: bool) -> Json:
        for token, entry in zip(tokens, entries, strict=False):
            start = self._length
            self._length += len(self._style.model.spellings[token])
            self._waiting.append((start, self._length, self._style.entry(token, entry)))
        logprobs: Json = {"content": []}
        while self._waiting and (final or self._waiting[0][1] <= self._deltas.settled):
            start, end, shown = self._waiting.popleft()
            logprobs.setdefault(self._deltas.field(start, end), []).append(shown)
        return logprobs
