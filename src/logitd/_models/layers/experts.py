"""Mixtures of experts, and the ways in which checkpoints store them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from logitd import _native
from logitd._models.graph import GraphBuilder
from logitd._models.layers.base import Part, result_of
from logitd._models.tensors import Tensor
from logitd._models.weights import Linear, Weights
from logitd._native import Activation, ClampedSwiglu, View


class Expert(NamedTuple):
    gate: Linear | None
    up: Linear
    down: Linear


ExpertLayout = Callable[[Weights, int, int, int], Iterator[Expert]]
"""Finds the experts, given their number, the input's width and their inner width."""


def stacked(
    gate_and_up: str = "experts.gate_up_proj",
    down: str = "experts.down_proj",
    either_way: bool = False,
) -> ExpertLayout:
    """The layout in which two tensors hold all the experts, with `either_way` maybe transposed."""

    def layout(weights: Weights, count: int, width: int, inner: int) -> Iterator[Expert]:
        shapes = {gate_and_up: (2 * inner, width), down: (width, inner)}
        # One of the two may be square, so they are judged together.
        is_turned = either_way and any(weights.shape(n)[1:] != shapes[n] for n in shapes)

        def matrices(name: str) -> Iterator[Tensor]:
            if is_turned:
                turned = weights.take(name, count, *shapes[name][::-1])
                return map(Tensor.transpose, turned.unstack())
            return weights.take(name, count, *shapes[name]).unstack()

        for both, last in zip(matrices(gate_and_up), matrices(down), strict=True):
            yield Expert(Linear(both[:inner]), Linear(both[inner:]), Linear(last))

    return layout


def separate(
    gate: str | None = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> ExpertLayout:
    """The layout in which each expert has tensors of its own."""

    def layout(weights: Weights, count: int, width: int, inner: int) -> Iterator[Expert]:
        for index in range(count):
            yield Expert(
                weights.linear(f"experts.{index}.{gate}", inner, width) if gate else None,
                weights.linear(f"experts.{index}.{up}", inner, width),
                weights.linear(f"experts.{index}.{down}", width, inner),
            )

    return layout


def by_tensor(name: str, present: ExpertLayout, absent: ExpertLayout) -> ExpertLayout:
    """One of two layouts, by whether the checkpoint has this tensor."""
    return lambda weights, *sizes: (present if name in weights else absent)(weights, *sizes)


STACKED_OR_SEPARATE = by_tensor("experts.gate_up_proj", stacked(), separate())


class SigmoidRouting(NamedTuple):
    biases: str | None
    """A tensor that counts in choosing experts, but not in weighting them."""
    epsilon: float
    groups: int = 1
    chosen_groups: int = 1

    def read(self, weights: Weights, count: int) -> _native.SigmoidRouting:
        biases = weights.floats(self.biases, count).tolist() if self.biases else [0.0] * count
        return _native.SigmoidRouting(biases, self.groups, self.chosen_groups, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    per_token: int
    inner_width: int
    activation: Activation | ClampedSwiglu
    renormalise: bool = True
    """The chosen experts' weights sum to one."""
    name: str = "mlp"
    router: str = "gate"
    layout: ExpertLayout = STACKED_OR_SEPARATE
    sigmoid: SigmoidRouting | None = None
    """In place of a softmax."""
    router_norm: Part | None = None
    expert_norm: Part | None = None
    """For a router and experts that each normalise the input in their own way."""
    scales: str | None = None
    """A tensor that multiplies each expert's weight, in place of `factor`."""
    factor: float = 1
    latent_width: int | None = None
    """The experts work at this width, between two projections."""

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope(self.name):
            graph.weights.expect_layout(f"{self.router}.weight")
            routed = result_of(self.router_norm, graph, x)
            scores = graph.project(self.router, routed, graph.buffer(self.count))
            x = result_of(self.expert_norm, graph, x)
            if self.latent_width:
                latent = graph.project("fc1_latent_proj", x, graph.buffer(self.latent_width))
                self._mix(graph, scores, latent, latent, False)
                graph.project("fc2_latent_proj", latent, out, accumulate)
            else:
                self._mix(graph, scores, x, out, accumulate)

    def _mix(self, graph: GraphBuilder, scores: View, x: View, out: View, accumulate: bool) -> None:
        weights = graph.weights
        experts = list(self.layout(weights, self.count, x.width, self.inner_width))
        scales = weights.floats(self.scales, self.count).tolist() if self.scales else None
        operation = _native.Experts(
            gate_and_up=[graph.matrix(*filter(None, expert[:2])) for expert in experts],
            down=[graph.matrix(expert.down) for expert in experts],
            scales=scales or [self.factor] * self.count,
            activation=self.activation,
            per_token=self.per_token,
            renormalise=self.renormalise,
            scores=scores,
            x=x,
            out=out,
            accumulate=accumulate,
            sigmoid=self.sigmoid.read(weights, self.count) if self.sigmoid else None,
        )
        graph.add(operation)
        size = (3 if experts[0].gate else 2) * x.width * self.inner_width
        graph.active_weights += self.per_token * size
        graph.idle_weights += (self.count - self.per_token) * size


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token goes through, times the sigmoid of a score of its own."""

    mlp: Part
    gate: str

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope():
            score = graph.project(self.gate, x, graph.buffer(1))
            result = result_of(self.mlp, graph, x)
            graph.add(_native.Activate(Activation.SIGMOID, score, result, result))
            graph.add(_native.Scale(1, result, out, accumulate))
