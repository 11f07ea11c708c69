"""Runs lines on Ray actors that each hold the model."""

import logging
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitd._backends.machine import usable_cores
from logitd._integrations.ray_cluster import LOCAL, connect
from logitd._protocol.errors import LoadError, LogitdError
from logitd._replay.pipeline import IN_FLIGHT, LocalRunner, Outcome, Work, windows
from logitd._replay.prefixes import clusters, prefix_order
from logitd._service.options import Options

# A worker runs two parcels at once, so that one fills the batches while the other ends.
_PARCELS_AT_ONCE = 2
_PARCEL_LINES = IN_FLIGHT // _PARCELS_AT_ONCE
_PARCEL_BYTES = 256 << 10
_WINDOWS_AT_ONCE = 2
_RETRIES = 5

logger = logging.getLogger("logitd")


class _Worker:
    def __init__(self, options: Options) -> None:
        self._runner: LocalRunner | LogitdError
        try:
            self._runner = LocalRunner(options)
        except LogitdError as error:
            # Raised here, it would reach the user as the traceback of a dead actor.
            self._runner = error

    def describe(self) -> tuple[str, str, int | None]:
        runner = self._loaded()
        return runner.model_name, runner.fingerprint, runner.max_context

    def run(self, works: list[Work], expected: tuple[str, str, int | None]) -> list[Outcome]:
        if self.describe() != expected:
            raise LoadError(
                f"The workers differ in model, fingerprint or context: {self.describe()} and "
                f"{expected}. Pin --revision, --backend and --max-context."
            )
        return list(self._loaded().run(works))

    def _loaded(self) -> LocalRunner:
        if isinstance(self._runner, LogitdError):
            raise self._runner
        return self._runner


class RayRunner:
    """Ray places the workers, restarts one that dies, and runs its parcels again."""

    def __init__(self, options: Options, address: str, workers: int | None) -> None:
        self._ray = connect(address, workers)
        try:
            self._workers = self._start_workers(options, workers, is_local=address == LOCAL)
            with self._plain_errors():
                described = self._ray.get([worker.describe.remote() for worker in self._workers])
        except BaseException:
            self.close()
            raise
        self._description = described[0]
        self.model_name: str = described[0][0]
        self.fingerprint: str = described[0][1]
        self.max_context: int | None = described[0][2]
        logger.info("Ray workers that hold %s: %d.", self.model_name, len(self._workers))

    def run(self, works: Iterable[Work]) -> Generator[Outcome, None, None]:
        loads = [0] * len(self._workers)
        sent: deque[list[tuple[Any, int]]] = deque()
        with self._plain_errors():
            for window in windows(works):
                sent.append(self._send(window, loads))
                if len(sent) == _WINDOWS_AT_ONCE:
                    yield from self._receive(sent.popleft())
            while sent:
                yield from self._receive(sent.popleft())

    def activity(self) -> str:
        return ""

    def close(self) -> None:
        self._ray.shutdown()

    def _start_workers(self, options: Options, count: int | None, *, is_local: bool) -> list[Any]:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        nodes = [node for node in nodes if node.get("CPU")]
        wants_gpu = options.backend != "cpu" and options.device in (None, "cuda")
        gpus = int(sum(node.get("GPU", 0) for node in nodes)) if wants_gpu else 0
        count = count or (1 if is_local else gpus or len(nodes) or 1)
        per_node = math.ceil(count / len(nodes)) if nodes else 1
        if is_local:
            cores = usable_cores()
            if gpus and count > gpus:
                raise LoadError(f"Each of {count} workers needs a GPU, and there are {gpus}.")
        else:
            cores = int(min((node["CPU"] for node in nodes), default=1))
        threads = options.threads or max(cores // per_node, 1)
        if options.cache_memory is None and per_node > 2 and not gpus:
            # Left alone, each would take its share of the same free memory.
            memory = int(min(node["memory"] for node in nodes))
            options = replace(options, cache_memory=memory // (2 * per_node))
        if Path(options.model).exists():
            options = replace(options, model=os.path.abspath(options.model))
        if options.content_filter is not None:
            options = replace(options, content_filter=options.content_filter.absolute())
        actor = self._ray.remote(
            num_cpus=1 if is_local else threads,
            num_gpus=min(gpus, 1),
            max_restarts=-1,
            max_task_retries=_RETRIES,
            max_concurrency=_PARCELS_AT_ONCE,
            scheduling_strategy="SPREAD",
        )(_Worker)
        if not is_local:
            logger.info("Waiting for Ray to place %d workers of %d CPUs each.", count, threads)
        return [actor.remote(replace(options, threads=threads)) for _ in range(count)]

    def _send(self, window: list[Work], loads: list[int]) -> list[tuple[Any, int]]:
        """For each line, a reference to its parcel's outcomes, and its place among them."""
        places: dict[int, tuple[Any, int]] = {}
        for worker, share in zip(self._workers, share_out(window, loads), strict=True):
            for parcel in _parcels(window, share):
                reference = worker.run.remote([window[i] for i in parcel], self._description)
                places |= {index: (reference, place) for place, index in enumerate(parcel)}
        return [places[index] for index in range(len(window))]

    def _receive(self, places: list[tuple[Any, int]]) -> Iterator[Outcome]:
        fetched: dict[Any, dict[int, Outcome]] = {}
        for reference, place in places:
            if reference not in fetched:
                fetched[reference] = dict(enumerate(self._ray.get(reference)))
            yield fetched[reference].pop(place)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            message = str(cause) if isinstance(cause, LogitdError) else f"A worker failed: {error}"
            raise LoadError(message) from None


def share_out(window: list[Work], loads: list[int]) -> list[list[int]]:
    """Each worker's lines, in the order to run them. `loads` is the bytes each has been given.

    Lines that start alike go to one worker, unless they are more than its share of the window.
    """
    shares: list[list[int]] = [[] for _ in loads]
    prompts = [work.prompt for work in window]
    for cluster in clusters(prompts, math.ceil(len(window) / len(loads))):
        worker = loads.index(min(loads))
        loads[worker] += sum(window[index].size for index in cluster)
        shares[worker] += (cluster[i] for i in prefix_order([prompts[i] for i in cluster]))
    return shares


def _parcels(window: list[Work], share: list[int]) -> Iterator[list[int]]:
    parcel: list[int] = []
    size = 0
    for index in share:
        parcel.append(index)
        size += window[index].size
        if len(parcel) == _PARCEL_LINES or size >= _PARCEL_BYTES:
            yield parcel
            parcel, size = [], 0
    if parcel:
        yield parcel
