"""The target by brute force over all token paths, from transformers and the `regex` package."""

import functools
import json
import math
from collections import defaultdict

import regex
from tokenizers import Tokenizer, decoders, models

from tests.support.reference import reference_logprobs

# "ab" can be spelled in two ways, and "aba" in four.
TOKENS = ["<s>", "c", "</s>", "a", "b", "ab", "ba", "aba", "0", "1", "10", ".", "b."]
MERGES = [("a", "b"), ("b", "a"), ("ab", "a"), ("1", "0"), ("b", ".")]
ID = {token: number for number, token in enumerate(TOKENS)}
BOS, EOS = ID["<s>"], ID["</s>"]
PROMPT = [0, 1, 3]
CHAT_TEMPLATE = "<s>{% for message in messages %}{{ message.content }}{% endfor %}"
INSIDE_A_WORD = regex.compile(r"(?V1)[[\p{L}\p{M}\p{N}\N{REPLACEMENT CHARACTER}]--\p{Han}]{2}")


def write_tokenizer(folder, ids=ID, merges=MERGES):
    tokenizer = Tokenizer(models.BPE(ids, merges))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def row_after(model, path):
    return reference_logprobs(model, [*PROMPT, *path])[-1].tolist()


def paths(model, *, max_tokens, regex=None, stop=(), stop_token_ids=(), tokens=TOKENS, **weights):
    """Each valid output's tokens, text and probability. It takes a request's own fields.

    `regex` is matched against bytes, so a class in it must be ASCII.
    """
    table = [token.encode(errors="surrogateescape") for token in tokens]
    pattern = regex and regex.encode()

    def grow(path, text, logprob):
        for token, own in enumerate(row_after(model, path)):
            longer, total = (*path, token), logprob + own + _weight(path, token, **weights)
            spelled = text if token == EOS else text + table[token]
            if pattern and token not in (BOS, *stop_token_ids):
                spelled = _cut(pattern, spelled, len(text))
            if total == -math.inf or not _may_start(pattern, spelled):
                continue
            hits = [
                (at + len(s), at) for s in map(str.encode, stop) if (at := spelled.find(s)) >= 0
            ]
            if token in stop_token_ids or token == EOS:
                spelled = text
            elif hits:
                spelled = spelled[: min(hits)[1]]
            elif len(longer) < max_tokens and not _is_exhausted(pattern, spelled):
                yield from grow(longer, spelled, total)
                continue
            if _is_whole(pattern, spelled):
                yield longer, spelled.decode(), math.exp(total)

    return list(grow((), b"", 0.0))


def texts(model, **request):
    """Each text's probability, best first."""
    summed = defaultdict(float)
    for _, text, probability in paths(model, **request):
        summed[text] += probability
    return dict(sorted(summed.items(), key=lambda item: -item[1]))


def total_variation(counts, probabilities):
    drawn, total = sum(counts.values()), sum(probabilities.values())
    both = {*counts, *probabilities}
    return sum(abs(counts.get(t, 0) / drawn - probabilities.get(t, 0) / total) for t in both) / 2


def _weight(path, token, logit_bias=None, transitions=None, frequency_penalty=0):
    weight = (logit_bias or {}).get(str(token), 0) - frequency_penalty * path.count(token)
    if transitions:
        state = {t: name for name, ids in transitions["states"].items() for t in ids}
        before = state.get(path[-1], "other") if path else "start"
        step = transitions["weights"].get(before, {}).get(state.get(token, "other"), 0)
        weight += -math.inf if step is None else step
    return weight


def _may_start(pattern, text):
    return pattern is None or regex.fullmatch(pattern, text, partial=True) is not None


def _is_whole(pattern, text):
    return pattern is None or regex.fullmatch(pattern, text) is not None


@functools.cache
def _is_exhausted(pattern, text):
    if pattern is None or not _is_whole(pattern, text):
        return False
    return not any(_may_start(pattern, text + bytes([byte])) for byte in range(256))


def _cut(pattern, text, start):
    """Where the pattern ends after `start`, unless that is inside a word."""
    for end in range(start + 1, len(text)):
        if _is_exhausted(pattern, text[:end]):
            around = text[:end].decode()[-1] + text[end:].decode(errors="replace")[0]
            return text if INSIDE_A_WORD.fullmatch(around) else text[:end]
    return text
