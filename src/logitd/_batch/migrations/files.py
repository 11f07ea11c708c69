"""Rewrites an earlier release's resume file, without the results that are outdated.

In versions 1 and 2, of `replay` and `perplexity`, the output's lines were the results. Version 3
was a journal that numbered its chunks, or a comparison's documents model by model.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import orjson

from logitd._batch.journal import Journal, Record, cannot_resume, recalled
from logitd._batch.migrations.models import is_same_model
from logitd._batch.migrations.outdated import has_later_windows, is_read_anew, outdated_among
from logitd._batch.migrations.spot_check import SpotCheck
from logitd._batch.output import as_found, misplaced
from logitd._batch.packing import unpacked
from logitd._batch.replay.results import status_of
from logitd._batch.rows.chunks import Chunk, Measured, Spans
from logitd._batch.runner import Runner
from logitd._batch.work import Work
from logitd._interface.service import Json
from logitd._interface.texts import MaskedTokens
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._scoring.windows import Windows
from logitd._tables.corpus import Corpus
from logitd._tables.readers.grid import GridReader

_CHECKED_AT_ONCE = 64
_NEW_SETTINGS = (
    *("fields", "group", "context"),
    *("choices", "gold_values", "examples", "calibrate", "max_error", "against"),
)

logger = logging.getLogger("logitd")


class ResumedJob(NamedTuple):
    """What a migration needs of the job that is resumed."""

    works: Callable[[Spans], Iterator[Work]]
    corpus: Corpus | None = None


def migrate(journal: Journal, state: Json, runner: Runner, job: ResumedJob) -> None:
    """`state` is a new run's. Raises `LoadError`, and changes nothing, if this was another run."""
    saved, command = journal.state, state["command"]
    has_lines = command in ("replay", "perplexity")
    if saved.get("version") not in ((1, 2) if has_lines else (3,)):
        return
    settings = {name: state[name] for name in state if name not in ("version", "input")}
    if "stride" in saved:
        # A stride was not lowered for the BOS of later windows.
        lowered = min(saved["stride"], saved["window"] - len(runner.model.window_start))
        settings["stride"] = saved["stride"] if lowered == state["stride"] else state["stride"]
    journal.check(settings)
    if added := [name for name in _NEW_SETTINGS if state.get(name) and name not in saved]:
        raise cannot_resume(journal.output, f"it was begun without {added[0]}")
    if all(digest != saved.get("input") for digest in _digests(state, job.corpus)):
        problem = "the input has changed, or is read otherwise than by the release that began it"
        raise cannot_resume(journal.output, problem)
    models = [fields["model"] for fields in journal.updates() if "model" in fields]
    first = saved if has_lines else models[0] if models else state["models"][0]
    is_same = is_same_model(first, runner)
    what = (
        f"the fingerprint was {first['system_fingerprint']} and is now {runner.model.fingerprint}"
    )
    if is_same is False or (is_same is None and not has_lines):
        problem = "the model or its options have changed, or the arithmetic that runs it"
        raise cannot_resume(journal.output, f"{problem} ({what})")
    state = state | {"models": state["models"] + models[1:], "outputs": []}
    if has_lines:
        outdated = _migrate_lines(journal, state, runner, job, None if is_same else what)
    else:
        outdated = _migrate_journal(journal, state, runner, job)
    if outdated:
        logger.warning(
            "%s is from an earlier release. Kept results that this one corrects are computed "
            "again: %d.",
            journal.output,
            outdated,
        )


def _digests(state: Json, corpus: Corpus | None) -> Iterator[str]:
    """A delimited file had its own digest within the input's, over cells with their padding."""
    yield state["input"]
    digest = hashlib.sha256()
    for file in corpus.inputs if corpus else ():
        if not isinstance(file, GridReader):
            for piece in file.survey():
                digest.update(piece)
            continue
        own, header = hashlib.sha256(), file.header
        for first, *rest in file.records():
            is_bare = [not {header.delimiter, '"', "\n"} & set(cell) for cell in rest]
            pads = (" " * (header.is_padded and each) for each in is_bare)
            own.update(wire.dumps([first, *map(str.__add__, pads, rest)]))
        digest.update(own.digest())
    yield digest.hexdigest()


def _migrate_lines(
    journal: Journal, state: Json, runner: Runner, job: ResumedJob, doubt: str | None
) -> int:
    output, check, outdated = journal.output, SpotCheck(), set[int]()
    written = 0
    for work, data, is_written in _kept_lines(journal, job):
        written += is_written
        # Version 1 took an engine's outage for a line's own failure.
        if journal.state["version"] == 1 and status_of(orjson.loads(data)) == 502:
            outdated.add(work.place)
    kept = ((work, _converted(work, data)) for work, data, _ in _kept_lines(journal, job))
    outdated |= _outdated(runner, kept)
    if doubt is not None:
        for work, data, _ in _kept_lines(journal, job):
            if work.place not in outdated:
                check.consider(work, orjson.loads(data))
        if not check.passes(runner):
            problem = f"its lines do not compute to the same values again, and {doubt}"
            raise cannot_resume(output, problem)
        logger.warning(
            "%s is from an earlier release, which did not record all that ran it. Going on, as "
            "the kept results that were checked agree with this model.",
            output,
        )
    # A replay's output stays, up to its first outdated line. A perplexity's is written again.
    cut = min(outdated | {written}) if state["command"] == "replay" else 0
    sound = (
        Record(work.place, 1, _converted(work, data))
        for work, data, _ in _kept_lines(journal, job)
        if work.place >= cut and work.place not in outdated
    )
    if state["command"] == "perplexity":
        journal.rewrite(state | {"outputs": as_found(output)}, sound)
        return len(outdated)
    # In this order, a kill loses no sound line, and leaves none under the wrong heading.
    journal.rewrite(journal.state, sound)
    with output.open("r+b") as lines:
        lines.truncate(sum(map(len, islice(lines, cut))))
        os.fsync(lines.fileno())
    journal.rewrite(state, journal.records())
    return len(outdated)


