"""Which results of releases 0.1 and 0.2 would come out otherwise today."""

from collections.abc import Sequence

import orjson

from logitd._batch.replay.requests import RequestLine
from logitd._batch.replay.results import reply_in, status_of
from logitd._batch.rows.chunks import Chunk, Measured
from logitd._batch.rows.measures import LabelMeasure, ScoreMeasure
from logitd._batch.work import Work
from logitd._interface.service import Json, Route, Service
from logitd._interface.texts import Document
from logitd._protocol import requests
from logitd._protocol.errors import RequestError
from logitd._protocol.responses.request import ResponseRequest
from logitd._protocol.validation import parse
from logitd._scoring.coverage import LEAST_COVERAGE, overlap
from logitd._scoring.labels.classifier import ByPrompt, Classifier
from logitd._scoring.labels.items import Item
from logitd._scoring.texts import Scoring
from logitd._scoring.windows import Windows
from logitd._scoring.word_ends import split_spaces
from logitd._serving.local import LocalService
from logitd._serving.model import Model
from logitd._serving.responses.request import as_chat
from logitd._serving.responses.tools import Toolbox
from logitd._text.scripts import is_unspaced

_NEW_FIELDS = ("add_generation_prompt", "cache_salt", "parse_special", "raw")


def outdated_among(kept: Sequence[tuple[Work, bytes]], service: Service) -> list[int]:
    """Give the places of the works whose kept results are outdated. No model runs for it."""
    return [work.place for work, data in kept if _is_outdated(service, work, orjson.loads(data))]


def _is_outdated(service: Service, work: Work, record: Json) -> bool:
    if isinstance(work, RequestLine):
        return work.refusal is None and _of_request(service, work.route, work.body, record)
    assert isinstance(work, Chunk)
    if is_read_anew(work):
        return True
    kept, texts = Measured.decode(record), list(work.texts.values())
    # Rows of another width than the header's were padded or trimmed.
    ragged = {number for number, error in kept.errors.items() if error.code == "ragged_row"}
    if not ragged <= work.unread.keys() <= kept.errors.keys():
        return True
    try:
        match work.measure:
            case ScoreMeasure(by=None, scoring=scoring):
                return has_later_windows(scoring.windows, kept.tokens)
            case ScoreMeasure(scoring=scoring):
                return _of_scores(service, scoring, texts)
            case LabelMeasure(classifier=classifier):
                return _of_labels(service, classifier, texts, kept)
    except RequestError:
        pass
    return True


def is_read_anew(work: Work) -> bool:
    """Whether it has messages or ids, which failed or were text, or fills in another column."""
    texts = work.texts.values() if isinstance(work, Chunk) else ()
    return any(
        set(text.parts[1::2]) - {text.text} if isinstance(text, Item) else not isinstance(text, str)
        for text in texts
    )


def has_later_windows(windows: Windows, tokens: int) -> bool:
    """Whether a text has windows that lacked their BOS."""
    return bool(windows.start) and tokens > windows.size


def _of_scores(service: Service, scoring: Scoring, texts: Sequence[str]) -> bool:
    return any(
        # By word, the place after the last token is scored too.
        has_later_windows(scoring.windows, text.tokens.size + scoring.words)
        or (scoring.words and bool(split_spaces(service.vocabulary, text)))
        for text in service.encode(texts, scoring.prefix_token, scoring.offsets)
        if isinstance(text, Document)
    )


def _of_labels(service: Service, classifier: Classifier, items: list[Item], kept: Measured) -> bool:
    if not isinstance(classifier, ByPrompt):
        return True  # It has no `spread`.
    if classifier.asking.join is not None or (kept.columns["coverage"] < LEAST_COVERAGE).any():
        return True
    for item in items:
        plain = "".join(item.parts)
        if classifier.filled(service, item) != plain:
            return True
        if any(map(is_unspaced, [*plain[-1:], *(label[0] for label in item.options)])):
            return True
    return False


def _of_request(service: Service, route: Route, body: Json, result: Json) -> bool:
    has_failed = status_of(result) != 200
    if any(body.get(name) for name in ("enumerate", "particles", *_NEW_FIELDS)):
        return True
    if body.get("add_generation_prompt") is False or (has_failed and route is Route.RESPONSES):
        return True
    if not has_failed and _of_reply(route, body, reply_in(result)):
        return True
    if not isinstance(service, LocalService):
        # Other engines used to start a new turn after an assistant's message.
        messages = [] if has_failed else body.get("messages") or []
        return any(message["role"] == "assistant" for message in messages[-1:])
    try:
        return _has_another_prompt(service.named(body.get("model")), route, body)
    except RequestError:
        return not has_failed


def _of_reply(route: Route, body: Json, reply: Json) -> bool:
    if route is Route.LOGLIKELIHOOD:
        return body.get("continuations") is None or overlap(reply["choices"])
    answers = reply.get("answers", [])
    return any(map(_may_say_little, answers if isinstance(answers, list) else answers.values()))


def _may_say_little(answer: Json) -> bool:
    if answer["type"] == "choice":
        odds = answer["probabilities"]
        shares = odds.values() if isinstance(odds, dict) else [x["probability"] for x in odds]
        if answer["spread"] > max(shares) - min(shares):
            return True
    return bool(answer["type"] == "score" or answer["coverage"] < LEAST_COVERAGE)


def _has_another_prompt(model: Model, route: Route, body: Json) -> bool:
    """Whether a marker in it is now text, a message is now merged, or the prompt is the model's."""
    if route in (Route.DECISIONS, Route.SYSTEMONE):
        return bool(model.heads.decision or model.template.markers.escape(body) != body)
    if route is Route.RESPONSES:
        given = parse(ResponseRequest, body, ignore_unknown=True)
        body = as_chat(given, body, Toolbox(given.tools))
    if body.get("messages") is None:
        return False
    request = parse(requests.Conversation, body, ignore_unknown=True)
    text = model.render(request).text
    try:
        before = model.render(request.model_copy(update={"parse_special": True}), merge_roles=False)
    except RequestError:
        return True
    return before.text != text
