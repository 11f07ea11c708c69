"""`/v1/embeddings`, for a model whose checkpoint says how its hidden states are pooled."""

import base64
import math
from collections.abc import Sequence

import numpy as np

from logitd._arrays import Floats
from logitd._engine.budget.account import Account
from logitd._engine.jobs.hidden import Probe
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.heads import EmbeddingRequest
from logitd._protocol.validation import shown
from logitd._serving.heads.task import InputEncoder, ProbingTask, check_entries, listing, states_in
from logitd._serving.model import Model
from logitd._serving.task import Event

_LEAST_NORM = 1e-12


def dot(a: Floats, b: Floats) -> float:
    """Exactly rounded, so that no machine's order of summing counts."""
    return math.fsum((a.astype(np.float64) * b).tolist())


def normalised(vector: Floats) -> Floats:
    return vector / np.float32(max(math.sqrt(dot(vector, vector)), _LEAST_NORM))


class Embedder:
    def __init__(self, model: Model, encoder: InputEncoder) -> None:
        if model.heads.embedding is None or model.heads.framing is None:
            raise RequestError(
                f"{model.name} does not say how to pool its tokens, as a model that "
                "sentence-transformers saved does in modules.json. Pool its hidden_states "
                "instead: POST /v1/hidden_states, or lm.hidden_states.",
                "model",
            )
        self._model, self._encoder = model, encoder
        self._form, self.framing = model.heads.embedding, model.heads.framing
        self.width = model.layers.width * len(self._form.pools)
        for dense in filter(None, model.head_weights.steps):
            self.width = len(dense.weight)

    def probe(self, given: TextOrIds, prompt: str, param: str) -> Probe:
        model, encoder, start = self._model, self._encoder, 0
        if isinstance(given, str):
            ids = encoder.framed(self.framing, prompt, {"user": given})
            if prompt and not (self._form.includes_prompt or self.framing.messages):
                alone = encoder.wrapped(prompt)
                start = len(alone) - (alone[-1] in model.tokenizer.special_ids)
        else:
            ids = model.ids(given, param)
        ids = encoder.accepted(ids, param, self.framing.most_tokens)
        final = model.layer_numbers([-1], "model")
        return Probe(ids, final, pools=self._form.pools, start=min(start, len(ids) - 1))

    def vector(self, states: Floats, dimensions: int | None = None) -> Floats:
        vector, steps = states.ravel(), self._model.head_weights.steps
        for dense in steps:
            vector = dense(vector) if dense else normalised(vector)
        if dimensions not in (None, len(vector)):
            is_unit = bool(steps) and steps[-1] is None
            return normalised(vector[:dimensions]) if is_unit else vector[:dimensions]
        return vector


class EmbeddingTask(ProbingTask[Json]):
    def __init__(self, model: Model, request: EmbeddingRequest, account: Account) -> None:
        self._request = request
        self._encoder = encoder = InputEncoder(model, account, request.parse_special)
        self._embedder = embedder = Embedder(model, encoder)
        if (request.dimensions or 0) > embedder.width:
            message = f"`dimensions` should be at most this model's {embedder.width}."
            raise RequestError(message, "dimensions")
        prompt, prompts = embedder.framing.default_prompt, embedder.framing.prompts
        if (name := request.prompt_name) is not None:
            if name not in prompts:
                known = ", ".join(map(shown, prompts)) or "none"
                message = f"`prompt_name` is {shown(name)}, and this model's prompts are: {known}."
                raise RequestError(message, "prompt_name")
            if not all(isinstance(given, str) for given in request.input):
                raise RequestError("`prompt_name` needs texts, not token ids.", "prompt_name")
            prompt = prompts[name]
        encoder.check(request.input, "input")
        entries = len(request.input) * (request.dimensions or embedder.width)
        check_entries(model, entries, "Send `input` in several requests.")
        inputs = enumerate(request.input)
        super().__init__(model, [embedder.probe(x, prompt, f"input[{n}]") for n, x in inputs])

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        data = []
        for number, states in enumerate(states_in(events)):
            vector = self._embedder.vector(states, self._request.dimensions)
            is_listed = self._request.encoding_format == "float"
            spelled = vector.tolist() if is_listed else base64.b64encode(vector.data).decode()
            data.append({"object": "embedding", "index": number, "embedding": spelled})
        return listing(self.model, "embd", self._encoder, reused) | {"data": data}
