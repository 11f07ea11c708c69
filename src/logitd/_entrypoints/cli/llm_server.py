"""`llm-server`: the flags of the command of that name in apple/coreai-models, as ours."""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Option

from logitd._entrypoints.cli.flags import with_options
from logitd._entrypoints.cli.main import new_app, run
from logitd._entrypoints.http.settings import ServerSettings
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError, RequestError

logger = logging.getLogger("logitd")
app = new_app()

_IDLE = "Accepted, and does nothing here."


@app.command()
@with_options
def llm_server(
    server_model_name: Annotated[
        str | None, Option(help="The model's name in replies.", metavar="NAME")
    ] = None,
    max_tokens: Annotated[int, Option(help="Chat's default.", metavar="N")] = 512,
    temperature: Annotated[float, Option(help="Chat's default.", metavar="T")] = 0.7,
    top_k: Annotated[int | None, Option(help="Chat's default.", metavar="K")] = None,
    top_p: Annotated[float | None, Option(help="Chat's default.", metavar="P")] = None,
    min_p: Annotated[float | None, Option(help="Chat's default.", metavar="P")] = None,
    default_reasoning_effort: Annotated[
        str | None, Option(help="Chat's default: none, low, medium or high.", metavar="EFFORT")
    ] = None,
    no_thinking: Annotated[
        bool, Option("--no-thinking", help="The same as --default-reasoning-effort none.")
    ] = False,
    concurrent_requests: Annotated[
        str, Option(help="Requests that run together.", metavar="N|auto")
    ] = "auto",
    replay: Annotated[
        str | None, Option(help="Run this file of requests instead of serving.", metavar="IN")
    ] = None,
    replay_output: Annotated[
        Path | None, Option(help="Overwrite this file with the results.", metavar="OUT")
    ] = None,
    replay_concurrent: Annotated[
        bool, Option("--replay-concurrent", help="Run the lines together, not one at a time.")
    ] = False,
    access_log: Annotated[bool, Option("--verbose", help="Log a line for each request.")] = False,
    variant: Annotated[str | None, Option(help=_IDLE, metavar="NAME")] = None,
    kv_cache_strategy: Annotated[str | None, Option(help=_IDLE, metavar="NAME")] = None,
    kv_cache_initial_capacity: Annotated[int | None, Option(help=_IDLE, metavar="N")] = None,
    chunk_size: Annotated[int | None, Option(help=_IDLE, metavar="N")] = None,
    chunk_threshold: Annotated[int | None, Option(help=_IDLE, metavar="N")] = None,
    clear_coreai_cache: Annotated[bool, Option("--clear-coreai-cache", help=_IDLE)] = False,
    *,
    settings: ServerSettings,
    options: Options,
) -> None:
    """Serve a Hugging Face model, or replay a file, with the flags of Apple's llm-server."""
    idle = {
        "--variant": variant,
        "--kv-cache-strategy": kv_cache_strategy,
        "--kv-cache-initial-capacity": kv_cache_initial_capacity,
        "--chunk-size": chunk_size,
        "--chunk-threshold": chunk_threshold,
        "--clear-coreai-cache": clear_coreai_cache or None,
    }
    for flag in _given(idle):
        logger.info("note: %s does nothing here.", flag)
    if no_thinking and default_reasoning_effort not in (None, "none"):
        raise LoadError("--no-thinking contradicts --default-reasoning-effort.")
    if replay is None and (replay_output or replay_concurrent):
        raise LoadError("--replay-output and --replay-concurrent need --replay.")

    options = dataclasses.replace(
        options,
        served_name=server_model_name,
        max_active=_concurrency(concurrent_requests),
        score_completions=True,
        chat_defaults=_chat_defaults(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            reasoning_effort="none" if no_thinking else default_reasoning_effort,
        ),
    )
    if replay is not None:
        from logitd._batch.options import RunOptions
        from logitd._batch.replay.job import replay_file
        from logitd._entrypoints.cli.running import running

        pace: dict[str, Any] = {} if replay_concurrent else {"in_flight": 1}
        with running(RunOptions(output=replay_output, overwrite=True), prints_rows=True) as batch:
            replay_file(batch, replay, options, **pace)
    else:
        from logitd._entrypoints.http import server

        server.serve(options, dataclasses.replace(settings, access_log=access_log))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _concurrency(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not (text.isdecimal() and int(text) > 0):
        raise typer.BadParameter(
            "Give auto or a number from 1.", param_hint="--concurrent-requests"
        )
    return int(text)


def _chat_defaults(**values: Any) -> dict[str, Any]:
    """Checks the flags as a request's fields, so that a bad one stops the start."""
    from logitd._protocol.requests import ChatRequest
    from logitd._protocol.validation import parse

    try:
        parse(ChatRequest, {"messages": [{"role": "user", "content": ""}], **values})
    except RequestError as error:
        name = "default_reasoning_effort" if error.param == "reasoning_effort" else error.param
        raise LoadError(f"--{name}".replace("_", "-") + f": {error}") from None
    return _given(values)


def main() -> NoReturn:
    run(app, "llm-server")
