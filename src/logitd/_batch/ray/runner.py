"""Runs lines on Ray actors that each hold the model."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from logitd._backends.machine import usable_cores
from logitd._batch.backlog import Backlog
from logitd._batch.prefixes import clusters, run_order
from logitd._batch.ray.cluster import LOCAL, connect
from logitd._batch.runner import (
    IN_FLIGHT,
    RUNNING_MEMORY,
    LocalRunner,
    ModelInfo,
    Numbered,
    Opener,
    windows,
)
from logitd._batch.work import Outcome, Work
from logitd._interface.options import Options
from logitd._interface.service import Result, Service
from logitd._models.loading.locate import needs_cpu_backend
from logitd._protocol.errors import LoadError, LogitdError, RequestError

# A worker runs two parcels at once, so that one fills the batches while the other ends.
_PARCELS_AT_ONCE = 2
_PARCEL_LINES = IN_FLIGHT // _PARCELS_AT_ONCE
_PARCEL_BYTES = 256 << 10
_PARCEL_MEMORY = RUNNING_MEMORY // 4
_WINDOWS_AT_ONCE = 2
_RETRIES = 5

logger = logging.getLogger("logitd")

Parcel = dict[int, Work]
"""Lines that go to a worker together, by their place in the output."""


class _Worker:
    def __init__(self, options: Options, opener: Opener, directory: str) -> None:
        # Flags hold relative paths, and so can an adapter's config.
        with suppress(OSError):
            os.chdir(directory)
        self._runner: LocalRunner | LogitdError
        try:
            self._runner = opener(options)
        except LogitdError as error:
            # Raised here, it would reach the user as the traceback of a dead actor.
            self._runner = error

    def describe(self) -> ModelInfo:
        return self._loaded().model

    def run(self, works: list[Work], expected: ModelInfo) -> list[Outcome]:
        if self.describe() != expected:
            raise LoadError(
                f"The workers differ in model, fingerprint or context: {self.describe()} and "
                f"{expected}. Pin --revision, --backend and --max-context."
            )
        return list(self._loaded().run(enumerate(works), Backlog()))

    def apply(self, function: Callable[[Service], Result]) -> Result | RequestError:
        try:
            return self._loaded().apply(function)
        except RequestError as error:
            return error.bare()

    def _loaded(self) -> LocalRunner:
        if isinstance(self._runner, LogitdError):
            raise self._runner
        return self._runner


class RayRunner:
    """Ray places the workers, restarts one that dies, and runs its parcels again."""

    def __init__(self, options: Options, address: str, workers: int | None, opener: Opener) -> None:
        self._opener = opener
        self._ray = connect(address, workers)
        try:
            self._workers = self._start_workers(options, workers, is_local=address == LOCAL)
            with self._plain_errors():
                described = self._ray.get([worker.describe.remote() for worker in self._workers])
        except BaseException:
            self.close()
            raise
        self.model: ModelInfo = described[0]
        logger.info("Ray workers that hold %s: %d.", self.model.name, len(self._workers))

    def run(self, works: Numbered, backlog: Backlog) -> Generator[Outcome, None, None]:
        unsent = _Unsent(works, len(self._workers))
        sent: dict[Any, tuple[int, Parcel]] = {}
        counts = [0] * len(self._workers)
        with self._plain_errors():
            while True:
                unsent.read_ahead()
                yield from backlog.release()
                for number, worker in enumerate(self._workers):
                    # One more than it runs, so that it never waits for the next.
                    while counts[number] <= _PARCELS_AT_ONCE and (
                        parcel := unsent.take(number, backlog.due if backlog.is_full else None)
                    ):
                        reference = worker.run.remote(list(parcel.values()), self.model)
                        sent[reference] = number, parcel
                        counts[number] += 1
                if not sent:
                    return
                (reference,), _ = self._ray.wait(list(sent))
                number, parcel = sent.pop(reference)
                counts[number] -= 1
                for place, outcome in zip(parcel, self._ray.get(reference), strict=True):
                    backlog.add(place, parcel[place].returned(outcome))

    def apply(self, function: Callable[[Service], Result]) -> Result:
        with self._plain_errors():
            result = self._ray.get(self._workers[0].apply.remote(function))
        if isinstance(result, RequestError):
            raise result
        return cast(Result, result)

    def activity(self) -> str:
        return ""

    def close(self) -> None:
        self._ray.shutdown()

    def _start_workers(self, options: Options, count: int | None, *, is_local: bool) -> list[Any]:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        nodes = [node for node in nodes if node.get("CPU")]
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        gpus = gpus if gpus and _can_use_gpu(options) else 0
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
        options = replace(options, threads=threads)
        return [actor.remote(options, self._opener, os.getcwd()) for _ in range(count)]

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            message = str(cause) if isinstance(cause, LogitdError) else f"A worker failed: {error}"
            raise LoadError(message) from None


def _can_use_gpu(options: Options) -> bool:
    return (
        options.backend != "cpu"
        and options.device in (None, "auto", "cuda")
        and not options.adapter
        and not options.is_remote
        and not needs_cpu_backend(options.model, options.revision)
    )


class _Unsent:
    """The parcels of the next few windows: for each window, a queue for each worker."""

    def __init__(self, works: Numbered, workers: int) -> None:
        self._upcoming = windows(works)
        self._loads = [0] * workers
        self._windows: list[list[deque[Parcel]]] = []

    def read_ahead(self) -> None:
        self._windows = [queues for queues in self._windows if any(queues)]
        for window in islice(self._upcoming, _WINDOWS_AT_ONCE - len(self._windows)):
            numbered = list(window.items())
            shares = share_out(list(window.values()), self._loads)
            self._windows.append([deque(_parcels(numbered[i] for i in share)) for share in shares])

    def take(self, worker: int, holding: int | None) -> Parcel | None:
        """The worker's next parcel, or else only the one that holds a given place."""
        for queues in self._windows:
            for parcel in queues[worker]:
                if holding is None or holding in parcel:
                    queues[worker].remove(parcel)
                    return parcel
        return None


def share_out(window: list[Work], loads: list[int]) -> list[list[int]]:
    """Each worker's lines, in the order to run them. `loads` is the bytes each has been given.

    Lines that start alike go to one worker, unless they are more than its share of the window.
    """
    shares: list[list[int]] = [[] for _ in loads]
    prompts = [work.prompt for work in window]
    for cluster in clusters(prompts, math.ceil(len(window) / len(loads))):
        worker = loads.index(min(loads))
        loads[worker] += sum(window[index].size for index in cluster)
        shares[worker] += (cluster[i] for i in run_order([prompts[i] for i in cluster]))
    return shares


def _parcels(share: Numbered) -> Iterator[Parcel]:
    parcel: Parcel = {}
    size = memory = 0
    for place, work in share:
        parcel[place] = work
        size += work.size
        memory += work.memory
        if len(parcel) == _PARCEL_LINES or size >= _PARCEL_BYTES or memory >= _PARCEL_MEMORY:
            yield parcel
            parcel, size, memory = {}, 0, 0
    if parcel:
        yield parcel
