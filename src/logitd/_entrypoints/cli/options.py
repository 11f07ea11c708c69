"""The flags that every command with a model takes. Each is also a `LOGITD_*` variable."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from logitd._interface.options import UNNAMED, Options
from logitd._protocol.errors import LoadError
from logitd._protocol.limits import MIB, Limits
from logitd._protocol.sizes import parse_size

Command = Callable[..., None]


class _Backend(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    TORCH = "torch"


def _size(text: str | int) -> int:
    try:
        size = parse_size(text)
    except LoadError as error:
        raise typer.BadParameter(str(error)) from None
    if size == 0:
        raise typer.BadParameter("It must be at least one byte.")
    return size


def _adapters(pairs: list[str] | None) -> dict[str, str] | None:
    adapters: dict[str, str] = {}
    for pair in pairs or ():
        name, _, path = pair.partition("=")
        # Folders of training runs have names such as lr=1e-4.
        if pair and ("=" not in pair or os.path.isdir(pair)):
            name, path = UNNAMED, pair
        elif not name or not path:
            raise LoadError(f"--adapter takes PATH or NAME=PATH, not {pair!r}.")
        if adapters and UNNAMED in (name, *adapters):
            raise LoadError("With several adapters, each needs a name: --adapter NAME=PATH.")
        if name in adapters:
            raise LoadError(f"--adapter gives the name {name!r} twice.")
        adapters[name] = path
    return adapters or None


_LIMITS = asdict(Limits())
_DEFAULTS = vars(Options()) | _LIMITS
_COUNT = {"min": 1, "metavar": "N"}
_SIZE = {"parser": _size, "metavar": "SIZE"}


def _flag(name: str, kind: Any, text: str, **settings: Any) -> inspect.Parameter:
    default = _DEFAULTS[name]
    flag = "--" + name.replace("_", "-")
    if default is True:
        flag += "/--no-" + flag[2:]
    if "parser" in settings and default is not None:
        settings["show_default"] = f"{default // MIB}MiB"
    option = typer.Option(
        flag, help=text, envvar=f"LOGITD_{name.upper()}", show_envvar=False, **settings
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


_FLAGS = [
    _flag(
        "model",
        str,
        "A hub id, a folder, a GGUF file, a LoRA adapter, or another server's URL.",
        metavar="MODEL",
    ),
    _flag(
        "adapter",
        list[str] | None,
        "Put a LoRA adapter on the model. With NAME, a request's model chooses it. Repeatable.",
        metavar="[NAME=]PATH",
    ),
    _flag("tokenizer", str | None, "Use this tokenizer for the model.", metavar="FOLDER_OR_ID"),
    _flag("revision", str | None, "A branch, tag or commit on the hub.", metavar="REVISION"),
    _flag("backend", _Backend, "What runs the model."),
    _flag("device", str | None, "For torch: cpu, cuda, cuda:1, mps.", metavar="DEVICE"),
    _flag("dtype", str | None, "float32 or bfloat16; on torch also float16.", metavar="DTYPE"),
    _flag("threads", int | None, "CPU threads. By default, one a core.", **_COUNT),
    _flag(
        "cache_memory",
        int | None,
        "Memory for cached tokens, such as 512MB. By default, a share of what is free.",
        **_SIZE,
    ),
    _flag("max_context", int | None, "Use less than the model's context.", **_COUNT),
    _flag("draft", bool, "Guess tokens ahead to decode faster. The output is the same."),
    _flag("trust_remote_code", bool, "Let code from the model's repository run."),
    _flag(
        "content_filter",
        Path | None,
        "Phrases, one a line, that cut generated text short.",
        metavar="FILE",
    ),
    _flag("ignore_unknown_fields", bool, "Accept request fields that logitd does not know."),
    _flag(
        "request_memory",
        int | None,
        "Memory that all requests share, from upload to reply. By default 1GB.",
        **_SIZE,
    ),
    _flag("max_body_size", int, "Largest request body or input line.", **_SIZE),
    _flag("max_prompts", int, "Prompts or continuations in a request.", **_COUNT),
    _flag("max_entries", int, "Tokens x choices x (1 + logprobs) in a reply.", **_COUNT),
    _flag("max_queue_depth", int, "Requests that may wait.", min=0, metavar="N"),
    _flag("max_grammar_size", int, "Largest grammar or schema.", **_SIZE),
    _flag("max_sampler_size", int, "Largest sampler program.", **_SIZE),
    _flag("max_sampler_memory", int, "Memory of a sampler program.", **_SIZE),
    _flag("max_nodes", int, "The most that `enumerate` may visit for a prompt.", **_COUNT),
    _flag("max_sampler_rows", int, "Rows of a sampler program or a beam.", **_COUNT),
    _flag("max_sampler_fuel", int, "Fuel for a step of a sampler program.", **_COUNT),
]


def with_options(command: Command) -> Command:
    """Turn a command's keyword-only `options: Options` parameter into the shared flags.

    A flag that the command declares itself, under the same name, is left to it.
    """
    own = dict(inspect.signature(command, eval_str=True).parameters)
    del own["options"]
    shared = [flag for flag in _FLAGS if flag.name not in own]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        values = {flag.name: given.pop(flag.name) for flag in shared}
        limits = Limits(**{name: values.pop(name) for name in _LIMITS if name in values})
        if "backend" in values:
            values["backend"] = str(values["backend"])
        values["adapter"] = _adapters(values["adapter"])
        command(**given, options=Options(**values, limits=limits))

    parameters = [*own.values(), *shared]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
