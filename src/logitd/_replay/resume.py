"""`OUT.resume`: a line that says what made OUT, then the results that came before their turn."""

import json
import logging
import os
import re
from collections.abc import Container
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from logitd._protocol.errors import LoadError
from logitd._replay.pipeline import Served
from logitd._replay.saving import save, write_all
from logitd._service.base import Json

FORMAT = "logitd-resume"
MARK = f'"{FORMAT}"'.encode()
_VERSION = 2
RECORD = re.compile(rb'\{"place":(\d+),"result":(.*)\}\n')
_MOST_STALE_BYTES = 16 << 20

logger = logging.getLogger("logitd")


def cannot_resume(output: Path, problem: str) -> LoadError:
    return LoadError(
        f"Cannot resume {output}: {problem}. Pass --overwrite to start again, or name another "
        "output."
    )


def resume_path(output: Path) -> Path:
    return Path(f"{output}.resume")


def read_state(output: Path, settings: Json, versions: Container[int]) -> Json:
    """What made the output. Raises `LoadError` if it had other settings."""
    saved, path = None, resume_path(output)
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        saved = json.loads(file.readline())
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        problem = f"{path}, which says what made it, is missing or damaged"
    elif saved.get("command", settings["command"]) != settings["command"]:
        problem = f"it was made by logitd {saved['command']}"
    elif saved.get("version") not in versions:
        problem = f"{path} is from a newer release of logitd"
    elif saved.get("input") != settings["input"]:
        problem = "the input has changed"
    elif changed := [name for name in saved if saved[name] != settings.get(name, saved[name])]:
        problem = ", and ".join(
            f"{name} was {json.dumps(saved[name])} and is now {json.dumps(settings[name])}"
            for name in changed
        )
    else:
        return saved
    raise cannot_resume(output, problem)


def model_state(model: Served) -> Json:
    return {"identity": model.identity, "system_fingerprint": model.fingerprint}


def change(saved: Json, model: Served) -> str:
    return f"the fingerprint was {saved.get('system_fingerprint')} and is now {model.fingerprint}"


def check_model(output: Path, saved: Json, model: Served) -> None:
    """Raises unless it is the one whose `model_state` was saved."""
    what = change(saved, model)
    if saved.get("identity") != model.identity:
        raise cannot_resume(output, f"the model or its options have changed ({what})")
    if saved.get("system_fingerprint") != model.fingerprint:
        logger.warning("The model is the same, but the software that runs it is not: %s.", what)


def record_of(place: int, data: bytes) -> bytes:
    return b'{"place":%d,"result":%b}\n' % (place, data[:-1])


class ResumeFile:
    def __init__(self, output: Path) -> None:
        self.path = resume_path(output)
        self.early: dict[int, bytes] = {}
        """The output lines that wait here, by their place in the output."""
        self._output = output
        self._heading = b""
        self._descriptor: int | None = None
        self._waiting_bytes = self._stale_bytes = 0

    @property
    def has_results(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return any(map(RECORD.fullmatch, islice(file, 1, 2)))
        return False

    def read_state(self, settings: Json) -> Json:
        return read_state(self._output, settings, range(1, _VERSION + 1))

    def read_results(self, first: int) -> None:
        """Fill `early`, from that place on. A record that a kill cut short is left out."""
        with self.path.open("rb") as file:
            for record in filter(None, map(RECORD.fullmatch, file)):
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
            write_all(self._descriptor, record_of(place, data))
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
        save(self.path, chain([self._heading], map(record_of, self.early, self.early.values())))
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        self._stale_bytes = 0

    def _stop_writing(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
