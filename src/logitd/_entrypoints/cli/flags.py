"""Makes a command's flags from the dataclasses of options that it takes."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper, wraps
from typing import Annotated, Any

import typer

from logitd._entrypoints.http.settings import ServerSettings
from logitd._interface.options import UNNAMED, Options
from logitd._protocol.errors import LoadError
from logitd._protocol.flags import flags_of, parse_size
from logitd._protocol.limits import MIB, Limits

Command = Callable[..., None]

Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...", help="Tables, JSONL, text files or folders. - is standard input."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")]


def _parsed(parser: Callable[[str], Any], text: str) -> Any:
    try:
        return parser(text)
    except LoadError as error:
        raise typer.BadParameter(str(error)) from None


def _size(text: str) -> int:
    if not (size := _parsed(parse_size, text)):
        raise typer.BadParameter("It must be at least one byte.")
    return int(size)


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


def _text_or_id(given: str | None) -> str | int | None:
    return int(given) if given and given.isdecimal() else given


# By metavar: what the flag is parsed as, and what makes the field's value of that.
_SPELLED: dict[str | None, tuple[Any, Callable[[Any], Any]]] = {
    "[NAME=]PATH": (list[str] | None, _adapters),
    "TEXT|ID": (str | None, _text_or_id),
    "FOLDER_OR_ID": (str | None, lambda given: given),
    "DRAFT": (str | None, lambda given: given),
}


def _parameters(options: Any) -> Iterator[inspect.Parameter]:
    for name, (kind, flag) in flags_of(options).items():
        default, spelling = getattr(options, name), "--" + name.replace("_", "-")
        settings: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar}
        if flag.metavar in ("N", "PORT", "SECONDS"):
            settings |= {"min": flag.least, "max": flag.most}
        if flag.parser:
            settings["parser"] = update_wrapper(partial(_parsed, flag.parser), flag.parser)
        if flag.metavar == "SIZE":
            settings |= {"parser": _size, "show_default": default and f"{default // MIB}MiB"}
        if options in (Options, Limits, ServerSettings):
            settings |= {"envvar": f"LOGITD_{name.upper()}", "show_envvar": False}
        spellings = [spelling + f"/--no-{spelling[2:]}" * (default is True), flag.short]
        option = typer.Option(*filter(None, spellings), **settings)
        kind = _SPELLED[flag.metavar][0] if flag.metavar in _SPELLED else kind
        yield inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, option],
        )
    if options is Options:
        yield from _parameters(Limits)


def _built(options: Any, given: dict[str, Any]) -> Any:
    values = {
        name: _SPELLED[flag.metavar][1](given[name]) if flag.metavar in _SPELLED else given[name]
        for name, (_, flag) in flags_of(options).items()
        if name in given
    }
    return options(**values, **({"limits": _built(Limits, given)} if options is Options else {}))


def with_options(command: Command) -> Command:
    """Turn each of a command's parameters that is a dataclass of options into its flags.

    A flag that the command declares itself, under the same name, is left to it.
    """
    own = dict(inspect.signature(command, eval_str=True).parameters)
    kinds = {name: each.annotation for name, each in own.items()}
    groups = {name: kind for name, kind in kinds.items() if dataclasses.is_dataclass(kind)}
    own = {name: each for name, each in own.items() if name not in groups}
    shared = [
        each for kind in groups.values() for each in _parameters(kind) if each.name not in own
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        flags = {each.name: given.pop(each.name) for each in shared}
        command(**given, **{name: _built(kind, flags) for name, kind in groups.items()})

    parameters = [*own.values(), *shared]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
