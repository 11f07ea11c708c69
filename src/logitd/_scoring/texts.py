"""The scorer of texts. Every command, call and route that scores a text goes through it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from logitd._backends.machine import free_memory
from logitd._backends.readouts import Measures
from logitd._engine.job import Scores, Sink
from logitd._interface.service import Passage, Service
from logitd._interface.steps import Steps, result_of
from logitd._interface.texts import Document, MaskedTokens, Text
from logitd._interface.vocabulary import Vocabulary
from logitd._protocol.errors import RequestError
from logitd._scoring.scored import ScoredTexts, Unit, bounds_of
from logitd._scoring.windows import Windows
from logitd._scoring.word_ends import Pass, WordEnds

# Passages go to the engine a part at a time, since a text may have a window for every token.
_PART_BYTES = 2 << 20
_PASSAGE_OVERHEAD = 2048
# An id and a logprob, in the parts, in their sum, and in the copy without the texts' ends.
_ALTERNATIVE_BYTES = 3 * 8
_SURELY_FREE = 64 << 20
_NO_IDS, _NO_OFFSETS = np.empty(0, np.int32), np.empty(0, np.int64)
_FAILED = Document("", MaskedTokens(np.zeros(1, np.int32), ()), "", 0, [], _NO_OFFSETS)


class Scoring(NamedTuple):
    """What to find out of each token. A remote engine gives only its logprob."""

    windows: Windows
    prefix_token: str | int | None = None
    top_k: int = 0
    measures: bool = False
    """Its rank, and the entropy and the variance in its place."""
    offsets: bool = False
    words: bool = False
    """The odds that a word ends before and after it."""
    layer: int | None = None
    """That of the logit lens."""

    def by(self, unit: Unit) -> Self:
        """With all that a table of that unit needs. What words need serves every table."""
        has_offsets = unit in ("word", "token")
        return self._replace(measures=unit != "sequence", offsets=has_offsets, words=unit == "word")

    def memory(self, characters: int) -> int:
        """About the bytes that the windows of so much text take while it is scored."""
        later = max(characters - self.windows.size, 0) // self.windows.stride
        return min(later * (_PASSAGE_OVERHEAD + 4 * self.windows.size), _PART_BYTES)


def check_scoring(service: Service, scoring: Scoring) -> Document:
    """Refuse what would fail for every text. Returns an empty one, which has the prefix token."""
    k = scoring.top_k
    size = service.vocabulary.size if k or scoring.measures else 0
    if not isinstance(k, int) or isinstance(k, bool) or not 0 <= k <= size:
        raise RequestError(
            f"`top_k` should be a whole number from 0 to {size:,}, the size of the vocabulary, "
            f"not {k!r}.",
            "top_k",
        )
    service.score([], 0, layer=scoring.layer).cancel()
    (empty,) = service.encode([""], scoring.prefix_token)
    if isinstance(empty, RequestError):
        raise empty
    return empty


def score_texts(
    service: Service, texts: Sequence[Text], scoring: Scoring, *, strict: bool = False
) -> Steps[ScoredTexts]:
    """A bad text is listed among the errors, or if `strict`, refused before any is scored."""
    identity = service.identity
    documents = list(service.encode(texts, scoring.prefix_token, scoring.offsets))
    if strict:
        refuse_first(
            {n: each for n, each in enumerate(documents) if isinstance(each, RequestError)}
        )
    # Those that share a context run while it is cached.
    contexts = [d.tokens.context.tobytes() if isinstance(d, Document) else b"" for d in documents]
    order = sorted(range(len(documents)), key=contexts.__getitem__)
    vocabulary = service.vocabulary if scoring.offsets else None
    scorer = TextScorer((documents[number] for number in order), scoring, vocabulary)
    what = f"`top_k` of {scoring.top_k:,} for {scorer.tokens:,} tokens"
    check_fits(_ALTERNATIVE_BYTES * scoring.top_k * scorer.tokens, what, "top_k")
    scores = []
    for each in scorer.passes():
        scores.append((yield from score_passages(service, *each, layer=scoring.layer)))
    if service.identity != identity:
        message = "The remote engine changed its model while this text was being scored."
        raise RequestError(message, code="remote_error", status=502)
    scored = scorer.combined(scores)
    return scored if order == sorted(order) else scored.take(np.argsort(order).tolist())


def score_passages(
    service: Service,
    passages: Iterable[Passage],
    k: int,
    measures: Measures | None = None,
    sink: Sink | None = None,
    layer: int | None = None,
) -> Steps[Scores]:
    """Score any number of passages, and join their rows in order."""
    parts = []
    for part in _parts(passages):
        scores = yield from result_of(service.score(part, k, sink, measures, layer))
        parts.append(Scores.joined(scores))
        sink = sink and sink.after(len(parts[-1].logprobs))
    return Scores.joined(parts) if parts else Scores.of_nothing(k, measures)


def _parts(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    part, size = [], 0
    for passage in passages:
        part.append(passage)
        size += _PASSAGE_OVERHEAD + passage.tokens.nbytes
        if size >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


class TextScorer:
    """Says which passages of some documents to score, and puts their scores together."""

    def __init__(
        self,
        documents: Iterable[Document | RequestError],
        scoring: Scoring,
        vocabulary: Vocabulary | None,
    ) -> None:
        self._scoring, self._vocabulary = scoring, vocabulary
        given = list(documents)
        self.errors = {n: each for n, each in enumerate(given) if isinstance(each, RequestError)}
        self.documents = [each if isinstance(each, Document) else _FAILED for each in given]
        self._filled = [each for each in self.documents if each.tokens.spans]
        self.tokens = sum(each.tokens.size for each in self._filled)
        self._words = None
        if scoring.words and vocabulary is not None:
            self._words = WordEnds(vocabulary, scoring.windows, self._filled)

    def passes(self) -> list[Pass]:
        scoring = self._scoring
        if self._words is not None:
            return self._words.passes(scoring.top_k)
        passages = (each for text in self._filled for each in scoring.windows.passages(text.tokens))
        return [Pass(passages, scoring.top_k, Measures() if scoring.measures else None)]

    def combined(self, passes: Sequence[Scores]) -> ScoredTexts:
        scores, edges = (passes[0], None) if self._words is None else self._words.combined(*passes)
        documents, has_measures = self.documents, self._scoring.measures
        offsets = [each.offsets for each in documents if each.offsets is not None]
        return ScoredTexts(
            documents=documents,
            bounds=bounds_of([each.tokens.size for each in documents]),
            errors=self.errors,
            names=self._vocabulary.names if self._vocabulary else (),
            token_bytes=self._vocabulary.token_bytes if self._vocabulary else (),
            ids=np.concatenate([_NO_IDS, *(each.tokens.counted for each in self._filled)]),
            logprobs=scores.logprobs,
            top_ids=scores.top_ids,
            top_logprobs=scores.top_logprobs,
            rank=scores.rank if has_measures else None,
            entropy=scores.entropy if has_measures else None,
            variance=scores.variance if has_measures else None,
            offsets=np.concatenate([_NO_OFFSETS, *offsets]) if self._scoring.offsets else None,
            edges=edges,
        )


def refuse_first(errors: Mapping[int, RequestError], name: str = "texts") -> None:
    """`errors` are by the place of their texts in the argument of that name."""
    if errors:
        error = errors[place := min(errors)]
        raise RequestError(f"{name}[{place}]: {error.message}", name, error.code, error.status)


def check_fits(size: int, what: str, param: str) -> None:
    """Refuse a result of so many bytes before it is computed, if memory could not hold it."""
    if size > _SURELY_FREE and size > (free := free_memory()):
        raise RequestError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            "Ask for less at a time.",
            param,
            "too_many_entries",
        )