def _kept_lines(journal: Journal, job: ResumedJob) -> Iterator[tuple[Work, bytes, bool]]:
    """Yield each work that has a result, with that, and whether the output has it."""
    with journal.output.open("a+b") as file:
        file.seek(0)
        for work in job.works(lambda place: 1):
            if (data := file.readline()).endswith(b"\n"):
                if not _answers(work, data):
                    raise misplaced(journal.output, work.place)
                yield work, data, True
            elif (early := journal.result(work.place)) and _answers(work, early):
                yield work, early, False


def _answers(work: Work, data: bytes) -> bool:
    if not isinstance(work, Chunk):
        return recalled(work, data) is not None
    try:
        line = orjson.loads(data)
        is_result = "error" in line or line["bytes"] >= 0
        return bool(line["line"] == work.entries[0].row.line and is_result)
    except (KeyError, TypeError, ValueError):
        return False


def _converted(work: Work, data: bytes) -> bytes:
    """Make a chunk's result of a line that `perplexity` wrote."""
    if not isinstance(work, Chunk):
        return data
    line = {k: v for k, v in orjson.loads(data).items() if k not in ("file", "line", "id")}
    if "error" in line:
        error = RequestError(line["error"], None, line["code"], line["status"])
        return Measured(errors={0: error}).encoded()
    warnings = {0: line["warnings"]} if "warnings" in line else {}
    columns = {"totals": np.array([line], object)}
    return Measured(np.zeros(1, np.int64), columns, {}, warnings, line["tokens"]).encoded()


def _migrate_journal(journal: Journal, state: Json, runner: Runner, job: ResumedJob) -> int:
    saved, found = journal.state, as_found(journal.output)
    if found and found[0]["sha256"] == saved.get("output"):
        # Its rows may be outdated, and the results that could tell are gone.
        whole = found[0] | {"rows": state["rows"], "summary": saved["finished"], "sealed": True}
        journal.rewrite(state | {"outputs": [whole], "finished": True}, ())
        return 0
    if found and found[0]["sha256"] != saved.get("replaces"):
        with journal.output.open("rb") as file:
            # Only JSONL was written before the end. It is written again from the journal.
            found = found if b'{"'.startswith(file.read(2)) else []
    if state["command"] == "compare":
        windows = Windows(state["window"], state["stride"], runner.model.window_start)
        count, models = state["rows"], 1 + len(state["against"])
        kept = {place: place % count * models + place // count for place, *_ in journal.records()}
        changed = {n for n, work in enumerate(job.works(lambda place: 1)) if is_read_anew(work)}
        outdated = {
            kept[place]
            for place, _, data in journal.records()
            if has_later_windows(windows, _tokens(data)) or place % count in changed
        }
        records = (Record(kept[place], 1, _masked(data)) for place, _, data in journal.records())
    else:
        # Such a row moves the cuts between chunks, by whose numbers the results were kept.
        is_cut_alike = not any(map(is_read_anew, job.works(lambda place: None)))

        def chunks() -> Iterator[tuple[Work, bytes]]:
            for number, work in enumerate(job.works(lambda place: None) if is_cut_alike else ()):
                if (data := journal.result(number)) and recalled(work, data):
                    yield work, data

        outdated = _outdated(runner, chunks())
        records = (Record(work.place, work.span, data) for work, data in chunks())
    sound = (record for record in records if record.place not in outdated)
    journal.rewrite(state | {"outputs": found}, sound)
    return len(outdated)


def _outdated(runner: Runner, kept: Iterator[tuple[Work, bytes]]) -> set[int]:
    places = set()
    while some := list(islice(kept, _CHECKED_AT_ONCE)):
        places.update(runner.apply(partial(outdated_among, some)))
    return places


def _masked(data: bytes) -> bytes:
    """Give a document under the reference its mask: all of its tokens but the first counted."""
    record = orjson.loads(data)
    if "ids" not in record:
        return data
    spans = MaskedTokens.after(1, unpacked(record["ids"])).spans
    return wire.dumps(record | {"spans": spans, "is_chat": False}, newline=True)


def _tokens(data: bytes) -> int:
    """Count a document's tokens in a comparison, under the reference or a candidate."""
    record = orjson.loads(data)
    return int(record["tally"][0] if "tally" in record else record.get("row", {}).get("tokens", 0))
