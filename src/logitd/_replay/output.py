"""An output file that holds only whole lines, and can be resumed after any interruption."""

import fcntl
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from logitd._protocol.errors import LoadError, RequestError
from logitd._replay.pipeline import Work
from logitd._replay.source import Line, Source
from logitd._service.base import Json

_FORMAT = "logitd-resume"
_VERSION = 1
_START_AGAIN = "Pass --overwrite to start again, or name another output."


def refuse_to_overwrite(target: Path | int, sources: Iterable[Source]) -> None:
    """Raise if a path or a descriptor is one of the inputs, under whatever name."""
    with suppress(OSError):
        status = os.stat(target)
        for source in sources:
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, source.status):
                raise LoadError(f"The output would overwrite the input, {source.name}.")


class OutputFile:
    """Whatever can be refused is refused on creation, and nothing is changed until `begin`."""

    def __init__(
        self, path: Path, sources: Iterable[Source], *, resume: bool, overwrite: bool
    ) -> None:
        self.path = path
        self._state_path = Path(f"{path}.resume")
        self._resume = resume
        self._descriptor: int | None = None
        self._size = 0
        # A pipe or a device is only written to.
        self.resumable = path.is_file() or not path.exists()
        for target in path, self._state_path:
            refuse_to_overwrite(target, sources)
        if resume and overwrite:
            raise LoadError("--resume keeps the output and --overwrite replaces it. Pass one.")
        if path.is_dir():
            raise LoadError(f"{path} is a folder. Name a file for the output.")
        if not path.parent.is_dir():
            raise LoadError(f"There is no folder {path.parent} for the output.")
        if path.suffix == ".gz":
            raise LoadError(f"The output is plain text, so that it can be resumed: not {path}.")
        if resume and not self.resumable:
            raise LoadError(f"{path} is not a regular file, so it cannot be resumed.")
        if path.is_file() and not (resume or overwrite):
            raise LoadError(f"{path} exists. Pass --resume to go on with it, or --overwrite.")

    def begin(self, state: Json, works: Iterator[Work]) -> Iterator[Json]:
        """Yield the results that are kept, and take their works out of `works`.

        `state` is what must not change between a run and its resumption.
        """
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if not self.resumable:
            return
        self._lock(self._descriptor)
        if self._resume:
            yield from self._kept_results(state, works)
        # In this order, a kill never leaves one run's lines beside another's state.
        os.ftruncate(self._descriptor, self._size)
        if self._size == 0:
            os.fsync(self._descriptor)
            with self._state_path.open("w", encoding="utf-8") as file:
                print(json.dumps({"format": _FORMAT, "version": _VERSION} | state), file=file)
                file.flush()
                os.fsync(file.fileno())

    def write(self, line: bytes) -> None:
        assert self._descriptor is not None
        rest = memoryview(line)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise LoadError(f"Cannot write to {self.path}: {error.strerror}.") from None
        self._size += len(line)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LoadError(f"Another run is writing to {self.path}.") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _kept_results(self, state: Json, works: Iterator[Work]) -> Iterator[Json]:
        with self.path.open("rb") as file:
            for number, data in enumerate(file, 1):
                if not data.endswith(b"\n"):
                    break
                if number == 1:
                    self._check_state(state)
                work = next(works, None)
                try:
                    result = Line(number, data).parse()
                except RequestError:
                    result = {}
                if work is None or not work.is_answered_by(result):
                    raise LoadError(
                        f"Cannot resume: line {number:,} of {self.path} is not the result that "
                        f"belongs there. Delete from that line on, and resume. {_START_AGAIN}"
                    )
                self._size += len(data)
                yield result

    def _check_state(self, state: Json) -> None:
        try:
            saved = json.loads(self._state_path.read_bytes())
        except (FileNotFoundError, ValueError):
            saved = None
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            problem = f"{self._state_path}, which says what made it, is missing or damaged"
        elif saved.get("version") != _VERSION:
            problem = f"{self._state_path} is from a newer release of logitd"
        elif saved.get("input") != state["input"]:
            problem = "the input has changed"
        elif changed := [name for name in state if saved.get(name) != state[name]]:
            problem = ", and ".join(
                f"{name} was {json.dumps(saved.get(name))} and is now {json.dumps(state[name])}"
                for name in changed
            )
        else:
            return
        raise LoadError(f"Cannot resume {self.path}: {problem}. {_START_AGAIN}")
