import json
import re
import subprocess
import sys
import unicodedata
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from logitd._entrypoints.cli.flags import with_options
from logitd._entrypoints.cli.main import new_app
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._protocol.flags import parse_size
from logitd._protocol.limits import Limits
from logitd._reports.terminal import printable
from logitd._version import __version__
from tests.batch.support import on_a_terminal, scored, write

HOSTILE = "a\x1b]0;title\x07\x9b2J\x7f\u202eb"


def options_from(arguments, environment):
    received = []
    app = new_app()

    @app.command()
    @with_options
    def command(*, options: Options):
        received.append(options)

    CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
    return received[0]


def test_flags_override_variables_which_override_defaults():
    assert options_from([], {}) == Options()
    variables = {"LOGITD_THREADS": "3", "LOGITD_MODEL": "a", "LOGITD_CACHE_MEMORY": "2MiB"}
    found = options_from(["--model", "b", "--no-draft"], variables)
    assert found == Options(model="b", threads=3, cache_memory=2 << 20, draft=False)


def test_every_limit_is_a_flag():
    values = {field.name: number for number, field in enumerate(fields(Limits), 1)}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    assert options_from(flags, {}).limits == Limits(**values)


def test_sizes():
    sizes = {"512MB": 512_000_000, "1.5 gib": 3 << 29, "64k": 64_000, "100": 100, 7: 7, "9B": 9}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in "", "MB", "-1", "1,5GB", "1iB", "1e9", "5 apples":
        with pytest.raises(LoadError, match="not a size"):
            parse_size(text)


def test_version_and_help(cli):
    assert cli("--version") == (0, f"logitd {__version__}\n", "")
    listed = re.findall(r"^  ([a-z-]+)  ", cli("--help").out.partition("Commands:")[2], re.M)
    released = ["serve", "replay", "perplexity", "compare", "diff", "lm-eval", "sampler"]
    assert set(listed) >= {*released, "score"}


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "logitd", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "fastapi", "wasmtime", "ray", "lm_eval", "rich"}


def test_every_control_character_is_spelled_out():
    shown = printable("".join(map(chr, range(0x10000))))
    assert not {unicodedata.category(character) for character in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert printable("né\x1b\n") == r"né\x1b\n"


@pytest.mark.slow
def test_control_characters_do_not_reach_the_terminal(cli):
    write("in", [scored(HOSTILE, id=HOSTILE)])
    write(f"{HOSTILE}.jsonl", [{"id": HOSTILE, "text": "a"}, {HOSTILE: "a"}])
    cli("replay", "in", "-o", "a")
    cli("replay", write("other", [scored("b", id=HOSTILE), scored("b", id=HOSTILE * 2)]), "-o", "b")
    commands = [
        ["replay", "in", "--no-timings"],
        ["replay", HOSTILE],
        ["replay", "in", "--\x1b]0;title\x07\x9b"],
        ["perplexity", f"{HOSTILE}.jsonl"],
        ["diff", "a", "b"],
    ]
    screens = [on_a_terminal(*command) for command in commands]
    for screen in screens:
        assert "title" in screen
        assert not re.search("\x1b]|[\x07\x9b\x7f\u202e]", screen)
    (result,) = (json.loads(line) for line in screens[0].splitlines() if line.startswith("{"))
    assert result["id"] == HOSTILE


def test_a_name_is_spelled_out_in_a_message_a_warning_and_a_table(cli):
    for command in ["replay", HOSTILE], ["perplexity", write(f"{HOSTILE}.csv", ["a"])]:
        _, out, err = cli(*command)
        assert "title" in err
        assert not re.search("\x1b]|[\x07\x9b\x7f\u202e]", out + err)


def test_only_a_terminal_shows_progress(cli):
    write("in", [scored("a b")] * 3)
    assert "3/3" in on_a_terminal("replay", "in", "-o", "out")
    assert len(Path("out").read_bytes().splitlines()) == 3
    assert "3/3" not in cli("replay", "in").err
