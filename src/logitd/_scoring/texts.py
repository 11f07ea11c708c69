"""Scores many texts at once, each as `perplexity` would, with every measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from logitd._arrays import Places
from logitd._backends.readouts import Measures
from logitd._engine.job import Scores
from logitd._interface.service import Document, Passage, Service
from logitd._interface.steps import Steps, result_of
from logitd._protocol.errors import RequestError
from logitd._scoring.scored import ScoredTexts, Unit, bounds_of
from logitd._scoring.windows import Windows
from logitd._scoring.word_ends import Pass, Tokenised, WordEnds
from logitd._serving.long_text import encode_all
from logitd._serving.model import Model, check_fits, local_model
from logitd._text.tokenizer.display import joined_text, text_offsets
from logitd._text.tokenizer.tokenizer import lone_surrogate

Text = str | list[int] | RequestError
"""An error stands for a text that its caller could not read, and keeps its place."""

# Passages go to the engine a part at a time, since a text may have a window for every token.
_PART_TOKENS = 1 << 19
_PASSAGE_OVERHEAD = 512
# An id and a logprob, in the parts, in their sum, and in the copy without the texts' ends.
_ALTERNATIVE_BYTES = 3 * 8
_NO_SETS = Measures()
_NO_OFFSETS = np.empty(0, np.int64)


class Scoring(NamedTuple):
    windows: Windows
    prefix_token: str | int | None = None
    top_k: int = 0
    by: Unit | None = None
    """The one table that will be asked for, or None for any."""


class _Prepared(NamedTuple):
    text: str
    document: Document
    offsets: Places


def check_scoring(service: Service, scoring: Scoring) -> None:
    """Refuses what would fail for every text."""
    model, k = local_model(service), scoring.top_k
    model.document_of(np.empty(0, np.int32), "", scoring.prefix_token)
    if not isinstance(k, int) or isinstance(k, bool) or not 0 <= k <= model.vocab_size:
        raise RequestError(
            f"`top_k` should be a whole number from 0 to {model.vocab_size:,}, the size of the "
            f"vocabulary, not {k!r}.",
            "top_k",
        )


def score_texts(
    service: Service, texts: Sequence[Text], scoring: Scoring, *, strict: bool = False
) -> Steps[ScoredTexts]:
    """A bad text is listed among the errors, or if `strict`, refused before any is scored."""
    check_scoring(service, scoring)
    scorer = TextScorer(local_model(service), texts, scoring)
    if strict:
        refuse_first(scorer.errors)
    what = f"`top_k` of {scoring.top_k:,} for {scorer.tokens:,} tokens"
    check_fits(_ALTERNATIVE_BYTES * scoring.top_k * scorer.tokens, what, "top_k")
    scores = []
    for each in scorer.passes():
        scores.append((yield from _score(service, each)))
    return scorer.combined(scores)


class TextScorer:
    """Tokenises texts, says which passages to score, and puts their scores together."""

    def __init__(self, model: Model, texts: Sequence[Text], scoring: Scoring) -> None:
        self._model, self._scoring = model, scoring
        self.errors: dict[int, RequestError] = {}
        self._prepared = list(_prepare(model, texts, scoring, self.errors))
        self.texts = [
            Tokenised(text, document.ids, offsets)
            for text, document, offsets in self._prepared
            if len(document.ids) > 1
        ]
        """Those that have tokens."""
        self.tokens = sum(len(text.ids) - 1 for text in self.texts)
        has_words = scoring.by in ("word", None)
        self._words = WordEnds(model, scoring.windows, self.texts) if has_words else None

    def passes(self) -> list[Pass]:
        windows, k = self._scoring.windows, self._scoring.top_k
        if self._words is not None:
            return self._words.passes(k)
        return [Pass((p for text in self.texts for p in windows.over(text.ids)), k, _NO_SETS)]

    def combined(self, passes: Sequence[Scores]) -> ScoredTexts:
        scores, edges = (passes[0], None) if self._words is None else self._words.combined(*passes)
        documents = [each.document for each in self._prepared]
        offsets = np.concatenate([_NO_OFFSETS, *(each.offsets for each in self._prepared)])
        return ScoredTexts(
            texts=[each.text for each in self._prepared],
            bounds=bounds_of([len(document.ids) - 1 for document in documents]),
            prefix_ids=np.array([document.ids[0] for document in documents], np.int32),
            scored_bytes=np.array([document.scored_bytes for document in documents], np.int64),
            errors=self.errors,
            warnings={i: each.warnings for i, each in enumerate(documents) if each.warnings},
            names=self._model.names,
            ids=np.concatenate([np.empty(0, np.int32), *(text.ids[1:] for text in self.texts)]),
            logprobs=scores.logprobs,
            rank=scores.rank,
            entropy=scores.entropy,
            variance=scores.variance,
            top_ids=scores.top_ids,
            top_logprobs=scores.top_logprobs,
            offsets=None if self._scoring.by == "document" else offsets,
            edges=edges,
        )


def refuse_first(errors: Mapping[int, RequestError], first: int = 0) -> None:
    """`errors` are by the place of their texts, counted from text number `first`."""
    if errors:
        error = errors[place := min(errors)]
        message = f"texts[{first + place}]: {error.message}"
        raise RequestError(message, "texts", error.code, error.status)


def _prepare(
    model: Model, texts: Sequence[Text], scoring: Scoring, errors: dict[int, RequestError]
) -> Iterator[_Prepared]:
    prefix = None if scoring.prefix_token is None else model.prefix_id(scoring.prefix_token)
    nothing = model.document_of(np.empty(0, np.int32), "", prefix)._replace(warnings=[])
    texts = list(map(_checked, texts))
    strings = [text for text in texts if isinstance(text, str)]
    encoded = encode_all(model.tokenizer, strings, offsets=scoring.by != "document")
    for number, text in enumerate(texts):
        try:
            if isinstance(text, RequestError):
                raise text
            if isinstance(text, str):
                own, offsets = next(encoded)
                document = model.document_of(model.embeddable(own, "text"), text, prefix)
            else:
                own = model.ids(text, "text")
                offsets = np.array(text_offsets(model.tokenizer, own), np.int64)
                document = model.document_of(own, None, prefix)
                text = joined_text(model.tokenizer, own)
        except RequestError as error:
            errors[number] = error.bare()
            yield _Prepared("", nothing, _NO_OFFSETS)
        else:
            yield _Prepared(text, document, _of_last(offsets, len(document.ids) - 1))


def _checked(text: Text) -> Text:
    """One text that the tokenizer cannot take would fail its whole batch."""
    if isinstance(text, str) and not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return lone_surrogate()
    return text


def _of_last(offsets: Places | None, count: int) -> Places:
    """A text's own BOS is not scored, and any but the first of the tokens put before it are."""
    if offsets is None:
        return _NO_OFFSETS
    if count > len(offsets):
        return np.pad(offsets, (count - len(offsets), 0))
    return offsets[len(offsets) - count :]


def _score(service: Service, scored: Pass) -> Steps[Scores]:
    passages, k, measures = scored
    scores = [Scores.of_nothing(k, measures)]
    for part in _parts(passages):
        scores.append(Scores.joined((yield from result_of(service.score(part, k, None, measures)))))
    return Scores.joined(scores)


def _parts(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    part, size = [], 0
    for passage in passages:
        part.append(passage)
        size += _PASSAGE_OVERHEAD + len(passage.tokens)
        if size >= _PART_TOKENS:
            yield part
            part, size = [], 0
    if part:
        yield part
