"""`OUT.resume`: a line that says what made OUT, then the results that came before their turn."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from logitd._batch.runner import Runner, Served
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._tables.saving import save, write_all
from logitd._version import __version__

FORMAT = "logitd-resume"
MARK = f'"{FORMAT}"'.encode()
VERSION = 4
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


def heading(output: Path) -> Json | None:
    """What made the output. None if that is missing or damaged."""
    saved = None
    with suppress(FileNotFoundError, ValueError), resume_path(output).open("rb") as file:
        saved = json.loads(file.readline())
    return saved if isinstance(saved, dict) and saved.get("format") == FORMAT else None


def check_settings(output: Path, saved: Json | None, settings: Json) -> Json:
    """Returns the heading, or raises `LoadError` if it has other settings."""
    path = resume_path(output)
    if saved is None:
        problem = f"{path}, which says what made it, is missing or damaged"
    elif saved.get("command", settings["command"]) != settings["command"]:
        problem = f"it was made by logitd {saved['command']}"
    elif saved.get("version") != VERSION:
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
    state = {"identity": model.identity, "system_fingerprint": model.fingerprint}
    return state | {"release": __version__}


def with_pinned_prefix(settings: Json, model: Served) -> Json:
    """The settings, and the prefix token that a run keeps from an earlier release, if any."""
    return settings | (
        {} if model.pinned_prefix is None else {"pinned_prefix": model.pinned_prefix}
    )


def change(saved: Json, model: Served) -> str:
    return f"the fingerprint was {saved.get('system_fingerprint')} and is now {model.fingerprint}"


def check_model(output: Path, saved: Json, runner: Runner) -> None:
    """Raises unless its model is the one whose `model_state` was saved."""
    model = runner.model
    what = change(saved, model)
    if "release" in saved:
        is_same = saved.get("identity") == model.identity
    else:
        from logitd._batch.migrations.identity import is_same_model

        is_same = bool(is_same_model(saved, runner))
    if not is_same:
        problem = f"the model or its options have changed, or the arithmetic that runs it ({what})"
        raise cannot_resume(output, problem)
    if saved.get("system_fingerprint") != model.fingerprint:
        logger.warning("The model is the same, but the software that runs it is not: %s.", what)


def record_of(place: int, data: bytes) -> bytes:
    return b'{"place":%d,"result":%b}\n' % (place, data[:-1])


def parse_record(line: bytes) -> tuple[int, bytes]:
    """The place and the output line in one that `record_of` made."""
    record = RECORD.fullmatch(line)
    assert record is not None
    return int(record[1]), record[2] + b"\n"


def records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those of a resume file. One that a kill cut short is left out."""
    with path.open("rb") as file:
        yield from map(parse_record, filter(RECORD.fullmatch, file))


class ResumeFile:
    def __init__(self, output: Path) -> None:
        self.path = resume_path(output)
        self.early: dict[int, bytes] = {}
        """The output lines that wait here, by their place in the output."""
        self._heading = b""
        self._descriptor: int | None = None
        self._waiting_bytes = self._stale_bytes = 0

    @property
    def has_results(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return any(map(RECORD.fullmatch, islice(file, 1, 2)))
        return False

    def read_results(self, first: int) -> None:
        """Fill `early`, from that place on."""
        self.early = {place: data for place, data in records(self.path) if place >= first}
        self._waiting_bytes = sum(map(len, self.early.values()))

    def begin(self, state: Json) -> None:
        self._heading = json.dumps({"format": FORMAT, "version": VERSION} | state).encode() + b"\n"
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
