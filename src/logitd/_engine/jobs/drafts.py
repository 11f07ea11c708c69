"""Guesses at the next tokens, to be checked in the same batch as the last real one.

A guess only decides which distributions are computed early. Each token is still drawn from its
own distribution at its own step, so the output has the same bits whatever is guessed.
"""

from logitd._arrays import Ids

_TOKEN_BYTES = 4
_SHORTEST_MATCH = 3
_CONVINCING_MATCH = 8


def look_up(path: Ids, spare: int, misses: int, *, only_convincing: bool = False) -> list[int]:
    """Drafts tokens by prompt lookup: those that last followed the path's ending in it.

    Each recent miss asks for a longer match, so text that copies nothing soon pays nothing. A
    convincing match is worth going beyond the `spare` tokens that cost almost nothing.
    """
    shortest = _SHORTEST_MATCH + min(misses, _CONVINCING_MATCH)
    data = path.tobytes()
    after = _after_match(data, shortest)
    if after is None:
        return []
    if convincing := _after_match(data, shortest + _CONVINCING_MATCH - _SHORTEST_MATCH):
        after, spare = convincing, spare if misses else 2 * spare + 1
    elif only_convincing:
        return []
    guesses: list[int] = path[after : after + spare].tolist()
    return guesses


def _after_match(data: bytes, tokens: int) -> int | None:
    ending = data[-tokens * _TOKEN_BYTES :]
    end = len(data) - _TOKEN_BYTES
    while (at := data.rfind(ending, 0, end)) >= 0:
        if at % _TOKEN_BYTES == 0:
            return at // _TOKEN_BYTES + tokens
        end = at + len(ending) - 1
    return None
