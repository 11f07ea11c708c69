"""A draw is a function of a key, a stream and a step, so nothing about it has state."""

import hashlib

from logitd._arrays import Ids


def prompt_key(seed: int, prompt: Ids) -> int:
    """64 bits that make different seeds, and different prompts under one seed, independent."""
    message = f"{seed}:".encode() + prompt.astype("<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
