"""`/v1/hidden_states`, and the same for callers that take arrays."""

from collections.abc import Sequence

from logitd._arrays import Floats
from logitd._engine.budget.account import Account
from logitd._engine.jobs.hidden import Probe
from logitd._interface.service import Json
from logitd._protocol.heads import HiddenStatesRequest
from logitd._scoring.texts import check_fits
from logitd._serving.heads.task import InputEncoder, ProbingTask, check_entries, listing, states_in
from logitd._serving.model import Model
from logitd._serving.task import Event

# A Python float in a list, and its JSON, against the four bytes of an array.
_LISTED_TIMES = 14


def _probes(model: Model, request: HiddenStatesRequest, encoder: InputEncoder) -> list[Probe]:
    layers, probes = model.layer_numbers(request.layers, "layers"), []
    encoder.check(request.input, "input")
    for number, given in enumerate(request.input):
        param = f"input[{number}]"
        ids = encoder.plain(given) if isinstance(given, str) else model.ids(given, param)
        if isinstance(given, str) and model.tokenizer.adds_bos:
            ids = model.tokenizer.with_bos(ids)
        pools = [request.pool] if request.pool else []
        probes.append(Probe(encoder.accepted(ids, param), layers, pools=pools))
    return probes


def _count(model: Model, probes: Sequence[Probe]) -> int:
    """The numbers that they give."""
    first, layers = probes[0], model.layers
    width = layers.width if first.layers[0] == layers.depth else layers.stream_width
    return width * len(first.layers) * sum(len(each.pools or each.tokens) for each in probes)


def _arrays(events: Sequence[Event], is_pooled: bool) -> list[Floats]:
    return [states[:, 0] if is_pooled else states for states in states_in(events)]


class ArraysTask(ProbingTask[tuple[list[Floats], list[Json]]]):
    """Gives an array for each input, and the warnings. Only free memory limits it."""

    def __init__(self, model: Model, request: HiddenStatesRequest, account: Account) -> None:
        self._encoder, self._is_pooled = InputEncoder(model, account), bool(request.pool)
        super().__init__(model, probes := _probes(model, request, self._encoder))
        check_fits(4 * _count(model, probes), "These hidden states", "input")

    def reply(self, events: Sequence[Event], reused: int) -> tuple[list[Floats], list[Json]]:
        return _arrays(events, self._is_pooled), self._encoder.warnings.listed()


class HiddenStatesTask(ProbingTask[Json]):
    def __init__(self, model: Model, request: HiddenStatesRequest, account: Account) -> None:
        self._encoder, self._is_pooled = InputEncoder(model, account), bool(request.pool)
        super().__init__(model, probes := _probes(model, request, self._encoder))
        check_entries(model, _count(model, probes), "Ask for fewer `layers`, or set `pool`.")

    def rendering_size(self, events: Sequence[Event]) -> int:
        return sum(_LISTED_TIMES * value.size for _, value in events)

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        arrays = enumerate(_arrays(events, self._is_pooled))
        data = [{"index": number, "hidden_states": each.tolist()} for number, each in arrays]
        return listing(self.model, "states", self._encoder, reused) | {"data": data}
