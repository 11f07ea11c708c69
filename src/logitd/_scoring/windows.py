"""Cuts a text's tokens into rolling windows, in which each is scored exactly once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Protocol, Self

import numpy as np

from logitd._arrays import Ids
from logitd._interface.service import Json, Passage
from logitd._interface.texts import MaskedTokens
from logitd._protocol.errors import RequestError, past_context
from logitd._protocol.flags import Flag

DEFAULT_WINDOW = 2048


class Windowed(Protocol):
    """What windows need to know of a model. The fields are those of `Service`."""

    @property
    def max_context(self) -> int | None: ...
    @property
    def full_context(self) -> int | None: ...
    @property
    def window_start(self) -> tuple[int, ...]: ...


class Windows(NamedTuple):
    """Each window holds `size` input tokens, and each after the first predicts `stride`."""

    size: int
    stride: int
    start: tuple[int, ...] = ()
    """The ids that open each window after the first, inside its size."""
    widest: int = 0
    """The size for a text that has a context, if that is larger."""

    @classmethod
    def choose(cls, model: Windowed, window: int | None, stride: int | None) -> Self:
        """The default ignores the cache's size, which must not change a score."""
        held, start = model.max_context, model.window_start
        context, is_given = model.full_context or held, window is not None
        if window is None:
            window = min(context or DEFAULT_WINDOW, DEFAULT_WINDOW)
        if stride is None:
            stride = window
        for name, value in ("window", window), ("stride", stride):
            if not isinstance(value, int) or value < 1:
                raise RequestError(f"The {name} must be a whole number, at least 1.", name)
        if is_given and held is not None and window > held:
            raise past_context(f"The window is {window:,} tokens", "window", held, context)
        if window <= len(start):
            raise RequestError(
                f"Each window of this model starts with BOS, so it needs at least {len(start) + 1} "
                "tokens.",
                "window",
            )
        if stride > window:
            raise RequestError(
                f"A stride of {stride:,} would skip tokens: it is at most the window, {window:,}.",
                "stride",
            )
        return cls(window, min(stride, window - len(start)), start, 0 if is_given else context or 0)

    def fields(self) -> Json:
        return {"window": self.size, "stride": self.stride}

    def fitted(self, tokens: MaskedTokens) -> Self:
        """Give the windows of some tokens. A context is there to be seen, and a chat is not cut."""
        if tokens.is_chat:
            return self._replace(size=len(tokens.ids), stride=len(tokens.ids))
        return self._replace(size=max(self.size, self.widest)) if tokens.has_context else self

    def passages(self, tokens: MaskedTokens) -> Iterator[Passage]:
        """Passages that between them predict each token that counts once, in order."""
        windows = self.fitted(tokens)
        for start, end in tokens.spans:
            yield from windows.over(tokens.ids[:end], start)

    def over(self, ids: Ids, start: int = 1) -> Iterator[Passage]:
        """As `passages`, for `ids[start:]`. The first keeps half a window of context or more."""
        scored, last = start - 1, len(ids) - 1
        end = max(self.size, scored + min(self.stride, max(self.size // 2, 1)))
        while scored < last:
            end = min(end, last)
            tokens = np.concatenate([self.last(ids[:end], self.size), ids[end : end + 1]])
            yield Passage(tokens, len(tokens) - (end - scored))
            scored, end = end, end + self.stride

    def last(self, ids: Ids, size: int) -> Ids:
        """The input of a window of at most `size` tokens that ends where `ids` do."""
        if len(ids) <= size:
            return ids
        return np.concatenate([np.array(self.start, np.int32), ids[len(self.start) - size :]])


@dataclass(frozen=True)
class Windowing:
    """How the user asks for a text to be cut and started."""

    window: Annotated[
        int | None, Flag("Tokens in a window. By default the context, at most 2048.", "N")
    ] = None
    stride: Annotated[
        int | None, Flag("Tokens that a later window predicts. By default all that it can.", "N")
    ] = None
    prefix_token: Annotated[
        str | int | None,
        Flag("What each text starts from. By default BOS or the document separator.", "TEXT|ID"),
    ] = None

    def windows(self, model: Windowed) -> Windows:
        return Windows.choose(model, self.window, self.stride)
