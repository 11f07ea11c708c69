"""The key of a prompt's random draws, which depend only on it, a stream and a step."""

import hashlib

from logitd._arrays import Ids


def prompt_key(seed: int, prompt: Ids, repeat: int = 0) -> int:
    """64 bits that make seeds, prompts, and one prompt's repeats within a request independent."""
    label = f"{seed}/{repeat}:" if repeat else f"{seed}:"
    message = label.encode() + prompt.astype("<i4").tobytes()
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
