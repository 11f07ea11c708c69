"""Hashes of what a model computes, taken through the public API and on token ids alone."""

import hashlib

import numpy as np

import logitd

SHAPED = {
    "temperature": 0.7,
    "top_k": 200,
    "top_p": 0.9,
    "min_p": 0.01,
    "logit_bias": {"7": 2.5},
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "repetition_penalty": 1.3,
    "logprobs_mode": "processed",
}


def _hash(*replies):
    found = [
        (
            choice.token_ids,
            choice.logprobs.token_logprobs,
            [top and sorted(top.values()) for top in choice.logprobs.top_logprobs],
        )
        for reply in replies
        for choice in reply.choices
    ]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:12]


def hashes(model, length=300, new_tokens=8, **options):
    """One hash of scoring a prompt of this length, and one of sampling after it."""
    prompt = (np.random.PCG64(0).random_raw(length) % 400 + 3).tolist()
    body = {"prompt": prompt, "add_bos": False, "return_token_ids": True}
    drawn = body | {"max_tokens": new_tokens, "logprobs": 3, "ignore_eos": True}
    options = {"backend": "cpu", "threads": 2, "cache_memory": "64MB"} | options
    with logitd.load(model, **options) as lm:
        scored = _hash(lm.complete(**body, echo=True, max_tokens=0, logprobs=25))
        sampled = _hash(
            lm.complete(**drawn, temperature=0),
            lm.complete(**drawn, n=3, seed=1),
            lm.complete(**drawn, n=3, seed=2, **SHAPED),
        )
    return scored, sampled


def short_hash(model, dtype="float32", **options):
    """Of both scoring and sampling, on a prompt just longer than a block of attention."""
    return "".join(half[:6] for half in hashes(model, 70, 4, threads=1, dtype=dtype, **options))
