"""`logitd sampler`: build a sampler program, and watch it run."""

import base64
import importlib.util
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from logitd._engine.jobs.search.program import Op, PlanEntry
from logitd._entrypoints.cli.flags import with_options
from logitd._entrypoints.cli.main import new_app
from logitd._interface.options import Options
from logitd._interface.service import Json, Route, Service
from logitd._protocol.errors import LoadError, RequestError, missing_extra
from logitd._reports.terminal import printable, say
from logitd._tables.saving import check_replaceable, refuse_to_overwrite, save

if TYPE_CHECKING:
    from logitd._samplers.wasm.host import StepTrace

Spell = Callable[[Sequence[int]], str]

INCLUDE = Path(__file__).parents[2] / "include"
# -g0 leaves out debug tables, which hold the builder's paths, and keeps names for backtraces.
_C_FLAGS = "-target wasm32-freestanding -O2 -g0 -msimd128 -Wall -nostdlib -Wl,--no-entry"
_WASM_MARK = b"\0asm"
_SHOWN_TOKENS = 8

app = new_app(help="Build a sampler program, or run one and show its steps.", no_args_is_help=True)


@app.command()
def build(
    source: Annotated[Path, typer.Argument(metavar="FILE.c", exists=True, dir_okay=False)],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="By default, FILE.wasm.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace OUT even if it is no WebAssembly module.")
    ] = False,
) -> None:
    """Compile a C file that includes <logitd_sampler.h> to WebAssembly."""
    if source.suffix != ".c":
        raise LoadError(f"{source} is not a C file: its name does not end in .c.")
    output = output or source.with_suffix(".wasm")
    refuse_to_overwrite(output, {str(source): source.stat()})
    check_replaceable(output, "module", _WASM_MARK, overwrite=overwrite)
    if not importlib.util.find_spec("ziglang"):
        raise missing_extra("Building a sampler", "ziglang")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, output.name)
        _compile(source, built)
        module = built.read_bytes()
    save(output, [module])
    say(f"Wrote {output} ({len(module):,} bytes).")


def _compile(source: Path, output: Path) -> None:
    # An absolute path cannot be taken for a flag.
    files = ["-I", str(INCLUDE), str(source.absolute()), "-o", str(output.absolute())]
    compiler = subprocess.run(
        [sys.executable, "-P", "-m", "ziglang", "cc", *_C_FLAGS.split(), *files],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if compiler.stderr:
        say(compiler.stderr.rstrip())
    if compiler.returncode:
        raise LoadError(f"{source} did not compile.")


@app.command()
@with_options
def run(
    module: Annotated[Path, typer.Argument(metavar="FILE.wasm", exists=True, dir_okay=False)],
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    args: Annotated[str, typer.Option(help="The program's sampler_args.")] = "",
    n: Annotated[int, typer.Option("-n", "--n", help="Choices.")] = 1,
    max_tokens: Annotated[int, typer.Option(help="Tokens in a choice.")] = 16,
    temperature: Annotated[float, typer.Option(help="For the draws.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="By default, a fresh one.")] = None,
    *,
    options: Options,
) -> None:
    """Run a program on a prompt, and show each step's forks, backtracks and log."""
    from logitd._opening import open_service

    body = {
        "prompt": prompt,
        "sampler_wasm": base64.b64encode(module.read_bytes()).decode(),
        "sampler_args": args,
        "n": n,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    options = options.with_adapter_applied()
    with open_service(options) as service:
        reply = _watch(service, body)
    print()
    for choice in reply["choices"]:
        facts = f"{choice['finish_reason']}, score {choice['score']:.6g}"
        print(f"choice {choice['index']} ({facts}): {_quote(choice['text'])}")
    if (result := reply.get("sampler_result")) is not None:
        print(f"result: {printable(result)}")
    print(f"seed: {reply['seed']}")


def _watch(service: Service, body: Json) -> Json:
    from logitd._samplers.wasm.sandbox import watch_steps

    def spell(tokens: Sequence[int]) -> str:
        text = b"".join(service.vocabulary.token_bytes[each] for each in tokens[-_SHOWN_TOKENS:])
        elided = "..." if len(tokens) > _SHOWN_TOKENS else ""
        return elided + _quote(text.decode(errors="backslashreplace"))

    pages: queue.SimpleQueue[str] = queue.SimpleQueue()
    with watch_steps(lambda step: pages.put("".join(f"{x}\n" for x in _lines(step, spell)))):
        call = service.submit(Route.COMPLETIONS, body)
    call.watch(lambda: pages.put(""))
    while not (call.finished and pages.empty()):
        print(pages.get(), end="", flush=True)
    try:
        return call.result()
    except RequestError as error:
        say(error.message)
        raise typer.Exit(1) from None


def _lines(step: "StepTrace", spell: Spell) -> Iterator[str]:
    yield f"step {step.number}"
    for index, row in enumerate(step.rows):
        entries = [entry for entry in step.plan.entries if entry.row == index]
        actions = " | ".join(_action(entry, row.score) for entry in entries) or "drop"
        fork = "fork: " if len(entries) > 1 else ""
        ended = f" [{row.ended.name.lower()}]" if row.ended else ""
        yield f"  row {index} {spell(row.tokens.tolist())}{ended} -> {fork}{actions}"
    for line in step.log.removesuffix("\n").split("\n") if step.log else ():
        yield f"  log: {printable(line)}"


def _action(entry: PlanEntry, old_score: float) -> str:
    parts = [f"back {entry.back}"] if entry.back else []
    if entry.op == Op.SAMPLE:
        parts.append("sample" if entry.logits is None else "sample from edited logits")
    elif entry.op == Op.EMIT:
        parts.append("emit")
    elif entry.tokens or entry.text:
        parts.append(f"append {list(entry.tokens) or _quote(entry.text)}")
    score = f" (score {entry.score:.6g})" if entry.score != old_score else ""
    return (", ".join(parts) or "keep") + score


def _quote(text: str) -> str:
    return f'"{printable(text)}"'
