"""The order to run lines in, so that those that start alike run while their start is cached."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import xxhash

# A shared start shorter than this saves too little to be worth running a line out of turn.
_BLOCK = 32
_OPENING_BLOCK = 128


def opening_of(*texts: str) -> bytes:
    """Stands for what precedes a text, such as its context or its messages, as a prompt does.

    Two start alike only if they share much, since rows that run out of turn hold the results of
    others in memory. A short one is empty.
    """
    ends = enumerate(accumulate(map(len, texts)), 1)
    if (count := next((n for n, end in ends if end >= _OPENING_BLOCK), None)) is None:
        return b""
    texts = "".join(texts[:count]), *texts[count:]
    blocks = (t[n : n + _OPENING_BLOCK] for t in texts for n in range(0, len(t), _OPENING_BLOCK))
    return "".join(xxhash.xxh3_128_hexdigest(b.encode(errors="replace")) for b in blocks).encode()


def clusters(prompts: Sequence[bytes], largest: int) -> Iterator[list[int]]:
    """Group the prompts' indices by how they start, splitting groups larger than `largest`.

    This walks a trie depth first, and takes a node's children in order of their first prompt.
    So prompts that share nothing stay in their order, and results can be written as they come.
    """
    stack = [(list(range(len(prompts))), 0)] if prompts else []
    while stack:
        members, depth = stack.pop()
        if len(members) <= largest:
            yield members
            continue
        children: dict[bytes | int, list[int]] = {}
        for index in members:
            # A prompt that has ended has nothing more to share, so it stands alone.
            block = prompts[index][depth : depth + _BLOCK] or index
            children.setdefault(block, []).append(index)
        stack.extend((child, depth + _BLOCK) for child in reversed(children.values()))


def run_order(prompts: Sequence[bytes]) -> list[int]:
    return [index for (index,) in clusters(prompts, 1)]
