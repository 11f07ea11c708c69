"""An output file with its journal: whether a run may go on, and from where."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from logitd._batch import migrations
from logitd._batch.journal import FORMAT, VERSION, Journal, Keep, cannot_resume, recalled
from logitd._batch.output import (
    GrowingFile,
    OutputStream,
    WholeFile,
    as_found,
    changed,
    contents,
    misplaced,
)
from logitd._batch.runner import Runner
from logitd._batch.work import Outcome, Work
from logitd._interface.service import Json
from logitd._tables.saving import PendingFile
from logitd._version import __version__

logger = logging.getLogger("logitd")


class Destination:
    """The journal's `outputs` identify what runs have left in the file, which may be replaced."""

    def __init__(self, journal: Journal, *, is_growing: bool) -> None:
        self.journal, self.path = journal, journal.output
        self.is_growing = is_growing
        self.whole: Json = {"rows": 0}
        """What the file held whole when this run began: its `rows`, and their `summary`."""
        self._input: Json = {}
        self._starts_as_before = False
        self._lines: Iterator[bytes] = iter(())

    def survey(self, pieces: Iterable[bytes]) -> int:
        """Identify the input by a piece for each row, and count those."""
        saved, digest, count = self.journal.state, hashlib.sha256(), 0
        for piece in pieces:
            if count == saved.get("rows"):
                self._starts_as_before = digest.hexdigest() == saved.get("input")
            digest.update(piece)
            count += 1
        self._input = {"input": digest.hexdigest(), "rows": count}
        return count

    def begin(
        self, settings: Json, runner: Runner, job: migrations.ResumedJob, *, reorders: bool
    ) -> OutputStream:
        """Open the output. With `reorders`, new rows of input do not only add to its end."""
        journal = self.journal
        state = {"format": FORMAT, "version": VERSION, **settings, **self._input}
        state["models"] = [_described(runner)]
        if not journal.is_resumed:
            if self.is_growing and self.path.exists():
                # First, so that no kill leaves its lines beside another run's journal.
                os.truncate(self.path, 0)
            journal.rewrite(state | {"outputs": as_found(self.path)}, ())
            return GrowingFile(self.path) if self.is_growing else WholeFile(self.path)
        journal.check({"command": settings["command"]})
        migrations.migrate(journal, state, runner, job)
        if journal.state.get("version") != VERSION:
            raise cannot_resume(self.path, f"{journal.path} is from a newer release of logitd")
        journal.check(settings)
        has_grown = journal.state.get("input") != state["input"]
        if has_grown and not self._starts_as_before:
            raise cannot_resume(self.path, "the input has changed")
        self.use_model(0, runner)
        return self._resumed(has_grown and reorders)

    def take_new_rows(self) -> None:
        """Record that the input has grown, if it has, once nothing can refuse its new rows."""
        if self.journal.state["input"] != self._input["input"]:
            self.journal.update(self._input | {"finished": False})

    def use_model(self, number: int, runner: Runner) -> None:
        """Record the run's nth model, or refuse one that is not as recorded."""
        models = self.journal.state["models"]
        if number == len(models):
            self.journal.update({"models": [*models, _described(runner)]})
            return
        saved, model = models[number], runner.model
        what = f"the fingerprint was {saved['system_fingerprint']} and is now {model.fingerprint}"
        if not migrations.is_same_model(saved, runner):
            problem = "the model or its options have changed, or the arithmetic that runs it"
            raise cannot_resume(self.path, f"{problem} ({what})")
        if saved["system_fingerprint"] != model.fingerprint:
            logger.warning("The model is the same, but the software that runs it is not: %s.", what)

    @property
    def is_finished(self) -> bool:
        """Whether the file has every row of the input already."""
        return "summary" in self.whole and self.whole["rows"] == self._input["rows"]

    def recall(self, work: Work) -> Outcome | None:
        """Find a work's outcome from an earlier run. Ask for each work in turn."""
        if (line := next(self._lines, None)) is None:
            data = self.journal.result(work.place)
            return None if data is None else recalled(work, data)
        if (outcome := recalled(work, line)) is None:
            raise misplaced(self.path, work.place)
        return outcome

    def finish(self, output: OutputStream, summary: Json) -> None:
        journal = self.journal

        def note(path: Path) -> None:
            if journal.keep is not Keep.EARLY:
                whole = contents(path) | {"rows": self._input["rows"], "summary": summary}
                journal.update({"outputs": [*journal.state["outputs"], whole]})

        output.finish(note)
        if journal.keep is Keep.ALL:
            journal.update({"finished": True})
        elif journal.keep is Keep.UNFINISHED:
            latest = journal.state["outputs"][-1:]
            journal.rewrite(journal.state | {"outputs": latest, "finished": True}, ())

    def _resumed(self, may_replace: bool) -> OutputStream:
        journal, size = self.journal, self.path.stat().st_size if self.path.exists() else 0
        for path in self.path, journal.path:
            PendingFile.discard_for(path)
        is_added_to = self.is_growing and journal.keep is Keep.UNFINISHED
        for whole in reversed(journal.state["outputs"]):
            is_fit = whole["bytes"] == size or (is_added_to and whole["rows"] and size)
            if is_fit and contents(self.path, whole["bytes"]).items() <= whole.items():
                self.whole = whole
                break
        if self.is_finished:
            if size != self.whole["bytes"]:
                raise changed(self.path)
            return OutputStream(self.path, len)
        if self.whole.get("sealed"):  # New rows may not join these, so all are computed again.
            self.whole = self.whole | {"rows": 0, "summary": {}}
        if is_added_to and self.whole["rows"]:
            return GrowingFile(self.path, self.whole["bytes"])
        if self.whole.get("bytes", size) != size:
            raise changed(self.path)
        if "bytes" not in self.whole and size:
            if not self.is_growing:
                raise changed(self.path)
            if may_replace:
                journal.update({"outputs": as_found(self.path)})
                return WholeFile(self.path)
        if "bytes" in self.whole or not self.is_growing:
            return WholeFile(self.path)
        output = GrowingFile(self.path)
        self._lines = output.lines() if journal.keep is Keep.EARLY else self._lines
        return output


def _described(runner: Runner) -> Json:
    model = runner.model
    return {
        "identity": model.identity,
        "system_fingerprint": model.fingerprint,
        "release": __version__,
    }
