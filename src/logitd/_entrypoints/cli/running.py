"""Opens a batch run for a command, and gives the command its exit status."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from logitd._batch.options import RunOptions
from logitd._batch.run import Run
from logitd._protocol.errors import LoadError, RequestError
from logitd._reports.progress import Terminal


@contextmanager
def running(options: RunOptions, *, prints_rows: bool, as_json: bool = False) -> Iterator[Run]:
    """With `prints_rows`, the results go to standard output if there is no -o."""
    prints_rows = options.names_stdout or (prints_rows and options.output is None)
    if prints_rows and as_json:
        raise LoadError("--json and -o - would both write to standard output. Pass one.")
    with naming_flags(), Run(options, Terminal(prints_rows=prints_rows)) as run:
        yield run


@contextmanager
def naming_flags() -> Iterator[None]:
    """A refusal that names a field, as `top_k`, names its flag instead."""
    try:
        yield
    except RequestError as error:
        named = re.sub(r"`(\w+)`", lambda found: f"--{found[1]}".replace("_", "-"), error.message)
        raise LoadError(named) from None


def exit_status(failed: int) -> typer.Exit:
    return typer.Exit(1 if failed else 0)
