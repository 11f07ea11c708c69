import json
import os
import pty
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from logitd._batch.backlog import Backlog
from logitd._batch.journal import Journal
from logitd._batch.runner import LocalRunner

LOGITD = [sys.executable, "-m", "logitd"]
SMALL = {"LOGITD_BACKEND": "cpu", "LOGITD_THREADS": "1", "LOGITD_CACHE_MEMORY": "16MB"}
WORDS = ["the", "keeper", "counted", "ships", "in", "night", "weather", "was", "bad", "né"]


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def results(self):
        return [json.loads(line) for line in self.out.split("\n")[:-1]]


def run_in_order(service, works, in_flight):
    return LocalRunner(service, in_flight).run(enumerate(works), Backlog())


def jsonl(lines):
    """Strings are written as they are, and anything else as JSON."""
    texts = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines)
    return "".join(text + "\n" for text in texts)


def write(name, lines):
    Path(name).write_text(jsonl(lines), encoding="utf-8")
    return name


def scored(prompt, **labels):
    return {**labels, "completion": {"prompt": prompt}}


def batch(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def mixed_lines(count):
    """Lines of every kind, good and bad, out of order in `t`, whose results are repeatable."""
    chance = random.Random(0)
    openings = [" ".join(chance.choices(WORDS, k=12)) for _ in range(5)]
    for number in range(count):
        text = " ".join([chance.choice(openings), *chance.choices(WORDS, k=6)])
        chat = {"messages": [{"role": "user", "content": text}], "seed": number, "max_tokens": 8}
        yield chance.choice(
            [
                scored(text, id=number, t=chance.randrange(3)),
                {"request": chat | {"stream": number % 2 == 0}, "session": "s", "t": 0.5},
                {"loglikelihood": {"prompt": text, "continuations": [" yes", " no"]}},
                batch(f"b{number}", "/v1/chat/completions", **chat),
                '{"completion": {"prompt": "cut sh',
            ]
        )


def cycling_lines(count):
    """They take turns among seven prefixes, so they run far out of their order."""
    prefixes = [random.Random(number).choices(range(3, 420), k=24) for number in range(7)]
    return [scored([*prefixes[n % 7], 3 + n // 400, 3 + n % 400]) for n in range(count)]


def results_in(output):
    """The places of the whole results in an output, and of those in its resume file."""
    records = Path(f"{output}.resume").read_bytes().split(b"\n")[1:-1]
    written = range(Path(output).read_bytes().count(b"\n"))
    return set(written), {json.loads(record)["place"] for record in records}


def state_of(output):
    """What a resume file says of its run, apart from what the output held and holds."""
    state = {}
    for line in map(json.loads, Path(f"{output}.resume").read_bytes().splitlines()):
        state |= {} if "place" in line else line
    return {name: value for name, value in state.items() if name not in ("outputs", "files")}


@contextmanager
def started(*arguments, **settings):
    """A `logitd` process, which is gone afterwards."""
    command = [*LOGITD, *map(str, arguments)]
    # A suite in the background ignores SIGINT, and so would its children.
    settings.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def interrupted_after(results):
    """Within this, a run in this process gets Ctrl-C once its journal has so many more results."""
    add, added = Journal.add, []

    def adding(journal, record):
        if len(added) == results:
            raise KeyboardInterrupt
        added.append(add(journal, record))

    with mock.patch.object(Journal, "add", adding):
        yield


def wait_for_size(path, size, process):
    while not (os.path.exists(path) and os.path.getsize(path) >= size):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def on_a_terminal(*arguments):
    """All that a command shows, when both of its streams are a terminal."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    command = [*LOGITD, *arguments]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while data := os.read(screen, 1 << 16):
                shown += data
    os.close(screen)
    return shown.decode()
