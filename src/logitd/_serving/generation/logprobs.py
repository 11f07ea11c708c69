"""What a reply shows of each token, and how many entries that comes to."""

import numpy as np

from logitd._backends.readouts import Measures
from logitd._protocol.errors import RequestError
from logitd._protocol.requests import ChatRequest, CompletionOrChat, CompletionRequest
from logitd._serving.model import Model


class LogprobSettings:
    """Checks a request's logprob fields, or raises `RequestError`."""

    def __init__(self, model: Model, request: CompletionOrChat) -> None:
        self._model, self._request = model, request
        self._is_chat = isinstance(request, ChatRequest)
        for name in "top_logprobs" if self._is_chat else "logprobs", "prompt_logprobs":
            if (k := getattr(request, name) or 0) > model.vocabulary.size:
                raise RequestError(
                    f"`{name}` is {k}, and the model has {model.vocabulary.size} tokens.", name
                )
        model.check_ids(request.logprob_token_ids, "logprob_token_ids")
        self.ids = np.array(request.logprob_token_ids, np.int32)
        self.echo = isinstance(request, CompletionRequest) and request.echo
        self.alternatives = request.alternatives
        self.width = 1 + (self.alternatives or 0) + len(request.measures) + len(self.ids)
        """Entries for each token."""
        k = request.prompt_logprobs
        self.prompt_alternatives = k = model.vocabulary.size if k == -1 else k
        self._prompt_width = 0 if k is None else 1 + k

        # One job serves both `echo` and `prompt_logprobs`.
        self.scores_prompts = k is not None or (self.echo and self.alternatives is not None)
        self.scoring_k = max(self.echo * (self.alternatives or 0), k or 0)
        self.scoring_measures = None if k is None else Measures()
        if self.echo and request.measuring_field:
            self.scoring_measures = Measures(self.ids)

    @property
    def names(self) -> list[str]:
        """How each id is shown in `logprobs`."""
        as_ids = self._request.return_tokens_as_token_ids
        return self._model.vocabulary.id_names if as_ids else self._model.vocabulary.names

    @property
    def drawn_alternatives(self) -> int | None:
        """As `alternatives`, but chat's `token_logprobs` need entries too."""
        if self._is_chat and self._request.return_token_ids:
            return self.alternatives or 0
        return self.alternatives

    def prompt_entries(self, tokens: int) -> int:
        """What each choice repeats of a prompt that has so many tokens."""
        width = self.width if self.echo else int(self._request.return_token_ids)
        return tokens * (width + (0 if self._is_chat else self._prompt_width))

    def shared_entries(self, tokens: int) -> int:
        """What the reply has of such a prompt apart from its choices."""
        return tokens * self._prompt_width if self._is_chat else 0
