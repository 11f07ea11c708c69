"""Rewrites an earlier release's resume file, without the results that are outdated."""

import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

import orjson

from logitd._batch import resume
from logitd._batch.backlog import Backlog
from logitd._batch.journal import Journal, whole_records
from logitd._batch.migrations.identity import is_same_model
from logitd._batch.migrations.outdated import Check, has_later_windows
from logitd._batch.migrations.witnesses import Witnesses
from logitd._batch.output import OutputFile, kept_lines, lock
from logitd._batch.runner import Runner
from logitd._batch.work import Work, status_of
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._opening import is_remote
from logitd._scoring.windows import Windows
from logitd._serving.local import find_model
from logitd._tables.saving import save
from logitd._text.prefix import default_prefix

logger = logging.getLogger("logitd")


def with_earlier_prefix(options: Options, output: OutputFile | Journal | None) -> Options:
    """The options under which a run goes on with the default prefix token that it began with."""
    saved = resume.heading(output.output) if output is not None and output.is_resumed else None
    if saved is None:
        return options
    if saved.get("version") not in (1, 2, 3):
        return replace(options, pinned_prefix=saved.get("pinned_prefix"))
    if is_remote(options.model):
        return replace(options, pinned_prefix=saved.get("prefix_token_id"))
    _, tokenizer, template = find_model(options)
    before, now = tokenizer.start_ids[:1], default_prefix(tokenizer, template)[:1]
    was_chosen = saved.get("command") == "score" and saved["prefix_token"] is not None
    if before in ([], now) or was_chosen or saved.get("prefix_token_id", before[0]) != before[0]:
        return options
    logger.warning(
        "This run began when the default prefix token was %s, and keeps it. A new run has %s.",
        tokenizer.decode(before),
        tokenizer.decode(now),
    )
    return replace(options, pinned_prefix=before[0])


def migrate_lines(file: OutputFile, settings: Json, runner: Runner, works: Iterator[Work]) -> None:
    """Cuts the output at its first outdated line. The sound ones after it wait beside it."""
    output = file.output
    saved = resume.heading(output) if file.is_resumed else None
    if saved is None or saved.get("version") not in (1, 2):
        return
    with output.open("r+b") as lines:
        lock(lines.fileno(), output)
        heading = _updated(output, saved, settings, runner)
        is_certain = saved["version"] > 1 and is_same_model(saved, runner) is not None
        if is_certain:
            resume.check_model(output, saved, runner)
        early = dict(resume.records(file.resume_file.path))
        written = enumerate(kept_lines(output, works))
        count, outdated, witnesses = 0, set[int](), Witnesses()
        for place, work, data, is_outdated in _checked(runner, written):
            count = place + 1
            # Version 1 took an engine's outage for a line's own failure.
            if is_outdated or (saved["version"] == 1 and status_of(orjson.loads(data)) == 502):
                outdated.add(place)
            elif not is_certain:
                witnesses.consider(work, orjson.loads(data))
        if not is_certain:
            witnesses.check(output, saved, runner)
        later = islice(enumerate(works, count), max(max(early, default=0) + 1 - count, 0))
        waiting = ((place, (work, early[place])) for place, work in later if place in early)
        outdated.update(place for place, *_, stale in _checked(runner, waiting) if stale)

        cut = min(outdated | {count})
        size = sum(map(len, islice(lines, cut)))
        moved = chain(enumerate(islice(lines, count - cut), cut), sorted(early.items()))
        sound = {place: data for place, data in moved if place >= cut and place not in outdated}
        # In this order, a kill loses no sound line, and leaves none under the wrong heading.
        _save(output, saved, map(resume.record_of, sound, sound.values()))
        lines.truncate(size)
        os.fsync(lines.fileno())
        heading |= resume.model_state(runner.model)
        _save(output, heading, map(resume.record_of, sound, sound.values()))
    _report(output, len(outdated))


def migrate_journal(
    journal: Journal, settings: Json, runner: Runner, works: Iterator[Work] | None
) -> None:
    """Leaves the outdated records out. Those of a comparison are judged without their works."""
    output = journal.output
    saved = resume.heading(output) if journal.is_resumed else None
    if saved is None or saved.get("version") != 3:
        return
    with journal.path.open("rb") as file:
        lock(file.fileno(), output)
        heading = _updated(output, saved, settings, runner)
        offsets, notes = _index(file)
        for note in notes[:1]:
            resume.check_model(output, orjson.loads(note)["model"], runner)

        def result(place: int) -> bytes:
            file.seek(offsets[place])
            return resume.parse_record(file.readline())[1]

        if works is None:
            windows = Windows(heading["window"], heading["stride"], runner.model.window_start)
            outdated = {p for p in offsets if has_later_windows(windows, _tokens(result(p)))}
        else:
            begun = islice(enumerate(works), max(offsets, default=-1) + 1)
            kept = ((place, (work, result(place))) for place, work in begun if place in offsets)
            outdated = {place for place, *_, stale in _checked(runner, kept) if stale}
        if outdated and journal.growing and output.exists():
            os.truncate(output, 0)  # It is written again from the journal.
        models = [note for note in notes if note.startswith(b'{"model"')]
        sound = (resume.record_of(p, result(p)) for p in offsets if p not in outdated)
        _save(output, heading, chain(models, sound, [] if outdated else notes[len(models) :]))
    _report(output, len(outdated))


def _updated(output: Path, saved: Json, settings: Json, runner: Runner) -> Json:
    """The new heading. Raises `LoadError` if the run had other settings."""
    heading = saved | {"version": resume.VERSION}
    if "stride" in saved and "window" in saved:
        heading["stride"] = min(saved["stride"], saved["window"] - len(runner.model.window_start))
    resume.check_settings(output, heading, settings)
    return heading | settings


def _checked(
    runner: Runner, kept: Iterable[tuple[int, tuple[Work, bytes]]]
) -> Iterator[tuple[int, Work, bytes, bool]]:
    """Each place with its work, its kept result, and whether that is outdated."""
    waiting: deque[tuple[int, Work, bytes]] = deque()

    def checks() -> Iterator[Work]:
        for place, (work, data) in kept:
            waiting.append((place, work, data))
            yield Check(work, data)

    with closing(runner.run(enumerate(checks()), Backlog())) as outcomes:
        for outcome in outcomes:
            yield *waiting.popleft(), outcome.failed


def _index(file: IO[bytes]) -> tuple[dict[int, int], list[bytes]]:
    """Where each place's record starts, and the journal's other lines."""
    offsets, notes, offset = {}, [], len(file.readline())
    for line, record in whole_records(file):
        if "place" in record:
            offsets[record["place"]] = offset
        else:
            notes.append(line)
        offset += len(line)
    return offsets, notes


def _tokens(data: bytes) -> int:
    """Of a document in a comparison, under the reference or a candidate."""
    record = orjson.loads(data)
    return int(record["tally"][0] if "tally" in record else record.get("row", {}).get("tokens", 0))


def _save(output: Path, heading: Json, lines: Iterable[bytes]) -> None:
    save(resume.resume_path(output), chain([json.dumps(heading).encode() + b"\n"], lines))


def _report(output: Path, count: int) -> None:
    if count:
        logger.warning(
            "%s is from an earlier release. Kept results that this one corrects are computed "
            "again: %d.",
            output,
            count,
        )
