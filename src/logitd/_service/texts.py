"""Scores many texts at once, each as `perplexity` would, with every measure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids, Places
from logitd._backends.base import Measures
from logitd._engine.job import Scores
from logitd._protocol.errors import RequestError
from logitd._service.base import Document, Passage, Service
from logitd._service.long_text import encode_all
from logitd._service.model import Model, local_model
from logitd._service.perplexity import Windows
from logitd._service.scored import ScoredTexts, Unit, bounds_of
from logitd._service.steps import Steps, result_of
from logitd._text.display import joined_text, text_offsets
from logitd._text.tokenizer import lone_surrogate

Text = str | list[int] | RequestError
"""An error stands for a text that its caller could not read, and keeps its place."""

# Passages go to the engine a part at a time, since a text may have a window for every token.
_PART_TOKENS = 1 << 19
_PASSAGE_OVERHEAD = 512
_ENDING_CONTEXT = 128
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
    model, errors = local_model(service), dict[int, RequestError]()
    prepared = list(_prepare(model, texts, scoring, errors))
    if strict:
        refuse_first(errors)

    documents = [each.document for each in prepared]
    paths = [document.ids for document in documents if len(document.ids) > 1]
    counts = np.array([len(document.ids) - 1 for document in documents], np.int64)
    ids = np.concatenate([np.empty(0, np.int32), *(path[1:] for path in paths)])
    edges = None
    if scoring.by in ("word", None):
        passages = (p for path in paths for p in _with_ending(scoring.windows, path))
        scores = yield from _score(service, passages, scoring.top_k, model.word_measures)
        starts = yield from _start_masses(service, [path[0] for path in paths])
        scores, edges = _without_endings(model, scores, starts, ids, counts[counts > 0])
    else:
        passages = (p for path in paths for p in scoring.windows.over(path))
        scores = yield from _score(service, passages, scoring.top_k, _NO_SETS)
    offsets = np.concatenate([_NO_OFFSETS, *(each.offsets for each in prepared)])
    return ScoredTexts(
        texts=[each.text for each in prepared],
        bounds=bounds_of(counts),
        prefix_ids=np.array([document.ids[0] for document in documents], np.int32),
        scored_bytes=np.array([document.scored_bytes for document in documents], np.int64),
        errors=errors,
        warnings={i: each.warnings for i, each in enumerate(documents) if each.warnings},
        names=model.names,
        ids=ids,
        logprobs=scores.logprobs,
        rank=scores.rank,
        entropy=scores.entropy,
        variance=scores.variance,
        top_ids=scores.top_ids,
        top_logprobs=scores.top_logprobs,
        offsets=None if scoring.by == "document" else offsets,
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


def _with_ending(windows: Windows, ids: Ids) -> Iterator[Passage]:
    """The text's windows, and the place after its last token, where any id can stand."""
    if len(ids) <= windows.size:
        yield Passage(np.concatenate([ids, ids[:1]]), 1)
        return
    # A whole window for this one place would cost as much as the text before it.
    context = min(max(windows.size - windows.stride + 1, _ENDING_CONTEXT), windows.size)
    yield from windows.over(ids)
    yield Passage(np.concatenate([ids[-context:], ids[:1]]), context)


def _score(
    service: Service, passages: Iterable[Passage], k: int, measures: Measures
) -> Steps[Scores]:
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


def _start_masses(service: Service, prefixes: list[int]) -> Steps[Floats]:
    """The log mass of a first word with no space, after each. Texts nearly always share one."""
    distinct, places = np.unique(np.array(prefixes, np.int32), return_inverse=True)
    passages = (Passage(prefix.repeat(2), 1) for prefix in distinct)
    scores = yield from _score(service, passages, 0, local_model(service).start_measures)
    masses: Floats = scores.log_masses[places, 0]
    return masses


def _without_endings(
    model: Model, scores: Scores, starts: Floats, ids: Ids, counts: Places
) -> tuple[Scores, Floats]:
    """The rows of the tokens alone, and their `edges`, from rows with one more for each text."""
    rows = np.arange(len(ids)) + np.arange(len(counts)).repeat(counts)
    first = np.cumsum(counts) - counts
    opens, closes = model.word_edges.opens_with_space[ids], model.word_edges.closes_with_space[ids]
    ends_word = scores.log_masses[:, 0]
    # The model chooses to end a word only where the whitespace opens the next token.
    chosen = np.ones(len(ends_word), np.bool_)
    chosen[rows] = opens
    chosen[rows + 1] &= ~closes
    masses = np.where(chosen, ends_word, 0)
    bare = ~opens[first]
    masses[rows[first[bare]]] = starts[bare]
    return Scores(*(column[rows] for column in scores)), np.stack(
        [masses[rows], masses[rows + 1]], 1
    )
