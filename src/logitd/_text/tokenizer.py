"""Text to ids and back. The ids are those of transformers' AutoTokenizer."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
import xxhash

from logitd._arrays import Ids
from logitd._protocol.errors import LoadError, RequestError
from logitd._text import loading, vocabulary
from logitd._text.files import read_settings

# Below this many characters, giving up the GIL and waiting to get it back costs more than the work.
_LONG_TEXT = 2048
_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt")


def _listed_ids(value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [token for token in values if isinstance(token, int)]


def _without_dummy_prefix(pipeline: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A pipeline that shares this one's vocabulary, and puts no space before a text."""
    normalizer, splitter = loading.steps(pipeline.normalizer), loading.steps(pipeline.pre_tokenizer)
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    plain_normalizer = [step for step in normalizer if step["type"] != "Prepend"]
    plain_splitter = [{key: off.get(key, value) for key, value in s.items()} for s in splitter]
    if (plain_normalizer, plain_splitter) == (normalizer, splitter):
        return pipeline
    skeleton = {
        "normalizer": {"type": "Sequence", "normalizers": plain_normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": plain_splitter},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    plain = tokenizers.Tokenizer.from_str(json.dumps(skeleton))
    plain.model = pipeline.model
    plain.add_tokens([token for _, token in sorted(pipeline.get_added_tokens_decoder().items())])
    plain.encode_special_tokens = pipeline.encode_special_tokens
    return plain


def _encode(pipeline: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        if len(text) < _LONG_TEXT:
            encoding = pipeline.encode(text, add_special_tokens=False)
        else:  # Only the batch methods release the GIL.
            encoding = pipeline.encode_batch_fast([text], add_special_tokens=False)[0]
    except (TypeError, UnicodeEncodeError):
        raise RequestError(
            "The text holds a lone surrogate (half of a UTF-16 pair), which is not a character."
        ) from None
    ids: list[int] = encoding.ids
    return ids


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path, loaded: loading.Loaded, config: dict[str, Any]) -> None:
        self.folder = folder
        self._pipeline, self.named_tokens = loaded
        self.token_bytes = vocabulary.token_bytes(self._pipeline)
        """Each id's bytes. A special token has its text, and an id with no text has none."""
        self.size = len(self.token_bytes)

        named = {name: self.token_id(text) for name, text in self.named_tokens.items()}
        ends = [
            named.get("eos_token"),
            config.get("eos_token_id"),
            (config.get("text_config") or {}).get("eos_token_id"),
            read_settings(folder / "generation_config.json").get("eos_token_id"),
        ]
        self.eos_ids = tuple(
            dict.fromkeys(t for value in ends for t in _listed_ids(value) if 0 <= t < self.size)
        )
        """The tokenizer's own first, then those of the config and the generation config."""
        added = self._pipeline.get_added_tokens_decoder()
        self.special_ids = frozenset[int](t for t, entry in added.items() if entry.special)

        # What the post-processor appends, such as end-of-sequence, would end the prompt.
        probe = self._pipeline.encode("a")
        lead = probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        self._opening: list[int] = probe.ids[:lead]
        self.bos_id = self._opening[0] if self._opening else named.get("bos_token")
        # Its other job is to trim offsets, which would skip a token's leading space.
        self._pipeline.post_processor = None

    @classmethod
    def load(cls, folder: Path | str, *, trust_remote_code: bool = False) -> Self:
        folder = Path(folder)
        if not folder.is_dir():
            raise LoadError(f"Cannot load a tokenizer from {folder}: it is not a folder.")
        config = read_settings(folder / "config.json")
        return cls(folder, loading.load(folder, config, trust_remote_code), config)

    @property
    def adds_bos(self) -> bool:
        return bool(self._opening)

    @property
    def start_ids(self) -> list[int]:
        """What `add_bos=True` puts first: BOS, or end-of-sequence where there is none."""
        return self._opening or _listed_ids(self.bos_id) or list(self.eos_ids[:1])

    def encode(self, text: str, add_bos: bool | None = None) -> Ids:
        """The ids of a prompt. With None, it gets BOS if the tokenizer adds one or it is empty.

        A text that starts with BOS never gets another.
        """
        ids = np.array(_encode(self._pipeline, text), np.int32)
        wanted = self.adds_bos or not len(ids) if add_bos is None else add_bos
        return self.with_bos(ids) if wanted else ids

    def with_bos(self, ids: Ids) -> Ids:
        """The ids after `start_ids`, unless they start so already."""
        start = self.start_ids
        if not start:
            raise RequestError(
                "This model has no token that starts or ends a text. Name one in `prefix_token`."
            )
        if ids[: len(start)].tolist() == start:
            return ids
        return np.concatenate([np.array(start, np.int32), ids])

    def encode_fragment(self, text: str) -> Ids:
        """The ids of a text that continues another: no BOS, and no space put before it."""
        return np.array(_encode(self._fragment_pipeline, text), np.int32)

    def starts(self, text: str) -> list[int]:
        """The character at which each token of `encode(text, add_bos=False)` starts."""
        encoding = self._pipeline.encode_batch([text], add_special_tokens=False)[0]
        return [start for start, _ in encoding.offsets]

    def fewest_tokens(self, text: str) -> int:
        """A lower bound on `len(encode(text))` that costs far less than encoding."""
        return self._length_bound(text) if len(text) >= _LONG_TEXT else 0

    def decode(self, ids: Ids | list[int] | tuple[int, ...]) -> str:
        """The text that `encode` would have been given. Broken UTF-8 becomes U+FFFD."""
        text: str = self._pipeline.decode([int(t) for t in ids], skip_special_tokens=False)
        return text

    def token_id(self, text: str) -> int | None:
        """The id of the vocabulary entry with this exact name, such as `<think>`."""
        token: int | None = self._pipeline.token_to_id(text)
        return token

    def single_token(self, text: str) -> int | None:
        """The one token that has this text, or else this name in the vocabulary."""
        if len(text) >= _LONG_TEXT:
            return None
        ids = _encode(self._fragment_pipeline, text)
        if len(ids) == 1 and self.token_bytes[ids[0]] == text.encode():
            return ids[0]
        return self.token_id(text)

    def to_json(self) -> str:
        """The whole pipeline, in the format of tokenizer.json."""
        serialised: str = self._pipeline.to_str()
        return serialised

    @cached_property
    def digest(self) -> str:
        """Changes whenever ids, bytes or the end of a sequence may."""
        around = (self._pipeline.normalizer, self._pipeline.pre_tokenizer)
        facts = [[loading.steps(part) for part in around], self.eos_ids, self.start_ids]
        digest = xxhash.xxh3_128(json.dumps(facts).encode())
        for path in sorted(path for pattern in _FILES for path in self.folder.glob(pattern)):
            if path.is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()

    @cached_property
    def _fragment_pipeline(self) -> tokenizers.Tokenizer:
        return _without_dummy_prefix(self._pipeline)

    @cached_property
    def _length_bound(self) -> vocabulary.LengthBound:
        return vocabulary.LengthBound(self._pipeline, self.token_bytes)
