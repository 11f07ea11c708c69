"""The tokenizer and the chat templates that a GGUF file holds."""

import logging
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from logitd._models.gguf.corrections.vocabulary import ENDINGS, corrected_vocabulary
from logitd._models.gguf.metadata import Metadata, TokenType, quoted
from logitd._models.gguf.splits import SPLITS, PreTokenizer
from logitd._protocol.errors import LoadError
from logitd._text.tokenizer.loading import LoadedTokenizer
from logitd._text.tokenizer.tokenizer import Tokenizer

_ADVICE = "Give the model's own tokenizer with --tokenizer FOLDER_OR_ID."
_SPACE = "▁"
# Each is several times what the largest real vocabulary needs.
_MOST_TOKENS = 1 << 20
_MOST_CUT_CHARACTERS = 1 << 26
_MOST_ADDED_CHARACTERS = 1 << 21
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

Merges = list[tuple[str, str]]


def _longest(texts: Iterable[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def read_templates(metadata: Metadata) -> dict[str, str]:
    key = "tokenizer.chat_template"
    names = [name.removeprefix(f"{key}.") for name in metadata.values if name.startswith(f"{key}.")]
    sources = {name: metadata.text(f"{key}.{name}") for name in names}
    return sources | ({"default": metadata.text(key)} if key in metadata else {})


class GgufVocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._keys = keys = corrected_vocabulary(metadata).below("tokenizer.ggml")
        self._architecture = metadata.get("general.architecture")
        self.tokens = keys.texts("tokens") if "tokens" in keys else []
        if len(self.tokens) > _MOST_TOKENS:
            keys.reject("tokens", f"at most {_MOST_TOKENS:,} strings")
        self._kinds = keys.get("token_type") if self.tokens else []

    def of_kind(self, *kinds: int) -> list[int]:
        found: list[int] = np.flatnonzero(np.isin(self._kinds, kinds)).tolist()
        return found

    @cached_property
    def eos_ids(self) -> list[int]:
        marked = {
            self.tokens[t]: t for t in self.of_kind(TokenType.CONTROL, TokenType.USER_DEFINED)
        }
        if "<|return|>" in marked:  # In gpt-oss, another message follows this one.
            marked.pop("<|end|>", None)
        stated = self._stated("eos", "eot", "eom").values()
        usual = (token for text, token in marked.items() if text in ENDINGS)
        return [*stated, *usual, *self._listed_ends()]

    def _listed_ends(self) -> list[int]:
        """Reads the generation config's end-of-sequence tokens, which Ollama keeps."""
        ends = self._keys.get("eos_token_ids", np.arange(0))
        is_ids = isinstance(ends, np.ndarray) and ends.dtype.kind in "iu"
        if not is_ids or not ((ends >= 0) & (ends < len(self.tokens))).all():
            self._keys.reject("eos_token_ids", f"a list of ids below {len(self.tokens):,}")
        return list(dict.fromkeys(ends.tolist()))

    def _stated(self, *roles: str) -> dict[str, int]:
        """Reads the ids of named tokens. Some files write "none" as -1, signed or not."""
        ids = {role: self._keys.count(f"{role}_token_id", -1, -1, 2**32 - 1) for role in roles}
        ids = {role: token for role, token in ids.items() if token not in (-1, 2**32 - 1)}
        for role, token in ids.items():
            if token >= len(self.tokens) > 0:
                self._keys.reject(f"{role}_token_id", f"below {len(self.tokens):,}")
        return ids

    def tokenizer(self) -> Tokenizer:
        keys = self._keys
        if not self.tokens:
            raise LoadError(f"{keys.model} holds no tokenizer. {_ADVICE}")
        model, split = keys.text("model"), keys.text("pre", "")
        for key in "normalizer.lowercase", "normalizer.strip_accents":
            if keys.flag(key, False):
                keys.refuse(key, _ADVICE)
        stated = self._stated(*_NAMED)
        if model == "llama":
            usual_ids = enumerate(("unknown", "bos", "eos")[: len(self.tokens)])
            stated = {role: token for token, role in usual_ids} | stated
            pipeline = self._sentencepiece(self._merges_by_score(), stated, prefixed=True)
        elif "gemma4" in (model, split):
            pipeline = self._sentencepiece(self._listed_merges(), stated, prefixed=False)
        elif model != "gpt2":
            keys.refuse("model", _ADVICE)
        elif not split:
            raise LoadError(f"{keys.model} names no pre-tokenizer (tokenizer.ggml.pre). {_ADVICE}")
        elif split not in SPLITS:
            keys.refuse("pre", _ADVICE)
        else:
            pipeline = self._byte_level(SPLITS[split])
        strips = model == "llama" and self._architecture == "phi3"
        pipeline.add_tokens(self._added({*stated.values(), *self.eos_ids}, strips))

        usual = SPLITS[split].adds_bos if model == "gpt2" and split in SPLITS else True
        if keys.flag("add_bos_token", usual) and "bos" in stated:
            pipeline.post_processor = processors.TemplateProcessing(
                single="bos $A", special_tokens=[("bos", stated["bos"])]
            )
        named = {_NAMED[role]: self.tokens[token] for role, token in stated.items()}
        return Tokenizer(None, LoadedTokenizer(pipeline, named), self.eos_ids)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Each text's first id. Padding that fills the embedding has none."""
        ids = dict(zip(self.tokens[::-1], range(len(self.tokens))[::-1], strict=True))
        for token in self.of_kind(TokenType.UNUSED):
            if self.tokens[token] == f"[PAD{token}]":
                ids.pop(self.tokens[token])
        ids.pop("", None)
        return ids

    def _added(self, special: set[int], strips: bool) -> list[AddedToken]:
        """Lists the added tokens. With `strips` they swallow later whitespace, as Phi-3's do."""
        special |= {*self.of_kind(TokenType.UNKNOWN, TokenType.CONTROL)}
        added = sorted({*special, *self.of_kind(TokenType.USER_DEFINED)})
        texts = [text for token in added if self._ids.get(text := self.tokens[token]) == token]
        if sum(map(len, texts)) > _MOST_ADDED_CHARACTERS:
            self._keys.reject("token_type", "ordinary for most tokens")
        return [
            AddedToken(
                text,
                special=self._ids[text] in special,
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text in texts
        ]

    def _byte_level(self, splits: PreTokenizer) -> tokenizers.Tokenizer:
        model = self._bpe(self._listed_merges(), ignore_merges=splits.whole_words)
        pipeline = tokenizers.Tokenizer(model)
        if self._keys.flag("normalizer.nfc", splits.composes):
            pipeline.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits.patterns]
        if self._keys.flag("add_space_prefix", False):
            self._keys.refuse("add_space_prefix", _ADVICE)
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
        pipeline.decoder = decoders.ByteLevel()
        return pipeline

    def _sentencepiece(
        self, merges: Merges, stated: dict[str, int], prefixed: bool
    ) -> tokenizers.Tokenizer:
        unknown = self.tokens[stated["unknown"]] if "unknown" in stated else None
        options = {"unk_token": unknown} if unknown in self._ids else {}
        model = self._bpe(merges, byte_fallback=True, fuse_unk=True, **options)
        before: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        pipeline = tokenizers.Tokenizer(model)
        # Without a scheme, a space is put after each marker too, and before another space.
        scheme = self._keys.text("metaspace.prepend_scheme", "")
        if self._keys.flag("add_space_prefix", prefixed) and scheme != "never":
            after.append(decoders.Strip(" ", left=1))
            if not scheme:
                before.insert(0, normalizers.Prepend(_SPACE))
            elif scheme in ("first", "always"):
                pipeline.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            else:
                self._keys.refuse("metaspace.prepend_scheme", _ADVICE)
        if self._keys.flag("normalizer.nfc", False):
            before.insert(0, normalizers.NFC())
        pipeline.normalizer = normalizers.Sequence(before)
        pipeline.decoder = decoders.Sequence(after)
        return pipeline

    def _bpe(self, merges: Merges, **options: Any) -> models.BPE:
        try:
            return models.BPE(self._ids, merges, **options)
        except Exception as error:  # The tokenizers library raises nothing more specific.
            raise LoadError(
                f"The merges of {self._keys.model} do not fit its vocabulary: "
                f"{quoted(str(error))}. {_ADVICE}"
            ) from error

    def _listed_merges(self) -> Merges:
        merges = self._keys.texts("merges")
        # This alone makes the library panic, and not raise.
        if _longest(merges) > _longest(self._ids) + 1:
            self._keys.reject("merges", "no longer than the tokens that they make")
        return [merge.partition(" ")[::2] for merge in merges]

    def _merges_by_score(self) -> Merges:
        """Derives merges from SentencePiece's scores, the best piece first."""
        ordinary = self.of_kind(TokenType.NORMAL)
        if sum(len(self.tokens[token]) ** 2 for token in ordinary) > _MOST_CUT_CHARACTERS:
            self._keys.reject("tokens", "short enough to be cut at each character")
        scores = self._keys.array("scores", len(self.tokens))[ordinary].astype(np.float64)
        if len(scores) > 1 and scores.min() == scores.max():
            logging.getLogger("logitd").warning(
                "%s lost its tokens' scores when it was converted, so they are ranked by id. %s",
                self._keys.model,
                _ADVICE,
            )
            scores = np.array([-float(not self.tokens[t].strip(_SPACE)) for t in ordinary])
        ranked = (self.tokens[ordinary[i]] for i in np.argsort(-scores, kind="stable").tolist())
        ids = self._ids
        return [
            (left, right)
            for piece in ranked
            if piece in ids
            for cut in range(len(piece) - 1, 0, -1)
            if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids
        ]
