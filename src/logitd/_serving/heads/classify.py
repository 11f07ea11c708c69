"""`/v1/classify`, for a model with a classification head, such as a reward or guard model."""

from collections.abc import Sequence

from logitd._arrays import Ids
from logitd._engine.budget.account import Account
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.heads import ClassifyRequest
from logitd._scoring.shares import shares, sigmoid
from logitd._serving.heads.task import (
    InputEncoder,
    ProbingTask,
    check_entries,
    last_state,
    listing,
    states_in,
)
from logitd._serving.model import Model
from logitd._serving.task import Event


class ClassifyTask(ProbingTask[Json]):
    def __init__(self, model: Model, request: ClassifyRequest, account: Account) -> None:
        if model.heads.classes is None:
            raise RequestError(
                f"{model.name} has no classification head. Ask it a question, as /v1/decisions "
                "and `logitd classify --labels` do.",
                "model",
            )
        self._classes = classes = model.heads.classes
        self._encoder = encoder = InputEncoder(model, account, request.parse_special)
        paths: list[Ids] = []
        if request.input is None:
            model.refuse_huge_chat(request.messages or ())
            # A chat is judged as it stands, with its last turn closed.
            if request.add_generation_prompt is None and not request.continue_final_message:
                request = request.model_copy(update={"add_generation_prompt": False})
            text = model.render(request, pace=account.pace).text
            model.refuse_huge([text], "messages")
            paths.append(encoder.accepted(encoder.plain(text), "messages"))
        else:
            encoder.check(request.input, "input")
            check_entries(model, len(request.input) * len(classes.labels), "Send fewer inputs.")
        for number, given in enumerate(request.input or ()):
            param = f"input[{number}]"
            if isinstance(given, str):
                paths.append(encoder.accepted(encoder.wrapped(encoder.as_text(given)), param))
            else:
                paths.append(encoder.accepted(model.ids(given, param), param))
        super().__init__(model, [last_state(model, ids, classes.padding) for ids in paths])

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        (labels, squash, _), head, data = self._classes, self.model.head_weights.linear, []
        assert head
        for number, states in enumerate(states_in(events)):
            logits = head(states.ravel()).tolist()
            odds = shares(logits)[0] if squash == "softmax" else list(map(sigmoid, logits))
            data.append(
                {
                    "index": number,
                    "label": labels[logits.index(max(logits))],
                    "probs": odds if squash else None,
                    "logits": logits,
                    "num_classes": len(labels),
                }
            )
        reply = listing(self.model, "classify", self._encoder, reused)
        return reply | {"labels": list(labels), "data": data}
