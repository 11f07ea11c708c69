"""The `logitd` command. Exit status: 0 done, 1 some lines failed or differ, 2 could not run."""

import importlib
import io
import sys
import traceback
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from logitd._protocol.errors import LoadError, LogitdError
from logitd._reports.terminal import log_to_stderr, say
from logitd._version import __version__

# Each command is a function or an app in the module of its name, imported only when it is used.
_COMMANDS = {
    "serve": "serve",
    "replay": "replay",
    "score": "score",
    "classify": "classify",
    "perplexity": "perplexity",
    "compare": "compare",
    "diff": "diff",
    "lm-eval": "lm_eval",
    "sampler": "app",
    "check": "check",
}
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
# Whoever gives two of these expects both to be used.
_ONLY_ONCE = (
    *("model", "draft_model", "tokenizer", "revision", "content_filter"),
    *("field", "context", "choices", "gold", "examples", "calibrate", "against"),
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parsed = self.make_parser(ctx).parse_args(list(args))[2]
        given = [parameter.name for parameter in parsed if not parameter.multiple]
        for name in _ONLY_ONCE:
            if given.count(name) > 1:
                raise given_twice("--" + name.replace("_", "-"))
        return super().parse_args(ctx, args)


class _App(typer.Typer):
    def command(self, *arguments: Any, **settings: Any) -> Any:
        return super().command(*arguments, cls=_Command, **settings)


def given_twice(flag: str) -> LoadError:
    return LoadError(f"{flag} is given twice, and only one can be used. Give it once.")


def new_app(**settings: Any) -> typer.Typer:
    """An app with plain help and plain errors, which read the same in a terminal and a log."""
    return _App(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        **settings,
    )


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"logitd._entrypoints.cli.{cmd_name.replace('-', '_')}")
        target = getattr(module, _COMMANDS[cmd_name])
        holder = new_app()
        if isinstance(target, typer.Typer):
            holder.add_typer(target, name=cmd_name)
        else:
            settings = _PASS_THROUGH if cmd_name == "lm-eval" else None
            holder.command(cmd_name, context_settings=settings)(target)
        return typer.main.get_group(holder).commands[cmd_name]


app = new_app(cls=_LazyGroup, no_args_is_help=True)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"logitd {__version__}")
        raise typer.Exit


@app.callback()
def _logitd(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Score, sample and steer language models.

    A flag of the model or its limits is also a variable: --cache-memory is LOGITD_CACHE_MEMORY.
    """


def run(command: typer.Typer, name: str) -> NoReturn:
    """Run an app as the process's command, and turn whatever goes wrong into a message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    log_to_stderr()
    try:
        command(prog_name=name)
    except LogitdError as error:
        say(f"{name}: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say(f"{name}: {place}{error.strerror or error}")
    except Exception:
        # Python's own status for this is 1, which here means that the run was completed.
        say(f"{traceback.format_exc()}{name}: this is a bug in logitd.")
    sys.exit(2)


def main() -> NoReturn:
    run(app, "logitd")
