"""Keeps a phrase out of the text by backtracking. It gives the same tokens as ban_phrase.c.

python examples/samplers/ban_phrase.py "Pennsylvania Avenue" "The White House is at 1600"
"""

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

import logitd
from logitd import Program


class BanPhrase(Program):
    """Bans a phrase however it is split into tokens, and whatever the case of its ASCII letters.

    A row that completes the phrase goes back to the token where the phrase began, and that token
    is banned in that place only. A row's state lists its bans, as (place, token).
    """

    def __init__(self, phrase: str) -> None:
        if not phrase:
            raise ValueError("The phrase is empty.")
        self.phrase = phrase.encode().lower()

    def start(self, context: Program.Context) -> None:
        context.hold = len(self.phrase)  # The phrase has at most one token a byte.
        self.sent = 0

    def step(self, rows: Sequence[Program.Row], context: Program.Context) -> Iterator[Program.Move]:
        # A row that goes back twice could otherwise reach tokens that a stream has sent.
        self.sent = max(self.sent, min(len(row.ids) for row in rows) - context.hold)
        for index, row in enumerate(rows):
            bans = row.state or []
            start = None if row.ended == "eos" else self.find(row.ids, context.vocabulary)
            if start is not None:
                start = max(start, self.sent)
                kept = [(place, token) for place, token in bans if place <= start]
                context.log(f"row {index}: back {len(row.ids) - start}")
                yield row.back(len(row.ids) - start, state=[*kept, (start, row.ids[start])])
            elif row.ended:
                yield row.emit()
            else:
                row.logprobs[[token for place, token in bans if place == len(row.ids)]] = -np.inf
                yield row.sample()

    def find(self, ids: list[int], vocabulary: Sequence[bytes]) -> int | None:
        """The place of the token where the phrase begins, if the last tokens hold it."""
        pieces = [vocabulary[token] for token in ids[-len(self.phrase) :]]
        offset = b"".join(pieces).lower().find(self.phrase)
        if offset < 0:
            return None
        ends = itertools.accumulate(map(len, pieces))
        return len(ids) - sum(end > offset for end in ends)


if __name__ == "__main__":
    phrase, prompt = sys.argv[1:]
    with logitd.load() as lm:
        reply = lm.complete(prompt=prompt, sampler=BanPhrase(phrase), temperature=0)
    print(f"{reply.sampler_logs}{prompt}{reply.choices[0].text}")
