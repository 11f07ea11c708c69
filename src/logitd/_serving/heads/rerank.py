"""`/v1/rerank`. A document's score depends on the query and on no other document."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from logitd._arrays import Ids
from logitd._engine.budget.account import Account
from logitd._engine.job import Job
from logitd._engine.jobs.group import prefix_order
from logitd._engine.jobs.hidden import Probe
from logitd._engine.jobs.score import ScoreJob
from logitd._interface.service import Json
from logitd._models.heads.sentence import Framing
from logitd._protocol.errors import RequestError
from logitd._protocol.heads import RerankRequest
from logitd._scoring.shares import shares, sigmoid
from logitd._serving.heads.embeddings import Embedder, dot, normalised
from logitd._serving.heads.task import (
    InputEncoder,
    last_state,
    listing,
    probe_jobs,
    states_in,
    written,
)
from logitd._serving.model import Model
from logitd._serving.task import Emit, Event, Task, finite, is_brief, scores_by_number
from logitd._text.tokenizer.continuation import TokenisedContext

_PLACEHOLDER = re.compile(r"\{(instruction|query|document)\}")
_WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
# A change to these words would move every score by likelihood.
_WRITE_A_QUESTION = "Write a question that this passage answers."
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class RerankTask(Task[Json], ABC):
    method: str

    def __init__(self, model: Model, request: RerankRequest, account: Account) -> None:
        self.model, self._request = model, request
        self._encoder = encoder = InputEncoder(model, account, request.parse_special)
        model.refuse_huge([request.query], "query")
        model.refuse_huge([request.instruction or ""], "instruction")
        if len(asked := encoder.plain(request.query)) > model.max_context:
            raise model.too_long(f"`query` has {len(asked)} tokens", "query")
        model.limits.check_prompt_count(len(request.documents), "documents")
        documents = [self._cut(text, account) for text in request.documents]
        encoder.check(documents, "documents")
        self._prepare({f"documents[{number}]": text for number, text in enumerate(documents)})
        self.brief = is_brief(encoder.tokens, len(documents))

    def _cut(self, text: str, account: Account) -> str:
        if (most := self._request.max_tokens_per_doc) is None or len(text.encode()) <= most:
            return text
        # No token has more characters than this, so the rest need not be tokenised.
        text = text[: (min(most, self.model.max_context) + 1) * self.model.tokenizer.longest_token]
        with account.borrowing(self.model.tokenising_size([text])):
            _, spans = self.model.tokenizer.encode_with_spans(text)
        account.pace()
        return text[: max(spans[most][0], 1)] if len(spans) > most else text

    @abstractmethod
    def _prepare(self, documents: dict[str, str]) -> None:
        """Tokenises the documents, which are given by the names of their fields."""

    @abstractmethod
    def _scores(self, events: Sequence[Event]) -> list[tuple[float, Json]]:
        """What each document is sorted by, and its fields."""

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        request, scores = self._request, self._scores(events)
        order = sorted(range(len(scores)), key=lambda number: -scores[number][0])
        results = [
            {"index": number} | scores[number][1] for number in order[: request.top_n or None]
        ]
        for result in results if request.return_documents else ():
            result["document"] = {"text": request.documents[result["index"]]}
        reply = listing(self.model, "rerank", self._encoder, reused)
        return reply | {"method": self.method, "results": results}


class _ByProbes(RerankTask, ABC):
    _probes: list[Probe]

    def jobs(self, emit: Emit) -> Iterator[Job]:
        return probe_jobs(self.model, self._probes, emit)


class _ByPairs(_ByProbes):
    """A reranker reads the query and a document together."""

    def _prepare(self, documents: dict[str, str]) -> None:
        model, heads = self.model, self.model.heads
        self.method = "answers" if heads.answers else "classifier"
        if not heads.answers and heads.classes and len(heads.classes.labels) > 2:
            message = f"{model.name} has {len(heads.classes.labels)} classes, and no one score."
            raise RequestError(message, "model")
        answers = model.token_ids(heads.answers) if heads.answers else None
        self._framing, self._probes = self._own_framing(), []
        most = heads.framing and heads.framing.most_tokens
        for param, text in documents.items():
            ids = self._encoder.accepted(self._pair(text), param, most)
            if answers is None:
                self._probes.append(last_state(model, ids, heads.classes and heads.classes.padding))
            else:
                self._probes.append(Probe(ids, logits_of=answers))

    def _own_framing(self) -> Framing | None:
        """None for the model's published prompt. A template counts if it shows both texts."""
        saved, prompt = self.model.heads.framing, self.model.heads.pair_prompt
        if (saved.messages if saved else not prompt) and self.model.template.sources:
            framing, pair = saved or Framing("flat"), {"query": "LOGITD_Q", "document": "LOGITD_D"}
            with suppress(RequestError):
                text = written(self.model, framing, framing.default_prompt, pair)
                if all(each in text for each in pair.values()):
                    return framing
        return None if prompt else (saved or Framing())._replace(messages=None)

    def _pair(self, document: str) -> Ids:
        encoder, instruction = self._encoder, self._request.instruction
        texts = {"query": self._request.query, "document": document}
        if framing := self._framing:
            prompt = framing.default_prompt if instruction is None else encoder.as_text(instruction)
            return encoder.framed(framing, prompt, texts)
        prompt = str(self.model.heads.pair_prompt)
        if instruction is not None and "{instruction}" not in prompt:
            raise RequestError("This model's prompt has no place for `instruction`.", "instruction")
        texts["instruction"] = _WEB_SEARCH if instruction is None else instruction
        return encoder.plain(_PLACEHOLDER.sub(lambda name: encoder.as_text(texts[name[1]]), prompt))

    def _scores(self, events: Sequence[Event]) -> list[tuple[float, Json]]:
        heads, head, scores = self.model.heads, self.model.head_weights.linear, []
        for states in states_in(events):
            logits = (
                states.ravel() if heads.answers or not head else head(states.ravel())
            ).tolist()
            # Of two classes the second is the relevant one, unless they are named as answers.
            if not heads.answers and heads.classes and heads.classes.labels[0] != "yes":
                logits.reverse()
            logit = logits[0] - sum(logits[1:])
            scores.append((logit, {"relevance_score": sigmoid(logit), "logit": logit}))
        return scores


