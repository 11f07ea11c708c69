"""Turns the harness's generation arguments into the fields of a completion request."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from logitd._interface.service import Json
from logitd._protocol.errors import RequestError

# transformers' `generate` fills these in from generation_config.json, so `--model hf` obeys them.
_UNSUPPORTED = ("bad_words_ids", "min_new_tokens", "no_repeat_ngram_size")
_INHERITED = (
    *("length_penalty", "min_p", "num_beams", "repetition_penalty", "suppress_tokens"),
    *("top_k", "top_p", *_UNSUPPORTED),
)
_TRANSFORMERS_TOP_K = 50


class SamplingFields:
    def __init__(self, generation_config: Mapping[str, Any], seed: int | None) -> None:
        stated = {name: value for name, value in generation_config.items() if value is not None}
        self._defaults = {"top_k": _TRANSFORMERS_TOP_K}
        self._defaults |= {name: stated[name] for name in _INHERITED if name in stated}
        self.seed = _harness_seed() if seed is None else seed
        self._repeats = Counter[int]()

    def fields(self, prompt: Sequence[int], arguments: Mapping[str, Any]) -> Json:
        """Makes a request's fields. Unknown arguments pass, to be obeyed or refused by name."""
        fields: Json = self._defaults | dict(arguments)
        for name in _UNSUPPORTED:
            if fields.pop(name, None):
                raise RequestError(
                    f"The task or the model's generation config sets `{name}`, which logitd does "
                    f"not apply. To generate without it, add --gen_kwargs {name}=0.",
                    name,
                )
        if banned := fields.pop("suppress_tokens", None):
            fields["logit_bias"] = fields.get("logit_bias", {}) | {str(t): -100 for t in banned}
        seed = fields.pop("seed", self.seed)
        if fields.pop("do_sample") and fields.get("temperature"):
            if not isinstance(seed, int):
                raise RequestError(f"`seed` should be an integer, not {seed!r}.", "seed")
            # A draw depends on the seed and the prompt, so only a repeat needs another seed.
            key = hash(tuple(prompt))
            fields["seed"] = ((seed << 32) + self._repeats[key]) % 2**64
            self._repeats[key] += 1
            fields.setdefault("temperature_first", True)
        else:
            fields["temperature"] = 0
            for name in ("min_p", "top_k", "top_p"):
                fields.pop(name, None)
        if fields.get("num_beams", 1) == 1:
            fields.pop("length_penalty", None)
        return fields


def _harness_seed() -> int:
    """Derives a seed from `--seed`, without moving the generator that tasks shuffle with."""
    generator = random.Random()
    generator.setstate(random.getstate())
    return generator.getrandbits(32)
