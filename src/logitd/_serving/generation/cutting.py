"""Decides which of a choice's tokens and text reach the client, and when."""

from collections.abc import Sequence

from logitd._engine.jobs.generation import Entry, Output
from logitd._text.stops import Stops

Released = tuple[Sequence[int], Sequence[Entry], bytes]
"""Tokens, their entries if logprobs were requested, and their text up to any cut."""


class StopBuffer:
    """Releases a token once none of its text can become part of a stop string or phrase.

    The sum of what it releases does not depend on how the tokens were grouped into outputs.
    """

    __slots__ = ("_early", "_entries", "_released", "_spellings", "_state", "_tokens")

    def __init__(self, spellings: list[bytes], stops: Stops | None, min_tokens: int = 0) -> None:
        self._early = min_tokens
        self._spellings = spellings
        self._state = None if stops is None else stops.start()
        self._tokens: tuple[int, ...] = ()
        self._entries: tuple[Entry, ...] = ()
        self._released = 0

    def release(self, output: Output) -> Released:
        spell = self._spellings.__getitem__
        whole = b"".join(map(spell, output.tokens))
        data, overrun = whole[: len(whole) - output.overrun], whole[len(whole) - output.overrun :]
        if self._state is None:
            return output.tokens, output.entries, data

        if early := output.tokens[: self._early]:
            self._early -= len(early)
            passed = data[: sum(len(spell(token)) for token in early)]
            self._state, data = self._state.feed(passed, may_stop=False), data[len(passed) :]
        state = self._state = self._state.feed(data)
        tokens, entries = self._tokens + output.tokens, self._entries + output.entries
        room = (state.cut if output.ending else state.safe) - self._released
        count = length = 0
        for token in tokens:
            if length + len(spell(token)) > room:
                break
            count += 1
            length += len(spell(token))
        if output.ending and length < room:
            # The cut lies inside a token. Its entry would show the start of a filtered phrase.
            data = b"".join(map(spell, tokens[: count + 1]))[:room]
            count += state.feed(overrun).hit != "content_filter"
        else:
            data = b"".join(map(spell, tokens[:count]))
        self._released += length
        self._tokens, self._entries = tokens[count:], entries[count:]
        return tokens[:count], entries[:count], data
