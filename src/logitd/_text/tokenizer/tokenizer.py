"""Text to ids and back. The ids are those of the checkpoint's tokenizer.json."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tokenizers
import xxhash

from logitd._arrays import Ids, Places
from logitd._protocol.errors import LoadError, RequestError
from logitd._text.files import read_settings
from logitd._text.tokenizer import loading, vocabulary
from logitd._text.tokenizer.length import LengthBound
from logitd._text.tokenizer.loading import listed_ids
from logitd._text.tokenizer.markers import ESCAPE
from logitd._text.tokenizer.vocabulary import Dropped

# Below this many characters, giving up the GIL and waiting to get it back costs more than the work.
_LONG_TEXT = 2048


class Encoded(NamedTuple):
    ids: Ids
    offsets: Places | None
    """The character in which each token starts. None if they were not asked for."""


def _variant(
    pipeline: tokenizers.Tokenizer,
    normalizer: list[loading.Settings],
    splitter: list[loading.Settings],
    added: list[tokenizers.AddedToken],
) -> tokenizers.Tokenizer:
    """A pipeline with other steps, which shares this one's vocabulary."""
    skeleton = {
        "normalizer": {"type": "Sequence", "normalizers": normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitter},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    variant = tokenizers.Tokenizer.from_str(json.dumps(skeleton))
    variant.model = pipeline.model
    variant.add_tokens(added)
    variant.encode_special_tokens = pipeline.encode_special_tokens
    return variant


def _added_tokens(pipeline: tokenizers.Tokenizer) -> list[tokenizers.AddedToken]:
    return [token for _, token in sorted(pipeline.get_added_tokens_decoder().items())]


def _without_dummy_prefix(pipeline: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A pipeline that puts no space before a text."""
    normalizer, splitter, _ = loading.steps(pipeline)
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    plain_normalizer = [step for step in normalizer if step["type"] != "Prepend"]
    plain_splitter = [{key: off.get(key, value) for key, value in s.items()} for s in splitter]
    if (plain_normalizer, plain_splitter) == (normalizer, splitter):
        return pipeline
    return _variant(pipeline, plain_normalizer, plain_splitter, _added_tokens(pipeline))


def _unescaping(pipeline: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A pipeline that finds added tokens in the text as it is given, and then removes `ESCAPE`."""
    normalizer, splitter, _ = loading.steps(pipeline)
    removal = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
    added = [
        tokenizers.AddedToken(
            token.content,
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            special=token.special,
            normalized=token.normalized and token.content.isspace(),
        )
        for token in _added_tokens(pipeline)
    ]
    return _variant(pipeline, [removal, *normalizer], splitter, added)


def _encodings(
    pipeline: tokenizers.Tokenizer, texts: Sequence[str], spans: bool
) -> list[tokenizers.Encoding]:
    try:
        if len(texts) == 1 and len(texts[0]) < _LONG_TEXT:
            return [pipeline.encode(texts[0], add_special_tokens=False)]
        # Only the batch methods release the GIL.
        encode = pipeline.encode_batch if spans else pipeline.encode_batch_fast
        return encode(texts, add_special_tokens=False)
    except (TypeError, UnicodeEncodeError):
        raise lone_surrogate() from None


def lone_surrogate() -> RequestError:
    return RequestError(
        "The text holds a lone surrogate (half of a UTF-16 pair), which is not a character."
    )


def _encode(pipeline: tokenizers.Tokenizer, text: str) -> list[int]:
    ids: list[int] = _encodings(pipeline, [text], spans=False)[0].ids
    return ids


def _around(encoding: tokenizers.Encoding) -> list[list[int]]:
    """The special tokens before each of an encoding's texts, and after the last."""
    runs: list[list[int]] = [[], [], []]
    place = 0
    for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text is None:
            runs[place].append(token)
        else:
            place = text + 1
    return runs


def stated_ends(folder: Path) -> list[int]:
    """The end-of-sequence tokens in a checkpoint's config and generation config."""
    config = read_settings(folder / "config.json")
    generation = read_settings(folder / "generation_config.json")
    places = config, config.get("text_config") or {}, generation
    return [token for place in places for token in listed_ids(place.get("eos_token_id"))]


class Tokenizer:
    """Encodes and decodes text. Safe to share between threads."""

    def __init__(
        self, folder: Path | None, loaded: loading.LoadedTokenizer, ends: Sequence[int]
    ) -> None:
        self.folder = folder
        """None if it came from a GGUF file."""
        self._pipeline, self.named_tokens = loaded
        self.token_bytes = vocabulary.token_bytes(self._pipeline)
        """Each id's bytes. A special token has its text, and an id with no text has none."""
        self.size = len(self.token_bytes)
        self._steps = loading.steps(self._pipeline)
        self._lacking = vocabulary.lacking_bytes(self.token_bytes)

        named = {name: self.token_id(text) for name, text in self.named_tokens.items()}
        ends = [*listed_ids(named.get("eos_token")), *ends]
        self.eos_ids = tuple(dict.fromkeys(token for token in ends if token < self.size))
        """The tokenizer's own first, then those of the config and the generation config."""
        added = self._pipeline.get_added_tokens_decoder()
        self.special_ids = frozenset[int](t for t, entry in added.items() if entry.special)
        self.added_ids: dict[str, int] = {entry.content: t for t, entry in added.items()}
        """The tokens that are found by their spelling, before any text is split."""

        # What the post-processor appends, such as end-of-sequence, would end the prompt.
        probe = self._pipeline.encode("a")
        lead = probe.sequence_ids.index(0) if 0 in probe.sequence_ids else 0
        self._opening: list[int] = probe.ids[:lead]
        self.bos_id = self._opening[0] if self._opening else named.get("bos_token")
        self._wrappings = {1: _around(probe), 2: _around(self._pipeline.encode("a", "a"))}
        # Its other job is to trim offsets, which would skip a token's leading space.
        self._pipeline.post_processor = None
        self._unescaping = cache(_unescaping)

    @classmethod
    def load(
        cls, folder: Path | str, *, trust_remote_code: bool = False, ends: Sequence[int] = ()
    ) -> Self:
        """Loads a folder's tokenizer. `ends` are further end-of-sequence tokens of its model."""
        folder = Path(folder)
        if not folder.is_dir():
            raise LoadError(f"Cannot load a tokenizer from {folder}: it is not a folder.")
        config = read_settings(folder / "config.json")
        loaded = loading.load(folder, config, trust_remote_code)
        tokenizer = cls(folder, loaded, [*stated_ends(folder), *ends])
        stated = read_settings(folder / "tokenizer_config.json").get("add_bos_token")
        if isinstance(stated, bool) and stated != tokenizer.adds_bos:
            logging.getLogger("logitd").warning(
                "tokenizer_config.json says add_bos_token: %s, and the tokenizer itself does "
                "otherwise. Prompts follow the tokenizer, unless a request sets add_bos.",
                json.dumps(stated),
            )
        return tokenizer

    @property
    def adds_bos(self) -> bool:
        return bool(self._opening)

    @property
    def start_ids(self) -> list[int]:
        """What `add_bos=True` puts first: BOS, or end-of-sequence where there is none."""
        return self._opening or listed_ids(self.bos_id) or list(self.eos_ids[:1])

    def encode(self, text: str, add_bos: bool | None = None) -> Ids:
        """Encodes a prompt. With None, it gets BOS if the tokenizer adds one.

        A text that starts with BOS never gets another.
        """
        ids = self._ids(self._pipeline, text)
        wanted = self.adds_bos if add_bos is None else add_bos
        return self.with_bos(ids) if wanted else ids

    def with_bos(self, ids: Ids) -> Ids:
        """Puts `start_ids` before the ids, unless they start so already."""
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
        return self._ids(self._fragment_pipeline, text)

    def encode_after_marker(self, text: str) -> Ids:
        """The ids of a text that follows a special token, where some tokenizers put a space."""
        added = _added_tokens(self._pipeline)
        for marker in (each for each in added if each.special and not each.rstrip):
            return self._ids(self._pipeline, marker.content + text)[1:]
        return self.encode_fragment(text)

    def wrapped(self, texts: Sequence[Ids]) -> Ids:
        """One text's ids, or a pair's, with all the special tokens that the tokenizer adds."""
        first, *others = (np.array(run, np.int32) for run in self._wrappings[len(texts)])
        return np.concatenate([first, *chain.from_iterable(zip(texts, others, strict=False))])

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.token_bytes))

    def encode_with_spans(self, text: str) -> tuple[Ids, list[tuple[int, int]]]:
        """`encode(text, add_bos=False)`, and the characters where each token starts and ends."""
        if ESCAPE in text:
            return self._unescaped(self._pipeline, text)
        (encoding,) = _encodings(self._pipeline, [text], spans=True)
        return np.array(encoding.ids, np.int32), encoding.offsets

    def _ids(self, pipeline: tokenizers.Tokenizer, text: str) -> Ids:
        if ESCAPE in text:
            return self._unescaped(pipeline, text)[0]
        return np.array(_encode(pipeline, text), np.int32)

    def _unescaped(
        self, pipeline: tokenizers.Tokenizer, text: str
    ) -> tuple[Ids, list[tuple[int, int]]]:
        (encoding,) = _encodings(self._unescaping(pipeline), [text], spans=True)
        added, ids, spans = set(self.added_ids.values()), [], []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            pieces = [token]
            # Some vocabularies can merge a marker's characters into the marker itself.
            if token in added and ESCAPE in text[start:end]:
                characters = text[start:end].replace(ESCAPE, "")
                pieces = [t for each in characters for t in _encode(self._fragment_pipeline, each)]
            ids += pieces
            spans += [(start, end)] * len(pieces)
        return np.array(ids, np.int32), spans

    def encode_many(self, texts: Sequence[str], offsets: bool) -> list[Encoded]:
        """Encodes texts without BOS. Only a lone text may have escaped markers."""
        if len(texts) == 1 and ESCAPE in texts[0]:
            ids, spans = self.encode_with_spans(texts[0])
            starts = np.array([start for start, _ in spans], np.int64)
            return [Encoded(ids, starts if offsets else None)]
        encodings = _encodings(self._pipeline, texts, offsets)
        return [
            Encoded(np.array(each.ids, np.int32), self._offsets(text, each) if offsets else None)
            for text, each in zip(texts, encodings, strict=True)
        ]

    def _offsets(self, text: str, encoding: tokenizers.Encoding) -> Places:
        # The library does not count the bytes that it drops, so the tokens after one start early.
        if self._steps.byte_level and self.dropped(text).size:
            pieces = [self.token_bytes[token] for token in encoding.ids]
            if (offsets := vocabulary.offsets_around(self._lacking, text, pieces)) is not None:
                return offsets
        return np.array([start for start, _ in encoding.offsets], np.int64)

    def fewest_tokens(self, texts: Sequence[str]) -> int:
        """A lower bound on the texts' tokens in all, which costs far less than encoding."""
        return self._length_bound([text.replace(ESCAPE, "") for text in texts])

    def dropped(self, text: str) -> Dropped:
        """What the vocabulary cannot spell. Ordinary text costs one pass over its bytes."""

        def lacking(part: str) -> int:
            data = part.encode(errors="ignore")
            return len(data) - len(data.translate(None, self._lacking))

        if not self._lacking or not (size := lacking(text)):
            return Dropped()
        counts = Counter(text)
        characters = "".join(filter(lacking, counts))
        if not self._steps.byte_level:  # A character may have a token though its bytes have none.
            characters = "".join(filter(self._is_unknown, characters))
            size = sum(len(character.encode()) * counts[character] for character in characters)
        return Dropped(characters, size)

    def _is_unknown(self, character: str) -> bool:
        ids = _encode(self._fragment_pipeline, character)
        unknown = getattr(self._pipeline.model, "unk_token", self.named_tokens.get("unk_token"))
        if not ids:
            return character != " "  # Some tokenizers mark words instead.
        return unknown is not None and self.token_id(unknown) in ids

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

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides ids, bytes and the end of a sequence, and nothing else."""
        pipeline, path = self._pipeline, self.folder and self.folder / "tokenizer.json"
        added = sorted(
            (token, t.content, t.special, t.lstrip, t.rstrip, t.single_word, t.normalized)
            for token, t in pipeline.get_added_tokens_decoder().items()
        )
        facts = [added, pipeline.encode_special_tokens, self.named_tokens]
        settings = json.dumps([*facts, self.eos_ids, self.start_ids], sort_keys=True)
        digest = xxhash.xxh3_128(settings.encode())
        digest.update(path.read_bytes() if path and path.is_file() else self.to_json().encode())
        return digest.hexdigest()

    def to_json(self) -> str:
        """A tokenizer.json with the same ids, which adds no BOS."""
        saved: str = self._pipeline.to_str()
        return saved

    @cached_property
    def _fragment_pipeline(self) -> tokenizers.Tokenizer:
        return _without_dummy_prefix(self._pipeline)

    @cached_property
    def _length_bound(self) -> LengthBound:
        return LengthBound(self._pipeline, self.token_bytes, self._lacking)