class _ByCosine(_ByProbes):
    method = "cosine"

    def _prepare(self, documents: dict[str, str]) -> None:
        self._embedder = embedder = Embedder(self.model, self._encoder)
        prompts, usual = embedder.framing.prompts, embedder.framing.default_prompt
        asking, instruction = prompts.get("query", usual), self._request.instruction
        asking = asking if instruction is None else self._encoder.as_text(instruction)
        showing = next((prompts[name] for name in _DOCUMENT_PROMPTS if prompts.get(name)), usual)
        self._probes = [embedder.probe(self._request.query, asking, "query")]
        self._probes += [embedder.probe(text, showing, param) for param, text in documents.items()]

    def _scores(self, events: Sequence[Event]) -> list[tuple[float, Json]]:
        query, *documents = (normalised(self._embedder.vector(s)) for s in states_in(events))
        cosines = (dot(query, each) for each in documents)
        return [(cosine, {"relevance_score": cosine}) for cosine in cosines]


class _ByLikelihood(RerankTask):
    """How likely a language model finds the query, as a question about the document."""

    method = "likelihood"

    def _prepare(self, documents: dict[str, str]) -> None:
        model, encoder, request = self.model, self._encoder, self._request
        model.check_predicts_tokens()
        asking = _WRITE_A_QUESTION if request.instruction is None else request.instruction
        ending = f"\n{encoder.as_text(asking)}\nQuestion:"
        context = TokenisedContext(model.tokenizer, ending, encoder.plain(ending))
        self._query = context.continuation(f" {encoder.as_text(request.query)}")
        self._paths = []
        for param, text in documents.items():
            before = model.prefixed(
                encoder.plain(f"Passage: {encoder.as_text(text)}{ending}"), None
            )
            self._paths.append(encoder.accepted(np.concatenate([before, self._query]), param))

    def jobs(self, emit: Emit) -> Iterator[Job]:
        for number in prefix_order(self._paths):
            path = self._paths[number]
            yield ScoreJob(path, len(path) - len(self._query), 0, partial(emit, number))

    def _scores(self, events: Sequence[Event]) -> list[tuple[float, Json]]:
        found = scores_by_number(events)
        totals = (math.fsum(finite(found[number].logprobs)) for number in range(len(found)))
        return [
            (total, {"relevance_score": shares([total / len(self._query)])[1], "logprob": total})
            for total in totals
        ]


def rerank_task(model: Model, request: RerankRequest, account: Account) -> RerankTask:
    heads = model.heads
    if heads.answers or heads.classes:
        return _ByPairs(model, request, account)
    return (_ByCosine if heads.embedding else _ByLikelihood)(model, request, account)
