"""`OUT.resume`: a line that says what made OUT, then the results that came before their turn."""

import json
import logging
import os
import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from logitd._protocol.errors import LoadError
from logitd._replay.saving import save, write_all
from logitd._service.base import Json

FORMAT = "logitd-resume"
_VERSION = 2
_RECORD = re.compile(rb'\{"place":(\d+),"result":(.*)\}\n')
_MOST_STALE_BYTES = 16 << 20

logger = logging.getLogger("logitd")


def cannot_resume(output: Path, problem: str) -> LoadError:
    return LoadError(
        f"Cannot resume {output}: {problem}. Pass --overwrite to start again, or name another "
        "output."
    )


def _record(place: int, data: bytes) -> bytes:
    return b'{"place":%d,"result":%b}\n' % (place, data[:-1])


class ResumeFile:
    def __init__(self, output: Path) -> None:
        self.path = Path(f"{output}.resume")
        self.early: dict[int, bytes] = {}
        """The output lines that wait here, by their place in the output."""
        self._output = output
        self._heading = b""
        self._descriptor: int | None = None
        self._waiting_bytes = self._stale_bytes = 0

    @property
    def has_results(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return any(map(_RECORD.fullmatch, islice(file, 1, 2)))
        return False

    def read_state(self, settings: Json) -> Json:
        """What made the output. Raises `LoadError` if it had other settings."""
        saved = None
        with suppress(FileNotFoundError, ValueError), self.path.open("rb") as file:
            saved = json.loads(file.readline())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            problem = f"{self.path}, which says what made it, is missing or damaged"
        elif saved.get("version") not in range(1, _VERSION + 1):
            problem = f"{self.path} is from a newer release of logitd"
        elif saved.get("input") != settings["input"]:
            problem = "the input has changed"
        elif changed := [name for name in saved if saved[name] != settings.get(name, saved[name])]:
            problem = ", and ".join(
                f"{name} was {json.dumps(saved[name])} and is now {json.dumps(settings[name])}"
                for name in changed
            )
        else:
            return saved
        raise cannot_resume(self._output, problem)

    def read_results(self, first: int) -> None:
        """Fill `early`, from that place on. A record that a kill cut short is left out."""
        with self.path.open("rb") as file:
            for record in filter(None, map(_RECORD.fullmatch, file)):
                if int(record[1]) >= first:
                    self.early[int(record[1])] = record[2] + b"\n"
        self._waiting_bytes = sum(map(len, self.early.values()))

    def begin(self, state: Json) -> None:
        heading = {"format": FORMAT, "version": _VERSION} | state
        self._heading = json.dumps(heading).encode() + b"\n"
        self._rewrite()

    def add(self, place: int, data: bytes) -> None:
        if self._descriptor is None:
            return
        self.early[place] = data
        self._waiting_bytes += len(data)
        try:
            write_all(self._descriptor, _record(place, data))
            if self._stale_bytes > max(_MOST_STALE_BYTES, self._waiting_bytes):
                self._rewrite()
        except (OSError, LoadError):
            # The output may still have room, and it is what counts.
            self._stop_writing()
            logger.warning("Cannot add to %s, so --resume may have more to do.", self.path)

    def drop(self, place: int) -> None:
        """The output now has this line."""
        size = len(self.early.pop(place, b""))
        self._waiting_bytes -= size
        self._stale_bytes += size

    def close(self) -> None:
        if self._stale_bytes:
            with suppress(OSError, LoadError):
                self._rewrite()
        self._stop_writing()

    def _rewrite(self) -> None:
        self._stop_writing()
        save(self.path, chain([self._heading], map(_record, self.early, self.early.values())))
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        self._stale_bytes = 0

    def _stop_writing(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
